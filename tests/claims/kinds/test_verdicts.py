import numpy as np
import pytest

import nnspec
from nnspec import NnspecError
from tests.claims.nets import LINE, SHOP, XNOR, check_single_claim

PERCEPTRON = {"inputs": XNOR["inputs"], "outputs": {"y": {"type": "binary", "activation": "step"}}}
PARITY = PERCEPTRON | {"inputs": dict.fromkeys("abc", "binary")}
THRESHOLD = {
    "inputs": {"x": {"type": "number", "range": [0, 100]}},
    "outputs": {"y": {"type": "binary", "weights": [1], "threshold": 30}},
}
HOLDS = ("proved", "tested")


def build_pair_claim(kind, output, input_, **options):
    return {kind: {"output": output, "input": input_}, **options}


@pytest.mark.parametrize(
    ("spec", "claim", "cases"),
    [
        (XNOR, {"always": "y == (x1 == x2)"}, 4),
        (XNOR, {"always": "not y", "where": "x1 != x2"}, 2),
        (XNOR, {"always": "(hidden[0][0] > 0.5) == (x1 and x2) and (logit(y) >= 0) == y"}, 4),
        (XNOR, {"always": "p(y) == 1 / (1 + exp(-logit(y)))"}, 4),
        (XNOR, {"always": "parameters == 9 and weight(hidden[0][1], x2) == -20 and bias(y) == -10"}, 1),
        (XNOR, build_pair_claim("increasing", "p(y)", "x1", where="x2"), 1),
        (
            XNOR,
            {"table": [{"x1": 0, "x2": 1, "y": 0}, {"x1": 1, "x2": 1, "y": 1, "p(y)": 1}], "within": 1e-4},
            2,
        ),
        (LINE, {"always": "y == 11", "where": "x == 5 and z == 0.1"}, 1),
        (SHOP, {"always": "sum == size + sum(v * [2, 3])", "where": "all(v == 1)"}, 33),
        (SHOP, {"always": 'kind == "a"', "where": 'colour == "blue" and all(v == 0) and size > 0.5'}, 10),
        (SHOP, {"always": "all(weight(sum, v) == [2, 3]) and weight(kind[0], colour)[2] == 9"}, 1),
    ],
)
def test_enumeration_proves_and_counts_cases(spec, claim, cases):
    result = check_single_claim(spec, **claim)
    assert (result.verdict, result.cases, result.passed) == ("proved", cases, True)


@pytest.mark.parametrize(
    ("spec", "claim", "rows"),
    [
        (XNOR, {"always": "y == (x1 and x2)"}, [{"x1": 0, "x2": 0}]),
        (XNOR, {"table": [{"x1": 0, "x2": 0, "y": 1}, {"x1": 0, "x2": 1, "y": 1}]}, [{"x1": 0, "x2": 1}]),
        (XNOR, build_pair_claim("ignores", "y", "x2"), [{"x1": 0, "x2": 0}, {"x1": 0, "x2": 1}]),
        (LINE, {"always": "s < 1"}, [{"x": 100, "z": 0}]),
        (LINE, {"always": "not 84 < y < 86"}, [{"x": 42, "z": 0}]),
        (LINE, {"always": "y != 7.5"}, [{"x": 3.25, "z": 0}]),
        (LINE, {"always": "x == 0.5", "where": "y == 0"}, [{"x": -0.5, "z": 0}]),
        (LINE, {"always": "log(x) < 5"}, [{"x": -1, "z": 0}]),
        (SHOP, {"always": "sum < 14.9"}, [{"size": 10, "colour": "red", "v": [1, 1]}]),
    ],
)
def test_counterexample_is_shrunk(spec, claim, rows):
    result = check_single_claim(spec, **claim)
    assert (result.verdict, result.counterexample, result.passed) == ("refuted", rows, False)


@pytest.mark.parametrize(
    "claim",
    [
        {"always": "y == 2 * x + 1"},
        {"always": "0 < s < 1", "where": "-15 <= x <= 15"},
        {"always": "x == -0.5", "where": "y == 0", "within": 1e-6},
        {"always": "y == 2 * x + 1.3", "within": 0.31},
        build_pair_claim("increasing", "s", "x"),
        build_pair_claim("decreasing", "-y", "x"),
        build_pair_claim("ignores", "y", "z"),
        build_pair_claim("ignores", "s", "x", within=0.01, where="x > 5"),
    ],
)
def test_true_claims_hold(claim):
    assert check_single_claim(LINE, **claim).verdict in HOLDS


def test_evidence_shows_both_sides_of_comparison():
    assert check_single_claim(LINE, always="y < 2 * z + 201").evidence == (
        "x = 100, z = 0  gives  y = 201, s = 1",
        "y < 2 * z + 201  reads  201 < 201",
    )


def test_pair_differs_in_one_input_and_both_rows_satisfy_where():
    claim = build_pair_claim("decreasing", "sum", "v[1]", where="v[1] > 0.25 and size > 2")
    before, after = check_single_claim(SHOP, **claim).counterexample
    assert 0.25 < before["v"][1] < after["v"][1]
    assert before | {"v": before["v"][0]} == after | {"v": after["v"][0]}
    assert before["size"] > 2


def test_rounding_error_does_not_refute_monotonicity():
    """In real arithmetic y is 0.001 x. In float32 its rounding error exceeds its increments."""
    spec = {
        "inputs": {"x": {"type": "number", "range": [0, 1]}},
        "hidden": [{"activation": "linear", "weights": [[3.001], [3]], "bias": [1000, 1000]}],
        "outputs": {"y": {"type": "number", "weights": [1, -1]}},
    }
    predictions = nnspec.train(spec).predict({"x": np.linspace(0, 1, 100)})["y"].to_numpy()
    assert (np.diff(predictions) < 0).any()
    assert check_single_claim(spec, **build_pair_claim("increasing", "y", "x")).verdict in HOLDS


@pytest.mark.parametrize(
    ("spec", "where"), [(XNOR, "x1 and not x1"), (LINE, "x + z > 102"), (LINE, "x > 200")]
)
@pytest.mark.parametrize("expect", ["holds", "refuted"])
def test_unsatisfiable_where_is_inconclusive_and_fails(spec, where, expect):
    result = check_single_claim(spec, always="y == 0", where=where, expect=expect)
    assert (result.verdict, result.cases, result.passed) == ("inconclusive", 0, False)


@pytest.mark.parametrize(
    ("claim", "passing"),
    [
        ({"always": "y == (x1 == x2)"}, {"holds", "proved"}),
        ({"always": "y"}, {"refuted"}),
        ({"always": "0 <= p(y) <= 1", "weights": "any"}, {"holds"}),
    ],
)
def test_expect_selects_passing_verdicts(claim, passing):
    claims = {expect: claim | {"expect": expect} for expect in ("holds", "proved", "refuted")}
    assert {
        result.name for result in nnspec.check(XNOR | {"claims": claims}, effort=0.01) if result.passed
    } == passing


def test_refutation_reports_generated_weights_that_violate_claim():
    result = check_single_claim(PERCEPTRON, always="logit(y) < 5.5", weights="any", weight_range=[-2, 2])
    layer_weights = result.details["weights"]["y"]
    assert np.abs([*layer_weights["weights"][0], *layer_weights["bias"]]).max() <= 2
    assert (
        np.dot(layer_weights["weights"][0], list(result.counterexample[0].values()))
        + layer_weights["bias"][0]
        >= 5.5
    )


def test_weight_equals_declared_value_despite_float32_rounding():
    spec = THRESHOLD | {"outputs": {"y": {"type": "number", "weights": [12345.678]}}}
    assert check_single_claim(spec, always="weight(y, x) == 12345.678").verdict == "proved"


def test_weight_expressions_read_generated_weights():
    claim = "logit(y) == weight(y, x1) * x1 + weight(y, x2) * x2 + bias(y)"
    spec = PERCEPTRON | {"claims": {"it": {"always": claim, "weights": "any"}}}
    assert nnspec.check(spec, effort=0.1)[0].verdict == "tested"


@pytest.mark.parametrize("hidden", [[], [{"units": 3, "activation": "linear"}] * 2])
def test_xor_is_impossible_for_a_linear_net(hidden):
    assert (
        check_single_claim(PERCEPTRON | {"hidden": hidden}, impossible="y == (x1 != x2)").verdict == "tested"
    )


@pytest.mark.parametrize(
    ("spec", "condition"),
    [
        (PERCEPTRON, "y == (x1 and x2)"),
        (PERCEPTRON | {"hidden": [{"units": 2, "activation": "step"}]}, "y == (x1 != x2)"),
        (PARITY | {"hidden": [{"units": 3, "activation": "step"}]}, "y == (a + b + c) % 2"),
        (LINE, "y == 1.8 * x + 32"),
        (LINE, "y == 3.25 * x - z + 0.5"),
        (
            {
                "inputs": {"x": {"type": "vector", "size": 4, "range": [0, 1], "integer": True}},
                "hidden": [{"units": 4, "activation": "tanh"}],
                "outputs": {"y": "binary"},
            },
            "y == (sum(x) % 2 == 1)",
        ),
    ],
)
def test_impossible_is_refuted_by_weights_that_pass_as_overrides(spec, condition):
    weights = check_single_claim(spec, impossible=condition).details["weights"]
    overrides = {
        f"{'outputs.' * (layer == 'y')}{layer.replace('[0]', '.0')}.{key}": values
        for layer, layer_weights in weights.items()
        for key, values in layer_weights.items()
    }
    assert nnspec.check(spec | {"claims": {"it": {"always": condition}}}, overrides=overrides)


def test_declared_weight_range_is_not_widened():
    assert (
        check_single_claim(LINE, impossible="y == 1.8 * x + 32", weight_range=[-10, 10]).verdict == "tested"
    )


def test_synthesized_weights_match_threshold_exactly():
    layer_weights = check_single_claim(THRESHOLD, impossible="y == (x >= 30)").details["weights"]["y"]
    assert layer_weights["bias"][0] / layer_weights["weights"][0][0] == pytest.approx(-30)


@pytest.mark.parametrize(("always", "end"), [("y == (x >= 30)", 31), ("y == 0", 30)])
def test_evidence_reports_input_rounding(always, end):
    result = check_single_claim(THRESHOLD, always=always, where=f"29.9999999 <= x < {end}")
    assert result.evidence[-1].startswith("In float32 the network reads this row as x = 30.")


def test_chained_equality_of_inputs_is_proved():
    assert (
        check_single_claim(PARITY, always="(a == b == c) == (a + b + c in [0, 3])", weights="any").verdict
        == "proved"
    )


@pytest.mark.filterwarnings("error")
def test_constant_outside_float32_range_emits_no_warning():
    assert check_single_claim(LINE, always="1 / z < 1e300").counterexample == [{"x": 0, "z": 0}]


def test_number_needs_a_range_unless_where_bounds_it():
    spec = {"inputs": {"x": "number"}, "outputs": {"y": {"type": "number", "weights": [2]}}}
    with pytest.raises(NnspecError, match="Add `range"):
        check_single_claim(spec, always="y >= 0")
    assert check_single_claim(spec, always="y >= 0", where="0 <= x <= 3").passed


@pytest.mark.parametrize("marker", [-1, "-1"])
def test_missing_marker_is_never_a_counterexample(marker):
    x = {"type": "number", "range": [-1, 5], "integer": True, "missing": marker}
    result = check_single_claim(LINE | {"inputs": {"x": x, "z": "binary"}}, always="y > 0")
    assert (result.verdict, result.cases) == ("proved", 12)


def test_missing_marker_does_not_affect_a_claim_that_reads_no_input():
    spec = THRESHOLD | {"inputs": {"x": {"type": "number", "range": [0, 100], "missing": 0}}}
    assert check_single_claim(spec, always="weight(y, x) == 1").verdict == "proved"


def test_equality_of_large_inputs_has_no_relative_tolerance():
    inputs = {"t": {"type": "number", "range": [1_700_000_000, 1_700_000_100]}}
    spec = {"inputs": inputs, "outputs": {"y": {"type": "number", "weights": [0]}}}
    assert check_single_claim(spec, always="t == 1700000000").verdict == "refuted"


def test_overrides_apply_to_in_memory_model_or_raise():
    model = nnspec.train(THRESHOLD | {"claims": {"it": {"table": [{"x": 31, "y": 1}]}}})
    assert nnspec.check(model)
    assert not nnspec.check(model, overrides={"outputs.y.cutoff": 0.9})
    with pytest.raises(NnspecError, match="cannot change"):
        nnspec.check(model, overrides={"outputs.y.weights": [0]})


def test_impossible_needs_a_weight_that_is_not_frozen():
    frozen = THRESHOLD | {"outputs": {"y": THRESHOLD["outputs"]["y"] | {"frozen": True}}}
    with pytest.raises(NnspecError, match="every layer is frozen"):
        check_single_claim(frozen, impossible="y == (x >= 50)")


@pytest.mark.parametrize(
    "condition",
    ["all(hidden[0][1:] < 9)", "sum(hidden[0] - [1, 2]) < 9", "all(weight(y, hidden[0]) < 9)", "bias(y) < 9"],
)
def test_hidden_units_of_an_ensemble_are_errors(condition):
    spec = {
        "inputs": {"x": "number"},
        "hidden": [2],
        "outputs": {"y": "number"},
        "training": {"ensemble_size": 3},
        "claims": {"it": {"always": condition}},
    }
    network = nnspec.compile(spec, {"x": [0.0, 1.0], "y": [0.0, 1.0]})
    model = nnspec.Model(network.spec, network.fitted, network.init_numpy_params(0))
    if "hidden" in condition:
        with pytest.raises(NnspecError, match="ambiguous in an ensemble of 3"):
            nnspec.check(model)
    else:
        assert nnspec.check(model)
