"""Rewrites of a graph that keep the function that it computes."""

from collections.abc import Callable

from nnspec.ir.arrays import Params, get_namespace
from nnspec.ir.graph import Graph, GraphBuilder, Node
from nnspec.ir.ops.linear import Concat, Dense, Rescale
from nnspec.ir.ops.training import TrainingOp

type RewriteRule = Callable[..., str | None]
"""`rule(builder, node, *inputs)` adds a node's replacement and returns its name, or `None` to copy it."""


def rewrite_graph(graph: Graph, params: Params, *rules: RewriteRule) -> tuple[Graph, Params]:
    """Rebuild `graph` once with each rule, inferring types from `params` and dropping unused nodes."""
    for rule in rules:
        graph, params = _apply_rule(graph, GraphBuilder(params), rule)
    return graph, params


def convert_to_inference(graph: Graph, params: Params) -> tuple[Graph, Params]:
    """Return the form that prediction, export and the verifier all read, so that a proof is about what runs.

    It has no training operator, and a rescaling that feeds a dense layer is folded into that layer.
    """
    if graph.find_nodes(TrainingOp):
        graph, params = rewrite_graph(graph, params, _remove_training_op)
    graph, params = rewrite_graph(graph, params, _merge_parallel_layers)
    return rewrite_graph(graph, params, _fold_rescaling) if graph.find_nodes(Rescale) else (graph, params)


def _apply_rule(graph: Graph, builder: GraphBuilder, rule: RewriteRule) -> tuple[Graph, Params]:
    def rewrite_node(node: Node, *inputs: str) -> str:
        return rule(builder, node, *inputs) or builder.copy_node(node, *inputs)

    return builder.build_graph(graph.interpret(rewrite_node, {})[graph.output.name])


def _remove_training_op(builder: GraphBuilder, node: Node, *inputs: str) -> str | None:
    if isinstance(node.op, TrainingOp):
        return node.op.add_inference_node(builder, node.name, *inputs)
    return None


def _merge_parallel_layers(builder: GraphBuilder, node: Node, *inputs: str) -> str | None:
    """Replace a concatenation of dense layers that share their input by one wider layer."""
    operands = [builder.nodes[name] for name in inputs]
    layers = [operand.op for operand in operands if isinstance(operand.op, Dense)]
    sources = {operand.inputs for operand in operands}
    if not isinstance(node.op, Concat) or len(layers) < len(operands) or len(sources) > 1:
        return None
    if len(layers) == 1:
        return builder.add_node(node.name, layers[0], *sources.pop())
    matrices = [builder.params[layer.weights] for layer in layers]
    biases = [builder.params[layer.bias] for layer in layers]
    xp = get_namespace(*matrices, *biases)
    weights, bias = xp.concatenate(matrices, axis=1), xp.concatenate(biases)
    return builder.add_layer(node.name, Dense, *sources.pop(), weights=weights, bias=bias)


def _fold_rescaling(builder: GraphBuilder, node: Node, *inputs: str) -> str | None:
    if not isinstance(node.op, Dense) or not isinstance(builder.nodes[inputs[0]].op, Rescale):
        return None
    source, params = builder.nodes[inputs[0]], builder.params
    weights, bias = params[node.op.weights], params[node.op.bias]
    while isinstance(source.op, Rescale):
        bias = bias + (params[source.op.offset][:, None] * weights).sum(axis=0)
        weights = params[source.op.scale][:, None] * weights
        source = builder.nodes[source.inputs[0]]
    return builder.add_layer(node.name, Dense, source.name, weights=weights, bias=bias)
