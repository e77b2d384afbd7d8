"""Dispatch of any data source to its reader."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nnspec.data.readers.batch import RawBatch, SourceMetadata
from nnspec.data.readers.column_names import ReadRequest
from nnspec.data.readers.memory import convert_rows_to_batch, convert_to_batch
from nnspec.data.readers.samples import read_sample_dataset
from nnspec.spec.schema.data import FileSource, InlineSource, SampleSource


def read_raw_batches(source: Any, request: ReadRequest, batch_size: int | None = 0) -> Iterable[RawBatch]:
    """Return at least one batch. A file is read lazily; see `read_parquet_batches` for `batch_size`."""
    metadata = SourceMetadata(decimal_mark=request.options.decimal, training_formats=request.column_formats)
    if (spec := request.spec) is not None and type(source) in (FileSource, InlineSource, SampleSource):
        if isinstance(source, InlineSource):
            metadata.source, metadata.base_directory = (
                f"rows of {spec.source.file}",
                spec.source.base_directory,
            )
            return [convert_rows_to_batch(source.rows, metadata)]
        if isinstance(source, SampleSource):
            return [read_sample_dataset(source.sample, spec)]
        source = source.resolve_path(spec.source.base_directory)
    if isinstance(source, str | os.PathLike):
        from nnspec.data.readers.files import read_file_batches

        return read_file_batches(Path(source), request, batch_size)
    return [convert_to_batch(source, request, metadata)]
