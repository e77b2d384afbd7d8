"""Detection of random ONNX operators. Folding one would verify a single sample of the graph."""

from collections.abc import Iterable, Iterator

import onnx

RANDOM_OPERATORS = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)


def find_random_operators(model: onnx.ModelProto) -> list[str]:
    """Search the graph, its subgraphs and the local functions.

    A nested `Dropout` counts if it has a third input, `training_mode`. One in the main graph is left to
    `import_node`, which has that input's value.
    """
    nested = list(_iterate_subgraph_nodes(model.graph.node))
    for function in model.functions:
        nested += [*function.node, *_iterate_subgraph_nodes(function.node)]
    dropouts = [node for node in nested if node.op_type == "Dropout" and any(node.input[2:])]
    samplers = [node for node in (*model.graph.node, *nested) if node.op_type in RANDOM_OPERATORS]
    return [node.op_type for node in samplers + dropouts]


def _iterate_subgraph_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        for graph in (attribute.g, *attribute.graphs):
            yield from graph.node
            yield from _iterate_subgraph_nodes(graph.node)
