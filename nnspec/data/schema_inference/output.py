"""Infer the type of the output from its column's profile."""

import re

from nnspec.data.core.classes import describe_case_variants, normalize_label
from nnspec.data.readers.literals import parse_number_candidates
from nnspec.data.schema_inference.counts import is_count
from nnspec.data.schema_inference.fields import (
    MAX_DECLARED_CLASSES,
    MAX_NUMERIC_CLASSES,
    InferredField,
    count_classes,
    find_boolean_labels,
    format_mixed_type_warning,
    get_non_numeric_values,
    has_leading_zeros,
    infer_number_field,
    is_numeric_column,
)
from nnspec.data.schema_inference.inputs import infer_input_field
from nnspec.data.schema_inference.profiling import MAX_DISTINCT_NUMBERS, ColumnProfile
from nnspec.errors import Location, NnspecError
from nnspec.spec.schema.base import Label

CLASS_COLUMN_NAME = re.compile(r"class|label|categor|digit|species", re.IGNORECASE)


def infer_output_field(column: ColumnProfile, requested_type: str | None) -> InferredField:
    if column.list_values is not None:
        if (inferred := infer_input_field(column, can_exclude=False)).type != "vector":
            raise _make_error(column, "holds images, which can only be inputs", "Choose another target.")
        return inferred
    is_numeric, counts = is_numeric_column(column), count_classes(column)
    case_variants = describe_case_variants(column.string_counts)
    if len(counts) < 2 and not (counts and requested_type == "number"):
        if case_variants:
            raise _make_error(column, f"has one class: {case_variants}", "Write the spec by hand.")
        problem = f"holds {len(counts)} distinct value(s), so there is nothing to learn"
        raise _make_error(column, problem, "Choose another target, or add rows.")
    type_ = requested_type or _infer_type(column, len(counts), is_numeric)
    _validate_type(column, type_, list(counts), was_requested=requested_type is not None)

    inferred = (
        infer_number_field(column) if is_numeric else InferredField(warning=format_mixed_type_warning(column))
    )
    inferred.document["type"] = type_
    has_few_values = 2 < len(counts) <= min(MAX_NUMERIC_CLASSES, column.row_count / 2)
    if requested_type is None and is_numeric and column.is_integer and has_few_values:
        alternative = "number" if type_ == "category" else "category"
        inferred.add_warning(
            f"holds {len(counts)} integers and was read as a {type_}; --type {alternative} changes that"
        )
    if type_ != "number":
        _add_classes(inferred, column, counts)
        inferred.add_warning(case_variants)
    if column.na_count and not is_numeric:
        interpretation = (
            "a class; if it is not, add --set data.missing=NA"
            if column.has_na_class
            else "a missing value; if it is a class, add it to `classes`"
        )
        inferred.add_warning(f"NA in {column.na_count:,} row(s) is read as {interpretation}")
    return inferred


def _add_classes(inferred: InferredField, column: ColumnProfile, counts: dict[Label, int]) -> None:
    """Declare the classes if they are few, and warn about rare ones, which may be typos."""
    if len(counts) <= MAX_DECLARED_CLASSES and not _has_numeric_codes(column):
        # Booleans are predicted as `true` and `false`, so another spelling, such as `TRUE`, stays a string.
        labels = find_boolean_labels(column) if list(counts) == [False, True] else None
        classes = labels if labels and labels != ["false", "true"] else list(counts)
        inferred.document["classes"], inferred.comment = classes, ""
    else:
        inferred.comment = f"{len(counts):,} classes" if len(counts) <= MAX_DISTINCT_NUMBERS else ""
    max_rare_count = min(2, max(counts.values()) / 20)
    if rare_classes := [label for label, count in counts.items() if count <= max_rare_count]:
        inferred.add_warning(
            f"{len(rare_classes):,} class(es) such as {rare_classes[0]!r} have only one or two rows; "
            "if those are typos, correct them or list them under `missing`"
        )


def _infer_type(column: ColumnProfile, class_count: int, is_numeric: bool) -> str:
    if class_count == 2 and (column.is_integer or not is_numeric):
        return "binary"
    if not is_numeric or has_leading_zeros(column) or column.is_categorical:
        return "category"
    minimum = column.smallest_values[0]
    is_consecutive = minimum in (-1, 0, 1) and column.maximum - minimum == class_count - 1
    has_class_name = CLASS_COLUMN_NAME.search(column.name) and class_count <= MAX_DISTINCT_NUMBERS
    has_repeated_integers = column.is_integer and 3 * class_count <= column.numeric_count
    has_few_codes = is_consecutive and class_count <= MAX_NUMERIC_CLASSES
    resembles_classes = has_class_name or (has_few_codes and not is_count(column))
    return "category" if has_repeated_integers and resembles_classes else "number"


def _validate_type(column: ColumnProfile, type_: str, classes: list[Label], was_requested: bool) -> None:
    if type_ == "number" and not is_numeric_column(column):
        example = next(iter(get_non_numeric_values(column)), column.first_values[0])
        problem = f"cannot be a number: it holds {example!r}"
        raise _make_error(column, problem, "Use --type category.", column.first_string_location)
    if type_ == "binary" and len(classes) > 2:
        raise _make_error(column, f"has {classes[:10]}, and a binary has two classes", "Use --type category.")
    if (
        type_ == "category"
        and not was_requested
        and len(classes) > max(MAX_NUMERIC_CLASSES, column.row_count / 2)
    ):
        problem = f"holds mostly unique strings, such as {classes[0]!r}"
        raise _make_error(column, problem, "Choose another target, or override with --type category.")


def _make_error(
    column: ColumnProfile, problem: str, hint: str, location: Location | None = None
) -> NnspecError:
    location = location or Location(column.first_batch.metadata.source)
    return NnspecError(f"the target {column.name!r} {problem}", hint, location)


def _has_numeric_codes(column: ColumnProfile) -> bool:
    """Return whether a value such as `007` or `5%` was profiled as a number, but is a string as a class."""
    values = column.first_batch.dictionary_encode(column.name).values
    strings = (value for value in values if isinstance(value, str))
    return any(parse_number_candidates(text) and isinstance(normalize_label(text), str) for text in strings)
