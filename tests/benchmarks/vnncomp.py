"""VNN-COMP instances, beside α,β-CROWN's published times and, optionally, Marabou run here.

`$NNSPEC_DATA/vnncomp/expected.csv` has the columns onnx, vnnlib, expected and abcrown_seconds. A benchmark is
the directory of its files. α,β-CROWN counts as solving an instance if its time is within the timeout.
"""

import argparse
import csv
import gzip
import subprocess
import tempfile
import time
from pathlib import Path

from tests.benchmarks.acasxu import parse_verdict
from tests.benchmarks.harness import NNSPEC, compile_bytecode, get_data_directory, print_table

POLL_SECONDS = 0.05


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="*", help="By default, all.")
    parser.add_argument("--timeout", type=float, default=30, help="Seconds for each instance.")
    parser.add_argument(
        "--marabou", type=Path, help="Compare this executable on each benchmark's first instance."
    )
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--details", type=Path, help="Write each instance's result and seconds to this CSV.")
    return parser.parse_args()


def measure_tree_megabytes(pid):
    """Return the resident memory of a process and its descendants, from Linux's /proc."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
        children = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")).split()
    except OSError:  # It has exited.
        return 0
    kilobytes = sum(int(line.split()[1]) for line in status.splitlines() if line.startswith("VmRSS"))
    return kilobytes * 1024 / 1e6 + sum(map(measure_tree_megabytes, children))


def run_instances(directory, instances, timeout, device):
    """Return `(result, seconds)` for each instance, and the peak of all processes' memory together."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as stdout:
        list_path = Path(scratch, "instances.csv")
        with list_path.open("w", newline="") as file:
            csv.writer(file).writerows(
                (directory / row["onnx"], directory / row["vnnlib"], timeout) for row in instances
            )
        command = [*NNSPEC, "verify", "--instances", list_path, "--device", device]
        process, peak = subprocess.Popen(command, stdout=stdout), 0
        while process.poll() is None:
            peak = max(peak, measure_tree_megabytes(process.pid))
            time.sleep(POLL_SECONDS)
        stdout.seek(0)
        return [(result, float(seconds)) for _, _, result, seconds in csv.reader(stdout)], peak


def summarize_results(instances, results, timeout):
    """Return the table cells from the number of instances to α,β-CROWN's seconds."""
    solved_count = wrong_count = error_count = peer_count = seconds_total = peer_seconds_total = 0
    for instance, (result, seconds) in zip(instances, results, strict=True):
        peer_seconds = float(instance["abcrown_seconds"] or "inf")
        is_wrong = {result, instance["expected"]} == {"sat", "unsat"}
        is_solved = result in ("sat", "unsat") and not is_wrong
        solved_count += is_solved
        wrong_count += is_wrong
        error_count += result == "error"
        peer_count += peer_seconds <= timeout
        if is_solved and peer_seconds <= timeout:
            seconds_total += seconds
            peer_seconds_total += peer_seconds
    counts = len(instances), solved_count, wrong_count, error_count, peer_count
    return *counts, f"{seconds_total:.1f}", f"{peer_seconds_total:.1f}"


def compare_with_published(directory, groups, timeout, device, details_path):
    rows, all_instances, all_results = [], [], []
    for name, instances in groups.items():
        results, peak = run_instances(directory, instances, timeout, device)
        rows.append([name, *summarize_results(instances, results, timeout), round(peak)])
        all_instances += instances
        all_results += results
    rows.append(
        ["all", *summarize_results(all_instances, all_results, timeout), max(row[-1] for row in rows)]
    )
    header = ["Benchmark", "Instances", "Solved", "Wrong", "Errors", "α,β-CROWN solved"]
    print_table([*header, "Seconds where both solve", "α,β-CROWN's", "Peak MB"], rows)
    if details_path:
        with details_path.open("w", newline="") as file:
            pairs = zip(all_instances, all_results, strict=True)
            csv.writer(file).writerows(
                [row["onnx"], row["vnnlib"], row["expected"], *result] for row, result in pairs
            )


def run_verifier(command, timeout):
    """Return the table cells for the verdict and the seconds of one whole process."""
    start = time.perf_counter()
    try:
        process = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=timeout + 2)
        verdict = "error" if process.returncode else parse_verdict(process.stdout) or "unsolved"
    except subprocess.TimeoutExpired:
        verdict = "unsolved"
    return verdict, f"{time.perf_counter() - start:.1f}"


def compare_with_marabou(directory, groups, timeout, marabou):
    rows = []
    for name, (instance, *_) in groups.items():
        with tempfile.TemporaryDirectory() as scratch:  # Marabou reads no gzipped file.
            paths = [Path(scratch, f"instance.{key}") for key in ("onnx", "vnnlib")]
            for path in paths:
                source = directory / instance[path.suffix[1:]]
                path.write_bytes(
                    gzip.decompress(source.read_bytes()) if source.suffix == ".gz" else source.read_bytes()
                )
            arguments = [*paths, "--timeout", round(timeout)]
            own_cells = run_verifier([*NNSPEC, "verify", *arguments], timeout)
            peer_cells = run_verifier([marabou, *arguments, "--verbosity", 0], timeout)
        rows.append([name, instance["expected"], *own_cells, *peer_cells])
    print_table(["First instance of", "Expected", "nnspec", "Seconds", "Marabou", "Seconds"], rows)


def main():
    arguments, directory, groups = parse_arguments(), get_data_directory() / "vnncomp", {}
    for instance in csv.DictReader((directory / "expected.csv").read_text().splitlines()):
        groups.setdefault(Path(instance["onnx"]).parts[0], []).append(instance)
    if unknown_names := set(arguments.benchmarks) - groups.keys():
        raise SystemExit(f"unknown benchmarks {sorted(unknown_names)}; choose from {list(groups)}")
    groups = {name: groups[name] for name in arguments.benchmarks or groups}
    compile_bytecode()
    if arguments.marabou:
        compare_with_marabou(directory, groups, arguments.timeout, arguments.marabou)
    else:
        compare_with_published(directory, groups, arguments.timeout, arguments.device, arguments.details)


if __name__ == "__main__":
    main()
