"""Sample weights, and the losses of counts, amounts and quantiles, from training to export and proofs."""

import jax
import numpy as np
import onnxruntime
import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression, TweedieRegressor

import nnspec
from nnspec.compiler.raw_weights import compute_raw_layers
from nnspec.errors import NnspecError
from nnspec.interop.onnx.exporter import convert_to_onnx
from nnspec.training.tuning import tune

ROW_COUNT = 400
POISSON = {"type": "number", "loss": "poisson", "exposure": "years"}


def build_spec(output, **sections):
    return {"inputs": {"x": {"type": "number", "range": [-1, 1]}}, "outputs": {"y": output}} | sections


@pytest.fixture(scope="module")
def columns():
    rng = np.random.default_rng(0)
    x, years = rng.uniform(-1, 1, ROW_COUNT), rng.uniform(0.1, 3, ROW_COUNT)
    y = rng.poisson(np.exp(x) * years).astype(float)
    return {"x": x, "years": years, "w": 1000.0 * rng.integers(1, 9, ROW_COUNT) * (1 + (y > 1)), "y": y}


@pytest.fixture(scope="module")
def poisson_model(columns):
    return nnspec.train(build_spec(POISSON, hidden=[4], training={"epochs": 20}), columns)


@pytest.mark.parametrize(
    ("settings", "power"),
    [({"loss": "poisson"}, 1), ({"loss": "gamma"}, 2), ({"loss": "tweedie", "power": 1.3}, 1.3)],
)
def test_linear_network_is_the_weighted_glm(columns, settings, power):
    x, years, y = columns["x"][:, None], columns["years"], columns["y"] + (power == 2)
    model = nnspec.train(build_spec(POISSON | settings, data={"sample_weight": "w"}), columns | {"y": y})
    # The deviance of a total is that of its rate, times the exposure to the power 2 - power.
    glm = TweedieRegressor(power=power, alpha=0, link="log", tol=1e-8)
    glm.fit(x, y / years, sample_weight=columns["w"] * years ** (2 - power))
    assert model.predict(columns)["y"].to_numpy() == pytest.approx(glm.predict(x) * years, rel=2e-3)
    (layer,) = compute_raw_layers(model.network, model.inference)
    assert [*layer.weights[0], *layer.bias] == pytest.approx([*glm.coef_, glm.intercept_], abs=2e-3)


def test_linear_classifier_is_weighted_logistic_regression(columns):
    x, y = columns["x"][:, None], columns["y"] > 1
    model = nnspec.train(build_spec("binary", data={"sample_weight": "w"}), columns | {"y": y})
    expected = LogisticRegression(alpha=0, tol=1e-8).fit(x, y, columns["w"]).predict_proba(x)[:, 1]
    assert model.predict(columns)["y_probability"].to_numpy() == pytest.approx(expected, abs=2e-3)


def test_quantile_loss_covers_its_fraction_of_the_targets(columns):
    rows = columns | {"y": 100 * columns["x"] + 30 * columns["years"] ** 2}
    model = nnspec.train(build_spec({"type": "number", "loss": "quantile", "quantile": 0.9}), rows)
    result = model.evaluate(rows).outputs["y"]
    assert result.metrics["coverage"] == pytest.approx(0.9, abs=0.01)
    assert result.metrics["pinball_loss"] < 0.9 * result.baseline["pinball_loss"]


def test_streamed_rows_keep_their_weights_and_exposures(tmp_path):
    rows = {"x": [0.0, 0, 1, 1] * 50, "y": [2, 10, 4, 20] * 50, "w": [3, 1, 1, 3] * 50, "years": [2] * 200}
    pl.DataFrame(rows).write_parquet(tmp_path / "rows.parquet")
    data = {"train": str(tmp_path / "rows.parquet"), "sample_weight": "w", "stream": True}
    model = nnspec.train(build_spec(POISSON, data=data, training={"epochs": 60}))
    assert model.record.streamed
    assert model.predict({"x": [0, 1], "years": [1, 1]})["y"].to_list() == pytest.approx([2, 8], rel=0.05)


def test_vector_of_counts_shares_an_exposure_that_no_pattern_matches():
    rows = {"x0": [0, 1], "x1": [1, 0], "x_years": [2, 4], "y0": [2, 12], "y1": [10, 8]}
    output = {"type": "vector", "size": 2, "loss": "poisson", "exposure": "x_years"}
    model = nnspec.train(
        {"inputs": {"x": {"type": "vector", "columns": "x*"}}, "outputs": {"y": output}}, rows
    )
    assert model.fitted.vector_columns["x"] == ["x0", "x1"]
    expected = np.array([[2, 10], [12, 8]])
    assert model.predict(rows).to_numpy() == pytest.approx(expected, rel=2e-3)
    inputs, _ = model.network.encode(rows)
    assert np.asarray(model.network.apply(model.params, inputs)["y"]) == pytest.approx(expected, rel=2e-3)


def test_predicted_total_equals_the_training_total(poisson_model):
    rows = poisson_model.score_rows(poisson_model.splits.train)["y"]
    assert rows.predictions.sum() == pytest.approx(rows.targets.sum(), rel=2e-3)


def test_saved_exported_and_compiled_models_multiply_by_the_exposure(poisson_model, tmp_path):
    rows = {"x": np.full(3, 0.5), "years": np.array([1.0, 2.5, 0.0])}
    expected = poisson_model.predict(rows)["y"].to_numpy()
    assert expected == pytest.approx(expected[0] * rows["years"])
    poisson_model.save(tmp_path / "model.safetensors")
    assert nnspec.load_model(tmp_path / "model.safetensors").predict(rows)["y"].to_list() == expected.tolist()
    session = onnxruntime.InferenceSession(convert_to_onnx(poisson_model).SerializeToString())
    assert session.run(None, rows)[0] == pytest.approx(expected, rel=1e-5)
    for name, value in ("years", -1), ("years", np.nan), ("years", np.inf), ("x", -np.inf), ("x", 1e39):
        with pytest.raises(nnspec.NnspecError):
            poisson_model.predict(invalid_rows := rows | {name: np.array([1, value, 1.0])})
        with pytest.raises(Exception, match="exposure years must be" if name == "years" else "is infinite"):
            session.run(None, invalid_rows)
    inputs, _ = poisson_model.network.encode(rows)
    assert poisson_model.network.apply(poisson_model.params, inputs)["y"] == pytest.approx(expected, rel=1e-5)


def test_compiled_loss_is_the_weighted_deviance_and_ignores_zero_exposure(columns):
    network = nnspec.compile(build_spec(POISSON, data={"sample_weight": "w"}), columns)
    params = network.init_numpy_params(0)
    inputs, targets = network.encode({"x": [0, 0], "years": [2, 0], "y": [3, 1], "w": [30, 10]})
    loss, gradients = jax.jit(jax.value_and_grad(network.loss))(params, inputs, targets)
    (rate,) = network.fitted.outputs["y"].baseline
    deviance = 2 * (3 * np.log(3 / (2 * rate)) - 3 + 2 * rate)
    assert loss == pytest.approx(0.75 * deviance / columns["y"].mean(), rel=1e-4)
    assert all(np.isfinite(gradient).all() for gradient in gradients.values())


def test_rows_of_zero_weight_or_exposure_are_dropped_and_counted(caplog):
    rows = {
        "x": [0, 1, 0, 1, 0],
        "y": [1, 2, 9, 9, None],
        "w": [1, 1, 0, 1, None],
        "years": [1, 1, 1, 0, None],
    }
    model = nnspec.train(build_spec(POISSON, data={"sample_weight": "w"}), rows)
    assert model.predict({"x": [0, 1], "years": [1, 1]})["y"].to_list() == pytest.approx([1, 2], rel=1e-3)
    for reason in ("a missing target", "a weight of zero", "an exposure of zero"):
        assert f"1 row(s) with {reason} were dropped" in caplog.text


def test_claims_are_about_the_rate():
    claims = {
        "positive": {"always": "y > 0"},
        "bounded": {"always": "y <= 7.39"},
        "monotone": {"increasing": {"output": "y", "input": "x"}},
        "too tight": {"always": "y <= 7.38"},
    }
    model = nnspec.train(build_spec(POISSON | {"weights": [2]}, claims=claims))
    results = list(nnspec.check(model))
    assert [result.verdict for result in results] == ["proved", "proved", "proved", "refuted"]
    assert "y per unit of years" in results[1].domain
    assert model.predict(results[3].counterexample)["y"][0] > 7.38


def test_enforced_bound_on_the_rate_is_proved(columns):
    claims = {"capped": {"always": "0.8 <= y <= 1.5", "enforce": True}}
    model = nnspec.train(build_spec(POISSON, claims=claims), columns)
    assert [result.verdict for result in nnspec.check(model)] == ["proved"]
    rates = model.predict({"x": [-1, 1], "years": [1, 1]})["y"].to_list()
    assert rates == pytest.approx([0.8, 1.5], rel=0.01)


def test_extreme_logits_give_positive_and_finite_predictions():
    claims = {"positive": {"always": "y > 0"}, "finite": {"always": "y < 1e14"}}
    model = nnspec.train(build_spec({"type": "number", "loss": "gamma", "weights": [200]}, claims=claims))
    assert model.predict({"x": [-1, 1]})["y"].to_list() == pytest.approx(np.exp([-30, 30]), rel=1e-5, abs=0)
    assert [result.verdict for result in nnspec.check(model)] == ["proved", "proved"]


def test_tune_ranks_by_deviance_unless_the_grid_changes_its_meaning(columns):
    spec = build_spec(POISSON | {"loss": "tweedie"}, data={"test": {"share": 0.2, "order_by": "years"}})
    assert tune(spec, data=columns, folds=1)[0].metric == "deviance"
    with pytest.raises(NnspecError, match="no metric 'deviance'"):
        tune(spec, {"outputs.y.power": [1.2, 1.8]}, columns, metric="deviance")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1,1,1,-2", r"rows.csv:3.*the weight w is -2"),
        ("1,1,1,", r"rows.csv:3.*the weight w is missing"),
        ("1,1,1,heavy", r"rows.csv:3:4.*'heavy'"),
        ("1,1,1,inf", r"rows.csv:3:4.*inf"),
        ("1,1,-1,1", r"rows.csv:3.*the exposure years is -1"),
        ("1,1,,1", r"rows.csv:3.*the exposure years is missing"),
        ("1,-1,1,1", r"rows.csv:3.*y is -1, expected 0 or more for the loss poisson"),
        ("1,1,1,0", "every row has a weight of zero"),
    ],
)
def test_invalid_cell_is_located(tmp_path, row, message):
    (tmp_path / "rows.csv").write_text(f"x,y,years,w\n0,1,1,0\n{row}\n")
    with pytest.raises(NnspecError, match=message):
        nnspec.train(build_spec(POISSON, data={"sample_weight": "w"}), tmp_path / "rows.csv")


@pytest.mark.parametrize("exposure", [{}, {"years": None}, {"years": -1}])
def test_prediction_needs_a_valid_exposure(poisson_model, exposure):
    with pytest.raises(NnspecError, match="exposure"):
        poisson_model.predict({"x": 0} | exposure)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"exposure": "years"}, "`exposure` applies only"),
        ({"loss": "poisson", "power": 1.2}, "`power` applies only"),
        ({"quantile": 0.9}, "`quantile` applies only"),
        ({"loss": "poisson", "activation": "relu"}, "has a log link"),
        ({"type": "binary", "loss": "poisson"}, "not compatible"),
        ({"loss": "poisson", "exposure": "y"}, "is the target"),
        ({"loss": "poisson", "exposure": "x"}, "x cannot also be an input"),
    ],
)
def test_inconsistent_output_is_rejected(settings, message):
    spec = build_spec({"type": "number"} | settings, claims={"bounded": {"always": "y <= 0.5"}})
    with pytest.raises(NnspecError, match=message):
        nnspec.train(spec, {"x": [1, 2], "y": [1, 2]})


@pytest.mark.parametrize(
    "inputs",
    [
        {"years2": "number"},
        {"Years_2": "number"},
        {"x": {"type": "number", "column": "years2 (insured)"}},
        {"x": {"type": "vector", "columns": ["age", "years2"]}},
        {"x": {"type": "vector", "columns": "years1..years3"}},
    ],
)
def test_rate_is_not_bounded_if_an_input_reads_the_exposure(inputs):
    spec = {"inputs": inputs, "outputs": {"y": POISSON | {"exposure": "years2"}}}
    with pytest.raises(NnspecError, match="years2 cannot also be an input"):
        nnspec.bound(spec, "y")
    with pytest.raises(NnspecError, match="years2 cannot also be an input"):
        nnspec.load_spec(spec | {"claims": {"bounded": {"always": "y <= 2"}}})


def test_generated_rows_cannot_be_weighted():
    data = {"train": {"generate": "xor"}, "sample_weight": "w"}
    with pytest.raises(NnspecError, match="generated rows have no such column"):
        nnspec.train(build_spec("binary", data=data))
