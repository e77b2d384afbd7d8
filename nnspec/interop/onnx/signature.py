"""Which of an ONNX model's inputs and outputs make up the network, and which nodes compute them."""

from typing import Any, NamedTuple

import onnx
from onnx import helper, numpy_helper

from nnspec.errors import Location, NnspecError
from nnspec.interop.onnx.nodes import find_required_nodes

FLOAT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT16)
SPATIAL_OPERATORS = ("Conv", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")


class OnnxInput(NamedTuple):
    name: str
    shape: tuple[int, ...]
    """With 1 for each symbolic dimension."""
    dtype: Any


def read_inputs(graph: onnx.GraphProto, location: Location) -> list[OnnxInput]:
    """Return the inputs, which must be floats. Several must share their first axis, the batch axis."""
    constants = {tensor.name for tensor in graph.initializer}
    types = {info.name: info.type.tensor_type for info in graph.input if info.name not in constants}
    batch_sizes = {tuple(max(axis.dim_value, 1) for axis in type_.shape.dim[:1]) for type_ in types.values()}
    if len(batch_sizes) != 1 or any(type_.elem_type not in FLOAT_TYPES for type_ in types.values()):
        message = f"expected float inputs with one batch size, got inputs {list(types)}"
        hint = "Export it with numeric inputs, and with every constant inside the file."
        raise NnspecError(message, hint, location)
    is_spatial = any(node.op_type in SPATIAL_OPERATORS for node in graph.node)
    for name, type_ in types.items():
        if is_spatial and any(axis.dim_value < 1 for axis in type_.shape.dim[1:]):
            message = f"the input {name!r} has a dynamic axis other than the batch axis"
            raise NnspecError(message, "Export it with a fixed image size.", location)
    return [
        OnnxInput(
            name,
            tuple(max(axis.dim_value, 1) for axis in type_.shape.dim),
            helper.tensor_dtype_to_np_dtype(type_.elem_type),
        )
        for name, type_ in types.items()
    ]


def has_dynamic_batch(graph: onnx.GraphProto, inputs: list[OnnxInput]) -> bool:
    """Return whether the first axis of each of `inputs` has a symbolic length."""
    axes = {info.name: info.type.tensor_type.shape.dim for info in graph.input}
    return all(axes[name] and axes[name][0].dim_value < 1 for name, _, _ in inputs)


def find_numeric_outputs(graph: onnx.GraphProto) -> list[str]:
    """Return the outputs' names, without predicted labels, and with the tensor that a `ZipMap` holds."""
    zipped = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "ZipMap"}
    return [
        zipped.get(info.name, info.name)
        for info in graph.output
        if (info.name in zipped or info.type.tensor_type.elem_type in FLOAT_TYPES)
        and not any(node.op_type == "ArgMax" for node in find_required_nodes(graph.node, [info.name]))
    ]


def find_class_labels(graph: onnx.GraphProto) -> list[Any]:
    """Return the labels that a classifier lists, or looks up by its `ArgMax` or by a comparison."""
    tables = {tensor.name: tensor for tensor in graph.initializer}
    indices = {node.output[0] for node in graph.node if node.op_type in ("ArgMax", "GreaterOrEqual")}
    for node in graph.node:
        if node.op_type == "Cast" and node.input[0] in indices:
            indices.add(node.output[0])
        if node.op_type == "LinearClassifier":
            attributes = {attribute.name: attribute for attribute in node.attribute}
            if "classlabels_ints" in attributes:
                return list(attributes["classlabels_ints"].ints)
            return [label.decode() for label in attributes["classlabels_strings"].strings]
        is_lookup = node.op_type in ("ArrayFeatureExtractor", "Gather") and node.input[0] in tables
        if is_lookup and node.input[1] in indices:
            return list(numpy_helper.to_array(tables[node.input[0]]).ravel().tolist())
    return []
