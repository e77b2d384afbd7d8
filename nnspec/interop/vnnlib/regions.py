"""Splits a VNN-LIB formula into boxes of inputs, each with the formula that remains inside it."""

import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from itertools import chain, product
from math import inf, isinf, nextafter, prod
from typing import NamedTuple

import numpy as np

from nnspec.errors import Location, NnspecError
from nnspec.interop.vnnlib.formulas import (
    BooleanFormula,
    Formula,
    LinearConstraint,
    Variable,
    iterate_required_constraints,
    map_constraints,
)
from nnspec.verification.bounds.boxes import FloatArray, IndexArray

MAX_BOXES = 100_000
"""Of a product of disjunctions."""
MIN_BOUND = 1e-300
"""Rounding a smaller bound to float64 could lose its sign."""


type Corner = list[Fraction | float]
"""An exact bound for each input."""


class InputRegion(NamedTuple):
    """A box with corners `[inputs]`. A point in it satisfies the property if it satisfies `formula`."""

    lower: FloatArray
    upper: FloatArray
    """The nearest floats to `exact_corners`. The network's error models cover that rounding."""
    exact_corners: tuple[Corner, Corner]
    formula: Formula

    def restore_exact_bounds(self, point: FloatArray) -> Corner:
        """Return `point`, with each coordinate on a face of the box replaced by that face's exact bound."""
        values: Corner = point.tolist()
        for corner, exact_corner in zip((self.upper, self.lower), self.exact_corners[::-1], strict=True):
            for index in np.flatnonzero(point == corner).tolist():
                values[index] = exact_corner[index]
        return values


def merge_equal_inputs(formula: Formula, input_sizes: list[int]) -> tuple[Formula, IndexArray]:
    """Give one dimension to inputs of different networks that `formula` requires to be equal.

    Returns:
        The formula over the dimensions, and the dimension of each input. Those of one network are distinct.
    """
    network_indices = np.repeat(np.arange(len(input_sizes)), input_sizes)
    representatives, orders = np.arange(len(network_indices)), set()
    if len(input_sizes) == 1:
        return formula, representatives
    for constraint in iterate_required_constraints(formula):
        weights = constraint.coefficients
        if constraint.kinds == "XX" and not constraint.constant and not sum(weights.values()):
            orders.add(tuple(index for _, index in sorted(weights, key=weights.__getitem__)))
    for first, second in sorted(orders):
        is_member = (representatives == representatives[first]) | (representatives == representatives[second])
        if (second, first) in orders and np.bincount(network_indices[is_member]).max() == 1:
            representatives[is_member] = representatives[is_member].min()
    _, dimensions = np.unique(representatives, return_inverse=True)

    def rename_inputs(constraint: LinearConstraint) -> Formula:
        totals: dict[Variable, Fraction] = {}
        for (kind, index), weight in constraint.coefficients.items():
            variable = kind, int(dimensions[index]) if kind == "X" else index
            totals[variable] = totals.get(variable, 0) + weight
        return constraint._replace(coefficients={key: total for key, total in totals.items() if total})

    return map_constraints(formula, rename_inputs), dimensions


def split_into_regions(
    formula: Formula, dimension_count: int, name_dimension: Callable[[int], str], location: Location
) -> list[InputRegion]:
    """Return a region for each distinct, non-empty box among the disjuncts of `formula`."""
    disjuncts_by_box: dict[tuple[Fraction | float, ...], list[Formula]] = {}
    for conjuncts in _expand_disjuncts(formula, location) or [[formula]]:
        lower, upper, strict_bounds, remaining = _extract_bounds(conjuncts, dimension_count)
        if -inf in lower or inf in upper:
            _bound_coupled_inputs(BooleanFormula(True, tuple(remaining)), lower, upper)
        is_inverted = any(map(operator.gt, lower, upper, strict=True))
        if is_inverted or any(lower[index] == upper[index] for index, _ in strict_bounds):
            continue
        if -inf in lower or inf in upper:
            name = name_dimension(int(np.isinf(np.array([lower, upper], float)).any(0).argmax()))
            hint = f"Assert (>= {name} LOW) and (<= {name} HIGH)."
            raise NnspecError(f"{name} is not bounded on both sides", hint, location)
        for index, bound in strict_bounds:  # A box is closed, so a strict bound must stay in the formula.
            if nextafter(lower[index], inf) >= float(upper[index]):
                message = f"no float64 lies strictly between the bounds of {name_dimension(index)}"
                raise NnspecError(message, "Widen its range, or use <= and >=.", location)
            remaining.append(bound)
        disjuncts_by_box.setdefault((*lower, *upper), []).append(BooleanFormula(True, tuple(remaining)))
    return [
        _create_region(box, BooleanFormula(False, tuple(disjuncts)), name_dimension, location)
        for box, disjuncts in disjuncts_by_box.items()
    ]


def _create_region(
    box: Sequence[Fraction | float],
    formula: Formula,
    name_dimension: Callable[[int], str],
    location: Location,
) -> InputRegion:
    """Return the region of `box`, which lists the lower bounds and then the upper bounds."""
    corners, count = np.array(box, float), len(box) // 2
    for index in np.flatnonzero(abs(corners) < MIN_BOUND).tolist():
        if box[index]:
            message = f"a bound of {name_dimension(index % count)} is below {MIN_BOUND} in magnitude"
            raise NnspecError(message, "Write 0 in its place.", location)
    return InputRegion(corners[:count], corners[count:], (list(box[:count]), list(box[count:])), formula)


def _extract_bounds(
    conjuncts: list[Formula], dimension_count: int
) -> tuple[Corner, Corner, list[tuple[int, LinearConstraint]], list[Formula]]:
    """Return the two corners, the strict bounds at them with their inputs, and the other conjuncts."""
    lower: Corner = [-inf] * dimension_count
    upper: Corner = [inf] * dimension_count
    strict_bounds, remaining = [], []
    for conjunct in conjuncts:
        if isinstance(conjunct, LinearConstraint) and conjunct.kinds == "X":
            (((_, index), weight),) = conjunct.coefficients.items()
            corner, tighten = (upper, min) if weight > 0 else (lower, max)
            limit = -conjunct.constant / weight
            corner[index] = tighten(corner[index], limit)
            if conjunct.is_strict:
                strict_bounds.append((index, conjunct, corner, limit))
        else:
            remaining.append(conjunct)
    tight_bounds = [(index, bound) for index, bound, corner, limit in strict_bounds if corner[index] == limit]
    return lower, upper, tight_bounds, remaining


def _bound_coupled_inputs(formula: Formula, lower: Corner, upper: Corner) -> None:
    """Replace infinite bounds, in place, by those that the required constraints among inputs imply."""
    has_changed = True
    while has_changed:
        has_changed = False
        for constraint in iterate_required_constraints(formula):
            if "Y" in constraint.kinds:
                continue
            weights = {index: weight for (_, index), weight in constraint.coefficients.items()}
            minimizers = {index: (lower if weight > 0 else upper)[index] for index, weight in weights.items()}
            for index, weight in weights.items():
                corner, others = upper if weight > 0 else lower, weights.keys() - {index}
                if isinf(corner[index]) and not any(isinf(minimizers[other]) for other in others):
                    minimum = sum(weights[other] * minimizers[other] for other in others)
                    corner[index], has_changed = -(constraint.constant + minimum) / weight, True


def _expand_disjuncts(formula: Formula, location: Location) -> list[list[Formula]] | None:
    """Return a disjunction of conjunctions, or `None` if `formula` has no bound on a single input."""
    if isinstance(formula, LinearConstraint):
        return [[formula]] if formula.kinds == "X" else None
    expansions = [_expand_disjuncts(operand, location) for operand in formula.operands]
    if all(expansion is None for expansion in expansions):
        return None
    factors = [
        [[operand]] if expansion is None else expansion
        for operand, expansion in zip(formula.operands, expansions, strict=True)
    ]
    if not formula.is_conjunction:
        return list(chain(*factors))
    if prod(map(len, factors)) > max(MAX_BOXES, *map(len, factors)):
        raise NnspecError(f"its input set has more than {MAX_BOXES:,} boxes", "Split the property.", location)
    return [list(chain(*combination)) for combination in product(*factors)]
