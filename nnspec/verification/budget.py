"""Deterministic cost accounting, and kernels that move from NumPy to JAX once compiling them pays.

All costs are in multiply-adds, so that a budget gives the same verdict on any machine.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from nnspec.ir.graph import Graph

CALL_COST = 10_000_000
"""The interpreter overhead of one kernel call."""

COMPILE_THRESHOLD = 10_000_000_000
"""A kernel runs in NumPy until its total cost reaches this, which is about the cost of compiling it."""


@dataclass
class CostBudget:
    limit: float
    is_timed_out: Callable[[], bool] = lambda: False
    spent: float = 0
    cost_by_kernel: Counter[object] = field(default_factory=Counter)
    """The cost so far of each kernel and graph. Budgets that share it reach `COMPILE_THRESHOLD` together."""
    accelerator: Any = None
    """A JAX device that also splits boxes. Without one, the order of the search is the same everywhere."""

    @property
    def is_exhausted(self) -> bool:
        return self.spent >= self.limit or self.is_timed_out()


@dataclass
class BatchKernel:
    """Runs `function(graph, parameters, batch, shared)` and charges its cost.

    `batch` and the result are pytrees of arrays `[items, ...]`, with at most `batch_size` items.
    """

    function: Callable[..., Any]
    graph: Graph
    parameters: Any
    shared: Any
    batch_size: int
    item_cost: int
    call_cost: int = CALL_COST
    _device_arrays: Any = None

    def __call__(self, batch: Any, item_count: int, budget: CostBudget, may_compile: bool = True) -> Any:
        key, cost = (self.function, self.item_cost, self.graph), self.call_cost + item_count * self.item_cost
        budget.spent += cost
        # A compiled call is padded to `batch_size`, so it does not pay for a small batch.
        if may_compile and 4 * cost >= self.batch_size * self.item_cost:
            budget.cost_by_kernel[key] += cost
            if budget.cost_by_kernel[key] >= COMPILE_THRESHOLD and _get_cpu_device():
                return self._run_compiled(batch, item_count)
        return self.function(self.graph, self.parameters, batch, self.shared)

    def _run_compiled(self, batch: Any, item_count: int) -> Any:
        import jax

        padded = jax.tree.map(lambda array: array[np.arange(self.batch_size) % item_count], batch)
        with jax.enable_x64(), jax.default_device(_get_cpu_device()):
            self._device_arrays = self._device_arrays or jax.device_put((self.parameters, self.shared))
            parameters, shared = self._device_arrays
            results = compile_kernel(self.function)(self.graph, parameters, padded, shared)
            return jax.tree.map(lambda array: np.asarray(array)[:item_count], results)


def _get_cpu_device() -> Any:
    """Return the device for float64 kernels, or `None` if `JAX_PLATFORMS` excludes the CPU."""
    import jax

    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


@cache
def compile_kernel(function: Callable[..., Any]) -> Any:
    import jax

    return jax.jit(function, static_argnums=0)
