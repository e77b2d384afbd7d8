"""Small convolutional specs, data and models, shared by the tests of every consumer."""

import numpy as np

import nnspec

SHAPE = (7, 6, 2)
SIZE = 7 * 6 * 2
ALL_LAYERS = [
    {"type": "conv2d", "filters": 4, "kernel_size": [3, 2], "activation": "linear"},
    "batch_norm",
    "activation",
    {"type": "max_pool", "size": 2, "padding": "same"},
    "batch_norm",
    {"type": "residual", "layers": [{"type": "conv2d", "filters": 4, "groups": 2, "activation": "tanh"}]},
    {"type": "residual", "layers": [{"type": "conv2d", "filters": 3, "stride": 2}], "activation": "relu"},
    {"type": "avg_pool", "size": 2, "stride": 1, "padding": 1},
    "layer_norm",
    "global_avg_pool",
    "dropout",
    {"type": "residual", "layers": [5, "dropout"]},
    4,
]
SMALL_LAYERS = [{"type": "conv2d", "filters": 4}, "max_pool", 8]


def build_spec(hidden, **sections):
    """Return a spec whose image lies between a number and a category."""
    inputs = {
        "age": {"type": "number", "range": [0, 100]},
        "pixels": {"type": "vector", "shape": list(SHAPE), "range": [0, 255]},
        "site": {"type": "category", "classes": ["a", "b"]},
    }
    return {"inputs": inputs, "hidden": hidden, "outputs": {"y": "number"}} | sections


def generate_rows(row_count, seed=0):
    """Return rows whose target is the age plus 100 if the image has a bright horizontal bar."""
    rng = np.random.default_rng(seed)
    images = rng.uniform(0, [60, 120], (row_count, *SHAPE))
    has_bar, age = rng.random(row_count) < 0.5, rng.uniform(0, 100, row_count)
    for image, is_horizontal in zip(images, has_bar, strict=True):
        (image if is_horizontal else image.swapaxes(0, 1))[rng.integers(6), :6] = 255
    site = rng.choice(["a", "b"], row_count).tolist()
    return {"age": age, "pixels": images.reshape(row_count, -1), "site": site, "y": age + 100 * has_bar}


def build_model(hidden, **sections):
    """Return a model with fitted scales and random parameters, batch norm's statistics included."""
    network, rng = nnspec.compile(build_spec(hidden, **sections), generate_rows(40)), np.random.default_rng(1)
    params = {
        name: np.float32(rng.uniform(0.5 if "variance" in name else -0.7, 0.7, array.shape))
        for name, array in network.init_numpy_params(0).items()
    }
    return nnspec.Model(network.spec, network.fitted, params)
