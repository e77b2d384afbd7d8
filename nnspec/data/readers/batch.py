"""The interface between sources and column parsers: a batch of named, untyped columns."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnspec.data.readers.literals import is_pillow_image
from nnspec.errors import Location, NnspecError

PLAIN_NUMBER = {mark: re.compile(f" *-?[0-9]+([{mark}][0-9]+)?(e[-+]?[0-9]+)? *") for mark in ".,"}
POINT_GROUPED = re.compile(r"^ *[-+]?[1-9][0-9]{0,2}\.[0-9]{3} *$")
"""A literal such as `1.210`, whose point is either a decimal mark or a thousands separator."""
READER_VERSION = {"reader version": "2"}
"""An entry in the column formats of every model that is not legacy. See `SourceMetadata.is_legacy`."""


class DictionaryColumn(NamedTuple):
    """A dictionary-encoded column, so that a parser runs once for each distinct value."""

    values: list[Any]
    codes: NDArray[np.int32]
    """`[rows]`: an index into `values`, or -1 for a null."""

    def find_first_row(self, code: int) -> int:
        return int(np.argmax(self.codes == code))


@dataclass
class SourceMetadata:
    """A source's name and inferred formats. All batches of one file share and update one instance."""

    source: str = "data"
    """The source's name in messages."""
    base_directory: Path = field(default_factory=Path)
    """The directory that image paths are relative to."""
    decimal_mark: str | None = None
    """From `data.decimal` or the file's first rows. None if neither determines it."""
    date_formats: dict[str, str] = field(default_factory=dict)
    """The inferred day and month order, by column."""
    has_header: bool = True
    categorical_columns: Collection[str] = ()
    """The columns that have pandas' `category` dtype."""
    separator: str = ""
    is_chunked: bool = False
    """Whether the source is read as several batches."""
    skipped_lines: list[int] = field(default_factory=list)
    """The line numbers, so far, of rows that hold no data but that a spreadsheet displays."""
    class_formats: dict[str, str] = field(default_factory=dict)
    """An entry for each output in which `NA` was inferred to be a class."""
    training_formats: Mapping[str, str] | None = None
    """The training data's `column_formats`, which resolve ambiguous cells. None for the training data."""

    @property
    def is_legacy(self) -> bool:
        """Whether the data is read for a model that was saved without `READER_VERSION`.

        Such a model was trained with `45%` as 45, a numeric cell in a date column as seconds, an ambiguous
        `1.234` as a fraction and the partition `zip=02134` as 2134, so its inputs are parsed that way.
        """
        return self.training_formats is not None and self.training_formats.keys().isdisjoint(READER_VERSION)

    @property
    def has_decimal_comma(self) -> bool:
        """Whether the source's decimal mark is a comma or, if undetermined, the training data's was."""
        return "," in ([self.decimal_mark] if self.decimal_mark else (self.training_formats or {}).values())

    def get_training_format(self, key: str) -> str | None:
        return (self.training_formats or {}).get(key)

    @property
    def decimal_key(self) -> str:
        """The key of the decimal mark in `column_formats`. It applies only to files with this separator."""
        return f"numbers between {self.separator!r}"

    @property
    def column_formats(self) -> dict[str, str]:
        """All inferred formats. Model files store these keys and values."""
        inherited = READER_VERSION if self.training_formats is None else self.training_formats
        decimal_format = {self.decimal_key: self.decimal_mark} if self.decimal_mark else {}
        return {**inherited, **self.date_formats, **self.class_formats, **decimal_format}


class RawBatch(ABC):
    """Consecutive rows of a source. `lines` has each row's line number, or is None for 1, 2, 3, ..."""

    def __init__(
        self, names: list[str], row_count: int, metadata: SourceMetadata, lines: NDArray[Any] | None = None
    ) -> None:
        self.names, self.row_count, self.metadata, self.lines = names, row_count, metadata, lines

    @abstractmethod
    def parse_plain_numbers(self, names: Sequence[str]) -> NDArray[Any]:
        """Return `[rows, len(names)]`, with NaN for each cell that needs the full number parser."""

    @abstractmethod
    def dictionary_encode(self, name: str, rows: NDArray[np.intp] | None = None) -> DictionaryColumn:
        """Encode the column `name`, or its cells at the indices `rows`."""

    @abstractmethod
    def get_list_cells(self, name: str) -> Sequence[Any] | NDArray[Any] | None:
        """Return the cells of a column of lists or images, or None for a column of scalars."""

    @cached_property
    def line_numbers(self) -> NDArray[Any]:
        return np.arange(1, self.row_count + 1) if self.lines is None else self.lines

    def get_location(self, row: int, name: str) -> Location:
        return Location(self.metadata.source, int(self.line_numbers[row]), self.names.index(name) + 1)

    def make_error(self, row: int, name: str, message: str, hint: str) -> NnspecError:
        return NnspecError(message, hint, self.get_location(row, name))


class PythonBatch(RawBatch):
    """A batch whose columns are Python sequences or NumPy arrays."""

    def __init__(
        self,
        columns: dict[str, Any],
        metadata: SourceMetadata,
        row_count: int | None = None,
        lines: NDArray[Any] | None = None,
    ) -> None:
        row_count = len(next(iter(columns.values()), ())) if row_count is None else row_count
        super().__init__(list(columns), row_count, metadata, lines)
        self.columns = columns

    def parse_plain_numbers(self, names: Sequence[str]) -> NDArray[Any]:
        columns = [_parse_plain_column(self.columns[name], self.metadata.decimal_mark) for name in names]
        return columns[0][:, None] if len(columns) == 1 else np.array(columns).T

    def dictionary_encode(self, name: str, rows: NDArray[np.intp] | None = None) -> DictionaryColumn:
        cells = self.columns[name]
        if isinstance(cells, np.ndarray) and cells.dtype.kind != "O" and cells.ndim == 1:
            values, codes = np.unique(cells if rows is None else cells[rows], return_inverse=True)
            if values.dtype.kind in "Mm":  # `tolist` converts nanosecond units to plain integers.
                values = values.astype(f"{values.dtype.kind}8[us]")
            return DictionaryColumn(values.tolist(), codes.astype(np.int32))
        return dictionary_encode_cells(cells if rows is None else [cells[row] for row in rows])

    def get_list_cells(self, name: str) -> Sequence[Any] | NDArray[Any] | None:
        cells = self.columns[name]
        first: Any = next((cell for cell in cells if cell is not None and not isinstance(cell, float)), None)
        return cells if isinstance(first, list | tuple) or np.ndim(first) or is_pillow_image(first) else None


def _parse_plain_column(cells: Sequence[Any] | NDArray[Any], mark: str | None) -> NDArray[Any]:
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "biuf" and cells.ndim == 1:
        return cells
    try:
        return np.array(
            [cell if type(cell) is float else _parse_plain_cell(cell, mark) for cell in cells], np.float64
        )
    except OverflowError:
        return np.full(len(cells), np.nan)


def _parse_plain_cell(cell: Any, mark: str | None) -> float:
    if isinstance(cell, str):
        is_plain = PLAIN_NUMBER[mark or "."].fullmatch(cell) and (mark or not POINT_GROUPED.match(cell))
        return float(cell.replace(",", ".")) if is_plain else np.nan
    return float(cell) if isinstance(cell, int | np.integer | np.floating) else np.nan


def dictionary_encode_cells(cells: Sequence[Any] | NDArray[Any]) -> DictionaryColumn:
    code_by_value: dict[Any, int] = {}
    try:
        codes = [code_by_value.setdefault(cell, len(code_by_value)) for cell in cells]
    except TypeError:  # An unhashable cell, such as a list. A scalar parser reports it later.
        return DictionaryColumn(list(cells), np.arange(len(cells), dtype=np.int32))
    return DictionaryColumn(list(code_by_value), np.array(codes, np.int32))
