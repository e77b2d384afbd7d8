"""G7 and G8: digit classification under input corruption, and one-vs-all classification."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import nnspec
from tests.textbook.helpers import (
    SEED_COUNT,
    compile_textbook_spec,
    dyadic_arrays,
    fast_settings,
    load_textbook_spec,
)


def add_noise(pixels, max_intensity, rng):
    return np.clip(pixels + rng.normal(0, 0.2 * max_intensity, pixels.shape), 0, max_intensity)


def compute_accuracies(model, max_intensity):
    """Return the test accuracy on clean images, noisy images, and noisy images with 30% of pixels zeroed."""
    table, rng = model.splits.test, np.random.default_rng(model.record.config.seed)
    pixels, labels = table.get_numeric("pixels"), table.get_categorical("digit")
    expected = np.array(labels.values, int)[labels.codes]
    noisy = add_noise(pixels, max_intensity, rng)
    masked = add_noise(pixels, max_intensity, rng) * (rng.random(pixels.shape) > 0.3)
    predicted = model.predict(np.concatenate([pixels, noisy, masked]))["digit"].to_numpy()
    return np.mean(predicted.reshape(3, -1) == expected, axis=1)


def test_g7_classifier_tolerates_noisy_and_masked_digits():
    for model in nnspec.train_runs(load_textbook_spec("g7_digits"), SEED_COUNT):
        np.testing.assert_array_less([0.94, 0.88, 0.55], compute_accuracies(model, max_intensity=16))


def test_g7_classifier_tolerates_noisy_and_masked_mnist(shared_data):
    paths = {split: str(shared_data / "splits" / f"mnist-{split}.parquet") for split in ("train", "test")}
    overrides = {
        "inputs.pixels": {"type": "vector", "columns": "pixel*", "range": [0, 255], "bins": 0},
        "data": paths,
        "training.epochs": 2,
        "training.learning_rate": 0.003,
        "training.batch_size": 128,
    }
    model = nnspec.train(load_textbook_spec("g7_digits", overrides))
    np.testing.assert_array_less([0.95, 0.88, 0.75], compute_accuracies(model, max_intensity=255))


@fast_settings
@given(st.integers(0, 1000), dyadic_arrays(8, 2, max_magnitude=1), arrays(int, 8, elements=st.integers(0, 3)))
def test_g8_one_vs_all_loss_sums_binary_cross_entropy_over_one_hot_targets(seed, features, labels):
    network = compile_textbook_spec("g8_one_vs_all")
    params, inputs = network.init_numpy_params(seed), {"features": features}
    probabilities, one_hot = np.asarray(network.apply(params, inputs)["kind"], float), np.eye(4)[labels]
    class_losses = -np.log(np.where(one_hot, probabilities, 1 - probabilities))
    actual = network.loss(params, inputs, {"kind": labels})
    np.testing.assert_allclose(actual, class_losses.sum(axis=1).mean(), rtol=1e-3)
