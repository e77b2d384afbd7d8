"""Optimisation-based bound tightening: a short best-first branch and bound for each bound of each neuron.

A deep network's relaxations loosen each other, so a bound that is a little tighter in an early layer gains a
lot at the output. A few splits do most of what solving a mixed-integer program for each neuron would.
"""

from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from nnspec.verification.bounds.boxes import BoolArray, FloatArray, IndexArray
from nnspec.verification.bounds.intervals import Interval
from nnspec.verification.bounds.reduced.ascent import maximize_bound
from nnspec.verification.bounds.reduced.network import Objectives, ReducedNetwork, Subdomains
from nnspec.verification.bounds.reduced.splitting import NeuronSplits, select_splits, split_subdomains
from nnspec.verification.bounds.reduced.zonotope import Zonotope
from nnspec.verification.bounds.relaxations import ActivationRelaxation
from nnspec.verification.budget import CostBudget

MAX_SPLIT_COUNT = 128
"""For one bound. It limits the memory of the leaves."""

ROOT_STEP_COUNT = 10

CHILD_STEP_COUNT, CHILD_RATE = 5, 0.6
"""A child starts from the dual variables of its parent, so it needs fewer and smaller steps."""


class Effort(NamedTuple):
    """How hard each bound is tightened. With no steps and no splits, that is CROWN."""

    step_count: int
    split_count: int = 0

    @classmethod
    def from_pass_count(cls, pass_count: float) -> Effort | None:
        """Return the highest effort that costs at most `pass_count`, if there is one."""
        split_counts = range(MAX_SPLIT_COUNT, -1, -1)
        efforts = (*(cls(ROOT_STEP_COUNT, split_count) for split_count in split_counts), cls(0))
        return next((effort for effort in efforts if effort.pass_count <= pass_count), None)

    @property
    def pass_count(self) -> int:
        """The cost of both bounds on a neuron, in passes. Each ascent is followed by a sound bound."""
        return 2 * (self.step_count + 2 + 2 * self.split_count * (CHILD_STEP_COUNT + 2))


def tighten_bounds(
    network: ReducedNetwork,
    root: Subdomains,
    values: Zonotope,
    bounds: Interval,
    relaxation: ActivationRelaxation,
    effort: Effort,
    budget: CostBudget,
) -> Generator[None, None, Interval]:
    """Return tighter `bounds` `[neurons]` on the arguments `values` of an activation. Yield after each batch.

    The result holds at the points of the single subdomain `root` that satisfy the constraints of `network`.
    """
    lower, upper = bounds.lower.copy(), bounds.upper.copy()
    for indices in np.array_split(np.arange(len(lower)), max(1, round(2 * len(lower) / network.batch_size))):
        # An upper bound is a lower bound on the negation.
        signs = np.repeat([1.0, -1.0], len(indices))
        objectives = network.build_objectives(values.take(np.tile(indices, 2)), signs)
        search = _BestFirstSearch(network, root, objectives, effort, budget)
        for split_count in range(effort.split_count + 1):
            minima, negated_maxima = np.split(search.bounds.min(0), 2)
            lower[indices] = np.where(minima > lower[indices], minima, lower[indices])
            upper[indices] = np.where(-negated_maxima < upper[indices], -negated_maxima, upper[indices])
            yield
            if split_count < effort.split_count:
                search.split_leaves(np.tile(relaxation.is_unstable(lower[indices], upper[indices]), 2))
    return Interval(lower, upper)


class _BestFirstSearch:
    """For each objective, leaves that partition `root`. Leaf k of objective i is at `k * count + i`."""

    def __init__(
        self,
        network: ReducedNetwork,
        root: Subdomains,
        objectives: Objectives,
        effort: Effort,
        budget: CostBudget,
    ) -> None:
        self.network, self.objectives, self.budget = network, objectives, budget
        count, capacity = len(objectives.constant), len(objectives.constant) * (effort.split_count + 1)
        self.bounds = np.full((effort.split_count + 1, count), np.inf)
        """A sound bound on each leaf, `[leaves, objectives]`."""
        self._leaf_count, self._can_split = 1, effort.split_count > 0
        self._leaves = Subdomains(*(np.empty((capacity, len(x)), x.dtype).T for x in root))
        self._splits = NeuronSplits(np.full(capacity, -1), np.zeros(capacity))
        roots = root._replace(**{name: getattr(root, name).repeat(count, 1) for name in root._fields[2:]})
        self._bound_leaves(roots, np.arange(count), np.full(count, -np.inf), effort.step_count, rate=1)

    def split_leaves(self, mask: BoolArray) -> None:
        """Split the leaf with the lowest bound, for each objective that `mask` `[objectives]` selects."""
        count = len(mask)
        parents = self.bounds.argmin(0) * count + np.arange(count)
        can_split = self._splits.neurons[parents] >= 0
        parents = parents[mask & can_split]
        if len(parents):
            children = split_subdomains(
                Subdomains(*(x[:, parents] for x in self._leaves)), self._splits.take(parents)
            )
            # The first child replaces its parent.
            indices = np.column_stack([parents, self._leaf_count * count + parents % count]).ravel()
            self._leaf_count += 1
            self._bound_leaves(
                children, indices, self.bounds.flat[parents].repeat(2), CHILD_STEP_COUNT, CHILD_RATE
            )

    def _bound_leaves(
        self, leaves: Subdomains, indices: IndexArray, parent_bounds: FloatArray, step_count: int, rate: float
    ) -> None:
        objectives = Objectives(
            *(array.take(indices % self.bounds.shape[1], -1) for array in self.objectives)
        )
        result = maximize_bound(self.network, leaves, objectives, step_count, self.budget, rate)
        self.budget.spent += leaves.size * self.network.pass_cost
        bounds = self.network.compute_sound_bound(result.subdomains, objectives)
        self.bounds.flat[indices] = np.fmax(bounds, parent_bounds)
        if self._can_split:
            for stored, array in zip(self._leaves, result.subdomains, strict=True):
                stored[:, indices] = array
            self._splits.neurons[indices], self._splits.points[indices] = select_splits(self.network, result)
