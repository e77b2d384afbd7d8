"""Choosing the input dimension along which to bisect each box. The code runs on NumPy and under `jax.jit`."""

from typing import cast

from nnspec.ir.arrays import get_namespace
from nnspec.verification.bounds.boxes import BoolArray, Boxes, FloatArray, IndexArray
from nnspec.verification.constraints.query import VerificationQuery

MIN_RELATIVE_WIDTH = 2.0**-30
"""No side is split below this fraction of the root's. Rounding error, not width, keeps such a box open."""

MIN_ASPECT_RATIO = 2.0**-14
"""A side is not split if it is this much narrower than another side with a positive branching score."""


class InputBranching:
    def __init__(self, query: VerificationQuery, root: Boxes) -> None:
        self._root, self._is_integer = root, query.domain.is_integer
        self._has_input_rows = not query.constraint_cost and not query.specification.logits.any(1).all()
        """Whether the violation is linear, and has a row that reads no logit."""

    def is_divisible(self, boxes: Boxes) -> BoolArray:
        """Return which sides `[boxes, dimensions]` can be bisected."""
        widths = boxes.widths / self._root.widths
        is_wide = (widths > MIN_RELATIVE_WIDTH) | (self._is_integer & (widths > 0))
        return is_wide & (boxes.lower < boxes.center) & (boxes.center < boxes.upper)

    def select_dimensions(self, boxes: Boxes, clipped: Boxes, scores: FloatArray) -> IndexArray:
        """Return each clipped box's divisible dimension with the best score, or else its widest, or else -1.

        `scores` `[boxes, dimensions]` are those of `boxes`, before clipping.
        """
        xp, scores = get_namespace(scores), scores * clipped.widths / boxes.widths
        widths, is_divisible = clipped.widths / self._root.widths, self.is_divisible(clipped)
        scores = xp.where(is_divisible & xp.isfinite(scores), scores, 0)
        if self._has_input_rows:
            # A constraint among inputs scores its dimensions in every box that it crosses, however narrow.
            scores = scores * xp.where(is_divisible, widths, 0)
        max_width = xp.where(scores > 0, widths, 0).max(1, keepdims=True)
        scores = xp.where(widths > MIN_ASPECT_RATIO * max_width, scores, 0)
        scores = scores / (scores.max(1, keepdims=True) + 1e-300) + 1e-3 * widths
        best = xp.where(is_divisible, scores, -1).argmax(1)
        return cast(IndexArray, xp.where(is_divisible.any(1), best, -1))
