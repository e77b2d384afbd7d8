"""Specs with no `training` key reach the expected accuracy."""

import tarfile
from pathlib import Path

import numpy as np
import pytest

import nnspec
from nnspec.training.optimizers import apply_group_lasso

SPEC_DIRECTORY = Path(__file__).parents[2] / "specs"
BINARY_SPEC = {"inputs": {"a": "number", "b": "number"}, "outputs": {"y": "binary"}}
XOR = {"rows": [{"a": a, "b": b, "y": a ^ b} for a in (0, 1) for b in (0, 1)]}
SINE_SPEC = {
    "inputs": {"x": {"type": "number", "range": [-6, 6]}},
    "hidden": [{"units": 16, "activation": "tanh"}],
    "outputs": {"y": "number"},
    "data": {"train": {"generate": "function", "function": "sin(x)"}},
}


def get_metrics(model, split):
    (scores,) = model.score(split).outputs.values()
    return scores.metrics


@pytest.mark.parametrize(
    ("hidden", "rows"),
    [
        ([4], XOR),
        ([{"units": 6, "activation": "tanh"}], {"generate": "moons"}),
        ([16, 16], {"generate": "spirals"}),
    ],
    ids=["xor", "moons", "spirals"],
)
def test_textbook_data_is_learned_on_every_seed(hidden, rows):
    models = nnspec.train_runs(BINARY_SPEC | {"hidden": hidden, "data": {"train": rows}}, 6)
    assert min(get_metrics(model, "train")["accuracy"] for model in models) >= 0.95


def test_sine_is_learned_on_every_seed():
    assert max(get_metrics(model, "train")["rmse"] for model in nnspec.train_runs(SINE_SPEC, 6)) < 0.1


def test_run_with_restarts_matches_its_vectorized_run():
    spec = BINARY_SPEC | {"hidden": [2], "data": {"train": XOR}}
    vectorized_losses = [get_metrics(model, "train")["log_loss"] for model in nnspec.train_runs(spec, 4)]
    single_losses = [
        get_metrics(nnspec.train(spec | {"training": {"seed": seed}}), "train")["log_loss"]
        for seed in range(4)
    ]
    assert single_losses == pytest.approx(vectorized_losses, abs=0.01)


@pytest.fixture(scope="module")
def noisy_fit():
    """A model with two informative columns among 20, test rows, and their true probabilities."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(8000, 20))
    probability = 1 / (1 + np.exp(1 - 2 * x[:, 0] - 2 * np.sin(2 * x[:, 1])))
    spec = {"inputs": {"x": {"type": "vector", "size": 20}}, "hidden": [64, 64], "outputs": {"y": "binary"}}
    model = nnspec.train(spec, {"x": x[:4000], "y": rng.random(4000) < probability[:4000]})
    return model, x[4000:], probability[4000:]


def test_probabilities_are_calibrated(noisy_fit):
    model, x, probability = noisy_fit
    predicted = model.predict({"x": x})["y_probability"].to_numpy()
    deciles = np.argsort(predicted).reshape(10, -1)
    calibration_error = np.abs((predicted - probability)[deciles].mean(axis=1)).mean()
    assert calibration_error < 0.05
    assert predicted.min() < 0.005


def test_nonlinear_column_gets_the_most_knots(noisy_fit):
    knots = noisy_fit[0].fitted.inputs["x"].knots
    assert max(knots, key=lambda column: len(knots[column])) == 1


def test_input_decay_zeroes_weights_of_a_constant_column():
    rows = {"a": np.linspace(-1, 1, 200), "b": np.ones(200), "y": np.arange(200) > 99}
    varying_weights, constant_weights = nnspec.train(BINARY_SPEC | {"hidden": [32]}, rows).params[
        "hidden.0.weights"
    ]
    assert varying_weights.any()
    assert not constant_weights.any()


def test_input_decay_stops_at_zero():
    shrunk = apply_group_lasso(np.array([[3.0, -3.0], [0.5, 0.5], [0.0, 0.0]]), np.ones((3, 1)))
    np.testing.assert_allclose(shrunk, [[2, -2], [0, 0], [0, 0]], atol=1e-6)


def test_declared_optimizer_disables_decay_and_restarts():
    training = {"optimizer": "adam", "epochs": 1}
    spec = {"inputs": {"x": {"type": "vector", "size": 4}}, "hidden": [32], "outputs": {"y": "category"}}
    config = nnspec.train(spec | {"data": {"train": {"sample": "iris"}}, "training": training}).record.config
    assert (config.weight_decay, config.input_decay, config.restart_count) == (0, 0, 1)


def test_vehicles_spec_beats_guessing_after_two_epochs(shared_data, tmp_path):
    with tarfile.open(shared_data / "vehicles.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    spec = nnspec.load_spec(SPEC_DIRECTORY / "vehicles.yaml", {"training.epochs": 2}, tmp_path)
    assert nnspec.train(spec).score("test").outputs["vehicle"].metrics["accuracy"] > 0.4
