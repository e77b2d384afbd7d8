"""The rows and groups on which a `measured` claim computes its metrics."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from nnspec.claims.kinds.row_selection import select_rows
from nnspec.data.auxiliary import get_column_data, get_groups
from nnspec.data.core.table import CategoricalColumn, Table
from nnspec.data.fitted_scope import build_fitted_scope
from nnspec.model.model import Model
from nnspec.spec.auxiliary_columns import AuxiliaryColumn, list_where_columns
from nnspec.spec.expressions.parser import parse_condition
from nnspec.spec.expressions.scope import Scope, build_column_symbol
from nnspec.spec.schema.base import Label
from nnspec.spec.schema.claims import Measured

MISSING_GROUP = "(missing)"


def build_model_scope(model: Model, claim: Measured) -> Scope:
    """Return the scope of `claim`, with the classes and vector sizes that `model` inferred from its data."""
    return replace(build_fitted_scope(model.spec, model.fitted), within=claim.within)


def select_measured_rows(model: Model, claim: Measured, table: Table) -> Table:
    """Return the rows that satisfy `where`, which is parsed again now that its columns' classes are known."""
    if claim.where is None:
        return table
    spec, scope = model.spec, build_model_scope(model, claim)
    symbols, columns = dict(scope.symbols), {}
    for column in list_where_columns(claim, set(symbols)):
        data = (get_groups if column.kind == "label" else get_column_data)(spec, table, column)
        classes = data.values if isinstance(data, CategoricalColumn) else None
        symbols[column.name], columns[column.name] = build_column_symbol(*column, classes), data
    where = parse_condition(claim.where, replace(scope, symbols=symbols, exact_inputs=True))
    return select_rows(model, table, where, columns)


def list_group_rows(model: Model, table: Table, column: AuxiliaryColumn) -> dict[Label, NDArray[np.intp]]:
    """Return the row indices of each group, in sorted order. Rows without a value are the last group."""
    groups = get_groups(model.spec, table, column)
    codes = np.where(groups.codes < 0, len(groups.values), groups.codes)
    sizes = np.bincount(codes, minlength=len(groups.values) + 1)
    indices = np.split(np.argsort(codes, kind="stable"), np.cumsum(sizes)[:-1])
    labeled_indices = zip([*groups.values, MISSING_GROUP], indices, strict=True)
    return {label: rows for label, rows in labeled_indices if len(rows)}
