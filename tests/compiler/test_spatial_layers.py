"""Convolutional specs against a NumPy oracle, and through training, storage, claims and reports."""

import jax
import numpy as np
import pytest
from scipy.signal import correlate

import nnspec
from nnspec.compiler.features import get_graph_inputs
from nnspec.ir.ops.linear import Rescale
from nnspec.ir.ops.training import TrainingContext
from nnspec.report.figures.diagram import draw_network
from nnspec.report.figures.images import plot_filters
from nnspec.report.model_text import describe_network
from tests.compiler.convolutional import (
    ALL_LAYERS,
    SHAPE,
    SMALL_LAYERS,
    build_model,
    build_spec,
    generate_rows,
)

CONV = {"type": "conv2d", "filters": 3, "activation": "linear"}


def convolve(images, weights, padding, stride=1):
    padded = np.pad(images, ((0, 0), *padding, (0, 0)))
    maps = [correlate(padded, kernel[None], "valid", "direct") for kernel in np.moveaxis(weights, -1, 0)]
    return np.concatenate(maps, axis=-1)[:, ::stride, ::stride]


def test_predictions_match_the_oracle():
    """Batch norm comes before a padded convolution and after one, and the other inputs join at the output."""
    residual = {"type": "residual", "layers": [CONV | {"stride": 2}], "activation": "tanh"}
    hidden = ["batch_norm", CONV, "batch_norm", residual, {"type": "max_pool", "size": [2, 3]}]
    model, rows, training_rows = build_model(hidden), generate_rows(5, seed=2), generate_rows(40)
    params = {name.removeprefix("hidden."): array.astype(float) for name, array in model.params.items()}

    def normalize(x, index):
        mean, variance, scale, offset = (
            params[f"{index}.{key}"] for key in ("mean", "variance", "scale", "offset")
        )
        return (x - mean) / np.sqrt(variance + 1e-5) * scale + offset

    stats = model.fitted.inputs["pixels"]
    pixels = training_rows["pixels"].reshape(-1, SHAPE[2])
    assert stats.center == pytest.approx(np.resize(pixels.mean(axis=0), stats.width), rel=0.05)
    assert stats.scale == pytest.approx(np.resize(pixels.std(axis=0), stats.width), rel=0.05)
    assert len(set(stats.center)) == len(set(stats.scale)) == SHAPE[2]
    x = ((rows["pixels"] - stats.center) / stats.scale).reshape(-1, *SHAPE)
    x = normalize(convolve(normalize(x, 0), params["1.weights"], [(1, 1)] * 2) + params["1.bias"], 2)
    branch = convolve(x, params["3.layers.0.weights"], [(1, 1), (0, 1)], 2) + params["3.layers.0.bias"]
    x = np.tanh(branch + convolve(x, params["3.projection.weights"], [(0, 0)] * 2, 2))
    x = x.reshape(5, 2, 6, 3).max(axis=2).reshape(5, -1)
    age, target = model.fitted.inputs["age"], model.fitted.outputs["y"]
    others = [(rows["age"] - age.center) / age.scale, *(np.equal(rows["site"], label) for label in "ab")]
    logits = np.column_stack([x, *others]) @ params["outputs.y.weights"] + params["outputs.y.bias"]
    expected = logits[:, 0] * target.scale + target.center
    np.testing.assert_allclose(model.predict(rows)["y"], expected, rtol=1e-4)
    assert [node.name for node in model.inference.graph.find_nodes(Rescale)] == ["hidden.0"]


def test_training_mode_matches_prediction_and_averages_channels_over_real_rows():
    model = build_model(["batch_norm", *ALL_LAYERS[:-3]])
    network, inputs = model.network, model.network.encode(generate_rows(6))[0]
    batch = network.build_batch(inputs | {"pixels": inputs["pixels"].reshape(-1, *SHAPE)})

    @jax.jit
    def apply_training(row_mask):
        context = TrainingContext(jax.random.key(0), row_mask)
        return network.architecture.apply_training(model.params, get_graph_inputs(batch), context)

    logits, statistics = apply_training(np.arange(6) < 4)
    values = model.with_params(model.params | jax.device_get(statistics)).inference.evaluate_nodes(
        jax.device_get(batch)
    )
    np.testing.assert_allclose(logits["y"], values["logits"], atol=1e-3)
    pixels = values["image"][:4].reshape(-1, SHAPE[2])
    np.testing.assert_allclose(statistics["hidden.0.mean"], pixels.mean(axis=0), atol=1e-5)
    np.testing.assert_allclose(statistics["hidden.0.variance"], pixels.var(axis=0), rtol=1e-4)


def test_images_are_stacked_as_channels():
    inputs = {"a": {"type": "vector", "shape": [2, 2]}, "b": {"type": "vector", "shape": [2, 2, 2]}}
    network = nnspec.compile({"inputs": inputs, "hidden": ["global_avg_pool"], "outputs": {"y": "number"}})
    batch = network.build_batch({"a": np.arange(4.0)[None], "b": 10 + np.arange(8.0)[None]})
    values = network.to_inference(network.init_numpy_params(0)).evaluate_nodes(jax.device_get(batch))
    assert values["hidden.0"].tolist() == [[1.5, 13, 14]]


def test_trained_network_learns_and_survives_storage(tmp_path):
    claims = {
        "fits": {"measured": "r2 > 0.9"},
        "ignores the image": {"ignores": {"output": "y", "input": "pixels"}},
    }
    spec = build_spec(SMALL_LAYERS, data={"test": 0.2}, claims=claims)
    model, rows = nnspec.train(spec, generate_rows(400)), generate_rows(20, seed=3)
    model.save(tmp_path / "model.safetensors")
    assert nnspec.load_model(tmp_path / "model.safetensors").predict(rows).equals(model.predict(rows))
    assert [result.verdict for result in nnspec.check(model)] == ["tested", "refuted"]


def test_reports_show_shapes_and_filters():
    model = build_model(ALL_LAYERS)
    lines = [" ".join(line.split()) for line in describe_network(model.network).splitlines()]
    assert "hidden[6] residual 2x2x3 12 relu" in lines
    assert "hidden[6][0] conv2d 2x2x3 111 3x3, stride 2x2, relu" in lines
    assert "7x6x4" in draw_network(model).svg
    assert plot_filters(model).svg.count("<image") == 4
    assert plot_filters(build_model([4])) is None
