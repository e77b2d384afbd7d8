"""Each row's loss, from logits. Targets are class indices `[...]`, or scaled numbers `[..., width]`."""

from collections.abc import Callable, Mapping
from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.scipy.special import xlogy

from nnspec.compiler.heads import Head
from nnspec.data.auxiliary import SAMPLE_WEIGHT_KEY, get_exposure_key


def compute_output_losses(
    name: str, loss: str, head: Head, logits: Array, targets: Mapping[str, Array]
) -> Array:
    """Return the weighted losses `[...]` of the output `name`. `targets` is laid out as in `Examples`."""
    if (exposures := targets.get(get_exposure_key(name))) is None:
        losses = LOSSES[loss](head, logits, targets[name])
    else:  # Under a log link, an exposure is an offset of the logits. A row without exposure adds nothing.
        unit = jnp.asarray(head.mean_exposure)
        offsets = jnp.log(jnp.where(exposures > 0, exposures / unit, 1))
        losses = LOSSES[loss](head, logits + offsets, targets[name] / unit)
        losses = jnp.where(exposures[..., 0] > 0, losses, 0)
    return losses * targets[SAMPLE_WEIGHT_KEY] if SAMPLE_WEIGHT_KEY in targets else losses


def compute_margins(head: Head, logits: Array, targets: Array) -> Array:
    """Return each row's classification margin `[...]`. A row with a margin of 0 or less is misclassified."""
    if head.is_scalar:
        return jnp.where(targets > 0, logits[..., 0], -logits[..., 0])
    is_target = _expand_targets(head, targets) > 0
    return jnp.sum(logits, axis=-1, where=is_target) - jnp.max(
        logits, axis=-1, where=~is_target, initial=-jnp.inf
    )


def _expand_targets(head: Head, targets: Array) -> Array:
    """Return the targets in the shape of the logits."""
    if head.type == "binary":
        return (targets > 0).astype(jnp.float32)[..., None]
    return jax.nn.one_hot(targets, head.stop - head.start, dtype=jnp.float32) if head.has_classes else targets


def _compute_perceptron_criterion(head: Head, logits: Array, targets: Array) -> Array:
    margins = compute_margins(head, logits, targets)
    # `relu` or `maximum` would give a row on the boundary half a gradient or none.
    return jnp.where(margins <= 0, -margins, 0.0)


def _compute_distance(metric: Callable[[Array], Array], head: Head, logits: Array, targets: Array) -> Array:
    return metric(head.op.apply({}, logits) - _expand_targets(head, targets)).mean(axis=-1)


def _compute_pinball_loss(head: Head, logits: Array, targets: Array) -> Array:
    quantile, errors = jnp.asarray(head.loss_parameter), targets - head.op.apply({}, logits)
    return jnp.maximum(quantile * errors, (quantile - 1) * errors).mean(axis=-1)


def _compute_poisson_deviance(_: Head, logits: Array, targets: Array) -> Array:
    return 2 * (xlogy(targets, targets) - targets * (logits + 1) + jnp.exp(logits)).mean(axis=-1)


def _compute_gamma_deviance(_: Head, logits: Array, targets: Array) -> Array:
    log_ratios = jnp.log(targets) - logits
    return 2 * (jnp.expm1(log_ratios) - log_ratios).mean(axis=-1)


def _compute_tweedie_deviance(head: Head, logits: Array, targets: Array) -> Array:
    power = jnp.asarray(head.loss_parameter)
    target_term = targets ** (2 - power) / ((1 - power) * (2 - power))
    cross_term = targets * jnp.exp((1 - power) * logits) / (1 - power)
    mean_term = jnp.exp((2 - power) * logits) / (2 - power)
    return 2 * (target_term - cross_term + mean_term).mean(axis=-1)


def _compute_softmax_cross_entropy(head: Head, logits: Array, targets: Array) -> Array:
    return jnp.asarray(optax.losses.softmax_cross_entropy(logits, _expand_targets(head, targets)))


def _compute_sigmoid_cross_entropy(head: Head, logits: Array, targets: Array) -> Array:
    return jnp.sum(optax.losses.sigmoid_binary_cross_entropy(logits, _expand_targets(head, targets)), axis=-1)


LOSSES: dict[str, Callable[[Head, Array, Array], Array]] = {
    "mse": partial(_compute_distance, jnp.square),
    "mae": partial(_compute_distance, jnp.abs),
    "huber": partial(_compute_distance, optax.losses.huber_loss),
    "quantile": _compute_pinball_loss,
    "poisson": _compute_poisson_deviance,
    "gamma": _compute_gamma_deviance,
    "tweedie": _compute_tweedie_deviance,
    "binary_cross_entropy": _compute_sigmoid_cross_entropy,
    "one_vs_all": _compute_sigmoid_cross_entropy,
    "categorical_cross_entropy": _compute_softmax_cross_entropy,
    "perceptron": _compute_perceptron_criterion,
}
