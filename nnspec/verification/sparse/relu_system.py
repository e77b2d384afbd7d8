"""A ReLU network as one system of sparse equations, without duplicate or unused neurons.

The *variables* are the constant 1, the inputs, and then the value of each neuron. A neuron is the ReLU of a
linear function of earlier variables, in real arithmetic. Neurons with equal arguments share a variable, and
so do opposite ones, by `relu(-z) = relu(z) - z`. All rounding, the network's and this conversion's, is
gathered into one error for each row of the specification.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from nnspec.ir.graph import Node
from nnspec.ir.ops.linear import LinearOp
from nnspec.ir.ops.sparse import SparseDense
from nnspec.verification.bounds.backward import INPUT
from nnspec.verification.bounds.boxes import Boxes, FloatArray, IndexArray
from nnspec.verification.bounds.hyperplanes import LinearSpecification
from nnspec.verification.bounds.intervals import compute_magnitude
from nnspec.verification.bounds.network import BoundedNetwork
from nnspec.verification.bounds.rounding import OVERFLOW_LIMIT, UNDERFLOW_ERROR, ErrorModel, compute_sum_error

UNITS_PER_BLOCK = 256
"""An operator's coefficients are made dense for this many outputs at a time."""

EXACT = ErrorModel()


class ReluSystem(NamedTuple):
    layers: list[sparse.csr_array]
    """The arguments `[neurons, earlier variables]` of each layer."""
    rows: sparse.csr_array
    """The specification, `[rows, variables]`."""
    row_errors: FloatArray
    """How far the network's value of each row can be from the system's. NaN if the network may overflow."""

    @property
    def sum_error(self) -> float:
        """The relative error allowed to a float64 sum with a few terms for each variable."""
        return compute_sum_error(4 * sum(self.rows.shape))


def build_relu_system(network: BoundedNetwork, rows: LinearSpecification, root: Boxes) -> ReluSystem:
    """Convert a network of linear operators and ReLUs. The errors are valid in the single box `root`."""
    builder = _SystemBuilder(network, root)
    logits = network.graph.interpret(builder.convert_node, {INPUT: builder.centered_inputs})
    objectives = builder.combine_values(
        [sparse.csr_array(rows.logits), sparse.csr_array(rows.inputs)],
        [logits[network.graph.output.name], builder.inputs],
        rows.constant,
    )
    return _remove_unused_neurons(builder.layers, objectives, len(network.origin))


class _AffineValue(NamedTuple):
    """A node's value, which is within `errors` `[width]` of `matrix @ variables`."""

    matrix: sparse.csr_array
    errors: FloatArray


class _SystemBuilder:
    def __init__(self, network: BoundedNetwork, root: Boxes) -> None:
        self.network, input_size = network, len(network.origin)
        self.layers: list[sparse.csr_array] = []
        self._variable_count = 1 + input_size
        self._variable_by_argument: dict[tuple[bytes, bytes], int] = {}
        self._magnitudes = np.concatenate([[1], compute_magnitude(*root)[0], np.zeros(network.neuron_count)])
        """Of each variable. There is a column for every neuron, although some stay unused."""
        self._sum_error = compute_sum_error(
            2 * (len(self._magnitudes) + sum(node.type.width for node in network.graph.nodes))
        )
        self.inputs = _AffineValue(self._select_variables(1 + np.arange(input_size)), np.zeros(input_size))
        identity = sparse.eye_array(input_size, format="csr")
        self.centered_inputs = self.combine_values([identity], [self.inputs], -network.origin)

    def convert_node(self, node: Node, *inputs: _AffineValue) -> _AffineValue:
        if not isinstance(node.op, LinearOp):
            return self._apply_relu(inputs[0])
        bias = node.op.get_bias(self.network.params)
        bias = np.zeros(node.type.width) if bias is None else bias
        error_model = self.network.parameters.errors[node.name]
        return self.combine_values(self._get_matrices(node), list(inputs), bias, error_model)

    def combine_values(
        self,
        matrices: list[sparse.csr_array],
        operands: list[_AffineValue],
        bias: FloatArray,
        error_model: ErrorModel = EXACT,
    ) -> _AffineValue:
        """Return `bias` plus each matrix times its operand, as computed with the error `error_model`."""
        matrix = self._select_variables(np.zeros(len(bias), np.intp), bias)
        total, errors = abs(bias) + error_model.folded_magnitude, error_model.absolute + UNDERFLOW_ERROR
        for weights, operand in zip(matrices, operands, strict=True):
            magnitudes = abs(operand.matrix) @ self._magnitudes + operand.errors
            matrix, total = matrix + weights @ operand.matrix, total + abs(weights) @ magnitudes
            total = total + error_model.folded_gain * magnitudes.max()
            errors = errors + abs(weights) @ (operand.errors + UNDERFLOW_ERROR)
            errors = errors + UNDERFLOW_ERROR * magnitudes.sum()
        errors = errors + (error_model.relative + self._sum_error) * total
        matrix.eliminate_zeros()
        matrix.sort_indices()
        return _AffineValue(matrix, np.where(total < OVERFLOW_LIMIT, errors * (1 + self._sum_error), np.nan))

    def _apply_relu(self, argument: _AffineValue) -> _AffineValue:
        """Add a layer with a variable for each new argument. A ReLU does not magnify errors."""
        matrix, known = argument.matrix, self._variable_by_argument
        new_units: list[int] = []
        variables, is_opposite = np.zeros(len(argument.errors), np.intp), np.zeros(len(argument.errors))
        for unit, (start, stop) in enumerate(pairwise(matrix.indptr)):
            columns, weights = matrix.indices[start:stop].astype(np.intp).tobytes(), matrix.data[start:stop]
            key, opposite_key = (columns, weights.tobytes()), (columns, (-weights).tobytes())
            if key not in known and opposite_key in known:
                key, is_opposite[unit] = opposite_key, 1
            elif key not in known:
                known[key] = self._variable_count + len(new_units)
                new_units.append(unit)
            variables[unit] = known[key]
        layer, first = matrix[new_units], self._variable_count
        self._variable_count += len(new_units)
        self._magnitudes[first : self._variable_count] = abs(layer) @ self._magnitudes * (1 + self._sum_error)
        self.layers.append(layer[:, :first])
        value = self._select_variables(variables) + sparse.diags_array(is_opposite) @ matrix
        return _AffineValue(value, argument.errors)

    def _select_variables(self, variables: IndexArray, weights: FloatArray | None = None) -> sparse.csr_array:
        """Return the matrix whose row i is `weights[i]` times the variable `variables[i]`."""
        count = len(variables)
        entries = np.ones(count) if weights is None else weights, (np.arange(count), variables)
        return sparse.csr_array(entries, shape=(count, len(self._magnitudes)))

    def _get_matrices(self, node: Node) -> list[sparse.csr_array]:
        """Return the coefficients `[width, operand width]` of the linear `node` on each of its operands."""
        op, params, width = node.op, self.network.params, node.type.width
        if isinstance(op, SparseDense):
            entries = params[op.weights], (params[op.columns], params[op.rows])
            return [sparse.csr_array(entries, shape=(width, op.input_size))]
        assert isinstance(op, LinearOp)
        blocks, input_types = [], self.network.graph.get_input_types(node)
        for units in np.array_split(np.arange(width), -(-width // UNITS_PER_BLOCK)):
            blocks.append(list(map(sparse.csr_array, op.get_coefficients(params, units, *input_types))))
        return [sparse.vstack(operand_blocks, "csr") for operand_blocks in zip(*blocks, strict=True)]


def _remove_unused_neurons(layers: list[sparse.csr_array], rows: _AffineValue, input_size: int) -> ReluSystem:
    is_used, kept_layers = np.arange(rows.matrix.shape[1]) <= input_size, []
    is_used[rows.matrix.indices] = True
    for layer in reversed(layers):
        neuron_count, first = layer.shape
        kept_layers.append(layer[np.flatnonzero(is_used[first : first + neuron_count])])
        is_used[kept_layers[-1].indices] = True
    layers = [layer[:, is_used[: layer.shape[1]]] for layer in reversed(kept_layers) if layer.shape[0]]
    return ReluSystem(layers, rows.matrix[:, is_used], rows.errors)
