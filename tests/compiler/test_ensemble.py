"""An ensemble inside one graph: its members are independent, and its inference form is their mean."""

import jax
import numpy as np
import onnxruntime
import pytest

import nnspec
from nnspec.compiler.features import get_graph_inputs
from nnspec.errors import NnspecError
from nnspec.ir.ops.training import TrainingContext, TrainingOp

MEMBER_COUNT, WIDTH = 3, 8
rng = np.random.default_rng(0)
x, z = rng.uniform(-1, 1, (2, 200))
ROWS = {"x": x, "z": z, "y": x + z**2, "label": np.array(["a", "b", "c"])[np.digitize(x, [-0.3, 0.3])]}


def build_spec(training=(), **keys):
    return {
        "inputs": {name: {"type": "number", "range": [-1, 1]} for name in "xz"},
        "hidden": [WIDTH, WIDTH],
        "outputs": {"y": "number", "label": "category"},
        "training": {"ensemble_size": MEMBER_COUNT, "epochs": 30} | dict(training),
    } | keys


@pytest.fixture(scope="module")
def model():
    return nnspec.train(build_spec(), ROWS)


def compute_member_logits(network, params):
    inputs = get_graph_inputs(network.build_batch(network.encode(ROWS)[0]))
    return network.architecture.apply_members(params, inputs, TrainingContext(jax.random.key(0)))[0]


def test_the_prediction_is_the_mean_of_distinct_members_that_each_fit_the_target(model):
    members = model.network.architecture.heads["y"].to_raw_units(
        np.asarray(compute_member_logits(model.network, model.params)["y"])
    )
    assert members.shape == (MEMBER_COUNT, len(x))
    np.testing.assert_allclose(members.mean(axis=0), model.predict(ROWS)["y"], atol=1e-5)
    assert (np.std(members - ROWS["y"], axis=1) < 0.3 * ROWS["y"].std()).all()
    assert members.std(axis=0).mean() > 1e-3
    assert not model.inference.graph.find_nodes(TrainingOp)


def test_a_member_reads_only_its_own_weights(model):
    weights = model.params["hidden.0.weights"].copy()
    weights[:, :WIDTH] += 1
    before = compute_member_logits(model.network, model.params)["label"]
    after = compute_member_logits(model.network, model.params | {"hidden.0.weights": weights})["label"]
    assert (np.abs(after - before).max(axis=(1, 2)) > 0).tolist() == [True, False, False]


def test_it_saves_shows_and_exports(model, tmp_path, cli):
    model_path, onnx_path = tmp_path / "model.safetensors", tmp_path / "model.onnx"
    model.save(model_path)
    expected = model.predict(ROWS)["y"]
    np.testing.assert_array_equal(nnspec.load_model(model_path).predict(ROWS)["y"], expected)
    description = " ".join(cli("show", model_path).out.split())
    assert f"an ensemble of {MEMBER_COUNT} members" in description
    assert f"hidden[1] dense {MEMBER_COUNT} x {WIDTH} " in description
    assert cli("export", model_path, "-o", onnx_path).status == 0
    session = onnxruntime.InferenceSession(onnx_path)
    feeds = {node.name: ROWS[node.name].reshape(-1, *node.shape[1:]) for node in session.get_inputs()}
    np.testing.assert_allclose(session.run(["y"], feeds)[0].ravel(), expected, atol=1e-4)


def test_claims_are_proved_and_refuted(model, tmp_path):
    claims = {"true": {"always": "y < 5"}, "false": {"always": "y < 1"}}
    model.save(tmp_path / "model.safetensors")
    results = nnspec.check(tmp_path / "model.safetensors", overrides={"claims": claims})
    assert [result.verdict for result in results.claims] == ["proved", "refuted"]


def test_fine_tuning_keeps_the_members(model):
    spec = build_spec() | {"training": {"epochs": 1, "learning_rate": 1e-6}}
    tuned = nnspec.train(spec, ROWS, init=model)
    np.testing.assert_allclose(tuned.predict(ROWS)["y"], model.predict(ROWS)["y"], atol=1e-2)
    with pytest.raises(NnspecError, match="this is 2, and the model has 3 member"):
        nnspec.train(build_spec({"ensemble_size": 2}), ROWS, init=model)


def test_enforced_claims_are_constructed():
    claims = {
        "bounded": {"always": "y <= 1", "where": "z > 0", "enforce": True},
        "monotone": {"increasing": {"output": "y", "input": "x"}, "enforce": True},
    }
    spec = build_spec(claims=claims, outputs={"y": "number"})
    constrained = nnspec.train(spec, ROWS)
    assert sorted(constrained.fitted.constraints.claims) == ["bounded", "monotone"]
    results = nnspec.check(constrained)
    assert [result.verdict for result in results.claims] == ["proved", "proved"]


@pytest.mark.parametrize(
    ("ensemble_size", "output", "saturates"),
    [(2, "binary", True), (1, "binary", False), (2, "number", False)],
)
def test_only_an_ensemble_of_classifiers_saturates_a_number_with_outliers(ensemble_size, output, saturates):
    spec = build_spec({"ensemble_size": ensemble_size}, inputs={"x": "number", "z": "number"})
    network = nnspec.compile(
        spec | {"outputs": {"y": output}, "data": {"validation": 0}},
        ROWS | {"x": np.r_[x[:-1], 100], "y": (x > 0).astype(int)},
    )
    inputs = {"x": np.array([100, 1000, 100]), "z": np.array([2, 2, 20])}
    at_maximum, beyond_x, beyond_z = network.apply(network.init(jax.random.key(0)), inputs)["y"].tolist()
    assert (beyond_x == pytest.approx(at_maximum, abs=1e-6)) == saturates
    assert beyond_z != pytest.approx(at_maximum, abs=1e-6)


def test_a_log_link_predicts_the_training_total():
    rows = ROWS | {"y": np.random.default_rng(1).poisson(np.exp(x))}
    spec = build_spec(
        {"epochs": 2, "early_stopping": False}, outputs={"y": {"type": "number", "loss": "poisson"}}
    )
    assert nnspec.train(spec, rows).predict(rows)["y"].sum() == pytest.approx(rows["y"].sum(), rel=2e-3)


@pytest.mark.parametrize(
    ("keys", "is_ensemble"),
    [
        ({}, True),
        ({"outputs": {"y": "number"}, "claims": {"fits": {"measured": "rmse < 1", "split": "train"}}}, True),
        ({"claims": {"bounded": {"always": "y < 5"}}}, False),
        ({"inputs": {"x": {"type": "number", "monotone": {"y": "increasing"}}}}, False),
        ({"hidden": [4]}, False),
        ({"hidden": [32, "layer_norm"]}, False),
    ],
)
def test_auto_is_one_member_where_an_ensemble_does_not_suit(keys, is_ensemble):
    spec = build_spec({"ensemble_size": "auto"}, hidden=[32]) | keys
    assert nnspec.compile(spec, ROWS).architecture.is_ensemble == is_ensemble


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (build_spec(hidden=[]), "needs a dense hidden layer"),
        (build_spec(hidden=[4, "layer_norm"]), "cannot have a layer_norm layer"),
        (build_spec(hidden=[{"weights": [1, 1]}]), "cannot have explicit parameters"),
        (build_spec({"optimizer": "sgd"}), "needs adam or adamw, got sgd"),
        (build_spec(claims={"any": {"always": "y < 5", "weights": "any"}}), "cannot generate the weights"),
    ],
)
def test_a_conflict_with_a_declared_size_is_an_error(spec, message):
    with pytest.raises(NnspecError, match=message):
        nnspec.load_spec(spec)
