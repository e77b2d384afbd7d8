"""An out-of-core run. Rows are assigned at random to shards on disk, so a sorted file trains well."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnspec.data.core.table import Table
from nnspec.data.encoding import EncodedTable, Examples, encode_examples
from nnspec.data.preprocessing_state import PreprocessingState
from nnspec.data.streaming import ParquetStream
from nnspec.errors import Location, NnspecError
from nnspec.spec.schema.spec import Spec
from nnspec.training.batches import Shard
from nnspec.training.options import TrainingOptions
from nnspec.training.run import TrainingRun

SHARD_BYTES = 16_000_000


class StreamedRun(TrainingRun):
    is_streamed = True

    def __init__(
        self,
        spec: Spec,
        stream: ParquetStream,
        preprocessing: PreprocessingState,
        options: TrainingOptions,
        shard_directory: Path,
    ) -> None:
        spec = spec.model_copy(update={"data": spec.data.model_copy(update={"stream": True})})
        if options.init is None:
            preprocessing = preprocessing.model_copy(update={"row_count": stream.row_count})
        self.stream, self.shard_directory = stream, shard_directory
        super().__init__(spec, stream.splits, stream.seed, preprocessing, options)
        self.train_fingerprint = stream.fingerprint

    def count_training_rows(self) -> int:
        return self.stream.row_count

    def iter_training_tables(self) -> Iterator[Table]:
        return self.stream.iter_training_chunks()

    def build_shards(self) -> Sequence[Shard]:
        """Encode the stream in one pass, and append this process's rows to the shard files as records."""
        assert self.splits.train is not None
        sample = encode_examples(self.spec, self.preprocessing, self.splits.train[:1])
        dtype = np.dtype([("", array.dtype, array.shape[1:]) for array in _get_arrays(sample)])
        shard_count = math.ceil(self.stream.row_count * dtype.itemsize / SHARD_BYTES)
        row_counts, rng = np.zeros(shard_count, int), np.random.default_rng(self.config.seed)
        for table in self.iter_training_tables():
            examples = encode_examples(self.spec, self.preprocessing, table)
            self.diagnostics.add_table(table, examples.inputs)
            records = np.rec.fromarrays(_get_arrays(examples), dtype)
            if self.config.shuffle:
                shard_indices = rng.integers(shard_count, size=len(records))
            else:
                shard_indices = (
                    (row_counts.sum() + np.arange(len(records))) * shard_count // self.stream.row_count
                )
            sizes = np.bincount(shard_indices, minlength=shard_count)
            records_by_shard = np.split(
                records.take(np.argsort(shard_indices, kind="stable")), np.cumsum(sizes)[:-1]
            )
            for index in np.flatnonzero(sizes).tolist():
                is_local = self.partition.is_local(row_counts[index] + np.arange(sizes[index]))
                self._append_records(index, records_by_shard[index][is_local])
            row_counts += sizes
        return [
            Shard(row_count, partial(self._load_shard, index, dtype, list(sample.targets)))
            for index, row_count in enumerate(row_counts.tolist())
            if row_count
        ]

    def _append_records(self, shard_index: int, records: NDArray[Any]) -> None:
        try:
            with (self.shard_directory / str(shard_index)).open("ab") as file:
                file.write(records.tobytes())
        except OSError as error:
            message = f"cannot write the streamed rows to this directory: {error.strerror}"
            hint = "Set TMPDIR to a directory with more free space."
            raise NnspecError(message, hint, Location(str(self.shard_directory))) from None

    def _load_shard(self, shard_index: int, dtype: np.dtype[Any], target_keys: list[str]) -> Examples:
        records = np.fromfile(self.shard_directory / str(shard_index), dtype)
        numbers, codes, *targets = (np.ascontiguousarray(records[name]) for name in dtype.names or ())
        return Examples(EncodedTable(numbers, codes, {}), dict(zip(target_keys, targets, strict=True)))


def _get_arrays(examples: Examples) -> list[NDArray[Any]]:
    return [examples.inputs.numbers, examples.inputs.codes, *examples.targets.values()]
