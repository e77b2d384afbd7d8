"""Padding of bins and embedding tables, so that runs with slightly different counts share a compilation.

A padding bin has a slope of 0, so its feature is always 0, and its weights get no gradient and stay 0.
Bins are not padded if such a feature would change the result, as it does before a layer norm.
"""

from dataclasses import replace

import numpy as np

from nnspec.compiler.architecture import Architecture
from nnspec.compiler.features import BINS, FEATURES
from nnspec.compiler.monotone import WeightSigns
from nnspec.compiler.network import Network
from nnspec.data.padding import get_padded_size
from nnspec.ir.arrays import Array, Params
from nnspec.ir.graph import Graph, GraphBuilder
from nnspec.ir.ops.encoding import Embedding
from nnspec.ir.ops.linear import Dense, Rescale
from nnspec.ir.ops.training import BatchNorm, Dropout

BIN_COUNT_MULTIPLE = 32
ZERO_PRESERVING_OPS = (Rescale, BatchNorm, Dropout)
"""Element-wise operators that map a padding feature to 0, if their arrays are padded with zeros."""


class ParameterPadding:
    """Inserts rows of zeros into a network's arrays, and removes them after training."""

    def __init__(self, network: Network) -> None:
        self._architecture, graph = network.architecture, network.architecture.graph
        kinds = [feature.kind for feature in network.features]
        bin_count = kinds.count("bin")
        self._insertions: dict[str, tuple[int, int]] = {}
        """For each padded array, the index of its first padding row and the number of padding rows."""
        padding_count = -bin_count % BIN_COUNT_MULTIPLE
        if padding_count and (array_names := _find_per_feature_arrays(graph)):
            feature_index = kinds.count("value") + bin_count
            self._insertions |= dict.fromkeys(array_names, (feature_index, padding_count))
            self._insertions |= dict.fromkeys(graph[BINS].op.parameter_names, (bin_count, padding_count))
        self.table_names = [node.name for node in graph.find_nodes(Embedding)]
        for name in self.table_names:
            row_count = len(network.parameters[name].initial_value)
            self._insertions[name] = (row_count, get_padded_size(row_count) - row_count)
        shapes = {name: parameter.initial_value.shape for name, parameter in network.parameters.items()}
        self.shapes = {
            name: (row_count + self._insertions.get(name, (0, 0))[1], *other_sizes)
            for name, (row_count, *other_sizes) in shapes.items()
        }
        """The padded shape of each parameter."""

    def pad_architecture(self) -> Architecture:
        architecture = self._architecture
        if not self._insertions:
            return architecture
        constants = self.pad_arrays(architecture.constants)
        placeholders = {name: np.broadcast_to(0, shape) for name, shape in self.shapes.items()}
        builder = GraphBuilder(constants | placeholders)
        architecture.graph.interpret(builder.copy_node, {})
        graph, _ = builder.build_graph(architecture.graph.output.name)
        polarities = {name: self._pad_signs(name, signs) for name, signs in architecture.polarities.items()}
        return replace(architecture, graph=graph, constants=constants, polarities=polarities)

    def pad_arrays(self, arrays: Params) -> Params:
        """Pad `arrays`, each of which has the name and the row count of one of the graph's arrays."""
        return {name: self._pad_array(name, array) for name, array in arrays.items()}

    def remove_padding(self, params: Params) -> Params:
        return params | {
            name: np.delete(params[name], slice(index, index + count), axis=0)
            for name, (index, count) in self._insertions.items()
            if name in params
        }

    def _pad_signs(self, name: str, constraint: WeightSigns) -> WeightSigns:
        _, count = self._insertions.get(name, (0, 0))  # Classes follow the bins.
        ordered_rows = tuple(rows + count for rows in constraint.ordered_rows)
        return WeightSigns(self._pad_array(name, constraint.signs), ordered_rows)

    def _pad_array(self, name: str, array: Array) -> Array:
        index, count = self._insertions.get(name, (0, 0))
        return np.insert(array, np.full(count, index), 0, axis=0) if count else array


def _find_per_feature_arrays(graph: Graph) -> list[str] | None:
    """Return the names of the first layers' weights, and of the arrays of element-wise nodes before them.

    Returns:
        `None` if a node before those layers is not one of `ZERO_PRESERVING_OPS`.
    """
    per_feature_nodes, names = {FEATURES}, []
    for node in graph.nodes:
        if per_feature_nodes.isdisjoint(node.inputs):
            continue
        if isinstance(node.op, Dense):
            names.append(node.op.weights)
        elif isinstance(node.op, ZERO_PRESERVING_OPS):
            per_feature_nodes.add(node.name)
            names += node.op.parameter_names
        else:
            return None
    return names
