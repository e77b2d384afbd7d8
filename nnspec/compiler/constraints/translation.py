"""From a claim's expressions to a formula that contains every case in which the claim fails.

Construction reads the formula as rules to enforce, and a proof shows that the graph cannot satisfy it. A
strict inequality includes its boundary unless its sides are integers, since float32 cannot tell them apart.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from nnspec.compiler.constraints.piecewise import add_functions, get_element, list_elements, scale_function
from nnspec.compiler.constraints.thresholds import build_class_formula, invert_activation
from nnspec.compiler.constraints.variables import (
    Variable,
    list_states,
    standardize_number,
)
from nnspec.compiler.heads import Head
from nnspec.data.preprocessing_state import PreprocessingState
from nnspec.spec.claim_parser import ParsedClaim
from nnspec.spec.expressions import tree
from nnspec.spec.expressions.evaluator import ExpressionEvaluator
from nnspec.spec.expressions.terms import (
    build_boolean_op,
    build_constant,
    build_negation,
    parse_timestamp,
    split_index,
)
from nnspec.verification.arithmetic.formulas import (
    FALSE,
    TRUE,
    Affine,
    AllOf,
    Formula,
    Inequality,
    build_all,
    build_any,
    map_inequalities,
)
from nnspec.verification.constraints.functions import NEGATED_OPERATORS
from nnspec.verification.errors import UnsupportedClaimError


@dataclass(frozen=True)
class StrictInequality(Inequality):
    """Includes the boundary, on which the claim holds. It fails only where `difference` is negative."""

    difference: tree.Expr = field(compare=False)


@dataclass(frozen=True)
class EqualitySide(StrictInequality):
    """One side of the negation of an equality whose tolerance is rounding error. It needs no margin."""


class ViolationTranslator:
    """Each method raises `UnsupportedClaimError` for an expression that is not piecewise linear."""

    def __init__(self, fitted: PreprocessingState, heads: Mapping[str, Head]) -> None:
        self._fitted, self._heads = fitted, heads

    def translate_violation(self, parsed: ParsedClaim) -> Formula:
        """Return the cases in which an `always` or `table` claim fails."""
        where = TRUE if parsed.where is None else self._translate_condition(parsed.where, True, False)
        if parsed.condition is not None:
            return AllOf((where, self._translate_condition(parsed.condition, False, True)))
        rows = (
            AllOf((*self._translate_row(row.inputs), self._translate_condition(row.condition, False, True)))
            for row in parsed.rows
        )
        return AllOf((where, build_any(rows)))

    def _translate_condition(self, node: tree.Expr, outcome: bool, includes_nan: bool) -> Formula:
        """Return the cases in which `node` has the value `outcome` or, with `includes_nan`, is NaN."""
        if (name := self._find_class_field(node)) is not None:
            return self._translate_classes(name, node, outcome, includes_nan)
        match node:
            case tree.Not(operand):
                return self._translate_condition(operand, not outcome, includes_nan)
            case tree.And(operands) | tree.Or(operands):
                join = build_all if isinstance(node, tree.And) == outcome else build_any
                groups = self._group_by_class_field(type(node), operands)
                return join(self._translate_condition(group, outcome, includes_nan) for group in groups)
            case tree.Reduce("all" | "any" as function, vector):
                join = build_all if (function == "all") == outcome else build_any
                return join(
                    self._translate_condition(item, outcome, includes_nan) for item in list_elements(vector)
                )
            case tree.Compare("==" | "!=" as operator, left, right, 0) if (
                left.kind == right.kind == "boolean"
            ):
                both = build_boolean_op(tree.And, [left, right])
                neither = build_negation(build_boolean_op(tree.Or, [left, right]))
                equality = build_boolean_op(tree.Or, [both, neither])
                return self._translate_condition(equality, outcome == (operator == "=="), includes_nan)
            case tree.Compare():
                comparison = self._translate_comparison(node, outcome)
                nan_flags = list(self._find_nan_flags(node))
                if includes_nan:
                    return build_any([comparison, *(Inequality(-flag + 1) for flag in nan_flags)])
                return build_all([comparison, *map(Inequality, nan_flags)])
            case tree.Element(vector, index) if vector.children:
                return self._translate_condition(get_element(vector, index), outcome, includes_nan)
        is_true = tree.Compare(">", node, build_constant(0), kind="boolean")
        return self._translate_condition(is_true, outcome, includes_nan)

    def _find_class_field(self, node: tree.Expr) -> str | None:
        """Return the name of a binary or category field, if its class alone determines `node`."""
        names = set()
        for leaf in node.walk():
            if isinstance(leaf, tree.ClassEquals | tree.ClassValue | tree.Missing):
                names.add(leaf.name)
            elif not (leaf.children or isinstance(leaf, tree.Constant)):
                return None
        return name if len(names) == 1 and self._fitted.get_classes(name := names.pop()) else None

    def _group_by_class_field(self, node_type: Any, operands: tuple[tree.Expr, ...]) -> list[tree.Expr]:
        groups = defaultdict(list)
        for index, operand in enumerate(operands):
            groups[self._find_class_field(operand) or index].append(operand)
        return [build_boolean_op(node_type, group) for group in groups.values()]

    def _translate_classes(self, name: str, node: tree.Expr, outcome: bool, includes_nan: bool) -> Formula:
        """Evaluate `node` in each state of the field `name`."""
        class_count = len(self._fitted.get_classes(name))
        states = np.arange(class_count + 2)[:, None]

        def evaluate_leaf(leaf: tree.Expr) -> Any:
            if isinstance(leaf, tree.ClassValue):
                return np.array([*leaf.class_values, np.nan, np.nan])[states]
            return 1.0 * (states == (leaf.index if isinstance(leaf, tree.ClassEquals) else class_count))

        values = ExpressionEvaluator(evaluate_leaf)(node)[:, 0]
        is_included = (values == outcome) | (np.isnan(values) & includes_nan)
        if name in self._heads:
            return build_class_formula(name, self._heads[name], is_included[:class_count])
        excluded = (state for state in list_states(self._fitted, name) if not is_included[state.position])
        return Inequality(Affine.from_terms((state, 1) for state in excluded))

    def _translate_comparison(self, node: tree.Compare, outcome: bool) -> Formula:
        operator = node.operator if outcome else NEGATED_OPERATORS[node.operator]
        for side, is_smaller in ("left", operator[0] == "<"), ("right", operator[0] == ">"):
            extremum = getattr(node, side)
            if (
                operator[0] in "<>"
                and isinstance(extremum, tree.Apply)
                and extremum.function in ("min", "max")
            ):
                # Each operand gets its own comparison, which a proof can then decide from its range.
                join = build_any if is_smaller == (extremum.function == "min") else build_all
                changes: list[dict[str, Any]] = [{side: operand} for operand in extremum.children]
                comparisons = (replace(node, **change) for change in changes)
                return join(self._translate_comparison(comparison, outcome) for comparison in comparisons)
        difference = self._linearize_node(tree.Apply("-", (node.left, node.right)))
        is_integer = tree.promote_kinds(node.children) != "number" and not node.within

        def build_side(sign: int, limit: float) -> Formula:
            """Return the cases of `sign * difference <= limit`."""
            is_tight = operator == "!=" and node.derives_tolerance
            side = scale_function(difference, sign)
            build_atom: Callable[[Affine], Inequality] = Inequality
            if operator in ("<", ">", "!="):
                tolerance = build_constant(node.within if operator == "!=" else 0)
                excess = tree.Apply("+", (tree.Apply("-", (node.left, node.right)[::sign]), tolerance))
                build_atom = partial(EqualitySide if is_tight else StrictInequality, difference=excess)
            return map_inequalities(
                side, lambda form: self._build_inequality(form - limit, build_atom, is_tight)
            )

        if operator == "==":
            return AllOf((build_side(1, node.within), build_side(-1, node.within)))
        if operator == "!=":
            return build_any(build_side(sign, -1 if is_integer else -node.within) for sign in (1, -1))
        limit = node.within
        if is_integer and operator in ("<", ">"):
            limit = -1
        return build_side(1 if operator in ("<", "<=") else -1, limit)

    def _build_inequality(
        self, form: Affine, build_atom: Callable[[Affine], Inequality], is_tight: bool
    ) -> Formula:
        if not all(map(math.isfinite, [form.constant, *dict(form.terms).values()])):
            raise UnsupportedClaimError("a coefficient overflows")
        # A power of two is exact, and keeps the linear programs well scaled in any units.
        form *= 2.0 ** (1 - math.frexp(max((abs(value) for _, value in form.terms), default=1))[1])
        if all(variable.kind != "activation" for variable in form.variables):
            return build_atom(form)
        if len(form.terms) > 1:
            raise UnsupportedClaimError("an activated output is compared with another variable")
        ((variable, coefficient),) = form.terms
        head, sign = self._heads[variable.name], 1 if coefficient > 0 else -1
        is_strict, is_at_zero = build_atom is not Inequality, not (form.constant or head.center.any())
        if is_strict and is_at_zero and head.activation == "relu":  # Its 0 is exact, and is its minimum.
            return FALSE if sign > 0 else Inequality(-variable._replace(kind="logit").form)
        formula = invert_activation(variable, head, sign, -form.constant / coefficient, is_tight)
        return map_inequalities(formula, build_atom)

    def _linearize_node(self, node: tree.Expr) -> Formula:
        """Return a scalar as a piecewise-linear function. `piecewise` describes the representation."""
        if all(isinstance(leaf, tree.Constant) for leaf in node.walk() if not leaf.children):
            return Inequality(Affine((), float(ExpressionEvaluator(lambda _: None)(node)[0, 0])))
        match node:
            case tree.Element(vector, index) if vector.children:
                return self._linearize_node(get_element(vector, index))
            case tree.Apply("+" | "min" | "max" as function, operands):
                return self._combine_nodes(function, list(operands))
            case tree.Reduce("sum" | "min" | "max" as function, vector):
                return self._combine_nodes(function, list_elements(vector))
            case tree.Apply("-", (left, right)):
                return self._combine_nodes("+", [left, tree.Apply("neg", (right,))])
            case tree.Apply("neg", (operand,)):
                return scale_function(self._linearize_node(operand), -1)
            case tree.Apply("abs", (operand,)):
                return self._combine_nodes("max", [operand, tree.Apply("neg", (operand,))])
            case tree.Apply("*" | "/" as function, (left, right)):
                match function, self._linearize_node(left), self._linearize_node(right):
                    case ("*", Inequality(Affine((), factor)), other) | (
                        "*",
                        other,
                        Inequality(Affine((), factor)),
                    ):
                        return scale_function(other, factor)
                    case "/", dividend, Inequality(Affine((), divisor)) if divisor:
                        return scale_function(dividend, 1 / divisor)
        return Inequality(self._linearize_leaf(node))

    def _combine_nodes(self, function: str, nodes: list[tree.Expr]) -> Formula:
        operands = list(map(self._linearize_node, nodes))
        if function in ("min", "max"):
            return build_any(operands) if function == "min" else build_all(operands)
        return add_functions(operands)

    def _linearize_leaf(self, node: tree.Expr) -> Affine:
        reference, element = split_index(node)
        index, fitted = element or 0, self._fitted
        match reference:
            case tree.Logit(name):
                return Variable("logit", name, self._heads[name].start + index).form
            case tree.Value(name) | tree.Probability(name) if name in self._heads:
                head = self._heads[name]
                variable = Variable(
                    "value" if head.activation == "linear" else "activation", name, head.start + index
                )
                return variable.form * float(head.scale[index]) + float(head.center[index])
            case tree.Value(name):
                stats = fitted.numeric_inputs[name]
                return Variable("number", name, index).form * stats.scale[index] + stats.center[index]
            case tree.ClassValue(name, class_values) if name in fitted.inputs:
                return Affine.from_terms(zip(list_states(fitted, name), class_values, strict=False))
            case tree.ClassEquals(name, class_index) if name in fitted.inputs:
                return Variable("state", name, class_index).form
            case tree.Missing(name) if name in fitted.numeric_inputs and not fitted.get_classes(name):
                return self._get_missing_flag(name, index)
        raise UnsupportedClaimError(f"{node.text or 'an expression'} is not piecewise linear")

    def _get_missing_flag(self, name: str, index: int) -> Affine:
        has_missing = index in self._fitted.numeric_inputs[name].missing_columns
        return Variable("missing", name, index).form if has_missing else Affine()

    def _find_nan_flags(self, node: tree.Expr) -> Iterator[Affine]:
        """Yield a form for each input in `node`, which is 1 where it is NaN and otherwise 0."""
        reference, element = split_index(node)
        if isinstance(node, tree.Element) and node.vector.children:
            yield from self._find_nan_flags(get_element(node.vector, node.index))
        elif isinstance(reference, tree.Value) and reference.name in self._fitted.inputs:
            indices = range(reference.size or 1) if element is None else [element]
            yield from (self._get_missing_flag(reference.name, index) for index in indices)
        elif isinstance(reference, tree.ClassValue) and reference.name in self._fitted.inputs:
            yield Affine.from_terms((state, 1) for state in list_states(self._fitted, reference.name)[-2:])
        else:
            for child in node.children:
                yield from self._find_nan_flags(child)

    def _translate_row(self, inputs: Mapping[str, Any]) -> Iterator[Formula]:
        """Yield the conditions under which the inputs equal those of a table's row."""
        for name, value in inputs.items():
            if classes := self._fitted.get_classes(name):
                matches = [label == value or str(label) == str(value) for label in classes]
                states = zip(list_states(self._fitted, name), [*matches, value is None, False], strict=True)
                yield Inequality(Affine.from_terms((state, 1) for state, is_match in states if not is_match))
            elif stats := self._fitted.numeric_inputs.get(name):
                for index, item in enumerate(value if isinstance(value, list) else [value] * stats.width):
                    number = stats.get_fill_value(index) if item is None else item
                    number = parse_timestamp(number) if isinstance(number, str) else number
                    offset = Variable("number", name, index).form - standardize_number(stats, index, number)
                    flag = self._get_missing_flag(name, index)
                    presence = -flag + 1 if item is None and flag.terms else flag
                    yield from map(Inequality, (offset, -offset, presence))
            else:
                raise UnsupportedClaimError(f"{name} is a text")
