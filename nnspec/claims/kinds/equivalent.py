"""`equivalent`: the checked model and a saved one agree on the whole domain."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nnspec.claims.core import formatting
from nnspec.claims.core.equivalence import EquivalenceProperty
from nnspec.claims.core.narrowing import narrow_domain
from nnspec.claims.core.reference import ReferenceModel, add_reference_classes, validate_fields
from nnspec.claims.core.relational import get_allowed_change
from nnspec.claims.core.results import CheckOutcome, format_exhaustive_count, pluralize
from nnspec.claims.core.space import Points
from nnspec.claims.core.tolerances import fix_proof_tolerances
from nnspec.claims.falsification.falsifier import Falsifier
from nnspec.claims.falsification.shrinking import shrink_counterexample
from nnspec.claims.kinds.context import ClaimContext
from nnspec.claims.kinds.universal import PROOF_BUDGET_MULTIPLIER
from nnspec.model.model import Model, load_model
from nnspec.spec.claim_parser import ParsedClaim
from nnspec.spec.expressions.error_bounds import PROOF_TOLERANCE_FACTOR
from nnspec.spec.expressions.syntax import ExpressionError
from nnspec.spec.reference_models import compute_file_digest, get_reference_path
from nnspec.spec.schema.claims import Equivalent, Reference

UNSAVED_SUFFIXES = (".yaml", ".yml", ".json", ".onnx")


def check_equivalent(context: ClaimContext, model: Model, parsed: ParsedClaim) -> CheckOutcome:
    assert isinstance(parsed.claim, Equivalent)
    assert parsed.output is not None
    other = load_reference(model, parsed.claim.equivalent)
    validate_fields(model, other, parsed.output)
    full_domain = context.build_domain(model, parsed)
    domain = narrow_domain(model, add_reference_classes(full_domain, model, other), parsed.where)
    domain.validate_bounds()
    prop = EquivalenceProperty(model, domain, parsed, reference=ReferenceModel(other, domain))
    prop.reference.validate_domain()
    falsifier = Falsifier(prop, context.config, lambda: context.sample_data_points(model, domain))
    outcome = _decide_property(prop, falsifier, parsed.claim.equivalent.model)
    return replace(outcome, domain=formatting.format_domain(full_domain))


def load_reference(model: Model, reference: Reference) -> Model:
    """Load the model that a claim of `model` names, or raise `ExpressionError` if it is absent or changed."""
    path, own_path = get_reference_path(model.spec, reference), Path(model.spec.source.file)
    if path.suffix.lower() in UNSAVED_SUFFIXES:
        hint = "Save it as a model first, with `nnspec train` or `nnspec import`."
        raise ExpressionError(f"{reference.model} is not a saved model", hint)
    if not path.is_file():
        raise ExpressionError(
            f"the model {path} does not exist", "Check the path, which is relative to this file."
        )
    if own_path.is_file() and path.samefile(own_path):
        raise ExpressionError(
            "this claim cannot fail: it compares the model with itself", "Name another model."
        )
    if reference.sha256 not in (None, digest := compute_file_digest(path)):
        raise ExpressionError(
            f"{path} has changed: its SHA-256 is {digest}, and the claim expects {reference.sha256}",
            "Restore the file. To compare with it as it is now, set the claim's `sha256` to null.",
        )
    return load_model(path)


def _decide_property(prop: EquivalenceProperty, falsifier: Falsifier, label: str) -> CheckOutcome:
    """Enumerate a small domain. Otherwise search briefly, attempt a proof, and search fully if it fails."""
    expects_proof = prop.parsed_claim.claim.expect == "proved"
    scope = formatting.format_where(prop.parsed_claim)
    is_finite = not prop.domain.text_pools and falsifier.can_enumerate(
        PROOF_BUDGET_MULTIPLIER if expects_proof else 1
    )
    if is_finite:
        falsifier.run_enumeration()
    else:
        falsifier.run_initial_search()
    is_proved, method, tolerance = False, "", get_allowed_change(prop.parsed_claim)
    if falsifier.counterexample is None and falsifier.case_count:
        if is_finite and not falsifier.has_near_violation:
            is_proved, method = True, format_exhaustive_count(falsifier.case_count, "case")
            tolerance = falsifier.tolerance * (PROOF_TOLERANCE_FACTOR if prop.derives_tolerance else 1)
        else:
            is_proved, method = _prove_property(prop, falsifier)
    if not (is_proved or is_finite):
        falsifier.run_full_search()
    case_count = falsifier.case_count
    if falsifier.counterexample is not None:
        return _build_refutation(prop, falsifier.counterexample, max(case_count, 1), label)
    if not case_count:
        return CheckOutcome("inconclusive", 0, f"found no case{scope.removeprefix(',')}", model=prop.model)
    if is_proved:
        return CheckOutcome("proved", case_count, f"{method}{scope}", model=prop.model, tolerance=tolerance)
    summary = (
        f"no counterexample in {pluralize(case_count, 'case')}{scope}{method and '; not proved: '}{method}"
    )
    return CheckOutcome("tested", case_count, summary, model=prop.model, tolerance=falsifier.tolerance)


def _prove_property(prop: EquivalenceProperty, falsifier: Falsifier) -> tuple[bool, str]:
    """Return whether the claim is proved, and how or else why not."""
    from nnspec.claims.proof.equivalence import are_identical, prove_equivalence

    if are_identical(prop.model, prop.reference.model):
        return True, "by identical weights"
    if prop.derives_tolerance:
        return False, "bounds on two different networks need `within`"
    parsed = prop.parsed_claim
    # A tolerance in the compared expression would have to be fixed for each model, so only `where` gets one.
    if any(getattr(node, "derives_tolerance", False) for node in prop.outputs[0].walk()):
        return False, "an equality in its `output` needs `within`"
    fixed = fix_proof_tolerances(
        replace(parsed, output=None), prop.build_evaluators(falsifier.initial_points)
    )
    result = prove_equivalence(
        prop, replace(fixed, output=parsed.output), lambda rows: falsifier.confirm_counterexample(rows[0])
    )
    return result.is_proved, result.reason


def _build_refutation(prop: EquivalenceProperty, point: Points, case_count: int, label: str) -> CheckOutcome:
    evaluators = prop.replay_point(shrink_counterexample(prop, point))
    assert evaluators is not None
    (row,), text = prop.domain.to_rows(evaluators[0].points), prop.outputs[0].text
    values = [formatting.get_display_value(*side) for side in prop.list_sides(evaluators)]
    ours, theirs = formatting.format_distinct_values(*values)
    return CheckOutcome(
        "refuted",
        case_count,
        f"a counterexample{formatting.format_where(prop.parsed_claim)}",
        counterexample=[row],
        evidence=(
            f"with {formatting.format_assignments(row)}:",
            f"this model  gives  {text} = {ours}",
            f"{label}  gives  {text} = {theirs}",
        ),
        details={"values": dict(zip(("model", "reference"), map(_to_json_value, values), strict=True))},
        model=prop.model,
        tolerance=prop.measure_tolerance(evaluators),
    )


def _to_json_value(value: Any) -> Any:
    """Return a class as it is, and an array as a number or a list, with `None` where it is not finite."""
    if isinstance(value, np.ndarray):
        return list(map(_to_json_value, value.tolist())) if value.size > 1 else _to_json_value(value.item())
    return None if isinstance(value, float) and not math.isfinite(value) else value
