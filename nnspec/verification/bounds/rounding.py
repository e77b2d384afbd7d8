"""The floating-point error model.

A sum of n products is off by at most about n unit roundoffs times the sum of its terms' magnitudes, in any
order of addition (Higham's γ_n). Each linear node is allowed that error twice: once for the network's own
arithmetic, and once for the verifier's, which is in float64.
"""

from typing import NamedTuple

import numpy as np

from nnspec.ir.arrays import Array, Params
from nnspec.ir.graph import Graph, Node
from nnspec.ir.ops.linear import LinearOp, Transform
from nnspec.ir.ops.nonlinear import Multiply
from nnspec.ir.ops.spatial import AveragePool
from nnspec.verification.errors import UnsupportedClaimError

FLOAT32_UNIT_ROUNDOFF, FLOAT64_UNIT_ROUNDOFF = 2.0**-24, 2.0**-53

SMALLEST_NORMAL, SMALLEST_SUBNORMAL = 2.0**-126, 2.0**-149
"""In float32."""

UNDERFLOW_ERROR, OVERFLOW_LIMIT = 1e-30, 1e30
"""Far above what underflow can lose, and far below overflow, in float32."""

SPARE_ROUNDING_COUNT = 12
"""Covers the verifier's single operations around each sum: casts, biases, slopes and intercepts."""


class ErrorModel(NamedTuple):
    """A linear node is off by at most `relative * (its terms' magnitudes + folded terms) + absolute`.

    The folded terms are `folded_magnitude + folded_gain * max|inputs|`.
    Each field is a scalar or has the shape `[width]`.
    """

    relative: Array = 0.0
    absolute: Array = 0.0
    """From rounding outside the graph. A proof about the node's sign or integrality needs it to be 0."""
    folded_magnitude: Array = 0.0
    """The magnitude of the terms, an encoder's or an ONNX file's, that were folded into bias and knots."""
    folded_gain: Array = 0.0
    """The sum of the absolute coefficients that cancelled when operators were folded into the node."""
    preserves_integers: Array = True
    """False if folded operators round in between: in float32, `1 / 41 * 41` is not an integer."""


def cast_to_float64(params: Params) -> Params:
    """Return `params` as NumPy arrays, with the float ones in float64. Indices keep their type."""
    return {
        name: np.asarray(array, np.float64 if array.dtype.kind == "f" else None)
        for name, array in params.items()
    }


def validate_magnitudes(*magnitudes: Array) -> None:
    """Raise `UnsupportedClaimError` if any of `magnitudes` is NaN or near float32's overflow."""
    if not all((magnitude < OVERFLOW_LIMIT).all() for magnitude in magnitudes):
        raise UnsupportedClaimError("float32 may overflow inside the network")


def compute_gamma(error: Array) -> Array:
    """Return what many small relative errors that sum to `error` can compound to."""
    return error * (1 + 2 * error)  # At least error / (1 - error), up to millions of terms.


def compute_sum_error(rounding_count: int) -> float:
    """Return the relative error of a float64 sum with `rounding_count` roundings, and the spare ones."""
    return float(compute_gamma((rounding_count + SPARE_ROUNDING_COUNT) * FLOAT64_UNIT_ROUNDOFF))


def sum_term_magnitudes(op: LinearOp, params: Params, *magnitudes: Array) -> Array:
    """Return each output's sum `[..., width]` of absolute terms and bias, from its inputs' `magnitudes`."""
    bias = op.get_bias(params)
    return op.apply_linear(params, abs, *magnitudes) + (0 if bias is None else abs(bias))


def sum_coefficients(graph: Graph, params: Params, node: Node, transform: Transform) -> Array:
    """Return the sum `[width]` of the transformed coefficients of each output of the linear `node`."""
    assert isinstance(node.op, LinearOp)
    ones = (np.ones(input_type.width) for input_type in graph.get_input_types(node))
    return node.op.apply_linear(params, lambda coefficients: 1.0 * transform(coefficients), *ones)


def build_error_models(graph: Graph, params: Params, unit_roundoff: float) -> dict[str, ErrorModel]:
    """Return the error of running each linear node and each product with that precision.

    Adding zero and multiplying by a power of two are exact, so they are not counted.
    """
    models = {node.name: ErrorModel(compute_gamma(unit_roundoff)) for node in graph.find_nodes(Multiply)}
    for node in graph.find_nodes(LinearOp):
        assert isinstance(node.op, LinearOp)
        bias = node.op.get_bias(params)
        has_bias = bias is not None and bias != 0
        term_count = sum_coefficients(graph, params, node, lambda c: c != 0) + has_bias
        inexact_count = sum_coefficients(
            graph, params, node, lambda c: ~np.isin(abs(np.frexp(c)[0]), (0, 0.5))
        )
        rounding_count = np.maximum(term_count - 1, 0) + (inexact_count > 0)
        rounding_count += isinstance(node.op, AveragePool)  # Its coefficient is rounded too.
        models[node.name] = ErrorModel(compute_gamma(rounding_count * unit_roundoff))
    return models


def compute_verifier_error(graph: Graph) -> float:
    """Return the relative error of the verifier's float64 arithmetic on the terms of any one node.

    At each node, a backward pass adds a term into at most four dot products: with the coefficients, the
    biases, the intercepts of the relaxation, and the limits of split neurons.
    """
    return compute_sum_error(sum(4 * node.type.width + 3 * len(node.inputs) for node in graph.nodes))


def drop_negligible_error(error: Array) -> Array:
    """Return 0 where `UNDERFLOW_ERROR`, which every sum is allowed, covers the absolute `error`."""
    return np.where(error < UNDERFLOW_ERROR / 4, 0, error)
