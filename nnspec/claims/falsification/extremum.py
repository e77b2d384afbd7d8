"""Searches for the largest or the smallest value of an expression, by sampling and local search."""

from dataclasses import replace

import numpy as np

from nnspec.claims.core.evaluation import PredictEvaluator
from nnspec.claims.core.formatting import format_assignments
from nnspec.claims.core.properties import Property
from nnspec.claims.core.space import Points
from nnspec.claims.falsification.falsifier import LOCAL_SEARCH_BUDGET, Falsifier, SearchConfig
from nnspec.errors import NnspecError
from nnspec.spec.expressions import tree
from nnspec.spec.expressions.terms import build_constant

MAX_STARTS, MAX_STEPS, MAX_REPLAYS = 32, 40, 4


class ExtremumSearch:
    """Maximizes the score `sign * expression` on the points of `prop` that satisfy its `where`.

    Attributes:
        point: The best point so far, or `None` if no point satisfied `where`.
        score: Its score, as `predict` computes it.
    """

    def __init__(self, prop: Property, expression: tree.Expr, sign: int) -> None:
        self.prop, self.expression, self.sign = prop, expression, sign
        self.point: Points | None = None
        self.score = -np.inf
        self._starts: list[tuple[Points, Points]] = []

    def build_property(self, max_score: float) -> Property:
        """Return the property that no score exceeds `max_score`, as an `always` claim would parse it."""
        operator: tree.Operator = "<=" if self.sign > 0 else ">="
        limit = build_constant(self.sign * max_score + 0.0)
        condition = tree.Compare(operator, self.expression, limit, kind="boolean")
        return replace(self.prop, parsed_claim=replace(self.prop.parsed_claim, condition=condition))

    def add_points(self, points: Points, values: Points) -> None:
        """Record cases with their `values` `[cases]`, and replay the best if they may improve on `score`."""
        scores = np.where(np.isfinite(values), self.sign * values, np.inf)
        order = np.argsort(-scores, kind="stable")
        self._starts.append((points[order[:MAX_STARTS]], scores[order[:MAX_STARTS]]))
        for index in order[:MAX_REPLAYS]:
            if scores[index] > self.score:
                self.replay_point(points[index])

    def replay_point(self, point: Points) -> None:
        """Keep `point` if `predict` gives it the best score. Raise if the expression is not finite there."""
        prop, evaluator = self.prop, PredictEvaluator(self.prop.model, self.prop.domain, point[None])
        if not prop.satisfies_precondition([evaluator])[0]:
            return
        value = float(evaluator.evaluate_node(self.expression)[0, 0])
        if not np.isfinite(value):
            row = format_assignments(prop.domain.to_rows(point[None])[0])
            message = f"{self.expression.text} has no bound: it is {value} at {row}"
            raise NnspecError(message, "Exclude such inputs with `where`.")
        if self.sign * value > self.score:
            self.point, self.score = point.copy(), self.sign * value

    def run_local_search(self, config: SearchConfig) -> None:
        """Climb from the best recorded cases, and from some random ones among each batch's best."""
        falsifier = Falsifier(self.build_property(self.score), config)
        optimizer = falsifier.optimizer
        starts, scores = map(np.concatenate, zip(*self._starts, strict=True))
        step_budget = LOCAL_SEARCH_BUDGET * config.effort / optimizer.step_cost
        count = int(np.clip(step_budget / MAX_STEPS, 2, MAX_STARTS))
        indices = [*np.argsort(-scores)[: count // 2], *falsifier.rng.integers(len(starts), size=count // 2)]
        *_, (points, _) = optimizer.iter_steps(starts[indices], MAX_STEPS)
        self.add_points(*evaluate_cases(self.prop, self.expression, points))


def evaluate_cases(prop: Property, expression: tree.Expr, points: Points) -> tuple[Points, Points]:
    """Return those of `points` that satisfy `where`, and the value `[cases]` of `expression` at each."""
    if not len(points):
        return points, np.zeros(0)
    evaluators = prop.build_evaluators(points)
    mask = prop.satisfies_precondition(evaluators)
    return points[mask], evaluators[0].evaluate_node(expression)[mask, 0]
