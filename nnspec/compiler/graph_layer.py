"""A spec's `graph` layer as graph nodes."""

from collections.abc import Callable
from functools import partial
from math import prod

import numpy as np

from nnspec.compiler.initialization import Parameter, compute_uniform_limit
from nnspec.ir.arrays import Params
from nnspec.ir.graph import GraphBuilder, Op
from nnspec.ir.ops import linear, nonlinear, spatial
from nnspec.spec.schema import graph_layer as schema

BINARY_OPS: dict[str, type[Op]] = {
    "add": linear.Add,
    "multiply": nonlinear.Multiply,
    "minimum": nonlinear.Minimum,
    "maximum": nonlinear.Maximum,
}


def add_graph_layer(
    builder: GraphBuilder, name: str, layer: schema.GraphLayer, source: str, parameters: dict[str, Parameter]
) -> str:
    """Append the nodes of `layer` as `<name>.1` and so on, extend `parameters`, and return the last."""
    names = [source]
    for number, node in enumerate(layer.nodes, 1):
        input_width = layer.widths[node.inputs[0]]
        op_type, arrays = _lower_node(node, input_width)
        for key, shape in node.get_parameter_shapes(input_width).items():
            parameter = _initialize_parameter(key, shape)._replace(is_learned=not layer.frozen)
            parameters[f"{name}.{number}.{key}"], arrays[key] = parameter, parameter.initial_value
        inputs = (names[index] for index in node.inputs)
        names.append(builder.add_layer(f"{name}.{number}", op_type, *inputs, **arrays))
    return names[-1]


def _lower_node(node: schema.GraphNode, input_width: int) -> tuple[Callable[..., Op], Params]:
    """Return the operator's constructor, which takes the names of its arrays, and its constant arrays."""
    match node:
        case schema.DenseNode():
            return linear.Dense, {}
        case schema.Conv2dNode():
            return partial(spatial.Conv2d, *node.geometry, groups=node.groups), {}
        case schema.PoolNode(op="max_pool"):
            return partial(spatial.MaxPool, *node.geometry), {}
        case schema.PoolNode():
            return partial(spatial.AveragePool, *node.geometry, node.counts_padding), {}
        case schema.ActivationNode(op="softmax"):
            return nonlinear.Softmax, {}
        case schema.ActivationNode(negative_slope=float(slope)):
            return partial(nonlinear.LeakyRelu, slope), {}
        case schema.ActivationNode():
            return lambda: nonlinear.ACTIVATIONS[node.activation], {}
        case schema.BinaryNode():
            return BINARY_OPS[node.op], {}
        case schema.LayerNormNode():
            return partial(nonlinear.LayerNorm, epsilon=node.epsilon), {}
        case schema.ConcatNode():
            return linear.Concat, {}
        case schema.GatherNode():
            return linear.Gather, {"indices": np.array(node.indices, np.int32)}
        case schema.RescaleNode():
            scale, offset = (
                np.resize(np.array(x, np.float32), input_width) for x in (node.scale, node.offset)
            )
            return linear.Rescale, {"scale": scale, "offset": offset}
    raise TypeError(f"the node {node} has no operator")


def _initialize_parameter(key: str, shape: tuple[int, ...]) -> Parameter:
    limit = compute_uniform_limit("he", prod(shape[:-1]), shape[-1]) if key == "weights" else 0.0
    return Parameter(np.broadcast_to(np.float32(key == "scale"), shape), limit)
