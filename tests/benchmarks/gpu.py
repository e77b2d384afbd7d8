"""Everything that needs a GPU: the tests, the textbook's verdicts, resuming, training and the verifier.

`python -m tests.benchmarks.gpu [tests] [verdicts] [resume] [training] [vnncomp]`, with the `cuda` extra and a
CUDA build of PyTorch.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict, replace
from itertools import pairwise
from pathlib import Path
from statistics import geometric_mean

import jax
import numpy as np
import polars as pl

import nnspec
from tests.benchmarks.harness import (
    NNSPEC,
    ROOT,
    compile_bytecode,
    measure_min_seconds,
    print_table,
    run_process,
)
from tests.benchmarks.training import Job, create_jobs, write_spec

LONG_TABLE_SHAPE = (2_000_000, 32)
PEAK_MATRIX_SIZE = 8192


def run_tests(directory):
    subprocess.run([sys.executable, "-m", "pytest", "-q", "-n", "auto"], cwd=ROOT, check=True)


def compare_verdicts(directory):
    command, verdicts = [*NNSPEC, "check", ROOT / "specs" / "textbook", "--json"], []
    for platforms in ("cpu", "cuda"):
        results = json.loads(run_process(command, JAX_PLATFORMS=platforms).stdout)["claims"]
        verdicts.append([(result["spec"], result["name"], result["verdict"]) for result in results])
    assert verdicts[0] == verdicts[1], set(verdicts[0]) ^ set(verdicts[1])
    print(f"All {len(verdicts[0])} textbook verdicts equal the CPU's.\n")


def compare_resumed_run(directory):
    spec = nnspec.load_spec(write_spec(create_jobs(directory)[2], directory), {"training.device": "gpu"})
    checkpoint = directory / "checkpoint"
    stop = [lambda result: result.epoch > spec.training.epochs // 2]
    nnspec.train(spec, callbacks=stop, checkpoint=checkpoint, checkpoint_seconds=0)
    assert checkpoint.exists()
    resumed, unbroken = nnspec.train(spec, checkpoint=checkpoint, resume=True), nnspec.train(spec)
    for name, array in unbroken.params.items():
        np.testing.assert_array_equal(resumed.params[name], array, name)
    print("A resumed run has the weights of an unbroken one.\n")


def create_large_jobs(mnist_job, directory):
    rng, path = np.random.default_rng(0), directory / "long.parquet"
    x = rng.standard_normal(LONG_TABLE_SHAPE, np.float32)
    labels = (np.tanh(x @ rng.normal(size=(x.shape[1], 16))) @ rng.normal(size=(16, 4))).argmax(axis=1)
    pl.DataFrame(x).with_columns(label=labels).write_parquet(path)
    return [
        replace(mnist_job, name="mnist 784-4096-4096-10", hidden_widths=[4096, 4096], epoch_count=20),
        Job("2 million rows, 3 x 512", str(path), "label", [512] * 3, 4096, 10, mnist_job.model_path),
    ]


def measure_peak_flops(precision):
    matrix = jax.random.normal(jax.random.key(0), (PEAK_MATRIX_SIZE,) * 2)
    matrix = matrix.astype("bfloat16") if precision == "bfloat16" else matrix
    multiply = jax.jit(
        lambda x: jax.numpy.matmul(x, x, precision="high" if precision == "tf32" else "highest")
    )
    return 2 * PEAK_MATRIX_SIZE**3 / measure_min_seconds(lambda: multiply(matrix).block_until_ready())


def measure_job(job, directory):
    """Return the table row of the second, warm run of each tool, and nnspec's speedup."""
    model_path = directory / "model.safetensors"
    command = [*NNSPEC, "train", write_spec(job, directory), "-o", model_path]
    peer_command = [sys.executable, "-m", "tests.benchmarks.peers.with_torch_cuda", json.dumps(asdict(job))]
    cold, warm = (run_process(command, NNSPEC_CACHE=directory / "cache") for _ in range(2))
    peer = min(run_process(peer_command) for _ in range(2))
    model = nnspec.load_model(model_path)
    widths = [len(model.network.features), *job.hidden_widths]
    flops = 6 * sum(map(math.prod, pairwise(widths))) * model.record.row_counts["train"] * job.epoch_count
    peak_share, speedup = (
        flops / warm.seconds / measure_peak_flops(job.precision),
        peer.seconds / warm.seconds,
    )
    timings = (f"{result.seconds:.1f}" for result in (cold, warm, peer))
    losses = f"{model.record.history.loss[-1]:.3f}, {float(peer.stdout):.3f}"
    return (
        job.name,
        job.precision,
        model.record.device,
        *timings,
        f"{speedup:.2f}x",
        f"{peak_share:.0%}",
        losses,
    ), speedup


def compare_training(directory):
    jobs = create_jobs(directory)
    for precision in ("float32", "bfloat16"):
        jobs += [replace(job, precision=precision) for job in create_large_jobs(jobs[3], directory)]
    rows, speedups = zip(*(measure_job(job, directory) for job in jobs), strict=True)
    header = ("Seconds", "Precision", "Device", "Cold", "Warm", "PyTorch", "Speedup", "Of peak", "Losses")
    print_table(header, rows)
    print(f"Geometric mean: {geometric_mean(speedups):.2f}x\n")


def compare_verifier(directory):
    for device in ("cpu", "gpu"):
        print(f"With `--device {device}`:\n", flush=True)
        command = [sys.executable, "-m", "tests.benchmarks.vnncomp", "--device", device]
        subprocess.run(command, cwd=ROOT, check=True)


def main():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if jax.default_backend() != "gpu":
        sys.exit("JAX finds no GPU")
    compile_bytecode()
    checks = {
        "tests": run_tests,
        "verdicts": compare_verdicts,
        "resume": compare_resumed_run,
        "training": compare_training,
        "vnncomp": compare_verifier,
    }
    with tempfile.TemporaryDirectory() as directory:
        for name in sys.argv[1:] or checks:
            checks[name](Path(directory))


if __name__ == "__main__":
    main()
