"""A hinge loss in logit space, for a margin of any form and in any units.

The margin decides only which cases are penalized, and in which direction their logits must move. So one
weight and one minimum distance suit every claim, a saturated probability still gets a gradient, and an
undefined branch of the expression cannot put a NaN into the weights.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from nnspec.ir.arrays import Array
from nnspec.verification.bounds.intervals import Interval

MAX_UNSATURATED_LOGIT = 8.0


class PenaltyStrength(NamedTuple):
    weight: Array
    min_distance: Array
    """The distance from a violation, in units of `logit_scale`, below which a case is penalized."""
    radii: Array
    """`[dimensions]`: of the box around each case, as a fraction of each dimension's width."""
    logit_scale: Array
    """1, unless the network's outputs are numbers in raw units."""


def compute_hinge_loss(
    compute_margins: Callable[[Array], Array],
    values: Array,
    bounds: Interval,
    strength: PenaltyStrength,
    lengths: Array = 1.0,
) -> Array:
    """Return a scalar whose gradient is that of the hinge loss. Its value is not the loss.

    Args:
        compute_margins: From node values `[cases, width]` to margins `[cases]`, negative for a violation.
        values: The node values at the cases.
        bounds: On the node values over each case's box. Only these are differentiated.
        strength: The weight and the minimum distance.
        lengths: `[cases, 1]`. The loss is on each case's distance per unit of its length.
    """
    values = jax.lax.stop_gradient(values)
    directions = jax.lax.stop_gradient(_find_directions(compute_margins, values))
    worst = jnp.where(directions > 0, bounds.lower, bounds.upper)
    opposite = jnp.where(directions > 0, bounds.upper, bounds.lower)
    shift = jnp.sign(directions) * strength.min_distance * strength.logit_scale * lengths
    is_violated = compute_margins(values) < 0
    is_near = is_violated | (compute_margins(worst - shift) < 0)
    # A two-sided condition can also fail at the other corner of the bounds.
    fails_opposite = ~is_violated & (compute_margins(opposite) < 0)
    losses = directions * (fails_opposite[:, None] * opposite - is_near[:, None] * worst) / lengths
    # The data's loss is quadratic in `logit_scale`, and `losses` is linear in it.
    return strength.weight * strength.logit_scale * losses.sum(axis=1).mean()


def _find_directions(compute_margins: Callable[[Array], Array], values: Array) -> Array:
    """Return each margin's gradient `[cases, width]`, with an L1 norm of 1, or 0 if it has none."""

    def compute_gradients(values: Array) -> Array:
        gradients = jax.grad(lambda values: compute_margins(values).sum())(values)
        return jnp.nan_to_num(gradients, posinf=0, neginf=0)

    gradients = compute_gradients(values)
    excess = jnp.maximum(abs(values).max(axis=1, keepdims=True) / MAX_UNSATURATED_LOGIT, 1)
    gradients = jnp.where(gradients.any(axis=1, keepdims=True), gradients, compute_gradients(values / excess))
    norms = abs(gradients).sum(axis=1, keepdims=True)
    return gradients / jnp.where(norms > 0, norms, 1)
