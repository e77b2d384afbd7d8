import errno
import json
import os
import signal
import stat
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import polars as pl
import pytest
from safetensors.numpy import save_file

import nnspec
from nnspec import NnspecError
from nnspec.model.serialization import read_arrays
from nnspec.training.checkpoints import CheckpointManager
from tests.training.specs import assert_same_weights, make_ring_data, make_ring_spec

SPEC = make_ring_spec([16, "dropout", "batch_norm"], epochs=300)


def train_until_interrupted(spec, data, checkpoint, resume=False):
    """Raise SIGINT during the second chunk, and return the checkpoint's path."""
    should_save, calls = CheckpointManager.should_save, []

    def interrupt_second_call(self):
        calls.append(self)
        if len(calls) == 2:
            signal.raise_signal(signal.SIGINT)
        return should_save(self)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CheckpointManager, "should_save", interrupt_second_call)
        with pytest.raises(KeyboardInterrupt):
            nnspec.train(spec, data, checkpoint=checkpoint, resume=resume)
    return checkpoint


@contextmanager
def edit_header(checkpoint):
    arrays, header = read_arrays(checkpoint, "checkpoint")
    yield header
    save_file(arrays, checkpoint, {"nnspec checkpoint": json.dumps(header)})


@pytest.fixture
def checkpoint(tmp_path):
    return train_until_interrupted(SPEC, make_ring_data(), tmp_path / "checkpoint")


def test_resumed_run_equals_an_uninterrupted_run(checkpoint, caplog):
    caplog.set_level("INFO", "nnspec")
    resumed, uninterrupted = (
        nnspec.train(SPEC, make_ring_data(), checkpoint=checkpoint, resume=True),
        nnspec.train(SPEC, make_ring_data()),
    )
    assert "resuming after epoch 128" in caplog.text
    assert_same_weights(resumed, uninterrupted)
    assert resumed.record == uninterrupted.record
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(
    ("changes", "seed", "message"),
    [({"training.learning_rate": 0.5}, 0, "the spec's training"), ({}, 1, "the training rows")],
)
def test_resume_rejects_a_changed_spec_or_changed_data(checkpoint, changes, seed, message):
    with pytest.raises(NnspecError, match=f"a change in {message}"):
        nnspec.train(
            nnspec.load_spec(SPEC, changes), make_ring_data(seed=seed), checkpoint=checkpoint, resume=True
        )


def test_checkpoint_resumes_after_optional_fields_are_added(checkpoint):
    """Fields are removed from the header, as if an earlier release without them had written it."""
    with edit_header(checkpoint) as header:
        run = header["run"]
        hidden, config = json.loads(run["the spec's hidden"]), json.loads(run["nnspec's defaults"][0])
        del hidden["hidden"][0]["frozen"], config["starts"]
        run["the spec's hidden"], run["nnspec's defaults"][0] = (
            json.dumps(hidden, sort_keys=True),
            json.dumps(config),
        )
    with pytest.raises(NnspecError, match="a change in the spec's hidden"):
        nnspec.train(
            nnspec.load_spec(SPEC, {"hidden.0.frozen": True}),
            make_ring_data(),
            checkpoint=checkpoint,
            resume=True,
        )
    assert_same_weights(
        nnspec.train(SPEC, make_ring_data(), checkpoint=checkpoint, resume=True),
        nnspec.train(SPEC, make_ring_data()),
    )


def test_resume_rejects_reordered_inputs(checkpoint):
    spec = SPEC | {"inputs": {name: SPEC["inputs"][name] for name in "bac"}}
    with pytest.raises(NnspecError, match="a change in the spec's inputs"):
        nnspec.train(spec, make_ring_data(), checkpoint=checkpoint, resume=True)


def test_resume_rejects_an_incomplete_header(checkpoint):
    with edit_header(checkpoint) as header:
        del header["run"]
    with pytest.raises(NnspecError, match="checkpoint file is corrupt"):
        nnspec.train(SPEC, make_ring_data(), checkpoint=checkpoint, resume=True)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_format_1_checkpoint_resumes_with_format_1_parsing(tmp_path, is_streamed):
    """Format 1 read `45%` as 45, so its checkpoint on percentages equals one on the bare numbers."""
    numbers = make_ring_data() | {"a": [index % 97 for index in range(300)]}
    percentages = numbers | {"a": [f"{value}%" for value in numbers["a"]]}
    specs = []
    for name, rows in {"numbers": numbers, "percentages": percentages}.items():
        pl.DataFrame(rows).write_parquet(path := tmp_path / f"{name}.parquet")
        specs.append(nnspec.load_spec(SPEC, {"data.train": str(path), "data.stream": is_streamed}))
    numbers_spec, percentages_spec = specs
    checkpoint = train_until_interrupted(numbers_spec, None, tmp_path / "checkpoint")
    with pytest.raises(NnspecError, match="a change in the training rows"):
        nnspec.train(percentages_spec, checkpoint=checkpoint, resume=True)
    with edit_header(checkpoint) as header:
        header["version"] = 1
    train_until_interrupted(percentages_spec, None, checkpoint, resume=True)
    resumed = nnspec.train(percentages_spec, checkpoint=checkpoint, resume=True)
    assert resumed.predict(percentages).equals(nnspec.train(numbers_spec).predict(numbers))


@pytest.mark.parametrize(("model_mode", "expected"), [(0o600, 0o600), (0o640, 0o600), (0o644, 0o644)])
def test_new_checkpoint_is_no_more_readable_than_its_model(tmp_path, model_mode, expected):
    previous_umask = os.umask(0o022)
    try:
        (tmp_path / "m.safetensors").touch(model_mode)
        checkpoint = train_until_interrupted(SPEC, make_ring_data(), tmp_path / "m.safetensors.checkpoint")
    finally:
        os.umask(previous_umask)
    assert stat.S_IMODE(checkpoint.stat().st_mode) == expected


def test_full_disk_preserves_the_previous_checkpoint(checkpoint, monkeypatch):
    def write_until_disk_is_full(path, content):
        with path.open("wb") as file:
            file.write(content[:100])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = checkpoint.read_bytes()
    monkeypatch.setattr(Path, "write_bytes", write_until_disk_is_full)
    with pytest.raises(NnspecError, match="No space left"):
        nnspec.train(SPEC, make_ring_data(), checkpoint=checkpoint, checkpoint_seconds=0, resume=True)
    assert checkpoint.read_bytes() == before
    assert list(checkpoint.parent.iterdir()) == [checkpoint]


def test_killed_process_resumes(tmp_path, cli):
    pl.DataFrame(make_ring_data()).write_parquet(tmp_path / "ring.parquet")
    spec, model = tmp_path / "ring.json", tmp_path / "ring.safetensors"
    spec.write_text(json.dumps(make_ring_spec(data={"train": "ring.parquet"}, epochs=4000)))
    checkpoint = tmp_path / "ring.safetensors.checkpoint"
    with subprocess.Popen(
        [sys.executable, "-m", "nnspec", "train", spec, "--checkpoint-every", "0"]
    ) as process:
        while process.poll() is None and not checkpoint.exists():
            time.sleep(0.002)
        process.kill()
    assert "resuming after epoch" in cli("train", spec, "--resume").err
    assert_same_weights(nnspec.load_model(model), nnspec.train(spec))
    assert not checkpoint.exists()


@pytest.fixture(params=[False, True], ids=["in memory", "streamed"])
def finished_spec(request, tmp_path, cli):
    """A spec whose model is saved. `--resume` trains it, since there is neither model nor checkpoint."""
    pl.DataFrame(make_ring_data()).write_parquet(tmp_path / "ring.parquet")
    spec = tmp_path / "ring.json"
    spec.write_text(
        json.dumps(make_ring_spec(data={"train": "ring.parquet", "stream": request.param}, epochs=2))
    )
    assert "saved" in cli("train", spec, "--resume").out
    return spec


def test_resuming_a_finished_run_keeps_the_model(finished_spec, cli):
    model = finished_spec.with_suffix(".safetensors")
    os.utime(model, ns=(0, 0))
    result = cli("train", finished_spec, "--resume")
    assert (result.status, "nothing to resume" in result.out) == (0, True)

    result = cli("train", finished_spec, "--resume", "--set", "training.epochs=3")
    assert (result.status, "a change in the spec's training" in result.err) == (2, True)
    pl.DataFrame(make_ring_data(seed=1)).write_parquet(finished_spec.with_suffix(".parquet"))
    result = cli("train", finished_spec, "--resume")
    assert (result.status, "a change in the training rows" in result.err) == (2, True)
    assert model.stat().st_mtime_ns == 0
