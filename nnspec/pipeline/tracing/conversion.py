"""From an observed step, in the network's own units, to a `TraceStep` in raw units."""

from typing import Any

import numpy as np

from nnspec.claims.core.domain import Domain, to_json_number
from nnspec.compiler.layers import get_activation_node, get_layer_node
from nnspec.compiler.losses import compute_margins
from nnspec.compiler.lowering import LOGITS
from nnspec.compiler.network import Network
from nnspec.compiler.raw_units import RawUnits
from nnspec.data.core.classes import MISSING, UNSEEN
from nnspec.data.preprocessing_state import CategoricalStats
from nnspec.data.training_config import TrainingConfig
from nnspec.ir.arrays import Array, Params
from nnspec.ir.ops.nonlinear import OUTPUT_ACTIVATIONS
from nnspec.pipeline.tracing.steps import TraceStep
from nnspec.spec.schema.layers import walk_layers
from nnspec.training.batches import Batch
from nnspec.training.replay import Observation, ReplayedStep

LOSS_DEGREES = {"mse": 2, "mae": 1, "quantile": 1}
"""Multiplying predictions and targets by `s` multiplies each of these losses by `s ** degree`."""
TARGET_DIGITS = 7
"""The significant digits of a target that its float32 encoding retains."""


class StepConverter:
    """Converts the steps of one training.

    Attributes:
        sum_nodes: The layers that have weighted sums, in forward order.
        value_nodes: Every node whose value a step shows.
        loss_factor: Converts the loss to raw units, or is `None` if no single factor does.
    """

    def __init__(self, network: Network, config: TrainingConfig) -> None:
        self._network, self._config, self.units = network, config, RawUnits(network)
        spec, node_names = network.spec, {node.name for node in network.architecture.graph.nodes}
        self._domain = Domain.from_spec(spec, network.fitted)
        self._hidden_results: dict[str, str] = {}
        for path, _ in walk_layers(spec.hidden):
            results = [
                name for name in (get_activation_node(path), get_layer_node(path)) if name in node_names
            ]
            self._hidden_results |= {get_layer_node(path): name for name in results[:1]}
        layers = [*self._hidden_results, *(get_layer_node(("outputs", name)) for name in spec.outputs)]
        self.sum_nodes = tuple(layer for layer in layers if f"{layer}.weights" in network.parameters)
        logits = (f"{LOGITS}.{name}" for name in spec.outputs)
        self.value_nodes = tuple(dict.fromkeys((*self.sum_nodes, *self._hidden_results.values(), *logits)))
        self.loss_factor = _get_loss_factor(network)

    def convert_params(self, stored: Params) -> Params:
        return self.units.to_raw_params(self._sort_params(stored))

    def convert_step(self, step_number: int, replayed: ReplayedStep) -> TraceStep:
        observation, factor = replayed.observation, self.loss_factor or 1.0
        before, after = map(self.convert_params, (observation.params_before, observation.params_after))
        gradients = self.units.to_raw_gradients(self._sort_params(observation.gradients))
        pre_activations, error_signals = {}, {}
        for layer in self.sum_nodes:
            scaling = self.units.get_sum_scaling(layer, observation.values[layer].shape[-1])
            pre_activations[layer] = scaling.to_raw(observation.values[layer])
            error_signals[layer] = observation.error_signals[layer] / scaling.scale * factor
        return TraceStep(
            step=step_number,
            epoch=replayed.epoch,
            rows=replayed.row_indices.tolist(),
            inputs=self._decode_inputs(replayed.batch),
            targets={name: self._decode_targets(name, replayed.batch) for name in self._network.spec.outputs},
            pre_activations=pre_activations,
            activations=self._convert_activations(observation),
            row_losses=observation.row_losses.astype(float) * factor,
            loss=float(observation.objective) * factor,
            error_signals=error_signals,
            gradients={name: gradient * factor for name, gradient in gradients.items()},
            learning_rate=None
            if self._config.optimizer == "lbfgs"
            else float(str(observation.learning_rate)),
            updates={name: after[name] - before[name] for name in after},
            parameters=after,
            stored_parameters=self._sort_params(observation.params_after),
            mistakes=self._find_mistakes(replayed) if self._config.rule == "perceptron" else None,
        )

    def _sort_params(self, params: Params) -> Params:
        """Restore the forward order, since `jit` sorts keys."""
        return {name: params[name] for name in self._network.parameters if name in params}

    def _convert_activations(self, observation: Observation) -> dict[str, Array]:
        values = {name: array.astype(float) for name, array in observation.values.items()}
        activations = {layer: values[node] for layer, node in self._hidden_results.items()}
        for name, head in self._network.architecture.heads.items():
            activated = OUTPUT_ACTIVATIONS[head.activation].apply({}, values[f"{LOGITS}.{name}"])
            activations[get_layer_node(("outputs", name))] = activated * head.scale + head.center
        return activations

    def _decode_inputs(self, batch: Batch) -> dict[str, list[Any]]:
        fitted, codes = self._network.fitted, batch.inputs.codes
        numbers = batch.inputs.numbers.astype(str).astype(float)  # A float32 0.1 reads as 0.1 again.
        class_counts = np.array([len(stats.classes) for stats in fitted.categorical_inputs.values()], float)
        classes = np.select([codes == MISSING, codes == UNSEEN], [np.nan, class_counts], codes.astype(float))
        rows = self._domain.to_rows(np.hstack([numbers + fitted.float64_offset, classes]))
        return {name: [row[name] for row in rows] for name in self._network.spec.inputs}

    def _decode_targets(self, name: str, batch: Batch) -> list[Any]:
        stats, head = self._network.fitted.outputs[name], self._network.architecture.heads[name]
        if isinstance(stats, CategoricalStats):
            return [stats.classes[index] for index in batch.targets[name]]
        stored = batch.targets[name].astype(float)
        # Scaling has rounded each target at the magnitude of its distance from the center.
        magnitudes = np.floor(np.log10(np.where(stored == 0, 1, abs(stored)) * head.scale)).astype(int)
        round_values = np.vectorize(lambda value, digits: to_json_number(round(value, digits)), [object])
        targets = round_values(stored * head.scale + head.center, TARGET_DIGITS - 1 - magnitudes)
        return list((targets[:, 0] if head.is_scalar else targets).tolist())

    def _find_mistakes(self, replayed: ReplayedStep) -> list[int]:
        margins = [
            compute_margins(
                head, replayed.observation.values[f"{LOGITS}.{name}"], replayed.batch.targets[name]
            )
            for name, head in self._network.architecture.heads.items()
        ]
        return list(replayed.row_indices[(np.stack(margins) <= 0).any(axis=0)].tolist())


def _get_loss_factor(network: Network) -> float | None:
    factors = {
        float(scale) ** LOSS_DEGREES[loss] if loss in LOSS_DEGREES else 1.0 if scale == 1 else None
        for name, loss in network.architecture.losses
        for scale in network.architecture.heads[name].scale
    }
    return factors.pop() if len(factors) == 1 else None
