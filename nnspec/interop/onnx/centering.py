"""Keeps the precision of a network that subtracts large means, which the reader folds into biases.

`(x - mean) * w` folds to `x * w - mean * w`, whose terms cancel. In float32, that loses as many digits as
`mean * w` has.
"""

import numpy as np

from nnspec.data.preprocessing_state import FLOAT64_OFFSET_THRESHOLD, PreprocessingState
from nnspec.interop.onnx.tracing import OnnxTrace
from nnspec.ir.arrays import Params
from nnspec.ir.graph import Graph, GraphBuilder, Node
from nnspec.ir.ops.linear import Dense, Gather, Rescale, Slice
from nnspec.ir.ops.nonlinear import ACTIVATIONS
from nnspec.ir.passes import rewrite_graph
from nnspec.verification.bounds.backward import INPUT
from nnspec.verification.bounds.boxes import FloatArray

MAX_FOLDED_TERM = 256
"""A term of this magnitude rounds by 2**-16 in float32. A larger one justifies an additional layer."""


def find_input_scaling(
    trace: OnnxTrace, threshold: float = FLOAT64_OFFSET_THRESHOLD
) -> tuple[FloatArray, FloatArray]:
    """Return each input's large mean, or 0, and a scale for it, which is 1 or another power of two.

    An input has a mean only if every node that reads it subtracts that mean. Others would lose its digits.
    """
    width = trace.graph[INPUT].type.width
    lowest, highest, max_gains = np.full(width + 1, np.inf), np.full(width + 1, -np.inf), np.zeros(width + 1)
    positions = {INPUT: np.arange(1, width + 1)}  # From 1, since `Gather` pads with 0.
    for node in trace.graph.nodes:
        for columns in [positions[name] for name in node.inputs if name in positions]:
            if isinstance(node.op, Gather | Slice) and node is not trace.graph.output:
                positions[node.name] = node.op.apply(trace.params, columns)
                continue
            means, gains = np.zeros(len(columns)), np.ones(len(columns))
            if isinstance(node.op, Dense | Rescale):
                means, gains = _get_large_means(trace, node, threshold)
            np.minimum.at(lowest, columns, np.where(gains > 0, means, np.inf))
            np.maximum.at(highest, columns, np.where(gains > 0, means, -np.inf))
            np.maximum.at(max_gains, columns, gains)
    centers = np.where(np.isclose(lowest, highest, rtol=1e-9, atol=0), lowest, 0)
    # `NumericStats.float64_offset` compares the center with the scale. A power of two adds no rounding error.
    scales = 2 ** np.floor(-np.log2(np.where(centers != 0, max_gains, 1)))
    return centers[1:], scales[1:]


def set_input_scaling(
    state: PreprocessingState, centers: FloatArray, scales: FloatArray
) -> PreprocessingState:
    """Return `state` with `centers` and `scales`, by feature, which it applies in float64."""
    inputs = dict(state.inputs)
    for name, columns in state.column_slices.items():
        center, scale = centers[columns].tolist(), scales[columns].tolist()
        inputs[name] = inputs[name].replace_fields(center=center, scale=scale)
    return state.replace_fields(inputs=inputs)


def insert_centering(trace: OnnxTrace) -> tuple[Graph, Params]:
    """Subtract each layer's large means in a node of their own, as the ONNX model does."""

    def center_inputs(builder: GraphBuilder, node: Node, *inputs: str) -> str | None:
        if not isinstance(node.op, Dense | Rescale):
            return None
        means = _get_large_means(trace, node, MAX_FOLDED_TERM)[0].astype(np.float32).astype(np.float64)
        if not means.any():
            return None
        shifted = builder.add_layer(
            f"{node.name}/shifted", Rescale, *inputs, scale=np.ones_like(means), offset=0 - means
        )
        # The identity keeps `convert_to_inference` from folding the subtraction again.
        centered = builder.add_node(f"{node.name}/centered", ACTIVATIONS["linear"], shifted)
        builder.params[node.op.parameter_names[1]] = node.op.apply(trace.params, means)
        return builder.copy_node(node, centered)

    return rewrite_graph(trace.graph, trace.params, center_inputs)


def _get_large_means(trace: OnnxTrace, node: Node, threshold: float) -> tuple[FloatArray, FloatArray]:
    """Return two arrays for the inputs of a `Dense` or `Rescale` node.

    The first has the means whose product with their gain exceeds `threshold`, and 0 for the others. The
    second has the gains: the largest absolute factor of each input.
    """
    factors, bias = (trace.params[name] for name in node.op.parameter_names)
    if isinstance(node.op, Dense):
        means, gains = trace.input_means[node.name], abs(factors).max(axis=1)
    else:
        means, gains = np.divide(-bias, factors, out=np.zeros(len(bias)), where=factors != 0), abs(factors)
    return np.where(abs(means) * gains > threshold, means, 0), gains
