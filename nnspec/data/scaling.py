"""Fit the center, scale and piecewise-linear bins of numeric inputs and outputs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnspec.data import defaults
from nnspec.data.core.table import Table
from nnspec.data.knots import (
    FloatArray,
    compute_bin_means,
    compute_quantile_knots,
    deduplicate_knots,
    select_knots,
)
from nnspec.data.preprocessing_state import NumericStats
from nnspec.spec.schema.base import KeyPath
from nnspec.spec.schema.inputs import DateInput, ImageInput, NumberInput, VectorInput
from nnspec.spec.schema.layers import has_spatial_layers
from nnspec.spec.schema.outputs import NumberOutput, VectorOutput
from nnspec.spec.schema.spec import Spec
from nnspec.spec.shapes import get_image_shapes

# The moments and quantiles of a larger table come from evenly spaced rows. Ranges use every row.
MAX_SAMPLE_CELLS = 2_000_000
MIN_SAMPLE_ROWS = 2_000
MAX_BINNING_ROWS = 50_000
MIN_SCALE = 1e-30
UNBOUNDED_ACTIVATIONS = ("linear", "relu", "leaky_relu", "softplus", "exp")
# A value more than this many standard deviations from the mean is an outlier.
MAX_STANDARD_SCORE = 8
MIN_PIXEL_COUNT = 25

NumericInput = NumberInput | DateInput | VectorInput | ImageInput


def fit_numeric_input(
    spec: Spec, name: str, input_: NumericInput, train: Table | None, targets: FloatArray | None
) -> NumericStats:
    """Standardize an input, and fit its piecewise-linear encoding.

    A column with outliers is centered on its median, and scaled to `MAX_STANDARD_SCORE` at most.
    `targets` holds the targets of `MAX_BINNING_ROWS` evenly spaced rows, or `None` for no supervised knots.
    """
    path, declared_bins = ("inputs", name), getattr(input_, "bins", None)
    values = train.get_numeric(name) if train else None
    stats = compute_unscaled_stats(spec, path, input_.width, values)
    if declared_bins and spec.is_unscaled:
        message = "bins are not supported with declared weights or the perceptron rule, which use raw values"
        raise spec.make_error((*path, "bins"), message, "Remove `bins`.")
    if declared_bins and not can_center_inputs(spec):
        raise spec.make_error(
            (*path, "bins"),
            "bins would act as a bias, and the first layer has `bias: false`",
            "Remove `bins` or `bias: false`.",
        )
    if train is None or values is None or spec.is_unscaled:
        return stats
    sample = _sample_rows(values, stats.mean)
    # Filters and augmentation both move values between pixels, so the pixels of a channel share a scale.
    is_spatial = has_spatial_layers(spec.hidden)
    image_shape = get_image_shapes(spec).get(name) if is_spatial or spec.training.augmentation else None
    if not (image_shape and is_spatial) and not can_center_inputs(spec):
        return _scale_by_rms(stats, sample.reshape(-1, image_shape.channels) if image_shape else sample)

    center, scale = np.array(stats.mean), _compute_std(sample, stats)
    bounds, has_outliers = np.array([stats.lower, stats.upper]), np.zeros(stats.width, bool)
    if image_shape:
        (center, scale), targets = _compute_channel_moments(sample, image_shape.channels), None
    elif _has_shared_scale(input_, bounds):
        scale[:], targets = np.sqrt(np.mean(np.var(sample, axis=0))) or 1.0, None
    elif spec.has_hidden_units:
        has_outliers = np.abs(bounds - center).max(axis=0) > MAX_STANDARD_SCORE * scale
        center[has_outliers] = np.median(sample[:, has_outliers], axis=0)
        scale[has_outliers] = np.abs(bounds - center).max(axis=0)[has_outliers] / MAX_STANDARD_SCORE
    stats = stats.model_copy(update={"center": center.tolist(), "scale": scale.tolist()})
    if declared_bins == 0 or (declared_bins is None and stats.width > defaults.MAX_TABULAR_COLUMNS):
        return stats

    quantile_bin_count = 0 if targets is None else defaults.get_quantile_bin_count(spec, train)
    is_binned = has_outliers | bool(declared_bins or targets is not None)
    rows, means = get_evenly_spaced_rows(len(values), MAX_BINNING_ROWS), np.array(stats.mean)
    knots, bin_means = {}, {}
    for index in np.flatnonzero(is_binned).tolist():
        column = values[rows, index].astype(float)
        interior_knots = (
            compute_quantile_knots(column, declared_bins)
            if declared_bins
            else select_knots(column, quantile_bin_count, bool(has_outliers[index]), targets)
        )
        all_knots = np.r_[bounds[:, index], interior_knots]
        edges = deduplicate_knots(all_knots, stats.float64_offset[index], stats.scale[index])
        if len(edges) > 2:
            knots[index] = edges.tolist()
            bin_means[index] = compute_bin_means(np.nan_to_num(column, nan=means[index]), edges)
    # A heavy tail has too few rows to fit a slope, and later rows can lie far beyond them.
    is_heavy_tailed = (
        isinstance(input_, NumberInput) and not declared_bins and bool(knots and has_outliers[0])
    )
    saturates = is_heavy_tailed and defaults.saturates_outliers(spec)
    return stats.model_copy(update={"knots": knots, "bin_means": bin_means, "saturates": saturates})


def fit_numeric_output(
    spec: Spec, name: str, output: NumberOutput | VectorOutput, train: Table | None
) -> NumericStats:
    """Standardize an affine output. Other unbounded outputs are only scaled, and bounded ones stay raw."""
    values = train.get_numeric(name) if train else None
    stats = compute_unscaled_stats(spec, ("outputs", name), output.width, values)
    if values is None or spec.is_unscaled or output.activation not in UNBOUNDED_ACTIVATIONS:
        return stats
    sample = _sample_rows(values, stats.mean)
    if output.activation == "linear" and output.bias is not False:
        return stats.model_copy(update={"center": stats.mean, "scale": _compute_std(sample, stats).tolist()})
    return _scale_by_rms(stats, sample)


def can_center_inputs(spec: Spec) -> bool:
    """Return whether the first layer has a bias. Centering would add one to a layer with `bias: false`."""
    return all(layer.bias is not False for layer in spec.first_layers.values())


def compute_unscaled_stats(
    spec: Spec, path: KeyPath, width: int | None, values: NDArray[Any] | None
) -> NumericStats:
    """Return the range, mean and missing columns of `values` `[rows, width]`, with center 0 and scale 1."""
    if values is None:
        if width is None:
            raise spec.make_error(
                path, "a column pattern needs a table to match against", "Add `size`, or training rows."
            )
        return NumericStats(center=[0.0] * width, scale=[1.0] * width)
    lower, upper = np.fmin.reduce(values).astype(float), np.fmax.reduce(values).astype(float)
    if np.isnan(lower).all():
        raise spec.make_error(path, "its value is missing in every training row", "Remove it from the spec.")
    lower, upper = np.nan_to_num(lower), np.nan_to_num(upper)
    missing_columns = (
        np.flatnonzero(np.isnan(values).any(axis=0)).tolist() if values.dtype.kind == "f" else []
    )
    mean = _sample_rows(values).mean(axis=0)
    for index in missing_columns:
        present_values = values[~np.isnan(values[:, index]), index]
        mean[index] = present_values.mean(dtype=float) if len(present_values) else 0.0
    return NumericStats(
        center=[0.0] * len(lower),
        scale=[1.0] * len(lower),
        mean=np.clip(mean, lower, upper).tolist(),
        lower=lower.tolist(),
        upper=upper.tolist(),
        missing_columns=missing_columns,
    )


def get_evenly_spaced_rows(row_count: int, max_count: int) -> NDArray[np.intp] | slice:
    return slice(None) if row_count <= max_count else np.linspace(0, row_count - 1, max_count).astype(np.intp)


def _sample_rows(values: NDArray[Any], fill_values: list[float] | None = None) -> FloatArray:
    """Return evenly spaced rows of `values`, with missing values replaced by `fill_values` `[width]`."""
    max_count = max(MAX_SAMPLE_CELLS // values.shape[1], MIN_SAMPLE_ROWS)
    sample = values[get_evenly_spaced_rows(len(values), max_count)].astype(float)
    if fill_values is None or values.dtype.kind != "f":
        return sample
    return np.where(np.isnan(sample), fill_values, sample)


def _scale_by_rms(stats: NumericStats, sample: FloatArray) -> NumericStats:
    """Scale by the RMS of each column of `sample`, which is `[rows, width]` or `[pixels, channels]`."""
    rms = np.resize(np.sqrt(np.mean(sample**2, axis=0)), stats.width)
    return stats.model_copy(update={"scale": np.where(rms > MIN_SCALE, rms, 1.0).tolist()})


def _compute_std(sample: FloatArray, stats: NumericStats) -> FloatArray:
    """Return each column's standard deviation, or its range if it is constant in `sample`, or else 1."""
    ranges = np.subtract(stats.upper or 0, stats.lower or 0)
    std = np.where(np.ptp(sample, axis=0) > 0, sample.std(axis=0), ranges)
    return np.where(std > MIN_SCALE, std, 1.0)


def _compute_channel_moments(sample: FloatArray, channel_count: int) -> tuple[FloatArray, FloatArray]:
    """Return each element's center and scale, which are those of its channel."""
    channels = np.ascontiguousarray(sample.reshape(-1, channel_count).T)  # Reductions along rows are faster.
    std = np.where(np.ptp(channels, axis=1) > MIN_SCALE, channels.std(axis=1), 1.0)
    return np.resize(channels.mean(axis=1), sample.shape[1]), np.resize(std, sample.shape[1])


def _has_shared_scale(input_: NumericInput, bounds: FloatArray) -> bool:
    """Return whether the elements are like pixels. Scaled separately, a rarely nonzero one would dominate."""
    if not isinstance(input_, VectorInput):
        return isinstance(input_, ImageInput)
    lower, upper = bounds
    have_similar_ranges = lower.min() == lower.max() and np.median(upper) > upper.max() / 2
    return len(lower) >= MIN_PIXEL_COUNT and (input_.range is not None or bool(have_similar_ranges))
