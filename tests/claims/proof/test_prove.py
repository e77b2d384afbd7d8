"""True claims with a small margin are proved, and barely false claims never are."""

import numpy as np
import polars as pl
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import nnspec
from tests.claims.proof.helpers import (
    build_random_model,
    evaluate_expression,
    is_proved,
    prove_without_falsifier,
    sample_points,
)

UNIT = {"type": "number", "range": [-1, 1]}


def build_small_model(activation="tanh", output="number", seed=0):
    inputs = {
        "a": UNIT,
        "n": {"type": "number", "range": [0, 3], "integer": True},
        "c": {"type": "category", "classes": ["p", "q"]},
    }
    return build_random_model(
        {"inputs": inputs, "hidden": [{"units": 5, "activation": activation}] * 2, "outputs": {"y": output}},
        seed,
    )


def evaluate_on_grid(model, expression):
    """Return values `[a, n, c]` on a grid that is fine enough to approach the extrema."""
    grid = np.stack(np.meshgrid(np.linspace(-1, 1, 1024), range(4), range(2), indexing="ij"), -1)
    return evaluate_expression(model, expression, grid.reshape(-1, 3)).reshape(grid.shape[:3])


def build_explicit_model(hidden, output, lower=-1, upper=1):
    return nnspec.train(
        {
            "inputs": {"x": {"type": "number", "range": [lower, upper]}},
            "hidden": hidden,
            "outputs": {"y": output},
        }
    )


@pytest.mark.parametrize(
    ("activation", "output", "expression"),
    [
        ("relu", "number", "y"),
        ("step", "number", "y"),
        ("gelu", {"type": "number", "activation": "tanh"}, "y * a"),
        ("sigmoid", "binary", "p(y)"),
        ("elu", {"type": "category", "classes": [1, 2, 3]}, "p(y, 2)"),
        ("silu", {"type": "vector", "size": 2, "activation": "softplus"}, "y[0] - y[1]"),
    ],
)
def test_threshold_is_proved_only_beyond_the_maximum(activation, output, expression):
    model = build_small_model(activation, output)
    values = evaluate_on_grid(model, expression)
    assert is_proved(model, always=f"{expression} <= {values.max() + 0.003}")
    assert not is_proved(model, always=f"{expression} < {values.max()}")


@pytest.mark.parametrize("activation", ["relu", "tanh"])
@pytest.mark.parametrize(("name", "axis"), [("a", 0), ("n", 1), ("c", 2)])
def test_ignores_is_proved_only_within_the_maximum_change(activation, name, axis):
    model = build_small_model(activation)
    change, claim = np.ptp(evaluate_on_grid(model, "y"), axis=axis).max(), {"output": "y", "input": name}
    assert is_proved(model, ignores=claim, within=1.05 * change)
    assert not is_proved(model, ignores=claim, within=0.999 * change)


@pytest.mark.parametrize("activation", ["relu", "tanh", "gelu"])
@pytest.mark.parametrize("expression", ["y", "exp(y)"])
def test_monotonicity_is_proved_only_for_a_positive_minimum_slope(activation, expression):
    model = build_small_model(activation)
    min_slope = (np.diff(evaluate_on_grid(model, expression), axis=0) * 1023 / 2).min()
    for margin, expected in ((0.05, True), (-0.01, False)):
        shifted = f"{expression} + {margin - min_slope} * a"
        assert is_proved(model, increasing={"output": shifted, "input": "a"}) == expected
        assert is_proved(model, decreasing={"output": f"-({shifted})", "input": "a"}) == expected


def test_increasing_is_not_proved_across_a_step_or_a_disconnected_where():
    claim = {"output": "y", "input": "x"}
    step_model = build_explicit_model(
        [{"activation": "step", "weights": [[1], [1]], "bias": [0, -0.5]}],
        {"type": "number", "weights": [1, -0.1]},
    )
    assert not is_proved(step_model, increasing=claim)
    assert is_proved(step_model, increasing=claim, where="x > 0.6")
    nonmonotone_model = build_explicit_model(
        [{"weights": [[1], [1], [1]], "bias": [1, 0.1, -0.1]}], {"type": "number", "weights": [1, -9, 9]}
    )
    assert is_proved(nonmonotone_model, increasing=claim, where="x > 0.2")
    for where in (
        "abs(x) > 0.2",
        "x < -0.2 or x > 0.2",
        "x * x > 0.04",
        "hidden[0][1] <= 0 or hidden[0][2] > 0.1",
    ):
        assert not is_proved(nonmonotone_model, increasing=claim, where=where)


@pytest.mark.parametrize(("slope_if_missing", "expected"), [(-1, False), (1, True)])
def test_increasing_covers_a_vector_element_missing_in_both_rows(slope_if_missing, expected):
    inputs = {"v": {"type": "vector", "columns": ["a", "b"], "integer": True}}
    table = pl.DataFrame({"a": [0, 1, 0, 1], "b": [1, None, 0, 1], "y": [0.0, 1, 2, 3]})
    model = build_random_model({"inputs": inputs, "outputs": {"y": "number"}}, data=table)
    claim = {"output": f"{slope_if_missing} * v[0] if missing(v[1]) else v[0]", "input": "v"}
    assert is_proved(model, increasing=claim, within=0.5) == expected


def test_box_clipped_to_one_point_is_bounded_again():
    inputs = {"c": {"type": "category", "classes": ["p", "q"]}}
    model = nnspec.train({"inputs": inputs, "outputs": {"y": {"type": "number", "weights": [0, 9]}}})
    assert is_proved(model, always="y < 1", where="c == 'p'")


@pytest.mark.parametrize(("radius", "expected"), [(15, True), (17, False)])
def test_sigmoid_is_below_1_only_where_float32_keeps_it_so(radius, expected):
    model = build_explicit_model(
        [], {"type": "number", "activation": "sigmoid", "weights": [1]}, -radius, radius
    )
    assert is_proved(model, always="0 < y < 1") == expected
    assert is_proved(model, always="0 <= y <= 1")


def test_claim_violated_only_by_rounding_is_not_proved():
    hidden = [{"activation": "linear", "weights": [[1]], "bias": [1e6]}]
    model = build_explicit_model(hidden, {"type": "number", "weights": [1], "bias": [-1e6]})
    assert abs(evaluate_expression(model, "y - x", sample_points(model, 16))).max() > 0.01
    assert not is_proved(model, always="y == x", within=0.01)
    assert is_proved(model, always="y == x", within=0.5)


@pytest.mark.parametrize(("shift", "expected"), [(0, True), (0.001, False)])
def test_two_class_softmax_is_proved_equal_to_a_sigmoid(shift, expected):
    outputs = {
        "pair": {"type": "category", "classes": ["a", "b"], "weights": [[1, 0], [0, 1]]},
        "single": {"type": "binary", "weights": [1, -1], "bias": [shift]},
    }
    model = nnspec.train(
        {"inputs": {"z": {"type": "vector", "size": 2, "range": [-9, 9]}}, "outputs": outputs}
    )
    assert is_proved(model, always="p(pair, 'a') == p(single)", within=1e-4) == expected


def test_integer_sum_is_decided_exactly_at_its_threshold():
    inputs = {"votes": {"type": "vector", "size": 41, "range": [0, 1], "integer": True}}
    output = {"type": "binary", "activation": "step", "weights": [1] * 41, "threshold": [21]}
    model = nnspec.train({"inputs": inputs, "outputs": {"y": output}})
    assert is_proved(model, always="y == (sum(votes) > 20)")
    assert not is_proved(model, always="y == (sum(votes) > 21)")


def test_single_point_within_rounding_of_the_threshold_is_not_proved():
    model = build_explicit_model([], {"type": "number", "activation": "sigmoid", "weights": [0.3]})
    value = evaluate_expression(model, "y", np.ones((1, 1)))[0]
    assert not is_proved(model, always=f"y <= {value}", where="x == 1")


@pytest.mark.parametrize(("weight", "upper"), [(1e20, 1e20), (1e-20, 1e39), (0, 1e39)])
def test_network_that_may_overflow_is_not_proved(weight, upper):
    proof = prove_without_falsifier(
        build_explicit_model([], {"type": "number", "weights": [weight]}, 0, upper), always="y >= 0"
    )
    assert (proof.is_proved, proof.reason) == (False, "float32 may overflow inside the network")


def test_output_that_overflows_in_raw_units_is_not_proved():
    document = {"inputs": {"x": {"type": "number", "range": [0, 1e12]}}, "outputs": {"y": "number"}}
    model = build_random_model(document, data=pl.DataFrame({"x": [0, 1, 2, 3], "y": [-1e29, 1e29, 0, 5e28]}))
    with np.errstate(over="ignore"):
        assert np.isinf(evaluate_expression(model, "y", np.array([[1e12]]))).all()
    assert not is_proved(model, always="abs(y) < 1e60")


@pytest.mark.parametrize(
    ("claim", "where", "expected"),
    [
        ("x // 0.1 >= 10", "x >= 1", False),
        ("x // 0.1 >= 9", "x >= 1", True),
        ("x % 0.1 < 0.05", "1 <= x <= 1.01", False),
        ("1 // x >= 10", "0.05 <= x <= 0.1", False),
        ("1 // x >= 9", "0.05 <= x <= 0.1", True),
        ("x // 10 >= 5", "x >= 49.99999999999999", False),
        ("x // 10 >= 5", "x >= 50", True),
        ("x // -10 == -6", "51 <= x <= 60", True),
        ("x // -10 == -6", "50 <= x <= 60", False),
    ],
)
def test_quotient_that_rounds_up_to_an_integer_is_not_floored_to_it(claim, where, expected):
    model = build_explicit_model([], {"type": "number", "weights": [1]}, 0, 64)
    assert is_proved(model, always=claim, where=where) == expected


def test_sum_that_is_an_integer_only_in_float64_is_not_exact():
    output = {"type": "binary", "activation": "step", "weights": [100], "threshold": [53]}
    model = nnspec.train(
        {"inputs": {"b": {"type": "binary", "classes": [0, 0.53]}}, "outputs": {"y": output}}
    )
    assert np.float32(0.53) * np.float32(100) < 53 == 0.53 * 100
    assert not is_proved(model, always="y == 1", where="b == 0.53")
    assert is_proved(model, always="y == 0", where="b == 0")


def test_robust_claim_is_proved_though_its_where_overflows_float64():
    claim = {"robust": {"output": "y", "radius": 0.1}, "within": 1, "where": "y * 1e200 * 1e200 > 0"}
    spec = {
        "inputs": {"x": UNIT},
        "outputs": {"y": {"type": "number", "weights": [1]}},
        "data": {"test": {"rows": [{"x": 0.5, "y": 1}]}},
        "claims": {"robust": claim},
    }
    assert nnspec.check(spec)[0].verdict == "proved"


def test_proof_restores_the_blas_thread_count():
    with threadpool_limits(3, "blas"):
        assert is_proved(build_explicit_model([], {"type": "number", "weights": [1]}), always="y < 2")
        assert {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"} == {3}


def test_unproved_claim_reports_a_deterministic_proved_fraction():
    model = build_explicit_model([], {"type": "number", "weights": [1]})
    first, second = (prove_without_falsifier(model, always="y < 0.5") for _ in range(2))
    assert first == second
    assert first.proved_fraction == pytest.approx(0.75, abs=0.01)


def test_verifier_finds_narrow_violation_missed_by_sampling():
    hidden = [
        {"weights": [[1, 0], [-1, 0], [0, 1], [0, -1]], "bias": [-0.3137, 0.3137, 0.577, -0.577]},
        {"weights": [[-1000] * 4], "bias": [1]},
    ]
    claims = {"flat": {"always": "y < 0.5"}, "bounded": {"always": "y < 1.01"}}
    spec = {
        "inputs": {"a": UNIT, "b": UNIT},
        "hidden": hidden,
        "outputs": {"y": {"type": "number", "weights": [1]}},
        "claims": claims,
    }
    flat, bounded = nnspec.check(spec)
    assert (flat.verdict, bounded.verdict) == ("refuted", "proved")
    assert flat.counterexample[0] == pytest.approx({"a": 0.3137, "b": -0.577}, abs=1e-3)


@pytest.mark.parametrize(
    ("output", "within"),
    [({"type": "category", "classes": [0, 1, 2]}, None), ("binary", None), ("number", 0.1)],
)
def test_robust_rows_agree_with_a_dense_grid(output, within):
    rng = np.random.default_rng(0)
    centers = np.round(rng.uniform(-1, 1, (40, 2)), 2)
    rows = [{"a": a, "b": b, "y": 0} for a, b in centers.tolist()]
    claim = {"robust": {"output": "y", "radius": 0.1}, "within": within, "share": 0.01}
    document = {"inputs": {"a": UNIT, "b": UNIT}, "hidden": [8, 8], "outputs": {"y": output}}
    model = build_random_model(
        document | {"data": {"test": {"rows": rows}}, "claims": {"robust": claim}}, seed=2
    )
    offsets = np.stack(np.meshgrid(*[np.linspace(-0.1, 0.1, 21)] * 2), -1).reshape(-1, 2)
    values = evaluate_expression(
        model, "y", np.clip(centers[:, None] + offsets, -1, 1).reshape(-1, 2)
    ).reshape(40, -1)
    proved_count = int((abs(values - values[:, [220]]).max(1) <= (within or 0)).sum())
    assert 0 < proved_count < 40
    assert nnspec.check(model)[0].details["rows"] == {
        "proved": proved_count,
        "refuted": 40 - proved_count,
        "open": 0,
    }


@pytest.fixture(scope="module")
def monotone_model():
    """The target is concave in `up` with a local dip, convex in `down`, and not monotone in `free`."""
    rng = np.random.default_rng(0)
    up, down, free = rng.uniform(0, 1, (3, 600))
    y = np.sqrt(up) - 0.1 * (abs(up - 0.5) < 0.05) + (1 - down) ** 2 + np.sin(6 * free) / 2
    inputs = {
        "up": {"type": "number", "monotone": {"y": "increasing"}, "bins": 6},
        "down": {"type": "number", "monotone": {"y": "decreasing"}},
        "free": "number",
    }
    spec = {"inputs": inputs, "hidden": [24, 24], "outputs": {"y": "number"}}
    return nnspec.train(spec, data=pl.DataFrame({"up": up, "down": down, "free": free, "y": y}))


def test_monotone_network_fits_and_is_proved_by_sign_analysis(monotone_model):
    assert monotone_model.score("train").outputs["y"].metrics["r2"] > 0.97
    for kind, name in (("increasing", "up"), ("decreasing", "down")):
        assert (
            prove_without_falsifier(monotone_model, **{kind: {"output": "y", "input": name}}).reason
            == "by the signs of its weights"
        )
    for kind, name in (("decreasing", "up"), ("increasing", "free"), ("ignores", "up")):
        assert not is_proved(monotone_model, **{kind: {"output": "y", "input": name}})


def test_sign_analysis_rejects_negated_monotone_weights(monotone_model):
    params = monotone_model.params | {"outputs.y.weights": -monotone_model.params["outputs.y.weights"]}
    negated = nnspec.Model(monotone_model.spec, monotone_model.fitted, params)
    assert not is_proved(negated, increasing={"output": "y", "input": "up"})
