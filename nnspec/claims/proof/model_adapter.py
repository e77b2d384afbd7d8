"""A model and its input space, in the verifier's coordinates."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from nnspec.claims.core.space import MIN_MAGNITUDE, Points, Space
from nnspec.compiler.features import CODES, FEATURES, NUMBERS
from nnspec.compiler.lowering import LOGITS
from nnspec.data.core.classes import MISSING, UNSEEN
from nnspec.data.preprocessing_state import NumericStats, get_binary_levels
from nnspec.ir.arrays import Array
from nnspec.model.model import Model
from nnspec.verification.bounds.boxes import FloatArray, InputDomain
from nnspec.verification.bounds.crown import bound_output_magnitude
from nnspec.verification.bounds.folding import MAX_WEIGHT_COUNT, InputCoordinates, fold_encoder
from nnspec.verification.bounds.network import BoundedNetwork
from nnspec.verification.bounds.rounding import (
    FLOAT32_UNIT_ROUNDOFF,
    FLOAT64_UNIT_ROUNDOFF,
    SMALLEST_SUBNORMAL,
    ErrorModel,
    drop_negligible_error,
    validate_magnitudes,
)
from nnspec.verification.errors import UnsupportedClaimError


@dataclass(frozen=True)
class VerifierModel:
    """A network from coordinates to logits. A raw value is `base + unit * coordinate`, by dimension.

    That is the identity except for a binary input, whose coordinate is 0 or 1 whatever its two levels are.
    """

    network: BoundedNetwork
    domain: InputDomain
    base: FloatArray
    unit: FloatArray

    @classmethod
    def from_model(
        cls, model: Model, space: Space, exact_dimensions: Collection[int] | None = None
    ) -> VerifierModel:
        """Fold the model's preprocessing into its network, or raise `UnsupportedClaimError`.

        See `InputCoordinates` for `exact_dimensions`.
        """
        if model.fitted.vocabularies:
            raise UnsupportedClaimError("bounds cannot cover every text")
        if model.network.parameter_count > MAX_WEIGHT_COUNT:
            raise UnsupportedClaimError(f"the network has more than {MAX_WEIGHT_COUNT:,} parameters to bound")
        base, unit = np.zeros(len(space)), np.ones(len(space))
        for name, stats in model.fitted.numeric_inputs.items():
            if stats.classes:
                columns = model.fitted.column_slices[name]
                lower, upper = sorted(get_binary_levels(stats.classes))
                base[columns], unit[columns] = lower, upper - lower
        domain = _build_input_domain(space, base, unit)
        offset = np.pad(model.fitted.float64_offset, (0, len(space) - len(model.fitted.float64_offset)))
        coordinates = InputCoordinates(
            domain, base, unit, offset, partial(_to_graph_inputs, model, domain, base, unit), exact_dimensions
        )
        with np.errstate(all="ignore"):
            graph = model.inference.graph.extract_subgraph(LOGITS)
            network = _add_output_errors(
                model, fold_encoder(graph, model.inference.params, FEATURES, coordinates)
            )
            _validate_output_magnitudes(model, network, domain)
        return cls(network, domain, base, unit)

    def decode_points(self, coordinates: FloatArray) -> Points:
        """Return the raw values at `coordinates` `[..., dimensions]`, with NaN for a missing value."""
        return _to_raw_values(self.domain, self.base, self.unit, coordinates)

    def encode_points(self, points: Points) -> FloatArray:
        coordinates = _to_coordinates(points, self.base, self.unit)
        return np.where(np.isnan(points), self.domain.missing_sentinel, coordinates)


def is_cast_to_float32(stats: object) -> bool:
    """Return whether an output is converted to raw units in float64, and then rounded to float32."""
    if not isinstance(stats, NumericStats) or stats.float64_offset.any():
        return False
    return any(stats.center) or any(scale != 1 for scale in stats.scale)


def _add_output_errors(model: Model, network: BoundedNetwork) -> BoundedNetwork:
    """Charge the rounding of each linear output's conversion to raw units to its logits."""
    name, (relative, absolute) = network.graph.output.name, np.zeros((2, network.graph.output.type.width))
    for output, head in model.inference.heads.items():
        columns, center = slice(head.start, head.stop), abs(head.center / head.scale)
        if head.activation == "linear" and is_cast_to_float32(model.fitted.outputs[output]):
            underflow = drop_negligible_error(SMALLEST_SUBNORMAL / abs(head.scale))
            relative[columns] = 2 * FLOAT32_UNIT_ROUNDOFF
            absolute[columns] = FLOAT32_UNIT_ROUNDOFF * center + underflow
        elif head.activation == "linear":  # An output far from zero, such as a timestamp, stays in float64.
            absolute[columns] = 2 * FLOAT64_UNIT_ROUNDOFF * center
    error = network.errors.get(name, ErrorModel())
    error = error._replace(relative=error.relative + relative, absolute=error.absolute + absolute)
    return replace(network, errors=network.errors | {name: error})


def _validate_output_magnitudes(model: Model, network: BoundedNetwork, domain: InputDomain) -> None:
    """Reject a network that may overflow in any sum, which makes its logits NaN, or in a raw output."""
    logits = np.maximum(bound_output_magnitude(network, network.encode_boxes(domain.root_box)), 1)
    for head in model.inference.heads.values():
        validate_magnitudes(logits[:, head.start : head.stop] * abs(head.scale) + abs(head.center))


def _to_graph_inputs(
    model: Model, domain: InputDomain, base: FloatArray, unit: FloatArray, coordinates: FloatArray
) -> dict[str, Array]:
    """Return the graph's inputs in float64. `coordinates` `[points, dimensions]` may be outside `domain`."""
    offset = model.fitted.float64_offset
    numbers, indices = np.hsplit(_to_raw_values(domain, base, unit, coordinates), [len(offset)])
    class_counts = [len(stats.classes) for stats in model.fitted.categorical_inputs.values()]
    codes = np.select([np.isnan(indices), indices >= class_counts], [MISSING, UNSEEN], indices)
    return {NUMBERS: numbers - offset, CODES: codes.astype(np.intp)}


def _to_raw_values(
    domain: InputDomain, base: FloatArray, unit: FloatArray, coordinates: FloatArray
) -> Points:
    return np.where((coordinates < domain.lower) & domain.allows_missing, np.nan, base + unit * coordinates)


def _to_coordinates(points: Points, base: FloatArray, unit: FloatArray) -> FloatArray:
    return np.where((base == 0) & (unit == 1), points, np.round((points - base) / unit))


def _build_input_domain(space: Space, base: FloatArray, unit: FloatArray) -> InputDomain:
    has_values = space.lower <= space.upper
    lower, upper = (
        _to_coordinates(np.where(has_values, bound, base), base, unit) for bound in (space.lower, space.upper)
    )
    if not np.isfinite(upper - lower).all():
        raise UnsupportedClaimError("an input has no range")
    is_integer = (space.step == unit) & (lower % 1 == 0)
    distance = np.where(is_integer | (upper - lower < MIN_MAGNITUDE), 1, (upper - lower) / 16)
    # This keeps the sentinel distinct from `lower` at any magnitude, however narrow the range.
    min_distance = 2.0**-40 * abs(lower)
    distance = np.maximum(distance, np.where(is_integer, np.ceil(min_distance), min_distance))
    sentinel = np.where(space.allows_missing | ~has_values, lower - distance, lower)
    return InputDomain(sentinel, lower, np.where(has_values, upper, sentinel), is_integer)
