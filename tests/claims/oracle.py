"""Exact extrema of small ReLU networks, in rational arithmetic. It uses the standard library alone.

A network is affine on each cell of the arrangement of its units' hyperplanes. So its extrema on a polytope
are at vertices of the arrangement of those hyperplanes and the polytope's facets.
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from itertools import combinations, product

FLOAT32_UNIT_ROUNDOFF = Fraction(1, 2**24)
# About 10 roundings in a row's two layers, times 3 for any batch size, times 2 for a pair of rows.
ROUNDING_COUNT = 64


@dataclass(frozen=True)
class Affine:
    """`weights . point + bias`. As a constraint, it means that this value is not negative."""

    weights: tuple[Fraction, ...]
    bias: Fraction

    def evaluate_point(self, point):
        return self.bias + sum(weight * value for weight, value in zip(self.weights, point, strict=True))

    def bound_magnitude(self, magnitudes):
        return Affine(tuple(map(abs, self.weights)), abs(self.bias)).evaluate_point(magnitudes)


@dataclass(frozen=True)
class Network:
    """One hidden layer of ReLU units, and one linear output."""

    hidden: tuple[Affine, ...]
    output: Affine

    def evaluate_point(self, point):
        return self.output.evaluate_point([max(unit.evaluate_point(point), 0) for unit in self.hidden])

    def bound_rounding_error(self, region):
        """Return an upper bound on the float32 rounding error, and on any tolerance for it, in `region`."""
        inputs = [max(abs(lower), abs(upper)) for lower, upper in region.box]
        activations = [unit.bound_magnitude(inputs) for unit in self.hidden]
        return ROUNDING_COUNT * FLOAT32_UNIT_ROUNDOFF * self.output.bound_magnitude(activations)


@dataclass(frozen=True)
class Region:
    """The points of `box` that satisfy `constraints`: all of them, or those with integer coordinates."""

    box: tuple[tuple[Fraction, Fraction], ...]
    is_integer: bool
    constraints: tuple[Affine, ...] = ()

    def contains_point(self, point, relative_slack=0):
        """`relative_slack` widens each facet by that fraction of its terms' magnitude."""
        if self.is_integer and any(value.denominator != 1 for value in point):
            return False
        magnitudes = [abs(value) for value in point]
        return all(
            facet.evaluate_point(point) >= -relative_slack * facet.bound_magnitude(magnitudes)
            for facet in self.list_facets()
        )

    def list_facets(self):
        facets = list(self.constraints)
        for dimension, (lower, upper) in enumerate(self.box):
            direction = tuple(Fraction(index == dimension) for index in range(len(self.box)))
            facets += [Affine(direction, -lower), Affine(tuple(-value for value in direction), upper)]
        return facets

    def list_candidates(self, hyperplanes):
        """Return points that include the extrema of any continuous function affine between `hyperplanes`."""
        facets = self.list_facets()
        if self.is_integer:
            points = product(*(range(math.ceil(lower), math.floor(upper) + 1) for lower, upper in self.box))
        else:
            systems = combinations([*facets, *hyperplanes], len(self.box))
            points = set(map(solve_system, systems)) - {None}
        return [point for point in points if all(facet.evaluate_point(point) >= 0 for facet in facets)]

    def get_neighborhood(self, center, radius):
        """Return the points of `box` within L∞ distance `radius` of `center`, ignoring `constraints`."""
        box = [
            (max(lower, value - radius), min(upper, value + radius))
            for value, (lower, upper) in zip(center, self.box, strict=True)
        ]
        return Region(tuple(box), self.is_integer)


def solve_system(hyperplanes):
    """Return the only point at which all `hyperplanes` are 0, or None, by Gauss-Jordan elimination."""
    rows = [[*hyperplane.weights, -hyperplane.bias] for hyperplane in hyperplanes]
    for column in range(len(rows)):
        pivot_index = next((index for index in range(column, len(rows)) if rows[index][column]), None)
        if pivot_index is None:
            return None
        rows[column], rows[pivot_index] = rows[pivot_index], rows[column]
        pivot = rows[column] = [value / rows[column][column] for value in rows[column]]
        for index, row in enumerate(rows):
            if index != column and row[column]:
                rows[index] = [value - row[column] * other for value, other in zip(row, pivot, strict=True)]
    return tuple(row[-1] for row in rows)


def find_extrema(network, region):
    """Return the minimum and the maximum of the output."""
    values = [network.evaluate_point(point) for point in region.list_candidates(network.hidden)]
    return min(values), max(values)


def find_change_extrema(network, region):
    """Return the extrema of `f(x2, z) - f(x1, z)` over `x1 <= x2`, with both points in a 2-D `region`."""

    def lift_to_pairs(functions):
        zero, lifted = Fraction(0), []
        for function in functions:
            x_weight, z_weight = function.weights
            lifted.append(Affine((x_weight, zero, z_weight), function.bias))
            lifted.append(Affine((zero, x_weight, z_weight), function.bias))
        return lifted

    x_range, z_range = region.box
    ordering = Affine((Fraction(-1), Fraction(1), Fraction(0)), Fraction(0))
    pairs = Region(
        (x_range, x_range, z_range), region.is_integer, (ordering, *lift_to_pairs(region.constraints))
    )
    candidates = pairs.list_candidates(lift_to_pairs(network.hidden))
    values = {point: network.evaluate_point(point) for point in {(x, z) for *xs, z in candidates for x in xs}}
    changes = [values[x2, z] - values[x1, z] for x1, x2, z in candidates]
    return min(changes), max(changes)


def find_minimax_error(points):
    """Return the minimax error of a line through a convex polyline of `(x, y)` points, sorted by `x`.

    By the equioscillation theorem, it is half of the polyline's largest distance from its chord.
    """
    (first_x, first_y), (last_x, last_y) = points[0], points[-1]
    slope = (last_y - first_y) / (last_x - first_x)
    return max(first_y + slope * (x - first_x) - y for x, y in points) / 2
