"""What commands write: to files, to a full disk and to a terminal."""

import json
import logging
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import nnspec
from nnspec.files import write_atomically

SPEC = {
    "inputs": {"x": "number"},
    "outputs": {"y": {"type": "binary", "classes": ["no", "yes\x1b[2J"], "weights": [1]}},
    "data": {"train": "train.csv"},
    "claims": {"small": {"measured": "parameters < 9"}},
}
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes, links and terminals")
needs_full_device = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("s.json").write_text(json.dumps(SPEC))
    for name in ("train.csv", "new.csv"):
        Path(name).write_text("x,y\n-1,no\n1,yes\x1b[2J\n-2,no\n2,yes\x1b[2J\n")
    nnspec.train("s.json").save("m.safetensors")
    return tmp_path


@posix_only
@pytest.mark.parametrize(
    "arguments",
    [
        ["train", "s.json", "-o", "out.safetensors"],
        ["predict", "m.safetensors", "new.csv", "-o", "out.csv"],
        ["predict", "m.safetensors", "new.csv", "-o", "out.parquet"],
        ["check", "s.json", "--junit", "out.xml"],
        ["init", "new.csv", "--target", "y", "-o", "out.yaml"],
    ],
)
def test_overwriting_an_output_preserves_its_mode(cli, arguments):
    output = Path(arguments[-1])
    assert cli(*arguments).status == 0
    assert output.stat().st_mode == Path("new.csv").stat().st_mode
    output.chmod(0o640)
    assert cli(*arguments).status == 0
    assert stat.S_IMODE(output.stat().st_mode) == 0o640


@posix_only
def test_temporary_file_of_a_private_output_is_private():
    Path("m.safetensors").chmod(0o600)
    with write_atomically("m.safetensors") as temporary_path:
        temporary_path.write_text("secret")
        assert stat.S_IMODE(temporary_path.stat().st_mode) == 0o600


@pytest.mark.parametrize(
    "arguments",
    [
        ["predict", "m.safetensors", "new.csv", "-o", "train.csv"],
        ["predict", "s.json", "new.csv", "-o", "train.csv"],
        ["predict", "m.safetensors", "new.csv", "-o", "train.csv", "--set", "data.train=new.csv"],
        ["predict", "m.safetensors", ".", "-o", "part.parquet"],
        ["check", "m.safetensors", "--junit", "train.csv"],
        ["check", "m.safetensors", "--junit", "new.csv"],
        ["train", "s.json", "-o", "new.csv"],
    ],
)
def test_commands_do_not_overwrite_data(cli, project, arguments):
    before = {path: path.read_bytes() for path in project.iterdir()}
    result = cli(*arguments)
    assert (result.status, "must not overwrite" in result.err) == (2, True)
    assert {path: path.read_bytes() for path in project.iterdir()} == before


def test_save_does_not_overwrite_the_training_data():
    with pytest.raises(nnspec.NnspecError, match="must not overwrite its data"):
        nnspec.load_model("m.safetensors").save("train.csv")


@needs_full_device
@pytest.mark.parametrize("name", ["full.parquet", "full.csv"])
def test_predictions_on_a_full_disk_exit_with_2(cli, name):
    Path(name).symlink_to("/dev/full")
    result = cli("predict", "m.safetensors", "new.csv", "-o", name)
    assert result.status == 2
    assert f"{name}: cannot be written" in result.err
    assert "No space left" in result.err


@needs_full_device
@pytest.mark.parametrize("arguments", [["validate", "s.json"], ["predict", "m.safetensors", "new.csv"]])
def test_standard_output_on_a_full_disk_exits_with_2(arguments):
    with Path("/dev/full").open("wb") as full_device:
        command = [sys.executable, "-m", "nnspec", *arguments]
        result = subprocess.run(command, stdout=full_device, stderr=subprocess.PIPE, text=True, check=False)
    assert (result.returncode, result.stderr) == (2, "I/O error: No space left on device\n")


@pytest.mark.parametrize(
    "arguments",
    [
        ["init", "escapes.csv", "--target", "absent"],
        ["init", "escapes.csv", "--target", "y", "-o", "\x1b[2J.yaml"],
        ["validate", "\x1b[2J.json"],
        ["validate", "absent\x1b[2J.json"],
        ["train", "\x1b[2J.json"],
        ["evaluate", "m.safetensors", "new.csv"],
        ["examples", "\x1b[2J"],
    ],
)
@posix_only
def test_messages_escape_control_characters(cli, arguments):
    Path("escapes.csv").write_text("x,\x1b[2J,y\n1,2,0\n2,3,1\n3,5,0\n4,7,1\n")
    shutil.copy("s.json", "\x1b[2J.json")
    result = cli(*arguments)
    assert "\\x1b[2J" in result.out + result.err
    assert "\x1b" not in result.out + result.err


def test_python_logs_and_results_escape_control_characters(caplog):
    logging.getLogger("nnspec").warning("%s", "100%\x9b\u202e")
    assert caplog.messages == ["100%\\x9b\\u202e"]
    results = nnspec.check(SPEC | {"claims": {"\x1b[2J": SPEC["claims"]["small"]}})
    assert "\x1b" not in repr(results)


def test_predictions_are_escaped_on_a_terminal_only(cli, monkeypatch):
    assert "yes\x1b[2J" in cli("predict", "m.safetensors", "new.csv").out
    monkeypatch.setattr(sys.stdout.buffer, "isatty", lambda: True)
    assert "yes\\x1b[2J" in cli("predict", "m.safetensors", "new.csv").out


@pytest.mark.parametrize(("name", "cause"), [("m.safetensors", "a saved model"), ("new.csv", "a table")])
def test_train_names_the_type_of_a_file_that_is_not_a_spec(cli, name, cause):
    result = cli("train", name)
    assert (result.status, f"{name}: this is {cause}" in result.err) == (2, True)
