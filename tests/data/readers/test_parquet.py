import os
from datetime import UTC, datetime

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nnspec.data.readers.parquet import IGNORE_TIME_ZONE_ERRORS
from nnspec.errors import NnspecError


def write_part_file(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    pl.DataFrame({"x": [value]}).write_parquet(path)


def test_hidden_and_temporary_part_files_are_ignored(read, tmp_path):
    directory = tmp_path / "_exports"
    names = ["a.parquet", "b.pq", "_temporary/0/a.parquet", ".a.parquet", "_a.parquet", ".staging/a.parquet"]
    for index, name in enumerate(names):
        write_part_file(directory / name, index)
    assert read(directory, x="number") == {"x": [0, 1]}


@pytest.mark.parametrize(
    ("name", "message"), [("_delta_log/0.parquet", "Delta Lake"), ("_temporary/0.parquet", "temporary")]
)
def test_transactional_or_incomplete_directory_raises(read, tmp_path, name, message):
    write_part_file(tmp_path / name, 1)
    with pytest.raises(NnspecError, match=f"is.* {message}"):
        read(tmp_path, x="number")


def test_hive_partition_keeps_leading_zeros(read, tmp_path):
    write_part_file(tmp_path / "_year=2024/zip=02134/a.parquet", 1)
    write_part_file(tmp_path / "_year=2025/zip=10001/a.parquet", 2)
    actual = read(tmp_path, zip="category", _year="category")
    assert actual == {"zip": ["02134", "10001"], "_year": [2024, 2025]}


@pytest.mark.parametrize("zone", ["+05:30", "-08:00", "Asia/Seoul"])
def test_zoned_timestamp_is_converted_to_unix_seconds(read, tmp_path, zone):
    timestamp = datetime(2024, 3, 25, tzinfo=UTC)
    pq.write_table(
        pa.table({"time": pa.array([timestamp], pa.timestamp("us", zone))}), tmp_path / "a.parquet"
    )
    assert read(tmp_path / "a.parquet", time="date") == {"time": [timestamp.timestamp()]}
    assert IGNORE_TIME_ZONE_ERRORS not in os.environ


@pytest.mark.parametrize("row_count", [2, 1200])
def test_json_column_is_read_as_strings(read, cli, tmp_path, row_count):
    path, texts = tmp_path / "a.parquet", ['{"a": 1}', '{"a": 2}'] * (row_count // 2)
    pq.write_table(pa.table({"payload": pa.array(texts, pa.json_()), "y": range(row_count)}), path)
    assert read(path, payload="category") == {"payload": texts}
    assert "payload: binary" in cli("init", path, "--target", "y").out
