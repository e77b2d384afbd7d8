"""Conversion of in-memory rows, dicts, arrays and data frames to batches. pandas is never imported."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnspec.data.readers.batch import (
    DictionaryColumn,
    PythonBatch,
    RawBatch,
    SourceMetadata,
    dictionary_encode_cells,
)
from nnspec.data.readers.column_names import ReadRequest, deduplicate_names, get_default_name
from nnspec.data.readers.literals import is_pillow_image
from nnspec.errors import Location, NnspecError
from nnspec.spec.schema.columns import MultiColumnField
from nnspec.spec.schema.inputs import ImageInput
from nnspec.spec.schema.spec import Spec

SOURCE_HINT = "Give a path, a pandas or Polars frame, a dict of columns, a list of rows or a 2-D array."
SCALAR_TYPES = (str, int, float, bool, type(None))
MAX_COPIED_PANDAS_CELLS = 2000
"""Copying this many cells of a pandas frame to lists is faster than selecting one of its columns."""


def convert_to_batch(source: Any, request: ReadRequest, metadata: SourceMetadata) -> RawBatch:
    if isinstance(source, dict | Mapping):
        return _convert_dict(source, request, metadata)
    if isinstance(source, list | tuple) and all(isinstance(row, dict | Mapping) for row in source):
        return convert_rows_to_batch(source, metadata)
    if hasattr(source, "iloc"):
        is_frame = source.ndim == 2
        return (
            _convert_pandas_frame(source, metadata)
            if is_frame
            else convert_rows_to_batch([source.to_dict()], metadata)
        )
    if type(source).__module__.startswith("polars.") and hasattr(source, "lazy"):
        from nnspec.data.readers.polars_batch import PolarsBatch

        frame = source.collect() if hasattr(source, "collect") else source
        return (
            convert_rows_to_batch(frame.to_dicts(), metadata)
            if len(frame) == 1
            else PolarsBatch(frame, metadata)
        )
    if isinstance(source, list | tuple) or hasattr(source, "__array__"):
        return _convert_array(source, request, metadata)
    raise NnspecError(f"a value of type {type(source).__name__} is not a table", SOURCE_HINT)


def convert_rows_to_batch(
    rows: Sequence[Mapping[Any, Any]],
    metadata: SourceMetadata,
    known_names: Sequence[str] = (),
    lines: NDArray[Any] | None = None,
) -> PythonBatch:
    """Build a column for each of `known_names` and each key of `rows`. An absent key is a missing value."""
    keys = dict.fromkeys(chain(known_names, chain.from_iterable(rows)))
    return PythonBatch({str(key): [row.get(key) for row in rows] for key in keys}, metadata, len(rows), lines)


def _convert_dict(source: Mapping[Any, Any], request: ReadRequest, metadata: SourceMetadata) -> RawBatch:
    """Convert a dict of columns or, if any value is a single cell, one row."""
    field_specs = request.field_specs
    for key, value in source.items():
        if type(value) in SCALAR_TYPES or _is_single_cell(value, field_specs.get(key)):
            return PythonBatch({str(key): [value] for key, value in source.items()}, metadata, 1)
    columns = {
        str(key): np.asarray(cells) if hasattr(cells, "__array__") else list(cells)
        for key, cells in source.items()
    }
    name_by_length = {len(cells): name for name, cells in columns.items()}
    if len(name_by_length) > 1:
        lengths = ", ".join(f"{name} has {length}" for length, name in name_by_length.items())
        raise NnspecError(f"columns differ in length: {lengths}", "Give each column a value for every row.")
    metadata.categorical_columns = [
        str(key) for key, cells in source.items() if _is_categorical_dtype(getattr(cells, "dtype", None))
    ]
    return PythonBatch(columns, metadata)


def _is_categorical_dtype(dtype: Any) -> bool:
    return type(dtype).__name__ == "CategoricalDtype"


def _is_single_cell(value: Any, field_spec: Any) -> bool:
    """Return whether `value` is one row's scalar, text, vector or image, rather than a column."""
    if (
        not hasattr(value, "__len__")
        or isinstance(value, str | bytes | Mapping)
        or getattr(value, "ndim", None) == 0
    ):
        return True
    if not isinstance(field_spec, MultiColumnField | ImageInput) or not len(value):
        return False
    first = next(iter(value))
    if isinstance(field_spec, ImageInput) and np.ndim(first):
        return np.shape(value)[:2] == tuple(field_spec.size) and np.size(value) == field_spec.width
    is_flat = np.ndim(first) == 0 and not isinstance(first, str) and not is_pillow_image(first)
    return is_flat and field_spec.width != 1 and not any(isinstance(item, list) for item in value)


def _convert_array(source: Any, request: ReadRequest, metadata: SourceMetadata) -> RawBatch:
    array = np.array(source, object) if isinstance(source, list | tuple) else np.asarray(source)
    if array.dtype.names:
        return PythonBatch({name: array[name] for name in array.dtype.names}, metadata)
    if array.ndim < 2:
        raise NnspecError(f"an array of rows has 2 dimensions, got shape {array.shape}", SOURCE_HINT)
    array = array.reshape(len(array), np.prod(array.shape[1:]))
    if request.spec is not None:
        return PythonBatch(_split_by_field(array, request.spec, request), metadata)
    metadata.has_header = False
    return PythonBatch({get_default_name(index): cells for index, cells in enumerate(array.T)}, metadata)


def _split_by_field(array: NDArray[Any], spec: Spec, request: ReadRequest) -> dict[str, NDArray[Any]]:
    """Split `array` `[rows, columns]` into the inputs in declaration order, followed by any outputs.

    A vector of unknown width takes the columns that the other required fields do not.
    """
    field_specs = request.field_specs
    known_widths = {
        name: _get_known_width(name, field_spec, request) for name, field_spec in field_specs.items()
    }
    required_fields = field_specs if request.outputs == "required" else spec.inputs
    remaining_width = array.shape[1] - sum(known_widths[name] or 0 for name in required_fields)
    widths = {name: width or max(remaining_width, 1) for name, width in known_widths.items()}
    input_width = sum(widths[name] for name in spec.inputs)
    if array.shape[1] not in (input_width, sum(widths.values())):
        message = f"the inputs take {input_width} column(s), and the array has {array.shape[1]}"
        raise NnspecError(message, f"Give them in the order {', '.join(field_specs)}.", Location("data"))
    columns, start = {}, 0
    for name, field_spec in (spec.inputs if array.shape[1] == input_width else field_specs).items():
        is_vector = isinstance(field_spec, MultiColumnField | ImageInput)
        columns[spec.get_column_name(name)] = (
            array[:, start : start + widths[name]] if is_vector else array[:, start]
        )
        start += widths[name]
    return columns


def _get_known_width(name: str, field_spec: Any, request: ReadRequest) -> int | None:
    if isinstance(field_spec, MultiColumnField):
        return len(request.get_known_columns(name, field_spec)) or field_spec.size
    return field_spec.width if isinstance(field_spec, ImageInput) else 1


def _convert_pandas_frame(frame: Any, metadata: SourceMetadata) -> RawBatch:
    names = deduplicate_names(frame.columns.tolist())
    if len(frame) > 1:  # `frame.dtypes` would add much to the latency of a single-row prediction.
        metadata.categorical_columns = [
            name for name, dtype in zip(names, frame.dtypes, strict=True) if _is_categorical_dtype(dtype)
        ]
    if frame.size > MAX_COPIED_PANDAS_CELLS:
        return PandasBatch(frame, names, metadata)
    return PythonBatch(dict(zip(names, frame.to_numpy(object).T.tolist(), strict=True)), metadata)


class PandasBatch(RawBatch):
    def __init__(self, frame: Any, names: list[str], metadata: SourceMetadata) -> None:
        super().__init__(names, len(frame), metadata)
        self.frame = frame.set_axis(names, axis=1)

    def parse_plain_numbers(self, names: Sequence[str]) -> NDArray[Any]:
        frame = self.frame[list(names)]
        if all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in frame.dtypes):
            return np.asarray(frame)
        matrix = np.full(frame.shape, np.nan)
        for index, dtype in enumerate(frame.dtypes):
            if dtype.kind in "biuf":
                matrix[:, index] = frame.iloc[:, index].to_numpy(float, na_value=np.nan)
        return matrix

    def dictionary_encode(self, name: str, rows: NDArray[np.intp] | None = None) -> DictionaryColumn:
        column = self.frame[name] if rows is None else self.frame[name].iloc[rows]
        try:
            codes, values = column.factorize()
        except TypeError:  # An unhashable cell.
            return dictionary_encode_cells(column.tolist())
        return DictionaryColumn(values.tolist(), codes.astype(np.int32))

    def get_list_cells(self, name: str) -> Sequence[Any] | NDArray[Any] | None:
        column = self.frame[name]
        has_objects = column.dtype.kind == "O" and column.dtype.type is not str
        return (
            PythonBatch({name: column.tolist()}, self.metadata).get_list_cells(name) if has_objects else None
        )
