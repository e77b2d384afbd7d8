"""Coarse intervals on every node of a float32 run, which show that nothing overflows."""

import numpy as np

from nnspec.claims.core.space import Space
from nnspec.compiler.lowering import LOGITS
from nnspec.ir.arrays import Params
from nnspec.ir.graph import Input, Node
from nnspec.ir.ops import encoding
from nnspec.ir.ops.linear import LinearOp
from nnspec.ir.ops.nonlinear import Activation, LayerNorm, Maximum, Minimum
from nnspec.ir.ops.spatial import MaxPool
from nnspec.model.model import Model
from nnspec.verification.bounds.intervals import Interval, bound_op, compute_magnitude
from nnspec.verification.bounds.rounding import (
    FLOAT32_UNIT_ROUNDOFF,
    cast_to_float64,
    compute_gamma,
    sum_term_magnitudes,
    validate_magnitudes,
)
from nnspec.verification.errors import UnsupportedClaimError

MAX_NORMALIZED_MAGNITUDE = 1e15
"""Layer normalization squares its input."""
MAX_TOKEN_COUNT = 2.0**31
"""Of one text. No token has a weight above 1."""
ELEMENTWISE_ERROR = 2.0**-10
"""Far above the error of an activation or an encoding, relative to 1 plus the magnitudes involved."""


def bound_nodes(model: Model, space: Space) -> dict[str, Interval]:
    """Return bounds `[1, width]` on each node up to `LOGITS`, or raise `UnsupportedClaimError`."""
    offset = model.fitted.float64_offset
    numbers = np.maximum(abs(space.lower[: len(offset)] - offset), abs(space.upper[: len(offset)] - offset))
    params = cast_to_float64(model.inference.params)

    def bound_node(node: Node, *inputs: Interval) -> Interval:
        if isinstance(node.op, Input):
            return _build_interval(numbers[None] if node.type.kind == "float" else np.zeros((1, 1)))
        interval = _bound_operator(node, params, *inputs)
        validate_magnitudes(compute_magnitude(*interval))
        return interval

    return model.inference.graph.extract_subgraph(LOGITS).interpret(bound_node, {})


def _bound_operator(node: Node, params: Params, *inputs: Interval) -> Interval:
    op, ones = node.op, np.ones((1, node.type.width))
    magnitudes = [compute_magnitude(*operand) for operand in inputs]
    match op:
        case LinearOp():
            total = sum_term_magnitudes(op, params, *magnitudes)
            term_count = op.apply_linear(params, lambda c: 1.0 * (c != 0), *map(np.ones_like, magnitudes))
            error = compute_gamma((term_count + 4) * FLOAT32_UNIT_ROUNDOFF) * (total + 1)
            return _widen_interval(bound_op(op, params, *inputs), error)
        case Minimum() | Maximum() | MaxPool():
            return bound_op(op, params, *inputs)
        case Activation():
            interval = bound_op(op, params, *inputs)
            return _widen_interval(
                interval, ELEMENTWISE_ERROR * (1 + magnitudes[0] + compute_magnitude(*interval))
            )
        case LayerNorm(scale, offset) if (magnitudes[0] < MAX_NORMALIZED_MAGNITUDE).all():
            return _build_interval(
                ones * (len(params[scale]) * abs(params[scale]).max() + abs(params[offset]).max())
            )
        case encoding.Impute(fill):
            return _build_interval(np.maximum(magnitudes[0], abs(params[fill])))
        case encoding.Standardize(shift, gain):
            return _build_interval((magnitudes[0] + abs(params[shift])) * abs(params[gain]))
        case (
            encoding.PiecewiseLinear() | encoding.Periodic() | encoding.MissingIndicator() | encoding.OneHot()
        ):
            return _build_interval(ones)
        case encoding.Embedding(table):
            return _build_interval(ones * abs(params[table]).max())
        case encoding.TextPooling():
            return _build_interval(ones * magnitudes[0].max() * MAX_TOKEN_COUNT)
    raise UnsupportedClaimError(f"{node.name} has no interval rule")


def _build_interval(magnitude: np.ndarray) -> Interval:
    return _widen_interval(Interval(-magnitude, magnitude), ELEMENTWISE_ERROR * (1 + magnitude))


def _widen_interval(interval: Interval, error: np.ndarray) -> Interval:
    return Interval(interval.lower - error, interval.upper + error)
