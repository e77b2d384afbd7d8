"""Tell a count from a class code. Both are a few small integers."""

import re

import numpy as np

from nnspec.data.schema_inference.profiling import ColumnProfile

COUNT_NAME = re.compile(
    r"(?i:(^|[\W_])(n|nb|num|number|cnt|count|qty|quantity|total|anzahl)([\W_]|$))|^(n|num|Num)[A-Z]|[a-z]Count"
)
PLURAL_NAME = re.compile(r"(^|[\W_])(\w{2,}[^\W\d_aius]s|children|people)$", re.IGNORECASE)
MIN_SHAPE_VALUES = 4
MAX_TAIL_RATIO = 0.25
"""The frequency of a count's largest value, relative to that of its mode."""
MAX_NOISE_SCORE = 2.5


def is_count(column: ColumnProfile) -> bool:
    """Return whether a column of consecutive integers is named like a count, or distributed like one."""
    if column.smallest_values[0] < 0:
        return False
    if COUNT_NAME.search(column.name) or PLURAL_NAME.search(column.name):
        return True
    frequencies = np.array([count for _, count in sorted(column.value_counts.items())], float)
    has_thin_tail = frequencies[-1] <= MAX_TAIL_RATIO * frequencies.max()
    return len(frequencies) >= MIN_SHAPE_VALUES and bool(has_thin_tail) and _is_unimodal(frequencies)


def _is_unimodal(frequencies: np.ndarray) -> bool:
    """Return whether `frequencies` fall away from their mode, up to Poisson noise.

    The first is ignored, since many counts have an excess of zeros.
    """
    scores = 2 * np.sqrt(frequencies[1:])  # Each has a variance of about 1.
    mode = int(scores.argmax())
    rises = [side - np.minimum.accumulate(side) for side in (scores[mode:], scores[mode::-1])]
    return bool(np.concatenate(rises).max() <= MAX_NOISE_SCORE * np.sqrt(2))
