"""Sparse affine forms, and negation-free formulas of closed inequalities on them."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from nnspec.verification.errors import UnsupportedClaimError

type Point = Mapping[Any, float]


@dataclass(frozen=True)
class Affine:
    """`constant` plus a sum of `(variable, nonzero coefficient)` terms, sorted by variable."""

    terms: tuple[tuple[Any, float], ...] = ()
    constant: float = 0.0

    @classmethod
    def from_variable(cls, variable: Hashable) -> Affine:
        return cls(((variable, 1.0),))

    @classmethod
    def from_terms(cls, terms: Iterable[tuple[Any, float]], constant: float = 0.0) -> Affine:
        """Return the sum of `terms`, in which a variable may repeat."""
        totals: dict[Any, float] = {}
        for variable, coefficient in terms:
            totals[variable] = totals.get(variable, 0.0) + float(coefficient)
        return cls(tuple(sorted(term for term in totals.items() if term[1])), float(constant))

    @property
    def variables(self) -> list[Any]:
        return [variable for variable, _ in self.terms]

    def __add__(self, other: Affine | float) -> Affine:
        if isinstance(other, Affine):
            return Affine.from_terms(self.terms + other.terms, self.constant + other.constant)
        return Affine(self.terms, self.constant + float(other))

    def __mul__(self, factor: float) -> Affine:
        terms = ((variable, coefficient * factor) for variable, coefficient in self.terms)
        return Affine.from_terms(terms, self.constant * factor)

    def __neg__(self) -> Affine:
        return self * -1

    def __sub__(self, other: Affine | float) -> Affine:
        return self + -other

    def get_coefficient(self, variable: Hashable) -> float:
        return dict(self.terms).get(variable, 0.0)

    def evaluate(self, point: Point) -> float:
        return self.constant + sum(coefficient * point[variable] for variable, coefficient in self.terms)

    def substitute(self, get_form: Callable[[Any], Affine]) -> Affine:
        """Replace each variable by `get_form(variable)`."""
        return sum_forms(get_form(variable) * factor for variable, factor in self.terms) + self.constant


def sum_forms(forms: Iterable[Affine]) -> Affine:
    forms = list(forms)
    terms = (term for form in forms for term in form.terms)
    return Affine.from_terms(terms, sum(form.constant for form in forms))


@dataclass(frozen=True)
class Inequality:
    """`form <= 0`."""

    form: Affine


@dataclass(frozen=True)
class AllOf:
    operands: tuple[Formula, ...]


@dataclass(frozen=True)
class AnyOf:
    operands: tuple[Formula, ...]


type Formula = Inequality | AllOf | AnyOf

TRUE, FALSE = AllOf(()), AnyOf(())


def build_all(operands: Iterable[Formula]) -> AllOf:
    return AllOf(tuple(operands))


def build_any(operands: Iterable[Formula]) -> AnyOf:
    return AnyOf(tuple(operands))


def walk_inequalities(formula: Formula) -> Iterator[Inequality]:
    if isinstance(formula, Inequality):
        yield formula
    else:
        for operand in formula.operands:
            yield from walk_inequalities(operand)


def map_inequalities(formula: Formula, transform: Callable[[Affine], Formula]) -> Formula:
    """Replace each inequality by `transform` of its form."""
    if isinstance(formula, Inequality):
        return transform(formula.form)
    return type(formula)(tuple(map_inequalities(operand, transform) for operand in formula.operands))


def measure_violation(formula: Formula, point: Point) -> float:
    """Return a number that is positive if and only if `formula` is false at `point`."""
    if isinstance(formula, Inequality):
        return formula.form.evaluate(point)
    violations = [measure_violation(operand, point) for operand in formula.operands]
    return max(violations, default=0.0) if isinstance(formula, AllOf) else min(violations, default=1.0)


def convert_to_dnf(formula: Formula, max_term_count: int) -> list[tuple[Inequality, ...]]:
    """Return the conjunctions whose disjunction is `formula`, or raise `UnsupportedClaimError`."""
    if isinstance(formula, Inequality):
        if formula.form.terms:
            return [(formula,)]
        return [()] if formula.form.constant <= 0 else []
    terms: list[tuple[Inequality, ...]] = [()] if isinstance(formula, AllOf) else []
    for operand in formula.operands:
        others = convert_to_dnf(operand, max_term_count)
        if isinstance(formula, AllOf):
            terms = [first + second for first in terms for second in others]
        else:
            terms += others
        if len(terms) > max_term_count:
            raise UnsupportedClaimError(f"its disjunctive normal form has more than {max_term_count} terms")
    return terms
