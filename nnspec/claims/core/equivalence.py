"""The property of an `equivalent` claim: two models give an expression the same value on one row."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from nnspec.claims.core.evaluation import BatchEvaluator, PredictEvaluator
from nnspec.claims.core.margins import DISCRETE_MARGIN, compute_class_margins, compute_margin
from nnspec.claims.core.properties import Property
from nnspec.claims.core.reference import ReferenceModel, match_classes, translate_expression
from nnspec.claims.core.relational import get_allowed_change
from nnspec.claims.core.rounding import ErrorKind
from nnspec.claims.core.space import Mask
from nnspec.ir.cost import count_multiply_adds
from nnspec.spec.expressions import tree
from nnspec.spec.expressions.error_bounds import PROOF_TOLERANCE_FACTOR


@dataclass(frozen=True, eq=False, kw_only=True)
class EquivalenceProperty(Property):
    """A point is one row of the checked model's domain, and `where` reads only that model."""

    reference: ReferenceModel
    _reference_evaluators: WeakKeyDictionary[BatchEvaluator, BatchEvaluator] = field(
        default_factory=WeakKeyDictionary
    )

    @cached_property
    def outputs(self) -> tuple[tree.Expr, tree.Expr]:
        """The compared expression, for the checked model and for the reference."""
        output = self.parsed_claim.output
        assert output is not None
        return output, translate_expression(output, self.model, self.reference.model)

    @cached_property
    def case_cost(self) -> int:
        inference = self.reference.model.inference
        return super().case_cost + count_multiply_adds(inference.graph, inference.params)

    @property
    def derives_tolerance(self) -> bool:
        return self.parsed_claim.claim.within is None and self.outputs[0].kind == "number"

    def list_sides(self, evaluators: list[BatchEvaluator]) -> list[tuple[BatchEvaluator, tree.Expr]]:
        """Return the evaluator and the expression of the checked model, and then those of the reference."""
        (evaluator,), reference = evaluators, self.reference
        if evaluator not in self._reference_evaluators:
            if isinstance(evaluator, PredictEvaluator):
                points = reference.read_rows(self.domain.to_rows(evaluator.points))
            else:
                points = reference.map_points(evaluator.points, evaluator.xp)
            self._reference_evaluators[evaluator] = type(evaluator)(reference.model, reference.domain, points)
        return list(zip((evaluator, self._reference_evaluators[evaluator]), self.outputs, strict=True))

    def satisfies_postcondition(self, evaluators: list[BatchEvaluator]) -> Mask:
        distances = self._compute_distance(evaluators)
        tolerance = self._get_tolerance(evaluators) if distances.any() else 0
        return np.asarray((distances <= tolerance).all(axis=1))

    def measure_tolerance(self, evaluators: list[BatchEvaluator]) -> float:
        tolerance = float(np.max(self._get_tolerance(evaluators), initial=0))
        return max(tolerance, super().measure_tolerance(evaluators))

    def compute_margin(self, evaluators: list[BatchEvaluator]) -> Any:
        xp, output, sides = evaluators[0].xp, self.outputs[0], self.list_sides(evaluators)
        if isinstance(output, tree.ClassValue) and output.name in self.model.spec.outputs:
            ours, theirs = (compute_class_margins(evaluator, output.name) for evaluator, _ in sides)
            indices = match_classes(self.model, self.reference.model, output.name)
            theirs = xp.where(indices[None] < 0, -DISCRETE_MARGIN, theirs[:, np.maximum(indices, 0)])
            return xp.minimum(ours, theirs).max(axis=1)
        if output.kind == "boolean":
            ours, theirs = (compute_margin(*side) for side in sides)
            return xp.maximum(xp.minimum(ours, theirs), -xp.maximum(ours, theirs)).min(axis=1)
        return get_allowed_change(self.parsed_claim) - self._compute_distance(evaluators).max(axis=1)

    def _is_stable(self, evaluators: list[BatchEvaluator]) -> Mask:
        tolerance = self._get_tolerance(evaluators) * (
            PROOF_TOLERANCE_FACTOR if self.derives_tolerance else 1
        )
        max_distance = self._compute_distance(evaluators) + self._bound_error(evaluators, "batch_size")
        return np.asarray((max_distance <= tolerance).all(axis=1))

    def _compute_distance(self, evaluators: list[BatchEvaluator]) -> Any:
        """Return `[cases, size]`. It is 0 where both values are NaN, and NaN where only one is."""
        xp = evaluators[0].xp
        ours, theirs = (evaluator.evaluate_node(node) for evaluator, node in self.list_sides(evaluators))
        with np.errstate(invalid="ignore"):
            return xp.where((ours == theirs) | (xp.isnan(ours) & xp.isnan(theirs)), 0, abs(ours - theirs))

    def _get_tolerance(self, evaluators: list[BatchEvaluator]) -> Any:
        if self.derives_tolerance:
            return np.nan_to_num(self._bound_error(evaluators, "tolerance"), posinf=0)
        return get_allowed_change(self.parsed_claim)

    def _bound_error(self, evaluators: list[BatchEvaluator], kind: ErrorKind) -> Any:
        return sum(evaluator.bound_errors(kind)(node) for evaluator, node in self.list_sides(evaluators))
