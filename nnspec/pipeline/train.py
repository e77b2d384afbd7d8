"""Every way to train goes through this module, so that every trained model obeys its enforced claims."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from nnspec.data.splits import DataSources
from nnspec.errors import Location, NnspecError
from nnspec.ir.lazy_jax import jax
from nnspec.model.model import Model, load_model
from nnspec.model.record import compute_weights_fingerprint
from nnspec.model.serialization import FilePath, is_model_file
from nnspec.spec.loading import SpecLike, load_spec
from nnspec.training import train as training
from nnspec.training.custom_loss import LossFunction
from nnspec.training.options import Callback, TrainingOptions

if TYPE_CHECKING:
    from nnspec.claims.core.results import Result


class TrainingOutcome(NamedTuple):
    model: Model
    results: tuple[Result, ...] = ()
    """The verdict on each enforced claim, except those of the kind `robust`."""


def train(
    spec: SpecLike,
    data: Any = None,
    *,
    init: Model | FilePath | None = None,
    loss: LossFunction | None = None,
    callbacks: Sequence[Callback] = (),
    checkpoint: FilePath | None = None,
    checkpoint_seconds: float = training.CHECKPOINT_SECONDS,
    resume: bool = False,
) -> Model:
    """Train `spec` on `data`, or on its `data.train`. A spec that declares all its weights keeps them.

    Args:
        spec: A path, a dict or a loaded spec.
        data: Rows that replace `data.train`.
        init: A model, or its file, to fine-tune. Its preprocessing is kept, and `spec` may omit `hidden`.
        loss: Replaces the spec's losses. `loss(outputs, targets)` takes dicts of JAX arrays by output, in raw
            units, and returns each row's loss `[rows]`.
        callbacks: Each is called with an `EpochResult` after each epoch, and may return `True` to stop.
        checkpoint: Where the state is saved every `checkpoint_seconds`, and on SIGINT or SIGTERM.
        checkpoint_seconds: The interval between checkpoints.
        resume: Whether to continue from `checkpoint`.

    Raises:
        EnforcementError: If an enforced claim is not proved. It holds the model and the verdicts.
    """
    if loss is not None and not callable(loss):
        raise NnspecError(f"loss must be a function, got {loss!r}", "Name a built-in loss in the spec.")
    sources, options = prepare_training(spec, data, init)
    options = replace(options, loss=loss, callbacks=callbacks)
    return train_and_enforce(sources, checkpoint, checkpoint_seconds, resume, options).model


def train_runs(spec: SpecLike, runs: int, data: Any = None, first_seed: int | None = None) -> list[Model]:
    """Train `runs` models with consecutive seeds, each with its own splits and generated rows."""
    spec = load_spec(spec)
    if not spec.enforced_claims:
        return training.train_runs(spec, runs, data, first_seed)
    seeds = training.generate_seeds(spec.training.seed if first_seed is None else first_seed, runs)
    # A `training` key would make a spec that declares all its weights train them.
    specs = [load_spec(spec, {"training.seed": seed}) if spec.needs_training else spec for seed in seeds]
    return [train(seeded_spec, data) for seeded_spec in specs]


def prepare_training(
    spec: SpecLike, data: Any, init: Model | FilePath | None
) -> tuple[DataSources, TrainingOptions]:
    """Return the arguments of `train_and_enforce`. With `init`, rows are parsed as its training rows were."""
    if init is None:
        return DataSources(load_spec(spec), data), TrainingOptions()
    from nnspec.pipeline.initial_model import adapt_spec

    model = init if isinstance(init, Model) else load_model(init)
    vector_columns, column_formats = model.fitted.vector_columns, model.fitted.column_formats
    sources = DataSources(adapt_spec(load_spec(spec), model), data, vector_columns, column_formats or None)
    return sources, TrainingOptions(init=model)


def train_and_enforce(
    sources: DataSources,
    checkpoint: FilePath | None = None,
    checkpoint_seconds: float = training.CHECKPOINT_SECONDS,
    resume: bool = False,
    options: TrainingOptions | None = None,
) -> TrainingOutcome:
    """Train, and then prove the enforced claims, fine-tuning if needed, or raise `EnforcementError`.

    Only the first training is checkpointed. Fine-tuning is deterministic, so resuming repeats it.
    """
    options = options or TrainingOptions()
    names = [name for name, claim in sources.spec.enforced_claims.items() if claim.kind != "robust"]
    if not names:
        model = training.train_from_sources(sources, checkpoint, checkpoint_seconds, resume, options)
        return TrainingOutcome(model)
    from nnspec.pipeline.enforce import RetainedSources, enforce_claims
    from nnspec.pipeline.label_conflicts import log_label_conflicts

    sources = RetainedSources(**vars(sources))
    log_label_conflicts(sources, options.init)
    model = training.train_from_sources(sources, checkpoint, checkpoint_seconds, resume, options)
    return TrainingOutcome(*enforce_claims(model, names, sources, options))


def is_training_finished(
    sources: DataSources, options: TrainingOptions, model_path: Path, checkpoint_path: Path
) -> bool:
    """Return whether `model_path` is the result of this training. Raises if it is that of another."""
    from nnspec.training.checkpoints import is_run_finished

    if not is_run_finished(sources, model_path, checkpoint_path):
        return False
    if jax.process_index() > 0:
        return True
    model = load_model(model_path)
    init_fingerprint = compute_weights_fingerprint(options.init.params) if options.init else None
    stored_fingerprint = model.record.config.init_fingerprint if model.record else None
    if model.spec.enforced_claims != sources.spec.enforced_claims:
        change = "the enforced claims"
    # After fine-tuning in place, the initial model's file holds the result.
    elif init_fingerprint not in (stored_fingerprint, compute_weights_fingerprint(model.params)):
        change = "the initial model"
    else:
        return True
    message = f"there is no checkpoint, and since this model was trained there is a change in {change}"
    raise NnspecError(message, "To replace the model, train without --resume.", Location(str(model_path)))


def load_or_train_model(
    source: Model | SpecLike, overrides: Mapping[str, Any] | None = None, data_dir: FilePath | None = None
) -> Model:
    """Return a model from a `Model`, a model file or a spec, with `overrides` and `data_dir` applied."""
    if isinstance(source, Model):
        return source.with_overrides(overrides or {}, data_dir)
    if isinstance(source, str | os.PathLike) and is_model_file(Path(source)):
        return load_model(source, dict(overrides or {}), data_dir)
    return train(load_spec(source, overrides, data_dir))
