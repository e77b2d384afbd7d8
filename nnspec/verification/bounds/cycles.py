"""How the folded encoder treats a `Periodic` encoding: exactly, or by a relaxation.

The encoding is piecewise linear, so over few periods it is folded at its breakpoints like any other. Over
many, its features are relaxed to any convex combination of their one-hot vectors, independent of the input.
A first layer then gets the midpoint of their weights as a bias, and their radius as an absolute error.
"""

import numpy as np

from nnspec.ir.arrays import Params
from nnspec.ir.ops.encoding import Periodic
from nnspec.verification.bounds.boxes import FloatArray
from nnspec.verification.errors import UnsupportedClaimError

MAX_PREFERRED_STEPS = 300
MAX_EXACT_STEPS = 1200


def find_cycle_breakpoints(
    op: Periodic, params: Params, lower: float, upper: float, may_relax: bool
) -> FloatArray | None:
    """Return the breakpoints of `op` for inputs from `lower` to `upper`, or `None` to relax it."""
    step_count = (upper - lower) / op.step_width
    if may_relax and step_count > MAX_PREFERRED_STEPS:
        return None
    if step_count > MAX_EXACT_STEPS:
        raise UnsupportedClaimError("a date spans too many cycles to bound; narrow it with `where`")
    return np.asarray(op.list_breakpoints(params, lower, upper))


def relax_cycles(weights: FloatArray, cycles: list[slice]) -> tuple[FloatArray, FloatArray]:
    """Return the center and radius `[units]` of what the rows `cycles` of `weights` add to a layer."""
    lower, upper = np.zeros((2, weights.shape[1]))
    for rows in cycles:
        lower, upper = lower + weights[rows].min(axis=0), upper + weights[rows].max(axis=0)
    return (lower + upper) / 2, (upper - lower) / 2
