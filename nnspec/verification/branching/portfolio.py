"""Solving a query on one box, by sharing a budget among the attack and the provers that suit the query."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Literal

import numpy as np

from nnspec.ir.ops.nonlinear import ACTIVATIONS
from nnspec.ir.ops.sparse import SparseDense
from nnspec.verification.bounds.boxes import Boxes
from nnspec.verification.bounds.network import FEW_DIMENSIONS, BoundedNetwork
from nnspec.verification.branching.activation_split import ActivationSplitSolver
from nnspec.verification.branching.attack import Attack, CounterexampleFound
from nnspec.verification.branching.input_split import InputSplitSolver
from nnspec.verification.budget import CostBudget
from nnspec.verification.constraints.formulas import count_comparisons, get_required_rows, to_dnf
from nnspec.verification.constraints.query import CounterexampleValidator, VerificationQuery
from nnspec.verification.numpy_context import configure_numpy

ACTIVATION_SPLIT_RANGE, MAX_ACTIVATION_SPLIT_FRACTION = (6, 24), 0.98
"""Over this range of free dimensions, neuron splitting's budget fraction grows from 0 to its maximum."""

ATTACK_FRACTION = 0.1

MAX_LP_WEIGHTS = 200_000

LP_DELAY = 2e9
"""Linear programs start once neuron splitting has spent this, about the cost of importing their solver."""

DEVICE_DELAY = 5e10
"""An accelerator starts once input splitting has spent this, an estimate of the cost of compiling for it."""

MAX_DEVICE_COMPARISONS = 200
"""Each comparison is compiled separately."""

INITIAL_QUANTUM = 2e8
"""The cost of each solver's first turn in a round robin."""

type SolverStatus = Literal["proved", "refuted", "unknown", "open"]
"""`open` may change with more budget. `unknown` is final: the margin is within the rounding error."""


@dataclass
class ScheduledSolver:
    steps: Iterator[None]
    fraction: float
    spent: float = 0


class PortfolioSolver:
    """A weighted fair scheduler: the solver that has spent the least for its fraction takes the next step."""

    def __init__(
        self,
        query: VerificationQuery,
        root: Boxes,
        is_counterexample: CounterexampleValidator,
        budget: CostBudget,
    ) -> None:
        self.status: SolverStatus = "open"
        free_dimension_count = int(np.count_nonzero(root.upper > root.lower))
        fraction = float(
            np.interp(free_dimension_count, ACTIVATION_SPLIT_RANGE, (0, MAX_ACTIVATION_SPLIT_FRACTION))
        )
        if _suits_zonotopes(query):
            from nnspec.verification.sparse.zonotope_query import ZonotopeQuery  # It imports SciPy.

            query, fraction = ZonotopeQuery(*(getattr(query, field.name) for field in fields(query))), 0
        elif query.network.is_large:
            fraction = MAX_ACTIVATION_SPLIT_FRACTION
        self._budget, attack = budget, Attack(query, is_counterexample, budget)
        self._input_split = InputSplitSolver(attack, root)
        self._activation_split = ActivationSplitSolver(attack, root)
        self._attacker = ScheduledSolver(attack.iterate_steps(root), ATTACK_FRACTION)
        self._provers = [ScheduledSolver(self._input_split.iterate_steps(), 1 - fraction)]
        if fraction:
            self._provers.append(ScheduledSolver(self._activation_split.iterate_steps(), fraction))
        if fraction and _suits_lp(query):
            self._provers.append(ScheduledSolver(self._iterate_lp_steps(attack, root), fraction, LP_DELAY))
        if budget.accelerator and _suits_accelerator(query, free_dimension_count):
            self._provers.append(ScheduledSolver(self._iterate_device_steps(attack, root), 1, DEVICE_DELAY))

    @property
    def proved_fraction(self) -> float:
        """The fraction of the box's volume that has no violation."""
        return 1.0 if self.status == "proved" else self._input_split.proved_fraction

    def solve_query(self, quantum: float = np.inf) -> SolverStatus:
        """Continue until the query is decided, about `quantum` more is spent, or the budget is exhausted."""
        limit = self._budget.spent + quantum
        with configure_numpy():
            try:
                while self.status == "open" and self._budget.spent < limit and not self._budget.is_exhausted:
                    self._run_step()
            except CounterexampleFound:
                self.status = "refuted"
        return self.status

    def _run_step(self) -> None:
        # In a tie the first prover runs before the attack, since one bound often decides the query.
        solvers = (self._provers[0], self._attacker, *self._provers[1:])
        solver = min(solvers, key=lambda candidate: candidate.spent / candidate.fraction)
        spent_before = self._budget.spent
        if next(solver.steps, StopIteration) is StopIteration:
            self._provers.remove(solver)
        solver.spent += self._budget.spent - spent_before
        if self._input_split.is_proved or self._activation_split.is_proved:
            self.status = "proved"
        elif not self._provers and self.status == "open":
            self.status = "unknown"

    def _iterate_lp_steps(self, attack: Attack, root: Boxes) -> Iterator[None]:
        from nnspec.verification.branching.lp_split import prove_by_lp  # It imports SciPy.

        if (yield from prove_by_lp(attack, root)):
            self.status = "proved"

    def _iterate_device_steps(self, attack: Attack, root: Boxes) -> Iterator[None]:
        from nnspec.verification.branching.device_split import prove_on_device  # It imports JAX.

        if (yield from prove_on_device(attack, root, self._budget.accelerator)):
            self.status = "proved"


def _is_relu_network(network: BoundedNetwork) -> bool:
    has_only_relus = all(node.op == ACTIVATIONS["relu"] for node in network.activations)
    return has_only_relus and not len(network.encoded_dimensions)


def _suits_zonotopes(query: VerificationQuery) -> bool:
    """Return whether `query` has linear constraints on a sparse ReLU network with few inputs."""
    network = query.network
    is_sparse = bool(network.graph.find_nodes(SparseDense))
    has_few_inputs = len(network.origin) <= FEW_DIMENSIONS
    return is_sparse and has_few_inputs and _is_relu_network(network) and not query.constraint_cost


def _suits_accelerator(query: VerificationQuery, free_dimension_count: int) -> bool:
    """Return whether `query` has linear constraints on few inputs of a network that CROWN bounds tightly."""
    network = query.network
    is_linear = not query.constraint_cost and not len(network.encoded_dimensions)
    is_small = not network.is_large and not network.graph.find_nodes(SparseDense)
    is_short = count_comparisons(query.violation) <= MAX_DEVICE_COMPARISONS
    return is_linear and is_small and is_short and free_dimension_count <= FEW_DIMENSIONS


def _suits_lp(query: VerificationQuery) -> bool:
    """Return whether the network is small, and some clause couples several rows.

    Such clauses are often degenerate, which stalls the gradient ascent of β-CROWN but not the simplex method.
    """
    network = query.network
    if sum(network.mac_counts.values()) > MAX_LP_WEIGHTS or not _is_relu_network(network):
        return False
    return any(len(get_required_rows(clause)) > 1 for clause in to_dnf(query.violation))


def run_round_robin(
    solvers: list[PortfolioSolver], budget: CostBudget, quantum: float
) -> Iterator[PortfolioSolver]:
    """Run `solvers` in turn, doubling `quantum` each round, and yield each solver when it finishes."""
    while solvers and not budget.is_exhausted:
        yield from (solver for solver in solvers if solver.solve_query(quantum) != "open")
        solvers, quantum = [solver for solver in solvers if solver.status == "open"], 2 * quantum
