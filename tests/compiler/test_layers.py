"""Each layer and activation of the spec, compiled and saved, against a NumPy oracle."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

import nnspec
from nnspec.ir.ops.nonlinear import ACTIVATIONS
from nnspec.spec.loading import load_spec
from nnspec.spec.schema.layers import LAYER_TYPES, walk_layers
from tests.compiler.convolutional import ALL_LAYERS, build_spec
from tests.ir.catalogue import ACTIVATION_ORACLES

RELU_LAYER, BATCH_NORM = {"units": 4, "activation": "relu"}, {"type": "batch_norm"}

# The hidden layers, and the output's activation.
CASES = {name: ([{"units": 4, "activation": name}], "linear") for name in ACTIVATIONS} | {
    "softmax": ([], "softmax"),
    "dropout": ([RELU_LAYER, {"type": "dropout", "rate": 0.5}], "linear"),
    "layer_norm": ([RELU_LAYER, {"type": "layer_norm"}], "linear"),
    "activation": (
        [{"units": 4, "activation": "linear"}, {"type": "activation", "activation": "elu"}],
        "linear",
    ),
    "batch_norm": ([BATCH_NORM, RELU_LAYER, BATCH_NORM, BATCH_NORM], "tanh"),
}


def compute_expected(name, params, x):
    hidden, output_activation = CASES[name]
    for index, layer in enumerate(hidden):
        arrays = {
            key.split(".")[-1]: array for key, array in params.items() if key.startswith(f"hidden.{index}.")
        }
        if "weights" in arrays:
            x = ACTIVATION_ORACLES[layer["activation"]](x @ arrays["weights"] + arrays["bias"])
        elif layer["type"] == "activation":
            x = ACTIVATION_ORACLES[layer["activation"]](x)
        elif layer["type"] == "layer_norm":
            x = ((x.T - x.mean(axis=1)) / np.sqrt(x.var(axis=1) + 1e-5)).T * arrays["scale"] + arrays[
                "offset"
            ]
        elif arrays:
            x = (x - arrays["mean"]) / np.sqrt(arrays["variance"] + 1e-5) * arrays["scale"] + arrays["offset"]
    return ACTIVATION_ORACLES[output_activation](x @ params["outputs.y.weights"] + params["outputs.y.bias"])


@pytest.fixture(params=CASES, scope="module")
def case(request):
    (hidden, activation), rng = CASES[request.param], np.random.default_rng(0)
    output = {"type": "vector", "size": 2, "activation": activation, "loss": "mse"}
    network = nnspec.compile(
        {"inputs": {"x": {"type": "vector", "size": 3}}, "hidden": hidden, "outputs": {"y": output}}
    )
    params = {
        name: rng.uniform(0.5 if "variance" in name else -1.5, 1.5, array.shape).astype(np.float32)
        for name, array in network.init_numpy_params(0).items()
    }
    x = rng.normal(size=(7, 3)).astype(np.float32).astype(float)
    expected = compute_expected(request.param, params, x)
    return SimpleNamespace(name=request.param, network=network, params=params, x=x, expected=expected)


def test_every_layer_type_has_a_case():
    spatial_types = {layer.type for _, layer in walk_layers(load_spec(build_spec(ALL_LAYERS)).hidden)}
    assert LAYER_TYPES.keys() - {"graph"} <= CASES.keys() | spatial_types  # The importer tests `graph`.


def test_jit_and_vmap_match_the_oracle_with_independent_rows(case):
    def apply_both(params, inputs):
        return case.network.apply(params, inputs), jax.vmap(case.network.apply, (None, 0))(params, inputs)

    batched, row_by_row = jax.jit(apply_both)(case.params, {"x": case.x})
    np.testing.assert_allclose(batched["y"], case.expected, atol=2e-5)
    np.testing.assert_allclose(row_by_row["y"], case.expected, atol=2e-5)
    assert (batched["y"].shape, batched["y"].dtype) == ((7, 2), np.float32)


def test_gradients_match_finite_differences_of_the_oracle(case):
    targets = np.ones((7, 2))
    gradients = jax.jit(jax.grad(case.network.loss))(case.params, {"x": case.x}, {"y": targets})

    def compute_loss(name, step):
        return np.mean(
            (compute_expected(case.name, case.params | {name: case.params[name] + step}, case.x) - targets)
            ** 2
        )

    for name, parameter in case.network.parameters.items():
        if parameter.is_learned:
            step = np.random.default_rng(1).normal(size=case.params[name].shape) * 1e-6
            expected = (compute_loss(name, step) - compute_loss(name, -step)) / 2
            assert np.sum(np.asarray(gradients[name]) * step) == pytest.approx(expected, rel=1e-3, abs=1e-11)


def test_a_saved_model_matches_the_oracle(case, tmp_path):
    nnspec.Model(case.network.spec, case.network.fitted, case.params).save(tmp_path / "model.safetensors")
    predicted = nnspec.load_model(tmp_path / "model.safetensors").predict({"x": case.x})
    np.testing.assert_allclose(predicted.to_numpy(), case.expected, atol=2e-5)
