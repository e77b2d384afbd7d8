"""Refuting one clause on a reduced network: tightening under the clause, then branch and bound (β-CROWN)."""

from collections.abc import Callable, Generator

import numpy as np

from nnspec.verification.bounds.boxes import FloatArray, IndexArray
from nnspec.verification.bounds.intervals import Interval
from nnspec.verification.bounds.reduced.ascent import AscentResult, maximize_bound
from nnspec.verification.bounds.reduced.cuts import derive_cut, supports_cuts
from nnspec.verification.bounds.reduced.leaf_lp import solve_leaf_lp
from nnspec.verification.bounds.reduced.network import ReducedNetwork, Subdomains
from nnspec.verification.bounds.reduced.splitting import compute_scores, select_splits, split_subdomains
from nnspec.verification.bounds.reduced.tightening import CHILD_RATE, CHILD_STEP_COUNT, Effort, tighten_bounds
from nnspec.verification.budget import CALL_COST, CostBudget

ROOT_STEP_COUNT = 24

SWEEP_NEURON_COUNT, SWEEP_COST_FRACTION = 32, 0.5
"""The number of neurons in the first sweep, and the fraction of the cost limit that a sweep may spend."""

MIN_EFFORT = Effort(step_count=10)
"""Without gradient steps, the constraints would keep multipliers of 0."""

MIN_GAIN, MIN_OVERTIME_GAIN = 0.1, 0.25
"""Another sweep follows if one raised the bound by this fraction of its distance from 0. The second applies
beyond the cost limit."""

MIN_CUT_GAIN = 0.5
"""Subdomains get cuts too if cuts closed this fraction of the root's gap."""

CUT_BATCH_SIZE, CUT_SEARCH_COST_RATIO = 4, 4
"""A search with cuts has few subdomains, each of them costly, and is the likeliest stage to succeed."""

CUT_GAIN_DISCOUNT = 0.9
"""A subdomain is expected to gain this fraction of what cuts have gained before."""

CANDIDATE_POINT_COUNT = 4
"""Of each batch, the subdomains with the lowest bounds have their minimisers checked for a violation."""

SEARCH_COST_RANGE = 0.2, 2.5
"""The cost of a search as a multiple of its limit, if it closes no subdomain and if it closes half."""

MAX_STACK_ELEMENTS = 30_000_000
"""The number of neurons in all open subdomains, at 24 bytes each."""

LP_COST = 10 * CALL_COST


class ClauseSearch:
    """Shows that the constraints of `network` hold nowhere within the bounds `[neurons, 1]` on its neurons.

    Attributes:
        root: The unsplit subdomain. Its bounds hold wherever the constraints do.
        estimate: The highest lower bound that `tighten_root` has reached. It is not sound.
        is_undecidable: Whether a subdomain with no neuron left to split stays open.
    """

    def __init__(
        self,
        network: ReducedNetwork,
        bounds: Interval,
        check_points: Callable[[FloatArray], object],
        budget: CostBudget,
    ) -> None:
        """`check_points` receives candidate counterexamples, as `[free variables, points]`."""
        self.network, self.check_points, self.budget = network, check_points, budget
        root = network.build_root(np.ones((len(network.constraints.center), 1)))
        self.root, self.is_undecidable = root._replace(lower=bounds.lower, upper=bounds.upper), False
        self.estimate, self._cut_gain = -np.inf, 0.0

    def tighten_root(self, cost_limit: float) -> Generator[None, None, bool]:
        """Add cuts, and tighten the neurons that loosen the bound most by assuming the constraints (INVPROP).

        Each sweep tightens the relaxations of the next. Return whether that refutes the clause.
        """
        end, neuron_count = self.budget.spent + cost_limit, SWEEP_NEURON_COUNT
        uses_cuts = supports_cuts(self.network)
        while not (self.root.lower > self.root.upper).any():
            self.network.adopt_bounds(self.root)
            result = self._bound_subdomains(self.root, ROOT_STEP_COUNT, rate=1)
            if not result.subdomains.size:
                break
            self.root, (estimate,), network = result.subdomains, result.estimate, self.network
            if uses_cuts and (cut := (yield from derive_cut(network, result, self.budget))):
                if cut.estimate > 0 and cut.compute_sound_bound(network) > 0:
                    break
                self._cut_gain = (
                    cut.estimate - estimate if cut.estimate > (1 - MIN_CUT_GAIN) * estimate else 0
                )
                network, estimate = network.add_constraint(cut.constraint), cut.estimate
            uses_cuts = network is not self.network
            previous, self.estimate = self.estimate, float(np.fmax(self.estimate, estimate))
            scores = compute_scores(self.network, result)[:, 0]
            min_gain = MIN_GAIN if self.budget.spent < end else MIN_OVERTIME_GAIN
            if not (previous * (1 - min_gain) < estimate < 0 and scores.any()):
                return False
            neurons = np.argsort(-scores)[: min(neuron_count, np.count_nonzero(scores))]
            pass_count = SWEEP_COST_FRACTION * cost_limit / (len(neurons) * network.pass_cost)
            effort = max(Effort.from_pass_count(pass_count) or MIN_EFFORT, MIN_EFFORT)
            yield from self._tighten_neurons(network, neurons, effort)
            neuron_count += SWEEP_NEURON_COUNT // 2
        return True

    def split_neurons(self, cost_limit: float) -> Generator[None, None, bool]:
        """Search depth-first. Return whether every subdomain was refuted.

        A search that finishes closes half of the subdomains that it bounds. One that closes almost none is
        far from finishing, so it stops at a fraction of `cost_limit`.
        """
        spent_before, stack, closed_fraction = self.budget.spent, [self.root], 0.0
        bounded_count = open_count = 0
        cost_limit *= CUT_SEARCH_COST_RATIO if self._cut_gain else 1
        while stack:
            allowance = cost_limit * np.interp(closed_fraction, (0, 0.5), SEARCH_COST_RANGE)
            element_count = sum(group.lower.size for group in stack)
            if self.budget.spent - spent_before > allowance or element_count > MAX_STACK_ELEMENTS:
                return False
            batch = _pop_batch(stack, CUT_BATCH_SIZE if self._cut_gain else self.network.batch_size)
            result = self._bound_subdomains(batch, CHILD_STEP_COUNT, CHILD_RATE)
            if self._cut_gain:
                result = yield from self._apply_cuts(result)
            bounded_count, open_count = bounded_count + batch.size, open_count + result.subdomains.size
            closed_fraction = 1 - open_count / bounded_count
            yield
            if not result.subdomains.size:
                continue
            self.check_points(result.minimizer[:, -CANDIDATE_POINT_COUNT:])
            splits = select_splits(self.network, result)
            for index in np.flatnonzero(splits.neurons < 0):
                if not self._refute_leaf(result.subdomains.take(np.array([index]))):
                    self.is_undecidable = True
                    return False
                yield
            if len(indices := np.flatnonzero(splits.neurons >= 0)):
                stack.append(split_subdomains(result.subdomains.take(indices), splits.take(indices)))
        return True

    def _bound_subdomains(self, subdomains: Subdomains, step_count: int, rate: float) -> AscentResult:
        """Return the subdomains that stay open, with the lowest bound last."""
        result = maximize_bound(self.network, subdomains, None, step_count, self.budget, rate)
        is_closed = result.estimate > 0
        if len(indices := np.flatnonzero(is_closed)):
            self.budget.spent += len(indices) * self.network.pass_cost
            is_closed[indices] = self.network.compute_sound_bound(result.subdomains.take(indices)) > 0
        order = np.argsort(-result.estimate)
        return result.take(order[~is_closed[order]])

    def _apply_cuts(self, result: AscentResult) -> Generator[None, None, AscentResult]:
        """Return the subdomains that stay open. Cuts are tried where they are expected to close the gap."""
        is_open = np.ones(result.subdomains.size, bool)
        for index in range(len(is_open)):
            if (estimate := result.estimate[index]) + CUT_GAIN_DISCOUNT * self._cut_gain > 0:
                cut = yield from derive_cut(self.network, result.take(np.array([index])), self.budget)
                is_open[index] = not (cut and cut.estimate > 0 and cut.compute_sound_bound(self.network) > 0)
                if is_open[index]:
                    self._cut_gain = (self._cut_gain + (cut.estimate - estimate if cut else 0)) / 2
        return result.take(np.flatnonzero(is_open))

    def _tighten_neurons(
        self, network: ReducedNetwork, neurons: IndexArray, effort: Effort
    ) -> Generator[None]:
        """Tighten the bounds of `self.root` in place, under the constraints of `network`."""
        root = network.build_root(np.zeros((len(network.constraints.center), 1)))
        root = root._replace(lower=self.root.lower, upper=self.root.upper)
        for layer, rows in zip(network.layers, network.slices, strict=True):
            if len(indices := np.sort(neurons[(rows.start <= neurons) & (neurons < rows.stop)]) - rows.start):
                lower, upper = root.lower[rows, 0], root.upper[rows, 0]
                lower[indices], upper[indices] = yield from tighten_bounds(
                    network,
                    root,
                    layer.argument.take(indices),
                    Interval(lower[indices], upper[indices]),
                    layer.relaxation,
                    effort,
                    self.budget,
                )
                self.network.adopt_bounds(root)

    def _refute_leaf(self, leaf: Subdomains) -> bool:
        """Return whether the dual solution of the LP of `leaf` gives it a positive bound."""
        self.budget.spent += LP_COST + 1000 * self.network.pass_cost
        if (solution := solve_leaf_lp(self.network, leaf)) is None:
            return False
        self.check_points(solution[1])
        return bool(self.network.compute_sound_bound(solution[0])[0] > 0)


def _pop_batch(stack: list[Subdomains], capacity: int) -> Subdomains:
    """Remove and return up to `capacity` subdomains from the top of `stack`."""
    groups = []
    while stack and capacity:
        top = stack.pop()
        if top.size > capacity:
            stack.append(top.take(np.arange(top.size - capacity)))
            top = top.take(np.arange(top.size - capacity, top.size))
        groups.append(top)
        capacity -= top.size
    return Subdomains.concatenate(groups)
