"""The constraints that a model was built with. They are stored, so editing its claims never changes it."""

from typing import Annotated, Literal

from pydantic import Field, FiniteFloat, NonNegativeInt

from nnspec.data.serializable import SerializableModel

type Coefficients = dict[NonNegativeInt, FiniteFloat]


class StoredForm(SerializableModel):
    """An affine function. Each mapping has the nonzero coefficients on one vector, by index."""

    constant: FiniteFloat
    features: Coefficients = {}
    logits: Coefficients = {}
    distances: Coefficients = {}
    """On the positive part of each of `ConstraintState.guards`."""


class LogitBound(SerializableModel):
    """Clamps the logit at `column` to the loosest of `limits`."""

    column: NonNegativeInt
    side: Literal["lower", "upper"]
    limits: Annotated[list[StoredForm], Field(min_length=1)]


class LogitDirection(SerializableModel):
    """The logit at `column` increases with an input (1), decreases with it (-1) or ignores it (0)."""

    column: NonNegativeInt
    input: str
    element: NonNegativeInt | None = None
    """The element of a vector input, or `None` for all of them."""
    sign: Literal[1, -1, 0]


class LogitRescaling(SerializableModel):
    """Converts each unconstrained logit to the units of its output: `logit * gain + offset`."""

    gains: list[Annotated[FiniteFloat, Field(gt=0)]]
    offsets: list[FiniteFloat]


class ConstraintState(SerializableModel):
    claims: list[str] = []
    """The names of the claims that were constructed."""
    guards: list[StoredForm] = []
    """Functions of the features. A bound applies in full where none of its guards is positive."""
    bounds: list[LogitBound] = []
    """In the order in which they are applied."""
    directions: list[LogitDirection] = []
    rescaling: LogitRescaling | None = None
    """Applied before the bounds."""

    def has_valid_indices(self, feature_count: int, logit_count: int) -> bool:
        """Return whether it fits a network of these widths, as that of an edited model file may not."""
        if self.rescaling and {len(self.rescaling.gains), len(self.rescaling.offsets)} != {logit_count}:
            return False
        forms = [*self.guards, *(limit for bound in self.bounds for limit in bound.limits)]
        columns = [bound.column for bound in self.bounds] + [item.column for item in self.directions]
        return all(column < logit_count for column in columns) and all(
            index < count
            for form in forms
            for indices, count in (
                (form.features, feature_count),
                (form.logits, logit_count),
                (form.distances, len(self.guards)),
            )
            for index in indices
        )
