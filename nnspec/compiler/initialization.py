"""The initial values of a layer's parameters."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nnspec.data.defaults import get_outer_layer_gain
from nnspec.ir.arrays import Array
from nnspec.spec.schema.base import KeyPath
from nnspec.spec.schema.layers import Conv2dLayer, DenseBase, DenseLayer, starts_with_dense
from nnspec.spec.schema.spec import Spec

EMBEDDING_LIMIT = 0.05
SYMMETRIC_ACTIVATIONS = ("linear", "sigmoid", "tanh", "step", "sign")

VARIANCES: dict[str, Callable[[int, int], float]] = {
    "glorot": lambda fan_in, fan_out: 2 / (fan_in + fan_out),
    "he": lambda fan_in, _: 2 / fan_in,
    "lecun": lambda fan_in, _: 1 / fan_in,
    "zeros": lambda *_: 0.0,
}
"""The variance of the initial weights, by initializer."""


class Parameter(NamedTuple):
    """An array that starts at `initial_value` plus uniform noise in `[-uniform_limit, uniform_limit]`."""

    initial_value: Array
    uniform_limit: float = 0.0
    is_learned: bool = True


def compute_uniform_limit(initializer: str, fan_in: int, fan_out: int) -> float:
    """Return the half-width of the uniform distribution that has the variance of `initializer`."""
    return math.sqrt(3 * VARIANCES[initializer](fan_in, fan_out))


def initialize_layer_norm(width: int) -> dict[str, Parameter]:
    return {"scale": Parameter(np.ones(width, np.float32)), "offset": Parameter(np.zeros(width, np.float32))}


def initialize_batch_norm(width: int) -> dict[str, Parameter]:
    return initialize_layer_norm(width) | {
        "mean": Parameter(np.zeros(width, np.float32), is_learned=False),
        "variance": Parameter(np.ones(width, np.float32), is_learned=False),
    }


def initialize_conv2d(layer: Conv2dLayer, size: tuple[int, int], channel_count: int) -> dict[str, Parameter]:
    """Return the `weights` `[*size, channel_count // groups, filters]` and the `bias` of a convolution."""
    shape = (*size, channel_count // layer.groups, layer.filters)
    fan_in, fan_out = math.prod(shape[:3]), math.prod(size) * layer.filters // layer.groups
    initializer = layer.initializer or ("glorot" if layer.activation in SYMMETRIC_ACTIVATIONS else "he")
    limit = compute_uniform_limit(initializer, fan_in, fan_out)
    return {
        "weights": Parameter(np.broadcast_to(np.float32(0), shape), limit, not layer.frozen),
        "bias": Parameter(np.zeros(layer.filters, np.float32), is_learned=not layer.frozen),
    }


def initialize_dense(
    spec: Spec, path: KeyPath, layer: DenseBase, shape: tuple[int, int], has_embeddings: bool
) -> dict[str, Parameter]:
    """Return the `weights` `[inputs, units]` and `bias` of the hidden layer or output at `path`."""
    is_first = path in spec.first_layers and starts_with_dense(spec.hidden)
    is_hidden, is_learned = isinstance(layer, DenseLayer), not layer.frozen
    if isinstance(layer, DenseLayer):
        initializer = "glorot" if layer.activation in SYMMETRIC_ACTIVATIONS and not is_first else "he"
    else:
        # A lone layer has no symmetry to break, and the perceptron's bound assumes a start from zero.
        is_zero = spec.training.rule == "perceptron" or not (spec.has_hidden_units or has_embeddings)
        initializer = "zeros" if is_zero else "glorot"
    limit = 0.0 if layer.weights else compute_uniform_limit(layer.initializer or initializer, *shape)
    if layer.initializer is None and (is_first or not is_hidden):
        limit *= get_outer_layer_gain(spec)
    # Without random biases, every unit of the first layer would have its kink at the inputs' mean.
    has_random_bias = is_first and is_hidden and layer.bias is True and layer.initializer is None
    weights = (
        np.array(layer.weights, np.float32).T if layer.weights else np.broadcast_to(np.float32(0), shape)
    )
    bias = np.array(layer.declared_bias or np.zeros(shape[1]), np.float32)
    return {
        "weights": Parameter(weights, limit, is_learned),
        "bias": Parameter(bias, limit * has_random_bias, is_learned),
    }
