"""Over-approximating the Boolean values that conditions can take, whatever the network and the domain.

A comparison is abstracted to a linear form in opaque atoms against a threshold, in exact rational arithmetic.
Distinct forms are treated as independent variables, so the assignments include every concrete case, and a
condition that holds in all of them is a tautology.
"""

import math
import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from fractions import Fraction
from itertools import product

from nnspec.spec.expressions import tree
from nnspec.spec.expressions.tree import Expr

MAX_ASSIGNMENTS = 4096
MAX_NODES = 400
EPSILON, INFINITY = Fraction(1, 2**1100), Fraction(2**1100)
"""Rationals below and above the magnitude of every finite, nonzero float64."""
COMPARATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
ARITHMETIC: dict[str, Callable[..., float]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": math.pow,
    "neg": operator.neg,
    "sqrt": math.sqrt,
    "exp": math.exp,
    "log": math.log,
}
METRIC_RANGES: dict[str, tuple[Fraction | int, Fraction | int]] = {
    **dict.fromkeys(("accuracy", "precision", "recall", "f1", "auc"), (0, 1)),
    **dict.fromkeys(("selection_rate", "tpr", "fpr", "ece", "coverage"), (0, 1)),
    **dict.fromkeys(("brier", "deviance", "pinball_loss"), (0, INFINITY)),
    **dict.fromkeys(("log_loss", "rmse", "mae", "updates", "epochs", "parameters"), (0, INFINITY)),
    "r2": (-INFINITY, 1),
}

Coefficients = dict[Expr, Fraction]
Variable = frozenset[tuple[Expr, Fraction]]
"""A linear form as `(atom, coefficient)` pairs, scaled so that one coefficient is 1."""
Assignment = Mapping[Variable, Fraction]


def _evaluate_constant(node: Expr) -> float:
    """Evaluate a scalar tree of constants. Plain arithmetic avoids NumPy, whose import slows `validate`."""
    if isinstance(node, tree.Constant):
        return node.value
    if isinstance(node, tree.Apply) and node.function in ARITHMETIC:
        with suppress(ArithmeticError, ValueError):  # NumPy gives an infinity or NaN instead.
            return ARITHMETIC[node.function](*map(_evaluate_constant, node.arguments))
    from nnspec.spec.expressions.evaluator import ExpressionEvaluator

    return float(ExpressionEvaluator(lambda _: None)(node)[0, 0])


def linearize(node: Expr) -> tuple[Coefficients, Fraction]:
    """Return `node` as the nonzero coefficient of each nonlinear atom, and a constant term."""
    if node.size is None and all(
        isinstance(leaf, tree.Constant) for leaf in node.walk() if not leaf.children
    ):
        value = _evaluate_constant(node)
        return ({}, Fraction(value)) if math.isfinite(value) else ({node: Fraction(1)}, Fraction())
    match node:
        case tree.Apply("neg", (operand,)):
            return _linearize_sum((operand, -1))
        case tree.Apply("+" | "-" as function, (left, right)):
            return _linearize_sum((left, 1), (right, 1 if function == "+" else -1))
        case tree.Apply("*", (tree.Constant(factor), operand) | (operand, tree.Constant(factor))):
            return _linearize_sum((operand, Fraction(factor)))
        case tree.Apply("/", (operand, tree.Constant(divisor))) if divisor:
            return _linearize_sum((operand, 1 / Fraction(divisor)))
    return {node: Fraction(1)}, Fraction()


def _linearize_sum(*terms: tuple[Expr, Fraction | int]) -> tuple[Coefficients, Fraction]:
    """Linearize the sum of `node * factor` over the `(node, factor)` pairs in `terms`."""
    coefficients: Coefficients = {}
    constant = Fraction()
    for node, factor in terms:
        term_coefficients, term_constant = linearize(node)
        constant += factor * term_constant
        for atom, coefficient in term_coefficients.items():
            coefficients[atom] = coefficients.get(atom, 0) + factor * coefficient
    return {atom: coefficient for atom, coefficient in coefficients.items() if coefficient}, constant


class AssignmentEnumerator:
    """Enumerates each variable's values at, just below and just above each threshold in `conditions`."""

    def __init__(self, *conditions: Expr | None) -> None:
        self._thresholds: dict[Variable, set[Fraction]] = {}
        self._forms: dict[int, tuple[Variable, Fraction, Fraction]] = {}
        """By `id(predicate)`, its abstraction `scale * variable + constant`, as those three."""
        roots = list(filter(None, conditions))
        self._is_too_large = sum(root.node_count for root in roots) > MAX_NODES
        for root in () if self._is_too_large else roots:
            self._register_predicates(root)

    def list_assignments(self, condition: Expr | None) -> list[Assignment]:
        """Return the assignments that satisfy `condition`, or `[]` if there are too many to enumerate."""
        candidates = [self._list_values(variable) for variable in self._thresholds]
        if self._is_too_large or math.prod(map(len, candidates)) > MAX_ASSIGNMENTS:
            return []
        assignments = (dict(zip(self._thresholds, values, strict=True)) for values in product(*candidates))
        return [
            assignment
            for assignment in assignments
            if condition is None or self.evaluate_condition(condition, assignment)
        ]

    def find_range(self, node: Expr, assignments: list[Assignment]) -> tuple[Fraction, Fraction]:
        """Return the lower and upper bounds of `node` over `assignments`."""
        coefficients, constant = linearize(node)
        variable, scale = _normalize_form(coefficients)
        values = [-INFINITY, INFINITY] if variable else [Fraction()]
        if variable in self._thresholds:
            values = [assignment[variable] for assignment in assignments]
        atom = get_only_atom(variable)
        if atom is not None and (atom.kind == "boolean" or isinstance(atom, tree.Probability)):
            values = [min(max(value, Fraction(0)), Fraction(1)) for value in values]
        values = [scale * value + constant for value in values]
        return min(values), max(values)

    def evaluate_condition(self, node: Expr, assignment: Assignment) -> bool:
        match node:
            case tree.Not(operand):
                return not self.evaluate_condition(operand, assignment)
            case tree.And(operands):
                return all(self.evaluate_condition(operand, assignment) for operand in operands)
            case tree.Or(operands):
                return any(self.evaluate_condition(operand, assignment) for operand in operands)
        variable, scale, constant = self._forms[id(node)]
        value = scale * assignment.get(variable, 0) + constant
        if not isinstance(node, tree.Compare) or _is_opaque_comparison(node):
            return value == 1
        if node.operator in COMPARATORS:
            return bool(COMPARATORS[node.operator](value, 0))
        return (abs(value) <= node.within) == (node.operator == "==")

    def _register_predicates(self, node: Expr) -> None:
        """Record the form and the thresholds of each predicate under the Boolean operators of `node`."""
        if isinstance(node, tree.Not | tree.And | tree.Or):
            for child in node.children:
                self._register_predicates(child)
            return
        if isinstance(node, tree.Compare) and not _is_opaque_comparison(node):
            coefficients, constant = _linearize_sum((node.left, 1), (node.right, -1))
        elif isinstance(node, tree.Reduce) and (outcome := _fold_condition(node.vector)) is not None:
            coefficients, constant = {}, Fraction(outcome)
        else:
            coefficients, constant = linearize(node)
        variable, scale = _normalize_form(coefficients)
        self._forms[id(node)] = variable, scale, constant
        if variable:
            tolerance = Fraction(getattr(node, "within", 0))
            thresholds = {(offset - constant) / scale for offset in (-tolerance, tolerance)}
            self._thresholds.setdefault(variable, set()).update(thresholds)

    def _list_values(self, variable: Variable) -> list[Fraction]:
        """Return the bounds of `variable`, and the values between them at or adjacent to a threshold."""
        if (only_atom := get_only_atom(variable)) is not None and only_atom.kind == "boolean":
            return [Fraction(0), Fraction(1)]
        lower = upper = Fraction(0)
        for atom, coefficient in variable:
            bounds = [coefficient * bound for bound in _get_atom_range(atom)]
            lower, upper = lower + min(bounds), upper + max(bounds)
        values = {
            threshold + step * EPSILON for threshold in self._thresholds[variable] for step in (-1, 0, 1)
        }
        return [value for value in values | {lower, upper} if lower <= value <= upper]


def _get_atom_range(atom: Expr) -> tuple[Fraction | int, Fraction | int]:
    """Return the lower and upper bounds of a metric or a function, whatever its arguments."""
    match atom:
        case tree.Metric(name):
            return METRIC_RANGES.get(name, (-INFINITY, INFINITY))
        case tree.Element(tree.Metric() as metric) | tree.Reduce("min" | "max", tree.Metric() as metric):
            return _get_atom_range(metric)
        case tree.Apply("abs" | "exp"):
            return 0, INFINITY
        case tree.Apply("**", (_, tree.Constant(exponent))) if exponent % 2 == 0:
            return 0, INFINITY
        case tree.Apply("*", (left, right)) if left == right:
            return 0, INFINITY
        case tree.Apply("sin" | "cos"):
            return -1, 1
        case tree.Apply("min" | "max" as function, (tree.Constant(limit), _) | (_, tree.Constant(limit))):
            return (Fraction(limit), INFINITY) if function == "max" else (-INFINITY, Fraction(limit))
    return -INFINITY, INFINITY


def _is_opaque_comparison(node: tree.Compare) -> bool:
    """Return whether `node` compares a 0/1 value, such as a step output, with a constant.

    It is treated as an atom: that a step gives only 0 and 1 is a property that a claim may state.
    """
    has_boolean_value = any(isinstance(side, tree.Value) and side.kind == "boolean" for side in node.children)
    return has_boolean_value and any(isinstance(side, tree.Constant) for side in node.children)


def _fold_condition(condition: Expr) -> bool | None:
    """Return the constant value of every element of `condition`, as of `v == v`, or else `None`."""
    enumerator = AssignmentEnumerator(condition)
    assignments = enumerator.list_assignments(None)
    outcomes = {enumerator.evaluate_condition(condition, assignment) for assignment in assignments}
    return outcomes.pop() if len(outcomes) == 1 else None


def _normalize_form(coefficients: Coefficients) -> tuple[Variable, Fraction]:
    """Factor `coefficients` as `(variable, scale)`, so that proportional forms have equal variables."""
    scale = coefficients[min(coefficients, key=repr)] if coefficients else Fraction(1)
    return frozenset((atom, coefficient / scale) for atom, coefficient in coefficients.items()), scale


def get_only_atom(variable: Variable) -> Expr | None:
    return next(iter(variable))[0] if len(variable) == 1 else None
