"""`measured`: a condition on the metrics and statistics of one training run, or of several."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import compress, zip_longest
from typing import Any, NamedTuple

import numpy as np

from nnspec.claims.core.domain import Domain
from nnspec.claims.core.evaluation import BatchEvaluator
from nnspec.claims.core.formatting import format_failed_comparisons, format_value, format_where
from nnspec.claims.core.results import CheckOutcome, pluralize
from nnspec.claims.core.tolerances import list_equalities, measure_tolerance
from nnspec.claims.kinds.context import ClaimContext
from nnspec.claims.kinds.data_splits import (
    SPLIT_LABELS,
    describe_overlap,
    get_required_count,
    get_split_table,
    make_missing_split_error,
)
from nnspec.claims.kinds.measured_rows import build_model_scope, list_group_rows, select_measured_rows
from nnspec.model.metrics import Evaluation
from nnspec.model.model import Model
from nnspec.spec.auxiliary_columns import get_group_column
from nnspec.spec.claim_parser import ParsedClaim
from nnspec.spec.expressions import tree
from nnspec.spec.expressions.parser import parse_condition
from nnspec.spec.expressions.scope import DATA_STATISTICS, METRICS, TRAINING_STATISTICS, build_measured_scope
from nnspec.spec.expressions.syntax import ExpressionError
from nnspec.spec.expressions.terms import split_index
from nnspec.spec.schema.base import Label
from nnspec.spec.schema.claims import Measured
from nnspec.spec.vacuity import validate_falsifiable

MAX_SUMMARY_VALUES = 4
MAX_LISTED_GROUPS = 8
ALL_ROWS = "(all)"


class SplitMetrics(NamedTuple):
    """One run's metrics on the rows that a claim selects."""

    row_count: int
    by_group: dict[Label, dict[str, float]]
    """Without `group_by`, the only key is `ALL_ROWS`. It is empty if no row is selected."""
    overlap_count: int | None
    """The number of evaluated rows that are also training rows, or `None` if it is unknown."""
    is_recorded: bool = False
    group_row_counts: Mapping[Label, int] = {}


def check_measured(context: ClaimContext, model: Model, parsed: ParsedClaim) -> CheckOutcome:
    claim, condition = parsed.claim, parsed.condition
    assert isinstance(claim, Measured)
    assert condition is not None
    models = context.train_runs(claim.runs) if claim.runs > 1 else [model]
    names = {node.name for node in condition.walk() if isinstance(node, tree.Metric)}
    splits = [_measure_split(run_model, claim) for run_model in models] if names & set(METRICS) else []
    row_noun = f"{SPLIT_LABELS[claim.split]} row"
    if any(not split.row_count for split in splits):
        return CheckOutcome("inconclusive", 0, f"no {row_noun} meets `where`", model=model)
    rows = pluralize(splits[0].row_count, row_noun) + format_where(parsed) if splits else ""
    rows += ", from the training record" if splits and splits[0].is_recorded else ""
    groups = list(dict.fromkeys(label for split in splits for label in split.by_group))
    scope = build_model_scope(model, claim)
    details: dict[str, Any] = {}
    if is_grouped := bool(splits and get_group_column(claim)):
        row_counts = [splits[0].group_row_counts.get(label, 0) for label in groups]
        rows += f", by {claim.group_by} {_format_groups(groups, row_counts)}"
        if len(groups) < 2:
            return CheckOutcome("inconclusive", 0, f"there is only one group in {rows}", model=model)
        condition = parse_condition(claim.measured, build_measured_scope(scope, tuple(groups)))
        validate_falsifiable(replace(parsed, where=None, condition=condition), scope)
        details |= {"groups": groups, "group_rows": row_counts}
    domain = Domain.from_spec(model.spec, model.fitted)  # The condition reads no input.
    point, runs = np.zeros((1, len(domain.space))), []
    for run_model, split in zip_longest(models, splits):
        metrics = _get_statistics(run_model, names) | _gather_metrics(split, groups, names)
        runs.append(BatchEvaluator(run_model, domain, point, metrics=metrics))

    nodes = {node.text: node for node in _find_reported_nodes(condition)}
    values = {text: np.array([run.evaluate_node(node)[0] for run in runs]) for text, node in nodes.items()}
    defined = [
        run
        for index, run in enumerate(runs)
        if not any(np.isnan(array[index]).any() for array in values.values())
    ]
    failed = [evaluator for evaluator in defined if not evaluator.is_true(condition)[0]]
    true_count, required_count = len(defined) - len(failed), get_required_count(claim.share, len(runs))

    ranges = [_format_run_values(nodes[text], values[text]) for text in list(nodes)[:MAX_SUMMARY_VALUES]]
    summary = " on ".join(filter(None, [", ".join(ranges), rows])) or "by arithmetic"
    summary += describe_overlap(model, claim.split, splits[0].overlap_count) if splits else ""
    if claim.runs > 1:
        summary = f"true in {true_count:,} of {claim.runs:,} runs; {summary}"
    details["values"] = {text: _to_json_values(array) for text, array in values.items()}
    if splits and claim.split != "train":
        details["training_overlap"] = splits[0].overlap_count
    equalities = list_equalities(replace(parsed, where=None, condition=condition), scope)
    tolerance = max((measure_tolerance(evaluator, equalities) for evaluator in defined), default=0.0)
    build_outcome = partial(CheckOutcome, domain=rows, details=details, model=model)
    if true_count >= required_count:
        is_exact = all(isinstance(node, tree.Metric) and node.name == "parameters" for node in nodes.values())
        return build_outcome("proved" if is_exact else "tested", len(runs), summary, tolerance=tolerance)
    if len(runs) - len(failed) >= required_count:
        reason = "these rows do not define the metric"
        if is_grouped and (undefined_groups := _find_undefined_groups(runs, groups, names)):
            reason += f" for {claim.group_by} {_format_groups(undefined_groups)}"
        return build_outcome("inconclusive", len(defined), f"{reason}; {summary}")
    evidence, model = format_failed_comparisons(failed[0], condition), failed[0].model
    if claim.runs > 1 and model.record:
        evidence.append(f"That run has training.seed={model.record.config.seed}.")
    return build_outcome("refuted", len(runs), summary, [], tuple(evidence), model=model, tolerance=tolerance)


def _get_statistics(model: Model, names: set[str]) -> dict[str, Any]:
    """Return the statistics of training and of generated data, if `names` has any."""
    statistics: dict[str, Any] = {}
    if required := names & {*TRAINING_STATISTICS, *DATA_STATISTICS}:
        if model.record and not model.has_stale_record():
            statistics |= {name: getattr(model.record, name) for name in TRAINING_STATISTICS}
            statistics |= model.record.dataset_statistics
        elif not model.spec.needs_training:
            statistics |= get_split_table(model, "train").dataset_statistics
        if missing := required - statistics.keys():
            message = f"this model has no valid training record of `{min(missing)}`"
            raise ExpressionError(message, "Check its spec instead, which trains it again.")
    return statistics


def _measure_split(model: Model, claim: Measured) -> SplitMetrics:
    output, group_column = claim.output or next(iter(model.spec.outputs)), get_group_column(claim)
    # A whole split's report may be stored or cached. Repeated runs have neither, and need no baseline.
    if claim.where is None and group_column is None and claim.runs == 1:
        evaluation = _score_split(model, claim.split)
        by_group: dict[Label, dict[str, float]] = {ALL_ROWS: evaluation.outputs[output].metrics}
        return SplitMetrics(evaluation.rows, by_group, model.count_overlap(claim.split), evaluation.recorded)
    if not (table := select_measured_rows(model, claim, get_split_table(model, claim.split))):
        return SplitMetrics(0, {}, 0)
    scored_rows, overlap_count = model.score_rows(table)[output], model.count_overlap(claim.split, table)
    if group_column is None:
        return SplitMetrics(len(table), {ALL_ROWS: scored_rows.compute_metrics()}, overlap_count)
    group_rows = list_group_rows(model, table, group_column)
    by_group = {label: scored_rows[indices].compute_metrics() for label, indices in group_rows.items()}
    row_counts = {label: len(indices) for label, indices in group_rows.items()}
    return SplitMetrics(len(table), by_group, overlap_count, group_row_counts=row_counts)


def _gather_metrics(split: SplitMetrics | None, groups: list[Label], names: set[str]) -> dict[str, Any]:
    """Return `[groups]` for each metric in `names`. It is NaN for a group that this run's rows lack."""
    metrics = [_mask_undefined_ratios(split.by_group.get(label, {})) for label in groups] if split else []
    return {name: [group.get(name, math.nan) for group in metrics] for name in names & set(METRICS)}


def _mask_undefined_ratios(metrics: dict[str, float]) -> dict[str, float]:
    """Remove a binary output's ratios that are 0 / 0, which an evaluation reports as 0."""
    has_no_positives = math.isnan(metrics.get("tpr", 0))
    has_no_selections = metrics.get("selection_rate") == 0
    is_undefined = {
        "recall": has_no_positives,
        "precision": has_no_selections,
        "f1": has_no_positives and has_no_selections,
    }
    return {name: value for name, value in metrics.items() if not is_undefined.get(name)}


def _find_undefined_groups(runs: list[BatchEvaluator], groups: list[Label], names: set[str]) -> list[Label]:
    values = [run.metrics[name] for run in runs for name in names & set(METRICS)]
    return list(compress(groups, np.isnan(values).any(axis=0)))


def _format_groups(groups: list[Label], row_counts: list[int] | None = None) -> str:
    labels = list(map(format_value, groups[:MAX_LISTED_GROUPS]))
    if row_counts:
        labels = [
            f"{label}: {pluralize(count, 'row')}" for label, count in zip(labels, row_counts, strict=False)
        ]
    if len(groups) > MAX_LISTED_GROUPS:
        labels.append(f"and {len(groups) - MAX_LISTED_GROUPS:,} more")
    return f"[{', '.join(labels)}]"


def _score_split(model: Model, split: str) -> Evaluation:
    """Return the metrics on the split's rows, or stored metrics whose fingerprint matches the weights."""
    evaluation, record = model.score(split), model.record
    is_verifiable = record is not None and record.weights_fingerprint is not None
    if evaluation and (is_verifiable or not evaluation.recorded):
        return evaluation
    error = make_missing_split_error(model, split)
    if evaluation:
        reason = "a format 1 file has no fingerprint of the weights that its stored metrics describe"
    elif model.has_stale_record():
        reason = "the model was modified after training, so its stored metrics are stale"
    elif record is not None and split in record.row_counts:
        reason = "no metric is stored for this cutoff and these data settings"
    else:
        raise error
    raise ExpressionError(f"{error.message}; {reason}", error.hint)


def _find_reported_nodes(node: tree.Expr) -> list[tree.Expr]:
    if isinstance(split_index(node)[0], tree.Metric | tree.Weight):
        return [node]
    return [descendant for child in node.children for descendant in _find_reported_nodes(child)]


def _format_run_values(node: tree.Expr, values: Any) -> str:
    """Format the range of `values`, which is `[runs, size]`."""
    if node.kind == "boolean":
        negation = "not always " if values.any() else "not "
        return node.text if values.all() else negation + node.text
    extrema = (np.where(abs(x) < 1e4, x, np.rint(x)) for x in (values.min(axis=0), values.max(axis=0)))
    return f"{node.text} {' to '.join(dict.fromkeys(format_value(value, 4) for value in extrema))}"


def _to_json_values(values: Any) -> object:
    """Return a number, or lists over runs and elements, with `None` for each value that is not finite."""
    return np.where(np.isfinite(values), values, np.array(None)).squeeze().tolist()
