import pytest

from tests.claims.nets import build_single_property, check_single_claim

NEURON = {
    "inputs": {"a": "binary", "b": "binary"},
    "outputs": {"y": {"type": "number", "weights": [1, 1]}},
}


def get_weight_bounds(spec, where):
    prop = build_single_property(spec, always="y < 5", weights="any", weight_range=[-4, 4], where=where)
    lower, upper = (
        prop.weight_space.to_params(bounds[None]) for bounds in (prop.space.lower[2:], prop.space.upper[2:])
    )
    return {name: (lower[name].ravel().tolist(), upper[name].ravel().tolist()) for name in lower}


def test_inequalities_narrow_only_the_weights_that_they_read():
    bounds = get_weight_bounds(NEURON, "1 <= weight(y, b) < 2 and bias(y) > -9 and weight(y, a) != 3")
    assert bounds == {"outputs.y.weights": ([-4, 1], [4, 2]), "outputs.y.bias": ([-4], [4])}


def test_condition_on_a_frozen_weight_narrows_nothing():
    frozen_layer = {"activation": "relu", "weights": [[1, 1]], "frozen": True}
    spec = NEURON | {"hidden": [frozen_layer], "outputs": {"y": {"type": "number", "weights": [1]}}}
    bounds = get_weight_bounds(spec, "weight(hidden[0][0], a) > 0.5")
    assert bounds == {"outputs.y.weights": ([-4], [4]), "outputs.y.bias": ([-4], [4])}


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("0 <= bias(y) <= 1 and abs(weight(y, a)) < 1 and -1 < weight(y, b) < 1", "tested"),
        ("0 <= bias(y) <= 3.01 and weight(y, a) <= 1 and weight(y, b) <= 1", "refuted"),
        ("bias(y) > 1000", "inconclusive"),
    ],
)
def test_verdict_on_narrowed_weights(where, expected):
    assert check_single_claim(NEURON, always="y < 5", weights="any", where=where).verdict == expected
