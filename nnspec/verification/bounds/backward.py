"""The one backward pass, which CROWN, α-CROWN, derivative bounds and attack gradients all use."""

from collections.abc import Callable, Container

from nnspec.ir.arrays import Array, Params
from nnspec.ir.graph import Graph, Node
from nnspec.ir.ops.linear import LinearOp

INPUT = "input"
"""The name of the only input of a graph that is being bounded."""

type RelaxationRule = Callable[[Node, Array], tuple[Array, Array]]
"""From coefficients on an activation's value, to coefficients on its argument and a constant offset."""


def propagate_backward(
    graph: Graph,
    params: Params,
    objectives: dict[str, Array],
    relax_node: RelaxationRule,
    leaves: Container[str] = (INPUT,),
) -> tuple[dict[str, Array], Array]:
    """Back-substitute linear objectives through the graph, in reverse topological order.

    A linear operator is transposed, without its bias: `relax_node` accounts for the biases that reach each
    activation. Coefficients add up where a node has several consumers.

    Args:
        graph: A graph of linear operators and activations.
        params: Its arrays.
        objectives: Coefficients `[..., width]` on some nodes, by name.
        relax_node: Replaces an activation by a linear function of its argument.
        leaves: The nodes at which substitution stops.

    Returns:
        The coefficients `[..., width]` on each of `leaves` that was reached, and the summed offsets `[...]`.
    """
    pending, total_offset = dict(objectives), 0
    for node in reversed(graph.nodes):
        if node.name in leaves or (coefficients := pending.pop(node.name, None)) is None:
            continue
        if isinstance(node.op, LinearOp):
            substituted = node.op.apply_transpose(params, coefficients, *graph.get_input_types(node))
        else:
            coefficients, offset = relax_node(node, coefficients)
            substituted, total_offset = (coefficients,), total_offset + offset
        accumulate_coefficients(pending, node, substituted)
    return pending, total_offset


def accumulate_coefficients(totals: dict[str, Array], node: Node, coefficients: tuple[Array, ...]) -> None:
    """Add `coefficients`, one array for each of the inputs of `node`, to `totals`."""
    for name, addend in zip(node.inputs, coefficients, strict=True):
        totals[name] = totals[name] + addend if name in totals else addend
