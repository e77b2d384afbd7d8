"""Traces a spec's training: the real loop, on the loader's own batches, one step at a time."""

import os
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from nnspec.compiler.constraint_layers import CLAMP_PREFIX
from nnspec.data.splits import DataSources
from nnspec.data.streaming import get_streaming_path
from nnspec.errors import Location, NnspecError
from nnspec.ir.lazy_jax import import_jax, jax
from nnspec.model.model import Model
from nnspec.model.record import TrainingRecord
from nnspec.model.serialization import is_model_file
from nnspec.pipeline.tracing.conversion import StepConverter
from nnspec.pipeline.tracing.steps import Trace
from nnspec.spec.loading import SpecLike, load_spec
from nnspec.training.driver import train_with_restarts
from nnspec.training.optimizers import MOMENTUM
from nnspec.training.replay import replay_steps
from nnspec.training.run import TrainingRun
from nnspec.training.train import validate_trainable

MAX_TRACED_NUMBERS = 5_000_000
ARRAYS_PER_PARAMETER, ARRAYS_PER_UNIT = 4, 3

OPTIMIZER_NOTES = {
    "momentum": f"Each update adds {MOMENTUM} times the previous direction to the gradient.",
    "adam": "Adam divides a running mean of each gradient by its running root mean square.",
    "lbfgs": "L-BFGS takes its direction from past gradients, and its step size from a line search.",
}


def trace(
    spec: SpecLike,
    steps: int = 1,
    data: Any = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    data_dir: str | os.PathLike[str] | None = None,
) -> Trace:
    """Return the first `steps` updates of `train(spec, data)`, or all of them if there are fewer.

    The trace follows the restart that `train` keeps, and ends at the epoch that early stopping keeps.
    """
    if steps < 1:
        raise NnspecError(f"steps must be at least 1, got {steps}", "Give the number of updates to show.")
    if isinstance(spec, str | os.PathLike) and is_model_file(Path(spec)):
        message = "a saved model does not hold the steps of its training"
        raise NnspecError(message, "Trace its spec instead.", Location(str(spec)))
    sources = DataSources(load_spec(spec, overrides, data_dir), data)
    _validate_traceable(sources)
    import_jax()
    seed = sources.spec.training.seed
    run = TrainingRun(sources.spec, sources.load_splits(seed), seed)
    _validate_size(run, steps)
    record = None
    if run.config.restart_count > 1 or run.config.early_stopping:
        (result,) = train_with_restarts([run])
        record = result.record if isinstance(result, Model) else None  # A divergence is worth seeing.
    return _trace_run(run, steps, record)


def trace_model(model: Model, steps: int) -> Trace:
    """Return the first `steps` updates of a model that this process has trained from its spec alone."""
    assert model.record is not None
    assert model.splits is not None
    return _trace_run(TrainingRun(model.spec, model.splits, model.record.config.seed), steps, model.record)


def _trace_run(run: TrainingRun, step_count: int, record: TrainingRecord | None) -> Trace:
    converter = StepConverter(run.network, run.config)
    kept_count = (record.best_epoch if record else run.config.epochs) * run.loader.steps_per_epoch
    with jax.enable_x64(False), np.errstate(all="ignore"):
        restart_index = record.restart_index if record else 0
        replay = replay_steps(run, restart_index, converter.value_nodes, converter.sum_nodes)
        replayed = list(islice(replay, min(step_count, kept_count)))
        steps = [converter.convert_step(number, step) for number, step in enumerate(replayed, 1)]
    has_diverged = not np.isfinite(steps[-1].loss)
    notes = list(_list_notes(run, converter, record))
    if has_diverged:
        notes.append("The loss overflowed, so `train` stops with an error. Lower the learning rate.")
    return Trace(
        steps=steps,
        initial_parameters=converter.convert_params(replayed[0].observation.params_before),
        is_complete=not has_diverged and (replayed[-1].is_last or len(steps) == kept_count),
        row_weight=float(str(run.dynamic.row_weight)),
        notes=notes,
        config=run.config,
        network=run.network,
    )


def _validate_traceable(sources: DataSources) -> None:
    spec = sources.spec
    if not spec.needs_training:
        message = "every weight is explicit and there is no `training` key, so nothing is trained"
        raise spec.make_error((), message, "To start from these weights, add `training: {optimizer: sgd}`.")
    validate_trainable(sources)
    for name, input_spec in spec.inputs.items():
        if input_spec.type == "text":
            message = "a text input cannot be traced, because a batch holds only its hashed tokens"
            raise spec.make_error(("inputs", name), message, "Trace a network of numbers and classes.")
    if get_streaming_path(sources):
        raise spec.make_error(("data",), "streamed rows cannot be traced", "Trace a sample of the rows.")


def _validate_size(run: TrainingRun, step_count: int) -> None:
    network, converter = run.network, StepConverter(run.network, run.config)
    row_count = min(run.batch_size, run.row_counts["train"])
    unit_count = sum(network.architecture.graph[name].type.width for name in converter.sum_nodes)
    row_size = len(network.features) + ARRAYS_PER_UNIT * unit_count
    step_size = ARRAYS_PER_PARAMETER * network.parameter_count + row_count * row_size
    max_step_count = MAX_TRACED_NUMBERS // step_size
    if min(step_count, run.config.epochs * run.loader.steps_per_epoch) > max_step_count:
        message = f"each step has {step_size:,} numbers, and a trace holds at most {MAX_TRACED_NUMBERS:,}"
        hint = (
            f"Trace at most {max_step_count:,} steps."
            if max_step_count
            else "Use a smaller network or batch."
        )
        raise run.spec.make_error((), message, hint)


def _list_notes(run: TrainingRun, converter: StepConverter, record: TrainingRecord | None) -> Iterator[str]:
    config, spec, units = run.config, run.spec, converter.units
    if note := OPTIMIZER_NOTES.get(config.optimizer.replace("adamw", "adam")):
        yield f"{note} For plain gradient descent, set `optimizer: sgd`."
    if config.ensemble_size > 1:
        yield (
            f"Each hidden layer lists the units of {config.ensemble_size} members in turn. An output's sum, "
            "and the loss, are means over the members. For one network, set `ensemble_size: 1`."
        )
    if config.weight_decay or config.input_decay:
        yield "Weight decay also shrinks the weights in each update."
    if not units.is_identity:
        yield (
            "Training updates the weights of standardized values, so an update in raw units is not a "
            "multiple of the gradient. Explicit `weights` turn standardization off."
        )
    if not units.reads_raw_inputs and not units.features.is_identity:
        yield "The first layer's weights are for standardized inputs."
    if converter.loss_factor is None:
        yield "The loss compares scaled targets."
    if run.network.architecture.polarities:
        yield "Some weights are held to one sign, so an update cannot take them across 0."
    if any(node.name.startswith(CLAMP_PREFIX) for node in run.network.architecture.graph.nodes):
        yield "A constraint layer clamps an output between its sum and its activation."
    if run.robust_objectives:
        yield "The loss includes the terms of certified training, which the error signals omit."
    if record and config.restart_count > 1:
        yield f"This is random start {record.restart_index + 1}, which `train` keeps."
    if record and record.best_epoch < record.epochs:
        yield f"Early stopping keeps epoch {record.best_epoch:,} of {record.epochs:,}, so a trace ends there."
    if any(getattr(output, "deviance_power", None) is not None for output in spec.outputs.values()):
        yield "After the last step, `train` refits the bias of each output with a log link."
    if any(claim.kind != "robust" for claim in spec.enforced_claims.values()):
        yield "After the last step, `train` fine-tunes if an enforced claim is not yet proved."
