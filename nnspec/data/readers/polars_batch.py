"""The batch type for Polars frames and Parquet, and the Polars fast paths for large text blocks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nnspec.data.readers.batch import (
    POINT_GROUPED,
    DictionaryColumn,
    RawBatch,
    SourceMetadata,
    dictionary_encode_cells,
)
from nnspec.data.readers.layout import TableLayout

MIN_QUERY_ROWS = 1000
"""For fewer rows, a Python loop is faster than a Polars query."""
TRANSPOSE_BLOCK_ROWS = 5000
"""The rows that are transposed at once, so that the block fits in the CPU cache."""
SMALL_INTEGER_DTYPES = (pl.UInt8, pl.Int8, pl.UInt16, pl.Int16, pl.Int32)


class PolarsBatch(RawBatch):
    def __init__(
        self,
        frame: pl.DataFrame,
        metadata: SourceMetadata,
        lines: NDArray[Any] | None = None,
        names: list[str] | None = None,
        may_be_point_grouped: bool = True,
    ) -> None:
        """Wrap `frame`. If it has only the requested columns of a file, `names` lists all of them.

        `may_be_point_grouped=False` skips the search of each string column for `POINT_GROUPED`.
        """
        super().__init__(names or frame.columns, frame.height, metadata, lines)
        # Polars cannot cast an extension type, such as JSON.
        storage_columns = [
            column.ext.storage() for column in frame if isinstance(column.dtype, pl.BaseExtension)
        ]
        self.frame = frame.with_columns(storage_columns) if storage_columns else frame
        self._decimal_mark = metadata.decimal_mark or (None if may_be_point_grouped else ".")

    def parse_plain_numbers(self, names: Sequence[str]) -> NDArray[Any]:
        columns = [
            _cast_to_number(self.frame.get_column(name), self._decimal_mark).to_numpy() for name in names
        ]
        if len(columns) == 1:
            return columns[0][:, None]
        matrix = np.empty(
            (self.row_count, len(columns)), np.result_type(*{column.dtype for column in columns})
        )
        for start in range(0, self.row_count, TRANSPOSE_BLOCK_ROWS):
            rows = slice(start, start + TRANSPOSE_BLOCK_ROWS)
            matrix[rows] = np.array([column[rows] for column in columns]).T
        return matrix

    def dictionary_encode(self, name: str, rows: NDArray[np.intp] | None = None) -> DictionaryColumn:
        column = self.frame.get_column(name)
        column = column if rows is None else column.gather(rows)
        if isinstance(column.dtype, pl.Categorical | pl.Enum) or column.dtype == pl.Float32:
            column = column.cast(pl.String)
        if len(column) < MIN_QUERY_ROWS or column.dtype.is_nested() or column.dtype == pl.Object:
            return dictionary_encode_cells(column.to_list())
        values = column.drop_nulls().unique(maintain_order=True)
        if column.dtype == pl.String:
            codes = column.cast(pl.Enum(values)).to_physical()
        else:
            codes = column.replace_strict(values, np.arange(len(values)), default=None)
        return DictionaryColumn(values.to_list(), codes.cast(pl.Int32).fill_null(-1).to_numpy())

    def get_list_cells(self, name: str) -> Sequence[Any] | NDArray[Any] | None:
        column = self.frame.get_column(name)
        if isinstance(column.dtype, pl.List) and column.list.len().n_unique() == 1 and not column.has_nulls():
            column = column.list.to_array(len(column[0])) if len(column[0]) else column
        if isinstance(column.dtype, pl.Array):
            return column.to_numpy()
        return column.to_list() if isinstance(column.dtype, pl.List | pl.Object) else None


def _cast_to_number(column: pl.Series, decimal_mark: str | None) -> pl.Series:
    """Cast `column` to a numeric dtype, with null or NaN for each cell that is not a plain number."""
    dtype = column.dtype
    if dtype == pl.String and decimal_mark == ",":
        column = column.str.replace_many([",", "."], [".", ","])
    if dtype == pl.String and decimal_mark is None:
        column = column.set(column.str.contains(POINT_GROUPED.pattern), None)
    if dtype in (pl.Float32, pl.Float64) or (dtype in SMALL_INTEGER_DTYPES and not column.has_nulls()):
        return column
    if dtype.is_numeric() or dtype in (pl.String, pl.Boolean):
        return column.cast(pl.Float64, strict=False)
    return pl.Series(column.name, np.full(len(column), np.nan))


def get_raw_series(batch: RawBatch, name: str) -> pl.Series:
    """Return the unparsed column `name`: with its dtype if the source stores one, and else as strings."""
    # Polars may infer a different dtype for the same key in each block of a JSON file.
    if isinstance(batch, PolarsBatch) and (
        batch.frame[name].dtype == pl.String or not batch.metadata.is_chunked
    ):
        return batch.frame[name]
    values, codes = batch.dictionary_encode(name)
    texts = [None if value in (None, "") else str(value) for value in values]
    return pl.Series(name, [*texts, None], pl.String).gather(codes)


def read_regular_csv_block(
    block: str, separator: str, quote: str, layout: TableLayout, metadata: SourceMetadata, first_line: int
) -> RawBatch | None:
    """Parse `block` if every line is exactly one full-width data row, and else return None.

    The lines are validated first, because Polars silently pads a short row.
    """
    lines = pl.Series([block]).str.split("\n").explode()
    separator_regex, quote_regex = (f"\\x{ord(character):02x}" for character in (separator, quote or "\0"))
    if quote and quote in block:
        quoted_cell = f"{quote_regex}(?:[^{quote_regex}]|{quote_regex}{quote_regex})*{quote_regex}"
        cell = f"(?:{quoted_cell}|[^{quote_regex}{separator_regex}]*)"
        if not lines.str.contains(f"^{cell}(?:{separator_regex}{cell})*$").all():
            return None
        lines = lines.str.replace_all(f"{quote_regex}[^{quote_regex}]*{quote_regex}", "x")
    is_ragged = lines.str.count_matches(separator, literal=True) != len(layout.names) - 1
    # A blank row or, if the separator is a space, any other whitespace than single spaces between cells.
    irregular_line = rf"^[\s{separator_regex}]*$" + ("|^ |  | $|\t" if separator == " " else "")
    if is_ragged.any() or lines.str.contains(irregular_line).any():
        return None
    schema = dict.fromkeys(layout.names, pl.String)
    frame = pl.read_csv(
        block.encode(), has_header=False, separator=separator, quote_char=quote or None, schema=schema
    )
    if layout.header and (frame.to_series(layout.min_width - 1) == layout.header[layout.min_width - 1]).any():
        return None  # The header may be repeated.
    return PolarsBatch(
        frame, metadata, first_line + np.arange(frame.height), may_be_point_grouped="." in block
    )


def read_regular_json_block(
    block: str, metadata: SourceMetadata, known_names: list[str], first_line: int
) -> RawBatch | None:
    """Parse `block` if every line is one object, and else return None. Absent `known_names` are null."""
    try:
        frame = pl.read_ndjson(block.encode(), infer_schema_length=None)
    except pl.exceptions.PolarsError, pl.exceptions.PanicException:
        return None
    if frame.height != block.count("\n") + 1 or any(map(_may_have_stringified_numbers, frame)):
        return None
    frame = frame.with_columns(pl.lit(None).alias(name) for name in known_names if name not in frame)
    return PolarsBatch(frame, metadata, first_line + np.arange(frame.height), may_be_point_grouped=False)


def _may_have_stringified_numbers(column: pl.Series) -> bool:
    """Detect a mixed column that Polars cast to strings: with `"2,5"`, its number 1.234 would become 1234."""
    patterns = (r"^-?[0-9]+\.[0-9]+$", ",")
    return column.dtype == pl.String and all(column.str.contains(pattern).any() for pattern in patterns)
