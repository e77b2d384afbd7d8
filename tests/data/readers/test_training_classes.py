"""The training classes, and not the other rows of a batch, decide how an ambiguous label is read."""

import numpy as np
import polars as pl
import pytest

import nnspec
from nnspec.data.preprocessing import fit_preprocessing
from nnspec.data.readers.tables import read_table
from nnspec.data.splits import DataSources
from nnspec.model.streaming import write_predictions


def build_model(kind, cells):
    spec = nnspec.load_spec({"inputs": {"c": kind}, "hidden": [], "outputs": {"y": "number"}})
    table = read_table({"c": cells, "y": np.arange(float(len(cells)))}, spec)
    network = nnspec.Network(spec, fit_preprocessing(spec, table))
    rng = np.random.default_rng(0)
    params = {name: rng.normal(size=value.shape) for name, value in network.init_numpy_params(0).items()}
    return nnspec.Model(spec, network.fitted, params)


@pytest.mark.parametrize(
    ("kind", "training_cells", "cells"),
    [
        ("category", ["None", "1", "2", "3+", ""], ["None", "1", "2"]),
        ("category", ["1", "2", "-", "2"], ["-", "1", "2"]),
        ("category", ["a", "b", ""], ["-", "1", "2"]),
        ("binary", ["None", "Some"], ["None", "Some", "other"]),
    ],
)
def test_prediction_is_independent_of_other_rows(kind, training_cells, cells, tmp_path):
    model = build_model(kind, training_cells)
    expected = [model.predict({"c": [cell]})["y"][0] for cell in cells]
    np.testing.assert_allclose(model.predict({"c": cells})["y"], expected, atol=1e-6)
    write_predictions(model, {"c": cells}, [], tmp_path / "predictions.csv")
    np.testing.assert_allclose(pl.read_csv(tmp_path / "predictions.csv")["y"], expected, atol=1e-6)


def test_test_split_keeps_a_class_of_the_training_split():
    def build_source(*cells):
        return {"rows": [{"c": cell, "y": 1.0} for cell in cells]}

    data = {"train": build_source("None", "1", "2", "3+"), "test": build_source("None", "1", "2")}
    spec = nnspec.load_spec({"inputs": {"c": "category"}, "outputs": {"y": "number"}, "data": data})
    assert DataSources(spec).load_splits(0).test.get_categorical("c").values == ["None", "1", "2"]


def test_comma_in_a_class_name_is_no_decimal_mark(tmp_path):
    model, path = build_model("category", ["2,5", "1,5", "3+"]), tmp_path / "new.csv"
    path.write_text("c;other\n2,5;0,5\n1,5;0,5\n")
    assert model.network.read_table(path, outputs="none").get_categorical("c").values == ["2,5", "1,5"]
