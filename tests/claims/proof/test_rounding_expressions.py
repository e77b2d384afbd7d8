"""Interval and affine arithmetic on a claim's expressions encloses their exact values."""

from fractions import Fraction

import numpy as np
import pytest

from tests.claims.proof.helpers import bound_expression, build_model, is_proved
from tests.verification.oracles import assert_encloses, to_fractions


def build_inputs(lower, upper):
    """Return a model that only gives the inputs `a` and `b` their range."""
    number = {"type": "number", "range": [lower, upper]}
    return build_model({"inputs": {"a": number, "b": number}, "outputs": {"y": "number"}}, {})


@pytest.mark.parametrize(
    ("expression", "function"),
    [
        ("a + b", lambda a, b: a + b),
        ("3 * a - 3 * b", lambda a, b: 3 * a - 3 * b),
        ("a * b", lambda a, b: a * b),
        ("a / b", lambda a, b: a / b),
        ("a * a - b * b", lambda a, b: a * a - b * b),
        ("abs(a - b) ** 3", lambda a, b: abs(a - b) ** 3),
    ],
)
def test_exact_values_are_enclosed(expression, function):
    points = np.random.default_rng(0).uniform(1, 1 + 1e-6, (200, 2))
    bounds = bound_expression(build_inputs(1, 2), expression, points)
    assert_encloses(bounds, function(*to_fractions(points).T), 1e-11)


@pytest.mark.parametrize(
    ("expression", "point", "expected"),
    [("a + b", (2**53, 1), 2**53 + 1), ("a / b", (1, 3), Fraction(1, 3))],
    ids=["sum", "quotient"],
)
def test_inexact_results_of_integers_are_enclosed(expression, point, expected):
    points = np.array([point], float)
    bounds = bound_expression(build_inputs(1, 2**53), expression, points)
    assert_encloses(bounds, np.array([expected], object), 1e-11 * expected)


def test_quotient_that_rounds_up_to_an_integer_is_floored_below_it():
    points = np.array([[1, 0.1]])
    assert_encloses(bound_expression(build_inputs(0.1, 1), "a // b", points), np.array([9]), 1.001)


def test_threshold_that_float64_cannot_hold_is_rounded_outwards():
    model = build_inputs(0, 1)
    assert not is_proved(model, always=f"a <= {1 / 3} or y > 1", where="3 * a <= 1")
    assert is_proved(model, always="a * a <= 0.1111112", where="3 * a <= 1")


def test_range_whose_length_rounds_down_exceeds_within():
    model, claim = build_inputs(-1e-20, 1), {"output": "-a", "input": "a"}
    assert not is_proved(model, increasing=claim, within=1)
    assert is_proved(model, increasing=claim, within=1.001)
