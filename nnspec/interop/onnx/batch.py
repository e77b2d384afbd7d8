"""Proves from an ONNX graph that it computes each row of a batch alone, and every row alike.

An affine tensor holds one row, and the file's tensor holds all of them along its batch axis. That axis is
tracked through each operator. Comparing outputs would not do, since rows may interact in a narrow range.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import NDArray

from nnspec.interop.onnx.affine_tensor import AffineTensor
from nnspec.interop.onnx.constants import MOVEMENT_OPERATORS, RoundedConstant, select_fields
from nnspec.interop.onnx.folding import NO_EQUIVALENT, UnsupportedNodeError
from nnspec.interop.onnx.nodes import describe_node, read_attributes
from nnspec.interop.onnx.nonlinear_rules import ACTIVATION_NAMES
from nnspec.interop.onnx.normalization import NORMALIZATION, ROUNDING
from nnspec.interop.onnx.signature import OnnxInput
from nnspec.interop.onnx.spatial_rules import REDUCTIONS, read_reduced_axes

ELEMENTWISE_OPERATORS = frozenset(
    {"Add", "Sub", "Mul", "Div", "Sum", "Mean", "Neg", "Pow", "Min", "Max", "Clip", "Abs", "Where", "Cast"}
    | {"Less", "Greater", "GreaterOrEqual", "Identity", "Dropout", ROUNDING}
    | {"Erf", "LeakyRelu", "PRelu", "Selu", "Mish", "HardSigmoid", "HardSwish", *ACTIVATION_NAMES}
)
BATCH_FIRST_OPERATORS = frozenset(
    {"Conv", "ConvTranspose", "MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"}
    | {"BatchNormalization", "InstanceNormalization"}
    | {"Scaler", "Imputer", "Normalizer", "LinearRegressor", "LinearClassifier"}
)
"""Operators that treat every index of their first input's first axis alike, and keep its rank."""
SHAPE_OPERATORS = frozenset({"Shape", "Size", "IsNaN", "IsInf"})
"""Operators whose result depends only on the shape of a finite tensor."""
TENSOR_MOVEMENT_OPERATORS = MOVEMENT_OPERATORS | {"Resize"}
"""`Resize` is imported only in the mode in which it moves elements."""
FIRST_BROADCAST_INDICES = dict.fromkeys([*BATCH_FIRST_OPERATORS, *REDUCTIONS, "MatMul"], sys.maxsize)
"""By operator, the first operand whose axes align with those of the result. The default is 0."""
FIRST_BROADCAST_INDICES["Gemm"] = 2


class RowInteractionError(Exception):
    """An operator may combine the rows of a batch, or treat them differently."""

    @classmethod
    def from_node(cls, node: onnx.NodeProto) -> RowInteractionError:
        return cls(f"{describe_node(node)} acts across the rows of a batch")


class BatchAxis(NamedTuple):
    axis: int
    """Counted from the end, so that broadcasting does not change it."""
    run_length: int = 1
    """How many consecutive indices belong to one row. A reshape may merge other axes into the batch axis."""

    def split_rows(self, array: NDArray[Any], row_count: int) -> NDArray[Any]:
        """Return `array` as `[runs, row_count, elements of a run]`."""
        return array.reshape(-1, row_count, self.run_length * prod(array.shape[self.axis :][1:]))

    def resize_shape(self, shape: Sequence[int], length: int) -> tuple[int, ...]:
        return (*shape[: self.axis], length, *shape[self.axis :][1:])


@dataclass(frozen=True)
class Batch:
    """With one row, nothing is tracked: the row is the whole tensor."""

    size: int
    axes: dict[str, BatchAxis]
    """By the name of each tensor that depends on the values of the inputs, or is an output with rows."""

    @classmethod
    def from_inputs(cls, inputs: Sequence[OnnxInput], size: int) -> Batch:
        return cls(size, {name: BatchAxis(-len(shape)) for name, shape, _ in inputs if size > 1})

    def get_shape(self, name: str, row: AffineTensor) -> tuple[int, ...]:
        """Return the shape in the file of the tensor `name`, of which `row` is one row."""
        if self.size == 1:
            return row.shape
        batch_axis = self.axes[name]
        return batch_axis.resize_shape(row.shape, self.size * row.shape[batch_axis.axis])

    def select_row_operands(self, node: onnx.NodeProto, operands: list[Any], opset: int) -> list[Any]:
        """Record the batch axis of the results of `node`, and return its `operands` for one row."""
        axes = [self.axes.get(name) if name else None for name in node.input]
        if not any(axes) or node.op_type in SHAPE_OPERATORS | TENSOR_MOVEMENT_OPERATORS:
            return operands
        batch_axis = _infer_batch_axis(node, operands, axes, opset)
        start = FIRST_BROADCAST_INDICES.get(node.op_type, 0)
        if batch_axis is None or set(axes[start:]) - {None, batch_axis}:
            raise RowInteractionError.from_node(node)
        self.axes.update(dict.fromkeys(node.output, batch_axis))
        return [*operands[:start], *(self._select_row(node, x, batch_axis) for x in operands[start:])]

    def move_positions(
        self, node: onnx.NodeProto, row: AffineTensor, move_elements: Callable[[Any], list[Any]]
    ) -> list[Any]:
        """Return one row of each result of `node`, as positions in `row`, its first operand.

        Positions are numbered from 1, so that 0 marks padding. `move_elements` runs `node` on an array.
        """
        # float32 holds the numbers exactly, and every operator takes it.
        positions = np.arange(1, row.size + 1, dtype=np.float32).reshape(row.shape)
        if self.size == 1:
            return move_elements(positions)
        shape, source_axis = self.get_shape(node.input[0], row), self.axes[node.input[0]]
        labels = np.broadcast_arrays(source_axis.split_rows(positions, 1), self._row_numbers)
        moved_labels = [move_elements(array.reshape(shape)) for array in labels]
        results = []
        for name, moved_positions, row_numbers in zip(node.output, *moved_labels, strict=True):
            if (batch_axis := self._find_batch_axis(row_numbers)) is None:
                raise RowInteractionError.from_node(node)
            self.axes[name] = batch_axis
            results.append(self._select_row(node, moved_positions, batch_axis))
        return results

    def select_output_row(self, name: str, output: Any) -> Any:
        """Return one row of a constant output `[size, width, ...]`, and any other `output` as it is."""
        is_constant_matrix = isinstance(output, np.ndarray) and output.ndim > 1
        if self.size == 1 or not is_constant_matrix or len(output) != self.size:
            return output
        if (output != output[:1]).any():
            raise RowInteractionError(f"the output {name!r} differs between the rows of a batch")
        self.axes[name] = BatchAxis(-output.ndim)
        return output[:1]

    @property
    def _row_numbers(self) -> NDArray[np.float32]:
        return np.arange(1, self.size + 1, dtype=np.float32)[:, None]

    def _find_batch_axis(self, row_numbers: NDArray[np.float32]) -> BatchAxis | None:
        """Return the axis along which the rows follow in order, given the row number of each element."""
        if not row_numbers.size:
            return None
        stride = int(np.argmax(row_numbers == 2) - np.argmax(row_numbers == 1))
        for axis in range(-1, -row_numbers.ndim - 1, -1):
            run_length, remainder = divmod(stride, prod(row_numbers.shape[axis:][1:]))
            if run_length > 0 and not remainder and not row_numbers.shape[axis] % (run_length * self.size):
                batch_axis = BatchAxis(axis, run_length)
                runs = batch_axis.split_rows(row_numbers, self.size)
                return batch_axis if ((runs == self._row_numbers) | (runs == 0)).all() else None
        return None

    def _select_row(self, node: onnx.NodeProto, operand: Any, batch_axis: BatchAxis) -> Any:
        """Return one row of a constant that spans the batch axis, and any other operand as it is."""
        if isinstance(operand, RoundedConstant):
            value, magnitude = (self._select_row(node, array, batch_axis) for array in operand[:2])
            return operand._replace(value=value, magnitude=magnitude)
        if not isinstance(operand, np.ndarray) or operand.ndim < -batch_axis.axis:
            return operand
        if (length := operand.shape[batch_axis.axis]) == 1:
            return operand
        runs = batch_axis.split_rows(operand, self.size)
        if (runs != runs[:, :1]).any():
            raise RowInteractionError.from_node(node)
        return runs[:, 0].reshape(batch_axis.resize_shape(operand.shape, length // self.size))


def _infer_batch_axis(
    node: onnx.NodeProto, operands: list[Any], axes: list[BatchAxis | None], opset: int
) -> BatchAxis | None:
    """Return the batch axis of the result of `node`, or `None` if `node` acts along that of an operand."""
    operator, attributes = node.op_type, read_attributes(node)
    index, source = next((index, axis) for index, axis in enumerate(axes) if axis)
    rank = len(operands[index].shape)
    used_axes: Sequence[int] = ()
    removes_axes = False
    match operator:
        case _ if operator in ELEMENTWISE_OPERATORS:
            return source
        case _ if operator in BATCH_FIRST_OPERATORS:
            return source if rank > 1 and source.axis == -rank else None
        case "Gemm":  # The left matrix supplies the rows of the result, and the right one its columns.
            result_axis, key = (-1, "transB") if index else (-2, "transA")
            is_summed = (source.axis == result_axis) == bool(attributes.get(key))
            return None if is_summed else source._replace(axis=result_axis)
        case "MatMul":
            used_axes = [-2 if index and rank > 1 else -1]
            removes_axes = len(select_fields(operands, "value")[1 - index].shape) == 1
        case "Concat":  # Along the batch axis, each tensor adds its own runs of rows.
            used_axes = [] if all(axes) else [attributes["axis"]]
        case "Softmax" | "LogSoftmax" if opset >= 13:
            used_axes = [attributes.get("axis", -1)]
        case "Softmax" | "LogSoftmax":
            used_axes = range(rank)[attributes.get("axis", 1) :]
        case "LayerNormalization":
            used_axes = range(rank)[attributes.get("axis", -1) :]
        case _ if operator == NORMALIZATION:
            used_axes = attributes["axes"]
        case _ if operator in REDUCTIONS:
            used_axes = read_reduced_axes(rank, attributes, *operands[1:])
            removes_axes = not attributes.get("keepdims", 1)
        case _:
            raise UnsupportedNodeError(NO_EQUIVALENT)
    negative_axes = {axis - rank for axis in normalize_axis_tuple(tuple(used_axes), rank)}
    if source.axis in negative_axes:
        return None
    return source._replace(
        axis=source.axis + removes_axes * sum(axis > source.axis for axis in negative_axes)
    )
