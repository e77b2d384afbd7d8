"""Building, rewriting and comparing graphs."""

import numpy as np
import pytest

from nnspec.ir.graph import GraphBuilder, Input, TensorType
from nnspec.ir.ops.linear import Add, Concat, Dense, Rescale, Slice
from nnspec.ir.ops.nonlinear import ACTIVATIONS
from nnspec.ir.ops.training import BatchNorm, Dropout
from nnspec.ir.passes import convert_to_inference


def build_residual_graph(seed):
    """A batch norm that feeds both a dense layer and a skip connection, then two parallel outputs."""
    builder, rng = GraphBuilder(), np.random.default_rng(seed)

    def add_dense(name, source, unit_count):
        return builder.add_layer(
            name, Dense, source, weights=rng.normal(size=(3, unit_count)), bias=rng.normal(size=unit_count)
        )

    statistics = {key: rng.uniform(0.5, 2, 3) for key in ("scale", "offset", "mean", "variance")}
    normalized = builder.add_layer(
        "norm", BatchNorm, builder.add_node("x", Input(TensorType(3))), **statistics
    )
    hidden = builder.add_node("relu", ACTIVATIONS["relu"], add_dense("hidden", normalized, 3))
    residual = builder.add_node(
        "dropout", Dropout(0.5, 0), builder.add_node("sum", Add(), hidden, normalized)
    )
    add_dense("unused", residual, 1)
    return builder.build_graph(
        builder.add_node("y", Concat(), add_dense("first", residual, 1), add_dense("second", residual, 2))
    )


def test_the_inference_form_computes_the_same_function_with_fewer_nodes():
    graph, params = build_residual_graph(0)
    inference_graph, inference_params = convert_to_inference(graph, params)
    inputs = {"x": np.random.default_rng(1).normal(size=(8, 3))}
    np.testing.assert_allclose(
        inference_graph.evaluate(inference_params, inputs)["y"], graph.evaluate(params, inputs)["y"]
    )
    assert [node.name for node in inference_graph.nodes] == ["x", "norm", "hidden", "relu", "sum", "y"]
    assert isinstance(inference_graph["norm"].op, Rescale)
    assert inference_graph["hidden"].inputs == ("x",)


def test_unused_nodes_and_their_parameters_are_dropped():
    graph, params = build_residual_graph(0)
    assert "unused" not in {node.name for node in graph.nodes}
    assert "unused.weights" not in params


def test_graphs_that_differ_only_in_parameters_are_equal():
    (first, _), (second, _) = build_residual_graph(0), build_residual_graph(1)
    assert (first, hash(first)) == (second, hash(second))
    assert first != second.extract_subgraph("sum")


@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        (Add(), ["two", "three"]),
        (Dense("weights", "bias"), ["two"]),
        (Slice(1, 3), ["two"]),
        (ACTIVATIONS["relu"], ["codes"]),
        (Concat(), ["two", "codes"]),
    ],
)
def test_operands_of_the_wrong_type_are_rejected(op, inputs):
    builder = GraphBuilder({"weights": np.zeros((3, 1)), "bias": np.zeros(1)})
    for name, input_type in {
        "two": TensorType(2),
        "three": TensorType(3),
        "codes": TensorType(2, "code"),
    }.items():
        builder.add_node(name, Input(input_type))
    with pytest.raises(TypeError, match="width"):
        builder.add_node("result", op, *inputs)


def test_a_repeated_node_name_is_rejected():
    builder = GraphBuilder()
    builder.add_node("x", Input(TensorType(1)))
    with pytest.raises(ValueError, match="already has a node named 'x'"):
        builder.add_node("x", ACTIVATIONS["relu"], "x")
