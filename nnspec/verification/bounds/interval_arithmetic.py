"""Interval arithmetic for the functions in claims, element by element.

An `IntervalRule` maps an interval for each argument to an interval for the function's value, and one for each
partial derivative. NaN stands for any value, NaN included. An upward jump has the derivative `[0, inf]`.
"""

from collections.abc import Callable

import numpy as np

from nnspec.ir.ops.nonlinear import SmoothActivation, Step
from nnspec.verification.bounds.boxes import FloatArray
from nnspec.verification.bounds.hyperplanes import FLOAT64_TOLERANCE
from nnspec.verification.bounds.intervals import Interval, compute_hull
from nnspec.verification.bounds.relaxations import ActivationRelaxation

SOFTMAX_TOLERANCE = 4 * FLOAT64_TOLERANCE
"""For each class. `exp` multiplies the relative error of its argument by up to 709."""

type IntervalResult = tuple[Interval, list[Interval]]
type IntervalRule = Callable[..., IntervalResult]
type ArrayFunction = Callable[[FloatArray], FloatArray]


def propagate_nan(interval: Interval, source: FloatArray) -> Interval:
    """Return `interval`, with NaN wherever `source` is not finite."""
    return Interval(interval.lower + 0 * source, interval.upper + 0 * source)


def multiply_intervals(left: Interval, right: Interval) -> Interval:
    """Return the product, with `0 * inf = 0`: a constant argument never crosses a jump."""
    return compute_hull(*(_multiply_bounds(a, b) for a in left for b in right))


def _multiply_bounds(a: FloatArray, b: FloatArray) -> FloatArray:
    if not np.isnan(product := a * b).any():
        return product
    return np.where(np.isinf(a + b) & ((a == 0) | (b == 0)), 0, product)


def sum_intervals(intervals: list[Interval]) -> Interval:
    """Return the sum, rounded outwards. Terms of one sign keep that sign, and small integers add exactly."""
    terms = np.array(list(zip(*intervals, strict=True)))
    magnitude = np.where(np.isinf(terms), 0, abs(terms)).sum(1)
    is_exact = (np.rint(terms) == terms).all(1) & (magnitude < 2**52)
    error = np.where(is_exact, 0, FLOAT64_TOLERANCE * len(intervals) * magnitude)
    return Interval(terms[0].sum(0) - error[0], terms[1].sum(0) + error[1])


def bound_product(left: Interval, right: Interval) -> IntervalResult:
    return multiply_intervals(left, right), [right, left]


def make_power_rule(exponent: float) -> IntervalRule:
    return lambda base: (
        _bound_power(base, exponent),
        [compute_hull(*(exponent * bound for bound in _bound_power(base, exponent - 1)))],
    )


def _bound_power(base: Interval, exponent: float) -> Interval:
    lower, upper = compute_hull(base.lower**exponent, base.upper**exponent)
    if exponent < 0:
        has_pole = (base.lower <= 0) & (base.upper >= 0)
        return Interval(np.where(has_pole, -np.inf, lower), np.where(has_pole, np.inf, upper))
    reaches_zero = (base.lower < 0) & (base.upper > 0) & (exponent > 0)
    return Interval(np.where(reaches_zero, np.minimum(lower, 0), lower), upper)


def make_increasing_rule(function: ArrayFunction, derivative: ArrayFunction) -> IntervalRule:
    """Return the rule of an increasing `function` whose `derivative` is monotone."""
    return lambda argument: (Interval(*map(function, argument)), [compute_hull(*map(derivative, argument))])


def make_step_rule(function: ArrayFunction) -> IntervalRule:
    """Return the rule of a non-decreasing, piecewise-constant `function`."""

    def bound_step(argument: Interval) -> IntervalResult:
        lower, upper = map(function, argument)
        return Interval(lower, upper), [Interval(0 * lower, np.where(lower == upper, 0, np.inf))]

    return bound_step


def make_sinusoid_rule(function: ArrayFunction, derivative: ArrayFunction) -> IntervalRule:
    """Return the rule of sine or cosine. It and its `derivative` are 1-Lipschitz, with values in [-1, 1]."""

    def bound_sinusoid(argument: Interval) -> IntervalResult:
        midpoint = (argument.lower + argument.upper) / 2
        radius = argument.upper - midpoint + FLOAT64_TOLERANCE * (1 + abs(midpoint))
        value, slope = (
            Interval(np.maximum(center - radius, -1), np.minimum(center + radius, 1))
            for center in (function(midpoint), derivative(midpoint))
        )
        return value, [slope]

    return bound_sinusoid


def bound_activation_derivative(relaxation: ActivationRelaxation, argument: Interval) -> Interval:
    """Bound an activation's derivative on `argument`, allowing for the rounding of its evaluation."""
    lower, upper = relaxation.bound_derivative(*argument)
    error = FLOAT64_TOLERANCE * isinstance(relaxation.op, SmoothActivation)
    return Interval(np.maximum(lower - error, 0 if relaxation.op.is_monotone else -np.inf), upper + error)


def make_activation_rule(relaxation: ActivationRelaxation) -> IntervalRule:
    if isinstance(relaxation.op, Step):
        return make_step_rule(lambda x: relaxation.op.compute_value(x) + 0 * x)
    return lambda argument: (
        Interval(*relaxation.bound_value(*argument)),
        [bound_activation_derivative(relaxation, argument)],
    )


def bound_maximum(*operands: Interval) -> IntervalResult:
    lower, upper = map(np.array, zip(*operands, strict=True))
    may_be_maximum = upper >= lower.max(0)
    is_maximum = may_be_maximum & (may_be_maximum.sum(0) == 1)
    derivatives = map(Interval, 1.0 * is_maximum, 1.0 * may_be_maximum, strict=True)
    return Interval(lower.max(0), upper.max(0)), list(derivatives)


def bound_softmax(*logit_differences: Interval) -> IntervalResult:
    """Bound one class's probability `p = 1 / (1 + sum(exp(d)))`, whose derivatives are `-p**2 * exp(d)`.

    Each of `logit_differences`, `d`, is another class's logit minus this class's.
    """
    min_differences, max_differences = map(np.array, zip(*logit_differences, strict=True))
    lower, upper = (
        np.exp(-np.logaddexp.reduce(differences, axis=0, initial=0))
        for differences in (max_differences, min_differences)
    )
    # A probability can round to 0 or 1, and a subnormal one has no relative precision.
    error, tiny = SOFTMAX_TOLERANCE * len(logit_differences), np.finfo(float).tiny
    lower, upper = np.maximum(lower * (1 - error) - tiny, 0), np.minimum(upper * (1 + error) + tiny, 1)
    max_slopes = upper * np.fmin(upper * np.exp(max_differences), 1 - lower + FLOAT64_TOLERANCE)
    min_slopes = np.nan_to_num(lower**2 * np.exp(min_differences), posinf=0)
    return Interval(lower, upper), list(map(Interval, -max_slopes, -min_slopes, strict=True))


ELEMENTARY_RULES: dict[str, IntervalRule] = {
    "exp": make_increasing_rule(np.exp, np.exp),
    "log": make_increasing_rule(np.log, np.reciprocal),
    "sqrt": make_power_rule(0.5),
    "sin": make_sinusoid_rule(np.sin, np.cos),
    "cos": make_sinusoid_rule(np.cos, lambda x: -np.sin(x)),
}
