"""ACAS Xu: all 186 instances in one process, then a sample against Marabou, with one process per instance."""

import csv
import shutil
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.harness import NNSPEC, compile_bytecode, get_data_directory, print_table, run_process

SAMPLE_STRIDE = 12
TIMEOUT_SECONDS = 15


def parse_verdict(output):
    return next((word for word in output.lower().split() if word in ("sat", "unsat")), None)


def summarize_verdicts(outputs, expected_verdicts):
    """Return the table cells that count the solved instances and the incorrect verdicts."""
    pairs = zip(map(parse_verdict, outputs), expected_verdicts, strict=True)
    is_correct = [actual == expected for actual, expected in pairs if actual]
    return f"{len(is_correct)} of {len(expected_verdicts)}", is_correct.count(False)


def main():
    compile_bytecode()
    directory = get_data_directory() / "acasxu"
    instances = list(csv.DictReader((directory / "expected.csv").read_text().splitlines()))
    expected = {(instance["onnx"], instance["vnnlib"]): instance["expected"] for instance in instances}
    rows = []
    with tempfile.TemporaryDirectory() as cache_directory:
        for cache_state in ("cold", "warm"):
            command = [*NNSPEC, "verify", "--instances", directory / "instances.csv"]
            result = run_process(command, XDG_CACHE_HOME=cache_directory)
            networks, properties, verdicts, seconds, *_ = zip(
                *csv.reader(result.stdout.splitlines()), strict=True
            )
            counts = summarize_verdicts(
                verdicts, [expected[key] for key in zip(networks, properties, strict=True)]
            )
            max_seconds = max(map(float, seconds))
            rows.append(
                [f"all, nnspec, {cache_state} cache", *counts, f"{result.seconds:.1f}", f"{max_seconds:.1f}"]
            )
        tools = {"nnspec": ([*NNSPEC, "verify"], [])}
        if marabou := shutil.which("Marabou", path=Path(sys.executable).parent):
            tools["Marabou"] = ([marabou], ["--verbosity", 0])
        sample = instances[::SAMPLE_STRIDE]
        for name, (program, options) in tools.items():
            results = []
            for instance in sample:
                paths = directory / instance["onnx"], directory / instance["vnnlib"]
                command = [*program, *paths, "--timeout", TIMEOUT_SECONDS, *options]
                results.append(run_process(command, XDG_CACHE_HOME=cache_directory))
            seconds, _, outputs = zip(*results, strict=True)
            counts = summarize_verdicts(outputs, [instance["expected"] for instance in sample])
            rows.append([f"sample, {name}", *counts, f"{sum(seconds):.1f}", f"{max(seconds):.1f}"])
    print_table(["Instances and tool", "Solved", "Incorrect", "Seconds", "Slowest"], rows)


if __name__ == "__main__":
    main()
