"""Products of networks that share some inputs: of copies of one (self-composition), or of different ones."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from nnspec.ir.graph import GraphBuilder, Input, Node, TensorType
from nnspec.ir.ops.linear import Concat, Dense, Gather
from nnspec.verification.bounds.backward import INPUT
from nnspec.verification.bounds.boxes import IndexArray
from nnspec.verification.bounds.network import BoundedNetwork
from nnspec.verification.bounds.rounding import ErrorModel


def get_copy_name(name: str, copy_index: int) -> str:
    """Return the name of a node or an array of one factor of a product. The first factor keeps the name."""
    return f"{name}/copy{copy_index}" if copy_index else name


def build_product_network(
    networks: Sequence[BoundedNetwork], dimension_maps: Sequence[IndexArray], dimension_count: int
) -> BoundedNetwork:
    """Return a network whose output and `activations` concatenate those of `networks`.

    Args:
        networks: The factors. They have one knot count, and the same origin and knots on a shared dimension.
            `alignment.reencode_inputs` establishes that.
        dimension_maps: For each network, the new dimension that each of its dimensions reads.
        dimension_count: The number of new dimensions. No network needs to read all of them.
    """
    factors, knot_count = list(zip(networks, dimension_maps, strict=True)), networks[0].knots.shape[1]
    encoded = np.unique(np.concatenate([indices[network.encoded_dimensions] for network, indices in factors]))
    origin, knots = np.zeros(dimension_count), np.zeros((len(encoded), knot_count))
    builder, feature_count, outputs = GraphBuilder(), dimension_count + knots.size, []
    errors: dict[str, ErrorModel] = {}
    builder.add_node(INPUT, Input(TensorType(feature_count)))

    def copy_node(copy_index: int, feature_indices: IndexArray, node: Node, *inputs: str) -> str:
        network, name = networks[copy_index], get_copy_name(node.name, copy_index)
        if node.name in network.first_layers and isinstance(node.op, Dense):
            name += "/widened"  # Its arrays get new names, since another node may share the originals.
            weights = np.zeros((feature_count, node.type.width))
            weights[feature_indices] = network.params[node.op.weights]
            builder.add_layer(name, Dense, INPUT, weights=weights, bias=network.params[node.op.bias])
        else:
            if node.name in network.first_layers:
                inputs = (builder.add_layer(f"{name}/inputs", Gather, INPUT, indices=feature_indices),)
            arrays = {key: value for key, value in vars(node.op).items() if isinstance(value, str)}
            renamed = {key: get_copy_name(value, copy_index) for key, value in arrays.items()}
            builder.params |= {renamed[key]: network.params[value] for key, value in arrays.items()}
            builder.add_node(name, replace(node.op, **renamed), *inputs)
        if node.name in network.errors:
            errors[name] = network.errors[node.name]
        return name

    for copy_index, (network, dimensions) in enumerate(factors):
        encoded_indices = np.searchsorted(encoded, dimensions[network.encoded_dimensions])
        origin[dimensions], knots[encoded_indices] = network.origin, network.knots
        knot_indices = dimension_count + encoded_indices[:, None] * knot_count + np.arange(knot_count)
        rule = partial(copy_node, copy_index, np.concatenate([dimensions, knot_indices.ravel()]))
        outputs.append(network.graph.interpret(rule, {INPUT: INPUT})[network.graph.output.name])
    graph, params = builder.build_graph(builder.add_node("product", Concat(), *outputs))
    unit_roundoff = max(network.unit_roundoff for network in networks)
    return BoundedNetwork(graph, params, errors, unit_roundoff, origin, encoded, knots)
