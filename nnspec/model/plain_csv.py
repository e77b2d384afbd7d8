"""CSV for a few predictions that need no quoting or escaping, exactly as Polars would write them."""

import re
from collections.abc import Sequence

import numpy as np

from nnspec.data.core.table import CategoricalColumn
from nnspec.model.model import PredictionColumns

MAX_CELLS = 30_000
"""Python formats this many cells in less time than importing Polars takes."""
PLAIN_TEXT = re.compile(r"[\w<>(][\w <>=()\[\]./+-]*")
"""A name or a class that is neither quoted nor escaped, and is no spreadsheet formula."""
POSITIONAL_EXPONENTS = range(-6, 13)
"""The decimal exponents at which Polars writes a float32 without scientific notation."""


def format_plain_csv(columns: PredictionColumns, separator: str) -> str | None:
    """Return the header and the rows, or `None` if `columns` are many or need the general writer."""
    if sum(map(len, columns.values())) > MAX_CELLS or not all(map(PLAIN_TEXT.fullmatch, columns)):
        return None
    cells = []
    for column in columns.values():
        if isinstance(column, CategoricalColumn):
            if not _are_plain_labels(column.values):
                return None
            cells.append([str(column.values[code]) for code in column.codes])
        elif column.dtype == np.float32 and np.isfinite(column).all():
            cells.append(list(map(_format_float32, column)))
        else:
            return None
    rows = [tuple(columns), *zip(*cells, strict=True)]
    return "".join(f"{separator.join(row)}\n" for row in rows)


def _are_plain_labels(labels: Sequence[object]) -> bool:
    if all(type(label) is int and abs(label) < 2**63 for label in labels):
        return True
    return all(isinstance(label, str) and PLAIN_TEXT.fullmatch(label) for label in labels)


def _format_float32(value: np.float32) -> str:
    """Return the shortest digits that identify `value`."""
    scientific = np.format_float_scientific(value, trim="-", exp_digits=1)
    if int(scientific.rpartition("e")[2]) in POSITIONAL_EXPONENTS:
        return np.format_float_positional(value, trim="0")
    return scientific
