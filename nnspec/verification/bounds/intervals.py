"""Interval bound propagation (IBP) in real arithmetic. It runs on NumPy, and is differentiable under JAX."""

from collections.abc import Mapping
from functools import reduce
from typing import NamedTuple

from nnspec.ir.arrays import Array, Params, expand_batch_dims, get_namespace
from nnspec.ir.graph import Graph, Op
from nnspec.ir.ops.encoding import Periodic
from nnspec.ir.ops.linear import LinearOp
from nnspec.ir.ops.nonlinear import Activation, LayerNorm, Multiply, Softmax
from nnspec.verification.bounds.normal_form import Expansion
from nnspec.verification.bounds.relaxations import SQUARE, get_relaxation


class Interval(NamedTuple):
    lower: Array
    upper: Array


def compute_magnitude(lower: Array, upper: Array) -> Array:
    """Return the largest absolute value in each interval."""
    return get_namespace(lower).maximum(-lower, upper)


def compute_hull(*values: Array) -> Interval:
    """Return the smallest intervals that contain all of `values`, element by element."""
    xp = get_namespace(*values)
    return Interval(reduce(xp.minimum, values), reduce(xp.maximum, values))


def minimize_rows(coefficients: Array, lower: Array, upper: Array) -> Array:
    """Return the minimum `[boxes, rows]` of each row of `coefficients` over boxes `[boxes, width]`."""
    xp = get_namespace(coefficients)
    return lower @ xp.maximum(coefficients, 0).T + upper @ xp.minimum(coefficients, 0).T


def propagate_intervals(graph: Graph, params: Params, inputs: Mapping[str, Interval]) -> dict[str, Interval]:
    """Bound each node of an inference graph.

    Args:
        graph: The result of `convert_to_inference`.
        params: Its arrays.
        inputs: Bounds `[boxes, width]` on each graph input. A class code or a text is the same at both ends,
            and a missing value is NaN at both.

    Returns:
        Bounds `[boxes, width]` on each node, by name.
    """
    return graph.interpret(lambda node, *operands: bound_op(node.op, params, *operands), inputs)


def bound_op(op: Op, params: Params, *inputs: Interval) -> Interval:
    """Bound the result of `op`, given bounds on each of its inputs."""
    if isinstance(op, Expansion):
        return bound_op(op.original, params, *inputs[1:])
    if isinstance(op, LinearOp):
        center = op.apply(params, *((lower + upper) / 2 for lower, upper in inputs))
        radius = op.apply_linear(params, abs, *((upper - lower) / 2 for lower, upper in inputs))
        return Interval(center - radius, center + radius)
    if isinstance(op, Activation):
        return Interval(*get_relaxation(op).bound_value(*inputs[0]))
    if isinstance(op, Softmax):  # A probability rises with its own logit, and falls with all others.
        lower, upper = (bound[..., None, :] for bound in inputs[0])
        xp = get_namespace(lower)
        is_diagonal = xp.eye(lower.shape[-1], dtype=bool)[(None,) * (lower.ndim - 2)]
        corners = xp.where(is_diagonal, lower, upper), xp.where(is_diagonal, upper, lower)
        return Interval(*(xp.diagonal(op.apply(params, corner), 0, -2, -1) for corner in corners))
    if isinstance(op, Multiply):
        return compute_hull(*(first * second for first in inputs[0] for second in inputs[1]))
    if isinstance(op, LayerNorm):
        return _bound_layer_norm(op, params, *inputs)
    if isinstance(op, Periodic):
        return _bound_periodic(op, params, *inputs)
    # Other encodings, pooling, minimum and maximum are monotone in all their inputs at once.
    return compute_hull(*(op.apply(params, *corner) for corner in zip(*inputs, strict=True)))


def _bound_periodic(op: Periodic, params: Params, argument: Interval) -> Interval:
    lower, upper = argument
    waves = op.compute_triangle_waves(params, (lower + upper) / 2)
    radius, xp = op.gather_sources(params, upper - lower) * (op.slope / 2), get_namespace(waves)
    return Interval(xp.clip(waves - radius, 0, 1), xp.clip(waves + radius, 0, 1))


def _bound_layer_norm(op: LayerNorm, params: Params, argument: Interval) -> Interval:
    xp, count = get_namespace(*argument), len(params[op.scale])
    lower, upper = (bound.reshape(-1, count) for bound in argument)
    center, radius = (lower + upper) / 2, (upper - lower) / 2
    center = center - center.mean(-1, keepdims=True)
    radius = radius * (1 - 2 / count) + radius.mean(-1, keepdims=True)
    centered = Interval(center - radius, center + radius)
    squares = bound_op(SQUARE, params, centered)
    deviations = [xp.sqrt(bound.mean(-1, keepdims=True) + op.epsilon) for bound in squares]
    limit = (count - 1) ** 0.5  # No element of a standardized run has a larger magnitude.
    scale, offset = (expand_batch_dims(params[name], center) for name in (op.scale, op.offset))
    ratios = (xp.clip(bound / deviation, -limit, limit) for bound in centered for deviation in deviations)
    return compute_hull(*((ratio * scale + offset).reshape(argument.lower.shape) for ratio in ratios))
