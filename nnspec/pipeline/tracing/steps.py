"""A trace as plain data. Arrays are in raw units, and weights are `[inputs, units]`."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nnspec.compiler.network import Network
from nnspec.data.training_config import TrainingConfig
from nnspec.ir.arrays import Array, Params


@dataclass(frozen=True)
class TraceStep:
    """One update. Layers are named as their parameters are: `hidden.0` and `outputs.y`."""

    step: int
    epoch: int
    """Both count from 1."""
    rows: list[int]
    """The batch's indices among the training rows, from 0."""
    inputs: dict[str, list[Any]]
    targets: dict[str, list[Any]]
    """Both hold a raw value for each row, by name."""
    pre_activations: dict[str, Array]
    activations: dict[str, Array]
    """Both are `[rows, units]`, by layer."""
    row_losses: Array
    loss: float
    """What this step minimizes: `row_losses` times `Trace.row_weight`, summed, plus any penalty."""
    error_signals: dict[str, Array]
    """The derivative of `loss` with respect to each of `pre_activations`."""
    gradients: Params
    """The derivative of `loss` with respect to each learned parameter."""
    learning_rate: float | None
    """`None` under L-BFGS, whose line search sets the step size."""
    updates: Params
    parameters: Params
    """After the update."""
    stored_parameters: Params
    """`parameters` as `Model.params` holds them. They differ if inputs or targets are scaled."""
    mistakes: list[int] | None
    """Under the perceptron rule, those of `rows` that were misclassified."""


@dataclass(frozen=True)
class Trace:
    """The first steps of a training, up to the one whose weights `train` keeps."""

    steps: list[TraceStep]
    initial_parameters: Params
    is_complete: bool
    """Whether the last step is the one whose weights `train` keeps."""
    row_weight: float
    """The factor of each row's loss: 1 under the perceptron rule, and otherwise 1 / the mean batch size."""
    notes: list[str]
    """Each way in which this training departs from plain gradient descent on raw values."""
    config: TrainingConfig
    network: Network = field(repr=False)

    def __repr__(self) -> str:
        return f"<nnspec.Trace {self.network.spec.name!r}: {len(self.steps):,} step(s)>"

    def get_parameters_before(self, step: TraceStep) -> Params:
        return self.steps[step.step - 2].parameters if step.step > 1 else self.initial_parameters

    def to_json(self) -> dict[str, Any]:
        """Return what `nnspec trace --json` prints. A number that is not finite becomes `None`."""
        return {
            "steps": [_to_json(vars(step)) for step in self.steps],
            "initial_parameters": _to_json(self.initial_parameters),
            "features": [feature.label for feature in self.network.features],
            "is_complete": self.is_complete,
            "row_weight": self.row_weight,
            "notes": self.notes,
        }


def _to_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _to_json(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | float):
        return np.where(np.isfinite(value), np.asarray(value + 0.0, object), np.array(None)).tolist()
    return value
