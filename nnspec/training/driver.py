"""The host's side of training: it builds the next chunk while the device trains on the current one."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from nnspec.errors import NnspecError
from nnspec.model.model import Model
from nnspec.training.batches import Chunk
from nnspec.training.checkpoints import CheckpointManager
from nnspec.training.loop import EpochMetrics, TrainingLog, build_chunk_trainer
from nnspec.training.progress import show_progress
from nnspec.training.resident import ResidentExamples, fits_on_device
from nnspec.training.results import build_model, run_callbacks
from nnspec.training.run import TrainingRun
from nnspec.training.sharding import DataParallelSharding, copy_to_host

MAX_VECTORIZED_ELEMENTS = 20_000_000
"""The limit on the weights and chunk inputs of the runs in one `vmap`."""
RESTART_LOSS_THRESHOLD = 0.01
MAX_PENDING_CHUNKS = 4
"""How far the host runs ahead of an accelerator."""

type RunResult = Model | NnspecError


def train_in_groups(runs: Sequence[TrainingRun]) -> list[RunResult]:
    """Return each run's model or error. Runs with equal compilation keys are vectorized with `vmap`."""
    groups = defaultdict(list)
    for run in runs:
        groups[run.compilation_key].append(run)
    results: dict[TrainingRun, RunResult] = {}
    for group in groups.values():
        first, loader = group[0], group[0].loader
        input_count = loader.batches_per_chunk * loader.batch_size * len(first.preprocessing.float64_offset)
        element_count = len(group) * (first.network.parameter_count + input_count)
        subgroup_count = min(len(group), math.ceil(element_count / MAX_VECTORIZED_ELEMENTS))
        for subgroup in (group[index::subgroup_count] for index in range(subgroup_count)):
            results |= zip(subgroup, train_with_restarts(subgroup), strict=True)
    return [results[run] for run in runs]


def train_with_restarts(
    runs: Sequence[TrainingRun], checkpoints: CheckpointManager | None = None
) -> list[RunResult]:
    """Train runs with equal compilation keys, and return the best of each one's random restarts.

    A run is restarted only while its loss is above `RESTART_LOSS_THRESHOLD`.
    """
    # Training uses float32 and the same random numbers, whatever the caller's `jax_enable_x64` is.
    with jax.enable_x64(False):
        results = _train_group(runs, 0, checkpoints)
        for restart_index in range(1, max(run.config.restart_count for run in runs)):
            pending = [
                index
                for index, run in enumerate(runs)
                if restart_index < run.config.restart_count
                and _get_best_loss(results[index]) > RESTART_LOSS_THRESHOLD
            ]
            restarted = _train_group(runs, restart_index, None) if pending else []
            for index in pending:
                results[index] = min(results[index], restarted[index], key=_get_best_loss)
    return results


def _get_best_loss(result: RunResult) -> float:
    if isinstance(result, NnspecError) or result.record is None:
        return np.inf
    history = result.record.history
    return (history.validation_loss or history.loss)[history.epochs.index(result.record.best_epoch)]


def _stack_runs(trees: Sequence[Any], axis: int = 0) -> Any:
    """Stack each run's pytree along a new `axis`. A single run gets no such axis."""
    return jax.tree.map(lambda *leaves: np.stack(leaves, axis), *trees) if len(trees) > 1 else trees[0]


def _iter_chunks(
    runs: Sequence[TrainingRun], sharding: DataParallelSharding, first_chunk: int
) -> Iterator[Chunk]:
    """Yield the runs' chunks, stacked. One accelerator keeps a single run's rows, and gathers them itself."""
    loader, device = runs[0].loader, sharding.first_device
    if (
        len(runs) == 1
        and runs[0].uses_accelerator
        and sharding.mesh is None
        and fits_on_device(loader, device)
    ):
        yield from loader.iter_chunks(first_chunk, ResidentExamples(loader, device).gather_batches)
        return
    for chunks in zip(*(run.loader.iter_chunks(first_chunk) for run in runs), strict=True):
        yield Chunk(_stack_runs([chunk.batches for chunk in chunks], axis=1), chunks[0].step_ranges)


def _train_group(
    runs: Sequence[TrainingRun], restart_index: int, checkpoints: CheckpointManager | None
) -> list[RunResult]:
    first, is_vectorized = runs[0], len(runs) > 1
    train_chunk = build_chunk_trainer(first.static, is_vectorized, sum(run.cost for run in runs))
    sharding = DataParallelSharding(first.devices, first.loader.batch_size, is_enabled=not is_vectorized)
    dynamic = sharding.replicate(_stack_runs([run.dynamic for run in runs]))
    validation = sharding.replicate(_stack_runs([run.validation_batches for run in runs], axis=1))
    state = _stack_runs([run.init_state(restart_index) for run in runs])
    state, training_log = checkpoints.restore_state(state) if checkpoints else (state, TrainingLog())
    state = sharding.replicate(state)
    pending_metrics: deque[jax.Array] = deque()
    callbacks = first.options.callbacks
    # One CPU device reads NumPy arrays directly, and `device_put` takes longer than a small chunk's steps.
    needs_transfer = first.uses_accelerator or sharding.mesh is not None
    lookahead = MAX_PENDING_CHUNKS if first.uses_accelerator else 1

    def fetch_metrics(max_pending_count: int = 0) -> None:
        """Wait for the device, until it is at most `max_pending_count` chunks behind the host."""
        while len(pending_metrics) > max_pending_count:
            training_log.add_metrics(EpochMetrics.unpack(copy_to_host(pending_metrics.popleft())))
        if training_log.entries:
            loss = float(training_log.entries[-1].loss[-1].mean()) / first.loader.row_count
            update_progress(training_log.epoch_count, loss)

    def train_epochs(chunk: Chunk) -> bool:
        """Train on `chunk`, and return whether a callback has stopped the training."""
        nonlocal state
        batches = sharding.shard_batches(chunk.batches) if needs_transfer else chunk.batches
        for step_ranges in chunk.step_ranges.split_ranges() if callbacks else [chunk.step_ranges]:
            device_ranges = sharding.replicate(step_ranges) if needs_transfer else step_ranges
            state, metrics = train_chunk(state, dynamic, batches, device_ranges, validation)
            pending_metrics.append(metrics)
            previous_count = training_log.epoch_count
            fetch_metrics(0 if callbacks else lookahead)
            if callbacks and training_log.epoch_count > previous_count:
                params = copy_to_host(state.train_state.params)
                if run_callbacks(first, training_log.epoch_count, training_log.entries[-1], params):
                    return True
        return False

    with show_progress(first.spec.name, first.config.epochs) as update_progress:
        for chunk in _iter_chunks(runs, sharding, training_log.chunk_count):
            if train_epochs(chunk):
                break
            training_log.chunk_count += 1
            if checkpoints and checkpoints.should_save():
                fetch_metrics()
                checkpoints.save_state(copy_to_host(state), training_log)
            if training_log.entries and training_log.entries[-1].is_done[-1].all():
                break
        fetch_metrics()
    early_stopping = copy_to_host(state.early_stopping)
    return [
        build_model(
            run,
            jax.tree.map(itemgetter(index), early_stopping) if is_vectorized else early_stopping,
            training_log.get_run_metrics(index),
            sharding.description,
            restart_index,
        )
        for index, run in enumerate(runs)
    ]
