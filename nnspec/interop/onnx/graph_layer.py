"""Describes an imported graph as a spec's `graph` layer. `compiler/graph_layer.py` is the inverse."""

from typing import Any

import numpy as np

from nnspec.compiler.graph_layer import BINARY_OPS
from nnspec.interop.onnx.layers import get_activation_name, round_to_float32
from nnspec.ir.arrays import Params
from nnspec.ir.graph import Graph, Op
from nnspec.ir.ops import linear, nonlinear, spatial
from nnspec.verification.bounds.boxes import FloatArray

OP_NAMES = {op_type: name for name, op_type in BINARY_OPS.items()} | {
    linear.Concat: "concat",
    nonlinear.Softmax: "softmax",
}
LEARNED_OPS = (linear.Dense, spatial.Conv2d, nonlinear.LayerNorm)


def describe_graph_layer(graph: Graph, params: Params, name: str) -> tuple[dict[str, Any], Params]:
    """Return the keys of the layer `name` that computes `graph`, and that layer's parameters."""
    numbers = {node.name: number for number, node in enumerate(graph.nodes)}
    nodes = [
        _describe_op(node.op, params) | {"inputs": [numbers[source] for source in node.inputs]}
        for node in graph.nodes[1:]
    ]
    learned = {
        f"{name}.{numbers[node.name]}.{key.rpartition('.')[2]}": params[key]
        for node in graph.nodes
        if isinstance(node.op, LEARNED_OPS)
        for key in node.op.parameter_names
    }
    return {"type": "graph", "input_width": graph.nodes[0].type.width, "nodes": nodes}, learned


def _describe_op(op: Op, params: Params) -> dict[str, Any]:
    if activation := get_activation_name(op):
        return {"op": "activation", "activation": activation}
    match op:
        case linear.Dense():
            return {"op": "dense", "units": len(params[op.bias])}
        case spatial.Conv2d():
            return {
                "op": "conv2d",
                **_describe_window(op),
                "filters": len(params[op.bias]),
                "groups": op.groups,
            }
        case spatial.MaxPool():
            return {"op": "max_pool", **_describe_window(op)}
        case spatial.AveragePool():
            return {"op": "avg_pool", **_describe_window(op), "counts_padding": op.counts_padding}
        case nonlinear.LeakyRelu():
            return {"op": "activation", "negative_slope": op.negative_slope}
        case nonlinear.LayerNorm():
            return {"op": "layer_norm", "size": len(params[op.scale]), "epsilon": op.epsilon}
        case linear.Slice():
            return {"op": "gather", "indices": list(range(op.start, op.stop))}
        case linear.Gather():
            return {"op": "gather", "indices": params[op.indices].tolist()}
        case linear.Rescale():
            scale, offset = (_get_period(params[name]) for name in op.parameter_names)
            return {"op": "rescale", "scale": scale, "offset": offset}
    return {"op": OP_NAMES[type(op)]}


def _describe_window(op: spatial.SpatialOp) -> dict[str, list[int]]:
    return {
        key: np.ravel(value).tolist() for key, value in {"shape": op.shape, **op.window._asdict()}.items()
    }


def _get_period(values: FloatArray) -> list[float]:
    """Return the shortest prefix that repeats to `values`, such as one value for each channel."""
    lengths = np.arange(1, len(values) + 1)
    divisors = lengths[len(values) % lengths == 0]
    period = next(length for length in divisors if (values.reshape(-1, length) == values[:length]).all())
    return round_to_float32(values[:period])
