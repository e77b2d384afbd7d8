import pandas as pd
import pytest

from nnspec.data.readers.tables import read_table
from nnspec.data.schema_inference.inferred_spec import infer_spec
from nnspec.spec.loading import load_spec


def build_rows(*labels):
    return {
        "x": [index % len(labels) + index / 200 for index in range(60)],
        "y": [*labels] * (60 // len(labels)),
    }


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["NA", "EU", "APAC"], ["APAC", "EU", "NA"]),
        (["NA", "EMEA"], ["EMEA", "NA"]),
        (["NA", "yes", "no"], ["no", "yes"]),
        (["NA", "YES", "NO"], ["NO", "YES"]),
        (["NA", "LOW", "HIGH"], ["HIGH", "LOW"]),
        (["NA", "M", "F"], ["F", "M"]),
        (["'1'", "'-1'"], ["'-1'", "'1'"]),
        (["b'+1'", "b'-1'"], ["b'-1'", "b'+1'"]),
        (["class 1", "class -1"], ["class -1", "class 1"]),
        (["'fraud'", "'not fraud'"], ["'not fraud'", "'fraud'"]),
        (["True", "False"], ["False", "True"]),
        (["TRUE", "FALSE", "NA"], ["FALSE", "TRUE"]),
        (["True", "False", "Maybe"], ["False", "Maybe", "True"]),
        (["true", "false"], [False, True]),
        ([True, False], [False, True]),
        ([1, 0], [0, 1]),
    ],
)
def test_infer_spec_lists_target_classes(labels, expected):
    rows = build_rows(*labels)
    for source in (rows, pd.DataFrame(rows)):
        assert repr(infer_spec(source, "y")["outputs"]["y"]["classes"]) == repr(expected)


def test_predictions_keep_target_letter_case(cli, tmp_path):
    data_path, spec_path = tmp_path / "rows.csv", tmp_path / "spec.yaml"
    pd.DataFrame(build_rows(False, True)).to_csv(data_path, index=False)
    cli("init", data_path, "--target", "y", "-o", spec_path)
    lines = cli("predict", spec_path, data_path).out.splitlines()
    assert [line.split(",")[0] for line in lines[1:3]] == ["False", "True"]


def test_inferred_input_keeps_region_code_na():
    assert infer_spec(build_rows("NA", "EU", "SA"), "x")["inputs"]["y"]["classes"] == [
        "EU",
        "NA",
        "SA",
    ]


@pytest.mark.parametrize(
    ("other", "missing", "expected"), [("EU", [], 0), ("EU", ["NA"], -1), ("cat", [], -1)]
)
def test_training_data_determines_whether_na_is_class(other, missing, expected):
    spec = load_spec({"inputs": {"x": "number"}, "outputs": {"y": "category"}, "data": {"missing": missing}})
    train = read_table(build_rows("NA", other, "US"), spec)
    test = read_table({"x": [0], "y": ["NA"]}, spec, column_formats=train.column_formats)
    assert [table.get_categorical("y").codes[0] for table in (train, test)] == [expected, expected]
