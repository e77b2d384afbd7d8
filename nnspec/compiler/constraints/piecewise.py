"""Piecewise-linear functions, and the scalar elements of vector expressions.

A function `f` is stored as the formula of `f <= 0`: an inequality is its affine form, a conjunction is the
maximum of its operands, and a disjunction is their minimum.
"""

from dataclasses import replace

from nnspec.spec.expressions import tree
from nnspec.verification.arithmetic.formulas import (
    Affine,
    AllOf,
    Formula,
    Inequality,
    build_all,
    build_any,
    map_inequalities,
    walk_inequalities,
)
from nnspec.verification.errors import UnsupportedClaimError

MAX_PIECE_COUNT = 1024


def scale_function(function: Formula, factor: float) -> Formula:
    if isinstance(function, Inequality):
        return Inequality(function.form * factor)
    join = build_all if isinstance(function, AllOf) == (factor >= 0) else build_any
    return join(scale_function(operand, factor) for operand in function.operands)


def add_functions(functions: list[Formula]) -> Formula:
    total: Formula = Inequality(Affine())
    for function in functions:
        total = _add_pair(total, function)
    return total


def _add_pair(first: Formula, second: Formula) -> Formula:
    if len(list(walk_inequalities(first))) * len(list(walk_inequalities(second))) > MAX_PIECE_COUNT:
        raise UnsupportedClaimError(f"a sum has more than {MAX_PIECE_COUNT} linear pieces")
    return map_inequalities(
        first, lambda left: map_inequalities(second, lambda right: Inequality(left + right))
    )


def get_element(node: tree.Expr, index: int) -> tree.Expr:
    """Return the element `index` of `node`, with indexing moved to the leaves. A scalar broadcasts."""
    if node.size is None:
        return node
    if isinstance(node, tree.Vector):
        return node.items[index]
    if not node.children:
        return tree.Element(node, index, kind=node.kind)
    return replace(node.map_children(lambda child: get_element(child, index)), size=None)


def list_elements(node: tree.Expr) -> list[tree.Expr]:
    return [get_element(node, index) for index in range(node.size or 1)]
