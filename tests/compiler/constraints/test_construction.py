"""Constraint layers and sign constraints, on large random weights, against NumPy on the predicted columns."""

import jax
import numpy as np
import onnxruntime
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nnspec
from nnspec.claims.core.domain import Domain
from nnspec.claims.proof.constraint_layers import prove_by_constraint_layers
from nnspec.compiler.constraints.formatting import format_constraints
from nnspec.data.fitted_scope import parse_claim
from nnspec.interop.onnx.exporter import convert_to_onnx
from tests.compiler.constraints.cases import (
    INPUTS,
    TIERS,
    build_random_model,
    build_spec,
    generate_rows,
    train_model,
)

ROWS = generate_rows(512, seed=1)
REGIONS = {
    None: lambda t: np.ones(len(t["x"]), bool),
    "x >= 8": lambda t: t["x"] >= 8,
    "2 <= x <= 3 or age > 70": lambda t: ((t["x"] >= 2) & (t["x"] <= 3)) | (t["age"] > 70),
    "age < 30 and gap == 0": lambda t: (t["age"] < 30) & (t["gap"] == 0),
    "not (x + age / 10 >= 7)": lambda t: t["x"] + t["age"] / 10 < 7,
    "tier in ['gold', 'silver'] and x < 5": lambda t: np.isin(t["tier"], TIERS[1:]) & (t["x"] < 5),
    "member != 'yes'": lambda t: t["member"] != "yes",
    "missing(gap)": lambda t: np.isnan(t["gap"]),
}
CONDITIONS = {
    "60 <= y <= 140": lambda t: (t["y"] >= 60) & (t["y"] <= 140),
    "y > 120": lambda t: t["y"] > 120,
    "y < 90": lambda t: t["y"] < 90,
    "z <= 0.5 * price": lambda t: t["z"] <= 0.5 * t["price"],
    "abs(y - 2 * z) <= 5": lambda t: abs(t["y"] - 2 * t["z"]) <= 5,
    "all(v >= 0) and sum(v) == 1": lambda t: (
        (np.min([t["v0"], t["v1"], t["v2"]], 0) >= 0) & (abs(t["v0"] + t["v1"] + t["v2"] - 1) < 1e-5)
    ),
    "ok": lambda t: (t["ok"] == 1) & (t["ok_probability"] >= 0.7),
    "not ok": lambda t: (t["ok"] == 0) & (t["ok_probability"] < 0.7),
    "p(ok) <= 0.2": lambda t: t["ok_probability"] <= 0.2,
    "grade != 'a'": lambda t: t["grade"] != "a",
    "grade in ['a', 'c']": lambda t: np.isin(t["grade"], ["a", "c"]),
    "grade == 'b'": lambda t: t["grade"] == "b",
    "p(grade, 'd') <= 0.1": lambda t: t["grade_probability_d"] <= 0.1,
}
OUTPUT_COLUMNS = {"y": "y", "z": "z", "p(ok)": "ok_probability", "p(grade, 'c')": "grade_probability_c"}
INCREASES = {
    "x": (pl.col("x") + 0.7).clip(0, 10),
    "gap": pl.col("gap") + 0.5,
    "tier": pl.col("tier").replace({"bronze": "silver", "silver": "gold"}),
    "member": pl.col("member").replace({"no": "yes"}),
}
SIGNS = {"increasing": 1, "decreasing": -1, "ignores": 0}


def build_rule(condition, where=None):
    return {"always": condition, "where": where}


def build_relation(kind, output, input_name):
    return {kind: {"output": output, "input": input_name}}


def to_arrays(frame):
    return {name: frame[name].to_numpy() for name in frame.columns}


def predict_directly(model):
    return lambda rows: to_arrays(model.predict(rows.select(list(INPUTS))))


def predict_with_onnx(model):
    session = onnxruntime.InferenceSession(convert_to_onnx(model).SerializeToString())
    dtypes = {"tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(string)": object}

    def predict_rows(rows):
        columns = to_arrays(rows.with_columns(pl.col(pl.String).fill_null("")))
        feed = {item.name: columns[item.name].astype(dtypes[item.type]) for item in session.get_inputs()}
        return dict(zip([item.name for item in session.get_outputs()], session.run(None, feed), strict=True))

    return predict_rows


def count_violations(claim, predict):
    outputs = {
        name: array if array.dtype == object else array.astype(float) for name, array in predict(ROWS).items()
    }
    if "always" in claim:
        table = to_arrays(ROWS) | outputs
        return int((REGIONS[claim["where"]](table) & ~CONDITIONS[claim["always"]](table)).sum())
    ((kind, body),) = claim.items()
    column = OUTPUT_COLUMNS[body["output"]]
    change = predict(ROWS.with_columns(INCREASES[body["input"]]))[column] - outputs[column]
    excess = -SIGNS[kind] * change if SIGNS[kind] else abs(change)
    return int((excess > 1e-4 * abs(outputs[column]).max() * abs(SIGNS[kind])).sum())


def assert_proved(model):
    assert sorted(model.fitted.constraints.claims) == sorted(model.spec.claims)
    for result in nnspec.check(model):
        assert result.verdict == "proved", (result.name, result.summary)


def is_proved_by_layers(model, claim, overrides=None):
    model = model.with_overrides({"claims": {"claim": claim}, **(overrides or {})}, None)
    parsed = parse_claim(model.spec, "claim", model.fitted)
    return prove_by_constraint_layers(model, parsed, Domain.from_spec(model.spec, model.fitted))


RULES = st.builds(build_rule, st.sampled_from(list(CONDITIONS)), st.sampled_from(list(REGIONS))).map(
    # An equality of a sum takes seconds to check in several regions.
    lambda rule: build_rule(rule["always"]) if "sum(v)" in rule["always"] else rule
)
SHORT_RULES = RULES.filter(lambda rule: "sum(v)" not in rule["always"] and "grade" not in rule["always"])
"""The others need long chains of clamps, which are slow to compile and to prove."""
RELATIONS = st.builds(
    build_relation, *(st.sampled_from(list(keys)) for keys in (SIGNS, OUTPUT_COLUMNS, INCREASES))
)


def assert_no_violations(model, claims):
    for predict in predict_directly(model), predict_with_onnx(model):
        assert [claim for claim in claims if count_violations(claim, predict)] == []


@settings(max_examples=10)
@given(st.lists(RULES, min_size=2, max_size=4), st.lists(RELATIONS, max_size=2), st.integers(0, 99))
def test_generated_claims_are_rejected_or_hold_for_random_weights(rules, relations, seed):
    try:
        model = build_random_model(rules + relations, seed)
    except nnspec.NnspecError as error:
        assert "contradict" in str(error)  # noqa: PT017
        return
    assert_proved(model)
    assert_no_violations(model, rules + relations)


@settings(max_examples=4)
@given(st.lists(SHORT_RULES, min_size=1, max_size=2), RELATIONS, st.sampled_from([[], [6], [6, 6]]))
def test_train_rejects_generated_claims_or_returns_a_model_that_obeys_them(rules, relation, hidden):
    try:
        model = nnspec.train(build_spec([*rules, relation], hidden=hidden), generate_rows(64))
    except nnspec.NnspecError as error:
        assert "contradict" in str(error)  # noqa: PT017
        return
    assert_no_violations(model, [*rules, relation])


def test_the_oracle_finds_violations_without_constraints():
    predict = predict_directly(build_random_model([]))
    conditions = ["60 <= y <= 140", "abs(y - 2 * z) <= 5", "all(v >= 0) and sum(v) == 1", "grade == 'b'"]
    claims = [build_rule(condition, where) for condition in conditions for where in REGIONS]
    claims += [build_relation("ignores", "y", name) for name in INCREASES]
    assert all(count_violations(claim, predict) for claim in claims)


def test_overlapping_class_rules_hold_together():
    rules = [
        ("grade != 'a'", "x > 5"),
        ("grade != 'b'", "age < 40"),
        ("grade == 'b'", "age >= 40 and tier == 'gold'"),
    ]
    assert_proved(build_random_model([build_rule(*rule) for rule in rules]))


def test_sum_in_union_of_regions_needs_few_cases(monkeypatch):
    monkeypatch.setattr("nnspec.verification.arithmetic.solver.MAX_CASE_COUNT", 150)
    model = build_random_model([build_rule("all(v >= 0) and sum(v) == 1", "2 <= x <= 3 or age > 70")])
    (result,) = nnspec.check(model)
    assert "by its constraint layers" in result.summary


def test_relations_of_outputs_hold_together():
    rules = [
        ("y <= z",),
        ("z <= 0.5 * price",),
        ("y >= 0",),
        ("y + z <= 100", "member != 'yes' or missing(gap)"),
    ]
    assert_proved(build_random_model([build_rule(*rule) for rule in rules]))


@pytest.mark.parametrize(
    "claims",
    [
        [
            build_rule("abs(y - 2 * z) <= 5", "x >= 8"),
            build_relation("increasing", "y", "gap"),
            build_relation("decreasing", "z", "tier"),
            build_relation("ignores", "z", "member"),
        ],
        [  # The regions are disjoint, and their ramps overlap.
            build_rule("y + z <= 100", "2 <= x <= 3 or age > 70"),
            build_rule("y > 120", "not (x + age / 10 >= 7)"),
            build_relation("ignores", "z", "member"),
        ],
    ],
)
def test_directions_hold_with_relations_of_outputs(claims):
    model = build_random_model(claims)
    assert_proved(model)
    assert_no_violations(model, [claim for claim in claims if "always" not in claim])


@pytest.mark.parametrize(("center", "scale"), [(0, 1e-12), (0, 1e20), (1e9, 1)])
def test_bounds_are_proved_in_any_units(center, scale):
    values = center + scale * np.linspace(0, 10, 50)
    claims = [build_rule("y >= x"), build_rule(f"y >= {center + 30 * scale}", f"x >= {center + 5 * scale}")]
    spec = build_spec(claims, inputs={"x": "number"}, outputs={"y": "number"})
    network = nnspec.compile(spec, {"x": values, "y": values})
    assert_proved(nnspec.Model(spec, network.fitted, network.init_numpy_params(0), network=network))


def test_a_large_finite_domain_is_not_enumerated():
    inputs = {"age": INPUTS["age"] | {"range": [0, 10**8]}}
    model = build_random_model([build_rule("y >= 120")], inputs=inputs, outputs={"y": "number"}, hidden=[2])
    (result,) = nnspec.check(model)
    assert result.summary == "by its constraint layers"


def test_a_claim_cannot_cover_missing_values_that_training_lacks():
    for rule in ("y >= 120", "missing(x) or x > 9"), ("not missing(x) or y >= 120",):
        with pytest.raises(nnspec.NnspecError, match="no training row lacks x"):
            build_random_model([build_rule(*rule)])
    assert_proved(build_random_model([build_rule("y >= 120", "not missing(x)")]))


def test_table_rows_are_constructed():
    row = {"x": 1.5, "price": 10, "age": 30, "gap": None, "member": "no", "tier": "gold"}
    table = [row | {"y": 3.25, "grade": "c", "ok": 1}, row | {"x": 1.6, "y": 300, "p(ok)": 0.25}]
    model = build_random_model([{"table": table}])
    assert_proved(model)
    assert model.predict([row, row | {"x": 1.6}])["y"].to_list() == pytest.approx([3.25, 300], abs=1e-4)


@pytest.mark.parametrize(
    "hidden",
    [[], [{"type": "dropout", "rate": 0.1}, 9, {"type": "batch_norm"}, {"type": "residual", "layers": [9]}]],
)
def test_directions_pass_through_other_layers(hidden):
    claims = [
        build_relation("increasing", "y", "tier"),
        build_relation("decreasing", "z", "x"),
        build_relation("ignores", "z", "gap"),
        build_relation("increasing", "logit(grade, 'b') - logit(grade, 'a')", "x"),
    ]
    model = build_random_model(claims, hidden=hidden)
    assert_proved(model)
    assert count_violations(build_relation("ignores", "y", "tier"), predict_directly(model))


def test_a_bound_is_local_to_its_region():
    free, guarded = (
        build_random_model(claims, gain=0)
        for claims in ([], [build_rule("y >= 300", "gap >= 0 and age > 40")])
    )
    expected, actual = (model.predict(ROWS.select(list(INPUTS)))["y"].to_numpy() for model in (free, guarded))
    is_inside = ((ROWS["gap"] >= 0) & (ROWS["age"] > 40)).fill_null(False).to_numpy()
    np.testing.assert_allclose(actual[is_inside], np.maximum(expected[is_inside], 300), rtol=1e-4)
    assert np.mean(np.isclose(actual, expected, rtol=1e-4, atol=1e-2)[~is_inside]) > 0.99


@pytest.mark.parametrize(
    ("claims", "expected"),
    [
        (
            [build_rule("y >= 100", "x >= 5"), build_rule("y <= 50", "x <= 5 and tier == 'gold'")],
            "no output satisfies 'claim 0' and 'claim 1' at x = 5, tier = 'gold'",
        ),
        (
            [
                build_rule("y >= 100", "x <= 3"),
                build_rule("y <= 50", "x >= 7"),
                build_relation("increasing", "y", "x"),
            ],
            "no output satisfies 'claim 0' and 'claim 1' and 'claim 2'",
        ),
        (
            [build_rule("grade == 'a'", "age >= 80"), build_rule("grade in ['b', 'c']", "member == 'no'")],
            "at age = 80, member = 'no'",
        ),
        ([build_rule("y <= z"), build_rule("z <= 1"), build_rule("y >= 2")], "'claim 2' at every input"),
        ([build_rule("y > 7"), build_rule("y <= 7")], "leave no room for float32 rounding"),
    ],
)
def test_contradictions_are_rejected_with_an_input(claims, expected):
    with pytest.raises(nnspec.NnspecError, match=expected):
        nnspec.compile(build_spec(claims), ROWS)


def test_other_forms_add_nothing():
    claims = [build_rule("y * z >= 1"), build_rule("y >= 1", "x * age > 3"), build_rule("y >= 200 or z <= 0")]
    assert nnspec.compile(build_spec(claims), ROWS).fitted.constraints is None


def test_a_proof_reads_the_saved_layers_and_not_the_claims(tmp_path):
    model = build_random_model([build_rule("y >= 120", "x >= 8")])
    model.save(path := tmp_path / "model.safetensors")
    claims = {
        "weaker": build_rule("y >= 110", "x >= 9"),
        "higher": build_rule("y >= 120.5", "x >= 8") | {"enforce": True},
        "wider": build_rule("y >= 120", "x >= 7.9") | {"enforce": True},
    }
    loaded = nnspec.load_model(path, {"claims": claims})
    assert loaded.predict(ROWS).equals(model.predict(ROWS))
    assert [result.verdict for result in nnspec.check(loaded)] == ["proved", "refuted", "refuted"]
    assert "y is clamped by 1 lower and 0 upper" in format_constraints(loaded.spec, loaded.fitted)[1]


@pytest.mark.parametrize(
    ("condition", "where", "is_expected"),
    [
        ("y >= 120", "x >= 8 and tier != 'gold'", True),
        ("y > 119 and not ok", "x > 9 and tier == 'silver' and age < 21 and gap <= -1", True),
        ("y >= 120.001", "x >= 8 and tier != 'gold'", False),
        ("y >= 120", "x >= 7.9999 and tier != 'gold'", False),
        ("y >= 120", "x >= 8", False),
        ("not ok", "age <= 20 and gap <= 0", True),
        ("not ok", "age <= 21 and gap <= 0", False),
        ("not ok or not gap <= 0", "age <= 20", False),
        ("p(ok) <= 0.699", "age <= 20 and gap <= 0", False),
        ("grade != 'a'", "member == 'no'", True),
        ("grade != 'a'", "member != 'yes'", False),
        ("grade == 'b'", "member == 'no'", False),
    ],
)
def test_the_layers_prove_only_what_they_imply(guarded_model, condition, where, is_expected):
    assert is_proved_by_layers(guarded_model, build_rule(condition, where)) == is_expected


@pytest.fixture(scope="module")
def guarded_model():
    rules = [
        ("y >= 120", "x >= 8 and tier != 'gold'"),
        ("not ok", "age <= 20 and gap <= 0"),
        ("grade != 'a'", "member == 'no'"),
    ]
    return build_random_model([build_rule(*rule) for rule in rules])


def test_a_clamped_output_still_learns():
    """Every initial prediction is near the mean, which is below the bound."""
    keys = {"outputs": {"y": {"type": "number"}}, "training": {"epochs": 150, "early_stopping": False}}
    model = train_model([build_rule("y >= 135")], **keys)
    predicted = model.predict(ROWS)["y"].to_numpy()
    assert predicted.min() >= 135
    assert predicted.max() > 140


def test_compiled_functions_include_the_constraints():
    network = nnspec.compile(build_spec([build_rule("y >= 500", "tier == 'gold'")]), ROWS)
    inputs, _ = network.encode(ROWS)
    outputs = network.apply(network.init(jax.random.key(0)), inputs)
    assert np.array_equal(outputs["y"] >= 500, (ROWS["tier"] == "gold").fill_null(False))


@pytest.mark.parametrize(
    ("claim", "expected"),
    [
        ({"measured": "parameters < 10"}, "`measured` claims cannot be enforced"),
        ({"always": "y > 0", "expect": "refuted"}, "has `expect: refuted`"),
        ({"always": "y > 0", "weights": "any"}, "one set of weights"),
        ({"always": "x > age"}, "reads no output"),
    ],
)
def test_enforce_is_rejected_where_it_cannot_work(claim, expected):
    with pytest.raises(nnspec.NnspecError, match=expected):
        build_spec([claim])
