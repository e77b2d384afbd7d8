"""Stream a Parquet file that exceeds memory: one pass to sample it, then one pass of chunks per epoch."""

import hashlib
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnspec.data.core.table import CategoricalColumn, Table
from nnspec.data.core.writers import PARQUET_SUFFIXES
from nnspec.data.readers.tables import concatenate_tables, read_chunks
from nnspec.data.splits import (
    DataSources,
    Splits,
    compute_fingerprint,
    report_dropped_rows,
    select_labeled_rows,
    split_held_out_rows,
)
from nnspec.spec.auxiliary_columns import get_split_column
from nnspec.spec.schema.data import FileSource, HeldOutFraction
from nnspec.spec.schema.spec import Spec

log = logging.getLogger("nnspec")

MAX_IN_MEMORY_CELLS = 50_000_000
CHUNK_CELLS = 2_000_000
MAX_SAMPLE_CELLS = 4_000_000
MAX_HELD_OUT_CELLS = 4_000_000
# A smaller chunk, such as the last of a file, contributes no held-out rows.
MIN_SPLIT_ROWS = 100


def get_streaming_path(sources: DataSources) -> Path | None:
    """Return the path of the training file if it should be streamed, else `None`."""
    spec = sources.spec
    source = spec.data.train if sources.user_data is None else sources.user_data
    if isinstance(source, FileSource):
        source = source.resolve_path(spec.source.base_directory)
    is_parquet = isinstance(source, str | Path) and Path(source).suffix.lower() in PARQUET_SUFFIXES
    is_tabular = not any(input_.type in ("text", "image") for input_ in spec.inputs.values())
    uses_minibatches = spec.training.optimizer != "lbfgs" and spec.training.batch_size != "all"
    if not (is_parquet and is_tabular and uses_minibatches):
        if spec.data.stream:
            message = "streaming takes a .parquet file, in batches, with no text or image input"
            raise spec.make_error(("data", "stream"), message, "Remove `stream`.")
        return None
    path = Path(str(source))
    if spec.data.stream is False or not spec.needs_training or not path.is_file():
        return None
    if not spec.data.stream and math.prod(_read_shape(spec, path)) <= MAX_IN_MEMORY_CELLS:
        return None
    if column := get_split_column(spec, "test") or get_split_column(spec, "validation"):
        message = f"a split by {column.name} needs all rows in memory, so the file cannot be streamed"
        hint = "Give `validation` and `test` their own files, or write `stream: false`."
        raise spec.make_error(("data", "stream"), message, hint)
    return path


def _read_shape(spec: Spec, path: Path) -> tuple[int, int]:
    """Return the row count and the number of values per row. A list column counts as its vector's width."""
    from nnspec.data.readers.parquet import read_parquet_shape

    row_count, column_count = read_parquet_shape(path)
    element_count = sum(input_.width or 1 for input_ in spec.inputs.values() if input_.type == "vector")
    return row_count, max(column_count, element_count)


class ParquetStream:
    """A training file that is read in chunks. The constructor makes one pass over it.

    Attributes:
        row_count: The number of training rows.
        fingerprint: The hash of the training rows.
        splits: The complete held-out splits, and a training sample to fit preprocessing on. The sample has
            random rows plus rows that cover every class, extreme value and column with missing values.
    """

    def __init__(self, sources: DataSources, path: Path, seed: int) -> None:
        self.path, self.seed, self._column_formats = path, seed, sources.column_formats
        self.total_row_count, column_count = _read_shape(sources.spec, path)
        self.chunk_row_count = max(1000, CHUNK_CELLS // column_count)
        cell_count = self.total_row_count * column_count or 1
        self.spec = _limit_held_out_fractions(sources.spec, MAX_HELD_OUT_CELLS / cell_count)
        # As without streaming, the training file determines the column order and formats of the other files.
        first = next(read_chunks(path, self.spec, self.chunk_row_count, self._column_formats))
        sources = replace(sources, vector_columns=first.vector_columns, column_formats=first.column_formats)
        self._external = Splits(
            None, sources.load_table("validation", seed), sources.load_table("test", seed)
        )
        self._scan_file(MAX_SAMPLE_CELLS / cell_count)

    def iter_training_chunks(self) -> Iterator[Table]:
        return (splits.train for splits, _ in self._iter_chunks() if splits.train)

    def _scan_file(self, sample_fraction: float) -> None:
        rng, tracker, digest = np.random.default_rng(self.seed), CoverageTracker(), hashlib.sha256()
        chunks: dict[str, list[Table]] = defaultdict(list)
        self.row_count, dropped_counts = 0, Counter[str]()
        for splits, chunk_dropped_counts in self._iter_chunks():
            dropped_counts += chunk_dropped_counts
            if (train := splits.train) is None:
                continue
            self.row_count += len(train)
            digest.update(compute_fingerprint(train).encode())
            is_sampled = rng.random(len(train)) < sample_fraction
            is_sampled[[0, *tracker.find_novel_rows(train)]] = True
            for split, table in replace(splits, train=train[np.flatnonzero(is_sampled)]).tables.items():
                if table is not getattr(self._external, split) or not chunks[split]:
                    chunks[split].append(table)
        report_dropped_rows(self.spec, str(self.path), self.row_count, dropped_counts)
        self.fingerprint = digest.hexdigest()
        self.splits = Splits(**{split: concatenate_tables(tables) for split, tables in chunks.items()})

    def _iter_chunks(self) -> Iterator[tuple[Splits, Counter[str]]]:
        """Yield each chunk's splits and its number of dropped rows for each reason."""
        for chunk in read_chunks(self.path, self.spec, self.chunk_row_count, self._column_formats):
            labeled, dropped_counts = select_labeled_rows(self.spec, chunk)
            splits = Splits(labeled or None)
            if len(labeled) >= MIN_SPLIT_ROWS or (labeled and len(chunk) == self.total_row_count):
                sources = replace(self._external, train=labeled)
                splits = split_held_out_rows(self.spec, sources, self.seed, self.total_row_count)
            yield splits, dropped_counts


class CoverageTracker:
    """Finds the rows with a class, an extreme value or a missing value that no earlier chunk had."""

    def __init__(self) -> None:
        self.seen_classes: dict[str, set[Any]] = defaultdict(set)
        self.maxima: dict[tuple[str, str], NDArray[Any]] = {}

    def find_novel_rows(self, table: Table) -> Iterator[int]:
        for name, column in table.column_data.items():
            if isinstance(column, CategoricalColumn):
                yield from self._find_new_classes(name, column)
            else:
                yield from self._find_new_extremes(name, column)

    def _find_new_classes(self, name: str, column: CategoricalColumn) -> Iterator[int]:
        for code, row in zip(*np.unique(column.codes, return_index=True), strict=True):
            if (value := column.values[code] if code >= 0 else None) not in self.seen_classes[name]:
                self.seen_classes[name].add(value)
                yield int(row)

    def _find_new_extremes(self, name: str, values: NDArray[Any]) -> Iterator[int]:
        """Yield for each column the rows of a new maximum, a new minimum and the first missing value."""
        is_missing = np.isnan(values)
        for kind, scores, initial_score in (
            ("maximum", np.where(is_missing, -np.inf, values), -np.inf),
            ("minimum", np.where(is_missing, -np.inf, -1.0 * values), -np.inf),
            ("missing", is_missing, 0),
        ):
            current, previous = scores.max(axis=0), self.maxima.get((name, kind), initial_score)
            yield from scores[:, current > previous].argmax(axis=0)
            self.maxima[name, kind] = np.maximum(current, previous)


def _limit_held_out_fractions(spec: Spec, max_fraction: float) -> Spec:
    """Cap each held-out fraction at `max_fraction`, because held-out rows stay in memory."""
    capped = {}
    for split, source in spec.data:
        if isinstance(source, HeldOutFraction) and source.share > max_fraction:
            capped[split] = HeldOutFraction(share=max_fraction)
            log.warning(
                "the %s share was lowered to %.2g, so that its rows fit in memory", split, max_fraction
            )
    return spec.model_copy(update={"data": spec.data.model_copy(update=capped)})
