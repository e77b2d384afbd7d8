"""Format 1 files for every kind of input, layer, output and optimizer. Never regenerate them.

Commit 46cc8d1 wrote them from the synthetic `rows.csv`, and computed the expected values in `models.json` and
`checkpoints.json`. Each checkpoint is of a run that received SIGINT during its first chunk of epochs.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

import nnspec

FORMAT_1 = Path(__file__).with_name("format1")
MODELS = json.loads((FORMAT_1 / "models.json").read_text(encoding="utf-8"))
CHECKPOINTS = json.loads((FORMAT_1 / "checkpoints.json").read_text(encoding="utf-8"))


def read_stored_names(path, metadata_key):
    """Return the array names and the JSON header of a file."""
    with safe_open(path, "numpy") as file:
        return set(file.offset_keys()), json.loads(file.metadata()[metadata_key])


def assert_predictions_match(model, case, tolerance):
    """`tolerance` is relative to a value, but at most 1000 times that, so a timestamp keeps its seconds."""
    predictions = model.predict(case["rows"]).rows(named=True)
    for actual, expected in zip(predictions, case["expected"], strict=True):
        assert list(actual) == list(expected)
        for column, value in expected.items():
            if isinstance(value, float):
                value = pytest.approx(value, abs=tolerance * np.clip(abs(value), 1, 1000))
            assert actual[column] == value, column


@pytest.mark.parametrize("name", MODELS)
def test_model_predicts_as_released_before_and_after_a_second_save(name, tmp_path):
    model = nnspec.load_model(FORMAT_1 / f"{name}.safetensors")
    assert_predictions_match(model, MODELS[name], tolerance=1e-5)
    model.save(tmp_path / "copy.safetensors")
    assert_predictions_match(nnspec.load_model(tmp_path / "copy.safetensors"), MODELS[name], tolerance=1e-5)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_checkpoint_resumes_to_the_released_weights(name, tmp_path, monkeypatch, caplog):
    case = CHECKPOINTS[name]
    caplog.set_level("INFO", "nnspec")
    monkeypatch.chdir(FORMAT_1)
    checkpoint = shutil.copy(FORMAT_1 / f"{name}.checkpoint", tmp_path)
    model = nnspec.train(case["spec"], checkpoint=checkpoint, resume=True)
    assert f"resuming after epoch {case['saved_epoch']}" in caplog.text
    assert model.record.epochs == case["epoch_count"]
    assert model.record.best_epoch == case["kept_epoch"]
    for parameter, expected in case["parameters"].items():
        np.testing.assert_allclose(model.params[parameter].ravel(), expected, atol=1e-3, err_msg=parameter)
    assert_predictions_match(model, case, tolerance=1e-3)


@pytest.mark.parametrize("name", [*MODELS, "model"])
def test_save_writes_the_stored_names_of_format_1(name, tmp_path):
    nnspec.load_model(FORMAT_1 / f"{name}.safetensors").save(tmp_path / "copy.safetensors")
    expected_arrays, expected = read_stored_names(FORMAT_1 / f"{name}.safetensors", "nnspec")
    arrays, header = read_stored_names(tmp_path / "copy.safetensors", "nnspec")
    assert arrays == expected_arrays
    assert list(header) == [*expected, "checksum"]
    assert header["fitted"] == expected["fitted"]
    format_2_fields = {"overlap_counts": {}, "weights_fingerprint": None}
    assert header["record"] == (expected["record"] and expected["record"] | format_2_fields)


def test_new_checkpoint_has_the_stored_names_of_format_1(tmp_path, monkeypatch):
    monkeypatch.chdir(FORMAT_1)
    nnspec.train(CHECKPOINTS["adamw"]["spec"], checkpoint=tmp_path / "new", checkpoint_seconds=0)
    expected_arrays, expected = read_stored_names(FORMAT_1 / "adamw.checkpoint", "nnspec checkpoint")
    arrays, header = read_stored_names(tmp_path / "new", "nnspec checkpoint")
    assert (arrays, list(header)) == (expected_arrays, list(expected))
    assert header["run"].keys() == {*expected["run"], "the enforced claims"}
    config, expected_config = (
        json.loads(stored["run"]["nnspec's defaults"][0]) for stored in (header, expected)
    )
    assert config.items() >= expected_config.items()


def test_model_with_every_input_type_predicts_as_released():
    case = json.loads((FORMAT_1 / "predictions.json").read_text(encoding="utf-8"))
    model = nnspec.load_model(FORMAT_1 / "model.safetensors")
    for actual, expected in zip(model.predict(case["rows"]).rows(named=True), case["predicted"], strict=True):
        assert actual.pop("kind") == expected.pop("kind")
        assert actual == pytest.approx(expected, rel=1e-4)
    assert model.score("test").outputs["price"].metrics["rmse"] < 100


def test_stored_metrics_answer_no_claim_before_or_after_a_second_save(tmp_path):
    nnspec.load_model(FORMAT_1 / "model.safetensors").save(tmp_path / "copy.safetensors")
    for path in (FORMAT_1 / "model.safetensors", tmp_path / "copy.safetensors"):
        with pytest.raises(nnspec.NnspecError, match="format 1 file has no fingerprint"):
            nnspec.check(path)


def test_checkpoint_of_inline_rows_resumes(tmp_path, caplog):
    caplog.set_level("INFO", "nnspec")
    case = json.loads((FORMAT_1 / "run.json").read_text())
    checkpoint = shutil.copy(FORMAT_1 / "run.checkpoint", tmp_path)
    model = nnspec.train(case["spec"], checkpoint=checkpoint, resume=True)
    assert "resuming after epoch 64" in caplog.text
    assert model.predict({"x": [0, 2, 4]})["y"].to_list() == pytest.approx(case["predicted"], abs=0.01)
