"""Grid search with k-fold cross-validation, vectorized over the runs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, product
from typing import Any

import numpy as np

from nnspec.data.partitions import generate_folds
from nnspec.data.splits import DataSources, Splits, split_held_out_rows
from nnspec.errors import NnspecError, suggest_name
from nnspec.spec.expressions.scope import list_metrics
from nnspec.spec.loading import SpecLike, load_spec
from nnspec.spec.schema.data import HeldOutFraction
from nnspec.spec.schema.spec import Spec
from nnspec.training.driver import train_in_groups
from nnspec.training.run import TrainingRun
from nnspec.training.train import generate_seeds, validate_trainable

MAX_RUNS = 100_000
MAX_PENDING_ELEMENTS = 50_000_000
"""Runs are queued for vectorized training until their features and weights exceed this count."""
SINGLE_FOLD_PARTITION_COUNT = 5
"""With `folds=1`, one of this many partitions is held out."""
DEFAULT_METRICS = ("log_loss", "deviance", "pinball_loss", "rmse")
"""An output is ranked by the first of these that it has."""
LOWER_IS_BETTER = (*DEFAULT_METRICS, "mae", "brier", "ece", "fpr")
UNRANKED_METRICS = ("selection_rate", "coverage")
"""Neither a higher nor a lower value of these is better."""


@dataclass
class Trial:
    """One point of the grid."""

    settings: dict[str, Any]
    spec: Spec
    metric: str
    """The metric that ranks the trials."""
    scores: dict[str, list[float]] = field(default_factory=dict)
    """Each metric's value in each run. Empty if any run failed."""
    failure: str = ""

    def compute_mean(self, metric: str) -> float:
        return float(np.mean(self.scores.get(metric, math.nan)))

    def compute_std(self, metric: str) -> float:
        return float(np.std(self.scores.get(metric, math.nan)))


def tune(
    spec: SpecLike,
    grid: Mapping[str, Sequence[Any]] | None = None,
    data: Any = None,
    *,
    seeds: int = 1,
    folds: int = 5,
    metric: str | None = None,
    output: str | None = None,
) -> list[Trial]:
    """Return a trial for each combination of the values that `grid` has for dotted keys, the best first.

    Each run is scored on a fold of the training rows that it used neither to train nor to stop early.
    """
    spec, grid = load_spec(spec), grid or {}
    output = output or next(iter(spec.outputs))
    if output not in spec.outputs:
        raise NnspecError(f"no output is named {output!r}", suggest_name(output, spec.outputs))
    if not 0 < (run_count := math.prod(map(len, grid.values())) * seeds * folds) <= MAX_RUNS:
        message = f"grid size * seeds * folds must be from 1 to {MAX_RUNS:,}, got {run_count:,}"
        raise NnspecError(message, "Change the grid, seeds or folds.")
    grid_points = (dict(zip(grid, values, strict=True)) for values in product(*grid.values()))
    specs = [(settings, load_spec(spec, settings)) for settings in grid_points]
    metric = _select_metric([trial_spec for _, trial_spec in specs], output, metric)
    trials = [Trial(settings, trial_spec, metric) for settings, trial_spec in specs]
    pending, element_count = {}, 0
    for trial, run in _generate_runs(trials, data, seeds, folds):
        pending[run] = trial
        element_count += run.preprocessing.row_count * len(run.network.features) + run.network.parameter_count
        if element_count > MAX_PENDING_ELEMENTS:
            _score_runs(pending, output)
            pending, element_count = {}, 0
    _score_runs(pending, output)
    if all(trial.failure for trial in trials):
        raise NnspecError(f"every trial failed: {trials[0].failure}", "Try lower learning rates.")
    sign = 1 if metric in LOWER_IS_BETTER else -1
    return sorted(trials, key=lambda trial: np.nan_to_num(sign * trial.compute_mean(metric), nan=np.inf))


def _select_metric(specs: list[Spec], output: str, metric: str | None) -> str:
    """Return `metric`, or the default. It must mean the same for all `specs`, whose losses may differ."""
    outputs = [spec.outputs[output] for spec in specs]
    losses = {(getattr(item, "loss_parameter", None), list_metrics(item)) for item in outputs}
    excluded = UNRANKED_METRICS if len(losses) == 1 else (*UNRANKED_METRICS, "deviance", "pinball_loss")
    metrics = [name for name in list_metrics(outputs[0]) if name not in excluded]
    metric = metric or next(name for name in DEFAULT_METRICS if name in metrics)
    if metric not in metrics:
        raise NnspecError(f"{output} has no metric {metric!r} to rank trials", suggest_name(metric, metrics))
    return metric


def _generate_runs(
    trials: list[Trial], data: Any, seed_count: int, fold_count: int
) -> Iterator[tuple[Trial, TrainingRun]]:
    cached_sources: dict[str, DataSources] = {}
    for trial in trials:
        spec = trial.spec
        if not spec.needs_training:
            message = "the spec declares every weight, so there is nothing to tune"
            raise spec.make_error(("outputs",), message, "Add `training`.")
        cache_key = spec.model_dump_json(include={"inputs", "outputs", "data"})
        sources = replace(cached_sources.setdefault(cache_key, DataSources(spec, data)), spec=spec)
        validate_trainable(sources)
        for seed in generate_seeds(spec.training.seed, seed_count):
            yield from (
                (trial, TrainingRun(spec, splits, seed))
                for splits in _generate_folds(sources, seed, fold_count)
            )


def _generate_folds(sources: DataSources, seed: int, fold_count: int) -> Iterator[Splits]:
    """Yield splits with each fold as the test rows. The spec's own test rows are removed first."""
    spec, table = sources.spec, sources.load_table("train", seed)
    if isinstance(spec.data.test, HeldOutFraction):
        no_validation = spec.data.model_copy(update={"validation": HeldOutFraction(share=0)})
        table = split_held_out_rows(
            spec.model_copy(update={"data": no_validation}), Splits(table), spec.training.seed
        ).train
    assert table is not None
    partition_count = fold_count if fold_count > 1 else SINGLE_FOLD_PARTITION_COUNT
    for masks in islice(generate_folds(spec, table, partition_count, seed), fold_count):
        train, test = (table[np.flatnonzero(mask)] for mask in masks)
        yield split_held_out_rows(spec, Splits(train, sources.load_table("validation", seed), test), seed)


def _score_runs(trials_by_run: Mapping[TrainingRun, Trial], output: str) -> None:
    """Train the runs, and add the test metrics of `output`, or the failure, to each run's trial."""
    for trial, result in zip(trials_by_run.values(), train_in_groups(list(trials_by_run)), strict=True):
        if isinstance(result, NnspecError):
            trial.failure, trial.scores = result.problems[0].message.partition(": ")[2], {}
        elif not trial.failure and (evaluation := result.score("test")):
            for metric, value in evaluation.outputs[output].metrics.items():
                trial.scores.setdefault(metric, []).append(value)
