"""Rounding analysis of the ONNX operators whose operands are all constants.

A stored constant is exact. A computed one, such as `Sqrt(2)` or batch norm's `scale / Sqrt(variance)`, has
one value in real arithmetic and another in a runtime. It is evaluated in float64, with a bound on its error.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from nnspec.interop.onnx.affine_tensor import AffineTensor
from nnspec.interop.onnx.folding import ImportBuilder, UnsupportedNodeError
from nnspec.interop.onnx.nodes import Attributes, read_attributes
from nnspec.interop.onnx.runtime import evaluate_node
from nnspec.interop.onnx.spatial_rules import import_pooling
from nnspec.ir.graph import Input, TensorType
from nnspec.ir.ops.nonlinear import ACTIVATIONS
from nnspec.verification.bounds.backward import INPUT
from nnspec.verification.bounds.boxes import FloatArray
from nnspec.verification.bounds.relaxations import LIBRARY_ULPS
from nnspec.verification.bounds.rounding import OVERFLOW_LIMIT, SMALLEST_NORMAL

MOVEMENT_OPERATORS = frozenset(
    {"Flatten", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Gather", "Pad"}
    | {"Expand", "Tile", "DepthToSpace", "SpaceToDepth", "ArrayFeatureExtractor"}
)
"""Operators that only move the elements of their first input."""

SELECTION_OPERATORS = MOVEMENT_OPERATORS | {"Identity", "Concat", "Where", "Neg", "Abs", "Relu", "Min", "Max"}
"""Operators whose every result is an element of an operand, its negative, or a stored constant."""

EXACT_OPERATORS = (
    SELECTION_OPERATORS
    | {"Constant", "ConstantOfShape", "EyeLike", "OneHot", "Trilu", "Dropout", "GatherElements", "GatherND"}
    | {"Clip", "ReduceMin", "ReduceMax", "ArgMin", "ArgMax", "Floor", "Ceil", "Round", "Sign", "NonZero"}
    | {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf", "Cast"}
)
"""Operators whose results on exact operands are the same in every precision."""

SUM_OPERATORS = frozenset({"Add", "Sub", "Mul", "Sum", "Mean", "MatMul", "ReduceSum", "ReduceMean"})
"""Operators that sum products of their operands."""

MAGNITUDE_OPERATORS = {"Sub": "Add", "Min": "Max", "Neg": "Identity"}
"""What computes an operator's magnitudes from those of its operands, if the operator itself does not."""

FIXED_POINT_STEP, FIXED_POINT_LIMIT = 2.0**-8, 2.0**16
"""A format of 24 bits. Shapes and their usual scale factors fit it."""


class RoundedConstant(NamedTuple):
    """In any precision, its evaluation is off the real value by at most `γ(rounding_count) * magnitude`."""

    value: FloatArray
    magnitude: FloatArray
    rounding_count: float
    dtype: Any
    """Its type in the file."""

    @classmethod
    def from_exact(cls, array: FloatArray) -> RoundedConstant:
        value = array.astype(float)
        return cls(value, np.asarray(abs(value) + SMALLEST_NORMAL * (value != 0)), 0, array.dtype)

    @property
    def relative_rounding_counts(self) -> FloatArray:
        """For each element, a number of roundings that covers its relative error and its reciprocal's."""
        with np.errstate(all="ignore"):
            condition_numbers = np.where(self.magnitude > 0, self.magnitude / abs(self.value), 0)
            return np.nan_to_num(2 * self.rounding_count * condition_numbers, posinf=np.inf)


def round_constant(operand: Any) -> Any:
    """Return a `RoundedConstant` as an array of its type in the file, and any other operand as it is."""
    return operand.value.astype(operand.dtype) if isinstance(operand, RoundedConstant) else operand


def select_fields(operands: Sequence[Any], field: str) -> list[Any]:
    """Return `operands`, with each `RoundedConstant` replaced by its `field`."""
    return [getattr(x, field) if isinstance(x, RoundedConstant) else x for x in operands]


def bound_results(
    node: onnx.NodeProto, operands: Sequence[Any], results: list[Any], opsets: Mapping[str, int]
) -> list[Any] | None:
    """Return onnxruntime's `results` of `node`, with each inexact one replaced by a `RoundedConstant`.

    Returns:
        `None` if no rule bounds their error.
    """
    has_exact_operands = not any(isinstance(operand, RoundedConstant) for operand in operands)
    if node.op_type in ("Shape", "Size") or (has_exact_operands and _is_exact(node, operands, results)):
        return results
    if not all(map(_is_float_array, results)):
        return None
    constants = [RoundedConstant.from_exact(x) if _is_float_array(x) else x for x in operands]
    # onnxruntime lacks some float64 kernels.
    with np.errstate(all="ignore"), suppress(UnsupportedNodeError):
        rounded = _apply_rule(node, constants, results[0].dtype, opsets)
        if rounded and all((x.magnitude < OVERFLOW_LIMIT).all() for x in rounded):
            return rounded
    return None


def _is_float_array(operand: Any) -> bool:
    return isinstance(operand, np.ndarray) and operand.dtype.kind == "f"


def _is_exact(node: onnx.NodeProto, operands: Sequence[Any], results: list[Any]) -> bool:
    """Return whether `results` are those of real arithmetic on the exact `operands`."""
    arrays = [*operands, *results]
    if all(array is None or np.asarray(array).dtype.kind in "biu" for array in arrays):
        return not any(attribute.HasField("g") for attribute in node.attribute)  # A subgraph may have floats.
    if node.op_type in ("Mul", "Div") and (operands[1] == 1).all():  # PyTorch's softplus has this factor.
        return True
    if node.op_type in ("Add", "Sub", "Mul", "Div") and all(map(_is_fixed_point, arrays)):
        left, right, result = (array.astype(float) for array in arrays)  # Their products are exact.
        is_equal = {
            "Add": left + right == result,
            "Sub": left - right == result,
            "Mul": left * right == result,
            "Div": left == result * right,
        }
        return bool(is_equal[node.op_type].all())
    return node.op_type in EXACT_OPERATORS


def _is_fixed_point(array: FloatArray) -> bool:
    return bool((abs(array.astype(float)) < FIXED_POINT_LIMIT).all() and not (array % FIXED_POINT_STEP).any())


def _apply_rule(
    node: onnx.NodeProto, operands: list[Any], dtype: Any, opsets: Mapping[str, int]
) -> list[RoundedConstant] | None:
    def apply_sum(operator: str, *terms: Any, **options: Any) -> RoundedConstant:
        return _evaluate_sum(helper.make_node(operator, [], [""], **options), terms, dtype, opsets)[0]

    attributes = read_attributes(node)
    match node.op_type, operands:
        case operator, _ if operator in SELECTION_OPERATORS | SUM_OPERATORS:
            return _evaluate_sum(node, operands, dtype, opsets)
        # A narrower type rounds again, and float16 has rounded by more than a float32 network is allowed.
        case "Cast", [x] if np.can_cast(x.dtype, dtype) and x.dtype != np.float16:
            return [x._replace(dtype=dtype)]
        case "AveragePool", [x]:  # Keras pools a mask of the padding.
            value, magnitude = (_average_windows(array, attributes) for array in (x.value, x.magnitude))
            count = x.rounding_count + prod(attributes["kernel_shape"]) + 1
            return [_create_result(value, magnitude, count, dtype)]
        case "Clip", [x, *limits] if not attributes:
            for operator, limit in zip(("Max", "Min"), limits, strict=False):
                x = x if limit is None else apply_sum(operator, x, limit)
            return [x]
        case "Div", [numerator, divisor]:
            return [apply_sum("Mul", numerator, _raise_to_power(divisor, -1))]
        case "Reciprocal", [x]:
            return [_raise_to_power(x, -1)]
        case "Sqrt", [x]:
            return [_raise_to_power(x, 0.5)]
        case "Pow", [x, RoundedConstant(exponent, _, 0) | (np.ndarray() as exponent)]:
            return [_raise_to_power(x, exponent, LIBRARY_ULPS)]
        case "ReduceL2", [x, *axes]:
            # `ReduceMean` takes its `axes` in the same form in every opset, and `ReduceSum` does not.
            mean = apply_sum("ReduceMean", apply_sum("Mul", x, x), *axes, **attributes)
            count = RoundedConstant.from_exact(np.array(x.value.size / mean.value.size))
            return [_raise_to_power(apply_sum("Mul", mean, count), 0.5)]
        case "Exp", [x]:  # The argument's absolute error becomes a relative one.
            value, count = np.exp(x.value), x.rounding_count * (1 + 2 * x.magnitude.max(initial=0))
            return [_create_result(value, value + SMALLEST_NORMAL, count + LIBRARY_ULPS, dtype)]
        case "Sigmoid" | "Softplus" | "Tanh", [x]:  # Their slopes are at most 1, and their errors absolute.
            value = ACTIVATIONS[node.op_type.lower()].compute_value(x.value)
            return [_create_result(value, 1 + x.magnitude, x.rounding_count + LIBRARY_ULPS, dtype)]
    return None


def _create_result(value: Any, magnitude: Any, rounding_count: float, dtype: Any) -> RoundedConstant:
    """Return the result of an operation that rounds. It may underflow."""
    magnitude = magnitude + SMALLEST_NORMAL * (magnitude > 0)
    return RoundedConstant(np.asarray(value), np.asarray(magnitude), rounding_count, dtype)


def _evaluate_sum(
    node: onnx.NodeProto, operands: Sequence[Any], dtype: Any, opsets: Mapping[str, int]
) -> list[RoundedConstant]:
    """Run a selection or a sum of products on the operands' values, and then on their magnitudes."""
    magnitude_node = helper.make_node(MAGNITUDE_OPERATORS.get(node.op_type, node.op_type), [], node.output)
    magnitude_node.domain = node.domain
    magnitude_node.attribute.extend(node.attribute)
    values, magnitudes = (
        evaluate_node(variant, select_fields(operands, field), opsets)
        for variant, field in ((node, "value"), (magnitude_node, "magnitude"))
    )
    count = sum(operand.rounding_count for operand in operands if isinstance(operand, RoundedConstant))
    if node.op_type == "MatMul":
        count += operands[0].value.shape[-1]
    elif node.op_type.startswith("Reduce"):
        count += operands[0].value.size // max(values[0].size, 1) + 1
    elif node.op_type in SUM_OPERATORS:
        count += len(operands) + (1 if node.op_type == "Mean" else -1)
    pairs = zip(values, magnitudes, strict=True)
    return [_create_result(value, abs(magnitude), count, dtype) for value, magnitude in pairs]


def _average_windows(array: FloatArray, attributes: Attributes) -> FloatArray:
    """Return the `AveragePool` of `array`, for which onnxruntime has no float64 kernel."""
    builder = ImportBuilder()
    builder.add_node(INPUT, Input(TensorType(array.size)))
    pooled = import_pooling("AveragePool", AffineTensor.from_node(builder, INPUT, array.shape), attributes)
    graph, params = builder.build_graph(pooled.materialize_node())
    return np.reshape(graph.evaluate(params, {INPUT: array.reshape(1, -1)})[graph.output.name], pooled.shape)


def _raise_to_power(base: RoundedConstant, exponent: Any, own_count: int = 1) -> RoundedConstant:
    """The power multiplies the relative error of `base` by `exponent`, and adds `own_count` roundings."""
    value = base.value**exponent
    count = base.relative_rounding_counts.max(initial=0) * np.abs(exponent).max(initial=1) + own_count
    return _create_result(value, abs(value) + SMALLEST_NORMAL * (base.magnitude > 0), count, base.dtype)
