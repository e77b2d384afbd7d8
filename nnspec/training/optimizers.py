"""Optimizers, schedules and regularizers. Learning rates are traced, so changing one recompiles nothing."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from nnspec.compiler.features import get_embedding_node
from nnspec.compiler.layers import get_layer_node
from nnspec.compiler.network import Network
from nnspec.data.preprocessing_state import PreprocessingState
from nnspec.data.training_config import TrainingConfig
from nnspec.ir.arrays import Params

MOMENTUM = 0.9
ADAM_BETA1, ADAM_BETA2, ADAM_EPSILON = 0.9, 0.999, 1e-8
WARMUP_FRACTION = 0.2

SCHEDULES: dict[str, Callable[[Array], Any]] = {
    "constant": optax.constant_schedule(1.0),
    "linear": optax.linear_schedule(1.0, 0.0, 1),
    "cosine": optax.cosine_decay_schedule(1.0, 1),
    "one_cycle": optax.warmup_cosine_decay_schedule(0.04, 1.0, WARMUP_FRACTION, 1, 1e-3),
}
"""Each maps the completed fraction of training to a fraction of the peak learning rate."""

# Adagrad's steps shrink each time a row is read, so it needs a higher learning rate than Adam, and a higher
# one still where an embedding is one of many in a mean.
TEXT_RATE_FACTORS = {"tfidf": 8.0, "mean": 80.0, "max": 20.0, "concat": 20.0}
CATEGORY_RATE_FACTOR = 10.0
ADAGRAD_EPSILON = 1e-12

CLASS_LASSO_FACTOR = 2.0
"""For binary and one-hot inputs under adaptive decay, since a classifier can memorize rows by them."""
LASSO_FACTORS_BY_GROUP = {"value": (0.5, 2.0), "bin": (1.4, 0.7)}
"""The first half of an ensemble prefers a number's value, and the second half its bins."""


def get_decay_mask(params: Params) -> dict[str, bool]:
    """Return whether weight decay applies to each parameter: only to the matrices of dense layers."""
    return {name: name.endswith(".weights") for name in params}


def build_optimizer(name: str, learning_rate: Array | float, weight_decay: Array | None) -> Any:
    """Return an optax optimizer whose state starts at zero. L-BFGS has its weight decay in the objective."""
    if name == "lbfgs":
        return optax.lbfgs()
    decay = [] if weight_decay is None else [optax.add_decayed_weights(weight_decay, get_decay_mask)]
    apply_rate = optax.scale_by_learning_rate(learning_rate)
    if name == "adamw":
        return optax.chain(scale_by_adam(), *decay, apply_rate)
    if name == "adam":
        optimizer = optax.chain(scale_by_adam(), apply_rate)
    else:
        optimizer = optax.sgd(learning_rate, MOMENTUM if name == "momentum" else None)
    return optax.chain(*decay, optimizer) if decay else optimizer


def scale_by_adam() -> Any:
    """As `optax.scale_by_adam`, but with one division for each weight instead of three."""

    def update(gradients: Params, state: Any, params: Params | None = None) -> tuple[Params, Any]:
        mean = optax.tree.update_moment(gradients, state.mu, ADAM_BETA1, 1)
        square = optax.tree.update_moment(gradients, state.nu, ADAM_BETA2, 2)
        count = optax.safe_increment(state.count)
        root = jnp.sqrt(1 - ADAM_BETA2**count)
        factor, epsilon = root / (1 - ADAM_BETA1**count), root * ADAM_EPSILON
        updates = {name: factor * mean[name] / (jnp.sqrt(square[name]) + epsilon) for name in gradients}
        return updates, optax.ScaleByAdamState(count, mean, square)

    return optax.GradientTransformation(optax.scale_by_adam().init, update)


def get_group_lasso_strengths(network: Network, config: TrainingConfig) -> dict[str, Any]:
    """Return the group lasso's strengths `[features, groups]`, under the name of the first hidden weights.

    An even ensemble has two groups of members. They prefer different encodings, so their errors differ more.
    """
    path, layer = next(iter(network.spec.first_layers.items()))
    if not config.input_decay or not network.spec.has_hidden_units or layer.frozen:
        return {}
    features = network.features
    factors = np.ones((len(features), math.gcd(config.ensemble_size, 2)))
    binned_columns = {(feature.input, feature.element) for feature in features if feature.kind == "bin"}
    for index, feature in enumerate(features):
        is_class = feature.kind in ("value", "class") and bool(network.fitted.get_classes(feature.input))
        if feature.kind == "embedding":  # It starts near zero, and would be pruned before it is trained.
            factors[index] = 0
        elif is_class and config.reference_loss is not None:
            factors[index] = CLASS_LASSO_FACTOR
        elif factors.shape[1] == 2 and (feature.input, feature.element) in binned_columns:
            factors[index] = LASSO_FACTORS_BY_GROUP.get(feature.kind, 1)
    return {f"{get_layer_node(path)}.weights": (config.input_decay * factors).astype(np.float32)}


def apply_group_lasso(weights: Array, thresholds: Array) -> Array:
    """Return `weights` `[features, units]` after the proximal operator of the group lasso.

    Each row is split into equal groups, whose RMS is soft-thresholded by `thresholds` `[features, groups]`.
    """
    groups = weights.reshape(*thresholds.shape, -1)
    group_rms = jnp.sqrt(jnp.square(groups).mean(axis=-1) + 1e-24)
    return (groups * jnp.maximum(1 - thresholds / group_rms, 0.0)[..., None]).reshape(weights.shape)


def get_embedding_rate_factors(preprocessing: PreprocessingState) -> dict[str, float]:
    """Return Adagrad's learning rate as a multiple of the spec's, for each embedding table by name."""
    categorical_inputs = preprocessing.categorical_inputs
    factors = {
        name: CATEGORY_RATE_FACTOR for name, stats in categorical_inputs.items() if stats.embedding_size
    }
    factors |= {
        name: TEXT_RATE_FACTORS[vocabulary.pool] for name, vocabulary in preprocessing.vocabularies.items()
    }
    return {get_embedding_node(name): factor for name, factor in factors.items()}


def update_embedding_rows(
    table: Array,
    accumulators: Array,
    indices: Array,
    gradients: Array,
    learning_rate: Array,
    rate_factor: float | None,
) -> tuple[Array, Array]:
    """Apply a sparse update, whose cost is independent of the table's size.

    Args:
        table: The embedding table, `[rows, width]`.
        accumulators: Each row's sum of mean squared gradients, `[rows]`.
        indices: The rows that the batch read, `[lookups]`.
        gradients: The gradient of each lookup, `[lookups, width]`.
        learning_rate: The scheduled learning rate.
        rate_factor: Multiplies the learning rate under row-wise Adagrad. `None` selects SGD.

    Returns:
        The updated table and accumulators.
    """
    if rate_factor is not None:
        accumulators = accumulators.at[indices].add(jnp.square(gradients).mean(axis=-1), mode="clip")
        scales = jax.lax.rsqrt(jnp.take(accumulators, indices, mode="clip") + ADAGRAD_EPSILON)
        gradients *= rate_factor * scales[:, None]
    return table.at[indices].add(-learning_rate * gradients, mode="clip"), accumulators
