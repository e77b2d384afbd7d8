"""Parsing of number and vector columns.

A batch converts plain numbers in bulk. The remaining cells are parsed here, once for each distinct value.
"""

import json
import math
from collections.abc import Iterable, Sequence
from decimal import Decimal
from itertools import chain
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnspec.data.core.classes import get_numeric_labels, normalize_label
from nnspec.data.readers.batch import DictionaryColumn, PythonBatch, RawBatch, SourceMetadata
from nnspec.data.readers.literals import (
    DECIMAL_COMMA_SEPARATORS,
    NO_SEPARATOR,
    NUMERIC_NULL_VALUES,
    NumberCandidates,
    find_explicit_decimal_marks,
    has_three_digit_integer,
    infer_decimal_mark,
    is_missing_value,
    parse_number_candidates,
)
from nnspec.errors import NnspecError, truncate_text
from nnspec.spec.schema.base import Label


def read_numbers(batch: RawBatch, names: Sequence[str], null_values: Sequence[Label]) -> NDArray[Any]:
    """Return the columns `names` as `[rows, len(names)]`, with NaN for a missing value."""
    matrix = batch.parse_plain_numbers(names)
    if matrix.dtype.kind == "f" and not _is_all_finite(matrix):
        matrix = matrix.astype(np.float64)
        for index in np.flatnonzero(~np.isfinite(matrix).all(axis=0)).tolist():
            rows, cells, numbers = parse_remaining_cells(batch, names[index], matrix[:, index], null_values)
            matrix[rows, index] = decode_numbers(batch, names[index], cells, numbers, "a number", rows)
    return _mask_and_downcast(matrix, null_values)


def read_lists(batch: RawBatch, name: str, width: int | None, null_values: Sequence[Label]) -> NDArray[Any]:
    """Return a column that has a list in each cell as `[rows, width]`. If None, `width` is inferred."""
    cells = batch.get_list_cells(name)
    if cells is None:
        values, codes = batch.dictionary_encode(name)
        lists = [*map(_parse_list, values), None]
        cells = [lists[code] for code in codes]
    try:
        matrix = np.asarray(cells).reshape(batch.row_count, -1)
    except ValueError:
        return _read_irregular_lists(batch, name, cells, width, null_values)
    if matrix.dtype.kind in "biuf" and width in (None, matrix.shape[1]) and not np.isinf(matrix).any():
        return _mask_and_downcast(matrix, null_values)
    return _read_irregular_lists(batch, name, cells, width, null_values)


def parse_remaining_cells(
    batch: RawBatch, name: str, plain_numbers: NDArray[np.float64], null_values: Sequence[Label]
) -> tuple[NDArray[np.intp], DictionaryColumn, list[float | None]]:
    """Parse the cells of column `name` for which `plain_numbers` `[rows]` is not finite.

    Returns:
        The indices of the parsed rows, their dictionary-encoded cells, and for each distinct cell its
        number, NaN if it is a missing value, or None if it is not a number.
    """
    rows = np.flatnonzero(~np.isfinite(plain_numbers))
    cells = batch.dictionary_encode(name, rows)
    # The decimal mark is inferred from the whole column, so one formatted number requires all rows.
    if any(isinstance(cell, str) and parse_number_candidates(cell) for cell in cells.values):
        rows, cells = np.arange(len(plain_numbers)), batch.dictionary_encode(name)
    null_set = set(map(normalize_label, null_values)) | NUMERIC_NULL_VALUES
    literals = {
        cell: candidates
        for cell in cells.values
        if isinstance(cell, str)
        and (candidates := parse_number_candidates(cell))
        and cell.strip() not in null_set
    }
    values, problems = _resolve_literals(literals, batch.metadata)
    numbers = [
        values.get(cell) if isinstance(cell, str) and cell in literals else _parse_non_literal(cell, null_set)
        for cell in cells.values
    ]
    # In a mostly non-numeric column, an ambiguous literal counts as one more non-numeric value.
    if problems and numbers.count(None) - len(problems) <= len(literals):
        cell = next(cell for cell in literals if cell in problems)
        row = cells.find_first_row([str(value) for value in cells.values].index(cell))
        reason, hint = problems[cell]
        raise batch.make_error(row, name, f"{name} is {cell!r}, {reason}", hint)
    return rows, cells, [None if number is not None and math.isinf(number) else number for number in numbers]


def _resolve_literals(
    literals: dict[str, NumberCandidates], metadata: SourceMetadata
) -> tuple[dict[str, float], dict[str, tuple[str, str]]]:
    """Choose a column's decimal mark. Return the valid cells' values, and a reason and hint for the rest."""
    mark = infer_decimal_mark(literals.values()) or metadata.decimal_mark
    # The other batches of a chunked file are parsed with the file's mark, so this one cannot differ.
    is_conflicting = metadata.is_chunked and mark not in (None, metadata.decimal_mark or ".")
    is_point_ambiguous = (
        mark is None and not metadata.is_legacy and _may_group_with_points(literals, metadata)
    )
    values, problems = {}, {}
    for cell, candidates in literals.items():
        is_ambiguous = is_conflicting or is_point_ambiguous or (mark is None and "," in cell)
        if is_ambiguous and len(set(candidates.values())) > 1:
            problems[cell] = (
                f"which may be {candidates['.']:.15g} or {candidates[',']:.15g}",
                "Set `data.decimal` to point or comma, in the spec or with --set.",
            )
        else:
            values[cell] = candidates.get(mark or ".", next(iter(candidates.values())))
    if metadata.is_legacy:
        return values, problems
    problems |= _find_repeated_decimal_marks(literals, metadata.decimal_mark)
    if percentages := [cell for cell in values if "%" in cell or "\uff05" in cell]:
        # In a column with `45%`, a plain 12 may be a percentage without its sign.
        max_fraction = max(1, *(abs(values[cell]) / 100 for cell in percentages))
        problem = (
            f"which has no percent sign, beside {percentages[0]!r}",
            "Write the percent sign in every cell of this column, or in none.",
        )
        problems |= {
            cell: problem for cell in values.keys() - percentages if abs(values[cell]) > max_fraction
        }
        values |= {cell: float(Decimal(repr(values[cell])) / 100) for cell in percentages}
    return {cell: value for cell, value in values.items() if cell not in problems}, problems


def _may_group_with_points(cells: Iterable[str], metadata: SourceMetadata) -> bool:
    """Return whether there is evidence that the point in `1.210` may be a thousands separator."""
    training_has_decimal_comma = "," in (metadata.training_formats or {}).values()
    return (
        metadata.separator in DECIMAL_COMMA_SEPARATORS
        # A single-column file has no separator that indicates its locale.
        or (metadata.separator == NO_SEPARATOR and training_has_decimal_comma)
        or has_three_digit_integer(cells)
    )


def _find_repeated_decimal_marks(
    literals: dict[str, NumberCandidates], file_mark: str | None
) -> dict[str, tuple[str, str]]:
    """Find cells such as `20.926.106` in a decimal-point column: fractions that a spreadsheet corrupted."""
    marks = find_explicit_decimal_marks(literals) or {file_mark or ""}
    return {
        cell: (f"which repeats the decimal mark {mark!r}", f"Correct the cell, or add `missing: [{cell!r}]`.")
        for mark, other_mark in (".,", ",.")
        if mark in marks
        for cell in literals
        if cell.count(mark) > 1 and other_mark not in cell
    }


def _parse_non_literal(cell: Any, null_set: set[Label]) -> float | None:
    """Convert a Boolean word, a missing value or a Python number. Return None for any other cell."""
    if isinstance(cell, str):
        word = normalize_label(cell)
        is_null = word in null_set or cell.strip() in null_set
        return math.nan if is_null else {"true": 1.0, "false": 0.0}.get(str(word))
    if isinstance(cell, Real | Decimal | np.bool_):
        return float(cell) if not isinstance(cell, int) or abs(cell) < 1e308 else None
    return math.nan if is_missing_value(cell) else None


def decode_numbers(
    batch: RawBatch,
    name: str,
    cells: DictionaryColumn,
    numbers: list[float | None],
    expected: str,
    rows: NDArray[np.intp] | None = None,
) -> NDArray[np.float64]:
    """Expand `numbers`, one for each of `cells.values`, to one for each row.

    A None in `numbers` raises an error that the cell should be `expected`. `rows` has the row indices
    of `cells` in `batch`, if they are a subset.
    """
    if None in numbers:
        index = int(np.array([number is None for number in (*numbers, 0)])[cells.codes].argmax())
        row = index if rows is None else int(rows[index])
        raise make_cell_error(batch, name, row, cells.values[cells.codes[index]], expected)
    return np.array([*numbers, np.nan], np.float64)[cells.codes]


def make_cell_error(batch: RawBatch, name: str, row: int, cell: Any, expected: str) -> NnspecError:
    actual = truncate_text(repr(cell))
    hint = f"Correct the cell or, if it denotes a missing value, add `missing: [{actual}]`."
    return batch.make_error(row, name, f"{name} should be {expected}, got {actual}", hint)


def _is_all_finite(matrix: NDArray[Any]) -> bool:
    # The scalar test is faster, which matters when one row is predicted.
    return math.isfinite(matrix.item()) if matrix.size == 1 else bool(np.isfinite(matrix).all())


def _mask_and_downcast(matrix: NDArray[Any], null_values: Sequence[Label]) -> NDArray[Any]:
    """Replace numeric `null_values` by NaN, and convert losslessly to uint8, float32 or float64."""
    if null_values:
        sentinels = np.array(
            get_numeric_labels(null_values), matrix.dtype if matrix.dtype.kind == "f" else float
        )
        if (is_null := np.isin(matrix, sentinels)).any():
            matrix = np.where(is_null, np.nan, matrix)
    is_vector = matrix.shape[1] > 1 and matrix.size
    if is_vector and matrix.dtype != np.uint8 and matrix.min() >= 0 and matrix.max() < 256:
        as_bytes = matrix.astype(np.uint8)
        matrix = as_bytes if (as_bytes == matrix).all() else matrix
    return matrix if matrix.dtype in (np.uint8, np.float32, np.float64) else matrix.astype(np.float64)


def _parse_list(cell: Any) -> Any:
    """Parse `[1, 2, 3]`, `[1 2 3]` or `1 2 3`. A cell that is not a string is returned unchanged."""
    try:
        return json.loads(cell) if isinstance(cell, str) else cell
    except ValueError, RecursionError:
        is_null = normalize_label(cell) in NUMERIC_NULL_VALUES
        return None if is_null else cell.strip(" [()]").replace(",", " ").split()


def _read_irregular_lists(
    batch: RawBatch, name: str, cells: Any, width: int | None, null_values: Sequence[Label]
) -> NDArray[Any]:
    """Parse lists element by element: the slow path for missing values, string elements and errors."""
    lists = {
        row: np.array(cell, object).ravel() for row, cell in enumerate(cells) if not is_missing_value(cell)
    }
    width = width or max(len(next(iter(lists.values()), ())), 1)
    for row, elements in lists.items():
        if len(elements) != width:
            message = f"{name} should hold {width} number(s), got {len(elements)}"
            raise batch.make_error(row, name, message, "Give every row a list of that length.")
    # The flattened column keeps its index and line numbers, so that an error has the original location.
    columns = dict.fromkeys(batch.names) | {name: list(chain.from_iterable(lists.values()))}
    lines = np.repeat(batch.line_numbers[list(lists)], width)
    flattened = PythonBatch(columns, batch.metadata, len(lines), lines)
    matrix = np.full((batch.row_count, width), np.nan)
    matrix[list(lists)] = read_numbers(flattened, [name], null_values).reshape(-1, width)
    return matrix
