"""A dense layer that stores only its nonzero weights, and the pass that introduces it."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from nnspec.ir.arrays import Array, Params, get_namespace, is_numpy
from nnspec.ir.graph import GraphBuilder, Node, TensorType, validate_types
from nnspec.ir.ops.linear import Dense, LinearOp, Transform

MAX_DENSITY = 0.05
MIN_WEIGHT_COUNT = 20_000
"""A smaller matrix is faster to multiply densely."""


@dataclass(frozen=True)
class SparseDense(LinearOp):
    """`x @ matrix + bias`, where `matrix[rows[k], columns[k]] = weights[k]` and all else is 0."""

    input_size: int
    rows: str
    columns: str
    weights: str
    bias: str

    def infer_type(self, params: Params, *inputs: TensorType) -> TensorType:
        validate_types(self, TensorType(self.input_size), *inputs)
        return TensorType(len(params[self.bias]))

    def get_bias(self, params: Params) -> Array:
        return params[self.bias]

    def apply_linear(self, params: Params, transform: Transform, *inputs: Array) -> Array:
        weights, width = transform(params[self.weights]), len(params[self.bias])
        return _multiply_sparse(inputs[0], weights, params[self.rows], params[self.columns], width)

    def apply_transpose(self, params: Params, cotangent: Array, *inputs: TensorType) -> tuple[Array, ...]:
        weights, width = params[self.weights], self.input_size
        return (_multiply_sparse(cotangent, weights, params[self.columns], params[self.rows], width),)


def sparsify_dense_layer(builder: GraphBuilder, node: Node, *inputs: str) -> str | None:
    """A rule for `rewrite_graph` that replaces each large `Dense` layer whose weights are mostly zeros."""
    if not isinstance(node.op, Dense):
        return None
    matrix = builder.params[node.op.weights]
    if matrix.size < MIN_WEIGHT_COUNT:
        return None
    is_nonzero = matrix != 0
    if np.count_nonzero(is_nonzero) > MAX_DENSITY * matrix.size:
        return None
    rows, columns = np.divmod(np.flatnonzero(is_nonzero), matrix.shape[1])
    arrays = {"rows": rows, "columns": columns, "weights": matrix[rows, columns]}
    return builder.add_layer(
        node.name,
        partial(SparseDense, len(matrix)),
        *inputs,
        bias=builder.params[node.op.bias],
        **arrays,
    )


def _multiply_sparse(x: Array, weights: Array, sources: Array, targets: Array, width: int) -> Array:
    """Return `[..., width]`, in which `weights * x[..., sources]` is summed at the indices `targets`."""
    if not is_numpy(xp := get_namespace(x, weights)):
        products = x[..., sources] * weights[(None,) * (x.ndim - 1)]
        return xp.zeros((*x.shape[:-1], width), products.dtype).at[..., targets].add(products)
    from scipy.sparse import coo_array

    matrix = coo_array((weights, (targets, sources)), (width, x.shape[-1])).tocsr()
    return (matrix @ x.reshape(-1, x.shape[-1]).T).T.reshape(*x.shape[:-1], width)
