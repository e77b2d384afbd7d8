"""Preprocessing statistics, fitted on the training rows: scales, ranges, bins, classes and vocabularies."""

from functools import cached_property
from itertools import accumulate, pairwise
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from nnspec.data.constraint_state import ConstraintState
from nnspec.data.serializable import SerializableModel, create_optional_field
from nnspec.data.vocabulary import Vocabulary
from nnspec.spec.schema.base import Label
from nnspec.spec.schema.inputs import CycleName

# A column whose |center| / scale exceeds this is centered in float64, since float32 would lose its variation.
FLOAT64_OFFSET_THRESHOLD = 16
DAY = 86_400.0
CYCLE_PERIODS: dict[CycleName, float] = {"year": 31_556_952.0, "week": 7 * DAY, "day": DAY}
"""In seconds. The year is the mean Gregorian year. Each is exact in float32."""


class Cycle(SerializableModel):
    """The encoding of a date's position in a year, a week or a day. See the operator `Periodic`."""

    name: CycleName
    step_count: int = Field(ge=3, le=1024)
    transition_fraction: float = Field(1.0, ge=1e-3, le=1)

    @property
    def period(self) -> float:
        return CYCLE_PERIODS[self.name]


class NumericStats(SerializableModel):
    """The statistics of a numeric or binary input, or of a numeric output. Lists are indexed by column."""

    kind: Literal["numbers"] = "numbers"
    center: list[float]
    scale: list[float]
    """The network computes with `(raw - center) / scale`."""
    mean: list[float] | None = None
    """The imputed value of a missing one. `mean`, `lower` and `upper` are `None` without training rows."""
    lower: list[float] | None = None
    upper: list[float] | None = None
    missing_columns: list[int] = []
    """The indices of the columns that had a missing value in training."""
    knots: dict[int, list[float]] = {}
    """For each column with a piecewise-linear encoding, its bin edges in raw units."""
    bin_means: dict[int, list[float]] = {}
    """For the same columns, the mean of each bin's feature over the training rows."""
    classes: list[Label] | None = None
    """The `[negative, positive]` classes of a binary input."""
    baseline: list[float] | None = create_optional_field(None)
    """An output's best constant prediction, per unit of exposure, if it is not the unweighted `mean`."""
    cycles: list[Cycle] = create_optional_field([])
    """A date's periodic encodings."""
    saturates: bool = create_optional_field(False)
    """Whether the layers read an input's bins and not its value, so that they do not extrapolate it."""
    is_nonnegative: bool = create_optional_field(False)
    """Whether an output is clamped at 0."""

    @property
    def width(self) -> int:
        return len(self.center)

    def get_fill_value(self, index: int) -> float:
        """Return the raw number that replaces a missing value in the column `index`."""
        return (self.mean or self.center)[index]

    @cached_property
    def float64_offset(self) -> NDArray[np.float64]:
        """The offset `[width]` that is subtracted in float64, before the cast to float32."""
        center = np.array(self.center)
        return np.where(np.abs(center) > FLOAT64_OFFSET_THRESHOLD * np.array(self.scale), center, 0.0)


class CategoricalStats(SerializableModel):
    """The statistics of a category input, or of a binary or category output."""

    kind: Literal["classes"] = "classes"
    classes: list[Label]
    class_frequencies: list[float]
    """The fraction of the training rows in each class. For an output, of their total weight."""
    has_missing: bool = False
    """Whether a training row had a missing value."""
    embedding_size: int = 0
    """0 selects one-hot encoding."""


class TextStats(SerializableModel):
    kind: Literal["text"] = "text"
    vocabulary: Vocabulary


class PreprocessingState(SerializableModel):
    inputs: dict[str, Annotated[NumericStats | CategoricalStats | TextStats, Field(discriminator="kind")]]
    outputs: dict[str, Annotated[NumericStats | CategoricalStats, Field(discriminator="kind")]]
    vector_columns: dict[str, list[str]] = {}
    """The source columns of each vector, in element order."""
    column_formats: dict[str, str] = {}
    """The training table's number and date formats, which resolve ambiguous values in later tables."""
    row_count: int = 0
    mean_weight: float = create_optional_field(1.0, gt=0)
    """The training rows' mean sample weight. The loss divides the weights by it."""
    ensemble_size: int = create_optional_field(1, ge=1, le=64)
    """The resolved number of members. It is stored, since `auto` depends on claims, which may change."""
    constraints: ConstraintState | None = create_optional_field(None)
    """What the enforced claims add to the network, or `None` if they add nothing."""

    def get_classes(self, name: str) -> list[Label]:
        """Return the classes of an input or output, or an empty list if it has none."""
        stats = self.inputs.get(name) or self.outputs[name]
        return [] if isinstance(stats, TextStats) else stats.classes or []

    @cached_property
    def classes_by_field(self) -> dict[str, list[Label]]:
        """The result of `get_classes` for each input and output."""
        return {name: self.get_classes(name) for name in (*self.inputs, *self.outputs)}

    @cached_property
    def numeric_inputs(self) -> dict[str, NumericStats]:
        """The inputs of `InputBatch.numbers`, in column order."""
        return {name: stats for name, stats in self.inputs.items() if isinstance(stats, NumericStats)}

    @cached_property
    def categorical_inputs(self) -> dict[str, CategoricalStats]:
        """The inputs of `InputBatch.codes`, in column order."""
        return {name: stats for name, stats in self.inputs.items() if isinstance(stats, CategoricalStats)}

    @cached_property
    def vocabularies(self) -> dict[str, Vocabulary]:
        return {name: stats.vocabulary for name, stats in self.inputs.items() if isinstance(stats, TextStats)}

    @cached_property
    def column_slices(self) -> dict[str, slice]:
        """The columns of each numeric input in `InputBatch.numbers`."""
        edges = accumulate((stats.width for stats in self.numeric_inputs.values()), initial=0)
        return {name: slice(*pair) for name, pair in zip(self.numeric_inputs, pairwise(edges), strict=True)}

    @cached_property
    def float64_offset(self) -> NDArray[np.float64]:
        """`InputBatch.numbers` holds the raw values minus this offset."""
        offsets = [stats.float64_offset for stats in self.numeric_inputs.values()]
        return np.concatenate([np.zeros(0), *offsets])


def get_binary_levels(classes: list[Label]) -> list[float]:
    """Return the two numbers that encode a binary input: its classes if they are numbers, else 0 and 1."""
    numbers = [float(label) for label in classes if not isinstance(label, str | bool)]
    return numbers if len(numbers) == 2 else [0.0, 1.0]
