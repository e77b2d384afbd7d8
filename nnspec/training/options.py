"""What a caller adds to a spec's training."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from nnspec.compiler.architecture import Architecture
from nnspec.ir.arrays import Array, Params
from nnspec.model.model import Model
from nnspec.training.custom_loss import LossFunction


class Penalty(Protocol):
    """A term of each step's objective, beside the batch's mean loss.

    It is a pytree: its arrays are traced, so new values of the same shapes compile nothing.
    """

    def compute_penalty(self, architecture: Architecture, params: Params, key: Array) -> Array:
        """Return a scalar, from the effective weights and a random key that is new in each step."""


@dataclass(frozen=True)
class EpochResult:
    """What a callback receives after each epoch."""

    epoch: int
    """From 1."""
    loss: float
    validation_loss: float | None
    model: Model
    """The network with the weights at the end of this epoch."""


type Callback = Callable[[EpochResult], object]
"""Training stops if it returns `True`."""


@dataclass(frozen=True)
class TrainingOptions:
    init: Model | None = None
    """The model whose preprocessing is kept, and from whose weights training starts."""
    penalty: Penalty | None = None
    """It turns early stopping off, since the validation loss does not include it."""
    config_overrides: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `TrainingConfig` that replace the resolved ones."""
    loss: LossFunction | None = None
    """It replaces the spec's losses and class weights, in training and in validation."""
    callbacks: Sequence[Callback] = ()
    owns_process: bool = False
    """Whether this training is all that the process computes, so that it may configure JAX."""


DEFAULT_OPTIONS = TrainingOptions()
