"""A small table with every kind of input and output, and specs that enforce claims on it."""

import numpy as np
import polars as pl

import nnspec
from nnspec.data.splits import DataSources
from nnspec.training.train import train_from_sources

TIERS = ["bronze", "silver", "gold"]
INPUTS = {
    "x": {"type": "number", "range": [0, 10]},
    "price": {"type": "number", "range": [1, 1000]},
    "age": {"type": "number", "range": [18, 80], "integer": True},
    "gap": {"type": "number", "range": [-3, 3]},
    "member": {"type": "binary", "classes": ["no", "yes"]},
    "tier": {"type": "category", "classes": TIERS},
}
OUTPUTS = {
    "y": {"type": "number"},
    "z": {"type": "number"},
    "ok": {"type": "binary", "classes": [0, 1], "cutoff": 0.7},
    "grade": {"type": "category", "classes": ["a", "b", "c", "d"]},
    "v": {"type": "vector", "columns": ["v0", "v1", "v2"]},
}


def generate_rows(row_count, seed=0):
    """Return rows in which `gap`, `member` and `tier` are sometimes missing, and thresholds are often met."""
    rng = np.random.default_rng(seed)
    x, age = rng.uniform(0, 10, row_count), rng.integers(18, 81, row_count)
    x = np.where(rng.random(row_count) < 0.3, x.round(), x)
    noise = rng.normal(size=(6, row_count))
    columns = {
        "x": x,
        "price": rng.uniform(1, 1000, row_count),
        "age": age,
        "gap": rng.choice([*np.linspace(-3, 3, 13).tolist(), None], row_count).tolist(),
        "member": rng.choice(["no", "yes", "yes", None], row_count).tolist(),
        "tier": rng.choice([*TIERS, *TIERS, None], row_count).tolist(),
        "y": 100 + 50 * np.sin(x) + 10 * noise[0],
        "z": age + 20 * noise[1],
        "ok": (np.sin(x) + noise[2] > 0).astype(int),
        "grade": np.array(list("abcd"))[np.clip(x / 3 + noise[3], 0, 3).astype(int)],
        **{f"v{index}": 0.3 + 0.3 * noise[3 + index] for index in range(3)},
    }
    return pl.DataFrame(columns)


def build_spec(claims, **keys):
    enforced = {f"claim {index}": {**claim, "enforce": True} for index, claim in enumerate(claims)}
    document = {"inputs": INPUTS, "hidden": [12, 12], "outputs": OUTPUTS, "claims": enforced}
    return nnspec.load_spec(document | {"training": {"epochs": 2, "early_stopping": False}} | keys)


def build_random_model(claims, seed=0, gain=3.0, **keys):
    """Return a model with large random weights, which breaks every claim that its structure allows."""
    network, rng = nnspec.compile(build_spec(claims, **keys), generate_rows(200)), np.random.default_rng(seed)
    params = {
        name: array if name.endswith("variance") else gain * array + rng.normal(0, 0.3, array.shape)
        for name, array in network.init_numpy_params(seed).items()
    }
    params = network.architecture.constrain_params(
        {name: np.float32(array) for name, array in params.items()}
    )
    return nnspec.Model(network.spec, network.fitted, params, network=network)


def train_model(claims, **keys):
    return train_from_sources(DataSources(build_spec(claims, **keys), generate_rows(200)))
