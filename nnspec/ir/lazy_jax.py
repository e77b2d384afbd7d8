"""JAX, imported on first use: the import takes longer than all the arithmetic of a small job.

A module that prediction or checking imports takes `jax` and `jnp` from here, and does not read their
attributes while it is itself being imported. `lint-imports` rejects a direct import there.
"""

import sys
from importlib import import_module
from threading import RLock
from typing import TYPE_CHECKING, Any

__all__ = ["import_jax", "jax", "jnp", "register_dataclass"]

_import_lock = RLock()
_unregistered_classes: list[type] = []


def import_jax() -> None:
    """Import JAX and register the pending pytree classes. Code that imports JAX directly calls this first."""
    with _import_lock:
        tree_util = import_module("jax").tree_util
        while _unregistered_classes:
            tree_util.register_dataclass(_unregistered_classes.pop())


def register_dataclass[T: type](dataclass: T) -> T:
    """As `jax.tree_util.register_dataclass`, but deferred until `import_jax` if JAX is not yet imported."""
    _unregistered_classes.append(dataclass)
    if "jax" in sys.modules:
        import_jax()
    return dataclass


class _LazyModule:
    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __getattr__(self, attribute: str) -> Any:
        import_jax()
        return getattr(sys.modules[self.__name__], attribute)


if TYPE_CHECKING:
    import jax
    import jax.numpy as jnp
else:
    jax, jnp = _LazyModule("jax"), _LazyModule("jax.numpy")
