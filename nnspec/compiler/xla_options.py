"""XLA's optimization level. A small job finishes sooner than a fully optimized program would compile."""

from collections.abc import Callable
from functools import cache
from typing import Any, Literal

from nnspec.ir.lazy_jax import jax

type JobSize = Literal["tiny", "small", "large"]

MAX_TINY_COST, MAX_SMALL_COST = 3e7, 1e9
"""In multiply-adds. For a small network, level 0 halves the compile time, and level 1 saves a quarter."""
HOISTING_PASSES = "while-loop-invariant-code-motion,while-loop-expensive-invariant-code-motion"
COMPILE_OPTIONS: dict[JobSize, dict[str, Any]] = {
    # Compile time grows with the number of kernels, and each value hoisted out of a loop is one more.
    "tiny": {"xla_backend_optimization_level": 0, "xla_disable_hlo_passes": HOISTING_PASSES},
    "small": {"xla_backend_optimization_level": 1},
    "large": {"xla_cpu_prefer_vector_width": 512},
}


def get_job_size(cost: float) -> JobSize:
    """Return the size of a job of `cost` multiply-adds."""
    if cost < MAX_TINY_COST:
        return "tiny"
    return "small" if cost < MAX_SMALL_COST else "large"


def jit_by_size(function: Callable[..., Any], **jit_arguments: Any) -> Callable[[JobSize], Any]:
    """Return a map from a job's size to the jitted `function`, which no other `jit` may call."""

    @cache
    def jit_function(size: JobSize) -> Any:
        options = COMPILE_OPTIONS[size if jax.default_backend() == "cpu" else "large"]
        return jax.jit(function, compiler_options=options, **jit_arguments)

    return jit_function


@cache
def jit_once(function: Callable[..., Any], *static_argnums: int) -> Any:
    """Return the jitted `function`. Unlike a decorator, this imports JAX only when a call needs it."""
    return jax.jit(function, static_argnums=static_argnums)
