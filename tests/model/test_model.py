import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import nnspec
from nnspec import NnspecError
from tests.training.specs import make_ring_data, make_ring_spec

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 3)).round(1).astype(np.float32)


@pytest.fixture(scope="module")
def model():
    return nnspec.train(make_ring_spec(), make_ring_data())


def make_declared_model(output):
    return nnspec.train({"inputs": {"x": {"type": "vector", "size": 3}}, "outputs": {"y": output}})


def test_predict_accepts_reordered_and_extra_columns_and_rejects_missing_ones(model):
    frame = pd.DataFrame(make_ring_data(20), index=range(100, 120))
    predicted = model.predict(frame)
    assert list(predicted) == ["inside", "inside_probability"]
    assert predicted.index.equals(frame.index)
    assert predicted.equals(model.predict(frame[["c", "b", "a"]].assign(extra="x")))
    with pytest.raises(NnspecError, match="'b'"):
        model.predict(frame.drop(columns="b"))


def test_predict_warns_about_unseen_missing_and_out_of_domain_values(model, caplog):
    predicted = model.predict({"a": [0, None, 50], "b": [0, 0, 0], "c": ["new", "x", "x"]})
    assert predicted["inside"].to_list() == [1, 1, 0]
    for message in ("c in 1 cell(s)", "a in 1 cell(s)", "2 of 3 row(s) lie outside"):
        assert message in caplog.text


def test_model_without_training_rows_rejects_missing_values():
    with pytest.raises(NnspecError, match=":2: x is missing"):
        make_declared_model({"type": "number", "weights": [1, 1, 1]}).predict(
            {"x": [[1, 2, 3], [1, None, 3]]}
        )


def test_model_can_be_pickled(model):
    assert pickle.loads(pickle.dumps(model)).predict(make_ring_data()).equals(model.predict(make_ring_data()))


def test_cutoff_changes_the_class_and_not_the_probability():
    predicted = make_declared_model({"type": "binary", "weights": [1, 0, 0], "cutoff": 0.8}).predict(
        {"x": [[1, 0, 0], [2, 0, 0]]}
    )
    assert predicted["y"].to_list() == [0, 1]
    assert predicted["y_probability"].to_list() == pytest.approx([0.7311, 0.8808], abs=1e-4)


def test_in_memory_model_accepts_the_same_overrides_as_its_file():
    spec = {
        "inputs": {"x": {"type": "number", "range": [1, 2]}},
        "outputs": {"y": {"type": "binary", "weights": [1]}},
        "claims": {"fires": {"always": "y == 1"}},
    }
    model = nnspec.train(spec)
    assert [result.verdict for result in nnspec.check(model)] == ["proved"]
    assert [r.verdict for r in nnspec.check(model, overrides={"outputs.y.cutoff": 0.8})] == ["refuted"]
    with pytest.raises(NnspecError, match="cannot change in a model that is already trained"):
        nnspec.check(model, overrides={"outputs.y.weights": [-1]})


def test_predict_rejects_outputs_with_the_same_column_name():
    outputs = {"y": {"type": "binary", "weights": [1]}, "y_probability": {"type": "number", "weights": [3]}}
    with pytest.raises(NnspecError, match="both fill the column 'y_probability'"):
        nnspec.train({"inputs": {"x": "number"}, "outputs": outputs}).predict({"x": 1})


def test_class_is_predicted_from_logits_when_probabilities_saturate():
    output = {"type": "category", "classes": ["a", "b", "c"], "activation": "sigmoid", "weights": np.eye(3)}
    assert make_declared_model(output).predict({"x": [[30, 50, 40]]}).row(0) == ("b", 1, 1, 1)


@pytest.mark.parametrize(
    ("output", "average"),
    [
        ({"type": "binary", "weights": [0, 1, 0]}, "binary"),
        ({"type": "category", "classes": [0, 1, 2], "weights": np.eye(3)}, "macro"),
    ],
)
def test_classification_metrics_match_scikit_learn(output, average):
    targets = (X + RNG.normal(size=X.shape)).argmax(axis=1) % (2 if average == "binary" else 3)
    model = make_declared_model(output)
    predicted, *probabilities = model.predict({"x": X}).to_numpy().T
    probabilities = (
        probabilities[0]
        if average == "binary"
        else np.transpose(probabilities / np.sum(probabilities, axis=0))
    )
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(targets, predicted, average=average)
    expected = {
        "accuracy": metrics.accuracy_score(targets, predicted),
        "precision": precision,
        "recall": recall,
        "f1": f1,
        "auc": metrics.roc_auc_score(targets, probabilities, multi_class="ovr"),
        "log_loss": metrics.log_loss(targets, probabilities),
    }
    result = model.evaluate({"x": X, "y": targets}).outputs["y"]
    assert {name: result.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    assert result.confusion == metrics.confusion_matrix(targets, predicted).tolist()


def test_regression_metrics_match_scikit_learn():
    targets = X[:, 0] + RNG.normal(size=len(X))
    result = (
        make_declared_model({"type": "number", "weights": [1, 0, 0]})
        .evaluate({"x": X, "y": targets})
        .outputs["y"]
    )
    oracles = {
        "rmse": metrics.root_mean_squared_error,
        "mae": metrics.mean_absolute_error,
        "r2": metrics.r2_score,
    }
    assert result.metrics == pytest.approx(
        {name: oracle(targets, X[:, 0]) for name, oracle in oracles.items()}
    )
    assert result.baseline["rmse"] == pytest.approx(targets.std())


def test_unseen_target_class_is_misclassified(caplog):
    spec = {
        "inputs": {"x": "number"},
        "outputs": {"y": "category"},
        "training": {"optimizer": "adam", "learning_rate": 0.1},
    }
    model = nnspec.train(spec, {"x": [0, 1], "y": ["a", "b"]})
    assert (
        model.evaluate({"x": [0, 1, 1, 1], "y": ["a", "b", "b", "c"]}).outputs["y"].metrics["accuracy"]
        == 0.75
    )
    assert "count as mistakes" in caplog.text


def test_pixels_beyond_the_training_range_are_in_the_domain(caplog):
    spec = {"inputs": {"scan": {"type": "image", "size": [1, 2], "color": False}}, "outputs": {"y": "number"}}
    network = nnspec.compile(spec, {"scan": [[10, 20], [30, 40]], "y": [1.0, 2.0]})
    network.to_model(network.init_numpy_params(0)).predict({"scan": [[0, 255], [255, 0]]})
    assert "outside the domain" not in caplog.text
