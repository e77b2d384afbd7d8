"""The separator and quote character of a delimited text file, and their detection."""

import csv
from collections import Counter
from dataclasses import dataclass, replace

from nnspec.data.readers.column_names import ReadRequest, deduplicate_names
from nnspec.data.readers.layout import HEAD_ROW_COUNT, TableLayout, TextRow, detect_layout, trim_row
from nnspec.data.readers.literals import NO_SEPARATOR, parse_number_candidates
from nnspec.data.readers.streams import MAX_LINE_LENGTH
from nnspec.errors import NnspecError

SEPARATORS = " \t;|,"  # In order of priority for equal scores.
WHITESPACE_PENALTY = 0.45
"""Subtracted from the score of a whitespace separator, since whitespace also occurs inside cells."""
MAX_LINES_PER_ROW = 10_000
CONTINUATION: TextRow = []
"""A sentinel, compared by identity, for each line of a multi-line row after the first."""


@dataclass(frozen=True)
class Dialect:
    """A space as `separator` means any run of spaces and tabs. An empty `quote` disables quoting."""

    separator: str
    quote: str

    def split_line(self, line: str) -> TextRow:
        """Split `line` on every separator, including those inside quotes."""
        cells = line.split() if self.separator == " " else line.split(self.separator)
        return list(map(self._unquote_cell, cells)) if self.quote and self.quote in line else cells

    def parse_row(self, lines: list[str], start: int, strict: bool = True) -> tuple[TextRow, int]:
        """Return the row that begins at `lines[start]`, and its line count.

        With `strict`, unbalanced quotes raise `csv.Error`. Without it, only one line is parsed.
        """
        if not self.quote or self.quote not in lines[start]:
            return self.split_line(lines[start]), 1
        end = min(len(lines), start + (MAX_LINES_PER_ROW if strict else 1))
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
        reader = csv.reader(
            (self._normalize_whitespace(lines[index]) + "\n" * strict for index in range(start, end)),
            delimiter=self.separator,
            quotechar=self.quote,
            skipinitialspace=True,
            strict=strict,
        )
        row, line_count = next(reader), reader.line_num
        # TSV files often have no quoting, so two literal quotes must not merge complete rows.
        widths = {line.count("\t") + 1 for line in lines[start : start + line_count]}
        if self.separator == "\t" and line_count > 1 and len(widths) == 1 and min(widths) >= max(len(row), 2):
            return self.split_line(lines[start]), 1
        return row, line_count

    def _normalize_whitespace(self, line: str) -> str:
        """If the separator is a space, replace the unquoted tabs by spaces and remove trailing spaces."""
        if self.separator != " ":
            return line
        segments = line.split(self.quote)
        segments[::2] = [segment.replace("\t", " ") for segment in segments[::2]]
        return self.quote.join(segments).rstrip(" ")

    def _unquote_cell(self, cell: str) -> str:
        stripped = cell.strip()
        is_quoted = len(stripped) > 1 and stripped[0] == stripped[-1] == self.quote
        return stripped[1:-1].replace(self.quote * 2, self.quote) if is_quoted else cell


def detect_dialect(
    block: str, declared_separator: str | None, request: ReadRequest, source: str
) -> tuple[Dialect, TableLayout, list[TextRow]]:
    """Choose the separator that matches the most requested names and then has the most uniform row width.

    Returns:
        The dialect, the layout, and the parsed leading rows of `block`, one entry for each line.
    """
    lines = block.split("\n", HEAD_ROW_COUNT)[:HEAD_ROW_COUNT]
    quote = '"' if request.options.quote is None else request.options.quote
    separators = [separator for separator in SEPARATORS if any(separator in line for line in lines)]
    # A prediction file need not contain the separator that is declared for the training file.
    if declared_separator and any(declared_separator in line for line in lines):
        separators = [declared_separator]
    candidates, failures = [], []
    for dialect in (
        Dialect(separator, quote) for separator in (*separators, NO_SEPARATOR) if separator != quote
    ):
        head = _parse_head(lines, dialect)
        consistency = _score_column_consistency(head, dialect)
        try:
            layout = detect_layout(head, request, source)
        except NnspecError as error:
            failures.append(((0, consistency), error))
        else:
            is_prose = dialect.separator == " " and consistency < 0
            candidates.append(((0 if is_prose else layout.match_count, consistency), dialect, layout, head))
    best = max(candidates, key=lambda candidate: candidate[0], default=None)
    if best is None or any(best[0] < score for score, _ in failures):
        raise max(failures, key=lambda failure: failure[0])[1]
    _, dialect, layout, head = best
    if len(layout.names) == 1:
        dialect = Dialect(NO_SEPARATOR, quote)
        head = _parse_head(lines, dialect)
    start = next(
        (index for index in range(layout.start, len(head)) if head[index] is not CONTINUATION), len(head)
    )
    return dialect, _align_header(replace(layout, start=start), head, dialect), head


def _score_column_consistency(head: list[TextRow], dialect: Dialect) -> float:
    """Return the fraction of rows with the modal width (0 if that is 1), less any `WHITESPACE_PENALTY`."""
    width_counts = Counter(len(row) for row in head if trim_row(row))
    count, width = max(((count, width) for width, count in width_counts.items()), default=(0, 0))
    fraction = count / width_counts.total() if width > 1 else 0.0
    # If tabs leave several numbers in one cell, the file uses both tabs and spaces as separators.
    is_whitespace = dialect.separator == " " or (
        dialect.separator == "\t" and sum(any(map(_has_several_numbers, row)) for row in head) > len(head) / 2
    )
    return fraction - WHITESPACE_PENALTY if is_whitespace else fraction


def _has_several_numbers(cell: str) -> bool:
    return (
        " " in cell.strip()
        and not parse_number_candidates(cell)
        and all(map(parse_number_candidates, cell.split()))
    )


def _parse_head(lines: list[str], dialect: Dialect) -> list[TextRow]:
    """Return one entry for each line: the row that starts there, or `CONTINUATION`."""
    rows: list[TextRow] = []
    while len(rows) < len(lines):
        try:
            row, line_count = dialect.parse_row(lines, len(rows))
        except csv.Error:
            row, line_count = dialect.split_line(lines[len(rows)]), 1
        rows += [row, *[CONTINUATION] * (line_count - 1)]
    return rows


def _align_header(layout: TableLayout, head: list[TextRow], dialect: Dialect) -> TableLayout:
    """Add the name that R's `write.table` omits for its index, or remove the `#` of NumPy's `savetxt`."""
    if layout.header is None or dialect.separator not in "\t ":
        return layout
    widths = {len(trim_row(row)) for row in head[layout.start :] if trim_row(row)}
    if widths == {len(layout.names) + 1}:
        header = ["", *layout.header]
    elif widths == {len(layout.names) - 1} and layout.header[0] == "#":
        header = layout.header[1:]
    else:
        return layout
    return replace(layout, names=deduplicate_names(header), header=header)
