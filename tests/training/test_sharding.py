import json
import os
import subprocess
import sys

import jax
import numpy as np
import polars as pl
import pytest

import nnspec
from nnspec.data.splits import DataSources
from nnspec.training.batches import RowPartition
from nnspec.training.loop import get_chunk_function
from nnspec.training.run import TrainingRun
from tests.training.specs import assert_same_weights, find_free_port, make_ring_data, make_ring_spec

LAYERS = [16, "dropout", "batch_norm"]


@pytest.fixture
def spec_file(tmp_path):
    rows = make_ring_data(1001)
    rows["c"] = [f"class {index % 90}" for index in range(1001)]
    rows["count"] = np.random.default_rng(0).poisson(np.exp(rows["a"]))
    pl.DataFrame(rows).write_parquet(tmp_path / "ring.parquet")
    spec = make_ring_spec(LAYERS, {"train": "ring.parquet"}, epochs=3, learning_rate=0.003)
    spec["outputs"]["count"] = {"type": "number", "loss": "poisson"}  # Its bias is refitted on all rows.
    (tmp_path / "ring.json").write_text(json.dumps(spec))
    return tmp_path / "ring.json"


def start_training(spec_file, device_count, *options):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(device_count)}
    command = [sys.executable, "-m", "nnspec", "train", spec_file, *map(str, options)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def test_four_devices_match_one_device(spec_file):
    assert "on 4 CPU devices" in start_training(spec_file, 4).communicate(timeout=240)[0]
    assert_saved_model_matches_one_device(spec_file)


def train_in_two_processes(spec_file, *options, host="127.0.0.1"):
    """Return the output of process 0."""
    options = [*options, "--coordinator", f"{host}:{find_free_port()}", "--machines", 2, "--machine"]
    processes = [start_training(spec_file, 1, *options, index) for index in (0, 1)]
    try:
        outputs = [process.communicate(timeout=240)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    return outputs[0]


def assert_saved_model_matches_one_device(spec_file):
    assert_same_weights(
        nnspec.load_model(spec_file.with_suffix(".safetensors")), nnspec.train(spec_file), 1e-4
    )


def test_two_streaming_processes_match_one_process(spec_file):
    assert "on 2 CPU devices on 2 machines" in train_in_two_processes(spec_file, "--set", "data.stream=true")
    assert_saved_model_matches_one_device(spec_file)


def test_two_processes_match_one_process_and_skip_the_compilation_cache(spec_file, tmp_path, monkeypatch):
    monkeypatch.setenv("NNSPEC_CACHE", str(tmp_path / "cache"))
    for _ in range(2):
        output = train_in_two_processes(spec_file, host="localhost")
        assert "on 2 CPU devices on 2 machines" in output
        assert "saved" in output
        assert list((tmp_path / "cache" / "compiled").iterdir()) == []
    assert_saved_model_matches_one_device(spec_file)
    assert "nothing to resume" in train_in_two_processes(spec_file, "--resume")


@pytest.mark.parametrize(
    ("row_count", "batch_size", "process_count"), [(33, 32, 2), (1000, 48, 3), (7, 16, 4)]
)
def test_partitioned_batches_match_single_process_batches(row_count, batch_size, process_count):
    def build_indices(partition):
        return partition.build_batch_indices(row_count, batch_size, 2, np.random.default_rng(0))

    lane_count, batch_slices = np.gcd(batch_size, 240), []
    for partition in (RowPartition(lane_count, index, process_count) for index in range(process_count)):
        local_rows = np.flatnonzero(partition.is_local(np.arange(row_count)))
        assert len(local_rows) <= row_count / process_count + lane_count
        batch_slices.append(np.append(local_rows, -1)[build_indices(partition)])
    expected = build_indices(RowPartition(lane_count))
    assert np.array_equal(np.hstack(batch_slices), expected)
    assert np.bincount(expected[expected >= 0]).tolist() == [2] * row_count


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_training_loop_lowers_for_accelerators(spec_file, platform):
    spec = nnspec.load_spec(spec_file)
    run = TrainingRun(spec, DataSources(spec).load_splits(0), 0)
    arguments = (run.init_state(), run.dynamic, *next(run.loader.iter_chunks()), run.validation_batches)
    exported = jax.export.export(get_chunk_function("large"), platforms=[platform])(
        *arguments, static=run.static, is_vectorized=False
    )
    assert exported.platforms == (platform,)
    assert "stablehlo.while" in exported.mlir_module()
