"""Reference arithmetic that shares no code with the verifier: exact rationals, and plain float32."""

import math
from fractions import Fraction

import jax
import numpy as np

from nnspec.ir.ops.nonlinear import ACTIVATIONS

FLOAT32_ROUNDOFF = 2.0**-24
FLOAT64_ROUNDOFF = 2.0**-53


def to_fractions(values):
    return np.vectorize(Fraction, otypes=[object])(np.asarray(values, float))


def round_down(value):
    """Return the largest float that is at most the fraction `value`."""
    nearest = float(value)
    return nearest if nearest <= value else math.nextafter(nearest, -math.inf)


def run_exact(layers, points):
    """Return each layer's pre-activations `[points, units]` as fractions, for `relu` or `linear` layers."""
    values, pre_activations = to_fractions(points), []
    for weights, bias, activation in layers:
        sums = values @ to_fractions(weights) + to_fractions(bias)
        pre_activations.append(sums)
        values = {"relu": np.maximum(sums, 0), "linear": sums}[activation]
    return pre_activations


def run_float32(layers, points):
    """Return each layer's pre-activations `[points, units]`, adding products in order, without FMA."""
    values, pre_activations = np.float32(points), []
    for weights, bias, activation in layers:
        products = values[:, :, None] * np.float32(weights)[None]
        sums = np.cumsum(products, axis=1)[:, -1] + np.float32(bias)[None]
        pre_activations.append(sums.astype(float))
        values = np.asarray(jax.jit(ACTIVATIONS[activation].compute_value)(sums))
    return pre_activations


def assert_encloses(bounds, values, max_width):
    """`max_width` keeps infinite or vacuous bounds from passing. Fractions are compared exactly."""
    lower, upper = bounds
    assert (upper - lower <= max_width).all(), f"bounds are up to {np.max(upper - lower)} wide"
    is_outside = (values < lower.astype(object)) | (values > upper.astype(object))
    assert not is_outside.any(), f"{is_outside.sum()} of {is_outside.size} values are outside their bounds"
