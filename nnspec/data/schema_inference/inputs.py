"""Infer the type of an input from its column's profile, or exclude the column."""

import re
import warnings
from itertools import islice
from typing import Any

import numpy as np

from nnspec.data.core.classes import describe_case_variants
from nnspec.data.readers.batch import dictionary_encode_cells
from nnspec.data.readers.column_names import get_default_name
from nnspec.data.readers.dates import parse_date_cells
from nnspec.data.readers.images import IMAGE_SUFFIXES, open_image
from nnspec.data.readers.literals import is_pillow_image
from nnspec.data.schema_inference.fields import (
    CONSTANT_REASON,
    EMPTY_REASON,
    MAX_DECLARED_CLASSES,
    MAX_INVALID_VALUES,
    MAX_NUMERIC_CLASSES,
    InferredField,
    count_classes,
    format_mixed_type_warning,
    has_leading_zeros,
    infer_number_field,
    is_numeric_column,
)
from nnspec.data.schema_inference.profiling import ColumnProfile
from nnspec.errors import NnspecError

MAX_IMAGE_SIDE = 32
MAX_SAMPLE_STRINGS = 2000
# The maximum number of spellings of a constant, such as `Yes`, `yes` and `YES`.
MAX_SPELLINGS = 8
MIN_CJK_CODE_POINT = 0x2E80
NUMBER_WITH_UNIT = re.compile(r"\s*[-+]?[0-9][0-9.,]* ?([^\s0-9.,+-][^\s0-9]{0,7})\s*")
POSTAL_CODE_NAME = re.compile(r"(zip|post(al)?)[\W_]?code|zip|plz|code postal|우편 ?번호", re.IGNORECASE)
ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid)$|^id[\W_])|[a-z]I[Dd]$")
ROW_KEY_NAME = re.compile(
    r"unnamed\W*\d*|(row\W?)?(index|idx|num|number|names?|key)\W?|row|#|\W*index_level.*"
    r"|(.*[\W_])?(no|nr|ref|serial)\W?|.*(nummer|번호)"
    r"|(account|case|customer|invoice|order|phone|record|serial|ticket)[\W_]?(no|num|number)",
    re.IGNORECASE,
)
AXIS_NAME = re.compile(r"[xt]\d?|.*(time|step|second|minute|hour|day|week|month|year|age).*", re.IGNORECASE)


def infer_input_field(column: ColumnProfile, can_exclude: bool) -> InferredField:
    """Infer an input. If `can_exclude` is set, identifiers, constants and numbers with units are excluded."""
    if column.list_values is not None:
        first_value = next(value for value in column.list_values if np.ndim(value) or is_pillow_image(value))
        if is_pillow_image(first_value):
            return _infer_image(column, first_value)
        return InferredField({"type": "vector", "size": int(np.size(first_value))})
    if not column.numeric_count and not column.string_counts:
        return InferredField(comment=EMPTY_REASON)
    is_numeric = is_numeric_column(column)
    inferred = _infer_from_numbers(column) if is_numeric else _infer_from_strings(column, can_exclude)
    if can_exclude and _is_identifier(column, inferred.type):
        return InferredField(comment="an identifier")
    if can_exclude and _is_constant(column):
        return InferredField(comment=describe_case_variants(column.string_counts) or CONSTANT_REASON)
    return inferred


def _is_constant(column: ColumnProfile) -> bool:
    """Return whether every row has the same value. One value mixed with missing values is informative."""
    is_complete = column.numeric_count + column.string_counts.total() == column.row_count
    return is_complete and column.cardinality <= MAX_SPELLINGS and len(count_classes(column)) < 2


def _is_identifier(column: ColumnProfile, type_: str | None) -> bool:
    """Return whether the column only identifies rows, judging by its name and its unique fraction."""
    has_id_name = bool(ID_NAME.search(column.name) or ROW_KEY_NAME.fullmatch(column.name))
    if type_ in ("category", "text"):
        is_unique_code = type_ == "category" and column.row_count >= 20 and column.unique_fraction > 0.8
        return is_unique_code or (has_id_name and column.unique_fraction > 0.4)
    if type_ != "number" or not column.is_integer or column.unique_fraction < 0.9:
        return False
    return has_id_name or (column.name == column.first_batch.names[0] and _is_row_index(column))


def _is_row_index(column: ColumnProfile) -> bool:
    """Return whether a first column is unnamed, or counts from 0 or 1 and is not named like a time axis."""
    # Without a header every column is unnamed, so more rows are needed as evidence.
    has_evidence = column.first_batch.metadata.has_header or column.row_count >= 100
    is_unnamed = column.name == get_default_name(0) and has_evidence
    is_counter = column.smallest_values[0] in (0, 1) and bool((np.diff(column.sample) == 1).all())
    return is_unnamed or (is_counter and column.row_count >= 20 and not AXIS_NAME.fullmatch(column.name))


def _infer_from_numbers(column: ColumnProfile) -> InferredField:
    inferred = infer_number_field(column)
    has_code_name = ID_NAME.search(column.name) or POSTAL_CODE_NAME.fullmatch(column.name)
    if set(column.value_counts) in ({0, 1}, {-1, 1}):
        inferred.document["type"], inferred.comment = "binary", ""
    elif column.is_integer and (has_code_name or has_leading_zeros(column)):
        inferred.document["type"], inferred.comment = "category", "codes, not quantities"
    elif column.is_categorical:
        inferred.document["type"], inferred.comment = "category", ""
    return inferred


def _infer_from_strings(column: ColumnProfile, can_exclude: bool) -> InferredField:
    strings = [value for value in column.string_counts if isinstance(value, str)][:MAX_SAMPLE_STRINGS]
    first_value = next(iter(column.string_counts), None)
    are_paths = strings and np.mean([text.strip().lower().endswith(IMAGE_SUFFIXES) for text in strings]) > 0.9
    if are_paths or isinstance(first_value, bytes):
        return _infer_image(column, first_value)
    if date_field := _infer_date(column):
        return date_field
    if can_exclude and len(strings) > MAX_NUMERIC_CLASSES and _has_units(column, strings):
        return InferredField(
            comment=f"numbers with a unit, such as {strings[0]!r}; remove the unit to use them"
        )
    if _is_text(column, strings, can_exclude):
        return InferredField({"type": "text"})
    classes = list(count_classes(column))
    document = {"type": "binary" if len(classes) == 2 else "category"}
    warning = format_mixed_type_warning(column)
    if column.has_na_class and len(classes) <= MAX_DECLARED_CLASSES:
        return InferredField({**document, "classes": classes}, warning=warning)
    class_list = ", ".join(map(str, classes[:7]))
    is_short = len(classes) < 7 and len(class_list) < 60
    return InferredField(document, class_list if is_short else f"{len(classes):,} classes", warning)


def _has_units(column: ColumnProfile, strings: list[str]) -> bool:
    units = {match and match[1] for match in map(NUMBER_WITH_UNIT.fullmatch, strings)}
    return None not in units and len(units) <= (3 if column.unique_fraction > 0.8 else 1)


def _is_text(column: ColumnProfile, strings: list[str], can_exclude: bool) -> bool:
    """Return whether `strings` are sentences, or mostly unique names in a column that cannot be excluded."""
    word_count = np.mean([_estimate_word_count(text) for text in strings or [""]])
    is_diverse = column.unique_fraction > (0.1 if len(column.string_counts) > 100 else 0.5)
    are_names = word_count > 1.5 and column.unique_fraction > 0.5
    return bool((word_count >= 3 and is_diverse) or (are_names and not can_exclude))


def _estimate_word_count(text: str) -> float:
    """Count space-separated words, or one word per 2.5 characters of a script without spaces."""
    return max(len(text.split()), sum(ord(character) > MIN_CJK_CODE_POINT for character in text[:200]) / 2.5)


def _infer_date(column: ColumnProfile) -> InferredField | None:
    """Return a date input, an exclusion for ambiguous or inconsistent dates, or `None` for other values."""
    have_digits = [any(map(str.isdigit, str(value))) for value in islice(column.string_counts, 20)]
    if sum(have_digits) < len(have_digits) / 2:
        return None
    cells = dictionary_encode_cells(list(column.string_counts))
    try:
        timestamps = parse_date_cells(column.first_batch, column.name, cells, None, column.null_values)
    except NnspecError as error:
        (problem,) = error.problems
        return InferredField(comment=f"{problem.message}. Add it with `type: date`. {problem.repair}")
    invalid = [value for value, timestamp in zip(cells.values, timestamps, strict=True) if timestamp is None]
    invalid_row_count = sum(column.string_counts[value] for value in invalid)
    is_date = np.isfinite(np.array(timestamps, float))
    date_row_count = np.fromiter(column.string_counts.values(), int)[is_date].sum()
    if date_row_count <= invalid_row_count + column.numeric_count:
        return None
    if len(invalid) > MAX_INVALID_VALUES or invalid_row_count > max(1, date_row_count / 20):
        reason = f"mixes dates such as {cells.values[is_date.argmax()]!r} with {invalid[0]!r}; use one format"
        return InferredField(comment=reason) if len(cells.values) > MAX_NUMERIC_CLASSES else None
    inferred = InferredField({"type": "date"})
    if column.name in (date_formats := column.first_batch.metadata.date_formats):
        inferred.document["format"] = date_formats[column.name]
    if invalid:
        inferred.document["missing"] = list(map(str, invalid))
        inferred.warning = f"holds {invalid[0]!r} among its dates, now listed under `missing`"
    return inferred


def _infer_image(column: ColumnProfile, value: Any) -> InferredField:
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            open_image(value, column.first_batch.metadata.base_directory) as image,
        ):
            size, is_grayscale = [image.height, image.width], image.mode in ("1", "L", "LA", "I;16")
    except Exception:  # Pillow raises many exception types.
        return InferredField(comment=f"images that cannot be opened, such as {value!r:.60}")
    document = {"type": "image", "size": size if max(size) <= MAX_IMAGE_SIDE else [MAX_IMAGE_SIDE] * 2}
    return InferredField({**document, "color": False} if is_grayscale else document, "height, width")
