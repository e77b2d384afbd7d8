"""`init` then `train` with no edits on twelve tables: the test error over the best peer's, and the time.

The release whose checkout `NNSPEC_RELEASE` names is timed in turn with this one. `NNSPEC_PEER_PYTHON` is the
interpreter that runs the peers.
"""

import argparse
import compileall
import csv
import logging
import os
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from statistics import geometric_mean, mean, median

import nnspec
from tests.benchmarks.harness import ROOT, get_data_directory, print_table, run_process

# With `-P` the working directory is not on the module path, so `PYTHONPATH` selects the checkout.
NNSPEC = [sys.executable, "-P", "-m", "nnspec"]
REGRESSION_TABLES = ("diamonds", "ames", "deliveries", "cpu_act", "pol", "kin8nm")
PEERS = ("catboost", "realmlp")
PEER_PROGRAM = Path(__file__).with_name("peers") / "table_models.py"


def get_table_path(table, split):
    return get_data_directory() / "tables" / f"{table}-{split}.parquet"


def read_best_peer_errors():
    with (get_data_directory() / "tables" / "peers.csv").open() as file:
        return {row.pop("table"): min(map(float, row.values())) for row in csv.DictReader(file)}


def run_checkouts(table, checkouts, seed_count, directory):
    """Return each seed's test error, and each checkout's seconds of `train`. Seed 0 has an empty cache."""
    errors, seconds = [], defaultdict(list)
    for seed in range(seed_count):
        for name, checkout in checkouts.items():
            spec_path, model_path = (directory / f"{table}-{name}.{end}" for end in ("yaml", "safetensors"))
            variables = {"PYTHONPATH": checkout, "NNSPEC_CACHE": directory / f"{table}-{name}"}
            if seed == 0:
                arguments = ["init", get_table_path(table, "train"), "--target", "target", "-o", spec_path]
                run_process([*NNSPEC, *arguments], **variables)
            arguments = ["train", spec_path, "-o", model_path, "--set", f"training.seed={seed}"]
            seconds[name].append(run_process([*NNSPEC, *arguments], **variables).seconds)
            if name == "nnspec":
                errors.append(compute_test_error(table, model_path))
    return errors, seconds


def compute_test_error(table, model_path):
    (output,) = nnspec.load_model(model_path).evaluate(get_table_path(table, "test")).outputs.values()
    return output.metrics["rmse" if table in REGRESSION_TABLES else "log_loss"]


def time_peer(table, peer):
    task = "regression" if table in REGRESSION_TABLES else "classification"
    interpreter = os.environ.get("NNSPEC_PEER_PYTHON", sys.executable)
    return run_process([interpreter, PEER_PROGRAM, peer, task, get_table_path(table, "train")]).seconds


def format_seconds(seconds):
    """Format one column for each program, then this checkout's time over the release's."""
    cells = [f"{value:.1f}" for value in seconds.values()]
    if "release" in seconds:
        cells += [f"{seconds[f'nnspec{end}'] / seconds[f'release{end}']:.2f}" for end in ("", ", cold")]
    return cells


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help="by default, all in peers.csv")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=[], help="the peers to time")
    return parser.parse_args()


def main():
    arguments, peer_errors, checkouts = parse_arguments(), read_best_peer_errors(), {"nnspec": ROOT}
    if "NNSPEC_RELEASE" in os.environ:
        checkouts["release"] = Path(os.environ["NNSPEC_RELEASE"]).resolve()
    for checkout in checkouts.values():
        compileall.compile_dir(checkout / "nnspec", quiet=1)
    logging.getLogger("nnspec").setLevel(logging.ERROR)
    rows, ratios, total_seconds = [], [], Counter()
    with tempfile.TemporaryDirectory() as directory:
        for table in arguments.tables or peer_errors:
            errors, seconds_by_seed = run_checkouts(table, checkouts, arguments.seeds, Path(directory))
            seconds = {}
            for name, values in seconds_by_seed.items():
                seconds |= {name: median(values), f"{name}, cold": values[0]}
            seconds |= {peer: time_peer(table, peer) for peer in arguments.peers}
            total_seconds.update(seconds)
            ratios.append(mean(errors) / peer_errors[table])
            rows.append((table, f"{mean(errors):.5g}", f"{ratios[-1]:.3f}", *format_seconds(seconds)))
            print(*rows[-1], file=sys.stderr, flush=True)
    rows.append(
        ("geometric mean, total", "", f"{geometric_mean(ratios):.3f}", *format_seconds(total_seconds))
    )
    header = ["Table", "Test error", "Over best peer", *(f"Seconds: {name}" for name in total_seconds)]
    print_table(header + ["Over release", "Over release, cold"] * ("release" in checkouts), rows)
    for peer in arguments.peers:
        print(f"Total time over {peer}'s: {total_seconds['nnspec'] / total_seconds[peer]:.3f}")


if __name__ == "__main__":
    main()
