import jax
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import nnspec
from nnspec.compiler.features import FEATURES
from nnspec.data.knots import compute_bin_means, select_significant_knots

ROW_COUNT = 1000
rng = np.random.default_rng(0)
X, NOISE = rng.uniform(-1, 1, ROW_COUNT), rng.normal(0, 0.05, ROW_COUNT)


def compile_network(x, y, hidden=(32,), **keys):
    spec = {"inputs": {"x": {"type": "number", **keys}}, "hidden": list(hidden), "outputs": {"y": "number"}}
    return nnspec.compile(spec | {"data": {"validation": 0}}, {"x": x, "y": y})


def get_knots(*arguments, **keys):
    return compile_network(*arguments, **keys).fitted.inputs["x"].knots.get(0, [])


def compute_features(network, x):
    model = network.to_inference(network.init_numpy_params(0))
    return np.asarray(model.evaluate_nodes(network.build_batch({"x": x}))[FEATURES])


def test_knot_is_selected_at_the_slope_change():
    knots = select_significant_knots(X, (np.abs(X - 0.4) + NOISE)[:, None]).tolist()
    assert len(knots) <= 3
    assert pytest.approx(0.4, abs=0.05) in knots


def test_spike_gets_knots_at_its_value_and_both_neighbors():
    column = np.arange(ROW_COUNT) % 50.0
    assert select_significant_knots(column, ((column == 17) + NOISE)[:, None]).tolist() == [16, 17, 18]


@pytest.mark.parametrize("y", [NOISE, 3 * X + NOISE, 3 * X, 0 * X], ids=["noise", "line", "exact", "flat"])
def test_linear_or_uninformative_column_has_no_knots(y):
    assert len(select_significant_knots(X, y[:, None])) == 0


def test_only_numeric_targets_get_quantile_bins():
    assert len(get_knots(X, NOISE)) == 17
    spec = {"inputs": {"x": "number"}, "hidden": [32], "outputs": {"y": "binary"}}
    assert nnspec.compile(spec, {"x": X, "y": NOISE > 0}).fitted.inputs["x"].knots == {}


@pytest.mark.parametrize("hidden", [[], [8], [{"units": 32, "activation": "linear"}]])
def test_narrow_and_linear_networks_get_no_bins_by_default(hidden):
    assert get_knots(X, np.abs(X), hidden) == []


def test_declared_bins_are_quantiles_or_disabled():
    assert get_knots(X, np.abs(X), bins=4) == pytest.approx(np.quantile(X, [0, 0.25, 0.5, 0.75, 1]))
    assert get_knots(X, np.abs(X), bins=0) == []


def test_declared_bins_without_a_bias_are_rejected():
    with pytest.raises(nnspec.NnspecError, match="bins would act as a bias"):
        get_knots(X, np.abs(X), [{"units": 4, "bias": False}], bins=4)


def test_outlier_is_bounded_and_preserves_resolution_of_other_values():
    x = np.r_[X[1:], 1e12]
    lower, upper, outlier = compute_features(compile_network(x, NOISE), np.array([-0.5, 0.5, 1e12]))
    assert np.abs(outlier).max() == pytest.approx(8)
    assert np.abs(upper - lower).max() > 0.9


def test_knots_of_large_timestamps_are_found():
    knots = select_significant_knots(1.7e9 + 100 * X, (np.abs(X) + NOISE)[:, None]).tolist()
    assert pytest.approx(1.7e9, abs=10) in knots


def test_training_and_inference_agree_on_centered_bins():
    x = np.where(np.arange(ROW_COUNT) % 10, X, np.nan)
    network = compile_network(x, np.abs(X))
    is_bin = [feature.kind == "bin" for feature in network.features]
    assert any(is_bin)
    offsets = network.architecture.constants["centering.offset"]
    np.testing.assert_allclose(compute_features(network, x).mean(0)[is_bin], -offsets[is_bin], atol=1e-3)
    arguments = network.init_numpy_params(0), {"x": x}, {"y": np.abs(X)}
    np.testing.assert_allclose(
        network.loss(*arguments, jax.random.key(0)), network.loss(*arguments), rtol=1e-5
    )


@given(
    st.lists(
        st.sampled_from([0.0, 1e-300, 5e-9, 1.0, 1 + 1e-15, -3e7, 1e30]) | st.floats(-1e9, 1e9), min_size=1
    )
)
@example([0.0, 1e30, 1e-15])
def test_any_column_gets_finite_features(values):
    x = np.resize(values, 400)
    network = compile_network(x, np.arange(400) % len(values) % 3)
    constants = network.architecture.constants
    assert "scaled.gain" in constants
    assert all(np.isfinite(array).all() for array in constants.values())


def test_bin_means_match_hand_computed_values():
    assert compute_bin_means(np.array([-1, 0.5, 1, 2, 9]), np.array([0.0, 1, 3])) == [0.7, 0.3]
