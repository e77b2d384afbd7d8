import io
import subprocess
import sys
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn import datasets

from nnspec.data.readers import json_rows
from nnspec.data.readers.parquet import read_parquet_shape
from nnspec.data.readers.samples import FEATURE_NAMES
from nnspec.data.readers.tables import concatenate_tables, read_chunks, read_table
from nnspec.data.schema_inference.inferred_spec import infer_spec
from nnspec.errors import NnspecError
from nnspec.spec.loading import load_spec

INPUTS = {"size": "number", "kind": "category", "time": "date", "v": {"type": "vector", "size": 2}}
TIMESTAMP = datetime(2024, 3, 25, 12)
COLUMNS = {
    "size": [0.1, None],
    "kind": [None, "b"],
    "time": [TIMESTAMP, None],
    "v": [[1.0, 2.5], [3.0, None]],
}
EXPECTED = COLUMNS | {"time": [TIMESTAMP.replace(tzinfo=UTC).timestamp(), None]}
CONTAINERS = {
    "dict": dict,
    "rows": lambda columns: pl.DataFrame(columns).to_dicts(),
    "pandas": pd.DataFrame,
    "nullable pandas": lambda columns: pd.DataFrame(columns).convert_dtypes().astype({"kind": "category"}),
    "polars": pl.DataFrame,
    "lazy polars": lambda columns: pl.LazyFrame(columns).cast({"kind": pl.Categorical}),
}


@pytest.mark.parametrize("repeat_count", [1, 600])
@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_gives_same_table(read, container, repeat_count):
    actual = read(
        CONTAINERS[container]({name: cells * repeat_count for name, cells in COLUMNS.items()}), **INPUTS
    )
    assert actual == {name: cells * repeat_count for name, cells in EXPECTED.items()}


def test_dict_of_scalars_is_one_row(read):
    first_row = {name: cells[0] for name, cells in COLUMNS.items()}
    assert read(first_row, **INPUTS) == {name: cells[:1] for name, cells in EXPECTED.items()}
    assert read({"v": [1, 2]}, v=INPUTS["v"]) == read({"v": "[1 2]"}, v=INPUTS["v"]) == {"v": [[1, 2]]}
    assert read({"t": b"hello"}, t="text") == {"t": ["hello"]}


def test_array_has_inputs_in_declaration_order_then_outputs(read):
    inputs = {"z": "number", "v": INPUTS["v"], "a": "category"}
    assert read(np.array([[1, 2, 3, 4, 5]]), **inputs) == {"z": [1], "v": [[2, 3]], "a": [4], "target": [5]}
    assert read([[1, 2, 3, "x"]], **inputs) == {"z": [1], "v": [[2, 3]], "a": ["x"]}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (3, "is not a table"),
        (np.zeros(3), "has 2 dimensions"),
        (np.zeros((1, 7)), "the inputs take 3 column"),
        ({"x": [1], "v": [[1, 2], [3, 4]]}, "columns differ in length"),
        ([{"x": 1, "v": [1, 2]}, {"x": 1, "v": [1]}], "data:2:2: v should hold 2 number"),
        ([{"x": 1, "v": [1, "two"]}], "data:1:2: v should be a number"),
        ({"x": {0: 7.5}, "v": [[1, 2]]}, "x should be a number, got {0: 7.5}"),
        ({"x": 1, "v0": 1}, "v needs 2 column"),
    ],
)
def test_invalid_source_raises(read, source, message):
    with pytest.raises(NnspecError, match=message):
        read(source, x="number", v=INPUTS["v"])


def test_vector_order_is_independent_of_column_order(read):
    row = {"p10": 3, "p2": 2, "pb": 5, "pa": 4, "p1": 1}
    assert read(row, v={"type": "vector", "columns": "p[0-9]*"}) == {"v": [[1, 2, 3]]}
    assert read(row, v={"type": "vector", "columns": "p1..p2"}) == {"v": [[1, 2]]}
    assert read(row, columns={"v": ["pa", "pb"]}, v={"type": "vector", "columns": "p*"}) == {"v": [[4, 5]]}


@pytest.mark.parametrize("source", [np.array([[1, 2]]), {"pixels": np.array([[1, 2]])}, {"pixels": [1, 2]}])
def test_vector_trained_on_columns_accepts_list_column(read, source):
    pixels = {"type": "vector", "columns": "pixel*"}
    assert read(source, columns={"pixels": ["pixel0", "pixel1"]}, pixels=pixels) == {"pixels": [[1, 2]]}


def test_single_column_vector_may_share_column_name(read):
    assert read("x,z\n1.5,0\n,0\n", x={"type": "vector", "columns": ["x"]}) == {"x": [1.5, None]}


def test_vector_pattern_excludes_target_column(read):
    assert read("t1,target,t2\n1,9,2\n", v={"type": "vector", "columns": "t*"}) == {
        "v": [[1, 2]],
        "target": [9],
    }


def test_parquet_chunks_concatenate_to_full_table(tmp_path):
    path, rows = tmp_path / "rows[1].parquet", np.arange(25)
    pl.DataFrame({"p0": rows, "p1": rows * 2, "y": [f"c{row // 9}" for row in rows]}).write_parquet(path)
    spec = load_spec({"inputs": {"p": {"type": "vector", "size": 2}}, "outputs": {"y": "category"}})
    chunks, table = list(read_chunks(path, spec, row_count=10)), read_table(path, spec)
    concatenated = concatenate_tables(chunks)
    assert (read_parquet_shape(path), list(map(len, chunks))) == ((25, 3), [10, 10, 5])
    assert table.get_numeric("p").dtype == np.uint8
    assert (concatenated.get_numeric("p") == table.get_numeric("p")).all()
    assert (concatenated.get_categorical("y").codes == rows // 9).all()
    assert concatenated.get_location(24).line == 25


def test_hive_partition_is_read_as_column(read, tmp_path):
    pl.DataFrame({"x": [1, 2, 3], "kind": ["a", "b", "b"]}).write_parquet(tmp_path, partition_by="kind")
    (tmp_path / "_SUCCESS").touch()
    assert read(tmp_path, x="number", kind="category") == {"x": [1, 2, 3], "kind": ["a", "b", "b"]}
    assert read_parquet_shape(tmp_path) == (3, 2)


@pytest.mark.parametrize("min_block_size", [0, 1000])
def test_json_lines_are_equal_for_python_and_polars_parsers(read, monkeypatch, min_block_size):
    monkeypatch.setattr(json_rows, "MIN_POLARS_BLOCK_SIZE", min_block_size)
    rows = '{"x": 1, "v": [1, 2], "c": 7}\n{"x": "$2", "v": [3, 4.5], "c": null, "late": "a"}\n'
    actual = read(rows, x="number", v=INPUTS["v"], c="category", late="text")
    assert actual == {"x": [1, 2], "v": [[1, 2], [3, 4.5]], "c": [7, None], "late": [None, "a"]}
    assert read('{"x": 1.234}\n{"x": "2,5"}\n', x="number") == {"x": [1.234, 2.5]}
    assert read('{"x": NaN}\n{"x": true}\n', x="number") == {"x": [None, 1]}
    for blank_line, line in (("", 2), ("\n", 3)):
        with pytest.raises(NnspecError, match=f":{line}:1: x should be a number"):
            read(f'{{"x": 1}}\n{blank_line}{{"x": "one"}}\n', x="number")


def test_pandas_intervals_are_classes_and_periods_are_dates(read):
    frame = pd.DataFrame(
        {"band": pd.cut([1, 7], [0, 5, 10]), "month": pd.period_range("1970-01", periods=2, freq="M")}
    )
    assert read(frame, band="category", month="date") == {
        "band": ["(0, 5]", "(5, 10]"],
        "month": [0, 31 * 86_400],
    }


@pytest.mark.parametrize("container", [dict, pd.DataFrame])
def test_pandas_categorical_dtype_is_inferred_as_category(container):
    codes, targets = pd.Series([10, 20, 35] * 20), pd.Series(np.linspace(0, 1, 60))
    inputs = infer_spec(container({"a": codes.astype("category"), "b": codes, "y": targets}), "y")["inputs"]
    assert (inputs["a"]["type"], inputs["b"]["type"]) == ("category", "number")


def test_timedelta_is_converted_to_seconds(read):
    assert read({"x": np.array([5 * 10**9], "timedelta64[ns]")}, x="date") == {"x": [5]}


def test_decimal_option_applies_to_parquet_strings_and_inline_rows(tmp_path):
    rows = [{"x": "1.234", "y": 0}]
    pl.DataFrame(rows).write_parquet(tmp_path / "rows.parquet")
    data = {"train": {"rows": rows}, "decimal": "comma"}
    spec = load_spec({"inputs": {"x": "number"}, "outputs": {"y": "number"}, "data": data})
    for source in (tmp_path / "rows.parquet", spec.data.train):
        assert read_table(source, spec).get_numeric("x").tolist() == [[1234]]


def test_dash_reads_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"x;y\n1,5;2\n")))
    table = read_table("-", load_spec({"inputs": {"x": "number"}, "outputs": {"y": "number"}}))
    assert (table.source, table.get_numeric("x").tolist()) == ("standard input", [[1.5]])


@pytest.mark.parametrize("sample", FEATURE_NAMES)
def test_sample_dataset_equals_scikit_learn(sample):
    expected = getattr(datasets, f"load_{sample}")(**({"scaled": False} if sample == "diabetes" else {}))
    inputs = {"x": {"type": "vector", "size": expected.data.shape[1]}}
    spec = load_spec({"inputs": inputs, "outputs": {"y": "number"}, "data": {"train": {"sample": sample}}})
    table = read_table(spec.data.train, spec)
    assert FEATURE_NAMES[sample] == list(expected.feature_names)
    assert (table.get_numeric("x") == expected.data).all()
    assert (table.get_numeric("y")[:, 0] == expected.target).all()


def test_small_tables_import_no_heavy_library(tmp_path):
    (tmp_path / "small.csv").write_text("sepal_width,y\n1,a\n")
    script = """
import sys
from nnspec.data.readers.tables import read_table
from nnspec.spec.loading import load_spec
document = {"inputs": {"sepal_width": "number"}, "outputs": {"y": "category"}}
spec = load_spec(document | {"data": {"train": {"sample": "iris"}}})
sources = spec.data.train, "small.csv", {"sepal_width": 1, "y": "a"}
print([len(read_table(source, spec)) for source in sources])
print({"polars", "sklearn", "jax", "PIL"} & set(sys.modules))
"""
    stdout = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert stdout.splitlines() == ["[150, 1, 1]", "set()"]
