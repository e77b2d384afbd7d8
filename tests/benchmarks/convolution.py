"""The same CNNs, epochs and augmentation in nnspec and in channels-last PyTorch, as whole processes.

`python -m tests.benchmarks.convolution [EPOCHS]` overrides the number of epochs. `TORCH_PYTHON` names the
interpreter that has PyTorch, if it is not this one.
"""

import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path

import nnspec
from nnspec.spec.shapes import get_image_shapes
from tests.benchmarks.harness import (
    NNSPEC,
    ROOT,
    compile_bytecode,
    get_data_directory,
    print_table,
    run_process,
)

PEER = [os.environ.get("TORCH_PYTHON", sys.executable), "-m", "tests.benchmarks.peers.with_torch_convolution"]


def compare_training(spec_path, data_directory, output_directory):
    """Return the epochs, then each program's seconds and test accuracy, then PyTorch's time over nnspec's."""
    model_path = output_directory / f"{spec_path.stem}.safetensors"
    overrides = [f"--set=training.epochs={epochs}" for epochs in sys.argv[1:]]
    command = [*NNSPEC, "train", spec_path, "--data-dir", data_directory, "-o", model_path, *overrides]
    ours = run_process(command, NNSPEC_CACHE="off")
    model = nnspec.load_model(model_path)
    document, config = model.spec.source.document, model.record.config
    job = {
        "hidden": document["hidden"],
        "shape": next(iter(get_image_shapes(model.spec).values())),
        "data": {split: str(data_directory / document["data"][split]) for split in ("train", "test")},
        "training": config.model_dump() | {"augmentation": document["training"]["augmentation"]},
        "model_path": str(model_path.with_suffix(".pt")),
    }
    peer = run_process([*PEER, json.dumps(job)])
    (scores,) = model.record.scores["test"].outputs.values()
    return [
        config.epochs,
        f"{ours.seconds:.1f}",
        f"{scores.metrics['accuracy']:.2%}",
        f"{peer.seconds:.1f}",
        f"{float(peer.stdout):.2%}",
        f"{peer.seconds / ours.seconds:.2f}",
    ]


def main():
    compile_bytecode()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        with tarfile.open(get_data_directory() / "vehicles.tar.gz") as archive:
            archive.extractall(directory, filter="data")
        run_process([*NNSPEC, "init", directory / "vehicles", "-o", directory / "vehicles.yaml"])
        jobs = {
            "MNIST, LeNet": (ROOT / "specs" / "digits_lenet.yaml", get_data_directory() / "splits"),
            "Vehicles, from `init`": (directory / "vehicles.yaml", directory),
        }
        rows = [[title, *compare_training(*paths, directory)] for title, paths in jobs.items()]
    print_table(["Network", "Epochs", "nnspec, s", "Accuracy", "PyTorch, s", "Accuracy", "Speed-up"], rows)


if __name__ == "__main__":
    main()
