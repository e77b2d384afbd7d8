"""M2, M9 and M10: output activations and losses, model capacity, dropout and batch norm."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nnspec
from nnspec import strategies
from tests.textbook.helpers import (
    SEED_COUNT,
    compile_textbook_spec,
    compute_metric,
    dyadic_arrays,
    fast_settings,
    load_textbook_spec,
    make_spec,
    sigmoid,
    train_and_score,
)


@fast_settings
@given(st.data())
def test_m2_softmax_preserves_the_order_of_the_logits(data):
    network = compile_textbook_spec("m2_softmax")
    params, row = data.draw(strategies.weights(network, -1, 1)), data.draw(strategies.inputs(network))
    logits = network.to_inference(params).compute_logits(network.build_batch(row))["y"]
    probabilities = np.asarray(network.apply(params, row)["y"])
    assert (np.diff(probabilities[np.argsort(logits)]) >= -1e-7).all()


def compute_default_loss(output, logits, target):
    """Return the default loss of `output` for one row of `logits`."""
    network = nnspec.compile(make_spec(len(logits), output | {"weights": np.eye(len(logits))}))
    return network.loss(network.init_numpy_params(0), {"x": logits[None]}, {"y": np.array([target])})


@fast_settings
@given(dyadic_arrays(1), st.integers(0, 1))
def test_m9_binary_output_defaults_to_sigmoid_and_binary_cross_entropy(logits, target):
    probabilities = [1 - sigmoid(logits[0]), sigmoid(logits[0])]
    actual = compute_default_loss({"type": "binary"}, logits, target)
    assert actual == pytest.approx(-np.log(probabilities[target]), abs=1e-4)


@fast_settings
@given(dyadic_arrays(3), st.integers(0, 2))
def test_m9_category_output_defaults_to_softmax_and_categorical_cross_entropy(logits, target):
    probabilities = np.exp(logits) / np.exp(logits).sum()
    actual = compute_default_loss({"type": "category", "classes": ["a", "b", "c"]}, logits, target)
    assert actual == pytest.approx(-np.log(probabilities[target]), abs=1e-4)


def test_m10_larger_network_removes_underfitting():
    spec = load_textbook_spec("m10_too_small", {"hidden.0.units": 16})
    assert train_and_score(spec, "r2", "train").min() > 0.95


def test_m10_smaller_network_reduces_overfitting():
    large_errors = train_and_score(load_textbook_spec("m10_too_large"), "rmse")
    small_errors = train_and_score(load_textbook_spec("m10_too_large", {"hidden": []}), "rmse")
    np.testing.assert_array_less(small_errors, large_errors)


def test_m10_dropout_zeroes_units_in_training_and_rescales_the_rest():
    network = compile_textbook_spec("m10_dropout")

    def compute_output(key):
        squared_output = network.loss(
            network.init_numpy_params(0), {"x": np.ones(1)}, {"y": np.zeros(1)}, key
        )
        return squared_output**0.5

    outputs = jax.jit(jax.vmap(compute_output))(jax.random.split(jax.random.key(0), 2000))
    # The units contribute 1, 2 and 4. At a rate of 0.5, the output is twice the sum of a subset of them.
    np.testing.assert_allclose(np.unique(outputs), range(0, 15, 2), rtol=1e-5)
    assert compute_output(None) == pytest.approx(7)
    assert outputs.mean() == pytest.approx(7, abs=0.5)


def freeze_weights(spec):
    """Return `spec` with unshuffled batches of 2, and a learning rate too small to change a weight."""
    training = {"optimizer": "sgd", "learning_rate": 1e-12, "batch_size": 2, "epochs": 20}
    return nnspec.load_spec(spec, {"training": training | {"shuffle": False, "early_stopping": False}})


def test_m10_training_samples_a_new_dropout_mask_at_each_step():
    spec = freeze_weights(load_textbook_spec("m10_dropout"))
    for model in nnspec.train_runs(spec, SEED_COUNT, {"x": [1, 2], "y": [7, 14]}):
        assert len(set(model.record.history.loss)) > 5
        assert compute_metric(model, "rmse", "train") < 1e-4


def test_m10_batch_norm_uses_batch_statistics_in_training_and_running_averages_in_prediction():
    spec = freeze_weights(make_spec(1, {"type": "number", "weights": [1]}, ["batch_norm"]))
    # Both batches standardise to (-1, 1). Their means are 2 and 22, and their variances are 4.
    x = np.array([[0], [4], [20], [24]])
    model = nnspec.train(spec, {"x": x, "y": [-1, 1, -1, 1]})
    assert model.record.history.loss[-1] < 1e-6
    mean, variance = model.params["hidden.0.mean"], model.params["hidden.0.variance"]
    assert 2 < mean < 22
    assert variance == pytest.approx(4)
    for rows in (x, x[:1]):
        np.testing.assert_allclose(model.predict(rows)["y"], ((rows - mean) / 2).ravel(), rtol=1e-4)
