"""`robust`: the rows that `where` selects, the radius of each input, and the counts of decided rows."""

import numpy as np
import pytest

import nnspec
from tests.claims.nets import check_single_claim

INPUTS = {
    "size": {"type": "category", "classes": ["s", "m", "l"]},
    "flag": "binary",
    "x": {"type": "number", "range": [0, 50]},
}
ROW = {"size": "l", "flag": 1, "x": 23.4567}


def build_spec(output_type):
    output = {"type": output_type, "weights": [[0, 0, 0, 0, 1]], "bias": -20}
    rows = [ROW | {"y": 1}, ROW | {"x": 2, "y": 0}]
    return {"inputs": INPUTS, "outputs": {"y": output}, "data": {"test": {"rows": rows}}}


@pytest.mark.parametrize(
    ("output_type", "within", "where"),
    [
        ("binary", None, "y"),
        ("binary", None, "p(y) > 0.9"),
        ("binary", None, "x > 22"),
        ("binary", None, "x == 23.4567"),
        ("number", 2, "23 < x < 24"),
    ],
)
@pytest.mark.parametrize(("radius", "verdict"), [(10, "refuted"), (1, "proved")])
def test_where_does_not_shrink_the_neighborhood(output_type, within, where, radius, verdict):
    result = check_single_claim(
        build_spec(output_type), robust={"output": "y", "radius": radius}, where=where, within=within
    )
    assert (result.verdict, result.cases) == (verdict, 1)


def test_counterexample_starts_from_test_row():
    center, neighbor = check_single_claim(
        build_spec("binary"), robust={"output": "y", "radius": 10}
    ).counterexample
    assert center == ROW
    assert neighbor | {"x": ROW["x"]} == ROW


def test_summary_reports_training_overlap():
    spec = build_spec("binary")
    spec["outputs"], spec["training"] = {"y": "binary"}, {"epochs": 1}
    spec["data"]["train"] = {"rows": [ROW | {"y": 1}, ROW | {"x": 1, "y": 0}]}
    result = check_single_claim(spec, robust={"output": "y", "radius": 1})
    assert result.details["training_overlap"] == 1
    assert "1 test row is also a training row" in result.summary


def build_sum_spec(rows):
    """Return a spec that approves where `amount / 100 + age > 50`."""
    inputs = {"amount": {"type": "number", "range": [0, 5000]}, "age": {"type": "number", "range": [0, 100]}}
    output = {"type": "binary", "weights": [0.01, 1, 0], "bias": -50}
    return {"inputs": inputs | {"flag": "binary"}, "outputs": {"y": output}, "data": {"test": {"rows": rows}}}


LOAN = {"amount": 2500, "age": 30, "flag": 0, "y": 1}


@pytest.mark.parametrize(
    ("radius", "verdict"),
    [
        ({"amount": 390, "age": 1}, "proved"),
        ({"amount": 410, "age": 1}, "refuted"),
        ({"amount": 490}, "proved"),
        ({"age": 6}, "refuted"),
    ],
)
def test_each_input_has_its_own_radius(radius, verdict):
    result = check_single_claim(build_sum_spec([LOAN]), robust={"output": "y", "radius": radius})
    assert result.verdict == verdict
    for row in result.counterexample or []:
        assert all(abs(row[name] - LOAN[name]) <= radius.get(name, 0) for name in row)


@pytest.mark.parametrize(
    ("radius", "message"),
    [
        ({"amuont": 1}, r"(?s)robust\.radius\.amuont: no input is named.*'amount'"),
        ({"flag": 1}, r"robust\.radius\.flag: flag is a binary input"),
        ({"age": -1}, r"robust\.radius\.age: should be greater than 0"),
        ({}, r"robust\.radius: should have at least 1"),
        ("wide", r"robust\.radius: should be a number"),
    ],
)
def test_invalid_radius_is_a_located_error(radius, message):
    with pytest.raises(nnspec.NnspecError, match=message):
        check_single_claim(build_sum_spec([LOAN]), robust={"output": "y", "radius": radius})


def test_certified_accuracy_counts_rows_that_are_correct_and_proved():
    rows = [LOAN, LOAN | {"y": 0}, LOAN | {"age": 25.5}, LOAN | {"age": 10, "y": 0}]
    result = check_single_claim(
        build_sum_spec(rows), robust={"output": "y", "radius": {"age": 1}}, share=0.75
    )
    report = result.to_json()
    assert (report["verdict"], report["rows"]) == ("proved", {"proved": 3, "refuted": 1, "open": 0})
    assert (report["correct_and_proved"], report["accuracy"], report["certified_accuracy"]) == (2, 0.75, 0.5)
    assert (
        result.summary == "within age ± 1 of 4 test rows: 3 proved, 1 refuted, 0 open; 2 correct and proved"
    )


@pytest.mark.parametrize("is_integer", [False, True])
def test_many_rows_are_decided_exactly_without_branching(is_integer, monkeypatch):
    """A linear classifier's robust rows have a closed form: each margin exceeds radius times its L1 norm."""
    rng, radius = np.random.default_rng(0), 2.5
    weights, centers = rng.normal(size=(3, 20)), rng.integers(-50, 50, (600, 20))
    spec = {
        "inputs": {"x": {"type": "vector", "size": 20, "range": [-60, 60], "integer": is_integer}},
        "outputs": {"y": {"type": "category", "classes": [0, 1, 2], "weights": weights}},
        "data": {"test": {"rows": [{"x": center, "y": 0} for center in centers]}},
    }
    differences = weights[(centers @ weights.T).argmax(1), None] - weights
    margins = np.matvec(differences, centers) - (int(radius) if is_integer else radius) * abs(
        differences
    ).sum(-1)
    robust_count = int((margins >= 0).all(1).sum())
    monkeypatch.setattr("nnspec.claims.proof.robust.PortfolioSolver", None)
    result = check_single_claim(spec, robust={"output": "y", "radius": radius})
    assert result.details["rows"] == {"proved": robust_count, "refuted": 600 - robust_count, "open": 0}
    assert 100 < robust_count < 500
