"""M1 and M3: the functions that layers can represent, with constructed and with trained weights."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.textbook.helpers import apply_spec, dyadic_arrays, fast_settings, make_spec, train_and_score

GRID = np.linspace(0, 1, 2001)
LIPSCHITZ_CONSTANT = 4
AFFINE_LAYERS = st.tuples(dyadic_arrays(2, 2), dyadic_arrays(2))


@fast_settings
@given(st.lists(AFFINE_LAYERS, min_size=2, max_size=3), dyadic_arrays(8, 2))
def test_m1_linear_layers_compose_into_one_linear_layer(layers, x):
    *hidden, output = ({"activation": "linear", "weights": weights, "bias": bias} for weights, bias in layers)
    composed_weights, composed_bias = layers[0]
    for weights, bias in layers[1:]:
        composed_weights, composed_bias = weights @ composed_weights, weights @ composed_bias + bias
    deep_spec = make_spec(2, {"type": "vector", "size": 2, **output}, hidden)
    shallow_spec = make_spec(
        2, {"type": "vector", "size": 2, "weights": composed_weights, "bias": composed_bias}
    )
    np.testing.assert_array_equal(apply_spec(deep_spec, x), apply_spec(shallow_spec, x))


@st.composite
def lipschitz_functions(draw):
    """Draw a sinusoid plus an absolute value, whose slope is at most `LIPSCHITZ_CONSTANT`."""
    frequency, phase, vertex = draw(st.floats(1, 12)), draw(st.floats(0, 6)), draw(st.floats(0, 1))
    amplitude = (LIPSCHITZ_CONSTANT - 1) / frequency
    return lambda x: amplitude * np.sin(frequency * x + phase) + np.abs(x - vertex)


def compute_slope_changes(function, knots):
    """Return the change in slope of the linear interpolant of `function` at each knot except the last."""
    slopes = np.diff(function(knots)) / np.diff(knots)
    return np.diff(slopes, prepend=0)


def build_wide_sigmoid_layers(function, knots):
    """Build a piecewise-constant approximation, with one steep sigmoid between adjacent knots."""
    midpoints, gain = (knots[:-1] + knots[1:]) / 2, 20 * len(knots)
    weights = np.full((len(midpoints), 1), gain)
    hidden_layer = {"activation": "sigmoid", "weights": weights, "threshold": gain * midpoints}
    return [hidden_layer], {"weights": np.diff(function(knots)), "bias": function(knots[:1])}


def build_wide_relu_layers(function, knots):
    """Build the linear interpolant, with one ReLU per knot."""
    hidden_layer = {"weights": np.ones((len(knots) - 1, 1)), "threshold": knots[:-1]}
    return [hidden_layer], {"weights": compute_slope_changes(function, knots), "bias": function(knots[:1])}


def build_deep_relu_layers(function, knots):
    """Build the linear interpolant, with one two-unit layer per knot.

    Unit 0 is `relu(x - knot)`. Unit 1 accumulates the sum, offset by `LIPSCHITZ_CONSTANT` to stay positive.
    """
    *hidden_changes, last_change = compute_slope_changes(function, knots)
    layers = [{"weights": [[1], [0]], "bias": [0, LIPSCHITZ_CONSTANT]}]
    layers += [{"weights": [[1, 0], [change, 1]], "threshold": [knots[1], 0]} for change in hidden_changes]
    return layers, {"weights": [last_change, 1], "bias": function(knots[:1]) - LIPSCHITZ_CONSTANT}


@pytest.mark.parametrize(
    "build_layers", [build_wide_sigmoid_layers, build_wide_relu_layers, build_deep_relu_layers]
)
@settings(max_examples=10)
@given(function=lipschitz_functions(), max_error=st.sampled_from([0.3, 0.01]))
def test_m3_constructed_weights_meet_the_error_bound(build_layers, function, max_error):
    knots = np.linspace(0, 1, math.ceil(LIPSCHITZ_CONSTANT / max_error) + 1)
    hidden, output = build_layers(function, knots)
    actual = apply_spec(make_spec(1, {"type": "number", **output}, hidden), GRID[:, None])
    assert np.abs(actual - function(GRID)).max() < max_error


def compute_test_errors(widths):
    """Return the test RMSE, for each seed, of a tanh network with these hidden `widths`."""
    source = {"generate": "function", "function": "sin(5 * x[0] * x[1])", "rows": 256}
    spec = {
        "inputs": {"x": {"type": "vector", "size": 2, "range": [-1, 1], "bins": 0}},
        "hidden": [{"units": units, "activation": "tanh"} for units in widths],
        "outputs": {"y": "number"},
        "data": {"train": source, "test": source},
        "training": {
            "optimizer": "adam",
            "learning_rate": 0.03,
            "schedule": "linear",
            "batch_size": "all",
            "epochs": 800,
            "weight_decay": 0,
            "early_stopping": False,
        },
    }
    return train_and_score(spec, "rmse")


def test_m3_trained_error_decreases_with_width_and_with_depth():
    narrow, baseline, wide, deep = map(compute_test_errors, ([1], [6], [24], [6, 6, 6]))
    np.testing.assert_array_less(baseline, narrow)
    np.testing.assert_array_less(wide, baseline)
    np.testing.assert_array_less(deep, baseline)
