"""Rounding analysis of the affine ONNX operators that are folded into one node.

Folding `(x + 256) - 256` leaves `x`, but the file still rounds to the precision of 256. So each folded value
has a record of the terms that its operators sum, as if no sign could cancel. In any order of evaluation, the
value is off by at most `γ(rounding_count) * (gain * max|source| + offset)`, with Higham's γ.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nnspec.ir.arrays import Array, Params
from nnspec.ir.graph import Graph
from nnspec.ir.ops.linear import Add, Gather, LinearOp, Slice
from nnspec.verification.bounds.boxes import FloatArray
from nnspec.verification.bounds.rounding import (
    OVERFLOW_LIMIT,
    SMALLEST_NORMAL,
    ErrorModel,
    compute_gamma,
    drop_negligible_error,
    sum_coefficients,
)
from nnspec.verification.errors import UnsupportedClaimError

TERMS_DTYPE = np.dtype(
    [
        ("gain", float),  # The sum of the absolute coefficients of all paths from the source.
        ("offset", float),  # The sum of the absolute constant terms.
        ("rounding_count", float),  # The most roundings on any one path.
        ("max_gain", float),  # The largest gain of any intermediate value.
        ("is_merged", float),  # 1 if a source element may have several paths, which can cancel.
    ]
)
type Terms = Array
"""An array of `TERMS_DTYPE`, with one record for each element of a value. `NDArray` cannot type fields."""

OVERFLOW_RATIO = float(np.finfo(np.float32).max) / OVERFLOW_LIMIT
MAX_RELATIVE_ERROR = 0.25
"""Up to this, `compute_gamma` is a bound, and so are the rules of `constants.py`."""
GAIN_TOLERANCE = 2.0**-24
"""Far above the relative error of summing a gain in float64."""


def create_terms(
    gain: ArrayLike,
    offset: ArrayLike = 0,
    rounding_count: ArrayLike = 0,
    max_gain: ArrayLike = 0,
    is_merged: ArrayLike = False,
) -> Terms:
    """Return the records with these fields, which are broadcast to one shape."""
    fields = np.broadcast_arrays(gain, offset, rounding_count, np.maximum(max_gain, gain), is_merged)
    return np.stack(fields, axis=-1, dtype=float).view(TERMS_DTYPE)[..., 0]


def is_nonzero(terms: Terms) -> NDArray[np.bool_]:
    """Return whether each value has any term."""
    return np.asarray(terms["gain"] + terms["offset"] > 0)


def add_roundings(terms: Terms, rounding_count: ArrayLike) -> Terms:
    """Return `terms` after `rounding_count` more roundings. Each may underflow."""
    added_count = is_nonzero(terms) * np.asarray(rounding_count)
    offset = terms["offset"] + SMALLEST_NORMAL * (added_count > 0)
    total_count = terms["rounding_count"] + added_count
    return create_terms(terms["gain"], offset, total_count, terms["max_gain"], terms["is_merged"])


def add_terms(left: Terms, right: Terms) -> Terms:
    """Return the terms of the sum of two functions of one source."""
    rounding_count = np.maximum(left["rounding_count"], right["rounding_count"])
    is_rounded = is_nonzero(left) & is_nonzero(right)
    shares_source = left["gain"] * right["gain"] > 0
    was_merged = left["is_merged"] + right["is_merged"] > 0
    return create_terms(
        left["gain"] + right["gain"],
        left["offset"] + right["offset"],
        rounding_count + is_rounded,
        np.maximum(left["max_gain"], right["max_gain"]),
        was_merged | shares_source,
    )


def compose_terms(outer: Terms, inner: Terms) -> Terms:
    """Return the terms of `outer`, element by element, if its source has the terms `inner`."""
    gain = outer["gain"]
    offset = gain * inner["offset"] + outer["offset"]
    inner_count = inner["rounding_count"] * (gain > 0)
    max_gain = outer["max_gain"] * inner["gain"]
    return create_terms(
        gain * inner["gain"],
        np.maximum(offset, _get_overflowing_offset(inner)),
        outer["rounding_count"] + inner_count,
        np.maximum(max_gain, inner["max_gain"]),
        outer["is_merged"] + inner["is_merged"] > 0,
    )


def scale_terms(terms: Terms, factor: FloatArray | float) -> Terms:
    """Return the terms of a product with a constant, which may be rounded itself, as a reciprocal is."""
    magnitude = np.abs(factor)
    return add_roundings(compose_terms(create_terms(magnitude), terms), 2 * (magnitude != 1))


def multiply_terms(terms: Terms, weights: FloatArray, is_merged: bool = False) -> Terms:
    """Return the terms `[units]` of the product of `terms` `[inputs]` and `weights` `[inputs, units]`."""
    gain, offset = np.stack([terms["gain"], terms["offset"]]) @ abs(weights)
    offset = np.maximum(offset, _get_overflowing_offset(terms).max())
    is_merged |= bool(terms["is_merged"].any())
    product = create_terms(gain, offset, terms["rounding_count"].max(), terms["max_gain"].max(), is_merged)
    return add_roundings(product, np.count_nonzero(weights, axis=0))


def _get_overflowing_offset(terms: Terms) -> FloatArray:
    """Return each offset that may overflow, or 0. No later factor may shrink it."""
    return np.asarray(np.where(terms["offset"] < OVERFLOW_LIMIT, 0, terms["offset"]))


def take_group_maxima(terms: Terms, groups: NDArray[np.intp], group_count: int) -> Terms:
    """Return terms `[group_count]` that bound those of each group's elements. `groups` has their indices."""
    maxima = np.zeros(group_count, TERMS_DTYPE)
    for field in TERMS_DTYPE.names or ():
        np.maximum.at(maxima[field], groups, terms[field])
    return maxima


def build_folded_error_models(
    graph: Graph, params: Params, terms_by_node: dict[str, Terms], unit_roundoff: float
) -> dict[str, ErrorModel]:
    """Return the error of running the file's operators, for the nodes of `terms_by_node` and for each sum."""
    models = {}
    for name, node_terms in terms_by_node.items():
        node = graph[name]
        assert isinstance(node.op, LinearOp)
        bias: Array = node.op.get_bias(params)
        terms = np.resize(node_terms, node.type.width)  # A convolution has one record for each channel.
        if terms["rounding_count"].max() * unit_roundoff > MAX_RELATIVE_ERROR:
            raise UnsupportedClaimError("rounding may cancel all the significant digits of a layer's terms")
        folded_gain = np.zeros(len(terms))
        if terms["is_merged"].any():
            cancelled = terms["gain"] * (1 + GAIN_TOLERANCE) - sum_coefficients(graph, params, node, abs)
            folded_gain = terms["is_merged"] * cancelled
        # With this term, the node exceeds `OVERFLOW_LIMIT` whenever an intermediate value can overflow.
        folded_gain += np.where(terms["max_gain"] > OVERFLOW_RATIO, terms["max_gain"] / OVERFLOW_RATIO, 0)
        models[name] = ErrorModel(
            relative=compute_gamma(terms["rounding_count"] * unit_roundoff),
            folded_magnitude=drop_negligible_error(terms["offset"] - abs(bias)),
            folded_gain=folded_gain,
            preserves_integers=terms["rounding_count"] == 0,
        )
    # A runtime may accumulate a layer's products into its skip connection, which then rounds with each.
    for node in graph.find_nodes(Add):
        sources = (_skip_data_movement(graph, name) for name in node.inputs)
        counts = [terms_by_node[name]["rounding_count"].max() for name in sources if name in terms_by_node]
        models[node.name] = ErrorModel(compute_gamma((1 + max(counts, default=0)) * unit_roundoff))
    return models


def _skip_data_movement(graph: Graph, name: str) -> str:
    """Return the node that computes the elements of the node `name`, which may only rearrange them."""
    while isinstance(graph[name].op, Gather | Slice):
        (name,) = graph[name].inputs
    return name
