"""Small jobs, each in a new process, since the test process has already imported JAX."""

import json
import subprocess
import sys

import pytest

import nnspec
from nnspec.cli.main import run_command

SPEC = {
    "inputs": {name: {"type": "number", "range": [0, 1]} for name in ("a", "b")},
    "hidden": [{"activation": "sigmoid", "weights": [[1, 2], [3, 1]]}],
    "outputs": {"y": {"type": "number", "weights": [1, 1]}},
    "claims": {
        "bounded": {"always": "y < 2", "expect": "proved"},
        "monotone": {"increasing": {"output": "y", "input": "a"}},
        "small": {"always": "y < 1.5", "expect": "refuted"},
    },
}
SCRIPT = """
import json, sys
from nnspec.cli.main import run_command
commands, module_names = json.loads(sys.argv[1])
statuses = [run_command(arguments) for arguments in commands]
print(json.dumps([statuses, sorted(sys.modules.keys() & module_names)]))
"""


def run_in_new_process(directory, *commands, module_names=("jax", "polars")):
    command = [sys.executable, "-c", SCRIPT, json.dumps([commands, module_names])]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True)
    *output, summary = process.stdout.splitlines()
    return *json.loads(summary), output


def test_commands_on_a_small_model_import_neither_jax_nor_polars(tmp_path):
    pytest.importorskip("onnxruntime")
    nnspec.train(SPEC).save(tmp_path / "model.safetensors")
    (tmp_path / "rows.csv").write_text("a,b,y\n0,0,1\n0.5,1,2\n")
    statuses, heavy_modules, output = run_in_new_process(
        tmp_path,
        ["predict", "model.safetensors", "rows.csv"],
        ["evaluate", "model.safetensors", "rows.csv"],
        ["show", "model.safetensors"],
        ["export", "model.safetensors", "-o", "model.onnx"],
        ["check", "model.safetensors"],
        ["bound", "model.safetensors", "y"],
    )
    assert (statuses, heavy_modules, output[:2]) == ([0] * 6, [], ["y", "1.0"])


@pytest.mark.parametrize(
    ("command", "module_names"),
    [
        (["predict", "model.safetensors", "rows.csv"], ["ruamel.yaml", "nnspec.verification.bounds"]),
        (["check", "model.safetensors"], ["ruamel.yaml", "rich", "multiprocessing"]),
    ],
)
def test_command_on_a_saved_model_skips_unused_modules(tmp_path, command, module_names):
    nnspec.train(SPEC | {"claims": {"bounded": {"always": "y < 2"}}}).save(tmp_path / "model.safetensors")
    (tmp_path / "rows.csv").write_text("a,b\n0,0\n")
    assert run_in_new_process(tmp_path, command, module_names=module_names)[:2] == ([0], [])


def test_worker_processes_give_the_results_of_threads_in_order(tmp_path, capsys, monkeypatch):
    trained = {
        "inputs": {"a": "binary"},
        "outputs": {"y": "binary"},
        "data": {"train": {"rows": [{"a": 0, "y": 0}, {"a": 1, "y": 1}]}},
        "claims": {"copies": {"always": "y == a"}},
    }
    for name, spec in {"1": SPEC, "2": SPEC | {"hidden": "invalid"}, "3": trained}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(spec))
    command = ["check", ".", "--json"]
    statuses, _, (output,) = run_in_new_process(tmp_path, command)
    monkeypatch.chdir(tmp_path)
    assert statuses == [run_command(command)] == [2]
    actual, expected = json.loads(output), json.loads(capsys.readouterr().out)
    for claim in (*actual["claims"], *expected["claims"]):
        del claim["seconds"]
    assert actual == expected
    assert [claim["passed"] for claim in actual["claims"]] == [True] * 4


@pytest.mark.parametrize(
    ("variables", "has_color"), [([], False), (["FORCE_COLOR"], True), (["FORCE_COLOR", "NO_COLOR"], False)]
)
def test_redirected_output_has_color_only_on_request(tmp_path, capsys, monkeypatch, variables, has_color):
    for name in ("FORCE_COLOR", "NO_COLOR", "TERM"):
        monkeypatch.setenv(name, "1" if name in variables else "")
    (tmp_path / "spec.json").write_text(json.dumps(SPEC))
    assert run_command(["check", str(tmp_path / "spec.json")]) == 0
    assert ("\x1b[32m" in capsys.readouterr().out) == has_color
