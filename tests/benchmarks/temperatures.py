"""Daily temperatures in Melbourne: `init` and `train` on eight years, and the RMSE on the next two.

Run `python -m tests.benchmarks.temperatures [SEED_COUNT]`. It reads `tables/daily-min-temperatures.csv` under
`NNSPEC_DATA`.
"""

import sys
import tempfile
from pathlib import Path

import polars as pl

import nnspec
from nnspec.cli.main import run_command
from tests.benchmarks.harness import get_data_directory

FIRST_TEST_DATE = "1989-01-01"


def compute_rmse(errors):
    return (errors**2).mean() ** 0.5


def run_benchmark(seed_count):
    table = pl.read_csv(get_data_directory() / "tables" / "daily-min-temperatures.csv")
    train, test = (
        table.filter(pl.col("Date") < FIRST_TEST_DATE),
        table.filter(pl.col("Date") >= FIRST_TEST_DATE),
    )
    baseline = compute_rmse(test["Temp"] - train["Temp"].mean())
    with tempfile.TemporaryDirectory() as directory:
        train_path, spec_path = Path(directory, "train.csv"), Path(directory, "spec.yaml")
        train.write_csv(train_path)
        run_command(["init", str(train_path), "--target", "Temp", "-o", str(spec_path)])
        for seed in range(seed_count):
            model = nnspec.train(nnspec.load_spec(spec_path, {"training.seed": seed}))
            rmse = compute_rmse(test["Temp"] - model.predict(test)["Temp"])
            print(f"seed {seed}: RMSE {rmse:.3f}, {rmse / baseline:.3f} of the training mean's", flush=True)


if __name__ == "__main__":
    run_benchmark(int(sys.argv[1]) if len(sys.argv) > 1 else 3)
