"""What `init` infers about the target: counts, the columns that determine it, and the order in time."""

import numpy as np
import polars as pl
import pytest

from nnspec.data.schema_inference.inferred_spec import build_inferred_spec
from nnspec.data.schema_inference.rendering import build_full_document
from nnspec.spec.schema.read_options import ReadOptions

ROW_COUNT = 600
rng = np.random.default_rng(0)
A, B, C, NOISE = rng.uniform(1, 100, (4, ROW_COUNT)).round(2)
STATUS = rng.choice(["paid", "current", "late", "written off"], ROW_COUNT)
IS_BAD = np.isin(STATUS, ["late", "written off"])
DAYS = np.datetime64("2020-01-01") + np.arange(ROW_COUNT).astype("timedelta64[D]")


def infer_spec(columns, target="y"):
    return build_inferred_spec({"a": A, "b": B, "c": C} | columns, target, None, ReadOptions())


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("y", rng.poisson(1.5, ROW_COUNT), "number"),
        ("y", rng.poisson(4, ROW_COUNT) * (NOISE > 50), "number"),
        ("y", rng.geometric(0.6, ROW_COUNT).clip(max=5), "number"),
        ("n_rooms", rng.integers(1, 5, ROW_COUNT), "number"),
        ("visits", rng.integers(0, 3, ROW_COUNT), "number"),
        ("status", rng.integers(0, 3, ROW_COUNT), "category"),
        ("y", rng.integers(0, 10, ROW_COUNT), "category"),
        ("y", rng.choice(6, ROW_COUNT, p=[0.3, 0.3, 0.02, 0.3, 0.04, 0.04]), "category"),
        ("label", rng.poisson(1.5, ROW_COUNT), "category"),
    ],
)
def test_a_count_is_a_number(name, values, expected):
    assert infer_spec({name: values}, name).outputs[name].type == expected


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"y": A + B}, [["a", "b"]]),
        ({"y": (1.2 * A - C + 5).round(1)}, [["a", "c"]]),
        ({"y": np.where(np.arange(ROW_COUNT) == 7, 900, A + B)}, [["a", "b"]]),
        ({"y": (A * B).round(2)}, [["a", "b"]]),
        ({"y": A / C}, [["a", "c"]]),
        ({"y": np.log(B)}, [["b"]]),
        ({"y": A > 60}, [["a"]]),
        ({"y": A > B}, [["a", "b"]]),
        ({"status": STATUS, "y": IS_BAD}, [["status"]]),
        ({"status": STATUS, "y": np.where(IS_BAD, 2.5, 7.5)}, [["status"]]),
        ({"recovered": np.where(IS_BAD, NOISE, np.nan), "y": IS_BAD}, [["recovered"]]),
        ({"y": A + B + NOISE / 20}, []),
        ({"y": A + NOISE / 2 > 70}, []),
        ({"status": STATUS, "y": np.sort(IS_BAD)}, []),
        ({"status": STATUS, "y": np.arange(ROW_COUNT) < 3}, []),
        ({"y": NOISE * (np.arange(ROW_COUNT) < 5)}, []),
        ({"a": A[:300].repeat(2), "y": NOISE[:300].repeat(2)}, []),
    ],
)
def test_columns_that_determine_the_target_are_found(columns, expected):
    assert [leak.columns for leak in infer_spec(columns).leaks] == expected


def test_public_tables_have_no_leaks(shared_data):
    paths = sorted((shared_data / "tables").glob("*-train.parquet"))
    assert paths
    assert [
        path.name for path in paths if build_inferred_spec(path, "target", None, ReadOptions()).leaks
    ] == []


def test_init_names_a_leak_and_keeps_its_columns(cli, tmp_path):
    pl.DataFrame({"a": A, "b": B, "c": C, "y": A + B}).write_csv(tmp_path / "table.csv")
    result = cli("init", tmp_path / "table.csv", "--target", "y")
    assert "a, b: determine the target as a weighted sum" in result.err
    assert "  a: number" in result.out
    assert "# a, b: determine" in result.out


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"Sale date": DAYS.astype(str)}, "sale_date"),
        ({"day": DAYS[::-1]}, "day"),
        ({"day": np.tile(DAYS[:200], 3)}, "day"),
        ({"year": 1990 + np.arange(ROW_COUNT) // 20}, "year"),
        ({"month": np.arange(ROW_COUNT) // 10 % 12}, None),
        ({"day": rng.permutation(DAYS)}, None),
        ({"day": [*DAYS[1:].astype(str), None]}, None),
    ],
)
def test_rows_in_time_order_are_validated_on_the_latest(columns, expected):
    data = build_full_document(infer_spec(columns | {"y": NOISE}), {"train": "table.csv"})["data"]
    assert data.get("validation") == (expected and {"share": 0.1, "order_by": expected})


def test_a_test_fraction_is_the_latest_too():
    data = build_full_document(infer_spec({"day": DAYS, "y": NOISE}), {"train": "table.csv", "test": 0.2})[
        "data"
    ]
    assert data == {"train": "table.csv", "test": {"share": 0.2, "order_by": "day"}}
