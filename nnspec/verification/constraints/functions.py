"""The functions and comparisons of the claim language, applied to `LinearExpression`s."""

from math import prod

import numpy as np

from nnspec.verification.bounds.interval_arithmetic import (
    ELEMENTARY_RULES,
    bound_product,
    make_power_rule,
    make_step_rule,
)
from nnspec.verification.constraints.builder import ConstraintBuilder
from nnspec.verification.constraints.expressions import DiscreteChoice, LinearExpression, NonlinearAtom
from nnspec.verification.constraints.formulas import Constraint, build_conjunction, build_disjunction
from nnspec.verification.errors import UnsupportedClaimError

MAX_CASES = 1024
"""A comparison of discrete values is expanded by cases if it has at most this many combinations."""

NEGATED_OPERATORS = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}


def apply_function(
    builder: ConstraintBuilder, function: str, *operands: LinearExpression
) -> LinearExpression:
    """Return `function(*operands)`, which is linear where possible and otherwise has a new atom."""
    left, right = operands[0], operands[-1]
    match function:
        case "neg":
            return -left
        case "+":
            return left + right
        case "-":
            return left - right
        case "*" if left.is_constant or right.is_constant:
            return right * left.constant if left.is_constant else left * right.constant
        case "*" if left is right:
            return builder.apply_rule(make_power_rule(2), left)
        case "*":
            return builder.apply_rule(bound_product, left, right)
        case "/" if right.is_constant and right.constant:
            return left * (1 / right.constant)
        case "/":
            return apply_function(builder, "*", left, builder.apply_rule(make_power_rule(-1), right))
        case "//" if right.is_constant and right.constant:
            # This is not `floor(left / right)`, since a quotient can round up to an integer: `1 // 0.1` is 9.
            rule = make_step_rule(lambda value: value // float(abs(right.constant)))
            return builder.apply_rule(rule, left if right.constant > 0 else -left)
        case "//":
            return builder.apply_rule(make_step_rule(np.floor), apply_function(builder, "/", left, right))
        case "%":
            return left - apply_function(builder, "*", right, apply_function(builder, "//", left, right))
        case "**" if right.is_constant:
            return builder.apply_rule(make_power_rule(float(right.constant)), left)
        case "**":
            logarithm = apply_function(builder, "log", left)
            return apply_function(builder, "exp", apply_function(builder, "*", right, logarithm))
        case "max":
            return builder.build_maximum(operands)
        case "abs":
            return builder.build_maximum([left, -left])
        case "min":
            return -builder.build_maximum([-operand for operand in operands])
        case "round" if right.is_constant:
            return builder.apply_rule(
                make_step_rule(lambda value: np.round(value, int(right.constant))), left
            )
        case _ if function in ELEMENTARY_RULES:
            return builder.apply_rule(ELEMENTARY_RULES[function], left)
    raise UnsupportedClaimError(f"bounds cannot cover this use of {function}")


def build_argmax(builder: ConstraintBuilder, operands: list[LinearExpression]) -> LinearExpression:
    """Return the index of the largest operand. At a tie it may be any of the tied indices."""
    is_maximum = (
        build_conjunction(
            builder.constrain_nonpositive(other - operand) for other in operands if other is not operand
        )
        for operand in operands
    )
    cases = [(constraint, LinearExpression.from_value(index)) for index, constraint in enumerate(is_maximum)]
    return builder.build_selection(cases, operands)


def build_comparison(
    builder: ConstraintBuilder,
    operator: str,
    left: LinearExpression,
    right: LinearExpression,
    value: bool,
    or_nan: bool,
    tolerance: float = 0,
) -> Constraint:
    """Return the constraint that `left operator right` evaluates to `value`, or with `or_nan` is NaN.

    `tolerance` is the largest difference at which the two sides of `==` or `!=` count as equal.
    """
    if discrete_atom := _find_discrete_atom(left, right):
        atom, choice = discrete_atom
        indices_by_case: dict[Constraint, list[int]] = {}
        for index, constant in enumerate(choice.values):
            case_left, case_right = (side.substitute_atom(atom, constant) for side in (left, right))
            case = build_comparison(builder, operator, case_left, case_right, value, or_nan, tolerance)
            indices_by_case.setdefault(case, []).append(index)
        return build_disjunction(
            build_conjunction([choice.constrain_outcomes(indices), case])
            for case, indices in indices_by_case.items()
        )
    operator, difference = operator if value else NEGATED_OPERATORS[operator], left - right
    constrain, differences = builder.constrain_nonpositive, (difference, -difference)
    if operator == "==":
        case = build_conjunction(constrain(signed - tolerance) for signed in differences)
    elif operator == "!=":
        case = build_disjunction(constrain(-signed + tolerance, is_strict=True) for signed in differences)
    else:
        case = constrain(differences[">" in operator] - tolerance, is_strict="=" not in operator)
    if or_nan:
        return build_disjunction([case, *map(builder.constrain_missing, difference.input_dimensions)])
    return build_conjunction([*map(builder.constrain_present, difference.input_dimensions), case])


def _find_discrete_atom(
    left: LinearExpression, right: LinearExpression
) -> tuple[NonlinearAtom, DiscreteChoice] | None:
    """Return an atom to expand by cases, if all atoms are discrete and have few combinations of values."""
    atoms = left.coefficients | right.coefficients
    choices = {atom: atom.choice for atom in atoms if isinstance(atom, NonlinearAtom) and atom.choice}
    case_count = prod(len(choice.values) for choice in choices.values())
    return choices.popitem() if 0 < len(choices) == len(atoms) and case_count <= MAX_CASES else None
