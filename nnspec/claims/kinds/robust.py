"""`robust`: local L∞ robustness of an output around each row of a data split."""

from dataclasses import replace
from typing import Any

import numpy as np

from nnspec.claims.core.domain import Domain
from nnspec.claims.core.evaluation import BatchEvaluator
from nnspec.claims.core.formatting import format_domain, format_value, format_where
from nnspec.claims.core.neighborhoods import RobustnessProperty
from nnspec.claims.core.relational import get_allowed_change
from nnspec.claims.core.results import CheckOutcome, pluralize
from nnspec.claims.core.space import Mask, Points
from nnspec.claims.falsification.refutation import build_refutation
from nnspec.claims.kinds.context import ClaimContext
from nnspec.claims.kinds.data_splits import (
    SPLIT_LABELS,
    describe_overlap,
    get_required_count,
    get_split_table,
)
from nnspec.claims.kinds.row_selection import select_rows
from nnspec.data.core.classes import get_class_indices
from nnspec.data.core.table import Table
from nnspec.data.preprocessing_state import CategoricalStats
from nnspec.model.model import Model
from nnspec.spec.claim_parser import ParsedClaim

PREDICTION_BATCH_SIZE = 256


def check_robust(context: ClaimContext, model: Model, parsed: ParsedClaim) -> CheckOutcome:
    from nnspec.claims.kinds.robust_search import ROW_STATUSES, RobustnessSearch

    domain = Domain.from_spec(model.spec, model.fitted)
    # `where` selects the centers, and does not constrain their neighborhoods.
    prop = RobustnessProperty(model, domain, replace(parsed, where=None))
    claim = prop.claim
    table, centers = _select_centers(prop, parsed)
    if not any(_can_move(prop, center) for center in centers):
        reason = "no input of these rows can move within `radius`" if len(table) else "no row meets `where`"
        return CheckOutcome("inconclusive", 0, reason, domain=format_domain(domain), model=model)
    class_indices = _predict_classes(prop, centers)
    search = RobustnessSearch(prop, centers, get_required_count(claim.share, len(centers)), context.config)
    search.decide_rows(class_indices)

    counts = {status: search.count_rows(status) for status in ROW_STATUSES}
    rows = pluralize(len(centers), f"{SPLIT_LABELS[claim.split]} row") + format_where(parsed)
    statuses = ", ".join(f"{count:,} {status}" for status, count in counts.items())
    summary = f"within {_format_radius(claim.robust.radius)} of {rows}: {statuses}"
    details: dict[str, Any] = {"rows": counts}
    if (is_correct := _find_correct_rows(prop, table, class_indices)) is not None:
        is_certified = is_correct & (search.statuses == "proved")
        details["correct_and_proved"] = certified_count = int(is_certified.sum())
        details |= {"accuracy": float(is_correct.mean()), "certified_accuracy": float(is_certified.mean())}
        summary += f"; {certified_count:,} correct and proved"
    overlap_count = model.count_overlap(claim.split, table)
    summary += describe_overlap(model, claim.split, overlap_count)
    details |= {} if claim.split == "train" else {"training_overlap": overlap_count}

    if search.is_refuted and search.falsifier.counterexample is not None:
        outcome = build_refutation(prop, search.falsifier.counterexample, len(centers))
    else:
        outcome = CheckOutcome("proved" if search.is_proved else "tested", len(centers), "", model=model)
    if outcome.verdict == "tested" and search.unsupported_reason:
        summary += f"; not proved: {search.unsupported_reason}"
    elif outcome.verdict == "tested" and claim.expect != "proved":
        summary += "; `expect: proved` works longer"
    tolerance = get_allowed_change(parsed)
    return replace(
        outcome, summary=summary, domain=format_domain(domain), details=details, tolerance=tolerance
    )


def _select_centers(prop: RobustnessProperty, parsed: ParsedClaim) -> tuple[Table, Points]:
    """Return the first `rows` rows of the split that satisfy `where`, as a table and as points."""
    table = get_split_table(prop.model, prop.claim.split)
    if parsed.where is not None:
        table = select_rows(prop.model, table, parsed.where, columns={})
    table = table[: prop.claim.rows]
    return table, prop.domain.to_points(table)


def _can_move(prop: RobustnessProperty, center: Points) -> bool:
    lower, upper = prop.get_corners(center)
    return bool(((lower < upper) & (prop.radii >= prop.domain.space.step)).any())


def _predict_classes(prop: RobustnessProperty, centers: Points) -> Any:
    """Return the index `[rows]` of the class at each center, or `None` for a numeric output."""
    name = prop.claim.robust.output
    if not prop.model.inference.heads[name].has_classes:
        return None
    batches = np.split(centers, range(PREDICTION_BATCH_SIZE, len(centers), PREDICTION_BATCH_SIZE))
    outputs = (BatchEvaluator(prop.model, prop.domain, batch).outputs[name] for batch in batches)
    return np.concatenate([output.class_indices[:, 0] for output in outputs])


def _find_correct_rows(prop: RobustnessProperty, table: Table, class_indices: Any) -> Mask | None:
    """Return where the predicted class is the row's label, or `None` if there are no classes or labels."""
    name = prop.claim.robust.output
    stats = prop.model.fitted.outputs[name]
    if not isinstance(stats, CategoricalStats) or name not in table.column_data:
        return None
    return np.asarray(get_class_indices(table.get_categorical(name), stats.classes) == class_indices)


def _format_radius(radius: float | dict[str, float]) -> str:
    if isinstance(radius, dict):
        return ", ".join(f"{name} ± {format_value(value)}" for name, value in radius.items())
    return format_value(radius)
