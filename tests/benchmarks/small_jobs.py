"""Whole processes on small jobs, beside the release whose checkout `NNSPEC_RELEASE` names."""

import compileall
import json
import os
import sys
import tempfile
from itertools import count
from pathlib import Path

import numpy as np

from tests.benchmarks.harness import ROOT, get_data_directory, print_table, run_process

SPEC_COUNT = 200
# With `-P` the working directory is not on the module path, so `PYTHONPATH` selects the checkout.
PYTHON = [sys.executable, "-P"]
NNSPEC = [*PYTHON, "-m", "nnspec"]
XOR_RUBRIC = {
    "inputs": {"a": "binary", "b": "binary"},
    "outputs": {"y": "binary"},
    "claims": {"computes XOR": {"always": "y == (a != b)"}, "is small": {"measured": "parameters <= 13"}},
}
PENGUIN_CLAIMS = {
    "is accurate": {"measured": "accuracy > 0.9", "split": "train"},
    "is never certain": {"always": 'p(species, "Adelie") <= 1'},
}


def write_submissions(directory):
    """Write XOR networks, of which every fourth is wrong."""
    directory.mkdir()
    for index in range(SPEC_COUNT):
        scale, threshold = 1 + index % 7, 2.5 if index % 4 == 0 else 1.5
        hidden = {"weights": [[scale, scale], [1, 1]], "bias": [-scale / 2, -threshold]}
        output = {"type": "binary", "weights": [1, -1], "bias": [-0.5]}
        spec = {
            "inputs": XOR_RUBRIC["inputs"],
            "hidden": [hidden | {"activation": "step"}],
            "outputs": {"y": output | {"activation": "step"}},
        }
        (directory / f"{index}.json").write_text(json.dumps(spec))


def write_small_specs(directory):
    """Write random networks with positive weights, each with a bound and a monotonicity claim."""
    directory.mkdir()
    rng = np.random.default_rng(0)
    for index in range(SPEC_COUNT):
        unit_count = 2 + index % 5
        weights = rng.uniform(0.1, 1, (unit_count, 2)).round(2).tolist()
        spec = {
            "inputs": {name: {"type": "number", "range": [-1, 1]} for name in ("a", "b")},
            "hidden": [{"activation": ("relu", "tanh", "sigmoid")[index % 3], "weights": weights}],
            "outputs": {"y": {"type": "number", "weights": [1] * unit_count}},
            "claims": {
                "is bounded": {"always": f"y <= {2 * unit_count + 1}"},
                "rises": {"increasing": {"output": "y", "input": "a"}},
            },
        }
        (directory / f"{index}.json").write_text(json.dumps(spec))


def train_penguin_model(release, table_path, directory):
    """Train with the release, so that both versions open the same file."""
    spec_path, model_path = directory / "penguins.yaml", directory / "penguins.safetensors"
    for arguments in (
        ["init", table_path, "--target", "species", "-o", spec_path],
        ["train", spec_path, "-o", model_path, "--set", f"claims={json.dumps(PENGUIN_CLAIMS)}"],
    ):
        run_process([*NNSPEC, *arguments], PYTHONPATH=release, NNSPEC_CACHE="off")
    return model_path


def main():
    if "NNSPEC_RELEASE" not in os.environ:
        sys.exit("set NNSPEC_RELEASE to a checkout of the release to compare with")
    release = Path(os.environ["NNSPEC_RELEASE"]).resolve()
    for checkout in (release, ROOT):
        compileall.compile_dir(checkout / "nnspec", quiet=1)
    table_path, cache_indices = get_data_directory() / "as-published/penguins.csv", count()
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)

        def measure_command(command, checkouts, repeat_count, expected_status=0):
            """Return each checkout's cold time and best warm time. The checkouts take turns."""
            caches = {checkout: directory / f"cache{next(cache_indices)}" for checkout in checkouts}
            seconds = [
                [
                    run_process(command, (expected_status,), PYTHONPATH=checkout, NNSPEC_CACHE=cache).seconds
                    for checkout, cache in caches.items()
                ]
                for _ in range(1 + repeat_count)
            ]
            return {"cold": seconds[0], "warm": np.min(seconds[1:], axis=0)}

        model_path = train_penguin_model(release, table_path, directory)
        write_small_specs(directory / "specs")
        write_submissions(directory / "submissions")
        (rubric_path := directory / "rubric.json").write_text(json.dumps(XOR_RUBRIC))
        textbook = ROOT / "specs/textbook"
        gates, script = (
            textbook / "2_gates/g4_xnor.yaml",
            "import nnspec, sys; assert nnspec.check(sys.argv[1])",
        )
        pytest = [*PYTHON, "-m", "pytest", "-c", os.devnull, "--rootdir", directory]
        jobs = {
            "`check` the textbook": ([*NNSPEC, "check", textbook], 2),
            "`predict` 344 rows": ([*NNSPEC, "predict", model_path, table_path], 7),
            "`check` a saved model": ([*NNSPEC, "check", model_path], 7),
            f"`check` {SPEC_COUNT} specs": ([*NNSPEC, "check", directory / "specs"], 1),
            "pytest on one spec": ([*pytest, gates], 3),
            "`nnspec.check` on one spec": ([*PYTHON, "-c", script, gates], 3),
        }
        rows = [
            (name, cache, f"{before:.2f}", f"{after:.2f}", f"{before / after:.1f}x")
            for name, (command, repeat_count) in jobs.items()
            for cache, (before, after) in measure_command(command, (release, ROOT), repeat_count).items()
        ]
        grading = [*NNSPEC, "check", directory / "submissions", "--claims", rubric_path]
        rows += [
            (f"Grade {SPEC_COUNT} submissions", cache, "", f"{seconds:.2f}", "")
            for cache, (seconds,) in measure_command(grading, (ROOT,), 1, expected_status=1).items()
        ]
    print_table(("Seconds", "Cache", "Release", "Now", "Speedup"), rows)


if __name__ == "__main__":
    main()
