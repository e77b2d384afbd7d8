"""The rows of a table that satisfy a claim's `where`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from nnspec.claims.core.domain import Domain
from nnspec.claims.core.evaluation import BatchEvaluator
from nnspec.data.core.table import CategoricalColumn, ColumnData, Table
from nnspec.model.model import Model
from nnspec.spec.expressions import tree
from nnspec.spec.expressions.satisfiability import linearize


def select_rows(model: Model, table: Table, where: tree.Expr, columns: Mapping[str, ColumnData]) -> Table:
    """Return the rows that satisfy `where`, which may also read `columns` that are not inputs."""
    inputs = {name: table.column_data[name] for name in model.spec.inputs}
    with np.errstate(over="ignore"):  # A float64 value may exceed the range of float32.
        where = _round_constants(where, {**inputs, **columns})
    return table[np.flatnonzero(_RowEvaluator(model, table, columns).is_true(where))]


class _RowEvaluator(BatchEvaluator):
    """Evaluates a condition on the rows of a table, and on `columns` that are not inputs."""

    def __init__(self, model: Model, table: Table, columns: Mapping[str, ColumnData]) -> None:
        domain = Domain.from_spec(model.spec, model.fitted)
        super().__init__(model, domain, domain.to_points(table))
        self.columns = columns

    def _evaluate_leaf(self, node: tree.Expr) -> Any:
        if not isinstance(node, tree.FieldReference) or node.name not in self.columns:
            return super()._evaluate_leaf(node)
        column = self.columns[node.name]
        if not isinstance(column, CategoricalColumn):
            return np.isnan(column) * 1.0 if isinstance(node, tree.Missing) else column.astype(float)
        codes = column.codes[:, None]
        match node:
            case tree.ClassEquals(_, index):
                return (codes == index) * 1.0
            case tree.ClassValue(_, class_values):
                return np.array([*class_values, np.nan])[codes]
        return (codes < 0) * 1.0


def _round_constants(node: tree.Expr, columns: Mapping[str, ColumnData]) -> tree.Expr:
    """Round to float32 each fractional constant or label that is compared with a float32 column.

    A cell that was saved as 0.1 is then neither above nor below the constant 0.1.
    """

    def is_float32(side: tree.Expr) -> bool:
        if operands := _get_selected_operands(side):
            return all(map(is_float32, operands))
        column = columns.get(side.name) if isinstance(side, tree.Value) else None
        # The values decide, since a float32 column with a missing value is read as float64.
        return isinstance(column, np.ndarray) and np.array_equal(column, np.float32(column), equal_nan=True)

    def round_side(side: tree.Expr) -> tree.Expr:
        if isinstance(side, tree.ClassValue) and side.name in columns:
            return replace(side, class_values=tuple(map(_round_decimal, side.class_values)))
        match side:
            case tree.Vector():
                return side.map_children(round_side)
            case tree.Apply("if", [condition, *branches]):
                return replace(side, arguments=(condition, *map(round_side, branches)))
        coefficients, constant = linearize(side)
        if side.size or coefficients or constant.denominator == 1:
            return side
        rounded = _round_decimal(float(constant))
        return side if rounded == float(constant) else tree.Constant(rounded, text=side.text)

    node = node.map_children(lambda child: _round_constants(child, columns))
    if isinstance(node, tree.Compare) and any(map(is_float32, node.children)):
        return node.map_children(round_side)
    return node


def _get_selected_operands(node: tree.Expr) -> tuple[tree.Expr, ...]:
    """Return the operands of `node` if each of its elements has the magnitude of one of theirs."""
    match node:
        case tree.Element() | tree.Vector() | tree.Reduce("min" | "max"):
            return node.children
        case tree.Apply("abs" | "neg" | "min" | "max", arguments):
            return arguments
        case tree.Apply("if", arguments):
            return arguments[1:]
    return ()


def _round_decimal(number: float) -> float:
    """Return the float32 cell that was saved for `number`, unless that cell stands for its own value.

    An integer does, and so does a short decimal: a cell of 0.5 exceeds 0.49999999.
    """
    rounded = np.float32(number)
    is_exact = rounded.is_integer() or float(str(rounded)) == float(rounded)
    return number if is_exact else float(rounded)
