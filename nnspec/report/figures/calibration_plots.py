"""Predictions against observations: the reliability diagram, and its counterpart for a log link."""

from typing import Any

import numpy as np

from nnspec.model.scoring import ClassificationRows, RegressionRows
from nnspec.report.core.figure import BLUE, MUTED_COLOR, Figure, format_number
from nnspec.report.figures.chart import Chart, create_chart

Z_SCORE = 1.96
"""Of a two-sided 95% interval."""
RATE_BIN_COUNT = 10


def plot_reliability(output_name: str, rows: ClassificationRows, split_label: str) -> Figure:
    """Plot each probability bin's observed frequency, with its Wilson score interval."""
    curve = rows.compute_calibration()
    frequency, correction = curve.frequency, Z_SCORE**2 / curve.effective_count
    center = (frequency + correction / 2) / (1 + correction)
    radius = np.sqrt(correction * frequency * (1 - frequency) + correction**2 / 4) / (1 + correction)
    event = rows.stats.classes[1] if rows.is_binary else "the predicted class"
    with create_chart(f"predicted probability of {event}", "observed frequency") as chart:
        chart.axes.vlines(curve.confidence, center - radius, center + radius, BLUE, linewidth=1.2, alpha=0.6)
        _plot_against_diagonal(chart, curve.confidence, frequency, limit=1)
        caption = (
            f"On {len(rows):,} {split_label} rows, with 95% intervals. "
            f"The expected calibration error is {format_number(curve.expected_error, 2)}."
        )
        return chart.to_figure(f"Reliability of {output_name}", caption)


def plot_rate_calibration(output_name: str, rows: RegressionRows, split_label: str) -> Figure:
    """Plot the observed mean against the predicted mean, in bins of equal exposure. A vector is summed."""
    exposures = np.ones(len(rows)) if rows.exposures is None else rows.exposures[:, 0]
    totals = np.array([exposures, rows.predictions.sum(axis=1), rows.targets.sum(axis=1)]) * rows.weights
    # Rates are rounded so that rows with the same inputs share a bin, whatever their exposures.
    _, ranks = np.unique((totals[1] / totals[0]).astype(np.float32), return_inverse=True)
    rank_exposures = np.bincount(ranks, totals[0])
    quantiles = (np.cumsum(rank_exposures) - rank_exposures / 2) / rank_exposures.sum()
    bins = (quantiles * RATE_BIN_COUNT).astype(int)[ranks]
    sums = np.array([np.bincount(bins, values) for values in totals])
    bin_exposures, predicted, observed = sums[:, sums[0] > 0]
    quantity = "mean" if rows.exposures is None else "rate"
    with create_chart(f"predicted {quantity}", f"observed {quantity}") as chart:
        means = predicted / bin_exposures, observed / bin_exposures
        _plot_against_diagonal(chart, *means, limit=1.05 * np.max(means))
        caption = (
            f"On {len(rows):,} {split_label} rows, binned by predicted {quantity}. The predicted total is "
            f"{format_number(predicted.sum())}, and the observed total is {format_number(observed.sum())}."
        )
        return chart.to_figure(f"Calibration of {output_name}", caption)


def _plot_against_diagonal(chart: Chart, predicted: Any, observed: Any, limit: float) -> None:
    (diagonal,) = chart.axes.plot([0, limit], [0, limit], color=MUTED_COLOR, linewidth=1, linestyle="--")
    chart.add_legend_entry(diagonal, "perfect calibration")
    chart.plot_points(predicted, observed).set_clip_on(False)
    chart.axes.set(xlim=(0, limit), ylim=(0, limit))
