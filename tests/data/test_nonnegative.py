"""Outputs that are clamped at 0."""

import numpy as np
import onnxruntime
import pytest

import nnspec
from nnspec.errors import NnspecError
from nnspec.report.model_text import describe_network

X = np.linspace(0, 10, 200)
PROBES = {"x": np.linspace(-1e4, 1e4, 201)}


def build_spec(hidden=(32,), **output):
    return {"inputs": {"x": "number"}, "hidden": list(hidden), "outputs": {"y": {"type": "number", **output}}}


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (0, 1e-9), (7, 1e7), (1000, 0.3)])
def test_no_runtime_predicts_a_negative_value(offset, scale, tmp_path):
    model = nnspec.train(build_spec() | {"training": {"epochs": 10}}, {"x": X, "y": (X + offset) * scale})
    nnspec.export_onnx(model, tmp_path / "model.onnx")
    for predictions in (
        model.predict(PROBES)["y"].to_numpy(),
        model.network.apply(model.params, PROBES)["y"],
        onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, PROBES)[0],
    ):
        assert 0 <= predictions.min() <= (0.01 if offset == 1000 else 0)
    assert "never negative" in describe_network(model.network)


@pytest.mark.parametrize(
    ("spec", "y", "expected"),
    [
        (build_spec(), X - 1, False),
        (build_spec(nonnegative=False), X, False),
        (build_spec(activation="softplus"), X, False),
        (build_spec([4]), X, False),
        (build_spec([], weights=[1], bias=-3), X, False),
        (build_spec([], nonnegative=True), X, True),
    ],
)
def test_only_wide_networks_are_clamped_by_default(spec, y, expected):
    assert nnspec.compile(spec, {"x": X, "y": y}).fitted.outputs["y"].is_nonnegative == expected


def test_a_declared_clamp_applies_to_declared_weights():
    model = nnspec.train(build_spec([], weights=[1], bias=-3, nonnegative=True))
    assert model.predict({"x": [1, 5]})["y"].to_list() == [0, 2]


def test_a_declared_clamp_rejects_negative_targets_and_activations():
    with pytest.raises(NnspecError, match="negative target -1"):
        nnspec.compile(build_spec(nonnegative=True), {"x": X[:40], "y": X[:40] - 1})
    with pytest.raises(NnspecError, match="clamps a linear output"):
        nnspec.compile(build_spec(nonnegative=True, activation="tanh"))


def test_enforced_claims_combine_with_the_clamp():
    claims = {
        "bounded": {"always": "0 <= y <= 8", "enforce": True},
        "monotone": {"increasing": {"output": "y", "input": "x"}, "enforce": True},
    }
    model = nnspec.train(build_spec() | {"claims": claims, "training": {"epochs": 10}}, {"x": X, "y": X})
    assert [result.verdict for result in nnspec.check(model)] == ["proved"] * 2


def test_fine_tuning_on_negative_targets_lifts_the_clamp():
    spec = build_spec() | {"training": {"epochs": 10}}
    model = nnspec.train(spec, {"x": X, "y": X})
    assert nnspec.train(spec, {"x": X, "y": X}, init=model).fitted.outputs["y"].is_nonnegative
    assert nnspec.train(spec, {"x": X, "y": X - 5}, init=model).predict({"x": [0]})["y"][0] < 0
