"""A claim as a property of points: `where` is its precondition, and its condition is the postcondition."""

from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np

from nnspec.claims.core.domain import Domain
from nnspec.claims.core.evaluation import BatchEvaluator, PredictEvaluator
from nnspec.claims.core.margins import compute_margin
from nnspec.claims.core.space import Mask, Points, Space
from nnspec.claims.core.tolerances import list_equalities, measure_tolerance
from nnspec.claims.core.weights import WeightSpace
from nnspec.ir.cost import count_multiply_adds
from nnspec.model.model import Model
from nnspec.spec.claim_parser import ParsedClaim

# The host's cost of one case, in equivalent multiply-adds of the network.
ROW_COST, DIMENSION_COST, NODE_COST, TEXT_NODE_COST = 2000, 500, 200, 4000
WEIGHT_COST_FACTOR = 4
"""A generated weight costs as much as this many input dimensions."""


@dataclass(frozen=True, eq=False)
class Property:
    """A property of one row. A point holds the row's dimensions, followed by any generated weights.

    `evaluators` is always the result of `build_evaluators`: one evaluator for each row of a case.
    A returned mask or margin has the shape `[cases]`.
    """

    model: Model
    domain: Domain
    parsed_claim: ParsedClaim
    weight_space: WeightSpace | None = None

    @cached_property
    def space(self) -> Space:
        return Space.concatenate(self.row_space, *([self.weight_space.space] if self.weight_space else []))

    @cached_property
    def row_space(self) -> Space:
        return self.domain.space

    @cached_property
    def source_dimensions(self) -> Any:
        """For each dimension of `row_space`, the dimension of the domain that it holds."""
        return np.arange(len(self.domain.space))

    @cached_property
    def step_scale(self) -> Points:
        return self.space.step_scale

    @cached_property
    def constrained_mask(self) -> Mask:
        """The dimensions of `space` that `where` depends on."""
        if (where := self.parsed_claim.where) is None:
            return np.zeros(len(self.space), bool)
        row_mask = self.domain.get_dependency_mask(where)[self.source_dimensions]
        weight_mask = np.full(len(self.space) - len(row_mask), self.domain.reads_network(where))
        return np.concatenate([row_mask, weight_mask])

    @cached_property
    def dependency_mask(self) -> Mask:
        """The dimensions of the domain that the claim depends on."""
        return self.domain.get_dependency_mask(*self.parsed_claim.roots)

    @cached_property
    def fixed_mask(self) -> Mask:
        """The dimensions of `space` that shrinking must not change."""
        return np.zeros(len(self.space), bool)

    @cached_property
    def case_cost(self) -> int:
        network_cost = count_multiply_adds(self.model.inference.graph, self.model.inference.params)
        node_cost = NODE_COST + TEXT_NODE_COST * len(self.domain.text_pools)
        row_cost = network_cost + ROW_COST + node_cost * len(self.parsed_claim.nodes)
        row_count = len(self.extract_rows(np.zeros((1, len(self.space)))))
        weight_count = len(self.space) - len(self.row_space)
        dimension_count = len(self.row_space) + WEIGHT_COST_FACTOR * weight_count
        return row_count * row_cost + DIMENSION_COST * dimension_count

    @cached_property
    def reads_network(self) -> bool:
        return any(map(self.domain.reads_network, self.parsed_claim.roots))

    @property
    def is_traceable(self) -> bool:
        return not self.domain.text_pools

    def extract_rows(self, points: Any) -> list[Any]:
        """Return each row of the cases, as points `[cases, dimensions]` of the domain."""
        return [points[:, : len(self.domain.space)]]

    def build_point(self, rows: Points) -> Points:
        """Return the point that holds `rows`. It is the inverse of `extract_rows` for one case."""
        return np.array(rows[0], float)

    def build_evaluators(
        self, points: Any, evaluator_type: type[BatchEvaluator] = BatchEvaluator
    ) -> list[BatchEvaluator]:
        weights = points[:, len(self.row_space) :]
        params = self.weight_space.to_params(weights, evaluator_type.xp) if self.weight_space else None
        return [evaluator_type(self.model, self.domain, rows, params) for rows in self.extract_rows(points)]

    def is_valid(self, evaluators: list[BatchEvaluator]) -> Mask:
        """Return whether each point is a case of the domain, regardless of `where`."""
        is_valid = np.ones(len(evaluators[0].points), bool)
        for evaluator in evaluators if self.reads_network else ():
            is_valid &= self.domain.is_representable(evaluator.points, self.dependency_mask)
        return is_valid

    def satisfies_precondition(self, evaluators: list[BatchEvaluator]) -> Mask:
        masks = [evaluator.is_true(self.parsed_claim.where) for evaluator in evaluators]
        return np.asarray(reduce(np.logical_and, masks, self.is_valid(evaluators)))

    def get_precondition_mask(self, points: Points) -> Mask:
        return self.satisfies_precondition(self.build_evaluators(points))

    def satisfies_postcondition(self, evaluators: list[BatchEvaluator]) -> Mask:
        return np.asarray(evaluators[0].is_true(self.parsed_claim.condition))

    def is_violated(self, evaluators: list[BatchEvaluator]) -> bool:
        """Return whether the first case is a counterexample."""
        return self.satisfies_precondition(evaluators)[0] and not self.satisfies_postcondition(evaluators)[0]

    def holds_at_all_batch_sizes(self, evaluators: list[BatchEvaluator]) -> bool:
        """Return whether all cases hold under any float32 rounding, as a proof by enumeration requires."""
        where, mask = self.parsed_claim.where, self.is_valid(evaluators)
        for evaluator in evaluators:
            mask &= evaluator.is_true(where) | ~evaluator.is_stable(where)
        if not mask.any():
            return True
        if not mask.all():
            evaluators = [evaluator.select_cases(mask) for evaluator in evaluators]
        return bool((self.satisfies_postcondition(evaluators) & self._is_stable(evaluators)).all())

    def measure_tolerance(self, evaluators: list[BatchEvaluator]) -> float:
        """Return the largest tolerance of any of these cases."""
        equalities = list_equalities(self.parsed_claim, self.domain.scope)
        return max(measure_tolerance(evaluator, equalities) for evaluator in evaluators)

    def compute_margin(self, evaluators: list[BatchEvaluator]) -> Any:
        """Return the margin of the postcondition, which is negative where it is false."""
        assert self.parsed_claim.condition is not None
        return compute_margin(evaluators[0], self.parsed_claim.condition)[:, 0]

    def compute_objective(self, points: Any, evaluator_type: type[BatchEvaluator] = BatchEvaluator) -> Any:
        return self.compute_margin(self.build_evaluators(points, evaluator_type))

    def quantize_points(self, points: Points) -> Points:
        """Return the nearest points that are valid cases, regardless of `where`."""
        return self.space.quantize_points(points)

    def adapt_samples(self, points: Points, rng: np.random.Generator) -> Points:
        """Return random `points` of `space`, changed so that they are more likely to be counterexamples."""
        return points

    def get_shrink_target(self, point: Points) -> Points:
        """Return the simplest value of each dimension, towards which `point` is shrunk."""
        return np.zeros_like(point)

    def replay_point(self, point: Points) -> list[BatchEvaluator] | None:
        """Run `point` through `predict`, and return its evaluators if it is a counterexample there."""
        weights = point[len(self.row_space) :]
        model = self.weight_space.build_model(weights) if self.weight_space else self.model
        evaluators: list[BatchEvaluator] = [
            PredictEvaluator(model, self.domain, rows) for rows in self.extract_rows(point[None])
        ]
        return evaluators if self.is_violated(evaluators) else None

    def _is_stable(self, evaluators: list[BatchEvaluator]) -> Mask:
        """Return where rounding cannot turn a true postcondition into a false one."""
        return np.asarray(evaluators[0].is_stable(self.parsed_claim.condition))
