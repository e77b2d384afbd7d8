"""The host's input pipeline: encoded rows to fixed-shape chunks of minibatches.

- A *shard* is a set of training rows that are in memory together. There is one, unless the data is streamed.
- A *chunk* is the input of one call of the compiled loop: batches `[batches_per_chunk, batch_size]`, and the
  *step ranges* to train on them. It holds part of an epoch or, for small data, several whole epochs.
  Chunks are padded and masked, so their shape, and with it the compilation, is independent of the row count.
- A *lane* is a residue class of row indices. It is the unit by which processes partition the rows.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnspec.data.core.classes import UNSEEN
from nnspec.data.encoding import Examples, IndexArray, InputBatch
from nnspec.data.padding import get_padded_size
from nnspec.data.training_config import TrainingConfig

MAX_BATCHES_PER_CHUNK = 512
BYTES_PER_TOKEN = 12
FORWARD_PASSES_PER_STEP = 3
"""The approximate cost of a training step, including its backward pass."""
VALIDATION_BATCH_SIZE = 256
MAX_LANE_COUNT = 240
"""Highly composite, so that most process counts divide it."""


class ChunkLimits(NamedTuple):
    max_bytes: int
    max_multiply_adds: float
    """A chunk trains in at most about a second, so that progress and signals are handled promptly."""


CPU_LIMITS = ChunkLimits(4_000_000, 2e10)
"""A chunk fits in the CPU cache."""
CPU_CONVOLUTION_LIMITS = CPU_LIMITS._replace(max_multiply_adds=1e11)
"""Winograd's method skips most of the multiply-adds, and each chunk allocates the feature maps anew."""
ACCELERATOR_LIMITS = ChunkLimits(256_000_000, 4e12)


class Batch(NamedTuple):
    inputs: InputBatch
    targets: dict[str, Any]
    row_mask: Any
    """False for padding rows."""


class StepRanges(NamedTuple):
    """Arrays `[ranges]`. Each range trains on the chunk's batches `start:stop`; an unused range is empty."""

    start: Any
    stop: Any
    is_epoch_end: Any

    def split_ranges(self) -> list[StepRanges]:
        """Return a copy for each used range, in which all other ranges are unused."""
        masks = np.eye(len(self.stop), dtype=bool)[self.stop > self.start]
        return [StepRanges(*(array * mask for array in self)) for mask in masks]


class Chunk(NamedTuple):
    batches: Batch
    """With the leading axes `[batches_per_chunk, batch_size]`."""
    step_ranges: StepRanges


class Shard(NamedTuple):
    row_count: int
    """Over all processes."""
    load: Callable[[], Examples]
    """Returns this process's rows."""


class RowPartition(NamedTuple):
    """Assigns rows to processes such that the batches are the same for every process count.

    Row `i` of a shard is in lane `i % lane_count`. Rows are shuffled only within their lane, and every batch
    takes equally many rows from each lane. A process holds a contiguous range of lanes, so it can build its
    own slice of every batch without the other processes' rows.
    """

    lane_count: int
    process_index: int = 0
    process_count: int = 1

    @property
    def local_lanes(self) -> range:
        lanes_per_process = self.lane_count // self.process_count
        return range(self.process_index * lanes_per_process, (self.process_index + 1) * lanes_per_process)

    def is_local(self, row_indices: IndexArray) -> NDArray[np.bool_]:
        return np.asarray(row_indices % self.lane_count // len(self.local_lanes) == self.process_index)

    def build_batch_indices(
        self, row_count: int, batch_size: int, epoch_count: int, rng: np.random.Generator | None
    ) -> IndexArray:
        """Return this process's slice of each batch of a shard, shuffled in each epoch if there is an `rng`.

        Returns:
            Indices into this process's rows, `[epoch_count * steps, batch_size / process_count]`, with -1
            for padding.
        """
        step_count, lanes = math.ceil(row_count / batch_size), self.local_lanes
        lane_rows = _index_lane_rows(self, row_count, step_count * batch_size)
        indices = np.broadcast_to(lane_rows, (epoch_count, *lane_rows.shape))
        # Every process shuffles every lane, so that all draw the same random numbers.
        indices = indices if rng is None else rng.permuted(indices, axis=-1)
        by_lane = indices[:, lanes.start : lanes.stop].reshape(epoch_count, len(lanes), step_count, -1)
        return by_lane.swapaxes(1, 2).reshape(epoch_count * step_count, -1)


@lru_cache(maxsize=2)
def _index_lane_rows(partition: RowPartition, row_count: int, padded_count: int) -> IndexArray:
    """Return `[lanes, padded_count / lanes]`: each row's index among this process's rows, or -1 for padding.

    Only the entries of the local lanes are meaningful.
    """
    lane_count, lanes = partition.lane_count, partition.local_lanes
    rows = np.arange(padded_count).reshape(-1, lane_count).T.copy()
    return np.where(rows < row_count, rows // lane_count * len(lanes) + rows % lane_count - lanes.start, -1)


def get_batch_size(config: TrainingConfig, row_count: int) -> int:
    """Return the number of rows in a batch, padding included."""
    padded_count = get_padded_size(row_count)
    return padded_count if config.batch_size == "all" else min(config.batch_size, padded_count)


def build_validation_batches(examples: Examples) -> Batch:
    """Return all `examples` as `[batches, VALIDATION_BATCH_SIZE]`, with the padding last."""
    batch_count = math.ceil(len(examples) / VALIDATION_BATCH_SIZE)
    # Rounding the count up limits recompilation.
    padded_count = 1 if batch_count == 1 else 4 if batch_count <= 4 else get_padded_size(batch_count)
    indices = np.arange(padded_count * VALIDATION_BATCH_SIZE).reshape(padded_count, -1)
    return gather_batches(examples, np.where(indices < len(examples), indices, -1))


def gather_batches(
    examples: Examples,
    indices: IndexArray,
    capacities: Mapping[str, int] | None = None,
    is_unseen: NDArray[np.bool_] | None = None,
) -> Batch:
    """Return the rows at `indices`, where -1 is padding, with `UNSEEN` codes where `is_unseen`."""
    targets = {name: values.take(indices, axis=0) for name, values in examples.targets.items()}
    inputs = examples.inputs.take_batch(indices, capacities)
    if is_unseen is not None:
        inputs.codes[is_unseen] = UNSEEN
    return Batch(inputs, targets, indices >= 0)


type GatherFunction = Callable[[Examples, IndexArray, Mapping[str, int], NDArray[np.bool_] | None], Batch]


class BatchLoader:
    """Generates one run's chunks. Each depends only on the seed and its position, so a run can resume."""

    def __init__(
        self,
        config: TrainingConfig,
        shards: Sequence[Shard],
        partition: RowPartition,
        row_cost: int,
        limits: ChunkLimits,
        has_small_tables: bool,
    ) -> None:
        """`row_cost` counts the multiply-adds of one row, which omit the size of the embedding tables."""
        self.config, self.shards, self.partition = config, shards, partition
        self.row_count = sum(shard.row_count for shard in shards)
        self.batch_size = get_batch_size(config, self.row_count)
        self.steps_per_epoch = sum(math.ceil(shard.row_count / self.batch_size) for shard in shards)
        self.is_shuffled = config.shuffle and self.steps_per_epoch > 1

        inputs = shards[0].load().inputs
        self.token_capacities = {
            name: texts.estimate_capacity(self.batch_size) for name, texts in inputs.texts.items()
        }
        row_bytes = inputs.numbers[0].nbytes + inputs.codes[0].nbytes
        batch_bytes = self.batch_size * row_bytes + BYTES_PER_TOKEN * sum(self.token_capacities.values())
        step_cost = FORWARD_PASSES_PER_STEP * row_cost * self.batch_size
        max_steps = max(1, int(limits.max_multiply_adds / step_cost))
        max_batches = max(1, min(MAX_BATCHES_PER_CHUNK, limits.max_bytes // max(batch_bytes, 1), max_steps))
        self.batches_per_chunk = max_batches if self.steps_per_epoch > 1 else 1

        # An unused step range still costs one pass over the weights, so large networks get few.
        is_large = row_cost > 100_000 or (inputs.texts and not has_small_tables)
        self.ranges_per_chunk = 1 if is_large else 8 if row_cost > 5_000 else 64
        # Unshuffled epochs reuse the same batches, so only `max_steps` limits their number.
        max_epochs = (self.batches_per_chunk if self.is_shuffled else max_steps) // self.steps_per_epoch
        has_whole_epochs = len(shards) == 1 and self.steps_per_epoch <= self.batches_per_chunk
        self.epochs_per_chunk = max(1, min(self.ranges_per_chunk, max_epochs)) if has_whole_epochs else 1
        has_category_dropout = bool(config.unseen_rate and inputs.codes.shape[1])
        self._repeats_batches = has_whole_epochs and not (self.is_shuffled or has_category_dropout)

    def iter_chunks(self, first_chunk: int = 0, gather: GatherFunction = gather_batches) -> Iterator[Chunk]:
        """Yield the chunks from index `first_chunk` on. Earlier ones are neither loaded nor shuffled."""
        seed, chunk_count, batches = self.config.seed, 0, None
        for epoch in range(0, self.config.epochs, self.epochs_per_chunk):
            epoch_count = min(self.epochs_per_chunk, self.config.epochs - epoch)
            shard_order = list(range(len(self.shards)))
            if self.is_shuffled and len(shard_order) > 1:
                np.random.default_rng([seed, epoch]).shuffle(shard_order)
            for shard_index in shard_order:
                shard = self.shards[shard_index]
                step_count = math.ceil(shard.row_count / self.batch_size)
                starts = range(0, step_count, self.batches_per_chunk)
                pending = list(enumerate(starts, chunk_count))[max(first_chunk - chunk_count, 0) :]
                chunk_count += len(starts)
                if not pending:
                    continue
                rng = np.random.default_rng([seed, epoch, shard_index + 1]) if self.is_shuffled else None
                indices = self.partition.build_batch_indices(
                    shard.row_count, self.batch_size, epoch_count if self.is_shuffled else 1, rng
                )
                examples = shard.load()
                for chunk_index, start in pending:
                    stop = start + self.batches_per_chunk
                    is_epoch_end = shard_index == shard_order[-1] and stop >= step_count
                    if batches is None or not self._repeats_batches:
                        batches = self._build_batches(gather, examples, indices[start:stop], chunk_index)
                    yield Chunk(
                        batches,
                        self._build_step_ranges(epoch_count, min(stop, step_count) - start, is_epoch_end),
                    )

    def _build_batches(
        self, gather: GatherFunction, examples: Examples, indices: IndexArray, chunk_index: int
    ) -> Batch:
        """Gather the rows at `indices`, padded to `batches_per_chunk` batches."""
        padded_indices = np.full((self.batches_per_chunk, indices.shape[1]), -1)
        padded_indices[: len(indices)] = indices
        row_count, code_count, is_unseen = indices.shape[1], examples.inputs.codes.shape[1], None
        if self.config.unseen_rate and code_count:
            # Category dropout trains the encoding of an unseen class. Positions are drawn for the whole
            # batch, so that they are the same for every process count. The seed's suffix (0, 1) keeps this
            # stream distinct from those that shuffle.
            rng = np.random.default_rng([self.config.seed, chunk_index, 0, 1])
            shape = (self.batches_per_chunk, self.batch_size, code_count)
            count = rng.binomial(math.prod(shape), self.config.unseen_rate)
            steps, rows, columns = (rng.integers(size, size=count) for size in shape)
            is_local = rows // row_count == self.partition.process_index
            is_unseen = np.zeros((*padded_indices.shape, code_count), bool)
            is_unseen[steps[is_local], rows[is_local] % row_count, columns[is_local]] = True
        return gather(examples, padded_indices, self.token_capacities, is_unseen)

    def _build_step_ranges(self, epoch_count: int, step_count: int, is_epoch_end: bool) -> StepRanges:
        """Return one range of `step_count` batches for each epoch in a chunk."""
        range_indices = np.arange(self.ranges_per_chunk, dtype=np.int32)
        is_used = range_indices < epoch_count
        start = range_indices * is_used * np.int32(step_count if self.is_shuffled else 0)
        return StepRanges(start, start + is_used * np.int32(step_count), is_used & is_epoch_end)
