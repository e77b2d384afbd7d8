"""The search for counterexamples inside the verifier: random sampling and projected gradient descent."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count

import numpy as np

from nnspec.verification.bounds.boxes import BoolArray, Boxes, FloatArray, IndexArray
from nnspec.verification.bounds.hyperplanes import BoxBounds
from nnspec.verification.budget import CostBudget
from nnspec.verification.constraints.formulas import ConstraintBound, get_required_rows, to_dnf
from nnspec.verification.constraints.query import CounterexampleValidator, VerificationQuery

SAMPLING_COST, MAX_SAMPLES = 30_000_000, 2048
PGD_START_COUNT, PGD_STEP_COUNT = 16, 16
INITIAL_STEP_SIZE, FINAL_STEP_SIZE = 0.3, 0.005
"""As fractions of the box's width."""

UNTARGETED_ROUND_COUNT = 2
"""After this many rounds, every second round is targeted."""

TARGETED_STEP_COUNT, MOMENTUM = 48, 0.6
TARGETED_STEP_COST, MAX_TARGETED_STARTS = 4_000_000, 256
"""A targeted round has as many starts as one step evaluates at this cost, or else `PGD_START_COUNT`."""

MAX_UNTHROTTLED_REPLAYS = 16
"""After this many spurious candidates, the probability of replaying a candidate decays."""

REPLAY_COST = 30_000_000
"""The cost of evaluating the original model at one point."""


class CounterexampleFound(Exception):
    """The original model confirmed a violation, which ends the search."""


@dataclass
class Attack:
    query: VerificationQuery
    is_counterexample: CounterexampleValidator
    budget: CostBudget
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    spurious_count: int = 0

    def replay_point(self, point: FloatArray) -> None:
        """Raise `CounterexampleFound` if the original model violates the claim at `point`."""
        self.budget.spent += REPLAY_COST
        if self.is_counterexample(point):
            raise CounterexampleFound

    def check_points(self, points: FloatArray) -> tuple[ConstraintBound, BoxBounds]:
        """Return the violation's margins and the values at `points`, and replay the best candidate."""
        values = self.query.evaluate_points(self.query.domain.project_points(points), self.budget)
        bound = self.query.violation.compute_bound(values)
        candidates = np.flatnonzero(bound.is_feasible)
        # Near a tie most candidates are spurious, and replaying them all would exhaust the budget.
        if len(candidates) and self.rng.random() * (1 + self.spurious_count) < MAX_UNTHROTTLED_REPLAYS:
            candidates = self.rng.permutation(candidates)
            self.replay_point(values.boxes.lower[candidates[bound.margin[candidates].argmin()]])
            self.spurious_count += 1
        return bound, values

    def run_pgd(self, points: FloatArray, box: Boxes) -> None:
        """From each of `points`, descend the row that determines its margin, within the single `box`."""
        for step_size in np.geomspace(INITIAL_STEP_SIZE, FINAL_STEP_SIZE, PGD_STEP_COUNT):
            bound, values = self.check_points(points)
            if (bound.row < 0).all():
                return
            points = self._take_step(points, self._compute_gradient(values, bound.row), step_size, box)

    def run_targeted_pgd(self, points: FloatArray, targets: BoolArray, box: Boxes) -> None:
        """From each of `points`, descend the largest of its `targets` `[points, rows]`, with momentum."""
        velocity: FloatArray | float = 0.0
        for step_size in np.geomspace(INITIAL_STEP_SIZE, FINAL_STEP_SIZE, TARGETED_STEP_COUNT):
            _, values = self.check_points(points)
            gradient = self._compute_gradient(values, np.where(targets, values.lower, -np.inf).argmax(1))
            velocity = MOMENTUM * velocity + gradient / (abs(gradient).sum(1, keepdims=True) + 1e-300)
            points = self._take_step(points, velocity, step_size, box)
        self.check_points(points)

    def iterate_steps(self, box: Boxes) -> Iterator[None]:
        """Attack the single `box`, yielding after each round.

        An untargeted round runs PGD from the best of some samples. A targeted round starts from random points
        and gives each one clause of the violation, since the clause with the smallest margin at a sample is
        often not the one that can be reached.
        """
        forward_cost = self.query.network.forward_cost
        sample_count = int(np.clip(SAMPLING_COST // forward_cost, PGD_START_COUNT, MAX_SAMPLES))
        start_count = int(np.clip(TARGETED_STEP_COST // forward_cost, PGD_START_COUNT, MAX_TARGETED_STARTS))
        for round_index in count():
            if round_index >= UNTARGETED_ROUND_COUNT and round_index % 2 == 0 and len(self._clause_masks):
                clauses = np.resize(self.rng.permutation(len(self._clause_masks)), start_count)
                self.run_targeted_pgd(self._sample_points(box, start_count), self._clause_masks[clauses], box)
            else:
                points = self._sample_points(box, sample_count)
                points[0] = box.center[0]
                bound, _ = self.check_points(points)
                self.run_pgd(points[np.argsort(bound.margin)[:PGD_START_COUNT]], box)
            yield

    @cached_property
    def _clause_masks(self) -> BoolArray:
        """The rows `[clauses, rows]` that each clause of the violation requires, if it requires any."""
        clause_rows = [rows for rows in map(get_required_rows, to_dnf(self.query.violation)) if rows]
        masks = np.zeros((len(clause_rows), len(self.query.specification.constant)), bool)
        for mask, rows in zip(masks, clause_rows, strict=True):
            mask[rows] = True
        return masks

    def _sample_points(self, box: Boxes, point_count: int) -> FloatArray:
        # Clipping puts some samples on the faces of the box, where extrema are common.
        fractions = np.clip(self.rng.uniform(-0.2, 1.2, (point_count, box.lower.shape[1])), 0, 1)
        return np.clip(box.lower + fractions * box.widths, *box)

    def _compute_gradient(self, values: BoxBounds, row_indices: IndexArray) -> FloatArray:
        """Return the gradient `[points, features]` of one row of the specification at each point."""
        rows, pre_activations = self.query.specification, [layer.lower for layer in values.layers]
        gradient = self.query.network.compute_input_gradient(pre_activations, rows.logits[row_indices])
        gradient[:, : rows.inputs.shape[1]] += rows.inputs[row_indices]
        return gradient

    def _take_step(
        self, points: FloatArray, gradient: FloatArray, step_size: float, box: Boxes
    ) -> FloatArray:
        """Move each coordinate towards the minimiser of `gradient`, by at most `step_size` of its width."""
        boxes, max_step = box.take(np.zeros(len(points), np.intp)), step_size * box.widths
        step = np.clip(self.query.network.find_minimizer(gradient, boxes) - points, -max_step, max_step)
        return np.asarray(np.clip(points + step, *box))
