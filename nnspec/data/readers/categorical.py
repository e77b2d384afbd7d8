"""Parsing of binary, category and text columns."""

import re
from collections.abc import Collection, Iterable, Sequence, Sized
from itertools import compress
from typing import Any

import numpy as np

from nnspec.data.core.classes import BOOLEAN_VALUES, MISSING, fold_text, normalize_label
from nnspec.data.core.table import CategoricalColumn
from nnspec.data.readers.batch import RawBatch
from nnspec.data.readers.literals import (
    CATEGORICAL_NULL_VALUES,
    NUMERIC_NULL_VALUES,
    is_missing_value,
    parse_number_candidates,
)
from nnspec.data.readers.numbers import make_cell_error
from nnspec.spec.schema.base import Label

UPPERCASE_CODE = re.compile("[A-Z]{2,5}")
REGION_CODE = re.compile("[A-Z]{2}|EMEA|APAC|APJ|LATAM")
POSSIBLE_FRACTION = re.compile("[^,]*([0-9],|,[0-9])[^,]*")


def has_na_code(cells: Collection[Any]) -> bool:
    """Return whether the distinct `cells` have `NA` as a region code, among codes such as `EU` and `APAC`."""
    texts = {cell.strip() for cell in cells if isinstance(cell, str)}
    codes = [text for text in texts if text.casefold() not in NUMERIC_NULL_VALUES]
    return (
        "NA" in texts
        and all(map(UPPERCASE_CODE.fullmatch, codes))
        and any(REGION_CODE.fullmatch(code) and normalize_label(code) not in BOOLEAN_VALUES for code in codes)
    )


def find_comma_classes(classes: Iterable[Label]) -> list[Label]:
    """Return the classes, such as `0,5 l`, whose possible decimal comma is part of the name."""
    return [label for label in classes if POSSIBLE_FRACTION.fullmatch(fold_text(str(label)))]


def read_classes(
    batch: RawBatch,
    name: str,
    null_values: Sequence[Label],
    classes: Sequence[Label] = (),
    binary: bool = False,
    output_name: str | None = None,
    training_classes: Sequence[Label] = (),
) -> CategoricalColumn:
    """Read a column of class labels. The default null strings, such as `NA`, exclude the declared `classes`.

    For the output `output_name` without `classes`, the training data determines whether `NA` is a class.
    `training_classes` decide whether `None` or `-` is missing, and whether a comma is a decimal mark.
    """
    column, metadata = _read_labels(batch, name), batch.metadata
    if training_classes and metadata.has_decimal_comma:
        column = CategoricalColumn(
            _replace_commas_outside_classes(column.values, training_classes), column.codes
        )
    elif metadata.decimal_mark == ",":
        column = CategoricalColumn(list(map(_replace_decimal_comma, column.values)), column.codes)
    folded_values = list(map(_fold_null_word, column.values))
    if not null_values and NUMERIC_NULL_VALUES.isdisjoint(folded_values):
        return column
    default_nulls = CATEGORICAL_NULL_VALUES
    has_ambiguous_word = not (NUMERIC_NULL_VALUES - default_nulls).isdisjoint(folded_values)
    # `None` and `-` are classes, unless the set of classes is complete without them.
    if classes:
        default_nulls = NUMERIC_NULL_VALUES.difference(map(normalize_label, classes))
    elif has_ambiguous_word and _is_complete(training_classes or column.values, binary):
        default_nulls = NUMERIC_NULL_VALUES.difference(map(_fold_null_word, training_classes))
    if output_name and not classes:
        format_key = f"NA in {output_name}"
        is_full = binary and len(_get_certain_classes(column.values)) > 1
        if metadata.training_formats is None and not is_full and has_na_code(column.values):
            metadata.class_formats[format_key] = "class"
        default_nulls -= {"na"} if format_key in metadata.column_formats else set()
    declared_nulls = set(map(normalize_label, null_values))
    is_missing = [
        folded in default_nulls or (bool(declared_nulls) and normalize_label(value) in declared_nulls)
        for value, folded in zip(column.values, folded_values, strict=True)
    ]
    return _mask_values(column, is_missing)


def read_texts(batch: RawBatch, name: str, null_values: Sequence[Label]) -> CategoricalColumn:
    """Read a text column, in which only blank cells and `null_values` are missing."""
    column = _read_labels(batch, name)
    texts = CategoricalColumn([str(value) for value in column.values], column.codes)
    null_set = {"", *map(str, null_values)}
    return _mask_values(texts, [str(text).strip() in null_set for text in texts.values])


def _fold_null_word(label: Label) -> str | None:
    return label.strip().casefold() if isinstance(label, str) else None


def _get_certain_classes(labels: Iterable[Label]) -> set[Label]:
    return {normalize_label(label) for label in labels if _fold_null_word(label) not in NUMERIC_NULL_VALUES}


def _is_complete(labels: Iterable[Label], binary: bool) -> bool:
    """Return whether `labels`, without null words, are several numbers or both classes of a binary."""
    classes = _get_certain_classes(labels)
    is_numeric = len(classes) > 1 and not any(isinstance(label, str) for label in classes)
    return is_numeric or (binary and len(classes) == 2)


def _read_labels(batch: RawBatch, name: str) -> CategoricalColumn:
    cells = batch.dictionary_encode(name)
    if all(type(cell) in (str, int, bool) for cell in cells.values):
        return CategoricalColumn(*cells)
    values = list(map(_convert_to_label, cells.values))
    for code, value in enumerate(values):
        if not (value is None or isinstance(value, Label)):
            raise make_cell_error(batch, name, cells.find_first_row(code), value, "a string or a number")
    return _mask_values(CategoricalColumn(values, cells.codes), [value is None for value in values])


def _convert_to_label(cell: Any) -> Any:
    """Return a string, a number or None. A container is returned unchanged, for the caller to report."""
    cell = cell.item() if isinstance(cell, np.generic) else cell
    if is_missing_value(cell):
        return None
    if isinstance(cell, bytes):
        return cell.decode(errors="replace")
    is_finite_float = isinstance(cell, float) and not np.isinf(cell)
    return cell if is_finite_float or isinstance(cell, int | Sized) else str(cell)


def _replace_decimal_comma(label: Label) -> Label:
    is_fraction = isinstance(label, str) and label.count(",") == 1 and "," in parse_number_candidates(label)
    return str(label).replace(",", ".") if is_fraction else label


def _replace_commas_outside_classes(labels: list[Label], classes: Sequence[Label]) -> list[Label]:
    """Replace each possible decimal comma by a point, unless the label is one of `classes` with its comma."""
    candidates = [label for label in labels if isinstance(label, str) and POSSIBLE_FRACTION.fullmatch(label)]
    comma_classes = set(map(normalize_label, find_comma_classes(classes) if candidates else ()))
    replaced: dict[Label, Label] = {
        label: label.replace(",", ".") for label in candidates if normalize_label(label) not in comma_classes
    }
    return [replaced.get(label, label) for label in labels]


def _mask_values(column: CategoricalColumn, is_missing: list[bool]) -> CategoricalColumn:
    """Remove the distinct values where `is_missing`, and give their rows the code `MISSING`."""
    if not any(is_missing):
        return column
    is_present = ~np.array([*is_missing, True])
    new_codes = np.where(is_present, np.cumsum(is_present) - 1, MISSING).astype(np.int32)
    return CategoricalColumn(list(compress(column.values, is_present)), new_codes[column.codes])
