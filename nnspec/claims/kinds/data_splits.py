"""The data split that a `measured` or `robust` claim reads, and the share of its cases that must hold."""

import math

from nnspec.data.core.table import Table
from nnspec.model.model import Model
from nnspec.spec.expressions.syntax import ExpressionError
from nnspec.spec.schema.data import FileSource, HeldOutFraction

SPLIT_LABELS = {"train": "training", "validation": "validation", "test": "test"}


def describe_overlap(model: Model, split: str, overlap_count: int | None) -> str:
    """Return a clause for a verdict's summary, from the result of `Model.count_overlap`."""
    if overlap_count is None:
        is_held_out = isinstance(getattr(model.spec.data, split), HeldOutFraction | None)
        return "" if is_held_out else "; their overlap with the training rows is unknown"
    if overlap_count == 1:
        return f"; 1 {SPLIT_LABELS[split]} row is also a training row"
    return f"; {overlap_count:,} {SPLIT_LABELS[split]} rows are also training rows" if overlap_count else ""


def get_required_count(fraction: float, count: int) -> int:
    """Return `ceil(fraction * count)`, ignoring the rounding error that puts `0.07 * 100` above 7."""
    return math.ceil(round(fraction * count, 9))


def get_split_table(model: Model, split: str) -> Table:
    if model.splits and (table := model.splits.tables.get(split)):
        return table
    raise make_missing_split_error(model, split)


def make_missing_split_error(model: Model, split: str) -> ExpressionError:
    source, label = getattr(model.spec.data, split), SPLIT_LABELS[split]
    path = source.resolve_path(model.spec.source.base_directory) if isinstance(source, FileSource) else None
    if path and not path.exists():
        message = f"this needs the {label} rows, which cannot be found: {path} does not exist"
        return ExpressionError(message, "Check the path, or pass their directory as --data-dir.")
    if model.record and split in model.record.row_counts:
        message = f"this needs the {label} rows, which cannot be found or have changed"
        return ExpressionError(message, "Pass their directory as --data-dir, or check the spec instead.")
    if isinstance(source, HeldOutFraction) and model.spec.data.train is None:
        message = f"this needs the {label} rows, which are a fraction of `data.train`, and that is not set"
        return ExpressionError(message, "Set `data.train` to the file of all rows.")
    return ExpressionError(f"this needs {label} rows, and there are none", f"Add `{split}` under `data`.")
