"""Ranked tuning trials, as text or JSON."""

import json
from collections.abc import Sequence
from typing import Any

from pydantic_core import to_jsonable_python

from nnspec.report.model_text import HEADLINE_METRICS, format_score
from nnspec.report.text_table import format_table
from nnspec.training.tuning import Trial


def describe_ranking(trials: Sequence[Trial]) -> str:
    best = trials[0]
    metrics = [best.metric, *(key for key in HEADLINE_METRICS if key in best.scores and key != best.metric)]
    rows: list[Sequence[object]] = [("rank", *best.settings, *metrics, "")]
    for rank, trial in enumerate(trials, 1):
        settings = [json.dumps(value, ensure_ascii=False).strip('"') for value in trial.settings.values()]
        scores = [
            f"{format_score(trial.compute_mean(metric))} ± {trial.compute_std(metric):.2g}"
            if trial.scores
            else "-"
            for metric in metrics
        ]
        rows.append((rank, *settings, *scores, trial.failure))
    title = f"mean ± standard deviation on held-out rows, over {len(best.scores[best.metric])} run(s) each"
    return f"{title}\n{format_table(rows, right_aligned=(0,))}"


def ranking_to_json(trials: Sequence[Trial]) -> dict[str, Any]:
    entries = [
        {
            "settings": trial.settings,
            "scores": to_jsonable_python(trial.scores, inf_nan_mode="null"),
            "failure": trial.failure or None,
        }
        for trial in trials
    ]
    return {"metric": trials[0].metric, "trials": entries}
