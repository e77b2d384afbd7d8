"""The form of graph that the bounds assume, and the passes that reach it.

It has only linear operators and activations. Each activation, and the graph's output, reads a linear node,
and the graph's input is read only by linear nodes with no other operand. The nodes that
`convert_to_normal_form` adds are identities of real arithmetic, so they have no rounding error of their own.
"""

from dataclasses import dataclass

import numpy as np

from nnspec.ir.arrays import Array, Params, get_namespace
from nnspec.ir.graph import Graph, GraphBuilder, Node, Op, TensorType
from nnspec.ir.ops.linear import Add, Concat, Gather, LinearOp, Rescale, Transform
from nnspec.ir.ops.nonlinear import ACTIVATIONS, Activation, LayerNorm, Maximum, Minimum, Multiply
from nnspec.ir.ops.spatial import AveragePool, MaxPool
from nnspec.ir.passes import rewrite_graph
from nnspec.ir.windows import ImageShape, Window
from nnspec.verification.bounds.backward import INPUT
from nnspec.verification.bounds.relaxations import SQUARE, get_inverse_sqrt


@dataclass(frozen=True)
class Expansion(LinearOp):
    """The identity on its first input, which equals the operator `original` applied to its other inputs.

    Interval bounds on `original` are tighter than those on the nodes that it was expanded into.
    """

    original: Op

    def apply_linear(self, params: Params, transform: Transform, *inputs: Array) -> Array:
        return Add().apply_linear(params, transform, inputs[0])

    def apply_transpose(self, params: Params, cotangent: Array, *inputs: TensorType) -> tuple[Array, ...]:
        return cotangent, *[get_namespace(cotangent).zeros_like(cotangent)] * (len(inputs) - 1)


def convert_to_normal_form(graph: Graph, params: Params) -> tuple[Graph, Params]:
    """Rewrite the result of `expand_layer_norms`. Linear nodes and products keep their names."""
    if not isinstance(graph.output.op, LinearOp):
        graph = Graph((*graph.nodes, Node("output", Concat(), (graph.output.name,), graph.output.type)))
    return rewrite_graph(graph, params, _expand_max_pool, _expand_binary_op, _insert_identities)


def expand_layer_norms(graph: Graph, params: Params) -> tuple[Graph, Params]:
    """Replace each layer norm by the operations that it runs, so that each gets its own rounding error."""
    return rewrite_graph(graph, params, _expand_layer_norm)


def _expand_layer_norm(builder: GraphBuilder, node: Node, *inputs: str) -> str | None:
    if not isinstance(node.op, LayerNorm):
        return None
    name, scale, offset = node.name, builder.params[node.op.scale], builder.params[node.op.offset]
    run_count = node.type.width // len(scale)
    average = AveragePool(ImageShape(run_count, len(scale), 1), Window((1, len(scale))))
    run_indices = np.arange(run_count).repeat(len(scale))
    mean = builder.add_node(f"{name}/mean", average, *inputs)
    means = builder.add_layer(f"{name}/means", Gather, mean, indices=run_indices)
    centered = _add_difference(builder, f"{name}/centered", inputs[0], means)
    squares = builder.add_node(f"{name}/squares", SQUARE, centered)
    variance = builder.add_node(f"{name}/variance", average, squares)
    factor = builder.add_node(f"{name}/factor", get_inverse_sqrt(node.op.epsilon), variance)
    factors = builder.add_layer(f"{name}/factors", Gather, factor, indices=run_indices)
    normalized = builder.add_node(f"{name}/normalized", Multiply(), centered, factors)
    return builder.add_layer(
        f"{name}/scaled",
        Rescale,
        normalized,
        scale=np.tile(scale, run_count),
        offset=np.tile(offset, run_count),
    )


def _expand_max_pool(builder: GraphBuilder, node: Node, *inputs: str) -> str | None:
    """Write the maximum of each window as a balanced tree of pairwise maxima."""
    if not isinstance(node.op, MaxPool):
        return None
    (source,), indices = inputs, node.op.window.get_indices(node.op.shape)
    # Repeating an element of the window in place of padding leaves the maximum unchanged.
    indices = np.where(indices < 0, indices.max(1, keepdims=True), indices)
    while (count := indices.shape[1]) > 1:
        name, half = f"{node.name}/{count}", (count + 1) // 2
        first = builder.add_layer(f"{name}/first", Gather, source, indices=indices[:, :half].ravel())
        second = builder.add_layer(f"{name}/second", Gather, source, indices=indices[:, -half:].ravel())
        source = builder.add_node(name, Maximum(), first, second)
        indices = np.arange(len(indices) * half).reshape(-1, half)
    return builder.add_layer(f"{node.name}/result", Gather, source, indices=indices.ravel())


def _expand_binary_op(builder: GraphBuilder, node: Node, *inputs: str) -> str | None:
    """Use `max(a, b) = b + relu(a - b)`, `min(a, b) = a - relu(a - b)` and `4ab = (a + b)² - (a - b)²`."""
    if not isinstance(node.op, Minimum | Maximum | Multiply):
        return None
    name, (first, second) = node.name, inputs
    difference = _add_difference(builder, f"{name}/difference", first, second)
    if isinstance(node.op, Multiply):
        total = builder.add_node(f"{name}/sum", Add(), first, second)
        squares = (builder.add_node(f"{term}/square", SQUARE, term) for term in (total, difference))
        result = _add_scaling(
            builder, f"{name}/result", _add_difference(builder, f"{name}/4", *squares), 0.25
        )
    else:
        excess = builder.add_node(f"{name}/excess", ACTIVATIONS["relu"], difference)
        if isinstance(node.op, Maximum):
            result = builder.add_node(f"{name}/result", Add(), second, excess)
        else:
            result = _add_difference(builder, f"{name}/result", first, excess)
    return builder.add_node(name, Expansion(node.op), result, first, second)


def _add_scaling(builder: GraphBuilder, name: str, source: str, factor: float) -> str:
    zeros = np.zeros(builder.get_width(source))
    return builder.add_layer(name, Rescale, source, scale=zeros + factor, offset=zeros)


def _add_difference(builder: GraphBuilder, name: str, first: str, second: str) -> str:
    return builder.add_node(name, Add(), first, _add_scaling(builder, f"{name}/negated", second, -1))


def _insert_identities(builder: GraphBuilder, node: Node, *inputs: str) -> str:
    def isolate_operand(index: int, source: str) -> str:
        source_op = builder.nodes[source].op
        is_nonlinear_pair = isinstance(node.op, Activation) and not isinstance(source_op, LinearOp)
        if is_nonlinear_pair or (source == INPUT and len(inputs) > 1):
            return builder.add_node(f"{node.name}/operand{index}", Concat(), source)
        return source

    return builder.copy_node(node, *(isolate_operand(index, source) for index, source in enumerate(inputs)))
