"""Weights as search variables, for claims about an architecture, and as operands of expressions."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnspec.claims.core.space import Points, Space
from nnspec.compiler.network import Network
from nnspec.compiler.raw_weights import compute_raw_layers
from nnspec.data.preprocessing_state import NumericStats, PreprocessingState
from nnspec.data.splits import Splits
from nnspec.ir.arrays import Params
from nnspec.ir.lazy_jax import jax
from nnspec.model.model import Model
from nnspec.spec.expressions.syntax import ExpressionError
from nnspec.spec.expressions.tree import Weight
from nnspec.spec.schema.spec import Spec

MAX_GENERATED_WEIGHTS = 1_000_000
GENERATED_LAYER_TYPES = ("dense", "dropout", "batch_norm", "activation")
SURROGATE_ACTIVATIONS = {"step": "sigmoid", "sign": "tanh"}


def build_untrained_model(spec: Spec, preprocessing: PreprocessingState, splits: Splits) -> Model:
    """Return the model at its initial weights and without scaling, so that its weights are in raw units."""
    inputs, outputs = (
        {name: _remove_scaling(stats) for name, stats in section.items()}
        for section in (preprocessing.inputs, preprocessing.outputs)
    )
    network = Network(spec, preprocessing.replace_fields(inputs=inputs, outputs=outputs))
    return Model(spec, network.fitted, network.init_numpy_params(spec.training.seed), None, splits, network)


def _remove_scaling(stats: Any) -> Any:
    if not isinstance(stats, NumericStats):
        return stats
    return stats.replace_fields(center=[0.0] * stats.width, scale=[1.0] * stats.width)


def build_surrogate_model(model: Model) -> tuple[Model, list[str]]:
    """Return the model with differentiable surrogates for its hidden thresholds, and those layers' names."""
    surrogates = {
        index: layer.model_copy(update={"activation": SURROGATE_ACTIVATIONS[layer.activation]})
        for index, layer in enumerate(model.spec.hidden)
        if layer.type == "dense" and layer.activation in SURROGATE_ACTIVATIONS and not layer.frozen
    }
    hidden = [surrogates.get(index, layer) for index, layer in enumerate(model.spec.hidden)]
    spec = model.spec.model_copy(update={"hidden": hidden})
    return Model(spec, model.fitted, model.params), [f"hidden.{index}" for index in surrogates]


def get_generated_shapes(network: Network) -> dict[str, tuple[int, ...]]:
    """Return the trainable parameters' shapes, except batch norm's, which fold into the next layer."""
    return {
        name: parameter.initial_value.shape
        for name, parameter in network.parameters.items()
        if parameter.is_learned and not (name.startswith("hidden.") and name.endswith((".scale", ".offset")))
    }


@dataclass(frozen=True, eq=False)
class WeightSpace:
    """The trainable parameters of `model`, flattened into dimensions that range from `lower` to `upper`."""

    model: Model
    lower: float
    upper: float

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        for layer in self.model.spec.hidden:
            if layer.type not in GENERATED_LAYER_TYPES:
                message = f"a claim cannot generate the weights of a network with a `{layer.type}` layer"
                raise ExpressionError(
                    message, "Use dense layers, or make the claim about the trained weights."
                )
        shapes = get_generated_shapes(self.model.network)
        if (count := sum(map(math.prod, shapes.values()))) > MAX_GENERATED_WEIGHTS:
            message = f"the network has {count:,} weights, and a claim can generate {MAX_GENERATED_WEIGHTS:,}"
            raise ExpressionError(message, "Check the claim on the same architecture with fewer units.")
        return shapes

    @cached_property
    def space(self) -> Space:
        return Space.from_bounds(sum(map(math.prod, self.shapes.values())), self.lower, self.upper)

    def broadcast_per_parameter(self, get_value: Callable[[str], float]) -> Points:
        """Return `get_value(parameter_name)` for each dimension."""
        return np.repeat(list(map(get_value, self.shapes)), list(map(math.prod, self.shapes.values())))

    def to_params(self, points: Any, xp: Any = np) -> Params:
        """Return the parameters `[cases, *shape]` that `points` hold, with monotone sign constraints."""
        params, start = {}, 0
        for name, shape in self.shapes.items():
            stop = start + math.prod(shape)
            params[name], start = points[:, start:stop].reshape(-1, *shape).astype(np.float32), stop
        architecture = self.model.network.architecture
        if not architecture.polarities:
            return params
        constrained = jax.vmap(lambda case: architecture.constrain_params(self.model.params | case))(params)
        return {name: xp.asarray(constrained[name]) for name in params}

    def find_dimensions(self, node: Weight) -> NDArray[np.intp]:
        """Return the dimensions that `node` reads unchanged: none if it is frozen or has sign constraints."""
        network = self.model.network
        if _get_parameter_name(network, node) not in self.shapes or network.architecture.polarities:
            return np.zeros(0, np.intp)
        indices = self.to_params(np.arange(len(self.space))[None])
        return np.asarray(get_weight_values(self.model, node, indices)[0], np.intp)

    def build_model(self, point: Points) -> Model:
        params = {name: arrays[0] for name, arrays in self.to_params(point[None]).items()}
        return self.model.with_params(self.model.params | params)


def get_weight_values(model: Model, node: Weight, generated_params: Params) -> Any:
    """Return the value `[cases, size]` of `node` in raw units, which `generated_params` already use."""
    network = model.network
    values = generated_params.get(_get_parameter_name(network, node))
    reads_input = node.source in network.spec.inputs
    if values is None:
        layers = compute_raw_layers(network, model.inference)
        layer = next(layer for layer in layers if layer.name == node.layer)
        weights = layer.weights.T[np.argsort(network.declared_order)] if reads_input else layer.weights.T
        values = (layer.bias if node.source is None else weights)[None]
    if node.source is None:
        values = values[:, None]
    elif reads_input:
        values = values[:, _get_feature_indices(network, node.source)]
    element, unit = (slice(None) if index is None else index for index in (node.element, node.unit))
    return values[:, element, unit].reshape(len(values), -1)


def _get_parameter_name(network: Network, node: Weight) -> str:
    is_output = node.layer in network.spec.outputs
    prefix = f"outputs.{node.layer}" if is_output else node.layer[:-1].replace("[", ".")
    return f"{prefix}.{'bias' if node.source is None else 'weights'}"


def _get_feature_indices(network: Network, name: str) -> list[int]:
    """Return the features that hold an input's values or classes, without its missing indicators."""
    kinds = {index: feature.kind for index, feature in enumerate(network.features) if feature.input == name}
    if set(kinds.values()) - {"value", "class", "missing"}:
        message = f"input {name} has a piecewise-linear encoding or an embedding, so it has no single weight"
        raise ExpressionError(message, "Set `bins: 0` on it, or make the claim about the output.")
    if name in network.fitted.numeric_inputs:
        return list(kinds)[: network.fitted.numeric_inputs[name].width]
    return list(kinds)[: len(network.fitted.categorical_inputs[name].classes)]
