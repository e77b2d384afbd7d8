"""CROWN, derivative bounds and folding are sound on the spatial operators, products and layer norm."""

import tracemalloc

import jax
import numpy as np
import pytest

from nnspec.ir.graph import GraphBuilder, Input, TensorType
from nnspec.ir.ops.encoding import Standardize
from nnspec.ir.ops.linear import Concat
from nnspec.ir.ops.nonlinear import Softmax
from nnspec.ir.windows import ImageShape
from nnspec.verification.bounds import network as network_module
from nnspec.verification.bounds.backward import INPUT
from nnspec.verification.bounds.boxes import Boxes, InputDomain
from nnspec.verification.bounds.folding import InputCoordinates, fold_encoder
from nnspec.verification.bounds.network import BoundedNetwork
from nnspec.verification.errors import UnsupportedClaimError
from tests.verification.helpers import assert_bounds_enclose, bound_boxes, sample_boxes
from tests.verification.spatial import NETWORKS, SAME, SHAPE, add_layers, make_spatial_query
from tests.verification.test_dags import (
    assert_derivatives_bounded,
    assert_outputs_enclosed,
    evaluate_graph,
    make_output_query,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(params=[False, True], ids=["crown", "crown_ibp"])
def is_large(request, monkeypatch):
    monkeypatch.setattr(network_module, "MAX_CROWN_COEFFICIENTS", 0 if request.param else np.inf)
    return request.param


@pytest.mark.parametrize("name", NETWORKS)
def test_crown_bounds_enclose_the_graph(name, is_large):
    original, query, points = make_spatial_query(name, radius=1)
    assert query.network.is_large == is_large
    expected = evaluate_graph(*original, {INPUT: points})
    np.testing.assert_allclose(query.network.evaluate_points(points)[-1], expected, atol=1e-12)
    boxes = sample_boxes(np.random.default_rng(0), points, query.domain)
    assert_bounds_enclose(query, points, bound_boxes(query, boxes))


@pytest.mark.parametrize("name", NETWORKS)
def test_bounds_at_a_point_enclose_float32_evaluation(name, is_large):
    (graph, params), query, points = make_spatial_query(name, radius=1)
    points = np.float32(points[:60])
    in_numpy = evaluate_graph(graph, params, {INPUT: points}, np.float32)
    float32_params = {key: np.float32(x) if x.dtype.kind == "f" else x for key, x in params.items()}
    in_jax = jax.jit(lambda x: graph.evaluate(float32_params, {INPUT: x})["output"])(points)
    assert (in_numpy != evaluate_graph(graph, params, {INPUT: points})).any()
    boxes = Boxes(points.astype(float), points.astype(float))
    for expected in (in_numpy, np.asarray(in_jax, float)):
        assert_outputs_enclosed(query.network, query.domain, boxes, expected, 2e-3)


@pytest.mark.parametrize("name", NETWORKS)
def test_derivative_bounds_lie_below_finite_differences(name):
    original, query, points = make_spatial_query(name, radius=1)
    boxes = sample_boxes(np.random.default_rng(0), points[:60], query.domain)
    assert_derivatives_bounded(query, lambda x: evaluate_graph(*original, {INPUT: x}), points[:60], boxes, 11)


def fold_image_network(layers, shape):
    """Return the graph and its parameters, the domain, and the folded network of standardized pixels."""
    rng, builder = np.random.default_rng(0), GraphBuilder()
    pixels = builder.add_node("pixels", Input(TensorType(shape.size)))
    shift, gain = (
        np.float32(rng.uniform(100, 150, shape.size)),
        np.float32(rng.uniform(0.01, 0.02, shape.size)),
    )
    scaled = builder.add_layer("scaled", Standardize, pixels, shift=shift, gain=gain)
    features = builder.add_node("features", Concat(), scaled)
    graph, params = builder.build_graph(add_layers(builder, rng, features, layers, shape))
    zeros = np.zeros(shape.size)
    domain = InputDomain.from_bounds(zeros, zeros + 255)
    coordinates = InputCoordinates(domain, zeros, zeros + 1, zeros, lambda x: {pixels: x})
    return (graph, params), domain, fold_encoder(graph, params, features, coordinates)


@pytest.mark.parametrize("name", NETWORKS)
def test_folding_standardizes_pixels_before_they_are_padded(name):
    original, domain, network = fold_image_network(NETWORKS[name], SHAPE)
    points = np.random.default_rng(0).uniform(0, 255, (40, SHAPE.size))
    for dtype in (np.float64, np.float32):
        expected = evaluate_graph(*original, {"pixels": points}, dtype)
        assert_outputs_enclosed(network, domain, Boxes(points, points), expected, 1e-2)


def test_memory_is_linear_in_the_size_of_an_image():
    shape = ImageShape(64, 64, 3)
    tracemalloc.start()
    try:
        _, domain, network = fold_image_network([("conv", SAME), ("relu",), ("conv", SAME), ("relu",)], shape)
        bounds = bound_boxes(make_output_query(network, domain), domain.root_box)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert np.isfinite(bounds.lower).all()
    assert peak_bytes < shape.size**2 / 4


@pytest.mark.parametrize("limit", ["MAX_NEURON_COUNT", "MAX_MAC_COUNT"])
def test_network_that_is_too_large_is_rejected(limit, monkeypatch):
    monkeypatch.setattr(network_module, limit, 10)
    with pytest.raises(UnsupportedClaimError, match="more than 10 "):
        make_spatial_query("strided")


def test_operator_without_a_relaxation_is_rejected_by_name():
    builder = GraphBuilder()
    output = builder.add_node("softmax", Softmax(), builder.add_node(INPUT, Input(TensorType(3))))
    with pytest.raises(UnsupportedClaimError, match="Softmax has no relaxation"):
        BoundedNetwork.from_graph(*builder.build_graph(output), 0.0)
