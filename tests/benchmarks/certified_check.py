"""The time of a `robust` check on all 10,000 MNIST test rows, for networks trained on interval bounds."""

import json
import tempfile
from pathlib import Path

from tests.benchmarks.harness import NNSPEC, compile_bytecode, get_data_directory, print_table, run_process

EPOCHS = 10
CONVOLUTIONS = [{"type": "conv2d", "filters": count, "kernel_size": 4, "stride": 2} for count in (16, 32)]
NETWORKS = {"784-512-256-10": [512, 256], "two convolutions and 100 units": [*CONVOLUTIONS, 100]}


def build_spec(hidden):
    directory = get_data_directory() / "splits"
    return {
        "inputs": {
            "pixels": {"type": "vector", "columns": "pixel*", "range": [0, 255], "shape": [28, 28, 1]}
        },
        "hidden": hidden,
        "outputs": {"digit": "category"},
        "data": {split: str(directory / f"mnist-{split}.parquet") for split in ("train", "test")},
        "training": {"epochs": EPOCHS},
        "claims": {"stable": {"robust": {"output": "digit", "radius": 25.5}, "share": 0.5, "enforce": True}},
    }


def main():
    compile_bytecode()
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        spec_path, model_path = Path(directory, "mnist.json"), Path(directory, "mnist.safetensors")
        for name, hidden in NETWORKS.items():
            spec_path.write_text(json.dumps(build_spec(hidden)))
            run_process([*NNSPEC, "train", spec_path, "-o", model_path])
            result = run_process([*NNSPEC, "check", model_path, "--json"], allowed_statuses=(0, 1))
            (claim,) = json.loads(result.stdout)["claims"]
            rows.append([name, *claim["rows"].values(), claim["correct_and_proved"], f"{result.seconds:.1f}"])
    print_table(["Network", "Proved", "Refuted", "Open", "Correct and proved", "Seconds"], rows)


if __name__ == "__main__":
    main()
