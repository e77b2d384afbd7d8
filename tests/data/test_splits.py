import numpy as np
import polars as pl
import pytest

import nnspec
from nnspec import NnspecError
from nnspec.data.preprocessing import fit_preprocessing
from nnspec.data.splits import DataSources
from nnspec.data.streaming import ParquetStream

SORTED_TABLE = {"x": np.arange(200.0), "y": ["a"] * 140 + ["b"] * 50 + ["c"] * 10}


def load_splits(rows, seed=0, **keys):
    spec = nnspec.load_spec({"inputs": {"x": "number"}, "outputs": {"y": "category"}} | keys)
    return DataSources(spec, rows).load_splits(seed)


def test_sorted_table_is_split_by_seed_and_stratified():
    data = {"test": 0.2, "validation": 0.1}
    first, repeated, other = (load_splits(SORTED_TABLE, seed, data=data) for seed in (0, 0, 1))
    assert np.bincount(first.test.get_categorical("y").codes).tolist() == [28, 10, 2]
    assert np.bincount(first.validation.get_categorical("y").codes).tolist() == [14, 5, 1]
    assert sorted(np.concatenate([table.line_numbers for table in first.tables.values()])) == list(
        range(1, 201)
    )
    assert (
        first.test.line_numbers.tolist()
        == repeated.test.line_numbers.tolist()
        != other.test.line_numbers.tolist()
    )


@pytest.mark.parametrize(
    ("keys", "row_count"),
    [({}, 200), ({"hidden": [4]}, 4), ({"hidden": [4], "data": {"validation": 0}}, 200)],
)
def test_no_rows_are_held_out_by_default(keys, row_count):
    table = {"x": np.arange(row_count), "y": np.arange(row_count) % 2}
    assert list(load_splits(table, **keys).tables) == ["train"]


def test_hidden_layers_get_validation_rows_and_no_test_rows():
    table = {"x": np.arange(5000), "y": np.arange(5000) % 2}
    assert list(load_splits(table, hidden=[4]).tables) == ["train", "validation"]


def test_single_row_class_stays_in_training():
    table = {"x": np.arange(11.0), "y": ["a"] * 10 + ["rare"]}
    assert all(11 in load_splits(table, seed, data={"test": 0.8}).train.line_numbers for seed in range(5))


def test_preprocessing_is_fitted_on_training_rows_alone():
    train = [{"x": 0, "c": "a", "y": 0}, {"x": 1, "c": "b", "y": 1}]
    data = {"train": {"rows": train}, "test": {"rows": [{"x": 100, "c": "z", "y": 5}]}}
    spec = nnspec.load_spec(
        {"inputs": {"x": "number", "c": "category"}, "outputs": {"y": "number"}, "data": data}
    )
    preprocessing = fit_preprocessing(spec, DataSources(spec).load_splits(0).train)
    assert (preprocessing.inputs["x"].mean, preprocessing.inputs["x"].upper) == ([0.5], [1])
    assert preprocessing.inputs["c"].classes == ["a", "b"]


def generate_train_table(kind, size=2, output="binary", seed=0, **keys):
    spec = {"inputs": {"x": {"type": "vector", "size": size}}, "outputs": {"y": output}}
    return (
        DataSources(nnspec.load_spec(spec | {"data": {"train": {"generate": kind, **keys}}}))
        .load_splits(seed)
        .train
    )


@pytest.mark.parametrize("kind", ["separable", "blobs", "xor", "moons", "spirals"])
def test_generated_data_is_seeded_and_balanced(kind):
    first, repeated, other = (generate_train_table(kind, seed=seed, rows=50) for seed in (0, 0, 1))
    assert np.array_equal(first.get_numeric("x"), repeated.get_numeric("x"))
    assert not np.array_equal(first.get_numeric("x"), other.get_numeric("x"))
    assert np.bincount(first.get_categorical("y").codes).tolist() == [25, 25]


@pytest.mark.parametrize(("size", "margin"), [(1, 0.3), (5, 0.1), (20, 0.01)])
def test_separable_data_has_its_reported_margin_and_radius(size, margin):
    from sklearn.svm import LinearSVC

    table = generate_train_table("separable", size, margin=margin)
    x, signs = (
        np.column_stack([table.get_numeric("x"), np.ones(200)]),
        2 * table.get_categorical("y").codes - 1,
    )
    (hyperplane,) = LinearSVC(C=1e4, fit_intercept=False, tol=1e-8, max_iter=10**5).fit(x, signs).coef_
    assert (
        np.min(signs * (x @ hyperplane)) / np.linalg.norm(hyperplane)
        >= 0.999 * table.dataset_statistics["margin"]
        >= 0.999 * margin
    )
    assert table.dataset_statistics["radius"] == pytest.approx(np.linalg.norm(x, axis=1).max())


def test_function_is_sampled_over_the_input_range():
    spec = {
        "inputs": {"x": {"type": "number", "range": [2, 3]}},
        "outputs": {"y": "number"},
        "data": {"train": {"generate": "function", "function": "2 * x + 1"}},
    }
    table = DataSources(nnspec.load_spec(spec)).load_splits(0).train
    assert 2 <= table.get_numeric("x").min() < table.get_numeric("x").max() <= 3
    np.testing.assert_allclose(table.get_numeric("y"), 2 * table.get_numeric("x") + 1)


@pytest.mark.parametrize(
    ("keys", "message"), [({"size": 3}, "has 2 input numbers"), ({"output": "number"}, "has classes")]
)
def test_generator_incompatible_with_spec_is_rejected(keys, message):
    with pytest.raises(NnspecError, match=message):
        generate_train_table("moons", **keys)


@pytest.mark.parametrize("input_range", [[0.2, 0.8], [0, 1e20]])
def test_integer_range_without_a_valid_integer_is_rejected(input_range):
    inputs = {"x": {"type": "number", "range": input_range, "integer": True}}
    data = {"train": {"generate": "function", "function": "x"}}
    with pytest.raises(NnspecError, match="must contain an integer"):
        load_splits(None, inputs=inputs, outputs={"y": "number"}, data=data)


def test_streamed_file_determines_vector_order_of_test_rows(tmp_path):
    frame = pl.DataFrame({"f_a": [1.0, 2.0], "f_b": [3.0, 4.0], "y": [0.0, 1.0]})
    train, test = tmp_path / "train.parquet", tmp_path / "test.parquet"
    frame.write_parquet(train)
    frame.select("y", "f_b", "f_a").write_parquet(test)
    inputs = {"f": {"type": "vector", "columns": "f_*"}}
    spec = nnspec.load_spec(
        {"inputs": inputs, "outputs": {"y": "number"}, "data": {"train": train, "test": test}}
    )
    assert ParquetStream(DataSources(spec), train, seed=0).splits.test.get_numeric("f").tolist() == [
        [1, 3],
        [2, 4],
    ]
