"""Small specs and helpers that the tests of claims share."""

import numpy as np

import nnspec
from nnspec.claims.falsification.falsifier import SearchConfig
from nnspec.claims.kinds.universal import build_property
from nnspec.pipeline.context import CheckContext

XNOR = {
    "inputs": {"x1": "binary", "x2": "binary"},
    "hidden": [{"activation": "sigmoid", "weights": [[20, 20], [-20, -20]], "bias": [-30, 10]}],
    "outputs": {"y": {"type": "binary", "weights": [[20, 20]], "bias": [-10]}},
}
LINE = {
    "inputs": {"x": {"type": "number", "range": [-100, 100]}, "z": {"type": "number", "range": [0, 1]}},
    "outputs": {
        "y": {"type": "number", "weights": [2, 0], "bias": 1},
        "s": {"type": "number", "activation": "sigmoid", "weights": [1, 0]},
    },
}
SHOP = {
    "inputs": {
        "size": {"type": "number", "range": [0, 10], "integer": True},
        "colour": {"type": "category", "classes": ["red", "green", "blue"]},
        "v": {"type": "vector", "size": 2, "range": [-1, 1]},
    },
    "outputs": {
        "kind": {
            "type": "category",
            "classes": ["a", "b"],
            "weights": [[1, 0, 0, 9, 0, 0], [0, 5, 5, 0, 1, 0]],
        },
        "sum": {"type": "number", "weights": [1, 0, 0, 0, 2, 3]},
    },
}


def check_single_claim(spec, **claim):
    (result,) = nnspec.check(spec | {"claims": {"it": claim}})
    return result


def build_single_property(spec, **claim):
    context = CheckContext(spec | {"claims": {"it": claim}}, SearchConfig())
    parsed = context.parse_claim("it", context.model)
    return build_property(context.model, context.build_domain(context.model, parsed), parsed)


def make_violating_spec(seed, shape):
    """Return a spec on [0, 1]^8 whose output is concave, and positive in a millionth of the box.

    That region is a `cross` (an L1 ball) with a random rotation, or a `cube`, for which ReLUs take a maximum.
    """
    rng = np.random.default_rng(seed)
    if shape == "cross":
        radius = (1e-6 * 40320) ** (1 / 8) / 2  # its volume is (2r)^8 / 8!
        basis, center = np.linalg.qr(rng.normal(size=(8, 8)))[0], rng.uniform(radius, 1 - radius, 8)
    else:
        radius = 1e-6 ** (1 / 8) / 2
        basis, center = np.eye(8), rng.uniform(radius, 1 - radius, 8)
    first_weights = np.vstack([basis, -basis])
    hidden, readout = (
        [{"weights": first_weights, "bias": -first_weights @ center}],
        np.hstack([np.eye(8)] * 2),
    )
    while shape == "cube" and len(readout) > 1:  # max(a, b) = a + relu(b - a), where a is not negative
        half = len(readout) // 2
        hidden.append({"weights": np.vstack([readout[:half], readout[half:] - readout[:half]])})
        readout = np.hstack([np.eye(half)] * 2)
    return {
        "inputs": {"x": {"type": "vector", "size": 8, "range": [0, 1]}},
        "hidden": hidden,
        "outputs": {"y": {"type": "number", "weights": -readout.sum(axis=0), "bias": radius}},
        "claims": {"never positive": {"always": "y <= 0"}},
    }
