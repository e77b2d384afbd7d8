"""The import rule of each ONNX operator, on operands that are affine tensors or constant arrays."""

from collections.abc import Mapping
from functools import cache, reduce
from math import inf
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

from nnspec.interop.onnx.affine_tensor import AffineTensor, concatenate_tensors
from nnspec.interop.onnx.batch import SHAPE_OPERATORS, TENSOR_MOVEMENT_OPERATORS, Batch
from nnspec.interop.onnx.constants import (
    RoundedConstant,
    bound_results,
    round_constant,
    select_fields,
)
from nnspec.interop.onnx.folding import UnsupportedNodeError, validate_size
from nnspec.interop.onnx.ml_rules import import_ml_operator
from nnspec.interop.onnx.nodes import Attributes, read_attributes
from nnspec.interop.onnx.nonlinear_rules import import_nonlinear_operator
from nnspec.interop.onnx.normalization import NORMALIZATION, ROUNDING
from nnspec.interop.onnx.runtime import evaluate_node
from nnspec.interop.onnx.spatial_rules import (
    REDUCTIONS,
    import_convolution,
    import_layer_norm,
    import_normalization,
    import_pooling,
    import_reduction,
    import_transposed_convolution,
    read_reduced_axes,
)
from nnspec.interop.onnx.terms import add_roundings

ELEMENTWISE_CONSUMERS = frozenset(
    {"Add", "Sub", "Mul", "Div", "Sum", "Mean", "Min", "Max", "Clip", "PRelu", "Where"}
)
"""In these and in `Concat`, a constant's relative error is a relative error of the result's terms."""
LAYER_CONSUMERS = frozenset({"MatMul", "Gemm", "Conv", "ConvTranspose"})


class ImportContext(NamedTuple):
    opsets: Mapping[str, int]
    batch: Batch
    dtypes: set[Any]
    """Those of the inputs. float64 is added once a float64 constant has been an operand of a tensor."""
    nan_masks: Mapping[str, str]
    """By the result of each `IsNaN`, its operand."""
    unbounded_constants: list[str]
    """Collects a description of each computed constant whose rounding error has no bound."""

    @property
    def opset(self) -> int:
        """The version of the default domain."""
        return self.opsets.get("", 13)


def import_node(node: onnx.NodeProto, operands: list[Any], context: ImportContext) -> list[Any]:
    """Return the results of `node`."""
    operator, opset = node.op_type, context.opset
    attributes = _get_float_defaults(operator, node.domain) | read_attributes(node)
    if node.domain not in ("", "ai.onnx", "ai.onnx.ml"):
        raise UnsupportedNodeError(f"it belongs to the domain {node.domain}")
    # The mode of `Dropout` is the attribute `is_test` before opset 7, and its third input from opset 12.
    if operator == "Dropout" and (not attributes.get("is_test") if opset < 7 else any(operands[2:])):
        raise UnsupportedNodeError("it is in training mode, so its output is random")
    if operator == "BatchNormalization" and (attributes.get("training_mode") or any(node.output[1:])):
        raise UnsupportedNodeError("it is in training mode, so its output depends on the rest of the batch")
    if operator in SHAPE_OPERATORS and isinstance(operands[0], AffineTensor):
        # These need only the shape, since the graph reads finite numbers. A tensor that only a test reads
        # is not in the graph, where its overflow would be detected.
        if operator in ("IsNaN", "IsInf") and not operands[0].is_moderate_input:
            context.unbounded_constants.append(f"the result of {operator}")
        operands = [np.zeros(context.batch.get_shape(node.input[0], operands[0]), np.float32)]
    if not any(isinstance(operand, AffineTensor) for operand in operands):
        return _import_constant_node(node, operands, context)
    if any(isinstance(operand, RoundedConstant) for operand in operands):
        return _import_with_rounded_constants(node, operands, context)
    if operator in TENSOR_MOVEMENT_OPERATORS:
        return _move_elements(node, operands, attributes, context)
    if node.domain == "ai.onnx.ml":
        return import_ml_operator(operator, operands[0], attributes)
    if operator == "Where" and context.nan_masks.get(node.input[0]) == node.input[2]:
        _, fill_values, x = operands
        if isinstance(fill_values, np.ndarray):
            x.record_fill_values(fill_values)
    if operator == "Cast":
        return [_cast_tensor(operands[0], attributes["to"], context)]
    return [_apply_operator(operator, operands, attributes, opset)]


def _import_constant_node(node: onnx.NodeProto, operands: list[Any], context: ImportContext) -> list[Any]:
    results = evaluate_node(node, list(map(round_constant, operands)), context.opsets, context.batch.size)
    if bounded_results := bound_results(node, operands, results, context.opsets):
        return bounded_results
    context.unbounded_constants.append(f"the result of {node.op_type}")
    return results


def _import_with_rounded_constants(
    node: onnx.NodeProto, operands: list[Any], context: ImportContext
) -> list[Any]:
    """Apply `node` to the constants' real values, and count their relative errors as further roundings."""
    operator = node.op_type
    if operator in LAYER_CONSUMERS and not any(isinstance(bias, AffineTensor) for bias in operands[2:]):
        return [_import_layer_with_rounded_weights(node, operands, context)]
    counts = [x.relative_rounding_counts for x in operands if isinstance(x, RoundedConstant)]
    max_count = max(array.max(initial=0) for array in counts)
    if operator not in ELEMENTWISE_CONSUMERS | {"Concat"} or max_count == inf:
        context.unbounded_constants.append(f"an operand of {operator}")
        return import_node(node, list(map(round_constant, operands)), context)
    (result,) = import_node(node, select_fields(operands, "value"), context)
    return [result.add_roundings(max_count if operator == "Concat" else reduce(np.maximum, counts))]


def _import_layer_with_rounded_weights(
    node: onnx.NodeProto, operands: list[Any], context: ImportContext
) -> AffineTensor:
    """Return the layer of the constants' real values, with the terms of the layer of their magnitudes.

    A relative error would not do: some weight of a large `W + B @ A` nearly cancels.
    """
    rounding_count = max(x.rounding_count for x in operands if isinstance(x, RoundedConstant))
    (layer,) = import_node(node, select_fields(operands, "value"), context)
    (bound,) = import_node(node, select_fields(operands, "magnitude"), context)
    layer_terms = add_roundings(layer.builder.terms[bound.selection.source], rounding_count)
    layer_terms["is_merged"] = True
    layer.builder.terms[layer.selection.source] = layer_terms
    selection = layer.selection._replace(terms=bound.selection.terms)
    return AffineTensor(layer.builder, selection).add_roundings(rounding_count)


@cache
def _get_float_defaults(operator: str, domain: str) -> dict[str, Any]:
    """Return the defaults of the float attributes. They are float32, so a literal such as 0.2 differs."""
    domain = "" if domain == "ai.onnx" else domain
    if not onnx.defs.has(operator, domain):
        return {}
    attributes = onnx.defs.get_schema(operator, domain).attributes
    defaults = {name: attribute.default_value for name, attribute in attributes.items()}
    return {name: default.f for name, default in defaults.items() if default.HasField("f")}


def _cast_tensor(x: AffineTensor, target: int, context: ImportContext) -> AffineTensor:
    """A cast between the network's float types is the identity, apart from its rounding."""
    if target not in (TensorProto.FLOAT, TensorProto.DOUBLE) and not (
        np.dtype(np.float16) in context.dtypes and target == TensorProto.FLOAT16
    ):
        raise UnsupportedNodeError(f"it converts to {TensorProto.DataType.Name(target)}")
    return x.add_roundings(1) if target == TensorProto.FLOAT and np.dtype(float) in context.dtypes else x


def _move_elements(
    node: onnx.NodeProto, operands: list[Any], attributes: Attributes, context: ImportContext
) -> list[AffineTensor]:
    """Run `node` on the positions of its first input's elements."""
    if any(isinstance(operand, AffineTensor) for operand in operands[1:]):
        raise UnsupportedNodeError("only its first input may depend on the network's input")
    tensor, *constants = operands
    fill = 0.0
    match node.op_type:
        case "Pad":  # The fill is an attribute before opset 11.
            fill = attributes.get("value", 0.0)
            node = helper.make_node(
                "Pad",
                node.input,
                node.output,
                **{key: value for key, value in attributes.items() if key != "value"},
            )
            if constants[1:] and constants[1] is not None:
                fill, constants[1] = constants[1].item(), None
        case "Resize":
            if attributes.get("mode", b"nearest") != b"nearest" or attributes.get("extrapolation_value"):
                raise UnsupportedNodeError("only the mode `nearest` can be imported")

    def move_array(array: Any) -> list[Any]:
        return evaluate_node(node, [array, *constants], context.opsets, context.batch.size)

    results = []
    for moved in context.batch.move_positions(node, tensor, move_array):
        validate_size(moved.size)
        result = tensor.gather_elements(moved.astype(np.intp) - 1)
        results.append(result.add_constant(np.where(moved == 0, fill, 0)) if fill else result)
    return results


def _apply_operator(operator: str, operands: list[Any], attributes: Attributes, opset: int) -> AffineTensor:
    has_constant_arguments = not any(isinstance(operand, AffineTensor) for operand in operands[1:])
    match operator, operands:
        case "Add" | "Sum", _:
            return _sum_operands(operands)
        case "Mean", _:
            return _sum_operands(operands).multiply_constant(1 / len(operands))
        case "Sub", [left, right]:
            return _sum_operands([left, -right])
        case ("Mul", [AffineTensor() as x, np.ndarray() as factor]) | (
            "Mul",
            [np.ndarray() as factor, AffineTensor() as x],
        ):
            return x.multiply_constant(factor)
        case "Div", [AffineTensor() as x, np.ndarray() as divisor] if divisor.all():
            return x.multiply_constant(1 / divisor.astype(float))
        case "Neg", [AffineTensor() as x]:
            return -x
        case "Identity" | "Dropout", [AffineTensor() as x, *_]:
            return x
        case "MatMul", [left, right]:
            return _multiply_operands(left, right)
        case "Gemm", [left, right, *bias]:
            left = left.transpose() if attributes.get("transA") else left
            right = right.transpose() if attributes.get("transB") else right
            product = _multiply_operands(left, right).multiply_constant(attributes["alpha"])
            if not bias or bias[0] is None:
                return product
            beta, (addend,) = attributes["beta"], bias
            if isinstance(addend, AffineTensor):
                return product.add_tensor(addend.multiply_constant(beta))
            return product.add_constant(beta * addend.astype(float))
        case "Concat", _:
            return concatenate_tensors(operands, attributes["axis"])
        case "BatchNormalization", [AffineTensor() as x, *arrays] if has_constant_arguments:
            shape = (-1, *[1] * (len(x.shape) - 2))
            scale, offset, mean, variance = (array.astype(float).reshape(shape) for array in arrays)
            deviation = np.sqrt(variance + attributes["epsilon"])
            centered = x.add_constant(-mean).add_roundings(4)  # The factor takes four operations.
            return centered.multiply_constant(scale / deviation).add_constant(offset)
        case "LayerNormalization", [AffineTensor() as x, *arrays] if has_constant_arguments:
            return import_layer_norm(x, attributes, *arrays)
        case "InstanceNormalization", [AffineTensor() as x, *arrays] if has_constant_arguments:
            scale, offset = (array.reshape(-1, *[1] * (len(x.shape) - 2)) for array in arrays)
            normalized = import_normalization(x, range(2, len(x.shape)), attributes["epsilon"])
            return normalized.multiply_constant(scale).add_constant(offset).add_roundings(1)
        case _, [AffineTensor() as x, epsilon] if operator == NORMALIZATION:
            return import_normalization(x, attributes["axes"], epsilon.item())
        case _, [AffineTensor() as x] if operator == ROUNDING:
            return x.add_roundings(1)
        case "Conv", [AffineTensor() as x, *arrays] if has_constant_arguments:
            return import_convolution(x, attributes, *arrays)
        case "ConvTranspose", [AffineTensor() as x, *arrays] if has_constant_arguments:
            return import_transposed_convolution(x, attributes, *arrays)
        case "MaxPool" | "AveragePool", [AffineTensor() as x]:
            return import_pooling(operator, x, attributes)
        case "GlobalAveragePool" | "GlobalMaxPool", [AffineTensor() as x]:
            reduction = "ReduceMax" if operator == "GlobalMaxPool" else "ReduceMean"
            return import_reduction(reduction, x, range(2, len(x.shape)), keeps_axes=True)
        case _, [AffineTensor() as x, *rest] if operator in REDUCTIONS and has_constant_arguments:
            axes = read_reduced_axes(len(x.shape), attributes, *rest)
            return import_reduction(operator, x, axes, bool(attributes.get("keepdims", 1)))
    return import_nonlinear_operator(operator, operands, attributes, opset)


def _sum_operands(operands: list[Any]) -> AffineTensor:
    """Add the constants last. In the file's order, any operand may take part in every addition."""
    extra_count = max(len(operands) - 2, 0)
    tensors = [x.add_roundings(extra_count) for x in operands if isinstance(x, AffineTensor)]
    constants = [x for x in operands if not isinstance(x, AffineTensor)]
    total = reduce(AffineTensor.add_constant, constants, reduce(AffineTensor.add_tensor, tensors))
    return total.add_roundings(extra_count)


def _multiply_operands(left: Any, right: Any) -> AffineTensor:
    """Return the matrix product of a tensor and a constant, in either order."""
    match left, right:
        case AffineTensor() as x, np.ndarray() as weights:
            return x.multiply_matrix(weights)
        case np.ndarray() as weights, AffineTensor() as x if len(x.shape) == 1:
            return x.multiply_matrix(weights.T)
        case np.ndarray() as weights, AffineTensor() as x:
            product = x.move_elements(np.matrix_transpose).multiply_matrix(weights.T)
            return product.move_elements(np.matrix_transpose) if weights.ndim > 1 else product
    raise UnsupportedNodeError("exactly one of its two matrices must be a constant")
