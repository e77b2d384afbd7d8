"""Monotonicity and independence: the sign that a claim needs of each logit, and rules that preserve it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import product

import numpy as np

from nnspec.compiler.constraints.piecewise import get_element, list_elements
from nnspec.compiler.constraints.rules import Rule, merge_guards
from nnspec.compiler.constraints.variables import InputSpace, Variable, list_states
from nnspec.compiler.heads import Head
from nnspec.data.constraint_state import LogitDirection
from nnspec.data.preprocessing_state import get_binary_levels
from nnspec.ir.ops.nonlinear import Activation
from nnspec.spec.claim_parser import ParsedClaim
from nnspec.spec.expressions import tree
from nnspec.spec.expressions.terms import split_index
from nnspec.verification.arithmetic.formulas import Affine
from nnspec.verification.errors import UnsupportedClaimError

CLAIM_SIGNS = {"increasing": 1, "decreasing": -1, "ignores": 0}


def find_directions(parsed: ParsedClaim, heads: Mapping[str, Head]) -> list[LogitDirection]:
    """Return directions of logits that imply a relational claim, or raise `UnsupportedClaimError`."""
    assert parsed.output is not None
    sign = CLAIM_SIGNS[parsed.claim.kind]
    signs = (item for node in list_elements(parsed.output) for item in _find_logit_signs(node, sign, heads))
    return [
        LogitDirection(column=column, input=parsed.input_name, element=parsed.element_index, sign=logit_sign)
        for column, logit_sign in dict.fromkeys(signs)
    ]


def _find_logit_signs(node: tree.Expr, sign: int, heads: Mapping[str, Head]) -> Iterator[tuple[int, int]]:
    """Yield a `(column, sign)` for each logit that the scalar `node` reads."""
    operands: list[tuple[tree.Expr, float]] = []
    reference, element = split_index(node)
    match node:
        case _ if isinstance(reference, tree.FieldReference) and reference.name in heads:
            yield from _find_output_signs(reference, element or 0, sign, heads[reference.name])
        case tree.Constant():
            pass
        case tree.Element(vector, index) if vector.children:
            operands = [(get_element(vector, index), 1)]
        case tree.Apply("neg", (operand,)):
            operands = [(operand, -1)]
        case tree.Apply("+" | "-" | "min" | "max" as function, (left, right)):
            operands = [(left, 1), (right, -1 if function == "-" else 1)]
        case tree.Apply("*" | "/", (operand, tree.Constant(factor))) | tree.Apply(
            "*", (tree.Constant(factor), operand)
        ):
            operands = [(operand, factor)]
        case tree.Reduce("sum" | "min" | "max", vector):
            operands = [(operand, 1) for operand in list_elements(vector)]
        case _:
            raise UnsupportedClaimError(f"{node.text} is not a monotone function of the logits")
    for operand, factor in operands:
        yield from _find_logit_signs(operand, sign if factor > 0 else -sign, heads)


def _find_output_signs(node: tree.FieldReference, index: int, sign: int, head: Head) -> list[tuple[int, int]]:
    columns, column = range(head.start, head.stop), head.start + index
    match node:
        case tree.Logit():
            return [(column, sign)]
        case tree.Value() | tree.Probability() if head.activation == "softmax":
            return [(other, sign if other == column else -sign) for other in columns]
        case tree.Value() | tree.Probability() if not sign or (
            isinstance(head.op, Activation) and head.op.is_monotone
        ):
            return [(column, sign)]
        case tree.ClassValue(_, (negative_value, positive_value)) if head.is_scalar:
            return [(column, sign if positive_value > negative_value else -sign)]
        case tree.ClassEquals(_, class_index) if head.is_scalar:
            return [(column, sign if class_index else -sign)]
        case tree.ClassValue() | tree.ClassEquals() if not sign:
            return [(other, 0) for other in columns]
    raise UnsupportedClaimError(f"{node.name} is not a monotone function of its logits")


def find_inherited_directions(
    rule: Rule, target: Variable, directions: Iterable[LogitDirection]
) -> Iterator[LogitDirection]:
    """Yield the directions that the other logits of `rule` need, for its clamp to keep those of `target`."""
    for direction, form in product(directions, rule.forms):
        for logit, coefficient in form.terms:
            if direction.column == target.position and not logit.is_input and logit != target:
                sign = direction.sign * rule.get_sign(target) * (-1 if coefficient > 0 else 1)
                yield direction.model_copy(update={"column": logit.position, "sign": sign})


def close_rule(rule: Rule, target: Variable, directions: Iterable[LogitDirection], space: InputSpace) -> Rule:
    """Extend `rule` along each input of `directions`, until clamping `target` by it keeps that direction.

    For example, an output that increases with `x`, and is at least 1 where `2 <= x <= 3`, is at least 1
    where `2 <= x`.
    """
    for direction in directions:
        if direction.column == target.position:
            sign = -direction.sign * rule.get_sign(target)
            guards = ((_close_form(guard, direction, sign, space), weight) for guard, weight in rule.guards)
            forms = tuple(_close_form(form, direction, sign, space) for form in rule.forms)
            rule = replace(rule, guards=merge_guards(guards), forms=forms)
    return rule


def _close_form(form: Affine, direction: LogitDirection, sign: int, space: InputSpace) -> Affine:
    """Return a lower bound on `form` that changes with the input of `direction` only as `sign` allows."""
    name, fitted = direction.input, space.fitted
    if all(variable.name != name for variable in form.variables):
        return form
    if not (classes := fitted.get_classes(name)):
        for variable, coefficient in form.terms:
            is_changed = variable.name == name and direction.element in (None, variable.position)
            if is_changed and (not sign or (variable.kind == "number" and coefficient * sign < 0)):
                form += -variable.form * coefficient + min(
                    coefficient * end for end in space.get_bounds(variable)
                )
        return form
    states = list_states(fitted, name)
    values = np.array([form.get_coefficient(state) for state in states])
    others = Affine(tuple(term for term in form.terms if term[0] not in states), form.constant)
    if not sign:
        return others + float(values[[space.get_bounds(state)[1] > 0 for state in states]].min())
    levels = get_binary_levels(classes) if name in fitted.numeric_inputs else range(len(classes))
    order = np.argsort(levels)[::-sign]
    values[order] = np.minimum.accumulate(values[order])
    return others + Affine.from_terms(zip(states, values, strict=True))
