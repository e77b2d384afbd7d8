import numpy as np
import polars as pl
import pytest


@pytest.fixture(scope="session")
def rents_path(tmp_path_factory):
    """200 rows in which rent rises with area, except that it drops beyond 80 square metres."""
    rng = np.random.default_rng(0)
    area, town = rng.uniform(20, 100, 200), rng.choice(["north", "south"], 200)
    rent = 10 * area + 100 * (town == "north") - 30 * np.maximum(area - 80, 0)
    path = tmp_path_factory.mktemp("rents") / "rents.csv"
    pl.DataFrame({"area": area, "town": town, "rent": rent}).write_csv(path)
    return path


@pytest.fixture
def rents_spec(rents_path):
    return {
        "inputs": {"area": {"type": "number", "range": [20, 100]}, "town": "category"},
        "hidden": [16],
        "outputs": {"rent": "number"},
        "data": {"train": str(rents_path), "test": 0.2},
        "training": {"epochs": 100},
    }
