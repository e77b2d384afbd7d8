"""An inference graph as JSON, for the interpreter in `templates/interpreter.js`."""

from typing import Any

from nnspec.ir.graph import Graph, Input, Op
from nnspec.ir.ops import encoding, linear, nonlinear

OPERATOR_TYPES = (
    *(encoding.Impute, encoding.Standardize, encoding.PiecewiseLinear),
    *(encoding.MissingIndicator, encoding.OneHot),
    *(linear.Dense, linear.Add, linear.Concat, linear.Slice),
    *(nonlinear.LeakyRelu, nonlinear.Step, nonlinear.Softmax, nonlinear.Minimum, nonlinear.Maximum),
)
"""The interpreter has a rule under the name of each, and under the name of each smooth activation."""
SMOOTH_ACTIVATION_NAMES = {
    op: name
    for name, op in nonlinear.OUTPUT_ACTIVATIONS.items()
    if isinstance(op, nonlinear.SmoothActivation)
}


def export_graph(graph: Graph) -> list[dict[str, Any]] | None:
    """Return the nodes after the graph's inputs, or `None` if the interpreter lacks an operator."""
    nodes = []
    for node in graph.nodes:
        if not isinstance(node.op, Input):
            if (operator := _export_op(node.op)) is None:
                return None
            nodes.append({"name": node.name, "inputs": node.inputs, **operator})
    return nodes


def _export_op(op: Op) -> dict[str, Any] | None:
    """Return the operator's name and fields. A string field is the name of a parameter."""
    if op in SMOOTH_ACTIVATION_NAMES:
        return {"op": SMOOTH_ACTIVATION_NAMES[op], "fields": {}}
    return {"op": type(op).__name__, "fields": vars(op)} if type(op) in OPERATOR_TYPES else None
