"""Consistency checks on a model file. The edited keys have their stored spelling."""

import json
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import nnspec
from nnspec import NnspecError

MODEL = Path(__file__).with_name("format1") / "model.safetensors"


def write_edited_model(path, key=None, value=None, arrays=None):
    with safe_open(MODEL, "numpy") as file:
        header = json.loads(file.metadata()["nnspec"])
    if key:
        *parents, field = key.split(".")
        reduce(getitem, parents, header)[field] = value
    save_file(load_file(MODEL) | (arrays or {}), path, {"nnspec": json.dumps(header)})
    return path


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("fitted.inputs.size.scale", []),
        ("fitted.inputs.size.scale", [0]),
        ("fitted.inputs.size.centre", [float("nan")]),
        ("fitted.inputs.size.low", None),
        ("fitted.inputs.size.low", [99]),
        ("fitted.inputs.size.gaps", [3]),
        ("fitted.inputs.size.knots", {"0": [3, 2, 1, 0]}),
        ("fitted.inputs.size.ramp_means", {}),
        ("fitted.inputs.lit.classes", ["no"]),
        ("fitted.inputs.colour.shares", []),
        ("fitted.inputs.colour.classes", ["red", "red"]),
        ("fitted.inputs.shop.embedding", -1),
        ("fitted.inputs.note.vocabulary.keys", "AA=="),
        ("fitted.inputs.note.vocabulary.pool", "max"),
        ("fitted.inputs.note.vocabulary.char_ngrams", 10**9),
        ("fitted.inputs.day", {"kind": "classes", "classes": ["a"], "shares": [1]}),
        ("fitted.outputs", {}),
        ("record.history.loss", []),
        ("record.rows", {}),
        ("record.scores.test.outputs", {}),
    ],
)
def test_load_model_rejects_inconsistent_header(tmp_path, key, value):
    with pytest.raises(NnspecError, match=rf": {key.partition('.')[0]}\..*\n.*corrupt"):
        nnspec.load_model(write_edited_model(tmp_path / "m.safetensors", key, value))


@pytest.mark.parametrize(
    ("name", "array"),
    [
        ("outputs.price.bias", np.float32([np.nan])),
        ("outputs.price.bias", np.float64([1e300])),
        ("outputs.price.bias", np.int32([1])),
        ("hidden.1.variance", -np.ones(6, np.float32)),
    ],
)
def test_load_model_rejects_invalid_parameters(tmp_path, name, array):
    with pytest.raises(NnspecError, match=f"parameter '{name}'.*\n.*corrupt"):
        nnspec.load_model(write_edited_model(tmp_path / "m.safetensors", arrays={name: array}))


def test_save_rejects_nan_parameters(tmp_path):
    model = nnspec.load_model(MODEL)
    with pytest.raises(NnspecError, match="NaN"):
        model.with_params(model.params | {"outputs.price.bias": [np.nan]}).save(tmp_path / "m.safetensors")
