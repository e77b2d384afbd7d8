"""The NumPy error state and BLAS thread limit under which the verifier runs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import Lock

import numpy as np
from threadpoolctl import ThreadpoolController


class _NumpyContext:
    """Silences floating-point warnings, and limits BLAS to one thread until the last user exits.

    NaN and overflow are expected in bounds. The matrix products are small, so more threads gain little, and
    their spin-waiting slows a busy machine fourfold. The limit is process-wide, hence the reference count.
    """

    def __init__(self) -> None:
        self._lock, self._reference_count, self._limit = Lock(), 0, ExitStack()
        self._blas = ThreadpoolController().select(user_api="blas")

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._reference_count:
                self._limit.enter_context(self._blas.limit(limits=1))
            self._reference_count += 1
        try:
            with np.errstate(all="ignore"):
                yield
        finally:
            with self._lock:
                self._reference_count -= 1
                if not self._reference_count:
                    self._limit.close()


configure_numpy = _NumpyContext()
