"""Symbolic ONNX tensors, each a lazy selection and rescaling of one node of the graph that is being built.

Reshapes, slices and operators with a constant change only the selection. When another operator reads the
tensor, the selection is folded into a layer's weights or, failing that, becomes nodes of its own. So the
graph has one node for each layer, however the exporter wrote it, and in whichever layout.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from typing import Any

import numpy as np

from nnspec.interop.onnx.folding import ImportBuilder, Selection, UnsupportedNodeError, validate_size
from nnspec.interop.onnx.terms import OVERFLOW_RATIO, add_roundings, add_terms, create_terms, scale_terms
from nnspec.ir.graph import Op
from nnspec.ir.ops.linear import Add, Concat, Dense
from nnspec.ir.ops.spatial import Conv2d
from nnspec.ir.windows import ImageShape, Window
from nnspec.verification.bounds.backward import INPUT
from nnspec.verification.bounds.boxes import FloatArray, IndexArray
from nnspec.verification.bounds.rounding import OVERFLOW_LIMIT

type Operand = AffineTensor | FloatArray

MAX_MODERATE_FACTOR = 16
"""A larger factor, or its reciprocal, may cause overflow or underflow."""


@dataclass(frozen=True, eq=False)
class AffineTensor:
    """One row of an ONNX tensor. The arrays of `selection` have the tensor's shape."""

    builder: ImportBuilder
    selection: Selection
    pre_activation: AffineTensor | None = None
    """The argument of the source node, if that is an activation and the elements have not moved since."""
    sum_id: object = field(default_factory=object)
    """Shared by the moderate multiples of one ONNX tensor, which have the same error from earlier sums."""

    @classmethod
    def from_node(cls, builder: ImportBuilder, source: str, shape: tuple[int, ...]) -> AffineTensor:
        return cls(builder, Selection.create_exact(source, np.arange(prod(shape)).reshape(shape), 1, 0))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.selection.indices.shape)

    @property
    def size(self) -> int:
        return self.selection.indices.size

    @property
    def source_op(self) -> Op:
        return self.builder.nodes[self.selection.source].op

    @property
    def is_unscaled(self) -> bool:
        return bool((self.selection.scale == 1).all()) and not self.selection.offset.any() and self.is_precise

    @property
    def is_precise(self) -> bool:
        """Whether it has been rounded at most once since its source, as by a cast or by `1 - x`."""
        return bool(self.selection.terms["rounding_count"].max() <= 1)

    @property
    def is_moderate_input(self) -> bool:
        """Whether it rescales the network's input so little that it cannot overflow."""
        terms = self.selection.terms
        is_moderate = (terms["max_gain"] <= OVERFLOW_RATIO) & (terms["offset"] < OVERFLOW_LIMIT)
        return self.selection.source == INPUT and bool(is_moderate.all())

    @property
    def flat_selection(self) -> Selection:
        return self.selection.map_arrays(np.ravel)

    def reads_same_elements(self, other: AffineTensor) -> bool:
        left, right = self.selection, other.selection
        return left.source == right.source and np.array_equal(left.indices, right.indices)

    def move_elements(self, function: Callable[[Any], Any]) -> AffineTensor:
        """Apply `function`, which rearranges the elements of an array."""
        return AffineTensor(self.builder, self.selection.map_arrays(function))

    def reshape(self, *shape: int) -> AffineTensor:
        return self.move_elements(lambda array: array.reshape(shape))

    def transpose(self, *axes: int) -> AffineTensor:
        return self.move_elements(lambda array: array.transpose(*axes))

    def broadcast_to(self, shape: tuple[int, ...]) -> AffineTensor:
        validate_size(prod(shape))
        return self if shape == self.shape else self.move_elements(partial(np.broadcast_to, shape=shape))

    def gather_elements(self, positions: IndexArray) -> AffineTensor:
        """Return the elements at the flat `positions`, in their shape. The position -1 gives 0."""
        source, *arrays = self.flat_selection
        fills: tuple[Any, ...] = -1, 1, 0, create_terms(0)
        gathered = (np.append(array, fill)[positions] for array, fill in zip(arrays, fills, strict=True))
        return AffineTensor(self.builder, Selection(source, *map(np.asarray, gathered)))

    def convert_constant(self, constant: FloatArray) -> AffineTensor:
        """Return `constant` as a tensor that reads no element of this one's source."""
        indices = np.full(constant.shape, -1)
        return AffineTensor(self.builder, Selection.create_exact(self.selection.source, indices, 1, constant))

    def add_roundings(self, rounding_count: FloatArray | float) -> AffineTensor:
        """Return an equal tensor that the file computes with `rounding_count` more roundings."""
        terms = add_roundings(self.selection.terms, rounding_count)
        return replace(self, selection=self.selection._replace(terms=terms))

    def remove_roundings(self) -> AffineTensor:
        """Return an equal tensor that the file computes without rounding, such as a choice of constants."""
        return replace(self, selection=Selection.create_exact(*self.selection[:-1]))

    def record_fill_values(self, fill_values: FloatArray) -> None:
        """Record that the file replaces NaN in this tensor by `fill_values`, if it reads the input."""
        source, indices, scale, offset, _ = self.selection
        if source == INPUT and np.broadcast_shapes(self.shape, fill_values.shape) == self.shape:
            is_read = (indices >= 0) & (scale != 0)
            raw_values = (fill_values - offset)[is_read] / scale[is_read]
            self.builder.fill_values |= zip(indices[is_read].tolist(), raw_values.tolist(), strict=True)

    def __neg__(self) -> AffineTensor:
        return self.multiply_constant(-1.0)

    def add_constant(self, addend: FloatArray | float) -> AffineTensor:
        tensor = self.broadcast_to(np.broadcast_shapes(self.shape, np.shape(addend)))
        offset = np.asarray(tensor.selection.offset + addend)
        terms = add_terms(tensor.selection.terms, create_terms(0, np.abs(addend)))
        return replace(
            tensor, selection=tensor.selection._replace(offset=offset, terms=terms), sum_id=object()
        )

    def multiply_constant(self, factor: FloatArray | float) -> AffineTensor:
        tensor = self.broadcast_to(np.broadcast_shapes(self.shape, np.shape(factor)))
        if np.all(factor == 1):
            return tensor
        source, indices, scale, offset, terms = tensor.selection
        scale, offset = np.asarray(scale * factor), np.asarray(offset * factor)
        selection = Selection(source, indices, scale, offset, scale_terms(terms, factor))
        magnitude = np.abs(factor)
        is_moderate = ((magnitude >= 1 / MAX_MODERATE_FACTOR) & (magnitude <= MAX_MODERATE_FACTOR)).all()
        return replace(tensor, selection=selection, sum_id=self.sum_id if is_moderate else object())

    def add_tensor(self, other: AffineTensor) -> AffineTensor:
        """Fold a sum of two functions of one node. Any other sum, such as a skip connection, adds a node."""
        if self.reads_same_elements(other):
            left, right = self.selection, other.selection
            scale, offset = np.asarray(left.scale + right.scale), np.asarray(left.offset + right.offset)
            terms = add_terms(left.terms, right.terms)
            return AffineTensor(self.builder, Selection(left.source, left.indices, scale, offset, terms))
        is_vector = self.shape == other.shape and (
            self.size in self.shape or self.selection.source == other.selection.source
        )
        if is_vector and (name := self.builder.fold_sum(self.flat_selection, other.flat_selection)):
            return AffineTensor.from_node(self.builder, name, self.shape)
        return self.apply_elementwise_op(Add(), other)

    def multiply_matrix(self, weights: FloatArray) -> AffineTensor:
        """Return `self @ weights`. On several vectors, such as tokens, this is a 1 by 1 convolution."""
        if prod(weights.shape[:-2]) > 1 or self.shape[-1:] != weights.shape[-2:][:1]:
            raise UnsupportedNodeError(f"it multiplies shapes {list(self.shape)} and {list(weights.shape)}")
        shape = (*self.shape[:-1], *weights.shape[-2:][1:])
        shape = (1,) * (weights.ndim - len(shape)) * (weights.ndim > 2) + shape
        weights = weights.reshape(self.shape[-1], -1)
        if self.size == len(weights):
            name = self.builder.add_product(self.flat_selection, weights)
        else:
            op_type = partial(Conv2d, ImageShape(self.size // len(weights), 1, len(weights)), Window((1, 1)))
            kernel, bias = weights[None, None], np.zeros(weights.shape[1])
            name = self.builder.add_convolution(op_type, self.materialize_node(), kernel, bias)
        return AffineTensor.from_node(self.builder, name, shape)

    def apply_activation(self, op: Op) -> AffineTensor:
        return replace(self.apply_elementwise_op(op), pre_activation=self)

    def apply_elementwise_op(self, op: Op, *others: AffineTensor) -> AffineTensor:
        """Add a node for `op` of this tensor and `others`, in the layout of the largest one's source."""
        shape = np.broadcast_shapes(self.shape, *(other.shape for other in others))
        order = max((self, *others), key=lambda tensor: tensor.size).broadcast_to(shape)._get_storage_order()
        inputs = [tensor.broadcast_to(shape)._materialize_in_order(order) for tensor in (self, *others)]
        return self._restore_order(self.builder.add_op(op, *inputs), order, shape)

    def materialize_node(self) -> str:
        """Return a node whose value is this tensor, flattened in C order."""
        return self.builder.materialize_selection(self.flat_selection)

    def materialize_tensor(self) -> AffineTensor:
        """Return an equal tensor whose node is final, so that several functions of it share its weights."""
        order = self._get_storage_order()
        return self._restore_order(self._materialize_in_order(order), order, self.shape)

    def _get_storage_order(self) -> IndexArray:
        """Return the flat positions in the order of the source node, in which they need no `Gather`."""
        if self.builder.is_foldable(self.selection.source, Dense):
            return np.arange(self.size)
        return np.argsort(self.selection.indices, axis=None, kind="stable")

    def _materialize_in_order(self, order: IndexArray) -> str:
        return self.builder.materialize_selection(self.flat_selection.map_arrays(lambda array: array[order]))

    def _restore_order(self, name: str, order: IndexArray, shape: tuple[int, ...]) -> AffineTensor:
        """Return the tensor of `shape` whose elements at the flat positions `order` are the node `name`."""
        tensor = AffineTensor.from_node(self.builder, name, shape)
        np.put(tensor.selection.indices, order, np.arange(len(order)))
        return tensor


def concatenate_tensors(operands: Sequence[Operand], axis: int) -> AffineTensor:
    """Join `operands` along `axis`. Only tensors with different sources need a `Concat` node."""
    computed = [operand for operand in operands if isinstance(operand, AffineTensor)]
    builder = computed[0].builder
    sources: list[str] = []
    has_one_source = len({tensor.selection.source for tensor in computed}) == 1
    selections = []
    for operand in operands:
        if not isinstance(operand, AffineTensor):
            selection = computed[0].convert_constant(operand).selection
        elif has_one_source:
            selection = operand.selection
        else:  # Equal operands stay distinct, since the file may round them differently.
            selection = operand.materialize_tensor().selection
            start = sum(builder.get_width(source) for source in sources)
            selection = selection._replace(indices=selection.indices + start)
            sources.append(selection.source)
        selections.append(selection)
    validate_size(sum(selection.indices.size for selection in selections))
    source = builder.add_op(Concat(), *sources) if sources else computed[0].selection.source
    arrays = (np.concatenate(blocks, axis) for blocks in zip(*(x[1:] for x in selections), strict=True))
    return AffineTensor(builder, Selection(source, *arrays))
