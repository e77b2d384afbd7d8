"""A disk cache of executables, keyed by what determines a trace.

JAX's own cache is keyed by the lowered program, so every process traces and lowers before it can hit.
For a small network, that takes longer than the training.
"""

import hashlib
import io
import marshal
import os
import pickle
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import FunctionType
from typing import Any

import jax
import jaxlib
import numpy as np
import optax
from jax._src.config import enable_compilation_cache
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jaxlib.xla_client import get_topology_for_devices

from nnspec import process
from nnspec.errors import NnspecError
from nnspec.files import write_atomically

SOURCE_DIRECTORY = Path(__file__).parents[1]
KEYED_MODULES = re.compile(r"(builtins|jax|jaxlib|numpy|optax|nnspec\.(compiler|data|ir|training))(\.|$)")
"""The modules whose classes and functions a key may name. A claim's penalty holds too much state."""

_loaded_executables: dict[Path, Any] = {}


def cache_executables(function: Any, variant: object, **static_arguments: Any) -> Callable[..., Any]:
    """Bind the static arguments of a jitted `function`, and use the cache if this process has one.

    `function` must depend only on its arguments, and `variant` must determine its compiler options.
    Between calls of the result, only the values and the shapes of the arrays may change.
    """
    call_jitted = partial(function, **static_arguments)
    if process.executable_cache is None or not _is_cache_supported():
        return call_jitted
    executables: dict[tuple[tuple[int, ...], ...], Any] = {}

    def call_executable(*arguments: Any) -> Any:
        shapes = tuple(map(np.shape, jax.tree.leaves(arguments)))
        if shapes not in executables:
            executables[shapes] = _load_or_compile(function, variant, arguments, static_arguments)
        return (executables[shapes] or call_jitted)(*arguments)

    return call_executable


def _is_cache_supported() -> bool:
    """A key holds no sharding, so there must be a single device."""
    is_single_cpu = jax.device_count() == 1 and jax.default_backend() == "cpu"
    return bool(is_single_cpu and jax.config.jax_enable_compilation_cache and not jax.config.jax_disable_jit)


def _load_or_compile(
    function: Any, variant: object, arguments: tuple[Any, ...], static_arguments: dict[str, Any]
) -> Any:
    """Return the executable for the types of `arguments`, or `None` if it cannot have a key."""
    assert process.executable_cache is not None
    directory, start_time_ns = process.executable_cache
    leaves, input_tree = jax.tree.flatten((arguments, {}))
    if any(jax.typeof(leaf).sharding.mesh.size > 1 for leaf in leaves):  # A key holds no sharding.
        return None
    types = [(aval.shape, str(aval.dtype), aval.weak_type) for aval in map(jax.typeof, leaves)]
    signature = (function.__module__, function.__qualname__, variant, static_arguments, input_tree, types)
    sources = _list_source_versions(SOURCE_DIRECTORY, start_time_ns)
    if sources is None or (key := _compute_key((signature, sources, _describe_environment()))) is None:
        return None
    path = directory / f"{key}.executable"
    if path not in _loaded_executables:
        try:
            _loaded_executables[path] = _read_executable(path, input_tree)
        except Exception:  # The entry is missing or truncated, and unpickling can raise any error.
            lowered = function.lower(*arguments, **static_arguments)
            _loaded_executables[path] = _compile_and_write(lowered, path)
    return _loaded_executables[path]


def _read_executable(path: Path, input_tree: Any) -> Any:
    serialized, output_tree = pickle.loads(path.read_bytes())
    return deserialize_and_load(serialized, input_tree, output_tree)


def _compile_and_write(lowered: Any, path: Path) -> Any:
    # An executable that JAX has loaded from its own cache serializes without its machine code.
    with enable_compilation_cache(False):
        executable = lowered.compile()
    serialized, _, output_tree = serialize(executable)
    with suppress(NnspecError), write_atomically(path) as temporary_path:
        temporary_path.write_bytes(pickle.dumps((serialized, output_tree)))
    return executable


@cache
def _list_source_versions(directory: Path, start_time_ns: int) -> list[tuple[str, int, int, int]] | None:
    """Return the path, size, modification time and change time of each module in `directory`.

    The result is `None` if one has changed since `start_time_ns`: its old code may have been imported.
    """
    statuses = {str(path): path.stat() for path in directory.rglob("*.py")}
    versions = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in statuses.items()]
    is_unchanged = all(max(times) < start_time_ns for _, _, *times in versions)
    return sorted(versions) if versions and is_unchanged else None


def _describe_environment() -> object:
    """Return the libraries' versions, JAX's and XLA's settings, and the CPU's features."""
    versions = [module.__version__ for module in (jax, jaxlib, np, optax)]
    settings = sorted((name, repr(value)) for name, value in jax.config.values.items())
    topology = get_topology_for_devices(jax.devices()).fingerprint()
    return sys.version, versions, settings, os.environ.get("XLA_FLAGS"), topology, os.process_cpu_count()


def _compute_key(value: object) -> str | None:
    """Hash the pickle of `value`, which determines it. Return `None` if it holds code that is not keyed."""
    buffer = io.BytesIO()
    pickler = _KeyPickler(buffer)
    pickler.fast = True  # Without a memo, the bytes do not depend on which objects are identical.
    try:
        pickler.dump(value)
    except pickle.PicklingError, TypeError:
        return None
    return hashlib.sha256(buffer.getvalue()).hexdigest()


class _KeyPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Reject a user's class or function, since a pickle holds only its name, and accept pure lambdas."""
        if isinstance(value, type | FunctionType) and not KEYED_MODULES.match(str(value.__module__)):
            raise pickle.PicklingError(f"the module of {value!r} does not match {KEYED_MODULES.pattern}")
        if isinstance(value, FunctionType) and value.__name__ == "<lambda>" and not value.__closure__:
            code = marshal.dumps(value.__code__, 2)  # Later versions depend on reference counts.
            return tuple, ([value.__module__, code, value.__defaults__, value.__kwdefaults__],)
        return NotImplemented
