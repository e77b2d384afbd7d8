"""N1 to N7 for generated weights. The specs check the same statements for one set of weights."""

import jax
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import nnspec
from nnspec.compiler.raw_weights import compute_raw_layers
from tests.textbook.helpers import (
    apply_spec,
    compile_textbook_spec,
    dyadic_arrays,
    fast_settings,
    get_spec_path,
    load_textbook_spec,
    make_spec,
    sigmoid,
)


def apply_neuron(activation, weights, threshold, x):
    output = {"type": "number", "activation": activation, "weights": weights, "threshold": [float(threshold)]}
    return apply_spec(make_spec(len(weights), output), x)


def make_scalar_function(spec_name):
    network = compile_textbook_spec(spec_name)
    return lambda x: network.apply(network.init_numpy_params(0), {"x": x})["y"]


@fast_settings
@given(dyadic_arrays(3), dyadic_arrays(), dyadic_arrays(8, 3))
def test_n1_neuron_applies_its_activation_to_the_weighted_sum_minus_the_threshold(weights, threshold, x):
    pre_activations = (x @ weights - threshold).astype(float)
    np.testing.assert_array_equal(apply_neuron("step", weights, threshold, x), pre_activations >= 0)
    np.testing.assert_allclose(
        apply_neuron("sigmoid", weights, threshold, x), sigmoid(pre_activations), atol=1e-6
    )


@fast_settings
@given(st.floats(-100, 100, width=32).filter(bool))
def test_n2_step_has_zero_gradient(x):
    assert jax.grad(make_scalar_function("n2_step"))(x) == 0


@pytest.mark.parametrize("activation", ["step", "sign"])
def test_n2_gradient_descent_rejects_step_activations(activation):
    with pytest.raises(nnspec.NnspecError, match=f"cannot train through {activation}: its gradient is 0"):
        nnspec.train(load_textbook_spec("m4_row_by_row", {"hidden.0.activation": activation}))


def test_n3_sigmoid_derivatives_match_their_closed_forms():
    x = np.linspace(-15, 15, 601)
    y, derivative = sigmoid(x), jax.grad(make_scalar_function("n3_sigmoid"))
    first_derivatives, second_derivatives = jax.jit(jax.vmap(jax.value_and_grad(derivative)))(x)
    np.testing.assert_allclose(first_derivatives, y * (1 - y), atol=1e-6)
    np.testing.assert_allclose(second_derivatives, y * (1 - y) * (1 - 2 * y), atol=1e-6)


@fast_settings
@given(dyadic_arrays(3, max_magnitude=1), dyadic_arrays(max_magnitude=1), dyadic_arrays(max_magnitude=1))
def test_n5_input_sensitivity_is_ordered_by_weight_magnitude(weights, threshold, perturbation):
    assume(perturbation != 0)
    y = apply_neuron("linear", weights, threshold, np.vstack([np.zeros(3), perturbation * np.eye(3)]))
    sensitivities, magnitudes = np.abs(y[1:] - y[0]), np.abs(weights)
    np.testing.assert_array_equal(
        np.greater.outer(sensitivities, sensitivities), np.greater.outer(magnitudes, magnitudes)
    )


@fast_settings
@given(dyadic_arrays(3), dyadic_arrays(2), dyadic_arrays(8, 3))
def test_n5_higher_threshold_activates_on_a_subset_of_inputs(weights, thresholds, x):
    lower_threshold_outputs = apply_neuron("step", weights, thresholds.min(), x)
    higher_threshold_outputs = apply_neuron("step", weights, thresholds.max(), x)
    assert (higher_threshold_outputs <= lower_threshold_outputs).all()


def test_n6_show_states_that_inputs_are_not_a_layer(cli):
    assert "a 2-layer network (inputs are not a layer)" in cli("show", get_spec_path("g4_xnor")).out


@fast_settings
@given(st.lists(st.integers(1, 30), min_size=2, max_size=6))
def test_n7_each_unit_has_one_weight_per_input_and_one_threshold(widths):
    network = nnspec.compile(make_spec(widths[0], {"type": "vector", "size": widths[-1]}, widths[1:-1]))
    expected = np.dot(np.add(widths[:-1], 1), widths[1:])
    assert network.parameter_count == expected
    assert sum(array.size for array in network.init_numpy_params(0).values()) == expected


def test_n7_copied_weights_and_thresholds_compute_the_same_function():
    model = nnspec.train(load_textbook_spec("g6_clusters_hidden_layer"))
    hidden, output = (
        {"activation": layer.activation, "weights": layer.weights, "threshold": -layer.bias}
        for layer in compute_raw_layers(model.network, model.inference)
    )
    x = np.random.default_rng(0).uniform(-2, 2, (200, 2))
    actual = apply_spec(make_spec(2, {"type": "binary", **output}, [hidden]), x)
    np.testing.assert_allclose(actual, model.predict(x)["signs_probability"], atol=1e-4)
