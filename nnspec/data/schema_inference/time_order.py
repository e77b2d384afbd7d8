"""Find the column by which a table's rows are ordered in time."""

import re

import numpy as np

from nnspec.data.knots import FloatArray
from nnspec.data.readers.dates import parse_date_cells
from nnspec.data.schema_inference.fields import InferredField
from nnspec.data.schema_inference.profiling import SAMPLE_ROW_COUNT, ColumnProfile

TIME_NAME = re.compile(
    r"(.*[\W_])?(date|datetime|timestamp|unix\W?time)([\W_].*)?|time|year|month|week|day", re.IGNORECASE
)
MIN_DISTINCT_TIMES = 10
MIN_ORDERED_FRACTION = 0.9
"""Of the changes between consecutive rows. It admits late records, and one series after another."""
MAX_LATEST_FRACTION = 0.25
"""Of the rows, at the latest time. Equal times are held out together."""


def find_time_column(fields: dict[str, InferredField], columns: dict[str, ColumnProfile]) -> str | None:
    """Return the first of the inputs `fields` that is a time without missing values, and orders the rows."""
    for name, inferred in fields.items():
        column = columns[name]
        is_date = inferred.type == "date" and column.string_counts.total() == column.row_count
        is_number = inferred.type == "number" and column.numeric_count == column.row_count
        if "missing" in inferred.document:
            continue
        if is_date and _is_ordered(_read_timestamps(column), allows_resets=True):
            return name
        # A number that resets, such as a month of the year, is no position in time.
        if is_number and TIME_NAME.fullmatch(name) and _is_ordered(column.sample, allows_resets=False):
            return name
    return None


def _read_timestamps(column: ColumnProfile) -> FloatArray:
    batch = column.first_batch
    cells = batch.dictionary_encode(column.name, np.arange(min(batch.row_count, SAMPLE_ROW_COUNT)))
    timestamps = parse_date_cells(batch, column.name, cells, None, column.null_values)
    by_row: FloatArray = np.array([*timestamps, None], float)[cells.codes]
    return by_row


def _is_ordered(times: FloatArray, allows_resets: bool) -> bool:
    """Return whether `times` `[rows]` ascend or descend, and have enough values to hold out the latest."""
    if np.isnan(times).any() or len(np.unique(times)) < MIN_DISTINCT_TIMES:
        return False
    changes = np.diff(times)
    ascending_fraction = np.mean(changes[changes != 0] > 0)
    ordered_fraction = max(ascending_fraction, 1 - ascending_fraction)
    is_ordered = ordered_fraction >= (MIN_ORDERED_FRACTION if allows_resets else 1)
    return bool(is_ordered and np.mean(times == times.max()) <= MAX_LATEST_FRACTION)
