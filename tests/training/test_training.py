import jax
import numpy as np
import optax
import pytest

import nnspec
from nnspec import NnspecError
from nnspec.compiler.raw_weights import compute_raw_layers
from nnspec.training import padding
from nnspec.training.loop import get_chunk_function
from nnspec.training.optimizers import SCHEDULES, build_optimizer
from tests.training.specs import assert_same_weights, make_linear_spec, make_ring_data, make_ring_spec

AND = {"a": [0, 0, 1, 1], "b": [0, 1, 0, 1], "y": [0, 0, 0, 1]}


def make_perceptron_spec(**training):
    outputs = {"y": {"type": "binary", "activation": "step"}}
    return {
        "inputs": {"a": "binary", "b": "binary"},
        "outputs": outputs,
        "training": {"rule": "perceptron"} | training,
    }


@pytest.mark.parametrize(
    ("optimizer", "schedule", "rate"),
    [
        ("sgd", "constant", 0.5),
        ("momentum", "linear", 0.1),
        ("adam", "one_cycle", 0.03),
        ("adamw", "cosine", 0.03),
    ],
)
def test_optimizer_and_schedule_reach_high_accuracy(optimizer, schedule, rate):
    spec = make_ring_spec(optimizer=optimizer, schedule=schedule, learning_rate=rate, weight_decay=1e-4)
    assert (
        nnspec.train(spec, make_ring_data())
        .evaluate(make_ring_data(seed=1))
        .outputs["inside"]
        .metrics["accuracy"]
        > 0.88
    )


@pytest.mark.parametrize("optimizer", ["sgd", "momentum", "adam", "adamw"])
def test_optimizer_state_starts_at_zero(optimizer):
    state = build_optimizer(optimizer, 0.1, 0.1).init({"a.weights": np.ones(2)})
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(state))


@pytest.mark.parametrize(
    ("name", "expected"),
    [("constant", [1, 1, 1]), ("linear", [1, 0.5, 0]), ("cosine", [1, 0.5, 0])],
)
def test_schedule_values(name, expected):
    assert [float(SCHEDULES[name](fraction)) for fraction in (0.0, 0.5, 1.0)] == pytest.approx(
        expected, abs=1e-6
    )


def test_weights_depend_only_on_the_seed():
    first, second, other = (nnspec.train(make_ring_spec(seed=seed), make_ring_data()) for seed in (3, 3, 4))
    assert_same_weights(first, second)
    assert not np.allclose(first.params["hidden.0.weights"], other.params["hidden.0.weights"])


def test_new_seed_learning_rate_epoch_count_or_row_count_does_not_recompile():
    def count_compilations():
        return sum(get_chunk_function(size)._cache_size() for size in ("tiny", "small", "large"))

    nnspec.train(make_ring_spec(), make_ring_data())
    before = count_compilations()
    nnspec.train(
        make_ring_spec(seed=9, learning_rate=0.002, weight_decay=0.3, epochs=7), make_ring_data(417, seed=5)
    )
    assert count_compilations() == before


def test_vectorized_runs_match_single_runs():
    models = nnspec.train_runs(make_ring_spec(epochs=5), 3, make_ring_data())
    assert_same_weights(models[2], nnspec.train(make_ring_spec(epochs=5, seed=2), make_ring_data()), 1e-4)
    assert [model.record.config.seed for model in models] == [0, 1, 2]


def test_every_row_has_the_same_weight():
    rows = {"x": [0, 0, 0], "y": [1, 100, 10_000]}
    bias = nnspec.train(make_linear_spec(learning_rate=1e-6, batch_size=2), rows).params["outputs.y.bias"]
    # Two steps, in which a row's gradient of -2y counts as one of the average batch of 1.5 rows.
    assert bias == pytest.approx(1e-6 * 2 * 10_101 / 1.5, rel=1e-5)


def test_weight_decay_skips_biases_and_frozen_layers():
    spec = make_linear_spec({"weights": [[2]], "bias": 3}, weight_decay=0.5, batch_size=2)
    spec["hidden"] = [{"weights": [[1]], "activation": "linear", "frozen": True}]
    params = nnspec.train(spec, {"x": [1, 2], "y": [5, 7]}).params
    assert [params[name].item() for name in ("outputs.y.weights", "outputs.y.bias")] == pytest.approx(
        [1.9, 3]
    )
    assert params["hidden.0.weights"] == 1


def test_lbfgs_keeps_the_weights_of_a_frozen_network():
    outputs = {"y": {"type": "number", "weights": [2], "frozen": True}}
    spec = {"inputs": {"x": "number"}, "outputs": outputs, "training": {"optimizer": "lbfgs", "epochs": 2}}
    assert nnspec.train(spec, {"x": [1, 2], "y": [1, 2]}).params["outputs.y.weights"] == 2


def test_batch_norm_of_single_rows_raises_located_error():
    with pytest.raises(nnspec.NnspecError, match=r"hidden\[1\]: with `training.batch_size: 1`"):
        nnspec.train(make_ring_spec([16, "batch_norm"], batch_size=1))


def test_batch_norm_trains_on_batch_size_plus_one_rows():
    rows = make_ring_data(33)
    model = nnspec.train(
        make_ring_spec([16, "batch_norm"], {"validation": 0}, early_stopping=False, epochs=100), rows
    )
    assert model.evaluate(rows).outputs["inside"].metrics["accuracy"] > 0.9
    assert not np.allclose(model.params["hidden.1.variance"], 1)


@pytest.mark.parametrize(("epochs", "expected_epochs"), [(40, 40), (100, 42)])
def test_early_stopping_restores_the_best_epoch(epochs, expected_epochs):
    rate = 0.01
    bias_at_37 = 1 - (1 - 2 * rate) ** 37
    spec = make_linear_spec(learning_rate=rate, epochs=epochs, early_stopping={"patience": 5})
    model = nnspec.train(
        spec | {"data": {"validation": {"rows": [{"x": 0, "y": bias_at_37}]}}}, {"x": [0], "y": [1]}
    )
    assert (model.record.best_epoch, model.record.epochs) == (37, expected_epochs)
    assert model.params["outputs.y.bias"] == pytest.approx(bias_at_37, rel=1e-5)


def test_divergence_error_names_the_epoch_and_the_cause():
    with pytest.raises(NnspecError, match=r"in epoch \d+: the learning rate is probably too high"):
        nnspec.train(
            make_linear_spec(learning_rate=10, epochs=500, batch_size=2), {"x": [1, 2, 3], "y": [1, 2, 3]}
        )


def test_balanced_class_weights_recall_the_minority_class():
    rows = {"x": [*np.linspace(0, 1, 99), 0.9], "y": ["common"] * 99 + ["rare"]}
    spec = {"inputs": {"x": "number"}, "outputs": {"y": "binary"}}

    def compute_recall(**training):
        scores = nnspec.train(spec | {"training": training}, rows).evaluate(rows).outputs["y"]
        return {metrics.label: metrics.recall for metrics in scores.classes}["rare"]

    assert (
        compute_recall(),
        compute_recall(class_weight="balanced"),
        compute_recall(class_weight={"rare": 99}),
    ) == (0, 1, 1)


def test_class_weight_for_an_absent_class_has_no_effect(caplog):
    rows = {"x": [0, 0, 0, 0], "y": ["common", "common", "common", "rare"]}
    spec = {"inputs": {"x": "number"}, "training": {"class_weight": {"rare": 3, "rarest": 50}}}
    model = nnspec.train(spec | {"outputs": {"y": "category"}}, rows)
    assert model.predict({"x": 0})["y_probability_rare"].item() == pytest.approx(0.5, abs=1e-4)
    assert "no training row has the class 'rarest'" in caplog.text
    with pytest.raises(NnspecError, match="Did you mean 'rare'"):
        nnspec.train(spec | {"outputs": {"y": {"type": "category", "classes": ["common", "rare"]}}}, rows)


def test_linear_fit_is_exact_with_timestamps_missing_values_and_a_constant(caplog):
    seconds = np.arange(12.0)
    is_missing = seconds % 3 == 0
    rows = {
        "time": 1.7e9 + seconds,
        "gap": np.where(is_missing, np.nan, 1.0),
        "constant": [5.0] * 12,
        "y": [*(2 * seconds + 10 * is_missing)[:-1], None],
    }
    spec = {"inputs": dict.fromkeys(["time", "gap", "constant"], "number"), "outputs": {"y": "number"}}
    model = nnspec.train(spec, rows)
    assert "1 row(s) with a missing target" in caplog.text
    assert "gap in 4 cell(s)" in caplog.text
    np.testing.assert_allclose(model.predict(rows)["y"], 2 * seconds + 10 * is_missing, atol=2e-3)


def test_multiple_outputs_are_trained_jointly():
    rows = make_ring_data()
    rows |= {
        "side": np.where(rows["a"] > 0, "right", "left").tolist(),
        "sum": 1000 + 50 * (rows["a"] + rows["b"]),
    }
    spec = make_ring_spec([32])
    spec["outputs"] |= {"sum": "number", "side": "category"}
    scores = nnspec.train(spec, rows).evaluate(rows).outputs
    assert (
        min(
            scores["inside"].metrics["accuracy"],
            scores["side"].metrics["accuracy"],
            scores["sum"].metrics["r2"],
        )
        > 0.9
    )


def test_undeclared_label_error_names_its_row():
    spec = {"inputs": {"x": "number"}, "outputs": {"y": {"type": "category", "classes": ["a", "b"]}}}
    with pytest.raises(NnspecError, match=r":3: y is 'c'"):
        nnspec.train(spec, {"x": [1, 2, 3], "y": ["a", "b", "c"]})


def test_gradient_training_rejects_a_step_activation():
    spec = {
        "inputs": {"a": "number"},
        "hidden": [{"units": 2, "activation": "step"}],
        "outputs": {"y": "binary"},
    }
    with pytest.raises(NnspecError, match="cannot train through step: its gradient is 0"):
        nnspec.train(spec, AND)


@pytest.mark.parametrize("batch_size", [1, 3, "all"])
def test_perceptron_rule_matches_a_numpy_reference(batch_size):
    x, signs = np.column_stack([AND["a"], AND["b"], np.ones(4)]), 2 * np.array(AND["y"]) - 1
    weights, updates, size = np.zeros(3), 0, 4 if batch_size == "all" else batch_size
    while np.any(signs * (x @ weights) <= 0):
        for rows in (slice(index, index + size) for index in range(0, 4, size)):
            is_mistake = signs[rows] * (x[rows] @ weights) <= 0
            weights, updates = weights + (signs[rows] * is_mistake) @ x[rows], updates + is_mistake.sum()
    model = nnspec.train(make_perceptron_spec(batch_size=batch_size), AND)
    (layer,) = compute_raw_layers(model.network, model.inference)
    assert [*layer.weights[0], *layer.bias] == weights.tolist()
    assert (model.record.updates, model.record.converged, model.record.history.mistakes[-1]) == (
        updates,
        True,
        0,
    )


def test_perceptron_warns_when_it_does_not_converge(caplog):
    assert not nnspec.train(make_perceptron_spec(epochs=30), AND | {"y": [0, 1, 1, 0]}).record.converged
    assert "did not converge in 30 epochs" in caplog.text


def test_declared_weights_are_not_trained_without_a_training_section():
    spec = make_linear_spec({"weights": [[2]]})
    del spec["training"]
    model = nnspec.train(spec, {"x": [1, 2], "y": [3, 5]})
    assert (model.record, model.score("train").outputs["y"].metrics["mae"]) == (None, 1)


def test_cereal_regression_matches_the_textbook_coefficients(shared_data):
    spec = {"inputs": {"sugars": "number"}, "outputs": {"calories": "number"}}
    model = nnspec.train(spec, shared_data / "cereal" / "cereal.csv")
    (layer,) = compute_raw_layers(model.network, model.inference)
    assert (layer.weights.item(), layer.bias.item()) == pytest.approx((2.465, 89.82), rel=0.005)


def test_runs_in_a_claim_use_the_data_argument_of_train():
    claim = {"measured": "accuracy > 0.8", "split": "validation", "runs": 3}
    (result,) = nnspec.check(nnspec.train(make_ring_spec() | {"claims": {"learns": claim}}, make_ring_data()))
    assert (result.verdict, result.cases) == ("tested", 3)


@pytest.mark.parametrize("hidden", [[16], ["batch_norm", 16], ["layer_norm", 16], []])
def test_parameter_padding_changes_no_weight(hidden, monkeypatch):
    rows = make_ring_data() | {"c": [f"class {index % 70}" for index in range(300)]}
    spec = make_ring_spec(hidden, epochs=2, optimizer="sgd")
    spec["inputs"]["a"] = {"type": "number", "bins": 5}
    padded = nnspec.train(spec, rows)
    monkeypatch.setattr(padding, "BIN_COUNT_MULTIPLE", 1)
    monkeypatch.setattr(padding, "get_padded_size", int)
    assert_same_weights(padded, nnspec.train(spec, rows), 1e-5)


def test_convolutional_network_trains_beside_an_input_with_bins():
    rows = make_ring_data() | {"pixels": np.random.default_rng(0).random((300, 4))}
    spec = make_ring_spec([{"type": "conv2d", "filters": 2}, 16], epochs=10)
    spec["inputs"]["pixels"] = {"type": "vector", "size": 4, "shape": [2, 2, 1]}
    spec["inputs"]["a"] = {"type": "number", "bins": 5}
    predictions = nnspec.train(spec, rows).predict(rows)
    assert np.mean(predictions["inside"].to_numpy() == rows["inside"]) > 0.85


def test_similar_bin_counts_share_a_compilation():
    def count_compilations_after(bins):
        nnspec.train(nnspec.load_spec(make_ring_spec(epochs=1), {"inputs.a.bins": bins}), make_ring_data())
        return get_chunk_function("tiny")._cache_size()

    assert count_compilations_after(5) == count_compilations_after(9) > 0


@pytest.mark.parametrize(("name", "weight_decay"), [("adam", None), ("adamw", None), ("adamw", 0.1)])
def test_adam_has_the_updates_and_the_state_of_optax(name, weight_decay):
    rng = np.random.default_rng(0)
    params = {"layer.weights": np.float32(rng.normal(size=6))}
    actual = build_optimizer(name, 0.01, weight_decay)
    expected = optax.adam(0.01) if weight_decay is None else optax.adamw(0.01, weight_decay=0.1)
    actual_state, expected_state = actual.init(params), expected.init(params)
    for _ in range(3):
        gradients = {"layer.weights": np.float32(rng.normal(size=6) * np.geomspace(1e-10, 1, 6))}
        actual_updates, actual_state = actual.update(gradients, actual_state, params)
        expected_updates, expected_state = expected.update(gradients, expected_state, params)
        np.testing.assert_allclose(*(u["layer.weights"] for u in (actual_updates, expected_updates)), 1e-4)
    np.testing.assert_allclose(actual_state[0].nu["layer.weights"], expected_state[0].nu["layer.weights"])
