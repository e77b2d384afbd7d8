"""Convert predictions to data frames, and write them as CSV, TSV or Parquet."""

import io
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from nnspec.data.core.table import CategoricalColumn, ColumnData
from nnspec.errors import ESCAPES, Location, NnspecError, escape_controls
from nnspec.files import write_atomically

if TYPE_CHECKING:
    import polars as pl

FORMULA_PREFIX = r"^\s*[=+\-@\uff1d\uff0b\uff0d\uff20]"
SIGNED_NUMBER = r"^\s*[-+]?[0-9.,]*([eE][-+]?[0-9]+)?%?\s*$"
PARQUET_SUFFIXES = (".parquet", ".pq")
UNSUPPORTED_SUFFIXES = (".xlsx", ".xls", ".json", ".jsonl", ".gz", ".zip", ".yaml", ".yml", ".safetensors")


def to_dataframe(columns: Mapping[str, ColumnData], like: Any = None) -> Any:
    """Return a pandas frame with the index of `like` if that is a pandas object, else a Polars frame."""
    if not hasattr(like, "iloc"):
        return to_polars_frame(columns)
    arrays = {name: _to_pandas_values(column) for name, column in columns.items()}
    return sys.modules["pandas"].DataFrame(arrays, like.index if like.ndim == 2 else None, copy=False)


def to_polars_frame(columns: Mapping[str, ColumnData]) -> pl.DataFrame:
    import polars as pl

    def to_series(name: str, column: ColumnData) -> pl.Series:
        if not isinstance(column, CategoricalColumn):
            return pl.Series(name, column[:, 0] if column.shape[1:] == (1,) else column)
        # For a single row, a series of all classes would cost more than the prediction.
        if len(column) == 1 and len(set(map(type, column.values[:100]))) == 1:
            return pl.Series(name, [column.values[column.codes[0]]])
        return pl.Series(name, column.values, strict=False).gather(column.codes)

    return pl.DataFrame([to_series(name, column) for name, column in columns.items()])


def _to_pandas_values(column: ColumnData) -> Any:
    if not isinstance(column, CategoricalColumn):
        return column.reshape(-1) if column.ndim == 1 or column.shape[1] == 1 else list(column)
    has_strings = any(isinstance(value, str) for value in column.values)
    return np.array(column.values, object if has_strings else None)[column.codes]


def validate_output_format(path: Path) -> None:
    if path.suffix.lower() in UNSUPPORTED_SUFFIXES:
        message = f"predictions cannot be written as {path.suffix}"
        raise NnspecError(message, "Name a .csv, .tsv or .parquet file.", Location(str(path)))


def write_frames(frames: Iterable[pl.DataFrame], path: Path | None) -> None:
    """Concatenate `frames` into `path`, in the format of its suffix, or into standard output as CSV."""
    if path is None:
        return _write_delimited(frames, sys.stdout.buffer, ",")
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        if path.suffix.lower() in PARQUET_SUFFIXES:
            return _write_parquet(frames, file, temporary_path.parent if temporary_path.is_file() else None)
        return _write_delimited(frames, file, "\t" if path.suffix.lower() == ".tsv" else ",")


def _write_delimited(frames: Iterable[pl.DataFrame], file: BinaryIO, separator: str) -> None:
    """Write CSV with spreadsheet formulas escaped, and on a terminal with control characters escaped too."""
    import polars as pl

    for index, frame in enumerate(map(_escape_formulas, frames)):
        if file.isatty():
            escaped = pl.col(pl.String).str.replace_many(list(map(chr, ESCAPES)), list(ESCAPES.values()))
            frame = frame.with_columns(escaped).rename(escape_controls)
        null_value = '""' if frame.width == 1 else ""  # Many CSV parsers skip a blank line.
        buffer = io.BytesIO()
        frame.write_csv(buffer, include_header=index == 0, separator=separator, null_value=null_value)
        file.write(buffer.getbuffer())
    file.flush()


def _write_parquet(frames: Iterable[pl.DataFrame], file: BinaryIO, parent_directory: Path | None) -> None:
    """Write each frame to a temporary file and merge those, since Polars cannot append to Parquet."""
    import polars as pl

    with tempfile.TemporaryDirectory(prefix=".", dir=parent_directory) as directory:
        chunk_paths = []
        for index, frame in enumerate(frames):
            buffer = io.BytesIO()
            frame.write_parquet(buffer, compression="lz4", statistics=False)
            chunk_paths.append(Path(directory, f"{index}.parquet"))
            chunk_paths[-1].write_bytes(buffer.getbuffer())
        try:
            pl.scan_parquet(chunk_paths, glob=False, low_memory=True).sink_parquet(file)
        except pl.exceptions.PolarsError as error:  # Polars wraps the `OSError` of a failed write.
            raise OSError(str(error).splitlines()[0]) from error


def _escape_formulas(frame: pl.DataFrame) -> pl.DataFrame:
    """Prefix an apostrophe to each name or value that a spreadsheet would evaluate (CSV injection)."""
    import polars as pl

    def escape_series(series: pl.Series) -> pl.Series:
        if series.dtype.is_numeric() or series.dtype in (pl.Boolean, pl.Date, pl.Datetime, pl.Time):
            return series
        if series.dtype != pl.String:
            series = pl.Series(
                [None if cell is None else str(cell) for cell in series.to_list()], dtype=pl.String
            )
        if not (has_prefix := series.str.contains(FORMULA_PREFIX)).any():
            return series
        return ("'" + series).zip_with(has_prefix & ~series.str.contains(SIGNED_NUMBER), series)

    named_series = zip(escape_series(pl.Series(frame.columns)), frame, strict=True)
    return pl.DataFrame([escape_series(series).alias(name) for name, series in named_series])
