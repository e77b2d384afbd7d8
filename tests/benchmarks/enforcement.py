"""Verdicts, test error and time with and without `enforce`, for claims that hold by construction.

`python -m tests.benchmarks.enforcement [SEED_COUNT [TABLE...]]`
"""

import logging
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

import nnspec
from tests.benchmarks.harness import NNSPEC, get_data_directory, print_table, run_process

PRICE, RICH_PROBABILITY = "median_house_value", "p(income, '>50K')"
TARGETS = {"housing": (PRICE, "rmse"), "adult": ("income", "accuracy")}
CLAIMS = {
    "housing": {
        "prices are plausible": {"always": f"0 <= {PRICE} <= 600000"},
        "rich districts are not cheap": {"always": f"{PRICE} >= 200000", "where": "median_income >= 10"},
        "poor districts are not dear": {"always": f"{PRICE} <= 450000", "where": "median_income <= 2"},
        "income never lowers the price": {"increasing": {"output": PRICE, "input": "median_income"}},
    },
    "adult": {
        "the young are not rich": {"always": "income != '>50K'", "where": "age <= 20 and capital_gain == 0"},
        "sex is ignored": {"ignores": {"output": RICH_PROBABILITY, "input": "sex"}},
        "hours never lower the odds": {"increasing": {"output": RICH_PROBABILITY, "input": "hours_per_week"}},
    },
}


def measure_training(spec, target, metric):
    """Return whether every claim is proved, the test metric, and the wall and CPU seconds of `train`."""
    start, cpu_start = time.perf_counter(), time.process_time()
    try:
        model, is_proved = nnspec.train(spec), True
    except nnspec.EnforcementError as error:
        model, is_proved = error.model, False
    seconds = time.perf_counter() - start, time.process_time() - cpu_start
    return is_proved, model.score("test").outputs[target].metrics[metric], *seconds


def measure_table(table, seed_count, directory):
    """Yield a row for the free model, and one for the model that enforces the claims on `table`."""
    (target, metric), spec_path = TARGETS[table], directory / f"{table}.yaml"
    splits = get_data_directory() / "splits"
    run_process([*NNSPEC, "init", splits / f"{table}-train.parquet", "--target", target, "-o", spec_path])
    enforced = {name: claim | {"enforce": True} for name, claim in CLAIMS[table].items()}
    for label, claims in ("free", {}), ("enforced", enforced):
        overrides = {"data.test": str(splits / f"{table}-test.parquet"), "claims": claims}
        specs = [
            nnspec.load_spec(spec_path, overrides | {"training.seed": seed}) for seed in range(seed_count)
        ]
        proofs, *columns = zip(*(measure_training(spec, target, metric) for spec in specs), strict=True)
        score, wall_seconds, cpu_seconds = map(mean, columns)
        proved = f"{sum(proofs)} of {seed_count}" if claims else ""
        yield [table, label, proved, f"{metric} {score:,.5g}", f"{wall_seconds:.1f}", f"{cpu_seconds:.1f}"]


def main(seed_count=5, *tables):
    logging.getLogger("nnspec").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as directory:
        rows = [
            row
            for table in tables or CLAIMS
            for row in measure_table(table, int(seed_count), Path(directory))
        ]
    print_table(
        ["Table", "Model", "Seeds with all proved", "Mean test metric", "Seconds", "CPU seconds"], rows
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
