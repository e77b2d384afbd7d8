"""Choose held-out rows and cross-validation folds: stratified by class, by time, or in whole groups."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from nnspec.data.auxiliary import get_groups, get_order_values
from nnspec.data.core.classes import get_class_indices, infer_classes
from nnspec.data.core.table import CategoricalColumn, Table
from nnspec.spec.auxiliary_columns import AuxiliaryColumn, get_split_column
from nnspec.spec.schema.spec import Spec

type RowMask = NDArray[np.bool_]
type Indices = NDArray[np.intp]


def select_held_out_rows(spec: Spec, table: Table, split: str, count: int, seed: int) -> RowMask:
    """Return which rows form `split`: at least one, and as near to `count` as ties and groups allow.

    All rows are selected if they cannot be divided.
    """
    if (column := get_split_column(spec, split)) is None:
        return compute_stratified_ranks(spec, table, seed) < count
    blocks, sizes = compute_blocks(spec, table, column)
    if len(sizes) == 1:
        return np.ones(len(table), bool)
    if column.kind == "order":
        later_row_counts = len(table) - np.cumsum(sizes)[:-1]
        return np.asarray(blocks > np.argmin(abs(later_row_counts - count)))
    return np.isin(blocks, _sample_groups(sizes, count, seed))


def generate_folds(spec: Spec, table: Table, fold_count: int, seed: int) -> Iterator[tuple[RowMask, RowMask]]:
    """Yield each fold's training rows and held-out rows, divided as the spec's validation or test rows are.

    By time, the rows form `fold_count + 1` periods. Each but the first is a fold, from the latest to the
    earliest, and is trained on the periods before it.
    """
    column = get_split_column(spec, "validation") or get_split_column(spec, "test")
    is_ordered = column is not None and column.kind == "order"
    if column is None:
        blocks, sizes = compute_stratified_ranks(spec, table, seed), np.ones(len(table), np.intp)
    else:
        blocks, sizes = compute_blocks(spec, table, column)
    if len(sizes) < fold_count + is_ordered:
        units = f"distinct value(s) of {column.name}" if column else "row(s)"
        message = f"{len(sizes)} {units} cannot make {fold_count} folds"
        raise spec.make_error(("data", "train"), message, "Use fewer folds.")
    if is_ordered:
        periods = _assign_periods(sizes, fold_count + 1)[blocks]
        yield from ((periods < period, periods == period) for period in range(fold_count, 0, -1))
        return
    folds = _assign_groups(sizes, fold_count, seed)[blocks] if column else blocks * fold_count // len(table)
    yield from ((folds != fold, folds == fold) for fold in range(fold_count))


def compute_blocks(spec: Spec, table: Table, column: AuxiliaryColumn) -> tuple[Indices, Indices]:
    """Return each row's block `[rows]`, and each block's row count.

    A block is the rows of one time, in ascending order, or of one group. Rows without a group are one block.
    """
    if column.kind == "order":
        values = get_order_values(spec, table, column)
    else:
        values = get_groups(spec, table, column).codes
    _, blocks, sizes = np.unique(values, return_inverse=True, return_counts=True)
    return blocks, sizes


def _sample_groups(sizes: Indices, row_count: int, seed: int) -> list[int]:
    """Take groups in a random order, skipping each that would move the total further from `row_count`."""
    selected: list[int] = []
    remaining_count = row_count
    for group in np.random.default_rng(seed).permutation(len(sizes)).tolist():
        if sizes[group] < 2 * remaining_count and len(selected) < len(sizes) - 1:
            selected.append(group)
            remaining_count -= sizes[group]
    return selected or [int(sizes.argmin())]


def _assign_groups(sizes: Indices, fold_count: int, seed: int) -> Indices:
    """Return each group's fold. The groups, in a random order, each join the fold with the fewest rows."""
    folds, row_counts = np.empty(len(sizes), np.intp), [0] * fold_count
    for group in np.random.default_rng(seed).permutation(len(sizes)).tolist():
        folds[group] = fold = row_counts.index(min(row_counts))
        row_counts[fold] += sizes[group]
    return folds


def _assign_periods(sizes: Indices, period_count: int) -> Indices:
    """Return each time's period. Periods are contiguous, not empty, and of similar row counts."""
    totals, starts = np.cumsum(sizes), [0]
    for period in range(1, period_count):
        nearest_start = int(np.argmin(abs(totals - totals[-1] * period / period_count))) + 1
        starts.append(min(max(nearest_start, starts[-1] + 1), len(sizes) - period_count + period))
    return np.searchsorted(starts, np.arange(len(sizes)), "right") - 1


def compute_stratified_ranks(spec: Spec, table: Table, seed: int) -> NDArray[np.intp]:
    """Return a seeded permutation of ranks `[rows]`, in which each interval keeps the class proportions.

    One row of each class ranks among the last, so that holding out the first ranks never removes a class.
    """
    permutation = np.random.default_rng(seed).permutation(len(table))
    targets = (table.column_data[name] for name in spec.outputs)
    labels = next((column for column in targets if isinstance(column, CategoricalColumn)), None)
    if labels is None:
        return permutation
    class_indices = get_class_indices(labels, infer_classes(labels))[permutation]
    counts = np.bincount(class_indices)
    rows_by_class = permutation[np.argsort(class_indices, kind="stable")]
    indices_in_class = np.arange(len(table)) - np.repeat(np.cumsum(counts) - counts, counts)
    class_sizes = np.repeat(counts, counts)
    quantiles = np.where(indices_in_class == class_sizes - 1, 1.0, (indices_in_class + 0.5) / class_sizes)
    ranks = np.empty(len(table), np.intp)
    ranks[rows_by_class[np.argsort(quantiles, kind="stable")]] = np.arange(len(table))
    return ranks
