"""Verdicts and test error with and without `monotone`, on the housing data's inferred spec."""

import logging
import tempfile
from collections import Counter
from pathlib import Path
from statistics import mean

import nnspec
from tests.benchmarks.harness import NNSPEC, get_data_directory, print_table, run_process

PRICE, INCOME = "median_house_value", "median_income"
SEEDS = range(5)
INCOME_SPECS = {"plain": "number", "monotone": {"type": "number", "monotone": {PRICE: "increasing"}}}


def main():
    logging.getLogger("nnspec").setLevel(logging.ERROR)
    split_directory = get_data_directory() / "splits"
    rows, errors = [], {}
    with tempfile.TemporaryDirectory() as directory:
        spec_path = Path(directory, "housing.yaml")
        run_process(
            [*NNSPEC, "init", split_directory / "housing-train.parquet", "--target", PRICE, "-o", spec_path]
        )
        for name, income_spec in INCOME_SPECS.items():
            overrides = {
                f"inputs.{INCOME}": income_spec,
                "data.test": str(split_directory / "housing-test.parquet"),
                "claims": {"increasing": {"increasing": {"output": PRICE, "input": INCOME}}},
            }
            models = [
                nnspec.train(nnspec.load_spec(spec_path, overrides | {"training.seed": seed}))
                for seed in SEEDS
            ]
            errors[name] = mean(model.score("test").outputs[PRICE].metrics["rmse"] for model in models)
            verdicts = Counter(nnspec.check(model)[0].verdict for model in models)
            summary = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items())
            rows.append([name, summary, f"{errors[name]:,.0f}", f"{errors[name] / errors['plain'] - 1:+.1%}"])
    print_table(["Network", f"Verdicts of {len(SEEDS)} seeds", "Mean test RMSE", "Change"], rows)


if __name__ == "__main__":
    main()
