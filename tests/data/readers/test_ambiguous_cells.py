"""A cell has the same value in every source, or raises an error if it is ambiguous."""

import json
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter

import nnspec
from nnspec.data.readers.tables import read_table
from nnspec.data.schema_inference.inferred_spec import infer_spec
from nnspec.errors import NnspecError
from nnspec.spec.loading import load_spec

IDENTITY = {"inputs": {"x": "number"}, "outputs": {"y": {"type": "number", "weights": [1]}}}


def get_seconds(*fields):
    return datetime(*fields, tzinfo=UTC).timestamp()


def build_table_text(separator, cells):
    return "".join(f"k{separator}x\n" if cell is None else f"a{separator}{cell}\n" for cell in (None, *cells))


@pytest.mark.usefixtures("csv_backend")
class TestDecimalMarks:
    @pytest.mark.parametrize("separator", ";\t|")
    def test_point_is_thousands_separator_in_column_with_three_digit_integers(self, read, separator):
        content = build_table_text(separator, ["640", "1.210", "1.630", "2.000"])
        assert read(content, x="number") == {"x": [640, 1210, 1630, 2000]}

    @pytest.mark.parametrize(
        ("separator", "cells"),
        [
            (";", ["1.210", "3.450"]),
            ("\t", ["1.210"]),
            (",", ["1.210", "640"]),
            (" ", ["1.210", "640"]),
            (",", ["1.210 €", "640 €"]),
            ("\t", [*["640"] * 150, "1.210"]),
        ],
    )
    def test_ambiguous_point_raises_unless_decimal_is_set(self, read, separator, cells):
        content = build_table_text(separator, cells)
        with pytest.raises(NnspecError, match=r"(?s)may be 1\.21 or 1210.*data\.decimal"):
            read(content, x="number")
        assert 1210 in read(content, {"decimal": "comma"}, x="number")["x"]
        assert 1.21 in read(content, {"decimal": "point"}, x="number")["x"]

    @pytest.mark.parametrize(
        ("separator", "other", "expected"), [(",", "3", 3), ("\t", "0.125", 0.125), (";", "640.5", 640.5)]
    )
    def test_unambiguous_point_is_decimal_mark(self, read, separator, other, expected):
        assert read(build_table_text(separator, ["1.210", other]), x="number") == {"x": [1.21, expected]}

    @pytest.mark.parametrize(
        "content",
        ["k;x\n1;0.25\n2;20.926.106\n", "k;x\n1;0,25\n2;20,926,106\n", "k;x\n0.25;20\n2;20.926.106\n"],
    )
    def test_repeated_decimal_mark_raises(self, read, content):
        with pytest.raises(NnspecError, match=r":3:2: x is .* which repeats the decimal mark"):
            read(content, x="number")
        assert read(content, {"missing": ["20.926.106", "20,926,106"]}, x="number")["x"][1] is None

    def test_points_are_thousands_separators_with_decimal_comma(self, read):
        assert read("k;x\n1;0,25\n2;20.926.106\n", x="number") == {"x": [0.25, 20_926_106]}


def test_single_column_point_is_ambiguous_after_training_with_decimal_comma(tmp_path):
    (tmp_path / "train.csv").write_text("x;y\n1.210,5;1\n")
    (tmp_path / "new.csv").write_text("x\n1.210\n")
    spec = load_spec(IDENTITY)
    column_formats = read_table(tmp_path / "train.csv", spec).column_formats
    with pytest.raises(NnspecError, match=r"may be 1\.21 or 1210"):
        read_table(tmp_path / "new.csv", spec, outputs="none", column_formats=column_formats)


def test_infer_spec_reports_location_of_repeated_decimal_mark(tmp_path):
    (tmp_path / "rows.csv").write_text("x;y\n0.25;1\n20.926.106;2\n0.5;4\n")
    with pytest.raises(NnspecError, match=r"rows\.csv:3:1"):
        infer_spec(tmp_path / "rows.csv", "y")


def test_workbook_numbers_equal_csv_export(read, tmp_path):
    with xlsxwriter.Workbook(tmp_path / "book.xlsx") as workbook:
        worksheet = workbook.add_worksheet()
        worksheet.write_column(0, 0, ["rate", 0.45, 0.007], workbook.add_format({"num_format": "0.0%"}))
        worksheet.write_column(0, 1, ["x", 1.234, 640])
    expected = {"rate": [0.45, 0.007], "x": [1.234, 640]}
    assert read(tmp_path / "book.xlsx", rate="number", x="number") == expected
    assert read("rate,x\n45.0%,1.234\n0.7%,640\n", rate="number", x="number") == expected


def test_percentage_without_sign_raises(read):
    assert read({"x": ["45%", "0", "0.12"]}, x="number") == {"x": [0.45, 0, 0.12]}
    with pytest.raises(NnspecError, match="data:2:1: x is '12', which has no percent sign"):
        read({"x": ["45%", "12"]}, x="number")


@pytest.mark.parametrize(
    ("number", "expected"),
    [
        (2024, get_seconds(2024, 1, 1)),
        (45376.5, get_seconds(2024, 3, 25, 12)),
        (20240325, get_seconds(2024, 3, 25)),
        (202403251230, get_seconds(2024, 3, 25, 12, 30)),
        (20240325123045, get_seconds(2024, 3, 25, 12, 30, 45)),
        (1711324800, get_seconds(2024, 3, 25)),
        (1711324800000, get_seconds(2024, 3, 25)),
        (200000000000, 200000000),
    ],
)
def test_numeric_date_is_equal_for_every_source(read, tmp_path, number, expected):
    columns = {"k": [1, 2], "day": [number, None]}
    pl.DataFrame(columns).write_parquet(tmp_path / "rows.parquet")
    sources = [
        f"k,day\n1,{number}\n2,\n",
        pd.DataFrame(columns).to_csv(),
        json.dumps(pl.DataFrame(columns).to_dicts()),
        tmp_path / "rows.parquet",
        pd.DataFrame(columns),
        columns,
    ]
    assert [read(source, day="date") for source in sources] == [{"day": [expected, None]}] * len(sources)


def test_ten_digit_date_requires_format(read):
    with pytest.raises(NnspecError, match="a date and an hour, or Unix seconds"):
        read({"day": [2024032512]}, day="date")
    hourly = {"type": "date", "format": "%Y%m%d%H"}
    assert read({"day": [2024032512.0]}, day=hourly) == {"day": [get_seconds(2024, 3, 25, 12)]}
    seconds = [2024032512, 48600, 5.5]
    assert read({"day": seconds}, day={"type": "date", "format": "%s"}) == {"day": seconds}


def test_invalid_compact_date_is_not_parsed_as_milliseconds(read):
    with pytest.raises(NnspecError, match="data:3:1: day should be a date"):
        read({"day": [202403251230, 202403261230, 202413251230]}, day="date")


def test_saved_model_parses_percentages_as_fractions(tmp_path):
    nnspec.train(IDENTITY).save(tmp_path / "model.safetensors")
    model = nnspec.load_model(tmp_path / "model.safetensors")
    np.testing.assert_allclose(model.predict({"x": ["45%"]})["y"], [0.45])


def test_formats_without_reader_version_use_legacy_parsing():
    inputs = {"rate": "number", "day": "date", "x": "number"}
    spec = load_spec({"inputs": inputs, "outputs": {"y": "number"}})
    rows = {"rate": ["45%", "12"], "day": [20240325, 5], "x": ["1.210", "640"]}
    table = read_table(rows, spec, outputs="none", column_formats={})
    assert [table.get_numeric(name)[:, 0].tolist() for name in inputs] == [
        [45, 12],
        [20240325, 5],
        [1.21, 640],
    ]
    assert table.column_formats == {}
