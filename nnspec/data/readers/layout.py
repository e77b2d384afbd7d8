"""Detection of the header and the first data row of a text file or a worksheet."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import pairwise

from nnspec.data.readers.column_names import (
    ReadRequest,
    deduplicate_names,
    get_default_name,
)
from nnspec.data.readers.literals import CATEGORICAL_NULL_VALUES, NUMERIC_NULL_VALUES, parse_number_candidates
from nnspec.errors import Location, NnspecError
from nnspec.spec.name_matching import UNIT_SUFFIX, expand_name_ranges, normalize_name

type TextRow = list[str]

HEAD_ROW_COUNT = 100
"""The number of leading rows from which the dialect and the layout are detected."""
MAX_COLUMNS = 100_000
DATA_WORDS = {"true", "false", "unknown", "pending", "tbd"}
"""Words that occur in numeric columns as values, and never as units or types."""
TYPE_ANNOTATION = re.compile(
    r"(string|str|text|char|categor\w+|nominal|factor|int(eger)?|float|double|real|num(ber|eric)?|bool(ean)?"
    r"|date(time)?|object|continuous|discrete)\d*|[(\[<].*[)\]>]|:?--+:?",
    re.IGNORECASE,
)
"""A type name, a bracketed unit, or a Markdown table rule."""


@dataclass(frozen=True)
class TableLayout:
    names: list[str]
    start: int
    """The index of the first data row."""
    header: TextRow | None
    """The header row as the file has it, or None for a file without one."""
    match_count: int = 0
    """The number of header cells that match a requested column."""
    metadata_rows: Sequence[int] = ()
    """The indices of the rows of units, types or survey questions below the header."""

    @cached_property
    def min_width(self) -> int:
        """The minimum cell count of a row, which may omit trailing unnamed columns."""
        return len(self.names) if self.header is None else len(trim_row(self.header))


def detect_layout(head: Sequence[TextRow], request: ReadRequest, source: str) -> TableLayout:
    """Locate the table in `head`, the leading rows of `source`.

    The header is the row with the most requested column names. If no row has any, it is the first
    full-width row, unless that row looks like data or `data.names` is set.
    """
    rows = {index: row for index, row in enumerate(head) if trim_row(row)}
    if not rows:
        raise NnspecError("this file is empty", "Give a table with a header and rows.", Location(source))
    if (width := max(map(len, rows.values()))) > MAX_COLUMNS:
        message = f"a table may have {MAX_COLUMNS:,} columns at most, got {width:,}"
        raise NnspecError(message, "Check `data.separator`.", Location(source))
    declared_names = expand_name_ranges(request.options.names or [])
    first_index, match_count = _find_best_header(rows, request.name_patterns)
    if not match_count or (
        declared_names and match_count < min(len(request.input_patterns), len(trim_row(rows[first_index])))
    ):
        first_index, match_count = _find_first_full_row(rows), 0
    first_row = rows[first_index]
    body = {index: row for index, row in rows.items() if index > first_index}
    body_rows = list(body.values())
    if not match_count and (
        declared_names or not _can_be_header(first_row) or _has_repeated_cell(first_row, body_rows)
    ):
        trimmed_width = max(len(trim_row(row)) for row in (first_row, *body_rows[:1]))
        location = Location(source, first_index + 1)
        names = _select_names(declared_names, len(first_row), trimmed_width, request, location)
        # An earlier row with missing values is data, not a title.
        start = min(
            index for index, row in rows.items() if index == first_index or _is_data_row(row, len(first_row))
        )
        return TableLayout(names, start, None)
    names = deduplicate_names([first_row[0].removeprefix("# "), *first_row[1:]])
    metadata_rows = list(body)[: _count_metadata_rows(body_rows, request.null_values)]
    return TableLayout(names, max([first_index, *metadata_rows]) + 1, first_row, match_count, metadata_rows)


def trim_row(row: TextRow) -> TextRow:
    """Remove the trailing blank cells."""
    end = len(row)
    while end and not row[end - 1].strip():
        end -= 1
    return row[:end]


def _find_best_header(rows: dict[int, TextRow], name_patterns: list[str]) -> tuple[int, int]:
    """Return the index of the plausible header with the most matches, and that count. It is 0 for none."""
    names = set(map(normalize_name, name_patterns))
    globs = [pattern.casefold() for pattern in name_patterns if "*" in pattern and pattern.strip("*")]

    def is_requested(cell: str) -> bool:
        return (
            normalize_name(cell) in names
            or normalize_name(UNIT_SUFFIX.sub("", cell).removeprefix("#")) in names
            or any(fnmatchcase(cell.strip().casefold(), glob) for glob in globs)
        )

    requested_cells = {
        cell for cell in set().union(*rows.values()) if 0 < len(cell) < 1000 and is_requested(cell)
    }
    scores = {
        index: (len(requested_cells.intersection(row)), _count_nonblank(row)) for index, row in rows.items()
    }
    for index, row in sorted(rows.items(), key=lambda item: scores[item[0]], reverse=True):
        if not (matches := requested_cells.intersection(row)):
            break
        # A single match may be a class label that equals a column name.
        is_reliable = (
            len(matches) > 1
            or index == _find_first_full_row(rows)
            or not _has_repeated_cell(row, list(rows.values()))
        )
        if is_reliable and (_can_be_header(row) or not all(map(parse_number_candidates, matches))):
            return index, len(matches)
    return 0, 0


def _count_nonblank(row: TextRow) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _find_first_full_row(rows: dict[int, TextRow]) -> int:
    """Return the index of the first row that has the table's width. Titles and comments are narrower."""
    modal_width = Counter(len(trim_row(row)) for row in reversed(rows.values())).most_common(1)[0][0]
    median_nonblank = sorted(map(_count_nonblank, rows.values()))[len(rows) // 2]
    for index, row in rows.items():
        is_comment = row[0].startswith("# ") and len(row) != len(rows[max(rows)])
        is_full = len(trim_row(row)) >= modal_width or _count_nonblank(row) > max(2, median_nonblank / 2)
        if is_full and not is_comment and len(row) >= modal_width:
            return index
    return min(rows)


def _is_data_row(row: TextRow, width: int) -> bool:
    return len(row) == width and (
        width < 3 or _count_nonblank(row) > 1 or any(map(parse_number_candidates, row))
    )


def _can_be_header(row: TextRow) -> bool:
    """Return whether the numbers in `row`, if any, are an increasing arithmetic sequence or years."""
    numbers = [cell.strip() for cell in row if parse_number_candidates(cell)]
    if not all(number.isdecimal() for number in numbers):
        return False
    steps = {int(right) - int(left) for left, right in pairwise(numbers)}
    is_sequence = len(numbers) > 2 and len(steps) == 1 and min(steps) > 0
    are_years = len(numbers) < len(row) and all(len(number) == 4 for number in numbers)
    return not numbers or is_sequence or are_years


def _has_repeated_cell(row: TextRow, rows: list[TextRow]) -> bool:
    """Return whether a cell of `row` recurs in its column of `rows`, as a class label does but no name."""
    return any(
        cell.strip() and cell == other_cell
        for other_row in rows
        if other_row != row
        for cell, other_cell in zip(row, other_row, strict=False)
    )


def _count_metadata_rows(rows: list[TextRow], null_values: set[str]) -> int:
    """Count the metadata rows at the start of `rows`. Survey tools write two."""
    for count in (2, 1):
        if rows and all(_is_metadata_row(row, rows[count:], null_values) for row in rows[:count]):
            return count
    return 0


def _is_metadata_row(row: TextRow, body: list[TextRow], null_values: set[str]) -> bool:
    """Return whether `row` has the units, types or survey questions of the columns of `body`."""
    cells = [cell.strip().casefold() for cell in row]
    has_values = any(map(parse_number_candidates, cells)) or (DATA_WORDS | null_values) & set(cells)
    if has_values or not body or _has_repeated_cell(row, body):
        return False
    numeric_column_cells = [
        cell
        for cell, column in zip(cells, zip(*body[:10], strict=False), strict=False)
        if any(map(parse_number_candidates, column))
        and all(
            parse_number_candidates(value) or value.strip().casefold() in NUMERIC_NULL_VALUES
            for value in column
        )
    ]
    words = [cell for cell in numeric_column_cells if cell not in NUMERIC_NULL_VALUES]
    if all(TYPE_ANNOTATION.fullmatch(cell) for cell in cells if cell) and (words or "--" in "".join(cells)):
        return True
    if sum(map(bool, numeric_column_cells)) < _count_nonblank(row):
        # A row with text cells and the same word in every numeric column is data with missing values.
        return len(set(words)) > 1
    return len(words) > 1 or (len(cells) > 2 and CATEGORICAL_NULL_VALUES.isdisjoint(filter(None, cells)))


def _select_names(
    declared_names: list[str], width: int, trimmed_width: int, request: ReadRequest, location: Location
) -> list[str]:
    """Return the names of a headerless table, whose rows have `width` cells and `trimmed_width` if trimmed.

    Unless `request` requires the outputs, the table may omit their columns from `declared_names`.
    """
    if not declared_names:
        return list(map(get_default_name, range(width)))
    output_names = set(request.name_patterns) - set(request.input_patterns)
    required_names = [
        name for name in declared_names if request.outputs == "required" or name not in output_names
    ]
    names_by_width = {len(names): names for names in (required_names, declared_names)}
    if names := names_by_width.get(width) or names_by_width.get(trimmed_width):
        return deduplicate_names(names)
    message = f"`names` lists {len(declared_names)} column(s), and this row has {trimmed_width}"
    raise NnspecError(message, "List every column, in order.", location)
