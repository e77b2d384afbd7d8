"""Periodic checkpoints, from which an interrupted run resumes to the weights of an uninterrupted one."""

import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from nnspec.data.splits import DataSources, compute_fingerprint
from nnspec.data.streaming import ParquetStream, get_streaming_path
from nnspec.errors import Location, NnspecError
from nnspec.model.model import Model, load_model
from nnspec.model.serialization import WEIGHT_KEYS, RunIdentity, read_checkpoint, write_checkpoint
from nnspec.training.loop import EpochMetrics, LoopState, TrainingLog
from nnspec.training.run import TrainingRun

log = logging.getLogger("nnspec")


class CheckpointManager:
    def __init__(
        self, path: Path, interval_seconds: float, resume: bool, run: TrainingRun, is_format_1: bool
    ) -> None:
        self.path, self.interval_seconds, self.resume = path, interval_seconds, resume
        self.run, self.is_format_1 = run, is_format_1
        self._last_save_time = time.monotonic()
        self._is_stopping = False
        self._stopped_epoch: int | None = None

    @contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Defer SIGINT and SIGTERM until the current chunk is checkpointed. A second signal is immediate."""

        def handle_signal(_number: int, _frame: Any) -> None:
            if self._is_stopping:
                raise KeyboardInterrupt
            self._is_stopping = True

        is_main_thread = threading.current_thread() is threading.main_thread()
        signals = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
        previous_handlers = {number: signal.signal(number, handle_signal) for number in signals}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)
            if self._stopped_epoch is not None:
                log.warning(
                    "stopped after epoch %d; resuming continues from %s", self._stopped_epoch, self.path
                )

    def should_save(self) -> bool:
        return self._is_stopping or time.monotonic() - self._last_save_time >= self.interval_seconds

    def save_state(self, state: LoopState, training_log: TrainingLog) -> None:
        """Write a checkpoint from process 0, and then raise `KeyboardInterrupt` if a signal is pending."""
        if jax.process_index() == 0:
            metrics = training_log.concatenate_entries()._asdict() if training_log.entries else {}
            write_checkpoint(
                self.path, self._build_identity(), state, metrics, training_log.chunk_count, self.is_format_1
            )
        self._last_save_time = time.monotonic()
        if self._is_stopping:
            self._stopped_epoch = training_log.epoch_count
            raise KeyboardInterrupt

    def restore_state(self, state: LoopState) -> tuple[LoopState, TrainingLog]:
        """Return the checkpoint's state and log when resuming, and otherwise `state` and an empty log."""
        training_log = TrainingLog()
        if self.resume and self.path.exists():
            state, metrics, chunk_count = read_checkpoint(self.path, self._build_identity(), state)
            training_log = TrainingLog(chunk_count, [EpochMetrics(**metrics)] if metrics else [])
            log.info("resuming after epoch %d", training_log.epoch_count)
        elif self.resume:
            log.warning("%s does not exist, so training starts from the beginning", self.path)
        elif self.path.exists():
            log.warning(
                "%s, of an unfinished run, will be replaced; resuming would continue from it", self.path
            )
        if jax.process_count() > 1 and np.ptp(
            multihost_utils.process_allgather(np.int32(training_log.chunk_count))
        ):
            hint = "Copy it from machine 0 to the others."
            raise NnspecError("the machines do not all have this checkpoint", hint, Location(str(self.path)))
        return state, training_log

    def _build_identity(self) -> RunIdentity:
        run, loader = self.run, self.run.loader
        layout = [loader.batches_per_chunk, loader.epochs_per_chunk, loader.steps_per_epoch]
        return RunIdentity(
            run.spec, run.train_fingerprint, compute_fingerprint(run.splits.validation), run.config, layout
        )


def is_run_finished(sources: DataSources, model_path: Path, checkpoint_path: Path) -> bool:
    """Return whether process 0 has a model and no checkpoint. Raises if it is of another spec or data."""
    is_finished = model_path.exists() and not checkpoint_path.exists()
    if jax.process_count() > 1:
        is_finished = bool(multihost_utils.broadcast_one_to_all(np.int32(is_finished)))
    if is_finished and jax.process_index() == 0 and (change := _find_change(sources, load_model(model_path))):
        message = f"there is no checkpoint, and since this model was trained there is a change in {change}"
        raise NnspecError(message, "To replace the model, train without --resume.", Location(str(model_path)))
    return is_finished


def _find_change(sources: DataSources, model: Model) -> str | None:
    spec, seed = sources.spec, sources.spec.training.seed
    for key in WEIGHT_KEYS:
        if spec.model_dump_json(include={key}) != model.spec.model_dump_json(include={key}):
            return f"the spec's {key}"
    if model.record is None:
        return None
    # The rows are parsed with the model's column formats, as they were in its training.
    sources = DataSources(spec, sources.user_data, column_formats=model.fitted.column_formats)
    path = get_streaming_path(sources)
    fingerprint = (
        ParquetStream(sources, path, seed).fingerprint
        if path
        else compute_fingerprint(sources.load_splits(seed).train)
    )
    return None if fingerprint == model.record.data_fingerprint else "the training rows"
