"""The cost of one row's forward pass, from which budgets and batch sizes are derived."""

from math import prod

from nnspec.ir.arrays import Params
from nnspec.ir.graph import Graph, Node
from nnspec.ir.ops.linear import Dense
from nnspec.ir.ops.spatial import Conv2d, SpatialOp

MAX_BATCH_ELEMENTS = 2**23
"""The limit on the elements that spatial operators compute in one forward pass outside training."""


def count_multiply_adds(graph: Graph, params: Params) -> int:
    """Count the multiply-adds of dense layers and convolutions, and the operations of pooling."""

    def get_fan_in(node: Node) -> int:
        if isinstance(node.op, Dense | Conv2d):
            return int(prod(params[node.op.weights].shape[:-1]))
        return prod(node.op.window.size) if isinstance(node.op, SpatialOp) else 0

    return sum(node.type.width * get_fan_in(node) for node in graph.nodes)


def get_max_batch_size(graph: Graph) -> int:
    """Return how many rows' feature maps fit in `MAX_BATCH_ELEMENTS`."""
    row_size = sum(node.type.width for node in graph.find_nodes(SpatialOp))
    return max(MAX_BATCH_ELEMENTS // max(row_size, 1), 1)
