"""The resolved hyperparameters of a training run."""

from typing import Literal

from nnspec.data.serializable import SerializableModel, create_optional_field
from nnspec.spec.schema.training import Optimizer, Schedule

BatchSize = int | Literal["all"]


class TrainingConfig(SerializableModel):
    rule: Literal["gradient", "perceptron"]
    optimizer: Optimizer
    learning_rate: float
    schedule: Schedule
    epochs: int
    batch_size: BatchSize
    shuffle: bool
    weight_decay: float
    input_decay: float = 0.0
    """The strength of a group lasso on the first layer, with one group for each input feature."""
    reference_loss: float | None = create_optional_field(None)
    """If set, both decays adapt: they scale with the square root of the best validation loss over this."""
    early_stopping: bool
    """Whether training returns the parameters of the epoch with the lowest validation loss."""
    validation_tolerance: float = create_optional_field(0.0)
    """The latest epoch whose validation loss is within this fraction of the lowest counts as the best."""
    patience: int | None
    unseen_rate: float
    """The fraction of category values that training replaces with `UNSEEN`, so that it is trained for."""
    restart_count: int = 1
    """The maximum number of random initializations to train from. The best result is returned."""
    ensemble_size: int = create_optional_field(1)
    init_fingerprint: str | None = create_optional_field(None)
    """The fingerprint of the weights from which fine-tuning started."""
    custom_loss: str | None = create_optional_field(None)
    """The name of the Python function that replaced the spec's losses."""
    seed: int
