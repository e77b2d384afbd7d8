"""Fusion of the layer normalization that exporters write as several ONNX operators.

PyTorch does so before opset 17, and Keras through TensorFlow. A pattern is a variable's name, which matches
any one tensor, or a tuple of an operator and the patterns of its first inputs.
"""

from collections.abc import Iterator
from typing import Any

import onnx
from onnx import helper, numpy_helper

from nnspec.interop.onnx.nodes import find_stored_constants, read_attributes

NORMALIZATION = "nnspec.Normalization"
"""`(x - mean) / sqrt(variance + epsilon)` of the inputs `x` and `epsilon`, over the attribute `axes`."""
ROUNDING = "nnspec.Rounding"
"""The identity, with one rounding error. Keras's form adds its offset in two steps."""

type Pattern = str | tuple[Any, ...]
type Bindings = dict[str, Any]
"""A tensor's name for each variable, and the `axes` that all reductions share."""


def _list_patterns() -> Iterator[Pattern]:
    mean = ("ReduceMean", "x")
    centered = ("Sub", "x", mean)
    for square in ("Pow", centered, "exponent"), ("Mul", centered, centered):
        deviation = ("Sqrt", ("Add", ("ReduceMean", square), "epsilon"))
        yield ("Div", centered, deviation)
        for inverse in ("Reciprocal", deviation), ("Div", "numerator", deviation):
            gain = ("Mul", inverse, "scale")
            yield ("Mul", centered, inverse)
            yield ("Add", ("Mul", "x", gain), ("Add", ("Mul", ("Neg", mean), gain), "offset"))
            yield ("Add", ("Mul", "x", gain), ("Sub", "offset", ("Mul", mean, gain)))


def fuse_normalizations(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return the nodes of `graph`, with the last node of each normalization replaced by the fused form."""
    if not any(node.op_type == "Sqrt" for node in graph.node):
        return list(graph.node)
    matcher = _PatternMatcher(graph)
    return [fused for node in graph.node for fused in matcher.fuse_node(node) or [node]]


def _is_float32_cast(node: onnx.NodeProto) -> bool:
    return node.op_type == "Cast" and helper.get_node_attr_value(node, "to") == onnx.TensorProto.FLOAT


class _PatternMatcher:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self.producers = {node.output[0]: node for node in graph.node}
        self.constants = find_stored_constants(graph)
        self.originals: dict[str, str] = {}
        """By the result of each `Identity`, and of each `Cast` to float32: the tensor that it copies."""
        for node in graph.node:
            if node.op_type == "Identity" or _is_float32_cast(node):
                original = self._skip_copies(node.input[0])
                if node.op_type == "Cast" and original in self.constants:  # It may round to a new constant.
                    array = numpy_helper.to_array(self.constants[original])
                    self.constants[node.output[0]] = numpy_helper.from_array(array.astype("float32"))
                else:
                    self.originals[node.output[0]] = original

    def fuse_node(self, node: onnx.NodeProto) -> list[onnx.NodeProto] | None:
        if node.op_type not in ("Add", "Mul", "Div"):
            return None
        output = node.output[0]
        for match in (match for pattern in _list_patterns() for match in self._match(pattern, output, {})):
            numbers = {"exponent": [2], "numerator": [1]}
            has_numbers = all(self._get_values(match[key]) == numbers[key] for key in numbers.keys() & match)
            if not has_numbers or len(epsilon := self._get_values(match["epsilon"])) != 1 or epsilon[0] <= 0:
                continue
            normalized, scaled = (
                (f"{output}/normalized", f"{output}/scaled") if "scale" in match else (output, "")
            )
            inputs = [match["x"], match["epsilon"]]
            nodes = [helper.make_node(NORMALIZATION, inputs, [normalized], node.name, axes=match["axes"])]
            if scaled:
                nodes.append(helper.make_node("Mul", [normalized, match["scale"]], [scaled]))
                nodes.append(helper.make_node("Add", [scaled, match["offset"]], [f"{output}/shifted"]))
                nodes.append(helper.make_node(ROUNDING, [f"{output}/shifted"], [output]))
            return nodes
        return None

    def _match(self, pattern: Pattern, name: str, bindings: Bindings) -> Iterator[Bindings]:
        """Yield each extension of `bindings` under which the tensor `name` matches `pattern`."""
        if isinstance(pattern, str):
            name = self._skip_copies(name)
            if bindings.get(pattern, name) == name:
                yield bindings | {pattern: name}
            return
        operator, *operands = pattern
        if (node := self.producers.get(self._skip_copies(name))) is None or node.op_type != operator:
            return
        if operator == "ReduceMean":
            attributes = read_attributes(node)
            axes = self._get_values(node.input[1]) if node.input[1:] else attributes.get("axes")
            if not axes or not attributes.get("keepdims", 1) or bindings.get("axes", axes) != axes:
                return
            bindings = bindings | {"axes": axes}
        for inputs in (node.input, node.input[::-1]) if operator in ("Add", "Mul") else (node.input,):
            for partial in self._match(operands[0], inputs[0], bindings):
                yield from self._match(operands[1], inputs[1], partial) if operands[1:] else [partial]

    def _skip_copies(self, name: str) -> str:
        return self.originals.get(name, name)

    def _get_values(self, name: str) -> list[Any]:
        """Return the elements of a stored constant, or none for a computed tensor."""
        tensor = self.constants.get(self._skip_copies(name))
        return [] if tensor is None else list(numpy_helper.to_array(tensor).ravel().tolist())
