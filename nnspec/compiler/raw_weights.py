"""A network's weights in the raw units of its inputs and outputs."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nnspec.compiler import constraint_layers
from nnspec.compiler.inference import InferenceModel
from nnspec.compiler.layers import get_layer_node
from nnspec.compiler.network import Network
from nnspec.data.preprocessing_state import CategoricalStats
from nnspec.ir.graph import Node
from nnspec.ir.ops.linear import Dense
from nnspec.ir.ops.nonlinear import EXP, LeakyRelu
from nnspec.spec.schema.layers import DenseLayer, starts_with_dense


@dataclass(frozen=True)
class RawLayer:
    """A dense layer or an output, as a spec would write it."""

    name: str
    """`hidden[0]`, or the output's name."""
    activation: str
    input_labels: list[str]
    unit_labels: list[str]
    weights: NDArray[np.float64]
    """`[units, inputs]`."""
    bias: NDArray[np.float64]


def compute_raw_layers(network: Network, inference: InferenceModel) -> list[RawLayer]:
    """Return each top-level dense layer and output, with scaling folded into the first and the outputs.

    The inputs' scaling is folded only into a layer that reads them directly.
    An output's scaling is folded only if its activation is positively homogeneous, or is `exp`.
    """
    spec, graph = network.spec, inference.graph
    input_labels = [network.features[index].label for index in network.declared_order]
    reads_features = starts_with_dense(spec.hidden)
    layers: list[RawLayer] = []

    def read_layer(node: Node) -> tuple[NDArray[np.float64], NDArray[np.float64], list[str]]:
        assert isinstance(node.op, Dense)
        weights, bias = (np.array(inference.params[name], float) for name in (node.op.weights, node.op.bias))
        if reads_features and not layers:
            return *_fold_input_scaling(network, weights.T, bias), input_labels
        return weights.T, bias, input_labels or [f"input[{index}]" for index in range(len(weights))]

    for index, layer in enumerate(spec.hidden):
        if isinstance(layer, DenseLayer):
            weights, bias, labels = read_layer(graph[get_layer_node(("hidden", index))])
            input_labels = [f"hidden[{index}][{unit}]" for unit in range(len(bias))]
            layers.append(RawLayer(f"hidden[{index}]", layer.activation, labels, input_labels, weights, bias))
        elif layer.type not in ("dropout", "batch_norm"):
            input_labels = []
    dense_nodes = (
        node for node in graph.find_nodes(Dense) if not node.name.startswith(constraint_layers.PREFIX)
    )
    weights, biases, input_labels = read_layer([*dense_nodes][-1])
    if rescaling := network.fitted.constraints and network.fitted.constraints.rescaling:
        gains = np.array(rescaling.gains)
        weights, biases = weights * gains[:, None], biases * gains + rescaling.offsets
    for name, head in network.architecture.heads.items():
        matrix, bias = weights[head.start : head.stop], biases[head.start : head.stop]
        if isinstance(head.op, LeakyRelu):
            matrix, bias = matrix * head.scale[:, None], bias * head.scale + head.center
        elif head.op == EXP:
            bias = bias + np.log(head.scale)
        stats = network.fitted.outputs[name]
        elements = stats.classes if isinstance(stats, CategoricalStats) else range(len(bias))
        unit_labels = [name] if head.is_scalar else [f"{name}[{element}]" for element in elements]
        layers.append(RawLayer(name, head.activation, input_labels, unit_labels, matrix, bias))
    return layers


def _fold_input_scaling(
    network: Network, weights: NDArray[np.float64], bias: NDArray[np.float64]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the first layer's `weights` `[units, features]` and `bias` for raw inputs in declared order."""
    numeric_inputs = network.fitted.numeric_inputs.values()
    centers = np.concatenate([np.zeros(0), *(stats.center for stats in numeric_inputs)])
    weights[:, : len(centers)] /= np.concatenate([np.zeros(0), *(stats.scale for stats in numeric_inputs)])
    return weights[:, network.declared_order], bias - weights[:, : len(centers)] @ centers
