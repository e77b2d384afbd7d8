"""Bounds on each family of activations over an interval: values, derivatives and enclosing lines.

All functions work element by element, on NumPy arrays or traced JAX arrays. `side` is 1 for a line below
the activation, and -1 for a line above it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import pairwise
from math import inf
from typing import NamedTuple

import numpy as np

from nnspec.ir.arrays import Array, get_namespace
from nnspec.ir.graph import Op
from nnspec.ir.ops.nonlinear import LeakyRelu, SmoothActivation, Step
from nnspec.verification.errors import UnsupportedClaimError

LIBRARY_ULPS = 16
"""The error allowed to a library's `tanh`, `exp` or `erf`, in unit roundoffs."""


@dataclass(frozen=True)
class PowerActivation(SmoothActivation):
    """A convex power, into which products and layer norms expand. Its error is relative to its value."""

    inverse_derivative: Callable[[Array], Array] = field(repr=False, kw_only=True)


SQUARE = PowerActivation(lambda x: x * x, lambda x: 2 * x, minimizer=0.0, inverse_derivative=lambda k: k / 2)


@cache
def get_inverse_sqrt(epsilon: float) -> PowerActivation:
    """Return `1 / sqrt(x + epsilon)`, continued along its tangent below 0, which only loose bounds reach."""

    def compute_derivative(x: Array) -> Array:
        return -0.5 * (get_namespace(x).maximum(x, 0) + epsilon) ** -1.5

    def compute_value(x: Array) -> Array:
        xp = get_namespace(x)
        return (xp.maximum(x, 0) + epsilon) ** -0.5 + compute_derivative(x) * xp.minimum(x, 0)

    return PowerActivation(
        compute_value,
        compute_derivative,
        minimizer=inf,
        inverse_derivative=lambda slope: (2 * abs(slope)) ** (-2 / 3) - epsilon,
    )


@dataclass(frozen=True)
class PiecewiseLinearRelaxation:
    """The triangle relaxation of a ReLU whose negative slope is between 0 and 1."""

    op: LeakyRelu

    def is_unstable(self, lower: Array, upper: Array) -> Array:
        """Return whether the activation may be nonlinear on `[lower, upper]`."""
        return (lower < 0) & (upper > 0) & (self.op.negative_slope < 1)

    def bound_value(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        """Return the minimum and maximum of the activation on `[lower, upper]`."""
        return self._compute_value(lower), self._compute_value(upper)

    def bound_derivative(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        """Return the minimum and maximum of its derivative on `[lower, upper]`."""
        left_point = get_namespace(lower).where(lower == 0, upper, lower)
        return self.op.compute_derivative(left_point), self.op.compute_derivative(upper)

    def bound_error(self, magnitude: Array) -> Array:
        """Return the error of evaluating it at arguments up to `magnitude`, in unit roundoffs."""
        slope = self.op.negative_slope
        return (2 * slope if 0 < slope < 1 else 0) * magnitude

    def get_initial_slopes(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        """Return slopes for the lower line (CROWN's adaptive choice) and the upper line (the chord)."""
        xp, crosses_zero = get_namespace(lower), (lower < 0) & (upper > 0)
        lower_slope = self.op.compute_derivative(lower + upper)
        chord_slope = (upper - self.op.negative_slope * lower) / xp.where(crosses_zero, upper - lower, 1)
        return lower_slope, xp.where(crosses_zero, chord_slope, lower_slope)

    def compute_intercept(self, slope: Array, side: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
        """Return the intercept of the tightest valid line with `slope`, and its tangent point."""
        xp = get_namespace(lower)
        kink = xp.minimum(xp.maximum(lower, 0), upper)
        at_lower, at_kink, at_upper = (
            side * (self._compute_value(x) - slope * x) for x in (lower, kink, upper)
        )
        return side * xp.minimum(xp.minimum(at_lower, at_upper), at_kink), kink

    def _compute_value(self, x: Array) -> Array:
        """Equal to the operator's, and faster in NumPy."""
        return get_namespace(x).maximum(x, self.op.negative_slope * x)


@dataclass(frozen=True)
class StepRelaxation:
    """Horizontal lines around a step. Its derivative counts as 0, so callers must check for the jump."""

    op: Step

    def is_unstable(self, lower: Array, upper: Array) -> Array:
        return (lower < 0) & (upper >= 0)

    def bound_value(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        return self.op.compute_value(lower), self.op.compute_value(upper)

    def bound_derivative(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        return 0 * lower, 0 * upper

    def bound_error(self, magnitude: Array) -> Array:
        return 0 * magnitude

    def get_initial_slopes(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        return self.bound_derivative(lower, upper)

    def compute_intercept(self, slope: Array, side: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
        xp = get_namespace(lower)
        slope_term = xp.minimum(-side * slope * lower, -side * slope * upper)
        return self.op.compute_value(xp.where(side > 0, lower, upper)) + side * slope_term, 0 * lower


class _Segment(NamedTuple):
    """An interval between inflection points, with a table for inverting the derivative on it."""

    start: float
    end: float
    curvature_sign: int
    derivatives: Array
    points: Array


@dataclass(frozen=True)
class SmoothRelaxation:
    """Tangents and chords of a differentiable activation, for any slope."""

    op: SmoothActivation

    def is_unstable(self, lower: Array, upper: Array) -> Array:
        return lower < upper

    def bound_value(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        xp, function = get_namespace(lower), self.op.function
        minimizer = lower if self.op.minimizer is None else xp.clip(self.op.minimizer, lower, upper)
        return function(minimizer), xp.maximum(function(lower), function(upper))

    def bound_derivative(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        xp, extreme_points = get_namespace(lower), (-inf, *self.op.inflection_points, inf)
        derivatives = xp.stack([self.op.derivative(xp.clip(point, lower, upper)) for point in extreme_points])
        return derivatives.min(0), derivatives.max(0)

    def bound_error(self, magnitude: Array) -> Array:
        return LIBRARY_ULPS * (1 + (0 if self.op.is_bounded else 1) * magnitude)

    def get_initial_slopes(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        """Of the chord's slope and three tangents', choose the one whose line is tightest at the midpoint."""
        xp, midpoint = get_namespace(lower), (lower + upper) / 2
        chord = (self.op.function(upper) - self.op.function(lower)) / xp.maximum(upper - lower, 1e-30)
        tangents = map(self.op.derivative, (midpoint, (lower + midpoint) / 2, (midpoint + upper) / 2))
        candidates = xp.stack([xp.clip(chord, *self.bound_derivative(lower, upper)), *tangents])

        def select_slope(side: int) -> Array:
            tightness = side * (
                candidates * midpoint + self.compute_intercept(candidates, side, lower, upper)[0]
            )
            return xp.take_along_axis(candidates, tightness.argmax(0)[None], 0)[0]

        return select_slope(1), select_slope(-1)

    def compute_intercept(self, slope: Array, side: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
        """Minimise the gap `side * (f(x) - slope * x)` on each segment of constant curvature."""
        xp = get_namespace(lower)
        min_gap, tangent_point = inf + 0 * slope, 0 * slope
        for segment in self._segments:
            start, end = xp.clip(segment.start, lower, upper), xp.clip(segment.end, lower, upper)
            estimate = xp.clip(self._estimate_tangent_point(slope, segment), start, end)
            at_start, at_estimate, at_end = (
                side * (self.op.function(x) - slope * x) for x in (start, estimate, end)
            )
            # A convex gap lies above any tangent, so `estimate` may be rough.
            # A concave gap has its minimum at an end.
            gap_slope = side * (self.op.derivative(estimate) - slope)
            tangent_gap = at_estimate + xp.minimum(
                gap_slope * (start - estimate), gap_slope * (end - estimate)
            )
            is_convex = side * segment.curvature_sign > 0
            gap = xp.where(is_convex, tangent_gap, xp.minimum(at_start, at_end))
            point = xp.where(is_convex, estimate, xp.where(at_start < at_end, start, end))
            min_gap, tangent_point = xp.minimum(min_gap, gap), xp.where(gap < min_gap, point, tangent_point)
        return side * min_gap, tangent_point

    def _estimate_tangent_point(self, slope: Array, segment: _Segment) -> Array:
        if isinstance(self.op, PowerActivation):
            return self.op.inverse_derivative(slope)
        return get_namespace(slope).interp(slope, segment.derivatives, segment.points)

    @cached_property
    def _segments(self) -> list[_Segment]:
        segments = []
        for index, (start, end) in enumerate(pairwise((-inf, *self.op.inflection_points, inf))):
            curvature_sign = 1 if (index % 2 == 0) == self.op.starts_convex else -1
            points = np.linspace(max(start, -16), min(end, 16), 4096)[::curvature_sign]
            derivatives = np.maximum.accumulate(self.op.derivative(points))
            segments.append(_Segment(start, end, curvature_sign, derivatives, points))
        return segments


type ActivationRelaxation = PiecewiseLinearRelaxation | StepRelaxation | SmoothRelaxation


@cache
def get_relaxation(op: Op) -> ActivationRelaxation:
    match op:
        case LeakyRelu(negative_slope) if 0 <= negative_slope <= 1:
            return PiecewiseLinearRelaxation(op)
        case Step():
            return StepRelaxation(op)
        case SmoothActivation():
            return SmoothRelaxation(op)
    raise UnsupportedClaimError(f"the operator {type(op).__name__} has no relaxation")
