"""Adaptive decay: a classifier's weight decay and group lasso follow its loss on the validation rows.

The loss estimates the noise of the labels. It also rises under too much decay, so feedback on calibration
corrects it: a loss above the entropy of the predictions means overconfidence, and one below it the opposite.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from nnspec.training.batches import Batch
from nnspec.training.step import DynamicConfig, compute_batch_loss

MAX_NOISE_FACTOR = 4.0
MAX_OVERCONFIDENCE = math.log(2)
SMOOTHING_FRACTION = 0.2
"""The time constant of the moving average of overconfidence, as a fraction of the training."""
PRIOR_LOSS = 1.5
"""Added to the sums over the validation rows. A few rows may have no mistake, which would end all decay."""


def adapt_decay(dynamic: DynamicConfig, best_validation_loss: Array, overconfidence: Array) -> DynamicConfig:
    """Return `dynamic` with both decays scaled, if it has a `reference_loss`."""
    if dynamic.reference_loss is None:
        return dynamic
    noise_factor = jnp.sqrt((jnp.abs(best_validation_loss) + PRIOR_LOSS) / dynamic.reference_loss)
    factor = jnp.minimum(noise_factor, MAX_NOISE_FACTOR) * jnp.exp(overconfidence)
    weight_decay, strengths = jax.tree.map(
        lambda rate: rate * factor, (dynamic.weight_decay, dynamic.group_lasso_strengths)
    )
    return dynamic._replace(weight_decay=weight_decay, group_lasso_strengths=strengths)


def compute_entropy(dynamic: DynamicConfig, logits: dict[str, Array], batch: Batch) -> Array:
    """Return the entropy of the predictions, weighted and summed as the cross-entropy loss is.

    It equals that loss minus its derivative with respect to the scale of the logits.
    """
    loss, derivative = jax.jvp(partial(compute_batch_loss, dynamic, batch=batch), (logits,), (logits,))
    return jnp.asarray(loss - derivative)


def update_overconfidence(dynamic: DynamicConfig, previous: Array, loss: Array, entropy: Array) -> Array:
    """Return the clipped moving average of `log(loss / entropy)`, after one more epoch."""
    log_ratio = jnp.log((jnp.abs(loss) + PRIOR_LOSS) / (jnp.abs(entropy) + PRIOR_LOSS))
    rate = jnp.minimum(dynamic.steps_per_epoch / (SMOOTHING_FRACTION * dynamic.total_steps), 1)
    return jnp.clip(previous + rate * (log_ratio - previous), -MAX_OVERCONFIDENCE, MAX_OVERCONFIDENCE)
