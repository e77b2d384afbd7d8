"""Scalar expressions as exact rational combinations of inputs, logits and nonlinear atoms."""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from fractions import Fraction
from math import isfinite
from typing import NamedTuple

from nnspec.verification.bounds.hyperplanes import BoxBounds
from nnspec.verification.constraints.affine_forms import AffineForm
from nnspec.verification.constraints.formulas import Constraint
from nnspec.verification.errors import UnsupportedClaimError

type FormEvaluator = Callable[[BoxBounds], AffineForm]


@dataclass(frozen=True)
class InputVariable:
    index: int


@dataclass(frozen=True)
class LogitVariable:
    index: int


class DiscreteChoice(NamedTuple):
    """A value that is one of the constants `values`."""

    constrain_outcomes: Callable[[list[int]], Constraint]
    """From indices into `values` to the constraint that the value is one of those."""
    values: tuple[LinearExpression, ...]


@dataclass(frozen=True, eq=False)
class NonlinearAtom:
    """A subexpression that is bounded by affine arithmetic. Its optional fields allow tighter reasoning."""

    evaluate_bounds: FormEvaluator
    maximum_operands: tuple[LinearExpression, ...] = ()
    """If it is a maximum of linear expressions, those expressions."""
    choice: DiscreteChoice | None = None
    logit_differences: tuple[LinearExpression, ...] = ()
    """If it is a class's probability, each other class's logit minus this class's."""

    def __call__(self, bounds: BoxBounds) -> AffineForm:
        """Return its affine form, which is cached in `bounds`."""
        if self not in bounds.cache:
            bounds.cache[self] = self.evaluate_bounds(bounds)
        form: AffineForm = bounds.cache[self]
        return form


Atom = InputVariable | LogitVariable | NonlinearAtom


@dataclass(frozen=True, eq=False)
class LinearExpression:
    """`sum(coefficient * atom) + constant`. An atom whose coefficient cancels stays, since it may be NaN."""

    coefficients: dict[Atom, Fraction] = field(default_factory=dict)
    constant: Fraction = Fraction()

    @classmethod
    def from_value(cls, value: LinearExpression | Atom | Fraction | float) -> LinearExpression:
        if isinstance(value, LinearExpression):
            return value
        if isinstance(value, Atom):
            return cls({value: Fraction(1)})
        if not isfinite(value):
            raise UnsupportedClaimError(f"it contains the constant {value}, which is not finite")
        return cls({}, value if isinstance(value, Fraction) else Fraction(float(value)))

    @classmethod
    def from_sum(cls, terms: Iterable[LinearExpression]) -> LinearExpression:
        coefficients: dict[Atom, Fraction] = {}
        constant = Fraction()
        for term in terms:
            constant += term.constant
            for atom, coefficient in term.coefficients.items():
                coefficients[atom] = coefficients.get(atom, 0) + coefficient
        return cls(coefficients, constant)

    @property
    def is_constant(self) -> bool:
        return not self.coefficients

    @property
    def nonlinear_terms(self) -> dict[NonlinearAtom, Fraction]:
        return {atom: value for atom, value in self.coefficients.items() if isinstance(atom, NonlinearAtom)}

    @property
    def input_dimensions(self) -> list[int]:
        """The dimensions that it reads directly or through a maximum. It is NaN if any of them is missing."""
        operands = (operand for atom in self.nonlinear_terms for operand in atom.maximum_operands)
        atoms = (atom for expression in (self, *operands) for atom in expression.coefficients)
        return [atom.index for atom in atoms if isinstance(atom, InputVariable)]

    def remove_atoms(self, atoms: Container[Atom]) -> LinearExpression:
        remaining = {atom: value for atom, value in self.coefficients.items() if atom not in atoms}
        return LinearExpression(remaining, self.constant)

    def substitute_atom(self, atom: Atom, value: LinearExpression) -> LinearExpression:
        return self.remove_atoms([atom]) + value * self.coefficients.get(atom, 0)

    def __add__(self, other: LinearExpression | float) -> LinearExpression:
        return self.from_sum((self, self.from_value(other)))

    def __sub__(self, other: LinearExpression | float) -> LinearExpression:
        return self + -self.from_value(other)

    def __neg__(self) -> LinearExpression:
        return self * -1

    def __mul__(self, factor: Fraction | float) -> LinearExpression:
        factor = self.from_value(factor).constant
        scaled = {atom: coefficient * factor for atom, coefficient in self.coefficients.items()}
        return LinearExpression(scaled, self.constant * factor)
