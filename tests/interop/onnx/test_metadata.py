import json
from importlib.metadata import version

import numpy as np
import onnx
import pytest

import nnspec
from nnspec.model.provenance import compute_model_hash

GATE = {
    "inputs": {"a": "binary", "b": "binary"},
    "outputs": {"y": {"type": "binary", "weights": [[20, 20]], "bias": [-10]}},
    "claims": {
        "computes OR": {"always": "y == (a or b)"},
        "computes AND": {"always": "y == (a and b)"},
        "needs rows": {"measured": "accuracy > 0.9"},
        "no XOR": {"impossible": "y == (a != b)"},
    },
    "data": {"test": "absent.csv"},
}


def read_metadata(path):
    metadata = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
    return metadata | {"nnspec.claims": json.loads(metadata["nnspec.claims"])}


def list_verdicts(path):
    return [(claim["verdict"], claim["passed"]) for claim in read_metadata(path)["nnspec.claims"]]


@pytest.fixture
def model_path(tmp_path, monkeypatch):
    """A saved gate whose test rows no longer exist."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "absent.csv").write_text("a,b,y\n0,0,0\n0,1,1\n")
    nnspec.train(GATE).save("gate.safetensors")
    (tmp_path / "absent.csv").unlink()
    return tmp_path / "gate.safetensors"


def test_export_states_the_version_the_hash_and_each_verdict(cli, model_path):
    result = cli("export", model_path, "-o", "gate.onnx")
    assert result.status == 0
    assert "refuted: computes AND" in result.err
    assert list_verdicts("gate.onnx") == [("proved", True), ("refuted", False), *[("unchecked", False)] * 2]
    metadata = read_metadata("gate.onnx")
    assert metadata["nnspec.version"] == version("nnspec")
    assert metadata["nnspec.claims"][0]["claim"] == {"always": "y == (a or b)"}
    assert f"model hash {metadata['nnspec.model_hash']}" in cli("show", model_path).out


def test_verdicts_are_those_of_the_exported_weights(model_path):
    model = nnspec.load_model(model_path)
    nnspec.export_onnx(model.with_params(model.params | {"outputs.y.bias": [-30]}), "gate.onnx")
    assert list_verdicts("gate.onnx")[:2] == [("refuted", False), ("proved", True)]


def test_no_check_states_no_verdict(cli, model_path):
    assert cli("export", model_path, "-o", "gate.onnx", "--no-check").status == 0
    assert list_verdicts("gate.onnx") == [("unchecked", False)] * 4


def test_hash_survives_saving_and_changes_with_whatever_changes_predictions(tmp_path):
    rows = {"x": np.arange(8.0), "color": ["red", "green"] * 4, "y": [0, 1] * 4}
    spec = {"inputs": {"x": "number", "color": "category"}, "hidden": [2], "outputs": {"y": "binary"}}

    def build_model(spec=spec, rows=rows, seed=0):
        network = nnspec.compile(spec, rows)
        return network.to_model(network.init_numpy_params(seed))

    build_model().save(tmp_path / "model.safetensors")
    equal_models = [
        build_model(),
        nnspec.load_model(tmp_path / "model.safetensors"),
        build_model(spec | {"claims": {"is positive": {"always": "y"}}}),
    ]
    assert len(set(map(compute_model_hash, equal_models))) == 1
    different_models = [
        build_model(),
        build_model(seed=1),
        build_model(rows=rows | {"x": rows["x"] * 2}),
        build_model(spec | {"outputs": {"y": {"type": "binary", "cutoff": 0.9}}}),
    ]
    assert len(set(map(compute_model_hash, different_models))) == 4
