"""P1 to P9. `w` is (bias, weights...), and applies to rows that are augmented with a leading 1."""

from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import nnspec
from nnspec import strategies
from nnspec.compiler.raw_weights import compute_raw_layers
from tests.textbook.helpers import (
    apply_spec,
    compile_textbook_spec,
    dyadic_arrays,
    fast_settings,
    get_spec_path,
    load_textbook_spec,
    make_spec,
)

ROW_COUNT = 6
WEIGHTS, POINTS = dyadic_arrays(3), dyadic_arrays(ROW_COUNT, 2)
LABELS = arrays(int, ROW_COUNT, elements=st.sampled_from([1, -1]), fill=st.nothing())
OR_INPUTS, OR_LABELS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]]), np.array([-1, 1, 1, 1])
MARGINS = (0.02, 0.05, 0.15, 0.5)
RUN_COUNT = 8


def predict_labels(w, x):
    output = {"type": "number", "activation": "sign", "weights": w[1:], "bias": w[:1]}
    return apply_spec(make_spec(2, output), x)


def augment_rows(x):
    return np.column_stack([np.ones(len(x)), x])


def is_misclassified(w, x, y):
    """Return a mask of the misclassified rows, which include those on the decision boundary."""
    return y * (augment_rows(x) @ w) <= 0


def get_weight_vector(model):
    return np.append(model.params["outputs.y.bias"], model.params["outputs.y.weights"])


@jax.jit
def compute_criterion(w, x, y):
    params = {"outputs.y.bias": w[:1], "outputs.y.weights": w[1:, None]}
    return compile_textbook_spec("p7_one_update").loss(params, {"x": x}, {"y": y})


@fast_settings
@given(st.integers(1, 1000))
def test_p1_perceptron_is_one_layer_of_input_size_plus_one_weights(input_size):
    network = nnspec.compile(load_textbook_spec("p1_perceptron", {"inputs.x.size": input_size}))
    (layer,) = compute_raw_layers(network, network.to_inference(network.init_numpy_params(0)))
    assert layer.weights.size + layer.bias.size == network.parameter_count == input_size + 1


@fast_settings
@given(WEIGHTS, POINTS)
def test_p2_constant_input_is_equivalent_to_a_bias(w, x):
    spec_without_bias = make_spec(3, {"type": "number", "activation": "sign", "weights": w, "bias": False})
    expected = np.where(augment_rows(x) @ w >= 0, 1, -1)
    np.testing.assert_array_equal(apply_spec(spec_without_bias, augment_rows(x)), expected)
    np.testing.assert_array_equal(predict_labels(w, x), expected)


@fast_settings
@given(st.floats(1e-20, 1e20))
def test_p3_positive_scaling_of_weights_preserves_predictions(scale):
    np.testing.assert_array_equal(predict_labels(scale * np.array([-0.5, 1, 1]), OR_INPUTS), OR_LABELS)


@fast_settings
@given(WEIGHTS, POINTS)
def test_p4_both_decision_regions_are_convex(w, x):
    fractions = np.linspace(0, 1, 17)[:, None]
    for start, end in zip(x[::2], x[1::2], strict=True):
        labels = predict_labels(w, start + fractions * (end - start))
        assert np.count_nonzero(np.diff(labels)) <= 1


@fast_settings
@given(WEIGHTS.filter(lambda w: w[1:].any()), dyadic_arrays(3, 1))
def test_p4_weights_are_normal_to_the_boundary_and_bias_sets_its_offset(w, distances):
    bias, normal = w[0], w[1:]
    boundary_points = -bias * normal / (normal @ normal) + distances * [-normal[1], normal[0]]
    x = np.vstack([boundary_points + 0.01 * normal, boundary_points - 0.01 * normal])
    np.testing.assert_array_equal(predict_labels(w, x), [1, 1, 1, -1, -1, -1])


@given(WEIGHTS, POINTS, LABELS)
def test_p5_criterion_sums_over_misclassified_rows_and_is_non_negative(w, x, y):
    expected = np.sum(-y * (augment_rows(x) @ w), where=is_misclassified(w, x, y))
    assert compute_criterion(w, x, y) == expected >= 0


@fast_settings
@given(WEIGHTS, POINTS)
def test_p5_criterion_is_zero_when_every_prediction_is_correct(w, x):
    assert compute_criterion(w, x, predict_labels(w, x).astype(int)) == 0


def test_p6_criterion_is_not_monotone_in_the_error_count():
    weight_vectors = np.array([[-0.5, 0.25, 0.25], [10.0, 1, 1]])
    assert [np.count_nonzero(predict_labels(w, OR_INPUTS) != OR_LABELS) for w in weight_vectors] == [2, 1]
    assert [compute_criterion(w, OR_INPUTS, OR_LABELS) for w in weight_vectors] == [0.5, 10]


@given(WEIGHTS, POINTS, LABELS)
def test_p7_gradient_is_minus_the_sum_of_y_x_over_misclassified_rows(w, x, y):
    mask = is_misclassified(w, x, y)
    np.testing.assert_array_equal(jax.grad(compute_criterion)(w, x, y), -y[mask] @ augment_rows(x)[mask])


@pytest.mark.parametrize(("hinge", "slope_at_zero"), [(jax.nn.relu, 0), (lambda x: jnp.maximum(x, 0), 0.5)])
def test_p7_relu_and_maximum_differ_from_the_masked_gradient_on_the_boundary(hinge, slope_at_zero):
    signed_rows, zero_weights = OR_LABELS[:, None] * augment_rows(OR_INPUTS), np.zeros(3)
    masked_gradient = jax.grad(compute_criterion)(zero_weights, OR_INPUTS, OR_LABELS)
    np.testing.assert_array_equal(masked_gradient, [-2, -2, -2])
    hinge_gradient = jax.jit(jax.grad(lambda w: hinge(-signed_rows @ w).sum()))(zero_weights)
    np.testing.assert_array_equal(hinge_gradient, slope_at_zero * masked_gradient)


@pytest.mark.parametrize("batch_size", [1, ROW_COUNT])
@fast_settings
@given(x=POINTS, y=LABELS, learning_rate=st.sampled_from([0.25, 1, 2]))
def test_p7_training_matches_the_reference_update_rule(batch_size, x, y, learning_rate):
    epoch_count = 3
    w, update_count = np.zeros(3), 0
    for _, batch_indices in product(range(epoch_count), np.arange(ROW_COUNT).reshape(-1, batch_size)):
        error_indices = batch_indices[is_misclassified(w, x[batch_indices], y[batch_indices])]
        w += learning_rate * y[error_indices] @ augment_rows(x)[error_indices]
        update_count += len(error_indices)
    training = {
        "rule": "perceptron",
        "learning_rate": learning_rate,
        "batch_size": batch_size,
        "epochs": epoch_count,
    }
    model = nnspec.train(load_textbook_spec("p7_one_update", {"training": training}), {"x": x, "y": y})
    np.testing.assert_array_equal(get_weight_vector(model), w)
    assert model.record.updates == update_count


def assert_converges(input_size, row_count, min_margin, batch_size, first_seed):
    """Assert Novikoff's bound, multiplied by `batch_size`, on `RUN_COUNT` generated separable data sets."""
    overrides = {
        "inputs.x.size": input_size,
        "data.train.rows": row_count,
        "data.train.margin": min_margin,
        "training.batch_size": batch_size,
        "training.epochs": 100_000,
    }
    spec = load_textbook_spec("p8_convergence", overrides)
    for model in nnspec.train_runs(spec, RUN_COUNT, first_seed=first_seed):
        table, record = model.splits.train, model.record
        x, labels = table.get_numeric("x"), table.get_categorical("y")
        assert record.converged
        assert not is_misclassified(get_weight_vector(model), x, np.array(labels.values)[labels.codes]).any()
        radius, margin = np.linalg.norm(augment_rows(x), axis=1).max(), record.dataset_statistics["margin"]
        assert record.dataset_statistics["radius"] == pytest.approx(radius)
        assert margin >= min_margin
        assert 1 <= record.updates <= batch_size * (radius / margin) ** 2


@pytest.mark.parametrize("input_size", [1, 2, 8, 40])
def test_p8_online_training_converges_within_the_bound_on_512_data_sets(input_size):
    for index, (row_count, margin) in enumerate(product((2, 10, 60, 250), MARGINS)):
        first_seed = 1000 * input_size + RUN_COUNT * index
        assert_converges(input_size, row_count, margin, batch_size=1, first_seed=first_seed)


@pytest.mark.parametrize(("input_size", "row_count"), [(1, 10), (3, 200), (20, 50)])
def test_p8_full_batch_training_converges_within_row_count_times_the_bound(input_size, row_count):
    for index, margin in enumerate(MARGINS):
        assert_converges(input_size, row_count, margin, batch_size=row_count, first_seed=RUN_COUNT * index)


@fast_settings
@given(strategies.separable(size=2))
def test_p8_bound_holds_on_data_from_the_separable_strategy(dataset):
    spec = load_textbook_spec("p7_one_update", {"training": {"rule": "perceptron", "epochs": 100_000}})
    model = nnspec.train(spec, {"x": dataset.x, "y": dataset.y})
    np.testing.assert_array_equal(model.predict(dataset.x)["y"], dataset.y)
    assert model.record.updates <= (dataset.radius / dataset.margin) ** 2


def test_p9_training_on_xor_stops_and_reports_non_convergence(cli, tmp_path):
    result = cli("train", get_spec_path("p9_xor"), "-o", tmp_path / "xor.safetensors")
    assert result.status == 0
    assert "did not converge in 100 epochs" in result.err
