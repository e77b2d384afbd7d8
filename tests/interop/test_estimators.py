import logging

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator

import nnspec
from nnspec.interop.estimators import NnspecClassifier, NnspecRegressor

ROW_COUNT = 120


@pytest.fixture(scope="module")
def melons():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "Weight (kg)": rng.uniform(2, 8, ROW_COUNT),
            "colour": pd.Categorical(rng.choice(["green", "dark", "pale"], ROW_COUNT)),
            "field": rng.choice([3, 7, 9], ROW_COUNT),
            "picked": pd.Timestamp("2024-07-01") + pd.to_timedelta(rng.integers(0, 60, ROW_COUNT), "D"),
        }
    )
    ripe = (frame["Weight (kg)"] > 5) & (frame["colour"] != "pale")
    frame.loc[:3, "Weight (kg)"] = np.nan
    return frame, ripe.map({True: "ripe", False: "hard"}).rename("state")


@pytest.fixture(scope="module")
def classifier(melons):
    claims = {"fits": {"measured": "accuracy > 0.9", "split": "train"}}
    return NnspecClassifier(inputs={"field": "category"}, claims=claims).fit(*melons)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("estimator_type", [NnspecClassifier, NnspecRegressor])
def test_estimator_passes_scikit_learn_checks(estimator_type):
    estimator = estimator_type([16], epochs=100, ensemble_size=1)  # The checks fit it dozens of times.
    reason = "the validation split, the minibatches and float32 sums differ for repeated rows"
    expected_failures = {"check_sample_weight_equivalence_on_dense_data": reason}
    check_estimator(estimator, expected_failed_checks=expected_failures)
    check_dataframe_column_names_consistency(type(estimator).__name__, estimator)


def test_sample_weight_and_log_link_reach_the_model():
    X, y = np.array([[0.0], [0.0], [1.0], [1.0]]), np.array([1.0, 5.0, 2.0, 10.0])
    regressor = NnspecRegressor([], loss="poisson").fit(X, y, sample_weight=[3, 1, 1, 3])
    assert regressor.predict(X[1:3]) == pytest.approx([2, 8], rel=1e-3)


def test_inputs_are_inferred_from_frame_and_overridden(classifier, melons):
    spec = classifier.model_.spec
    kinds = {name: input_.type for name, input_ in spec.inputs.items()}
    assert kinds == {"weight_kg": "number", "colour": "category", "field": "category", "picked": "date"}
    assert classifier.score(*melons) > 0.9
    assert list(spec.claims) == ["fits"]


def test_wrapped_model_matches_estimator(classifier, melons):
    frame, _ = melons
    predicted = classifier.model_.predict(frame)
    assert classifier.predict(frame).tolist() == predicted["state"].tolist()
    np.testing.assert_array_equal(classifier.predict_proba(frame)[:, 1], predicted["state_probability"])


def test_polars_frame_matches_pandas_frame(classifier, melons):
    frame, _ = melons
    np.testing.assert_array_equal(
        classifier.predict_proba(pl.from_pandas(frame)), classifier.predict_proba(frame)
    )


def test_unseen_class_logs_warning(classifier, melons, caplog):
    with caplog.at_level(logging.WARNING, "nnspec"):
        classifier.predict(melons[0].assign(colour="purple"))
    assert f"colour in {ROW_COUNT} cell(s)" in caplog.text


def test_classes_differing_in_letter_case_stay_distinct():
    x, y = [[0.0], [1.0], [2.0]] * 5, ["a", "A", "NA"] * 5
    assert NnspecClassifier([]).fit(x, y).predict(x).tolist() == y


def test_grid_search_selects_hidden_layer_for_quadratic_target():
    x = np.random.default_rng(0).uniform(-3, 3, (ROW_COUNT, 1))
    pipeline = make_pipeline(StandardScaler(), NnspecRegressor())
    search = GridSearchCV(pipeline, {"nnspecregressor__hidden": [[], (32,)]}, cv=2).fit(x, x[:, 0] ** 2)
    assert search.best_params_ == {"nnspecregressor__hidden": (32,)}
    assert search.best_score_ > 0.95


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"inputs": {"feld": "category"}}, "Did you mean 'field'"),
        ({"optimizer": "adma"}, "training.optimizer"),
    ],
)
def test_invalid_parameter_is_named_in_error(melons, settings, message):
    with pytest.raises(nnspec.NnspecError, match=message):
        NnspecClassifier(**settings).fit(*melons)


@pytest.mark.parametrize(
    "create_column",
    [
        lambda codes: pd.Series(codes, dtype="category"),
        lambda codes: pd.Series(codes, dtype="category").where(np.arange(len(codes)) > 0),
        lambda codes: pd.Series(codes / 2, dtype="category"),
        lambda codes: pd.Series([f"2024-01-0{code}" for code in codes], dtype="category"),
        lambda codes: pl.Series(codes.astype(str), dtype=pl.Categorical),
        lambda codes: pl.Series(codes.astype(str), dtype=pl.Enum(list("123456"))),
    ],
    ids=["integers", "with a missing value", "floats", "dates", "Polars Categorical", "Polars Enum"],
)
def test_categorical_dtype_is_inferred_as_category(create_column):
    codes = np.resize(np.arange(1, 7), ROW_COUNT)
    column, target = create_column(codes), 10.0 * (codes % 2)
    frame = (pd if isinstance(column, pd.Series) else pl).DataFrame({"store": column})
    regressor = NnspecRegressor([]).fit(frame, target)
    assert regressor.model_.spec.inputs["store"].type == "category"
    np.testing.assert_allclose(regressor.predict(frame), target, atol=0.01)


@pytest.mark.parametrize(
    ("labels", "weights"),
    [([0, 1], {1: 3, 2: 50}), (["a", "b"], {"b": 3, "c": 50}), (["A", "a"], {"a": 3, 0: 50})],
)
def test_class_weight_of_absent_class_is_ignored(labels, weights):
    x, y = np.zeros((4, 1)), [labels[0]] * 3 + [labels[1]]
    probabilities = NnspecClassifier([], class_weight=weights).fit(x, y).predict_proba(x)
    np.testing.assert_allclose(probabilities, 0.5, atol=1e-4)
