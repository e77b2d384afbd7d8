"""The form and the precision of each layer's products in training. Weights and sums stay float32."""

from dataclasses import dataclass, replace

import jax.numpy as jnp

from nnspec.ir.arrays import Array, Params, expand_batch_dims
from nnspec.ir.graph import Graph
from nnspec.ir.ops.linear import Dense, Transform
from nnspec.ir.ops.spatial import Conv2d
from nnspec.spec.schema.training import Precision
from nnspec.training.cpu_layers import use_cpu_layers


@dataclass(frozen=True)
class _Tf32Dense(Dense):
    precision = "high"


@dataclass(frozen=True)
class _Tf32Conv2d(Conv2d):
    precision = "high"


@dataclass(frozen=True)
class _Bfloat16Dense(Dense):
    def apply_linear(self, params: Params, transform: Transform, *inputs: Array) -> Array:
        operands = (array.astype(jnp.bfloat16) for array in (inputs[0], transform(params[self.weights])))
        return jnp.matmul(*operands).astype(jnp.float32)


@dataclass(frozen=True)
class _Bfloat16Conv2d(Conv2d):
    def _convolve(self, images: Array, weights: Array) -> Array:
        operands = (array.astype(jnp.bfloat16) for array in (images, weights))
        return super()._convolve(*operands).astype(jnp.float32)


@dataclass(frozen=True)
class _SingleUnitDense(Dense):
    """On the CPU, XLA's matrix-vector product is several times slower than this."""

    def apply_linear(self, params: Params, transform: Transform, *inputs: Array) -> Array:
        weights = transform(params[self.weights])[:, 0]
        return (inputs[0] * expand_batch_dims(weights, inputs[0])).sum(-1, keepdims=True)


_REPLACEMENTS: dict[str, dict[type, type]] = {
    "float32": {},
    "tf32": {Dense: _Tf32Dense, Conv2d: _Tf32Conv2d},
    "bfloat16": {Dense: _Bfloat16Dense, Conv2d: _Bfloat16Conv2d},
}


def set_precision(graph: Graph, precision: Precision, is_cpu: bool) -> Graph:
    """Return `graph` with `precision` in its hidden dense layers and convolutions.

    If `is_cpu`, convolutions stay float32, as matrix products that are fast inside the training loop.
    """
    if is_cpu:
        graph = use_cpu_layers(graph)
    replacements, nodes = _REPLACEMENTS[precision], []
    for node in graph.nodes:
        op_type = replacements.get(type(node.op)) if node.name.startswith("hidden.") else None
        if is_cpu and type(node.op) is Dense and node.type.width == 1:
            op_type = _SingleUnitDense
        nodes.append(node._replace(op=op_type(**vars(node.op))) if op_type else node)
    return replace(graph, nodes=tuple(nodes))
