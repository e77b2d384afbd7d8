"""An inferred input or output, and the column tests that input and output inference share."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nnspec.data.core.classes import BOOLEAN_LITERALS, get_class_indices, infer_classes, normalize_label
from nnspec.data.core.table import CategoricalColumn
from nnspec.data.readers.literals import NUMERIC_NULL_VALUES
from nnspec.data.schema_inference.profiling import ColumnProfile
from nnspec.spec.schema.base import Label

MAX_INVALID_VALUES = 50
MAX_NUMERIC_CLASSES = 20
MAX_DECLARED_CLASSES = 40
# Two reasons for excluding a column, which later steps test for.
EMPTY_REASON, CONSTANT_REASON = "empty", "constant"


@dataclass
class InferredField:
    """The spec entry of an input or output. An empty `document` means that the column is excluded."""

    document: dict[str, Any] = field(default_factory=dict)
    comment: str = ""
    """The YAML comment beside the entry, or the reason for the exclusion."""
    warning: str = ""
    """A message that `init` logs."""
    stem: str = ""
    """The name for a vector of several columns."""

    @property
    def type(self) -> str | None:
        return self.document.get("type")

    def add_warning(self, warning: str) -> None:
        self.warning = "; ".join(filter(None, (self.warning, warning)))

    def add_missing_values(self, values: Iterable[Label]) -> None:
        self.document["missing"] = list(dict.fromkeys([*self.document.get("missing", ()), *values]))


def is_numeric_column(column: ColumnProfile) -> bool:
    """Return whether `column` holds numbers, apart from a few strings that are typos or null values."""
    invalid = get_non_numeric_values(column)
    if not invalid:
        return column.numeric_count > 0 and (len(column.value_counts) > 1 or not column.string_counts)
    are_rare = invalid.total() <= max(1, column.numeric_count / 20) and invalid.total() < column.numeric_count
    are_null_values = len(invalid) <= 3 and len(column.value_counts) > MAX_NUMERIC_CLASSES
    are_scalars = all(isinstance(value, str | float) for value in invalid)
    can_ignore = are_scalars and len(invalid) <= MAX_INVALID_VALUES and (are_rare or are_null_values)
    return can_ignore and not _is_mixed_boolean(column)


def count_classes(column: ColumnProfile) -> dict[Label, int]:
    """Return the row count of each class, in class order."""
    counts: Counter[Any] = column.value_counts.copy()
    if counts.keys() <= {0, 1} and (labels := find_boolean_labels(column)):
        counts = Counter({labels[int(value)]: count for value, count in counts.items()})
    na_counts = Counter({"NA": column.na_count} if column.has_na_class else {})
    return _merge_spellings(
        counts if is_numeric_column(column) else column.string_counts + counts + na_counts
    )


def find_boolean_labels(column: ColumnProfile) -> list[Label] | None:
    """Return `[false, true]` as `column` spells them, if it does. Its profile counts them as 0 and 1."""
    for value in column.first_values:
        if isinstance(value, bool | np.bool_):
            return [False, True]
        if isinstance(value, str) and normalize_label(value) in BOOLEAN_LITERALS:
            change_case = str.upper if value.isupper() else str.title if value.istitle() else str.lower
            return [change_case("false"), change_case("true")]
    return None


def get_non_numeric_values(column: ColumnProfile) -> Counter[Any]:
    """Return the counts of the values that a numeric column reads as neither a number nor a missing value."""
    return Counter(
        {
            value: count
            for value, count in column.string_counts.items()
            if str(value).strip().casefold() not in NUMERIC_NULL_VALUES
        }
    )


def has_leading_zeros(column: ColumnProfile) -> bool:
    """Return whether a value looks like a postal code. Two digits are more likely an hour or a month."""
    return any(isinstance(value, str) and re.fullmatch(r"0[0-9]{2,}", value) for value in column.first_values)


def infer_number_field(column: ColumnProfile) -> InferredField:
    inferred = InferredField({"type": "number"}, f"{column.smallest_values[0]:.10g} to {column.maximum:.10g}")
    if invalid := [str(value) for value in get_non_numeric_values(column)]:
        inferred.document["missing"] = invalid
        line = f" (line {location.line})" if (location := column.first_string_location) else ""
        others = f" and {len(invalid) - 1} other string(s)" if len(invalid) > 1 else ""
        inferred.warning = (
            f"holds {invalid[0][:40]!r}{line}{others} among its numbers, now listed under `missing`"
        )
    return inferred


def format_mixed_type_warning(column: ColumnProfile) -> str:
    if not (strings := get_non_numeric_values(column)) or column.numeric_count < strings.total() / 4:
        return ""
    return f"mixes numbers with strings such as {next(iter(strings))!r}, so each value is a class"


def _merge_spellings(value_counts: Counter[Any]) -> dict[Label, int]:
    """Return the row count of each class, summed over its spellings."""
    ranked = value_counts.most_common()
    column = CategoricalColumn(
        [_to_label(value) for value, _ in ranked], np.arange(len(ranked), dtype=np.int32)
    )
    classes = infer_classes(column)
    totals = np.bincount(get_class_indices(column, classes), [count for _, count in ranked], len(classes))
    return dict(zip(classes, map(int, totals), strict=True))


def _to_label(value: Any) -> Label:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, Label) else str(value)


def _is_mixed_boolean(column: ColumnProfile) -> bool:
    """Return whether the strings and numbers together form two classes, as a `yes` among 0s and 1s does."""
    return (
        len(column.value_counts) <= 2
        and len(_merge_spellings(column.string_counts + column.value_counts)) == 2
    )
