"""Small networks that cover the spatial operators, products and layer norm."""

from functools import partial

import numpy as np

from nnspec.ir.graph import GraphBuilder, Input, TensorType
from nnspec.ir.ops.linear import Add, Dense, Gather
from nnspec.ir.ops.nonlinear import ACTIVATIONS, LayerNorm, Multiply
from nnspec.ir.ops.spatial import AveragePool, Conv2d, MaxPool
from nnspec.ir.windows import ImageShape, Window
from nnspec.verification.bounds.backward import INPUT
from nnspec.verification.bounds.network import BoundedNetwork
from nnspec.verification.bounds.rounding import FLOAT32_UNIT_ROUNDOFF
from tests.verification.helpers import make_query, sample_weights

SHAPE = ImageShape(5, 4, 2)
SAME = Window((3, 3), padding=((1, 1), (1, 1)))
STRIDED = Window((3, 2), (2, 2), ((0, 2), (1, 0)))
DILATED = Window((2, 2), (1, 2), ((1, 0), (0, 1)), (2, 1))

NETWORKS = {
    "strided": [("conv", STRIDED), ("relu",), ("conv", SAME), ("relu",)],
    "grouped": [("gather",), ("conv", DILATED, 2), ("relu",)],
    "residual": [("conv", STRIDED), ("relu",), ("conv", SAME), ("add",), ("relu",)],
    "max_pool": [("conv", DILATED), ("max_pool", STRIDED), ("relu",)],
    "average_pool": [("average_pool", STRIDED), ("conv", SAME), ("relu",), ("average_pool", SAME, True)],
    "product": [("conv", STRIDED), ("conv", SAME), ("multiply",)],
    "layer_norm": [("conv", STRIDED), ("layer_norm",), ("relu",)],
}


def add_layers(builder, rng, source, layers, shape=SHAPE):
    """Append `layers` and a dense output. `add` and `multiply` read the last two nodes."""
    names, weights = [source], partial(sample_weights, rng)
    for index, (kind, *options) in enumerate(layers):
        name = f"{kind}{index}"
        match kind, options:
            case "conv", [window, *groups]:
                kernel = weights(0.3, (*window.size, shape.channels // max([1, *groups]), 4))
                op = partial(Conv2d, shape, window, groups=max([1, *groups]))
                builder.add_layer(name, op, names[-1], weights=kernel, bias=weights(0.1, 4))
                shape = window.get_output_shape(shape)._replace(channels=4)
            case "max_pool" | "average_pool", [window, *_]:
                builder.add_node(
                    name, (MaxPool if kind == "max_pool" else AveragePool)(shape, *options), names[-1]
                )
                shape = window.get_output_shape(shape)
            case "gather", _:
                builder.add_layer(name, Gather, names[-1], indices=rng.integers(-1, shape.size, shape.size))
            case "layer_norm", _:
                op = partial(LayerNorm, epsilon=0.1)
                builder.add_layer(name, op, names[-1], scale=weights(1, 4), offset=weights(0.1, 4))
            case "add" | "multiply", _:
                builder.add_node(name, Add() if kind == "add" else Multiply(), *names[-2:])
            case _:
                builder.add_node(name, ACTIVATIONS[kind], names[-1])
        names.append(name)
    arrays = {"weights": weights(shape.size**-0.5, (shape.size, 3)), "bias": weights(0.1, 3)}
    return builder.add_layer("output", Dense, names[-1], **arrays)


def make_spatial_query(name, row_count=3, radius=0.1):
    """Return the original graph with its parameters, a query on a cube, and points inside and at corners."""
    rng, builder = np.random.default_rng(0), GraphBuilder()
    source = builder.add_node(INPUT, Input(TensorType(SHAPE.size)))
    graph, params = builder.build_graph(add_layers(builder, rng, source, NETWORKS[name]))
    network = BoundedNetwork.from_graph(graph, params, FLOAT32_UNIT_ROUNDOFF)
    query, points, _ = make_query(rng, network, row_count, radius)
    return (graph, params), query, np.vstack([points[:60], radius * np.sign(points[:60])])
