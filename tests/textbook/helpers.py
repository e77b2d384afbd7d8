"""Loaders for the specs in specs/textbook, and builders for small specs with explicit weights."""

from functools import cache
from pathlib import Path

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import nnspec

ROOT = Path(__file__).parents[2]
SPEC_DIRECTORY = ROOT / "specs" / "textbook"
SEED_COUNT = 20

fast_settings = settings(max_examples=25)


def get_spec_path(name):
    (path,) = SPEC_DIRECTORY.rglob(f"{name}.yaml")
    return path


def load_textbook_spec(name, overrides=None):
    """Load a spec without its claims, which may be invalid under `overrides`."""
    return nnspec.load_spec(get_spec_path(name), {"claims": {}, **(overrides or {})})


@cache
def compile_textbook_spec(name):
    return nnspec.compile(load_textbook_spec(name))


def make_spec(input_size, output, hidden=()):
    """Return a spec with a vector input `x` and an output `y`."""
    return {
        "inputs": {"x": {"type": "vector", "size": input_size}},
        "hidden": hidden,
        "outputs": {"y": output},
    }


def apply_spec(spec, x):
    """Return the output `y` for the rows `x` of a spec that declares all of its weights."""
    network = nnspec.compile(spec)
    return np.asarray(network.apply(network.init_numpy_params(0), {"x": x})["y"])


def dyadic_arrays(*shape, max_magnitude=4):
    """Return a strategy for arrays of multiples of 1/8, whose sums and products are exact in float32."""
    elements = st.integers(-8 * max_magnitude, 8 * max_magnitude)
    numerators = arrays(np.int32, shape, elements=elements, fill=st.nothing())
    return numerators.map(lambda array: array / np.float32(8))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def train_and_score(spec, metric, split="test"):
    """Train `spec` with `SEED_COUNT` seeds, and return each model's `metric` on `split`."""
    models = nnspec.train_runs(spec, SEED_COUNT)
    return np.array([compute_metric(model, metric, split) for model in models])


def compute_metric(model, metric, split):
    (output,) = model.score(split).outputs.values()
    return output.metrics[metric]
