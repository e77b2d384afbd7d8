"""A progress bar that appears only on a terminal, and only if training lasts more than a second."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing import parent_process
from typing import Any

from nnspec.errors import escape_controls

DISPLAY_DELAY_SECONDS = 1.0


@contextmanager
def show_progress(name: str, epoch_count: int) -> Iterator[Callable[[int, float], None]]:
    """Yield a function that takes the number of completed epochs and the last training loss."""
    # Trainings on other threads or in worker processes would overwrite each other's bars.
    is_main = threading.current_thread() is threading.main_thread() and parent_process() is None
    is_enabled = sys.stderr.isatty() and is_main
    display_time, bar = time.monotonic() + DISPLAY_DELAY_SECONDS, None

    def update_progress(completed: int, loss: float) -> None:
        nonlocal bar
        if bar is not None:
            bar.update(bar.task_ids[0], completed=completed, loss=loss)
        elif is_enabled and time.monotonic() >= display_time:
            bar = exit_stack.enter_context(_create_bar())
            bar.add_task(escape_controls(name), total=epoch_count, completed=completed, loss=loss)

    with ExitStack() as exit_stack:
        yield update_progress


def _create_bar() -> Any:
    from rich import console, progress

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TextColumn("epoch {task.completed} of {task.total}, loss {task.fields[loss]:.4g}"),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    )
