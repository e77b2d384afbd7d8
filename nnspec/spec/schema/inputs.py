"""The `inputs` section: one model for each input type."""

from datetime import date
from math import prod
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from nnspec.ir.windows import ImageShape
from nnspec.spec.schema.base import (
    Classes,
    Count,
    Range,
    SpecModel,
    TwoClasses,
    make_typed_union,
    make_validation_error,
    parse_iso_timestamp,
)
from nnspec.spec.schema.columns import MultiColumnField, SingleColumnField

PIXEL_RANGE = [0.0, 255.0]

BinCount = Annotated[int, Field(ge=0, le=1024)]
CycleName = Literal["year", "week", "day"]
Direction = Literal["increasing", "decreasing"]
Pool = Literal["tfidf", "mean", "max", "concat"]


class NumberInput(SingleColumnField):
    """A number, in the table's units."""

    type: Literal["number"]
    range: Range | None = None
    """`[lower, upper]`: the domain of claims. By default, the range of the training rows."""
    integer: bool = False
    """Whether the domain of claims contains only integers."""
    monotone: dict[str, Direction] = Field(default_factory=dict)
    """Outputs that must never decrease (`increasing`) or increase (`decreasing`) as this input increases."""
    bins: BinCount | None = None
    """The number of quantile bins in its piecewise-linear encoding; 0 for none. By default, from the data."""


def _parse_dates(values: Any) -> Any:
    """Convert each date or ISO 8601 string in a list to Unix seconds, in UTC unless it has a zone."""
    if not isinstance(values, list):
        return values
    return [_parse_date(str(value)) if isinstance(value, str | date) else value for value in values]


def _parse_date(text: str) -> float:
    try:
        return parse_iso_timestamp(text)
    except ValueError:
        raise make_validation_error(f"{text!r} is not a date", "Write it as in 2024-01-31.") from None


class DateInput(SingleColumnField):
    """A date or a timestamp. Claims read it as seconds since 1970."""

    type: Literal["date"]
    format: str | None = None
    """Such as `%d/%m/%Y`, or `%s` for Unix seconds. Needed only if the values are ambiguous."""
    range: (
        Annotated[Range, BeforeValidator(_parse_dates, json_schema_input_type=list[str | float])] | None
    ) = None
    """`[first, last]`, as ISO dates: the domain of claims. By default, the training period."""
    cycles: list[CycleName] | None = None
    """Periodic features: the season, the weekday and the hour. By default, those that the data supports."""
    extrapolate: bool | None = None
    """Whether its trend continues beyond the training period. By default, only without hidden units."""


class BinaryInput(SingleColumnField):
    """One of two classes. The network reads numeric classes unchanged, and other classes as 0 and 1."""

    type: Literal["binary"]
    classes: TwoClasses | None = None
    """`[negative, positive]`. By default the two in the training rows, or else `[0, 1]`."""


class CategoryInput(SingleColumnField):
    """One of several classes. Explicit weights have one entry for each class."""

    type: Literal["category"]
    classes: Classes | None = None
    """By default, the classes in the training rows."""

    @property
    def width(self) -> int | None:
        return len(self.classes) if self.classes else None


class VectorInput(MultiColumnField):
    """Several numbers of one kind, such as pixels."""

    type: Literal["vector"]
    range: Range | None = None
    """`[lower, upper]` for every element. By default, each element's range in the training rows."""
    integer: bool = False
    """Whether the domain of claims contains only integers."""
    bins: BinCount | None = None
    """As for a number, for each element."""
    shape: Annotated[list[Count], Field(min_length=2, max_length=3)] | None = None
    """`[height, width, channels]`, if the elements are an image's pixels, row by row with channels last."""

    @model_validator(mode="before")
    @classmethod
    def _infer_size(cls, document: Any) -> Any:
        shape = document.get("shape") if isinstance(document, dict) else None
        is_valid = isinstance(shape, list) and all(type(length) is int and length > 0 for length in shape)
        if is_valid and not isinstance(document.get("columns"), list):
            return {"size": prod(document["shape"])} | document
        return document

    @model_validator(mode="after")
    def _validate_shape(self) -> Self:
        if self.shape and prod(self.shape) != self.width:
            raise make_validation_error(
                f"an image of {self.shape} has {prod(self.shape)} elements, and this vector has {self.width}",
                "Write `shape: [height, width, channels]`.",
                "shape",
            )
        return self

    @property
    def image_shape(self) -> ImageShape | None:
        return ImageShape(*[*self.shape, 1][:3]) if self.shape else None


class TextInput(SingleColumnField):
    """Text in any script. Each token (a word, word n-gram or character n-gram) has a learned embedding."""

    type: Literal["text"]
    pool: Pool = "tfidf"
    """How embeddings are pooled to a fixed size: a TF-IDF weighted sum, their mean, their maximum, or their
    concatenation, padded or truncated."""
    length: Annotated[Count, Field(le=100_000)] | None = None
    """The maximum word count. The default is the longest training text for `concat`, otherwise unlimited."""
    embedding: Annotated[int, Field(ge=1, le=4096)] = 16
    """The width of each token's embedding."""
    word_ngrams: Annotated[int, Field(ge=0, le=5)] | None = None
    """The maximum length of word n-grams. The default is 2 for `tfidf`, and otherwise 1."""
    char_ngrams: Annotated[int, Field(ge=0, le=8)] | None = None
    """The maximum length of character n-grams within a word; 0 for none. The default is usually 4."""

    @model_validator(mode="after")
    def _validate_ngrams(self) -> Self:
        if self.word_ngrams == 0 and self.char_ngrams == 0:
            raise make_validation_error(
                "`word_ngrams` and `char_ngrams` are both 0, so a text has no tokens",
                "Set one of them to 1 or more.",
                "word_ngrams",
            )
        return self

    @property
    def width(self) -> int | None:
        if self.pool != "concat":
            return self.embedding
        return self.length * self.embedding if self.length else None


class ImageInput(SingleColumnField):
    """A small image, from a column of paths or a directory for each class. Pixels range from 0 to 255."""

    type: Literal["image"]
    size: Annotated[list[Annotated[Count, Field(le=512)]], Field(min_length=2, max_length=2)] = [32, 32]
    """`[height, width]`, to which each image is resized."""
    color: bool = True
    """Three colour channels, or one greyscale channel."""

    @property
    def width(self) -> int:
        return self.image_shape.size

    @property
    def image_shape(self) -> ImageShape:
        return ImageShape(self.size[0], self.size[1], 3 if self.color else 1)


INPUT_TYPES: dict[str, type[SpecModel]] = {
    "number": NumberInput,
    "date": DateInput,
    "binary": BinaryInput,
    "category": CategoryInput,
    "vector": VectorInput,
    "text": TextInput,
    "image": ImageInput,
}

if TYPE_CHECKING:
    InputSpec = NumberInput | DateInput | BinaryInput | CategoryInput | VectorInput | TextInput | ImageInput
else:
    InputSpec = make_typed_union(INPUT_TYPES)


def get_declared_range(input_spec: InputSpec) -> list[float] | None:
    """Return the `[lower, upper]` that the spec sets for each element of an input, or `None`."""
    return PIXEL_RANGE if input_spec.type == "image" else getattr(input_spec, "range", None)
