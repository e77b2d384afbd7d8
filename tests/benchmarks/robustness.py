"""A `robust` claim on the first 100 MNIST test images, for the model that `init` and `train` produce."""

import json
import tempfile
from pathlib import Path

from tests.benchmarks.harness import NNSPEC, compile_bytecode, get_data_directory, print_table, run_process

RADII = (2, 4, 6)


def main():
    compile_bytecode()
    train_path, test_path = (
        get_data_directory() / "splits" / f"mnist-{split}.parquet" for split in ("train", "test")
    )
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        spec_path, model_path = Path(directory, "mnist.yaml"), Path(directory, "mnist.safetensors")
        run_process([*NNSPEC, "init", train_path, "--target", "digit", "-o", spec_path])
        run_process([*NNSPEC, "train", spec_path, "-o", model_path, "--set", f"data.test={test_path}"])
        for radius in RADII:
            claims = {"robust": {"robust": {"output": "digit", "radius": radius}, "rows": 100, "share": 0.01}}
            result = run_process(
                [*NNSPEC, "check", model_path, "--json", "--set", f"claims={json.dumps(claims)}"]
            )
            counts = json.loads(result.stdout)["claims"][0]["rows"]
            rows.append(
                [
                    f"{radius} of 255",
                    counts["proved"],
                    counts["refuted"],
                    counts["open"],
                    f"{result.seconds:.1f}",
                ]
            )
    print_table(["Radius", "Proved", "Refuted", "Open", "Seconds"], rows)


if __name__ == "__main__":
    main()
