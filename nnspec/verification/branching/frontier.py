"""The priority queues of the boxes that input splitting has yet to bound."""

import heapq
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np

from nnspec.verification.bounds.boxes import Boxes, FloatArray
from nnspec.verification.bounds.crown import ParentBounds
from nnspec.verification.constraints.query import VerificationQuery

GROUPS_PER_BATCH = 8

MAX_BEST_FIRST_ELEMENTS = 30_000_000
"""While the queues hold more array elements than this, the search is depth-first, which bounds memory."""


class BoxGroup(NamedTuple):
    priority: float
    sequence_number: int
    """It counts down, so that the newest group wins a tie."""
    boxes: Boxes
    parent_bounds: ParentBounds


class Frontier:
    """Two heaps of groups of boxes, for the dense and the sparse kernel. The smallest margin pops first."""

    def __init__(self, query: VerificationQuery, root: Boxes) -> None:
        self._query, self._sequence_numbers, self._box_count = query, count(-1, -1), 1
        self._queues: tuple[list[BoxGroup], list[BoxGroup]] = ([BoxGroup(0, 0, root, [])], [])

    def __len__(self) -> int:
        return self._box_count

    def __iter__(self) -> Iterator[Boxes]:
        return (group.boxes for queue in self._queues for group in queue)

    def push_boxes(self, boxes: Boxes, parent_bounds: ParentBounds, margins: FloatArray) -> None:
        """Queue the non-empty `boxes`, whose distances from a violation are estimated by `margins`."""
        is_sparse = self._query.is_sparse(parent_bounds) if parent_bounds else np.zeros(len(margins), bool)
        elements_per_box = 2 * sum(lower.shape[1] for lower, _ in (boxes, *parent_bounds))
        order = np.argsort(margins, kind="stable")
        for sparse in (False, True):
            selected = order[(boxes.is_nonempty & (is_sparse == sparse))[order]]
            group_size = max(1, self._query.get_batch_size(sparse) // GROUPS_PER_BATCH)
            for start in range(0, len(selected), group_size):
                indices = selected[start : start + group_size]
                is_best_first = self._box_count * elements_per_box < MAX_BEST_FIRST_ELEMENTS
                group = BoxGroup(
                    margins[indices[0]] if is_best_first else -np.inf,
                    next(self._sequence_numbers),
                    boxes.take(indices),
                    [(lower[indices], upper[indices]) for lower, upper in parent_bounds],
                )
                heapq.heappush(self._queues[sparse], group)
                self._box_count += len(indices)

    def pop_batch(self) -> tuple[Boxes, ParentBounds, bool]:
        """Return the next boxes, their parent bounds, and whether they are for the sparse kernel."""
        dense_queue, sparse_queue = self._queues
        # The sparse kernel is cheap only on a full batch.
        sparse = not dense_queue or len(sparse_queue) >= 2 * GROUPS_PER_BATCH
        queue, capacity, groups = self._queues[sparse], self._query.get_batch_size(sparse), []
        while queue and len(queue[0].boxes.lower) <= capacity:
            groups.append(heapq.heappop(queue))
            capacity -= len(groups[-1].boxes.lower)
        boxes = Boxes.concatenate([group.boxes for group in groups])
        self._box_count -= len(boxes.lower)
        parent_bounds = [
            (np.vstack([lower for lower, _ in layer]), np.vstack([upper for _, upper in layer]))
            for layer in zip(*(group.parent_bounds for group in groups), strict=True)
        ]
        return boxes, parent_bounds, sparse
