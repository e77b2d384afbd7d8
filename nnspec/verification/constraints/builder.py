"""Building a query: functions of expressions become nonlinear atoms, and comparisons become constraints."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from nnspec.verification.bounds.hyperplanes import FLOAT64_TOLERANCE, BoxBounds
from nnspec.verification.bounds.interval_arithmetic import IntervalRule, bound_maximum, propagate_nan
from nnspec.verification.bounds.intervals import Interval, compute_magnitude
from nnspec.verification.bounds.network import ELEMENT_COST
from nnspec.verification.bounds.relaxations import LIBRARY_ULPS
from nnspec.verification.constraints.affine_forms import (
    AffineForm,
    apply_rule,
    make_interval_form,
    select_form,
    sum_forms,
    widen_form,
)
from nnspec.verification.constraints.expressions import (
    DiscreteChoice,
    FormEvaluator,
    InputVariable,
    LinearExpression,
    NonlinearAtom,
)
from nnspec.verification.constraints.formulas import (
    FALSE,
    TRUE,
    Constraint,
    ConstraintBound,
    NonlinearConstraint,
    RangeConstraint,
    RowConstraint,
    build_conjunction,
    build_disjunction,
    normalize_scores,
)
from nnspec.verification.constraints.query import VerificationQuery
from nnspec.verification.constraints.term_table import LinearTermTable
from nnspec.verification.errors import UnsupportedClaimError

PROBABILITY_ULPS = 3 * LIBRARY_ULPS
"""The error of a probability, in unit roundoffs for each class."""

MAX_EXPRESSION_COUNT = 20_000
"""Of rows and nonlinear atoms together."""


class ConstraintBuilder:
    """Builds the constraints of one query, whose linear expressions it registers in `table`."""

    def __init__(self, table: LinearTermTable) -> None:
        self.table, self.domain = table, table.domain
        self.to_atom = cache(self._build_atom)
        self._atom_count = 0

    def build_query(self, violation: Constraint) -> VerificationQuery:
        """Return a query with the rows so far, and an estimate of the cost of its forms and derivatives."""
        table, network = self.table, self.table.network
        cost = ELEMENT_COST * self._atom_count * (300 + 10 * len(self.domain.lower))
        if table.derivative_dimension is not None:
            mac_count = sum(
                network.mac_counts[name] for name in network.mac_counts.keys() - network.first_layers
            )
            cost += (len(table) + 2) * (4 * mac_count + 20 * ELEMENT_COST * network.neuron_count)
        return VerificationQuery(network, self.domain, table.specification, violation, cost)

    def constrain_nonpositive(self, expression: LinearExpression, is_strict: bool = False) -> Constraint:
        """Return `expression <= 0`, or `< 0` if `is_strict`. The caller handles its missing inputs."""
        if nonlinear_terms := expression.nonlinear_terms:
            (atom, coefficient), *other_terms = nonlinear_terms.items()
            if other_terms or not atom.maximum_operands:
                return self.constrain_atom(self.to_atom(expression), is_strict)
            # A comparison with a maximum is a comparison with each of its operands.
            return (build_conjunction if coefficient > 0 else build_disjunction)(
                self.constrain_nonpositive(expression.substitute_atom(atom, operand), is_strict)
                for operand in atom.maximum_operands
            )
        variables = [atom for atom, coefficient in expression.coefficients.items() if coefficient]
        if not variables:
            return TRUE if expression.constant < 0 or (expression.constant == 0 and not is_strict) else FALSE
        if len(variables) == 1 and isinstance(variables[0], InputVariable):
            return _build_range_constraint(expression, variables[0], is_strict)
        if self.table.is_integer(expression):
            return RowConstraint(self.table.register_row(expression + int(is_strict)))
        constraint = RowConstraint(self.table.register_row(expression))
        if is_strict and len(variables) == 1 and expression.constant == 0:
            # Rounding keeps a row's bound below 0, but sign analysis can raise a form's interval to 0.
            return build_conjunction([constraint, self.constrain_atom(self.to_atom(expression), is_strict)])
        return constraint

    def constrain_atom(
        self, atom: NonlinearAtom, is_strict: bool, derivative_sign: float = 0, limit: float = 0
    ) -> Constraint:
        """Return the constraint that `atom` is NaN or at most `limit`, or below it if `is_strict`.

        With a `derivative_sign` of 1 or -1, that multiple of the atom's derivative is compared instead.
        """

        def compute_bound(bounds: BoxBounds) -> ConstraintBound:
            form = atom(bounds)
            derivatives = (derivative_sign * bound for bound in form.derivative)
            lower = np.minimum(*derivatives) if derivative_sign else form.interval.lower
            margin = lower - limit + 0 * form.interval.lower  # The last term propagates NaN.
            margin = np.where(is_strict & (margin == 0), np.finfo(float).tiny, margin)
            return ConstraintBound(margin, np.full(len(margin), -1), form.branching_scores)

        return NonlinearConstraint(compute_bound)

    def constrain_present(self, dimension: int) -> Constraint:
        constraint = RangeConstraint(dimension, lower=self.domain.lower[dimension])
        return constraint if self.domain.allows_missing[dimension] else TRUE

    def constrain_missing(self, dimension: int) -> Constraint:
        constraint = RangeConstraint(dimension, upper=self.domain.missing_sentinel[dimension])
        return constraint if self.domain.allows_missing[dimension] else FALSE

    def apply_rule(self, rule: IntervalRule, *operands: LinearExpression) -> LinearExpression:
        """Return the nonlinear function of `operands` that `rule` bounds."""
        atoms = list(map(self.to_atom, operands))
        return self.register_atom(lambda bounds: apply_rule(rule, [atom(bounds) for atom in atoms]))

    def build_maximum(self, operands: Sequence[LinearExpression]) -> LinearExpression:
        if all(operand.is_constant for operand in operands):
            return LinearExpression.from_value(max(operand.constant for operand in operands))
        is_linear = not any(operand.nonlinear_terms for operand in operands)
        atom = self.to_atom(self.apply_rule(bound_maximum, *operands))
        return LinearExpression.from_value(NonlinearAtom(atom, tuple(operands) if is_linear else ()))

    def mark_discrete(
        self,
        expression: LinearExpression,
        constrain_outcomes: Callable[[list[int]], Constraint],
        values: Sequence[float],
    ) -> LinearExpression:
        """Return `expression` as a `DiscreteChoice` among `values`, which comparisons expand by cases."""
        choice = DiscreteChoice(constrain_outcomes, tuple(map(LinearExpression.from_value, values)))
        return LinearExpression.from_value(NonlinearAtom(self.to_atom(expression), choice=choice))

    def add_rounding_error(
        self,
        expression: LinearExpression,
        relative: float,
        absolute: float,
        limits: tuple[float, float] = (-np.inf, np.inf),
    ) -> LinearExpression:
        """Return a value within `relative * abs(expression) + absolute` of `expression`, and in `limits`."""
        atom = self.to_atom(expression)
        return self.register_atom(lambda bounds: widen_form(atom(bounds), relative, absolute, limits))

    def build_selection(
        self,
        cases: Sequence[tuple[Constraint, LinearExpression | None]],
        dependencies: Sequence[LinearExpression] = (),
    ) -> LinearExpression:
        """Return the value of the case whose constraint holds.

        It is NaN where that value is `None`, or where any of `dependencies` is NaN.
        """
        atoms = [None if value is None else self.to_atom(value) for _, value in cases]
        dependency_atoms = list(map(self.to_atom, dependencies))

        def evaluate_bounds(bounds: BoxBounds) -> AffineForm:
            case_bounds = [constraint.compute_bound(bounds) for constraint, _ in cases]
            scores = np.zeros_like(bounds.boxes.lower)
            for bound in case_bounds:
                scores += normalize_scores(bound.branching_scores) * bound.is_feasible[:, None]
            undefined = Interval(*np.full((2, len(scores)), np.nan))
            forms = [atom(bounds) if atom else make_interval_form(undefined, scores) for atom in atoms]
            form = select_form(forms, [bound.is_feasible for bound in case_bounds], scores)
            nan_source = np.sum([0 * atom(bounds).interval.lower for atom in dependency_atoms], axis=0)
            return form._replace(interval=propagate_nan(form.interval, nan_source))

        self._atom_count += len(cases)
        return self.register_atom(evaluate_bounds)

    def register_atom(self, evaluate_bounds: FormEvaluator) -> LinearExpression:
        """Return a new nonlinear atom, which counts towards the query's cost."""
        self._atom_count += 1
        if self._atom_count + len(self.table) > MAX_EXPRESSION_COUNT:
            raise UnsupportedClaimError(f"its expression has more than {MAX_EXPRESSION_COUNT:,} terms")
        return LinearExpression.from_value(NonlinearAtom(evaluate_bounds))

    def _build_atom(self, expression: LinearExpression) -> NonlinearAtom:
        """Return one atom that evaluates to `expression`."""
        terms = expression.nonlinear_terms
        linear_term = expression.remove_atoms(terms)
        if list(terms.values()) == [1] and linear_term.is_constant and not linear_term.constant:
            return next(iter(terms))
        self._atom_count += 1
        evaluate_linear = self.table.build_evaluator(linear_term)
        if len(terms) == 2 and not sum(terms.values()):
            first, second = terms
            if len(first.logit_differences) == len(second.logit_differences) > 0:
                terms = {self._subtract_probabilities(first, second): terms[first]}
        weights = [1.0, *map(float, terms.values())]
        return NonlinearAtom(
            lambda bounds: sum_forms([evaluate_linear(bounds), *(atom(bounds) for atom in terms)], weights)
        )

    def _subtract_probabilities(self, first: NonlinearAtom, second: NonlinearAtom) -> NonlinearAtom:
        """Return `first - second`, using that a probability is 1/4-Lipschitz in each logit difference."""
        pairs = zip(first.logit_differences, second.logit_differences, strict=True)
        distances = [self.to_atom(left - right) for left, right in pairs]
        error = PROBABILITY_ULPS * (len(distances) + 1) * self.table.network.unit_roundoff

        def evaluate_bounds(bounds: BoxBounds) -> AffineForm:
            form = sum_forms([first(bounds), second(bounds)], [1, -1])
            limit = sum(compute_magnitude(*atom(bounds).interval) for atom in distances) / 4 + 2 * error
            lower, upper = form.interval
            return form._replace(interval=Interval(np.maximum(lower, -limit), np.minimum(upper, limit)))

        return NonlinearAtom(evaluate_bounds)


def _build_range_constraint(
    expression: LinearExpression, variable: InputVariable, is_strict: bool
) -> RangeConstraint:
    """Solve `expression <= 0` for its only `variable`. A threshold that is inexact is rounded outwards."""
    coefficient = expression.coefficients[variable]
    sign, exact_threshold = (1 if coefficient > 0 else -1), -expression.constant / coefficient
    threshold = float(exact_threshold)
    if abs(coefficient) != 1 or threshold != exact_threshold:
        threshold += sign * FLOAT64_TOLERANCE * abs(threshold)
    elif is_strict:
        threshold = float(np.nextafter(threshold, -sign * np.inf))
    lower, upper = (-np.inf, threshold) if sign > 0 else (threshold, np.inf)
    return RangeConstraint(variable.index, lower, upper)
