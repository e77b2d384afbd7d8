"""What a run produces: a result for the callbacks after each epoch, and at last the model."""

from dataclasses import replace
from typing import Any

import numpy as np

from nnspec.errors import NnspecError
from nnspec.ir.arrays import Params
from nnspec.model.model import Model
from nnspec.model.record import TrainingHistory, TrainingRecord, compute_weights_fingerprint
from nnspec.training.intercepts import refit_intercepts
from nnspec.training.loop import EarlyStoppingState, EpochMetrics
from nnspec.training.options import EpochResult
from nnspec.training.run import TrainingRun

MAX_HISTORY_LENGTH = 1000
PLATEAU_THRESHOLD = 0.01
"""The loss has plateaued if the last tenth of the epochs made less than this fraction of its decrease."""


def run_callbacks(run: TrainingRun, epoch: int, metrics: EpochMetrics, params: Params) -> bool:
    """Call each callback after `epoch`, and return whether one asks to stop."""
    effective_params = run.padding.remove_padding(run.dynamic.architecture.constrain_params(params))
    validation_loss = float(metrics.validation_loss[-1]) / (run.validation_row_count or 1)
    result = EpochResult(
        epoch=epoch,
        loss=float(metrics.loss[-1]) / run.loader.row_count,
        validation_loss=validation_loss if run.validation_batches else None,
        model=Model(run.spec, run.preprocessing, effective_params, network=run.network),
    )
    returned_values = [callback(result) for callback in run.options.callbacks]
    return any(value is True or value is np.True_ for value in returned_values)


def build_model(
    run: TrainingRun, state: EarlyStoppingState, metrics: EpochMetrics, device: str, restart_index: int
) -> Model | NnspecError:
    """Return the model from the final `state` and each epoch's `metrics`, or an error if it diverged."""
    epoch_count, is_perceptron = int(state.epoch), run.static.is_perceptron
    if not all(np.isfinite(array).all() for array in (metrics.loss, *state.best_params.values())):
        message = f"the loss overflowed in epoch {epoch_count}: the learning rate is probably too high"
        message += " for inputs that are not scaled" if run.spec.is_unscaled else ""
        hint = f"Try `learning_rate: {run.config.learning_rate / 10:g}`."
        return run.spec.make_error(("training", "learning_rate"), message, hint)
    params = run.padding.remove_padding(state.best_params)
    # A penalty or a custom loss has placed the bias on purpose.
    if run.splits.train and run.options.penalty is None and run.options.loss is None:
        model = Model(run.spec, run.preprocessing, params, network=run.network)
        params = refit_intercepts(model, run.iter_training_tables)
    loss, step_count = metrics.loss / run.loader.row_count, epoch_count * run.loader.steps_per_epoch
    record = TrainingRecord(
        config=run.config,
        row_counts=run.row_counts,
        epochs=epoch_count,
        best_epoch=int(state.best_epoch),
        restart_index=restart_index,
        converged=bool(state.is_done) or (not is_perceptron and _has_plateaued(loss)),
        updates=int(metrics.mistakes.sum(dtype=int)) if is_perceptron else step_count,
        dataset_statistics=run.splits.train.dataset_statistics if run.splits.train else {},
        history=_build_history(run, state, metrics),
        device=device,
        data_fingerprint=run.train_fingerprint,
        streamed=run.is_streamed,
        weights_fingerprint=compute_weights_fingerprint(params),
    )
    splits = replace(run.splits, train=None) if run.is_streamed else run.splits
    return Model(run.spec, run.preprocessing, params, record, splits, run.network)


def _build_history(run: TrainingRun, state: EarlyStoppingState, metrics: EpochMetrics) -> TrainingHistory:
    """Return the metrics of evenly spaced epochs, and of the best one."""
    epoch_count = int(state.epoch)
    subsample = np.linspace(0, epoch_count - 1, min(epoch_count, MAX_HISTORY_LENGTH), dtype=int)
    indices = np.union1d(subsample, state.best_epoch - 1)
    validation_loss = (
        metrics.validation_loss[indices] / run.validation_row_count if run.validation_batches else ()
    )
    return TrainingHistory(
        epochs=(indices + 1).tolist(),
        loss=(metrics.loss[indices] / run.loader.row_count).tolist(),
        validation_loss=list(map(float, validation_loss)),
        mistakes=metrics.mistakes[indices].tolist() if run.static.is_perceptron else [],
    )


def _has_plateaued(loss: Any) -> bool:
    last_tenth = loss[-1 - max(1, len(loss) // 10) :]
    total_decrease, final_decrease = loss[0] - loss[-1], last_tenth[0] - loss[-1]
    return bool(total_decrease > 0 and abs(final_decrease) < PLATEAU_THRESHOLD * total_decrease)
