"""The `data` section: the source of each split."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from nnspec.spec.schema.base import Count, SpecModel, make_tagged_union, make_validation_error
from nnspec.spec.schema.columns import ColumnName
from nnspec.spec.schema.read_options import ReadOptions

MAX_GENERATED_ROWS = 10_000_000


class FileSource(SpecModel):
    """A table, or a directory of images. A bare path is shorthand for `{path: ...}`."""

    path: str
    """Relative to the spec."""

    def resolve_path(self, base_directory: Path) -> Path:
        """Return `path` joined to `base_directory`. Backslashes are separators, and `-` is standard input."""
        path = Path(os.path.expanduser(self.path.replace("\\", "/")))  # noqa: PTH111 (pathlib's can raise)
        return path if self.path == "-" else base_directory / path

    @property
    def is_relative(self) -> bool:
        return self.path != "-" and not self.resolve_path(Path()).is_absolute()


class InlineSource(SpecModel):
    """Rows listed in the spec."""

    rows: Annotated[list[dict[str, Any]], Field(min_length=1)]
    """Each row maps column names to values."""


class SampleSource(SpecModel):
    """A small data set bundled with scikit-learn."""

    sample: Literal["iris", "digits", "wine", "breast_cancer", "diabetes"]
    """Its label is the column `target`. A spec's only output reads that column, whatever its name."""


class GeneratedSource(SpecModel):
    """Synthetic rows for the spec's numeric inputs and its output, regenerated for each seed."""

    generate: Literal["separable", "blobs", "xor", "moons", "spirals", "function"]
    """The distribution of the data."""
    rows: Annotated[Count, Field(le=MAX_GENERATED_ROWS)] = 200
    """The number of rows."""
    margin: Annotated[float, Field(gt=0, lt=1)] | None = None
    """For `separable`: the minimum distance from a row to the separating hyperplane. The default is 0.1."""
    noise: Annotated[float, Field(ge=0)] | None = None
    """The standard deviation of the noise added to the points or, for `function`, to the target."""
    function: str | None = None
    """For `function`: the target, as an expression of the inputs, each sampled from its `range`."""

    @model_validator(mode="after")
    def _validate_generator_keys(self) -> Self:
        if (self.generate == "function") != (self.function is not None):
            raise make_validation_error(
                "`generate: function` and the key `function` require each other",
                "Write {generate: function, function: 2 * x + 1}, for example.",
            )
        unused_key = "noise" if self.generate == "separable" else "margin"
        if getattr(self, unused_key) is not None:
            raise make_validation_error(f"{self.generate} data has no {unused_key}", "Remove it.", unused_key)
        return self


class HeldOutFraction(SpecModel):
    """A fraction of `train`, by default seeded and stratified. A bare number means `{share: ...}`."""

    share: Annotated[float, Field(ge=0, lt=1)]
    """The fraction of the rows; 0 for none."""
    order_by: ColumnName | None = None
    """A column of dates or numbers. The last rows are held out, and equal values stay together."""
    group_by: ColumnName | None = None
    """A column of identifiers. Whole groups are held out."""

    @model_validator(mode="after")
    def _validate_single_column(self) -> Self:
        if self.order_by and self.group_by:
            raise make_validation_error(
                "`order_by` and `group_by` exclude each other", "Remove one of them.", "group_by"
            )
        return self


SOURCE_KINDS: dict[str, type[SpecModel]] = {
    "generate": GeneratedSource,
    "sample": SampleSource,
    "rows": InlineSource,
    "path": FileSource,
}


def _make_source_union(models: dict[str, type[SpecModel]], shorthand_type: Any, message: str) -> Any:
    """Return a union type that selects the first of `models` whose name is a key of the value."""

    def expand_shorthand(value: Any) -> Any:
        if isinstance(value, str):
            return {"path": value}
        return {"share": value} if isinstance(value, int | float) and "share" in models else value

    union = make_tagged_union(
        models, lambda value: next((key for key in models if key in value), None), message
    )
    return Annotated[union, BeforeValidator(expand_shorthand, json_schema_input_type=union | shorthand_type)]


if TYPE_CHECKING:
    DataSource = FileSource | InlineSource | SampleSource | GeneratedSource
    HeldOutSource = DataSource | HeldOutFraction
else:
    DataSource = _make_source_union(
        SOURCE_KINDS, str, "should be a path, or have `rows`, `sample` or `generate`"
    )
    HeldOutSource = _make_source_union(
        SOURCE_KINDS | {"share": HeldOutFraction},
        str | float,
        "should be a fraction, a path, or have `rows`, `sample` or `generate`",
    )


class DataSpec(ReadOptions):
    """The data for training and evaluation."""

    train: DataSource | None = None
    """A path, `{rows: [...]}`, `{sample: NAME}` or `{generate: KIND}`."""
    validation: HeldOutSource | None = None
    """The rows that select the best epoch: a source or a fraction. The default depends on the row count."""
    test: HeldOutSource | None = None
    """The rows that `measured` claims use: a source or a fraction. By default there are none."""
    sample_weight: ColumnName | None = None
    """A column of weights, of 0 or more, for the rows in the loss and in the metrics."""
    stream: bool | None = None
    """Whether to stream a Parquet file during training. By default, only a very large one is streamed."""

    @model_validator(mode="after")
    def _validate_fractions(self) -> Self:
        total = sum(
            split.share for split in (self.validation, self.test) if isinstance(split, HeldOutFraction)
        )
        if total >= 1:
            raise make_validation_error(
                f"`validation` and `test` add up to {total:g}, which leaves no training rows",
                "Lower the fractions.",
                "test",
            )
        return self
