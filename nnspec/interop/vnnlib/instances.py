"""Verifies a VNN-COMP list of instances, with one worker process on each core."""

import ast
import csv
import os
import time
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

from nnspec.errors import Location, NnspecError
from nnspec.interop.onnx.compression import read_text
from nnspec.interop.vnnlib.worker import Worker

ROW_FORMAT = "NET.onnx,PROP.vnnlib,SECONDS"


class Instance(NamedTuple):
    """One line of the list. Its paths are relative to the list's directory."""

    onnx: str
    vnnlib: str
    timeout: float


class InstanceResult(NamedTuple):
    instance: Instance
    result: str
    seconds: float
    error: NnspecError | None = None


def read_instances(path: Path, timeout: float | None, default_timeout: float) -> list[Instance]:
    """Read lines of `onnx,vnnlib[,timeout]` under an optional header. `timeout` overrides each line's."""
    instances: list[Instance] = []
    text = read_text(path)
    rows = csv.reader(text.splitlines(), delimiter=max(",;\t", key=text.count))
    for line, row in enumerate(rows, 1):
        fields = [field.strip() for field in row if field.strip()]
        is_header = not instances and not any("." in field for field in fields[:2])
        if not fields or is_header:
            continue
        try:
            onnx_path, vnnlib_path, *remaining = fields
            line_timeout = remaining[0] if remaining else default_timeout
            seconds = float(timeout or line_timeout)
        except ValueError:
            seconds = 0
        if not seconds > 0:
            message = f"expected {ROW_FORMAT} with SECONDS above 0, got {','.join(row)[:200]!r}"
            raise NnspecError(message, "Correct the line.", Location(str(path), line))
        instances.append(Instance(onnx_path, vnnlib_path, seconds))
    if not instances:
        raise NnspecError("the file lists no instance", f"Write {ROW_FORMAT}.", Location(str(path)))
    return instances


def verify_instances(instances: list[Instance], directory: Path, platform: str) -> Generator[InstanceResult]:
    """Yield the results in order. An invalid instance has the result `error`, and the others still run."""
    workers = [Worker(platform) for _ in range(min(os.process_cpu_count() or 1, len(instances)))]
    idle_workers: SimpleQueue[Worker] = SimpleQueue()
    for worker in workers:
        idle_workers.put(worker)
    pool = ThreadPoolExecutor(len(workers))
    try:
        yield from pool.map(partial(_run_instance, directory, idle_workers), instances)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.kill()
        pool.shutdown()
        for worker in workers:
            worker.close()


def _run_instance(directory: Path, idle_workers: SimpleQueue[Worker], instance: Instance) -> InstanceResult:
    worker = idle_workers.get()
    worker.wait_until_ready()
    start = time.monotonic()
    try:
        onnx_paths = _resolve_networks(instance.onnx, directory)
        result = worker.verify_property(onnx_paths, directory / instance.vnnlib, instance.timeout).result
    except NnspecError as error:
        return InstanceResult(instance, "error", time.monotonic() - start, error)
    finally:
        idle_workers.put(worker)
    return InstanceResult(instance, result, time.monotonic() - start)


def _resolve_networks(field: str, directory: Path) -> Path | dict[str, Path]:
    """Read a path, or VNN-COMP's list for several networks: `[('f', 'f.onnx'), ('g', 'g.onnx')]`."""
    if not field.startswith("[("):
        return directory / field
    try:
        return {name: directory / path for name, path in ast.literal_eval(field)}
    except SyntaxError, TypeError, ValueError:
        raise NnspecError(f"expected [('NAME', 'NET.onnx'), ...], got {field[:200]!r}") from None
