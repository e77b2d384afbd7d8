"""Counterexample-guided fine-tuning (CEGIS): verify, add a penalty for what is unproved, train, repeat.

Constraint layers make some claims hold by construction. Those are proved at once, and get no penalty.
"""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from nnspec.claims.core.results import Result, Results, pluralize
from nnspec.claims.falsification.falsifier import SearchConfig
from nnspec.claims.kinds.context import ClaimContext
from nnspec.data.fitted_scope import parse_claim
from nnspec.data.splits import DataSources
from nnspec.errors import Problem
from nnspec.model.model import Model
from nnspec.model.record import TrainingHistory, TrainingRecord
from nnspec.pipeline.checkers import find_enforcement_obstacle, run_checker
from nnspec.pipeline.errors import EnforcementError
from nnspec.pipeline.repair.penalties import PenaltySum
from nnspec.pipeline.repair.schedule import ClaimSchedule
from nnspec.spec.schema.base import ValidationIssue
from nnspec.training.batches import get_batch_size
from nnspec.training.options import TrainingOptions
from nnspec.training.train import train_from_sources, train_runs

log = logging.getLogger("nnspec")

MAX_ROUNDS = 5
STEPS_PER_ROUND = 2000
FALLBACK_RATE = 0.01
"""The peak learning rate of a round, if the first training did not use Adam."""


class RetainedSources(DataSources):
    """Keeps its tables after a training, so that every round trains on the same rows, read once."""

    def clear_cache(self) -> None:
        pass


class EnforcementContext(ClaimContext):
    """The default settings of `check`, so that it repeats these verdicts."""

    def __init__(self, sources: DataSources) -> None:
        self.config, self._sources = SearchConfig(), sources

    def train_runs(self, count: int) -> list[Model]:
        return train_runs(self._sources.spec, count, self._sources.user_data)


def enforce_claims(
    model: Model, names: Sequence[str], sources: DataSources, options: TrainingOptions
) -> tuple[Model, tuple[Result, ...]]:
    """Return a model on which the claims `names` are proved, with their results.

    Raises:
        EnforcementError: If one is unproved after `MAX_ROUNDS` rounds, or fine-tuning cannot change it.
    """
    context, spec = EnforcementContext(sources), model.spec
    schedules: dict[str, ClaimSchedule] = {}
    for round_count in range(MAX_ROUNDS + 1):
        results = tuple(_verify_claim(context, model, name, round_count) for name in names)
        failures = [result for result in results if result.verdict != "proved"]
        if not failures:
            return model, results
        if round_count == MAX_ROUNDS or any(_find_obstacle(model, result) for result in failures):
            break
        for result in failures:
            message = "%s: %s; fine-tuning, round %d of at most %d"
            log.info(message, result.name, _format_status(result), round_count + 1, MAX_ROUNDS)
            if result.name in schedules:
                schedules[result.name].strengthen_penalty(result)
            else:
                schedules[result.name] = ClaimSchedule(context, model, result)
        rng = np.random.default_rng([spec.training.seed, round_count])
        penalty = PenaltySum(tuple(schedule.build_penalty(model, rng) for schedule in schedules.values()))
        round_options = replace(
            options, init=model, callbacks=(), penalty=penalty, config_overrides=_get_round_config(model)
        )
        model = _fine_tune_model(model, sources, round_options)
    error = EnforcementError.from_problems(
        _describe_failure(model, result, round_count) for result in failures
    )
    assert isinstance(error, EnforcementError)
    error.model, error.results = model, Results(results)
    raise error


def _verify_claim(context: ClaimContext, model: Model, name: str, round_count: int) -> Result:
    """Return the verdict on one claim. It is brief while a round costs less than a failed long proof."""
    spec, constraints = model.spec, model.fitted.constraints
    is_constructed = constraints is not None and name in constraints.claims
    obstacle = find_enforcement_obstacle(spec, parse_claim(spec, name, model.fitted))
    gets_bounds = spec.claims[name].kind == "always" and not is_constructed and obstacle is None
    return run_checker(context, model, name, spec.name, is_brief=gets_bounds and round_count < MAX_ROUNDS)


def _get_round_config(model: Model) -> dict[str, Any]:
    """Return the hyperparameters of a round. A random penalty of any weight needs Adam's bounded steps."""
    assert model.record is not None
    config, row_count = model.record.config, model.record.row_counts["train"]
    is_adam = config.optimizer in ("adam", "adamw")
    steps_per_epoch = -(-row_count // get_batch_size(config, row_count))
    return {
        "optimizer": config.optimizer if is_adam else "adam",
        "learning_rate": config.learning_rate if is_adam else FALLBACK_RATE,
        "schedule": "one_cycle",
        "epochs": -(-STEPS_PER_ROUND // steps_per_epoch),
    }


def _fine_tune_model(model: Model, sources: DataSources, options: TrainingOptions) -> Model:
    with _suppress_log():  # The first training has logged the warnings about these rows.
        tuned = train_from_sources(sources, options=options)
    assert model.record is not None
    assert tuned.record is not None
    tuned.record = _concatenate_records(model.record, tuned.record)
    return tuned


@contextmanager
def _suppress_log() -> Iterator[None]:
    """Drop the records of this thread."""
    thread = threading.get_ident()

    def is_from_other_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    log.addFilter(is_from_other_thread)
    try:
        yield
    finally:
        log.removeFilter(is_from_other_thread)


def _concatenate_records(first: TrainingRecord, second: TrainingRecord) -> TrainingRecord:
    """Return the record of both trainings. Its `config` is the first's, from which the rounds' follow."""
    history = TrainingHistory(
        epochs=[*first.history.epochs, *(first.epochs + epoch for epoch in second.history.epochs)],
        loss=first.history.loss + second.history.loss,
        validation_loss=first.history.validation_loss + second.history.validation_loss,
    )
    totals = {
        "config": first.config.model_copy(update={"early_stopping": False, "patience": None}),
        "epochs": first.epochs + second.epochs,
        "best_epoch": first.epochs + second.best_epoch,
        "updates": first.updates + second.updates,
        "restart_index": first.restart_index,
        "history": history,
    }
    return second.model_copy(update=totals)


def _find_obstacle(model: Model, result: Result) -> str | None:
    """Return why fine-tuning cannot turn `result` into a proof, or `None` if it may."""
    if result.verdict == "inconclusive":
        return "no input satisfies its `where`"
    return find_enforcement_obstacle(model.spec, result.parsed_claim)


def _format_status(result: Result) -> str:
    return "refuted" if result.verdict == "refuted" else "not proved"


def _describe_failure(model: Model, result: Result, round_count: int) -> Problem:
    parsed = result.parsed_claim
    rounds = f" after {pluralize(round_count, 'round')} of fine-tuning" if round_count else ""
    message = f"this enforced claim is {_format_status(result)}{rounds}"
    if obstacle := _find_obstacle(model, result):
        message, hint = f"{message}: {obstacle}", "Change the claim or the spec, or remove `enforce`."
    elif round_count < MAX_ROUNDS:
        hint = "Fine-tuning stopped because it cannot repair another claim. Fix that one first."
    elif result.verdict != "refuted":
        hint = "Try fewer inputs or hidden units, narrower input ranges or `where`, or a looser claim."
    elif parsed.claim.within is None and any(getattr(node, "derives_tolerance", 0) for node in parsed.nodes):
        hint = "Fine-tuning cannot reach an exact equality of numbers. Add `within`."
    else:
        hint = "Check that the enforced claims are consistent, then try a looser claim or more hidden units."
    details = "".join(f"\n    {line}" for line in result.evidence or (result.summary,))
    return model.spec.source.locate_issue(ValidationIssue(("claims", result.name), message + details, hint))
