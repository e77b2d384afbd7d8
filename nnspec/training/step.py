"""One optimizer step. The perceptron rule is SGD on the perceptron criterion, summed over the batch."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from nnspec.compiler.architecture import Architecture
from nnspec.compiler.features import get_graph_inputs
from nnspec.compiler.losses import compute_margins
from nnspec.ir.arrays import Params
from nnspec.ir.ops.encoding import Embedding
from nnspec.ir.ops.training import TrainingContext
from nnspec.training.augmentation import ImageAugmentation, augment_images
from nnspec.training.batches import Batch
from nnspec.training.certified import (
    CLEAN_LOSS_WEIGHT,
    RobustObjective,
    compute_certified_terms,
    update_multipliers,
)
from nnspec.training.custom_loss import compute_custom_losses
from nnspec.training.optimizers import (
    SCHEDULES,
    apply_group_lasso,
    build_optimizer,
    get_decay_mask,
    update_embedding_rows,
)
from nnspec.training.options import Penalty
from nnspec.training.reparameterization import (
    center_layer_inputs,
    compute_input_means,
    reparameterize_weights,
)
from nnspec.training.update_scales import scale_updates

MIN_BATCH_NORM_MOMENTUM = 0.05
"""The minimum weight of the current batch in batch norm's running statistics."""


class StaticConfig(NamedTuple):
    """The static arguments of the step: changing one recompiles it."""

    is_perceptron: bool
    optimizer: str
    schedule: str
    dense_params: tuple[str, ...]
    """The parameters that the optimizer updates."""
    sparse_tables: tuple[tuple[str, float], ...]
    """The embedding tables that get sparse updates instead (all or none), each with its rate factor."""
    augmentations: tuple[ImageAugmentation, ...]


class DynamicConfig(NamedTuple):
    """The traced arguments of the step, which may differ between runs that share a compilation."""

    architecture: Architecture
    class_weights: dict[str, Any]
    learning_rate: Any
    weight_decay: Any
    """`None` instead of 0, which saves a pass over the weights."""
    group_lasso_strengths: dict[str, Any]
    reference_loss: Any
    """`TrainingConfig.reference_loss`, summed over the validation rows, or `None`."""
    row_weight: Any
    """The weight of each row in the objective. It is the same in a padded batch as in a full one."""
    steps_per_epoch: Any
    total_steps: Any
    uses_early_stopping: Any
    validation_tolerance: Any
    patience: Any
    seed: Any
    custom_loss: jax.tree_util.Partial | None
    penalty: Penalty | None
    update_scales: Params
    """Factors of the updates of some parameters. See `compute_update_scales`."""
    robust_objectives: tuple[RobustObjective, ...]


class TrainState(NamedTuple):
    params: Params
    opt_state: Any
    adagrad_accumulators: Params
    """For each sparse table, `[rows]`."""
    step: Any
    loss: Any
    """Summed over the rows of the current epoch so far, as is `mistakes`."""
    mistakes: Any
    gradient_max_norm: Any
    """Of the last gradient, under L-BFGS."""
    multipliers: Any
    """Of the robust objectives, `[claims]`, or `None` if there are none."""


def build_objective(
    static: StaticConfig, dynamic: DynamicConfig, state: TrainState, batch: Batch
) -> tuple[Callable[[Params, Params], tuple[Array, Any]], dict[str, Array], TrainingContext]:
    """Return the function that this step minimizes, with the graph's inputs and context in this step.

    The function takes parameters that replace those of `state`, and values that replace those of nodes.
    """
    architecture, params = dynamic.architecture, state.params
    context = TrainingContext(jax.random.fold_in(jax.random.key(dynamic.seed), state.step), batch.row_mask)
    if static.augmentations:
        # Dropout's streams are layer indices, far below this one.
        numbers = augment_images(
            static.augmentations, jax.random.fold_in(context.key, 2**31), batch.inputs.numbers
        )
        batch = batch._replace(inputs=batch.inputs._replace(numbers=numbers))
    inputs = get_graph_inputs(batch.inputs)
    progress = state.step / dynamic.total_steps

    def compute_objective(dense_params: Params, node_values: Params) -> tuple[Array, Any]:
        effective_params = architecture.constrain_params(params | dense_params)
        # Certified training bounds the mean of an ensemble, so it trains the members as one network.
        if architecture.is_ensemble and not dynamic.robust_objectives:
            logits, statistics = architecture.apply_members(effective_params, inputs | node_values, context)
            loss = jax.vmap(partial(compute_batch_loss, dynamic), (0, None))(logits, batch).mean()
        else:
            logits, statistics = architecture.apply_training(effective_params, inputs | node_values, context)
            loss = compute_batch_loss(dynamic, logits, batch)
        multiplier_steps = None
        penalty: Array | float = 0.0
        if dynamic.robust_objectives:
            inference = architecture.to_inference(effective_params | statistics)
            worst_logits, penalty, multiplier_steps = compute_certified_terms(
                dynamic.robust_objectives, state.multipliers, inference, batch, logits, progress
            )
            loss += (1 - CLEAN_LOSS_WEIGHT) * (compute_batch_loss(dynamic, worst_logits, batch) - loss)
        objective = (loss + penalty) * dynamic.row_weight
        if static.optimizer == "lbfgs" and dynamic.weight_decay is not None:
            objective += _compute_l2_penalty(dense_params) * dynamic.weight_decay
        if dynamic.penalty is not None:
            objective += dynamic.penalty.compute_penalty(architecture, effective_params, context.key)
        return objective, (loss, logits, statistics, multiplier_steps)

    return compute_objective, inputs, context


def train_step(static: StaticConfig, dynamic: DynamicConfig, state: TrainState, batch: Batch) -> TrainState:
    """Return the state after one update on `batch`, whose leading axis is `[batch_size]`."""
    architecture, params = dynamic.architecture, state.params
    compute_objective, inputs, _ = build_objective(static, dynamic, state, batch)
    dense_params = {name: params[name] for name in static.dense_params}
    # A sparse table's gradient is taken with respect to the embeddings that the batch reads from it.
    lookups = [architecture.graph[table] for table, _ in static.sparse_tables]
    embeddings = {node.name: node.op.apply(params, inputs[node.inputs[0]]) for node in lookups}
    compute_gradients = jax.value_and_grad(compute_objective, (0, 1), has_aux=True)
    (objective, auxiliary), (gradients, embedding_gradients) = compute_gradients(dense_params, embeddings)
    loss, logits, statistics, multiplier_steps = auxiliary

    learning_rate = compute_learning_rate(static, dynamic, state.step)
    optimizer = build_optimizer(static.optimizer, learning_rate, dynamic.weight_decay)
    if dynamic.robust_objectives and static.optimizer.startswith("adam"):
        optimizer = scale_updates(reparameterize_weights(optimizer), dynamic.update_scales)
        means = compute_input_means(architecture, params | statistics, inputs | embeddings, batch.row_mask)
        optimizer = center_layer_inputs(optimizer, means)
    else:
        optimizer = scale_updates(optimizer, dynamic.update_scales)
    if dynamic.robust_objectives:
        multipliers = update_multipliers(state.multipliers, multiplier_steps, dynamic.total_steps)
        state = state._replace(multipliers=multipliers)
    if static.optimizer == "lbfgs":
        line_search = {
            "value": objective,
            "grad": gradients,
            "value_fn": lambda trial: compute_objective(trial, {})[0],
        }
        updates, opt_state = optimizer.update(gradients, state.opt_state, dense_params, **line_search)
        # At an exact minimum, the curvature estimate is 0 / 0.
        updates = jax.tree.map(lambda update: jnp.where(jnp.isfinite(update), update, 0.0), updates)
        state = state._replace(gradient_max_norm=optax.tree.norm(gradients, "inf"))
        loss = objective / dynamic.row_weight
    else:
        updates, opt_state = optimizer.update(gradients, state.opt_state, dense_params)
    params = params | optax.apply_updates(dense_params, updates)
    for name, strengths in dynamic.group_lasso_strengths.items():
        params[name] = apply_group_lasso(params[name], learning_rate * strengths)

    accumulators = dict(state.adagrad_accumulators)
    for node, (table, rate_factor) in zip(lookups, static.sparse_tables, strict=True):
        assert isinstance(node.op, Embedding)
        params[table], accumulators[table] = update_embedding_rows(
            params[table],
            accumulators[table],
            node.op.get_indices(inputs[node.inputs[0]]),
            embedding_gradients[table],
            learning_rate,
            rate_factor if static.optimizer.startswith("adam") else None,
        )
    for name, statistic in statistics.items():
        momentum = jnp.maximum(
            MIN_BATCH_NORM_MOMENTUM, 1 / jnp.minimum(state.step + 1, dynamic.steps_per_epoch)
        )
        params[name] = optax.incremental_update(statistic, params[name], momentum)
    if static.is_perceptron:
        margins = [
            compute_margins(architecture.heads[name], logits[name], batch.targets[name]) for name in logits
        ]
        is_mistake = (jnp.stack(margins) <= 0).any(axis=0) & batch.row_mask
        state = state._replace(mistakes=state.mistakes + jnp.sum(is_mistake))
    return state._replace(
        params=params,
        opt_state=opt_state,
        adagrad_accumulators=accumulators,
        step=state.step + 1,
        loss=state.loss + loss,
    )


def compute_learning_rate(static: StaticConfig, dynamic: DynamicConfig, step: Any) -> Any:
    return dynamic.learning_rate * SCHEDULES[static.schedule](step / dynamic.total_steps)


def compute_batch_loss(dynamic: DynamicConfig, logits: dict[str, Array], batch: Batch) -> Array:
    """Return the loss summed over the unmasked rows of `batch`."""
    architecture = dynamic.architecture
    if dynamic.custom_loss is None:
        row_losses = architecture.compute_row_losses(logits, batch.targets, dynamic.class_weights)
    else:
        row_losses = compute_custom_losses(dynamic.custom_loss, architecture.heads, logits, batch.targets)
    return jnp.sum(row_losses, where=batch.row_mask)


def _compute_l2_penalty(params: Params) -> Any:
    names = (name for name, is_decayed in get_decay_mask(params).items() if is_decayed)
    return sum(jnp.square(params[name]).sum() for name in names) / 2
