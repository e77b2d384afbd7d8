"""The clamps that keep outputs from being negative."""

from collections.abc import Mapping

import numpy as np

from nnspec.compiler.heads import Head
from nnspec.data.constraint_state import ConstraintState, LogitBound, StoredForm
from nnspec.data.preprocessing_state import NumericStats, PreprocessingState

RELATIVE_MARGIN = 2.0**-20
"""Covers the float32 rounding of `logit * scale + center`."""


def add_nonnegative_bounds(fitted: PreprocessingState, heads: Mapping[str, Head]) -> ConstraintState | None:
    """Return `fitted.constraints` with a lower bound on each logit of a nonnegative output.

    These bounds come first, so that an enforced claim overrides them.
    """
    bounds = [
        LogitBound(column=heads[name].start + index, side="lower", limits=[StoredForm(constant=logit)])
        for name, stats in fitted.outputs.items()
        if isinstance(stats, NumericStats) and stats.is_nonnegative
        for index, logit in enumerate(map(_compute_zero_logit, stats.center, stats.scale, strict=True))
    ]
    if not bounds:
        return fitted.constraints
    state = fitted.constraints or ConstraintState()
    return state.model_copy(update={"bounds": [*bounds, *state.bounds]})


def _compute_zero_logit(center: float, scale: float) -> float:
    """Return the logit whose raw value is exactly 0 in float32 and float64, or else one slightly above it."""
    logit = -center / scale
    with np.errstate(over="ignore"):
        is_exact = all(float(np.float32(value)) == value for value in (logit, center, scale))
    return logit if is_exact else logit + RELATIVE_MARGIN * abs(logit)
