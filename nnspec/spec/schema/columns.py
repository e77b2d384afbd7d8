"""The keys that map an input or an output to the columns of a table."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from nnspec.spec.schema.base import Count, NullValues, SpecModel, make_validation_error, merge_union_errors

ColumnName = Annotated[str, Field(min_length=1)]


class SingleColumnField(SpecModel):
    column: str | None = None
    """The column's name in the table, if it differs."""
    missing: NullValues = Field(default_factory=list)
    """Values that mean a missing value in this column, such as -1."""

    @property
    def width(self) -> int | None:
        """The number of features or units, or `None` if it depends on the data."""
        return 1


class MultiColumnField(SpecModel):
    size: Count | None = None
    """The number of elements. Without `columns`, it reads a column of lists, or `NAME0`, `NAME1`, ..."""
    columns: Annotated[
        Annotated[list[str], Field(min_length=1)] | str | None,
        merge_union_errors("a list of names or a pattern"),
    ] = None
    """The table's columns: a list, or a pattern such as `pixel*`."""
    missing: NullValues = Field(default_factory=list)
    """Values that mean a missing value in these columns."""

    @model_validator(mode="after")
    def _validate_size(self) -> Self:
        if self.size is None and self.columns is None:
            raise make_validation_error(
                "a vector needs `size` or `columns`", "Add `size: 3`, or `columns: pixel*`."
            )
        if isinstance(self.columns, list) and self.size not in (None, len(self.columns)):
            raise make_validation_error(
                f"size is {self.size}, but {len(self.columns)} columns are listed", "Remove `size`.", "size"
            )
        return self

    @property
    def width(self) -> int | None:
        """The number of elements, or `None` if it depends on the data."""
        return len(self.columns) if isinstance(self.columns, list) else self.size
