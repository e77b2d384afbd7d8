"""`jax_enable_x64` changes no result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnspec
from nnspec.interop.onnx.exporter import convert_to_onnx
from tests.training.specs import assert_same_weights, make_ring_data, make_ring_spec

OUTPUTS = {"inside": "binary", "b": "number", "c": "category"}
SPECS = {
    "adamw": make_ring_spec([16, "dropout", "batch_norm"], epochs=2),
    "lbfgs": {"inputs": {"a": "number"}, "outputs": OUTPUTS},
}


@pytest.mark.parametrize("name", SPECS)
def test_training_prediction_and_export_are_unchanged(name):
    rows = make_ring_data()
    expected = nnspec.train(SPECS[name], rows)
    with jax.enable_x64(True):
        model = nnspec.train(SPECS[name], rows)
        predictions, exported = model.predict(rows), convert_to_onnx(model)
        assert jax.config.jax_enable_x64
    assert_same_weights(model, expected)
    assert predictions.schema == expected.predict(rows).schema
    assert predictions.equals(expected.predict(rows))
    assert exported == convert_to_onnx(expected)


def test_apply_and_loss_are_float32():
    rows = make_ring_data()
    network = nnspec.compile(SPECS["lbfgs"], rows)
    inputs, targets = network.encode(rows)
    with jax.enable_x64(True):
        params = network.init(jax.random.key(0))
        results = [*network.apply(params, inputs).values(), network.loss(params, inputs, targets)]
    assert {result.dtype for result in results} == {np.dtype(np.float32)}


def test_a_float64_input_is_centered_before_it_is_rounded():
    seconds = np.arange(8.0)
    rows = {"time": 1.7e9 + seconds, "y": seconds}
    model = nnspec.train({"inputs": {"time": "number"}, "outputs": {"y": "number"}}, rows)
    with jax.enable_x64(True):
        predictions = model.network.apply(model.params, {"time": jnp.asarray(rows["time"])})["y"]
    np.testing.assert_allclose(predictions, seconds, atol=1e-3)
