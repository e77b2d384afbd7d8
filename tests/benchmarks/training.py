"""Process time from a data file to a saved model, against scikit-learn, PyTorch and Keras on JAX."""

import json
import shutil
import sys
import tempfile
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import polars as pl
from sklearn.datasets import load_iris

import nnspec
from tests.benchmarks.harness import NNSPEC, compile_bytecode, get_data_directory, print_table, run_process

PEERS = {"scikit-learn": "with_sklearn", "PyTorch": "with_torch", "Keras": "with_keras"}
REPEAT_COUNT = 3
# Each peer's final loss must be within this ratio, or this difference, of nnspec's.
MAX_LOSS_RATIO, MAX_LOSS_DIFFERENCE = 1.5, 0.05


@dataclass(frozen=True)
class Job:
    name: str
    data_path: str
    target: str
    hidden_widths: list
    batch_size: int
    epoch_count: int
    model_path: str
    is_image: bool = False
    seed_count: int = 1
    precision: str = "float32"


def create_jobs(directory):
    split_directory, model_path = get_data_directory() / "splits", str(directory / "model")
    iris, iris_path = load_iris(), str(directory / "iris.parquet")
    pl.DataFrame(iris.data, ["a", "b", "c", "d"]).with_columns(kind=iris.target).write_parquet(iris_path)
    adult_path, mnist_path = (str(split_directory / f"{name}-train.parquet") for name in ("adult", "mnist"))
    return [
        Job("iris 4-8-3", iris_path, "kind", [8], 16, 2000, model_path),
        Job("adult 64-64", adult_path, "income", [64, 64], 64, 50, model_path),
        Job("mnist 784-256-10", mnist_path, "digit", [256], 128, 10, model_path, is_image=True),
        Job("mnist 784-1024-1024-10", mnist_path, "digit", [1024, 1024], 512, 3, model_path, is_image=True),
    ]


def write_spec(job, directory):
    frame = pl.read_parquet(job.data_path)
    class_count = frame.drop_in_place(job.target).n_unique()
    if job.is_image:
        inputs = {"pixels": {"type": "vector", "columns": "pixel*", "range": [0, 255]}}
    else:
        inputs = {
            name: {"type": "number", "bins": 0} if dtype.is_numeric() else "category"
            for name, dtype in frame.schema.items()
        }
    spec = {
        "inputs": inputs,
        "hidden": job.hidden_widths,
        "outputs": {job.target: "binary" if class_count == 2 else "category"},
        "data": {"train": job.data_path, "validation": 0},
        "training": {
            "optimizer": "adam",
            "learning_rate": 1e-3,
            "schedule": "constant",
            "batch_size": job.batch_size,
            "epochs": job.epoch_count,
            "precision": job.precision,
        },
    }
    spec_path = directory / "spec.json"
    spec_path.write_text(json.dumps(spec))
    return spec_path


def run_peer(peer, job, cache_directory):
    command = [sys.executable, "-m", f"tests.benchmarks.peers.{PEERS[peer]}", json.dumps(asdict(job))]
    return run_process(command, KERAS_BACKEND="jax", **get_jax_cache_variables(cache_directory))


def get_jax_cache_variables(directory):
    return {"JAX_COMPILATION_CACHE_DIR": directory, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0}


def measure_job(job, directory):
    """Return each tool's fastest run, cold run and final loss.

    A tool is rerun only while it is faster than 1.3 times the fastest peer, but Keras always gets a warm run.
    """
    cache_directory, model_path = directory / "cache", directory / "model.safetensors"
    shutil.rmtree(cache_directory, ignore_errors=True)
    command = [*NNSPEC, "train", write_spec(job, directory), "-o", model_path]
    runners = {"nnspec": partial(run_process, command, NNSPEC_CACHE=cache_directory)}
    runners |= {peer: partial(run_peer, peer, job, cache_directory / "peers") for peer in PEERS}
    results = {tool: [run_tool()] for tool, run_tool in runners.items()}
    for repeat_index in range(REPEAT_COUNT):
        min_peer_seconds = min(result.seconds for peer in PEERS for result in results[peer])
        for tool, run_tool in runners.items():
            if min(results[tool]).seconds < 1.3 * min_peer_seconds or (tool == "Keras" and repeat_index == 0):
                results[tool].append(run_tool())
    losses = {"nnspec": nnspec.load_model(model_path).record.history.loss[-1]}
    losses |= {peer: float(results[peer][0].stdout) for peer in PEERS}
    for peer in PEERS:
        lower, upper = sorted((losses[peer], losses["nnspec"]))
        max_loss = max(lower * MAX_LOSS_RATIO, lower + MAX_LOSS_DIFFERENCE)
        assert upper < max_loss, f"{job.name}: the final losses of nnspec and {peer} differ: {losses}"
    warm = {tool: min(tool_results) for tool, tool_results in results.items()}
    # Only the tools that use JAX have a compilation cache.
    cold = warm | {tool: results[tool][0] for tool in ("nnspec", "Keras")}
    return warm, cold, losses


def compute_speedup(results):
    return min(results[peer].seconds for peer in PEERS) / results["nnspec"].seconds


def measure_single_runs(jobs, directory):
    tools = ["nnspec", *PEERS]
    time_rows, loss_rows, memory_rows, warm_speedups = [], [], [], []
    for job in jobs:
        warm, cold, losses = measure_job(job, directory)
        for cache_state, results in (("warm", warm), ("cold", cold)):
            timings = (f"{results[tool].seconds:.2f}" for tool in tools)
            time_rows.append((job.name, cache_state, *timings, f"{compute_speedup(results):.2f}x"))
        warm_speedups.append(compute_speedup(warm))
        loss_rows.append((job.name, *(f"{losses[tool]:.3f}" for tool in tools)))
        memory_results = (cold["nnspec"], *map(warm.get, tools))
        memory_rows.append((job.name, *(f"{result.peak_megabytes:,.0f}" for result in memory_results)))
    time_rows.append(("Geometric mean", "warm", *[""] * len(tools), f"{geometric_mean(warm_speedups):.2f}x"))
    print_table(("Seconds", "Cache", *tools, "Speedup"), time_rows)
    print_table(("Last epoch's loss", *tools), loss_rows)
    print_table(("Peak MB", "nnspec, cold", "nnspec, warm", *PEERS), memory_rows)


def measure_multiple_seeds(job, directory, seed_count=32):
    job, cache_directory = replace(job, seed_count=seed_count, epoch_count=500), directory / "seeds"
    spec_path = str(write_spec(job, directory))
    program = (
        "import nnspec\n"
        f"for model in nnspec.train_runs({spec_path!r}, {seed_count}): model.save({job.model_path!r})"
    )
    rows = []
    peer_seconds = {peer: run_peer(peer, job, cache_directory).seconds for peer in PEERS}
    for cache_state in ("cold", "warm"):
        if cache_state == "warm":
            peer_seconds["Keras"] = run_peer("Keras", job, cache_directory).seconds
        result = run_process([sys.executable, "-c", program], **get_jax_cache_variables(cache_directory))
        timings = (f"{seconds:.1f}" for seconds in (result.seconds, *peer_seconds.values()))
        speedup = min(peer_seconds.values()) / result.seconds
        rows.append((f"{job.name}, {job.epoch_count} epochs", cache_state, *timings, f"{speedup:.1f}x"))
    print_table((f"Seconds for {seed_count} seeds", "Cache", "nnspec", *PEERS, "Speedup"), rows)


def main():
    compile_bytecode()
    with tempfile.TemporaryDirectory() as directory:
        jobs = create_jobs(Path(directory))
        measure_single_runs(jobs, Path(directory))
        measure_multiple_seeds(jobs[0], Path(directory))


if __name__ == "__main__":
    main()
