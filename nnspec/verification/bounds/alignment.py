"""Re-expressing a network on another encoding of its inputs, so that two networks can share one."""

import numpy as np

from nnspec.ir.graph import GraphBuilder, Input, Node, TensorType
from nnspec.ir.ops.linear import Dense, LinearOp
from nnspec.ir.passes import rewrite_graph
from nnspec.verification.bounds.backward import INPUT
from nnspec.verification.bounds.boxes import Boxes, FloatArray, IndexArray
from nnspec.verification.bounds.folding import validate_first_layer_size
from nnspec.verification.bounds.network import BoundedNetwork, InputEncoding
from nnspec.verification.bounds.rounding import UNDERFLOW_ERROR, ErrorModel


def reencode_inputs(
    network: BoundedNetwork, encoding: InputEncoding, dimensions: IndexArray, knot_points: FloatArray
) -> BoundedNetwork:
    """Return a network that computes the same function from the features of `encoding`.

    Args:
        network: Its features must be linear between adjacent knots of `encoding`, and its coordinate must
            equal the new one on each dimension that `encoding` does not encode.
        encoding: The new encoding.
        dimensions: The new dimension that each of the network's dimensions reads.
        knot_points: `encoding.knot_points` in the network's own coordinates.

    Raises:
        UnsupportedClaimError: If a first layer would be too large.
    """
    old = network.origin, network.encoded_dimensions, network.knots, knot_points, dimensions
    new = *encoding, encoding.knot_points, np.arange(len(encoding.origin))
    if all(map(np.array_equal, old, new, strict=True)):
        return network
    boxes = network.encode_boxes(Boxes(knot_points, knot_points))
    features = np.hstack([boxes.lower, boxes.lower_features.reshape(len(knot_points), -1)])
    knot_sources = dimensions[network.encoded_dimensions].repeat(network.knots.shape[1])
    sources, errors = np.concatenate([dimensions, knot_sources]), dict(network.errors)
    is_linear = ~np.isin(sources, encoding.encoded_dimensions)

    def reencode_node(builder: GraphBuilder, node: Node, *inputs: str) -> str | None:
        if node.name == INPUT:
            return builder.add_node(INPUT, Input(TensorType(encoding.feature_count)))
        if node.name not in network.first_layers:
            return None
        validate_first_layer_size(max(encoding.feature_count, len(sources)) * node.type.width)
        assert isinstance(node.op, LinearOp)
        units, input_type = np.arange(node.type.width), network.graph[INPUT].type
        weights = node.op.get_coefficients(network.params, units, input_type)[0].T
        rows = [np.zeros((len(encoding.origin), node.type.width))]
        rows[0][sources[is_linear]] = weights[is_linear]
        rows += [
            features[:, sources == index] @ weights[sources == index] for index in encoding.encoded_dimensions
        ]
        bias = network.parameters.constants[node.name] + features[0, is_linear] @ weights[is_linear]
        # The terms that moved into the bias or the knots still round. The bias may also cancel against them.
        moved_magnitude = 2 * abs(boxes.lower).max(0) @ abs(weights[: len(dimensions)])
        name, error = f"{node.name}/aligned", errors.pop(node.name, ErrorModel())
        # A positive absolute error disables the exact analyses of signs and integrality for this node.
        errors[name] = error._replace(
            absolute=error.absolute + UNDERFLOW_ERROR,
            folded_magnitude=error.folded_magnitude + moved_magnitude,
        )
        return builder.add_layer(name, Dense, INPUT, weights=np.vstack(rows), bias=bias)

    graph, params = rewrite_graph(network.graph, network.params, reencode_node)
    return BoundedNetwork(graph, params, errors, network.unit_roundoff, *encoding)
