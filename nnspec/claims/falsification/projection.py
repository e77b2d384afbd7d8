"""Gauss-Newton projection onto constraints, such as a `where` that random points rarely satisfy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nnspec.claims.core.evaluation import BatchEvaluator
from nnspec.claims.core.margins import compute_margin
from nnspec.claims.core.properties import Property
from nnspec.claims.core.space import Mask, Points
from nnspec.spec.expressions import tree

MAX_ITERATIONS = 12
MAX_DIMENSIONS = 32
"""With more dimensions than this, an iteration moves all of them together, or a random subset."""
INPUT_STEP, NETWORK_STEP = 1e-7, 1e-3
"""Finite-difference steps, as fractions of a dimension. Float32 outputs need a longer step than inputs."""

type Constraints = tuple[Points, Mask]
"""Values `[points, constraints]` that must be positive or, where the mask `[constraints]` is true, zero."""


def project_onto_precondition(
    prop: Property, points: Points, rng: np.random.Generator, is_movable: Mask | bool = True
) -> Points:
    """Return `points` with those that violate `where` moved towards it. Some may still violate it."""
    where = prop.parsed_claim.where
    dimensions = np.flatnonzero(prop.constrained_mask & (prop.step_scale > 0) & is_movable)
    if where is None or not len(dimensions):
        return points
    step = NETWORK_STEP if prop.domain.reads_network(where) else INPUT_STEP
    points, infeasible = points.copy(), np.arange(len(points))
    for iteration in range(MAX_ITERATIONS):
        infeasible = infeasible[~prop.get_precondition_mask(points[infeasible])]
        if not len(infeasible):
            break
        # A strict inequality needs an overshoot and an equality under `or` needs none, so they alternate.
        overshoot, columns = step / 100 * (iteration % 2), dimensions
        if len(dimensions) > MAX_DIMENSIONS and iteration % 4 < 2:
            values = _step_towards_corner(prop, points[infeasible], columns, step, overshoot)
        else:
            if len(dimensions) > MAX_DIMENSIONS:
                columns = rng.choice(dimensions, MAX_DIMENSIONS, replace=False)
            values = _step_along_dimensions(prop, points[infeasible], columns, step, overshoot, rng)
        points[infeasible[:, None], columns] = values
    return points


def evaluate_constraints(evaluators: list[BatchEvaluator], condition: tree.Expr | None) -> Constraints:
    """Return each conjunct of `condition` as the residual of an equality, or else as a margin."""
    values, is_equality = [], []
    for evaluator in evaluators:
        for conjunct in tree.get_element_conjuncts(condition):
            with np.errstate(all="ignore"):
                if is_smooth := _is_smooth_equality(conjunct):
                    values.append(np.subtract(*map(evaluator.evaluate_node, conjunct.children)))
                else:
                    values.append(compute_margin(evaluator, conjunct))
            is_equality += [is_smooth] * values[-1].shape[1]
    return np.hstack(values), np.array(is_equality)


def linearize_constraints(
    function: Callable[[Points], Constraints], points: Points, dimensions: Any, steps: Points
) -> tuple[Points, Mask, Points]:
    """Return `function(points)` and its forward-difference Jacobian `[points, constraints, dimensions]`."""
    probes = np.repeat(points[None], len(dimensions) + 1, axis=0)
    probes[np.arange(1, len(dimensions) + 1), :, dimensions] += steps[:, None]
    values, is_equality = function(probes.reshape(-1, points.shape[1]))
    values = np.nan_to_num(values.reshape(len(probes), len(points), -1), posinf=0, neginf=0).clip(-1e60, 1e60)
    return values[0], is_equality, (values[1:] - values[0]).transpose(1, 2, 0) / steps


def solve_damped_least_squares(jacobian: Points, residuals: Points, damping: float = 1e-12) -> Points:
    """Return the shortest step `[points, dimensions]` that minimizes `|jacobian @ step - residuals|`.

    Args:
        jacobian: `[points, constraints, dimensions]`.
        residuals: The required change of each constraint, `[points, constraints]`.
        damping: The Tikhonov regularization, relative to the trace of the Gram matrix.
    """
    transposed, is_underdetermined = jacobian.mT, jacobian.shape[1] <= jacobian.shape[2]
    gram = jacobian @ transposed if is_underdetermined else transposed @ jacobian
    gram += (damping * np.trace(gram, axis1=1, axis2=2) + 1e-200)[:, None, None] * np.eye(gram.shape[1])
    if is_underdetermined:
        return np.asarray(transposed @ np.linalg.solve(gram, residuals[..., None]))[..., 0]
    return np.asarray(np.linalg.solve(gram, transposed @ residuals[..., None]), float)[..., 0]


def _is_smooth_equality(node: tree.Expr) -> bool:
    if not isinstance(node, tree.Compare) or node.operator != "==":
        return False
    reads_class = any(isinstance(side, tree.ClassValue) for side in node.children)
    return not reads_class and any(side.kind != "boolean" for side in node.children)


def _step_along_dimensions(
    prop: Property, points: Points, dimensions: Any, step: float, overshoot: float, rng: np.random.Generator
) -> Points:
    """Return the values of `dimensions` after one Gauss-Newton step, with blocked dimensions held fixed."""
    space, scale, current = prop.space[dimensions], prop.step_scale[dimensions], points[:, dimensions]
    values, is_equality, jacobian = linearize_constraints(
        lambda probes: evaluate_constraints(prop.build_evaluators(probes), prop.parsed_claim.where),
        points,
        dimensions,
        np.maximum(step * scale, space.step),
    )
    jacobian, residuals = _select_active_constraints(values, is_equality, jacobian * scale, overshoot)
    move = solve_damped_least_squares(jacobian, residuals)
    is_blocked = ((move < 0) & (current <= space.lower)) | ((move > 0) & (current >= space.upper))
    if is_blocked.any():
        move = solve_damped_least_squares(jacobian * ~is_blocked[:, None], residuals)
    dither = rng.uniform(-0.5, 0.5, current.shape) * space.step
    return space.project_points(current + np.nan_to_num(move) * scale + dither)


def _step_towards_corner(
    prop: Property, points: Points, dimensions: Any, step: float, overshoot: float
) -> Points:
    """Return the values of `dimensions` after a Gauss-Newton step towards the lower or the upper corner."""
    space, current = prop.space[dimensions], points[:, dimensions]
    directions = np.nan_to_num(np.stack([space.lower - current, space.upper - current], axis=1))

    def interpolate_points(fractions: Points) -> Points:
        result = np.tile(points, (len(fractions) // len(points), 1))
        moves = np.einsum("rpc,pcd->rpd", fractions.reshape(-1, len(points), 2), directions)
        result[:, dimensions] += moves.reshape(len(result), -1)
        return result

    values, is_equality, jacobian = linearize_constraints(
        lambda x: evaluate_constraints(prop.build_evaluators(interpolate_points(x)), prop.parsed_claim.where),
        np.zeros((len(points), 2)),
        np.arange(2),
        np.full(2, step),
    )
    jacobian, residuals = _select_active_constraints(values, is_equality, jacobian, overshoot)
    is_forward = solve_damped_least_squares(jacobian, residuals) > 0
    fractions = solve_damped_least_squares(jacobian * is_forward[:, None], residuals)
    return space.project_points(interpolate_points(np.nan_to_num(fractions))[:, dimensions])


def _select_active_constraints(
    values: Points, is_equality: Mask, jacobian: Points, overshoot: float
) -> tuple[Points, Points]:
    """Return the Jacobian and the residuals with rows of unit norm, and zeros for satisfied inequalities."""
    norms = np.linalg.norm(jacobian, axis=2)
    norms[norms == 0] = np.inf
    residuals = np.where(is_equality, 0, overshoot) - values / norms
    jacobian = jacobian * ((is_equality | (residuals >= 0)) / norms)[..., None]
    return jacobian, residuals * jacobian.any(axis=2)
