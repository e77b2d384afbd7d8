"""The names of units and of single parameters, as claims write them."""

from collections.abc import Iterable

import numpy as np

from nnspec.compiler.features import FEATURES
from nnspec.compiler.network import Network
from nnspec.data.preprocessing_state import CategoricalStats
from nnspec.ir.ops.linear import Dense


def list_unit_labels(network: Network, node_name: str) -> list[str]:
    """Return a label for each element of a node. An activation or a dropout takes those of its input."""
    graph = network.architecture.graph
    node, (section, *keys) = graph[node_name], node_name.split(".")
    if node_name == FEATURES:
        return [feature.label for feature in network.features]
    if section == "outputs":
        stats, name = network.fitted.outputs[keys[0]], keys[0]
        if network.architecture.heads[name].is_scalar:
            return [name]
        elements = stats.classes if isinstance(stats, CategoricalStats) else range(node.type.width)
        return [f"{name}[{element}]" for element in elements]
    has_parameters = section == "hidden" and node.op.parameter_names
    if not has_parameters and graph.get_input_types(node) == [node.type]:
        return list_unit_labels(network, node.inputs[0])
    layer = section + "".join(f"[{key}]" for key in keys if key.isdigit())
    return [f"{layer}[{index}]" for index in range(node.type.width)]


def list_parameter_elements(network: Network, names: Iterable[str]) -> list[tuple[str, tuple[int, ...], str]]:
    """Return the parameter's name, the index and the label of each element of the parameters `names`."""
    return [(name, index, label) for name in names for index, label in _list_element_labels(network, name)]


def _list_element_labels(network: Network, name: str) -> list[tuple[tuple[int, ...], str]]:
    """Return the index and the label of each element of the parameter `name`, unit by unit."""
    layer, _, kind = name.rpartition(".")
    dense_nodes = {node.name: node for node in network.architecture.graph.find_nodes(Dense)}
    if layer not in dense_nodes:
        shape = network.parameters[name].initial_value.shape
        return [(index, f"{name}{list(index)}") for index in np.ndindex(shape)]
    units = list(enumerate(list_unit_labels(network, layer)))
    if kind == "bias":
        return [((column,), f"bias({unit})") for column, unit in units]
    sources = list(enumerate(list_unit_labels(network, dense_nodes[layer].inputs[0])))
    return [((row, column), f"weight({unit}, {source})") for column, unit in units for row, source in sources]
