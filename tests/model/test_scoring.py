import numpy as np
import pytest
from sklearn import metrics as oracle

import nnspec
from nnspec.model.calibration import compute_calibration_curve
from nnspec.model.intervals import compute_intervals

ROW_COUNT = 200


@pytest.fixture
def columns():
    rng = np.random.default_rng(0)
    x, weights, exposures = rng.normal(size=ROW_COUNT).round(1), *rng.uniform(0.1, 3, (2, ROW_COUNT))
    return {"x": x, "w": weights, "years": exposures, "noise": rng.normal(size=ROW_COUNT)}


def build_model(output, columns):
    """Return a model with the output's declared weights, whose baseline is fitted on `columns`."""
    spec = {"inputs": {"x": "number"}, "outputs": {"y": output}, "data": {"sample_weight": "w"}}
    return nnspec.train(spec, columns)


def test_weighted_binary_metrics_match_scikit_learn(columns):
    y, weights = (columns["x"] + columns["noise"] > 0.5).astype(int), columns["w"]
    model = build_model({"type": "binary", "weights": [1.5], "bias": -0.2}, columns | {"y": y})
    result, predictions = model.evaluate(columns | {"y": y}).outputs["y"], model.predict(columns)
    classes, probabilities = predictions["y"].to_numpy(), predictions["y_probability"].to_numpy()
    (_, fpr), (_, tpr) = oracle.confusion_matrix(y, classes, sample_weight=weights, normalize="true")
    expected = {
        "accuracy": oracle.accuracy_score(y, classes, sample_weight=weights),
        "precision": oracle.precision_score(y, classes, sample_weight=weights),
        "recall": tpr,
        "f1": oracle.f1_score(y, classes, sample_weight=weights),
        "auc": oracle.roc_auc_score(y, probabilities, sample_weight=weights),
        "log_loss": oracle.log_loss(y, probabilities, sample_weight=weights),
        "brier": oracle.brier_score_loss(y, probabilities, sample_weight=weights),
        "ece": compute_calibration_curve(probabilities, y == 1, weights).expected_error,
        "selection_rate": np.average(classes, weights=weights),
        "tpr": tpr,
        "fpr": fpr,
    }
    assert result.metrics == pytest.approx(expected, rel=1e-5)
    prior = np.average(y, weights=weights)
    assert result.baseline["brier"] == pytest.approx(prior * (1 - prior))
    assert result.baseline["ece"] == pytest.approx(0, abs=1e-12)


def test_weighted_category_metrics_match_scikit_learn(columns):
    y, weights = np.digitize(columns["x"] + columns["noise"], [-0.5, 0.7]), columns["w"]
    output = {"type": "category", "classes": [0, 1, 2], "weights": [[-1], [0.13], [1]], "bias": [0, 0.45, 0]}
    model = build_model(output, columns | {"y": y})
    result, predictions = model.evaluate(columns | {"y": y}).outputs["y"], model.predict(columns).to_numpy()
    classes, probabilities = predictions[:, 0], predictions[:, 1:].astype(np.float32)
    expected = {
        "f1": oracle.f1_score(y, classes, average="macro", sample_weight=weights),
        "auc": oracle.roc_auc_score(y, probabilities, multi_class="ovr", sample_weight=weights),
        "brier": oracle.brier_score_loss(y, probabilities, sample_weight=weights),
        "ece": compute_calibration_curve(probabilities.max(1), y == classes, weights).expected_error,
    }
    assert {name: result.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert "tpr" not in result.metrics


def test_expected_calibration_error_weighs_each_bin():
    confidences, outcomes = np.array([0.12, 0.18, 0.95, 1.0]), np.array([False, True, True, True])
    curve = compute_calibration_curve(confidences, outcomes, np.array([3.0, 1, 2, 2]))
    assert curve.expected_error == pytest.approx((abs(0.135 - 0.25) + abs(0.975 - 1)) / 2)
    assert curve.effective_count == pytest.approx([1.6, 2])


@pytest.mark.parametrize(
    ("settings", "power"),
    [({"loss": "poisson"}, 1), ({"loss": "gamma"}, 2), ({"loss": "tweedie", "power": 1.3}, 1.3)],
)
def test_deviance_matches_scikit_learn_and_its_baseline_is_the_best_rate(columns, settings, power):
    y, weights, exposures = np.floor(np.exp(columns["noise"])) + (power == 2), columns["w"], columns["years"]
    model = build_model(
        {"type": "number", "weights": [0.3], "exposure": "years"} | settings, columns | {"y": y}
    )
    result = model.evaluate(columns | {"y": y}).outputs["y"]

    def compute_deviance(rates):
        return oracle.mean_tweedie_deviance(y, rates * exposures, sample_weight=weights, power=power)

    assert result.metrics["deviance"] == pytest.approx(compute_deviance(np.exp(0.3 * columns["x"])), rel=1e-5)
    best_deviance = min(map(compute_deviance, np.linspace(0.5, 3, 100)))
    assert best_deviance * 0.999 < result.baseline["deviance"] <= best_deviance


def test_weighted_quantile_and_regression_metrics_match_scikit_learn(columns):
    x, y, weights = columns["x"], columns["x"] + columns["noise"], columns["w"]
    output = {"type": "number", "weights": [1], "bias": 1, "loss": "quantile", "quantile": 0.9}
    result = build_model(output, columns | {"y": y}).evaluate(columns | {"y": y}).outputs["y"]
    expected = {
        "pinball_loss": oracle.mean_pinball_loss(y, x + 1, alpha=0.9, sample_weight=weights),
        "coverage": np.average(y <= x + 1, weights=weights),
        "rmse": oracle.root_mean_squared_error(y, x + 1, sample_weight=weights),
        "mae": oracle.mean_absolute_error(y, x + 1, sample_weight=weights),
        "r2": oracle.r2_score(y, x + 1, sample_weight=weights),
    }
    assert result.metrics == pytest.approx(expected, rel=1e-5)
    assert result.baseline["coverage"] == pytest.approx(0.9, abs=0.01)


@pytest.mark.parametrize(("row_count", "cluster_size"), [(1000, 1), (1000, 10), (40_000, 1)])
def test_interval_matches_the_standard_error_of_independent_units(row_count, cluster_size, monkeypatch):
    monkeypatch.setattr("nnspec.model.intervals.MAX_RESAMPLE_CELLS", 2000)
    unit_count = row_count // cluster_size
    clusters = np.random.default_rng(0).permutation(row_count) % unit_count
    errors = np.random.default_rng(1).uniform(0, 1, unit_count)
    columns = {"x": np.zeros(row_count), "y": errors[clusters], "w": np.ones(row_count)}
    model = build_model({"type": "number", "weights": [1]}, columns)
    rows = model.score_rows(model.splits.train)["y"]
    lower, upper = compute_intervals(rows, clusters if cluster_size > 1 else None)["mae"]
    assert lower < errors.mean() < upper
    assert upper - lower == pytest.approx(2 * 1.96 * errors.std() / np.sqrt(unit_count), rel=0.2)
