"""Accessors for ONNX nodes and graphs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx
from onnx import helper

type Attributes = Mapping[str, Any]


def read_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def describe_node(node: onnx.NodeProto) -> str:
    return f"the operator {node.op_type}" + (f" (node {node.name!r})" if node.name else "")


def find_stored_constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """Return the initializers, and the tensors of `Constant` nodes, by name."""
    nodes = [node for node in graph.node if node.op_type == "Constant" and node.attribute[0].name == "value"]
    return {x.name: x for x in graph.initializer} | {node.output[0]: node.attribute[0].t for node in nodes}


def find_required_nodes(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> list[onnx.NodeProto]:
    """Return the nodes that `outputs` depend on, in order."""
    required, required_nodes = set(outputs), []
    for node in reversed(nodes):
        if not required.isdisjoint(node.output):
            required.update(filter(None, node.input))
            required_nodes.append(node)
    return required_nodes[::-1]
