"""The graph that an import builds, and the folding of affine operators into its layers' weights.

All folding is in float64, and `terms.py` accounts for the rounding of the folded operators. Nothing here
builds the matrix of a convolution or of a permutation.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nnspec.errors import Location, NnspecError
from nnspec.interop.onnx.terms import (
    Terms,
    add_roundings,
    add_terms,
    compose_terms,
    create_terms,
    is_nonzero,
    multiply_terms,
    take_group_maxima,
)
from nnspec.ir.arrays import Params
from nnspec.ir.graph import Graph, GraphBuilder, Input, Op
from nnspec.ir.ops.linear import Dense, Gather, Rescale, Slice
from nnspec.ir.ops.spatial import Conv2d
from nnspec.spec.schema.graph_layer import MAX_GRAPH_SIZE
from nnspec.verification.bounds.boxes import FloatArray, IndexArray

MAX_TENSOR_SIZE = 2**22
"""The limit on the elements of one tensor, for one row."""
MAX_BATCH_TENSOR_SIZE = 2**27
"""The same for all rows of a fixed batch."""
MAX_FOLDED_WEIGHTS = 2**20
"""Folding may enlarge a weight matrix up to this many elements."""
MIN_SPARSE_PRODUCT_COST = 10**9
MAX_SPARSE_DENSITY = 0.02
NO_EQUIVALENT = "it has no equivalent among nnspec's operators"


class UnsupportedNodeError(Exception):
    """An ONNX node has no equivalent in the graph IR. The argument is the reason."""


class NetworkTooLargeError(Exception):
    """A size limit is exceeded. The argument is the reason."""


def validate_size(size: int, limit: int = MAX_TENSOR_SIZE, subject: str = "a tensor has") -> None:
    if size > limit:
        raise NetworkTooLargeError(f"{subject} {size:,} elements, and the limit is {limit:,}")


@contextmanager
def convert_size_errors(location: Location) -> Iterator[None]:
    try:
        yield
    except NetworkTooLargeError as error:
        raise NnspecError(f"the network is too large: {error}", "Use a smaller network.", location) from None


class Selection(NamedTuple):
    """`source[indices] * scale + offset`, where the index -1 reads 0. The arrays have one shape."""

    source: str
    indices: IndexArray
    scale: FloatArray
    offset: FloatArray
    terms: Terms
    """Of the operators that compute it from `source`."""

    @classmethod
    def create_exact(cls, source: str, indices: IndexArray, scale: ArrayLike, offset: ArrayLike) -> Selection:
        """Return a selection that no operator has rounded. `scale` and `offset` broadcast to `indices`."""
        scales, offsets = (np.broadcast_to(np.asarray(x, float), indices.shape) for x in (scale, offset))
        return cls(source, indices, scales, offsets, create_terms(abs(scales) * (indices >= 0), abs(offsets)))

    def map_arrays(self, function: Callable[[Any], Any]) -> Selection:
        return Selection(self.source, *map(function, self[1:]))


class ImportBuilder(GraphBuilder):
    """Adds nodes under generated names. Its methods take flat selections.

    Attributes:
        input_means: By `Dense` node, the means `[inputs]` whose subtraction was folded into its bias.
        terms: By `Dense`, `Conv2d` and `Rescale` node, those of each unit or channel.
        fill_values: By the index of an input element, the constant with which the file replaces NaN.
    """

    def __init__(self) -> None:
        super().__init__()
        self.input_means: dict[str, FloatArray] = {}
        self.terms: dict[str, Terms] = {}
        self.fill_values: dict[int, float] = {}
        self._materialized: dict[tuple[str, bytes], str] = {}
        self._consumed: set[str] = set()
        self._operands: set[str] = set()
        self._total_size = 0

    def add_op(self, op_type: Op | Callable[..., Op], *inputs: str, **arrays: Any) -> str:
        """Append an operator, or `op_type` of the parameters `arrays`, and return the node's name."""
        name = f"node{len(self.nodes)}"
        if isinstance(op_type, Op):
            self.add_node(name, op_type, *inputs)
        else:
            self.add_layer(name, op_type, *inputs, **arrays)
        # Only operands count, since a layer that is replaced by its folded form is never read.
        self._total_size += sum(map(self.get_width, set(inputs) - self._operands))
        self._operands.update(inputs)
        validate_size(self.get_width(name))
        validate_size(self._total_size, MAX_GRAPH_SIZE, "its layers have at least")
        return name

    def add_convolution(
        self, op_type: Callable[..., Op], source: str, weights: FloatArray, bias: FloatArray
    ) -> str:
        """Append the `Conv2d` of `weights` `[height, width, channels, filters]` and `bias` `[filters]`."""
        name = self.add_op(op_type, source, weights=weights, bias=bias.astype(float))
        matrix = weights.reshape(-1, len(bias))
        products = multiply_terms(create_terms(np.ones(len(matrix))), matrix)
        self.terms[name] = add_terms(products, create_terms(0, abs(bias)))
        return name

    def is_foldable(self, name: str, op_type: type) -> bool:
        """Return whether the node is an unused `op_type`. Folding would duplicate one that is in use."""
        return isinstance(self.nodes[name].op, op_type) and name not in self._consumed

    def release_node(self, name: str) -> None:
        """Allow folding into a node again, because its only consumer was discarded."""
        self._consumed.discard(name)

    def materialize_selection(self, selection: Selection) -> str:
        """Return a node whose value is `selection`. Equal selections share one."""
        digest = sha256(b"".join(array.tobytes() for array in selection[1:]))
        if (key := (selection.source, digest.digest())) not in self._materialized:
            name = self._fold_into_dense(selection) or self._fold_into_convolution(selection)
            self._materialized[key] = name or self._add_gather_and_rescale(selection)
            self._consumed.add(self._materialized[key])
        return self._materialized[key]

    def add_product(self, selection: Selection, weights: FloatArray) -> str:
        """Return a `Dense` node for `selection @ weights`."""
        unit_count = weights.shape[1]
        if self.get_width(selection.source) * unit_count > max(2 * weights.size, MAX_FOLDED_WEIGHTS):
            name = self.materialize_selection(selection)
            selection = Selection.create_exact(name, np.arange(len(weights)), 1, 0)
        source, indices, scale, offset, terms = selection
        width, folded = self.get_width(source), weights
        bias = offset @ weights if offset.any() else np.zeros(unit_count)
        if not (_is_range(indices, width) and (scale == 1).all()):
            folded = np.zeros((width + 1, unit_count))
            np.add.at(folded, indices, scale[:, None] * weights)
            folded = folded[:-1]
        if self.is_foldable(source, Dense):
            inner_weights, inner_bias = self._get_arrays(source)
            if len(inner_weights) * unit_count <= max(inner_weights.size + folded.size, MAX_FOLDED_WEIGHTS):
                product, bias = _multiply_matrices(inner_weights, folded), bias + inner_bias @ folded
                terms = multiply_terms(compose_terms(terms, self.terms[source][indices]), weights, True)
                root, means = self.nodes[source].inputs[0], self.input_means[source]
                return self._add_dense(root, product, bias, means, terms)
        means = np.zeros(width + 1)
        means[indices] = np.divide(-offset, scale, out=np.zeros(len(scale)), where=scale != 0)
        terms = multiply_terms(terms, weights, is_merged=_has_repeats(indices))
        return self._add_dense(source, folded, bias, means[:-1], terms)

    def fold_sum(self, left: Selection, right: Selection) -> str | None:
        """Return one `Dense` node for the sum of two small affine functions of one node, if they are that."""
        roots = {
            self.nodes[source].inputs[0] if self.is_foldable(source, Dense) else source
            for source in (left.source, right.source)
        }
        root, size = roots.pop(), len(left.indices)
        if roots or max(self.get_width(root), size) * size > MAX_FOLDED_WEIGHTS:
            return None
        addends = [self.add_product(selection, np.eye(size)) for selection in (left, right)]
        if any(self.nodes[name].inputs != (root,) for name in addends):
            return None
        weights, bias = map(np.add, *map(self._get_arrays, addends), strict=True)
        means = max((self.input_means[name] for name in addends), key=np.any)
        return self._add_dense(root, weights, bias, means, add_terms(*(self.terms[name] for name in addends)))

    def build_numbered_graph(
        self, output: str
    ) -> tuple[Graph, Params, dict[str, FloatArray], dict[str, Terms]]:
        """Return the graph of `output`, its float64 parameters, its `input_means` and its `terms`.

        Nodes are numbered in order, so that networks of one architecture share compilations.
        """
        graph, params = self.build_graph(output)
        names = {
            node.name: node.name if isinstance(node.op, Input) else f"node{index}"
            for index, node in enumerate(graph.nodes)
        }
        builder = GraphBuilder()
        for node in graph.nodes:
            keys = {key.rpartition(".")[2]: params[key] for key in node.op.parameter_names}
            arrays = {
                key: np.asarray(array, np.int32 if key == "indices" else np.float64)
                for key, array in keys.items()
            }
            inputs = (names[name] for name in node.inputs)
            builder.add_layer(names[node.name], partial(replace, node.op), *inputs, **arrays)
        means = {names[name]: means for name, means in self.input_means.items() if name in names}
        terms = {names[name]: terms for name, terms in self.terms.items() if name in names}
        return *builder.build_graph(names[output]), means, terms

    def _add_dense(
        self, source: str, weights: FloatArray, bias: FloatArray, means: FloatArray, terms: Terms
    ) -> str:
        name = self.add_op(Dense, source, weights=weights, bias=bias)
        self.input_means[name], self.terms[name] = means, terms
        return name

    def _get_arrays(self, name: str) -> list[FloatArray]:
        return [self.params[key] for key in self.nodes[name].op.parameter_names]

    def _fold_into_dense(self, selection: Selection) -> str | None:
        source, indices, scale, offset, terms = selection
        width, is_read = self.get_width(source), indices >= 0
        if not self.is_foldable(source, Dense) or len(indices) > 2 * width:
            return None
        if _has_repeats(indices):  # Repeated units must share their weights.
            return None
        weights, bias = self._get_arrays(source)
        if not (_is_range(indices, width) and (scale == 1).all()):
            weights, bias = (array[..., indices] * (scale * is_read) for array in (weights, bias))
        root, terms = self.nodes[source].inputs[0], compose_terms(terms, self.terms[source][indices])
        return self._add_dense(root, weights, bias + offset, self.input_means[source], terms)

    def _fold_into_convolution(self, selection: Selection) -> str | None:
        """Fold a scale and an offset for each channel, such as batch norm's, in any order of the elements."""
        source, indices, scale, offset, terms = selection
        if not self.is_foldable(source, Conv2d):
            return None
        weights, bias = self._get_arrays(source)
        channels = np.where(indices < 0, -1, indices % len(bias))
        channel_scale, channel_offset = np.ones(len(bias) + 1), np.zeros(len(bias) + 1)
        channel_scale[channels], channel_offset[channels] = scale, offset
        is_by_channel = ((channel_scale[channels] == scale) & (channel_offset[channels] == offset)).all()
        if not is_by_channel or is_nonzero(terms[indices < 0]).any():
            return None
        weights, bias = weights * channel_scale[:-1], bias * channel_scale[:-1] + channel_offset[:-1]
        node = self.nodes[source]
        folded = self.add_op(partial(replace, node.op), *node.inputs, weights=weights, bias=bias)
        channel_terms = take_group_maxima(terms, channels, len(bias) + 1)[:-1]
        self.terms[folded] = compose_terms(channel_terms, self.terms[source])
        return self._add_gather(folded, indices)

    def _add_gather_and_rescale(self, selection: Selection) -> str:
        source, indices, scale, offset, terms = selection
        gathered = self._add_gather(source, indices)
        if (scale == 1).all() and not offset.any() and not terms["rounding_count"].any():
            return gathered
        if source in self.terms:  # The offset may be a bias, which a runtime adds first to the source's sum.
            is_rounded = terms["rounding_count"] > 0
            terms = add_roundings(terms, is_rounded * self.terms[source]["rounding_count"].max())
        name = self.add_op(Rescale, gathered, scale=scale, offset=offset)
        self.terms[name] = terms
        return name

    def _add_gather(self, source: str, indices: IndexArray) -> str:
        if _is_range(indices, self.get_width(source)):
            return source
        if (start := int(indices[0])) >= 0 and _is_range(indices - start, len(indices)):
            return self.add_op(Slice(start, start + len(indices)), source)
        return self.add_op(Gather, source, indices=indices)


def _is_range(indices: IndexArray, width: int) -> bool:
    return np.array_equal(indices, np.arange(width))


def _has_repeats(indices: IndexArray) -> bool:
    return bool(np.bincount(indices[indices >= 0], minlength=1).max() > 1)


def _multiply_matrices(left: FloatArray, right: FloatArray) -> FloatArray:
    """Return `left @ right` in float64, as a sparse product if both are large and mostly zero."""
    is_large = left.size * right.shape[1] >= MIN_SPARSE_PRODUCT_COST
    if is_large and all(np.count_nonzero(side) <= MAX_SPARSE_DENSITY * side.size for side in (left, right)):
        from scipy.sparse import csr_array

        return np.asarray((csr_array(left, dtype=float) @ csr_array(right, dtype=float)).toarray())
    return np.asarray(np.matmul(left, right, dtype=np.float64))
