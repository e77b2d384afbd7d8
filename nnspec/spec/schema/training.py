"""The `training` section: the hyperparameters."""

from typing import Annotated, Literal

from pydantic import Field

from nnspec.spec.schema.base import Count, SpecModel, merge_union_errors
from nnspec.spec.schema.outputs import Loss

Optimizer = Literal["sgd", "momentum", "adam", "adamw", "lbfgs"]
Schedule = Literal["constant", "linear", "cosine", "one_cycle"]
Precision = Literal["float32", "tf32", "bfloat16"]


class EarlyStoppingSpec(SpecModel):
    """When to stop on the validation loss. The best epoch's weights are kept, whether or not it stops."""

    patience: Count
    """The number of consecutive epochs without improvement after which training stops."""


class AugmentationSpec(SpecModel):
    """Random changes to each training image, drawn anew in each step."""

    shift: Annotated[int, Field(ge=0, le=512)] = 0
    """The maximum translation along each axis, in pixels. The edge pixels fill the gap."""
    flip: Literal["horizontal", "vertical", "both"] | None = None
    """Mirrors half of the images: left to right, top to bottom, or each independently."""


class TrainingSpec(SpecModel):
    """Omitted keys are chosen from the data's size and types; `nnspec show` prints the chosen values."""

    rule: Literal["gradient", "perceptron"] = "gradient"
    """Gradient descent on a loss, or the perceptron rule."""
    optimizer: Optimizer | None = None
    """`lbfgs` is full-batch, and finds its step size by line search."""
    learning_rate: Annotated[float, Field(gt=0)] | None = None
    """The peak learning rate of the schedule."""
    schedule: Schedule | None = None
    """The learning rate schedule. `linear` and `cosine` decay to 0; `one_cycle` warms up first."""
    epochs: Annotated[Count, Field(le=10_000_000)] | None = None
    """The maximum number of passes over the training rows."""
    batch_size: Annotated[
        Count | Literal["all"] | None, merge_union_errors("a positive integer or `all`")
    ] = None
    """The number of rows in each step, or `all`."""
    shuffle: bool | None = None
    """Whether each epoch shuffles the rows. By default the perceptron rule keeps their order."""
    loss: Loss | None = None
    """The loss for each output that is compatible with it. The default depends on the output's type."""
    weight_decay: Annotated[float, Field(ge=0)] | None = None
    """Shrinks weights, not biases: decoupled under `adamw`, and otherwise an L2 penalty of half this."""
    class_weight: Annotated[
        Literal["balanced"] | dict[str, Annotated[float, Field(gt=0)]] | None,
        merge_union_errors("`balanced`, or a mapping from classes to positive weights"),
    ] = None
    """The loss weight of each class's rows. It shifts the predicted probabilities."""
    early_stopping: Annotated[
        bool | EarlyStoppingSpec | None, merge_union_errors("true, false or {patience: N}")
    ] = None
    """Whether to keep the epoch with the lowest validation loss. `false` keeps the last epoch."""
    ensemble_size: Annotated[
        Annotated[Count, Field(le=64)] | Literal["auto"],
        merge_union_errors("an integer from 1 to 64, or `auto`"),
    ] = 1
    """The number of copies of `hidden` that are averaged. `auto` is 1 if the spec asks for proofs."""
    augmentation: AugmentationSpec | None = None
    """For image inputs, and vectors with a `shape`."""
    precision: Precision = "float32"
    """Of the products in hidden layers, in training alone. `tf32` differs from `float32` only on a GPU."""
    device: Literal["auto", "cpu", "gpu", "tpu"] = "auto"
    """Where to train. `auto` uses an accelerator if there is one, unless the CPU would finish sooner."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """The random seed for initial weights, splits, shuffling and generated data."""
