"""Linear constraints with exact rational coefficients, and Boolean formulas of them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

type Variable = tuple[str, int]
"""The kind, `X` or `Y`, and the index among the flattened inputs or outputs of all networks."""


class LinearConstraint(NamedTuple):
    """`coefficients @ variables + constant <= 0`, or `< 0` if `is_strict`."""

    coefficients: dict[Variable, Fraction]
    constant: Fraction
    is_strict: bool

    @property
    def kinds(self) -> str:
        """The kinds of its variables, such as `YY` for a comparison of two outputs."""
        return "".join(kind for kind, _ in self.coefficients)


class BooleanFormula(NamedTuple):
    """A conjunction or a disjunction."""

    is_conjunction: bool
    operands: tuple[Formula, ...]


type Formula = LinearConstraint | BooleanFormula


def iterate_constraints(formula: Formula) -> Iterator[LinearConstraint]:
    if isinstance(formula, LinearConstraint):
        yield formula
    else:
        for operand in formula.operands:
            yield from iterate_constraints(operand)


def iterate_required_constraints(formula: Formula) -> Iterator[LinearConstraint]:
    """Yield the constraints that are under no disjunction of alternatives."""
    if isinstance(formula, LinearConstraint):
        yield formula
    elif formula.is_conjunction or len(formula.operands) == 1:
        for operand in formula.operands:
            yield from iterate_required_constraints(operand)


def map_constraints(formula: Formula, transform: Callable[[LinearConstraint], Formula]) -> Formula:
    if isinstance(formula, LinearConstraint):
        return transform(formula)
    operands = (map_constraints(operand, transform) for operand in formula.operands)
    return BooleanFormula(formula.is_conjunction, tuple(operands))


def evaluate_formula(formula: Formula, is_true: Callable[[LinearConstraint], bool]) -> bool:
    """Evaluate `formula`, given the truth value of each constraint."""
    if isinstance(formula, LinearConstraint):
        return is_true(formula)
    results = (evaluate_formula(operand, is_true) for operand in formula.operands)
    return all(results) if formula.is_conjunction else any(results)


def is_satisfied(formula: Formula, values: Mapping[str, Sequence[Fraction | float]]) -> bool:
    """Evaluate `formula` in rational arithmetic, on the finite `values` of `X` and `Y`."""

    def is_true(constraint: LinearConstraint) -> bool:
        total = constraint.constant
        for (kind, index), weight in constraint.coefficients.items():
            total += weight * Fraction(values[kind][index])
        return total < 0 if constraint.is_strict else total <= 0

    return evaluate_formula(formula, is_true)
