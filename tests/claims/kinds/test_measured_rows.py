import polars as pl
import pytest

import nnspec
from nnspec.errors import NnspecError

# The model predicts 1 where x > 0. Group C has no positives, and one row has no group.
ROWS = {
    "x": [1, 1, -1, -1, 1, -1, 1, -1, 1],
    "y": [1, 0, 1, 0, 1, 0, 0, 0, 1],
    "region": ["A", "A", "a ", "A", "B", "B", "C", "C", None],
    "age": [20, 30, 40, 50, 60, 70, 80, None, 90],
    "member": [1, 1, 1, 0, 0, 0, 0, 0, 0],
    "joined": [f"{day}/01/2024" for day in range(11, 20)],
    "w": [3, 1, 1, 1, 1, 1, 1, 1, 1],
}


def build_spec(claim, **data):
    return {
        "inputs": {"x": "number"},
        "outputs": {"y": {"type": "binary", "weights": [1]}},
        "data": {"test": {"rows": pl.DataFrame(ROWS).to_dicts()}} | data,
        "claims": {"audit": claim},
    }


def check_claim(measured, data=None, **keys):
    (result,) = nnspec.check(build_spec({"measured": measured} | keys, **data or {}))
    return result


def test_metric_is_a_vector_over_sorted_groups():
    result = check_claim("min(accuracy) >= 0.5", group_by="region")
    assert result.verdict == "tested"
    assert result.details["groups"] == ["A", "B", "C", "(missing)"]
    assert result.details["values"] == {"accuracy": [0.5, 1, 0.5, 1]}
    assert result.details["group_rows"] == [4, 2, 2, 1]
    assert '["A": 4 rows, "B": 2 rows, "C": 2 rows, "(missing)": 1 row]' in result.description


@pytest.mark.parametrize(
    ("condition", "keys", "verdict"),
    [
        ("all(accuracy > 0.5)", {}, "refuted"),
        ("accuracy['B'] == 1 and accuracy[0] == 0.5", {}, "tested"),
        ("max(tpr) - min(tpr) <= 0.5", {"where": "region in ['A', 'B']"}, "tested"),
        ("max(tpr) - min(tpr) < 0.5", {"where": "region in ['A', 'B']"}, "refuted"),
        ("max(tpr) - min(tpr) <= 0.1", {"where": "region == 'A'"}, "inconclusive"),
        ("tpr['A'] >= tpr['B'] - 0.1", {}, "refuted"),
        ("tpr[1] - tpr[0] <= 0.5", {}, "tested"),
        ("any(tpr > 0.5)", {}, "inconclusive"),
        ("min(recall) <= 0.1", {}, "inconclusive"),
        ("accuracy['1'] == 0.625 and accuracy['3'] == 1", {"group_by": "w"}, "tested"),
        ("accuracy[1] < accuracy[0]", {"group_by": "member"}, "tested"),
        ("all(selection_rate == [0, 1])", {"group_by": "x"}, "tested"),
        ("all(selection_rate == [0.4, 0.75])", {"group_by": "y"}, "tested"),
    ],
)
def test_grouped_verdict(condition, keys, verdict):
    assert check_claim(condition, **{"group_by": "region"} | keys).verdict == verdict


def test_undefined_metric_names_its_group():
    result = check_claim("max(tpr) - min(tpr) <= 0.9", group_by="region")
    assert not result.passed
    assert 'do not define the metric for region ["C"]' in result.description


@pytest.mark.parametrize(
    ("where", "accuracy"),
    [
        ("age >= 50", 4 / 5),
        ("age in [20, 30]", 1 / 2),
        ("missing(age)", 1),
        ("member", 1 / 3),
        ("not member and x > 0", 2 / 3),
        ("region != 'A'", 4 / 5),
        ("joined < '2024-01-14'", 1 / 3),
    ],
)
def test_where_reads_columns_that_are_not_inputs(where, accuracy):
    assert check_claim("accuracy > 0.1", where=where).details["values"]["accuracy"] == pytest.approx(accuracy)


@pytest.mark.parametrize("dtype", [pl.Float32, pl.Float64])
@pytest.mark.parametrize("where", ["x <= 0.1", "ratio <= 0.1", "x in [0, 0.1]", "not 0.1 < ratio < 1"])
def test_where_selects_the_same_rows_in_any_precision(where, dtype, tmp_path):
    values = pl.Series([0, 0.1, 0.1, 0.2], dtype=dtype)
    pl.DataFrame({"x": values, "ratio": values, "y": [1, 0, 0, 1]}).write_parquet(tmp_path / "rows.parquet")
    result = check_claim("accuracy > 0.5", {"test": str(tmp_path / "rows.parquet")}, where=where)
    assert result.verdict == "refuted"
    assert "on 3 test rows" in result.description


def test_group_metrics_are_weighted():
    result = check_claim("tpr['A'] == 0.75", {"sample_weight": "w"}, group_by="region")
    assert result.verdict == "tested"


@pytest.mark.parametrize(
    ("condition", "keys", "message"),
    [
        ("min(tpr) > 0.5", {"group_by": "regoin"}, "(?s)no column is named 'regoin'.*region"),
        ("tpr > 0.5", {"where": "agee > 3"}, "(?s)'agee'.*age"),
        ("tpr > 0.5", {"where": "region == 'D'"}, "region has no class 'D'"),
        ("tpr['D'] > 0.5", {"group_by": "region"}, "has no class 'D'"),
        ("tpr > 0.5", {"group_by": "region"}, "Wrap it in all"),
        ("min(tpr) >= 0", {"group_by": "region"}, "cannot fail"),
        ("tpr['A'] >= tpr[0]", {"group_by": "region"}, "cannot fail"),
        ("accuracy[1] > 0.5", {"group_by": "w"}, "the group 1 has the index 0"),
        ("all(tpr <= 1)", {"group_by": "region"}, "cannot fail"),
        ("brier >= 0", {"where": "member"}, "cannot fail"),
        ("parameters < 3", {"group_by": "region"}, "has no metric"),
        ("deviance < 3", {}, "a binary output has no deviance"),
    ],
)
def test_invalid_claim_is_reported(condition, keys, message):
    with pytest.raises(NnspecError, match=message):
        check_claim(condition, **keys)


def test_stored_metric_does_not_answer_for_other_weights_or_groups(tmp_path):
    path, model_path = tmp_path / "rows.csv", tmp_path / "model.safetensors"
    pl.DataFrame(ROWS).write_csv(path)
    spec = build_spec({"measured": "brier < 0.9"}, train=str(path), test=str(path))
    model = nnspec.train(spec | {"outputs": {"y": "binary"}})
    model.save(model_path)
    grouped = {"claims.audit": {"measured": "max(brier) < 0.9", "group_by": "region"}}
    assert nnspec.check(model, overrides=grouped)
    assert nnspec.check(model_path, overrides=grouped)
    path.unlink()
    assert nnspec.check(model_path)
    for overrides in (grouped, {"data.sample_weight": "w"}):
        with pytest.raises(NnspecError, match="cannot be found"):
            nnspec.check(model_path, overrides=overrides)


def test_group_that_a_run_lacks_is_undefined_in_that_run():
    rows = [{"x": index % 2, "y": index % 2, "town": index // 4} for index in range(24)]
    data = {"train": {"rows": rows}, "test": {"share": 0.33, "group_by": "town"}}
    spec = build_spec({"measured": "min(accuracy) > 0.9", "group_by": "town", "runs": 3}, **data)
    (result,) = nnspec.check(spec | {"outputs": {"y": "binary"}})
    assert result.verdict == "inconclusive"
    assert [values.count(1) for values in result.details["values"]["accuracy"]] == [2, 2, 2]


def test_na_beside_region_codes_is_a_group():
    rows = [{"x": 1, "y": 1, "region": region} for region in ("EU", "NA", "APAC", None)]
    result = check_claim("min(accuracy) > 0.5", {"test": {"rows": rows}}, group_by="region")
    assert result.details["groups"] == ["APAC", "EU", "NA", "(missing)"]


@pytest.mark.parametrize(
    "where",
    [
        "v[0] <= 0.1",
        "max(v) <= 0.1",
        "abs(v[1]) <= 0.1",
        "-v[1] >= -0.1",
        "all(v <= [0.1, 0.3])",
        "all(v[0:2] <= 0.1)",
        "max(v[0], v[1]) <= 0.1",
        "v[0] <= (0.1 if v[1] >= 0.05 else 0)",
        "(v[0] if v[1] > 0 else v[1]) <= 0.1",
    ],
)
def test_robust_selects_the_rows_of_a_float32_vector_at_its_threshold(where, tmp_path):
    values = pl.Series([0.05, 0.1, 0.1, 0.2], dtype=pl.Float32)
    pl.DataFrame({"v0": values, "v1": values, "y": [1] * 4}).write_parquet(tmp_path / "rows.parquet")
    spec = {
        "inputs": {"v": {"type": "vector", "columns": ["v0", "v1"], "range": [0, 1]}},
        "outputs": {"y": {"type": "binary", "weights": [1, 1], "bias": -0.19}},
        "data": {"test": str(tmp_path / "rows.parquet")},
        "claims": {"stable": {"robust": {"output": "y", "radius": 0.01}, "where": where}},
    }
    (result,) = nnspec.check(spec)
    assert (result.verdict, result.cases) == ("refuted", 3)


def test_robust_selects_the_rows_of_a_float32_column_at_its_threshold(tmp_path):
    values = pl.Series([0.05, 0.1, 0.1, 0.2], dtype=pl.Float32)
    pl.DataFrame({"x": values, "y": [1] * 4}).write_parquet(tmp_path / "rows.parquet")
    claim = {"robust": {"output": "y", "radius": 0.01}, "where": "x <= 0.1"}
    (result,) = nnspec.check(build_spec(claim, test=str(tmp_path / "rows.parquet")))
    assert result.details["rows"]["proved"] == 3


@pytest.mark.parametrize(
    ("where", "row_count"), [("ratio <= 0.1", 3), ("ratio <= 1 / 10", 3), ("ratio > 0.49999999", 1)]
)
def test_float32_column_with_a_missing_value_keeps_its_rows_at_a_threshold(where, row_count, tmp_path):
    values = pl.Series([0.05, 0.1, 0.1, 0.5, None], dtype=pl.Float32)
    pl.DataFrame({"x": [1] * 5, "ratio": values, "y": [1] * 5}).write_parquet(tmp_path / "rows.parquet")
    result = check_claim("accuracy > 0.5", {"test": str(tmp_path / "rows.parquet")}, where=where)
    assert f"on {row_count} test row" in result.description


@pytest.mark.parametrize(("where", "row_count"), [("x == limit", 3), ("x != limit", 1)])
def test_equal_cells_of_two_float32_columns_are_equal(where, row_count, tmp_path):
    rows = pl.DataFrame({"x": [0.1, 0.2, 0.5, 0.7], "limit": [0.1, 0.2, 0.5, 0.8], "y": [1] * 4})
    rows.cast({pl.Float64: pl.Float32}).write_parquet(tmp_path / "rows.parquet")
    result = check_claim("accuracy > 0.5", {"test": str(tmp_path / "rows.parquet")}, where=where)
    assert f"on {row_count} test row" in result.description


def test_threshold_between_large_integers_is_not_rounded():
    rows = [{"x": x, "y": 1} for x in (123_456_784, 123_456_792, 123_456_800)]
    result = check_claim("accuracy > 0.5", {"test": {"rows": rows}}, where="x < 123456792.5")
    assert "on 2 test rows" in result.description
