"""The generator matrices `[generators, width]` of zonotopes, which stay sparse while that is cheaper.

An input pixel reaches only a few neurons of the first convolutions, so their matrices are almost empty. SciPy
is imported on use, since a small dense network never needs it.
"""

from typing import Any

import numpy as np

from nnspec.ir.arrays import Params
from nnspec.ir.graph import Node
from nnspec.ir.ops.linear import Dense, LinearOp, keep_coefficients
from nnspec.ir.ops.spatial import AveragePool, Conv2d
from nnspec.verification.bounds.boxes import FloatArray, IndexArray
from nnspec.verification.bounds.network import ELEMENT_COST, BoundedNetwork
from nnspec.verification.budget import CostBudget

type Matrix = Any
"""A NumPy array or a SciPy sparse array."""

MAX_ELEMENTS = 48_000_000
"""Of one matrix. A few such matrices are alive at once."""

MIN_SPARSE_ELEMENTS = 2_000_000
"""A smaller matrix starts dense."""

SPARSE_PRODUCT_COST = 100
"""Of one multiply-add in a product of two sparse matrices."""


def to_dense(matrix: Matrix) -> FloatArray:
    return matrix if isinstance(matrix, np.ndarray) else np.asarray(matrix.toarray())


def to_sparse(matrix: Matrix) -> Matrix:
    from scipy.sparse import csr_array

    return csr_array(matrix)


def stack_rows(matrices: list[Matrix]) -> Matrix:
    """Concatenate along the first axis. The result is sparse if the first matrix is."""
    if isinstance(matrices[0], np.ndarray):
        return np.vstack(list(map(to_dense, matrices)))
    from scipy.sparse import vstack

    return vstack(list(map(to_sparse, matrices)), format="csr")


def pad_rows(matrix: Matrix, row_count: int) -> Matrix:
    """Append rows of zeros, for the generators that other nodes have added since `matrix` was computed."""
    if (missing_count := row_count - matrix.shape[0]) == 0:
        return matrix
    if isinstance(matrix, np.ndarray):
        return np.pad(matrix, ((0, missing_count), (0, 0)))
    return stack_rows([matrix, to_sparse((missing_count, matrix.shape[1]))])


def build_diagonal_rows(values: FloatArray, columns: IndexArray, width: int, is_sparse: bool) -> Matrix:
    """Return a row `[width]` for each of `values`, which is zero except at its entry of `columns`."""
    rows = np.arange(len(values))
    if is_sparse:
        from scipy.sparse import csr_array

        return csr_array((values, (rows, columns)), shape=(len(values), width))
    matrix = np.zeros((len(values), width))
    matrix[rows, columns] = values
    return matrix


def append_variables(matrix: Matrix, first_row: int, radii: FloatArray, columns: IndexArray) -> Matrix:
    """Add a generator for each of `radii`, from the row `first_row`. Each moves one of `columns`."""
    width = matrix.shape[1]
    is_sparse = not isinstance(matrix, np.ndarray) or (first_row + len(radii)) * width > MAX_ELEMENTS
    padded = pad_rows(to_sparse(matrix) if is_sparse else matrix, first_row)
    return stack_rows([padded, build_diagonal_rows(radii, columns, width, is_sparse)])


def scale_columns(matrix: Matrix, factors: FloatArray) -> Matrix:
    if isinstance(matrix, np.ndarray):
        return matrix * factors
    result = matrix.copy()
    result.data *= factors[result.indices]
    result.eliminate_zeros()
    return result


def transform_generators(
    network: BoundedNetwork, node: Node, operands: list[Matrix], budget: CostBudget
) -> Matrix | None:
    """Apply the linear `node` without its bias to each generator, or return `None` if that is too large."""
    op, params, row_count = node.op, network.params, max(operand.shape[0] for operand in operands)
    assert isinstance(op, LinearOp)
    widths = [node.type.width, *(operand.shape[1] for operand in operands)]
    dense_cost = row_count * (network.mac_counts[node.name] + 2 * ELEMENT_COST * sum(widths))
    fits_dense = row_count * max(widths) <= MAX_ELEMENTS
    is_sparse = not any(isinstance(operand, np.ndarray) for operand in operands)
    if is_sparse and isinstance(op, Dense) and row_count * node.type.width <= MAX_ELEMENTS:
        budget.spent += ELEMENT_COST * operands[0].nnz * node.type.width
        return operands[0] @ params[op.weights]
    if is_sparse and network.mac_counts[node.name] <= MAX_ELEMENTS:
        pairs = list(zip(operands, _build_sparse_matrices(op, params, widths[1:]), strict=False))
        product_count = sum(int(np.diff(matrix.indptr)[rows.indices].sum()) for rows, matrix in pairs)
        sparse_cost = SPARSE_PRODUCT_COST * (product_count + network.mac_counts[node.name])
        if pairs and (sparse_cost < dense_cost if fits_dense else product_count <= MAX_ELEMENTS):
            budget.spent += sparse_cost
            first, *others = (pad_rows(rows @ matrix, row_count) for rows, matrix in pairs)
            return sum(others, first)
    if not fits_dense:
        return None
    budget.spent += dense_cost
    return op.apply_linear(params, keep_coefficients, *(pad_rows(to_dense(x), row_count) for x in operands))


def _build_sparse_matrices(op: LinearOp, params: Params, widths: list[int]) -> list[Matrix]:
    """Return the coefficients `[operand_width, width]` on each operand, or `[]` if they are not known."""
    if isinstance(op, Conv2d):
        *_, channel_count, filter_count = params[op.weights].shape
        weights = params[op.weights].reshape(-1, channel_count, filter_count).T.reshape(filter_count, -1)
        groups = op.window.get_indices(op.shape).reshape(-1, op.groups, weights.shape[1])
        return [_assemble_matrix(groups.repeat(filter_count // op.groups, axis=1), weights, *widths)]
    if isinstance(op, AveragePool):
        indices = op.window.get_indices(op.shape)
        coefficients = op.apply(params, np.ones(op.shape.size)) / np.maximum((indices >= 0).sum(1), 1)
        return [_assemble_matrix(indices, coefficients[:, None], *widths)]
    matrices = []
    for index, width in enumerate(widths):
        # An operator that reads at most one element for each output reveals it when applied to the indices.
        probes = [np.zeros((2, other_width)) for other_width in widths]
        probes[index] = np.stack([np.ones(width), np.arange(width)])
        counts, indices = op.apply_linear(params, lambda c: 1.0 * (c != 0), *probes)
        if counts.max() > 1:
            return []
        coefficients, _ = op.apply_linear(params, keep_coefficients, *probes)
        matrices.append(_assemble_matrix(indices.astype(np.int32)[:, None], coefficients[:, None], width))
    return matrices


def _assemble_matrix(indices: IndexArray, coefficients: FloatArray, input_width: int) -> Matrix:
    """Return the matrix of outputs whose terms read `indices` `[..., terms]`, in which -1 is padding."""
    from scipy.sparse import csc_array

    starts = np.arange(0, indices.size + 1, indices.shape[-1])
    entries = np.where(indices < 0, 0, coefficients).ravel(), np.maximum(indices, 0).ravel(), starts
    matrix = csc_array(entries, shape=(input_width, len(starts) - 1))
    matrix.eliminate_zeros()
    return matrix.tocsr()
