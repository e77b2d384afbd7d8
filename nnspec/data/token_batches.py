"""Ragged arrays of token ids on the host, and padded batches of them for the device."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnspec.data.padding import get_padded_size


class TokenBatch(NamedTuple):
    """The concatenated tokens of a batch, as arrays `[..., tokens]`. Cost is linear in their count."""

    ids: Any
    slots: Any
    """The segment that a token is pooled into: its row, or `row * length + position` for `concat`.
    Padding is -1."""
    weights: Any
    """The weight of a token's embedding in its segment's sum."""
    lengths: Any
    """The token count of each row, `[..., rows]`."""


@dataclass(frozen=True)
class TokenizedTexts:
    """A ragged array of tokens: row `i` is `ids[starts[i] : starts[i] + counts[i]]`."""

    ids: NDArray[np.int32]
    weights: NDArray[np.float32]
    positions: NDArray[np.int32]
    """The position of each token's word in its row. It is empty if `slots_per_row` is 1."""
    starts: NDArray[np.int64]
    counts: NDArray[np.int64]
    slots_per_row: int
    """The text length for `concat` pooling, else 1."""

    def __getitem__(self, rows: NDArray[np.integer[Any]]) -> TokenizedTexts:
        return replace(self, starts=self.starts[rows], counts=self.counts[rows])

    def estimate_capacity(self, batch_size: int) -> int:
        """Return a token count that almost no random batch exceeds, so that one compilation serves all."""
        four_sigma_count = self.counts.mean() * batch_size + 4 * self.counts.std() * batch_size**0.5
        return int(min(four_sigma_count + self.counts.max(), self.counts.max() * batch_size))

    def take_batch(self, indices: NDArray[np.integer[Any]], min_capacity: int = 0) -> TokenBatch:
        """Gather the tokens of the rows at `indices` `[..., batch]`, where -1 is a padding row."""
        batches = indices.reshape(-1, indices.shape[-1])
        counts = np.where(batches < 0, 0, self.counts[batches])
        shape = len(batches), get_padded_size(max(min_capacity, int(counts.sum(axis=1).max())))
        ids, slots, weights = (
            np.zeros(shape, np.int32),
            np.full(shape, -1, np.int32),
            np.zeros(shape, np.float32),
        )
        first_slots = np.arange(batches.shape[1]) * self.slots_per_row
        for batch_index in np.flatnonzero(counts.any(axis=1)):
            lengths, rows = counts[batch_index], batches[batch_index]
            ends = np.cumsum(lengths)
            sources = np.repeat(self.starts[rows] + lengths - ends, lengths) + np.arange(ends[-1])
            destination = (batch_index, slice(len(sources)))
            ids[destination], weights[destination] = self.ids[sources], self.weights[sources]
            slots[destination] = np.repeat(first_slots, lengths)
            if self.slots_per_row > 1:
                slots[destination] += self.positions[sources]
        arrays = ids, slots, weights, counts.astype(np.int32)
        return TokenBatch(*(array.reshape(*indices.shape[:-1], -1) for array in arrays))
