"""Exposures and sample weights among the named arrays of `Network`, keyed by the spec's column names."""

from collections.abc import Mapping
from typing import Any

from nnspec.data.auxiliary import SAMPLE_WEIGHT_KEY, get_exposure_key, get_exposures, get_sample_weights
from nnspec.data.core.table import Table
from nnspec.errors import NnspecError
from nnspec.ir.arrays import Array
from nnspec.ir.lazy_jax import jnp
from nnspec.spec.auxiliary_columns import get_exposure_columns, get_weight_column
from nnspec.spec.schema.spec import Spec


def to_named_exposures(spec: Spec, table: Table) -> dict[str, Any]:
    columns = get_exposure_columns(spec)
    return {columns[name].name: exposures for name, exposures in get_exposures(spec, table).items()}


def to_named_weights(spec: Spec, table: Table) -> dict[str, Any]:
    column = get_weight_column(spec)
    if column is None or column not in table.auxiliary_data:
        return {}
    return {column.name: get_sample_weights(spec, table)}


def apply_exposures(spec: Spec, inputs: Mapping[str, Any], values: Mapping[str, Array]) -> dict[str, Array]:
    """Return each output's values, in the spec's order, times its exposure in `inputs` if it has one."""
    scaled = {name: values[name] for name in spec.outputs}
    for name, column in get_exposure_columns(spec).items():
        if spec.outputs[name].type == "vector":
            scaled[name] *= _get_factors("inputs", inputs, column.name, values[name].shape[:-1])[..., None]
        else:
            scaled[name] *= _get_factors("inputs", inputs, column.name, values[name].shape)
    return scaled


def to_loss_factors(
    spec: Spec, inputs: Mapping[str, Any], targets: Mapping[str, Any], logits: Mapping[str, Array]
) -> dict[str, Array]:
    """Return the exposures and weights as the losses take them. The weights are scaled to a mean of 1."""
    shape = next(iter(logits.values())).shape[:-1]
    factors = {
        get_exposure_key(name): _get_factors("inputs", inputs, column.name, shape)[..., None]
        for name, column in get_exposure_columns(spec).items()
    }
    if column := get_weight_column(spec):
        weights = _get_factors("targets", targets, column.name, shape)
        factors[SAMPLE_WEIGHT_KEY] = weights / jnp.where(weights.any(), weights.mean(), 1)
    return factors


def _get_factors(argument: str, arrays: Mapping[str, Any], name: str, shape: tuple[int, ...]) -> Array:
    if name not in arrays:
        raise NnspecError(f"{argument} lack {[name]}", "Give an array with a factor for each row, such as 1.")
    factors = jnp.asarray(arrays[name], jnp.float32)
    if factors.shape not in (shape, (*shape, 1)):
        raise NnspecError(f"{name!r} should have the shape {list(shape)}, got {list(factors.shape)}")
    return factors.reshape(shape)
