"""Bounds on each output activation enclose what this device computes."""

import numpy as np
import pytest

import nnspec
from nnspec.ir.ops.nonlinear import ACTIVATIONS
from tests.claims.proof.helpers import bound_expression, evaluate_expression

SOFTMAX = {"type": "category", "classes": ["a", "b", "c"], "weights": [[1], [0], [-0.5]]}


@pytest.mark.parametrize(
    ("output", "expressions"),
    [
        *(({"type": "number", "activation": name, "weights": [1]}, ["y"]) for name in ACTIVATIONS),
        (SOFTMAX, [f"p(y)[{index}]" for index in range(3)]),
    ],
    ids=[*ACTIVATIONS, "softmax"],
)
def test_output_is_within_its_interval(output, expressions):
    """These are tighter than `bound_error`: they keep an activation's limits and its tails' precision."""
    model = nnspec.train(
        {"inputs": {"x": {"type": "number", "range": [-120, 120]}}, "outputs": {"y": output}}
    )
    magnitudes = np.concatenate([np.linspace(0, 20, 8001), np.geomspace(1e-20, 120, 2000)])
    points = np.float32([*magnitudes, *-magnitudes]).astype(float)[:, None]
    for expression in expressions:
        lower, upper = bound_expression(model, expression, points)
        actual = evaluate_expression(model, expression, points)
        assert ((lower <= actual) & (actual <= upper)).all()
