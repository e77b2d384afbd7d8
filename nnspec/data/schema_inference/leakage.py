"""Find inputs that determine the target, alone or in a simple combination. They often leak it."""

from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnspec.data.knots import FloatArray
from nnspec.data.schema_inference.fields import InferredField
from nnspec.data.schema_inference.profiling import ColumnProfile

type Codes = NDArray[np.intp]

MIN_EVIDENCE = 20
"""The number of errors that guessing would make, before a rule without errors counts as a finding."""
MAX_ERROR_RATIO = 0.02
"""A rule's errors as a fraction of those of guessing. It allows for a few mistyped rows."""
MAX_COMBINED_COLUMNS = 200
MAX_COMPARED_COLUMNS = 40
MAX_TERMS = 12
MIN_ROWS_PER_TERM = 3
MAX_RESIDUAL_RATIO = 2e-3
"""A formula's root mean squared residual, relative to the target's standard deviation. It allows rounding."""
INLIER_FRACTION = 0.98


class Leak(NamedTuple):
    columns: list[str]
    relation: str
    """How they determine the target, as a phrase."""


def find_leaks(
    fields: dict[str, InferredField],
    columns: dict[str, ColumnProfile],
    target: ColumnProfile,
    is_numeric: bool,
) -> list[Leak]:
    """Return the inputs among `fields` that determine `target` in its `spread_rows`.

    Single columns are tested first, and combinations among the other columns.
    """
    names = [
        name
        for name, inferred in fields.items()
        if inferred.type in ("number", "binary", "category", "text", "date")
        and columns[name].first_batch is target.first_batch
    ]
    targets = target.spread_sample if is_numeric else _read_codes(target).astype(float)
    rows = np.flatnonzero(~np.isnan(targets) if is_numeric else targets >= 0)
    rows = np.random.default_rng(0).permutation(rows)  # The table may be sorted by the target.
    targets, classes = targets[rows], np.unique(targets[rows], return_inverse=True)[1]
    if len(rows) < MIN_EVIDENCE or not classes.any():
        return []
    leaks, numbers = [], {}
    for name in names:
        is_number = fields[name].type == "number"
        values = columns[name].spread_sample[rows] if is_number else _read_codes(columns[name])[rows]
        if relation := _find_relation(values, classes, is_number, is_numeric):
            leaks.append(Leak([name], relation))
        elif is_number or (fields[name].type == "binary" and columns[name].numeric_count):
            numbers[name] = columns[name].spread_sample[rows]
    return [
        *leaks,
        *(_find_formulas(numbers, targets) if is_numeric else _find_comparisons(numbers, classes)),
    ]


def _read_codes(column: ColumnProfile) -> Codes:
    return column.first_batch.dictionary_encode(column.name, column.spread_rows).codes.astype(np.intp)


def _find_relation(values: np.ndarray, classes: Codes, is_number: bool, is_numeric_target: bool) -> str:
    """Return how `values` `[rows]` determine `classes`, the ranks of the targets, or an empty string."""
    if is_number and _determines_classes(np.isnan(values).astype(np.intp), classes):
        return "by being missing or not"
    if is_number and _is_sorted_by(values, classes, is_numeric_target):
        return "by its order" if is_numeric_target else "by thresholds"
    return "by its value" if _determines_classes(np.unique(values, return_inverse=True)[1], classes) else ""


def _determines_classes(groups: Codes, classes: Codes) -> bool:
    """Return whether each group has one class. A group's first row is no evidence, so it is not counted."""
    order = np.argsort(groups, kind="stable")
    is_repeat = np.diff(groups[order]) == 0
    if is_repeat.mean() < 0.75:  # Duplicated rows share a target too, whichever column groups them.
        return False
    error_count = np.count_nonzero(np.diff(classes[order])[is_repeat])
    return _beats_guessing(error_count, int(is_repeat.sum()), classes)


def _is_sorted_by(values: FloatArray, classes: Codes, is_numeric_target: bool) -> bool:
    """Return whether sorting by `values` makes a numeric target monotone, or each class contiguous."""
    if np.isnan(values).mean() > MAX_ERROR_RATIO:
        return False
    order = np.argsort(values, kind="stable")
    steps = np.diff(classes[order[~np.isnan(values[order])]])
    if is_numeric_target:
        error_count = 2 * min(np.count_nonzero(steps > 0), np.count_nonzero(steps < 0))
        return _beats_guessing(error_count, len(steps), classes)
    boundary_count = int(classes.max())
    return _beats_guessing(np.count_nonzero(steps) - boundary_count, len(steps) - 2 * boundary_count, classes)


def _beats_guessing(error_count: int | np.integer, pair_count: int, classes: Codes) -> bool:
    """Compare `error_count` with the number of `pair_count` random pairs of rows that differ in class."""
    expected_count = pair_count * (1 - np.square(np.bincount(classes) / len(classes)).sum())
    return bool(expected_count >= MIN_EVIDENCE and error_count <= MAX_ERROR_RATIO * expected_count)


def _find_comparisons(numbers: dict[str, FloatArray], classes: Codes) -> Iterator[Leak]:
    """Yield the first pair of columns whose sum, difference or ratio separates the classes."""
    for first, second in combinations(list(numbers)[:MAX_COMPARED_COLUMNS], 2):
        left, right = numbers[first], numbers[second]
        with np.errstate(all="ignore"):
            candidates = {"difference": left - right, "sum": left + right, "ratio": left / right}
        for operation, values in candidates.items():
            if _may_separate(values, classes) and _is_sorted_by(values, classes, is_numeric_target=False):
                yield Leak([first, second], f"by thresholds on their {operation}")
                return


def _may_separate(values: FloatArray, classes: Codes) -> bool:
    """Screen by about a hundred rows, among which the classes must be nearly contiguous."""
    stride = max(len(values) // 128, 1)
    sorted_classes = classes[::stride][np.argsort(values[::stride])]
    return bool(np.count_nonzero(np.diff(sorted_classes)) <= classes.max() + 6)


def _find_formulas(numbers: dict[str, FloatArray], targets: FloatArray) -> Iterator[Leak]:
    """Yield the columns of which the target is a weighted sum, or else a product of powers."""
    names = list(numbers)[:MAX_COMBINED_COLUMNS]
    matrix = np.reshape([numbers[name] for name in names], (len(names), len(targets))).T
    with np.errstate(all="ignore"):
        forms = {
            "as a weighted sum": (np.nan_to_num(matrix), targets),  # A blank term of a total is 0.
            "as a product or ratio": (np.log(matrix), np.log(targets)),
        }
    for relation, (terms, totals) in forms.items():
        if indices := _select_terms(terms, totals):
            yield Leak([names[index] for index in indices], relation)
            return


def _select_terms(terms: FloatArray, totals: FloatArray) -> list[int]:
    """Return few columns of `terms` `[rows, columns]` of which `totals` is an affine function, if any."""
    terms, totals = terms[np.isfinite(totals)], totals[np.isfinite(totals)]
    indices = np.flatnonzero(np.isfinite(terms).sum(axis=0) >= 0.9 * len(terms))
    is_complete = np.isfinite(terms[:, indices]).all(axis=1)
    terms, totals = terms[is_complete][:, indices], totals[is_complete]
    if not len(indices) or len(totals) < max(MIN_EVIDENCE, MIN_ROWS_PER_TERM * len(indices)):
        return []
    # The second fit leaves out the rows that the first fits worst, which may be mistyped.
    residuals = abs(_fit_least_squares(terms, totals)[1])
    is_inlier = residuals <= np.quantile(residuals, INLIER_FRACTION)
    terms, totals = terms[is_inlier], totals[is_inlier]
    if len(totals) - np.unique(totals, return_counts=True)[1].max() < MIN_EVIDENCE:
        return []
    weights, residuals = _fit_least_squares(terms, totals)
    if residuals.std() > MAX_RESIDUAL_RATIO:
        return []
    ranking = np.argsort(-abs(weights))
    for term_count in range(1, min(MAX_TERMS, len(ranking)) + 1):
        if _fit_least_squares(terms[:, ranking[:term_count]], totals)[1].std() <= MAX_RESIDUAL_RATIO:
            return sorted(indices[ranking[:term_count]].tolist())
    return sorted(indices[abs(weights) > MAX_RESIDUAL_RATIO].tolist())


def _fit_least_squares(terms: FloatArray, totals: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the weights and the residuals, after standardizing both sides."""
    matrix = np.column_stack([terms, totals])
    matrix = matrix / np.maximum(abs(matrix).max(axis=0), 1e-300)
    matrix = (matrix - matrix.mean(axis=0)) / np.where(np.ptp(matrix, axis=0) > 0, matrix.std(axis=0), np.inf)
    weights = np.linalg.lstsq(matrix[:, :-1], matrix[:, -1])[0]
    return weights, matrix[:, -1] - matrix[:, :-1] @ weights
