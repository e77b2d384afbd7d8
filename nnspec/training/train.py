"""The entry points that turn a spec into a model."""

import logging
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from nnspec.compiler.network import Network
from nnspec.data.nonnegative import refit_nonnegative
from nnspec.data.preprocessing import fit_preprocessing
from nnspec.data.splits import DataSources
from nnspec.data.streaming import ParquetStream, get_streaming_path
from nnspec.errors import NnspecError
from nnspec.ir.lazy_jax import import_jax, jax
from nnspec.model.model import Model
from nnspec.model.serialization import FilePath, is_format_1_checkpoint
from nnspec.spec.loading import SpecLike, load_spec
from nnspec.spec.schema.spec import Spec
from nnspec.spec.training_rules import validate_batch_norm, validate_differentiability
from nnspec.training.options import DEFAULT_OPTIONS, TrainingOptions

log = logging.getLogger("nnspec")

CHECKPOINT_SECONDS = 30.0


def train_from_sources(
    sources: DataSources,
    checkpoint: FilePath | None = None,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    resume: bool = False,
    options: TrainingOptions = DEFAULT_OPTIONS,
) -> Model:
    spec, seed, init = sources.spec, sources.spec.training.seed, options.init
    if not spec.needs_training and init is None:
        return _build_declared_model(sources, seed)
    validate_trainable(sources)
    import_jax()
    # These modules import JAX and optax, which prediction does not need.
    from nnspec.training import checkpoints, driver, run, streamed_run

    is_format_1 = resume and checkpoint is not None and is_format_1_checkpoint(Path(checkpoint))
    if is_format_1:  # Column formats without a reader version select format 1's parsing.
        sources = DataSources(spec, sources.user_data, column_formats={})
    with ExitStack() as exit_stack:
        path = get_streaming_path(sources)
        stream = None if path is None else ParquetStream(sources, path, seed)
        splits = sources.load_splits(seed) if stream is None else stream.splits
        preprocessing = (
            refit_nonnegative(spec, init.fitted, splits.train)
            if init
            else fit_preprocessing(spec, splits.train, is_format_1)
        )
        if stream is None:
            training_run = run.TrainingRun(spec, splits, seed, preprocessing, options)
        else:
            shard_directory = Path(exit_stack.enter_context(TemporaryDirectory(prefix="nnspec-")))
            training_run = streamed_run.StreamedRun(spec, stream, preprocessing, options, shard_directory)
        sources.clear_cache()
        _validate_distributable(spec, training_run.batch_size, training_run.partition.lane_count)
        manager = None
        if checkpoint is not None:
            manager = checkpoints.CheckpointManager(
                Path(checkpoint), checkpoint_seconds, resume, training_run, is_format_1
            )
            exit_stack.enter_context(manager.defer_signals())
        model = _unwrap_result(driver.train_with_restarts([training_run], manager)[0])
    training_run.diagnostics.log_warnings()
    model.user_data = sources.user_data
    if spec.training.rule == "perceptron" and model.record and not model.record.converged:
        message = (
            "%s: the perceptron rule did not converge in %d epochs; the rows may not be linearly separable"
        )
        log.warning(message, spec.name, model.record.epochs)
    return model


def train_runs(spec: SpecLike, runs: int, data: Any = None, first_seed: int | None = None) -> list[Model]:
    """Train `runs` models with consecutive seeds, each with its own splits and generated rows."""
    spec = load_spec(spec)
    sources = DataSources(spec, data)
    seeds = generate_seeds(spec.training.seed if first_seed is None else first_seed, runs)
    if not spec.needs_training:
        return [_build_declared_model(sources, seed) for seed in seeds]
    validate_trainable(sources)
    import_jax()
    from nnspec.training import driver, run

    results = driver.train_in_groups(
        [run.TrainingRun(spec, sources.load_splits(seed), seed) for seed in seeds]
    )
    return list(map(_unwrap_result, results))


def generate_seeds(first_seed: int, count: int) -> list[int]:
    return [(first_seed + offset) % 2**32 for offset in range(count)]


def validate_trainable(sources: DataSources) -> None:
    spec = sources.spec
    if spec.training.rule == "gradient":
        spec.raise_issues(validate_differentiability(spec))
    spec.raise_issues(validate_batch_norm(spec))
    if sources.user_data is None and spec.data.train is None:
        message = "there are weights to learn, and no rows to learn them from"
        raise spec.make_error(
            ("data",), message, "Add `data: {train: FILE}`, or write every layer's weights."
        )


def _validate_distributable(spec: Spec, batch_size: int, lane_count: int) -> None:
    process_count, device_count = jax.process_count(), jax.device_count()
    if process_count > 1 and (lane_count % process_count or batch_size % device_count):
        message = (
            f"batch_size {batch_size} is not divisible by {device_count} devices on {process_count} machines"
        )
        hint = "Use a multiple of the device count, and a machine count that divides 240."
        raise spec.make_error(("training", "batch_size"), message, hint)
    for name, input_spec in spec.inputs.items():
        if process_count > 1 and input_spec.type == "text":
            raise spec.make_error(
                ("inputs", name), "a text input needs a single machine", "Train without --machines."
            )


def _build_declared_model(sources: DataSources, seed: int) -> Model:
    """Return the model of a spec that declares all its weights."""
    from nnspec.compiler.constraints.fitting import fit_constraints

    splits = sources.load_splits(seed)
    preprocessing = fit_constraints(sources.spec, fit_preprocessing(sources.spec, splits.train))
    network = Network(sources.spec, preprocessing)
    params = network.init_numpy_params(seed)
    return Model(sources.spec, preprocessing, params, None, splits if splits.tables else None, network)


def _unwrap_result(result: Model | NnspecError) -> Model:
    if isinstance(result, NnspecError):
        raise result
    return result
