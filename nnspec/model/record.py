"""The metadata that training stores with the weights."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from nnspec.data.serializable import SerializableModel, create_optional_field
from nnspec.data.training_config import TrainingConfig
from nnspec.model.metrics import Evaluation
from nnspec.spec.schema.spec import Spec

INVALID_FINGERPRINT = "invalid"
"""Matches no weights. It marks a record whose file was modified after it was saved."""


class TrainingHistory(SerializableModel):
    """Learning curves, subsampled to about 1,000 epochs. Losses are on standardized targets."""

    epochs: list[int]
    loss: list[float]
    validation_loss: list[float] = []
    mistakes: list[int] = []
    """Misclassified rows in each epoch, under the perceptron rule."""


class TrainingRecord(SerializableModel):
    config: TrainingConfig
    row_counts: dict[str, int]
    """By split."""
    epochs: int
    """The number of epochs that were run."""
    best_epoch: int
    """The epoch whose weights the model has."""
    restart_index: int = create_optional_field(0)
    """The random initialization whose result was kept."""
    converged: bool
    updates: int
    """The number of misclassified rows under the perceptron rule, and otherwise of optimizer steps."""
    dataset_statistics: dict[str, float]
    """The `radius` and `margin` of a generated dataset."""
    history: TrainingHistory
    device: str
    data_fingerprint: str
    """Of the training rows."""
    streamed: bool = False
    scores: dict[str, Evaluation] = {}
    """By split."""
    overlap_counts: dict[str, int] = {}
    """For each held-out split in `scores`, the number of its rows that are also training rows."""
    weights_fingerprint: str | None = None
    """Of the weights that this record describes. `None` in format 1, which did not store one."""


def compute_weights_fingerprint(params: Mapping[str, Any]) -> str:
    """Return the SHA-256 of each array's name, shape and float32 values. It is part of the model format."""
    digest = hashlib.sha256()
    for name in sorted(params):
        array = np.asarray(params[name], "<f4", order="C")
        digest.update(f"{name}{array.shape}".encode())
        digest.update(array.reshape(-1).data)
    return digest.hexdigest()


def remove_stale_scores(
    record: TrainingRecord | None, old_spec: Spec, new_spec: Spec
) -> TrainingRecord | None:
    """Return `record` without the results that the change from `old_spec` to `new_spec` could alter."""
    if record is None:
        return None
    no_scores: dict[str, Any] = {"scores": {}, "overlap_counts": {}}
    old_files, new_files = ([path.resolve() for path in spec.data_files] for spec in (old_spec, new_spec))
    if (old_spec.data, old_files) != (new_spec.data, new_files):
        return record.model_copy(update=no_scores | {"dataset_statistics": {}})
    return record if old_spec.outputs == new_spec.outputs else record.model_copy(update=no_scores)
