import json
import shutil

import numpy as np
import polars as pl
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import nnspec
from nnspec import NnspecError
from nnspec.report.source import highlight_spec
from tests.training.specs import make_ring_data, make_ring_spec


@pytest.fixture
def saved_model(tmp_path):
    directory = tmp_path / "project"
    directory.mkdir()
    pl.DataFrame(make_ring_data()).write_csv(directory / "ring.csv")
    model = nnspec.train(
        nnspec.load_spec(make_ring_spec(data={"train": "ring.csv", "test": 0.2}), data_dir=directory)
    )
    model.save(directory / "models" / "ring.safetensors")
    return model, directory / "models" / "ring.safetensors"


def edit_model_file(path, arrays=None, **changes):
    with safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["nnspec"]) | changes
    save_file(load_file(path) | (arrays or {}), path, {"nnspec": json.dumps(header)})


def test_round_trip_preserves_the_model_and_its_declared_spec(saved_model):
    model, path = saved_model
    loaded = nnspec.load_model(path)
    assert loaded.predict(make_ring_data(seed=1)).equals(model.predict(make_ring_data(seed=1)))
    assert (loaded.fitted.model_dump(), loaded.record.history) == (
        model.fitted.model_dump(),
        model.record.history,
    )
    assert loaded.spec.inputs["c"].classes is None
    loaded.save(path.with_name("copy.safetensors"))
    assert path.with_name("copy.safetensors").read_bytes() == path.read_bytes()


def test_data_paths_are_relative_to_the_model_file(saved_model, tmp_path):
    model, _ = saved_model
    shutil.move(tmp_path / "project", tmp_path / "moved")
    assert nnspec.load_model(tmp_path / "moved" / "models" / "ring.safetensors").score("test") == model.score(
        "test"
    )


@pytest.mark.parametrize(
    "change", [lambda path: path.unlink(), pl.DataFrame(make_ring_data()).reverse().write_csv]
)
def test_score_uses_the_record_when_the_rows_are_missing_or_changed(saved_model, tmp_path, change):
    model, path = saved_model
    change(tmp_path / "project" / "ring.csv")
    score = nnspec.load_model(path).score("test")
    assert score.recorded
    assert score.outputs == model.score("test").outputs


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-10]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_text("inputs: {x: number}"), "another format"),
        (lambda path: save_file({"w": np.ones(2)}, path), "not an nnspec model"),
        (lambda path: edit_model_file(path, version=3), "has format 3.*\n.*Upgrade"),
        (lambda path: edit_model_file(path, fitted={}), "header field fitted.inputs is missing"),
        (
            lambda path: edit_model_file(path, {"hidden.0.bias": np.ones(3)}),
            r"'hidden.0.bias' has shape \[3\], expected \[16\]",
        ),
        (lambda path: path.unlink(), "no such file"),
    ],
)
def test_load_model_names_the_cause_of_an_invalid_file(saved_model, corrupt, message):
    corrupt(saved_model[1])
    with pytest.raises(NnspecError, match=message):
        nnspec.load_model(saved_model[1])


def test_load_model_rejects_overrides_that_affect_the_weights(saved_model):
    assert (
        nnspec.load_model(saved_model[1], {"outputs.inside.cutoff": 0.9}).spec.outputs["inside"].cutoff == 0.9
    )
    with pytest.raises(NnspecError, match="cannot change in a model that is already trained"):
        nnspec.load_model(saved_model[1], {"training.epochs": 1})


def test_unused_inline_columns_are_neither_saved_nor_reported(tmp_path):
    rows = [{"Age (years)": age, "v0": 1, "v1": age % 2, "owner": "alice", "y": 2 * age} for age in range(9)]
    spec = {
        "inputs": {"age": "number", "v": {"type": "vector", "size": 2}},
        "outputs": {"y": "number"},
        "data": {"train": {"rows": rows}, "test": {"rows": rows[:4]}},
        "claims": {"fits": {"measured": "rmse < 1", "split": "train", "where": "age > 5"}},
    }
    model = nnspec.train(spec)
    model.save(tmp_path / "m.safetensors")
    assert b"alice" not in (tmp_path / "m.safetensors").read_bytes()
    assert "alice" not in highlight_spec(model.spec)
    assert model.spec.source.document["data"]["train"]["rows"] == rows
    assert "on 3 training rows" in nnspec.check(tmp_path / "m.safetensors")["fits"].summary


@pytest.mark.parametrize("is_inline", [True, False])
def test_word_from_a_single_text_is_not_saved(tmp_path, is_inline):
    rows = [{"note": f"{word} thing {index}", "y": word} for index in range(6) for word in ("good", "bad")]
    rows[0]["note"] += " hunter2secret"
    spec = {
        "inputs": {"note": "text"},
        "outputs": {"y": "binary"},
        "data": {"train": {"rows": rows}} if is_inline else {},
        "training": {"epochs": 20},
        "claims": {"fits": {"measured": "accuracy > 0.9", "split": "train"}},
    }
    nnspec.train(spec, None if is_inline else rows).save(tmp_path / "m.safetensors")
    assert b"hunter2" not in (tmp_path / "m.safetensors").read_bytes()
    assert nnspec.check(tmp_path / "m.safetensors")
