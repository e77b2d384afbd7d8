"""Select the knots (bin edges) of a numeric column's piecewise-linear encoding."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# A column with at most this many distinct values gets no supervised or outlier knots.
MAX_UNBINNED_CARDINALITY = 20
OUTLIER_BIN_COUNT = 8
# The fraction of a column with outliers that falls in each of its two outermost bins.
TAIL_FRACTION = 0.02
MAX_CANDIDATES = 128
MIN_ROWS_PER_CANDIDATE = 16
# A lower bound on the targets' noise variance, relative to their total variance.
MIN_NOISE_FRACTION = 1e-3
# float32 cannot resolve a bin that is narrower than this, relative to its distance from the offset.
MIN_RELATIVE_BIN_WIDTH = 1e-5

FloatArray = NDArray[np.float64]


def select_knots(
    column: FloatArray, quantile_bin_count: int, has_outliers: bool, targets: FloatArray | None
) -> FloatArray:
    """Return the unsorted interior knots of a column that declares no `bins`.

    Args:
        column: Raw values `[rows]`, NaN if missing.
        quantile_bin_count: The number of equal-frequency bins, or 0.
        has_outliers: Whether to add bins for the tails.
        targets: The same rows' targets `[rows, width]` for supervised knots, or `None`.
    """
    is_present = ~np.isnan(column)
    values = column[is_present]
    if len(np.unique(values)) <= (2 if quantile_bin_count else MAX_UNBINNED_CARDINALITY):
        return values[:0]
    knots = [compute_quantile_knots(values, quantile_bin_count or (OUTLIER_BIN_COUNT if has_outliers else 0))]
    if has_outliers:
        knots.append(np.quantile(values, [TAIL_FRACTION, 1 - TAIL_FRACTION]))
    if targets is not None:
        knots.append(select_significant_knots(values, targets[is_present]))
    return np.concatenate(knots)


def compute_quantile_knots(column: FloatArray, bin_count: int) -> FloatArray:
    """Return the interior edges of `bin_count` equal-frequency bins."""
    values = column[~np.isnan(column)]
    if bin_count < 2 or not len(values):
        return values[:0]
    return np.quantile(values, np.arange(1, bin_count) / bin_count)


def select_significant_knots(column: FloatArray, targets: FloatArray) -> FloatArray:
    """Return the values of `column` `[rows]` at which the mean of `targets` `[rows, width]` changes slope.

    Each row is grouped with its nearest candidate knot, and a linear spline interpolates the groups' mean
    targets. Backward elimination then removes the slope changes that are insignificant at the 0.001 level.
    """
    candidates = np.unique(column)
    if len(candidates) > MAX_CANDIDATES:
        quantiles = np.linspace(0, 1, min(MAX_CANDIDATES, len(column) // MIN_ROWS_PER_CANDIDATE))
        candidates = np.unique(np.quantile(column, quantiles, method="nearest"))
    candidates = deduplicate_knots(candidates, candidates[len(candidates) // 2])
    if len(candidates) < 3 or not np.ptp(targets, axis=0).any():
        return candidates[:0]
    groups = np.searchsorted((candidates[1:] + candidates[:-1]) / 2, column)
    counts = np.bincount(groups)
    input_means = np.bincount(groups, column) / counts
    target_means = np.column_stack([np.bincount(groups, target) for target in targets.T]) / counts[:, None]
    mean_squared_error = np.square(targets - target_means[groups]).mean()
    noise_variance = mean_squared_error * len(column) / max(len(column) - len(counts), 1)
    noise_variance = max(noise_variance, MIN_NOISE_FRACTION * targets.var(axis=0).mean())

    # Slope changes are linear contrasts of `target_means`, so the same matrix gives their covariance.
    slope_matrix = np.diff(np.eye(len(counts)), axis=0) / np.diff(input_means)[:, None]
    contrasts = np.diff(slope_matrix, axis=0)
    contrasts /= np.abs(contrasts).max(axis=1, keepdims=True)
    covariance = noise_variance * (contrasts / counts) @ contrasts.T
    return candidates[1:-1][_run_backward_elimination(contrasts @ target_means, covariance)]


def _run_backward_elimination(estimates: FloatArray, covariance: FloatArray) -> NDArray[np.bool_]:
    """Return the mask `[n]` of the `estimates` `[n, width]` that pass a Wald test.

    Each step drops the least significant estimate, and conditions the others and their `covariance`
    `[n, n]` on its being zero.
    """
    degrees_of_freedom = estimates.shape[1]
    # This approximates the 0.999 quantile of the chi-squared distribution.
    critical_value = degrees_of_freedom + 4.4 * degrees_of_freedom**0.5 + 5.5
    is_selected = np.ones(len(estimates), bool)
    while is_selected.any():
        variances = np.maximum(covariance.diagonal(), np.finfo(float).tiny ** 0.5)
        wald_statistics = np.where(is_selected, np.square(estimates).sum(axis=1) / variances, np.inf)
        weakest = wald_statistics.argmin()
        if wald_statistics[weakest] > critical_value:
            break
        gain = covariance[:, weakest, None] / variances[weakest]
        estimates, covariance = estimates - gain * estimates[weakest], covariance - gain * covariance[weakest]
        is_selected[weakest] = False
    return is_selected


def deduplicate_knots(knots: NDArray[Any], offset: float, scale: float = 1.0) -> FloatArray:
    """Sort `knots`, and drop each one that float32 barely separates from the previous after `offset`."""
    knots = np.unique(knots).astype(float)
    min_widths = MIN_RELATIVE_BIN_WIDTH * np.abs(knots - offset) + 1e-30 * max(scale, 1.0)
    return np.compress(np.diff(knots, prepend=-np.inf) > min_widths, knots)


def compute_bin_means(column: FloatArray, knots: FloatArray) -> list[float]:
    """Return the mean of each bin's feature, `clip((x - lower knot) / bin width, 0, 1)`, over `column`."""
    bin_count = len(knots) - 1
    bin_indices = np.clip(np.searchsorted(knots, column, "right") - 1, 0, bin_count - 1)
    features = np.clip((column - knots[bin_indices]) / np.diff(knots)[bin_indices], 0, 1)
    sums_within_bin = np.bincount(bin_indices, weights=features, minlength=bin_count)
    counts_above_bin = len(column) - np.cumsum(np.bincount(bin_indices, minlength=bin_count))
    return list(((sums_within_bin + counts_above_bin) / len(column)).round(4).tolist())
