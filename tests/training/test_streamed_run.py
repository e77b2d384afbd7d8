import numpy as np
import polars as pl
import pytest

import nnspec
from nnspec import NnspecError
from nnspec.data import streaming
from nnspec.training import streamed_run
from tests.training.specs import assert_same_weights, make_ring_data, make_ring_spec


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(streaming, "MAX_IN_MEMORY_CELLS", 10_000)
    monkeypatch.setattr(streaming, "CHUNK_CELLS", 4_000)
    monkeypatch.setattr(streaming, "MAX_SAMPLE_CELLS", 2_000)
    monkeypatch.setattr(streamed_run, "SHARD_BYTES", 20_000)


@pytest.fixture
def sorted_file(tmp_path, small_limits):
    """Sorted by class, with a rare class, an outlier and a missing value that a sample would miss."""
    rows = pl.DataFrame(make_ring_data(6001)).sort("inside")
    rows[4000, "c"], rows[4001, "a"], rows[4002, "b"], rows[4003, "inside"] = "rare", 9.0, None, None
    rows.write_parquet(tmp_path / "sorted.parquet", row_group_size=700)
    return tmp_path / "sorted.parquet"


def test_streamed_run_uses_every_row_of_a_sorted_file(sorted_file, caplog):
    model = nnspec.train(make_ring_spec(data={"validation": 0}, epochs=3, early_stopping=False), sorted_file)
    assert model.record.streamed
    assert model.record.row_counts == {"train": 6000}
    assert "1 row(s) with a missing target" in caplog.text
    stats = model.fitted.inputs
    assert (stats["a"].upper, stats["b"].missing_columns, "rare" in stats["c"].classes) == ([9], [0], True)
    assert stats["a"].lower == [pl.read_parquet(sorted_file)["a"].min()]
    assert model.evaluate(make_ring_data(seed=1)).outputs["inside"].metrics["accuracy"] > 0.9


def test_streamed_run_is_deterministic_and_holds_out_rows(sorted_file):
    first, second = (
        nnspec.train(make_ring_spec(data={"test": 0.1}, epochs=2), sorted_file) for _ in range(2)
    )
    assert_same_weights(first, second)
    assert first.record.row_counts == pytest.approx({"train": 4200, "validation": 1200, "test": 600}, abs=5)
    assert not np.intersect1d(first.splits.test.line_numbers, first.splits.validation.line_numbers).size


def test_streamed_poisson_model_predicts_the_total_of_all_rows(small_limits, tmp_path):
    rng = np.random.default_rng(0)
    rows = pl.DataFrame({"x": (x := rng.normal(size=20_000)), "y": rng.poisson(0.05 * np.exp(x))})
    rows.write_parquet(path := tmp_path / "counts.parquet")
    spec = {"inputs": {"x": "number"}, "outputs": {"y": {"type": "number", "loss": "poisson"}}}
    model = nnspec.train(spec | {"data": {"train": str(path), "validation": 0}, "training": {"epochs": 1}})
    assert model.record.streamed
    assert model.predict(rows)["y"].sum() == pytest.approx(rows["y"].sum(), rel=2e-3)


def test_streaming_requires_a_parquet_file():
    with pytest.raises(NnspecError, match=r"streaming takes a \.parquet file"):
        nnspec.train(make_ring_spec(data={"stream": True}), make_ring_data())
