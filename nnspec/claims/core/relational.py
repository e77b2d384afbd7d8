"""Relational properties: `increasing`, `decreasing` and `ignores` compare rows that differ in one input."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from nnspec.claims.core.domain import Domain
from nnspec.claims.core.evaluation import BatchEvaluator, Float64Evaluator
from nnspec.claims.core.margins import compute_class_margins
from nnspec.claims.core.properties import Property
from nnspec.claims.core.rounding import find_changed_units
from nnspec.claims.core.space import MIN_MAGNITUDE, Mask, Points, Space
from nnspec.compiler.layers import get_activation_node
from nnspec.compiler.lowering import LOGITS
from nnspec.spec.claim_parser import ParsedClaim
from nnspec.spec.expressions import tree
from nnspec.spec.expressions.error_bounds import ErrorBounds

FLOAT64_ERROR_RATIO = 2.0**-28
"""Twice the ratio of float64's rounding error to float32's."""
DIRECTIONS = {"increasing": 1, "decreasing": -1}


def get_changed_indices(domain: Domain, parsed: ParsedClaim) -> np.typing.NDArray[np.intp]:
    """Return the dimensions of the claim's input, or of the one element that it names."""
    indices = np.arange(len(domain.space))[domain.input_slices[parsed.input_name]]
    return indices if parsed.element_index is None else indices[[parsed.element_index]]


def get_allowed_change(parsed: ParsedClaim) -> float:
    """Return the violation that the claim allows in real arithmetic, which is 0 for a class."""
    is_class = isinstance(parsed.output, tree.ClassValue | tree.ClassEquals)
    return 0.0 if is_class else parsed.claim.within or 0.0


def is_second_class_higher(node: tree.ClassValue | tree.ClassEquals) -> bool:
    """Return whether `node` is larger for the second of two classes than for the first."""
    if isinstance(node, tree.ClassValue):
        return node.class_values[1] > node.class_values[0]
    return node.index == 1


@dataclass(frozen=True, eq=False)
class RelationalProperty(Property):
    """A property of two rows. A point holds the first row, then the second row's `changed_indices`."""

    @cached_property
    def changed_indices(self) -> np.typing.NDArray[np.intp]:
        return get_changed_indices(self.domain, self.parsed_claim)

    @cached_property
    def second_row_slice(self) -> slice:
        return slice(len(self.domain.space), len(self.row_space))

    @cached_property
    def direction(self) -> int:
        """1 or -1 if the output must be monotone, and 0 if it must be constant."""
        return DIRECTIONS.get(self.parsed_claim.claim.kind, 0)

    @cached_property
    def source_dimensions(self) -> Any:
        return np.concatenate([np.arange(len(self.domain.space)), self.changed_indices])

    @cached_property
    def row_space(self) -> Space:
        return self.domain.space[self.source_dimensions]

    @cached_property
    def output(self) -> tree.Expr:
        assert self.parsed_claim.output is not None
        return self.parsed_claim.output

    def extract_rows(self, points: Any) -> list[Any]:
        indices = np.arange(len(self.domain.space))
        indices[self.changed_indices] = np.arange(len(indices), len(self.row_space))
        return [points[:, : len(indices)], points[:, indices]]

    def build_point(self, rows: Points) -> Points:
        return np.concatenate([rows[0], rows[1][self.changed_indices]])

    def is_valid(self, evaluators: list[BatchEvaluator]) -> Mask:
        before, after = (evaluator.points[:, self.changed_indices] for evaluator in evaluators)
        is_equal = (before == after) | (np.isnan(before) & np.isnan(after))
        is_sorted = (is_equal | (after > before)).all(axis=1) if self.direction else True
        return np.asarray(super().is_valid(evaluators) & ~is_equal.all(axis=1) & is_sorted)

    def satisfies_postcondition(self, evaluators: list[BatchEvaluator]) -> Mask:
        return np.asarray((self._compute_tolerant_slack(evaluators) >= 0).all(axis=1))

    def measure_tolerance(self, evaluators: list[BatchEvaluator]) -> float:
        tolerance = get_allowed_change(self.parsed_claim)
        if self.parsed_claim.claim.within is None:
            tolerance = float(np.max(self._bound_error(evaluators), initial=0))
        return max(tolerance, super().measure_tolerance(evaluators))

    def compute_margin(self, evaluators: list[BatchEvaluator]) -> Any:
        xp, output = evaluators[0].xp, self.output
        if isinstance(output, tree.ClassValue | tree.ClassEquals) and output.name in self.model.spec.outputs:
            before, after = (compute_class_margins(evaluator, output.name) for evaluator in evaluators)
            if not self.direction:
                return xp.minimum(before, after).max(axis=1)
            if before.shape[1] == 2:
                higher_class = int(is_second_class_higher(output) == (self.direction > 0))
                return xp.maximum(-before[:, higher_class], after[:, higher_class])
        slack = self._compute_tolerant_slack(evaluators).min(axis=1)
        if not self.direction:
            return slack
        # A difference quotient, because the slack alone has a local minimum where the rows coincide.
        distances = abs(evaluators[1].points - evaluators[0].points)[:, self.changed_indices]
        widths = np.maximum(self.domain.space.width[self.changed_indices], MIN_MAGNITUDE)
        return slack / xp.nansum(distances / widths[None], axis=1)

    def quantize_points(self, points: Points) -> Points:
        points = self.space.quantize_points(points)
        if self.direction:
            before, after = points[:, self.changed_indices], points[:, self.second_row_slice]
            sorted_values = np.fmin(before, after), np.fmax(before, after)
            points[:, self.changed_indices], points[:, self.second_row_slice] = sorted_values
        return points

    def adapt_samples(self, points: Points, rng: np.random.Generator) -> Points:
        """Move half of the second rows close to the first, and let most vectors differ in one element."""
        before, after = points[:, self.changed_indices], points[:, self.second_row_slice]
        fraction = np.minimum(10 ** rng.uniform(-4, 4, (len(points), 1)), 1)
        interpolated = np.where(np.isnan(before + after), after, before + fraction * (after - before))
        after = np.where(self.space.is_movable[self.second_row_slice] & (fraction < 1), interpolated, after)
        if (size := len(self.changed_indices)) > 1:
            element = rng.integers(size * 3 // 2, size=(len(points), 1))
            after = np.where((element == np.arange(size)) | (element >= size), after, before)
        points[:, self.second_row_slice] = after
        return self.quantize_points(points)

    def replay_point(self, point: Points) -> list[BatchEvaluator] | None:
        """Accept a violation only if it is NaN, or if it also occurs in float64."""
        evaluators = super().replay_point(point)
        if evaluators is None or np.isnan(self._compute_tolerant_slack(evaluators)).any():
            return evaluators
        float64_error = FLOAT64_ERROR_RATIO * self._bound_error(evaluators)
        return evaluators if (self._compute_float64_slack(evaluators) < -float64_error).any() else None

    def _is_stable(self, evaluators: list[BatchEvaluator]) -> Mask:
        """Require the claim in real arithmetic and, for a discrete output, at every batch size."""
        slack = self._compute_float64_slack(evaluators)
        is_stable = slack >= FLOAT64_ERROR_RATIO * self._bound_error(evaluators)
        is_stable |= self._find_ties(evaluators) & np.isfinite(slack)
        if self.output.kind != "number":
            batch_error = sum(evaluator.bound_errors("batch_size")(self.output) for evaluator in evaluators)
            is_stable &= self._compute_slack(evaluators) >= batch_error
        return np.asarray(is_stable.all(axis=1))

    def _find_ties(self, evaluators: list[BatchEvaluator]) -> Mask:
        """Return `[cases, size]`: where nothing that `output` reads differs between the two rows."""
        before, after = evaluators
        first, second = (evaluator.approximate_layers("tolerance") for evaluator in evaluators)
        changed_units = find_changed_units(self.model.inference, first, second)
        max_logits, heads = np.maximum(first[LOGITS].value, second[LOGITS].value), self.model.inference.heads

        def bound_change(node: tree.Expr) -> Any:
            is_changed = before.evaluate_node(node) != after.evaluate_node(node)
            if isinstance(node, tree.Hidden):
                is_changed = changed_units[get_activation_node(("hidden", node.layer))]
            elif isinstance(node, tree.FieldReference) and node.name in heads and node.kind == "number":
                head = heads[node.name]
                is_changed = changed_units[LOGITS][:, head.start : head.stop]
                if head.activation == "relu" and isinstance(node, tree.Value):
                    is_changed = is_changed & (max_logits[:, head.start : head.stop] > 0)
                if head.activation == "softmax":
                    is_changed = is_changed.any(axis=1, keepdims=True)
            return np.where(is_changed, np.inf, 0)

        change_bounds = ErrorBounds(before.expression_evaluator, bound_change, is_tolerance=False)
        return np.asarray(change_bounds(self.output) == 0)

    def _compute_slack(self, evaluators: list[BatchEvaluator]) -> Any:
        """Return the allowed change of `output` minus its change in the wrong direction, `[cases, size]`."""
        before, after = (evaluator.evaluate_node(self.output) for evaluator in evaluators)
        with np.errstate(invalid="ignore"):
            violation = self.direction * (before - after) if self.direction else abs(after - before)
            return get_allowed_change(self.parsed_claim) - violation

    def _compute_float64_slack(self, evaluators: list[BatchEvaluator]) -> Any:
        return self._compute_slack([Float64Evaluator(e.model, e.domain, e.points) for e in evaluators])

    def _compute_tolerant_slack(self, evaluators: list[BatchEvaluator]) -> Any:
        """Return the slack, plus the default tolerance in the cases where it is negative."""
        slack = self._compute_slack(evaluators)
        if self.parsed_claim.claim.within is None and evaluators[0].derives_tolerances:
            mask = (slack < 0).any(axis=1)
            if mask.any():
                slack[mask] += self._bound_error([evaluator.select_cases(mask) for evaluator in evaluators])
        return slack

    def _bound_error(self, evaluators: list[BatchEvaluator]) -> Any:
        """Return the largest difference `[cases, size]` between the rows' outputs that rounding can cause."""
        before, after = (evaluator.bound_errors("tolerance")(self.output) for evaluator in evaluators)
        return np.nan_to_num(before + after, posinf=0)
