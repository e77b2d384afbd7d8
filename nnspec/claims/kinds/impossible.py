"""`impossible`: no weights satisfy a condition on the whole domain. Synthesizing such weights refutes it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice

import numpy as np

from nnspec.claims.core import formatting
from nnspec.claims.core.evaluation import BatchEvaluator
from nnspec.claims.core.properties import Property
from nnspec.claims.core.results import CheckOutcome, pluralize
from nnspec.claims.core.space import Points
from nnspec.claims.core.tolerances import fix_synthesis_tolerances
from nnspec.claims.core.weights import WeightSpace, get_generated_shapes
from nnspec.claims.falsification.falsifier import Falsifier, SearchConfig, count_distinct_hashes, hash_points
from nnspec.claims.falsification.shrinking import shrink_point
from nnspec.claims.falsification.synthesis import INITIAL_TARGET_MARGIN, ScoredCandidates, WeightSynthesizer
from nnspec.claims.kinds.context import ClaimContext
from nnspec.claims.kinds.universal import build_property, check_property
from nnspec.model.model import Model
from nnspec.spec.claim_parser import ParsedClaim
from nnspec.spec.expressions import tree
from nnspec.spec.expressions.syntax import ExpressionError
from nnspec.spec.expressions.terms import build_boolean_op, build_negation

INITIAL_EXAMPLE_COUNT, ADDED_EXAMPLE_COUNT, MAX_POOL_SIZE = 48, 8, 4096
MAX_REFINEMENTS, MAX_REPLAYED_CANDIDATES, MAX_RESCALINGS = 8, 4, 16
MAX_REPORTED_ROWS = 16
RANGE_FACTOR, MAX_WEIGHT_MAGNITUDE = 10, 1e12


def check_impossible(context: ClaimContext, model: Model, parsed: ParsedClaim) -> CheckOutcome:
    if not get_generated_shapes(model.network):
        message = "every layer is frozen, so there are no weights to search for"
        raise ExpressionError(message, "Remove a layer's `frozen`, or claim `always` with `expect: refuted`.")
    domain = context.build_domain(model, parsed)
    build_outcome = partial(CheckOutcome, domain=formatting.format_domain(domain), model=model)
    always = replace(parsed, claim=parsed.claim.model_copy(update={"weights": None, "expect": "holds"}))
    prop, hashes = build_property(model, domain, always), []
    example_pool = _sample_example_pool(prop, context.config)
    if not len(example_pool):
        return build_outcome("inconclusive", 0, "found no case that meets `where`")
    fixed, tolerance = fix_synthesis_tolerances(always, prop.build_evaluators(example_pool)[0])
    for lower, upper in _iter_weight_ranges(parsed):
        weight_space = WeightSpace(model, lower, upper)
        loop = CegisLoop(replace(prop, parsed_claim=fixed), weight_space, example_pool, context.config)
        solution = loop.find_solution()
        hashes += loop.candidate_hashes
        if solution:
            break
    case_count = count_distinct_hashes(hashes)
    if solution is None or solution.model is None:
        candidates = f"{pluralize(case_count, 'set')} of weights {formatting.format_range(lower, upper)}"
        summary = f"none of {candidates} does it{formatting.format_where(parsed)}"
        return build_outcome("tested", case_count, summary, tolerance=tolerance)
    weights = formatting.export_weights(solution.model, parsed)
    return build_outcome(
        "refuted",
        case_count,
        f"these weights do it, {solution.verdict}: {solution.summary}",
        counterexample=domain.to_rows(example_pool[:MAX_REPORTED_ROWS]),
        evidence=tuple(formatting.format_weights(weights)),
        details={"weights": weights},
        model=solution.model,
        tolerance=tolerance,
    )


def _iter_weight_ranges(parsed: ParsedClaim) -> Iterator[list[float]]:
    """Yield the claim's range, then a wider one if it is the default and the claim compares real numbers.

    The weights of a threshold unit can be scaled down freely, but `f == 1.8 * c + 32` needs a bias of 32.
    """
    claim, nodes = parsed.claim, parsed.nodes
    yield claim.weight_range
    if "weight_range" not in claim.model_fields_set and any(node.kind == "number" for node in nodes):
        constants = [abs(node.value) for node in nodes if isinstance(node, tree.Constant)]
        limit = min(RANGE_FACTOR * max([*constants, *claim.weight_range]), MAX_WEIGHT_MAGNITUDE)
        yield [-limit, limit]


def _sample_example_pool(prop: Property, config: SearchConfig) -> Points:
    """Return distinct rows that satisfy the input conjuncts of `where`. Any prefix covers the domain."""
    conjuncts = [
        node for node in tree.get_conjuncts(prop.parsed_claim.where) if not prop.domain.reads_network(node)
    ]
    prop = replace(prop, parsed_claim=replace(prop.parsed_claim, where=build_boolean_op(tree.And, conjuncts)))
    falsifier, point_count = Falsifier(prop, config), prop.space.point_count
    size = min(MAX_POOL_SIZE, 4 * falsifier.batch_size)
    if point_count <= size:
        points = prop.space.enumerate_points(0, int(point_count))
        points = falsifier.rng.permutation(points) if point_count > INITIAL_EXAMPLE_COUNT else points
    else:
        sampler = falsifier.sampler
        corners = sampler.sample_corners(INITIAL_EXAMPLE_COUNT // 3)
        samples = [corners, sampler.sample_uniform(size), sampler.sample_edge_cases(size // 8)]
        points = falsifier.prepare_samples(np.concatenate(samples))
    points = points[prop.get_precondition_mask(points)] if len(points) else points
    return np.asarray(points[np.sort(np.unique(hash_points(points), return_index=True)[1])])


class QuantizedProperty(Property):
    """Rounds a counterexample to float32 first, because no weights can distinguish 29.9999999 from 30."""

    def replay_point(self, point: Points) -> list[BatchEvaluator] | None:
        return super().replay_point(self.quantize_points(point[None])[0])


class CegisLoop:
    """Counterexample-guided inductive synthesis (CEGIS) of weights that satisfy `prop`.

    Weights are fitted to a few examples. The rows of `example_pool` that a candidate violates, or else a
    counterexample from the whole domain, are added to the examples, and the fit is repeated.
    """

    def __init__(
        self, prop: Property, weight_space: WeightSpace, example_pool: Points, config: SearchConfig
    ) -> None:
        self.prop = prop
        self.weight_space = weight_space
        self.example_pool = example_pool
        self.config = config
        parsed = prop.parsed_claim
        assert parsed.condition is not None
        # A conjunct of `where` that reads the network cannot select examples, so it becomes an implication.
        premises = filter(prop.domain.reads_network, tree.get_conjuncts(parsed.where))
        condition = build_boolean_op(tree.Or, [*map(build_negation, premises), parsed.condition])
        implication = Property(
            prop.model, prop.domain, replace(parsed, where=None, condition=condition), weight_space
        )
        examples, rng = example_pool[:INITIAL_EXAMPLE_COUNT], np.random.default_rng(config.seed)
        self.synthesizer = WeightSynthesizer(implication, weight_space, examples, rng)
        self.candidate_hashes = [np.zeros(0, np.uint64)]

    def find_solution(self) -> CheckOutcome | None:
        """Return the outcome of checking successful weights on the whole domain, or `None`."""
        for _ in range(int(np.ceil(self.config.effort))):
            for population in self._iter_populations():
                if solution := self._refine_population(population):
                    return solution
        return None

    def _iter_populations(self) -> Iterator[Points]:
        """Yield starting weights from random sampling, then from training if the network is nonlinear."""
        count = self.synthesizer.start_count
        weights, losses = self._run_until_solved([self.synthesizer.sample_candidates()])
        if losses.min() >= 0:
            indices = np.concatenate([np.argsort(losses)[: count // 4], np.arange(count - count // 4)])
            # Zero weights have a margin near zero on any threshold, so the target margin starts large.
            steps = self.synthesizer.iter_local_search(weights[indices], INITIAL_TARGET_MARGIN)
            weights, losses = self._run_until_solved(steps)
        yield weights[np.argsort(losses)[:count]]
        if self.synthesizer.needs_training:
            weights, losses = self._run_until_solved([self.synthesizer.train_candidates()])
            yield weights[np.argsort(losses)[: max(count // 4, 4)]]

    def _refine_population(self, weights: Points) -> CheckOutcome | None:
        domain, target_margin = self.prop.domain, 0.0
        for _ in range(MAX_REFINEMENTS):
            weights, losses = self._run_until_solved(
                self.synthesizer.iter_local_search(weights, target_margin)
            )
            indices = np.argsort(losses)[:MAX_REPLAYED_CANDIDATES]
            candidates = weights[indices[losses[indices] < 0]]
            if (best := next(filter(self.synthesizer.satisfies_examples, candidates), None)) is None:
                return None
            violations, target_margin = self._find_pool_violations(best)
            if not len(violations):
                outcome = self._verify_candidate(best)
                if outcome.verdict in ("proved", "tested"):
                    return outcome
                if outcome.counterexample:
                    violations = domain.to_points(domain.to_table(outcome.counterexample))
            examples = np.concatenate([self.synthesizer.examples, violations])
            self.synthesizer = replace(self.synthesizer, examples=examples)
        return None

    def _run_until_solved(self, steps: Iterable[ScoredCandidates]) -> ScoredCandidates:
        """Return the first step at which a candidate satisfies the examples, or else the last step."""
        for weights, losses in steps:
            self.candidate_hashes.append(hash_points(weights))
            if losses.min() < 0:
                break
        return weights, losses

    def _find_pool_violations(self, weights: Points) -> tuple[Points, float]:
        """Return some rows of the pool that `weights` violate, and the largest violation, clipped."""
        prop = replace(self.synthesizer.prop, model=self.weight_space.build_model(weights), weight_space=None)
        evaluators = prop.build_evaluators(self.example_pool)
        indices = np.flatnonzero(~prop.satisfies_postcondition(evaluators))
        with np.errstate(all="ignore"):
            violations = np.nan_to_num(-prop.compute_margin(evaluators)[indices])
        indices = indices[np.argsort(-violations)][:: max(len(indices) // ADDED_EXAMPLE_COUNT, 1)]
        return self.example_pool[indices], float(np.clip(violations.max(initial=0), 0, INITIAL_TARGET_MARGIN))

    def _verify_candidate(self, weights: Points) -> CheckOutcome:
        """Check simplified versions of `weights`, then `weights`, until one is not refuted on the domain."""

        def satisfies_pool(candidate: Points) -> bool:
            is_solution = self.synthesizer.satisfies_examples(candidate)
            return is_solution and not len(self._find_pool_violations(candidate)[0])

        space = self.weight_space.space
        # An exact threshold needs weights in exact proportion, as `x >= 5` needs 1 and -5.
        rescaled = space.quantize_points(np.rint(weights / abs(weights[weights != 0][:MAX_RESCALINGS, None])))
        shrunk = shrink_point(space, weights, np.zeros_like(weights), satisfies_pool)
        for candidate in chain([shrunk], islice(filter(satisfies_pool, rescaled), 1), [weights]):
            model = self.weight_space.build_model(candidate)
            prop = QuantizedProperty(model, self.prop.domain, self.prop.parsed_claim)
            if (outcome := check_property(prop, self.config)).verdict != "refuted":
                break
        return outcome
