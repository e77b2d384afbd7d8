"""Selecting the figures and tables that describe a model."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnspec.claims.kinds.data_splits import SPLIT_LABELS
from nnspec.data.core.table import Table
from nnspec.data.partitions import compute_blocks
from nnspec.model.intervals import CONFIDENCE_LEVEL, compute_intervals
from nnspec.model.metrics import Evaluation
from nnspec.model.model import Model
from nnspec.model.provenance import compute_model_hash
from nnspec.model.scoring import ClassificationRows, RegressionRows, ScoredRows
from nnspec.pipeline.tracing.steps import Trace
from nnspec.report.core.figure import CLASS_COLORS, Figure, format_number
from nnspec.report.core.sweeper import ModelSweeper
from nnspec.report.figures.calibration_plots import plot_rate_calibration, plot_reliability
from nnspec.report.figures.diagram import draw_network
from nnspec.report.figures.images import find_image_layout, plot_filters, plot_image_examples
from nnspec.report.figures.metric_plots import plot_confusion_matrix, plot_learning_curve, plot_residuals
from nnspec.report.figures.output_plots import plot_output_plane, plot_response_curve
from nnspec.report.figures.tables import TableView, build_truth_table, tabulate_text_examples
from nnspec.report.model_text import describe_baseline, describe_model, describe_network, format_metric_rows
from nnspec.report.source import highlight_spec
from nnspec.report.teaching.trace_plot import plot_trace
from nnspec.spec.auxiliary_columns import get_split_column
from nnspec.spec.schema.spec import Spec

MAX_PLOTTED_OUTPUTS, MAX_RESPONSE_CURVES, MAX_PLANE_DEGREES_OF_FREEDOM = 4, 3, 4
MIN_EVALUATED_ROWS = 9

type Panel = Figure | TableView


class MetricsPanel(NamedTuple):
    title: str
    caption: str
    metrics: list[tuple[str, str, str, str]]
    """The name, value, baseline and confidence interval of each metric. The interval may be empty."""


class ModelView(NamedTuple):
    spec: Spec
    panels: list[Panel]
    details: str
    """The text that `nnspec show` prints."""
    metrics_panels: Sequence[MetricsPanel] = ()
    model_hash: str = ""
    """Empty for a network without weights."""

    @property
    def source(self) -> str:
        return highlight_spec(self.spec)


def build_architecture_view(model: Model) -> ModelView:
    """Return the view of a network whose weights are neither explicit nor trained."""
    return ModelView(model.spec, [draw_network(model, show_weights=False)], describe_network(model.network))


def build_model_view(model: Model, trace: Trace | None = None) -> ModelView:
    sweepers = [ModelSweeper(model, name) for name in list(model.spec.outputs)[:MAX_PLOTTED_OUTPUTS]]
    panels: list[Panel] = [draw_network(model)]
    if filters := plot_filters(model):
        panels.append(filters)
    if truth_table := build_truth_table(sweepers[0]):
        panels.append(truth_table)
    panels += (figure for sweeper in sweepers for figure in plot_output(sweeper))
    if model.record is not None and model.record.history.epochs:
        panels.append(plot_learning_curve(model.record))
    if trace is not None:
        panels.append(plot_trace(trace))
    metrics_panels = []
    for split in ("test", "validation", "train"):
        if (evaluation := model.score(split)) and evaluation.rows >= MIN_EVALUATED_ROWS:
            table = model.splits.tables.get(split) if model.splits else None
            scored_rows = model.score_rows(table) if table else {}
            for sweeper in sweepers:
                panels += _plot_errors(sweeper, evaluation, scored_rows.get(sweeper.output_name), split)
            clusters = _find_clusters(model.spec, table, split) if table else None
            for name in model.spec.outputs:
                intervals = compute_intervals(scored_rows[name], clusters) if table else {}
                metrics_panels.append(_build_metrics_panel(name, evaluation, intervals, split))
            break
    return ModelView(model.spec, panels, describe_model(model), metrics_panels, compute_model_hash(model))


def plot_output(sweeper: ModelSweeper) -> Iterator[Figure]:
    """Plot the output over its two most influential input dimensions, or along several one at a time."""
    if find_image_layout(sweeper) or len(sweeper.classes) > len(CLASS_COLORS):
        return
    dimensions = sweeper.rank_dimensions(sweeper.reference_point)
    has_few_inputs = len(dimensions) >= 2 and sweeper.degrees_of_freedom <= MAX_PLANE_DEGREES_OF_FREEDOM
    has_two_inputs = len(dimensions) == sweeper.degrees_of_freedom == 2
    if (has_few_inputs and sweeper.classes) or (has_two_inputs and sweeper.head.is_scalar):
        yield plot_output_plane(sweeper, sorted(dimensions[:2], key=lambda dimension: dimension.index))
    else:
        curve_count = max(MAX_RESPONSE_CURVES // len(sweeper.model.spec.outputs), 1)
        yield from (plot_response_curve(sweeper, dimension) for dimension in dimensions[:curve_count])


def _plot_errors(
    sweeper: ModelSweeper, evaluation: Evaluation, rows: ScoredRows | None, split: str
) -> Iterator[Panel]:
    metrics, split_label = evaluation.outputs[sweeper.output_name], SPLIT_LABELS[split]
    if metrics.confusion:
        yield plot_confusion_matrix(sweeper.output_name, metrics, split_label)
    if (table := sweeper.sample_rows(split)) is None:
        return
    if isinstance(rows, ClassificationRows) and sweeper.head.effective_activation != "step":
        yield plot_reliability(sweeper.output_name, rows, split_label)
    if isinstance(rows, RegressionRows) and rows.output.deviance_power is not None:
        yield plot_rate_calibration(sweeper.output_name, rows, split_label)
    elif not sweeper.classes:
        yield plot_residuals(sweeper, table, split_label)
    elif layout := find_image_layout(sweeper):
        yield plot_image_examples(sweeper, layout, table, split_label)
    elif text_input := next(iter(sweeper.model.fitted.vocabularies), None):
        yield tabulate_text_examples(sweeper, text_input, table, split_label)


def _find_clusters(spec: Spec, table: Table, split: str) -> NDArray[np.intp] | None:
    """Return each row's group if the split is by groups, whose rows are then not independent."""
    column = get_split_column(spec, split)
    return compute_blocks(spec, table, column)[0] if column and column.kind == "label" else None


def _build_metrics_panel(
    output_name: str, evaluation: Evaluation, intervals: Mapping[str, tuple[float, float]], split: str
) -> MetricsPanel:
    metrics = evaluation.outputs[output_name]
    provenance = ", as recorded in training" if evaluation.recorded else ""
    rows = f"{evaluation.rows:,} {SPLIT_LABELS[split]} rows{provenance}"
    caption = f"On {rows}. The baseline {describe_baseline(metrics)}."
    if intervals:
        caption += f" Ranges are {CONFIDENCE_LEVEL:.0%} bootstrap intervals."
    cells = [
        (name, value, baseline, " to ".join(map(format_number, intervals.get(name, ()))))
        for name, value, baseline in format_metric_rows(metrics)
    ]
    return MetricsPanel(f"Metrics of {output_name}", caption, cells)
