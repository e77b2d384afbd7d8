"""ONNX nodes that convert raw columns to a graph's inputs, as `predict` does on the host."""

from typing import Any

import numpy as np

from nnspec.compiler.features import CODES, NUMBERS
from nnspec.data.core.classes import MISSING, UNSEEN, get_class_indices, get_numeric_labels
from nnspec.data.encoding import encode_binary
from nnspec.data.preprocessing_state import NumericStats
from nnspec.data.readers.batch import PythonBatch, SourceMetadata
from nnspec.data.readers.categorical import read_classes
from nnspec.data.readers.dates import parse_date_markers
from nnspec.data.readers.literals import NUMERIC_NULL_VALUES
from nnspec.interop.onnx.builder import OnnxBuilder
from nnspec.interop.onnx.label_lookup import add_exact_lookup, add_normalized_lookup, replace_decimal_commas
from nnspec.model.model import Model

MAX_EXACT_INTEGER = 2**53
"""From here on, several integers share one float64, so such classes are passed as strings."""


def export_inputs(builder: OnnxBuilder, model: Model) -> dict[str, str]:
    """Declare an ONNX input for each column, and return the tensor for each input node of the graph."""
    blocks: dict[str, list[str]] = {}
    for name, stats in model.fitted.inputs.items():
        if isinstance(stats, NumericStats):
            node, block = NUMBERS, _export_numbers(builder, model, name, stats)
        else:
            node, block = CODES, _export_codes(builder, model, name)
        if not model.fitted.row_count:  # `predict` then raises on a missing value too.
            is_missing = builder("IsNaN", block) if node == NUMBERS else builder("Less", block, np.int64(0))
            message = f"{name} is missing or unknown, and this model has no training rows to impute it from"
            block = builder.add_assertion(block, is_missing, message)
        blocks.setdefault(node, []).append(block)
    inputs = {node: builder.concat_columns(tensors) for node, tensors in blocks.items()}
    if numbers := inputs.get(NUMBERS):
        message = "an input is infinite, or too large for float32"
        inputs[NUMBERS] = builder.add_assertion(numbers, builder("IsInf", numbers), message)
    return inputs


def _export_numbers(builder: OnnxBuilder, model: Model, name: str, stats: NumericStats) -> str:
    """Return the input `name` minus its offset, as float32 `[rows, width]`, with NaN where it is missing."""
    spec, input_spec = model.spec, model.spec.inputs[name]
    if stats.classes:
        levels = encode_binary(np.array([0, 1, UNSEEN, MISSING]), stats.classes)[:, 0]
        codes = _export_codes(builder, model, name)
        values = builder("Gather", levels, codes)  # Negative codes index from the end.
    elif input_spec.type in ("vector", "image"):
        values = builder.add_input(spec.get_column_name(name), np.float64, stats.width)
    else:
        values = builder.expand_to_column(builder.add_input(spec.get_column_name(name), np.float64))
    null_values = [] if stats.classes else spec.get_null_values(name)
    markers = get_numeric_labels(null_values)
    if input_spec.type == "date":
        markers += parse_date_markers(
            null_values, input_spec.format, model.fitted.column_formats.get(spec.get_column_name(name))
        )
    for marker in markers:
        values = builder("Where", builder("Equal", values, np.float64(marker)), np.float64("nan"), values)
    centered = builder("Sub", values, stats.float64_offset) if stats.float64_offset.any() else values
    return builder.add_cast(centered, np.float32)


def _export_codes(builder: OnnxBuilder, model: Model, name: str) -> str:
    """Return the class index, `MISSING` or `UNSEEN` of each value of the input `name`, `[rows, 1]`."""
    spec, classes = model.spec, model.fitted.get_classes(name)
    input_spec: Any = spec.inputs[name]
    null_values = spec.get_null_values(name)
    has_strings = any(isinstance(label, str) or abs(label) >= MAX_EXACT_INTEGER for label in classes)
    column = builder.add_input(spec.get_column_name(name), object if has_strings else np.float64)
    keys: list[Any]
    if has_strings:
        keys = list(dict.fromkeys(map(str, [*classes, *null_values, *sorted(NUMERIC_NULL_VALUES)])))
    else:
        keys = [*dict.fromkeys(map(float, [*classes, *get_numeric_labels(null_values)])), np.nan]
    # The table reader assigns each key's code, so that the export cannot disagree with `predict`.
    metadata = SourceMetadata(decimal_mark=spec.data.decimal, training_formats=model.fitted.column_formats)
    batch = PythonBatch({name: keys}, metadata)
    declared_classes, is_binary = input_spec.classes or (), input_spec.type == "binary"
    labels = read_classes(batch, name, null_values, declared_classes, is_binary, training_classes=classes)
    key_codes = get_class_indices(labels, classes).tolist()
    codes = add_exact_lookup(builder, column, dict(zip(keys, key_codes, strict=True)))
    if has_strings:  # Only the strings that the hash table does not contain are normalized.
        missing_keys = [key for key, code in zip(keys, key_codes, strict=True) if code == MISSING]
        null_words = [key for key in missing_keys if key in NUMERIC_NULL_VALUES]
        unmatched_rows = builder("Transpose", builder("NonZero", builder("Equal", codes, np.int64(UNSEEN))))
        strings, _, inverse = builder.add_node("Unique", 3, builder("GatherND", column, unmatched_rows))
        if metadata.has_decimal_comma:
            strings = replace_decimal_commas(builder, strings, classes)
        string_codes = add_normalized_lookup(builder, strings, classes, null_words, null_values)
        codes = builder("ScatterND", codes, unmatched_rows, builder("Gather", string_codes, inverse))
    return builder.expand_to_column(codes)
