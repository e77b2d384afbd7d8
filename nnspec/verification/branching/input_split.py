"""Branch and bound on the input dimensions, with domain clipping."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from nnspec.verification.bounds.boxes import BoolArray, Boxes, FloatArray, IndexArray
from nnspec.verification.bounds.hyperplanes import BoxBounds
from nnspec.verification.branching.attack import Attack
from nnspec.verification.branching.frontier import Frontier
from nnspec.verification.branching.input_branching import InputBranching
from nnspec.verification.branching.slope_optimization import SlopeOptimizer
from nnspec.verification.constraints.formulas import Constraint, build_disjunction, count_comparisons

MAX_UNKNOWN_BOXES = 64

MAX_DNF_GROWTH = 8
"""The violation is replaced by its DNF unless that multiplies the cost of a check by more than this."""


class InputSplitSolver:
    """Bounds a batch of boxes, clips off the regions that the bounds exclude, and bisects the remainder."""

    def __init__(self, attack: Attack, root: Boxes) -> None:
        self.attack, self.query, self.root = attack, attack.query, root
        self._frontier, self._branching = Frontier(self.query, root), InputBranching(self.query, root)
        self._unknown_boxes: list[Boxes] = []
        self._violation: Constraint | None = None

    @property
    def is_proved(self) -> bool:
        return not self._frontier and not self._unknown_boxes

    @property
    def proved_fraction(self) -> float:
        """The fraction of the root's volume that has no violation."""
        (root_widths,) = self.query.domain.measure_widths(self.root)
        widths = map(self.query.domain.measure_widths, (*self._unknown_boxes, *self._frontier))
        fractions = (batch[:, root_widths > 0] / root_widths[root_widths > 0] for batch in widths)
        return max(0.0, 1 - sum(float(batch.prod(1).sum()) for batch in fractions))

    def iterate_steps(self) -> Iterator[None]:
        while self._frontier and len(self._unknown_boxes) < MAX_UNKNOWN_BOXES:
            self._process_batch()
            yield

    @cached_property
    def _slope_optimizer(self) -> SlopeOptimizer:
        return SlopeOptimizer(self.query, self.attack.budget)

    def _process_batch(self) -> None:
        query, (boxes, parent_bounds, sparse) = self.query, self._frontier.pop_batch()
        bounds = query.bound_boxes(boxes, self.attack.budget, parent_bounds, sparse)
        violation = self._violation = self._violation or self._prune_violation(bounds)
        self.attack.budget.spent += query.estimate_check_cost(violation, len(boxes.lower))
        # Slope optimisation pays once few neurons are unstable.
        remaining = query.domain.tighten_boxes(
            self._slope_optimizer.clip_boxes(violation, bounds)
            if sparse
            else violation.clip_boxes(bounds, boxes)
        )
        if not (is_open := remaining.is_nonempty).any():
            return
        bound = violation.compute_bound(bounds)
        margins = self._probe_boxes(bounds, bound.row, remaining, is_open)
        dimensions = self._branching.select_dimensions(boxes, remaining, bound.branching_scores)
        is_indivisible = is_open & (dimensions < 0)
        was_indivisible = ~self._branching.is_divisible(boxes).any(1)
        for index in np.flatnonzero(is_indivisible & was_indivisible):
            # Even a single point stays unknown: `predict` may round it differently at another batch size.
            self._unknown_boxes.append(remaining.take([int(index)]))
            self.attack.replay_point(remaining.lower[index])
        # If clipping made a box indivisible in this iteration, requeue it once to recompute its bounds.
        requeued = np.flatnonzero(is_indivisible & ~was_indivisible)
        bisected = np.flatnonzero(is_open & ~is_indivisible)
        halves = query.domain.bisect_boxes(remaining.take(bisected), dimensions[bisected])
        parents = np.concatenate([bisected, bisected, requeued])
        parent_bounds = [(layer.lower[parents], layer.upper[parents]) for layer in bounds.layers[:-1]]
        children = Boxes.concatenate([halves, remaining.take(requeued)])
        self._frontier.push_boxes(children, parent_bounds, margins[parents])

    def _prune_violation(self, root_bounds: BoxBounds) -> Constraint:
        """Return the feasible DNF clauses, whose hyperplanes can be combined, unless there are too many."""
        original = self.query.violation
        clauses = build_disjunction(self.query.find_feasible_clauses(root_bounds, self.attack.budget))
        return (
            clauses
            if count_comparisons(clauses) <= MAX_DNF_GROWTH * count_comparisons(original)
            else original
        )

    def _probe_boxes(
        self, bounds: BoxBounds, rows: IndexArray, boxes: Boxes, is_open: BoolArray
    ) -> FloatArray:
        """Return the smaller of the margins at each box's center and at the minimiser of its row's bound."""
        corners = boxes.upper
        if len(self.query.specification.constant):
            corners = np.where(bounds.slopes[np.arange(len(rows)), rows] > 0, *boxes)
        bound, _ = self.attack.check_points(np.vstack([boxes.center[is_open], corners[is_open]]))
        margins = np.zeros(len(rows))
        margins[is_open] = np.nan_to_num(bound.margin.reshape(2, -1).min(0))
        return margins
