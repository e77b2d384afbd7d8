"""Fine-tuning a saved or imported model."""

import json

import numpy as np
import pytest

import nnspec
from nnspec import NnspecError
from nnspec.pipeline.initial_model import adapt_spec
from tests.compiler import convolutional


@pytest.fixture
def model(rents_spec):
    return nnspec.train(rents_spec)


def test_init_keeps_preprocessing_and_supplies_omitted_layers(model, rents_spec, cli, tmp_path):
    model.save(tmp_path / "old.safetensors")
    (tmp_path / "new.csv").write_text("area,town,rent\n30,north,400\n40,north,500\n")
    del rents_spec["hidden"]
    rents_spec |= {"data": {"train": "new.csv"}, "training": {"epochs": 1, "learning_rate": 1e-6}}
    (tmp_path / "new.json").write_text(json.dumps(rents_spec))
    command = ("train", tmp_path / "new.json", "--resume")
    assert cli(*command, "--init", tmp_path / "old.safetensors").status == 0
    tuned = nnspec.load_model(tmp_path / "new.safetensors")
    assert tuned.fitted.model_dump() == model.fitted.model_dump()
    assert tuned.record.row_counts == {"train": 2}
    for name, array in model.params.items():
        np.testing.assert_allclose(tuned.params[name], array, atol=1e-4)
    assert "nothing to resume" in cli(*command, "--init", tmp_path / "old.safetensors").out
    assert "change in the initial model" in cli(*command, "--set", "hidden=[16]").err


def test_spec_that_does_not_fit_raises_located_error(model, rents_spec):
    cases = [
        ("inputs", {"area": "number"}, "inputs: the initial model also has town"),
        ("inputs.size", "number", "inputs.size: the initial model has no input of this name"),
        ("inputs.town", "binary", "inputs.town.type: this is binary, and the initial model has category"),
        ("inputs.town.classes", ["south", "east"], r"inputs.town.classes: this is \['south', 'east'\]"),
        ("inputs.area.bins", 4, "inputs.area.bins: this is 4, and the initial model does not set it"),
        ("hidden", [16, 16], "hidden: there are 2 layer"),
        ("hidden", [8], r"hidden\[0\]: hidden.0.weights has the shape \(3, 8\), and .* \(3, 16\)"),
        ("hidden.0.activation", "tanh", r"hidden\[0\].activation: this is tanh"),
        ("outputs.rent.activation", "relu", "outputs.rent.activation: this is relu"),
    ]
    for key, value, message in cases:
        with pytest.raises(NnspecError, match=message):
            nnspec.train(nnspec.load_spec(rents_spec, {key: value}), init=model)


def test_reordered_images_keep_their_channels():
    image = {"type": "vector", "shape": [2, 2, 1]}
    spec = {"hidden": [{"type": "conv2d", "filters": 2}], "outputs": {"y": "number"}}
    network = nnspec.compile(spec | {"inputs": {"left": image, "right": image}})
    model = network.to_model(network.init_numpy_params(0))
    reordered_spec = adapt_spec(nnspec.load_spec(spec | {"inputs": {"right": image, "left": image}}), model)
    reordered = nnspec.Model(reordered_spec, model.fitted, model.params)
    rows = {"left": np.eye(4), "right": -np.ones((4, 4))}
    assert reordered.predict(rows).equals(model.predict(rows))


def test_image_inherits_omitted_size_and_color():
    spec = {"inputs": {"scan": {"type": "image", "size": [4, 6], "color": False}}, "outputs": {"y": "number"}}
    network = nnspec.compile(spec)
    model = network.to_model(network.init_numpy_params(0))
    adapted = adapt_spec(nnspec.load_spec(spec | {"inputs": {"scan": "image"}}), model)
    assert adapted.inputs["scan"].image_shape == (4, 6, 1)


def test_layers_of_a_residual_block_are_compared_by_key():
    model = convolutional.build_model([{"type": "residual", "layers": [{"type": "conv2d", "filters": 2}]}])
    frozen_spec = adapt_spec(nnspec.load_spec(model.spec, {"hidden.0.layers.0.frozen": True}), model)
    assert frozen_spec.hidden[0].layers[0].frozen
    with pytest.raises(NnspecError, match=r"hidden\[0\].layers\[0\].dilation: this is 2, and .* has 1"):
        adapt_spec(nnspec.load_spec(model.spec, {"hidden.0.layers.0.dilation": 2}), model)


def test_imported_model_in_raw_units_is_repaired(tmp_path):
    pytest.importorskip("onnxruntime")
    x = np.random.default_rng(0).uniform(0, 40_000, 300)
    fields = {"inputs": {"x": {"type": "number", "range": [0, 40_000]}}, "outputs": {"y": "number"}}
    # y = 10 x - 20 max(x - 30,000, 0), with a scaler folded into both layers.
    hidden = [{"weights": [[1e-4], [1e-4], [1e-4]], "bias": [0, -3, -3.5]}]
    source = fields | {"hidden": hidden, "outputs": {"y": {"type": "number", "weights": [1e5, -2e5, 0]}}}
    nnspec.export_onnx(nnspec.train(source), tmp_path / "net.onnx")
    imported = nnspec.import_onnx(tmp_path / "net.onnx", fields)
    rows = {"x": x, "y": imported.predict({"x": x})["y"].to_numpy()}
    claim = {"always": "y >= 1.5e-4 * x ** 2 - 20000"}
    assert nnspec.check(imported, overrides={"claims": {"floor": claim}})["floor"].verdict == "refuted"

    repaired = nnspec.train(fields | {"claims": {"floor": claim | {"enforce": True}}}, rows, init=imported)
    assert nnspec.check(repaired)["floor"].verdict == "proved"
    assert repaired.evaluate(rows).outputs["y"].metrics["r2"] > 0.95
