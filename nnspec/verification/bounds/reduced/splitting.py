"""Choosing the neuron at which to split each subdomain, and splitting it."""

from typing import NamedTuple

import numpy as np

from nnspec.ir.arrays import Array
from nnspec.verification.bounds.boxes import FloatArray, IndexArray
from nnspec.verification.bounds.reduced.ascent import AscentResult
from nnspec.verification.bounds.reduced.network import ReducedNetwork, Subdomains
from nnspec.verification.bounds.relaxations import SmoothRelaxation, StepRelaxation

LOWER_LINE_WEIGHT = 1e-3
"""Below a ReLU, an optimised slope already gains what a split would, so the upper lines dominate."""

MIN_SCORE = 1e-30


class NeuronSplits(NamedTuple):
    """Where to split each of some subdomains."""

    neurons: IndexArray
    """-1 if no neuron can be split."""
    points: FloatArray

    def take(self, indices: IndexArray) -> NeuronSplits:
        return NeuronSplits(self.neurons[indices], self.points[indices])


def split_subdomains(subdomains: Subdomains, splits: NeuronSplits) -> Subdomains:
    """Replace each subdomain, in order, by its two children."""
    children, first = subdomains.take(np.arange(subdomains.size).repeat(2)), 2 * np.arange(subdomains.size)
    children.upper[splits.neurons, first] = children.lower[splits.neurons, first + 1] = splits.points
    return children


def compute_scores(network: ReducedNetwork, result: AscentResult) -> Array:
    """Return each neuron's branching score `[neurons, batch]`, which is 0 only if it cannot be split.

    The score is the neuron's coefficient times the gap of its relaxation. As in BaBSR, the gap is taken at
    the split point. The gap at the primal solution, which is the worse child's gain to first order, is added.
    """
    scores = np.empty_like(result.coefficients)
    for layer, rows in zip(network.layers, network.slices, strict=True):
        relaxation, coefficients = layer.relaxation, result.coefficients[rows]
        lower, upper = result.subdomains.lower[rows], result.subdomains.upper[rows]
        is_smooth = isinstance(relaxation, SmoothRelaxation)
        point = (lower + upper) / 2 if is_smooth else 0
        can_split = (lower < point) & (point < upper)
        below, above, primal = (np.float32(x - point) for x in (lower, upper, result.arguments[rows]))
        left_gap, right_gap = (primal - below) * above, (primal - above) * below
        primal_gap = np.minimum(left_gap, right_gap).clip(min=0)
        gap = (primal_gap - below * above) / (above - below + MIN_SCORE)
        weight = abs(coefficients)
        if isinstance(relaxation, SmoothRelaxation):
            min_slope, max_slope = relaxation.bound_derivative(lower, upper)
            gap *= (max_slope - min_slope) / 2
        elif not isinstance(relaxation, StepRelaxation):
            weight = (1 - relaxation.op.negative_slope) * np.maximum(
                -coefficients, LOWER_LINE_WEIGHT * weight
            )
        scores[rows] = np.fmax(weight * gap, MIN_SCORE) * can_split
    return scores


def select_splits(network: ReducedNetwork, result: AscentResult) -> NeuronSplits:
    """Return the best-scoring neuron of each subdomain. A smooth activation is split at its midpoint."""
    count = result.subdomains.size
    if not network.layers:
        return NeuronSplits(np.full(count, -1), np.zeros(count))
    scores = compute_scores(network, result)
    selected = (neurons := scores.argmax(0)), np.arange(count)
    lower, upper = (np.broadcast_to(bound, scores.shape)[selected] for bound in result.subdomains[:2])
    is_smooth = np.array([isinstance(layer.relaxation, SmoothRelaxation) for layer in network.layers])
    layer_indices = np.searchsorted([rows.stop for rows in network.slices], neurons, side="right")
    points = np.where(is_smooth[layer_indices], (lower + upper) / 2, 0)
    return NeuronSplits(np.where(scores[selected] > 0, neurons, -1), points)
