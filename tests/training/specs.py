"""Specs and data for the training tests. They have the same shapes, so they share compilations."""

import socket

import numpy as np


def make_ring_data(row_count=300, seed=0):
    """Return points labeled by a noisy circle, with an irrelevant categorical input."""
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(2, row_count))
    inside = np.hypot(a, b) + rng.normal(0, 0.1, row_count) < 1.2
    return {
        "a": a,
        "b": b,
        "c": rng.choice(["x", "y", "z"], row_count).tolist(),
        "inside": inside.astype(int),
    }


def make_ring_spec(hidden=(16,), data=None, **training):
    number = {"type": "number", "bins": 0}
    defaults = {"optimizer": "adamw", "learning_rate": 0.03, "weight_decay": 0.01, "schedule": "cosine"}
    return {
        "inputs": {"a": number, "b": number, "c": "category"},
        "hidden": list(hidden),
        "outputs": {"inside": "binary"},
        "data": {"validation": 0.2} | (data or {}),
        "training": defaults
        | {"batch_size": 32, "epochs": 40, "early_stopping": {"patience": 10_000}}
        | training,
    }


def make_linear_spec(output=None, **training):
    """Return a spec for SGD from declared weights, whose updates have a closed form."""
    return {
        "inputs": {"x": "number"},
        "outputs": {"y": {"type": "number", "weights": [[0]]} | (output or {})},
        "training": {"optimizer": "sgd", "learning_rate": 0.1, "schedule": "constant", "epochs": 1}
        | training,
    }


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def assert_same_weights(actual, expected, tolerance=0.0):
    assert actual.params.keys() == expected.params.keys()
    for name, array in actual.params.items():
        np.testing.assert_allclose(array, expected.params[name], rtol=0, atol=tolerance, err_msg=name)
