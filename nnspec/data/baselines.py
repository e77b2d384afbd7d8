"""The best constant prediction of an output under its loss, the sample weights and the exposures."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnspec.data.auxiliary import get_exposures, get_sample_weights
from nnspec.data.core.table import Table
from nnspec.data.preprocessing_state import NumericStats
from nnspec.data.scaling import MIN_SCALE
from nnspec.spec.schema.outputs import NumberOutput, VectorOutput
from nnspec.spec.schema.spec import Spec


def fit_baseline(
    spec: Spec, name: str, output: NumberOutput | VectorOutput, stats: NumericStats, train: Table
) -> NumericStats:
    """Add the baseline to `stats`. Under a log link it is also the scale, so a logit of 0 predicts it."""
    weights, exposures = get_sample_weights(spec, train), get_exposures(spec, train).get(name)
    if weights is None and output.loss_parameter is None:
        return stats
    baseline = compute_baseline(output, train.get_numeric(name), weights, exposures)
    stats = stats.model_copy(update={"baseline": baseline.tolist()})
    if output.deviance_power is None or spec.is_unscaled:
        return stats
    return stats.model_copy(update={"scale": np.where(baseline > MIN_SCALE, baseline, 1.0).tolist()})


def compute_baseline(
    output: NumberOutput | VectorOutput,
    targets: NDArray[Any],
    weights: NDArray[np.float64] | None,
    exposures: NDArray[np.float64] | None,
) -> NDArray[np.float64]:
    """Return the quantile, the mean, or the rate of least deviance `[width]` of `targets` `[rows, width]`."""
    targets = targets.astype(float)
    if output.loss == "quantile":
        quantiles = np.quantile(targets, output.quantile, axis=0, weights=weights, method="inverted_cdf")
        return np.asarray(quantiles)
    if exposures is None:
        return np.asarray(np.average(targets, axis=0, weights=weights))
    numerator, denominator = sum_factor_terms(targets, exposures, weights, output.deviance_power or 1)
    return np.asarray(numerator / denominator)


def sum_factor_terms(
    targets: NDArray[Any], means: NDArray[Any], weights: NDArray[np.float64] | None, power: float
) -> NDArray[np.float64]:
    """Return the numerator and denominator `[2, width]` of the factor of `means` with the least deviance.

    Both are sums over the rows. `power` is that of the Tweedie deviance of `targets`.
    """
    weighted_means = means ** (1 - power) * (1 if weights is None else weights[:, None])
    sums = [np.sum(weighted_means * x, axis=0, dtype=float) for x in np.broadcast_arrays(targets, means)]
    return np.array(sums)
