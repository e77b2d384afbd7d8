"""A query for networks that were trained on interval bounds, which are then tighter than CROWN's."""

from dataclasses import dataclass, field, fields, replace

import numpy as np

from nnspec.verification.bounds.boxes import BoolArray, Boxes
from nnspec.verification.bounds.crown import ParentBounds
from nnspec.verification.bounds.hyperplanes import FLOAT64_TOLERANCE, BoxBounds
from nnspec.verification.bounds.intervals import compute_magnitude, minimize_rows
from nnspec.verification.budget import CostBudget
from nnspec.verification.constraints.query import VerificationQuery

NETWORK_SCORE_FACTOR = 1 / 64
"""Other dimensions are split once those of `split_mask` are narrower than this fraction of the domain."""


@dataclass(frozen=True)
class IntervalQuery(VerificationQuery):
    """Bounds each row by CROWN or by intervals on the logits, whichever has the higher minimum."""

    split_mask: BoolArray = field(kw_only=True)
    """The dimensions `[dimensions]` that are split first."""

    @classmethod
    def from_query(cls, query: VerificationQuery, split_mask: BoolArray) -> IntervalQuery:
        return cls(**{key.name: getattr(query, key.name) for key in fields(query)}, split_mask=split_mask)

    def bound_boxes(
        self,
        boxes: Boxes,
        budget: CostBudget,
        parent_bounds: ParentBounds | None = None,
        sparse: bool = False,
    ) -> BoxBounds:
        bounds, rows = super().bound_boxes(boxes, budget, parent_bounds, sparse), self.specification
        logits = bounds.layers[-1]
        lower, upper = np.hstack([logits.lower, boxes.lower]), np.hstack([logits.upper, boxes.upper])
        coefficients = np.hstack([rows.logits, rows.inputs])
        minima = minimize_rows(coefficients, lower, upper) + rows.constant
        magnitudes = compute_magnitude(lower, upper) @ abs(coefficients).T + abs(rows.constant)
        minima -= FLOAT64_TOLERANCE * coefficients.shape[1] * magnitudes
        is_tighter = minima > bounds.lower
        root_widths, scores = self.domain.root_box.widths, bounds.branching_scores
        relative_widths = boxes.widths / np.where(root_widths > 0, root_widths, 1)
        network_scores = NETWORK_SCORE_FACTOR * scores / (scores.max(-1, keepdims=True) + 1e-300)
        return replace(
            bounds,
            lower=np.where(is_tighter, minima, bounds.lower),
            slopes=np.where(is_tighter[..., None], rows.inputs, bounds.slopes),
            branching_scores=network_scores + (self.split_mask * relative_widths)[:, None],
        )
