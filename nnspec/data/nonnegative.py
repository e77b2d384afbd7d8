"""Decide which outputs are clamped at 0."""

import math

import numpy as np

from nnspec.data import defaults
from nnspec.data.core.table import Table
from nnspec.data.preprocessing_state import NumericStats, PreprocessingState
from nnspec.spec.schema.outputs import NumberOutput, VectorOutput
from nnspec.spec.schema.spec import Spec

SIGNIFICAND_BITS = 12
"""The product of two numbers of this precision is exact in float32."""
MAX_ROUNDED_SCORE = 256
"""A center that is more standard deviations from 0 is not rounded, which would move it too far."""


def fit_nonnegative(
    spec: Spec, name: str, output: NumberOutput | VectorOutput, stats: NumericStats
) -> NumericStats:
    """Mark `stats` as nonnegative if `output` says so or, by default, if no training target is negative.

    The center and the scale are rounded, so that some logit gives exactly 0 in any precision.
    """
    minimum = min(stats.lower) if stats.lower else None
    if output.nonnegative and minimum is not None and minimum < 0:
        message = f"the training rows have the negative target {minimum:g}"
        raise spec.make_error(
            ("outputs", name, "nonnegative"), message, "Remove `nonnegative`, or correct the rows."
        )
    by_default = minimum is not None and minimum >= 0 and output.activation == "linear"
    by_default = by_default and defaults.is_regularized(spec)
    if not (by_default if output.nonnegative is None else output.nonnegative):
        return stats
    scale = np.array([_round_significand(value) for value in stats.scale])
    scores = np.array([_round_significand(score) for score in stats.center / scale])
    center = np.where(abs(scores) <= MAX_ROUNDED_SCORE, scores * scale, stats.center)
    return stats.replace_fields(center=center.tolist(), scale=scale.tolist(), is_nonnegative=True)


def refit_nonnegative(spec: Spec, fitted: PreprocessingState, train: Table | None) -> PreprocessingState:
    """Return a trained model's `fitted` with the clamps to fine-tune it with. A negative target lifts one."""
    outputs = dict(fitted.outputs)
    for name, stats in fitted.outputs.items():
        if isinstance(stats, NumericStats):
            declared = getattr(spec.outputs[name], "nonnegative", None)
            by_default = stats.is_nonnegative and not (train and (train.get_numeric(name) < 0).any())
            outputs[name] = stats.model_copy(
                update={"is_nonnegative": by_default if declared is None else declared}
            )
    return fitted.model_copy(update={"outputs": outputs})


def _round_significand(value: float) -> float:
    significand, exponent = math.frexp(value)
    return math.ldexp(round(significand * 2**SIGNIFICAND_BITS), exponent - SIGNIFICAND_BITS)
