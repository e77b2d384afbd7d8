"""Bounds that touch an unconditional constant bound, where `price` can be 0."""

import numpy as np
import polars as pl
import pytest

import nnspec
from tests.compiler.constraints.cases import INPUTS, build_random_model, build_spec, generate_rows
from tests.compiler.constraints.test_construction import (
    assert_proved,
    build_relation,
    build_rule,
    is_proved_by_layers,
    predict_directly,
    predict_with_onnx,
    to_arrays,
)

KEYS = {"inputs": INPUTS | {"price": {"type": "number", "range": [0, 1000]}}}
PRICES = np.resize([0, 1e-30, 1e-9, 1e-5, 1e-3, 0.01, 0.1, 1, 30, 1000], 512)
ROWS = generate_rows(512, seed=2).with_columns(price=pl.Series(PRICES))


@pytest.mark.parametrize(
    ("rules", "is_satisfied"),
    [
        ([("0 <= y <= 0.5 * price",)], lambda t: (t["y"] >= 0) & (t["y"] <= 0.5 * t["price"])),
        ([("0 <= y <= min(price / 3, 70)",)], lambda t: (t["y"] >= 0) & (t["y"] <= t["price"] / 3)),
        ([("y >= 0",), ("y == 0", "x >= 5")], lambda t: (t["y"] >= 0) & ((t["x"] < 5) | (t["y"] == 0))),
        (
            [("0 <= y <= 100",), ("y >= 100", "tier == 'gold'"), ("y <= 0", "tier == 'bronze'")],
            lambda t: ((t["tier"] != "gold") | (t["y"] == 100)) & ((t["tier"] != "bronze") | (t["y"] == 0)),
        ),
        (
            [("y >= 0.1",), ("y == 0.1", "x >= 5")],
            lambda t: (t["y"] >= 0.1) & (t["y"][t["x"] >= 5].max() < 0.11),
        ),
        ([("y >= 7",), ("y <= 7",)], lambda t: t["y"] == 7),
        ([("0 <= y <= z <= price",)], lambda t: (t["y"] >= 0) & (t["y"] <= t["z"]) & (t["z"] <= t["price"])),
        ([("0 <= z <= y <= price",)], lambda t: (t["z"] >= 0) & (t["z"] <= t["y"]) & (t["y"] <= t["price"])),
        ([("0 <= y <= z",), ("z == 0", "x >= 5")], lambda t: (t["x"] < 5) | ((t["y"] == 0) & (t["z"] == 0))),
        ([("all(v >= 0) and sum(v) <= price",)], lambda t: t["v0"] + t["v1"] + t["v2"] <= t["price"]),
    ],
)
def test_touching_bounds_are_proved_and_hold_exactly(rules, is_satisfied):
    model = build_random_model([build_rule(*rule) for rule in rules], **KEYS)
    assert_proved(model)
    for predict in predict_directly(model), predict_with_onnx(model):
        outputs = {name: array.astype(float) for name, array in predict(ROWS).items() if name[0] in "yzv"}
        assert is_satisfied(to_arrays(ROWS) | outputs).all()


@pytest.mark.parametrize(
    "rules",
    [
        [("0 < y <= 0.5 * price",)],
        [("0 <= y < 0.5 * price",)],
        [("y > 0",), ("y == 0", "x >= 5")],
        [("0.5 * price <= y <= price",)],
    ],
)
def test_other_ties_are_rejected(rules):
    with pytest.raises(nnspec.NnspecError, match="leave no room for float32 rounding"):
        nnspec.compile(build_spec([build_rule(*rule) for rule in rules], **KEYS), ROWS)


def test_a_relu_output_is_exactly_zero():
    claims = [build_rule("y >= 0"), build_rule("y == 0", "x >= 5")]
    model = build_random_model(claims, outputs={"y": {"type": "number", "activation": "relu"}})
    assert_proved(model)
    assert not model.predict(ROWS.filter(pl.col("x") >= 5))["y"].to_numpy().any()
    assert not is_proved_by_layers(model, build_rule("y > 0"))


def test_an_exact_bound_proves_nothing_stricter():
    claims = [build_rule("0 <= y <= 0.5 * price"), build_relation("increasing", "y", "price")]
    model = build_random_model(claims, **KEYS)
    assert_proved(model)
    for condition in ["y > 0", "y >= 1e-40", "y < 0.5 * price", "y <= 0.5 * price - 1e-20", "y != 0"]:
        assert not is_proved_by_layers(model, build_rule(condition)), condition
    assert not is_proved_by_layers(model, build_rule("y <= 0.5 * price"), {"inputs.price.range": [-1e-20, 1]})


def test_fine_tuning_starts_from_the_same_predictions():
    keys = KEYS | {"outputs": {"y": {"type": "number"}}}
    model = nnspec.train(build_spec([], **keys), generate_rows(200))
    expected = model.predict(ROWS)["y"].to_numpy()
    keys["training"] = {"epochs": 1, "learning_rate": 1e-12, "early_stopping": False}
    for claims, limit in ([build_rule("0 <= y <= 100 * price")], 100 * PRICES), ([], np.inf):
        model = nnspec.train(build_spec(claims, **keys), generate_rows(200), init=model)
        np.testing.assert_allclose(model.predict(ROWS)["y"], np.clip(expected, 0, limit), atol=0.5)
