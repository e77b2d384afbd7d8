"""How well predicted probabilities match observed frequencies."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

BIN_COUNT = 10
INNER_BIN_EDGES = np.linspace(0, 1, BIN_COUNT + 1)[1:-1]

type FloatArray = NDArray[np.float64]


class CalibrationCurve(NamedTuple):
    """Arrays `[bins]`, over those of `BIN_COUNT` equal-width bins of probability that hold a row."""

    confidence: FloatArray
    """The mean predicted probability."""
    frequency: FloatArray
    """The observed frequency of the predicted event."""
    weight: FloatArray
    """The bin's fraction of the total weight."""
    effective_count: FloatArray
    """Kish's effective sample size, which is the row count under equal weights."""

    @property
    def expected_error(self) -> float:
        """The expected calibration error (ECE)."""
        return float(self.weight @ abs(self.confidence - self.frequency))


def compute_calibration_curve(
    confidences: FloatArray, outcomes: NDArray[np.bool_], weights: FloatArray
) -> CalibrationCurve:
    """Bin the probabilities `confidences` of the events `outcomes`. A bin includes its upper edge."""
    bins = np.searchsorted(INNER_BIN_EDGES, confidences)
    weights = weights / weights.sum()
    sums = np.array([np.bincount(bins, weights * factor) for factor in (1, confidences, outcomes, weights)])
    total, confidence_sum, outcome_sum, square_sum = sums[:, sums[0] > 0]
    return CalibrationCurve(confidence_sum / total, outcome_sum / total, total, total**2 / square_sum)
