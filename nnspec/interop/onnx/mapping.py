"""The ONNX equivalent of each operator of the graph IR."""

from functools import reduce

import numpy as np

from nnspec.interop.onnx.builder import OnnxBuilder
from nnspec.ir.arrays import Array, Params
from nnspec.ir.graph import Op
from nnspec.ir.ops import encoding, linear, nonlinear, spatial

ONNX_ACTIVATIONS = {
    "elu": "Elu",
    "gelu": "Gelu",
    "linear": "Identity",
    "relu": "Relu",
    "sigmoid": "Sigmoid",
    "softplus": "Softplus",
    "tanh": "Tanh",
}
"""The activations that equal one ONNX operator with its default attributes, for export and for import."""

_UNARY_OPERATORS: dict[Op, str] = {
    nonlinear.ACTIVATIONS[name]: operator for name, operator in ONNX_ACTIVATIONS.items()
}


def export_op(builder: OnnxBuilder, op: Op, params: Params, *inputs: str) -> str:
    """Add the ONNX nodes that compute `op` on `inputs` `[rows, width]`, and return the result."""
    x, arrays = inputs[0], [np.asarray(params[name]) for name in op.parameter_names]
    zero, one = np.float32(0), np.float32(1)
    if isinstance(op, encoding.ColumnOp):
        x = builder.gather_columns(x, arrays.pop(0))
    match op, arrays:
        case linear.Dense(), [weights, bias]:
            return builder("Gemm", x, weights, bias)
        case linear.Rescale(), [scale, offset]:
            return builder("Add", builder("Mul", x, scale), offset)
        case linear.Add(), _:
            return reduce(lambda total, term: builder("Add", total, term), inputs)
        case linear.Concat(), _:
            return builder.concat_columns(list(inputs))
        case linear.Slice(start, stop), _:
            return builder.gather_columns(x, range(start, stop))
        case linear.Gather(), [indices]:
            if (indices < 0).any():  # The index -1 reads this column of zeros.
                x = builder("Pad", x, np.array([0, 0, 0, 1], np.int64))
            return builder.gather_columns(x, indices)
        case spatial.SpatialOp(), _:
            return _export_spatial_op(builder, op, params, x)
        case _ if op in _UNARY_OPERATORS:
            return builder(_UNARY_OPERATORS[op], x)
        case _ if op == nonlinear.ACTIVATIONS["silu"]:
            return builder("Mul", x, builder("Sigmoid", x))
        case nonlinear.EXP, _:
            limit = np.float32(nonlinear.EXP_LIMIT)
            return builder("Exp", builder("Clip", x, -limit, limit))
        case nonlinear.LeakyRelu(negative_slope), _:
            return builder("LeakyRelu", x, alpha=negative_slope)
        case nonlinear.Step(negative_value), _:
            return builder("Where", builder("Less", x, zero), np.float32(negative_value), one)
        case nonlinear.Softmax(), _:
            return builder("Softmax", x)
        case nonlinear.Minimum() | nonlinear.Maximum(), _:
            return builder("Min" if isinstance(op, nonlinear.Minimum) else "Max", *inputs)
        case nonlinear.Multiply(), _:
            return builder("Mul", *inputs)
        case nonlinear.LayerNorm(epsilon=epsilon), [scale, offset]:
            runs = builder("Reshape", x, np.array([-1, len(scale)], np.int64))
            normalized = builder("LayerNormalization", runs, scale, offset, epsilon=epsilon)
            return builder("Reshape", normalized, builder("Shape", x), allowzero=1)
        case encoding.Impute(), [fill]:
            return builder("Where", builder("IsNaN", x), fill, x)
        case encoding.Standardize(), [shift, gain]:
            return builder("Mul", builder("Sub", x, shift), gain)
        case encoding.PiecewiseLinear(), [starts, slopes]:
            return builder("Clip", builder("Mul", builder("Sub", x, starts), slopes), zero, one)
        case encoding.Periodic(), [shift]:
            return _export_periodic(builder, op, shift, x)
        case encoding.MissingIndicator(), _:
            return builder.add_cast(builder("IsNaN", x), np.float32)
        case encoding.OneHot(), [codes, unknown_codes, priors]:
            one_hot = builder.add_cast(builder("Equal", x, codes.astype(np.int64)), np.float32)
            return builder(
                "Where", builder("LessOrEqual", x, unknown_codes.astype(np.int64)), priors, one_hot
            )
        case encoding.CategoryEmbedding(_, column, first_code), [table]:
            return builder(
                "Gather", table, builder("Sub", builder.gather_columns(x, column), np.int64(first_code))
            )
    raise TypeError(f"the operator {op} has no ONNX mapping")


def _export_periodic(builder: OnnxBuilder, op: encoding.Periodic, shift: Array, x: str) -> str:
    period, half_period = np.float32(op.period), np.float32(op.period / 2)
    remainder = builder("Mod", builder.gather_columns(x, [op.column]), period, fmod=1)
    phase = builder("Mod", builder("Add", remainder, shift), period, fmod=1)
    distance = builder("Abs", builder("Sub", phase, op.centers.astype(np.float32)))
    distance_to_antipode = builder("Abs", builder("Sub", distance, half_period))
    height = builder("Sub", distance_to_antipode, np.float32(op.period / 2 - op.radius))
    return builder("Clip", builder("Mul", height, np.float32(op.slope)), np.float32(0), np.float32(1))


def _export_spatial_op(builder: OnnxBuilder, op: spatial.SpatialOp, params: Params, x: str) -> str:
    """Add a convolution or a pooling, between transpositions to and from ONNX's channels-first layout."""
    images = builder(
        "Transpose", builder("Reshape", x, np.array([-1, *op.shape], np.int64)), perm=[0, 3, 1, 2]
    )
    (top, bottom), (left, right) = op.window.padding
    window = {
        "kernel_shape": op.window.size,
        "strides": op.window.strides,
        "pads": [top, left, bottom, right],
        "dilations": op.window.dilation,
    }
    match op:
        case spatial.Conv2d():
            weights, bias = np.transpose(params[op.weights], (3, 2, 0, 1)), params[op.bias]
            images = builder("Conv", images, weights, bias, group=op.groups, **window)
        case spatial.AveragePool():
            images = builder("AveragePool", images, count_include_pad=int(op.counts_padding), **window)
        case spatial.MaxPool():
            images = builder("MaxPool", images, **window)
        case _:
            raise TypeError(f"the operator {op} has no ONNX mapping")
    flat_shape = np.array([-1, op.get_output_shape(params).size], np.int64)
    return builder("Reshape", builder("Transpose", images, perm=[0, 2, 3, 1]), flat_shape)
