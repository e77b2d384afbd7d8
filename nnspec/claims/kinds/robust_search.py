"""Decides each row of a `robust` claim, with methods in order of their cost for one row."""

from collections import deque
from dataclasses import dataclass
from typing import Literal

import numpy as np

from nnspec.claims.core.neighborhoods import RobustnessProperty
from nnspec.claims.core.space import Points
from nnspec.claims.falsification.falsifier import BATCH_COST, Falsifier, SearchConfig, build_optimizer
from nnspec.claims.falsification.neighborhood_attack import TEMPERATURES, NeighborhoodAttack
from nnspec.claims.proof.prove import LONG_BUDGET, SHORT_BUDGET
from nnspec.claims.proof.robust import MarginBatches, NeighborhoodVerifier
from nnspec.ir.cost import get_max_batch_size
from nnspec.verification.bounds.boxes import IndexArray
from nnspec.verification.branching.portfolio import INITIAL_QUANTUM, PortfolioSolver
from nnspec.verification.budget import CostBudget
from nnspec.verification.errors import UnsupportedClaimError
from nnspec.verification.numpy_context import configure_numpy

type RowStatus = Literal["proved", "refuted", "open"]
ROW_STATUSES: tuple[RowStatus, ...] = ("proved", "refuted", "open")

ROBUSTNESS_BUDGET = 8 * SHORT_BUDGET
"""For CROWN and branching on all rows. With `expect: proved` they get `LONG_BUDGET`, plus one bound each."""
STALL_BUDGET, MIN_PROGRESS_FRACTION = 2 * SHORT_BUDGET, 0.01
"""Once the verdict is known, each `STALL_BUDGET` must decide this fraction of the rows, or the work stops."""
CROWN_CHUNK_SIZE, MAX_ACTIVE_SOLVERS = 256, 64

PGD_BUDGET, MIN_PGD_ROWS, PGD_BATCH_SIZE = 6e11, 32, 256
"""With fewer open rows than `MIN_PGD_ROWS`, compiling the attack costs more than it saves."""
SEARCH_BUDGET, MIN_STEPS, MAX_STEPS, MAX_RESTARTS = 3e11, 3, 12, 8


@dataclass
class _ActiveSolver:
    row: int
    solver: PortfolioSolver
    spent: float = 0


class RobustnessSearch:
    """The status of each of `centers`. The claim needs `required_count` of them to be robust.

    Attributes:
        unsupported_reason: Why no row can be proved, or an empty string.
    """

    def __init__(
        self, prop: RobustnessProperty, centers: Points, required_count: int, config: SearchConfig
    ) -> None:
        self.prop, self.centers, self.required_count, self.config = prop, centers, required_count, config
        self.statuses = np.full(len(centers), "open", "U7")
        self.falsifier, self.unsupported_reason = Falsifier(prop, config), ""
        self._margins = np.full(len(centers), -np.inf)
        self._budget_multiplier = max(config.effort, 1)
        default_limit = ROBUSTNESS_BUDGET * self._budget_multiplier
        self._expects_proof = prop.claim.expect == "proved"
        self._budget = CostBudget(max(default_limit, LONG_BUDGET) if self._expects_proof else default_limit)
        self._open_count_at_progress = np.inf

    @property
    def is_proved(self) -> bool:
        return self.count_rows("proved") >= self.required_count

    @property
    def is_refuted(self) -> bool:
        return self.count_rows("refuted") > len(self.centers) - self.required_count

    @property
    def is_decided(self) -> bool:
        return self.is_proved or self.is_refuted

    @property
    def _suits_pgd(self) -> bool:
        return self.prop.is_traceable and self.count_rows("open") >= MIN_PGD_ROWS

    def count_rows(self, status: RowStatus) -> int:
        return int(np.count_nonzero(self.statuses == status))

    def decide_rows(self, class_indices: IndexArray | None) -> None:
        """Run each method on the rows still open. `class_indices` has the class of each center, if any."""
        with configure_numpy():
            verifier = self._screen_rows(class_indices)
            if self._suits_pgd:
                self._run_pgd()
            if verifier is not None:
                self._run_crown(verifier)
                self._run_branching(verifier)
            if not (self.is_decided and self._suits_pgd):
                self._run_local_search()

    def _list_open_rows(self) -> IndexArray:
        """Return the open rows, from the nearest to a proof to the furthest."""
        rows = np.flatnonzero(self.statuses == "open")
        return np.asarray(rows[np.argsort(-self._margins[rows], kind="stable")])

    def _record_status(self, rows: IndexArray | int, status: RowStatus) -> None:
        """Set the status of `rows`. Once the verdict is known, only progress extends the budget."""
        self.statuses[rows] = status
        open_count = self.count_rows("open")
        has_progress = self._open_count_at_progress - open_count >= MIN_PROGRESS_FRACTION * len(self.centers)
        if has_progress and self.is_decided:
            stall_limit = self._budget.spent + STALL_BUDGET * self._budget_multiplier
            self._budget.limit = min(stall_limit, ROBUSTNESS_BUDGET * self._budget_multiplier)
            self._open_count_at_progress = open_count

    def _record_margins(self, rows: IndexArray, margins: Points) -> None:
        best_margins = np.fmax(self._margins[rows], margins)
        self._margins[rows] = best_margins
        self._record_status(rows[margins > 0], "proved")

    def _record_violations(self, rows: IndexArray, points: Points) -> None:
        """Mark `rows` as refuted by `points`. The first point to be shown is also replayed on its own."""
        for index, point in enumerate(points):
            if self.falsifier.counterexample is not None or self.falsifier.confirm_counterexample(point):
                self._record_status(rows[index:], "refuted")
                return

    def _screen_rows(self, class_indices: IndexArray | None) -> NeighborhoodVerifier | None:
        """Bound every row by IBP, and the remainder by CROWN-IBP. No budget applies."""
        try:
            verifier = NeighborhoodVerifier(self.prop, self.centers, class_indices)
            for substitutes_lines in (False, True):
                for rows, margins in verifier.screen_rows(self._list_open_rows(), substitutes_lines):
                    self._record_margins(rows, margins)
        except (UnsupportedClaimError, OverflowError) as error:
            self.unsupported_reason = str(error)
            return None
        return verifier

    def _run_pgd(self) -> None:
        """Attack the open rows, the least robust first, from a random start and then from its reflection."""
        attack = NeighborhoodAttack(self.prop)
        max_batch_size = get_max_batch_size(self.prop.model.inference.graph)
        batch_size = min(PGD_BATCH_SIZE, max_batch_size, self.count_rows("open"))
        remaining_count = max(int(PGD_BUDGET * self.config.effort / attack.row_cost), MIN_PGD_ROWS)
        fractions = self.falsifier.rng.random((batch_size, self.centers.shape[1]))
        # A row keeps its slot in `fractions`, so that its two starts lie on opposite sides of its center.
        slots = np.arange(len(self.centers)) % batch_size
        for start_fractions, temperature in zip((fractions, 1 - fractions), TEMPERATURES, strict=True):
            open_rows = self._list_open_rows()[::-1][:remaining_count]
            remaining_count -= len(open_rows)
            for start in range(0, len(open_rows), batch_size):
                rows = open_rows[start : start + batch_size]
                padded = np.resize(rows, batch_size)
                points = attack.find_candidates(
                    self.centers[padded], start_fractions[slots[padded]], temperature
                )
                is_violated = np.flatnonzero(self.prop.find_violations(points)[: len(rows)])
                self._record_violations(rows[is_violated], points[is_violated])

    def _run_crown(self, verifier: NeighborhoodVerifier) -> None:
        budget, spent_before = self._budget, self._budget.spent
        for rows, margins in self._iter_crown_margins(verifier):
            if self._expects_proof and not self.is_decided:
                budget.limit += budget.spent - spent_before
            spent_before = budget.spent
            self._record_margins(rows, margins)
            if budget.is_exhausted:
                return

    def _iter_crown_margins(self, verifier: NeighborhoodVerifier) -> MarginBatches:
        open_rows = self._list_open_rows()
        for start in range(0, len(open_rows), CROWN_CHUNK_SIZE):
            yield from verifier.bound_rows(open_rows[start : start + CROWN_CHUNK_SIZE], self._budget)

    def _run_branching(self, verifier: NeighborhoodVerifier) -> None:
        """Run branch and bound. The k-th easiest open row gets a share of the budget in proportion to 1/k."""
        budget, pending_rows = self._budget, deque(self._list_open_rows().tolist())
        active: list[_ActiveSolver] = []
        while (active or pending_rows) and not budget.is_exhausted:
            while pending_rows and len(active) < MAX_ACTIVE_SOLVERS:
                row = pending_rows.popleft()
                active.append(_ActiveSolver(row, verifier.build_solver(row, self._confirm_rows, budget)))
            priorities = [(entry.spent + INITIAL_QUANTUM) * rank for rank, entry in enumerate(active, 1)]
            index, spent_before = int(np.argmin(priorities)), budget.spent
            status = active[index].solver.solve_query(max(INITIAL_QUANTUM, active[index].spent / 2))
            active[index].spent += budget.spent - spent_before
            if status != "open":
                self._record_status(active.pop(index).row, "open" if status == "unknown" else status)

    def _confirm_rows(self, rows: Points) -> bool:
        return self.falsifier.confirm_counterexample(self.prop.build_point(rows))

    def _run_local_search(self) -> None:
        """Search the open rows, the least robust first, by a line search that needs no gradient."""
        prop, rng, effort = self.prop, self.falsifier.rng, self.config.effort
        optimizer, open_count = build_optimizer(prop, rng), max(self.count_rows("open"), 1)
        step_budget = effort * (SHORT_BUDGET if self.is_decided else SEARCH_BUDGET) / optimizer.step_cost
        # Whatever the budget, this many rows are searched. Without gradients, no other attack has run.
        min_count = 0 if self.is_decided else min(open_count, MIN_PGD_ROWS if prop.is_traceable else np.inf)
        step_count = int(np.clip(step_budget / max(min_count, 1), MIN_STEPS, MAX_STEPS))
        remaining_count = int(max(step_budget / step_count, min_count))
        batch_size = int(np.clip(BATCH_COST / prop.case_cost, 1, open_count))
        for _ in range(int(MAX_RESTARTS * effort) + 1):
            open_rows = self._list_open_rows()[::-1][:remaining_count]
            remaining_count -= len(open_rows)
            for start in range(0, len(open_rows), batch_size):
                rows = np.resize(open_rows[start : start + batch_size], batch_size)
                points = self.centers[rows].take(prop.source_dimensions, axis=1)
                points += prop.step_scale * rng.uniform(-1, 1, points.shape)
                *_, (points, margins) = optimizer.iter_steps(points, step_count)
                for row, point in zip(rows[margins < 0], points[margins < 0], strict=True):
                    if self.statuses[row] == "open" and self.falsifier.confirm_counterexample(point):
                        self._record_status(row, "refuted")
