import csv
import io
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

import nnspec
from nnspec.data.core.table import CategoricalColumn
from nnspec.data.core.writers import to_dataframe
from nnspec.data.readers import delimited, files, json_rows
from nnspec.data.readers.tables import read_table
from nnspec.model import streaming

SPEC = """
inputs: {x: number}
outputs:
  y: {type: binary, classes: ["=low", high], activation: step, weights: [[1]], bias: [0]}
"""


@pytest.fixture(autouse=True)
def _write_spec(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("spec.yaml").write_text(SPEC)


@pytest.mark.parametrize("output", ["out.csv", "out.tsv", "out.parquet"])
def test_predict_writes_one_row_per_input_row(cli, monkeypatch, output):
    monkeypatch.setattr(streaming, "MAX_CHUNK_VALUES", 4)
    pl.DataFrame({"id": range(10), "x": np.arange(10) - 6.5}).write_parquet("in.parquet")
    assert cli("predict", "spec.yaml", "in.parquet", "-o", output, "--keep", "ID").status == 0
    separator = "\t" if output.endswith("tsv") else ","
    frame = pl.read_parquet(output) if "parquet" in output else pl.read_csv(output, separator=separator)
    assert frame.columns == ["id", "y", "y_probability"]
    assert frame["id"].to_list() == list(range(10))
    assert frame["y_probability"].to_list() == [0] * 7 + [1] * 3
    assert frame["y"][0] == ("=low" if "parquet" in output else "'=low")


def test_predict_escapes_formulas_and_copies_kept_columns_verbatim(cli):
    Path("in.csv").write_text("x,@note,y\n1,=1+1,007\n1,-2.5,\n1,+cmd,a\n")
    out = cli("predict", "spec.yaml", "in.csv", "--keep", "@note", "--keep", "y").out
    assert [row[:3] for row in csv.reader(io.StringIO(out))] == [
        ["'@note", "y_given", "y"],
        ["'=1+1", "007", "high"],
        ["-2.5", "", "high"],
        ["'+cmd", "a", "high"],
    ]


def test_predict_writes_header_for_empty_table(cli):
    Path("in.csv").write_text("x,id\n")
    assert cli("predict", "spec.yaml", "in.csv", "--keep", "id").out == "id,y,y_probability\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("in.csv", "-o", "out.csv"), "in.csv:3:1: x should be a number"),
        (("in.csv", "-o", "out.csv", "--keep", "idd"), "Did you mean 'id'?"),
        (("im.csv", "-o", "out.csv"), "Did you mean 'in.csv'?"),
        (("out.csv", "-o", "out.csv"), "must not overwrite"),
        (("in.csv", "-o", "out.xlsx"), "cannot be written as .xlsx"),
    ],
)
def test_failed_predict_preserves_existing_output_file(cli, arguments, message):
    Path("in.csv").write_text("x,id\n1,a\noops,b\n")
    Path("out.csv").write_text("earlier")
    result = cli("predict", "spec.yaml", *arguments)
    assert (result.status, Path("out.csv").read_text()) == (2, "earlier")
    assert message in result.err


def test_to_dataframe_preserves_pandas_index():
    columns = {"y": CategoricalColumn(["a", "b"], np.array([1, 0], np.int32)), "p": np.array([0.5, 0.25])}
    frame = to_dataframe(columns, like=pd.DataFrame(index=[7, 3]))
    assert frame.to_dict() == {"y": {7: "b", 3: "a"}, "p": {7: 0.5, 3: 0.25}}
    assert to_dataframe(columns).rows() == [("b", 0.5), ("a", 0.25)]


@pytest.mark.parametrize("block_size", [1, 1 << 20])
def test_predictions_align_with_spreadsheet_rows(cli, monkeypatch, csv_backend, block_size):
    monkeypatch.setattr(delimited, "BLOCK_SIZE", block_size)
    monkeypatch.setattr(files, "BLOCK_SIZE", max(block_size, 8))
    Path("in.csv").write_text("x,id\n1,a\n,\n,\n-1,b\nx,id\n2,c\n,\n,\n")
    rows = csv.reader(io.StringIO(cli("predict", "spec.yaml", "in.csv", "--keep", "id").out))
    assert [row[0] for row in rows] == ["id", "a", "", "", "b", "", "c"]


def test_predict_logs_skipped_lines(cli):
    Path("in.csv").write_text("x,id\n1,a\n\n# later\n2,b\n\n")
    result = cli("predict", "spec.yaml", "in.csv")
    assert len(result.out.splitlines()) == 3
    assert "in.csv:3: 2 line(s) among the rows hold no data" in result.err


def test_missing_prediction_is_not_written_as_blank_line(cli):
    Path("spec.yaml").write_text(
        "{inputs: {x: number}, outputs: {y: {type: number, weights: [[2]], bias: [0]}}}"
    )
    Path("in.csv").write_text("x,id\n1,a\n,\n2,b\n")
    predictions = pd.read_csv(io.StringIO(cli("predict", "spec.yaml", "in.csv").out))
    np.testing.assert_equal(predictions["y"].to_numpy(), [2, np.nan, 4])


def test_training_formats_resolve_ambiguous_cells(cli):
    Path("train.csv").write_text("x;day;y\n1.000,5;25/03/2024;1\n3.000;01/01/2024;2\n20;01/02/2024;4\n")
    Path("spec.yaml").write_text(
        "{inputs: {x: number, day: date}, outputs: {y: number}, data: {train: train.csv}}"
    )
    assert cli("train", "spec.yaml", "-o", "model.safetensors").status == 0

    def predict_value(content):
        Path("in.csv").write_text(content)
        return float(cli("predict", "model.safetensors", "in.csv").out.split()[1])

    assert predict_value("x;day\n1.234;01/02/2024\n") == predict_value("x,day\n1234,2024-02-01\n")
    assert predict_value("x,day\n1.234,2024-02-01\n") == predict_value("x;day\n1,234;01/02/2024\n")
    Path("in.csv").write_text("x;day\n1.234;01/02/2024\n")
    inputs, _ = nnspec.compile("spec.yaml").encode("in.csv")
    assert inputs["x"].item() == pytest.approx(1234)


def test_kept_json_key_may_change_type_between_blocks(cli, monkeypatch):
    for module, constant in (
        (files, "BLOCK_SIZE"),
        (json_rows, "BLOCK_SIZE"),
        (json_rows, "MIN_POLARS_BLOCK_SIZE"),
    ):
        monkeypatch.setattr(module, constant, 5)
    Path("in.jsonl").write_text('{"x": 1, "id": 7}\n{"x": 2}\n{"x": 3, "id": "a"}\n')
    assert cli("predict", "spec.yaml", "in.jsonl", "--keep", "id", "-o", "out.parquet").status == 0
    assert pl.read_parquet("out.parquet")["id"].to_list() == ["7", None, "a"]


def test_skipped_row_is_logged_at_the_default_level(tmp_path, caplog):
    path = tmp_path / "rows.csv"
    path.write_text("x,y\n1,2\n,\n3,4\n")
    spec = nnspec.load_spec({"inputs": {"x": "number"}, "outputs": {"y": "number"}})
    assert len(read_table(path, spec)) == 2
    assert "1 line(s) among the rows hold no data" in caplog.text
