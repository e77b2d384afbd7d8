"""Timing of calls and processes, and Markdown table output, for all benchmarks."""

import compileall
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import nnspec

NNSPEC = [sys.executable, "-m", "nnspec"]
ROOT = Path(__file__).parents[2]
# If inherited, these could pin the peers' OpenBLAS to an older processor, give a cold run a compilation
# cache, or deny a warm run its bytecode cache.
EXCLUDED_VARIABLE_PREFIXES = ("OPENBLAS_", "JAX_COMPILATION_CACHE", "PYTHONDONTWRITEBYTECODE")


class ProcessResult(NamedTuple):
    seconds: float
    peak_megabytes: float
    stdout: str


def get_data_directory():
    if "NNSPEC_DATA" not in os.environ:
        sys.exit("set NNSPEC_DATA to the directory of public data sets")
    return Path(os.environ["NNSPEC_DATA"]).resolve()


def compile_bytecode():
    """Byte-compile the package, as `pip install` does."""
    compileall.compile_dir(Path(nnspec.__file__).parent, quiet=1)


def run_process(command, allowed_statuses=(0,), **variables):
    """Run `command` with additional environment `variables`, and measure its wall time and peak memory."""
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(EXCLUDED_VARIABLE_PREFIXES)
    }
    environment |= {name: str(value) for name, value in variables.items()}
    with (
        tempfile.TemporaryFile("w+") as stdout,
        tempfile.TemporaryFile("w+") as stderr,
        tempfile.NamedTemporaryFile("r") as measurements,
    ):
        wrapper = [sys.executable, "-S", Path(__file__).with_name("measure_process.py"), measurements.name]
        arguments = list(map(str, [*wrapper, *command]))
        status = subprocess.call(arguments, stdout=stdout, stderr=stderr, env=environment, cwd=ROOT)
        stdout.seek(0)
        stderr.seek(0)
        if status not in allowed_statuses:
            raise RuntimeError(f"{command} exited with status {status}:\n{stderr.read()[-2000:]}")
        return ProcessResult(*map(float, measurements.read().split()), stdout.read())


def measure_min_seconds(function, repeat_count=5):
    durations = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return min(durations)


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |")
    print(flush=True)
