"""Each activation's relaxation encloses the activation that runs."""

import jax
import numpy as np
import pytest

from nnspec.ir.ops.nonlinear import ACTIVATIONS, Step
from nnspec.verification.bounds.relaxations import get_relaxation
from nnspec.verification.bounds.rounding import FLOAT32_UNIT_ROUNDOFF

pytestmark = pytest.mark.parametrize("name", ACTIVATIONS)


def sample_intervals():
    """Return 400 intervals, and points `[201, 400]`: a grid on each, and then its point nearest to 0."""
    rng = np.random.default_rng(0)
    centers = rng.normal(0, 1, 400) * 10.0 ** rng.uniform(-2, 1.5, 400)
    radii = 10.0 ** rng.uniform(-4, 1.5, 400)
    lower, upper = centers - radii, centers + radii
    return lower, upper, np.vstack([np.linspace(lower, upper, 200), np.clip(0, lower, upper)])


def test_float32_error_is_within_the_bound(name):
    op, tails = ACTIVATIONS[name], np.outer([-1, 1], np.geomspace(1e-20, 1e20, 5000))
    x = np.float32(np.concatenate([np.linspace(-30, 30, 200_001), *tails]))
    actual, expected = np.asarray(jax.jit(op.compute_value)(x), float), op.compute_value(x.astype(float))
    max_error = get_relaxation(op).bound_error(abs(x.astype(float))) * FLOAT32_UNIT_ROUNDOFF
    assert (abs(actual - expected) <= max_error).all()


@pytest.mark.parametrize("side", [1, -1])
def test_intercept_is_valid_for_any_slope(name, side):
    relaxation, (lower, upper, x) = get_relaxation(ACTIVATIONS[name]), sample_intervals()
    random_slopes = np.random.default_rng(1).uniform(-0.3, 1.3, len(lower))
    for slope in (*relaxation.get_initial_slopes(lower, upper), random_slopes):
        intercept, _ = relaxation.compute_intercept(slope, side, lower, upper)
        assert (side * (relaxation.op.compute_value(x) - slope * x - intercept) >= -1e-12).all()


def test_value_and_derivative_bounds_enclose_the_activation(name):
    relaxation, (lower, upper, x) = get_relaxation(ACTIVATIONS[name]), sample_intervals()
    (min_value, max_value), values = relaxation.bound_value(lower, upper), relaxation.op.compute_value(x)
    assert ((min_value - 1e-12 <= values) & (values <= max_value + 1e-12)).all()
    min_slope, max_slope = relaxation.bound_derivative(lower, upper)
    secants = np.diff(values[:-1], axis=0) / np.diff(x[:-1], axis=0)
    is_enclosed = ((min_slope - 1e-6 <= secants) & (secants <= max_slope + 1e-6)).all(0)
    assert (is_enclosed | (isinstance(relaxation.op, Step) & relaxation.is_unstable(lower, upper))).all()
