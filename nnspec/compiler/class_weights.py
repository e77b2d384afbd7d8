"""The weight of each class in the loss."""

import logging
from collections.abc import Iterable
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from nnspec.data.core.classes import UNSEEN, get_class_indices
from nnspec.data.core.table import CategoricalColumn
from nnspec.data.preprocessing_state import CategoricalStats, PreprocessingState
from nnspec.errors import suggest_name
from nnspec.spec.schema.spec import Spec

log = logging.getLogger("nnspec")


def compute_class_weights(spec: Spec, fitted: PreprocessingState) -> dict[str, NDArray[np.float32]]:
    """Return the weights `[classes]` of each output that `training.class_weight` covers.

    A class that the training rows lack has no effect. It is an error only if every output declares `classes`.
    """
    requested = spec.training.class_weight
    if not requested:
        return {}
    outputs = {name: stats for name, stats in fitted.outputs.items() if isinstance(stats, CategoricalStats)}
    if requested == "balanced":
        return {
            name: _compute_balanced_weights(np.array(stats.class_frequencies, np.float32))
            for name, stats in outputs.items()
        }
    labels = CategoricalColumn(list(requested), np.arange(len(requested), dtype=np.int32))
    weights, is_matched = {}, np.zeros(len(requested), bool)
    for name, stats in outputs.items():
        indices = get_class_indices(labels, stats.classes)
        weights[name] = np.ones(len(stats.classes), np.float32)
        weights[name][indices[indices >= 0]] = np.array(list(requested.values()))[indices >= 0]
        is_matched |= indices != UNSEEN
    classes = [label for stats in outputs.values() for label in stats.classes]
    for label in compress(requested, ~is_matched):
        if all(getattr(spec.outputs[name], "classes", None) for name in outputs):
            path = ("training", "class_weight", label)
            raise spec.make_error(path, "no output has this class", suggest_name(label, classes))
        warn_of_absent_class(label, classes)
    return weights


def warn_of_absent_class(label: object, classes: Iterable[object]) -> None:
    message = "class_weight: no training row has the class %r, so its weight has no effect. %s"
    log.warning(message, label, suggest_name(label, classes))


def _compute_balanced_weights(frequencies: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return weights under which each class that occurs has the same total."""
    class_count = np.float32(np.count_nonzero(frequencies))
    return np.asarray(1 / (np.where(frequencies > 0, frequencies, 1) * class_count), np.float32)
