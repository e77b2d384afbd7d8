"""`python -m tests.benchmarks [NAME...]` runs the named benchmarks, or all of them, each in a new process."""

import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    module_paths = Path(__file__).parent.glob("[a-z]*.py")
    all_names = sorted(path.stem for path in module_paths if "def main(" in path.read_text(encoding="utf-8"))
    failed_names = []
    for name in sys.argv[1:] or all_names:
        print(f"## {name}\n", flush=True)
        if subprocess.call([sys.executable, "-m", f"{__package__}.{name}"]):
            failed_names.append(name)
    sys.exit(f"failed: {', '.join(failed_names)}" if failed_names else 0)
