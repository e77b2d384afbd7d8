"""Batched PGD (projected sign-gradient descent) on the L∞ neighborhoods of many rows."""

from typing import Any

import numpy as np

from nnspec.claims.core.evaluation import BatchEvaluator, JaxEvaluator
from nnspec.claims.core.neighborhoods import RobustnessProperty
from nnspec.claims.core.space import Points
from nnspec.ir.lazy_jax import jax, jnp

STEP_SIZES = np.geomspace(0.5, 0.03, 16, dtype=np.float32)
"""As fractions of a neighborhood's width."""
TEMPERATURES = (2.0, 0.05)
"""Of the soft maximum over the other classes. A high one attacks all, and a low one only the runner-up."""


class NeighborhoodAttack:
    """Minimizes the margin of each center's class or, for a number, maximizes its change.

    The loop over steps stays in Python, since a convolution is much slower inside `lax.scan` on the CPU.
    """

    def __init__(self, prop: RobustnessProperty) -> None:
        self.prop, self.output_name = prop, prop.claim.robust.output
        self._has_classes = prop.model.inference.heads[self.output_name].has_classes
        self._take_step = jax.jit(self._compute_step)

    @property
    def row_cost(self) -> float:
        """The cost of attacking one row. A gradient costs about as much as one pair of rows."""
        return len(STEP_SIZES) * self.prop.case_cost

    def find_candidates(self, centers: Points, start_fractions: Points, temperature: float) -> Points:
        """Return the property's point for the last iterate around each of `centers` `[rows, dimensions]`.

        `start_fractions`, of the same shape, locates the first iterate between the neighborhood's corners.
        """
        prop = self.prop
        output = BatchEvaluator(prop.model, prop.domain, centers).outputs[self.output_name]
        references = output.class_indices if self._has_classes else output.values
        lower, upper = (np.nan_to_num(corner - centers) for corner in prop.get_corners(centers))
        offsets = jnp.asarray(lower + start_fractions * (upper - lower), np.float32)
        arrays = [jnp.asarray(array, np.float32) for array in (centers, references, lower, upper)]
        for step_size in STEP_SIZES:
            offsets = self._take_step(offsets, step_size, temperature, *arrays)
        moves = np.asarray(offsets, float)
        neighbors = centers + np.where(prop.domain.space.step > 0, np.rint(moves), moves)
        return prop.quantize_points(np.hstack([centers, neighbors[:, prop.changed_indices]]))

    def _compute_step(
        self,
        offsets: Any,
        step_size: Any,
        temperature: Any,
        centers: Any,
        references: Any,
        lower: Any,
        upper: Any,
    ) -> Any:
        gradients = jnp.nan_to_num(jax.grad(self._sum_margins)(centers + offsets, references, temperature))
        return jnp.clip(offsets - step_size * (upper - lower) * jnp.sign(gradients), lower, upper)

    def _sum_margins(self, points: Any, references: Any, temperature: Any) -> Any:
        """`references` holds each center's class index `[rows, 1]`, or its values `[rows, width]`."""
        logits, values, _ = JaxEvaluator(self.prop.model, self.prop.domain, points).outputs[self.output_name]
        if not self._has_classes:
            return -abs(values - references).max(axis=1).sum()
        if logits.shape[1] == 1:
            return (logits * (2 * references - 1)).sum()
        is_predicted = jnp.arange(logits.shape[1])[None] == references
        soft_maximum = temperature * jax.nn.logsumexp(logits / temperature, axis=1, where=~is_predicted)
        return logits.sum(where=is_predicted) - soft_maximum.sum()
