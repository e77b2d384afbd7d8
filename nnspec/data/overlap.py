"""Count the held-out rows that duplicate a training row."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnspec.data.auxiliary import get_exposures
from nnspec.data.core.classes import MISSING, normalize_label
from nnspec.data.core.table import CategoricalColumn, Table
from nnspec.spec.schema.base import Label
from nnspec.spec.schema.spec import Spec

BLOCK_ROW_COUNT = 8192


def count_overlapping_rows(spec: Spec, held_out: Table, train: Table) -> int:
    """Return how many rows of `held_out` equal a row of `train` in every input, output and exposure."""
    array_pairs = []
    for name, field in {**spec.inputs, **spec.outputs}.items():
        columns = [held_out.column_data[name], train.column_data[name]]
        normalize = str if field.type == "text" else normalize_label
        shared_codes: dict[Label, int] = {}
        array_pairs.append(
            [
                _recode_labels(column, shared_codes, normalize)
                if isinstance(column, CategoricalColumn)
                else column
                for column in columns
            ]
        )
    exposures = get_exposures(spec, held_out).values(), get_exposures(spec, train).values()
    array_pairs += map(list, zip(*exposures, strict=True))
    dtypes = [np.result_type(*pair) for pair in array_pairs]
    held_out_arrays, train_arrays = zip(*array_pairs, strict=True)
    counts = Counter(key for block in _serialize_rows(held_out_arrays, dtypes) for key in block)
    shared_keys = {key for block in _serialize_rows(train_arrays, dtypes) for key in counts.keys() & block}
    return sum(counts[key] for key in shared_keys)


def _recode_labels(
    column: CategoricalColumn, shared_codes: dict[Label, int], normalize: Callable[[Label], Label]
) -> NDArray[Any]:
    """Return codes `[rows, 1]` that are comparable between tables. New labels are added to `shared_codes`."""
    codes = [shared_codes.setdefault(normalize(value), len(shared_codes)) for value in column.values]
    return np.array([*codes, MISSING], np.int32)[column.codes, None]


def _serialize_rows(arrays: tuple[NDArray[Any], ...], dtypes: list[np.dtype[Any]]) -> Iterator[list[bytes]]:
    """Yield blocks of rows as byte strings, which are equal exactly when the rows are."""
    for start in range(0, len(arrays[0]), BLOCK_ROW_COUNT):
        columns = []
        for array, dtype in zip(arrays, dtypes, strict=True):
            block = array[start : start + BLOCK_ROW_COUNT].astype(dtype, order="C")
            if dtype.kind == "f":  # Canonicalize the bit patterns of -0.0 and NaN.
                block[block == 0], block[np.isnan(block)] = 0, np.nan
            columns.append(block.view(np.uint8))
        rows = np.concatenate(columns, axis=1)
        yield rows.view(f"V{rows.shape[1]}").ravel().tolist()
