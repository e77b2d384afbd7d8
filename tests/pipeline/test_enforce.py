"""Training with enforced claims that no constraint layer covers."""

import json
import pickle
import subprocess
import sys

import numpy as np
import polars as pl
import pytest

import nnspec
from nnspec.pipeline import enforce
from nnspec.pipeline.checkers import ENFORCE_HINT

FLOOR = {"always": "rent >= 75 * sqrt(area) - 150"}
UNSATISFIABLE = {"always": "rent * rent < area - 50", "enforce": True}
GRID = pl.DataFrame({"area": np.repeat(np.linspace(20, 100, 801), 2), "town": ["north", "south"] * 801})
DECLARED = {
    "inputs": {"x": {"type": "number", "range": [0, 2]}},
    "outputs": {"y": {"type": "number", "weights": [1]}},
}


@pytest.fixture(autouse=True)
def shorten_rounds(monkeypatch):
    monkeypatch.setattr(enforce, "STEPS_PER_ROUND", 500)


def write_spec(path, document):
    path.write_text(json.dumps(document))
    return path


def test_fine_tuning_proves_a_refuted_claim_and_records_all_epochs(rents_spec, cli, tmp_path):
    spec_path = write_spec(tmp_path / "rents.json", rents_spec | {"claims": {"floor": FLOOR}})
    free = cli("check", spec_path)
    assert free.status == 1
    assert ENFORCE_HINT in free.out

    result = cli("train", spec_path, "--set", "claims.floor.enforce=true")
    assert result.status == 0
    assert "proved: floor" in result.out
    assert "fine-tuning, round 1" in result.err
    model = nnspec.load_model(tmp_path / "rents.safetensors")
    assert (model.predict(GRID)["rent"] >= 75 * GRID["area"].sqrt() - 150).all()
    rows = model.splits.train
    area, rent = rows.get_numeric("area"), rows.get_numeric("rent")
    violation_count = np.sum(rent < 75 * np.sqrt(area) - 150)
    assert violation_count > 0
    assert f"floor: broken by the labels of {violation_count} of {len(rows)} training rows" in result.err
    record = model.record
    assert not model.has_stale_record()
    assert record.history.epochs[-1] == record.best_epoch == record.epochs > 100
    assert record.scores["test"].outputs == model.evaluate_table(model.splits.test).outputs

    assert (
        "nothing to resume" in cli("train", spec_path, "--resume", "--set", "claims.floor.enforce=true").out
    )
    assert "change in the enforced claims" in cli("train", spec_path, "--resume").err


def test_fine_tuning_proves_a_pair_claim_a_table_and_a_network_precondition(rents_spec):
    claims = {
        "pair": {"increasing": {"output": "rent - 0.01 * area ** 2", "input": "area"}},
        "table": {"table": [{"area": 50, "town": "south", "rent ** 2": 550**2}], "within": 10_000},
        "where": {"always": "area * area >= 2500", "where": "rent >= 650"},
    }
    enforced = {name: claim | {"enforce": True} for name, claim in claims.items()}
    model = nnspec.train(rents_spec | {"claims": enforced})
    rent, area = model.predict(GRID)["rent"].to_numpy(), GRID["area"].to_numpy()
    assert (np.diff((rent - 0.01 * area**2).reshape(-1, 2), axis=0) >= -1e-3).all()
    assert model.predict({"area": 50, "town": "south"})["rent"][0] == pytest.approx(550, abs=10)
    assert (area[rent >= 650] >= 50).all()


def test_fine_tuning_keeps_constructed_claims_of_a_classifier_with_missing_values():
    rng = np.random.default_rng(0)
    columns = {name: rng.uniform(0, 1, 400) for name in "abcde"} | {"kind": rng.choice(["u", "v", "w"], 400)}
    rows = columns | {
        "y": columns["a"] + columns["b"] > 0.8,
        "c": np.where(columns["c"] < 0.1, np.nan, columns["c"]),
    }
    spec = {
        "inputs": dict.fromkeys("abcde", "number") | {"kind": "category"},
        "hidden": [16, 16],
        "outputs": {"y": "binary"},
        "training": {"epochs": 30},
    }
    claims = {
        "nonlinear": {"always": "p(y) <= 0.2 + 16 * a * a"},
        "constructed": {"always": "y", "where": "a >= 0.9"},
    }
    free = nnspec.train(spec, rows)
    assert nnspec.check(free, overrides={"claims": claims})["nonlinear"].verdict == "refuted"
    enforced = {name: claim | {"enforce": True} for name, claim in claims.items()}
    model = nnspec.train(spec | {"claims": enforced}, rows, init=free)
    assert model.fitted.constraints.claims == ["constructed"]
    assert [result.verdict for result in nnspec.check(model)] == ["proved", "proved"]
    assert model.evaluate(rows).outputs["y"].metrics["accuracy"] > 0.85


def test_unproved_model_is_saved_under_another_name(rents_spec, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(enforce, "MAX_ROUNDS", 1)
    spec_path = write_spec(tmp_path / "rents.json", rents_spec | {"claims": {"never": UNSATISFIABLE}})
    existing_paths = [tmp_path / "rents.safetensors", tmp_path / "rents.unproved.safetensors"]
    for path in existing_paths:
        path.write_text("an earlier model")
    result = cli("train", spec_path)
    assert result.status == 1
    assert "claims.never: this enforced claim is refuted after 1 round of fine-tuning" in result.err
    assert "try a looser claim" in result.err
    assert [path.read_text() for path in existing_paths] == ["an earlier model"] * 2
    assert nnspec.check(tmp_path / "rents.unproved-2.safetensors")["never"].verdict == "refuted"


def test_every_entry_point_verifies_enforced_claims(rents_spec, rents_path, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(enforce, "MAX_ROUNDS", 0)
    document = rents_spec | {"claims": {"never": UNSATISFIABLE}}
    with pytest.raises(nnspec.EnforcementError, match="refuted") as caught:
        nnspec.train(document)
    assert len(caught.value.model.predict(GRID)) == len(GRID)
    assert not caught.value.results["never"].passed
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    with pytest.raises(nnspec.EnforcementError):
        nnspec.train_runs(document, 2)
    rows = pl.read_csv(rents_path)
    with pytest.raises(nnspec.EnforcementError):
        nnspec.NnspecRegressor(hidden=[], claims=document["claims"]).fit(rows.drop("rent"), rows["rent"])
    spec_path = write_spec(tmp_path / "rents.json", document)
    assert cli("check", spec_path).status == 1
    prediction = cli("predict", spec_path, rents_path)
    assert (prediction.status, prediction.out) == (1, "")


def test_claim_that_training_cannot_change_fails_without_a_round(rents_spec):
    with pytest.raises(
        nnspec.EnforcementError, match="is refuted: fine-tuning has no loss for a condition on"
    ):
        nnspec.train(rents_spec | {"claims": {"it": {"always": "bias(rent) > 1e9", "enforce": True}}})


def test_enforce_is_not_suggested_where_it_cannot_help(rents_spec):
    (declared,) = nnspec.check(DECLARED | {"claims": {"it": {"always": "y < 1"}}})
    claims = {"expected": FLOOR | {"expect": "refuted"}, "on inputs": {"always": "area < 50"}}
    for result in (declared, *nnspec.check(rents_spec | {"claims": claims})):
        assert result.verdict == "refuted"
        assert ENFORCE_HINT not in result.evidence


def test_training_without_enforced_claims_imports_no_checker():
    script = f"import nnspec, sys; nnspec.train({DECLARED}); sys.exit('nnspec.claims' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_fine_tuning_raises_an_output_that_is_clamped_at_zero():
    x = np.linspace(0, 4, 81)
    spec = {
        "inputs": {"x": "number"},
        "hidden": [8],
        "outputs": {"y": {"type": "number", "nonnegative": True}},
        "training": {"epochs": 100},
        "claims": {"floor": {"always": "y >= 0.5 * sqrt(x) - 0.2", "enforce": True}},
    }
    model = nnspec.train(spec, {"x": x, "y": 10 * np.maximum(x - 3, 0)})
    assert (model.predict({"x": x})["y"].to_numpy() >= 0.5 * np.sqrt(x) - 0.2).all()
