"""Fit a date's encoding: its cycles, and a trend that is constant outside the training period."""

from collections.abc import Iterator

import numpy as np

from nnspec.data.knots import (
    TAIL_FRACTION,
    FloatArray,
    compute_bin_means,
    compute_quantile_knots,
    deduplicate_knots,
)
from nnspec.data.preprocessing_state import CYCLE_PERIODS, DAY, Cycle, NumericStats
from nnspec.data.scaling import MAX_BINNING_ROWS, can_center_inputs, get_evenly_spaced_rows
from nnspec.spec.schema.inputs import CycleName, DateInput
from nnspec.spec.schema.spec import Spec

MIN_DURATIONS: dict[CycleName, float] = {"year": 360 * DAY, "week": 13 * DAY, "day": 1.5 * DAY}
MIN_ROWS_PER_STEP = 2
MIN_ROWS_FOR_HALF_MONTHS = 10_000
MAX_MONTHLY_DAYS = 5
"""Monthly dates fall on few days of the month, such as the 15th and the last, and so on any weekday."""
MAX_PHASE_FRACTION = 0.9
"""A cycle is not resolved if this fraction of the rows have about the same phase."""
MAX_TREND_BINS = 16
PERIODS_PER_TREND_BIN = 2
"""A narrower bin could memorize the longest cycle, which would then stop with the training period."""


def fit_date_encoding(
    spec: Spec, name: str, input_: DateInput, stats: NumericStats, timestamps: FloatArray | None
) -> NumericStats:
    """Add cycles and saturation to `stats`, which were fitted to `timestamps` `[rows, 1]` as to a number."""
    if timestamps is None or spec.is_unscaled or not can_center_inputs(spec):
        if input_.cycles or input_.extrapolate is False:
            key = "cycles" if input_.cycles else "extrapolate"
            message = f"`{key}` needs training rows, learned weights and a first layer with a bias"
            raise spec.make_error(("inputs", name, key), message, f"Remove `{key}`.")
        return stats
    column = timestamps[get_evenly_spaced_rows(len(timestamps), MAX_BINNING_ROWS), 0].astype(float)
    present = column[~np.isnan(column)]
    cycles = list(_select_cycles(present, input_.cycles)) if spec.has_hidden_units or input_.cycles else []
    saturates = spec.has_hidden_units if input_.extrapolate is None else not input_.extrapolate
    if not (cycles or saturates):
        return stats
    interior_knots = stats.knots.get(0, [])
    if cycles and spec.has_hidden_units:
        interior_knots = _select_trend_knots(present, stats, cycles[0].period)
    all_knots = np.r_[np.nanmin(timestamps), np.nanmax(timestamps), interior_knots]
    edges = deduplicate_knots(all_knots, stats.float64_offset[0], stats.scale[0])
    knots, bin_means = {}, {}
    if len(edges) > (1 if saturates else 2):
        knots[0] = edges.tolist()
        bin_means[0] = compute_bin_means(np.nan_to_num(column, nan=stats.get_fill_value(0)), edges)
    update = {"cycles": cycles, "saturates": saturates, "knots": knots, "bin_means": bin_means}
    return stats.model_copy(update=update)


def _select_cycles(timestamps: FloatArray, declared_names: list[CycleName] | None) -> Iterator[Cycle]:
    """Yield the declared cycles, or else those that `timestamps` span and resolve, the longest first."""
    days = np.unique(timestamps // DAY).astype(np.int64).astype("datetime64[D]")
    is_monthly = len(np.unique(days - days.astype("datetime64[M]"))) <= MAX_MONTHLY_DAYS
    has_half_months = len(timestamps) >= MIN_ROWS_FOR_HALF_MONTHS and not is_monthly
    has_hours = len(timestamps) > 0 and np.ptp(timestamps % DAY) > 0
    # Neighboring steps count as one phase, since leap days and daylight saving time shift it by a step.
    candidates = [
        (Cycle(name="year", step_count=24 if has_half_months else 12), 2),
        (Cycle(name="week", step_count=7, transition_fraction=1 / 24 if has_hours else 1), 1),
        (Cycle(name="day", step_count=24), 2),
    ]
    for cycle, window_size in candidates:
        if declared_names is not None:
            is_selected = cycle.name in declared_names
        else:
            is_selected = _is_supported(cycle, timestamps, window_size)
            is_selected &= not (cycle.name == "week" and is_monthly)
        if is_selected:
            yield cycle


def _is_supported(cycle: Cycle, timestamps: FloatArray, window_size: int) -> bool:
    """Return whether `timestamps` span `cycle`, and do not concentrate in `window_size` adjacent steps."""
    if (
        len(timestamps) < MIN_ROWS_PER_STEP * cycle.step_count
        or np.ptp(timestamps) < MIN_DURATIONS[cycle.name]
    ):
        return False
    steps = (timestamps // (CYCLE_PERIODS[cycle.name] / cycle.step_count)).astype(np.int64)
    counts = np.bincount(steps % cycle.step_count, minlength=cycle.step_count)
    window_counts = np.sum([np.roll(counts, shift) for shift in range(window_size)], axis=0)
    return bool(window_counts.max() < MAX_PHASE_FRACTION * len(timestamps))


def _select_trend_knots(timestamps: FloatArray, stats: NumericStats, longest_period: float) -> list[float]:
    """Return the interior edges of equal-frequency bins. Outlying dates, such as 1900, get their own."""
    if not len(timestamps):
        return []
    start, stop = np.quantile(timestamps, [TAIL_FRACTION, 1 - TAIL_FRACTION]).tolist()
    bin_count = min(int((stop - start) / (PERIODS_PER_TREND_BIN * longest_period)), MAX_TREND_BINS)
    has_outliers = np.subtract(stats.upper or 0, stats.lower or 0).item() > 2 * (stop - start)
    return [*compute_quantile_knots(timestamps, bin_count).tolist(), *([start, stop] if has_outliers else [])]
