"""Case splitting on disjunctions with backjumping and conflict learning, and a linear program for each case.

HiGHS only proposes Farkas multipliers. A case is infeasible once they pass a check in exact rational
arithmetic, so the answer "unsatisfiable" depends on no solver tolerance.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from nnspec.verification.arithmetic.formulas import (
    Affine,
    AllOf,
    AnyOf,
    Formula,
    Inequality,
    Point,
    measure_violation,
)
from nnspec.verification.errors import UnsupportedClaimError

type Bounds = Mapping[Any, tuple[float, float]]
type Conflict = set[int]
"""The `id` of each of some assumed formulas that are infeasible together."""

MAX_CASE_COUNT = 4000
FEASIBILITY_TOLERANCE = 1e-9
HIGHS_OPTIONS = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}


class _Limit(NamedTuple):
    value: float
    origin: int


@dataclass(frozen=True)
class _Case:
    """A conjunction. Each conjunct has its origin: the `id` of the assumption that it is a part of."""

    assumptions: set[int]
    lower: dict[Any, _Limit]
    upper: dict[Any, _Limit]
    rows: list[tuple[Affine, int]]
    disjunctions: list[tuple[AnyOf, int]]

    def split(self, disjunction: AnyOf | None, assumption: Formula) -> _Case:
        """Return this case with `assumption` in place of `disjunction`."""
        origin = id(assumption)
        case = _Case(self.assumptions | {origin}, dict(self.lower), dict(self.upper), list(self.rows), [])
        case._assume_formula(assumption, origin)
        case.disjunctions.extend(item for item in self.disjunctions if item[0] is not disjunction)
        return case

    def _assume_formula(self, formula: Formula, origin: int) -> None:
        match formula:
            case AllOf(operands) | AnyOf((_,) as operands):
                for operand in operands:
                    self._assume_formula(operand, origin)
            case AnyOf():
                self.disjunctions.append((formula, origin))
            case Inequality(Affine(((variable, coefficient),), constant)):
                limits, value = self.upper if coefficient > 0 else self.lower, -constant / coefficient
                if abs(coefficient) != 1:  # The quotient is rounded outwards.
                    value = math.nextafter(value, coefficient * math.inf)
                if coefficient * (value - limits[variable].value) < 0:
                    limits[variable] = _Limit(value, origin)
            case Inequality(form):
                self.rows.append((form, origin))


def find_point(formula: Formula, bounds: Bounds) -> Point | None:
    """Return a point that satisfies `formula` approximately, or `None` if there is provably none.

    Args:
        formula: Its disjunctions are split in their order of appearance.
        bounds: The finite lower and upper bound of each of its variables.

    Raises:
        UnsupportedClaimError: If neither answer is found.
    """
    remaining_cases = iter(range(MAX_CASE_COUNT))
    learned_conflicts: list[Conflict] = []

    def search_case(case: _Case) -> Point | Conflict:
        for conflict in learned_conflicts:
            if conflict <= case.assumptions:
                return conflict
        if isinstance(result := split_case(case), set):
            learned_conflicts.append(result)
        return result

    def split_case(case: _Case) -> Point | Conflict:
        if next(remaining_cases, None) is None:
            raise UnsupportedClaimError(f"it has more than {MAX_CASE_COUNT:,} cases")
        if isinstance(point := _solve_conjunction(case), set):
            return point
        for disjunction, origin in case.disjunctions:
            if measure_violation(disjunction, point) > FEASIBILITY_TOLERANCE:
                conflict = {origin}
                for operand in disjunction.operands:
                    result = search_case(case.split(disjunction, operand))
                    if not isinstance(result, set) or id(operand) not in result:
                        return result
                    conflict |= result - {id(operand)}
                return conflict
        return point

    lower, upper = (
        {variable: _Limit(ends[side], id(formula)) for variable, ends in bounds.items()} for side in (0, 1)
    )
    result = search_case(_Case(set(), lower, upper, [], []).split(None, formula))
    return None if isinstance(result, set) else result


def _solve_conjunction(case: _Case) -> Point | Conflict:
    """Minimize the largest of the rows over the box. Return a conflict if it is provably positive."""
    box = {variable: (lower.value, case.upper[variable].value) for variable, lower in case.lower.items()}
    for variable, (lower, upper) in box.items():
        if lower > upper:
            return {case.lower[variable].origin, case.upper[variable].origin}
    if not case.rows:
        return {variable: min(max(0.0, lower), upper) for variable, (lower, upper) in box.items()}
    from scipy.optimize import linprog

    columns = {variable: index for index, variable in enumerate(box)}
    matrix, objective = np.zeros((len(case.rows), len(box) + 1)), np.zeros(len(box) + 1)
    for index, (form, _) in enumerate(case.rows):
        for variable, coefficient in form.terms:
            matrix[index, columns[variable]] = coefficient
    matrix[:, -1], objective[-1] = -1, 1
    limits, bounds = [-form.constant for form, _ in case.rows], [*box.values(), (0, None)]
    result = linprog(objective, matrix, limits, bounds=bounds, method="highs-ds", options=HIGHS_OPTIONS)
    if not result.success:
        raise UnsupportedClaimError("a linear program is too ill-conditioned")
    if result.fun > 0 and (conflict := _check_certificate((-result.ineqlin.marginals).tolist(), case)):
        return conflict
    return dict(zip(box, result.x.tolist(), strict=False))


def _check_certificate(multipliers: list[float], case: _Case) -> Conflict | None:
    """Return a conflict if the rows' combination by the positive `multipliers` is positive on the box."""
    minimum, coefficients, conflict = Fraction(), defaultdict[Any, Fraction](Fraction), set[int]()
    for multiplier, (form, origin) in zip(multipliers, case.rows, strict=True):
        if multiplier > 0:
            conflict.add(origin)
            minimum += Fraction(multiplier) * Fraction(form.constant)
            for variable, coefficient in form.terms:
                coefficients[variable] += Fraction(multiplier) * Fraction(coefficient)
    for variable, total in coefficients.items():
        if total:
            limit = (case.lower if total > 0 else case.upper)[variable]
            conflict.add(limit.origin)
            minimum += total * Fraction(limit.value)
    return conflict if minimum > 0 else None
