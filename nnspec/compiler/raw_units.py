"""The change of variables between a network's stored values and the raw units of its inputs and outputs."""

from typing import NamedTuple

import numpy as np

from nnspec.compiler.features import CENTERING, FEATURES
from nnspec.compiler.layers import get_layer_node
from nnspec.compiler.network import Network
from nnspec.ir.arrays import Array, Params
from nnspec.ir.ops.ensemble import AveragedDense
from nnspec.ir.ops.linear import Dense
from nnspec.ir.ops.nonlinear import LeakyRelu


class Scaling(NamedTuple):
    """`raw = stored * scale + center`, with arrays `[width]`."""

    center: Array
    scale: Array

    @classmethod
    def create_identity(cls, width: int) -> Scaling:
        return cls(np.zeros(width), np.ones(width))

    @property
    def is_identity(self) -> bool:
        return not self.center.any() and bool((self.scale == 1).all())

    def to_raw(self, stored: Array) -> Array:
        return stored * self.scale + self.center


class RawUnits:
    """Folds scaling into each dense layer that reads the features, or that is a homogeneous output.

    Weights are `[inputs, units]`, and all results are float64. A layer without a bias is never centered.

    Attributes:
        features: The scaling of the features.
        layers: For each dense layer that has parameters, the scaling of its inputs and of its sums.
    """

    def __init__(self, network: Network) -> None:
        graph, self.features = network.architecture.graph, _get_feature_scaling(network)
        outputs = {
            get_layer_node(("outputs", name)): Scaling(head.center, head.scale)
            for name, head in network.architecture.heads.items()
            if isinstance(head.op, LeakyRelu)
        }
        self.layers: dict[str, tuple[Scaling, Scaling]] = {}
        self.reads_raw_inputs = False
        for node in [*graph.find_nodes(Dense), *graph.find_nodes(AveragedDense)]:
            if f"{node.name}.weights" in network.parameters:
                source, reads_features = graph[node.inputs[0]], node.inputs[0] in (FEATURES, CENTERING)
                self.reads_raw_inputs |= reads_features
                self.layers[node.name] = (
                    self.features if reads_features else Scaling.create_identity(source.type.width),
                    outputs.get(node.name, Scaling.create_identity(node.type.width)),
                )

    @property
    def is_identity(self) -> bool:
        return all(scaling.is_identity for pair in self.layers.values() for scaling in pair)

    def to_raw_params(self, stored: Params) -> Params:
        raw = {name: np.asarray(array, float) for name, array in stored.items()}
        for layer, (inputs, sums) in self.layers.items():
            weights, bias = f"{layer}.weights", f"{layer}.bias"
            raw[weights] = raw[weights] * sums.scale / inputs.scale[:, None]
            if bias in raw:
                raw[bias] = sums.to_raw(raw[bias]) - inputs.center @ raw[weights]
        return raw

    def to_stored_params(self, raw: Params) -> Params:
        """The inverse of `to_raw_params`."""
        stored = dict(raw)
        for layer, (inputs, sums) in self.layers.items():
            weights, bias = f"{layer}.weights", f"{layer}.bias"
            stored[weights] = raw[weights] * inputs.scale[:, None] / sums.scale
            if bias in raw:
                stored[bias] = (raw[bias] + inputs.center @ raw[weights] - sums.center) / sums.scale
        return stored

    def to_raw_gradients(self, stored: Params) -> Params:
        """Return the gradients with respect to raw parameters, from those with respect to stored ones."""
        raw = {name: np.asarray(array, float) for name, array in stored.items()}
        for layer, (inputs, sums) in self.layers.items():
            weights, bias = f"{layer}.weights", f"{layer}.bias"
            if weights in raw:
                raw[weights] = raw[weights] * inputs.scale[:, None] / sums.scale
            if bias in raw:
                raw[bias] = raw[bias] / sums.scale
                raw[weights] += np.outer(inputs.center, raw[bias])
        return raw

    def get_sum_scaling(self, layer: str, width: int) -> Scaling:
        return self.layers[layer][1] if layer in self.layers else Scaling.create_identity(width)


def _get_feature_scaling(network: Network) -> Scaling:
    """Numbers come first among the features, and then any bins, which the node `CENTERING` shifts."""
    scaling = Scaling.create_identity(len(network.features))
    if (offset := network.architecture.constants.get(f"{CENTERING}.offset")) is not None:
        scaling.center[:] = -offset
    for name, columns in network.fitted.column_slices.items():
        stats = network.fitted.numeric_inputs[name]
        scaling.center[columns], scaling.scale[columns] = stats.center, stats.scale
    return scaling
