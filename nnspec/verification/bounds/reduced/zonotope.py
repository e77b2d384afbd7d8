"""Zonotopes (DeepZ): each node as an affine function of variables that lie in [-1, 1].

There is one variable for each input that the box leaves free, and one for the *residual* of each unstable
neuron: what its value differs by from a line through its argument. A stable neuron needs no variable.
"""

from typing import NamedTuple

import numpy as np

from nnspec.verification.bounds.boxes import FloatArray, IndexArray
from nnspec.verification.bounds.crown import NodeBounds
from nnspec.verification.bounds.hyperplanes import FLOAT64_TOLERANCE
from nnspec.verification.bounds.network import EncodedBoxes
from nnspec.verification.bounds.reduced.generators import (
    MIN_SPARSE_ELEMENTS,
    Matrix,
    build_diagonal_rows,
    stack_rows,
)


class Zonotope(NamedTuple):
    """A value `[width]` that is within `error` of `center + variables @ generators`."""

    center: FloatArray
    generators: Matrix
    """`[variables, width]`. Any later variables have coefficients of 0."""
    error: FloatArray
    magnitude: FloatArray
    """At least the sum of the magnitudes of `center` and `generators`, up to rounding."""

    def take(self, indices: IndexArray) -> Zonotope:
        return Zonotope(*(array[..., indices] for array in self))


class InputVariables(NamedTuple):
    """The first variables, which determine the graph's input.

    An encoded dimension has a variable for each of its vertices, which are the box's knots and ends. Those
    variables are not negative and sum to 1. They come first, followed by one for each free dimension.
    """

    features: Zonotope
    bounds: NodeBounds
    simplex_shape: tuple[int, int]
    """The number of encoded dimensions, and of vertices in each."""

    @classmethod
    def from_box(cls, box: EncodedBoxes) -> InputVariables:
        lower, upper, lower_features, upper_features, knot_mask = (array[0] for array in box)
        encoded_count, knot_count = knot_mask.shape
        center = np.concatenate([lower / 2 + upper / 2, lower_features.ravel()])
        free, width = np.flatnonzero(lower != upper), len(center)
        radii = (upper / 2 - lower / 2)[free]
        rows = [build_diagonal_rows(radii, free, width, len(free) * width > MIN_SPARSE_ELEMENTS)]
        # Each vertex is relative to the lower end, which also stands in for the knots outside the box.
        knots = (np.eye(knot_count) - lower_features[:, None]) * knot_mask[..., None]
        vertices = np.concatenate(
            [knots, (upper_features - lower_features)[:, None], 0 * knots[:, :1]], axis=1
        )
        for index, block in enumerate(vertices):
            start = len(lower) + index * knot_count
            rows.append(np.pad(block, ((0, 0), (start, width - start - knot_count))))
        generators = stack_rows(rows)
        generators = generators[np.roll(np.arange(generators.shape[0]), -len(free))]
        magnitude = abs(center) + abs(generators).sum(0)
        features = Zonotope(center, generators, FLOAT64_TOLERANCE * magnitude, magnitude)
        max_features = (vertices + lower_features[:, None]).max(1, initial=0).ravel() + FLOAT64_TOLERANCE
        bounds = NodeBounds(np.concatenate([lower, 0 * max_features]), np.concatenate([upper, max_features]))
        return cls(features, bounds, (encoded_count, knot_count + 2))

    def find_minimizer(self, coefficients: FloatArray) -> FloatArray:
        """Return the variables that minimise each column of `coefficients` `[variables, objectives]`."""
        minimizer = np.sign(coefficients)
        np.negative(minimizer, out=minimizer)
        if weight_count := self.simplex_shape[0] * self.simplex_shape[1]:
            best = coefficients[:weight_count].reshape(*self.simplex_shape, -1).argmin(1, keepdims=True)
            is_best = best == np.arange(self.simplex_shape[1])[:, None]
            minimizer[:weight_count] = is_best.reshape(weight_count, -1)
        return minimizer

    def bound_zonotope(self, zonotope: Zonotope) -> tuple[NodeBounds, FloatArray]:
        """Return bounds `[width]` on `zonotope`, and its exact `magnitude`."""
        center, generators, error, _ = zonotope
        radius = abs(generators).sum(0)
        magnitude = abs(center) + radius
        margin = error + FLOAT64_TOLERANCE * (1 + generators.shape[0] / 128) * magnitude
        return NodeBounds(center - radius - margin, center + radius + margin, error), magnitude

    def decode_features(self, variables: FloatArray) -> FloatArray:
        """Return the graph's input `[points, features]` for `variables` `[variables, points]`."""
        center, generators, *_ = self.features
        return np.asarray(center + variables[: generators.shape[0]].T @ generators)
