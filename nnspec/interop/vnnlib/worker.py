"""Verifies properties in a child process, which is killed at the timeout.

Unlike a thread, a process can be stopped while it reads a large file or compiles. It also confines a
crash to one instance. Requests and replies are pickled over the child's standard input and output.
"""

import gc
import os
import pickle
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from threading import TIMEOUT_MAX, Thread, Timer
from typing import Any

from nnspec.errors import Location, NnspecError
from nnspec.interop.vnnlib.results import PropertyResult
from nnspec.process import configure_process

MAX_CPU_SECONDS = 30.0
"""After this much work the process is replaced, which releases its compiled kernels and its heap."""

LIBRARY_SETTINGS = {
    "OPENBLAS_NUM_THREADS": "1",
    # `configure_process` can raise glibc's trim threshold only to 62 MiB, above which a convolutional
    # network's temporaries are returned to the kernel and fault in again. Setting either variable stops
    # glibc from adjusting the other threshold, so both are needed.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
}


class Worker:
    """One process at a time, started on demand. Close it after use."""

    def __init__(self, platform: str = "cpu") -> None:
        self._platform = platform
        self._process: subprocess.Popen[bytes] | None = None

    def wait_until_ready(self) -> None:
        """Start the process and await its imports, so that they do not count against the next timeout."""
        if self._process is None:
            self._exchange_messages(None, TIMEOUT_MAX)

    def verify_property(
        self, onnx_paths: Path | Mapping[str, Path], vnnlib_path: Path, timeout: float
    ) -> PropertyResult:
        """As `verify.verify_property`, but return within `timeout` seconds."""
        start, timeout = time.monotonic(), min(timeout, TIMEOUT_MAX)
        request = onnx_paths, vnnlib_path, timeout, self._platform
        reply, cpu_seconds = self._exchange_messages(request, timeout)
        seconds = time.monotonic() - start
        if cpu_seconds > MAX_CPU_SECONDS or seconds >= timeout:  # The timer may have fired.
            self.close()
        if isinstance(reply, PropertyResult):
            return reply
        if isinstance(reply, NnspecError):
            raise reply
        if seconds >= timeout:
            return PropertyResult("timeout")
        raise NnspecError(f"the verifier failed: {reply}", "", Location(str(vnnlib_path)))

    def kill(self) -> None:
        """Interrupt a call from another thread."""
        if process := self._process:
            process.kill()

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()

    def _exchange_messages(self, request: object, timeout: float) -> Any:
        """Return the reply to `request` and the process's CPU seconds. If it ends, the reply says how."""
        # Otherwise JAX would start CUDA, even for a kernel that runs on the CPU.
        platform_settings = {"JAX_PLATFORMS": "cpu"} if self._platform == "cpu" else {}
        process = self._process = self._process or subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | LIBRARY_SETTINGS | platform_settings,
        )
        assert process.stdin
        assert process.stdout
        timer = Timer(timeout, process.kill)
        timer.start()
        try:
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except EOFError, OSError, pickle.UnpicklingError:
            self.close()
            return f"its process ended with status {process.returncode}", 0
        finally:
            timer.cancel()


def _receive_requests(requests: SimpleQueue[Any]) -> None:
    """Queue each request. End the process when its input closes, so that it cannot outlive its parent."""
    try:
        with os.fdopen(os.dup(sys.stdin.fileno()), "rb") as stream:
            while True:
                requests.put(pickle.load(stream))
    finally:
        os._exit(0)


def _serve_requests() -> None:
    """Answer `None` with `None`, and arguments of `verify_property` with its result or error."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # The parent reports an interrupt.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What a library prints must not corrupt a reply.
    requests: SimpleQueue[Any] = SimpleQueue()
    Thread(target=_receive_requests, args=(requests,), daemon=True).start()
    from nnspec.interop.vnnlib.verify import verify_property

    cost_by_kernel: Counter[object] = Counter()
    with suppress(BrokenPipeError):
        while True:
            gc.collect()
            gc.freeze()  # The next collection then scans only one instance's objects.
            request = requests.get()
            reply: object = None
            try:
                if request is not None:
                    onnx_paths, vnnlib_path, timeout, platform = request
                    reply = verify_property(onnx_paths, vnnlib_path, timeout, platform, cost_by_kernel)
            except NnspecError as error:
                reply = error
            except Exception as error:  # Such as `MemoryError`. The other instances must still run.
                reply = f"{type(error).__name__}: {error}"
            pickle.dump((reply, time.process_time()), replies)
            replies.flush()


if __name__ == "__main__":
    with configure_process():
        _serve_requests()
