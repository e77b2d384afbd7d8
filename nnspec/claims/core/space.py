"""A search space as a box. Numbers, classes, texts and weights are all dimensions of one point."""

import math
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Points = NDArray[np.float64]
"""`[cases, dimensions]`, with NaN for a missing value."""
type Mask = NDArray[np.bool_]

MIN_MAGNITUDE = 1e-30
"""Smaller values are quantized to zero, because the CPU flushes float32 subnormals."""


@dataclass(frozen=True, eq=False)
class Space:
    """Each field is `[dimensions]`. A dimension with `lower > upper` can hold only a missing value."""

    lower: Points
    upper: Points
    step: Points
    """The spacing of a discrete dimension's values, counted from `lower`; 0 for a continuous dimension."""
    origin: Points
    """The offset that is subtracted from a value before it is cast to float32."""
    allows_missing: Mask
    is_ordered: Mask
    """True for a numeric dimension, and false for the index of a class or a text."""

    @classmethod
    def from_bounds(
        cls,
        size: int,
        lower: Any,
        upper: Any,
        step: Any = 0,
        origin: Any = 0,
        allows_missing: Any = False,
        is_ordered: Any = True,
    ) -> Space:
        """Build a space of `size` dimensions. Each other argument is a scalar or has the shape `[size]`."""
        numbers = [np.full(size, value, float) for value in (lower, upper, step, origin)]
        masks = [np.full(size, value, bool) for value in (allows_missing, is_ordered)]
        return cls(*numbers, *masks)

    @classmethod
    def concatenate(cls, *spaces: Space) -> Space:
        return cls(*(np.concatenate([vars(space)[field.name] for space in spaces]) for field in fields(cls)))

    def __getitem__(self, index: Any) -> Space:
        return Space(*(getattr(self, field.name)[index].copy() for field in fields(self)))

    def __len__(self) -> int:
        return len(self.lower)

    @cached_property
    def width(self) -> Points:
        return np.maximum(self.upper - self.lower, 0)

    @cached_property
    def value_counts(self) -> Points:
        """The number of values of each dimension, excluding the missing value; infinite if continuous."""
        discrete_counts = np.floor(self.width / np.where(self.step > 0, self.step, 1) + 0.5) + 1
        is_continuous = (self.step == 0) & (self.width > 0)
        return np.select([self.lower > self.upper, is_continuous], [0, np.inf], discrete_counts)

    @cached_property
    def point_count(self) -> float:
        counts = (self.value_counts + self.allows_missing).tolist()
        return math.prod(counts) if all(counts) else 0

    @cached_property
    def is_movable(self) -> Mask:
        """The dimensions along which local search can take a step."""
        return self.is_ordered & (self.width > 0)

    @cached_property
    def step_scale(self) -> Points:
        """The largest local-search step along each dimension."""
        return np.where(self.is_movable, self.width, 0)

    def enumerate_points(self, start: int, stop: int) -> Points:
        """Return the points `start` to `stop` of a finite space, with the last dimension varying fastest."""
        quotients, indices = np.arange(start, stop), np.empty((len(self), stop - start))
        for dimension in reversed(range(len(self))):
            radix = int(self.value_counts[dimension] + self.allows_missing[dimension])
            quotients, indices[dimension] = np.divmod(quotients, radix)
        points = np.minimum(self.lower + indices.T * self.step, self.upper)
        return np.where(self.value_counts > indices.T, points, np.nan)

    def project_points(self, points: Points) -> Points:
        """Return the nearest points of the space."""
        is_discrete = self.step > 0
        if is_discrete.any():
            step = np.where(is_discrete, self.step, 1)
            start = np.where(np.isfinite(self.lower), self.lower, 0)
            points = np.where(is_discrete, start + np.rint((points - start) / step) * step, points)
        points = np.clip(points, self.lower, self.upper)
        points[..., self.value_counts == 0] = np.nan
        return points

    def get_neighborhood_bounds(self, centers: Points, radii: Points) -> tuple[Points, Points]:
        """Return the box of `radii` `[dimensions]` at each center, within the hull of it and the space."""
        lower = np.maximum(centers - radii, np.minimum(self.lower, centers))
        return lower, np.minimum(centers + radii, np.maximum(self.upper, centers))

    def quantize_points(self, points: Points) -> Points:
        """Round to float32 and project, so that the claim and the network read the same values."""
        with np.errstate(over="ignore"):
            rounded = (points - self.origin).astype(np.float32)
        rounded[abs(rounded) < MIN_MAGNITUDE] = 0
        return self.project_points(rounded + self.origin)
