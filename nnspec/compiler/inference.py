"""A network with its weights, in the one form that prediction, export and proofs all read."""

from dataclasses import dataclass, field

import numpy as np

from nnspec.compiler.features import get_graph_inputs
from nnspec.compiler.heads import Head, split_by_head
from nnspec.compiler.lowering import LOGITS, PREDICTIONS
from nnspec.data.encoding import InputBatch
from nnspec.ir.arrays import Array, Params
from nnspec.ir.graph import Graph
from nnspec.ir.lazy_jax import register_dataclass
from nnspec.ir.ops.linear import Dense


@register_dataclass
@dataclass(frozen=True)
class InferenceModel:
    """A pytree. Passed to `jit` as an argument, models with equal graphs share a compilation."""

    graph: Graph = field(metadata={"static": True})
    params: Params
    heads: dict[str, Head]

    @property
    def dense_shapes(self) -> list[tuple[int, int]]:
        """The input size and the unit count of each dense layer."""
        return [
            (self.graph[node.inputs[0]].type.width, node.type.width) for node in self.graph.find_nodes(Dense)
        ]

    def is_identical(self, other: InferenceModel) -> bool:
        """Return whether `other` runs the same operations on equal arrays."""
        if self.graph != other.graph or list(self.heads) != list(other.heads):
            return False
        pairs = [(array, other.params[name]) for name, array in self.params.items()]
        for name, head in self.heads.items():
            pairs += zip(vars(head).values(), vars(other.heads[name]).values(), strict=True)
        return all(np.array_equal(*pair) for pair in pairs)

    def evaluate_nodes(self, batch: InputBatch) -> dict[str, Array]:
        """Return each node's value `[..., width]`."""
        return self.graph.evaluate(self.params, get_graph_inputs(batch))

    def split_outputs(self, columns: Array) -> dict[str, Array]:
        """Return each output's columns of the node `LOGITS` or `PREDICTIONS`."""
        return split_by_head(self.heads, columns)

    def compute_logits(self, batch: InputBatch) -> dict[str, Array]:
        return self.split_outputs(self.evaluate_nodes(batch)[LOGITS])

    def compute_outputs(self, batch: InputBatch) -> dict[str, Array]:
        """Return each output's number in raw units, or its probability."""
        predictions = self.split_outputs(self.evaluate_nodes(batch)[PREDICTIONS])
        # Under `jax_enable_x64`, a head's center and scale stay float64.
        return {
            name: self.heads[name].to_raw_units(values).astype(values.dtype)
            for name, values in predictions.items()
        }
