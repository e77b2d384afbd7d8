"""The CPU's training operators on images, against the plain ones."""

import jax
import numpy as np
import pytest

from nnspec.ir.graph import GraphBuilder, Input, TensorType
from nnspec.ir.ops.linear import Add
from nnspec.ir.ops.nonlinear import ACTIVATIONS
from nnspec.ir.ops.spatial import AveragePool, Conv2d, MaxPool
from nnspec.ir.ops.training import BatchNorm, TrainingContext, TrainingOp
from nnspec.ir.windows import ImageShape, Window
from nnspec.training.cpu_layers import CpuBatchNorm, CpuMaxPool, use_cpu_layers
from nnspec.training.precision import set_precision

SHAPE = ImageShape(7, 6, 3)
ROW_MASK = np.array([True, True, False, True])
PADDED_WINDOW = Window((3, 2), (2, 1), ((1, 1), (0, 1)))
POOLS = {
    "max_dropping_a_row": MaxPool(SHAPE, Window((2, 2), (2, 2))),
    "max_overlapping": MaxPool(SHAPE, PADDED_WINDOW),
    "average_overlapping": AveragePool(SHAPE, PADDED_WINDOW),
    "global_average": AveragePool(SHAPE, Window(SHAPE[:2])),
}


def create_builder():
    builder = GraphBuilder()
    builder.add_node("x", Input(TensorType(SHAPE.size)))
    return builder


def build_residual_block():
    builder, rng = create_builder(), np.random.default_rng(0)
    weights = np.float32(rng.normal(size=(3, 3, 3, 3)))
    bias, scale, offset, mean, variance = np.float32(rng.uniform(0.5, 2, size=(5, 3)))
    builder.params |= {"weights": weights, "bias": bias}
    builder.add_node("conv", Conv2d(SHAPE, Window((3, 3), padding=((1, 1), (1, 1))), "weights", "bias"), "x")
    builder.add_layer("norm", BatchNorm, "conv", scale=-scale, offset=offset, mean=mean, variance=variance)
    builder.add_node("relu", ACTIVATIONS["relu"], "norm")
    builder.add_node("sum", Add(), "relu", "x")
    return builder.build_graph(builder.add_node("pool", POOLS["max_overlapping"], "sum"))


def compute_values_and_gradients(graph, params):
    """Differentiate a function of the output and of the batch statistics, as certified training does."""

    def compute_objective(params, x):
        results = {}

        def apply_node(node, *operands):
            if not isinstance(node.op, TrainingOp):
                return node.op.apply(params, *operands)
            result, statistics = node.op.apply_training(params, TrainingContext(None, ROW_MASK), *operands)
            results.update(statistics)
            return result

        results["output"] = graph.interpret(apply_node, {"x": x})[graph.output.name]
        return sum(jax.numpy.sin(array).sum() for array in results.values()), results

    x = np.float32(np.random.default_rng(1).normal(-1, 1, size=(len(ROW_MASK), SHAPE.size)))
    return jax.jit(jax.grad(compute_objective, (0, 1), has_aux=True))(params, x)


def assert_cpu_layers_match(graph, params):
    cpu_graph = use_cpu_layers(graph)
    assert all(type(node.op).__name__.startswith("Cpu") for node in cpu_graph.nodes[1:])
    results = (jax.tree.leaves(compute_values_and_gradients(each, params)) for each in (cpu_graph, graph))
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", POOLS)
def test_pooling_has_the_plain_values_and_gradients(name):
    builder = create_builder()
    assert_cpu_layers_match(*builder.build_graph(builder.add_node("pool", POOLS[name], "x")))


def test_a_residual_block_with_a_masked_row_has_the_plain_values_and_gradients():
    assert_cpu_layers_match(*build_residual_block())


def test_batch_norm_keeps_a_small_variance_around_a_large_mean():
    x = np.float32(np.random.default_rng(0).normal(1000, 0.1, size=(len(ROW_MASK), 16)))
    params = {"scale": np.ones(1), "offset": np.zeros(1), "mean": np.full(1, 999.0), "variance": np.ones(1)}
    op = CpuBatchNorm(*params)
    _, statistics = jax.jit(op.apply_training)(params, TrainingContext(None, ROW_MASK), x)
    assert statistics["variance"] == pytest.approx(x[ROW_MASK].var(dtype=float), rel=1e-3)


def test_only_the_first_of_equal_maxima_gets_the_gradient():
    op = CpuMaxPool(ImageShape(2, 2, 1), Window((2, 2)))
    gradient = jax.jit(jax.grad(lambda x: op.apply({}, x).sum()))(np.float32([[0, 1, 1, 1]]))
    assert gradient.tolist() == [[0, 1, 0, 0]]


def test_an_accelerator_keeps_the_plain_operators():
    graph, _ = build_residual_block()
    assert set_precision(graph, "float32", is_cpu=False) == graph
