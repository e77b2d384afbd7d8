import json
import subprocess
import sys

import polars as pl
import pytest

from nnspec.spec.loading import load_spec
from nnspec.spec.writing import write_spec
from tests.training.specs import make_ring_data, make_ring_spec


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pl.DataFrame(make_ring_data()).write_csv("ring.csv")
    (tmp_path / "ring.json").write_text(json.dumps(make_ring_spec(data={"train": "ring.csv"})))
    return tmp_path


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["validate", "ring.json"], ["schema"]])
def test_quick_commands_do_not_import_heavy_libraries(project, arguments):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "nnspec", *arguments],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"jax", "numpy", "polars", "sklearn", "hypothesis"}


def test_import_and_training_do_not_change_host_settings(project):
    program = """if True:
        import os, jax, nnspec
        settings, variables = dict(jax.config.values), set(os.environ)
        nnspec.train("ring.json")
        assert settings == dict(jax.config.values)
        assert not any("CACHE" in name for name in os.environ.keys() - variables)
    """
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_show_and_evaluate_describe_a_trained_model(project, cli):
    trained = cli("train", "ring.json", "-o", "m.safetensors", "--set", "training.epochs=20")
    assert "trained for 20 epoch(s) on 240 rows, on " in trained.out
    output = " ".join(cli("show", "m.safetensors").out.split())
    for expected in (
        "a 2-layer network",
        "113 parameters",
        "hidden[0] dense 16 96 relu",
        "epochs 20",
        "c = z",
    ):
        assert expected in output
    evaluation = json.loads(cli("evaluate", "m.safetensors", "ring.csv", "--json").out)
    assert evaluation["rows"] == 300
    assert (
        evaluation["outputs"]["inside"]["accuracy"]
        > 0.9
        > evaluation["outputs"]["inside"]["baseline"]["accuracy"]
    )
    assert "confusion" in cli("evaluate", "m.safetensors", "ring.csv").out


def test_show_needs_no_data(project, cli):
    (project / "bare.yaml").write_text("inputs: {x: number}\nhidden: [3]\noutputs: {y: number}")
    assert "10 parameters" in cli("show", "bare.yaml").out


def test_show_escapes_control_characters(project, cli):
    name = '"one\\e[2J\\ntwo"'
    (project / "escapes.yaml").write_text(
        f"name: {name}\ndescription: {name}\ninputs: {{x: {{type: category, classes: [a, {name}]}}}}\n"
        "outputs: {y: {type: number, weights: [1, 2]}}"
    )
    output = cli("show", "escapes.yaml").out
    assert "\x1b" not in output
    assert "one\\x1b[2J\ntwo" in output


def test_failed_training_does_not_overwrite_the_model(project, cli):
    cli("train", "ring.json")
    original_bytes = (project / "ring.safetensors").read_bytes()
    result = cli("train", "ring.json", "--set", "training.learning_rate=1e38")
    assert (result.status, "overflowed in epoch 1" in result.err) == (2, True)
    assert (project / "ring.safetensors").read_bytes() == original_bytes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "ring.json", "-o", "ring.csv"], "must not overwrite"),
        (["train", "ring.json", "-o", "ring.json"], "must not overwrite"),
        (["train", "ring.json", "-o", "other.yaml"], "must not overwrite a spec"),
        (["train", "ring.json", "-o", "."], "must not be a directory"),
        (["check", "--junit", "ring.json", "ring.json"], "must not overwrite a spec"),
        (["tune", "ring.json", "-o", "ring.csv"], "End its name in .yaml"),
        (
            ["tune", "ring.json", "--set", "data.train=rows.json", "-o", "rows.json"],
            "overwrite the spec's data",
        ),
        (["tune", "ring.json", "--grid", "hidden"], "--grid takes KEY=VALUE"),
        (["train", "ring.json", "--data-dir", "nowhere"], "ring.csv"),
        (["train", "ring.json", "--set", "epochs"], "KEY=VALUE"),
        (["train", "ring.json", "--machines", "2"], "--coordinator"),
        (["evaluate", "absent.safetensors", "ring.csv"], "no such file"),
        (["examples", "."], "Name a new directory"),
    ],
)
def test_bad_input_exits_with_2_and_changes_no_file(project, cli, arguments, message):
    before = {path: path.read_bytes() for path in project.iterdir()}
    result = cli(*arguments)
    assert {path: path.read_bytes() for path in project.iterdir()} == before
    assert (result.status, result.out) == (2, "")
    assert message in result.err


@pytest.mark.parametrize("path", ["~/tables/ring.csv", "tables\\ring.csv"])
def test_data_path_resolves_to_the_same_file_in_every_command(project, cli, monkeypatch, path):
    monkeypatch.setenv("HOME", str(project))
    monkeypatch.setenv("USERPROFILE", str(project))
    (project / "tables").mkdir()
    (project / "ring.csv").rename("tables/ring.csv")
    claims = {"it learns": {"measured": "accuracy > 0.5", "split": "train", "where": "a > 0"}}
    (project / "ring.json").write_text(json.dumps(make_ring_spec(data={"train": path}) | {"claims": claims}))
    assert "must not overwrite" in cli("train", "ring.json", "-o", "tables/ring.csv").err
    assert cli("train", "ring.json").status == cli("check", "ring.safetensors").status == 0
    write_spec(load_spec("ring.json"), "elsewhere/ring.json")
    assert load_spec("elsewhere/ring.json").data_files[0].samefile("tables/ring.csv")


def test_examples_copies_valid_specs(project, cli):
    assert cli("examples").status == 0
    assert cli("validate", *(project / "specs" / "textbook").rglob("g*.yaml")).status == 0
