"""Proved bounds on an expression over a model's domain, with the most extreme values that were found.

A bound is the threshold of an `always` claim that the checker's own prover has proved. Thresholds are
bisected between the best value found and the tightest proved one.
"""

import math
from dataclasses import asdict, dataclass
from decimal import ROUND_CEILING, Decimal
from typing import Any

import numpy as np

from nnspec.claims.core.domain import Row
from nnspec.claims.core.formatting import format_assignments, format_domain, format_value
from nnspec.claims.core.space import Points
from nnspec.claims.core.tolerances import fix_proof_tolerances
from nnspec.claims.falsification.extremum import ExtremumSearch, evaluate_cases
from nnspec.claims.falsification.falsifier import Falsifier, SearchConfig
from nnspec.claims.kinds.context import ClaimContext
from nnspec.claims.kinds.universal import build_property
from nnspec.claims.proof.prove import prove_claim
from nnspec.errors import NnspecError, escape_lines
from nnspec.model.model import Model
from nnspec.spec.claim_parser import ParsedClaim

RESOLUTION = 1e-5
"""Bisection stops at this distance from the best value found, as a fraction of the range found."""
MIN_GAP_RATIO = 1.2
"""It also stops once a proved and an unproved threshold are at distances within this ratio."""
GAP_GROWTH, MAX_GROWTH_STEPS, MAX_BISECTION_STEPS = 100, 6, 12

PROOF_EFFORT = 0.5
"""Of one attempt, so that the default budget of a claim also has room for both bounds together."""
UNIFORM_BATCH_COUNT, MAX_TOLERANCE_CASES = 4, 256


@dataclass(frozen=True)
class Bounds:
    """`lower_bound <= min_found <= max_found <= upper_bound`. It is true if both bounds were proved."""

    expression: str
    where: str | None
    domain: str
    lower_bound: float | None
    upper_bound: float | None
    """`None` if no bound was proved."""
    min_found: float
    max_found: float
    min_input: Row
    max_input: Row
    """The raw inputs for which `predict` gives `min_found` and `max_found`."""
    reason: str
    """Why a bound is `None`, or an empty string."""

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def __bool__(self) -> bool:
        return self.lower_bound is not None and self.upper_bound is not None

    def __str__(self) -> str:
        def format_bound(bound: float | None) -> str:
            return f"not proved: {self.reason}" if bound is None else f"{bound!r}".removesuffix(".0")

        lines = [
            self.expression + (f", where {self.where}" if self.where else ""),
            f"  domain: {self.domain}",
            f"  upper bound  {format_bound(self.upper_bound)}",
            f"  max found    {format_value(self.max_found, 7)}  at  {format_assignments(self.max_input, 7)}",
            f"  min found    {format_value(self.min_found, 7)}  at  {format_assignments(self.min_input, 7)}",
            f"  lower bound  {format_bound(self.lower_bound)}",
        ]
        return escape_lines("\n".join(lines))


def compute_bounds(context: ClaimContext, model: Model, parsed: ParsedClaim) -> Bounds:
    """Bound `parsed.condition`, which here is any scalar expression, on the points that satisfy `where`."""
    expression, domain = parsed.condition, context.build_domain(model, parsed)
    assert expression is not None
    if name := next(iter(domain.text_pools), None):
        message = f"input {name} is a text, and bounds cannot cover every text"
        raise NnspecError(message, "Test a threshold with an `always` claim instead.")
    prop = build_property(model, domain, parsed)
    falsifier = Falsifier(prop, context.config, lambda: context.sample_data_points(model, domain))
    lowest, highest = searches = [ExtremumSearch(prop, expression, sign) for sign in (-1, 1)]
    is_finite = falsifier.can_enumerate()
    limits = _enumerate_cases(falsifier, searches) if is_finite else [np.inf, np.inf]
    samples = [] if is_finite else _sample_cases(falsifier, searches)
    if lowest.point is None or highest.point is None:
        message = (
            f"found no input of the domain where {parsed.claim.where}"
            if parsed.where
            else "the domain is empty"
        )
        raise NnspecError(message, f"The domain is {format_domain(domain)}.")
    for search in () if is_finite else searches:
        search.run_local_search(context.config)
    magnitude = max(abs(lowest.score), abs(highest.score))
    scale = max(highest.score + lowest.score, 0.01 * magnitude) or 1.0
    cases = np.vstack([lowest.point, highest.point, *samples])
    provers = [_ThresholdProver(search, cases, scale, context.config) for search in searches]
    lower, upper = (prover.find_threshold(limit) for prover, limit in zip(provers, limits, strict=True))
    min_input, max_input = prop.domain.to_rows(np.stack([lowest.point, highest.point]))
    return Bounds(
        expression.text,
        parsed.claim.where,
        format_domain(domain),
        lower_bound=None if lower is None else 0.0 - lower,
        upper_bound=upper,
        min_found=0.0 - lowest.score,
        max_found=highest.score,
        min_input=min_input,
        max_input=max_input,
        reason="" if None not in (lower, upper) else provers[lower is not None].reason,
    )


def _sample_cases(falsifier: Falsifier, searches: list[ExtremumSearch]) -> list[Points]:
    """Give `searches` corners, edge cases, data rows and uniform samples, and return some of each batch."""
    sampler, count, cases = falsifier.sampler, min(falsifier.batch_size, 8192), []
    samplers = [sampler.sample_corners, sampler.sample_edge_cases, sampler.sample_data]
    samplers += [sampler.sample_uniform] * math.ceil(UNIFORM_BATCH_COUNT * falsifier.config.effort)
    for sample in samplers:
        points = falsifier.prepare_samples(sample(count))
        points, values = evaluate_cases(falsifier.prop, searches[0].expression, points)
        for search in searches:
            search.add_points(points, values)
        cases.append(points[:MAX_TOLERANCE_CASES])
    return cases


def _enumerate_cases(falsifier: Falsifier, searches: list[ExtremumSearch]) -> list[float]:
    """Give `searches` every case. Return a limit on each one's score under any rounding."""
    prop, expression, limits = falsifier.prop, searches[0].expression, np.full(2, -np.inf)
    count, where = int(prop.space.point_count), prop.parsed_claim.where
    for start in range(0, count, falsifier.batch_size):
        points = prop.space.enumerate_points(start, min(start + falsifier.batch_size, count))
        (evaluator,) = evaluators = prop.build_evaluators(points)
        values, mask = evaluator.evaluate_node(expression)[:, 0], prop.satisfies_precondition(evaluators)
        for search in searches:
            search.add_points(points[mask], values[mask])
        errors = np.broadcast_to(evaluator.bound_errors("batch_size")(expression), (len(points), 1))[:, 0]
        scores = np.stack([-values, values]) + errors * (1 + RESOLUTION)
        scores = np.where(errors == 0, scores, np.nextafter(scores, np.inf))
        may_apply = mask | (prop.is_valid(evaluators) & ~evaluator.is_stable(where))
        limits = np.maximum(limits, scores.max(axis=1, initial=-np.inf, where=may_apply))
    return list(map(float, limits))


class _ThresholdProver:
    """Finds a small threshold that the score of `search` is proved not to exceed.

    Args:
        search: Holds the best score so far, and receives the verifier's counterexamples.
        cases: The points from whose rounding errors the tolerance of an equality is fixed.
        scale: The typical size of a difference of scores.
        config: Its `effort` multiplies the budget of each proof.
    """

    def __init__(self, search: ExtremumSearch, cases: Points, scale: float, config: SearchConfig) -> None:
        self.search, self.cases, self.scale, self.config = search, cases, scale, config
        self.reason = ""

    def find_threshold(self, limit: float) -> float | None:
        """Return the threshold, or `None`. A finite `limit` is already proved, and is only rounded."""
        search, min_gap = self.search, RESOLUTION * self.scale
        if math.isfinite(limit):
            return find_shortest_decimal(limit, limit + min_gap)
        # A round extremum, such as a ReLU's 0, is often attained exactly.
        unproved = find_shortest_decimal(search.score, search.score + min_gap)
        if float(f"{unproved:.4g}") == unproved and self._prove_threshold(unproved):
            return unproved
        for step in range(MAX_GROWTH_STEPS):
            gap = self.scale * GAP_GROWTH**step
            if self._prove_threshold(
                proved := find_shortest_decimal(search.score + gap, search.score + 2 * gap)
            ):
                break
            unproved = proved
        else:
            return None
        for _ in range(MAX_BISECTION_STEPS):
            lower_gap, upper_gap = max(unproved - search.score, min_gap), proved - search.score
            if upper_gap <= MIN_GAP_RATIO * lower_gap:
                break
            gaps = np.geomspace(lower_gap, upper_gap, 4)[1:3]
            threshold = find_shortest_decimal(*(search.score + gaps).tolist())
            if self._prove_threshold(threshold):
                proved = threshold
            else:
                unproved = threshold
        return proved

    def _prove_threshold(self, threshold: float) -> bool:
        prop = self.search.build_property(threshold)

        def is_counterexample(rows: Points) -> bool:
            self.search.replay_point(rows[0])
            return self.search.score > threshold

        fixed = fix_proof_tolerances(prop.parsed_claim, prop.build_evaluators(self.cases))
        result = prove_claim(
            prop.model, fixed, prop.domain, is_counterexample, PROOF_EFFORT * self.config.effort
        )
        self.reason = result.reason.replace("`expect: proved`", "a larger `effort`")
        return result.is_proved


def find_shortest_decimal(lower: float, upper: float) -> float:
    """Return the number from `lower` to `upper` that has the fewest significant digits."""
    if lower <= 0 <= upper:
        return 0.0
    exact = Decimal(repr(lower))
    for exponent in range(Decimal(max(-lower, upper)).adjusted(), exact.adjusted() - 17, -1):
        if (rounded := float(exact.quantize(Decimal(1).scaleb(exponent), ROUND_CEILING))) <= upper:
            return rounded
    return lower
