import json
import os
import string
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nnspec.data.preprocessing import fit_preprocessing
from nnspec.data.readers.tables import read_table
from nnspec.data.schema_inference.inferred_spec import infer_spec
from nnspec.spec.loading import load_spec

ROW_COUNT = 60
RNG = np.random.default_rng(0)
NUMBERS = RNG.normal(size=ROW_COUNT).round(3).tolist()
LABELS = RNG.choice(["no", "yes"], ROW_COUNT).tolist()
NOISE = RNG.normal(size=ROW_COUNT).tolist()


def repeat_values(*values):
    return list(values) * (ROW_COUNT // len(values))


def count_training_rows(path):
    spec = load_spec(path)
    table = read_table(spec.data.train, spec)
    fit_preprocessing(spec, table)
    return len(table)


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("x", NUMBERS, {"type": "number"}),
        ("x", [*NUMBERS[1:], "oops"], {"type": "number", "missing": ["oops"]}),
        ("x", [*repeat_values(1, 2, 3)[1:], "two"], {"type": "number", "missing": ["two"]}),
        ("x", [*map(abs, NUMBERS[1:]), -999], {"type": "number", "missing": [-999]}),
        ("x", repeat_values(0, 1), {"type": "binary"}),
        ("x", repeat_values("M", "f", "m", None), {"type": "binary"}),
        ("x", repeat_values("None", "low", "high"), {"type": "category"}),
        ("x", repeat_values("02134", "10001", "94103"), {"type": "category"}),
        ("shop_id", repeat_values(4, 17, 23), {"type": "category"}),
        ("x", repeat_values("01/02/2024", "13/02/2024"), {"type": "date", "format": "%d/%m/%Y"}),
        ("x", [f"this is review {row} of many" for row in range(ROW_COUNT)], {"type": "text"}),
        ("x", repeat_values([1, 2, 3], [4, 5, 6]), {"type": "vector", "size": 3}),
        ("x", repeat_values("01/02/2024", "03/02/2024"), None),
        ("zip", repeat_values(10001, 94103, 60601), {"type": "category"}),
        ("invoice_no", list(range(100, 100 + ROW_COUNT)), None),
        (
            "x",
            repeat_values(
                *(f"{day}/1/2024" for day in range(10, 30)), *(f"1/{day}/2024" for day in range(20, 30))
            ),
            None,
        ),
        ("x", repeat_values(5), None),
        ("x", repeat_values(None), None),
        ("PassengerId", list(range(100, 100 + ROW_COUNT)), None),
        ("x", [f"A{row}" for row in range(ROW_COUNT)], None),
        ("x", [int(label == "yes") for label in LABELS], None),
    ],
)
def test_input_type_is_inferred_from_values(name, values, expected):
    assert infer_spec({"noise": NOISE, name: values, "y": LABELS}, "y")["inputs"].get(name) == expected


@pytest.mark.parametrize(
    ("values", "requested_type", "expected"),
    [
        (NUMBERS, None, {"type": "number"}),
        (repeat_values(50, 70, 110), None, {"type": "number"}),
        (repeat_values(50, 70, 110), "category", {"type": "category", "classes": [50, 70, 110]}),
        (repeat_values(2, 0, 1), None, {"type": "category", "classes": [0, 1, 2]}),
        (repeat_values(4, 2), None, {"type": "binary", "classes": [2, 4]}),
        (repeat_values("Yes", "no", "Yes", "YES", "NA"), None, {"type": "binary", "classes": ["no", "Yes"]}),
    ],
)
def test_output_type_is_inferred_from_values(values, requested_type, expected):
    assert infer_spec({"x": NOISE, "y": values}, "y", requested_type)["outputs"] == {"y": expected}


def test_numbered_columns_form_a_vector_without_the_target():
    columns = {f"x{index}": RNG.normal(size=ROW_COUNT) for index in range(13)} | {"x3": np.zeros(ROW_COUNT)}
    assert infer_spec(columns, "x12")["inputs"] == {"x": {"type": "vector", "columns": "x0..x11", "size": 12}}
    assert infer_spec(columns | {"y": LABELS}, "y")["inputs"]["x"]["columns"] == "x*"


def test_keep_all_excludes_no_column():
    assert list(
        infer_spec({"id": range(ROW_COUNT), "k": repeat_values(1), "y": LABELS}, "y", keep_all=True)["inputs"]
    ) == ["id", "k"]


@pytest.fixture
def table_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    columns = {"id": range(ROW_COUNT), "Size (cm)": [*map(str, NUMBERS[1:]), "oops"], "class": LABELS}
    pl.DataFrame(columns).write_csv("rows.csv")
    return "rows.csv"


@pytest.mark.parametrize("spec", ["a.yaml", "deep/down/a.yaml", "a.json"])
def test_data_path_resolves_from_any_spec_directory(cli, table_path, spec):
    result = cli("init", table_path, "--target", "class", "-o", spec)
    assert "left out id: an identifier" in result.err
    assert "Size (cm): holds 'oops' (line 61)" in result.err
    assert count_training_rows(spec) == ROW_COUNT


def test_existing_spec_is_overwritten_only_with_force(cli, table_path):
    Path("a.json").write_text("mine")
    command = ("init", table_path, "--target", "class", "-o", "a.json", "--test", "0.25")
    assert (cli(*command).status, Path("a.json").read_text()) == (2, "mine")
    assert cli(*command, "--force").status == 0
    assert json.loads(Path("a.json").read_text())["data"] == {"train": "rows.csv", "test": 0.25}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "--target is required"),
        (("--target", "clas"), "Did you mean 'class'?"),
        (("--target", "class", "--type", "number"), "cannot be a number"),
        (("--target", "id", "--type", "binary"), "a binary has two classes"),
        (("--target", "class", "-o", "rows.csv", "--force"), "must not overwrite the spec's data"),
        (("--target", "class", "--test", "gone.csv"), "gone.csv: no such file"),
        (("--target", "class", "--set", "data.seperator=;"), "Did you mean 'separator'?"),
    ],
)
def test_invalid_arguments_exit_with_a_message(cli, table_path, arguments, message):
    result = cli("init", table_path, *arguments)
    assert result.status == 2
    assert message in result.err


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.text("aB1 :#'\"\n-[é\u2028\u201c", min_size=1, max_size=6).map("k{}".format),
        min_size=3,
        max_size=3,
        unique=True,
    )
)
def test_arbitrary_names_and_classes_round_trip_through_yaml(cli, table_path, strings):
    columns = {
        strings[0]: NUMBERS,
        f"{strings[1]}2": repeat_values(*strings),
        "y": repeat_values(f"{strings[2]}3", "other"),
    }
    pl.DataFrame(columns).write_parquet("odd.parquet")
    assert cli("init", "odd.parquet", "--target", "y", "-o", "odd.yaml", "--force").status == 0
    assert count_training_rows("odd.yaml") == ROW_COUNT


@pytest.mark.parametrize(
    ("file", "target", "rows", "inputs"),
    [
        ("as-published/AirQualityUCI.csv", "T", 9357, 14),
        ("as-published/AirQualityUCI.xlsx", "T", 9357, 14),
        ("as-published/SMSSpamCollection", "first", 5574, 1),
        ("as-published/breast-cancer-wisconsin.data", "last", 699, 9),
        ("as-published/housing.csv", "median_house_value", 20640, 9),
        ("as-published/mnist_5k.csv.gz", "785", 5000, 1),
        ("as-published/penguins.csv", "species", 344, 7),
        ("as-published/penguins-raw.csv", "species", 344, 13),
        ("cereal/cereal.csv", "calories", 77, 14),
        ("cereal/cereal_semicolon.csv", "calories", 77, 14),
    ],
)
def test_published_files_have_expected_row_and_input_counts(
    cli, shared_data, tmp_path, file, target, rows, inputs
):
    assert cli("init", shared_data / file, "--target", target, "-o", tmp_path / "a.yaml").status == 0
    spec = load_spec(tmp_path / "a.yaml")
    assert (len(read_table(spec.data.train, spec)), len(spec.inputs)) == (rows, inputs)


def test_air_quality_csv_and_workbook_agree(read, shared_data):
    inputs = {"Date": "date", "Time": "date", "co": {"type": "number", "column": "CO(GT)", "missing": -200}}
    text, workbook = (
        read(shared_data / f"as-published/AirQualityUCI.{kind}", **inputs) for kind in ("csv", "xlsx")
    )
    assert text == workbook
    assert [values[0] for values in text.values()] == [1078876800, 18 * 3600, 2.6]


def test_frame_with_integer_names_and_categorical_dtype_is_inferred():
    frame = pd.DataFrame({0: pd.Categorical(repeat_values(10, 20, 40)), 1: NUMBERS})
    assert infer_spec(frame, 1)["inputs"] == {"x0": {"type": "category", "column": "0"}}


def test_target_typo_and_possible_sentinel_are_reported(cli, table_path):
    pl.DataFrame({"x": [-1, *map(abs, NUMBERS[1:])], "y": ["yse", *LABELS[1:]]}, strict=False).write_csv(
        "a.csv"
    )
    stderr = cli("init", "a.csv", "--target", "y").err
    assert "such as 'yse' have only one or two rows" in stderr
    assert "x: has no negative number but -1" in stderr


def test_spec_is_extended_to_read_its_test_file(cli, table_path):
    pl.DataFrame({"x": NUMBERS, "y": repeat_values("a", "b", "c")}).write_csv("train.csv")
    Path("test.csv").write_text("Y;X\na;1\nb;pending\nd;2\n")
    stderr = cli("init", "train.csv", "--target", "y", "--test", "test.csv", "-o", "a.yaml").err
    assert "'pending' (line 3)" in stderr
    assert "a class at test.csv:4 that no training row has" in stderr
    spec = load_spec("a.yaml")
    assert (len(read_table(spec.data.test, spec)), spec.outputs["y"].classes) == (3, None)


@pytest.mark.parametrize(
    ("content", "message"),
    [("x\n1\n", "no column is named 'y'"), ("x,y\n1,maybe\n", "test.csv:2: y is 'maybe'")],
)
def test_invalid_test_file_is_rejected_by_init(cli, table_path, content, message):
    pl.DataFrame({"x": NUMBERS, "y": LABELS}).write_csv("train.csv")
    Path("test.csv").write_text(content)
    result = cli("init", "train.csv", "--target", "y", "--test", "test.csv")
    assert (result.status, message in result.err) == (2, True)


def test_column_of_case_variants_is_explained(cli, table_path, caplog):
    pl.DataFrame({"x": NUMBERS, "gene": repeat_values("AA", "Aa", "aa"), "y": LABELS}).write_csv("train.csv")
    cause = "the values ['AA', 'Aa', 'aa'] differ only in letter case"
    assert f"left out gene: {cause}" in cli("init", "train.csv", "--target", "y").err
    result = cli("init", "train.csv", "--target", "gene")
    assert (result.status, cause in result.err) == (2, True)
    caplog.clear()
    spec = load_spec({"inputs": {"gene": "category"}, "outputs": {"y": "binary"}})
    fit_preprocessing(spec, read_table("train.csv", spec))
    assert f"gene: {cause}" in caplog.text


def test_case_variants_of_a_target_are_explained(cli, table_path):
    pl.DataFrame({"x": NUMBERS, "gene": repeat_values("Aa", "aa", "Bb")}).write_csv("train.csv")
    assert "['Aa', 'aa'] differ only in letter case" in cli("init", "train.csv", "--target", "gene").err


@pytest.mark.parametrize(
    ("values", "is_explained"),
    [(["Aa", "aa", "Bb"], True), (["Yes", "yes", "no"], False), (list(string.ascii_letters), False)],
)
def test_case_variants_among_other_classes_are_explained(values, is_explained, caplog):
    spec = load_spec({"inputs": {"gene": "category"}, "outputs": {"y": "number"}})
    fit_preprocessing(spec, read_table({"gene": values, "y": list(range(len(values)))}, spec))
    assert ("differ only in letter case" in caplog.text) == is_explained


def test_name_unencodable_on_stdout_is_escaped(tmp_path):
    spec = {"inputs": {"나이": "number"}, "outputs": {"y": "number"}}
    (tmp_path / "나이.json").write_text(json.dumps(spec))
    command = [sys.executable, "-c", "from nnspec.cli.main import main; main()", "validate", "나이.json"]
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    assert b"\\ub098" in subprocess.check_output(command, cwd=tmp_path, env=environment)
