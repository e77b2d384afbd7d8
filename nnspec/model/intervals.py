"""Bootstrap confidence intervals for an output's metrics."""

import math

import numpy as np
from numpy.typing import NDArray

from nnspec.model.scoring import ClassificationRows, ScoredRows

CONFIDENCE_LEVEL = 0.95
RESAMPLE_COUNT = 200
MAX_RESAMPLE_CELLS = 30_000
MIN_CLUSTER_COUNT = 5


def compute_intervals(
    rows: ScoredRows, clusters: NDArray[np.intp] | None = None
) -> dict[str, tuple[float, float]]:
    """Return each metric's percentile interval, unless the resamples leave it constant or often undefined.

    `clusters` `[rows]` numbers the groups from 0, which are then resampled whole. A large table uses the
    m-out-of-n bootstrap: smaller resamples, whose deviations are multiplied by `sqrt(m / n)`.
    """
    clusters = np.arange(len(rows)) if clusters is None else clusters
    sizes, rows_by_cluster = np.bincount(clusters), np.argsort(clusters, kind="stable")
    if len(sizes) < MIN_CLUSTER_COUNT:
        return {}
    cell_count = rows.scores.size if isinstance(rows, ClassificationRows) else rows.targets.size
    draw_count = min(len(sizes), max(len(sizes) * MAX_RESAMPLE_CELLS // cell_count, RESAMPLE_COUNT))
    ends, rng, samples = np.cumsum(sizes), np.random.default_rng(0), []
    for _ in range(RESAMPLE_COUNT):
        drawn = rng.integers(len(sizes), size=draw_count)
        offsets = np.repeat(ends[drawn] - np.cumsum(sizes[drawn]), sizes[drawn])
        samples.append(rows[rows_by_cluster[offsets + np.arange(len(offsets))]].compute_metrics())
    tail, intervals = (1 - CONFIDENCE_LEVEL) / 2, {}
    for name, estimate in rows.compute_metrics().items():
        values = np.array([sample[name] for sample in samples])
        if np.isnan(values).mean() <= tail:
            deviations = np.nanquantile(values, [tail, 1 - tail]) - estimate
            lower, upper = (estimate + deviations * math.sqrt(draw_count / len(sizes))).tolist()
            if lower < upper:
                intervals[name] = lower, upper
    return intervals
