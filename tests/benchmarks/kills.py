"""A training run that is killed and resumed at 20 random times must produce the uninterrupted run's model."""

import json
import random
import subprocess
import tempfile
import time
from pathlib import Path

from nnspec.model.serialization import read_arrays
from tests.benchmarks.harness import NNSPEC, print_table, run_process

KILL_COUNT = 20
SPEC = {
    "inputs": {"x": {"type": "vector", "size": 2}},
    "hidden": [256, "dropout", 256],
    "outputs": {"y": "binary"},
    "data": {"train": {"generate": "spirals", "rows": 5000}},
    "training": {"epochs": 1000, "batch_size": 128, "early_stopping": {"patience": 1000}},
}


def read_chunk_count(checkpoint_path):
    """Return the number of completed chunks. A corrupt checkpoint raises."""
    return read_arrays(checkpoint_path, "checkpoint")[1]["chunks"] if checkpoint_path.exists() else 0


def main():
    with tempfile.TemporaryDirectory() as directory:
        spec_path = Path(directory, "spec.json")
        resumed_path = Path(directory, "resumed.safetensors")
        reference_path = Path(directory, "reference.safetensors")
        checkpoint_path = resumed_path.with_name(f"{resumed_path.name}.checkpoint")
        spec_path.write_text(json.dumps(SPEC))
        run_process([*NNSPEC, "train", spec_path, "-o", reference_path])
        # Checkpoint after every chunk, so that some kills interrupt a write.
        command = [*NNSPEC, "train", spec_path, "-o", resumed_path, "--resume", "--checkpoint-every", "0"]
        rng, chunk_counts = random.Random(0), [0]
        for _ in range(KILL_COUNT):
            with subprocess.Popen(command, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as process:
                time.sleep(rng.uniform(0.5, 1.6))
                assert process.poll() is None, "training exited before it was killed"
                process.kill()
            chunk_counts.append(read_chunk_count(checkpoint_path))
        run_process(command)
        is_identical = resumed_path.read_bytes() == reference_path.read_bytes()
    assert chunk_counts == sorted(chunk_counts)
    assert is_identical
    header = ("Kills", "Of which after a newer checkpoint", "Model file equals the uninterrupted run's")
    print_table(header, [(KILL_COUNT, len(set(chunk_counts)) - 1, "yes" if is_identical else "no")])


if __name__ == "__main__":
    main()
