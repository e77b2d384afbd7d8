"""Building comparisons, of numbers with a tolerance and of classes and texts exactly.

A comparison whose Python precedence or chaining probably differs from its author's intent is rejected.
"""

import ast
from dataclasses import replace
from typing import TypeGuard

from nnspec.spec.expressions import tree
from nnspec.spec.expressions.scope import Scope, Symbol
from nnspec.spec.expressions.syntax import ExpressionError, ExpressionSource
from nnspec.spec.expressions.terms import (
    Operand,
    broadcast_sizes,
    build_boolean_op,
    build_constant,
    build_negation,
    get_class_index,
    get_literal,
    parse_timestamp,
    reads_network,
    to_number,
)
from nnspec.spec.expressions.tree import Expr

ASSIGNMENT_SIDE_TYPES = ({tree.Value, tree.Constant}, {tree.Element, tree.Constant})
"""The types of the two sides of an equality that fixes an input to a constant."""


def build_comparison(scope: Scope, operator: tree.Operator, left: Operand, right: Operand) -> Expr:
    """Return `left operator right`. An equality of continuous values gets a declared or derived tolerance."""
    is_equality = operator in ("==", "!=")
    if is_equality and (
        equality := _build_symbol_equality(left, right) or _build_symbol_equality(right, left)
    ):
        return equality if operator == "==" else build_negation(equality)
    sides = _coerce_operand(scope, left, right), _coerce_operand(scope, right, left)
    node = tree.Compare(operator, *sides, kind="boolean", size=broadcast_sizes(*sides))
    if not is_equality or tree.promote_kinds(sides) != "number":
        return node
    if scope.exact_inputs and not reads_network(node, scope):
        return replace(node, derives_tolerance=set(map(type, sides)) not in ASSIGNMENT_SIDE_TYPES)
    if scope.within is not None:
        return replace(node, within=scope.within)
    reads_metric = any(isinstance(child, tree.Metric) and child.kind == "number" for child in node.walk())
    return replace(node, derives_tolerance=not reads_metric)


def _coerce_operand(scope: Scope, operand: Operand, other: Operand) -> Expr:
    """Convert `operand` to a number. A string that is compared with a date input is a timestamp."""
    if not (isinstance(operand, str) and isinstance(other, tree.Value)):
        return to_number(operand)
    if scope.symbols[other.name].type != "date":
        raise ExpressionError(
            f"{other.name} is a number, and {operand!r} is a string", "Compare it with a number."
        )
    return build_constant(parse_timestamp(operand), repr(operand))


def _build_symbol_equality(symbol: Operand, other: Operand) -> Expr | None:
    """Return the equality of a class or text `symbol` with `other`, or `None` if it is a numeric equality."""
    if not isinstance(symbol, Symbol):
        return None
    if symbol.type == "text":
        return (
            tree.TextMatch(symbol.name, other, is_substring=False, kind="boolean")
            if isinstance(other, str)
            else None
        )
    if (label := get_literal(other)) is not None:
        return _build_class_equals(symbol, get_class_index(symbol, label))
    if not (isinstance(other, Symbol) and (symbol.has_string_classes or other.has_string_classes)):
        return None
    if other.has_classes and None in (symbol.classes, other.classes):
        return _build_class_equals(symbol, 0)  # A placeholder, until the data has determined the classes.
    other_indices = {label: index for index, label in enumerate(other.classes or ())}
    cases = [
        build_boolean_op(
            tree.And, [_build_class_equals(symbol, index), _build_class_equals(other, other_indices[label])]
        )
        for index, label in enumerate(symbol.classes or ())
        if label in other_indices
    ]
    if not cases:
        raise ExpressionError(
            f"{symbol.name} and {other.name} have no class in common", "Compare each with one of its classes."
        )
    return build_boolean_op(tree.Or, cases)


def _build_class_equals(symbol: Symbol, index: int) -> Expr:
    return tree.ClassEquals(symbol.name, index, kind="boolean")


def validate_boolean_op(source: ExpressionSource, syntax: ast.BoolOp, operands: list[Expr]) -> None:
    """Reject the ambiguous forms `x == 0 or 1` and `y == a or b`."""
    has_bare_operand = any(not isinstance(value, ast.Compare | ast.Call) for value in syntax.values)
    for index, (value, operand) in enumerate(zip(syntax.values, operands, strict=True)):
        if isinstance(value, ast.Constant) and type(value.value) is int:
            raise ExpressionError(
                f"in {source.quote_node(syntax)}, {operand.text} is not compared with anything",
                "To test membership, write x in [0, 1].",
            )
        is_ungrouped = isinstance(value, ast.Compare) and not source.is_parenthesized(value)
        if has_bare_operand and is_ungrouped and _is_boolean_equality(operand):
            raise _make_precedence_error(source, syntax, index, operand)


def validate_comparison_chain(
    source: ExpressionSource, syntax: ast.Compare, comparisons: list[Expr], scope: Scope
) -> None:
    """Reject a chain that mixes operators, or that could mean a nested equality, as `y == a == b` could.

    Chains of inequalities are accepted, and so is `a == b == c` on inputs or numbers.
    """
    operators = set(map(type, syntax.ops))
    if len(comparisons) == 1 or operators <= {ast.Lt, ast.LtE, ast.Gt, ast.GtE}:
        return
    could_be_nested = any(_is_boolean_equality(node) and reads_network(node, scope) for node in comparisons)
    if operators != {ast.Eq} or could_be_nested:
        raise ExpressionError(
            f"{source.quote_node(syntax)} is a chained comparison, which compares each adjacent pair",
            "Add parentheses, as in y == (a > b), or join the comparisons with `and`.",
        )


def _is_boolean_equality(node: Expr) -> TypeGuard[tree.Compare]:
    is_equality = isinstance(node, tree.Compare) and node.operator in ("==", "!=")
    return is_equality and all(
        side.kind == "boolean" and not isinstance(side, tree.Constant) for side in node.children
    )


def _make_precedence_error(
    source: ExpressionSource, syntax: ast.BoolOp, index: int, equality: tree.Compare
) -> ExpressionError:
    """Return an error that shows both groupings of `equality`, which is the operand `index` of `syntax`."""
    keyword = "and" if isinstance(syntax.op, ast.And) else "or"
    texts = [ast.unparse(value) for value in syntax.values]
    outer, inner = (equality.left, equality.right) if index == 0 else (equality.right, equality.left)
    likely_grouping = f" {keyword} ".join([*texts[:index], inner.text, *texts[index + 1 :]])
    python_grouping = f" {keyword} ".join([*texts[:index], f"({texts[index]})", *texts[index + 1 :]])
    return ExpressionError(
        f"{source.quote_node(syntax)} compares first, and applies `{keyword}` afterwards",
        f"Write {outer.text} {equality.operator} ({likely_grouping}) or, if that is what you mean, "
        f"{python_grouping}.",
    )
