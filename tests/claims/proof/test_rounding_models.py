"""Bounds on a model cover what `predict` rounds before its first layer and after its last."""

from fractions import Fraction

import numpy as np
import pytest

import nnspec
from tests.claims.proof.helpers import bound_expression, build_model, evaluate_expression, is_proved
from tests.verification.oracles import FLOAT32_ROUNDOFF, assert_encloses

LIBRARY_ERROR = 16 * FLOAT32_ROUNDOFF
"""The relative error of `exp` and `tanh` that docs/proofs.md says a proof tolerates."""


def build_neuron(interval, weights=1.0, bias=0.0, x=None, y=None, activation="linear", integer=False):
    """`y = activation(features(x) @ weights + bias)`. `x` and `y` hold the fitted preprocessing of each."""
    document = {
        "inputs": {"x": {"type": "number", "range": list(interval), "integer": integer}},
        "outputs": {"y": {"type": "number", "activation": activation}},
    }
    parameters = {"outputs.y.weights": weights, "outputs.y.bias": bias}
    return build_model(document, parameters, {"x": x, "y": y})


def build_two_layer_model(interval, activation, first_weight=1.0, last_weight=1.0, y=None):
    document = {
        "inputs": {"x": {"type": "number", "range": list(interval)}},
        "hidden": [{"units": 1, "activation": activation}],
        "outputs": {"y": "number"},
    }
    return build_model(
        document, {"hidden.0.weights": first_weight, "outputs.y.weights": last_weight}, {"y": y}
    )


def build_classifier(interval, weights):
    document = {
        "inputs": {"x": {"type": "number", "range": list(interval)}},
        "outputs": {"y": {"type": "category", "classes": list("abcdefgh"[: len(weights)])}},
    }
    return build_model(document, {"outputs.y.weights": weights})


def sample_inputs(model, count=2000):
    return np.random.default_rng(0).uniform(*model.spec.inputs["x"].range, (count, 1))


def predict_one(model, x):
    return model.predict({"x": [x]})["y"].item()


def assert_predictions_enclosed(model, points, max_width, expression="y", copies_network=False):
    bounds = bound_expression(model, expression, points, copies_network)
    assert_encloses(bounds, evaluate_expression(model, expression, points), max_width)


MISSING_STATS = {"missing_columns": [0], "mean": [1.3]}

# Each case has the arguments of `build_neuron`, then the largest acceptable width of a bound.
NEURON_CASES = {
    "input_cast": ({"interval": (1, 2)}, 1e-6),
    "input_scale": ({"interval": (1, 2), "x": {"scale": [0.97]}}, 1e-6),
    "input_shift": ({"interval": (0, 0.1), "bias": 10, "x": {"center": [10.0]}}, 1e-5),
    "input_with_missing": ({"interval": (1, 2), "weights": [1, 0], "x": MISSING_STATS}, 1e-6),
    "missing_indicator": ({"interval": (1, 2), "weights": [1, 1000], "x": MISSING_STATS}, 1e-3),
    "bin_from_zero": ({"interval": (0, 1.03), "weights": [0, 1], "x": {"knots": {0: [0, 1.03]}}}, 1e-5),
    "narrow_bin": ({"interval": (9, 9.01), "weights": [0, 1], "x": {"knots": {0: [9, 9.01]}}}, 1e-2),
    "timestamp_bins": (
        {
            "interval": (1.7e18, 1.7e18 + 1e6),
            "weights": [0, 1, -1],
            "x": {"center": [1.7e18], "scale": [3e5], "knots": {0: [1.7e18, 1.7e18 + 3e5, 1.7e18 + 9e5]}},
        },
        1e-5,
    ),
    "scaled_input_underflow": ({"interval": (0, 1e-19), "weights": 1e29, "x": {"scale": [1e20]}}, 1e-7),
    "input_with_missing_underflow": (
        {
            "interval": (0, 1e-39),
            "weights": [1e9, 0],
            "x": {"scale": [1e-20], "missing_columns": [0], "mean": [0.0]},
        },
        1e-7,
    ),
    "weight_underflow": ({"interval": (0, 1e9), "weights": 1e-39, "x": {"scale": [1e-20]}}, 1e-8),
    "output_scale": ({"interval": (1, 2), "y": {"scale": [0.97]}}, 1e-6),
    "output_shift": ({"interval": (0, 0.1), "y": {"center": [10.0]}}, 1e-5),
    "output_underflow": ({"interval": (0, 1e-17), "y": {"scale": [1e-30]}}, 1e-40),
    "relu_output_scale": ({"interval": (1, 2), "activation": "relu", "y": {"scale": [0.97]}}, 1e-6),
    "leaky_relu_output": ({"interval": (-2, -1), "activation": "leaky_relu"}, 1e-7),
    "sigmoid_output": ({"interval": (-110, 20), "activation": "sigmoid"}, 1e-5),
    "tanh_output": ({"interval": (-10, 10), "activation": "tanh"}, 1e-4),
}


@pytest.mark.parametrize("copies_network", [False, True], ids=["original", "copy"])
@pytest.mark.parametrize("case", NEURON_CASES)
def test_predictions_are_enclosed(case, copies_network):
    arguments, max_width = NEURON_CASES[case]
    model = build_neuron(**arguments)
    points = sample_inputs(model)
    if model.fitted.inputs["x"].missing_columns:
        points[0] = np.nan
    assert_predictions_enclosed(model, points, max_width, copies_network=copies_network)


def test_sum_over_many_bins_is_enclosed():
    """Each bin starts at 0, so its own error is small. The sum then loses up to 199 terms."""
    width = 200
    document = {
        "inputs": {"x": {"type": "vector", "size": width, "range": [0, 1]}},
        "outputs": {"y": "number"},
    }
    weights = [0] * width + [1] + [FLOAT32_ROUNDOFF] * (width - 1)
    knots = {column: [0.0, 1.0] for column in range(width)}
    model = build_model(document, {"outputs.y.weights": weights}, {"x": {"knots": knots}})
    points = np.ones((1, width))
    in_input_order = np.cumsum(np.float32(weights))[-1:].astype(float)
    assert_encloses(bound_expression(model, "y", points), in_input_order, 1e-4)


def test_embedding_is_enclosed():
    document = {"inputs": {"x": {"type": "category", "classes": list("abcdef")}}, "outputs": {"y": "number"}}
    parameters = {
        "embeddings.x": np.random.default_rng(0).normal(size=(8, 2)),
        "outputs.y.weights": [0.3, 0.7],
    }
    model = build_model(document, parameters, {"x": {"embedding_size": 2}})
    assert_predictions_enclosed(model, np.arange(6.0)[:, None], 1e-5)


def test_binary_input_with_large_classes_is_enclosed():
    """The bias cancels the product, so the output is far smaller than the terms that were rounded."""
    document = {"inputs": {"x": {"type": "binary", "classes": [1001, 1002]}}, "outputs": {"y": "number"}}
    model = build_model(document, {"outputs.y.weights": 1.1, "outputs.y.bias": -1101})
    points = np.array([[1001.0], [1002.0]])
    without_fma = np.float32(points[:, 0]) * np.float32(1.1) - np.float32(1101)
    assert_encloses(bound_expression(model, "y", points), without_fma.astype(float), 1e-3)


def test_error_of_an_output_reaches_an_expression_of_it():
    model = build_neuron((-10, 10), activation="tanh")
    assert_predictions_enclosed(model, sample_inputs(model), 1e-4, "y + 1")


def test_hidden_unit_is_enclosed():
    model = build_two_layer_model((1, 2), "linear", first_weight=1.01)
    assert_predictions_enclosed(model, sample_inputs(model), 1e-5, "hidden[0][0]")


def test_timestamp_output_is_rounded_to_float64():
    model = build_neuron((0.001, 1), y={"center": [1.7e18], "scale": [1000.0]})
    assert predict_one(model, 0.001) == 1.7e18
    assert not is_proved(model, always="y > 1.7e18")
    assert is_proved(model, always="y > 1.7e18 - 1e6")


@pytest.mark.parametrize("expression", ["p(y)[0]", "sum(p(y))"])
def test_softmax_probabilities_are_enclosed(expression):
    model = build_classifier((-80, 20), [1, 0, -0.5])
    assert_predictions_enclosed(model, sample_inputs(model), 1e-4, expression)


def test_probabilities_tolerate_the_documented_error_of_exp():
    """At logits of 0, `exp` may be off by `LIBRARY_ERROR` in opposite directions for two classes."""
    origin, error = np.zeros((1, 1)), Fraction(LIBRARY_ERROR)
    document = {
        "inputs": {"x": {"type": "number", "range": [0, 1]}},
        "outputs": {"a": "binary", "b": "binary"},
    }
    sigmoids = build_model(document, {})
    upper, lower = 1 / (2 - error), 1 / (2 + error)
    assert_encloses(bound_expression(sigmoids, "p(a)", origin), np.array([upper]), 1e-5)
    assert_encloses(bound_expression(sigmoids, "p(a) - p(b)", origin), np.array([upper - lower]), 1e-4)
    softmax = build_classifier((0, 1), [0] * 2)
    assert_encloses(bound_expression(softmax, "p(y)[0]", origin), np.array([(1 + error) / 2]), 1e-5)


def test_softmax_covers_the_rounding_of_a_large_logit_difference():
    """The logits are -33 and a small `x`. Their float32 difference is off by up to 32 roundoffs."""
    document = {
        "inputs": {"x": {"type": "number", "range": [0, 0.1]}},
        "hidden": [1],
        "outputs": {"y": {"type": "category", "classes": ["a", "b"]}},
    }
    parameters = {"hidden.0.weights": 1, "outputs.y.weights": [0, 1], "outputs.y.bias": [-33, 0]}
    model = build_model(document, parameters)
    points = np.float32(sample_inputs(model))
    numerators = np.exp((np.float32(-33) - points[:, 0]).astype(float)) * (1 + LIBRARY_ERROR)
    bounds = bound_expression(model, "p(y)[0]", points.astype(float))
    assert_encloses(bounds, numerators / (1 + numerators), 1e-17)


@pytest.mark.parametrize(
    ("arguments", "expression"),
    [({"bias": -10 - 2**-20, "x": {"center": [-10 - 2**-20]}}, "x"), ({"y": {"center": [0.3]}}, "x + 0.3")],
    ids=["input_shift", "output_shift"],
)
def test_rounding_makes_an_integer_output_fractional(arguments, expression):
    model = build_neuron((0, 60), integer=True, **arguments)
    points = np.arange(61.0)[:, None]
    errors = evaluate_expression(model, f"y - ({expression})", points)
    assert errors.any()
    assert not is_proved(model, always=f"y {'>=' if errors.min() < 0 else '<='} {expression}")
    assert is_proved(model, always=f"abs(y - ({expression})) < 0.001")


def test_fractional_class_makes_an_integer_output_fractional():
    document = {"inputs": {"x": {"type": "binary", "classes": [0, 0.53]}}, "outputs": {"y": "number"}}
    model = build_model(document, {"outputs.y.weights": 100})
    assert predict_one(model, 0.53) < 53
    assert not is_proved(model, always="y >= 53", where="x > 0.5")
    assert is_proved(model, always="y >= 52.999", where="x > 0.5")


def test_output_rounds_below_its_center():
    model = build_two_layer_model((-1, 1), "relu", y={"center": [0.7]})
    assert predict_one(model, -1) < 0.7
    assert not is_proved(model, always="y >= 0.7")
    assert is_proved(model, always="y >= 0.6999")


def test_cancelling_shift_makes_the_sign_of_an_output_uncertain():
    """The folded weight and bias are positive, but at 0 float32 without FMA gives a negative output."""
    gain, bias = np.float32(1 / 3), np.float32(41.666668)
    assert np.float32(-25) * gain * np.float32(5) + bias < 0 < -25 * float(gain) * 5 + float(bias)
    model = build_neuron((0, 1), weights=5, bias=bias, x={"center": [25.0], "scale": [3.0]})
    assert not is_proved(model, always="y >= 0")
    assert is_proved(model, always="y >= -0.001")


def test_bin_with_a_negative_weight_makes_an_output_negative():
    model = build_neuron((0, 1), weights=[0, -1], x={"knots": {0: [0.0, 1.0]}})
    assert not is_proved(model, always="y >= 0")
    assert is_proved(model, always="y >= -1.001")


@pytest.mark.parametrize(
    "model_factory",
    [
        lambda: build_two_layer_model((0, 1e20), "relu", first_weight=1e20, last_weight=1e-30),
        lambda: build_neuron((0, 1e20), weights=1e-30, x={"scale": [1e-20]}),
        lambda: build_neuron((0, 1e20), y={"scale": [1e20]}),
    ],
    ids=["hidden_sum", "scaled_input", "unscaled_output"],
)
@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_nothing_is_proved_where_float32_overflows(model_factory):
    model = model_factory()
    assert predict_one(model, 1e20) == np.inf
    assert not is_proved(model, always="y <= 1e50")


@pytest.mark.parametrize(
    ("x", "weight", "bias"),
    [
        (3, -1e-38, 1e-39),
        (2**20, -(2.0**-140), 0),
        (1e-20, -1e-20, 0),
        (2.0**-140, -(2**20), 0),
        (0, 1, -1e-40),
    ],
)
def test_enumeration_proves_nothing_that_depends_on_a_subnormal(x, weight, bias):
    """Each logit is negative in NumPy, and 0 in XLA."""
    spec = {
        "inputs": {"x": {"type": "number", "range": [-1, 2**20]}},
        "outputs": {"y": {"type": "binary", "weights": [weight], "bias": bias}},
        "claims": {"negative": {"table": [{"x": x, "y": 0}]}},
    }
    assert nnspec.check(spec)[0].verdict == "tested"


def test_nothing_is_proved_where_the_reciprocal_of_a_scale_is_subnormal():
    """A device that flushes subnormals gives 0, where real arithmetic gives at least 5e10."""
    model = build_neuron((1e29, 2e29), weights=1e20, x={"scale": [2e38]})
    assert not is_proved(model, always="y >= 1e10")


def test_missing_sentinel_stays_distinct_from_a_huge_range():
    preprocessing = {"center": [1e17], "missing_columns": [0], "mean": [1e17 + 512]}
    model = build_neuron((1e17, 1e17 + 1024), weights=[0, 1], x=preprocessing, integer=True)
    assert not is_proved(model, always="not missing(x)")


@pytest.mark.parametrize("interval", [(0.3, 0.1 + 0.2), (1e9, 1e9 + 2e-7), (0, 5e-324)])
def test_missing_sentinel_stays_distinct_from_a_narrow_range(interval):
    model = build_neuron(interval, [0, 1], x={"missing_columns": [0], "mean": [interval[0]]})
    assert evaluate_expression(model, "y", np.array([[np.nan]])) == [1]
    assert not is_proved(model, always="y < 0.5")
    assert is_proved(model, always="y < 1.5")
    assert is_proved(model, always="y <= 1.001")


@pytest.mark.parametrize("hidden", [[], [1]])
def test_slope_that_float64_loses_in_a_bin_table_is_not_zero(hidden):
    """Past the bin the exact slope is -1e-20, beside a value of 1."""
    document = {
        "inputs": {"x": {"type": "number", "range": [2, 3]}},
        "hidden": hidden,
        "outputs": {"y": "number"},
    }
    parameters = {"outputs.y.weights": 1} | {
        "hidden.0.weights" if hidden else "outputs.y.weights": [-1e-20, 1]
    }
    model = build_model(document, parameters, {"x": {"knots": {0: [0.0, 1.0]}}})
    assert not is_proved(model, increasing={"output": "y", "input": "x"}, within=1e-21)
    assert is_proved(model, increasing={"output": "y", "input": "x"}, within=1e-6)


@pytest.mark.parametrize(
    ("model_factory", "expression"),
    [
        (lambda: build_two_layer_model((25, 30), "tanh"), "y"),
        (lambda: build_classifier((50, 60), [1, 0]), "p(y)[0]"),
    ],
    ids=["tanh", "softmax"],
)
def test_saturated_activation_still_increases(model_factory, expression):
    """It rises by over 1e-22, though float64 evaluates its derivative to 0."""
    model, claim = model_factory(), {"output": expression, "input": "x"}
    assert not is_proved(model, decreasing=claim, within=1e-23)
    assert is_proved(model, decreasing=claim, within=1e-6)
