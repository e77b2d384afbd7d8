"""Verdicts, test error and time with and without `enforce`, for claims that no constraint layer covers.

`python -m tests.benchmarks.fine_tuning [SEED_COUNT [CLAIM...]]`
"""

import logging
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import mean

import nnspec
from tests.benchmarks.harness import NNSPEC, get_data_directory, print_table, run_process

PRICE = "median_house_value"
TARGETS = {"housing": (PRICE, "rmse"), "adult": ("income", "accuracy")}
CLAIMS = {
    "sqrt floor": ("housing", {"always": f"{PRICE} >= 50000 * sqrt(median_income) - 40000"}),
    "quadratic ceiling": ("housing", {"always": f"{PRICE} <= 450000 + 5000 * median_income ** 2"}),
    "circle": (
        "housing",
        {
            "always": f"{PRICE} <= 350000",
            "where": "(longitude + 119.5) ** 2 + (latitude - 36.5) ** 2 <= 0.64",
        },
    ),
    "product": (
        "adult",
        {"always": "p(income, '>50K') <= age * hours_per_week / 1000", "where": "capital_gain == 0"},
    ),
}


def measure_training(spec, target, metric):
    """Return the verdict, the test metric and the CPU seconds of training."""
    start = time.process_time()
    try:
        model = nnspec.train(spec)
    except nnspec.EnforcementError as error:
        model = error.model
    seconds = time.process_time() - start
    return nnspec.check(model)[0].verdict, model.score("test").outputs[target].metrics[metric], seconds


def measure_claim(name, seed_count, directory):
    """Yield a table row for the free model, and one for the model that enforces the claim `name`."""
    table, claim = CLAIMS[name]
    (target, metric), spec_path = TARGETS[table], directory / f"{table}.yaml"
    train_path, test_path = (
        get_data_directory() / f"splits/{table}-{split}.parquet" for split in ("train", "test")
    )
    if not spec_path.exists():
        run_process([*NNSPEC, "init", train_path, "--target", target, "--test", test_path, "-o", spec_path])
    for enforce in (False, True):
        claims = {name: claim | {"enforce": enforce}}
        specs = (
            nnspec.load_spec(spec_path, {"claims": claims, "training.seed": seed})
            for seed in range(seed_count)
        )
        verdicts, scores, seconds = zip(
            *(measure_training(spec, target, metric) for spec in specs), strict=True
        )
        counts = ", ".join(f"{count} {verdict}" for verdict, count in Counter(verdicts).items())
        yield [name, str(enforce).lower(), counts, f"{metric} {mean(scores):,.5g}", f"{mean(seconds):.1f}"]


def main():
    logging.getLogger("nnspec").setLevel(logging.ERROR)
    seed_count, *names = sys.argv[1:] or [5]
    with tempfile.TemporaryDirectory() as directory:
        rows = [
            row for name in names or CLAIMS for row in measure_claim(name, int(seed_count), Path(directory))
        ]
    print_table(["Claim", "enforce", "Verdicts", "Mean test score", "Training CPU seconds"], rows)


if __name__ == "__main__":
    main()
