"""Bounds on the partial derivative of a network along one input dimension.

Derivatives pass through the same linear operators as values, and each neuron multiplies its own by a slope
from a known range. Rounding allowances are relative, so a derivative that is exactly zero, as behind a dead
ReLU, stays zero.
"""

import numpy as np

from nnspec.ir.graph import Node
from nnspec.ir.ops.linear import LinearOp, keep_coefficients
from nnspec.ir.ops.nonlinear import Step
from nnspec.verification.bounds.backward import INPUT, propagate_backward
from nnspec.verification.bounds.boxes import BoolArray, Boxes, FloatArray
from nnspec.verification.bounds.hyperplanes import FLOAT64_TOLERANCE, BoxBounds
from nnspec.verification.bounds.interval_arithmetic import (
    bound_activation_derivative,
    multiply_intervals,
)
from nnspec.verification.bounds.intervals import Interval, compute_magnitude, minimize_rows
from nnspec.verification.bounds.network import BoundedNetwork


def bound_derivatives(
    network: BoundedNetwork, dimension: int, bounds: BoxBounds, objectives: FloatArray
) -> FloatArray:
    """Bound the derivative of linear objectives from below, by the better of a forward and a backward pass.

    Args:
        network: The network.
        dimension: The input dimension to differentiate along.
        bounds: The boxes, and the bounds on each activation's argument in them.
        objectives: Coefficients on the outputs, `[objectives, outputs]`.

    Returns:
        A lower bound `[boxes, objectives]`, which is NaN where a step may jump.
    """
    graph, params = network.graph, network.params
    tolerance = FLOAT64_TOLERANCE * max(node.type.width for node in graph.nodes)
    segments, segment_mask = _differentiate_first_layers(network, dimension, bounds.boxes)
    first_derivatives: dict[str, Interval] = {
        name: Interval(
            np.where(segment_mask[..., None], derivatives - errors, np.inf).min(1),
            np.where(segment_mask[..., None], derivatives + errors, -np.inf).max(1),
        )
        for name, (derivatives, errors) in segments.items()
    }
    layers = zip(network.activations, network.relaxations, bounds.layers, strict=False)
    arguments = {node.name: (relaxation, Interval(*layer[:2])) for node, relaxation, layer in layers}
    slopes: dict[str, Interval] = {}

    def bound_node(node: Node, *inputs: Interval) -> Interval:
        if isinstance(node.op, LinearOp):  # Splitting the coefficients by sign keeps a derivative's sign.
            lowers, uppers = zip(*(_widen_interval(interval, tolerance) for interval in inputs), strict=True)
            return Interval._make(
                node.op.apply_linear(params, lambda c: np.maximum(c, 0), *same_side)
                + node.op.apply_linear(params, lambda c: np.minimum(c, 0), *other_side)
                for same_side, other_side in ((lowers, uppers), (uppers, lowers))
            )
        relaxation, argument = arguments[node.name]
        min_slope, max_slope = bound_activation_derivative(relaxation, argument)
        if isinstance(node.op, Step):
            may_jump = relaxation.is_unstable(*argument) & (compute_magnitude(*inputs[0]) != 0)
            max_slope = np.where(may_jump, np.nan, max_slope)
        slopes[node.name] = Interval(min_slope, max_slope)
        return multiply_intervals(inputs[0], slopes[node.name])

    def bound_magnitude(node: Node, *inputs: FloatArray) -> FloatArray:
        if isinstance(node.op, LinearOp):
            return np.asarray(node.op.apply_linear(params, abs, *inputs))
        return np.asarray(inputs[0] * compute_magnitude(*slopes[node.name]))

    # Forward, by intervals.
    derivatives = graph.interpret(bound_node, {INPUT: Interval(None, None), **first_derivatives})
    forward = minimize_rows(objectives, *_widen_interval(derivatives[graph.output.name], tolerance))
    # Backward, by lines, which lets the derivatives of different neurons cancel.
    leaves, offset = propagate_backward(
        graph,
        params,
        {graph.output.name: objectives[None]},
        lambda node, coefficients: _relax_product(
            coefficients, derivatives[node.inputs[0]], slopes[node.name]
        ),
        leaves=segments,
    )
    by_segment = sum(
        leaves[name] @ slope.T - abs(leaves[name]) @ error.T for name, (slope, error) in segments.items()
    )
    backward = offset + np.where(segment_mask[:, None], by_segment, np.inf).min(-1)
    # Its rounding error is a fraction of what it would give if no terms cancelled.
    first_magnitudes = {name: compute_magnitude(*interval) for name, interval in first_derivatives.items()}
    magnitudes = graph.interpret(bound_magnitude, {INPUT: np.empty(0), **first_magnitudes})[graph.output.name]
    return np.asarray(
        np.maximum(forward, backward - 4 * len(graph.nodes) * tolerance * magnitudes @ abs(objectives).T)
    )


def _differentiate_first_layers(
    network: BoundedNetwork, dimension: int, boxes: Boxes
) -> tuple[dict[str, tuple[FloatArray, FloatArray]], BoolArray]:
    """Differentiate the first layers on each segment between two knots of `dimension`.

    Returns:
        Each first layer's derivatives and their errors, `[segments, width]`, and which segments each box
        meets, `[boxes, segments]`. A dimension that is not encoded has one segment.
    """
    feature_indices, knot_count = np.arange(network.graph[INPUT].type.width), network.knots.shape[1]
    if is_encoded := dimension in network.encoded_dimensions:
        index = network.encoded_dimensions.tolist().index(dimension)
        one_hot = 1.0 * (
            feature_indices == len(network.origin) + index * knot_count + np.arange(knot_count)[:, None]
        )
        start, end = network.knots[index, :-1], network.knots[index, 1:]
        lower, upper = boxes.lower[:, dimension, None], boxes.upper[:, dimension, None]
        overlaps = np.where(lower < upper, (lower < end) & (start < upper), (lower <= end) & (start <= upper))
        segment_mask, widths = overlaps & (start < end), np.where(start < end, end - start, 1)[:, None]
    else:
        one_hot = np.stack([0.0 * feature_indices, feature_indices == dimension])
        segment_mask, widths = np.ones((len(boxes.lower), 1), bool), np.ones((1, 1))
    segments = {}
    for name, node in network.first_layers.items():
        assert isinstance(node.op, LinearOp)
        at_knots = node.op.apply_linear(network.params, keep_coefficients, one_hot)
        folding_error = (
            FLOAT64_TOLERANCE
            * network.parameters.errors[name].folded_magnitude
            * at_knots.any(0)
            * is_encoded
        )
        segments[name] = np.diff(at_knots, axis=0) / widths, folding_error / widths
    return segments, segment_mask


def _widen_interval(interval: Interval, tolerance: float) -> Interval:
    return Interval(
        interval.lower - tolerance * abs(interval.lower), interval.upper + tolerance * abs(interval.upper)
    )


def _relax_product(
    coefficients: FloatArray, derivative: Interval, slope: Interval
) -> tuple[FloatArray, FloatArray]:
    """Return a line in `derivative` below `coefficients * slope * derivative`, and its summed offset.

    The minimum over `slope` is concave in `derivative`, so its chord is such a line.
    """
    lower, upper = (end[:, None] for end in derivative)
    first, second = (coefficients * end[:, None] for end in slope)
    at_lower, at_upper = np.minimum(first * lower, second * lower), np.minimum(first * upper, second * upper)
    chord = np.where(upper > lower, (at_upper - at_lower) / (upper - lower), first)
    chord = np.clip(chord, np.minimum(first, second), np.maximum(first, second))
    return chord, np.minimum(at_lower - chord * lower, at_upper - chord * upper).sum(-1)
