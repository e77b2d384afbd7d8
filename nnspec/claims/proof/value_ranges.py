"""Interval arithmetic on expressions in raw units, which decides a strict comparison of equal values.

It repeats the evaluator's float64 operations at the ends of each range. They are monotone, so none is padded.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from nnspec.compiler.constraints.piecewise import get_element, list_elements
from nnspec.spec.expressions import tree

type ValueRange = tuple[float, float]

UNBOUNDED = -np.inf, np.inf
MONOTONE_FUNCTIONS: dict[str, Callable[..., Any]] = {"+": np.sum, "sum": np.sum, "min": np.min, "max": np.max}


def bound_expression(node: tree.Expr, bound_leaf: Callable[[tree.Expr], ValueRange]) -> ValueRange:
    """Return the range of the scalar `node`. An unknown end is infinite or NaN."""

    def bound_monotone(function: str, operands: list[tree.Expr]) -> ValueRange:
        ranges = [bound_expression(operand, bound_leaf) for operand in operands]
        lower, upper = map(MONOTONE_FUNCTIONS[function], zip(*ranges, strict=True))
        return float(lower), float(upper)

    match node:
        case tree.Constant(value):
            return value, value
        case tree.Element(vector, index) if vector.children:
            return bound_expression(get_element(vector, index), bound_leaf)
        case tree.Apply("+" | "min" | "max" as function, operands):
            return bound_monotone(function, list(operands))
        case tree.Reduce("sum" | "min" | "max" as function, vector):
            return bound_monotone(function, list_elements(vector))
        case tree.Apply("-", (left, right)):
            return bound_monotone("+", [left, tree.Apply("neg", (right,))])
        case tree.Apply("abs", (operand,)):
            return bound_monotone("max", [operand, tree.Apply("neg", (operand,))])
        case tree.Apply("neg", (operand,)):
            lower, upper = bound_expression(operand, bound_leaf)
            return -upper, -lower
        case tree.Apply("*", (left, right)) | tree.Apply("/", (left, tree.Constant() as right)):
            operation = np.multiply if node.function == "*" else np.divide
            corners = operation.outer(bound_expression(left, bound_leaf), bound_expression(right, bound_leaf))
            return float(corners.min()), float(corners.max())
    return bound_leaf(node)
