"""One output's predictions on labeled rows, and their weighted metrics, each with a constant baseline.

Importing scikit-learn's metrics would take longer than most commands do. The tests use them as the oracle.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nnspec.compiler.heads import Head
from nnspec.data.baselines import compute_baseline
from nnspec.data.encoding import IndexArray
from nnspec.data.preprocessing_state import CategoricalStats, NumericStats
from nnspec.model.calibration import CalibrationCurve, FloatArray, compute_calibration_curve
from nnspec.model.metrics import ClassMetrics, OutputMetrics
from nnspec.spec.schema.outputs import NumberOutput, VectorOutput

MAX_CONFUSION_CLASSES = 1000
# A step or sign unit gives probability 0 or 1, so one misclassified row would make the log loss infinite.
MIN_PROBABILITY = 1e-15

type ScoredRows = RegressionRows | ClassificationRows


@dataclass(frozen=True)
class _WeightedRows:
    """Each array has a leading axis of rows."""

    weights: FloatArray

    def __len__(self) -> int:
        return len(self.weights)

    def __getitem__(self, rows: IndexArray) -> Self:
        arrays = {name: value[rows] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return replace(self, **arrays)

    def compute_mean(self, values: NDArray[Any]) -> float:
        """Return the weighted mean of `values`, which is `[rows]` or `[rows, width]`."""
        return _compute_weighted_mean(values if values.ndim == 1 else values.mean(axis=1), self.weights)


@dataclass(frozen=True)
class RegressionRows(_WeightedRows):
    output: NumberOutput | VectorOutput
    stats: NumericStats
    predictions: FloatArray
    targets: FloatArray
    """Both are `[rows, width]`, in raw units."""
    exposures: FloatArray | None

    def build_report(self) -> OutputMetrics:
        constant = self.stats.baseline or self.stats.mean
        rates = constant or compute_baseline(self.output, self.targets, self.weights, self.exposures)
        baseline = np.broadcast_to(rates, self.targets.shape) * (
            1 if self.exposures is None else self.exposures
        )
        return OutputMetrics(
            metrics=self.compute_metrics(), baseline=replace(self, predictions=baseline).compute_metrics()
        )

    def compute_metrics(self) -> dict[str, float]:
        """Return the metrics of the output's loss, then RMSE, MAE and R², over all elements."""
        targets, metrics = self.targets, {}
        errors = targets - self.predictions
        if (power := self.output.deviance_power) is not None:
            metrics["deviance"] = self.compute_mean(_compute_deviances(targets, self.predictions, power))
        if self.output.loss == "quantile":
            quantile = self.output.quantile
            losses = np.maximum(quantile * errors, (quantile - 1) * errors)
            metrics |= {"pinball_loss": self.compute_mean(losses), "coverage": self.compute_mean(errors <= 0)}
        mse = self.compute_mean(np.square(errors))
        variance = self.compute_mean(np.square(targets - np.average(targets, axis=0, weights=self.weights)))
        r2 = 1 - mse / variance if variance and np.ptp(targets, axis=0).any() else np.nan
        return metrics | {"rmse": float(np.sqrt(mse)), "mae": self.compute_mean(abs(errors)), "r2": r2}


@dataclass(frozen=True)
class ClassificationRows(_WeightedRows):
    stats: CategoricalStats
    is_binary: bool
    predictions: IndexArray
    targets: IndexArray
    """Class indices `[rows]`. A negative target is an unseen class, which is always misclassified."""
    log_probabilities: FloatArray
    scores: FloatArray
    """Both are `[rows, classes]`. AUC ranks by `scores`, which a step activation does not flatten."""

    @classmethod
    def from_logits(
        cls,
        stats: CategoricalStats,
        head: Head,
        logits: NDArray[Any],
        targets: IndexArray,
        weights: FloatArray,
    ) -> Self:
        log_probabilities = _compute_log_probabilities(head, logits.astype(float))
        scores = np.hstack([-logits, logits]) if head.is_scalar else log_probabilities
        predictions = head.predict_class(logits)
        return cls(weights, stats, head.is_scalar, predictions, targets, log_probabilities, scores)

    def build_report(self) -> OutputMetrics:
        class_count, is_seen = len(self.stats.classes), self.targets >= 0
        log_priors = np.log(np.maximum(self.stats.class_frequencies, MIN_PROBABILITY))
        constant = np.broadcast_to(log_priors, self.scores.shape)
        majority_class = np.full_like(self.targets, log_priors.argmax())
        baseline = replace(self, predictions=majority_class, log_probabilities=constant, scores=constant)
        confusion = []
        if class_count <= MAX_CONFUSION_CLASSES:
            cells = self.targets[is_seen] * class_count + self.predictions[is_seen]
            confusion = np.bincount(cells, minlength=class_count**2).reshape(class_count, -1).tolist()
        row_counts = np.bincount(self.targets[is_seen], minlength=class_count)
        classes = zip(self.stats.classes, row_counts, *self._compute_class_ratios().values(), strict=True)
        return OutputMetrics(
            metrics=self.compute_metrics(),
            baseline=baseline.compute_metrics(),
            classes=[
                ClassMetrics(label=label, rows=row_count, precision=precision, recall=recall, f1=f1)
                for label, row_count, precision, recall, f1 in classes
            ],
            confusion=confusion,
        )

    def compute_metrics(self) -> dict[str, float]:
        """Return the metrics of a binary's positive class, or macro-averaged over a category's classes."""
        targets, predictions, is_seen = self.targets, self.predictions, self.targets >= 0
        target_classes = [1] if self.is_binary else _list_classes(targets[is_seen])
        averaged_classes = [1] if self.is_binary else _list_classes(targets[is_seen], predictions)
        aucs = [_compute_auc(self.scores[:, k], targets == k, self.weights) for k in target_classes]
        log_likelihoods = self.log_probabilities[np.arange(len(self)), np.maximum(targets, 0)]
        # The squared distance from the one-hot target. For two classes it is halved, by convention.
        square_norms = np.exp(2 * self.log_probabilities).sum(axis=1)
        distances = np.maximum(square_norms - 2 * np.exp(log_likelihoods) * is_seen + 1, 0)
        ratios = self._compute_class_ratios()
        metrics = {
            "accuracy": self.compute_mean(predictions == targets),
            **{name: float(values[averaged_classes].mean()) for name, values in ratios.items()},
            "auc": float(np.mean(aucs or np.nan)),
            "log_loss": -self.compute_mean(np.where(is_seen, log_likelihoods, np.log(MIN_PROBABILITY))),
            "brier": self.compute_mean(distances) / (2 if len(self.stats.classes) == 2 else 1),
            "ece": self.compute_calibration().expected_error,
        }
        if self.is_binary:
            metrics["selection_rate"] = self.compute_mean(predictions)
            for name, is_class in ("tpr", targets == 1), ("fpr", targets == 0):
                metrics[name] = _compute_weighted_mean(predictions[is_class], self.weights[is_class])
        return metrics

    def compute_calibration(self) -> CalibrationCurve:
        """Return the calibration of a binary's positive class, or of a category's predicted class."""
        classes = np.ones_like(self.predictions) if self.is_binary else self.predictions
        confidences = np.exp(self.log_probabilities[np.arange(len(self)), classes])
        return compute_calibration_curve(confidences, self.targets == classes, self.weights)

    def _compute_class_ratios(self) -> dict[str, FloatArray]:
        """Return each class's precision, recall and F1, with 0 for 0 / 0."""
        targets, predictions = self.targets, self.predictions
        actual, predicted, correct = (
            np.bincount(np.maximum(classes, 0), self.weights * is_counted, len(self.stats.classes))
            for classes, is_counted in (
                (targets, targets >= 0),
                (predictions, True),
                (targets, targets == predictions),
            )
        )
        totals = {"precision": predicted, "recall": actual, "f1": (predicted + actual) / 2}
        return {name: correct / np.where(total > 0, total, 1) for name, total in totals.items()}


def _compute_weighted_mean(values: NDArray[Any], weights: FloatArray) -> float:
    """Return NaN if there is no value."""
    return float((values * weights).sum() / weights.sum()) if len(weights) else np.nan


def _list_classes(*class_indices: IndexArray) -> NDArray[np.intp]:
    """Return the distinct indices, sorted."""
    return np.flatnonzero(np.bincount(np.concatenate(class_indices)))


def _compute_deviances(targets: FloatArray, means: FloatArray, power: float) -> FloatArray:
    """Return the Tweedie unit deviances. `power` is 1 for Poisson, and 2 for gamma."""
    means = np.maximum(means, np.finfo(np.float32).tiny)
    if power == 1:
        halves = targets * np.log(np.where(targets > 0, targets / means, 1)) - targets + means
    elif power == 2:
        halves = np.log(means / targets) + targets / means - 1
    else:
        halves = (
            targets ** (2 - power) / ((1 - power) * (2 - power))
            - targets * means ** (1 - power) / (1 - power)
            + means ** (2 - power) / (2 - power)
        )
    return np.asarray(2 * np.maximum(halves, 0))


def _compute_log_probabilities(head: Head, logits: FloatArray) -> FloatArray:
    """Return `[rows, classes]`. One-vs-all outputs are normalized, so that their log loss is comparable."""
    if head.effective_activation == "step":
        return np.asarray(np.log(np.where(np.hstack([logits < 0, logits >= 0]), 1.0, MIN_PROBABILITY)))
    if head.is_scalar:
        logits = np.hstack([np.zeros_like(logits), logits])
    elif head.activation == "sigmoid":
        logits = -np.logaddexp(0, -logits)
    shifted = logits - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


def _compute_auc(scores: FloatArray, is_positive: NDArray[np.bool_], weights: FloatArray) -> float:
    """Return the area under the ROC curve, as the weighted Mann-Whitney U statistic. A tie counts as half."""
    if is_positive.all() or not is_positive.any():
        return np.nan
    order = np.argsort(scores[~is_positive])
    negatives, cumulative_weights = scores[~is_positive][order], np.cumsum(weights[~is_positive][order])
    fractions = np.append(0, cumulative_weights / cumulative_weights[-1])
    below = fractions[negatives.searchsorted(scores[is_positive], "left")]
    at_most = fractions[negatives.searchsorted(scores[is_positive], "right")]
    return _compute_weighted_mean((below + at_most) / 2, weights[is_positive])
