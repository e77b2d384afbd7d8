"""Each step of affine arithmetic encloses its exact result."""

import math
from fractions import Fraction

import numpy as np
import pytest

from nnspec.ir.ops.nonlinear import ACTIVATIONS
from nnspec.verification.bounds.interval_arithmetic import ELEMENTARY_RULES, make_activation_rule
from nnspec.verification.bounds.intervals import Interval
from nnspec.verification.bounds.relaxations import get_relaxation
from nnspec.verification.constraints.affine_forms import AffineForm, apply_rule, sum_forms, tighten_form

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def make_form(*values):
    """Return a form on one box of one dimension, from `lower, upper, center, coefficient, error`."""
    (lower, upper, center, coefficient, error), zero = np.array(values, float)[:, None], np.zeros(1)
    return AffineForm(
        Interval(lower, upper), center, coefficient[None], error, Interval(zero, zero), zero[None]
    )


def assert_form_contains(form, position, value):
    """Assert that `form` contains `value` at `position`, from -1 to 1, in exact arithmetic."""
    arrays = (*form.interval, form.center, form.coefficients, form.error)
    lower, upper, center, coefficient, error = (Fraction(array.item()) for array in arrays)
    assert lower <= value <= upper
    assert abs(center + coefficient * position - value) <= error


def test_sine_is_enclosed_where_the_midpoint_rounds_to_an_endpoint():
    start = math.nextafter(1e12, math.inf)
    end = math.nextafter(start, math.inf)
    lower, upper = apply_rule(ELEMENTARY_RULES["sin"], [make_form(start, end, end, 0, end - start)]).interval
    assert upper - 0.5 < lower <= math.sin(start) <= upper


def test_tightening_keeps_the_extrema_of_a_form():
    for center, coefficient in np.random.default_rng(0).uniform(0.1, 1, (50, 2)):
        form = tighten_form(make_form(-10, 10, center, coefficient, 0))
        for position in (-1, 1):
            assert_form_contains(form, position, Fraction(center) + Fraction(coefficient) * position)


def test_form_made_from_an_interval_keeps_its_endpoints():
    for lower, upper in np.sort(np.random.default_rng(0).normal(size=(50, 2))):
        form = tighten_form(make_form(lower, upper, 0, 0, np.inf))
        for value in (lower, upper):
            assert_form_contains(form, 0, Fraction(value))


def test_sum_of_forms_that_cancel_is_enclosed():
    for small in np.random.default_rng(0).uniform(0.1, 1, 20):
        forms = [make_form(center - 1, center + 1, center, 0, 0) for center in (1e6, small, -1e6)]
        assert_form_contains(sum_forms(forms, [1.0] * 3), 0, Fraction(small))


def test_function_of_a_form_is_enclosed_far_from_the_midpoint_of_its_interval():
    """The operand is exactly -1, in an interval whose midpoint is large. The function is linear there."""
    rule = make_activation_rule(get_relaxation(ACTIVATIONS["leaky_relu"]))
    for lower in np.random.default_rng(0).uniform(-2e6, -1e6, 20):
        assert_form_contains(apply_rule(rule, [make_form(lower, -0.5, -1, 0, 0)]), 0, -Fraction(0.01))
