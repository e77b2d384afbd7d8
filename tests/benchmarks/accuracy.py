"""Test error of `init` then `train` with no edits, against scikit-learn's defaults."""

import argparse
import json
import logging
import sys
import tempfile
from pathlib import Path
from statistics import mean, median, stdev
from typing import NamedTuple

import nnspec
from tests.benchmarks.harness import NNSPEC, compile_bytecode, get_data_directory, print_table, run_process

SEEDS = range(3)
# The target column and the task of each data set.
DATASETS = {
    "adult": ("income", "classification"),
    "housing": ("median_house_value", "regression"),
    "concrete": ("strength", "regression"),
    "letter": ("letter", "classification"),
    "mnist": ("digit", "classification"),
    "sms": ("label", "text"),
    "sst2": ("label", "text"),
}
TABULAR_PEERS = {"mlp": "MLP", "early_stopping": "MLP, early stopping", "boosting": "gradient boosting"}
TEXT_PEERS = {
    "early_stopping": "TF-IDF, MLP, early stopping",
    "words": "TF-IDF of words, logistic regression",
    "characters": "TF-IDF of characters, logistic regression",
}
# Gradient boosting takes minutes on 784 columns.
SKIPPED_PEERS = {("mnist", "boosting")}


class TrainingResult(NamedTuple):
    seconds: float
    error: float
    log_loss: float | None


def get_split_paths(dataset):
    return [get_data_directory() / "splits" / f"{dataset}-{split}.parquet" for split in ("train", "test")]


def run_nnspec(dataset, directory):
    """Yield one result per seed. The first run starts with an empty compilation cache."""
    train_path, test_path = get_split_paths(dataset)
    spec_path, model_path = directory / f"{dataset}.yaml", directory / "model.safetensors"
    target, _ = DATASETS[dataset]
    run_process([*NNSPEC, "init", train_path, "--target", target, "-o", spec_path])
    for seed in SEEDS:
        command = [*NNSPEC, "train", spec_path, "-o", model_path, "--set", f"training.seed={seed}"]
        seconds = run_process(command, NNSPEC_CACHE=directory / dataset).seconds
        (output,) = nnspec.load_model(model_path).evaluate(test_path).outputs.values()
        error = output.metrics.get("rmse") or 100 * (1 - output.metrics["accuracy"])
        yield TrainingResult(seconds, error, output.metrics.get("log_loss"))


def run_peer(dataset, peer):
    program = [sys.executable, "-m", "tests.benchmarks.peers.sklearn_defaults"]
    result = run_process([*program, *get_split_paths(dataset), *DATASETS[dataset], peer])
    scoring_seconds, *metrics = json.loads(result.stdout)
    return TrainingResult(result.seconds - scoring_seconds, *metrics)


def format_error(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.2f}"


def measure_dataset(dataset, directory, include_peers):
    """Yield the table rows for `dataset`: nnspec, then each peer."""
    _, task = DATASETS[dataset]
    seconds, errors, log_losses = zip(*run_nnspec(dataset, directory), strict=True)
    yield (
        f"{dataset}, {'RMSE' if task == 'regression' else '%'}",
        "nnspec",
        f"{format_error(mean(errors))} ± {format_error(stdev(errors))}",
        "" if task == "regression" else f"{mean(log_losses):.3f}",
        f"{median(seconds):.1f} (cold: {seconds[0]:.1f})",
        "",
    )
    if not include_peers:
        return
    for peer, title in (TEXT_PEERS if task == "text" else TABULAR_PEERS).items():
        if (dataset, peer) in SKIPPED_PEERS:
            continue
        result = run_peer(dataset, peer)
        log_loss = f"{result.log_loss:.3f}" if result.log_loss else ""
        speedup = result.seconds / median(seconds)
        yield "", title, format_error(result.error), log_loss, f"{result.seconds:.1f}", f"{speedup:.1f}x"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", metavar="SET", help=", ".join(DATASETS))
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    compile_bytecode()
    logging.getLogger("nnspec").setLevel(logging.ERROR)
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        for dataset in arguments.datasets or DATASETS:
            rows += measure_dataset(dataset, Path(directory), include_peers=not arguments.no_peers)
    print_table(("Set", "Model", "Test error", "Log loss", "Seconds", "Speedup of nnspec"), rows)


if __name__ == "__main__":
    main()
