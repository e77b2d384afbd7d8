"""Claims on models that learn from data."""

import csv
import shutil

import numpy as np
import pytest

import nnspec
from nnspec import NnspecError


def check_claims(model, **claims):
    return nnspec.check(model, overrides={"claims": claims}, effort=0.1)


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    """A saved linear model: rent falls with age, and is higher for a missing age and the town `north`."""
    directory, rng = tmp_path_factory.mktemp("rents"), np.random.default_rng(0)
    with (directory / "rents.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["Age", "town", "built", "rent"])
        for index in range(200):
            age, town = int(rng.integers(0, 51)), ["north", "south"][index % 2]
            rent = 2000 if index % 20 == 0 else 900 - 4 * age + 100 * (town == "north")
            writer.writerow(["" if index % 20 == 0 else age, town, f"2020-01-{1 + index % 28:02}", rent])
    spec = {
        "inputs": {
            "age": {"type": "number", "column": "Age", "bins": 0},
            "town": "category",
            "built": "date",
        },
        "outputs": {"rent": "number"},
        "data": {"train": "rents.csv", "test": 0.25},
    }
    nnspec.train(nnspec.load_spec(spec, data_dir=directory)).save(directory / "rents.safetensors")
    return directory / "rents.safetensors"


def test_domain_includes_missing_values_unseen_class_and_dates(model_path):
    results = check_claims(
        model_path,
        missing={"always": "rent < 1500"},
        present={"always": "rent < 1500", "where": "not missing(age)"},
        unseen={"always": "rent < 0", "where": 'town not in ["north", "south"] and built > "2020-01-20"'},
    )
    assert "or empty; town in" in results["missing"].domain
    assert results["missing"].counterexample[0]["age"] is None
    assert results["present"].passed
    (row,) = results["unseen"].counterexample
    assert row["town"] == "(unseen)"
    assert "2020-01-20" < row["built"] <= "2020-01-28"
    rents = nnspec.load_model(model_path).predict([*results["missing"].counterexample, row])["rent"]
    assert rents[0] >= 1500
    assert rents[1] >= 0


def test_unknown_class_raises_located_error(model_path):
    with pytest.raises(NnspecError, match=r"claims\.it\.where: town has no class 'nort'"):
        check_claims(model_path, it={"always": "rent > 0", "where": 'town == "nort"'})


def test_refuted_monotonicity_suggests_enforce(model_path):
    (result,) = check_claims(model_path, it={"increasing": {"output": "rent", "input": "age"}})
    assert "`enforce: true`" in result.evidence[-1]


def test_measured_reports_rows_and_applies_where(model_path):
    overall, subset, no_rows, slope = check_claims(
        model_path,
        overall={"measured": "rmse < 1"},
        subset={"measured": "rmse > 1", "split": "train", "where": "missing(age)"},
        no_rows={"measured": "rmse < 1", "where": "age > 99"},
        slope={"measured": "weight(rent, age) == -4", "within": 0.5},
    )
    assert overall.summary.endswith("on 50 test rows; 4 test rows are also training rows")
    assert (
        overall.details["values"]["rmse"]
        == nnspec.load_model(model_path).score("test").outputs["rent"].metrics["rmse"]
    )
    assert "training rows, where missing(age)" in subset.summary
    assert (no_rows.verdict, slope.verdict) == ("inconclusive", "tested")


def test_measured_uses_training_record_without_data(model_path, tmp_path):
    claims = {"fit": {"measured": "r2 > 0.9"}, "low": {"always": "rent > 0"}}
    results = nnspec.check(shutil.copy(model_path, tmp_path), overrides={"claims": claims}, effort=0.1)
    assert results.passed
    assert "from the training record" in results["fit"].summary


def test_robust_counts_rows_and_stays_within_radius(model_path):
    def build_claim(within, **options):
        return {"robust": {"output": "rent", "radius": 2}, "within": within, "rows": 20, **options}

    loose, tight, few = check_claims(
        model_path, loose=build_claim(20), tight=build_claim(5), few=build_claim(5, share=0.01)
    )
    assert loose.passed
    assert tight.details["rows"]["refuted"] >= 15
    center, neighbor = tight.counterexample
    assert 0 < abs(center["age"] - neighbor["age"]) <= 2
    assert abs(np.diff(nnspec.load_model(model_path).predict([center, neighbor])["rent"])[0]) > 5
    assert few.passed == (few.details["rows"]["refuted"] < 20)


def test_measured_requires_fraction_of_runs():
    spec = {
        "inputs": {"x": {"type": "vector", "size": 3}},
        "outputs": {"y": {"type": "binary", "classes": [-1, 1], "activation": "sign"}},
        "data": {"train": {"generate": "separable", "rows": 40}},
        "training": {"rule": "perceptron"},
    }
    bound = {"measured": "converged and updates <= (radius / margin) ** 2", "runs": 20}
    (result,) = check_claims(spec, it=bound)
    updates = np.array(result.details["values"]["updates"])
    assert (result.verdict, result.cases) == ("tested", 20)
    claim, fraction = (
        {"measured": f"updates < {updates.max()}", "runs": 20},
        float(np.mean(updates < updates.max())),
    )
    enough, too_many = check_claims(
        spec, enough=claim | {"share": fraction}, too_many=claim | {"share": fraction + 0.01}
    )
    assert (enough.verdict, too_many.verdict) == ("tested", "refuted")
    assert too_many.model.record.updates == updates.max()


def test_text_claim_is_not_proved_and_shrinks_to_one_word():
    rows = [
        {"review": f"the {thing} was {word}", "liked": int(word == "great")}
        for word in ("great", "awful")
        for thing in "abcd"
    ]
    spec = {
        "inputs": {"review": "text"},
        "outputs": {"liked": "binary"},
        "data": {"train": {"rows": rows}},
        "training": {"epochs": 50},
    }
    bounded, quoted = check_claims(
        spec, bounded={"always": "p(liked) <= 1"}, quoted={"always": "liked", "where": '"awful" in review'}
    )
    assert bounded.verdict == "tested"
    assert quoted.counterexample == [{"review": "awful"}]
    (table_result,) = check_claims(spec, it={"table": [rows[0]], "weights": "any"})
    assert table_result.counterexample == [{"review": "the a was great"}]


def test_table_reads_missing_marker_like_predict():
    rows = [{"x": x, "y": 100 if x == -1 else 2 * x} for x in range(-1, 20)]
    spec = {"inputs": {"x": {"type": "number", "missing": -1}}, "outputs": {"y": "number"}}
    model = nnspec.train(spec, rows)
    assert model.predict({"x": -1})["y"][0] == pytest.approx(100, abs=0.5)
    as_missing, as_number = ({"table": [{"x": -1, "y": y}], "within": 0.5} for y in (100, -2))
    results = check_claims(model, as_missing=as_missing, as_number=as_number)
    assert [result.verdict for result in results] == ["proved", "refuted"]


@pytest.mark.parametrize("integer", [True, False])
def test_increasing_vector_allows_missing_element(integer):
    vector = {"type": "vector", "size": 2, "range": [0, 2], "integer": integer}
    rows = [{"v": [a, b], "y": a} for a in range(3) for b in (0, 1, 2, None)]
    model = nnspec.train({"inputs": {"v": vector}, "outputs": {"y": "number"}}, rows)
    claim = {"increasing": {"output": "-y if missing(v)[1] else y + v[1]", "input": "v"}, "within": 0.1}
    before, after = check_claims(model, it=claim)[0].counterexample
    assert before["v"][0] < after["v"][0]
    assert before["v"][1] is after["v"][1] is None
