"""Tests that compare columns: target leakage, and sentinel numbers that stand for missing values."""

from collections import Counter

import numpy as np

from nnspec.data.scaling import get_evenly_spaced_rows
from nnspec.data.schema_inference.fields import MAX_NUMERIC_CLASSES, InferredField
from nnspec.data.schema_inference.profiling import SAMPLE_ROW_COUNT, ColumnProfile
from nnspec.spec.name_matching import normalize_name

MIN_LEAK_TEST_ROWS = 20
COMMON_SENTINELS = (-99, -999, -9999, -99999)


def is_target_leak(column: ColumnProfile, target: ColumnProfile, target_type: str | None) -> bool:
    """Return whether `column` duplicates `target`, possibly with other labels or in other units."""
    is_comparable = column.first_batch is target.first_batch and column.list_values is None
    if not is_comparable or column.first_batch.row_count < MIN_LEAK_TEST_ROWS:
        return False
    return _has_same_numbers(column, target) if target_type == "number" else _has_same_classes(column, target)


def _has_same_classes(column: ColumnProfile, target: ColumnProfile) -> bool:
    """Return whether the values of both columns correspond one to one, with a mean of 5+ rows per value."""
    if column.cardinality > 2 * target.cardinality:
        return False
    batch = column.first_batch
    rows = np.arange(batch.row_count)[get_evenly_spaced_rows(batch.row_count, SAMPLE_ROW_COUNT)]
    codes, target_codes = (
        batch.dictionary_encode(name, rows).codes.astype(np.int64) + 1 for name in (column.name, target.name)
    )
    pair_count = len(np.unique(codes * (target_codes.max() + 1) + target_codes))
    return 1 < pair_count == len(np.unique(codes)) == len(np.unique(target_codes)) <= len(codes) / 5


def _has_same_numbers(column: ColumnProfile, target: ColumnProfile) -> bool:
    """Return whether both are equal, or `column` is named after `target` and is an affine function of it."""
    samples = np.array([column.sample, target.sample])
    samples = samples[:, ~np.isnan(samples).any(axis=0)]
    if samples.shape[1] < MIN_LEAK_TEST_ROWS or not np.ptp(samples, axis=1).all():
        return False
    has_similar_name = normalize_name(target.name) in normalize_name(column.name)
    with np.errstate(all="ignore"):
        return bool(
            (has_similar_name and abs(np.corrcoef(samples)).min() > 0.9999) or np.array_equal(*samples)
        )


def find_missing_sentinels(columns: dict[str, ColumnProfile]) -> dict[str, int]:
    """Return by column an outlying minimum that is a common sentinel, or that three or more columns share."""
    minima = {
        name: int(column.smallest_values[0])
        for name, column in columns.items()
        if _has_outlying_minimum(column)
    }
    counts = Counter(minima.values())
    return {name: value for name, value in minima.items() if value in COMMON_SENTINELS or counts[value] > 2}


def _has_outlying_minimum(column: ColumnProfile) -> bool:
    if len(column.value_counts) <= MAX_NUMERIC_CLASSES:
        return False
    minimum, next_value = column.smallest_values
    is_separated = next_value >= 0 or next_value - minimum > column.maximum - next_value
    return minimum.is_integer() and minimum <= -9 and is_separated


def apply_missing_sentinel(
    inferred: InferredField, column: ColumnProfile, sentinels: dict[str, int]
) -> InferredField:
    """List a number's sentinel under `missing`, or warn if -1 may be one, and return `inferred`."""
    if inferred.type != "number":
        return inferred
    if column.name in sentinels:
        add_sentinels(inferred, [sentinels[column.name]])
        inferred.comment = f"{column.smallest_values[1]:.10g} to {column.maximum:.10g}"
    elif len(column.value_counts) > 10 and column.smallest_values[0] == -1 and column.smallest_values[1] >= 0:
        inferred.add_warning(
            "has no negative number but -1; if that means missing, add --set data.missing=-1"
        )
    return inferred


def add_sentinels(inferred: InferredField, sentinels: list[int]) -> None:
    inferred.add_missing_values(sentinels)
    inferred.add_warning(f"holds {sentinels[0]} far below its other numbers, now listed under `missing`")
