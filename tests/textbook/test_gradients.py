"""M4 to M6: backpropagation, dead ReLUs and vanishing gradients."""

import jax
import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jax.flatten_util import ravel_pytree

import nnspec
from nnspec import strategies
from tests.textbook.helpers import (
    SEED_COUNT,
    compile_textbook_spec,
    dyadic_arrays,
    fast_settings,
    load_textbook_spec,
    make_spec,
    sigmoid,
)

NETWORK = nnspec.compile(make_spec(2, "binary", [{"units": 3, "activation": "sigmoid"}]))
PARAMS = strategies.weights(NETWORK, -2, 2)
POINTS, LABELS = dyadic_arrays(4, 2, max_magnitude=2), arrays(int, 4, elements=st.integers(0, 1))


@jax.jit
def compute_loss_and_gradients(params, x, y):
    return jax.value_and_grad(NETWORK.loss)(params, {"x": x}, {"y": y})


@fast_settings
@given(PARAMS, POINTS, LABELS)
def test_m4_backpropagation_matches_central_differences(params, x, y):
    flat_params, unravel = ravel_pytree(params)

    def compute_loss(perturbation):
        return compute_loss_and_gradients(unravel(flat_params + perturbation), x, y)[0]

    step_size = 0.01
    steps = step_size * np.eye(len(flat_params), dtype=np.float32)
    differences = np.array([compute_loss(step) - compute_loss(-step) for step in steps])
    gradients, _ = ravel_pytree(compute_loss_and_gradients(params, x, y)[1])
    np.testing.assert_allclose(gradients, differences / (2 * step_size), atol=5e-4)


@fast_settings
@given(PARAMS, POINTS, LABELS)
def test_m4_backpropagation_matches_the_analytic_chain_rule(params, x, y):
    hidden = sigmoid(x @ params["hidden.0.weights"] + params["hidden.0.bias"])
    probabilities = sigmoid(hidden @ params["outputs.y.weights"] + params["outputs.y.bias"])
    output_delta = (probabilities - y[:, None]) / len(y)
    hidden_delta = output_delta @ params["outputs.y.weights"].T * hidden * (1 - hidden)
    _, gradients = compute_loss_and_gradients(params, x, y)
    for layer, layer_input, delta in (("outputs.y", hidden, output_delta), ("hidden.0", x, hidden_delta)):
        np.testing.assert_allclose(gradients[f"{layer}.weights"], layer_input.T @ delta, atol=1e-5)
        np.testing.assert_allclose(gradients[f"{layer}.bias"], delta.sum(axis=0), atol=1e-5)


@fast_settings
@given(PARAMS, POINTS, LABELS)
def test_m4_small_gradient_descent_step_decreases_the_loss(params, x, y):
    initial_loss, gradients = compute_loss_and_gradients(params, x, y)
    assume(max(np.abs(gradient).max() for gradient in gradients.values()) > 0.02)
    updated_params = {name: params[name] - 0.01 * np.asarray(gradients[name]) for name in params}
    assert compute_loss_and_gradients(updated_params, x, y)[0] < initial_loss


@fast_settings
@given(dyadic_arrays(), dyadic_arrays(3), dyadic_arrays(3))
def test_m5_inactive_unit_has_zero_gradient_under_relu_but_not_leaky_relu(weight, x, target_offsets):
    inactive_params = {
        "hidden.0.weights": np.full((1, 1), weight),
        "hidden.0.bias": -1 - (weight * x).max(keepdims=True),
    }

    def compute_gradients(spec_name):
        network = compile_textbook_spec(spec_name)
        params = network.init_numpy_params(0) | inactive_params
        return jax.grad(network.loss)(params, {"x": x}, {"y": 5 + target_offsets})

    relu_gradients = compute_gradients("m5_dead_relu")
    assert not any(relu_gradients[name].any() for name in inactive_params)
    assert compute_gradients("m5_leaky_relu")["hidden.0.bias"] < 0


def test_m5_dead_relu_trains_on_inputs_that_activate_it():
    spec = load_textbook_spec("m5_dead_relu", {"training.learning_rate": 0.01})
    model = nnspec.train(spec, {"x": [1, 2, 5], "y": [0, 0, 3]})
    np.testing.assert_allclose(model.predict({"x": [1, 2, 5]})["y"], [0, 0, 3], atol=0.01)


def compute_gradient_norm_ratios(spec_name):
    """Yield, for each seed, the first layer's gradient norm over the output layer's at initialisation."""
    network = compile_textbook_spec(spec_name)
    compute_gradients = jax.jit(jax.grad(network.loss))
    x = np.random.default_rng(0).normal(size=(64, 2))
    xor_labels = x[:, 0] * x[:, 1] < 0
    for seed_offset in range(SEED_COUNT):
        params = network.init_numpy_params(network.spec.training.seed + seed_offset)
        gradients = compute_gradients(params, {"x": x}, {"y": xor_labels})
        yield np.linalg.norm(gradients["hidden.0.weights"]) / np.linalg.norm(gradients["outputs.y.weights"])


def test_m6_first_layer_gradient_vanishes_under_sigmoid_but_not_relu():
    assert max(compute_gradient_norm_ratios("m6_deep_sigmoid")) < 0.001
    assert min(compute_gradient_norm_ratios("m6_deep_relu")) > 0.05
