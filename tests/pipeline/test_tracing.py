"""Traces against derivations by hand, finite differences and `train`."""

import json
import math

import numpy as np
import pytest

import nnspec
from nnspec.compiler.raw_weights import compute_raw_layers
from nnspec.report.teaching.trace_tables import describe_trace

SIGMOID_NET = {
    "inputs": {"x1": "number", "x2": "number"},
    "hidden": [{"activation": "sigmoid", "weights": [[0.1, 0.4], [-0.2, 0.3]], "bias": [0, 0.1]}],
    "outputs": {"y": {"type": "number", "activation": "sigmoid", "weights": [[0.5, -0.6]], "bias": [0.2]}},
    "data": {"train": {"rows": [{"x1": 1, "x2": 0.1, "y": 0.9}]}},
    "training": {"optimizer": "sgd", "learning_rate": 0.5, "epochs": 3},
}
OR_ROWS = [(0, 0, 0), (0, 1, 1), (1, 0, 1), (1, 1, 1)]
OR_PERCEPTRON = {
    "inputs": {"x1": "binary", "x2": "binary"},
    "outputs": {"y": {"type": "binary", "activation": "step"}},
    "data": {"train": {"rows": [dict(zip(("x1", "x2", "y"), row, strict=True)) for row in OR_ROWS]}},
    "training": {"rule": "perceptron"},
}


def generate_rows(row_count):
    rng = np.random.default_rng(0)
    size, color = rng.uniform(100, 200, row_count).round(1), rng.choice(["red", "green"], row_count)
    return {"color": color, "size": size, "price": (3 * size + rng.normal(0, 60, row_count)).round(2)}


def build_price_spec(hidden, **training):
    inputs = {"color": "category", "size": "number"}
    return {"inputs": inputs, "hidden": hidden, "outputs": {"price": "number"}, "training": training}


def assert_ends_with_trained_weights(trace, model):
    assert trace.is_complete
    np.testing.assert_equal(trace.steps[-1].stored_parameters, model.params)


def test_sigmoid_net_matches_the_chain_rule_by_hand():
    trace = nnspec.trace(SIGMOID_NET, 10)
    x, target = np.array([1, 0.1]), 0.9
    w, b, v, c = np.array([[0.1, 0.4], [-0.2, 0.3]]), np.array([0, 0.1]), np.array([0.5, -0.6]), 0.2
    assert len(trace.steps) == 3
    for step in trace.steps:
        hidden_sums = w @ x + b
        hidden = 1 / (1 + np.exp(-hidden_sums))
        output_sum = v @ hidden + c
        y = 1 / (1 + math.exp(-output_sum))
        output_error = 2 * (y - target) * y * (1 - y)
        hidden_errors = output_error * v * hidden * (1 - hidden)
        gradients = np.outer(hidden_errors, x), hidden_errors, output_error * hidden, output_error
        w, b, v, c = (value - 0.5 * slope for value, slope in zip((w, b, v, c), gradients, strict=True))
        expected = {
            "pre_activations": (hidden_sums, output_sum),
            "activations": (hidden, y),
            "error_signals": (hidden_errors, output_error),
            "gradients": (gradients[0].T, *gradients[1:]),
            "parameters": (w.T, b, v, c),
        }
        for field, arrays in expected.items():
            for actual, array in zip(getattr(step, field).values(), arrays, strict=True):
                np.testing.assert_allclose(actual.ravel(), np.ravel(array), atol=1e-6, err_msg=field)
        assert (step.inputs, step.targets) == ({"x1": [1], "x2": [0.1]}, {"y": [0.9]})
        assert step.loss == pytest.approx((y - target) ** 2, abs=1e-6)
    assert trace.notes == []
    np.testing.assert_equal(trace.steps[-1].parameters, nnspec.train(SIGMOID_NET).params)


def test_perceptron_matches_the_rule_by_hand():
    trace, weights = nnspec.trace(OR_PERCEPTRON, 1000), np.zeros(3)
    for index, step in enumerate(trace.steps):
        x1, x2, y = OR_ROWS[index % 4]
        signed_row = np.array([x1, x2, 1]) * (2 * y - 1)
        is_mistake = weights @ signed_row <= 0
        weights += is_mistake * signed_row
        assert (step.epoch, step.rows) == (index // 4 + 1, [index % 4])
        assert step.mistakes == [index % 4] * int(is_mistake)
        assert [*step.parameters["outputs.y.weights"][:, 0], *step.parameters["outputs.y.bias"]] == [*weights]
    model = nnspec.train(OR_PERCEPTRON)
    assert sum(len(step.mistakes) for step in trace.steps) == model.record.updates
    assert_ends_with_trained_weights(trace, model)


def test_scaled_net_is_traced_in_raw_units():
    rows = generate_rows(5)
    spec = build_price_spec([{"units": 2, "activation": "tanh"}], optimizer="adam", batch_size=2, epochs=2)
    trace = nnspec.trace(spec, 6, rows)

    def compute_loss(params, indices):
        colors = rows["color"][indices, None] == np.array(trace.network.fitted.inputs["color"].classes)
        sums = np.hstack([rows["size"][indices, None], colors]) @ params["hidden.0.weights"]
        hidden = np.tanh(sums + params["hidden.0.bias"])
        prices = hidden @ params["outputs.price.weights"] + params["outputs.price.bias"]
        return np.sum((prices[:, 0] - rows["price"][indices]) ** 2) * 3 / 5

    assert sorted(row for step in trace.steps[:3] for row in step.rows) == [0, 1, 2, 3, 4]
    for step in trace.steps:
        before = trace.get_parameters_before(step)
        assert step.inputs["size"] == pytest.approx(rows["size"][step.rows], abs=1e-9)
        assert step.targets["price"] == rows["price"][step.rows].tolist()
        assert step.loss == pytest.approx(compute_loss(before, step.rows), rel=1e-4)
        assert step.error_signals["hidden.0"].sum(axis=0) == pytest.approx(
            step.gradients["hidden.0.bias"], rel=1e-3
        )
        for name, gradient in step.gradients.items():
            direction = np.random.default_rng(0).normal(size=gradient.shape) * 1e-7
            losses = [compute_loss(before | {name: before[name] + s * direction}, step.rows) for s in (1, -1)]
            assert np.sum(gradient * direction) == pytest.approx((losses[0] - losses[1]) / 2, rel=1e-3)
    model = nnspec.train(spec, rows)
    assert_ends_with_trained_weights(trace, model)
    _, output = compute_raw_layers(model.network, model.inference)
    assert trace.steps[-1].parameters["outputs.price.weights"] == pytest.approx(output.weights.T)


def test_ensemble_is_traced_with_the_loss_of_each_member():
    rows = generate_rows(4)
    spec = build_price_spec([3, 3], ensemble_size=2, epochs=2)
    trace = nnspec.trace(spec, 2, rows)
    for step in trace.steps:
        before = trace.get_parameters_before(step)
        hidden = step.activations["hidden.1"].reshape(4, 2, 3)  # [rows, members, units]
        weights, bias = before["outputs.price.weights"].reshape(2, 3), before["outputs.price.bias"]
        prices = (hidden * weights).sum(axis=2) + bias
        errors = prices - rows["price"][:, None]
        expected = [
            (step.pre_activations["outputs.price"], prices.mean(axis=1)),
            (step.row_losses, np.square(errors).mean(axis=1)),
            (step.error_signals["outputs.price"], 2 * errors.mean(axis=1) / 4),
            (step.gradients["outputs.price.weights"], 2 * (errors[..., None] * hidden).mean(axis=0) / 2),
        ]
        for actual, array in expected:
            np.testing.assert_allclose(actual.ravel(), array.ravel(), rtol=1e-4)
    assert "2 members" in describe_trace(trace)
    assert_ends_with_trained_weights(trace, nnspec.train(spec, rows))


def test_dropout_mask_is_that_of_the_update():
    hidden = [{"weights": [[1]] * 6, "bias": [0] * 6}, {"type": "dropout", "rate": 0.5}]
    spec = SIGMOID_NET | {"inputs": {"x1": "number"}, "hidden": hidden, "outputs": {"y": "number"}}
    trace = nnspec.trace(spec, 3, {"x1": [1], "y": [2]}, overrides={"training.learning_rate": 0.01})
    assert len({(step.activations["hidden.1"] == 0).tobytes() for step in trace.steps}) > 1
    for step in trace.steps:
        gradient = step.activations["hidden.1"].T * step.error_signals["outputs.y"]
        assert step.updates["outputs.y.weights"] == pytest.approx(-0.01 * gradient, abs=1e-6)


@pytest.mark.parametrize(
    ("spec", "note"),
    [
        (build_price_spec([]), "L-BFGS"),
        (
            build_price_spec([8, "batch_norm"], learning_rate=0.3, schedule="constant", epochs=40),
            "Early stop",
        ),
    ],
    ids=["lbfgs", "early stopping"],
)
def test_trace_ends_with_the_weights_that_train_keeps(spec, note):
    trace = nnspec.trace(spec, 10_000, generate_rows(60))
    assert note in " ".join(trace.notes)
    assert_ends_with_trained_weights(trace, nnspec.train(spec, generate_rows(60)))


def test_trace_follows_the_restart_that_train_keeps(monkeypatch):
    monkeypatch.setattr("nnspec.data.defaults.DEFAULT_STEP_COUNT", 10)
    spec = build_price_spec([2], seed=1)
    model = nnspec.train(spec, generate_rows(8))
    assert model.record.restart_index > 0
    assert_ends_with_trained_weights(nnspec.trace(spec, 100, generate_rows(8)), model)


def test_divergence_is_traced_as_valid_json():
    spec = build_price_spec([], optimizer="sgd", learning_rate=1e12, epochs=50)
    trace = nnspec.trace(spec, 50, generate_rows(8))
    assert json.loads(json.dumps(trace.to_json(), allow_nan=False))["steps"][-1]["loss"] is None
    assert not trace.is_complete
    assert "overflowed" in describe_trace(trace)


def test_large_net_prints_a_bounded_table_and_refuses_a_huge_trace():
    spec, rows = build_price_spec([300, 300], early_stopping=False), generate_rows(100)
    assert len(describe_trace(nnspec.trace(spec, 1, rows)).splitlines()) < 100
    with pytest.raises(nnspec.NnspecError, match=r"Trace at most \d+ steps"):
        nnspec.trace(spec, 100, rows)


def test_command_prints_json_and_a_table(cli, tmp_path):
    (path := tmp_path / "or.json").write_text(json.dumps(OR_PERCEPTRON))
    first, second = json.loads(cli("trace", path, "--steps", 2, "--json").out)["steps"]
    assert first.keys() >= {"inputs", "pre_activations", "activations", "loss", "gradients", "parameters"}
    assert second["gradients"] == {"outputs.y.weights": [[0], [-1]], "outputs.y.bias": [-1]}
    assert " ".join(cli("trace", path, "--steps", 2).out.split()).endswith("2 1 1 0 1 -1 1 yes 0 1 0")


@pytest.mark.parametrize(
    ("spec", "steps", "message"),
    [
        (SIGMOID_NET, 0, "steps must be at least 1"),
        ({key: value for key, value in SIGMOID_NET.items() if key != "training"}, 1, "nothing is trained"),
        ({"inputs": {"x": "number"}, "outputs": {"y": "number"}}, 1, "no rows to learn"),
        (
            OR_PERCEPTRON
            | {"inputs": {"x1": "text", "x2": "binary"}, "training": {}, "outputs": {"y": "binary"}},
            1,
            "text input",
        ),
        ("model.safetensors", 1, "Trace its spec"),
    ],
)
def test_untraceable_input_is_an_error_that_names_the_cause(spec, steps, message):
    with pytest.raises(nnspec.NnspecError, match=message):
        nnspec.trace(spec, steps)
