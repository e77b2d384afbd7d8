"""Summarize each column of a table in one pass and in bounded memory."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnspec.data.core.classes import get_numeric_labels
from nnspec.data.readers.batch import DictionaryColumn, RawBatch
from nnspec.data.readers.categorical import has_na_code
from nnspec.data.readers.literals import CATEGORICAL_NULL_VALUES
from nnspec.data.readers.numbers import parse_remaining_cells
from nnspec.errors import Location, NnspecError
from nnspec.spec.schema.base import Label

MAX_DISTINCT_NUMBERS = 1000
MAX_DISTINCT_STRINGS = 100_000
SAMPLE_ROW_COUNT = 20_000
SPREAD_ROW_COUNT = 4000
UNHASHABLE_TYPES = (list, dict, set, np.ndarray)

ParsedCells = tuple[NDArray[np.intp], DictionaryColumn, list[float | None]]
"""The rows that hold no plain number, their values, and each distinct value's number (`None` if invalid)."""


@dataclass
class ColumnProfile:
    """The statistics of one column. Counts cover all rows; samples come from `first_batch`."""

    first_batch: RawBatch
    name: str
    null_values: list[Label]
    row_count: int = 0
    numeric_count: int = 0
    maximum: float = -np.inf
    smallest_values: list[float] = field(default_factory=list)
    """The two smallest distinct numbers."""
    is_integer: bool = True
    value_counts: Counter[float] = field(default_factory=Counter)
    """The count of each number. Counting stops beyond `MAX_DISTINCT_NUMBERS`."""
    string_counts: Counter[Any] = field(default_factory=Counter)
    """The count of each value that is neither a number nor missing."""
    first_string_location: Location | None = None
    na_count: int = 0
    """The count of `NA`, which means a missing value unless the column's other values are similar codes."""

    def add_batch(self, batch: RawBatch) -> None:
        self.row_count += batch.row_count
        if self.list_values is not None or len(self.string_counts) > MAX_DISTINCT_STRINGS:
            return
        values, parsed_cells = self._parse_numbers(batch)
        if parsed_cells:
            self._add_strings(batch, *parsed_cells)
        self._add_numbers(values[~np.isnan(values)] if values.dtype.kind == "f" else values)

    @property
    def cardinality(self) -> int:
        return len(self.string_counts) + len(self.value_counts)

    @property
    def has_na_class(self) -> bool:
        return self.na_count > 0 and not self.numeric_count and has_na_code(["NA", *self.string_counts])

    @property
    def is_categorical(self) -> bool:
        """Whether the column has a categorical dtype in its data frame."""
        return self.name in self.first_batch.metadata.categorical_columns

    @cached_property
    def list_values(self) -> Any:
        """The first batch's values if the column holds lists or images, else `None`."""
        return self.first_batch.get_list_cells(self.name)

    @property
    def sample(self) -> NDArray[np.float64]:
        """The first rows as numbers, with NaN for any other value."""
        return self._samples[0]

    @property
    def spread_rows(self) -> NDArray[np.intp]:
        """Sorted random rows of `first_batch`, the same for each column. They represent a sorted table."""
        return _sample_row_indices(self.first_batch.row_count)

    @property
    def spread_sample(self) -> NDArray[np.float64]:
        """As `sample`, for `spread_rows`."""
        return self._samples[1]

    @cached_property
    def _samples(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        numbers = self._parse_numbers(self.first_batch)[0]
        return numbers[:SAMPLE_ROW_COUNT].astype(float), numbers[self.spread_rows].astype(float)

    @cached_property
    def first_values(self) -> list[Any]:
        """The distinct raw values of the first 500 rows."""
        batch = self.first_batch
        return batch.dictionary_encode(self.name, np.arange(min(batch.row_count, 500))).values

    @property
    def unique_fraction(self) -> float:
        """The ratio of distinct values to non-missing values."""
        if self.string_counts.total() > self.numeric_count:
            return len(self.string_counts) / self.string_counts.total()
        numbers = self.sample[~np.isnan(self.sample)]
        return len(np.unique(numbers)) / max(len(numbers), 1)

    def _add_numbers(self, values: NDArray[Any]) -> None:
        if not len(values):
            return
        self.numeric_count += len(values)
        minimum, self.maximum = values.min(), max(self.maximum, float(values.max()))
        second_smallest = values.min(where=values > minimum, initial=values.max())
        self.smallest_values = sorted({*self.smallest_values, float(minimum), float(second_smallest)})[:2]
        self.is_integer = self.is_integer and (
            values.dtype.kind != "f" or np.array_equal(values, np.rint(values))
        )
        if len(self.value_counts) <= MAX_DISTINCT_NUMBERS:
            distinct, counts = np.unique(values.astype(float), return_counts=True)
            pairs = zip(distinct[: MAX_DISTINCT_NUMBERS + 1].tolist(), counts.tolist(), strict=False)
            self.value_counts.update(dict(pairs))

    def _add_strings(
        self, batch: RawBatch, rows: NDArray[np.intp], cells: DictionaryColumn, numbers: list[float | None]
    ) -> None:
        counts = np.bincount(cells.codes + 1, minlength=len(numbers) + 1)[1:].tolist()
        for code, (value, number) in enumerate(zip(cells.values, numbers, strict=True)):
            if number is None or (math.isnan(number) and self._can_be_class(value)):
                key = repr(value)[:100] if isinstance(value, UNHASHABLE_TYPES) else value
                self.string_counts[key] += counts[code]
            elif isinstance(value, str) and value.strip() == "NA" and "NA" not in self.null_values:
                self.na_count += counts[code]
            if number is None and self.first_string_location is None:
                self.first_string_location = batch.get_location(
                    int(rows[cells.find_first_row(code)]), self.name
                )

    def _can_be_class(self, value: Any) -> bool:
        """Return whether `value`, such as `None` or `-`, means a missing value only in a numeric column."""
        is_label = isinstance(value, str) and value.strip().casefold() not in CATEGORICAL_NULL_VALUES
        return is_label and value not in self.null_values

    def _parse_numbers(self, batch: RawBatch) -> tuple[NDArray[Any], ParsedCells | None]:
        """Return the column as numbers `[rows]` (NaN if not numeric), and the cells that needed parsing."""
        values, parsed_cells = batch.parse_plain_numbers([self.name])[:, 0], None
        if values.dtype.kind == "b":
            values = values.view(np.uint8)
        elif values.dtype.kind == "f" and not np.isfinite(values).all():
            values = values.astype(float)
            rows, cells, numbers = parsed_cells = parse_remaining_cells(
                batch, self.name, values, self.null_values
            )
            values[rows] = np.array([*numbers, None], float)[cells.codes]
        if sentinels := get_numeric_labels(self.null_values):
            values = np.where(np.isin(values, sentinels), np.nan, values)
        return values, parsed_cells


@lru_cache(maxsize=1)
def _sample_row_indices(row_count: int) -> NDArray[np.intp]:
    sample_size = min(row_count, SPREAD_ROW_COUNT)
    return np.sort(np.random.default_rng(0).choice(row_count, sample_size, replace=False))


def profile_columns(
    batches: Iterable[RawBatch], null_values: list[Label]
) -> tuple[dict[str, ColumnProfile], int]:
    """Return the profile of each column by name, and the row count."""
    profiles: dict[str, ColumnProfile] = {}
    row_count, source = 0, "data"
    for batch in batches:
        row_count, source = row_count + batch.row_count, batch.metadata.source
        for name in batch.names if batch.row_count else ():
            profiles.setdefault(name, ColumnProfile(batch, name, null_values)).add_batch(batch)
    if not row_count:
        raise NnspecError("this table has no rows", "Add rows below its header.", Location(source))
    return profiles, row_count
