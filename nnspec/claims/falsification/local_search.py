"""Batched projected gradient descent, with a line search over several directions and step sizes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from nnspec.claims.core.evaluation import BatchEvaluator, JaxEvaluator, ProbeEvaluator
from nnspec.claims.core.space import Points, Space
from nnspec.ir.lazy_jax import jax

COMPILE_COST = 3e10
"""Gradients are finite differences, unless those would cost more than compiling `jax.grad`."""
MAX_PROBED_DIMENSIONS = 64
INITIAL_STEP_SIZE, MIN_STEP_SIZE = 0.1, 1e-8
STEP_FACTORS = np.array([4, 1, 0.25])
CANDIDATES_PER_STEP = 16
PROGRESS_WINDOW, PROGRESS_FACTOR = 6, 4


@dataclass(frozen=True, eq=False)
class LocalOptimizer:
    """Minimizes an objective from many starting points, with the aim of making it negative."""

    objective: Callable[[Any, type[BatchEvaluator]], Any]
    """Maps points to differentiable values `[points]`."""
    project_and_evaluate: Callable[[Points], tuple[Points, Points]]
    """Maps points to the nearest feasible points and their objective, which is infinite if there is none."""
    step_scale: Points
    """The length of a step of size 1, `[dimensions]`."""
    evaluation_cost: float
    is_traceable: bool
    rng: np.random.Generator
    propose_candidates: Callable[[Points], list[Points]] = lambda _: []
    """Maps the current points to additional candidates for the next step."""
    space: Space | None = None
    """The box that all points share, if any. Directions that leave it are masked."""

    @property
    def step_cost(self) -> float:
        """The approximate cost of one step of one point."""
        dimension_count = min(int(np.count_nonzero(self.step_scale)), MAX_PROBED_DIMENSIONS)
        probe_count = 0 if self.is_traceable else 2 * dimension_count
        return float(self.evaluation_cost * (CANDIDATES_PER_STEP + probe_count))

    def iter_steps(self, points: Points, step_count: int) -> Iterator[tuple[Points, Points]]:
        """Yield the points `[points, dimensions]` and their objective, which never rises, after each step."""
        points, values = self.project_and_evaluate(points)
        step_sizes, dimensions = np.full((len(points), 1), INITIAL_STEP_SIZE), np.flatnonzero(self.step_scale)
        difference_cost = 2 * len(dimensions) * self.evaluation_cost * len(points) * step_count
        recent_points, history = [points, points], [values]
        for step in range(step_count):
            if self.is_traceable and difference_cost > COMPILE_COST:
                gradients = np.asarray(self._compiled_gradient(points.astype(np.float32)), float)
            else:
                gradients = self._estimate_gradients(points, step_sizes, dimensions)
            gradients = np.nan_to_num(gradients * self.step_scale, posinf=0, neginf=0)
            directions = self._compute_directions(points, gradients)
            moves = [-step_sizes * direction * self.step_scale for direction in directions]
            # Extrapolating the last two steps follows an ill-conditioned valley (parallel tangents).
            moves.append(np.nan_to_num(points - recent_points[0]))
            candidates = [points + factor * move for move in moves for factor in STEP_FACTORS]
            candidates += self.propose_candidates(points)
            new_points, new_values = self.project_and_evaluate(_arrange_points(np.concatenate(candidates)))
            best_candidates = new_values.reshape(len(candidates), -1).argmin(axis=0)
            best_indices = best_candidates * len(points) + np.arange(len(points))
            is_improved = new_values[best_indices] < values
            direction_indices, factor_indices = np.divmod(best_candidates, len(STEP_FACTORS))
            factors = np.where(direction_indices < len(directions), STEP_FACTORS[factor_indices] ** 0.75, 1)
            factors = np.where(is_improved, factors, 0.1)
            step_sizes = (step_sizes * factors[:, None]).clip(MIN_STEP_SIZE, 1)
            recent_points = [recent_points[1], points]
            points = np.where(is_improved[:, None], new_points[best_indices], points)
            values = np.where(is_improved, new_values[best_indices], values)
            yield points, values
            history.append(values)
            if step >= PROGRESS_WINDOW and not _can_reach_zero(history, step_count - step):
                return

    def _compute_directions(self, points: Points, gradients: Points) -> list[Points]:
        """Return ascent directions: the gradient, its sign and, in many dimensions, two sparse ones."""
        space, masked = self.space, gradients
        if space is not None:
            is_blocked = np.where(gradients > 0, points <= space.lower, points >= space.upper)
            masked = np.where(is_blocked, 0, gradients)
        steepest = _normalize_rows(masked)
        if space is None or len(space) <= MAX_PROBED_DIMENSIONS:
            return [steepest, np.sign(masked)]
        # If `where` limits a sum, such as an image's total intensity, mass must move between dimensions.
        mass = np.nan_to_num(points - space.lower) / np.where(space.width > 0, space.width, 1)
        mean_gradient = (mass * gradients).sum(1, keepdims=True) / (mass.sum(1, keepdims=True) + 1e-300)
        transfer = mass * _normalize_rows((gradients - mean_gradient) * (mass > 0))
        largest_components = np.where(abs(steepest) > 0.9, np.sign(masked), 0)
        return [steepest, np.sign(masked), 4 * largest_components, 4 * transfer]

    def _estimate_gradients(self, points: Points, step_sizes: Points, dimensions: Any) -> Points:
        """Return central differences at the scale of a step, which smooths kinks and float32 noise."""
        gradients = np.zeros_like(points)
        if len(dimensions) > MAX_PROBED_DIMENSIONS:
            dimensions = self.rng.choice(dimensions, MAX_PROBED_DIMENSIONS, replace=False)
        if len(dimensions):
            probes = np.tile(points, (2, len(dimensions), 1, 1))
            offsets = self.step_scale[dimensions, None] * np.maximum(step_sizes.T / 4, 1e-6)
            for side, sign in enumerate((1, -1)):
                probes[side, np.arange(len(dimensions)), :, dimensions] += sign * offsets
            with np.errstate(all="ignore"):
                values = self.objective(_arrange_points(probes.reshape(-1, points.shape[1])), ProbeEvaluator)
                forward, backward = values.reshape(2, len(dimensions), -1)
                gradients[:, dimensions] = ((forward - backward) / offsets).T
        return gradients

    @cached_property
    def _compiled_gradient(self) -> Any:
        return jax.jit(jax.grad(lambda points: self.objective(points, JaxEvaluator).sum()))


def _arrange_points(points: Points) -> Points:
    """Return `points` in column-major order if they have few dimensions: NumPy is slow along a short axis."""
    return np.asfortranarray(points) if points.shape[1] <= MAX_PROBED_DIMENSIONS else points


def _normalize_rows(directions: Points) -> Points:
    return np.asarray(directions / (abs(directions).max(axis=1, keepdims=True) + 1e-300))


def _can_reach_zero(history: list[Points], remaining_steps: int) -> bool:
    """Return whether any objective would reach zero at `PROGRESS_FACTOR` times its recent rate of descent."""
    with np.errstate(invalid="ignore", over="ignore"):
        decrease = history[-1 - PROGRESS_WINDOW] - history[-1]
        is_fast_enough = PROGRESS_FACTOR * remaining_steps * decrease > PROGRESS_WINDOW * history[-1]
        return bool(((decrease > 0) & is_fast_enough).any())
