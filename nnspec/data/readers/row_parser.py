"""Conversion of text rows to batches: rows without data are skipped, and ragged rows are errors."""

import logging
import math
import re
from bisect import bisect
from collections.abc import Sequence
from itertools import zip_longest

import numpy as np

from nnspec.data.readers.batch import PythonBatch, SourceMetadata
from nnspec.data.readers.layout import TableLayout, TextRow, trim_row
from nnspec.data.readers.literals import (
    DECIMAL_COMMA_SEPARATORS,
    find_explicit_decimal_marks,
    infer_decimal_mark,
    is_thousands_separator,
    parse_number_candidates,
)
from nnspec.errors import Location, NnspecError

COMMENT_PREFIXES = ("#", "//", "```")
TOTAL_LABEL = re.compile(r"\W*((grand )?totals?|sum|summe|gesamt|합계|총계|合計)\b", re.IGNORECASE)


class RowParser:
    """Builds the batches of one table. The constructor sets the table's decimal mark in `metadata`."""

    def __init__(
        self, layout: TableLayout, head: Sequence[TextRow], metadata: SourceMetadata, separator: str = ""
    ) -> None:
        self.layout, self.metadata = layout, metadata
        metadata.has_header, metadata.separator = layout.header is not None, separator
        metadata.decimal_mark = (
            metadata.decimal_mark
            or _infer_table_decimal_mark(head[layout.start :], separator)
            or metadata.get_training_format(metadata.decimal_key)
        )
        for index in layout.metadata_rows:
            self._log_line(index + 1, "this row describes the columns, and was skipped")

    def has_valid_width(self, row: TextRow) -> bool:
        width = len(self.layout.names)
        return len(row) == width or (len(row) >= self.layout.min_width and len(trim_row(row)) <= width)

    def build_batch(self, numbered_rows: list[tuple[int, TextRow]], is_last: bool) -> PythonBatch:
        """Convert `(line number, row)` pairs. If `is_last`, trailing footnotes and totals are removed."""
        names, rows, non_data_lines = self.layout.names, {}, []
        # With two columns, a text without its label cannot be distinguished from a footnote.
        if is_last and len(names) > 2 and (start := _find_footnotes_start(numbered_rows)):
            self._log_line(
                numbered_rows[start][0], "the table ends here, and the notes below it were skipped"
            )
            numbered_rows = numbered_rows[:start]
        for line, row in numbered_rows:
            if not "".join(row).strip() and len(names) > 1:
                non_data_lines.append(line)
                self.metadata.skipped_lines += [line] * (len(row) > 1)
            elif row == self.layout.header:
                self.metadata.skipped_lines.append(line)
                self._log_line(line, "this row repeats the header, and was skipped")
            elif len(row) == len(names):
                rows[line] = row
            elif self.has_valid_width(row) or not row:
                rows[line] = [*row, *[""] * len(names)][: len(names)]
            elif row[0].lstrip().startswith(COMMENT_PREFIXES):
                non_data_lines.append(line)
            else:
                width = self.layout.min_width
                raise NnspecError(
                    f"this row has {len(row)} cell(s), and the table has {width} column(s)",
                    "Put quotes around a cell that contains the separator."
                    if len(row) > width
                    else "Write a separator for each missing value, or remove the row.",
                    Location(self.metadata.source, line, min(len(row), width) + 1),
                )
        while is_last and rows and not trim_row(rows[next(reversed(rows))]):
            rows.popitem()
        if is_last and _ends_with_totals(list(rows.values())):
            self._log_line(rows.popitem()[0], "this row holds totals, and was skipped")
        if count := bisect(non_data_lines, next(reversed(rows), 0)):
            self._log_line(non_data_lines[0], f"{count} line(s) among the rows hold no data, the first here")
        columns = list(zip(*rows.values(), strict=True)) or [()] * len(names)
        return PythonBatch(
            dict(zip(names, columns, strict=True)), self.metadata, lines=np.fromiter(rows, np.int64)
        )

    def _log_line(self, line: int, message: str) -> None:
        logging.getLogger("nnspec").warning("%s: %s", Location(self.metadata.source, line), message)


def _infer_table_decimal_mark(rows: Sequence[TextRow], separator: str) -> str | None:
    """Infer the mark from unambiguous literals or, if there are none, from a column's thousands separator."""
    literals = {
        cell: parse_number_candidates(cell) for cell in set().union(*rows) if "," in cell or "." in cell
    }
    if len(explicit_marks := find_explicit_decimal_marks(literals)) == 1:
        return explicit_marks.pop()
    if not any(literals.values()) or any(len(candidates) == 1 for candidates in literals.values()):
        return infer_decimal_mark(literals.values())
    for column in zip_longest(*rows, fillvalue=""):
        if is_thousands_separator(column, ","):
            return "."
        if separator in DECIMAL_COMMA_SEPARATORS and is_thousands_separator(column, "."):
            return ","
    return None


def _find_footnotes_start(numbered_rows: list[tuple[int, TextRow]]) -> int | None:
    """Return the index of the blank row between the table and trailing rows of one text cell, if any."""
    start, has_prose = None, False
    for index in reversed(range(len(numbered_rows))):
        cells = trim_row(numbered_rows[index][1])
        if len(cells) > 1 or (cells and parse_number_candidates(cells[0])):
            return start
        has_prose = has_prose or bool(cells and " " in cells[0].strip())
        start = index if has_prose and not cells else start
    return None  # No row has a second cell, so the single cells are the data.


def _ends_with_totals(rows: list[TextRow]) -> bool:
    """Return whether only the last row is labelled `Total`, and it has a column sum or an unusual blank."""
    if len(rows) < 3:
        return False
    *body, last_row = rows
    label_index, label = next((index, cell) for index, cell in enumerate(last_row) if cell.strip())
    return (
        bool(TOTAL_LABEL.fullmatch(label.strip().rstrip(":")))
        and all(row[label_index] != label for row in body)
        and any(_is_total_cell(cell, [row[index] for row in body]) for index, cell in enumerate(last_row))
    )


def _is_total_cell(cell: str, column: list[str]) -> bool:
    """Return whether `cell` is the sum of `column`, or is blank although no cell of `column` is."""
    if not cell.strip():
        return all(value.strip() for value in column)
    return any(
        math.isclose(
            total, sum(parse_number_candidates(value).get(mark, 0) for value in column), rel_tol=1e-3
        )
        for mark, total in parse_number_candidates(cell).items()
        if total
    )
