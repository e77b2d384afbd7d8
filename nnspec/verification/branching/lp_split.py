"""An exact method for small ReLU networks: branch and bound with a linear program for each subdomain.

It searches the tree that a MILP solver would. HiGHS is not trusted: it only proposes a candidate
counterexample and dual variables, and a subdomain is closed only if those are a Farkas certificate after an
allowance for rounding.
"""

from collections.abc import Generator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.optimize import linprog

from nnspec.verification.bounds.boxes import Boxes, FloatArray
from nnspec.verification.bounds.intervals import Interval, compute_magnitude
from nnspec.verification.bounds.rounding import UNDERFLOW_ERROR, compute_sum_error
from nnspec.verification.branching.attack import Attack
from nnspec.verification.budget import CALL_COST, CostBudget
from nnspec.verification.constraints.formulas import get_required_rows
from nnspec.verification.sparse.relu_system import ReluSystem, build_relu_system
from nnspec.verification.sparse.zonotopes import Zonotopes, compute_chords

SETUP_COST = 5 * CALL_COST
NONZERO_COST, PIVOT_COST = 10_000, 30
"""Of loading one coefficient into HiGHS, and of each simplex iteration for each coefficient."""

SPLIT_PENALTY = 1e3
"""The weight of the slack on the split constraints, which keeps the LP feasible for an empty subdomain."""

NEGLIGIBLE_FRACTION = 1e-9
"""Of an interval's width. The heuristics take a smaller distance for rounding error."""

LP_TOLERANCE = 1e-3
"""Well above the relative error of a solution from HiGHS."""

MIN_DUAL_WEIGHT = 1e-6
"""Lets the excess alone rank neurons whose dual variables are 0."""

type Phases = NDArray[np.int8]
"""For each neuron: 1 if it was split to be active, -1 if inactive, and else 0."""


class Inequalities(NamedTuple):
    """`matrix @ variables <= limits`"""

    matrix: sparse.csr_array
    limits: FloatArray


def is_infeasible(inequalities: Inequalities, bounds: Interval, duals: FloatArray) -> bool:
    """Return whether `inequalities`, summed with the weights `duals`, fail everywhere within `bounds`."""
    (matrix, limits), weights = inequalities, np.maximum(duals, 0)
    slopes = weights @ matrix
    minimum = slopes @ np.where(slopes > 0, *bounds) - weights @ limits
    magnitude = weights @ (abs(matrix) @ compute_magnitude(*bounds) + abs(limits))
    return bool(minimum > compute_sum_error(sum(matrix.shape)) * magnitude + UNDERFLOW_ERROR)


def prove_by_lp(attack: Attack, root: Boxes) -> Generator[None, None, bool]:
    """Return whether each clause of the violation is refuted on the single box `root`. Yield for each LP."""
    query, budget = attack.query, attack.budget
    clauses = query.find_feasible_clauses(query.bound_boxes(root, budget), budget)
    clause_rows = list(map(get_required_rows, clauses))
    system = build_relu_system(query.network, query.specification, root)
    if not system.layers or not all(clause_rows):
        return False
    relaxation = _TriangleRelaxation(system, root)
    if not np.isfinite(np.concatenate([system.row_errors, *relaxation.bounds])).all():
        return False
    for rows in clause_rows:
        clause = Inequalities(system.rows[rows], system.row_errors[rows])
        if not (yield from _refute_clause(attack, relaxation, clause)):
            return False
    return True


def _refute_clause(
    attack: Attack, relaxation: _TriangleRelaxation, clause: Inequalities
) -> Generator[None, None, bool]:
    stack = [np.zeros(len(relaxation.is_unstable), np.int8)]
    while stack:
        yield
        phases = stack.pop()
        splits = relaxation.build_split_inequalities(phases)
        groups = clause, splits, relaxation.inequalities
        inequalities = Inequalities(
            sparse.vstack([group.matrix for group in groups], "csr"),
            np.concatenate([group.limits for group in groups]),
        )
        solution = _solve_lp(
            inequalities, relaxation.bounds, len(clause.limits), len(splits.limits), attack.budget
        )
        if solution is None:
            return False
        variables, duals = solution
        if is_infeasible(inequalities, relaxation.bounds, duals):
            continue
        _check_candidate(attack, relaxation.root, variables)
        if (neuron := relaxation.select_neuron(variables, duals, phases)) is None:
            return False
        phase = 1 if (relaxation.arguments @ variables)[neuron] > 0 else -1
        for child_phase in -phase, phase:
            stack.append(phases.copy())
            stack[-1][neuron] = child_phase
    return True


def _solve_lp(
    inequalities: Inequalities, bounds: Interval, row_count: int, split_count: int, budget: CostBudget
) -> tuple[FloatArray, FloatArray] | None:
    """Minimise the largest excess of the first `row_count` inequalities. The next `split_count` are soft.

    Returns:
        The variables and the dual variables, or `None` if the solver fails.
    """
    slacks = np.zeros((len(inequalities.limits), 2))
    slacks[:row_count, 0] = slacks[row_count : row_count + split_count, 1] = -1
    result = linprog(
        np.concatenate([np.zeros(len(bounds.lower)), [1, SPLIT_PENALTY]]),
        sparse.hstack([inequalities.matrix, sparse.csr_array(slacks)]),
        inequalities.limits,
        bounds=np.vstack([np.column_stack(bounds), [[-np.inf, np.inf], [0, np.inf]]]),
        method="highs-ds",
        options={"presolve": False},
    )
    budget.spent += SETUP_COST
    budget.spent += (NONZERO_COST + PIVOT_COST * result.nit) * inequalities.matrix.nnz
    return (result.x[:-2], -result.ineqlin.marginals) if result.success else None


def _check_candidate(attack: Attack, root: Boxes, variables: FloatArray) -> None:
    """Check the inputs among `variables`, moved onto any face of the box that they nearly touch."""
    point = variables[None, 1 : 1 + root.lower.shape[1]]
    for face in root:
        point = np.where(abs(point - face) <= NEGLIGIBLE_FRACTION * root.widths, face, point)
    attack.check_points(np.clip(point, *root))


class _TriangleRelaxation:
    """The convex hull of each neuron over the root box: `a >= 0`, `a >= z`, and `a` below the chord."""

    def __init__(self, system: ReluSystem, root: Boxes) -> None:
        self.root = root
        variable_count, first = system.rows.shape[1], system.layers[0].shape[1]
        layer_bounds = zip(*Zonotopes(system, root).arguments, strict=True)
        lower, upper = (np.concatenate(layers)[:, 0] for layers in layer_bounds)
        self.is_unstable = np.minimum(-lower, upper) > NEGLIGIBLE_FRACTION * (upper - lower)
        self.bounds = Interval(
            np.concatenate([[1], root.lower[0], np.maximum(lower, 0)]),
            np.concatenate([[1], root.upper[0], np.maximum(upper, 0)]),
        )
        padded = (layer @ sparse.eye_array(layer.shape[1], variable_count) for layer in system.layers)
        self.arguments = sparse.vstack(list(padded), "csr")
        self._values = sparse.eye_array(len(lower), variable_count, k=first, format="csr")
        is_free = self.bounds.lower < self.bounds.upper
        self._reads_variable = (self.arguments @ sparse.diags_array(1.0 * is_free) != 0).astype(float)
        slopes, intercepts = compute_chords(Interval(lower, upper))
        # Multiplying the arguments' coefficients by the slopes rounds them.
        intercepts += system.sum_error * (abs(self.arguments) @ compute_magnitude(*self.bounds))
        self._live = np.flatnonzero(~(upper <= 0))
        """The neurons with inequalities. The bounds fix the others at 0."""
        chords = self._values - sparse.diags_array(slopes) @ self.arguments
        self.inequalities = Inequalities(
            sparse.vstack([(self.arguments - self._values)[self._live], chords[self._live]], "csr"),
            np.concatenate([np.zeros(len(self._live)), intercepts[self._live]]),
        )

    def build_split_inequalities(self, phases: Phases) -> Inequalities:
        """Return `a <= z` for each neuron whose phase is 1, and `a <= 0` for each whose phase is -1."""
        active, inactive = np.flatnonzero(phases > 0), np.flatnonzero(phases < 0)
        matrix = sparse.vstack([self._values[active] - self.arguments[active], self._values[inactive]], "csr")
        return Inequalities(matrix, np.zeros(matrix.shape[0]))

    def select_neuron(self, variables: FloatArray, duals: FloatArray, phases: Phases) -> int | None:
        """Return the neuron to split, or `None` if the solution `variables` satisfies every unsplit ReLU."""
        weights = np.full(len(phases), MIN_DUAL_WEIGHT)
        weights[self._live] += abs(duals[len(duals) - len(self._live) :])
        excess = self._values @ variables - np.maximum(self.arguments @ variables, 0)
        is_candidate = self.is_unstable & (phases == 0)
        scores = np.where(is_candidate, weights * excess, 0)
        if not scores.max() > 0:
            return None
        occurrences = self._count_occurrences(variables, phases) * is_candidate
        return int((occurrences if occurrences.any() else scores).argmax())

    def _count_occurrences(self, variables: FloatArray, phases: Phases) -> FloatArray:
        """Score each neuron that reads only one variable by the unstable neurons that read that variable too.

        Splitting such a neuron splits its variable, which affects them all. This is the DLIS rule of SAT
        solvers. As a heuristic, a variable that was split counts as fixed at its value in `variables`.
        """
        reads = self._reads_variable
        is_univariate = reads.sum(1) == 1
        is_fixed = (is_univariate & (phases != 0)) @ reads > 0
        lower, upper = (np.where(is_fixed, variables, bound) for bound in self.bounds)
        center, radius = self.arguments @ (lower + upper), abs(self.arguments) @ (upper - lower)
        is_unstable = abs(center) < radius * (1 - LP_TOLERANCE)
        return np.asarray(is_univariate * (reads @ (is_unstable @ reads)))
