"""Greedy shrinking of a tuple of indices, each into a list of candidates that starts with the simplest."""

from collections.abc import Callable, Container, Iterable
from functools import cache
from itertools import combinations

type Indices = tuple[int, ...]


def shrink_indices(count: int, limit: int, predicate: Callable[[Indices], bool]) -> Indices:
    """Return a tuple of `count` indices below `limit` that satisfies `predicate`, and is locally minimal.

    No index of the result can be lowered, alone or together with all that equal it, and no two equal
    indices can become 0. `predicate` must hold when every index is `limit - 1`.
    """
    predicate = cache(predicate)
    indices: Indices = (limit - 1,) * count

    def replace_indices(positions: Container[int], values: Iterable[int]) -> Indices:
        """Return `indices` with the first of `values` at `positions` that satisfies `predicate`, if any."""
        candidates = (
            tuple(value if position in positions else index for position, index in enumerate(indices))
            for value in values
        )
        return next(filter(predicate, candidates), indices)

    previous = None
    while indices != previous:
        previous = indices
        for value in dict.fromkeys(indices):
            positions = [position for position, index in enumerate(indices) if index == value]
            indices = replace_indices(positions, range(value))
        for position in range(count):
            indices = replace_indices([position], range(indices[position]))
        for first, second in combinations(range(count), 2):
            if indices[first] == indices[second] > 0:
                indices = replace_indices((first, second), [0])
    return indices
