"""The columns that a spec reads besides its inputs and outputs: weights, exposures, times and groups."""

import ast
from collections.abc import Iterable
from dataclasses import replace
from typing import Literal, NamedTuple

from nnspec.spec.expressions.parser import CONSTANTS
from nnspec.spec.expressions.scope import MEASURED_NAMES, Scope, build_column_symbol
from nnspec.spec.expressions.syntax import ExpressionError, ExpressionSource
from nnspec.spec.expressions.tree import Expr, Value
from nnspec.spec.name_matching import expand_name_ranges, may_match_same_column
from nnspec.spec.schema.claims import Claim, Measured
from nnspec.spec.schema.columns import MultiColumnField
from nnspec.spec.schema.data import HeldOutFraction
from nnspec.spec.schema.spec import Spec

type ColumnKind = Literal["weight", "exposure", "order", "label", "number", "date"]
"""How a column is parsed. A weight and an exposure are numbers, and an order is a number or a date."""

RESERVED_NAMES = frozenset((*CONSTANTS, *MEASURED_NAMES, "parameters", "hidden"))


class AuxiliaryColumn(NamedTuple):
    name: str
    """As the spec writes it: a column of the table, or the name of an input or an output."""
    kind: ColumnKind


def get_weight_column(spec: Spec) -> AuxiliaryColumn | None:
    return AuxiliaryColumn(spec.data.sample_weight, "weight") if spec.data.sample_weight else None


def get_exposure_columns(spec: Spec) -> dict[str, AuxiliaryColumn]:
    """Return the exposure column of each output that has one."""
    exposures = {name: getattr(output, "exposure", None) for name, output in spec.outputs.items()}
    return {name: AuxiliaryColumn(column, "exposure") for name, column in exposures.items() if column}


def get_unit_exposures(spec: Spec) -> dict[str, int]:
    """Return the cells with which a row of inputs predicts the rate, which is what claims are about."""
    names = (column.name for column in get_exposure_columns(spec).values())
    return {name: 1 for name in names if find_field(spec, name) is None}


def validate_exposures(spec: Spec, nodes: Iterable[Expr]) -> None:
    """Raise `ExpressionError` if `nodes` read an output whose exposure is also an input.

    A claim is about the rate, so on a row that includes its exposure it would disagree with `predict`.
    """
    names = {node.name for node in nodes if isinstance(node, Value)}
    for name, column in get_exposure_columns(spec).items():
        if name in names and _is_input_column(spec, column.name):
            raise ExpressionError(
                f"a claim is about {name} at an exposure of 1, so {column.name} cannot also be an input",
                f"Remove {column.name} from `inputs`.",
            )


def _is_input_column(spec: Spec, column_name: str) -> bool:
    """A vector's glob pattern is not expanded, since it never matches an exposure."""
    columns = list(map(spec.get_column_name, spec.inputs))
    for field in spec.inputs.values():
        if isinstance(field, MultiColumnField) and (names := field.columns):
            columns += names if isinstance(names, list) else expand_name_ranges([names])
    return column_name in spec.inputs or any(may_match_same_column(column_name, name) for name in columns)


def get_split_column(spec: Spec, split: str) -> AuxiliaryColumn | None:
    """Return the column by which `split` is held out. Validation rows default to the test rows' column."""
    source = getattr(spec.data, split)
    if isinstance(source, HeldOutFraction) and source.order_by:
        return AuxiliaryColumn(source.order_by, "order")
    if isinstance(source, HeldOutFraction) and source.group_by:
        return AuxiliaryColumn(source.group_by, "label")
    is_fraction = source is None or isinstance(source, HeldOutFraction)
    return get_split_column(spec, "test") if split == "validation" and is_fraction else None


def get_group_column(claim: Claim) -> AuxiliaryColumn | None:
    name = getattr(claim, "group_by", None)
    return AuxiliaryColumn(name, "label") if name else None


def find_field(spec: Spec, column_name: str) -> str | None:
    """Return the input or output that is named `column_name`, or that reads that column."""
    names = (*spec.inputs, *spec.outputs)
    if column_name in names:
        return column_name
    return next((name for name in names if spec.get_column_name(name) == column_name), None)


def list_selection_columns(spec: Spec) -> list[AuxiliaryColumn]:
    """Return the columns that select the rows of splits and of `measured` claims, other than fields."""
    keys = [get_split_column(spec, "test"), get_split_column(spec, "validation")]
    keys += map(get_group_column, spec.claims.values())
    columns = [column for column in keys if column and find_field(spec, column.name) is None]
    for claim in spec.claims.values():
        columns += list_where_columns(claim, {*spec.inputs, *spec.outputs})
    return list(dict.fromkeys(columns))


def list_where_columns(claim: Claim, field_names: set[str]) -> list[AuxiliaryColumn]:
    """Return the names in the `where` of a `measured` claim that are not fields, typed by their uses."""
    if not isinstance(claim, Measured) or claim.where is None:
        return []
    try:
        root = ast.Expression(ExpressionSource(claim.where).tree)
    except ExpressionError:  # The claim's parser reports it.
        return []
    kinds: dict[str, set[ColumnKind]] = {}
    for parent in ast.walk(root):
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, ast.Name) and node is not getattr(parent, "func", None):
                kinds.setdefault(node.id, set()).add(_infer_kind(parent))
    return [
        AuxiliaryColumn(name, "date" if "date" in uses else "number" if "number" in uses else "label")
        for name, uses in kinds.items()
        if name not in field_names and name not in RESERVED_NAMES
    ]


def add_where_columns(scope: Scope, claim: Claim) -> Scope:
    """Return `scope` with a placeholder symbol for each column that `list_where_columns` finds."""
    columns = list_where_columns(claim, set(scope.symbols))
    symbols = {column.name: build_column_symbol(*column) for column in columns}
    return replace(scope, symbols={**scope.symbols, **symbols})


def _infer_kind(parent: ast.AST) -> ColumnKind:
    """Return the kind of column that an operand of `parent` must be. Any column can be read as labels."""
    match parent:
        case ast.Expression() | ast.BoolOp() | ast.UnaryOp(ast.Not()) | ast.Call(ast.Name("missing")):
            return "label"
        case ast.Compare(left, operators, comparators):
            operands = [left, *comparators]
            if any(isinstance(operator, ast.Lt | ast.LtE | ast.Gt | ast.GtE) for operator in operators):
                has_string = any(isinstance(getattr(operand, "value", None), str) for operand in operands)
                return "date" if has_string else "number"
            return "label"
    return "number"
