"""A graph prepared for bounding, and boxes of inputs in the coordinates that it reads.

The graph's input vector holds each input dimension minus its `origin`, followed by one feature for each knot
of each *encoded* dimension. A knot's feature is a hat function: 1 at that knot, falling linearly to 0 at its
neighbours. Piecewise-linear encodings, one-hot classes, embeddings and missing values are all linear in these
features, and a linear function of them is least at a knot or at an end of the box.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nnspec.ir.arrays import Array, Params, get_namespace
from nnspec.ir.graph import Graph, Input, Node
from nnspec.ir.ops.linear import LinearOp
from nnspec.ir.ops.nonlinear import Activation
from nnspec.ir.ops.spatial import LinearSpatialOp
from nnspec.verification.bounds.backward import INPUT, propagate_backward
from nnspec.verification.bounds.boxes import Boxes, FloatArray, IndexArray
from nnspec.verification.bounds.normal_form import convert_to_normal_form, expand_layer_norms
from nnspec.verification.bounds.relaxations import ActivationRelaxation, get_relaxation
from nnspec.verification.bounds.rounding import (
    ErrorModel,
    build_error_models,
    compute_verifier_error,
    sum_coefficients,
)
from nnspec.verification.errors import UnsupportedClaimError

ELEMENT_COST = 16
"""The cost of handling one array element, in multiply-adds of a matrix product."""

MAX_CROWN_COEFFICIENTS = 2**21
"""Of the backward passes from all neurons of one layer, for one box."""

MAX_NEURON_COUNT, MAX_MAC_COUNT = 2_000_000, 1_000_000_000
"""A network with more activations' neurons, or more multiply-adds for one point, is rejected."""

FEW_DIMENSIONS = 24
"""With at most this many input dimensions, a network without convolutions never counts as large."""


class InputEncoding(NamedTuple):
    """The fields of a `BoundedNetwork` that determine its features."""

    origin: FloatArray
    encoded_dimensions: IndexArray
    knots: FloatArray

    @classmethod
    def from_knots(cls, origin: FloatArray, dimensions: IndexArray, rows: list[FloatArray]) -> InputEncoding:
        """`rows` has the ascending knots of each of `dimensions`. A short row repeats its last knot."""
        knot_count = max(map(len, rows), default=2)
        padded = [np.pad(row, (0, knot_count - len(row)), "edge") for row in rows]
        return cls(origin, dimensions, np.reshape(padded, (-1, knot_count)))

    @property
    def feature_count(self) -> int:
        return len(self.origin) + self.knots.size

    @property
    def knot_points(self) -> FloatArray:
        """`[knots, dimensions]`: point k has each encoded dimension at knot k, and others at the origin."""
        points = np.tile(self.origin, (self.knots.shape[1], 1))
        points[:, self.encoded_dimensions] = self.knots.T
        return points


class EncodedBoxes(NamedTuple):
    """Boxes in the coordinates of the graph's input."""

    lower: Array
    upper: Array
    """The corners minus the origin, `[boxes, dimensions]`."""
    lower_features: Array
    upper_features: Array
    """The knots' features at both ends of each encoded dimension, `[boxes, encoded, knots]`."""
    knot_mask: Array
    """Which knots lie in the box, `[boxes, encoded, knots]`."""

    def concretize_linear_inputs(self, coefficients: Array) -> Array:
        """Minimise objectives `[boxes, objectives, features]` over the dimensions that are read directly."""
        slopes = coefficients[..., : self.lower.shape[1]]
        corners = get_namespace(self.lower).where(slopes > 0, self.lower[:, None], self.upper[:, None])
        return (slopes * corners).sum(-1)

    def concretize_encoded_inputs(self, coefficients: Array) -> tuple[Array, Array]:
        """Minimise objectives over the encoded dimensions, exactly. The knots' coefficients come last.

        Returns:
            The minimum `[boxes, objectives]`, and each dimension's range `[boxes, objectives, encoded]`.
        """
        if not self.knot_mask.shape[1]:
            ranges = get_namespace(self.lower).zeros((len(self.lower), coefficients.shape[1], 0))
            return ranges.sum(-1), ranges
        values = self._evaluate_at_knots(coefficients)
        minima = values.min(-1)
        return minima.sum(-1), values.max(-1) - minima

    def find_minimizer(self, coefficients: Array) -> Array:
        """Return the features `[boxes, features]` that minimise one objective in each box."""
        xp, dimension_count = get_namespace(self.lower), self.lower.shape[1]
        corner = xp.where(coefficients[:, :dimension_count] > 0, self.lower, self.upper)
        if not self.knot_mask.shape[1]:
            return corner
        best = self._evaluate_at_knots(coefficients[:, None])[:, 0].argmin(-1)[..., None]
        at_knot = best - 2 == xp.arange(self.knot_mask.shape[2])
        features = xp.where(best == 0, self.lower_features, xp.where(best == 1, self.upper_features, at_knot))
        return xp.concatenate([corner, features.reshape(len(coefficients), -1)], axis=1)

    def _evaluate_at_knots(self, coefficients: Array) -> Array:
        """Return values at both ends, then at the box's knots: `[boxes, objectives, encoded, 2 + knots]`."""
        xp, ends = get_namespace(self.lower), (self.lower_features, self.upper_features)
        shape = (*coefficients.shape[:2], *self.knot_mask.shape[1:])
        at_knots = coefficients[..., -shape[2] * shape[3] :].reshape(shape)
        at_lower, at_upper = ((at_knots * end[:, None]).sum(-1, keepdims=True) for end in ends)
        return xp.concatenate(
            [at_lower, at_upper, xp.where(self.knot_mask[:, None], at_knots, at_lower)], axis=-1
        )


class BoundedParameters(NamedTuple):
    """The arrays that bounding reads, as a pytree. Dicts other than `params` are by linear node."""

    params: Params
    errors: dict[str, ErrorModel]
    """These include the verifier's own error."""
    coefficient_norms: dict[str, Array]
    """The sum of each output's absolute coefficients, `[width]`."""
    constants: dict[str, Array]
    """The node's value `[width]` if the input and all activations were 0: its accumulated bias."""
    unit_roundoff: Array
    encoded_selector: Array
    """1 where an encoded dimension is that input dimension, `[encoded, dimensions]`."""


@dataclass(frozen=True)
class BoundedNetwork:
    """A float64 graph in normal form. Lists by layer follow `activations`."""

    graph: Graph
    params: Params
    errors: dict[str, ErrorModel]
    """The rounding error of running each linear node. Nodes that are not listed are exact."""
    unit_roundoff: float
    """The relative error of one operation when the network runs."""
    origin: FloatArray
    encoded_dimensions: IndexArray = field(default_factory=lambda: np.zeros(0, np.intp))
    knots: FloatArray = field(default_factory=lambda: np.zeros((0, 2)))
    """`[encoded, knots]`, ascending. A short row repeats its last knot."""

    def __post_init__(self) -> None:
        for node in self.graph.nodes:
            if not isinstance(node.op, Input | LinearOp):
                get_relaxation(node.op)  # It raises if there is none.
        if self.neuron_count > MAX_NEURON_COUNT:
            raise UnsupportedClaimError(f"the network has more than {MAX_NEURON_COUNT:,} neurons to bound")
        if sum(self.mac_counts.values()) > MAX_MAC_COUNT:
            raise UnsupportedClaimError(f"the network has more than {MAX_MAC_COUNT:,} multiply-adds to bound")

    @classmethod
    def from_graph(cls, graph: Graph, params: Params, unit_roundoff: float) -> BoundedNetwork:
        """Prepare a float64 graph without an encoder, whose only input is named `INPUT`."""
        graph, params = expand_layer_norms(graph, params)
        errors, origin = build_error_models(graph, params, unit_roundoff), np.zeros(graph[INPUT].type.width)
        return cls(*convert_to_normal_form(graph, params), errors, unit_roundoff, origin)

    @cached_property
    def activations(self) -> list[Node]:
        return self.graph.find_nodes(Activation)

    @cached_property
    def relaxations(self) -> list[ActivationRelaxation]:
        return [get_relaxation(node.op) for node in self.activations]

    @cached_property
    def neuron_count(self) -> int:
        return sum(node.type.width for node in self.activations)

    @cached_property
    def is_large(self) -> bool:
        """Whether a backward pass for each neuron costs too much, so that CROWN bounds them by intervals."""
        max_neuron_count = max((node.type.width for node in self.activations), default=0)
        coefficient_count = max_neuron_count * max(node.type.width for node in self.graph.nodes)
        is_exempt = len(self.origin) <= FEW_DIMENSIONS and not self.graph.find_nodes(LinearSpatialOp)
        return coefficient_count > MAX_CROWN_COEFFICIENTS and not is_exempt

    @cached_property
    def first_layers(self) -> dict[str, Node]:
        """The nodes that read the graph's input. Interval bounds on them are exact."""
        return {node.name: node for node in self.graph.nodes if INPUT in node.inputs}

    @cached_property
    def parameters(self) -> BoundedParameters:
        graph, params, verifier_error = self.graph, self.params, compute_verifier_error(self.graph)
        zeros = {node.name: np.zeros(node.type.width) for node in (graph[INPUT], *self.activations)}
        constants = graph.evaluate(params, zeros)
        errors = {node.name: self.errors.get(node.name, ErrorModel()) for node in graph.find_nodes(LinearOp)}
        return BoundedParameters(
            params,
            {
                name: error._replace(relative=error.relative + verifier_error)
                for name, error in errors.items()
            },
            {name: sum_coefficients(graph, params, graph[name], abs) for name in errors},
            {name: constants[name] for name in errors},
            np.array(self.unit_roundoff),
            (self.encoded_dimensions[:, None] == np.arange(len(self.origin))).astype(np.float64),
        )

    @cached_property
    def mac_counts(self) -> dict[str, int]:
        """The multiply-adds of each linear node, for one point."""
        nodes = self.graph.find_nodes(LinearOp)
        return {
            node.name: int(sum_coefficients(self.graph, self.params, node, np.ones_like).sum())
            for node in nodes
        }

    @cached_property
    def forward_cost(self) -> int:
        """The cost of evaluating the network at one point."""
        return sum(
            count + ELEMENT_COST * self.graph[name].type.width for name, count in self.mac_counts.items()
        )

    def encode_boxes(self, boxes: Boxes) -> EncodedBoxes:
        lower, upper = (corner[:, self.encoded_dimensions, None] for corner in boxes)
        return EncodedBoxes(
            boxes.lower - self.origin,
            boxes.upper - self.origin,
            self._compute_knot_features(lower),
            self._compute_knot_features(upper),
            (lower <= self.knots) & (self.knots <= upper),
        )

    def evaluate_points(self, points: FloatArray) -> list[FloatArray]:
        """Return each activation's argument and then the output, each `[points, width]`."""
        knot_features = self._compute_knot_features(points[:, self.encoded_dimensions, None])
        features = np.hstack([points - self.origin, knot_features.reshape(len(points), -1)])
        values = self.graph.evaluate(self.params, {INPUT: features})
        return [*(values[node.inputs[0]] for node in self.activations), values[self.graph.output.name]]

    def compute_input_gradient(self, pre_activations: list[FloatArray], objectives: FloatArray) -> FloatArray:
        """Return the gradient `[points, features]` of one objective `[points, outputs]` at each point."""
        derivatives = {
            node.name: relaxation.op.compute_derivative(argument)
            for node, relaxation, argument in zip(
                self.activations, self.relaxations, pre_activations, strict=False
            )
        }
        gradients, _ = propagate_backward(
            self.graph,
            self.params,
            {self.graph.output.name: objectives},
            lambda node, gradient: (gradient * derivatives[node.name], 0),
        )
        return np.asarray(gradients[INPUT])

    def find_minimizer(self, coefficients: FloatArray, boxes: Boxes) -> FloatArray:
        """Return the point of each box that minimises a linear function `[boxes, features]`."""
        return np.clip(self.decode_features(self.encode_boxes(boxes).find_minimizer(coefficients)), *boxes)

    def decode_features(self, features: FloatArray) -> FloatArray:
        """Return the points `[points, dimensions]` that have these features."""
        points, knot_features = features[:, : len(self.origin)] + self.origin, features[:, len(self.origin) :]
        weighted_knots = knot_features.reshape(len(points), *self.knots.shape) * self.knots
        points[:, self.encoded_dimensions] = weighted_knots.sum(-1)
        return points

    def _compute_knot_features(self, coordinates: FloatArray) -> FloatArray:
        """Return the hat functions `[points, encoded, knots]` at `coordinates` `[points, encoded, 1]`."""
        if not len(self.encoded_dimensions):
            return np.zeros((len(coordinates), *self.knots.shape))
        widths = np.diff(self.knots)
        progress = np.clip((coordinates - self.knots[:, :-1]) / np.where(widths > 0, widths, np.inf), 0, 1)
        return -np.diff(progress, prepend=1.0, append=0.0)
