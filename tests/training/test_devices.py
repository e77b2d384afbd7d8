import jax
import numpy as np
import pytest

import nnspec
from nnspec.training import resident, run
from nnspec.training.devices import is_faster_on_cpu
from tests.compiler import convolutional
from tests.training.specs import assert_same_weights, make_ring_data, make_ring_spec


@pytest.mark.parametrize("is_resident", [True, False])
def test_accelerator_path_makes_no_implicit_transfer_and_matches_the_cpu_path(is_resident, monkeypatch):
    spec, rows = make_ring_spec(epochs=6), make_ring_data()
    expected = nnspec.train(spec, rows)
    monkeypatch.setattr(run, "is_accelerator", lambda device: True)
    monkeypatch.setattr(resident, "MAX_MEMORY_FRACTION", 1 if is_resident else -1)
    gather_rows, calls = resident._gather_rows, []
    monkeypatch.setattr(resident, "_gather_rows", lambda *args: calls.append(args) or gather_rows(*args))
    with jax.transfer_guard("disallow"):
        actual = nnspec.train(spec, rows)
    assert bool(calls) == is_resident
    assert_same_weights(actual, expected, 1e-4)


def test_missing_accelerator_is_a_located_error():
    with pytest.raises(nnspec.NnspecError, match=r"training\.device: JAX finds no TPU"):
        nnspec.train(make_ring_spec(device="tpu"), make_ring_data())


def test_auto_keeps_small_jobs_and_tiny_steps_on_the_cpu():
    assert is_faster_on_cpu(step_cost=128 * 20_000, step_count=4000)
    assert is_faster_on_cpu(step_cost=1000, step_count=10**7)
    assert not is_faster_on_cpu(step_cost=512 * 20_000_000, step_count=1000)


@pytest.mark.parametrize("precision", ["tf32", "bfloat16"])
def test_lower_precision_trains_nearly_the_same_weights_and_predicts_in_float32(precision):
    rows, models = convolutional.generate_rows(64), []
    for name in ("float32", precision):
        training = {"precision": name, "optimizer": "sgd", "learning_rate": 0.01, "epochs": 2}
        models.append(
            nnspec.train(convolutional.build_spec(convolutional.SMALL_LAYERS, training=training), rows)
        )
    expected, actual = models
    assert_same_weights(actual, expected, 0.01)
    if precision == "bfloat16":
        assert not np.array_equal(actual.params["hidden.0.weights"], expected.params["hidden.0.weights"])
    assert actual.inference.graph == expected.inference.graph
