"""Narrows a space by the conjuncts of `where` that read one variable. No point that satisfies it is lost."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from nnspec.claims.core.domain import Domain
from nnspec.claims.core.evaluation import BatchEvaluator
from nnspec.claims.core.weights import WeightSpace
from nnspec.model.model import Model
from nnspec.spec.expressions import tree
from nnspec.spec.expressions.terms import split_index

MAX_ENUMERATED_VALUES = 100_000
SWAPPED_OPERATORS = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "==", "!=": "!="}


def narrow_domain(model: Model, domain: Domain, where: tree.Expr | None) -> Domain:
    """Return a copy of `domain` with its own `space`, which the caller may narrow further in place."""
    domain = replace(domain, space=domain.space[:])
    for variable, operator, limit in _iter_constant_bounds(where):
        _narrow_by_constant(domain, variable, operator, limit)
    for conjunct in tree.get_conjuncts(where):
        dimensions = np.flatnonzero(domain.get_dependency_mask(conjunct))
        if len(dimensions) == 1 and not domain.reads_network(conjunct):
            _narrow_by_enumeration(model, domain, conjunct, int(dimensions[0]))
    return domain


def narrow_weight_space(weight_space: WeightSpace, where: tree.Expr | None) -> None:
    """Apply each inequality between generated weights and a constant to `weight_space.space`, in place."""
    space = weight_space.space
    for variable, operator, limit in _iter_constant_bounds(where):
        if isinstance(variable, tree.Weight) and operator not in ("==", "!="):
            dimensions = weight_space.find_dimensions(variable)
            bounds = space.lower if operator in (">", ">=") else space.upper
            bounds[dimensions] = np.clip(limit, space.lower[dimensions], space.upper[dimensions])


def _iter_constant_bounds(where: tree.Expr | None) -> Iterator[tuple[tree.Expr, str, float]]:
    """Yield each conjunct of `where` that compares a value exactly with a constant, the constant last."""
    for node in tree.get_element_conjuncts(where):
        if not isinstance(node, tree.Compare) or node.within or node.derives_tolerance:
            continue
        if isinstance(node.left, tree.Constant):
            yield node.right, SWAPPED_OPERATORS[node.operator], node.left.value
        elif isinstance(node.right, tree.Constant):
            yield node.left, node.operator, node.right.value


def _narrow_by_constant(domain: Domain, variable: tree.Expr, operator: str, limit: float) -> None:
    """Apply a comparison in place, if `variable` is a numeric input."""
    space, columns = domain.space, domain.get_input_slice(variable)
    if not isinstance(split_index(variable)[0], tree.Value) or columns is None:
        return
    space.allows_missing[columns] = False
    is_integer = space.step[columns] > 0
    lower, upper = (np.where(is_integer, round_(limit), limit) for round_ in (np.ceil, np.floor))
    old_lower, old_upper = space.lower[columns], space.upper[columns]
    if operator in (">", ">=", "=="):
        space.lower[columns] = np.maximum(old_lower, lower)
    if operator in ("<", "<=", "=="):
        space.upper[columns] = np.minimum(old_upper, upper)


def _narrow_by_enumeration(model: Model, domain: Domain, node: tree.Expr, dimension: int) -> None:
    """Apply a condition on one dimension in place, by testing the missing value and, if few, all values."""
    if any(domain.input_slices[name].start == dimension for name in domain.text_pools):
        return
    space, subspace = domain.space, domain.space[[dimension]]
    count = subspace.value_counts[0]
    is_enumerable = count <= MAX_ENUMERATED_VALUES
    values = subspace.enumerate_points(0, int(count))[:, 0] if is_enumerable and count else np.zeros(0)
    points = np.zeros((len(values) + 1, len(space)))
    points[:, dimension] = [*values, np.nan]
    *is_satisfied, accepts_missing = BatchEvaluator(model, domain, points).is_true(node)
    space.allows_missing[dimension] &= accepts_missing
    requires_missing = isinstance(split_index(node)[0], tree.Missing)
    if any(is_satisfied):
        space.lower[dimension], space.upper[dimension] = min(values[is_satisfied]), max(values[is_satisfied])
    elif is_enumerable or requires_missing:
        space.lower[dimension], space.upper[dimension] = 1, 0
