"""Load a spec's data, and divide it into training, validation and test splits."""

import hashlib
import logging
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnspec.data import defaults
from nnspec.data.auxiliary import get_exposures, get_sample_weights, validate_log_link_targets
from nnspec.data.core.table import CategoricalColumn, Table
from nnspec.data.generators import generate_table
from nnspec.data.partitions import select_held_out_rows
from nnspec.data.readers.batch import SourceMetadata
from nnspec.data.readers.tables import read_table
from nnspec.errors import Location, NnspecError
from nnspec.spec.auxiliary_columns import get_split_column
from nnspec.spec.schema.data import FileSource, GeneratedSource, HeldOutFraction
from nnspec.spec.schema.spec import Spec

log = logging.getLogger("nnspec")

SPLIT_NAMES = ("train", "validation", "test")
MISSING_TARGET = "a missing target"


@dataclass(frozen=True)
class Splits:
    train: Table | None = None
    validation: Table | None = None
    test: Table | None = None

    @property
    def tables(self) -> dict[str, Table]:
        """The non-empty splits by name."""
        return {name: table for name in SPLIT_NAMES if (table := getattr(self, name))}


def compute_fingerprint(table: Table | None) -> str:
    """Return the SHA-256 of a table's values. Model files and checkpoints store it, so it must not change."""
    digest = hashlib.sha256()
    if not table:
        return digest.hexdigest()
    factors = [column for key, column in table.auxiliary_data.items() if key.kind in ("weight", "exposure")]
    for column in (*table.column_data.values(), *factors):
        if isinstance(column, CategoricalColumn):
            digest.update(repr(column.values).encode())
            column = column.codes
        digest.update(np.ascontiguousarray(column).data)
    return digest.hexdigest()


@dataclass
class DataSources:
    """The data of a spec. Files are read once and cached; splitting and generation are repeated per seed."""

    spec: Spec
    user_data: Any = None
    """Rows that override `data.train`."""
    vector_columns: dict[str, list[str]] | None = None
    """The source columns of each vector. The first table that is read determines them."""
    column_formats: dict[str, str] | None = None
    """The training table's number and date formats, for when that table is not read by this object."""
    _cache: dict[str, Table] = field(default_factory=dict)

    def load_table(self, split: str, seed: int) -> Table | None:
        """Return all rows of a split's source, or `None` if it is a held-out fraction or is not declared."""
        is_overridden = split == "train" and self.user_data is not None
        source = self.user_data if is_overridden else getattr(self.spec.data, split)
        if source is None or isinstance(source, HeldOutFraction):
            return None
        if isinstance(source, GeneratedSource):
            table = generate_table(self.spec, split, source, seed)
            validate_log_link_targets(self.spec, table)
            return table
        if split not in self._cache:
            train = self._cache.get("train")
            formats = self.column_formats if train is None else train.column_formats
            # A format 1 checkpoint has a fingerprint of validation rows that were read without the classes.
            is_legacy = SourceMetadata(training_formats=formats).is_legacy
            columns = train.column_data if train and not is_legacy else {}
            classes = {
                name: data.values for name, data in columns.items() if isinstance(data, CategoricalColumn)
            }
            table = read_table(
                source,
                self.spec,
                columns=self.vector_columns,
                column_formats=formats,
                training_classes=classes,
            )
            self.vector_columns = self.vector_columns or table.vector_columns
            self._cache[split] = drop_unlabeled_rows(self.spec, table)
        return self._cache[split]

    def load_splits(self, seed: int) -> Splits:
        tables = Splits(*(self.load_table(split, seed) for split in SPLIT_NAMES))
        return split_held_out_rows(self.spec, tables, seed)

    def clear_cache(self) -> None:
        self._cache.clear()

    def restore_splits(self, seed: int, train_fingerprint: str, was_streamed: bool) -> Splits:
        """Rebuild a saved model's splits from the sources that still exist.

        If the training rows have changed, only separately sourced splits are returned, because a fraction
        of the changed rows could include rows that the model was trained on.
        """
        tables = Splits(
            *(
                self.load_table(split, seed) if self._is_available(split, was_streamed) else None
                for split in SPLIT_NAMES
            )
        )
        splits = split_held_out_rows(self.spec, tables, seed)
        is_unchanged = compute_fingerprint(splits.train) == train_fingerprint
        return splits if is_unchanged else replace(tables, train=None)

    def _is_available(self, split: str, was_streamed: bool) -> bool:
        source, directory = getattr(self.spec.data, split), self.spec.source.base_directory
        if split == "train" and self.user_data is not None:
            return not was_streamed
        is_deleted = isinstance(source, FileSource) and not source.resolve_path(directory).exists()
        return not is_deleted and not (was_streamed and split == "train")


def split_held_out_rows(spec: Spec, sources: Splits, seed: int, total_row_count: int | None = None) -> Splits:
    """Move the test and validation fractions out of `sources.train`, which may be one chunk of a file."""
    train, held_out = sources.train, {"test": sources.test, "validation": sources.validation}
    if train is None:
        return sources
    row_count = len(train)
    for split, table in held_out.items():
        declared = getattr(spec.data, split)
        fraction = declared.share if isinstance(declared, HeldOutFraction) else 0.0
        if declared is None and split == "validation":
            fraction = defaults.get_validation_fraction(spec, total_row_count or row_count)
        if fraction and table is None:
            is_held_out = select_held_out_rows(spec, train, split, max(1, round(fraction * row_count)), seed)
            if is_held_out.all():
                message = f"{row_count} row(s) are too few to hold out {split} rows"
                if column := get_split_column(spec, split):
                    message = f"too few distinct values of {column.name} remain to hold out {split} rows"
                raise spec.make_error(("data", split), message, f"Add rows, or write `{split}: 0`.")
            train, held_out[split] = train[np.flatnonzero(~is_held_out)], train[np.flatnonzero(is_held_out)]
    return Splits(train, **held_out)


def select_labeled_rows(spec: Spec, table: Table) -> tuple[Table, Counter[str]]:
    """Return the rows that can be scored, and the number of other rows for each reason.

    They have a value for every output, and a weight and exposures above 0. A row of zero exposure is
    predicted to be 0 whatever the parameters are, and its deviance is 0 or infinite.
    """
    dropped_counts: Counter[str] = Counter()

    def drop_rows(rows: Table, is_dropped: NDArray[np.bool_], reason: str) -> Table:
        if not is_dropped.any():
            return rows
        dropped_counts[reason] += int(is_dropped.sum())
        return rows[np.flatnonzero(~is_dropped)]

    for name in spec.outputs:
        column = table.column_data[name]
        is_unlabeled = column.codes < 0 if isinstance(column, CategoricalColumn) else np.isnan(column).any(1)
        table = drop_rows(table, is_unlabeled, MISSING_TARGET)
    if (weights := get_sample_weights(spec, table)) is not None:
        table = drop_rows(table, weights == 0, "a weight of zero")
    if exposures := list(get_exposures(spec, table).values()):
        table = drop_rows(table, (np.hstack(exposures) == 0).any(axis=1), "an exposure of zero")
    validate_log_link_targets(spec, table)
    return table, dropped_counts


def drop_unlabeled_rows(spec: Spec, table: Table) -> Table:
    """Return the rows that can be scored, and log how many others were dropped."""
    labeled, dropped_counts = select_labeled_rows(spec, table)
    report_dropped_rows(spec, table.source, len(labeled), dropped_counts)
    return labeled


def report_dropped_rows(spec: Spec, source: str, labeled_count: int, dropped_counts: Counter[str]) -> None:
    """Raise if `labeled_count` is 0, and otherwise log each of `dropped_counts`."""
    if not labeled_count:
        message = f"no row has a value for {' and '.join(spec.outputs)}"
        if dropped_counts.keys() - {MISSING_TARGET}:
            message = f"every row has {' or '.join(dropped_counts)}"
        raise NnspecError(message, "Provide a table with labeled rows.", Location(source))
    for reason, count in dropped_counts.items():
        log.warning("%s: %d row(s) with %s were dropped", source, count, reason)
