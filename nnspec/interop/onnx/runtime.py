"""Runs ONNX models and single nodes with onnxruntime."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from nnspec.interop.onnx.folding import (
    MAX_BATCH_TENSOR_SIZE,
    MAX_TENSOR_SIZE,
    NetworkTooLargeError,
    UnsupportedNodeError,
    validate_size,
)

EXPANDING_OPERATORS = ("ConstantOfShape", "Expand", "Pad", "Range", "Resize", "Tile")


def create_session(model: onnx.ModelProto) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    # A fallback would repeat the same attempt, and print to standard output.
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
    )


def evaluate_node(
    node: onnx.NodeProto, operands: Sequence[Any], opsets: Mapping[str, int], batch_size: int = 1
) -> list[Any]:
    """Return the results of `node` on the constant `operands`, in which `None` is an omitted input.

    `batch_size` scales the limit on the size of a result.
    """
    if node.op_type == "Constant" and node.attribute[0].name == "value":
        return [numpy_helper.to_array(node.attribute[0].t)]
    names = ["" if operand is None else f"input{index}" for index, operand in enumerate(operands)]
    feed = {
        name: np.asarray(operand, order="C") for name, operand in zip(names, operands, strict=True) if name
    }
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feed.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(f"output{index}") for index in range(len(node.output))]
    renamed = helper.make_node(node.op_type, names, [info.name for info in outputs], domain=node.domain)
    renamed.attribute.extend(node.attribute)
    model = helper.make_model_gen_version(
        helper.make_graph([renamed], "node", inputs, outputs),
        opset_imports=[helper.make_opsetid(node.domain, opsets[node.domain])],
    )
    try:
        _validate_output_sizes(
            renamed, inputs, feed, model, min(batch_size * MAX_TENSOR_SIZE, MAX_BATCH_TENSOR_SIZE)
        )
        return list(create_session(model).run(None, feed))
    except NetworkTooLargeError:
        raise
    except Exception as error:  # onnxruntime's errors have no narrower base class.
        raise UnsupportedNodeError(f"onnxruntime cannot run it: {error}") from error


def _validate_output_sizes(
    node: onnx.NodeProto,
    inputs: list[onnx.ValueInfoProto],
    feed: Mapping[str, Any],
    model: onnx.ModelProto,
    max_size: int,
) -> None:
    """Reject a result that a small operand, such as a shape, makes too large, before it is allocated."""
    if node.op_type not in EXPANDING_OPERATORS:
        return
    schema = onnx.defs.get_schema(node.op_type, model.opset_import[0].version)
    types = {info.name: info.type for info in inputs}
    data = {name: numpy_helper.from_array(array) for name, array in feed.items() if array.ndim <= 1}
    for result in onnx.shape_inference.infer_node_outputs(schema, node, types, data).values():
        size = prod(axis.dim_value for axis in result.tensor_type.shape.dim)
        validate_size(size, max(max_size, *(2 * array.size for array in feed.values())))
