from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nnspec
from nnspec.data.partitions import generate_folds
from nnspec.data.splits import DataSources
from nnspec.errors import NnspecError
from nnspec.spec.loading import load_spec

KEY_LISTS = st.lists(st.integers(0, 12), min_size=6, max_size=60).filter(lambda keys: len(set(keys)) >= 4)


def build_spec(data, **sections):
    return load_spec({"inputs": {"x": "number"}, "outputs": {"y": "number"}, "data": data} | sections)


def build_columns(keys):
    """Return a table whose input `x` is the row's index."""
    return {"x": list(range(len(keys))), "y": [index % 3 for index in range(len(keys))], "key": list(keys)}


def get_split_keys(splits, keys):
    indices = {split: table.get_numeric("x")[:, 0].astype(int) for split, table in splits.tables.items()}
    assert sorted(np.concatenate(list(indices.values()))) == list(range(len(keys)))
    return {split: [keys[index] for index in rows] for split, rows in indices.items()}


@settings(max_examples=40)
@given(KEY_LISTS, st.sampled_from(["order_by", "group_by"]), st.floats(0.01, 0.6), st.integers(0, 9))
def test_equal_keys_stay_in_one_split(keys, option, share, seed):
    spec = build_spec({"test": {"share": share, option: "key"}})
    split_keys = get_split_keys(DataSources(spec, build_columns(keys)).load_splits(seed), keys)
    assert set(split_keys["train"]).isdisjoint(split_keys["test"])
    largest_block = max(map(keys.count, keys))
    assert abs(len(split_keys["test"]) - share * len(keys)) <= largest_block + 1
    if option == "order_by":
        assert max(split_keys["train"]) < min(split_keys["test"])


@settings(max_examples=40)
@given(KEY_LISTS, st.sampled_from(["order_by", "group_by"]))
def test_folds_keep_groups_whole_and_never_train_on_the_future(keys, option):
    spec, keys = build_spec({"test": {"share": 0.2, option: "key"}}), np.array(keys)
    table = DataSources(spec, build_columns(keys)).load_table("train", 0)
    folds = list(generate_folds(spec, table, 3, seed=0))
    for is_train, is_held_out in folds:
        assert is_train.any()
        assert is_held_out.any()
        assert set(keys[is_train]).isdisjoint(keys[is_held_out])
        assert option == "group_by" or keys[is_train].max() < keys[is_held_out].min()
    fold_counts = sum(is_held_out.astype(int) for _, is_held_out in folds)
    assert set(fold_counts) == ({1} if option == "group_by" else {0, 1})


@pytest.mark.parametrize("validation", [{}, {"validation": 0.1}])
def test_validation_rows_precede_test_rows_by_date_and_not_by_text(validation):
    days = [date(2023, 11, 1) + timedelta(int(day)) for day in np.random.default_rng(0).permutation(100)]
    spec = build_spec({"test": {"share": 0.2, "order_by": "key"}} | validation, hidden=[4])
    splits = DataSources(spec, build_columns([f"{day:%d/%m/%Y}" for day in days])).load_splits(0)
    train, validation, test = get_split_keys(splits, days).values()
    assert (len(train), len(validation), len(test)) == (70, 10, 20)
    assert max(train) < min(validation)
    assert max(validation) < min(test)


def test_spellings_of_a_group_and_rows_without_one_stay_together():
    keys = ["Ann", " ann", None, "Bo", "BO", None, "Cy", "cy ", "Di", "DI"]
    spec = build_spec({"test": {"share": 0.4, "group_by": "key"}})
    sources, test_sets = DataSources(spec, build_columns(keys)), set()
    for seed in range(5):
        train, test = get_split_keys(
            sources.load_splits(seed), [str(key).strip().lower() for key in keys]
        ).values()
        assert set(train).isdisjoint(test)
        test_sets.add(frozenset(test))
    assert len(test_sets) > 1


@pytest.mark.parametrize(
    ("test", "keys", "message"),
    [
        ({"order_by": "key"}, [1, None, 3], "data:2.*key is missing"),
        ({"order_by": "key"}, ["2024-01-01", "2024-01-02", "soon"], "data:3.*'soon'"),
        ({"order_by": "key"}, ["03.2021", "11.2020", "01.2022"], "dates with the year last"),
        ({"order_by": "key"}, ["01022021", "31012021", "15122020"], "dates with the year last"),
        ({"order_by": "key"}, [7, 7, 7], "too few distinct values of key"),
        ({"group_by": "key"}, ["a", "a", "a"], "too few distinct values of key"),
        ({"group_by": "keys"}, [1, 2, 3], "(?s)no column is named 'keys'.*'key'"),
        ({"group_by": "key", "order_by": "key"}, [1, 2, 3], "exclude each other"),
    ],
)
def test_invalid_split_column_is_reported(test, keys, message):
    with pytest.raises(NnspecError, match=message):
        DataSources(build_spec({"test": {"share": 0.3} | test}), build_columns(keys)).load_splits(0)


@pytest.mark.parametrize("option", ["order_by", "group_by"])
def test_saved_model_restores_its_splits_and_streaming_is_rejected(tmp_path, option):
    keys = np.random.default_rng(0).integers(12, size=60).tolist()
    pl.DataFrame(build_columns(keys)).write_parquet(tmp_path / "rows.parquet")
    data = {"train": str(tmp_path / "rows.parquet"), "test": {"share": 0.25, option: "key"}}
    model = nnspec.train(build_spec(data, training={"seed": 3}))
    model.save(tmp_path / "model.safetensors")
    restored = nnspec.load_model(tmp_path / "model.safetensors")
    assert get_split_keys(restored.splits, keys) == get_split_keys(model.splits, keys)
    assert len(restored.predict({"x": 1})) == 1
    with pytest.raises(NnspecError, match="a split by key needs all rows in memory"):
        nnspec.train(build_spec(data | {"stream": True}))
