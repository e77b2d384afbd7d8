"""Time and peak memory against the row count, for `init`, `train` and `predict` as whole processes."""

import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from tests.benchmarks.harness import NNSPEC, compile_bytecode, print_table, run_process

TRAINING_ROW_COUNTS = (100_000, 1_000_000)
PREDICTION_ROW_COUNTS = (1_000_000, 10_000_000)
ROW_COUNTS = {"init": TRAINING_ROW_COUNTS, "train": TRAINING_ROW_COUNTS, "predict": PREDICTION_ROW_COUNTS}


def write_tables(directory, row_count):
    """Write an identifier, six numbers (one with missing values), two categories and a binary target."""
    rng = np.random.default_rng(row_count)
    numbers = {f"{name}_level": rng.normal(size=row_count).round(4) for name in "abcdef"}
    shop_indices = rng.integers(0, 40, row_count)
    logits = numbers["a_level"] * numbers["b_level"] + numbers["c_level"] + shop_indices % 3 - 1
    numbers["f_level"][::100] = np.nan
    frame = pl.DataFrame({"id": np.arange(row_count), **numbers}, nan_to_null=True).with_columns(
        shop=pl.Series([f"shop {index}" for index in range(40)]).gather(shop_indices),
        season=pl.Series(["spring", "summer", "autumn", "winter"]).gather(rng.integers(0, 4, row_count)),
        sold=pl.Series(["no", "yes"]).gather((logits > rng.logistic(size=row_count)).astype(int)),
    )
    frame.write_csv(directory / f"{row_count}.csv")
    frame.write_parquet(directory / f"{row_count}.parquet")


def build_command(subcommand, directory, file_format, row_count):
    table_path = directory / f"{row_count}.{file_format}"
    spec_path = directory / f"{file_format}-{row_count}.yaml"
    model_path = directory / f"{file_format}-{TRAINING_ROW_COUNTS[0]}.safetensors"
    arguments = {
        "init": [table_path, "--target", "sold", "-o", spec_path],
        "train": [spec_path],
        "predict": [model_path, table_path, "--keep", "id", "-o", directory / f"out.{file_format}"],
    }
    return [*NNSPEC, subcommand, *arguments[subcommand]]


def main():
    compile_bytecode()
    rows = []
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        for row_count in {*TRAINING_ROW_COUNTS, *PREDICTION_ROW_COUNTS}:
            write_tables(directory, row_count)
        for file_format in ("csv", "parquet"):
            for subcommand, row_counts in ROW_COUNTS.items():
                commands = [build_command(subcommand, directory, file_format, count) for count in row_counts]
                run_process(commands[0])  # Warms the compilation cache.
                small, large = map(run_process, commands)
                timings = (
                    f"{value:.1f}" for value in (small.seconds, large.seconds, large.seconds / small.seconds)
                )
                rows.append(
                    [
                        f"`{subcommand}`",
                        file_format,
                        f"{row_counts[0]:,}",
                        *timings,
                        f"{large.peak_megabytes:.0f}",
                    ]
                )
    header = ["Command", "File", "Rows", "Seconds", "At 10 times the rows", "Ratio", "Peak MB at 10 times"]
    print_table(header, rows)


if __name__ == "__main__":
    main()
