"""Translates a VNN-LIB formula into a verification query."""

from functools import cache
from math import inf

from nnspec.interop.vnnlib.formulas import Formula, LinearConstraint, iterate_constraints
from nnspec.interop.vnnlib.networks import NetworkGroup
from nnspec.verification.bounds.boxes import InputDomain
from nnspec.verification.bounds.hyperplanes import ROW_UNDERFLOW_ERROR
from nnspec.verification.bounds.interval_arithmetic import ELEMENTARY_RULES, bound_softmax
from nnspec.verification.bounds.network import BoundedNetwork
from nnspec.verification.bounds.relaxations import LIBRARY_ULPS
from nnspec.verification.bounds.rounding import FLOAT32_UNIT_ROUNDOFF
from nnspec.verification.constraints.builder import ConstraintBuilder
from nnspec.verification.constraints.expressions import InputVariable, LinearExpression, LogitVariable
from nnspec.verification.constraints.formulas import (
    Constraint,
    OutcomeConstraint,
    build_conjunction,
    build_disjunction,
    get_disjuncts,
)
from nnspec.verification.constraints.query import VerificationQuery
from nnspec.verification.constraints.term_table import LinearTermTable

UNDERFLOW_GAP = 64
"""A float32 softmax keeps its relative precision for a logit that is at most this far below the largest."""

TIE_GAP = 2.0**-14
"""Within `UNDERFLOW_GAP`, float32 preserves the order of two logits that are this far apart."""


def translate_formula(
    formula: Formula, group: NetworkGroup, network: BoundedNetwork, domain: InputDomain
) -> VerificationQuery:
    """Return the query whether `formula` holds anywhere in `domain`. `network` is built from `group`."""
    builder = ConstraintBuilder(LinearTermTable(network, domain))
    has_strict = any(constraint.is_strict for constraint in iterate_constraints(formula))

    @cache
    def constrain_underflow(index: int) -> Constraint:
        _, units = group.find_output(index)
        gaps = (_subtract_logits(index, unit) + UNDERFLOW_GAP for unit in units if unit != index)
        return build_disjunction(map(builder.constrain_nonpositive, gaps))

    def translate_comparison(node: LinearConstraint) -> Constraint:
        if group.is_float32 and _compares_softmax_outputs(node, group):
            (_, larger), (_, smaller) = sorted(node.coefficients, key=node.coefficients.__getitem__)
            near_tie = builder.constrain_nonpositive(_subtract_logits(smaller, larger) - TIE_GAP)
            return build_disjunction([near_tie, constrain_underflow(smaller)])
        terms = [LinearExpression.from_value(node.constant)]
        for (kind, index), weight in node.coefficients.items():
            if kind == "Y" and not is_linear_in_logits(node, group):
                terms.append(_translate_output(builder, group, index) * weight)
            else:
                variable = InputVariable(index) if kind == "X" else LogitVariable(index)
                terms.append(LinearExpression.from_value(variable) * weight)
        expression = LinearExpression.from_sum(terms)
        if expression.nonlinear_terms and not _has_integer_terms(node):
            # Interval arithmetic adds integers exactly, but float64 may have rounded a number to one.
            return builder.constrain_nonpositive(expression - ROW_UNDERFLOW_ERROR)
        return builder.constrain_nonpositive(expression, node.is_strict)

    def translate_node(node: Formula) -> Constraint:
        if isinstance(node, LinearConstraint):
            signs = [_constrain_sign(node)] if has_strict and node.coefficients else []
            return build_conjunction([translate_comparison(node), *signs])
        operands = map(translate_node, node.operands)
        if node.is_conjunction:
            return build_conjunction(operands)
        return build_disjunction(dict.fromkeys(get_disjuncts(build_disjunction(operands))))

    return builder.build_query(translate_node(formula))


def is_linear_in_logits(constraint: LinearConstraint, group: NetworkGroup) -> bool:
    """Return whether `constraint` means the same with each output replaced by its logit."""
    if not any(group.find_output(index)[0] for kind, index in constraint.coefficients if kind == "Y"):
        return True
    # In real arithmetic a softmax preserves the order of its logits. In float32 it can round them to a tie.
    return _compares_softmax_outputs(constraint, group) and not group.is_float32


def _compares_softmax_outputs(constraint: LinearConstraint, group: NetworkGroup) -> bool:
    """Return whether `constraint` orders two outputs of one `Softmax` or `LogSoftmax`."""
    if constraint.kinds != "YY" or constraint.constant or sum(constraint.coefficients.values()):
        return False
    first, second = (group.find_output(index) for _, index in constraint.coefficients)
    return first == second and first[0] is not None


def _has_integer_terms(constraint: LinearConstraint) -> bool:
    """Return whether `constraint` has only integer numbers, and no input, whose bounds may be rounded."""
    numbers = (constraint.constant, *constraint.coefficients.values())
    return "X" not in constraint.kinds and all(number.denominator == 1 for number in numbers)


def _subtract_logits(first_index: int, second_index: int) -> LinearExpression:
    first, second = (LinearExpression.from_value(LogitVariable(unit)) for unit in (first_index, second_index))
    return first - second


def _constrain_sign(constraint: LinearConstraint) -> OutcomeConstraint:
    """Return the signs that `constraint` allows to its normalised sum.

    Bounds cannot exclude a tie, but `a < b` and `a >= b` leave no sign to `a - b`.
    """
    scale = constraint.coefficients[min(constraint.coefficients)]
    terms = frozenset((variable, weight / scale) for variable, weight in constraint.coefficients.items())
    sign = -1 if scale > 0 else 1
    signs = frozenset([sign] if constraint.is_strict else [sign, 0])
    return OutcomeConstraint((terms, constraint.constant / scale), signs)


def _translate_output(builder: ConstraintBuilder, group: NetworkGroup, index: int) -> LinearExpression:
    """Return the output at `index`, after its network's final `Softmax` or `LogSoftmax` if it has one."""
    final_operator, units = group.find_output(index)
    if not final_operator:
        return LinearExpression.from_value(LogitVariable(index))
    differences = [_subtract_logits(unit, index) for unit in units if unit != index]
    output = (
        builder.apply_rule(bound_softmax, *differences) if differences else LinearExpression.from_value(1)
    )
    if final_operator == "LogSoftmax":
        output = builder.apply_rule(ELEMENTARY_RULES["log"], output)
    if not group.is_float32:
        return output
    # A logit's distance from the largest, the exponentials, their sum and the last operation all round.
    error = 2 * (len(units) + LIBRARY_ULPS) * FLOAT32_UNIT_ROUNDOFF
    limits = (0.0, 1.0) if final_operator == "Softmax" else (-inf, 0.0)
    if group.has_logistic_probabilities:
        limits = (-inf, inf)
    return builder.add_rounding_error(output, error, error, limits)
