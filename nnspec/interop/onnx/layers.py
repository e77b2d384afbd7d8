"""Rewrites of an imported graph into the layers that a spec can declare."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nnspec.interop.onnx.folding import validate_size
from nnspec.ir.arrays import Params
from nnspec.ir.graph import Graph, GraphBuilder, Node, Op
from nnspec.ir.ops.linear import Dense, Gather, LinearOp, Rescale, Slice, keep_coefficients
from nnspec.ir.ops.nonlinear import ACTIVATIONS, LEAKY_RELU_SLOPE, Activation, LeakyRelu
from nnspec.ir.passes import rewrite_graph
from nnspec.verification.bounds.boxes import FloatArray

MAX_IDENTITY_WIDTH = 4096
"""The widest identity or diagonal matrix that may become a dense layer."""


class SpecLayer(NamedTuple):
    """`activation(x @ weights + bias)`, with weights `[inputs, units]`."""

    weights: FloatArray
    bias: FloatArray
    activation: str = "linear"

    @classmethod
    def create_identity(cls, width: int) -> SpecLayer:
        validate_size(width, MAX_IDENTITY_WIDTH, "its output, which no dense layer computes, has")
        return cls(np.eye(width), np.zeros(width))


def remove_identity_rescalings(graph: Graph, params: Params) -> tuple[Graph, Params]:
    """Remove the hidden nodes that stand only for the file's rounding, such as that of a cast."""

    def skip_identity(_: GraphBuilder, node: Node, *inputs: str) -> str | None:
        if not isinstance(node.op, Rescale) or node is graph.output:
            return None
        return inputs[0] if (params[node.op.scale] == 1).all() and not params[node.op.offset].any() else None

    return rewrite_graph(graph, params, skip_identity)


def is_dense_chain(graph: Graph) -> bool:
    """Return whether `graph` can be written as dense layers without a large matrix of mostly zeros."""
    for previous, node in pairwise(graph.nodes):
        is_activation = isinstance(node.op, Activation)
        if isinstance(node.op, Dense) or (is_activation and isinstance(previous.op, Dense)):
            continue
        is_narrow = max(previous.type.width, node.type.width) <= MAX_IDENTITY_WIDTH
        if not is_narrow or not (is_activation or isinstance(node.op, Rescale | Gather | Slice)):
            return False
    return True


def extract_layers(graph: Graph, params: Params, ends_linear: bool) -> list[SpecLayer]:
    """Return the layers of the chain `graph`. With `ends_linear`, the last has no activation.

    A leaky ReLU that no spec can name becomes `relu(z) - slope * relu(-z)`, with twice the units.
    """
    layers: list[SpecLayer] = []
    slope = None  # Of the last layer, if it has twice the units.

    def append_layer(layer: SpecLayer) -> None:
        nonlocal slope
        if slope is not None:
            layer, slope = layer._replace(weights=np.vstack([layer.weights, -slope * layer.weights])), None
        layers.append(layer)

    for previous, node in pairwise(graph.nodes):
        if isinstance(op := node.op, Dense):
            append_layer(SpecLayer(params[op.weights], params[op.bias]))
        elif isinstance(op, LinearOp):
            identity = np.eye(previous.type.width)
            bias = op.apply(params, np.zeros(len(identity)))
            append_layer(SpecLayer(op.apply_linear(params, keep_coefficients, identity), bias))
        else:
            if not isinstance(previous.op, LinearOp):
                append_layer(SpecLayer.create_identity(node.type.width))
            if name := get_activation_name(op):
                layers[-1] = layers[-1]._replace(activation=name)
            elif isinstance(op, LeakyRelu):
                weights, bias = (np.hstack([array, -array]) for array in layers[-1][:2])
                layers[-1], slope = SpecLayer(weights, bias, "relu"), op.negative_slope
    if slope is not None or (ends_linear and layers[-1].activation != "linear"):
        append_layer(SpecLayer.create_identity(graph.output.type.width))
    return layers


def split_output_layer(graph: Graph, params: Params, ends_linear: bool) -> tuple[Graph, SpecLayer]:
    """Return the hidden part of `graph` and its last dense layer, which is an identity if it has none."""
    node = graph.output
    if activation := None if ends_linear else get_activation_name(node.op):
        node = graph[node.inputs[0]]
    if isinstance(node.op, Dense):
        layer, node = SpecLayer(params[node.op.weights], params[node.op.bias]), graph[node.inputs[0]]
    else:
        layer = SpecLayer.create_identity(node.type.width)
    return graph.extract_subgraph(node.name), layer._replace(activation=activation or "linear")


def get_activation_name(op: Op) -> str | None:
    """Return the name of `op` in a spec, if it has one. An ONNX file holds a slope as float32."""
    if isinstance(op, LeakyRelu) and np.float32(op.negative_slope) == np.float32(LEAKY_RELU_SLOPE):
        return "leaky_relu"
    return next((name for name, activation in ACTIVATIONS.items() if activation == op), None)


def round_to_float32(values: FloatArray) -> list[float]:
    """Return the shortest decimals that parse to the same float32 values."""
    return [float(str(value)) for value in np.asarray(values, np.float32)]
