"""The time of `report` against `check`, on the textbook specs."""

import tempfile
from pathlib import Path

from tests.benchmarks.harness import NNSPEC, ROOT, compile_bytecode, print_table, run_process

SPEC_DIRECTORY = ROOT / "specs" / "textbook"


def measure_cold_and_warm(*arguments):
    """Return a command's formatted seconds with a cold compilation cache, then with a warm one."""
    with tempfile.TemporaryDirectory() as cache_directory:
        results = [run_process([*NNSPEC, *arguments], NNSPEC_CACHE=cache_directory) for _ in range(2)]
    return [f"{result.seconds:.1f}" for result in results]


def main():
    compile_bytecode()
    with tempfile.TemporaryDirectory() as directory:
        rows = [
            ("`check`", *measure_cold_and_warm("check", SPEC_DIRECTORY)),
            (
                "`report`",
                *measure_cold_and_warm("report", SPEC_DIRECTORY, "-o", Path(directory, "page.html")),
            ),
        ]
    print_table(["Seconds for `specs/textbook`", "Cold", "Warm"], rows)


if __name__ == "__main__":
    main()
