"""Reading of a Parquet file or a directory of part files. Only the requested columns are loaded."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import polars as pl

from nnspec.data.core.writers import PARQUET_SUFFIXES
from nnspec.data.readers.batch import RawBatch, SourceMetadata
from nnspec.data.readers.column_names import ColumnResolver, ReadRequest
from nnspec.data.readers.polars_batch import PolarsBatch
from nnspec.errors import Location, NnspecError

BATCH_CELL_COUNT = 4_000_000
IGNORE_TIME_ZONE_ERRORS = "POLARS_IGNORE_TIMEZONE_PARSE_ERROR"
TRANSACTION_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}
"""Table formats that keep the files of deleted rows, by the directory whose log lists the current files."""
CODE_PARTITION = re.compile(r"([^=]+)=(?:0[0-9]+|\+[0-9]+|[0-9]+[eE][0-9]+)")
"""A Hive partition such as `zip=02134` or `lot=2E5`, whose value Polars would parse as a number."""


def read_parquet_shape(path: Path) -> tuple[int, int]:
    """Return the row count and the column count, reading only the footers."""
    with _convert_polars_errors(str(path)):
        scan = _scan_parquet(path)
        return scan.select(pl.len()).collect().item(), len(scan.collect_schema())


def read_parquet_batches(
    path: Path, request: ReadRequest, metadata: SourceMetadata, batch_size: int | None
) -> Iterator[RawBatch]:
    """Yield batches of `batch_size` rows: about `BATCH_CELL_COUNT` cells for 0, and all rows for None."""
    with _convert_polars_errors(metadata.source):
        scan = _scan_parquet(path, keep_codes=not metadata.is_legacy)
        names = scan.collect_schema().names()
        used_indices = ColumnResolver(names, metadata.source).get_used_indices(request)
        scan = scan if len(used_indices) == len(names) else scan.select(pl.nth(used_indices))
    if batch_size is None:
        yield PolarsBatch(_collect_frame(scan, metadata.source), metadata, names=names)
        return
    batch_size = batch_size or max(BATCH_CELL_COUNT // max(len(used_indices), 16), 1000)
    for start in range(0, max(read_parquet_shape(path)[0], 1), batch_size):
        frame = _collect_frame(scan.slice(start, batch_size), metadata.source)
        yield PolarsBatch(frame, metadata, np.arange(start, start + frame.height) + 1, names)


def _collect_frame(scan: pl.LazyFrame, source: str) -> pl.DataFrame:
    """Collect `scan`, converting timestamps whose zone is an offset, such as `+05:30`, to UTC."""
    with _convert_polars_errors(source):
        return scan.with_columns(
            pl.nth(index).dt.convert_time_zone("UTC")
            for index, dtype in enumerate(scan.collect_schema().dtypes())
            if isinstance(dtype, pl.Datetime) and ":" in (dtype.time_zone or "")
        ).collect()


def _scan_parquet(path: Path, keep_codes: bool = True) -> pl.LazyFrame:
    """Scan lazily. With `keep_codes`, a partition column with a `CODE_PARTITION` value has dtype String."""
    if not path.is_dir():
        return pl.scan_parquet(path.resolve(), glob=False, hive_partitioning=False)
    files = _list_part_files(path)
    scan = pl.scan_parquet(files, glob=False, hive_partitioning=True)
    partitions = {segment for file in files for segment in file.parent.parts if "=" in segment}
    code_columns = {match[1] for match in map(CODE_PARTITION.fullmatch, partitions) if match}
    if not (keep_codes and code_columns):
        return scan
    partition_columns = {partition.partition("=")[0] for partition in partitions}
    hive_schema = {
        name: pl.String() if name in code_columns else dtype
        for name, dtype in scan.collect_schema().items()
        if name in partition_columns
    }
    return pl.scan_parquet(files, glob=False, hive_partitioning=True, hive_schema=hive_schema)


def _list_part_files(directory: Path) -> list[Path]:
    """List the Parquet files, except hidden and temporary paths, which start with `.` or `_` as in Spark."""
    location = Location(str(directory))
    for log_name, format_name in TRANSACTION_LOGS.items():
        if (directory / log_name).is_dir():
            message = f"this is a {format_name} table, whose Parquet files may hold deleted rows"
            raise NnspecError(message, "Export its current rows as Parquet.", location)

    def is_hidden(name: str) -> bool:
        return name.startswith(".") or (name.startswith("_") and "=" not in name)

    files = [
        directory.resolve() / file.relative_to(directory)
        for file in sorted(directory.rglob("*"))
        if file.suffix.lower() in PARQUET_SUFFIXES
        and file.is_file()
        and not any(map(is_hidden, file.relative_to(directory).parts))
    ]
    if not files:
        message = "every Parquet file in this directory is hidden or temporary"
        raise NnspecError(message, "Check that the job that writes it has finished.", location)
    return files


@contextmanager
def _convert_polars_errors(source: str) -> Iterator[None]:
    """Raise Polars errors as `NnspecError`, and set the variable that avoids a panic on the zone `+05:30`."""
    was_set = IGNORE_TIME_ZONE_ERRORS in os.environ
    os.environ.setdefault(IGNORE_TIME_ZONE_ERRORS, "1")
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        message = f"cannot be read as Parquet: {str(error).splitlines()[0]}"
        raise NnspecError(
            message, "The file may be truncated or corrupt. Write it again.", Location(source)
        ) from None
    finally:
        if not was_set:
            os.environ.pop(IGNORE_TIME_ZONE_ERRORS, None)
