"""Checking many files in worker processes. Small checks hold the GIL, so threads gain little."""

import gc
import os
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from threading import Thread
from typing import Any

from nnspec.claims.core.results import CheckError, Result
from nnspec.errors import NnspecError
from nnspec.pipeline.check import MAX_WORKERS, SourceCheck, execute_in_threads
from nnspec.spec.loading import SPEC_SUFFIXES

DATA_KEY = rb'\bdata"?:'

type Outcomes = list[Result | CheckError]


class _WorkQueue:
    """The paths that no worker has taken. Workers inherit it without pickling.

    Importing JAX takes longer than checking a small spec. So the paths that may need it go first to the
    workers that have it, and the other paths first to the other workers.
    """

    def __init__(self, check_source: SourceCheck, paths: Sequence[Path], is_taken: Any) -> None:
        self._check_source, self._paths, self._is_taken = check_source, paths, is_taken
        may_train = list(map(_may_train, paths))
        self._indices_by_preference = {
            value: iter(sorted(range(len(paths)), key=lambda index: may_train[index] != value))
            for value in (False, True)
        }

    def check_next_path(self, prefers_training: bool) -> tuple[int, Outcomes]:
        """Take one path, and return its index and its outcomes, without the models: they pickle slowly."""
        indices = self._indices_by_preference[prefers_training]
        with self._is_taken.get_lock():
            index = next(index for index in indices if not self._is_taken[index])
            self._is_taken[index] = True
        return index, [
            replace(outcome, model=None)
            if isinstance(outcome, Result)
            else replace(outcome, error=NnspecError.from_problems(outcome.error.problems))
            for outcome in self._check_source(self._paths[index])
        ]


_queue: _WorkQueue
"""Set in each worker."""


def execute_in_processes(check_source: SourceCheck, paths: Sequence[Path]) -> Iterator[Result | CheckError]:
    """A `CheckExecutor` that uses threads where it cannot fork. A result from a worker has no `model`."""
    cpu_count = os.process_cpu_count() or 1
    worker_count = min(MAX_WORKERS, cpu_count, len(paths))
    if worker_count < 2 or not _can_fork():
        yield from execute_in_threads(check_source, paths)
        return
    from concurrent.futures import ProcessPoolExecutor, as_completed
    from multiprocessing import get_context

    gc.freeze()  # A collection in a worker would visit the inherited objects, and so copy their pages.
    context = get_context("fork")
    queue = _WorkQueue(check_source, paths, context.Array("b", len(paths)))
    with ProcessPoolExecutor(
        worker_count, context, _start_worker, (queue, cpu_count // worker_count)
    ) as pool:
        try:
            tasks = as_completed([pool.submit(_run_task, index == 0) for index in range(len(paths))])
            finished: dict[int, Outcomes] = {}
            for index in range(len(paths)):
                while index not in finished:
                    finished.update([next(tasks).result()])
                yield from finished.pop(index)
        except BaseException:
            pool.kill_workers()
            raise


def _can_fork() -> bool:
    """Forking is safe on Linux until JAX or Polars starts its threads. A TPU serves only one process."""
    has_threads = "jax" in sys.modules or "polars" in sys.modules
    return sys.platform == "linux" and not has_threads and find_spec("libtpu") is None


def _may_train(path: Path) -> bool:
    """Guess from its text whether `path` is a spec with training data. It only affects the order of work."""
    try:
        return (
            path.suffix in SPEC_SUFFIXES and path.is_file() and bool(re.search(DATA_KEY, path.read_bytes()))
        )
    except OSError:  # Checking the path reports the error.
        return False


def _start_worker(queue: _WorkQueue, thread_count: int) -> None:
    from threadpoolctl import threadpool_limits

    global _queue
    _queue = queue
    threadpool_limits(thread_count, "blas")  # An idle BLAS thread spins on a core that another worker needs.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent receives it too, and kills the workers.
    Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    from multiprocessing import parent_process

    if parent := parent_process():
        parent.join()
        os._exit(1)


def _run_task(is_first: bool) -> tuple[int, Outcomes]:
    return _queue.check_next_path(prefers_training=is_first or "jax" in sys.modules)
