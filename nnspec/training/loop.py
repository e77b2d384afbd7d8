"""The compiled training loop: a scan over a chunk's step ranges, with validation and early stopping."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from nnspec.compiler.xla_options import get_job_size, jit_by_size
from nnspec.ir.arrays import Params
from nnspec.ir.lazy_jax import import_jax
from nnspec.training.adaptive_decay import adapt_decay, compute_entropy, update_overconfidence
from nnspec.training.batches import Batch, StepRanges
from nnspec.training.executable_cache import cache_executables
from nnspec.training.optimizers import build_optimizer
from nnspec.training.step import DynamicConfig, StaticConfig, TrainState, compute_batch_loss, train_step

import_jax()  # It registers `Architecture` as a pytree.

# L-BFGS has converged when the gradient's max norm is below the tolerance, or the loss has stopped falling.
GRADIENT_TOLERANCE = 1e-7
MAX_EPOCHS_WITHOUT_IMPROVEMENT = 8


class EarlyStoppingState(NamedTuple):
    """A run's progress after its last complete epoch. It is constant once `is_done`."""

    best_params: Params
    """The effective weights at the lowest validation loss or, without early stopping, at the last epoch."""
    best_epoch: Any
    best_validation_loss: Any
    epoch: Any
    min_training_loss: Any
    epochs_without_improvement: Any
    """Since `min_training_loss`. Only L-BFGS updates these two."""
    is_done: Any
    overconfidence: Any = None
    """See `update_overconfidence`. It is `None` without adaptive decay."""


class LoopState(NamedTuple):
    train_state: TrainState
    early_stopping: EarlyStoppingState


class EpochMetrics(NamedTuple):
    """Arrays `[ranges]`, or `[ranges, runs]` for vectorized runs. Losses are summed over rows."""

    is_epoch_end: Any
    """Whether this step range ended an epoch of an unfinished run, or made it diverge."""
    loss: Any
    validation_loss: Any
    mistakes: Any
    is_done: Any

    def pack(self) -> Array:
        """Return the bits of each field, as int32 `[..., fields]`. XLA compiles two kernels per output."""
        is_epoch_end, loss, validation_loss, mistakes, is_done = self
        losses = loss.view(jnp.int32), validation_loss.view(jnp.int32)
        return jnp.stack([is_epoch_end, *losses, mistakes, is_done], axis=-1, dtype=jnp.int32)

    @classmethod
    def unpack(cls, packed: NDArray[np.int32]) -> EpochMetrics:
        is_epoch_end, loss, validation_loss, mistakes, is_done = np.moveaxis(packed, -1, 0)
        losses = loss.view(np.float32), validation_loss.view(np.float32)
        return cls(is_epoch_end != 0, *losses, mistakes, is_done != 0)


@dataclass
class TrainingLog:
    """The host's log of a training: the chunks sent to the device, and the metrics of each finished epoch."""

    chunk_count: int = 0
    entries: list[EpochMetrics] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.epoch_count = sum(len(entry.loss) for entry in self.entries)

    def add_metrics(self, metrics: EpochMetrics) -> None:
        """Append the step ranges of a chunk that ended an epoch of any run."""
        is_epoch_end = metrics.is_epoch_end.reshape(len(metrics.loss), -1).any(axis=1)
        if is_epoch_end.any():
            self.entries.append(EpochMetrics(*(array[is_epoch_end] for array in metrics)))
            self.epoch_count += int(is_epoch_end.sum())

    def concatenate_entries(self) -> EpochMetrics:
        """Return the metrics of all epochs. There must be at least one."""
        if len(self.entries) > 1:
            self.entries = [EpochMetrics(*map(np.concatenate, zip(*self.entries, strict=True)))]
        return self.entries[0]

    def get_run_metrics(self, run_index: int) -> EpochMetrics:
        """Return the metrics `[epochs]` of one of the vectorized runs."""
        metrics = EpochMetrics(
            *(array.reshape(len(array), -1)[:, run_index] for array in self.concatenate_entries())
        )
        return EpochMetrics(*(array[metrics.is_epoch_end] for array in metrics))


def init_loop_state(static: StaticConfig, dynamic: DynamicConfig, params: Params) -> LoopState:
    """Return the initial state as NumPy arrays, since each eager JAX operation is compiled separately."""
    dense_params = {name: params[name] for name in static.dense_params}
    shapes = _init_opt_state.eval_shape(static.optimizer, dynamic.weight_decay, dense_params)
    opt_state = jax.tree.map(lambda shape: np.zeros(shape.shape, shape.dtype), shapes)
    accumulators = {table: np.zeros(len(params[table]), np.float32) for table, _ in static.sparse_tables}
    zero, infinity = np.int32(0), np.float32(np.inf)
    multipliers = np.zeros(len(dynamic.robust_objectives), np.float32) if dynamic.robust_objectives else None
    overconfidence = None if dynamic.reference_loss is None else np.float32(0)
    return LoopState(
        TrainState(params, opt_state, accumulators, zero, np.float32(0), zero, infinity, multipliers),
        EarlyStoppingState(
            jax.tree.map(np.copy, params), zero, infinity, zero, infinity, zero, np.False_, overconfidence
        ),
    )


@partial(jax.jit, static_argnums=0)
def _init_opt_state(optimizer: str, weight_decay: Any, dense_params: Params) -> Any:
    return build_optimizer(optimizer, 1.0, weight_decay).init(dense_params)


def _train_chunk(
    state: LoopState,
    dynamic: DynamicConfig,
    batches: Batch,
    step_ranges: StepRanges,
    validation: Batch | None,
    *,
    static: StaticConfig,
    is_vectorized: bool,
) -> tuple[LoopState, Array]:
    """Train on each step range in turn, validate after each epoch, and return the packed `EpochMetrics`.

    `batches` and `validation` have the leading axes `[batches, batch_size]`. If `is_vectorized`, they have
    `[batches, runs, batch_size]`, and `state` and `dynamic` have a leading axis `[runs]`.
    """
    map_runs: Callable[[Any], Any] = jax.vmap if is_vectorized else lambda function: function
    step = map_runs(partial(train_step, static))

    def train_range(state: LoopState, step_range: StepRanges) -> Any:
        previous = state.early_stopping
        adapted = map_runs(adapt_decay)(dynamic, previous.best_validation_loss, previous.overconfidence)

        def train_batch(index: Array, train_state: TrainState) -> Any:
            return step(adapted, train_state, _get_batch(batches, index))

        is_running = ~previous.is_done.all()
        stop = jnp.where(is_running, step_range.stop, 0)
        train_state = jax.lax.fori_loop(step_range.start, stop, train_batch, state.train_state)
        validation_sums = jnp.zeros((*train_state.loss.shape, 2), jnp.float32)
        if validation is not None:
            batch_count = validation.row_mask.reshape(len(validation.row_mask), -1).any(axis=1).sum()
            compute_sums = partial(map_runs(_compute_validation_sums), dynamic, train_state.params)
            validation_sums = jax.lax.fori_loop(
                0,
                jnp.where(is_running & step_range.is_epoch_end, batch_count, 0),
                lambda index, total: total + compute_sums(_get_batch(validation, index)),
                validation_sums,
            )
        finish_range = map_runs(partial(_finish_range, static, step_range.is_epoch_end))
        state, metrics = finish_range(dynamic, LoopState(train_state, previous), validation_sums)
        return state, metrics.pack()

    return jax.lax.scan(train_range, state, step_ranges)


get_chunk_function = jit_by_size(
    _train_chunk, static_argnames=("static", "is_vectorized"), donate_argnames="state"
)


def build_chunk_trainer(static: StaticConfig, is_vectorized: bool, cost: int) -> Callable[..., Any]:
    """Return `_train_chunk` with its static arguments bound, compiled for a job of `cost` multiply-adds."""
    size = get_job_size(cost)
    return cache_executables(get_chunk_function(size), size, static=static, is_vectorized=is_vectorized)


def _get_batch(batches: Batch, index: Array) -> Any:
    select = partial(jax.lax.dynamic_index_in_dim, index=index, keepdims=False, allow_negative_indices=False)
    return jax.tree.map(select, batches)


def _compute_validation_sums(dynamic: DynamicConfig, params: Params, batch: Batch) -> Array:
    """Return `[2]`: the loss and, under adaptive decay, the entropy of the predictions."""
    inference = dynamic.architecture.to_inference(dynamic.architecture.constrain_params(params))
    logits = inference.compute_logits(batch.inputs)
    entropy = 0.0 if dynamic.reference_loss is None else compute_entropy(dynamic, logits, batch)
    return jnp.array([compute_batch_loss(dynamic, logits, batch), entropy])


def _finish_range(
    static: StaticConfig,
    is_epoch_end: Array,
    dynamic: DynamicConfig,
    state: LoopState,
    validation_sums: Array,
) -> tuple[LoopState, EpochMetrics]:
    """Update one run's early-stopping state after a step range, and reset its sums if an epoch ended."""
    (train_state, previous), (validation_loss, entropy) = state, validation_sums
    has_diverged = ~jnp.isfinite(train_state.loss)
    is_recorded = (is_epoch_end | has_diverged) & ~previous.is_done
    is_unconditional = ~dynamic.uses_early_stopping | (previous.epoch == 0)
    is_lowest = is_recorded & (is_unconditional | (validation_loss < previous.best_validation_loss))
    is_tolerated = validation_loss < previous.best_validation_loss * (1 + dynamic.validation_tolerance)
    is_best = is_lowest | (is_recorded & is_tolerated)
    epoch = previous.epoch + is_recorded
    best_epoch = jnp.where(is_best, epoch, previous.best_epoch)
    min_loss, epochs_without_improvement = previous.min_training_loss, previous.epochs_without_improvement
    should_stop = has_diverged | (epoch - best_epoch >= dynamic.patience)
    if static.is_perceptron:
        should_stop |= train_state.mistakes == 0
    if static.optimizer == "lbfgs":
        has_improved = is_recorded & (train_state.loss < min_loss)
        min_loss = jnp.where(has_improved, train_state.loss, min_loss)
        epochs_without_improvement = jnp.where(has_improved, 0, epochs_without_improvement + is_recorded)
        should_stop |= train_state.gradient_max_norm < GRADIENT_TOLERANCE
        should_stop |= epochs_without_improvement >= MAX_EPOCHS_WITHOUT_IMPROVEMENT
    effective_params = dynamic.architecture.constrain_params(train_state.params)
    early_stopping = EarlyStoppingState(
        best_params=jax.tree.map(partial(jnp.where, is_best), effective_params, previous.best_params),
        best_epoch=best_epoch,
        best_validation_loss=jnp.where(is_lowest, validation_loss, previous.best_validation_loss),
        epoch=epoch,
        min_training_loss=min_loss,
        epochs_without_improvement=epochs_without_improvement,
        is_done=previous.is_done | (is_recorded & should_stop),
    )
    if previous.overconfidence is not None:
        updated = update_overconfidence(dynamic, previous.overconfidence, validation_loss, entropy)
        overconfidence = jnp.where(is_recorded, updated, previous.overconfidence)
        early_stopping = early_stopping._replace(overconfidence=overconfidence)
    metrics = EpochMetrics(
        is_recorded, train_state.loss, validation_loss, train_state.mistakes, early_stopping.is_done
    )
    train_state = train_state._replace(loss=jnp.where(is_epoch_end, 0, train_state.loss))
    if static.is_perceptron:
        train_state = train_state._replace(mistakes=jnp.where(is_epoch_end, 0, train_state.mistakes))
    return LoopState(train_state, early_stopping), metrics
