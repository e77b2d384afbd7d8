"""Conversion of untyped batches to tables, in which each column has the type that the spec declares."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nnspec.data.core.classes import MISSING
from nnspec.data.core.table import CategoricalColumn, ColumnData, Table
from nnspec.data.readers.batch import RawBatch
from nnspec.data.readers.categorical import has_na_code, read_classes, read_texts
from nnspec.data.readers.column_names import ColumnResolver, OutputMode, ReadRequest
from nnspec.data.readers.dates import read_dates
from nnspec.data.readers.images import read_images
from nnspec.data.readers.numbers import read_lists, read_numbers
from nnspec.data.readers.sources import read_raw_batches
from nnspec.errors import Location, NnspecError
from nnspec.spec.auxiliary_columns import AuxiliaryColumn, find_field
from nnspec.spec.schema.base import Label
from nnspec.spec.schema.inputs import ImageInput
from nnspec.spec.schema.spec import Spec

MAX_PIXEL_VALUES = 2_000_000_000
CHUNK_PIXEL_VALUES = 16_000_000


def read_table(
    source: Any,
    spec: Spec,
    *,
    outputs: OutputMode = "required",
    columns: dict[str, list[str]] | None = None,
    column_formats: dict[str, str] | None = None,
    training_classes: Mapping[str, Sequence[Label]] | None = None,
) -> Table:
    """Read all rows of `source` into memory.

    Args:
        source: A path, a data source of `spec`, a data frame, a dict, a list of rows or an array.
        spec: Declares the columns to read, and their types.
        outputs: Whether the output columns are required, read if present, or ignored.
        columns: The training table's `vector_columns`, which fix the order of each vector's elements.
        column_formats: The training table's formats, which resolve ambiguous cells. None for training data.
        training_classes: The training table's classes, which resolve whether `None` or `-` is missing.
    """
    if isinstance(source, Table):
        return source
    request = ReadRequest(spec.data, spec, outputs, columns or {}, (), column_formats, training_classes or {})
    batches = read_raw_batches(source, request, None)
    if _count_pixel_values(spec):
        batches = list(batches)
        _validate_pixel_count(spec, batches)
    return concatenate_tables(
        [table for batch in batches for table in convert_to_tables(batch, spec, request)]
    )


def read_chunks(
    source: Any, spec: Spec, row_count: int = 0, column_formats: Mapping[str, str] | None = None
) -> Iterator[Table]:
    """Yield the rows of `source` in order, one batch at a time. `row_count` is the batch size for Parquet."""
    request = ReadRequest(spec.data, spec, column_formats=column_formats)
    for batch in read_raw_batches(source, request, row_count):
        _validate_pixel_count(spec, [batch])
        yield concatenate_tables(list(convert_to_tables(batch, spec, request)))


def convert_to_tables(batch: RawBatch, spec: Spec, request: ReadRequest) -> Iterator[Table]:
    """Yield `batch` as one table or, if `spec` has images, as tables of at most `CHUNK_PIXEL_VALUES`."""
    field_specs, metadata = request.field_specs, batch.metadata
    resolver = ColumnResolver(batch.names, metadata.source)
    columns = resolver.resolve_fields(spec, request)
    vector_columns = {name: column for name, column in columns.items() if isinstance(column, list)}
    column_data = {
        name: _read_field(batch, column, name, spec, request)
        for name, column in columns.items()
        if field_specs[name].type != "image"
    }
    auxiliary_data = {
        key: _read_auxiliary_column(batch, column, key, spec)
        for key, column in resolver.resolve_auxiliary_columns(spec, request).items()
    }
    table = Table(
        column_data,
        metadata.source,
        batch.lines,
        vector_columns,
        column_formats=metadata.column_formats,
        auxiliary_data=auxiliary_data,
        source_columns=batch.names,
    )
    if len(column_data) == len(columns):
        yield table
        return
    chunk_size = max(CHUNK_PIXEL_VALUES // _count_pixel_values(spec), 1)
    for rows in (slice(start, start + chunk_size) for start in range(0, max(batch.row_count, 1), chunk_size)):
        chunk_data = {
            name: read_images(batch, str(column), field_spec, rows)
            if isinstance(field_spec := field_specs[name], ImageInput)
            else column_data[name][rows]
            for name, column in columns.items()
        }
        yield replace(
            table,
            column_data=chunk_data,
            auxiliary_data={key: column[rows] for key, column in auxiliary_data.items()},
            line_numbers=batch.line_numbers[rows],
        )


def _count_pixel_values(spec: Spec) -> int:
    """Return the number of pixel values in one row."""
    return sum(input_spec.width for input_spec in spec.inputs.values() if input_spec.type == "image")


def _validate_pixel_count(spec: Spec, batches: list[RawBatch]) -> None:
    row_count, width = sum(batch.row_count for batch in batches), _count_pixel_values(spec)
    if row_count * width > MAX_PIXEL_VALUES:
        raise NnspecError(
            f"{row_count:,} images of {width:,} values exceed the limit of {MAX_PIXEL_VALUES:,} values",
            "Give the image input a smaller `size`, or use fewer images.",
            Location(batches[0].metadata.source),
        )


def _read_field(
    batch: RawBatch, column: str | list[str], name: str, spec: Spec, request: ReadRequest
) -> ColumnData:
    """Parse the input or output `name` from `column`."""
    field_spec = spec.inputs.get(name) or spec.outputs[name]
    null_values = spec.get_null_values(name)
    if isinstance(column, list):
        return read_numbers(batch, column, null_values)
    if field_spec.type == "number":
        return read_numbers(batch, [column], null_values)
    if field_spec.type == "binary" or field_spec.type == "category":
        is_binary, output_name = field_spec.type == "binary", name if name in spec.outputs else None
        classes, training_classes = field_spec.classes or (), request.training_classes.get(name, ())
        return read_classes(batch, column, null_values, classes, is_binary, output_name, training_classes)
    if field_spec.type == "text":
        return read_texts(batch, column, null_values)
    if field_spec.type == "date":
        return read_dates(batch, column, field_spec.format, null_values)
    training_width = len(request.vector_columns.get(name, ()))
    return read_lists(batch, column, field_spec.width or training_width or None, null_values)


def _read_auxiliary_column(batch: RawBatch, column: str, key: AuxiliaryColumn, spec: Spec) -> ColumnData:
    field_name = find_field(spec, key.name)
    null_values = spec.get_null_values(field_name) if field_name else spec.data.missing
    if key.kind == "label":
        classes = ["NA"] if has_na_code(batch.dictionary_encode(column).values) else []
        return read_classes(batch, column, null_values, classes)
    if key.kind == "date":
        return read_dates(batch, column, None, null_values)
    try:
        return read_numbers(batch, [column], null_values)
    except NnspecError:
        if key.kind != "order":
            raise
    return read_dates(batch, column, None, null_values)


def concatenate_tables(tables: Sequence[Table]) -> Table:
    if len(tables) == 1:
        return tables[0]
    column_data = {
        name: _concatenate_columns([table.column_data[name] for table in tables])
        for name in tables[0].column_data
    }
    lines = [table.line_numbers for table in tables if table.line_numbers is not None]
    auxiliary_data = {
        key: _concatenate_columns([table.auxiliary_data[key] for table in tables])
        for key in tables[0].auxiliary_data
        if all(key in table.auxiliary_data for table in tables)
    }
    return replace(
        tables[-1],
        column_data=column_data,
        auxiliary_data=auxiliary_data,
        line_numbers=np.concatenate(lines) if lines else None,
    )


def _concatenate_columns(columns: list[Any]) -> ColumnData:
    if not isinstance(columns[0], CategoricalColumn):
        return np.concatenate(columns)
    code_by_value: dict[Any, int] = {}
    codes = []
    for column in columns:
        new_codes = [code_by_value.setdefault(value, len(code_by_value)) for value in column.values]
        codes.append(np.array([*new_codes, MISSING], np.int32)[column.codes])
    return CategoricalColumn(list(code_by_value), np.concatenate(codes))
