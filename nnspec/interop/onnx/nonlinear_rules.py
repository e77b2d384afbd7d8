"""The import of activations and of the other nonlinear operators that act element by element."""

from functools import partial, reduce
from math import pi, prod, sqrt
from typing import Any

import numpy as np
import onnx
from onnx import helper

from nnspec.interop.onnx.affine_tensor import AffineTensor, concatenate_tensors
from nnspec.interop.onnx.folding import NO_EQUIVALENT, UnsupportedNodeError
from nnspec.interop.onnx.mapping import ONNX_ACTIVATIONS
from nnspec.interop.onnx.nodes import Attributes
from nnspec.interop.onnx.patterns import Placeholder, fuse_gated_activation, is_activation_of
from nnspec.ir.ops.nonlinear import ACTIVATIONS, LeakyRelu, Maximum, Minimum, Multiply, Softmax
from nnspec.verification.bounds.boxes import FloatArray

ACTIVATION_NAMES = {operator: name for name, operator in ONNX_ACTIVATIONS.items()} | {"Swish": "silu"}
"""By ONNX operator. `Swish` is only imported, since it is newer than the opset of an export."""
MIN_SOFTPLUS_THRESHOLD = 20
"""Above this, `softplus(z)` equals `z` in float32."""
SOFTPLUS_THRESHOLD_ROUNDOFF = 2.0**-37
"""With this unit roundoff, the error of `softplus` covers its distance from `z` above the threshold."""
POWERS = (1, 2, 3)
"""The exponents of `Pow` that become products."""
GELU_CUBIC_FACTOR = 0.044715
FLOAT32_MAX = float(np.finfo(np.float32).max)


def import_nonlinear_operator(
    operator: str, operands: list[Any], attributes: Attributes, opset: int
) -> AffineTensor:
    match operator, operands:
        case "Mul", [AffineTensor() as x, AffineTensor() as y]:
            return fuse_gated_activation(x, y) or x.apply_elementwise_op(Multiply(), y)
        case "Pow", [AffineTensor() as x, np.ndarray() as exponent] if (
            exponent.size == 1 and exponent in POWERS
        ):
            powers = [x] * int(exponent.item())
            return reduce(lambda result, factor: result.apply_elementwise_op(Multiply(), factor), powers)
        case "Min" | "Max", _:
            first, *others = sorted(operands, key=lambda operand: isinstance(operand, np.ndarray))
            result: AffineTensor = reduce(partial(_apply_extremum, operator), others, first)
            return result
        case "Clip", [AffineTensor() as x, *limits]:  # The limits are attributes before opset 11.
            lower, upper, *_ = *limits, None, None
            return _clip_tensor(x, attributes.get("min", lower), attributes.get("max", upper))
        case "Abs", [AffineTensor() as x]:
            x = x.materialize_tensor()
            return x.apply_elementwise_op(Maximum(), -x)
        case "HardSigmoid", [AffineTensor() as x]:
            line = x.multiply_constant(attributes["alpha"]).add_constant(attributes["beta"])
            return _clip_tensor(line, 0.0, 1.0)
        case "HardSwish", [AffineTensor() as x]:
            x = x.materialize_tensor()
            return x.apply_elementwise_op(
                Multiply(), _clip_tensor(x.multiply_constant(1 / 6).add_constant(0.5), 0.0, 1.0)
            )
        case "Elu" | "Selu", [AffineTensor() as x] if attributes != {"alpha": 1}:
            x = x.materialize_tensor()
            negative = _clip_tensor(x, None, 0.0).apply_elementwise_op(ACTIVATIONS["elu"])
            total = _clip_tensor(x, 0.0, None).add_tensor(negative.multiply_constant(attributes["alpha"]))
            return total.multiply_constant(attributes.get("gamma", 1.0))
        case "Mish", [AffineTensor() as x]:
            x = x.materialize_tensor()
            gate = x.apply_elementwise_op(ACTIVATIONS["softplus"]).apply_elementwise_op(ACTIVATIONS["tanh"])
            return x.apply_elementwise_op(Multiply(), gate)
        case "Gelu", [AffineTensor() as x] if attributes.get("approximate") == b"tanh":
            return _approximate_gelu(x.materialize_tensor())
        case "LeakyRelu", [AffineTensor() as x]:
            return _apply_leaky_relu(x, np.array(attributes["alpha"]))
        case "PRelu", [AffineTensor() as x, np.ndarray() as slope]:
            return _apply_leaky_relu(x, slope.astype(float))
        case "Softmax" | "LogSoftmax", [AffineTensor() as x]:
            # Before opset 13, these flatten all the axes from `axis` on.
            count = (
                x.shape[attributes.get("axis", -1)]
                if opset >= 13
                else prod(x.shape[attributes.get("axis", 1) :])
            )
            if count != x.size:
                raise UnsupportedNodeError(f"it normalizes only a part of a tensor of shape {list(x.shape)}")
            name = x.builder.add_op(
                Softmax() if operator == "Softmax" else Placeholder(operator), x.materialize_node()
            )
            return AffineTensor.from_node(x.builder, name, x.shape)
        case "Erf", [AffineTensor() as x]:
            return x.apply_activation(Placeholder(operator))
        # PyTorch writes softplus as `where(z > 20, z, softplus(z))`.
        case "Greater", [AffineTensor() as x, np.ndarray() as limit] if limit.min() >= MIN_SOFTPLUS_THRESHOLD:
            return x.apply_activation(Placeholder(operator))
        case "Where", [AffineTensor() as condition, AffineTensor() as x, AffineTensor() as softplus]:
            is_thresholded = is_activation_of(condition, Placeholder("Greater"), x)
            if is_thresholded and is_activation_of(softplus, ACTIVATIONS["softplus"], x):
                return softplus
        # A condition is a tensor of 0 and 1. nnspec exports `step` as `where(z < 0, 0, 1)`.
        case "Less" | "GreaterOrEqual", [AffineTensor() as x, np.ndarray() as limit]:
            step = x.add_constant(-limit).apply_activation(ACTIVATIONS["step"])
            return (-step).add_constant(1.0).remove_roundings() if operator == "Less" else step
        case "Where", [AffineTensor() as condition, np.ndarray() as if_true, np.ndarray() as if_false]:
            return _choose_constant(condition, if_true, if_false)
        case "Where", [np.ndarray() as condition, *branches]:
            shape = np.broadcast_shapes(*(operand.shape for operand in operands))
            rows = [
                branch.broadcast_to(shape)
                if isinstance(branch, AffineTensor)
                else np.broadcast_to(branch, shape)
                for branch in branches
            ]
            positions = np.arange(prod(shape)).reshape(shape) + prod(shape) * ~condition
            return concatenate_tensors([row.reshape(-1) for row in rows], 0).gather_elements(positions)
        case _, [AffineTensor() as x] if operator in ACTIVATION_NAMES:
            if any(value != _get_default(operator, name) for name, value in attributes.items()):
                raise UnsupportedNodeError(f"no activation matches its attributes {attributes}")
            return x.apply_activation(ACTIVATIONS[ACTIVATION_NAMES[operator]])
    raise UnsupportedNodeError(NO_EQUIVALENT)


def _get_default(operator: str, attribute: str) -> Any:
    return helper.get_attribute_value(onnx.defs.get_schema(operator).attributes[attribute].default_value)


def _approximate_gelu(x: AffineTensor) -> AffineTensor:
    """Return `x * (1 + tanh(sqrt(2 / pi) * (x + GELU_CUBIC_FACTOR * x**3))) / 2`."""
    cube = x.apply_elementwise_op(Multiply(), x).apply_elementwise_op(Multiply(), x)
    argument = x.add_tensor(cube.multiply_constant(GELU_CUBIC_FACTOR)).multiply_constant(sqrt(2 / pi))
    gate = argument.apply_elementwise_op(ACTIVATIONS["tanh"]).add_constant(1.0).multiply_constant(0.5)
    return x.apply_elementwise_op(Multiply(), gate)


def _choose_constant(condition: AffineTensor, if_true: FloatArray, if_false: FloatArray) -> AffineTensor:
    if if_true.dtype.kind != "f":
        raise UnsupportedNodeError(f"expected float branches, got {if_true.dtype}")
    difference = if_true.astype(float) - if_false
    choice = condition.multiply_constant(difference).add_constant(if_false)
    is_exact = ((if_false + difference == if_true) & (if_true - difference == if_false)).all()
    return choice.remove_roundings() if is_exact else choice


def _clip_tensor(x: AffineTensor, lower: Any, upper: Any) -> AffineTensor:
    for operator, limit in ("Max", lower), ("Min", upper):
        if limit is not None:
            x = _apply_extremum(operator, x, limit)
    return x


def _apply_extremum(operator: str, x: AffineTensor, other: AffineTensor | FloatArray | float) -> AffineTensor:
    """Apply `Min` or `Max`. As `c + relu(x - c)`, it would round `x` to the precision of a large `c`."""
    op = Maximum() if operator == "Max" else Minimum()
    if isinstance(other, AffineTensor):
        return x.apply_elementwise_op(op, other)
    limit = np.asarray(other, float)
    x = x.broadcast_to(np.broadcast_shapes(x.shape, limit.shape))
    if ((-limit if operator == "Max" else limit) >= FLOAT32_MAX).all():
        return x
    if operator == "Max" and not limit.any():
        return x.apply_activation(ACTIVATIONS["relu"])
    x = x.materialize_tensor()
    return x.apply_elementwise_op(
        op, x.multiply_constant(0.0).add_constant(limit.clip(-FLOAT32_MAX, FLOAT32_MAX))
    )


def _apply_leaky_relu(x: AffineTensor, slope: FloatArray) -> AffineTensor:
    if slope.size == 1 and 0 <= slope.item() <= 1:
        return x.apply_activation(LeakyRelu(slope.item()))
    x = x.materialize_tensor()
    positive, negative = (side.apply_elementwise_op(ACTIVATIONS["relu"]) for side in (x, -x))
    return positive.add_tensor(negative.multiply_constant(-slope))
