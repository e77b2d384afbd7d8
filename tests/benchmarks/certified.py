"""Certified training on MNIST at a radius of 25.5 in 255: `train` and `check`, as whole processes.

`python -m tests.benchmarks.certified [dense] [peer] [cnn]`. The peer is auto_LiRPA, which needs its own
interpreter: set `AUTO_LIRPA_PYTHON` to one that has `auto-LiRPA` and `polars`.
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from statistics import mean

from tests.benchmarks.harness import NNSPEC, compile_bytecode, get_data_directory, print_table, run_process

DENSE_LAYERS = [256, 128]
NORMALIZED_RELU = ["batch_norm", "activation"]
CNN_LAYERS = [
    {"type": "conv2d", "filters": 16, "kernel_size": 4, "stride": 2, "activation": "linear"},
    *NORMALIZED_RELU,
    {"type": "conv2d", "filters": 32, "kernel_size": 4, "stride": 2, "activation": "linear"},
    *NORMALIZED_RELU,
    {"units": 256, "activation": "linear"},
    *NORMALIZED_RELU,
]
PEER_EPOCH_COUNT = 30
HEADER = ("Accuracy", "Correct and proved", "Seconds")


def get_data_paths():
    return [str(get_data_directory() / "splits" / f"mnist-{split}.parquet") for split in ("train", "test")]


def measure_nnspec(hidden, **training):
    """Return the test accuracy, the share of test rows that are correct and proved, and the seconds taken."""
    claim = {"robust": {"output": "digit", "radius": 25.5}, "share": 0.9, "enforce": True}
    spec = {
        "inputs": {
            "pixels": {"type": "vector", "columns": "pixel*", "range": [0, 255], "shape": [28, 28, 1]}
        },
        "hidden": hidden,
        "outputs": {"digit": "category"},
        "data": dict(zip(("train", "test"), get_data_paths(), strict=True)),
        "training": training,
        "claims": {"stable": claim},
    }
    with tempfile.TemporaryDirectory() as directory:
        spec_path, cache = Path(directory, "spec.json"), {"NNSPEC_CACHE": Path(directory, "cache")}
        spec_path.write_text(json.dumps(spec))
        trained = run_process([*NNSPEC, "train", spec_path], **cache)
        command = [*NNSPEC, "check", spec_path.with_suffix(".safetensors"), "--json"]
        checked = run_process(command, allowed_statuses=(0, 1), **cache)
    (result,) = json.loads(checked.stdout)["claims"]
    return result["accuracy"], result["certified_accuracy"], trained.seconds + checked.seconds


def format_row(name, accuracy, certified_accuracy, seconds):
    return name, f"{accuracy:.2%}", f"{certified_accuracy:.2%}", f"{seconds:.0f}"


def measure_seeds(hidden, seed_count, **training):
    rows = [measure_nnspec(hidden, seed=seed, **training) for seed in range(seed_count)]
    mean_row = format_row("Mean", *map(mean, zip(*rows, strict=True)))
    print_table(("Seed", *HEADER), [*(format_row(seed, *row) for seed, row in enumerate(rows)), mean_row])


def compare_with_peer():
    """Double nnspec's epoch count until it reaches the peer's certified accuracy."""
    script = Path(__file__).parent / "peers" / "with_auto_lirpa.py"
    job = json.dumps([*get_data_paths(), DENSE_LAYERS, PEER_EPOCH_COUNT])
    peer = run_process([os.environ["AUTO_LIRPA_PYTHON"], script, job])
    accuracy, certified_accuracy = json.loads(peer.stdout.splitlines()[-1])
    rows = [format_row(f"auto_LiRPA, {PEER_EPOCH_COUNT} epochs", accuracy, certified_accuracy, peer.seconds)]
    for epoch_count in (2, 4, 8, 16, 32):
        row = measure_nnspec(DENSE_LAYERS, epochs=epoch_count)
        rows.append(format_row(f"nnspec, {epoch_count} epochs", *row))
        if row[1] >= certified_accuracy:
            break
    print_table(("Tool", *HEADER), rows)


def main():
    compile_bytecode()
    names = sys.argv[1:] or ["dense", "peer", "cnn"]
    if "dense" in names:
        measure_seeds(DENSE_LAYERS, 5)
    if "peer" in names:
        compare_with_peer()
    if "cnn" in names:
        measure_seeds(CNN_LAYERS, 1, augmentation={"shift": 1})


if __name__ == "__main__":
    main()
