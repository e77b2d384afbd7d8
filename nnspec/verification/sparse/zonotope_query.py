"""A query on a network with sparse layers, whose boxes are bounded by zonotopes instead of CROWN."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nnspec.verification.bounds.boxes import Boxes
from nnspec.verification.bounds.crown import ParentBounds
from nnspec.verification.bounds.hyperplanes import BoxBounds
from nnspec.verification.bounds.network import ELEMENT_COST
from nnspec.verification.budget import CALL_COST, CostBudget
from nnspec.verification.constraints.query import VerificationQuery
from nnspec.verification.sparse.relu_system import ReluSystem, build_relu_system
from nnspec.verification.sparse.zonotopes import Zonotopes

MAX_BATCH_ELEMENTS, MAX_BATCH_SIZE = 400_000, 256

PASS_COUNT = 20
"""How often each element of a zonotope is handled."""


@dataclass(frozen=True)
class ZonotopeQuery(VerificationQuery):
    """Its violation must be linear, since its bounds cover the rows but not the layers."""

    def get_batch_size(self, sparse: bool = False) -> int:
        elements_per_box = self._system.rows.shape[1] * (1 + len(self.domain.lower))
        return int(np.clip(MAX_BATCH_ELEMENTS // elements_per_box, 1, MAX_BATCH_SIZE))

    def bound_boxes(
        self,
        boxes: Boxes,
        budget: CostBudget,
        parent_bounds: ParentBounds | None = None,
        sparse: bool = False,
    ) -> BoxBounds:
        zonotopes = Zonotopes(self._system, boxes)
        budget.spent += CALL_COST * len(self._system.layers)
        budget.spent += PASS_COUNT * ELEMENT_COST * zonotopes.element_count
        return zonotopes.bound_rows()

    @cached_property
    def _system(self) -> ReluSystem:
        return build_relu_system(self.network, self.specification, self.domain.root_box)
