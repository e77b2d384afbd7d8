"""Conditions on classes and on activated outputs, as formulas of logits that contain them."""

import math

import numpy as np

from nnspec.compiler.constraints.variables import Variable
from nnspec.compiler.heads import Head
from nnspec.ir.arrays import Array
from nnspec.ir.ops.nonlinear import Activation
from nnspec.verification.arithmetic.formulas import FALSE, TRUE, Formula, Inequality, build_all, build_any
from nnspec.verification.errors import UnsupportedClaimError

RELATIVE_ERROR, ABSOLUTE_ERROR, ARGUMENT_ERROR = 2.0**-18, 2.0**-21, 2.0**-15
"""A float32 activation is this close to the real one, at an argument that is this close to the given one."""
MAX_LOGIT, BISECTION_COUNT = 2.0**40, 100


def build_class_formula(name: str, head: Head, is_included: Array) -> Formula:
    """Return the cases in which the predicted class is one of `is_included` `[classes]`, ties included."""
    if is_included.all() or not is_included.any():
        return TRUE if is_included.all() else FALSE
    logits = [Variable("logit", name, column).form for column in range(head.start, head.stop)]
    if head.is_scalar:
        return Inequality((logits[0] - float(head.cutoff)) * (1 if is_included[0] else -1))
    return build_any(
        build_all(
            Inequality(logits[competitor] - logits[predicted]) for competitor in np.flatnonzero(~is_included)
        )
        for predicted in np.flatnonzero(is_included)
    )


def invert_activation(variable: Variable, head: Head, sign: int, threshold: float, is_exact: bool) -> Formula:
    """Return cases that include `sign * variable <= sign * threshold`, for an `activation` variable.

    Unless `is_exact`, they allow for the rounding of the activation and of its conversion to raw units.
    """
    index = variable.position - head.start
    if not is_exact:
        magnitude = abs(threshold) + abs(head.center[index] / head.scale[index])
        sum_error = (head.stop - head.start) * 2.0**-23 * (head.activation == "softmax")
        threshold += sign * ((RELATIVE_ERROR + sum_error) * magnitude + ABSOLUTE_ERROR)
    logits = [Variable("logit", variable.name, column).form for column in range(head.start, head.stop)]
    logit = logits.pop(index)

    def widen_limit(limit: float) -> float:
        return limit if is_exact else limit + sign * ARGUMENT_ERROR * (1 + abs(limit))

    if head.activation != "softmax":
        limit = _find_preimage(head, sign, threshold)
        return TRUE if limit is None else Inequality((logit - widen_limit(limit)) * sign)
    if not 0 < threshold < 1:
        return TRUE if (threshold >= 1) == (sign > 0) else FALSE
    # The sum of the competitors' exponentials lies between the largest one and that times their count.
    limit = widen_limit(math.log(threshold / (1 - threshold) * (len(logits) if sign > 0 else 1)))
    join = build_any if sign > 0 else build_all
    return join(Inequality((logit - competitor - limit) * sign) for competitor in logits)


def _find_preimage(head: Head, sign: int, threshold: float) -> float | None:
    """Return, by bisection, a logit from which `sign * (activation - threshold)` is positive, if any."""
    op = head.op
    if not isinstance(op, Activation) or not op.is_monotone:
        raise UnsupportedClaimError(f"the activation {head.activation} is not monotone")

    def is_beyond(logit: float) -> bool:
        return bool(sign * (op.compute_value(np.array(logit)) - threshold) > 0)

    inside, outside = -sign * MAX_LOGIT, sign * MAX_LOGIT
    if not is_beyond(outside):
        return None
    for _ in range(BISECTION_COUNT):
        middle = (inside + outside) / 2
        inside, outside = (inside, middle) if is_beyond(middle) else (middle, outside)
    return outside
