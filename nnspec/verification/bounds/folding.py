"""Folding a graph's encoder into its first layers, so that bounds minimise over encodings exactly.

Each of the encoder's features is a piecewise-linear function of one input dimension, so a first layer's
result is a sum of one such function per dimension. A dimension on which it is linear keeps one row of
weights. Any other becomes an *encoded* dimension of a `BoundedNetwork`, with a row for each knot, which is
found by evaluating the encoder at that knot in float64. Relaxing the encoder as ordinary nodes would give
much looser bounds on tabular models.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from nnspec.ir.arrays import Array, Params
from nnspec.ir.graph import Graph, GraphBuilder, Input, Node, TensorType
from nnspec.ir.ops.encoding import EncodingOp, Periodic, PiecewiseLinear, Standardize
from nnspec.ir.ops.linear import Concat, Dense, Gather, Rescale
from nnspec.ir.passes import rewrite_graph
from nnspec.verification.bounds.backward import INPUT
from nnspec.verification.bounds.boxes import FloatArray, InputDomain
from nnspec.verification.bounds.cycles import find_cycle_breakpoints, relax_cycles
from nnspec.verification.bounds.network import BoundedNetwork, InputEncoding
from nnspec.verification.bounds.normal_form import convert_to_normal_form, expand_layer_norms
from nnspec.verification.bounds.rounding import (
    FLOAT32_UNIT_ROUNDOFF,
    OVERFLOW_LIMIT,
    SMALLEST_NORMAL,
    ErrorModel,
    build_error_models,
    cast_to_float64,
    compute_gamma,
    drop_negligible_error,
    validate_magnitudes,
)
from nnspec.verification.errors import UnsupportedClaimError

MAX_WEIGHT_COUNT = 20_000_000

BIN_ROUNDING_COUNT = 16
"""Covers the casts of a number and of its bin's edges and slope, and the operations on them."""


class InputCoordinates(NamedTuple):
    """The verifier's coordinates. Dimension i is column i of the graph's concatenated inputs.

    A coordinate `x` that is not missing has the raw value `base + unit * x`, and the graph reads that value
    minus `offset`. For a number, `base` is 0 and `unit` is 1. A two-valued column has the coordinates 0
    and 1. Arrays have the shape `[dimensions]`.
    """

    domain: InputDomain
    base: FloatArray
    unit: FloatArray
    offset: FloatArray
    decode_points: Callable[[FloatArray], dict[str, Array]]
    """From coordinates `[points, dimensions]` to the graph's inputs by name, in float64.

    A dimension that is never missing must decode as a number at any coordinate, even outside the domain.
    """
    exact_dimensions: Collection[int] | None = None
    """The dimensions whose periodic features must not be relaxed, or `None` for all. Relaxed features
    enclose any single run, but have no derivative and do not cancel between two networks."""


def fold_encoder(
    graph: Graph, params: Params, encoder_output: str, coordinates: InputCoordinates
) -> BoundedNetwork:
    """Prepare a float32 inference graph for bounding.

    Args:
        graph: The graph, which reads its inputs only through `encoder_output`.
        params: Its arrays.
        encoder_output: The concatenation of the encoding operators' results.
        coordinates: The domain, and its relation to the graph's inputs.

    Raises:
        UnsupportedClaimError: If the result would be too large, or the encoder may overflow.
    """
    graph, params = expand_layer_norms(graph, cast_to_float64(params))
    encoder = _EncoderTable(graph.extract_subgraph(encoder_output), params, coordinates)
    errors = build_error_models(graph, params, FLOAT32_UNIT_ROUNDOFF)

    def fold_node(builder: GraphBuilder, node: Node, *inputs: str) -> str | None:
        if node.name == encoder_output:
            return builder.add_node(INPUT, Input(TensorType(encoder.encoding.feature_count)))
        if INPUT not in inputs:
            return None
        if not isinstance(node.op, Dense):
            features = encoder.add_features(builder, f"{node.name}/features", errors)
            return builder.copy_node(node, *(features if name == INPUT else name for name in inputs))
        name = f"{node.name}/folded"  # Its arrays get new names, since another node may share the originals.
        weights, bias, errors[name] = encoder.fold_layer(params[node.op.weights], errors.pop(node.name))
        return builder.add_layer(name, Dense, INPUT, weights=weights, bias=params[node.op.bias] + bias)

    graph, params = convert_to_normal_form(*rewrite_graph(graph, params, fold_node))
    return BoundedNetwork(graph, params, errors, FLOAT32_UNIT_ROUNDOFF, *encoder.encoding)


def validate_first_layer_size(weight_count: int) -> None:
    if weight_count > MAX_WEIGHT_COUNT:
        raise UnsupportedClaimError("its first layer is too large to bound")


class _EncoderTable:
    """The encoder's values at the knots, from which any first layer can be folded."""

    def __init__(self, encoder: Graph, params: Params, coordinates: InputCoordinates) -> None:
        self.encoder, self.params, self.coordinates = encoder, dict(params), coordinates
        self._validate_scaling()
        # The origin is subtracted from coordinates. A two-valued column's coordinates are already small.
        origin = np.where((coordinates.base == 0) & (coordinates.unit == 1), coordinates.offset, 0)
        input_dimensions = self._number_input_columns()
        sources = encoder.interpret(self._gather_sources, input_dimensions)
        self.feature_dimensions = sources[encoder.output.name]
        self.relaxed_cycles: list[slice] = []
        breakpoints = self._find_breakpoints(sources)
        # A fractional `unit` is encoded too. Its folded weight, such as 0.53 * 100, could be an integer where
        # the float32 product is not, which would make the integrality analysis unsound.
        is_encoded = coordinates.domain.allows_missing | (coordinates.unit % 1 != 0)
        is_encoded[list(breakpoints)] = True
        encoded_dimensions = np.flatnonzero(is_encoded)
        knots = [
            self._choose_knots(index, breakpoints.get(index, [])) for index in encoded_dimensions.tolist()
        ]
        knot_count = max(map(len, knots), default=2)
        validate_first_layer_size(knot_count * max(len(self.feature_dimensions), len(origin)))
        self.encoding = InputEncoding.from_knots(origin, encoded_dimensions, knots)
        self.values = encoder.evaluate(self.params, coordinates.decode_points(self.encoding.knot_points))
        for columns in self.relaxed_cycles:
            self.values[encoder.output.name][:, columns] = 0
        slopes = encoder.interpret(
            self._multiply_slopes,
            {name: coordinates.unit[indices] for name, indices in input_dimensions.items()},
        )
        self.is_linear_feature = ~is_encoded[self.feature_dimensions]
        self.linear_slopes = slopes[encoder.output.name][self.is_linear_feature]
        blocks = [self._bound_block(encoder[name]) for name in encoder.output.inputs]
        self.magnitudes, self.feature_errors = (
            np.concatenate(arrays, axis=-1) for arrays in zip(*blocks, strict=True)
        )
        # A number is cast to float32 and, unless scaling is the identity, shifted and scaled.
        scalings = [node.op for node in encoder.nodes if isinstance(node.op, Standardize)]
        is_scaled = any(self.params[op.shift].any() or (self.params[op.gain] != 1).any() for op in scalings)
        self.input_error = compute_gamma((3 if is_scaled else 1) * FLOAT32_UNIT_ROUNDOFF)

    def add_features(self, builder: GraphBuilder, name: str, errors: dict[str, ErrorModel]) -> str:
        """Add nodes that compute the features from `INPUT`, and store their rounding error in `errors`.

        Only the features of encoded dimensions need a matrix, so an image costs time linear in its size.
        """
        is_linear, blocks = self.is_linear_feature, []
        if is_linear.any():
            indices, offset = self.feature_dimensions[is_linear], self.values[self.encoder.output.name][0]
            numbers = builder.add_layer(f"{name}/numbers", Gather, INPUT, indices=indices)
            arrays = {"scale": self.linear_slopes, "offset": offset[is_linear]}
            blocks.append(builder.add_layer(f"{name}/linear", Rescale, numbers, **arrays))
            absolute = drop_negligible_error(self.feature_errors[is_linear] + SMALLEST_NORMAL)
            errors[blocks[-1]] = ErrorModel(self.input_error, absolute, self.magnitudes[0, is_linear])
        if not is_linear.all():
            selector = 1.0 * (np.arange(len(is_linear))[:, None] == np.flatnonzero(~is_linear))
            weights, bias, errors[f"{name}/encoded"] = self.fold_layer(selector, ErrorModel())
            blocks.append(builder.add_layer(f"{name}/encoded", Dense, INPUT, weights=weights, bias=bias))
        if len(blocks) == 1:
            return blocks[0]
        order = np.argsort(np.argsort(~is_linear, kind="stable"))
        return builder.add_layer(
            name, Gather, builder.add_node(f"{name}/all", Concat(), *blocks), indices=order
        )

    def fold_layer(self, weights: FloatArray, error: ErrorModel) -> tuple[FloatArray, FloatArray, ErrorModel]:
        """Fold the encoder into `weights` `[features, units]`, whose own rounding is `error`.

        Returns:
            Weights on the bounded network's input, a term to add to the bias, and the error of the whole.
        """
        validate_first_layer_size(self.encoding.feature_count * weights.shape[1])
        features, is_linear = self.values[self.encoder.output.name], self.is_linear_feature
        magnitudes, feature_errors = self.magnitudes, self.feature_errors
        rows = [np.zeros((len(self.encoding.origin), weights.shape[1]))]
        np.add.at(
            rows[0], self.feature_dimensions[is_linear], self.linear_slopes[:, None] * weights[is_linear]
        )
        folded_magnitude = magnitudes[0, is_linear] @ abs(weights[is_linear])
        for dimension in self.encoding.encoded_dimensions:
            mask = self.feature_dimensions == dimension
            rows.append(features[:, mask] @ weights[mask])
            folded_magnitude = folded_magnitude + (magnitudes[:, mask] @ abs(weights[mask])).max(0)
        relative = error.relative + self.input_error * (1 + error.relative)
        # Folding hides the original features and weights from the underflow allowance of the interval rule.
        flushed_weights = OVERFLOW_LIMIT * np.where(abs(weights) < SMALLEST_NORMAL, abs(weights), 0).sum(0)
        absolute = drop_negligible_error((feature_errors + SMALLEST_NORMAL) @ abs(weights) + flushed_weights)
        cycle_center, cycle_radius = relax_cycles(weights, self.relaxed_cycles)
        return (
            np.vstack(rows),
            features[0, is_linear] @ weights[is_linear] + cycle_center,
            ErrorModel(relative, absolute + cycle_radius, folded_magnitude),
        )

    def _number_input_columns(self) -> dict[str, Array]:
        """Return the dimension of each column of each graph input."""
        inputs = self.coordinates.decode_points(self.coordinates.domain.lower[None])
        edges = np.cumsum([array.shape[1] for array in inputs.values()])
        return dict(zip(inputs, np.split(np.arange(edges[-1]), edges[:-1]), strict=True))

    def _find_breakpoints(self, sources: dict[str, Array]) -> dict[int, list[float] | None]:
        """Return the bin edges of each binned dimension, and `None` for each categorical one."""
        edges: dict[int, list[float]] = {}
        for node in self.encoder.find_nodes(PiecewiseLinear):
            dimensions = sources[node.name]
            for dimension, bin_edges in zip(
                dimensions.tolist(), self._align_bins(node, dimensions), strict=True
            ):
                edges.setdefault(dimension, []).extend(bin_edges)
        start = 0
        for node in map(self.encoder.__getitem__, self.encoder.output.inputs):
            if isinstance(node.op, Periodic):
                dimension = int(sources[node.name][0])
                edges.setdefault(dimension, []).extend(self._fold_cycle(node.op, dimension, start))
            start += node.type.width
        codes = (sources[node.name] for node in self.encoder.find_nodes(Input) if node.type.kind == "code")
        return {**edges, **{dimension: None for dimensions in codes for dimension in dimensions.tolist()}}

    def _fold_cycle(self, op: Periodic, dimension: int, first_feature: int) -> list[float]:
        """Return the breakpoints of `op` as coordinates, or add its features to `relaxed_cycles`."""
        domain, offset = self.coordinates.domain, self.coordinates.offset[dimension]
        exact_dimensions = self.coordinates.exact_dimensions
        may_relax = exact_dimensions is not None and dimension not in exact_dimensions
        lower, upper = domain.lower[dimension] - offset, domain.upper[dimension] - offset
        if (breakpoints := find_cycle_breakpoints(op, self.params, lower, upper, may_relax)) is None:
            self.relaxed_cycles.append(slice(first_feature, first_feature + op.step_count))
            return []
        return list(breakpoints + offset)

    def _bound_block(self, node: Node) -> tuple[FloatArray, FloatArray]:
        """Return the magnitude `[knots, width]` of some features' terms, and their error `[width]`."""
        params, values = self.params, self.values[node.name]
        match node.op:
            case Standardize(shift, gain):
                magnitudes = (abs(self.values[node.inputs[0]]) + abs(params[shift])) * abs(params[gain])
                return magnitudes, 2 * SMALLEST_NORMAL * abs(params[gain])
            case PiecewiseLinear(_, starts, slopes):
                # A narrow bin magnifies the rounding of its number and edges.
                magnification = 1 + abs(params[slopes] * params[starts])
                error = BIN_ROUNDING_COUNT * FLOAT32_UNIT_ROUNDOFF * magnification
                return np.ones_like(values), np.minimum(error, 1)
            case Periodic(column):
                cast_error = 1.01 * FLOAT32_UNIT_ROUNDOFF * abs(self.values[node.inputs[0]][:, column]).max()
                error = node.op.bound_error(cast_error, FLOAT32_UNIT_ROUNDOFF)
                return np.ones_like(values), np.full(node.type.width, min(error, 1))
        return abs(values), np.zeros(node.type.width)

    def _align_bins(self, node: Node, dimensions: Array) -> FloatArray:
        """Make each bin end exactly where the next starts. Return their edges `[bins, 2]` as coordinates."""
        assert isinstance(node.op, PiecewiseLinear)
        starts, widths = self.params[node.op.starts], 1 / self.params[node.op.slopes]
        next_starts, offsets = np.roll(starts, -1), self.coordinates.offset[dimensions]
        is_adjacent = abs(next_starts - starts - widths) <= 4 * FLOAT32_UNIT_ROUNDOFF * (abs(starts) + widths)
        ends = np.where(is_adjacent & (next_starts > starts), next_starts, starts + widths)
        edges = np.stack([starts + offsets, ends + offsets], axis=1)
        starts, ends = edges.T - offsets
        self.params |= {node.op.starts: starts, node.op.slopes: 1 / (ends - starts)}
        return edges

    def _choose_knots(self, dimension: int, breakpoints: list[float] | None) -> FloatArray:
        """Return two or more coordinates, between which the features are linear.

        `breakpoints` is `None` for a categorical dimension, which gets a knot for each code.
        """
        domain = self.coordinates.domain
        missing = domain.missing_sentinel[dimension]
        start = domain.lower[dimension]
        end = domain.upper[dimension]
        if breakpoints is None:
            return np.arange(missing, max(end, missing + 1) + 1)
        inner_knots = np.clip(breakpoints, start, max(start, end))
        return np.unique(np.concatenate([[missing, start, end if end > missing else start + 1], inner_knots]))

    def _gather_sources(self, node: Node, *inputs: Array) -> Array:
        if isinstance(node.op, EncodingOp):
            return node.op.gather_sources(self.params, *inputs)
        return np.concatenate(inputs)

    def _multiply_slopes(self, node: Node, *inputs: Array) -> Array:
        factor = node.op.get_slopes(self.params) if isinstance(node.op, EncodingOp) else 1
        return self._gather_sources(node, *inputs) * factor

    def _validate_scaling(self) -> None:
        """Reject a number that may overflow when cast and scaled, and a slope that float32 flushes to 0."""
        domain, params = self.coordinates.domain, self.params
        values = self.encoder.evaluate(
            params, self.coordinates.decode_points(np.stack([domain.lower, domain.upper]))
        )
        magnitudes = []
        for node in self.encoder.nodes:
            if isinstance(node.op, Standardize | PiecewiseLinear):
                magnitudes.append(1 / abs(node.op.get_slopes(params)))
            if isinstance(node.op, Standardize):
                unscaled = abs(values[node.inputs[0]]) + abs(params[node.op.shift])
                magnitudes.append(unscaled * np.maximum(abs(params[node.op.gain]), 1))
        validate_magnitudes(*magnitudes)
