"""When a stored metric may answer a `measured` claim, and what the verdict says about its rows."""

import json
import shutil

import numpy as np
import polars as pl
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import nnspec
from nnspec import NnspecError
from nnspec.data.core.table import CategoricalColumn, Table
from nnspec.data.overlap import count_overlapping_rows

SPEC = {
    "inputs": {"a": "number", "b": "number"},
    "outputs": {"y": "binary"},
    "data": {"train": "train.csv", "test": "test.csv"},
    "claims": {"recall": {"measured": "recall > 0.8"}},
}


def make_rows(row_count, seed):
    a, b = np.random.default_rng(seed).normal(size=(2, row_count))
    return pl.DataFrame({"a": a, "b": b, "y": (a + b > 0).astype(int)})


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("project")
    make_rows(80, 0).write_csv(directory / "train.csv")
    make_rows(40, 1).write_csv(directory / "test.csv")
    pl.concat([make_rows(80, 0)[:7], make_rows(13, 2)]).write_csv(directory / "leaky.csv")
    nnspec.train(nnspec.load_spec(SPEC, data_dir=directory)).save(directory / "m.safetensors")
    return directory


@pytest.fixture
def model_without_data(project, tmp_path):
    """A copy of the model with no data beside it."""
    return shutil.copy(project / "m.safetensors", tmp_path)


def edit_file(path, edit_header=None, factor=1):
    with safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["nnspec"])
    if edit_header:
        edit_header(header)
    arrays = {name: factor * array for name, array in load_file(path).items()}
    save_file(arrays, path, {"nnspec": json.dumps(header)})


@pytest.mark.parametrize(
    "options", [[], ["--set", "outputs.y.cutoff=0.5"], ["--set", "inputs.a.range=[0, 1]"]]
)
def test_unchanged_model_uses_its_stored_metrics(cli, model_without_data, options):
    edit_file(model_without_data)
    result = cli("check", model_without_data, *options)
    assert (result.status, "from the training record" in result.out) == (0, True)


@pytest.mark.parametrize(
    "options",
    [
        ["--set", "outputs.y.cutoff=0.99"],
        ["--set", "data.test=misspelt.csv"],
        ["--set", "data.test=0.5"],
        ["--set", "data.missing=0"],
        ["--data-dir", "misspelt"],
    ],
)
def test_changed_cutoff_or_data_options_invalidate_stored_metrics(cli, model_without_data, options):
    result = cli("check", model_without_data, *options)
    assert (result.status, "no metric is stored for this cutoff" in result.err) == (2, True)


def test_stored_metrics_stay_invalid_after_in_memory_overrides_and_a_second_save(model_without_data):
    with pytest.raises(NnspecError, match="no metric is stored"):
        nnspec.check(nnspec.load_model(model_without_data), overrides={"outputs.y.cutoff": 0.99})
    nnspec.load_model(model_without_data, {"outputs.y.cutoff": 0.99}).save(model_without_data)
    with pytest.raises(NnspecError, match="no metric is stored"):
        nnspec.check(model_without_data)


@pytest.mark.parametrize(
    "edit",
    [
        {"factor": -1},
        {"edit_header": lambda header: header["fitted"]["inputs"]["a"].update(centre=[9.0])},
        {"edit_header": lambda header: header["spec"]["outputs"].update(y={"type": "binary", "cutoff": 0.9})},
        {"edit_header": lambda header: header.pop("checksum")},
    ],
)
def test_edited_file_invalidates_the_record(cli, model_without_data, edit):
    edit_file(model_without_data, **edit)
    nnspec.load_model(model_without_data).save(model_without_data)
    result = cli("check", model_without_data)
    assert (result.status, "stored metrics are stale" in result.err) == (2, True)
    assert cli("check", model_without_data, "--set", "claims.recall.measured=epochs > 1").status == 2
    assert "test rows" not in cli("show", model_without_data).out


def test_weights_changed_in_memory_invalidate_the_record(model_without_data):
    model = nnspec.load_model(model_without_data)
    model.params["outputs.y.weights"] = -model.params["outputs.y.weights"]
    with pytest.raises(NnspecError, match="stale"):
        nnspec.check(model)


def test_edited_model_is_evaluated_again_on_its_rows(project, model_without_data):
    edit_file(model_without_data, factor=-1)
    assert nnspec.check(model_without_data, data_dir=project)["recall"].verdict == "refuted"


@pytest.mark.parametrize(("file", "expected"), [("train.csv", 80), ("leaky.csv", 7), ("test.csv", 0)])
def test_verdict_counts_test_rows_that_are_training_rows(project, tmp_path, file, expected):
    model = nnspec.train(nnspec.load_spec(SPEC, {"data.test": file}, project))
    model.save(project / "overlap.safetensors")
    for source in (model, shutil.copy(project / "overlap.safetensors", tmp_path)):
        result = nnspec.check(source)["recall"]
        assert result.details["training_overlap"] == expected
        assert (f"{expected} test rows are also training rows" in result.summary) == bool(expected)


def test_overlap_is_counted_within_where_and_is_unknown_without_training_rows(project):
    overrides = {"data.test": "leaky.csv", "claims.recall.where": "a > 0"}
    (result,) = nnspec.check(project / "m.safetensors", overrides=overrides)
    assert result.details["training_overlap"] == (make_rows(80, 0)["a"][:7] > 0).sum() < 7
    (result,) = nnspec.check(project / "m.safetensors", overrides={"data.train": "absent.csv"})
    assert result.summary.endswith("overlap with the training rows is unknown")


def test_overlap_compares_rows_by_value():
    spec = nnspec.load_spec({"inputs": {"x": "number"}, "outputs": {"y": "category"}})
    train = Table(
        {"x": np.float32([[0], [np.nan], [2]]), "y": CategoricalColumn(["a", "b"], np.int32([0, 1, 0]))}
    )
    columns = {
        "x": np.array([[-0.0], [-np.nan], [2], [0]]),
        "y": CategoricalColumn(["B", "a"], np.int32([1, 0, 0, 1])),
    }
    assert count_overlapping_rows(spec, Table(columns), train) == 3


@pytest.mark.parametrize(
    "claim", [{"measured": "not auc < 0.9"}, {"measured": "auc > 0.9", "expect": "refuted"}]
)
def test_undefined_metric_passes_no_claim(project, claim):
    overrides = {"claims": {"one class": claim | {"where": "a > 0 and b > 0"}}}
    (result,) = nnspec.check(project / "m.safetensors", overrides=overrides)
    assert (result.verdict, result.passed) == ("inconclusive", False)
