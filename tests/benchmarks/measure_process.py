"""`measure_process.py OUTPUT COMMAND...` writes a command's wall time and peak resident megabytes to OUTPUT.

A child's `ru_maxrss` starts at its parent's, so the command needs a parent that imports almost nothing.
"""

import os
import sys
import time

if __name__ == "__main__":
    output_path, *command = sys.argv[1:]
    start = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawnp(command[0], command, os.environ), 0)
    seconds = time.perf_counter() - start
    os.write(os.open(output_path, os.O_WRONLY), f"{seconds} {usage.ru_maxrss * 1024 / 1e6}".encode())
    sys.exit(os.waitstatus_to_exitcode(status))
