"""Sparse layers, the ReLU system and its zonotopes, against dense evaluation."""

import jax
import numpy as np
import pytest

from nnspec.ir.ops.sparse import SparseDense, sparsify_dense_layer
from nnspec.ir.passes import rewrite_graph
from nnspec.verification.bounds.backward import INPUT
from nnspec.verification.bounds.hyperplanes import LinearSpecification
from nnspec.verification.bounds.network import BoundedNetwork
from nnspec.verification.bounds.rounding import FLOAT32_UNIT_ROUNDOFF
from nnspec.verification.bounds.self_composition import build_product_network
from nnspec.verification.branching.portfolio import PortfolioSolver
from nnspec.verification.budget import CostBudget
from nnspec.verification.sparse.relu_system import build_relu_system
from nnspec.verification.sparse.zonotopes import Zonotopes
from tests.verification.helpers import (
    build_chain,
    evaluate_points,
    find_minimum,
    make_chain_query,
    make_query,
    sample_weights,
    set_constants,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def make_maximum_layers(rng, level_count):
    """Return a chain for the maximum of `2**level_count` planes, by `2 max(a, b) = a + b + |a - b|`."""
    width = 2**level_count
    weights, bias, layers = sample_weights(rng, 1, (2, width)), sample_weights(rng, 1, width), []
    while (width := width // 2) >= 1:
        pairing = np.kron(np.eye(width), [[1, -1, 1, -1], [1, -1, -1, 1]])
        layers.append((weights @ pairing, bias @ pairing, "relu"))
        weights, bias = np.kron(np.eye(width), [[0.5], [-0.5], [0.5], [0.5]]), np.zeros(width)
    return [*layers, (weights, bias, "linear")]


def sparsify_network(network):
    graph, params = rewrite_graph(network.graph, network.params, sparsify_dense_layer)
    return BoundedNetwork.from_graph(graph, params, 2.0**-48)


def test_sparse_layer_equals_dense_layer():
    rng = np.random.default_rng(0)
    weights, bias = rng.normal(size=(200, 150)) * (rng.random((200, 150)) < 0.02), rng.normal(size=150)
    network = sparsify_network(build_chain([(weights, bias, "linear")], 0))
    (node,), x, cotangent = (
        network.graph.find_nodes(SparseDense),
        rng.normal(size=(2, 3, 200)),
        rng.normal(size=(3, 150)),
    )
    for convert in np.asarray, jax.numpy.asarray:
        params = {name: convert(array) for name, array in network.params.items()}
        np.testing.assert_allclose(node.op.apply(params, convert(x)), x @ weights + bias, atol=1e-5)
        np.testing.assert_allclose(node.op.apply_linear(params, abs, convert(x)), x @ abs(weights), atol=1e-5)
        (actual,) = node.op.apply_transpose(params, convert(cotangent), network.graph[INPUT].type)
        np.testing.assert_allclose(actual, cotangent @ weights.T, atol=1e-5)


def test_opposite_neurons_cancel():
    query, _, _ = make_query(
        np.random.default_rng(0), build_chain(make_maximum_layers(np.random.default_rng(0), 3), 0)
    )
    system = build_relu_system(query.network, query.specification, query.domain.root_box)
    assert [layer.shape[0] for layer in system.layers] == [4, 2, 1]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["dense", "maximum"])
def test_hyperplanes_are_below_rows_and_tight_in_small_boxes(kind, seed):
    rng = np.random.default_rng(seed)
    if kind == "dense":
        query, points, boxes = make_chain_query("relu", (3, 10, 10, 2), seed=seed)
    else:
        query, points, boxes = make_query(rng, sparsify_network(build_chain(make_maximum_layers(rng, 7), 0)))
    system = build_relu_system(query.network, query.specification, query.domain.root_box)
    bounds = Zonotopes(system, boxes).bound_rows()
    corners = np.where(bounds.slopes > 0, boxes.lower[:, None], boxes.upper[:, None])
    gaps = (
        evaluate_points(query, points).lower
        - bounds.lower
        - (bounds.slopes * (points[:, None] - corners)).sum(-1)
    )
    assert gaps.min() >= 0
    assert gaps[boxes.widths.max(1) < 1e-4].max() < 2e-3


def test_row_errors_cover_float32_rounding():
    """In float32, `relu(x + 2**24) - 2**24` is 0 for every `x` in `[0, 1]`."""
    network = build_chain(
        [([[1]], [2.0**24], "relu"), ([[1]], [-(2.0**24)], "linear")], FLOAT32_UNIT_ROUNDOFF
    )
    query, _, _ = make_query(np.random.default_rng(0), network, row_count=1, radius=1)
    system = build_relu_system(network, query.specification, query.domain.root_box)
    assert system.row_errors[0] >= abs(query.specification.logits[0, 0])


def test_sparse_network_is_proved_only_with_a_positive_margin():
    rng = np.random.default_rng(1)
    query, _, _ = make_query(rng, sparsify_network(build_chain(make_maximum_layers(rng, 7), 0)), row_count=1)
    minimum = find_minimum(query, seed=1)
    for margin, expected in (0.02, "proved"), (-1e-6, "refuted"):
        shifted = set_constants(query, margin - minimum)
        solver = PortfolioSolver(shifted, query.domain.root_box, lambda point: True, CostBudget(3e10))
        assert solver.solve_query() == expected


def test_two_copies_of_a_network_cancel():
    query, _, boxes = make_chain_query("relu", (3, 6, 6, 1))
    network = build_product_network([query.network] * 2, [np.arange(3)] * 2, 3)
    rows = LinearSpecification(np.array([[1.0, -1]]), np.zeros((1, 3)), np.zeros(1))
    system = build_relu_system(network, rows, query.domain.root_box)
    lower = Zonotopes(system, boxes).bound_rows().lower
    assert system.layers == []
    assert ((lower > -1e-2) & (lower < 0)).all()
