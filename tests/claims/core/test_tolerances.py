"""The default tolerance covers rounding alone, and a proof by enumeration holds at every batch size."""

import numpy as np
import pytest

import nnspec
from nnspec.claims.core.tolerances import fix_proof_tolerances
from nnspec.claims.proof.prove import prove_claim
from tests.claims.nets import build_single_property, check_single_claim

UNIT = {"type": "number", "range": [0, 1]}
DIGIT = {"type": "number", "range": [0, 9], "integer": True}
TIMESTAMP = {"type": "number", "range": [1.6e9, 1.61e9]}
INFLUENCE = {"output": "y", "input": "x"}


def build_line(x, weight, bias=0, **output):
    return {
        "inputs": {"x": x},
        "outputs": {"y": {"type": "number", "weights": [weight], "bias": bias} | output},
    }


@pytest.mark.parametrize(
    ("spec", "claim"),
    [
        (build_line(TIMESTAMP, 1, 7200), {"always": "y == x"}),
        (build_line(TIMESTAMP, 1, 7200), {"always": "y in [x, 0]"}),
        (build_line(UNIT, 3e-12), {"always": "y == 0"}),
        (build_line(UNIT, 3e-12), {"table": [{"x": 1, "y": 0}]}),
        (build_line(UNIT, 3e-12), {"ignores": INFLUENCE}),
        (build_line(UNIT, 8, -40, type="binary"), {"ignores": {"output": "p(y)", "input": "x"}}),
        (build_line(UNIT, -1400, 1.6e9), {"increasing": INFLUENCE}),
        (build_line(UNIT, 1400, 1.6e9), {"decreasing": INFLUENCE}),
        (build_line(UNIT, 1400, 1.6e9), {"ignores": INFLUENCE, "within": 1000}),
        (build_line(DIGIT, -0.5, 1e6), {"increasing": INFLUENCE}),
        (build_line(DIGIT, 1, 1e7), {"always": "y == x + 1e7 + 1"}),
        (build_line({"type": "number", "range": [0, 1e7]}, 1, 0.001), {"always": "y == x"}),
        (build_line({"type": "number", "range": [0, 1e-13]}, 1), {"always": "2 * x == x"}),
        (build_line(UNIT, 9, -4, type="binary"), {"increasing": {"output": "-p(y)", "input": "x"}}),
        (build_line(UNIT, -9, 4, type="binary"), {"increasing": INFLUENCE, "within": 1}),
    ],
)
def test_real_difference_is_refuted_at_any_scale(spec, claim):
    assert check_single_claim(spec, **claim).verdict == "refuted"


@pytest.mark.parametrize("x", [UNIT, DIGIT])
@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_rounding_is_tolerated_and_reported_at_any_scale(x, scale):
    result = check_single_claim(
        build_line(x, 0.3 * scale, 0.7 * scale), always=f"y == (0.3 * x + 0.7) * {scale}"
    )
    assert result.verdict == "proved"
    assert 1e-8 * scale < result.to_json()["tolerance"] < 1e-5 * scale
    assert f"tolerance {result.tolerance:.3g}" in str(result)


def test_tiny_difference_is_an_inequality():
    assert check_single_claim(build_line(DIGIT, 1e-9, 1e-9), always="y != 0").verdict == "proved"


def test_exact_verdict_reports_no_tolerance():
    result = check_single_claim(build_line(DIGIT, 2), always="y < 19")
    assert (result.to_json()["tolerance"], result.description) == (0, "all 10 cases")


def test_metric_compares_exactly():
    rows = {"x": np.ones(20_001, int), "y": np.arange(20_001) > 0}
    spec = build_line("binary", 2, -1, type="binary")
    spec["data"] = {"test": {"rows": [{"x": 1, "y": int(label)} for label in rows["y"]]}}
    claims = {"all": {"measured": "accuracy == 1"}, "exact": {"measured": "accuracy == 20000 / 20001"}}
    assert [result.verdict for result in nnspec.check(spec | {"claims": claims})] == ["refuted", "tested"]


def test_robust_tolerance_equals_within():
    spec = build_line(UNIT, 2000, 1.6e9) | {"data": {"test": {"rows": [{"x": 0.5, "y": 0}]}}}
    result = check_single_claim(spec, robust={"output": "y", "radius": 0.5}, within=300)
    assert (result.verdict, result.tolerance) == ("refuted", 300)


def test_impossible_tolerance_does_not_grow_with_weight_range():
    spec = {
        "inputs": {"a": "binary", "b": "binary"},
        "hidden": [{"units": 2, "activation": "linear"}] * 2,
        "outputs": {"y": "number"},
    }
    result = check_single_claim(spec, impossible="y == (a != b)", weight_range=[-1000, 1000])
    assert (result.verdict, 0 < result.tolerance < 1e-5) == ("tested", True)


@pytest.mark.parametrize("bias", [1.6e9, 1.6e18])
@pytest.mark.parametrize(
    ("kind", "verdict"), [("increasing", "tested"), ("ignores", "tested"), ("decreasing", "proved")]
)
def test_change_below_rounding_error_prevents_proof(bias, kind, verdict):
    assert check_single_claim(build_line(DIGIT, -1, bias), **{kind: INFLUENCE}).verdict == verdict


def test_plateau_is_proved_by_enumeration():
    hidden = [{"weights": [[1], [1]], "bias": [-2, -5]}]
    spec = {
        "inputs": {"x": DIGIT},
        "hidden": hidden,
        "outputs": {"y": {"type": "number", "weights": [0.3, -0.3]}},
    }
    assert check_single_claim(spec, increasing=INFLUENCE).summary == "all 45 pairs"


def build_tie(weights):
    """Return a spec of one linear unit, and its prediction for inputs of all ones."""
    inputs = {name: {"type": "number", "range": [0, 1], "integer": True} for name in "abc"}
    spec = {"inputs": inputs, "outputs": {"y": {"type": "number", "weights": weights}}}
    return spec, float(nnspec.train(spec).predict(dict.fromkeys("abc", 1))["y"][0])


@pytest.mark.parametrize(("weights", "verdict"), [([0.1, 0.7, 0.3], "tested"), ([3, 0.5, 8], "proved")])
@pytest.mark.parametrize("kind", ["always", "where", "table"])
def test_tie_is_proved_only_in_exact_arithmetic(kind, weights, verdict):
    spec, largest = build_tie(weights)
    threshold = largest * (1 + 1e-7)
    claim = {
        "always": {"always": f"y < {threshold!r}"},
        "where": {"always": "a + b + c == 0", "where": f"y > {threshold!r} or y < 0.01"},
        "table": {"table": [dict.fromkeys("abc", 1) | {f"y < {threshold!r}": True}]},
    }[kind]
    assert check_single_claim(spec, **claim).verdict == verdict


@pytest.mark.parametrize(("offset", "is_proved"), [(1e17, False), (1, True)])
def test_proof_has_slack_for_term_that_float64_absorbs(offset, is_proved):
    spec = build_line({"type": "number", "range": [1, 2]}, 1)
    prop = build_single_property(spec, always=f"x + {offset} > {offset}")
    fixed = fix_proof_tolerances(prop.parsed_claim, prop.build_evaluators(np.linspace(1, 2, 8)[:, None]))
    assert prove_claim(prop.model, fixed, prop.domain, lambda rows: False).is_proved == is_proved


@pytest.mark.parametrize(("error", "verdict"), [(0.01, "refuted"), (0, "proved")])
def test_inactive_gelu_unit_with_large_weight_adds_no_tolerance(error, verdict):
    spec = {
        "inputs": {"x": DIGIT},
        "hidden": [{"activation": "gelu", "weights": [[0], [1]], "bias": [-60, 20]}],
        "outputs": {"y": {"type": "number", "weights": [1e6, 1]}},
    }
    result = check_single_claim(spec, always=f"y == x + {20 + error}")
    assert result.verdict == verdict
    assert result.tolerance < 0.005


def test_measured_claim_reports_its_tolerance():
    claims = {"slope": {"measured": "weight(y, x) == 2", "within": 0.5}}
    spec = {"inputs": {"x": "number"}, "outputs": {"y": {"type": "number", "weights": [2.25]}}}
    result = nnspec.check(spec | {"claims": claims})["slope"]
    assert (result.verdict, result.tolerance) == ("tested", 0.5)
