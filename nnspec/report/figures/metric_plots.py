"""How well a model fits: the learning curve, the confusion matrix and the residuals."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from nnspec.data.core.table import Table
from nnspec.model.metrics import OutputMetrics
from nnspec.model.record import TrainingRecord
from nnspec.report.core.figure import (
    BLUE,
    MUTED_COLOR,
    ORANGE,
    RED,
    TEXT_COLOR,
    Figure,
    estimate_text_width,
    format_number,
    truncate_label,
)
from nnspec.report.core.sweeper import ModelSweeper
from nnspec.report.figures.chart import Chart, create_chart

MAX_LINEAR_LOSS_RATIO, MAX_MARKED_EPOCHS = 50, 30
MAX_MATRIX_CLASSES, MAX_ANNOTATED_CLASSES = 30, 12
MATRIX_HEIGHT, MAX_TICK_FONT_SIZE = 270, 11
CELL_CORNERS = np.array([[-0.48, -0.48], [0.48, -0.48], [0.48, 0.48], [-0.48, 0.48]])


def plot_learning_curve(record: TrainingRecord) -> Figure:
    """Plot the loss in each epoch or, for the perceptron rule, the count of misclassified rows."""
    history = record.history

    def plot_series(values: Sequence[float], color: str) -> Any:
        marker = "o" if len(history.epochs) <= MAX_MARKED_EPOCHS else ""
        (line,) = chart.axes.plot(
            history.epochs, values, color=color, linewidth=1.6, marker=marker, markersize=3.5, clip_on=False
        )
        return line

    with create_chart("epoch", "misclassified rows" if history.mistakes else "loss") as chart:
        chart.axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        if history.mistakes:
            plot_series(history.mistakes, BLUE)
            chart.axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
            chart.axes.set_ylim(0, 1.1 * max(*history.mistakes, 1))
            outcome = "converged" if record.converged else "had not converged"
            return chart.to_figure("Learning curve", f"The rule {outcome} after {record.updates:,} updates.")
        losses = [loss for loss in (*history.loss, *history.validation_loss) if np.isfinite(loss)]
        if losses and 0 < min(losses) * MAX_LINEAR_LOSS_RATIO < max(losses):
            formatter = chart.axes.yaxis.get_major_formatter()  # `set_yscale` replaces it.
            chart.axes.set_yscale("log")
            chart.axes.yaxis.set(
                major_locator=LogLocator(numticks=6), minor_locator=NullLocator(), major_formatter=formatter
            )
        training_line = plot_series(history.loss, BLUE)
        if history.validation_loss:
            chart.add_legend_entry(training_line, "training")
            chart.add_legend_entry(plot_series(history.validation_loss, ORANGE), "validation")
        if record.config.early_stopping:
            best_line = chart.axes.axvline(record.best_epoch, color=MUTED_COLOR, linewidth=1, linestyle="--")
            chart.add_legend_entry(best_line, f"best epoch {record.best_epoch:,}")
        return chart.to_figure(
            "Learning curve", f"{record.config.optimizer} on {record.row_counts['train']:,} rows."
        )


def plot_confusion_matrix(output_name: str, metrics: OutputMetrics, split_label: str) -> Figure:
    row_counts = np.array([class_metrics.rows for class_metrics in metrics.classes])
    indices = np.sort(np.argsort(-row_counts, kind="stable")[:MAX_MATRIX_CLASSES])
    labels = [truncate_label(metrics.classes[index].label, 12) for index in indices]
    font_size = min(MAX_TICK_FONT_SIZE, 200 / len(labels))
    label_width = max(estimate_text_width(label, font_size) for label in labels)
    is_rotated = label_width * len(labels) >= MATRIX_HEIGHT - label_width
    height = MATRIX_HEIGHT + (label_width if is_rotated else 0)
    with create_chart(f"predicted {output_name}", f"true {output_name}", height, grid=False) as chart:
        chart.bottom_margin += label_width - 8 if is_rotated else 0
        _draw_matrix_cells(chart, np.array(metrics.confusion)[np.ix_(indices, indices)])
        chart.axes.set_xticks(range(len(labels)), labels, size=font_size, rotation=90 if is_rotated else 0)
        chart.axes.set_yticks(range(len(labels)), labels, size=font_size)
        chart.axes.set(xlim=(-0.5, len(labels) - 0.5), ylim=(len(labels) - 0.5, -0.5))
        subset = f", for the {len(labels)} most frequent classes" if len(labels) < len(row_counts) else ""
        caption = f"On {row_counts.sum():,} {split_label} rows{subset}. Red cells are misclassifications."
        return chart.to_figure(f"Confusion matrix of {output_name}", caption)


def _draw_matrix_cells(chart: Chart, counts: Any) -> None:
    """Draw `counts`, `[true, predicted]`. A cell's opacity grows with its fraction of its row."""
    cells, class_count = np.argwhere(counts), len(counts)
    opacities = 0.08 + 0.55 * np.sqrt(counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))
    colors = [(BLUE if row == column else RED, opacities[row, column]) for row, column in cells]
    chart.axes.add_collection(
        PolyCollection([cell[::-1] + CELL_CORNERS for cell in cells], facecolors=colors)
    )
    if class_count <= MAX_ANNOTATED_CLASSES:
        font_size = min(14, 130 / class_count, 250 / class_count / (0.7 * len(f"{counts.max():,}")))
        for row, column in cells.tolist():
            chart.axes.text(column, row, f"{counts[row, column]:,}", ha="center", va="center", size=font_size)


def plot_residuals(sweeper: ModelSweeper, table: Table, split_label: str) -> Figure:
    """Plot the residuals against the predictions, for the first element of a vector output."""
    predictions = sweeper.compute_output(sweeper.domain.to_points(table)).values
    residuals = (sweeper.get_targets(table) - predictions)[:, 0]
    name = sweeper.output_name if predictions.shape[1] == 1 else f"{sweeper.output_name}[0]"
    with create_chart(f"predicted {name}", "true minus predicted") as chart:
        chart.plot_points(predictions[:, 0], residuals).set_alpha(0.7)
        chart.axes.axhline(0, color=TEXT_COLOR, linewidth=1)
        median_error = format_number(np.median(abs(residuals)))
        caption = f"On {len(table):,} {split_label} rows. The median absolute error is {median_error}."
        return chart.to_figure(f"Residuals of {name}", caption)
