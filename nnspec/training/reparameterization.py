"""Changes of coordinates under which Adam trains interval bounds well. Only the updates change."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import optax

from nnspec.compiler.architecture import Architecture
from nnspec.ir.arrays import Array, Params
from nnspec.ir.ops.linear import Dense
from nnspec.ir.ops.spatial import Conv2d
from nnspec.training.optimizers import get_decay_mask

ROOT_OFFSET = 0.01
"""It lets a weight of exactly 0 move."""

type InputMeans = dict[tuple[str, str], Array]
"""By the names of a layer's weights and bias, the mean of each of its inputs or input channels."""


def reparameterize_weights(optimizer: Any) -> Any:
    """Return `optimizer` acting on roots `u` of the weights, with `w = u * (|u| + ROOT_OFFSET)`.

    This is Powerpropagation. A weight's step grows with its size, so the weights near 0 stay there. Otherwise
    Adam moves each of them by the learning rate, and an interval's width sums all that noise.
    """

    def update(gradients: Params, state: Any, params: Params) -> tuple[Params, Any]:
        names = [name for name, is_weight in get_decay_mask(params).items() if is_weight]
        slopes = {name: jnp.sqrt(ROOT_OFFSET**2 + 4 * jnp.abs(params[name])) for name in names}
        roots = {name: 2 * params[name] / (slopes[name] + ROOT_OFFSET) for name in names}
        root_gradients = {name: gradients[name] * slopes[name] for name in names}
        updates, state = optimizer.update(gradients | root_gradients, state, params | roots)
        for name in names:
            root = roots[name] + updates[name]
            updates[name] = root * (jnp.abs(root) + ROOT_OFFSET) - params[name]
        return updates, state

    return optax.GradientTransformation(optimizer.init, update)


def center_layer_inputs(optimizer: Any, input_means: InputMeans) -> Any:
    """Return `optimizer` acting as if each layer subtracted the mean of its inputs.

    A step in the weights then leaves each unit's mean unchanged. Otherwise the interval loss switches most
    ReLUs off for good.
    """

    def update(gradients: Params, state: Any, params: Params) -> tuple[Params, Any]:
        layers = {
            (weights, bias): jnp.broadcast_to(means, params[weights].shape[:-1])
            for (weights, bias), means in input_means.items()
            if weights in params and bias in params
        }
        centered = {
            weights: gradients[weights] - jnp.tensordot(means, gradients[bias], 0)
            for (weights, bias), means in layers.items()
        }
        updates, state = optimizer.update(gradients | centered, state, params)
        for (weights, bias), means in layers.items():
            updates[bias] -= jnp.tensordot(means, updates[weights], means.ndim)
        return updates, state

    return optax.GradientTransformation(optimizer.init, update)


def compute_input_means(
    architecture: Architecture, params: Params, inputs: Mapping[str, Array], row_mask: Array
) -> InputMeans:
    """Return the means over a batch, except for layers with groups or with constrained signs."""
    values = architecture.graph.evaluate(
        architecture.constants | architecture.constrain_params(params), inputs
    )
    input_means = {}
    for node in architecture.graph.nodes:
        op = node.op
        if isinstance(op, Dense | Conv2d) and op.weights not in architecture.polarities:
            means = jnp.mean(values[node.inputs[0]], axis=0, where=row_mask[:, None])
            if isinstance(op, Dense):
                input_means[op.weights, op.bias] = means
            elif op.groups == 1:
                input_means[op.weights, op.bias] = means.reshape(-1, op.shape.channels).mean(axis=0)
    return input_means
