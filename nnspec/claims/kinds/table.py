"""`table`: each listed row gives the listed outputs."""

from dataclasses import replace

import numpy as np

from nnspec.claims.core.domain import Domain
from nnspec.claims.core.evaluation import PredictEvaluator
from nnspec.claims.core.formatting import format_row_evidence
from nnspec.claims.core.results import CheckOutcome, format_exhaustive_count, pluralize
from nnspec.claims.core.tolerances import list_equalities, measure_tolerance
from nnspec.claims.kinds.context import ClaimContext
from nnspec.claims.kinds.universal import build_property, check_property
from nnspec.model.model import Model
from nnspec.spec.claim_parser import ParsedClaim
from nnspec.spec.expressions.error_bounds import PROOF_TOLERANCE_FACTOR


def check_table(context: ClaimContext, model: Model, parsed: ParsedClaim) -> CheckOutcome:
    domain = Domain.from_spec(model.spec, model.fitted)
    points = domain.to_points(domain.to_table([row.inputs for row in parsed.rows]))
    evaluator = PredictEvaluator(model, domain, points)
    if parsed.claim.weights:
        outcome = _check_generated_weights(context, evaluator, parsed)
    else:
        outcome = _check_rows(evaluator, parsed)
    if not outcome.cases:
        outcome = CheckOutcome("inconclusive", 0, "no row meets `where`")
    return replace(outcome, model=outcome.model or model)


def _check_rows(evaluator: PredictEvaluator, parsed: ParsedClaim) -> CheckOutcome:
    is_selected = evaluator.is_true(parsed.where)
    row_count, failures, unstable_count, tolerance = int(is_selected.sum()), [], 0, 0.0
    for index in np.flatnonzero(is_selected | ~evaluator.is_stable(parsed.where)).tolist():
        row, row_evaluator = parsed.rows[index], evaluator.select_row(index)
        equalities = list_equalities(replace(parsed, rows=(row,)), evaluator.domain.scope)
        row_tolerance = measure_tolerance(row_evaluator, equalities)
        tolerance, is_true = max(tolerance, row_tolerance), row_evaluator.is_true(row.condition)[0]
        if is_selected[index] and not is_true:
            failures.append((row, row_evaluator, row_tolerance))
        unstable_count += not (is_true and row_evaluator.is_stable(row.condition)[0])
    summary = format_exhaustive_count(row_count, "row")
    if failures:
        row, row_evaluator, tolerance = failures[0]
        evidence = tuple(format_row_evidence(row_evaluator, row.condition))
        summary = f"wrong in {len(failures):,} of {row_count:,} rows" if row_count > 1 else summary
        return CheckOutcome("refuted", row_count, summary, [row.inputs], evidence, tolerance=tolerance)
    if unstable_count:
        summary += f"; float32's rounding could break {unstable_count:,} at another batch size"
        return CheckOutcome("tested", row_count, summary, tolerance=tolerance)
    tolerance *= PROOF_TOLERANCE_FACTOR if parsed.claim.within is None else 1
    return CheckOutcome("proved", row_count, summary, tolerance=tolerance)


def _check_generated_weights(
    context: ClaimContext, evaluator: PredictEvaluator, parsed: ParsedClaim
) -> CheckOutcome:
    """Check each row as an `always` claim over the weights, on a domain of one point."""
    domain, case_count, tolerance = evaluator.domain, 0, 0.0
    for row, point in zip(parsed.rows, evaluator.points, strict=True):
        is_missing = np.isnan(point)
        lower, upper = np.where(is_missing, 1, point), np.where(is_missing, 0, point)
        space = replace(domain.space, lower=lower, upper=upper, allows_missing=is_missing)
        row_claim = replace(parsed, condition=row.condition, rows=())
        prop = build_property(evaluator.model, replace(domain, space=space), row_claim)
        outcome = check_property(prop, context.config)
        if outcome.verdict == "refuted":
            return outcome
        case_count, tolerance = case_count + outcome.cases, max(tolerance, outcome.tolerance)
    summary = f"no counterexample in {pluralize(case_count, 'case')} with generated weights"
    return CheckOutcome("tested", case_count, summary, tolerance=tolerance)
