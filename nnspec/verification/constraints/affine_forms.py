"""Affine arithmetic on one scalar over a batch of boxes, with an interval and a derivative beside each form.

An affine form keeps the correlation between terms, so `y - x * x` can cancel. Intervals alone would need
boxes as small as the claim's tolerance. Every operation allows for its own float64 rounding.
"""

from typing import NamedTuple

import numpy as np

from nnspec.verification.bounds.boxes import BoolArray, FloatArray
from nnspec.verification.bounds.hyperplanes import FLOAT64_TOLERANCE
from nnspec.verification.bounds.interval_arithmetic import (
    IntervalRule,
    multiply_intervals,
    propagate_nan,
    sum_intervals,
)
from nnspec.verification.bounds.intervals import Interval, compute_magnitude
from nnspec.verification.bounds.rounding import UNDERFLOW_ERROR
from nnspec.verification.constraints.formulas import normalize_scores


class AffineForm(NamedTuple):
    """A value within `error` of `center + coefficients @ e`, where `e` maps the box to `[-1, 1]^dimensions`.

    `coefficients` and `branching_scores` are `[boxes, dimensions]`. The other arrays are `[boxes]`.
    """

    interval: Interval
    """NaN where the value may be NaN."""
    center: FloatArray
    coefficients: FloatArray
    error: FloatArray
    derivative: Interval
    """Along the dimension that a monotonicity claim varies."""
    branching_scores: FloatArray
    """The estimated gain from bisecting each dimension."""


def tighten_form(form: AffineForm) -> AffineForm:
    """Intersect the interval with the affine range, and drop an affine term that is less precise."""
    interval, center, coefficients, error, derivative, scores = form
    is_finite = np.isfinite(interval.lower - interval.upper)
    lower, upper = (np.where(is_finite, bound, np.nan) for bound in interval)
    deviation = abs(coefficients).sum(1)
    error = error + FLOAT64_TOLERANCE * (coefficients.shape[1] + 1) * (abs(center) + deviation + error)
    affine_lower, affine_upper = center - deviation - error, center + deviation + error
    affine_lower, affine_upper = np.fmax(affine_lower, -np.inf), np.fmin(affine_upper, np.inf)
    lower, upper = np.maximum(lower, affine_lower), np.minimum(upper, affine_upper)
    radius = (upper - lower) / 2 + FLOAT64_TOLERANCE * compute_magnitude(lower, upper)
    is_affine = error < radius
    return AffineForm(
        Interval(lower, upper),
        np.where(is_affine, center, (lower + upper) / 2),
        np.where(is_affine[:, None], coefficients, 0),
        np.where(is_affine, error, radius),
        derivative,
        normalize_scores(scores),
    )


def make_interval_form(interval: Interval, scores: FloatArray) -> AffineForm:
    """Return the form of a value of which only `interval` is known."""
    infinity = np.inf + interval.lower
    derivative = Interval(-infinity, infinity)
    return tighten_form(
        AffineForm(interval, 0 * interval.lower, np.zeros_like(scores), infinity, derivative, scores)
    )


def sum_forms(forms: list[AffineForm], weights: list[float]) -> AffineForm:
    """Return the weighted sum of `forms`."""
    factors = [Interval(np.array(weight), np.array(weight)) for weight in weights]
    interval = _sum_products([form.interval for form in forms], factors)
    affine_term = _sum_affine_terms(forms, np.array(weights)[:, None])
    return tighten_form(AffineForm(interval, *affine_term, *_apply_chain_rule(forms, factors)))


def apply_rule(rule: IntervalRule, forms: list[AffineForm]) -> AffineForm:
    """Apply a nonlinear function, linearised by the mean value theorem at the midpoints of the intervals."""
    intervals = [form.interval for form in forms]
    interval, slopes = rule(*intervals)
    midpoints = [(lower + upper) / 2 for lower, upper in intervals]
    midpoint_value, _ = rule(*(Interval(midpoint, midpoint) for midpoint in midpoints))
    mean_slopes = [(lower + upper) / 2 for lower, upper in slopes]
    center, coefficients, error = _sum_affine_terms(forms, np.array(mean_slopes))
    center, error = center + midpoint_value.lower, error + (midpoint_value.upper - midpoint_value.lower)
    for slope, mean_slope, midpoint, argument in zip(slopes, mean_slopes, midpoints, intervals, strict=True):
        center = center - mean_slope * midpoint
        error = error + (slope.upper - slope.lower) * (argument.upper - argument.lower) / 4
        error = error + FLOAT64_TOLERANCE * (abs(slope.lower) + abs(slope.upper)) * compute_magnitude(
            *argument
        )
    interval = propagate_nan(interval, np.sum(midpoints, axis=0))
    # A sum of one term rounds it outwards.
    return tighten_form(
        AffineForm(sum_intervals([interval]), center, coefficients, error, *_apply_chain_rule(forms, slopes))
    )


def widen_form(form: AffineForm, relative: float, absolute: float, limits: tuple[float, float]) -> AffineForm:
    """Add a float32 rounding error to a value that stays within `limits`.

    The derivative is unchanged, since monotonicity claims are about real arithmetic.
    """
    lower, upper = form.interval
    interval = Interval(
        np.maximum(lower - relative * abs(lower) - absolute, limits[0]),
        np.minimum(upper + relative * abs(upper) + absolute, limits[1]),
    )
    error = form.error + relative * compute_magnitude(lower, upper) + absolute
    return form._replace(interval=interval, error=error)


def select_form(forms: list[AffineForm], masks: list[BoolArray], scores: FloatArray) -> AffineForm:
    """Return the form of a value that is one of `forms`.

    Args:
        forms: The alternatives.
        masks: For each alternative, the boxes `[boxes]` in which it may be selected.
        scores: The branching scores of the selection's conditions, for boxes with several alternatives.
    """
    mask, box_indices = np.array(masks), np.arange(len(scores))
    is_unique, index = mask.sum(0) == 1, mask.argmax(0)
    intervals, centers, coefficients, errors, derivatives, form_scores = map(
        np.array, zip(*forms, strict=True)
    )
    lower, upper = np.where(mask, intervals[:, 0], np.inf), np.where(mask, intervals[:, 1], -np.inf)
    derivative = np.where(is_unique, derivatives[index, :, box_indices].T, [[-np.inf], [np.inf]])
    return tighten_form(
        AffineForm(
            Interval(lower.min(0), upper.max(0)),
            centers[index, box_indices],
            coefficients[index, box_indices],
            np.where(is_unique, errors[index, box_indices], np.inf),
            Interval(*derivative),
            np.where(is_unique[:, None], form_scores[index, box_indices], normalize_scores(scores)),
        )
    )


def _apply_chain_rule(forms: list[AffineForm], slopes: list[Interval]) -> tuple[Interval, FloatArray]:
    """Return the derivative and branching scores of a function of `forms`, given its partial derivatives.

    Each operand's scores are weighted by the range that it causes. Unbounded operands take all the weight.
    """
    derivative = _sum_products(slopes, [form.derivative for form in forms])
    widths = np.array([form.interval.upper - form.interval.lower for form in forms])
    ranges = np.array(
        [compute_magnitude(*slope) * width for slope, width in zip(slopes, widths, strict=True)]
    )
    is_unbounded = ~np.isfinite(ranges)
    weights = np.where(is_unbounded.any(0), is_unbounded, ranges + UNDERFLOW_ERROR)
    return derivative, (weights[..., None] * np.array([form.branching_scores for form in forms])).sum(0)


def _sum_products(left: list[Interval], right: list[Interval]) -> Interval:
    return sum_intervals(list(map(multiply_intervals, left, right, strict=True)))


def _sum_affine_terms(
    forms: list[AffineForm], weights: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the center, coefficients and error of the sum of `forms` with `weights` `[forms, boxes]`."""
    terms = [(form.center, form.coefficients, form.error) for form in forms]
    centers, coefficients, errors = map(np.array, zip(*terms, strict=True))
    errors = errors + FLOAT64_TOLERANCE * len(forms) * (abs(centers) + abs(coefficients).sum(-1))
    return (
        (weights * centers).sum(0),
        (weights[..., None] * coefficients).sum(0),
        (abs(weights) * errors).sum(0),
    )
