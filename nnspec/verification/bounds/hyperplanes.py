"""Linear lower bounds on the rows of a specification, and domain clipping with them.

A *row* is a linear function of the network's logits and inputs. A violation requires some rows to be at most
zero, so the region of a box in which a lower bound on such a row is positive can be clipped off.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from nnspec.ir.arrays import get_namespace
from nnspec.verification.bounds.boxes import Boxes, FloatArray
from nnspec.verification.bounds.crown import NodeBounds

FLOAT64_TOLERANCE = 2.0**-44
"""The relative error allowed to a short float64 calculation: 512 unit roundoffs."""

ROW_UNDERFLOW_ERROR = 1e-250
"""Covers a row's terms with subnormal factors, which have no relative precision and which XLA flushes."""

WEIGHT_ITERATIONS = 3
MAX_LINE_SEARCH_STEPS = 32


class LinearSpecification(NamedTuple):
    """The rows' coefficients `[rows, logits]` and `[rows, dimensions]`, and their constants `[rows]`."""

    logits: FloatArray
    inputs: FloatArray
    constant: FloatArray


class LowerBoundHyperplane(NamedTuple):
    """For each of `boxes`, the lower bound `minimum + slopes @ (x - corner)`, with `corner` its minimiser."""

    boxes: Boxes
    minimum: FloatArray
    """`[boxes]`"""
    slopes: FloatArray
    """`[boxes, dimensions]`"""

    def clip_domain(self, inner: Boxes) -> Boxes:
        """Return the bounding box of the region of each `inner` box in which the hyperplane is not positive.

        Each `inner` box lies within the corresponding one of `boxes`. Rounding only enlarges the result.
        """
        xp, slopes, is_increasing = get_namespace(self.slopes), self.slopes, self.slopes > 0
        corner = xp.where(is_increasing, inner.lower, inner.upper)
        increase = (slopes * (corner - xp.where(is_increasing, *self.boxes))).sum(1)
        slack = -self.minimum - increase * (1 - FLOAT64_TOLERANCE * slopes.shape[1])
        # Moving from `corner` along one dimension, the hyperplane reaches zero at `root`.
        distance = slack[:, None] / slopes * (1 + FLOAT64_TOLERANCE)
        root = corner + distance + xp.sign(slopes) * FLOAT64_TOLERANCE * abs(corner)
        lower = xp.where(slopes < 0, xp.fmax(inner.lower, root), inner.lower)
        upper = xp.where(is_increasing, xp.fmin(inner.upper, root), inner.upper)
        return Boxes(lower, upper).apply_mask(~(slack < 0))


@dataclass(frozen=True)
class BoxBounds:
    """The result of bounding a batch of boxes: a hyperplane below each row, and bounds on each layer."""

    boxes: Boxes
    lower: FloatArray
    """The minimum of each hyperplane, `[boxes, rows]`."""
    slopes: FloatArray
    """`[boxes, rows, dimensions]`"""
    branching_scores: FloatArray
    """The estimated gain from bisecting each dimension, `[boxes, rows, dimensions]`."""
    layers: list[NodeBounds]
    """Bounds on each activation's argument, and then on the logits."""
    cache: dict[object, Any] = field(default_factory=dict)
    """Results that constraints have derived from these bounds."""

    def get_hyperplane(self, row: int) -> LowerBoundHyperplane:
        return LowerBoundHyperplane(self.boxes, self.lower[:, row], self.slopes[:, row])

    def optimize_weights(self, rows: list[int], inner: Boxes) -> FloatArray:
        """Return convex weights `[boxes, rows]` for the hyperplanes that give a high minimum over `inner`."""
        xp, slopes = get_namespace(self.slopes), self.slopes[:, rows]
        corners = xp.where(slopes > 0, self.boxes.lower[:, None], self.boxes.upper[:, None])
        center_values = self.lower[:, rows] + (slopes * (inner.center[:, None] - corners)).sum(-1)
        return _maximize_minimum(center_values, slopes * inner.widths[:, None] / 2)

    def combine_hyperplanes(self, rows: list[int], inner: Boxes) -> LowerBoundHyperplane:
        """Return a convex combination of the hyperplanes of `rows`, optimised for the `inner` boxes.

        It is not positive wherever none of `rows` is, and it can exclude a box that no single row excludes.
        """
        minima, slopes, widths = self.lower[:, rows], self.slopes[:, rows], self.boxes.widths
        ranges = (abs(slopes) * widths[:, None]).sum(-1)
        weights = self.optimize_weights(rows, inner)
        combined = (weights[..., None] * slopes).sum(1)
        # Slopes that cancel raise the minimum by half of the range that they remove.
        cancelled_range = (weights * ranges).sum(1) - (abs(combined) * widths).sum(1)
        error = FLOAT64_TOLERANCE * (len(rows) + widths.shape[1]) * (weights * (abs(minima) + ranges)).sum(1)
        minimum = (weights * minima).sum(1) + cancelled_range / 2 - error
        return LowerBoundHyperplane(self.boxes, minimum, combined)


def _maximize_minimum(constants: FloatArray, coefficients: FloatArray) -> FloatArray:
    """Maximise the minimum of a convex combination of affine functions over the cube `[-1, 1]^dimensions`.

    This is Frank-Wolfe: each iteration moves towards the function that is largest at the current minimiser,
    with a line search over the step sizes at which a combined coefficient changes sign.

    Args:
        constants: `[boxes, rows]`.
        coefficients: `[boxes, rows, dimensions]`.

    Returns:
        The weights `[boxes, rows]`.
    """
    xp = get_namespace(constants)
    box_indices, vertices = xp.arange(len(constants)), xp.eye(constants.shape[1])
    weights = vertices[(constants - abs(coefficients).sum(-1)).argmax(1)]
    for _ in range(WEIGHT_ITERATIONS if len(vertices) > 1 else 0):
        constant, slopes = (weights * constants).sum(1), (weights[..., None] * coefficients).sum(1)
        signs = xp.where(abs(slopes) > FLOAT64_TOLERANCE * abs(coefficients).max(1), xp.sign(slopes), 0)
        target = (constants - (coefficients * signs[:, None]).sum(-1)).argmax(1)
        direction = coefficients[box_indices, target] - slopes
        steps = xp.hstack([xp.clip(xp.nan_to_num(-slopes / direction), 0, 1), xp.ones((len(target), 1))])
        steps = xp.sort(steps)[:, ::-1][:, :: 1 + steps.shape[1] // MAX_LINE_SEARCH_STEPS]
        radii = abs(slopes[:, None] + steps[..., None] * direction[:, None]).sum(-1)
        minima = steps * (constants[box_indices, target] - constant)[:, None] - radii
        step = steps[box_indices, minima.argmax(1), None]
        weights = (1 - step) * weights + step * vertices[target]
    return cast(FloatArray, weights)
