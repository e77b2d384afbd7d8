"""A network without its weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from nnspec.compiler.constraint_layers import use_training_clamps
from nnspec.compiler.heads import STATIC, Head
from nnspec.compiler.inference import InferenceModel
from nnspec.compiler.lowering import LOGITS
from nnspec.compiler.monotone import Polarities, apply_polarities
from nnspec.ir.arrays import Array, Params
from nnspec.ir.graph import Graph, Node
from nnspec.ir.lazy_jax import jax, jnp, register_dataclass
from nnspec.ir.ops.ensemble import AveragedDense, GroupedDense
from nnspec.ir.ops.training import TrainingContext, TrainingOp
from nnspec.ir.passes import convert_to_inference


@register_dataclass
@dataclass(frozen=True)
class Architecture:
    """A pytree whose graph is static and whose fitted values are arrays, so refitting compiles nothing."""

    constants: Params
    heads: dict[str, Head]
    polarities: Polarities
    graph: Graph = field(metadata=STATIC)
    frozen: tuple[str, ...] = field(metadata=STATIC)
    """The parameters that get no gradient."""
    losses: tuple[tuple[str, str], ...] = field(metadata=STATIC)
    """Each output's name and the name of its loss."""

    @property
    def is_ensemble(self) -> bool:
        return bool(self.graph.find_nodes(AveragedDense))

    def constrain_params(self, params: Params) -> Params:
        """Return the effective weights. A model stores these, so that a proof can read their signs."""
        return params | {
            name: apply_polarities(params[name], signs) for name, signs in self.polarities.items()
        }

    def to_inference(self, params: Params) -> InferenceModel:
        """Return the form that predicts, from effective weights. NumPy arrays stay NumPy arrays."""
        return InferenceModel(*convert_to_inference(self.graph, self._bind_params(params)), self.heads)

    def count_blocks(self, params: Params) -> dict[str, int]:
        """Return the member count by node, for each layer whose inference form is block-diagonal."""
        return {
            node.name: len(params[node.op.weights])
            for node in self.graph.nodes
            if isinstance(node.op, GroupedDense)
        }

    def apply_training(
        self, params: Params, inputs: Mapping[str, Array], context: TrainingContext
    ) -> tuple[dict[str, Array], Params]:
        """Run the graph in training mode.

        Args:
            params: The effective weights.
            inputs: The values of the graph's inputs, and of any other nodes that are already known.
            context: The random key for dropout, and the row mask for batch norm.

        Returns:
            Each output's logits `[rows, width]`, and batch norm's statistics by parameter name.
        """
        values, statistics = self.evaluate_training(params, inputs, context)
        return {name: values[f"{LOGITS}.{name}"] for name in self.heads}, statistics

    def apply_members(
        self, params: Params, inputs: Mapping[str, Array], context: TrainingContext
    ) -> tuple[dict[str, Array], Params]:
        """As `apply_training` for an ensemble, with each member's own logits `[members, rows, width]`."""
        values, statistics = self.evaluate_training(params, inputs, context)
        bound_params, member_values, shared_values = self._bind_params(params), {}, {}
        for node in self.graph.nodes:
            if isinstance(node.op, AveragedDense):
                members = node.op.apply_members(bound_params, values[node.inputs[0]])
                if node.name in inputs:  # A known mean shifts all members equally.
                    members += inputs[node.name][None] - members.mean(axis=0, keepdims=True)
                member_values[node.name] = members
            elif not member_values:  # The outputs follow the encoder and the hidden layers.
                shared_values[node.name] = values[node.name]

        def compute_logits(outputs: dict[str, Array]) -> dict[str, Array]:
            return self.apply_training(params, shared_values | outputs, context)[0]

        return jax.vmap(compute_logits)(member_values), statistics

    def evaluate_training(
        self, params: Params, inputs: Mapping[str, Array], context: TrainingContext
    ) -> tuple[dict[str, Array], Params]:
        """As `apply_training`, but with the value of every node in place of the logits."""
        params = self._bind_params(params)
        statistics: Params = {}

        def apply_node(node: Node, *operands: Array) -> Array:
            if not isinstance(node.op, TrainingOp):
                return node.op.apply(params, *operands)
            result, batch_statistics = node.op.apply_training(params, context, *operands)
            statistics.update(batch_statistics)
            return result

        return use_training_clamps(self.graph).interpret(apply_node, inputs), statistics

    def compute_row_losses(
        self, logits: Mapping[str, Array], targets: Mapping[str, Array], class_weights: Mapping[str, Array]
    ) -> Array:
        """Return each row's weighted loss `[rows]`, summed over the outputs."""
        # It imports optax, which prediction does not need.
        from nnspec.compiler.losses import compute_output_losses

        total = jnp.zeros((), jnp.float32)
        for name, loss in self.losses:
            losses = compute_output_losses(name, loss, self.heads[name], logits[name], targets)
            if name in class_weights:
                losses *= jnp.take(class_weights[name], targets[name], mode="clip")
            total += losses
        return total

    def _bind_params(self, params: Params) -> Params:
        traced = (name for name in self.frozen if not isinstance(params[name], np.ndarray))
        return self.constants | params | {name: jax.lax.stop_gradient(params[name]) for name in traced}
