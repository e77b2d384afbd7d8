"""A typed table: one column of raw values for each input and output of a spec."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnspec.errors import Location
from nnspec.spec.auxiliary_columns import AuxiliaryColumn
from nnspec.spec.schema.base import Label


@dataclass(frozen=True)
class CategoricalColumn:
    """A dictionary-encoded column of classes or texts: row `i` is `values[codes[i]]`, and -1 is missing."""

    values: list[Label]
    codes: NDArray[np.int32]

    def __getitem__(self, rows: NDArray[np.integer[Any]] | slice) -> CategoricalColumn:
        return CategoricalColumn(self.values, self.codes[rows])

    def __len__(self) -> int:
        return len(self.codes)


ColumnData = NDArray[Any] | CategoricalColumn
"""Numbers, dates, vectors and images are `[rows, width]` arrays, with NaN for a missing value. Their dtype
is float64, or a narrower one (uint8, float32) that holds them exactly. Other types are categorical."""


@dataclass(frozen=True)
class Table:
    column_data: dict[str, ColumnData]
    """Keyed by input or output name. Outputs are omitted if only inputs were read."""
    source: str = "data"
    """The table's name in error messages."""
    line_numbers: NDArray[np.integer[Any]] | None = None
    """The 1-based line number of each row in its source. `None` means 1, 2, 3, ..."""
    vector_columns: dict[str, list[str]] = field(default_factory=dict)
    """The source columns of each vector, in element order."""
    dataset_statistics: dict[str, float] = field(default_factory=dict)
    """The `radius` and `margin` of a generated separable data set."""
    column_formats: dict[str, str] = field(default_factory=dict)
    """The number and date formats that were inferred from the source."""
    auxiliary_data: dict[AuxiliaryColumn, ColumnData] = field(default_factory=dict)
    """The weights, exposures, times and groups. `data/auxiliary.py` validates and returns them."""
    source_columns: Sequence[str] = ()
    """The names of all columns of the source, for suggestions in errors."""

    def __len__(self) -> int:
        return len(next(iter(self.column_data.values())))

    def __getitem__(self, rows: NDArray[np.integer[Any]] | slice) -> Table:
        line_numbers = np.arange(1, len(self) + 1) if self.line_numbers is None else self.line_numbers
        column_data = {name: column[rows] for name, column in self.column_data.items()}
        auxiliary_data = {key: column[rows] for key, column in self.auxiliary_data.items()}
        return replace(
            self, column_data=column_data, auxiliary_data=auxiliary_data, line_numbers=line_numbers[rows]
        )

    def get_numeric(self, name: str) -> NDArray[Any]:
        column = self.column_data[name]
        assert not isinstance(column, CategoricalColumn)
        return column

    def get_categorical(self, name: str) -> CategoricalColumn:
        column = self.column_data[name]
        assert isinstance(column, CategoricalColumn)
        return column

    def get_location(self, row: int) -> Location:
        return Location(self.source, row + 1 if self.line_numbers is None else int(self.line_numbers[row]))
