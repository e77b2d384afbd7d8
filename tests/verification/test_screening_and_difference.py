"""Screening bounds and differential bounds enclose what random float32 networks compute in each box."""

import numpy as np
import pytest

from nnspec.ir.graph import GraphBuilder, Input, TensorType
from nnspec.ir.ops.linear import Add, Dense
from nnspec.ir.ops.nonlinear import ACTIVATIONS
from nnspec.verification.bounds.backward import INPUT
from nnspec.verification.bounds.boxes import Boxes
from nnspec.verification.bounds.difference import DifferenceBound, have_matching_layers
from nnspec.verification.bounds.hyperplanes import LinearSpecification
from nnspec.verification.bounds.network import BoundedNetwork
from nnspec.verification.bounds.rounding import FLOAT32_UNIT_ROUNDOFF
from nnspec.verification.bounds.screening import screen_boxes
from nnspec.verification.bounds.self_composition import build_product_network

WIDTH, OUTPUT_COUNT = 4, 3


def build_network(activation, noise=0.0):
    """Return a residual network and its float32 function. `noise` perturbs one fixed set of weights."""
    builder, rng, noise_rng = GraphBuilder(), np.random.default_rng(0), np.random.default_rng(1)

    def add_dense(name, source, unit_count):
        shapes = {"weights": (builder.nodes[source].type.width, unit_count), "bias": unit_count}
        arrays = {
            key: rng.normal(0, 0.7, size) + noise_rng.normal(0, noise, size) for key, size in shapes.items()
        }
        return builder.add_layer(
            name, Dense, source, **{key: np.float32(a).astype(float) for key, a in arrays.items()}
        )

    builder.add_node(INPUT, Input(TensorType(WIDTH)))
    first = builder.add_node("first", ACTIVATIONS[activation], add_dense("dense1", INPUT, 6))
    second = builder.add_node("second", ACTIVATIONS[activation], add_dense("dense2", first, 6))
    graph, params = builder.build_graph(
        add_dense("output", builder.add_node("sum", Add(), first, second), OUTPUT_COUNT)
    )
    float32_params = {name: np.float32(array) for name, array in params.items()}

    def predict_outputs(points):
        return graph.evaluate(float32_params, {INPUT: np.float32(points)})["output"].astype(float)

    return BoundedNetwork.from_graph(graph, params, FLOAT32_UNIT_ROUNDOFF), predict_outputs


def sample_boxes():
    """Return boxes of widths from 0 to 4, and points `[200, boxes, WIDTH]` that include their corners."""
    rng = np.random.default_rng(2)
    centers, radii = rng.normal(size=(40, WIDTH)), np.repeat([0, 1e-3, 0.2, 2], 10)[:, None]
    points = np.float32(centers + radii * np.clip(rng.uniform(-1.5, 1.5, (200, 40, WIDTH)), -1, 1)).astype(
        float
    )
    return Boxes(points.min(0), points.max(0)), points


@pytest.mark.parametrize("activation", ["relu", "tanh"])
@pytest.mark.parametrize("substitutes_lines", [False, True])
def test_screening_is_sound_and_tight_at_points(activation, substitutes_lines):
    (network, predict_outputs), (boxes, points) = build_network(activation), sample_boxes()
    rng = np.random.default_rng(3)
    rows = LinearSpecification(
        rng.normal(size=(5, OUTPUT_COUNT)), rng.normal(size=(5, WIDTH)), rng.normal(size=5)
    )
    minima = (predict_outputs(points) @ rows.logits.T + points @ rows.inputs.T + rows.constant).min(0)
    slack = minima - screen_boxes(network, rows, boxes, substitutes_lines).lower
    assert slack.min() >= 0
    assert slack[:10].max() < 1e-3


@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "tanh", "gelu"])
@pytest.mark.parametrize("noise", [0, 1e-4, 0.2])
def test_difference_is_sound_and_shrinks_with_the_weight_change(activation, noise):
    (first, predict_first), (second, predict_second) = (
        build_network(activation),
        build_network(activation, noise),
    )
    boxes, points = sample_boxes()
    assert have_matching_layers(first, second)
    product = build_product_network([first, second], [np.arange(WIDTH)] * 2, WIDTH)
    rows = LinearSpecification(np.zeros((1, 2 * OUTPUT_COUNT)), np.zeros((1, WIDTH)), np.zeros(1))
    difference = DifferenceBound(first, second, np.eye(OUTPUT_COUNT))
    lower, upper = difference.bound_difference(screen_boxes(product, rows, boxes, substitutes_lines=False))
    values = predict_second(points) - predict_first(points)
    assert ((lower <= values) & (values <= upper)).all()
    assert (upper - lower).max() < 2e-3 + 500 * noise


def test_other_activations_do_not_match():
    assert not have_matching_layers(build_network("relu")[0], build_network("tanh")[0])
    assert not have_matching_layers(build_network("step")[0], build_network("step")[0])
