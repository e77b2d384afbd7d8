"""Predictions for a file of any length, one chunk of rows at a time."""

import sys
from bisect import bisect
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nnspec.data.core.table import Table
from nnspec.data.core.writers import PARQUET_SUFFIXES, to_polars_frame, write_frames
from nnspec.data.readers.column_names import ColumnResolver, ReadRequest
from nnspec.data.readers.sources import read_raw_batches
from nnspec.data.readers.tables import convert_to_tables
from nnspec.files import write_atomically
from nnspec.model.model import Model, PredictionColumns
from nnspec.model.plain_csv import format_plain_csv

if TYPE_CHECKING:
    import polars as pl

MAX_CHUNK_VALUES = 4_000_000


class PredictionChunk(NamedTuple):
    columns: PredictionColumns
    kept_columns: list[pl.Series]
    """Columns of the data, unparsed."""
    null_row_indices: list[int]
    """The row that each skipped line precedes. A null row there keeps the output aligned with the input."""

    def to_frame(self) -> pl.DataFrame:
        import polars as pl

        kept_columns = [
            column.alias(f"{column.name}_given") if column.name in self.columns else column
            for column in self.kept_columns
        ]
        frame = pl.DataFrame([*kept_columns, *to_polars_frame(self.columns)])
        if not self.null_row_indices:
            return frame
        row_indices = pl.Series(np.insert(np.arange(frame.height), self.null_row_indices, -1))
        return frame.select(pl.all().gather(row_indices.replace(-1, None)))


def write_predictions(model: Model, data: Any, keep: Sequence[str], path: Path | None) -> None:
    """Write the `keep` columns of `data` and then the predictions, as `write_frames` does."""
    chunks = _predict_chunks(model, data, keep)
    first_chunks, suffix = list(islice(chunks, 1)), path.suffix.lower() if path else ""
    text = None
    if first_chunks and not (keep or first_chunks[0].null_row_indices or suffix in PARQUET_SUFFIXES):
        text = format_plain_csv(first_chunks[0].columns, "\t" if suffix == ".tsv" else ",")
    first_chunks += islice(chunks, 0 if text is None else 1)
    if text is None or len(first_chunks) > 1:
        write_frames(map(PredictionChunk.to_frame, chain(first_chunks, chunks)), path)
    elif path is None:
        sys.stdout.buffer.write(text.encode())
    else:
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(text.encode())


def _predict_chunks(model: Model, data: Any, keep: Sequence[str]) -> Iterator[PredictionChunk]:
    spec, preprocessing = model.spec, model.fitted
    request = ReadRequest(
        spec.data,
        spec,
        "none",
        preprocessing.vector_columns,
        keep,
        preprocessing.column_formats,
        preprocessing.classes_by_field,
    )
    chunk_size = max(MAX_CHUNK_VALUES // model.inference.graph.output.type.width, 1)
    pending: deque[tuple[list[pl.Series], list[int]]] = deque()

    def read_chunks() -> Iterator[Table]:
        for batch in read_raw_batches(data, request):
            kept_columns = []
            if keep:
                from nnspec.data.readers.polars_batch import get_raw_series

                names = dict.fromkeys(
                    map(ColumnResolver(batch.names, batch.metadata.source).get_column, keep)
                )
                kept_columns = [get_raw_series(batch, name) for name in names]
            for table in convert_to_tables(batch, spec, request):
                for start in range(0, max(len(table), 1), chunk_size):
                    chunk = table[start : start + chunk_size]
                    null_row_indices = _pop_skipped_lines(batch.metadata.skipped_lines, chunk)
                    pending.append(([column[: len(chunk)] for column in kept_columns], null_row_indices))
                    kept_columns = [column[len(chunk) :] for column in kept_columns]
                    yield chunk

    for columns in model.predict_tables(read_chunks()):
        yield PredictionChunk(columns, *pending.popleft())


def _pop_skipped_lines(skipped_lines: list[int], table: Table) -> list[int]:
    """Remove the `skipped_lines` before the last row of `table`, and return the row that each precedes."""
    if not skipped_lines or table.line_numbers is None or not len(table):
        return []
    popped = skipped_lines[: bisect(skipped_lines, table.line_numbers[-1])]
    del skipped_lines[: len(popped)]
    return list(np.searchsorted(table.line_numbers, popped))
