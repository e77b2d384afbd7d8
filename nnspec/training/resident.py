"""Training rows that stay on an accelerator. The host sends only the indices of each chunk's rows."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from nnspec.data.core.classes import UNSEEN
from nnspec.data.encoding import Examples, IndexArray, InputBatch
from nnspec.training.batches import Batch, BatchLoader

MAX_MEMORY_FRACTION = 0.4


def fits_on_device(loader: BatchLoader, device: Any) -> bool:
    """Return whether all training rows are in host memory, and leave most of the device's memory free."""
    if len(loader.shards) > 1:
        return False
    byte_count = sum(array.nbytes for array in jax.tree.leaves(_get_arrays(loader.shards[0].load())))
    return bool(byte_count <= MAX_MEMORY_FRACTION * (device.memory_stats() or {}).get("bytes_limit", np.inf))


class ResidentExamples:
    def __init__(self, loader: BatchLoader, device: Any) -> None:
        self._device, self._arrays = device, jax.device_put(_get_arrays(loader.shards[0].load()), device)

    def gather_batches(
        self,
        examples: Examples,
        indices: IndexArray,
        capacities: Mapping[str, int],
        is_unseen: NDArray[np.bool_] | None,
    ) -> Batch:
        """As `batches.gather_batches`. Texts have no fixed size, so the host still gathers their tokens."""
        batch = _gather_rows(self._arrays, *jax.device_put((np.int32(indices), is_unseen), self._device))
        tokens = {
            name: texts.take_batch(indices, capacities[name]) for name, texts in examples.inputs.texts.items()
        }
        return Batch(batch.inputs._replace(tokens=tokens), batch.targets, batch.row_mask)


def _get_arrays(examples: Examples) -> Any:
    return examples.inputs.numbers, examples.inputs.codes, examples.targets


@jax.jit
def _gather_rows(arrays: Any, indices: jax.Array, is_unseen: jax.Array | None) -> Batch:
    numbers, codes, targets = jax.tree.map(lambda array: array[indices], arrays)
    codes = codes if is_unseen is None else jnp.where(is_unseen, UNSEEN, codes)
    return Batch(InputBatch(numbers, codes, {}), targets, indices >= 0)
