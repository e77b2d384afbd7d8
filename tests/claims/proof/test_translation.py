"""No box that contains a counterexample is ever excluded, whatever the expression and the preprocessing."""

import numpy as np
import polars as pl
import pytest

from nnspec.claims.core.evaluation import BatchEvaluator
from nnspec.claims.proof.model_adapter import VerifierModel
from nnspec.claims.proof.queries import QueryBuilder
from nnspec.verification.bounds.boxes import Boxes
from nnspec.verification.constraints.formulas import build_disjunction, to_dnf
from tests.claims.proof.helpers import (
    build_domain,
    build_random_model,
    evaluate_expression,
    parse_claim,
    sample_points,
)
from tests.verification.helpers import bound_boxes, sample_boxes

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(scope="module")
def model():
    """Every kind of input that bounds cover, with bins, missing values, an embedding and batch norm."""
    rng, row_count = np.random.default_rng(0), 1200

    def add_missing(values):
        return [None if rng.random() < 0.1 else value for value in values.tolist()]

    table = pl.DataFrame(
        {
            "a": rng.normal(0, 2, row_count),
            "binned": add_missing(rng.lognormal(0, 1, row_count)),
            "n": add_missing(rng.integers(-3, 9, row_count)),
            "when": pl.Series(rng.integers(1.6e15, 1.7e15, row_count) // 10**6 * 10**6).cast(pl.Datetime),
            "flag": add_missing(rng.choice([4, 2], row_count)),
            "word": rng.choice(["no", "yes"], row_count),
            "colour": add_missing(rng.choice(["red", "green", "blue"], row_count)),
            "town": [f"t{index}" for index in rng.integers(0, 300, row_count)],
            **{f"v{index}": rng.random(row_count) + 1000 * index for index in range(2)},
            "price": rng.normal(500, 40, row_count),
            "kind": rng.choice(["x", "y", "z"], row_count),
            "sold": rng.integers(0, 2, row_count),
            "size": rng.random(row_count),
        }
    )
    inputs = {
        "a": {"type": "number", "bins": 0},
        "binned": {"type": "number", "bins": 8},
        "n": {"type": "number", "integer": True, "bins": 3},
        "when": {"type": "date", "cycles": []},
        "flag": {"type": "binary", "classes": [4, 2]},
        "word": {"type": "binary", "classes": ["yes", "no"]},
        "colour": "category",
        "town": "category",
        "v": {"type": "vector", "columns": ["v0", "v1"]},
    }
    outputs = {
        "price": "number",
        "kind": "category",
        "sold": {"type": "binary", "cutoff": 0.4},
        "size": {"type": "number", "activation": "softplus"},
    }
    hidden = [6, "batch_norm", {"units": 5, "activation": "tanh"}]
    result = build_random_model({"inputs": inputs, "hidden": hidden, "outputs": outputs}, data=table)
    assert {feature.kind for feature in result.network.features} == {
        "value",
        "bin",
        "missing",
        "class",
        "embedding",
    }
    return result


def build_always_query(model, claim):
    domain = build_domain(model)
    verifier_model = VerifierModel.from_model(model, domain.space)
    query, _ = QueryBuilder(
        model, parse_claim(model, claim), domain, verifier_model, None
    ).build_always_query()
    return query, verifier_model


def get_unverified_mask(model, claim, points, uses_wide_boxes=True):
    """Return which points survive the clipping of a box around each, by the violation and by its DNF."""
    query, verifier_model = build_always_query(model, claim)
    points = verifier_model.encode_points(points)
    boxes = (
        sample_boxes(np.random.default_rng(0), points, query.domain)
        if uses_wide_boxes
        else Boxes(points, points)
    )
    bounds, formulas = (
        bound_boxes(query, boxes),
        (query.violation, build_disjunction(to_dnf(query.violation))),
    )
    clipped = [formula.clip_boxes(bounds, boxes) for formula in formulas]
    return np.all([(lower <= points) & (points <= upper) for lower, upper in clipped], axis=(0, 2))


def assert_sound_and_tight(model, condition, where=None):
    points, claim = sample_points(model, 120), {"always": condition, "where": where}
    parsed_claim, evaluator = parse_claim(model, claim), BatchEvaluator(model, build_domain(model), points)
    is_violation = evaluator.is_true(parsed_claim.where) & ~evaluator.is_true(parsed_claim.condition)
    assert 0 < is_violation.mean() < 1
    assert get_unverified_mask(model, claim, points)[is_violation].all()
    is_unverified = get_unverified_mask(model, claim, points, uses_wide_boxes=False)
    assert is_unverified[is_violation].all()
    assert is_unverified[~is_violation].mean() < 0.25


NUMERIC_EXPRESSIONS = [
    "price",
    "size",
    "p(sold)",
    "p(kind, 'y')",
    "p(kind, 'x') + p(kind, 'z') - logit(sold)",
    "max(p(kind))",
    "p(kind, 'x') - p(kind, 'y')",
    "logit(kind)[0] - logit(kind)[2] + a / 3",
    "hidden[0][1] + hidden[2][3]",
    "price * a - a * a",
    "price / (binned + 1) - n ** 2 + a ** 3",
    "1 / a + 2 ** a + binned ** 0.5 + binned ** -2",
    "log(a + 1) + sqrt(binned) + exp(logit(sold))",
    "sin(3 * a) * cos(price)",
    "abs(a - n) - min(a, binned, logit(sold))",
    "abs(price - 500)",
    "round(price, 1) + price // 7 + a % 2",
    "price if a > 0 and colour != 'red' else 100 * binned",
    "logit(kind)[argmax(p(kind))] + v[0]",
    "sum(v) + flag + (word == 'yes') + (price > 500) + sold",
    "when / 1e8 + a * weight(price, hidden[2][0])",
]


@pytest.mark.parametrize("expression", NUMERIC_EXPRESSIONS)
def test_threshold_at_an_attained_value_is_never_excluded(model, expression):
    values = evaluate_expression(model, expression, sample_points(model, 120))
    threshold = float(np.sort(values[np.isfinite(values)])[40])
    assert_sound_and_tight(model, f"({expression}) < {threshold!r}")
    assert_sound_and_tight(model, f"({expression}) > {threshold!r}")


@pytest.mark.parametrize(
    ("condition", "where"),
    [
        ("kind == 'x' or sold == 1 and a > 0", None),
        ("kind != 'y' and colour in ['red', 'green']", None),
        ("(sold == 1) == (a > 0)", "not missing(binned)"),
        ("sold == (kind == 'z')", None),
        ("argmax(logit(kind)) == n % 3", None),
        ("n + flag != 6", "binned < 9"),
        ("n + 2 * flag < 9", "abs(a) > 1 or missing(colour)"),
        ("all(v > 0.3) and any(p(kind) > 0.5)", "flag == 2"),
        ("round(a) == n or word == 'no'", "town != 't7'"),
        ("not binned > 5", "when >= '2021-06-01'"),
        ("price == price + max(a, 0)", None),
    ],
)
def test_violated_condition_is_never_excluded(model, condition, where):
    assert_sound_and_tight(model, condition, where)


def test_bounds_at_a_point_tightly_enclose_the_predicted_logits(model):
    points, (query, verifier_model) = (
        sample_points(model, 200),
        build_always_query(model, {"always": "price > 0"}),
    )
    coordinates = verifier_model.encode_points(points)
    logits = bound_boxes(query, Boxes(coordinates, coordinates)).layers[-1]
    actual = model.run_forward_pass(build_domain(model).encode_points(points))[0]
    assert ((logits.lower <= actual) & (actual <= logits.upper)).all()
    assert (logits.upper - logits.lower).max() < 0.01
