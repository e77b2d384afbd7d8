"""The executable cache hits without tracing, and only if everything that determines the trace is equal."""

import time
from dataclasses import replace

import jax
import numpy as np
import pytest

import nnspec
from nnspec import process
from nnspec.ir.ops.nonlinear import ACTIVATIONS
from nnspec.training import executable_cache
from nnspec.training.executable_cache import cache_executables
from tests.training.specs import assert_same_weights, make_ring_data, make_ring_spec

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu" or jax.device_count() > 1, reason="the cache needs a single CPU device"
)
ONES = np.ones(2, np.float32)


@pytest.fixture
def start_process(tmp_path, monkeypatch):
    """Return a function that resets the cache's state in memory. The keyed source is `tmp_path/module.py`."""
    (tmp_path / "module.py").write_text("first")
    monkeypatch.setattr(executable_cache, "SOURCE_DIRECTORY", tmp_path)

    def reset_state():
        monkeypatch.setattr(process, "executable_cache", process.ExecutableCache(tmp_path, time.time_ns()))
        monkeypatch.setattr(executable_cache, "_loaded_executables", {})

    return reset_state


@pytest.fixture
def is_traced(start_process):
    """Return a function that applies an activation as a new process would, and tells whether it traced."""

    def apply_activation(x=ONES, op=ACTIVATIONS["tanh"], variant=0, is_new_process=True):
        traces = []
        function = jax.jit(lambda x, op: traces.append(x) or op.compute_value(x), static_argnames="op")
        if is_new_process:
            start_process()
        np.testing.assert_allclose(cache_executables(function, variant, op=op)(x), op.compute_value(x), 1e-3)
        return bool(traces)

    return apply_activation


@pytest.mark.parametrize(
    "change",
    [
        {"x": np.ones(3, np.float32)},
        {"x": np.ones(2, np.float16)},
        {"op": replace(ACTIVATIONS["tanh"], function=ACTIVATIONS["gelu"].function)},
        {"variant": 1},
    ],
)
def test_changed_argument_has_its_own_entry(is_traced, change):
    assert [is_traced(), is_traced(**change), is_traced(), is_traced(**change)] == [True, True, False, False]


def test_changed_setting_or_source_misses(is_traced, tmp_path):
    is_traced()
    with jax.default_matmul_precision("bfloat16"):
        assert is_traced()
    (tmp_path / "module.py").write_text("second")
    assert [is_traced(), is_traced()] == [True, False]


def test_source_changed_after_the_start_writes_no_entry(is_traced, start_process, tmp_path, monkeypatch):
    monkeypatch.setattr(process, "executable_cache", process.ExecutableCache(tmp_path, start_time_ns=0))
    assert is_traced(is_new_process=False)
    assert not list(tmp_path.glob("*.executable"))


def test_function_of_a_user_is_never_cached(is_traced):
    op = replace(ACTIVATIONS["tanh"], function=lambda x: 2 * x)
    assert [is_traced(op=op), is_traced(op=op)] == [True, True]


def test_truncated_entry_is_replaced(is_traced, tmp_path):
    is_traced()
    (path,) = tmp_path.glob("*.executable")
    path.write_bytes(path.read_bytes()[:-100])
    assert [is_traced(), is_traced()] == [True, False]


def test_loaded_training_loop_gives_the_same_weights(start_process, monkeypatch):
    spec, rows = make_ring_spec(epochs=3), make_ring_data()
    start_process()
    expected = nnspec.train(spec, rows)
    start_process()
    monkeypatch.delattr(executable_cache, "_compile_and_write")
    assert_same_weights(nnspec.train(spec, rows), expected, 0)
