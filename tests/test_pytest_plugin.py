"""The pytest plugin, run in a subprocess."""

import json
import subprocess
import sys

import nnspec
from tests.claims.nets import XNOR
from tests.cli.claim_files import FALSE_CLAIM, create_linked_directory, create_spec_directory, write_claims


def run_pytest(working_directory, *arguments):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    return subprocess.run(command, cwd=working_directory, capture_output=True, text=True, check=False).stdout


def test_each_claim_is_a_pytest_item(tmp_path):
    create_spec_directory(tmp_path)
    stdout = run_pytest(tmp_path, "specs")
    assert "2 failed, 2 passed" in stdout
    assert "FAILED specs/c.json::wrong" in stdout
    assert "unknown name 'x3'" in stdout
    assert "Traceback" not in stdout


def test_compilation_cache_is_used_only_if_every_item_is_a_claim(tmp_path, monkeypatch):
    spec = {
        "inputs": {"a": "binary"},
        "outputs": {"y": "binary"},
        "data": {"train": {"rows": [{"a": 0, "y": 0}, {"a": 1, "y": 1}]}},
        "claims": {"copies": {"always": "y == a"}, "is small": {"measured": "parameters < 9999"}},
    }
    (tmp_path / "specs").mkdir()
    (tmp_path / "specs/a.yaml").write_text(json.dumps(spec))  # Only training compiles anything.
    monkeypatch.setenv("NNSPEC_CACHE", str(cache := tmp_path / "cache"))
    (tmp_path / "specs/test_python.py").write_text("def test_python():\n    assert 1 + 1 == 2\n")
    assert "3 passed" in run_pytest(tmp_path, "specs/a.yaml", "specs/test_python.py")
    assert not cache.exists()
    assert "2 passed" in run_pytest(tmp_path, "specs/a.yaml")
    entries = list(cache.glob("compiled/*"))
    assert entries
    for entry in entries:
        entry.write_bytes(b"truncated")
    assert "2 passed" in run_pytest(tmp_path, "specs/a.yaml", "-W", "error::UserWarning")


def test_plugin_is_inactive_unless_requested(tmp_path):
    create_spec_directory(tmp_path)
    (tmp_path / "specs/test_python.py").write_text(
        "import sys\ndef test_jax_is_not_imported():\n    assert 'jax' not in sys.modules\n"
    )
    assert run_pytest(tmp_path, "specs").splitlines()[-1].startswith("1 passed")
    assert "5 tests collected" in run_pytest(tmp_path, "--collect-only", "-o", "nnspec_specs=specs")


def test_configured_specs_are_collected_beside_testpaths_and_through_symlinks(tmp_path):
    create_linked_directory(tmp_path)
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/test_python.py").write_text("def test_python():\n    assert 1 + 1 == 2\n")
    (tmp_path / "pytest.ini").write_text("[pytest]\ntestpaths = tests\nnnspec_specs = specs\n")
    collected = run_pytest(tmp_path, "--collect-only")
    assert "b.yaml::wrong" in collected
    assert "3 tests collected" in collected
    assert "1 test collected" in run_pytest(tmp_path, "--collect-only", "tests")
    assert "collected" not in run_pytest(tmp_path, "--collect-only", "-o", "nnspec_specs=misspelt")


def test_saved_models_are_collected_and_skipped_files_are_named(tmp_path):
    nnspec.train(XNOR | {"claims": {"wrong\x1b[2J": FALSE_CLAIM}}).save(tmp_path / "models/a.safetensors")
    (tmp_path / "models/b.safetensors").write_bytes(b"truncated")
    write_claims(tmp_path / "models/no_claims.yaml")
    stdout = run_pytest(tmp_path, "models")
    assert "2 failed" in stdout
    assert "refuted: wrong\\x1b[2J" in stdout
    assert "\x1b[2J" not in stdout
    assert "no_claims.yaml is skipped" in stdout
