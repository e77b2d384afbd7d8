"""Runs the compiled training loop one step at a time, and observes each step's forward and backward pass."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from nnspec.compiler.xla_options import jit_by_size
from nnspec.data.encoding import Examples, IndexArray
from nnspec.ir.arrays import Array, Params
from nnspec.training.batches import Batch, StepRanges, gather_batches
from nnspec.training.loop import build_chunk_trainer
from nnspec.training.run import TrainingRun
from nnspec.training.sharding import DataParallelSharding, copy_to_host
from nnspec.training.step import (
    DynamicConfig,
    StaticConfig,
    TrainState,
    build_objective,
    compute_learning_rate,
)


class Observation(NamedTuple):
    """One step, in the network's own units. Parameters are effective weights."""

    objective: Array
    learning_rate: Array
    row_losses: Array
    values: dict[str, Array]
    """By node, `[rows, width]`."""
    error_signals: dict[str, Array]
    """The objective's derivative with respect to some of `values`."""
    gradients: Params
    params_before: Params
    params_after: Params


class ReplayedStep(NamedTuple):
    epoch: int
    """From 1."""
    row_indices: IndexArray
    """The batch's indices among the training rows, ascending. No array of this step holds padding."""
    batch: Batch
    observation: Observation
    is_last: bool


def replay_steps(
    run: TrainingRun, restart_index: int, value_nodes: tuple[str, ...], error_nodes: tuple[str, ...]
) -> Iterator[ReplayedStep]:
    """Yield each step of `run`, with the values of `value_nodes` and the error signals of `error_nodes`.

    The updates come from the function that `train` calls, so they are identical to its updates.
    """
    train_chunk = build_chunk_trainer(run.static, False, run.cost)
    sharding = DataParallelSharding(run.devices, run.loader.batch_size, is_enabled=True)
    dynamic, validation = sharding.replicate(run.dynamic), sharding.replicate(run.validation_batches)
    state, epoch = sharding.replicate(run.init_state(restart_index)), 1
    observe_step = _get_observer("tiny")
    for batches, chunk_indices, step_ranges in _iter_indexed_chunks(run):
        device_batches = sharding.shard_batches(batches)
        for single_step in _split_steps(step_ranges):
            before = copy_to_host(state.train_state)  # The loop overwrites its state.
            state, _ = train_chunk(
                state, dynamic, device_batches, sharding.replicate(single_step), validation
            )
            after, index = copy_to_host(state), single_step.start[0]
            batch, is_epoch_end = _select_rows(batches, index), bool(single_step.is_epoch_end[0])
            observation = observe_step(
                run.static, value_nodes, error_nodes, run.dynamic, before, batch, after.train_state.params
            )
            is_last = bool(after.early_stopping.is_done) or (is_epoch_end and epoch == run.config.epochs)
            positions = np.argsort(chunk_indices[index])[-batch.row_mask.sum() :]  # Padding has the index -1.
            observation = _remove_padding(run, jax.device_get(observation), positions)
            row_indices = chunk_indices[index][positions]
            yield ReplayedStep(epoch, row_indices, _select_rows(batch, positions), observation, is_last)
            if is_last:
                return
            epoch += is_epoch_end


def _iter_indexed_chunks(run: TrainingRun) -> Iterator[tuple[Batch, IndexArray, StepRanges]]:
    """Yield each chunk's batches, their row indices `[batches, batch_size]`, and its step ranges."""
    last_indices = np.zeros(0, int)

    def gather_indexed_batches(examples: Examples, indices: IndexArray, *arguments: Any) -> Batch:
        nonlocal last_indices
        last_indices = indices
        return gather_batches(examples, indices, *arguments)

    for chunk in run.loader.iter_chunks(0, gather_indexed_batches):
        yield chunk.batches, last_indices, chunk.step_ranges


def _split_steps(step_ranges: StepRanges) -> Iterator[StepRanges]:
    """Yield ranges of the same shape for each step, of which only the first is used."""
    is_first = np.arange(len(step_ranges.start)) == 0
    for start, stop, is_epoch_end in zip(*step_ranges, strict=True):
        for index in np.arange(start, stop, dtype=np.int32):
            ends_epoch = is_epoch_end and index + 1 == stop
            yield StepRanges(is_first * index, is_first * (index + 1), is_first & ends_epoch)


def _observe_step(
    static: StaticConfig,
    value_nodes: tuple[str, ...],
    error_nodes: tuple[str, ...],
    dynamic: DynamicConfig,
    state: TrainState,
    batch: Batch,
    next_params: Params,
) -> Observation:
    params_before, params_after = map(dynamic.architecture.constrain_params, (state.params, next_params))
    # Without polarities, the gradients are with respect to the effective weights.
    architecture = replace(dynamic.architecture, polarities={})
    compute_objective, inputs, context = build_objective(
        static, dynamic._replace(architecture=architecture), state._replace(params=params_before), batch
    )
    values, _ = architecture.evaluate_training(params_before, inputs, context)
    dense_params = {name: params_before[name] for name in static.dense_params}
    tables = {name: params_before[name] for name, _ in static.sparse_tables}
    differentiate_params = jax.value_and_grad(compute_objective, has_aux=True)
    (objective, (_, logits, *_)), gradients = differentiate_params(dense_params | tables, {})
    # A supplied value hides the nodes before it, so each error signal needs its own backward pass.
    differentiate_values = jax.grad(compute_objective, argnums=1, has_aux=True)
    # A single network has one member: `[members, rows, width]`.
    member_logits = {name: array.reshape(-1, *array.shape[-2:]) for name, array in logits.items()}
    compute_member_losses = jax.vmap(architecture.compute_row_losses, (0, None, None))
    return Observation(
        objective=objective,
        learning_rate=compute_learning_rate(static, dynamic, state.step),
        row_losses=compute_member_losses(member_logits, batch.targets, dynamic.class_weights).mean(axis=0),
        values={name: values[name] for name in value_nodes},
        error_signals={
            name: differentiate_values(dense_params, {name: values[name]})[0][name] for name in error_nodes
        },
        gradients=gradients,
        params_before=params_before,
        params_after=params_after,
    )


_get_observer = jit_by_size(_observe_step, static_argnums=(0, 1, 2))


def _select_rows(arrays: Any, index: Any) -> Any:
    return jax.tree.map(lambda array: array[index], arrays)


def _remove_padding(run: TrainingRun, observation: Observation, positions: Array) -> Observation:
    return observation._replace(
        row_losses=observation.row_losses[positions],
        values=_select_rows(observation.values, positions),
        error_signals=_select_rows(observation.error_signals, positions),
        gradients=run.padding.remove_padding(observation.gradients),
        params_before=run.padding.remove_padding(observation.params_before),
        params_after=run.padding.remove_padding(observation.params_after),
    )
