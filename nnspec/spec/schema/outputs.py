"""The `outputs` section. Each output type determines its width, activations and compatible losses."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from nnspec.spec.schema.activations import NumberActivationName, OutputActivationName
from nnspec.spec.schema.base import Classes, SpecModel, TwoClasses, make_typed_union, make_validation_error
from nnspec.spec.schema.columns import ColumnName, MultiColumnField, SingleColumnField
from nnspec.spec.schema.layers import DenseBase

Loss = Literal[
    "mse", "mae", "huber", "binary_cross_entropy", "categorical_cross_entropy", "one_vs_all", "perceptron"
]
"""The losses that `training.loss` can set for all outputs."""
OutputLoss = Literal[Loss, "poisson", "gamma", "tweedie", "quantile"]
DISTANCE_LOSSES: tuple[Loss, ...] = ("mse", "mae", "huber")
LOG_LINK_LOSSES: tuple[OutputLoss, ...] = ("poisson", "gamma", "tweedie")
NUMERIC_LOSSES: dict[str, tuple[OutputLoss, ...]] = {
    "softmax": ("categorical_cross_entropy", *DISTANCE_LOSSES),
    "sigmoid": (*DISTANCE_LOSSES, "binary_cross_entropy"),
    "exp": (*DISTANCE_LOSSES, *LOG_LINK_LOSSES),
}
"""The losses of a number or vector output, for activations that allow more than the distance losses."""
LOSSES_BY_KEY: dict[str, tuple[OutputLoss, ...]] = {
    "exposure": LOG_LINK_LOSSES,
    "power": ("tweedie",),
    "quantile": ("quantile",),
}
"""The losses to which each optional key applies."""


class OutputBase(DenseBase):
    loss: OutputLoss | None = None
    """This output's loss, if it differs from `training.loss`."""


class NumericOutputBase(OutputBase):
    exposure: ColumnName | None = None
    """For `poisson`, `gamma` and `tweedie`: the column by which the predicted rate is multiplied."""
    power: Annotated[float, Field(gt=1, lt=2)] = 1.5
    """For `tweedie`: the power of the mean to which the variance is proportional."""
    quantile: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """For `quantile`: the fraction of the targets that should be at most the prediction."""
    nonnegative: bool | None = None
    """Whether it is clamped at 0. By default, if the network is wide and no training target is negative."""

    if TYPE_CHECKING:  # Each subclass declares the field, with its own choices.
        activation: str

    @model_validator(mode="before")
    @classmethod
    def _apply_log_link(cls, value: Any) -> Any:
        if not (isinstance(value, dict) and value.get("loss") in LOG_LINK_LOSSES):
            return value
        if value.get("activation", "exp") != "exp":
            message = f"the loss {value['loss']} has a log link, so its activation is exp"
            raise make_validation_error(message, "Remove `activation`.", "activation")
        return value | {"activation": "exp"}

    @model_validator(mode="after")
    def _validate_loss_keys(self) -> Self:
        for key, losses in LOSSES_BY_KEY.items():
            if key in self.model_fields_set and getattr(self, key) and self.loss not in losses:
                message = f"`{key}` applies only to an output whose loss is {' or '.join(losses)}"
                raise make_validation_error(message, f"Add `loss: {losses[0]}`, or remove `{key}`.", key)
        if self.nonnegative and self.activation != "linear":
            message = f"`nonnegative` clamps a linear output, and this activation is {self.activation}"
            raise make_validation_error(message, "Remove `nonnegative` or `activation`.", "nonnegative")
        return self

    @property
    def deviance_power(self) -> float | None:
        """The Tweedie power of a loss with a log link, and otherwise `None`."""
        return {"poisson": 1.0, "gamma": 2.0, "tweedie": self.power}.get(self.loss or "")

    @property
    def loss_parameter(self) -> float | None:
        """The quantile or the Tweedie power, for a loss that has one."""
        return self.quantile if self.loss == "quantile" else self.deviance_power


def _list_numeric_losses(activation: str) -> tuple[OutputLoss, ...]:
    return (*NUMERIC_LOSSES.get(activation, DISTANCE_LOSSES), "quantile")


class NumberOutput(NumericOutputBase, SingleColumnField):
    """A number, in the table's units."""

    type: Literal["number"]
    activation: NumberActivationName = "linear"
    """Applied to the unit's weighted sum. It is `exp` under the losses `poisson`, `gamma` and `tweedie`."""

    @property
    def losses(self) -> tuple[OutputLoss, ...]:
        """The compatible losses. The first is the default."""
        return _list_numeric_losses(self.activation)


class BinaryOutput(OutputBase, SingleColumnField):
    """One of two classes, from one unit."""

    type: Literal["binary"]
    activation: Literal["sigmoid", "step", "sign"] = "sigmoid"
    """`step` and `sign` give probabilities of 0 and 1 only."""
    classes: TwoClasses | None = None
    """`[negative, positive]`. By default the two in the training rows, or else `[0, 1]`."""
    cutoff: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """The minimum probability at which the positive class is predicted."""

    @property
    def losses(self) -> tuple[Loss, ...]:
        return ("binary_cross_entropy", "perceptron", *DISTANCE_LOSSES)


class CategoryOutput(OutputBase, SingleColumnField):
    """One of several classes, with a unit for each. The class with the largest logit is predicted."""

    type: Literal["category"]
    activation: Literal["softmax", "sigmoid"] = "softmax"
    """`sigmoid` is one-vs-all, whose probabilities do not sum to 1."""
    classes: Classes | None = None
    """By default, the classes in the training rows."""

    @property
    def width(self) -> int | None:
        return len(self.classes) if self.classes else None

    @property
    def losses(self) -> tuple[Loss, ...]:
        default_loss: Loss = "categorical_cross_entropy" if self.activation == "softmax" else "one_vs_all"
        return (default_loss, "perceptron", *DISTANCE_LOSSES)


class VectorOutput(NumericOutputBase, MultiColumnField):
    """Several numbers."""

    type: Literal["vector"]
    activation: OutputActivationName = "linear"
    """Applied to each unit's weighted sum or, for `softmax`, to the vector."""

    @property
    def losses(self) -> tuple[OutputLoss, ...]:
        return _list_numeric_losses(self.activation)


OUTPUT_TYPES: dict[str, type[SpecModel]] = {
    "number": NumberOutput,
    "binary": BinaryOutput,
    "category": CategoryOutput,
    "vector": VectorOutput,
}

if TYPE_CHECKING:
    OutputSpec = NumberOutput | BinaryOutput | CategoryOutput | VectorOutput
else:
    OutputSpec = make_typed_union(OUTPUT_TYPES)
