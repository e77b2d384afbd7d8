"""CROWN: linear lower bounds on a network over a batch of input boxes, sound under rounding.

A forward pass bounds each activation's argument (the pre-activation), and encloses the activation between two
lines. A backward pass then substitutes those lines into an objective, until it is a linear function of the
input, and scores the input dimensions for branching. Each neuron's lines are moved apart by its rounding
error, so that the error reaches the result through the same coefficients as its value. The code runs on NumPy
and under `jax.jit`.
"""

from typing import NamedTuple

import numpy as np

from nnspec.ir.arrays import Array, get_namespace, is_numpy
from nnspec.ir.graph import Graph, Node
from nnspec.ir.ops.linear import LinearOp, keep_coefficients
from nnspec.verification.bounds.backward import INPUT, accumulate_coefficients, propagate_backward
from nnspec.verification.bounds.intervals import Interval, bound_op, compute_magnitude
from nnspec.verification.bounds.network import BoundedNetwork, BoundedParameters, EncodedBoxes
from nnspec.verification.bounds.relaxations import (
    LIBRARY_ULPS,
    ActivationRelaxation,
    PowerActivation,
    get_relaxation,
)
from nnspec.verification.bounds.rounding import (
    FLOAT64_UNIT_ROUNDOFF,
    OVERFLOW_LIMIT,
    UNDERFLOW_ERROR,
    sum_term_magnitudes,
)

SENSITIVITY_WEIGHT = 0.1
"""The weight of a bound's own slope in a branching score, beside the relaxation gaps that a split closes."""


class NodeBounds(NamedTuple):
    """Bounds `[boxes, width]` on a node, which hold in real arithmetic and as the network computes it."""

    lower: Array
    upper: Array
    rounding_error: Array = None
    """Of a linear node: its distance from an exact affine function of the input and earlier activations."""


class LinearRelaxation(NamedTuple):
    """Bounds `slope * (z - c) + intercept`, for the pre-activation `z` with the accumulated bias `c`."""

    lower_slope: Array
    lower_intercept: Array
    upper_slope: Array
    upper_intercept: Array


class LinearBound(NamedTuple):
    """For each box and objective, `offset + slopes @ (x - origin)` is at most the objective's value."""

    offset: Array
    slopes: Array
    branching_scores: Array
    """How much of the bound's looseness each input dimension causes, `[boxes, objectives, dimensions]`."""


type ParentBounds = list[tuple[Array, Array]]
"""For each activation, bounds `[boxes, width]` on its argument over a box that contains the present one."""


def compute_crown_bounds(
    graph: Graph,
    parameters: BoundedParameters,
    batch: tuple[EncodedBoxes, ParentBounds],
    shared: tuple[Array, list[Array] | None],
) -> tuple[LinearBound, list[NodeBounds]]:
    """Bound linear objectives on the graph's output from below.

    Args:
        graph: A graph in normal form.
        parameters: Its arrays.
        batch: The boxes, and the bounds that they inherit. Only neurons that are unstable within those
            bounds are bounded afresh.
        shared: The objectives `[objectives, outputs]` and, for each activation, `arange(slot_count)`. At most
            `slot_count` neurons of each box get a backward pass, which keeps compiled shapes fixed.
            With `None` for that list, intervals alone bound the neurons (CROWN-IBP).

    Returns:
        The bound, and the bounds on each activation's argument followed by those on the output.
    """
    (boxes, parent_bounds), (objectives, slots) = batch, shared
    crown = _Crown(graph, parameters, boxes)
    layers: list[NodeBounds] = []

    def bound_node(node: Node, *inputs: NodeBounds) -> NodeBounds:
        if isinstance(node.op, LinearOp):
            return crown.bound_linear_node(node, *inputs)
        argument = intersect_bounds(inputs[0], *parent_bounds[len(layers)])
        layers.append(
            argument if slots is None else crown.tighten_argument(node, argument, slots[len(layers)])
        )
        return crown.relax_activation(node, layers[-1])

    bounds = graph.interpret(bound_node, {INPUT: crown.input_bounds})
    bound = crown.bound_objectives(objectives, bounds[graph.output.name])
    if slots is None and INPUT not in graph.output.inputs:
        bound = crown.compare_with_intervals(bound, objectives, bounds)
    return bound, [*layers, bounds[graph.output.name]]


def bound_output_magnitude(network: BoundedNetwork, boxes: EncodedBoxes) -> Array:
    """Bound the outputs' magnitudes `[boxes, outputs]` by intervals. NaN where a sum may overflow."""
    output = bound_nodes_by_intervals(network, boxes)[network.graph.output.name]
    return compute_magnitude(output.lower, output.upper)


def bound_nodes_by_intervals(network: BoundedNetwork, boxes: EncodedBoxes) -> dict[str, NodeBounds]:
    """Return interval bounds on each node, by name, that are sound under rounding."""
    crown = _Crown(network.graph, network.parameters, boxes)

    def bound_node(node: Node, *inputs: NodeBounds) -> NodeBounds:
        if isinstance(node.op, LinearOp):
            return crown.bound_linear_node(node, *inputs)
        return bound_activation(network.parameters, get_relaxation(node.op), inputs[0])

    return network.graph.interpret(bound_node, {INPUT: crown.input_bounds})


def intersect_bounds(bounds: NodeBounds, lower: Array, upper: Array) -> NodeBounds:
    xp = get_namespace(bounds.lower)
    return bounds._replace(lower=xp.maximum(bounds.lower, lower), upper=xp.minimum(bounds.upper, upper))


def bound_linear_op(node: Node, parameters: BoundedParameters, *inputs: NodeBounds) -> NodeBounds:
    """Apply the interval rule that all linear operators share. The rounding error is that of `node` alone."""
    op, params, error_model = node.op, parameters.params, parameters.errors[node.name]
    assert isinstance(op, LinearOp)
    magnitudes = [compute_magnitude(bounds.lower, bounds.upper) for bounds in inputs]
    total = sum_term_magnitudes(op, params, *magnitudes) + error_model.folded_magnitude
    for magnitude in magnitudes:
        total = total + error_model.folded_gain * magnitude.max(-1, keepdims=True)
    input_norm = sum(magnitude.sum(-1, keepdims=True) for magnitude in magnitudes)
    underflow = UNDERFLOW_ERROR * (1 + parameters.coefficient_norms[node.name] + input_norm)
    error = get_namespace(total).where(
        total < OVERFLOW_LIMIT, total * error_model.relative + underflow + error_model.absolute, np.nan
    )
    lower, upper = bound_op(op, params, *(Interval(bounds.lower, bounds.upper) for bounds in inputs))
    return NodeBounds(lower - error, upper + error, error)


def compute_sound_intercept(
    parameters: BoundedParameters,
    relaxation: ActivationRelaxation,
    bounds: NodeBounds,
    slope: Array,
    side: Array,
) -> tuple[Array, Array]:
    """As `relaxation.compute_intercept`, allowing for the rounding of the argument and of the activation."""
    intercept, tangent_point = relaxation.compute_intercept(slope, side, bounds.lower, bounds.upper)
    error = abs(slope) * bounds.rounding_error + _bound_activation_error(parameters, relaxation, bounds)
    return intercept - side * error, tangent_point


def _bound_activation_error(
    parameters: BoundedParameters, relaxation: ActivationRelaxation, bounds: NodeBounds
) -> Array:
    unit_roundoff = parameters.unit_roundoff + 4 * FLOAT64_UNIT_ROUNDOFF
    if isinstance(relaxation.op, PowerActivation):
        return LIBRARY_ULPS * relaxation.bound_value(bounds.lower, bounds.upper)[1] * unit_roundoff
    return relaxation.bound_error(compute_magnitude(bounds.lower, bounds.upper)) * unit_roundoff


def bound_activation(
    parameters: BoundedParameters, relaxation: ActivationRelaxation, argument: NodeBounds
) -> NodeBounds:
    """Return interval bounds on an activation's value, widened by its rounding error."""
    lower, upper = relaxation.bound_value(argument.lower, argument.upper)
    error = _bound_activation_error(parameters, relaxation, argument)
    return NodeBounds(lower - error, upper + error)


class _Crown:
    """The state of one forward pass over a batch of boxes. Dicts are by node name."""

    def __init__(self, graph: Graph, parameters: BoundedParameters, boxes: EncodedBoxes) -> None:
        self.graph, self.parameters, self.boxes = graph, parameters, boxes
        self.xp = get_namespace(boxes.lower)
        # The features that encode bins and classes (see `network.py`) get the interval [0, 0].
        # `bound_linear_node` adds their exact range to each node that reads `INPUT`.
        zeros = self.xp.zeros((len(boxes.lower), graph[INPUT].type.width - boxes.lower.shape[1]))
        self.input_bounds = NodeBounds(
            *(self.xp.hstack([corner, zeros]) for corner in (boxes.lower, boxes.upper))
        )
        self.lines: dict[str, LinearRelaxation] = {}
        self.gaps: dict[str, Array] = {}
        """The distance between each activation's lines at the midpoint of its argument, `[boxes, width]`."""
        self.sensitivities: dict[str, Array] = {}
        """How far each input dimension moves each neuron across its box, `[boxes, width, dimensions]`."""
        self.ranges: dict[str, Array] = {}
        """Of each first layer along each encoded dimension, `[boxes, width, encoded]`."""

    def bound_linear_node(self, node: Node, *inputs: NodeBounds) -> NodeBounds:
        """Bound a linear node by intervals, with the rounding error that it inherits from its operands."""
        op, params = node.op, self.parameters.params
        assert isinstance(op, LinearOp)
        lower, upper, error = bound_linear_op(node, self.parameters, *inputs)
        if INPUT in node.inputs:
            feature_count, dimension_count = self.graph[INPUT].type.width, self.boxes.lower.shape[1]
            knot_features = self.xp.eye(feature_count - dimension_count, feature_count, dimension_count)
            coefficients = op.apply_linear(params, keep_coefficients, knot_features).T[None]
            minimum, self.ranges[node.name] = self.boxes.concretize_encoded_inputs(coefficients)
            lower, upper = lower + minimum, upper + minimum + self.ranges[node.name].sum(-1)
        if any(bounds.rounding_error is not None for bounds in inputs):
            inherited = (
                0 * bounds.lower if bounds.rounding_error is None else bounds.rounding_error
                for bounds in inputs
            )
            error = error + op.apply_linear(params, abs, *inherited)
        return NodeBounds(lower, upper, error)

    def tighten_argument(self, node: Node, bounds: NodeBounds, slots: Array) -> NodeBounds:
        """Tighten `bounds` on an activation's argument, by a backward pass for each unstable neuron."""
        xp, source = self.xp, self.graph[node.inputs[0]]
        if INPUT in source.inputs:
            coefficients = self._get_coefficients(source, xp.arange(source.type.width)[None])[INPUT]
            self.sensitivities[node.name] = self._compute_sensitivity(coefficients, self.ranges[source.name])
            return bounds
        lower, upper, error = bounds
        unstable_mask = get_relaxation(node.op).is_unstable(lower, upper)
        # Compact the unstable neurons: `neuron_of_slot[b, k]` is the k-th unstable neuron of box b.
        ranks = xp.cumsum(unstable_mask, axis=1)
        slots = slots[: max(1, ranks.max())] if is_numpy(xp) else slots
        slot_count, box_indices = len(slots), xp.arange(len(ranks))[:, None]
        slot_of_neuron = xp.clip(ranks - 1, 0, slot_count - 1)
        neuron_of_slot = xp.minimum((ranks[:, None] <= slots[:, None]).sum(-1), source.type.width - 1)
        # An upper bound is a lower bound on the negation.
        objectives = self._get_coefficients(source, neuron_of_slot)
        objectives = {name: xp.concatenate([rows, -rows], axis=1) for name, rows in objectives.items()}
        coefficients, offset, _ = self._substitute_lines(objectives)
        encoded_minimum, ranges = self.boxes.concretize_encoded_inputs(coefficients)
        minimum = offset + self.boxes.concretize_linear_inputs(coefficients) + encoded_minimum
        sensitivity = self._compute_sensitivity(coefficients, ranges)
        sensitivity = sensitivity[:, :slot_count] + sensitivity[:, slot_count:]
        self.sensitivities[node.name] = sensitivity[box_indices, slot_of_neuron]
        constant = self.parameters.constants[source.name]
        tight_lower = xp.maximum(constant + minimum[box_indices, slot_of_neuron] - error, lower)
        tight_upper = xp.minimum(constant - minimum[box_indices, slot_count + slot_of_neuron] + error, upper)
        has_slot = unstable_mask & (ranks <= slot_count)
        return NodeBounds(
            xp.where(has_slot, tight_lower, lower), xp.where(has_slot, tight_upper, upper), error
        )

    def relax_activation(self, node: Node, argument: NodeBounds) -> NodeBounds:
        """Record the lines around an activation, and return interval bounds on its value."""
        xp, relaxation, constant = self.xp, get_relaxation(node.op), self.parameters.constants[node.inputs[0]]
        arrays = []
        for slope, side in zip(
            relaxation.get_initial_slopes(argument.lower, argument.upper), (1, -1), strict=True
        ):
            intercept, _ = compute_sound_intercept(self.parameters, relaxation, argument, slope, side)
            arrays += [slope, intercept + slope * constant]
        # A product with the identity prevents XLA's fusion, which would recompute lines for each objective.
        lines = LinearRelaxation(
            *(arrays if is_numpy(xp) else xp.tensordot(xp.eye(len(arrays)), xp.stack(arrays), 1))
        )
        midpoint = (argument.lower + argument.upper) / 2 - constant
        gap = (
            (lines.upper_slope - lines.lower_slope) * midpoint + lines.upper_intercept - lines.lower_intercept
        )
        self.lines[node.name], self.gaps[node.name] = lines, gap
        return bound_activation(self.parameters, relaxation, argument)

    def bound_objectives(self, objectives: Array, output: NodeBounds) -> LinearBound:
        """Run the final backward pass, and attribute each neuron's gap to the dimensions that move it."""
        name = self.graph.output.name
        coefficients, offset, by_activation = self._substitute_lines({name: objectives[None]})
        encoded_minimum, ranges = self.boxes.concretize_encoded_inputs(coefficients)
        scores = self._compute_sensitivity(coefficients, ranges) * SENSITIVITY_WEIGHT
        for activation, sensitivity in self.sensitivities.items():
            fractions = sensitivity / (sensitivity.sum(-1, keepdims=True) + UNDERFLOW_ERROR)
            scores = scores + (abs(by_activation[activation]) * self.gaps[activation][:, None]) @ fractions
        constant = objectives @ self.parameters.constants[name] - output.rounding_error @ abs(objectives).T
        slopes = self.xp.broadcast_to(coefficients[..., : self.boxes.lower.shape[1]], scores.shape)
        return LinearBound(offset + encoded_minimum + constant, slopes, scores)

    def compare_with_intervals(
        self, bound: LinearBound, objectives: Array, bounds: dict[str, NodeBounds]
    ) -> LinearBound:
        """Replace `bound` by a constant where intervals on the last node's operands give a higher minimum.

        That is the usual case for a network that was trained on interval bounds.
        """
        output, params, xp = self.graph.output, self.parameters.params, self.xp
        assert isinstance(output.op, LinearOp)
        bias = output.op.get_bias(params)
        minimum = -bounds[output.name].rounding_error @ abs(objectives).T
        minimum = minimum + (0 if bias is None else objectives @ bias)
        coefficients = output.op.apply_transpose(params, objectives, *self.graph.get_input_types(output))
        for rows, name in zip(coefficients, output.inputs, strict=True):
            minimum = minimum + bounds[name].lower @ xp.maximum(rows, 0).T
            minimum = minimum + bounds[name].upper @ xp.minimum(rows, 0).T
        is_higher = minimum > bound.offset + self.boxes.concretize_linear_inputs(bound.slopes)
        slopes = xp.where(is_higher[..., None], 0, bound.slopes)
        return LinearBound(xp.where(is_higher, minimum, bound.offset), slopes, bound.branching_scores)

    def _substitute_lines(self, objectives: dict[str, Array]) -> tuple[Array, Array, dict[str, Array]]:
        """Return the coefficients on the input, the offsets, and the coefficients met at each activation."""
        xp, by_activation = self.xp, {}

        def relax_node(node: Node, coefficients: Array) -> tuple[Array, Array]:
            lines, by_activation[node.name] = self.lines[node.name], coefficients
            if is_numpy(xp):  # The same result, since NumPy's `where` is slower than two products.
                positive = np.maximum(coefficients, 0)
                negative = coefficients - positive
                offset = np.matvec(positive, lines.lower_intercept)
                offset = offset + np.matvec(negative, lines.upper_intercept)
                return positive * lines.lower_slope[:, None] + negative * lines.upper_slope[:, None], offset
            is_positive = coefficients > 0
            intercepts = xp.where(is_positive, lines.lower_intercept[:, None], lines.upper_intercept[:, None])
            slopes = xp.where(is_positive, lines.lower_slope[:, None], lines.upper_slope[:, None])
            return coefficients * slopes, (coefficients * intercepts).sum(-1)

        leaves, offset = propagate_backward(self.graph, self.parameters.params, objectives, relax_node)
        return leaves[INPUT], offset, by_activation

    def _get_coefficients(self, node: Node, neurons: Array) -> dict[str, Array]:
        """Return the coefficients of some `neurons` of a linear node on each of its operands."""
        assert isinstance(node.op, LinearOp)
        totals: dict[str, Array] = {}
        rows = node.op.get_coefficients(self.parameters.params, neurons, *self.graph.get_input_types(node))
        accumulate_coefficients(totals, node, rows)
        return totals

    def _compute_sensitivity(self, coefficients: Array, encoded_ranges: Array) -> Array:
        """Return each objective's range along each side of its box, `[boxes, objectives, dimensions]`."""
        widths = self.boxes.upper - self.boxes.lower
        linear_ranges = abs(coefficients[..., : widths.shape[1]]) * widths[:, None]
        if not encoded_ranges.shape[-1]:
            return linear_ranges
        return linear_ranges + encoded_ranges @ self.parameters.encoded_selector
