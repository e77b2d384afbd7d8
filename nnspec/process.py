"""Process-wide settings for nnspec's own entry points. A host program's process is never configured."""

import gc
import os
import stat
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

MAX_CACHE_BYTES = 256_000_000
MAX_MMAP_THRESHOLD_BYTES = 31 * 2**20
CORRUPT_ENTRY_WARNING = "Error (reading|writing) persistent compilation cache"
"""JAX's warning about a truncated cache entry. It is harmless, since the program is recompiled."""


class ExecutableCache(NamedTuple):
    directory: Path
    start_time_ns: int
    """When this process had imported none of the code that it traces."""


executable_cache: ExecutableCache | None = None
"""The settings of `training.executable_cache`, which is off by default."""


@contextmanager
def configure_process(runs_user_code: bool = False) -> Iterator[None]:
    """Configure the compilation caches, GPU memory and garbage collection. Enter before importing JAX.

    With `runs_user_code`, which could patch what is traced, only JAX's own cache is used.
    """
    global executable_cache
    if directory := get_cache_directory():
        executable_cache = None if runs_user_code else ExecutableCache(directory, time.time_ns())
        prune_cache(directory, MAX_CACHE_BYTES)
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(directory))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        warnings.filterwarnings("ignore", CORRUPT_ENTRY_WARNING)
    # By default JAX preallocates 75% of GPU memory, which leaves too little for a concurrent command.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # Pydantic would read the metadata of every installed package, to look for plugins.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    # Imports allocate many long-lived objects, and collecting them takes 20% of the start-up time.
    gc.set_threshold(200_000)
    # Freeing a large block raises glibc's thresholds for mapping and trimming memory. Until then, each
    # temporary array is returned to the kernel, and its successor pays for page faults.
    bytes(MAX_MMAP_THRESHOLD_BYTES)
    yield
    gc.freeze()


def get_cache_directory() -> Path | None:
    """Create and return the compilation cache directory, or return `None` if it is disabled or unusable.

    Write access to the cache allows code execution, so the directory must be private to this user.
    """
    setting = os.environ.get("NNSPEC_CACHE")
    if setting == "off":
        return None
    try:
        root = Path(setting or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nnspec")
        directory = root / "compiled"
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = directory.lstat()
    except OSError, RuntimeError:
        return None
    is_shared = os.name == "posix" and (status.st_uid != os.getuid() or stat.S_IMODE(status.st_mode) & 0o077)
    return None if is_shared else directory


def prune_cache(directory: Path, max_bytes: int) -> None:
    """Evict the least recently used files until `directory` holds at most `max_bytes`."""
    with suppress(OSError):  # Another process may be pruning concurrently.
        entries = [(entry.stat(), entry.path) for entry in os.scandir(directory) if entry.is_file()]
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_atime):
            max_bytes -= status.st_size
            if max_bytes < 0:
                Path(path).unlink()
