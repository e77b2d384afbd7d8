import gc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nnspec
from nnspec import strategies
from nnspec.claims.core.evaluation import BatchEvaluator
from nnspec.claims.falsification.falsifier import Falsifier, SearchConfig
from tests.claims.nets import LINE, build_single_property, check_single_claim, make_violating_spec

BOX = {
    "inputs": {"x": {"type": "vector", "size": 6, "range": [0, 1]}},
    "outputs": {"y": {"type": "number", "weights": [1, 2, 3, 4, 5, 6]}},
}


def build_falsifier(spec, **claim):
    """Return a falsifier for `claim`, without the verifier that would end its search early."""
    return Falsifier(build_single_property(spec, **claim), SearchConfig())


@pytest.mark.parametrize("shape", ["cross", "cube"])
@pytest.mark.parametrize("seed", [100, 101, 102])
def test_falsifier_finds_violation_in_a_millionth_of_the_box(shape, seed):
    spec = make_violating_spec(seed, shape)
    falsifier = build_falsifier(spec, always="y <= 0")
    falsifier.run_initial_search()
    assert nnspec.train(spec).predict({"x": falsifier.counterexample})["y"][0] > 0


def test_local_search_escapes_saturated_probability():
    spec = make_violating_spec(0, "cross")
    steep = {key: 1000 * spec["outputs"]["y"][key] for key in ("weights", "bias")}
    falsifier = build_falsifier(spec | {"outputs": {"y": {"type": "binary", **steep}}}, always="p(y) < 0.5")
    falsifier.run_initial_search()
    assert falsifier.counterexample is not None


def test_local_search_uses_compiled_gradient_for_many_inputs():
    rng = np.random.default_rng(0)
    center, basis = rng.uniform(0.2, 0.8, 200), np.vstack([np.eye(200), -np.eye(200)])
    spec = {
        "inputs": {"x": {"type": "vector", "size": 200, "range": [0, 1]}},
        "hidden": [{"weights": basis, "bias": -basis @ center}],
        "outputs": {"y": {"type": "number", "weights": np.ones(400)}},
    }
    falsifier = build_falsifier(spec, always="y > 5")
    falsifier.run_initial_search()
    assert np.abs(falsifier.counterexample - center).sum() <= 5.001


@pytest.mark.parametrize(
    ("where", "maximum"),
    [
        ("sum(x) == 1", 6),
        ("x[0] == x[5] and x[1] + x[2] == 0.3", 16.9),
        ("1.2345 < sum(x) < 1.2346", 7.173),
        ("sum(x ** 2) == 0.25", 0.5 * 91**0.5),
    ],
)
def test_projection_samples_low_volume_precondition(where, maximum):
    falsifier = build_falsifier(BOX, always=f"y < {maximum * 1.001}", where=where)
    falsifier.run_initial_search()
    assert falsifier.counterexample is None
    assert falsifier.case_count > 500
    assert check_single_claim(BOX, always=f"y < {maximum * 0.97}", where=where).verdict == "refuted"


def test_local_search_concentrates_bounded_sum_on_largest_weights():
    weights = np.random.default_rng(0).normal(size=200)
    spec = {
        "inputs": {"x": {"type": "vector", "size": 200, "range": [0, 1]}},
        "outputs": {"y": {"type": "number", "weights": weights}},
    }
    falsifier = build_falsifier(spec, always=f"y < {0.95 * np.sort(weights)[-5:].sum()}", where="sum(x) <= 5")
    falsifier.run_initial_search()
    assert falsifier.counterexample.sum() <= 5


def test_shrinking_preserves_equality_precondition():
    (row,) = check_single_claim(BOX, always="y < 2 or x[0] < 0.3", where="sum(x) == 1").counterexample
    assert sum(row["x"]) == pytest.approx(1, abs=1e-11)
    assert row["x"] == [round(value, 3) for value in row["x"]]


def test_case_count_ignores_duplicates():
    falsifier = build_falsifier(LINE, always="y < 1000", where="x >= 0")
    for _ in range(2):
        falsifier.check_points(np.array([[0.0, 0.0], [-0.0, 0.0], [1.0, 0.0], [0.0, 1.0], [-1.0, 0.0]]))
    assert falsifier.case_count == 3


def test_seed_is_reproducible_and_effort_scales_case_count():
    spec = LINE | {"claims": {"it": {"always": "0 <= s <= 1", "weights": "any"}}}
    first, repeated, other, longer = (
        nnspec.check(spec, seed=seed, effort=effort)[0]
        for seed, effort in ((0, 0.1), (0, 0.1), (1, 0.1), (0, 0.3))
    )
    assert first == repeated
    assert first.cases != other.cases
    assert longer.cases > 2 * first.cases


@settings(max_examples=8)
@given(strategies.specs(output_types=["number"], most_layers=1), st.data())
def test_false_claim_has_counterexample_that_predict_confirms(spec, data):
    model = nnspec.train(spec)
    prediction = model.predict([data.draw(strategies.inputs(model))])["y0"][0]
    limit = prediction - 1e-3 * (1 + abs(prediction))
    result = check_single_claim(spec, always=f"y0 <= {limit!r}")
    assert model.predict(result.counterexample)["y0"][0] > limit


def test_search_frees_its_batches_without_garbage_collection():
    spec = {
        "inputs": {"x": {"type": "number", "range": [-1, 1]}},
        "outputs": {"y": {"type": "number", "activation": "sign"}},
        "claims": {"is a sign": {"always": "y in [-1, 1]", "weights": "any"}},
    }

    def count_evaluators():
        return sum(type(value) is BatchEvaluator for value in gc.get_objects())

    gc.disable()
    try:
        previous_count = count_evaluators()
        assert nnspec.check(spec, effort=0.01)
        assert count_evaluators() == previous_count
    finally:
        gc.enable()
