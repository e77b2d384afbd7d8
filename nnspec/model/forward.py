"""The forward pass of `predict`: in NumPy for a small job, and compiled by XLA for a large one.

The choice depends only on the graph and the row count, so equal calls give equal numbers in any process.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from nnspec.compiler.inference import InferenceModel
from nnspec.compiler.lowering import LOGITS, PREDICTIONS
from nnspec.compiler.xla_options import jit_by_size
from nnspec.data.encoding import EncodedTable, InputBatch
from nnspec.ir.arrays import Array, get_namespace
from nnspec.ir.cost import count_multiply_adds, get_max_batch_size
from nnspec.ir.graph import Graph, GraphBuilder, Node
from nnspec.ir.lazy_jax import jax
from nnspec.ir.ops.ensemble import GroupedDense
from nnspec.ir.ops.linear import Dense
from nnspec.ir.ops.spatial import Conv2d, SpatialOp
from nnspec.ir.passes import rewrite_graph

BLOCK_SIZES = (4096, 256, 16)
"""The row counts of a compiled pass. Each is compiled separately, and the largest fits in the CPU cache."""
MAX_NUMPY_COST = 4e8
"""In multiply-adds. NumPy takes about 25 ms for such a job, XLA 10 ms, and importing JAX 400 ms."""
ELEMENT_COST = 32
"""The cost of writing one element in NumPy, which fuses no operations, in multiply-adds."""
NUMPY_BLOCK_ELEMENTS = 2**18
"""The elements that all nodes compute in one NumPy block, so that they stay in the CPU cache."""


class ForwardPass:
    """Computes the logits and the predictions of `inference`.

    `block_counts` has the number of blocks in each block-diagonal dense layer, by the name of its node.
    """

    def __init__(self, inference: InferenceModel, block_counts: Mapping[str, int]) -> None:
        self.inference, self._block_counts, graph = inference, block_counts, inference.graph
        self._element_count = sum(node.type.width for node in graph.nodes)
        # NumPy copies each window of a spatial operator.
        patch_size = sum(
            graph[node.inputs[0]].type.width * math.prod(node.op.window.size)
            for node in graph.nodes
            if isinstance(node.op, SpatialOp)
        )
        self._row_cost = count_multiply_adds(graph, inference.params)
        self._row_cost += ELEMENT_COST * (self._element_count + patch_size)

    def __call__(self, encoded: EncodedTable) -> NDArray[np.float32]:
        """Return `[2, rows, units]`: the logits, and the same after each head's activation."""
        if self.uses_numpy(encoded):
            batches = self._split_for_numpy(encoded)
            with np.errstate(all="ignore"):
                blocks = [_forward_block(self._numpy_inference, batch) for batch in batches]
        else:
            forward = get_forward_function("large")
            blocks = [forward(self._device_inference, batch) for batch in self._split_for_xla(encoded)]
        empty_block = np.zeros((2, 0, self.inference.graph.output.type.width), np.float32)
        return np.concatenate([empty_block, *map(np.asarray, blocks)], axis=1)[:, : len(encoded)]

    def uses_numpy(self, encoded: EncodedTable) -> bool:
        token_count = sum(int(texts.counts.sum()) for texts in encoded.texts.values())
        token_cost = token_count * ELEMENT_COST * self._element_count
        return len(encoded) * self._row_cost + token_cost <= MAX_NUMPY_COST

    def _split_for_numpy(self, encoded: EncodedTable) -> Iterator[InputBatch]:
        block_size = max(NUMPY_BLOCK_ELEMENTS // self._element_count, 1)
        for start in range(0, len(encoded), block_size):
            yield encoded.take_batch(np.arange(start, min(start + block_size, len(encoded))))

    def _split_for_xla(self, encoded: EncodedTable) -> Iterator[InputBatch]:
        max_size = min(2 * len(encoded), get_max_batch_size(self.inference.graph))
        block_size = next((size for size in BLOCK_SIZES if size <= max_size), BLOCK_SIZES[-1])
        capacities = {name: texts.estimate_capacity(block_size) for name, texts in encoded.texts.items()}
        indices = np.arange(math.ceil(len(encoded) / block_size) * block_size)
        indices[len(encoded) :] = -1
        return (encoded.take_batch(block, capacities) for block in indices.reshape(-1, block_size))

    @cached_property
    def _numpy_inference(self) -> InferenceModel:
        """The weights get a batch axis, so that each row is its own matrix-vector product.

        In one matrix product, BLAS sums in an order that depends on a row's position. Equal rows would get
        unequal results, and a monotone network would not be exactly monotone.
        """
        params, nodes = self.inference.params, self.inference.graph.nodes
        names = [node.op.weights for node in nodes if isinstance(node.op, Dense)]
        batched_weights = {name: np.ascontiguousarray(params[name])[None] for name in names}
        return replace(self.inference, params=params | batched_weights)

    @cached_property
    def _device_inference(self) -> InferenceModel:
        inference = use_grouped_layers(self.inference, self._block_counts)
        if jax.default_backend() != "cpu":
            inference = replace(inference, graph=use_direct_convolutions(inference.graph))
        device_inference: InferenceModel = jax.device_put(inference)
        return device_inference


@dataclass(frozen=True)
class DirectConv2d(Conv2d):
    """A convolution as plain sums of products, whose rounding error the verifier bounds.

    An accelerator's library may instead choose Winograd's algorithm or an FFT, which round more.
    """

    def _convolve(self, images: Array, weights: Array) -> Array:
        return self._multiply_patches(images, weights)


def use_direct_convolutions(graph: Graph) -> Graph:
    """Return `graph` with a `DirectConv2d` in place of each `Conv2d`."""
    nodes = (
        node._replace(op=DirectConv2d(**vars(node.op))) if isinstance(node.op, Conv2d) else node
        for node in graph.nodes
    )
    return Graph(tuple(nodes))


def use_grouped_layers(inference: InferenceModel, block_counts: Mapping[str, int]) -> InferenceModel:
    """Return `inference` with a `GroupedDense` in place of each dense layer in `block_counts`.

    Each sum loses only terms whose weight is 0, so the verifier's bound on its rounding error still holds.
    """

    def replace_layer(builder: GraphBuilder, node: Node, *inputs: str) -> str | None:
        if node.name not in block_counts:
            return None
        assert isinstance(node.op, Dense)
        count, bias = block_counts[node.name], builder.params[node.op.bias]
        grid = builder.params[node.op.weights].reshape(count, -1, count, len(bias) // count)
        blocks = np.stack([grid[index, :, index] for index in range(count)])
        return builder.add_layer(node.name, GroupedDense, *inputs, weights=blocks, bias=bias)

    return InferenceModel(*rewrite_graph(inference.graph, inference.params, replace_layer), inference.heads)


def _forward_block(inference: InferenceModel, batch: InputBatch) -> Array:
    values = inference.evaluate_nodes(batch)
    return get_namespace(values[LOGITS]).stack([values[LOGITS], values[PREDICTIONS]])


get_forward_function = jit_by_size(_forward_block)
