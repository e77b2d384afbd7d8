"""Whether a file's values are probabilities or logits, and at which of them its label changes."""

from collections.abc import Iterator

import numpy as np
import onnx
from onnx import numpy_helper

from nnspec.interop.onnx.constants import MOVEMENT_OPERATORS
from nnspec.interop.onnx.nodes import find_required_nodes, find_stored_constants
from nnspec.ir.arrays import Params
from nnspec.ir.graph import Graph, GraphBuilder, Op
from nnspec.ir.ops.linear import Concat, Gather, Rescale, Slice
from nnspec.ir.ops.nonlinear import ACTIVATIONS
from nnspec.verification.bounds.backward import INPUT

SAMPLE_SCALES = np.geomspace(0.1, 1e6, 32)
ROUNDING_ALLOWANCE = 1e-6
COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")


def move_sigmoid_to_output(graph: Graph, params: Params) -> tuple[Graph, Params]:
    """If the output only selects the results of sigmoids, select their logits and then apply one sigmoid."""
    builder, sigmoid = GraphBuilder(params), ACTIVATIONS["sigmoid"]
    logits: dict[str, str] = {}
    for node in graph.nodes:
        builder.copy_node(node, *node.inputs)
        sources = [logits[name] for name in node.inputs if name in logits]
        if node.op == sigmoid:
            logits[node.name] = node.inputs[0]
        elif len(sources) < len(node.inputs):
            continue
        elif isinstance(node.op, Rescale):
            if (params[node.op.scale] == 1).all() and not params[node.op.offset].any():
                logits[node.name] = sources[0]
        elif _is_selection(node.op, params):
            logits[node.name] = builder.add_node(f"{node.name}.logits", node.op, *sources)
    if graph.output.name not in logits:
        return graph, params
    return builder.build_graph(builder.add_node("probabilities", sigmoid, logits[graph.output.name]))


def may_be_probabilities(graph: Graph, params: Params, units: slice) -> bool:
    """Return whether the output's `units` lie in [0, 1] at random inputs of each of `SAMPLE_SCALES`."""
    rng = np.random.default_rng(0)
    for scale in SAMPLE_SCALES:
        point = rng.normal(0, scale, (1, graph[INPUT].type.width))
        with np.errstate(all="ignore"):
            values = graph.evaluate(params, {INPUT: point})[graph.output.name][0, units]
        if (abs(values - 0.5) > 0.5 + ROUNDING_ALLOWANCE).any():
            return False
    return True


def iter_label_cutoffs(graph: onnx.GraphProto) -> Iterator[float]:
    """Yield, as a probability, each threshold that no output of `graph` depends on, and so only a label."""
    required_nodes = find_required_nodes(graph.node, [info.name for info in graph.output])
    required_names = {node.output[0] for node in required_nodes}
    constants = find_stored_constants(graph)
    operators: dict[str, str | None] = {}  # By tensor, the operator that computed its elements.
    for node in graph.node:
        is_copy = node.op_type in MOVEMENT_OPERATORS | {"Identity", "Cast"}
        operators |= dict.fromkeys(node.output, operators.get(node.input[0]) if is_copy else node.op_type)
        if node.op_type not in COMPARISONS or node.output[0] in required_names:
            continue
        is_probability = any(operators.get(name) in ("Sigmoid", "Softmax") for name in node.input)
        for name in constants.keys() & node.input:
            values = numpy_helper.to_array(constants[name]).astype(float).ravel()
            yield from values if is_probability else ACTIVATIONS["sigmoid"].compute_value(values)


def _is_selection(op: Op, params: Params) -> bool:
    if isinstance(op, Gather):
        return bool((params[op.indices] >= 0).all())  # The index -1 gives 0.
    return isinstance(op, Slice | Concat)
