"""`always`, `increasing`, `decreasing` and `ignores`: claims about all rows of a domain, or all pairs."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from nnspec.claims.core.domain import Domain
from nnspec.claims.core.formatting import format_domain
from nnspec.claims.core.narrowing import narrow_domain, narrow_weight_space
from nnspec.claims.core.properties import Property
from nnspec.claims.core.relational import DIRECTIONS, RelationalProperty, get_allowed_change
from nnspec.claims.core.results import CheckOutcome, format_exhaustive_count, pluralize
from nnspec.claims.core.space import Points
from nnspec.claims.core.tolerances import fix_proof_tolerances, list_equalities
from nnspec.claims.core.weights import WeightSpace
from nnspec.claims.falsification.falsifier import Falsifier, SearchConfig
from nnspec.claims.falsification.refutation import build_refutation, format_scope
from nnspec.claims.kinds.context import ClaimContext
from nnspec.model.model import Model
from nnspec.spec.claim_parser import ParsedClaim
from nnspec.spec.expressions.error_bounds import PROOF_TOLERANCE_FACTOR

PROOF_BUDGET_MULTIPLIER = 30
"""Multiplies the enumeration budget under `expect: proved`."""
CONSTRUCTED_SAMPLE_COUNT = 1024
POST_PROOF_SEARCH_FRACTION = 1 / 32
SMALL_ROWS_REASON = (
    "not proved: bounds show it within {tolerance:.3g}, which exceeds the rounding error of its smaller rows;"
    " try `expect: proved` or `within`"
)


def check_universal(context: ClaimContext, model: Model, parsed: ParsedClaim) -> CheckOutcome:
    domain = context.build_domain(model, parsed)
    prop = build_property(model, domain, parsed)
    outcome = check_property(prop, context.config, lambda: context.sample_data_points(model, domain))
    return replace(outcome, domain=format_domain(domain))


def build_property(model: Model, domain: Domain, parsed: ParsedClaim) -> Property:
    """Return the claim's property, on `domain` narrowed by `where` and with unused dimensions fixed."""
    domain = narrow_domain(model, domain, parsed.where)
    space, is_unused = domain.space, ~domain.get_dependency_mask(*parsed.roots)
    is_unused[domain.input_slices.get(parsed.input_name, slice(0))] = False
    space.lower[is_unused] = space.upper[is_unused] = np.clip(0, space.lower, space.upper)[is_unused]
    space.allows_missing[is_unused] = False
    if parsed.claim.kind in DIRECTIONS and (stats := model.fitted.categorical_inputs.get(parsed.input_name)):
        changed = domain.input_slices[parsed.input_name]  # An unseen class has no rank in the order.
        space.upper[changed] = space.upper[changed].clip(max=len(stats.classes) - 1)
    domain.validate_bounds()
    prop = (RelationalProperty if parsed.output else Property)(model, domain, parsed)
    if parsed.claim.weights and prop.reads_network:
        weight_space = WeightSpace(model, *parsed.claim.weight_range)
        narrow_weight_space(weight_space, parsed.where)
        return replace(prop, weight_space=weight_space)
    return prop


def check_property(
    prop: Property, config: SearchConfig, load_data_points: Callable[[], Points] | None = None
) -> CheckOutcome:
    """Enumerate a small domain. Otherwise search briefly, attempt a proof, and search fully if it fails."""
    claim, noun = prop.parsed_claim.claim, "pair" if isinstance(prop, RelationalProperty) else "case"
    falsifier, unsupported_reason = Falsifier(prop, config, load_data_points), _get_unsupported_reason(prop)
    reason, tolerance = unsupported_reason if claim.expect == "proved" else "", 0.0
    proof = _prove_constructed_claim(falsifier)
    if not proof and falsifier.can_enumerate(PROOF_BUDGET_MULTIPLIER if claim.expect == "proved" else 1):
        falsifier.run_enumeration()
        if not (falsifier.has_near_violation or unsupported_reason):
            proof, tolerance = format_exhaustive_count(falsifier.case_count, noun), _get_tolerance(falsifier)
        elif falsifier.counterexample is None and falsifier.case_count and not unsupported_reason:
            proof, _, tolerance = _prove_by_bounds(falsifier)
            reason = "one lies within float32's rounding of breaking it"
    elif not proof:
        falsifier.run_initial_search()
        if falsifier.counterexample is None and falsifier.case_count and not prop.weight_space:
            proof, reason, tolerance = _prove_by_bounds(falsifier)
        if proof and tolerance and claim.within is None and not _holds_at_smaller_tolerances(falsifier):
            proof, reason = "", SMALL_ROWS_REASON.format(tolerance=tolerance)
        if not proof:
            falsifier.run_full_search()
    case_count, scope = falsifier.case_count, format_scope(prop)
    if falsifier.counterexample is not None:
        return build_refutation(prop, falsifier.counterexample, max(case_count, 1))
    if not case_count:
        summary = f"found no {noun}{scope.removeprefix(',') or ' in the domain'}"
        return CheckOutcome("inconclusive", 0, summary, model=prop.model)
    if proof:
        return CheckOutcome("proved", case_count, f"{proof}{scope}", model=prop.model, tolerance=tolerance)
    summary = f"no counterexample in {pluralize(case_count, noun)}{scope}{reason and '; '}{reason}"
    return CheckOutcome("tested", case_count, summary, model=prop.model, tolerance=falsifier.tolerance)


def _get_unsupported_reason(prop: Property) -> str:
    """Return why enumeration cannot prove `prop`, or an empty string."""
    if prop.weight_space:
        return "sampling weights never proves"
    reads_text = any(
        prop.space.width[prop.domain.input_slices[name]].any() for name in prop.domain.text_pools
    )
    return "texts can only be tested" if reads_text else ""


def _prove_constructed_claim(falsifier: Falsifier) -> str:
    """Return the method of an exact proof from the network's structure, after a small sample, or "".

    The proof takes milliseconds, so an enforced claim tries it before enumeration or a search.
    """
    from nnspec.claims.proof.prove import prove_by_structure

    prop, parsed = falsifier.prop, falsifier.prop.parsed_claim
    is_exact = parsed.claim.within is None and not list_equalities(parsed, prop.domain.scope)
    if not (parsed.claim.enforce and prop.model.fitted.constraints and is_exact) or falsifier.can_enumerate():
        return ""
    count = min(falsifier.batch_size, CONSTRUCTED_SAMPLE_COUNT)
    points = falsifier.prepare_samples(falsifier.sampler.sample_edge_cases(count))
    falsifier.check_points(points)
    if falsifier.counterexample is not None or not falsifier.case_count:
        return ""
    fixed = fix_proof_tolerances(parsed, prop.build_evaluators(points))
    return prove_by_structure(prop.model, fixed, prop.domain)


def _prove_by_bounds(falsifier: Falsifier) -> tuple[str, str, float]:
    """Return the method of the proof, the reason if there is no proof, and the proof's tolerance."""
    from nnspec.claims.proof.prove import prove_claim

    prop = falsifier.prop
    fixed = fix_proof_tolerances(prop.parsed_claim, prop.build_evaluators(falsifier.initial_points))
    result = prove_claim(
        prop.model, fixed, prop.domain, lambda rows: falsifier.confirm_counterexample(prop.build_point(rows))
    )
    if result.is_proved:
        return result.reason or "by bounds", "", _get_tolerance(falsifier, fixed)
    percent = min(np.floor(1000 * result.proved_fraction) / 10, 99.9)
    progress = f" ({percent:g}% of the domain was)" if percent else ""
    return "", f"not proved{progress}: {result.reason}", 0.0


def _holds_at_smaller_tolerances(falsifier: Falsifier) -> bool:
    """Check the cases whose derived tolerance is below the single one that a proof by bounds used."""
    from nnspec.claims.proof.subdomains import prove_subdomains

    falsifier.run_full_search(POST_PROOF_SEARCH_FRACTION)
    return falsifier.counterexample is None and prove_subdomains(falsifier)


def _get_tolerance(falsifier: Falsifier, fixed: ParsedClaim | None = None) -> float:
    """Return the tolerance of a proof by enumeration, or of a proof by bounds of the `fixed` claim."""
    parsed = fixed or falsifier.prop.parsed_claim
    equalities = list_equalities(parsed, falsifier.prop.domain.scope)
    if any(node.derives_tolerance for node in equalities):
        return PROOF_TOLERANCE_FACTOR * falsifier.tolerance
    return max([*(node.within for node in equalities), get_allowed_change(parsed) if parsed.output else 0.0])
