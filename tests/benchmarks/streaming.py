"""Training on a Parquet file that is three times the size of a memory limit."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import nnspec
from tests.benchmarks.harness import NNSPEC, compile_bytecode, print_table, run_process

MAX_MEGABYTES = 800
COLUMN_COUNT, ROW_GROUP_SIZE = 40, 125_000


def write_table(path, megabytes):
    rng = np.random.default_rng(0)

    def make_row_group():
        x = rng.standard_normal((COLUMN_COUNT, ROW_GROUP_SIZE))
        columns = {f"x{index}": column for index, column in enumerate(x)}
        return pa.table(columns | {"y": x[0] * x[1] + x[2] > 0})

    with pq.ParquetWriter(path, make_row_group().schema, use_dictionary=False) as writer:
        while path.stat().st_size < megabytes * 1e6:
            writer.write_table(make_row_group())


def main():
    compile_bytecode()
    with tempfile.TemporaryDirectory() as directory:
        table_path, spec_path = Path(directory, "large.parquet"), Path(directory, "large.json")
        write_table(table_path, 3 * MAX_MEGABYTES)
        spec = {
            "inputs": {"x": {"type": "vector", "size": COLUMN_COUNT}},
            "hidden": [64],
            "outputs": {"y": "binary"},
            "data": {"train": table_path.name},
            "training": {"epochs": 2},
        }
        spec_path.write_text(json.dumps(spec))
        result = run_process([*NNSPEC, "train", spec_path])
        record = nnspec.load_model(spec_path.with_suffix(".safetensors")).record
        accuracy = record.scores["validation"].outputs["y"].metrics["accuracy"]
        row = (
            f"{table_path.stat().st_size / 1e6:,.0f}",
            f"{record.row_counts['train']:,}",
            f"{result.peak_megabytes:,.0f}",
            f"{result.seconds:.1f}",
            f"{accuracy:.3f}",
        )
    print_table(("File, MB", "Rows", "Peak memory, MB", "Seconds, 2 epochs", "Validation accuracy"), [row])
    assert result.peak_megabytes < MAX_MEGABYTES


if __name__ == "__main__":
    main()
