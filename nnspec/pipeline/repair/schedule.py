"""The state of one claim's penalty between rounds: its counterexamples, its cases and its strength."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from nnspec.claims.core.evaluation import BatchEvaluator
from nnspec.claims.core.properties import Property
from nnspec.claims.core.results import Result
from nnspec.claims.core.space import Points
from nnspec.claims.falsification.falsifier import Falsifier, SearchConfig
from nnspec.claims.kinds.context import ClaimContext
from nnspec.claims.kinds.universal import build_property
from nnspec.claims.proof.named_inputs import find_named_dimensions
from nnspec.model.model import Model
from nnspec.pipeline.repair.hinge import PenaltyStrength
from nnspec.pipeline.repair.penalties import RegionPenalty, TablePenalty
from nnspec.spec.claim_parser import ParsedClaim
from nnspec.spec.expressions import tree
from nnspec.spec.expressions.terms import build_boolean_op, build_negation

INITIAL_WEIGHT, INITIAL_DISTANCE, INITIAL_RADIUS = 0.1, 0.05, 0.04
WEIGHT_GROWTH, SLACK_GROWTH = 4, 1.5
MAX_SPLIT_DIMENSIONS = 3
"""The verifier can split this many dimensions that a claim does not name. Of more, a box spans all values."""
POOL_SIZE, MAX_POOL_VALUES = 16_384, 2**22
COUNTEREXAMPLE_FRACTION, HARD_CASE_FRACTION = 1 / 32, 1 / 8
"""The fractions of the pool that hold the verifier's counterexamples, and the samples of lowest margin."""


class ClaimSchedule:
    """It starts from the first `result` in which the claim is not proved on `model`."""

    def __init__(self, context: ClaimContext, model: Model, result: Result) -> None:
        parsed = result.parsed_claim
        domain = context.build_domain(model, parsed)
        # Every round's penalty holds the same property, so that the rounds share one compilation.
        if parsed.rows:
            self._prop = Property(model, domain, parsed)
        else:
            self._prop = build_property(model, domain, _move_network_conditions(parsed, domain.reads_network))
        self._is_named = find_named_dimensions(domain, parsed)
        self._data_points = context.sample_data_points(model, domain)
        self._logit_scale = self._measure_logit_scale()
        self._weight, self._min_distance, self._radius = INITIAL_WEIGHT, INITIAL_DISTANCE, INITIAL_RADIUS
        unnamed_count = np.count_nonzero(self._prop.domain.space.width[~self._is_named])
        self._spans_unnamed = unnamed_count > MAX_SPLIT_DIMENSIONS
        self._counterexamples: list[Points] = []
        self._add_counterexample(result)

    def strengthen_penalty(self, result: Result) -> None:
        """Adapt to a round that ended with no proof.

        The weight always grows. A claim with no counterexample also needs more slack. A refuted one gets
        less, since it may be too tight to leave room for any.
        """
        self._add_counterexample(result)
        self._weight *= WEIGHT_GROWTH
        is_refuted = result.verdict == "refuted"
        slack_factor = 1 / SLACK_GROWTH if is_refuted else SLACK_GROWTH
        self._min_distance *= slack_factor
        self._radius *= slack_factor
        self._spans_unnamed |= not is_refuted

    def build_penalty(self, model: Model, rng: np.random.Generator) -> TablePenalty | RegionPenalty:
        """Return the penalty for a round that starts from `model`."""
        radii = np.where(self._spans_unnamed & ~self._is_named, 1, self._radius)
        values = self._weight, self._min_distance, radii, self._logit_scale
        strength = PenaltyStrength(*(np.asarray(value, np.float32) for value in values))
        if self._prop.parsed_claim.rows:
            return self._build_table_penalty(model, strength)
        return RegionPenalty(self._prop, self._sample_cases(model, rng).astype(np.float32), strength)

    def _build_table_penalty(self, model: Model, strength: PenaltyStrength) -> TablePenalty:
        domain, parsed = self._prop.domain, self._prop.parsed_claim
        points = domain.to_points(domain.to_table([row.inputs for row in parsed.rows]))
        selected = np.flatnonzero(BatchEvaluator(model, domain, points).is_true(parsed.where))
        conditions: dict[tree.Expr, int] = {}
        indices = [conditions.setdefault(parsed.rows[row].condition, len(conditions)) for row in selected]
        batch = domain.encode_points(points).take_batch(selected)
        rows = points[selected].astype(np.float32)
        return TablePenalty(self._prop, tuple(conditions), np.array(indices, np.int32), rows, batch, strength)

    def _sample_cases(self, model: Model, rng: np.random.Generator) -> Points:
        """Return the pool: cases from the whole region, with the hardest and the counterexamples repeated."""
        prop = replace(self._prop, model=model)
        size = min(POOL_SIZE, MAX_POOL_VALUES // len(prop.space))
        falsifier = Falsifier(prop, SearchConfig(int(rng.integers(2**32))), lambda: self._data_points)
        sampler = falsifier.sampler
        batches = [sampler.sample_uniform(size // 2), sampler.sample_edge_cases(size // 4)]
        batches += [sampler.sample_corners(size // 16)]
        batches += [sampler.sample_near_data(size // 4)] if len(self._data_points) else []
        samples = falsifier.prepare_samples(np.concatenate(batches))
        samples = np.vstack([samples[prop.get_precondition_mask(samples)], *self._counterexamples])
        with np.errstate(all="ignore"):
            ranking = np.argsort(prop.compute_objective(samples))
        pool = samples[rng.integers(len(samples), size=size)]
        hard_count, repeat_count = int(size * HARD_CASE_FRACTION), int(size * COUNTEREXAMPLE_FRACTION)
        pool[:hard_count] = samples[np.resize(ranking[: hard_count // 8], hard_count)]
        if self._counterexamples:
            pool[-repeat_count:] = np.resize(self._counterexamples, (repeat_count, len(prop.space)))
        return pool

    def _add_counterexample(self, result: Result) -> None:
        if result.counterexample:
            domain = self._prop.domain
            rows = domain.to_points(domain.to_table(result.counterexample))
            self._counterexamples.append(self._prop.build_point(rows))

    def _measure_logit_scale(self) -> float:
        """Return the spread of the logits that are numbers in raw units, or 1 if there are none."""
        model = self._prop.model
        names = [name for name, head in model.inference.heads.items() if not head.has_classes]
        if not (model.spec.is_unscaled and names and len(self._data_points)):
            return 1.0
        outputs = BatchEvaluator(model, self._prop.domain, self._data_points).outputs
        return float(np.hstack([outputs[name].logits for name in names]).std(axis=0).mean()) or 1.0


def _move_network_conditions(parsed: ParsedClaim, reads_network: Callable[[tree.Expr], bool]) -> ParsedClaim:
    """Return an equivalent `always` claim whose `where` reads only inputs, and so is a fixed region."""
    conjuncts = tree.get_conjuncts(parsed.where)
    exemptions = [build_negation(node) for node in conjuncts if reads_network(node)]
    if parsed.condition is None or not exemptions:
        return parsed
    on_inputs = [node for node in conjuncts if not reads_network(node)]
    where = build_boolean_op(tree.And, on_inputs) if on_inputs else None
    return replace(parsed, where=where, condition=build_boolean_op(tree.Or, [*exemptions, parsed.condition]))
