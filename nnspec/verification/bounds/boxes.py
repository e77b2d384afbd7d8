"""Axis-aligned boxes of inputs, and the domain that they lie in."""

from dataclasses import astuple, dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnspec.ir.arrays import get_namespace

FloatArray = NDArray[np.float64]
BoolArray = NDArray[np.bool_]
IndexArray = NDArray[np.intp]


class Boxes(NamedTuple):
    """Closed boxes with corners `[boxes, dimensions]`. A box is empty if any `lower` exceeds its `upper`."""

    lower: FloatArray
    upper: FloatArray

    @classmethod
    def concatenate(cls, batches: list[Boxes]) -> Boxes:
        return cls(*map(np.vstack, zip(*batches, strict=True)))

    @property
    def is_nonempty(self) -> BoolArray:
        return ~(self.lower > self.upper).any(axis=1)

    @property
    def center(self) -> FloatArray:
        return self.lower / 2 + self.upper / 2

    @property
    def widths(self) -> FloatArray:
        return self.upper - self.lower

    def take(self, indices: BoolArray | IndexArray | slice | list[int]) -> Boxes:
        return Boxes(self.lower[indices], self.upper[indices])

    def apply_mask(self, mask: BoolArray) -> Boxes:
        """Return the same number of boxes, with an empty one wherever `mask` `[boxes]` is false."""
        xp, mask = get_namespace(self.lower), mask[:, None]
        return Boxes(xp.where(mask, self.lower, np.inf), xp.where(mask, self.upper, -np.inf))


@dataclass(frozen=True)
class InputDomain:
    """The values of each input dimension, as arrays `[dimensions]`. A class is represented by its index."""

    missing_sentinel: FloatArray
    """The coordinate of a missing value, below `lower`. It equals `lower` if no value can be missing."""
    lower: FloatArray
    upper: FloatArray
    is_integer: BoolArray

    @classmethod
    def from_bounds(cls, lower: FloatArray, upper: FloatArray) -> InputDomain:
        """Return a continuous domain without missing values."""
        return cls(lower, lower, upper, np.zeros(len(lower), bool))

    @property
    def allows_missing(self) -> BoolArray:
        return self.missing_sentinel < self.lower

    @property
    def root_box(self) -> Boxes:
        """The one box that contains the domain."""
        return self.tighten_boxes(Boxes(self.missing_sentinel[None], self.upper[None]))

    def take(self, dimensions: IndexArray) -> InputDomain:
        return InputDomain(*(array[dimensions] for array in astuple(self)))

    def concatenate(self, other: InputDomain) -> InputDomain:
        return InputDomain(*map(np.concatenate, zip(astuple(self), astuple(other), strict=True)))

    def tighten_boxes(self, boxes: Boxes) -> Boxes:
        """Move each face of `boxes` inwards to the nearest valid coordinate."""
        xp, (lower, upper) = get_namespace(boxes.lower), boxes
        lower = xp.where(lower > self.missing_sentinel, xp.maximum(lower, self.lower), lower)
        upper = xp.where(upper < self.lower, xp.minimum(upper, self.missing_sentinel), upper)
        return Boxes(
            xp.where(self.is_integer, xp.ceil(lower), lower),
            xp.where(self.is_integer, xp.floor(upper), upper),
        )

    def project_points(self, points: FloatArray) -> FloatArray:
        """Return the valid coordinates nearest to `points`, which must lie in `root_box`."""
        is_near_sentinel = points < (self.missing_sentinel + self.lower) / 2
        points = np.where(is_near_sentinel, self.missing_sentinel, np.maximum(points, self.lower))
        return np.where(self.is_integer, np.round(points), points)

    def bisect_boxes(self, boxes: Boxes, dimensions: IndexArray) -> Boxes:
        """Split each box along its entry of `dimensions`. Return all lower halves, then all upper halves.

        A box that includes a missing value is split between the sentinel and the present values.
        """
        xp, is_split = get_namespace(boxes.lower), dimensions[:, None] == np.arange(len(self.lower))
        split = xp.where(boxes.lower < self.lower, self.missing_sentinel, boxes.center)
        is_discrete = self.is_integer | (split < self.lower)
        next_value = xp.where(is_discrete, xp.nextafter(split, np.inf), split)
        lower = xp.vstack([boxes.lower, xp.where(is_split, next_value, boxes.lower)])
        upper = xp.vstack([xp.where(is_split, split, boxes.upper), boxes.upper])
        return self.tighten_boxes(Boxes(lower, upper))

    def measure_widths(self, boxes: Boxes) -> FloatArray:
        """Return the measure `[boxes, dimensions]` of each side. For integers it is the number of values."""
        present = np.maximum(boxes.upper - np.maximum(boxes.lower, self.lower) + self.is_integer, 0)
        return np.asarray(present + (boxes.lower < self.lower) * (self.lower - self.missing_sentinel))
