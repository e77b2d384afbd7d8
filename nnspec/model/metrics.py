"""The results of evaluating a model, as a model file stores them. `scoring.py` computes them."""

import math
from typing import Any

from nnspec.data.serializable import SerializableModel
from nnspec.spec.schema.base import Label


class ClassMetrics(SerializableModel):
    label: Label
    rows: int
    precision: float
    recall: float
    f1: float


class OutputMetrics(SerializableModel):
    """One output's metrics. A metric that is undefined on the rows, such as `auc` on one class, is NaN."""

    metrics: dict[str, float]
    baseline: dict[str, float]
    """The same metrics for a constant prediction: the training mean, quantile or class frequencies."""
    classes: list[ClassMetrics] = []
    confusion: list[list[int]] = []
    """Row counts by true class, then by predicted class."""


class Evaluation(SerializableModel):
    rows: int
    outputs: dict[str, OutputMetrics]
    recorded: bool = False
    """Whether it comes from a model's training record, because the rows are unavailable."""

    def to_json(self) -> dict[str, Any]:
        """Return plain values, with each output's metrics at its top level and `None` for NaN."""
        outputs = {
            name: _replace_nan(output.metrics)
            | {"baseline": _replace_nan(output.baseline)}
            | (output.model_dump(include={"classes", "confusion"}) if output.classes else {})
            for name, output in self.outputs.items()
        }
        return {"rows": self.rows, "outputs": outputs}


def _replace_nan(metrics: dict[str, float]) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}
