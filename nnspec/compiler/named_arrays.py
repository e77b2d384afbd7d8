"""Conversions between the graph's inputs and the named arrays, in raw units, that `Network` takes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nnspec.compiler.heads import Head
from nnspec.data.core.classes import get_class_indices
from nnspec.data.core.table import CategoricalColumn, Table
from nnspec.data.encoding import InputBatch, encode_table
from nnspec.data.preprocessing_state import CategoricalStats, NumericStats, PreprocessingState
from nnspec.errors import NnspecError
from nnspec.ir.arrays import Array, expand_batch_dims
from nnspec.ir.lazy_jax import jax, jnp
from nnspec.spec.schema.spec import Spec
from nnspec.spec.shapes import get_image_shapes


def to_named_inputs(fitted: PreprocessingState, table: Table) -> dict[str, Any]:
    batch, offset = encode_table(fitted, table).take_batch(np.arange(len(table))), fitted.float64_offset
    raw = batch.numbers + offset if offset.any() else np.asarray(batch.numbers, np.float32)
    numbers = {name: raw[:, columns] for name, columns in fitted.column_slices.items()}
    return {**numbers, **dict(zip(fitted.categorical_inputs, batch.codes.T, strict=True)), **batch.tokens}


def to_named_targets(fitted: PreprocessingState, table: Table) -> dict[str, Any]:
    """Return the targets that `table` has, with classes as indices."""
    targets: dict[str, Any] = {}
    for name, stats in fitted.outputs.items():
        column = table.column_data.get(name)
        if isinstance(column, CategoricalColumn) and isinstance(stats, CategoricalStats):
            targets[name] = get_class_indices(column, stats.classes)
        elif column is not None:
            targets[name] = column
    return targets


def to_input_batch(spec: Spec, fitted: PreprocessingState, inputs: Mapping[str, Any]) -> InputBatch:
    _validate_keys("inputs", inputs, spec.inputs)
    if string_inputs := [name for name in spec.inputs if _has_strings(inputs[name])]:
        raise NnspecError(
            f"inputs {string_inputs} should hold numbers, got strings", "Convert a table with `encode`."
        )
    numbers = [
        _convert_numbers(spec, name, stats, inputs[name]) for name, stats in fitted.numeric_inputs.items()
    ]
    codes = [_to_column(jnp.asarray(inputs[name]).astype(jnp.int32)) for name in fitted.categorical_inputs]
    tokens = {name: inputs[name] for name in fitted.vocabularies}
    shapes = {block.shape[:-1] for block in (*numbers, *codes)} | {
        text.lengths.shape for text in tokens.values()
    }
    if len(shapes) > 1:
        raise NnspecError(f"inputs must have the same batch shape, got {sorted(shapes)}")
    empty_shape = (*shapes.pop(), 0)
    return InputBatch(
        jnp.concatenate([jnp.zeros(empty_shape, jnp.float32), *numbers], axis=-1),
        jnp.concatenate([jnp.zeros(empty_shape, jnp.int32), *codes], axis=-1),
        tokens,
    )


def to_loss_targets(
    heads: Mapping[str, Head], targets: Mapping[str, Array], logits: Mapping[str, Array]
) -> dict[str, Array]:
    """Return class indices `[...]` or scaled numbers `[..., width]`, as the losses take them."""
    _validate_keys("targets", targets, heads)
    return {
        name: _convert_target(name, head, jnp.asarray(targets[name]), logits[name])
        for name, head in heads.items()
    }


def _validate_keys(argument: str, actual: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    if missing_names := [name for name in expected if name not in actual]:
        raise NnspecError(f"{argument} lack {missing_names}", f"Give an array for each of {list(expected)}.")


def _convert_numbers(spec: Spec, name: str, stats: NumericStats, array: Any) -> Array:
    # Values stay float64 until any offset is subtracted. JAX's are float64 only under `jax_enable_x64`.
    has_offset = stats.float64_offset.any()
    dtype = float if has_offset else np.float32
    values = array.astype(dtype) if isinstance(array, jax.Array) else np.asarray(array, dtype)
    if spec.inputs[name].type not in ("vector", "image"):
        values = _to_column(values)
    image_shape = get_image_shapes(spec).get(name)
    if image_shape and values.shape[-3:] == image_shape:
        values = values.reshape(*values.shape[:-3], stats.width)
    if values.shape[-1:] != (stats.width,):
        raise NnspecError(
            f"input {name!r} should have the shape [..., {stats.width}], got {list(values.shape)}"
        )
    return jnp.asarray(
        values - expand_batch_dims(stats.float64_offset, values) if has_offset else values, jnp.float32
    )


def _convert_target(name: str, head: Head, target: Array, logits: Array) -> Array:
    shape = logits.shape if head.type == "vector" else logits.shape[:-1]
    if target.shape not in (shape, (*shape, 1)):
        raise NnspecError(f"target {name!r} should have the shape {list(shape)}, got {list(target.shape)}")
    if head.has_classes:
        indices = target.reshape(shape).astype(jnp.int32)
        return jnp.maximum(indices, 0) if head.is_scalar else indices
    centered = target.reshape(logits.shape) - expand_batch_dims(head.center, logits)
    return jnp.asarray(centered / expand_batch_dims(head.scale, logits), jnp.float32)


def _has_strings(values: Any) -> bool:
    return isinstance(values, str | list | np.ndarray) and np.asarray(values).dtype.kind in "OSU"


def _to_column(values: Any) -> Any:
    """Return `[..., 1]`, from `[...]` or from `[rows, 1]`."""
    return values if values.ndim == 2 and values.shape[1] == 1 else values[..., None]
