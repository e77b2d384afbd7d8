"""The property of a `robust` claim: an output is stable on the L∞ neighborhood of a fixed row."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nnspec.claims.core.evaluation import BatchEvaluator
from nnspec.claims.core.relational import RelationalProperty
from nnspec.claims.core.space import Mask, Points
from nnspec.spec.schema.claims import Robust


@dataclass(frozen=True, eq=False)
class RobustnessProperty(RelationalProperty):
    """The first row is a fixed center. The second row's numeric inputs lie within `radii` of it."""

    @property
    def claim(self) -> Robust:
        assert isinstance(self.parsed_claim.claim, Robust)
        return self.parsed_claim.claim

    @cached_property
    def radii(self) -> Points:
        return self.domain.get_radii(self.claim.robust)

    @cached_property
    def changed_indices(self) -> np.typing.NDArray[np.intp]:
        return np.flatnonzero(self.radii)

    @cached_property
    def fixed_mask(self) -> Mask:
        return np.asarray(np.arange(len(self.space)) < len(self.domain.space))

    @cached_property
    def step_scale(self) -> Points:
        return np.asarray(np.where(self.fixed_mask, 0.0, 2 * self.radii[self.source_dimensions]))

    def get_corners(self, centers: Points) -> tuple[Points, Points]:
        """Return the lower and upper corners `[rows, dimensions]` of the neighborhoods of `centers`."""
        return self.domain.space.get_neighborhood_bounds(centers, self.radii)

    def quantize_points(self, points: Points) -> Points:
        space, centers = self.space[self.second_row_slice], points[:, self.changed_indices]
        corners = space.get_neighborhood_bounds(centers, self.radii[self.changed_indices])
        values = np.clip(points[:, self.second_row_slice], *corners)
        if space.step.any():
            values = np.where(space.step > 0, centers + np.trunc(np.round(values - centers, 6)), values)
        return np.concatenate([points[:, : len(self.domain.space)], values], axis=1)

    def is_valid(self, evaluators: list[BatchEvaluator]) -> Mask:
        points = np.concatenate([evaluators[0].points, evaluators[1].points[:, self.changed_indices]], axis=1)
        is_near = np.isclose(self.quantize_points(points), points, rtol=1e-12, atol=0, equal_nan=True)
        return np.asarray(super().is_valid(evaluators) & is_near.all(axis=1))

    def get_shrink_target(self, point: Points) -> Points:
        return np.asarray(point[self.source_dimensions])

    def find_violations(self, points: Points) -> Mask:
        """Return which `points` violate the claim both in the forward pass of `predict` and in float64."""
        evaluators = self.build_evaluators(points)
        is_violated = self.is_valid(evaluators) & (self._compute_slack(evaluators) < 0).any(axis=1)
        if is_violated.any():
            float64_slack = self._compute_float64_slack(self.build_evaluators(points[is_violated]))
            is_violated[is_violated] = (float64_slack < 0).any(axis=1)
        return np.asarray(is_violated)
