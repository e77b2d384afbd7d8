"""Branch and bound on neurons (α,β-CROWN), for boxes with too many dimensions to bisect.

The solver works in rounds, each with a larger cost limit than the last. A round reduces the network to its
unstable neurons, tightening their bounds as far as the limit allows, and then searches each open clause.
Only bounds outlive a round, so a solver that waits between rounds holds little memory.
"""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from nnspec.verification.bounds.boxes import Boxes, FloatArray
from nnspec.verification.bounds.intervals import Interval
from nnspec.verification.bounds.reduced.ascent import maximize_bound
from nnspec.verification.bounds.reduced.network import ReducedNetwork
from nnspec.verification.bounds.reduced.reduction import Reduction
from nnspec.verification.bounds.reduced.tightening import Effort
from nnspec.verification.branching.attack import Attack
from nnspec.verification.branching.neuron_search import ROOT_STEP_COUNT, ClauseSearch
from nnspec.verification.constraints.formulas import get_required_rows

MIN_COST_LIMIT, ROUND_GROWTH = 1e9, 3

FORWARD_COST_RATIO, REDUCED_FORWARD_COST_RATIO = 3, 0.5
"""The forward pass's cost limit, relative to the search's. The second applies once the search has closed
half of a clause's gap, which shows that the cost is better spent there."""

PGD_CLAUSE_COUNT = 4

MAX_SUSPENDED_ELEMENTS = 2**18
"""Of the generators. A larger round runs without a pause, since a thousand solvers may be waiting at once."""


@dataclass
class _Clause:
    rows: list[int]
    bounds: dict[str, Interval] = field(default_factory=dict)
    """On each activation's argument, at the points that satisfy the clause."""
    search_count: int = 0
    lower_bound: float = -np.inf
    """By α-CROWN in the latest round."""


class ActivationSplitSolver:
    """Refutes each clause of the violation on the single box `root`, by a weighted mean of the clause's rows.

    `iterate_steps` yields after each batch on a small network, and otherwise after each round or once the
    budget is exhausted. If it ends without `is_proved`, the result is unknown.
    """

    def __init__(self, attack: Attack, root: Boxes) -> None:
        self.attack, self.query, self.root, self.budget = attack, attack.query, root, attack.budget
        self.is_proved = self._is_undecidable = False
        self._clauses: list[_Clause] = []
        """The open clauses, with the lowest bound first."""
        self._bounds: dict[str, Interval] = {}
        """On each activation's argument over `root`."""
        self._efforts: dict[str, Effort] = {}
        """With which each activation's bounds were last tightened."""
        self._round_index, self._forward_ratio = 0, float(FORWARD_COST_RATIO)
        self._first_limit = MIN_COST_LIMIT
        """The first round's cost limit, which is at least the cost of its forward pass."""

    def iterate_steps(self) -> Iterator[None]:
        if not self._initialize_clauses():
            return
        network = self.query.network
        variable_count = len(network.origin) + network.neuron_count
        is_small = variable_count * network.neuron_count <= MAX_SUSPENDED_ELEMENTS
        while self._clauses:
            for _ in self._run_round():
                if is_small or self.budget.is_exhausted:
                    yield
            if self._is_undecidable:
                return
            self._round_index += 1
            if self._clauses:
                yield
        self.is_proved = True

    def _initialize_clauses(self) -> bool:
        """Bound the root by CROWN. Return whether each clause that stays open has a row to refute."""
        bounds = self.query.bound_boxes(self.root, self.budget)
        clauses = self.query.find_feasible_clauses(bounds, self.budget)
        self._clauses = [_Clause(get_required_rows(clause)) for clause in clauses]
        for node, layer in zip(self.query.network.activations, bounds.layers, strict=False):
            self._bounds[node.name] = Interval(layer.lower[0], layer.upper[0])
        return all(clause.rows for clause in self._clauses)

    def _run_round(self) -> Iterator[None]:
        spent_before = self.budget.spent
        reduction = Reduction(self.query.network, self.root, self._bounds, self.budget)
        constraints = yield from reduction.propagate_zonotopes(self.query.specification, self._select_effort)
        self._bounds = reduction.bounds
        if not self._round_index:
            self._first_limit = max(self._first_limit, self.budget.spent - spent_before)
        yield from self._filter_clauses(reduction.build_network(constraints))
        # A clause that is new to the search starts with the first limit, since it is easier than the last.
        while self._clauses and (clause := self._clauses[0]).search_count <= self._round_index:
            network = reduction.build_network(constraints.take(np.array(clause.rows)))
            if (yield from self._search_clause(clause, network)):
                del self._clauses[0]
            elif self._is_undecidable:
                return

    def _get_cost_limit(self, round_index: int) -> float:
        return float(self._first_limit * ROUND_GROWTH**round_index)

    def _select_effort(self, name: str, pass_cost: float) -> Effort | None:
        """Spend equally on each layer. The early ones, which matter most, are cheap and get most splits."""
        network = self.query.network
        if not self._round_index:  # The first round needs CROWN's bounds, which only a large network lacks.
            return Effort(0) if network.is_large else None
        cost_limit = self._forward_ratio * self._get_cost_limit(self._round_index)
        effort = Effort.from_pass_count(cost_limit / max(1, len(network.activations) - 1) / pass_cost)
        if effort is None or effort <= self._efforts.get(name, Effort(0)):
            return None
        self._efforts[name] = effort
        return effort

    def _filter_clauses(self, network: ReducedNetwork) -> Iterator[None]:
        """Drop the clauses that α-CROWN refutes, and attack the others from their bounds' minimisers."""
        weights = np.zeros((len(network.constraints.center), len(self._clauses)))
        for index, clause in enumerate(self._clauses):
            weights[clause.rows, index] = 1
        result = maximize_bound(network, network.build_root(weights), None, ROOT_STEP_COUNT, self.budget)
        bounds = network.compute_sound_bound(result.subdomains)
        for clause, bound in zip(self._clauses, bounds, strict=True):
            clause.lower_bound = bound
        indices = [index for index in np.argsort(bounds) if not bounds[index] > 0]
        self._clauses = [self._clauses[index] for index in indices]
        yield
        if indices:
            minimizers = result.minimizer[:, indices[:PGD_CLAUSE_COUNT]]
            self.attack.run_pgd(self._decode_points(network, minimizers), self.root)

    def _search_clause(self, clause: _Clause, network: ReducedNetwork) -> Generator[None, None, bool]:
        """Return whether `clause`, whose rows are the constraints of `network`, is refuted."""
        limits = Interval(network.lower.copy(), network.upper.copy())
        for layer, rows in zip(network.layers, network.slices, strict=True):
            lower, upper = clause.bounds.setdefault(
                layer.name, Interval(*map(np.copy, self._bounds[layer.name]))
            )
            limits.lower[rows, 0] = np.maximum(layer.lower, lower[layer.indices])
            limits.upper[rows, 0] = np.minimum(layer.upper, upper[layer.indices])
        search = ClauseSearch(network, limits, partial(self._check_points, network), self.budget)
        cost_limit = self._get_cost_limit(clause.search_count)
        clause.search_count += 1
        if (yield from search.tighten_root(cost_limit)):
            return True
        for layer, rows in zip(network.layers, network.slices, strict=True):
            lower, upper = clause.bounds[layer.name]
            lower[layer.indices], upper[layer.indices] = (bound[rows, 0] for bound in search.root[:2])
        is_promising = search.estimate > clause.lower_bound / 2
        self._forward_ratio = REDUCED_FORWARD_COST_RATIO if is_promising else FORWARD_COST_RATIO
        is_refuted = yield from search.split_neurons(cost_limit)
        self._is_undecidable = search.is_undecidable
        return is_refuted

    def _check_points(self, network: ReducedNetwork, variables: FloatArray) -> None:
        self.attack.check_points(self._decode_points(network, variables))

    def _decode_points(self, network: ReducedNetwork, variables: FloatArray) -> FloatArray:
        features = network.inputs.decode_features(np.nan_to_num(variables))
        return np.clip(self.query.network.decode_features(features), *self.root)
