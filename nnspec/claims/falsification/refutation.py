"""Builds the outcome of a refuted claim: shrinks the counterexample, replays it and formats the evidence."""

from nnspec.claims.core import formatting
from nnspec.claims.core.evaluation import BatchEvaluator, PredictEvaluator
from nnspec.claims.core.formatting import format_assignments
from nnspec.claims.core.properties import Property
from nnspec.claims.core.relational import RelationalProperty
from nnspec.claims.core.results import CheckOutcome
from nnspec.claims.core.space import Points
from nnspec.claims.falsification.shrinking import shrink_counterexample
from nnspec.spec.auxiliary_columns import get_unit_exposures

MAX_LISTED_CHANGES = 4


def build_refutation(prop: Property, point: Points, case_count: int) -> CheckOutcome:
    evaluators = prop.replay_point(shrink_counterexample(prop, point))
    assert evaluators is not None
    model, details = evaluators[0].model, {}
    if isinstance(prop, RelationalProperty):
        evidence = _format_pair_evidence(prop, evaluators)
    else:
        evidence = _format_evidence(prop, evaluators[0])
    if prop.weight_space:
        details = {"weights": formatting.export_weights(model, prop.parsed_claim)}
        evidence = formatting.format_weights(details["weights"]) + evidence
    return CheckOutcome(
        "refuted",
        case_count,
        f"a counterexample{format_scope(prop)}",
        counterexample=[
            prop.domain.to_rows(evaluator.points)[0] | get_unit_exposures(prop.domain.spec)
            for evaluator in evaluators
        ],
        evidence=tuple(evidence),
        details=details,
        model=model,
        tolerance=prop.measure_tolerance(evaluators),
    )


def format_scope(prop: Property) -> str:
    """Return the clauses of a summary that give the range of generated weights and `where`."""
    weights = prop.weight_space
    weight_range = f" with weights {formatting.format_range(weights.lower, weights.upper)}" if weights else ""
    return weight_range + formatting.format_where(prop.parsed_claim)


def _format_evidence(prop: Property, evaluator: BatchEvaluator) -> list[str]:
    domain, condition = prop.domain, prop.parsed_claim.condition
    assert condition is not None
    if not prop.dependency_mask.any():
        return formatting.format_failed_comparisons(evaluator, condition)
    row = format_assignments(domain.to_rows(evaluator.points)[0])
    if not prop.reads_network:
        return [row, *formatting.format_failed_comparisons(evaluator, condition)]
    lines = formatting.format_row_evidence(evaluator, condition)
    quantized = PredictEvaluator(evaluator.model, domain, domain.space.quantize_points(evaluator.points))
    quantized_row = format_assignments(domain.to_rows(quantized.points)[0])
    if len(quantized_row) < len(row) and not prop.is_violated([quantized]):
        lines.append(f"In float32 the network reads this row as {quantized_row}. Use `where` to exclude it.")
    return lines


def _format_pair_evidence(prop: RelationalProperty, evaluators: list[BatchEvaluator]) -> list[str]:
    """Return a line with the inputs that the rows share, then each row's changed inputs and output."""
    before, after = (prop.domain.to_rows(evaluator.points)[0] for evaluator in evaluators)
    changes: dict[str, tuple[object, object]] = {}
    for name, value in before.items():
        if isinstance(value, list):
            pairs = enumerate(zip(value, after[name], strict=True))
            changes |= {f"{name}[{index}]": pair for index, pair in pairs if pair[0] != pair[1]}
        elif value != after[name]:
            changes[name] = value, after[name]
    shared = {name: value for name, value in before.items() if name not in changes}
    lines = [f"with {format_assignments(shared)}:"] if shared else []
    listed = list(changes.items())[:MAX_LISTED_CHANGES]
    suffix = f" and {len(changes) - len(listed):,} more" if len(changes) > len(listed) else ""
    outputs = (formatting.get_display_value(evaluator, prop.output) for evaluator in evaluators)
    for side, output in enumerate(formatting.format_distinct_values(*outputs)):
        inputs = format_assignments({name: pair[side] for name, pair in listed})
        lines.append(f"{inputs}{suffix}  gives  {prop.output.text} = {output}")
    return lines
