"""Parsing a claim's expressions into typed trees.

A claim is parsed when its spec loads, and again once the data has determined classes and vector sizes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from nnspec.errors import suggest_name
from nnspec.spec.auxiliary_columns import add_where_columns, get_group_column
from nnspec.spec.expressions import tree
from nnspec.spec.expressions.comparisons import build_comparison
from nnspec.spec.expressions.parser import parse_condition, parse_expression
from nnspec.spec.expressions.scope import Scope, Symbol, build_measured_scope
from nnspec.spec.expressions.syntax import ExpressionError, quote_expression
from nnspec.spec.expressions.terms import (
    MAX_LITERAL,
    Operand,
    build_boolean_op,
    build_constant,
    get_class_index,
    get_symbol,
    parse_timestamp,
    split_index,
    to_number,
)
from nnspec.spec.expressions.tree import Expr
from nnspec.spec.schema.base import KeyPath, ValidationIssue
from nnspec.spec.schema.claims import Claim, Decreasing, Equivalent, Ignores, Increasing, Robust, TableClaim
from nnspec.spec.vacuity import validate_falsifiable


@dataclass(frozen=True)
class TableRow:
    """A row of a `table` claim: its input values, and the conjunction of its expected outputs."""

    inputs: dict[str, Any]
    condition: Expr


@dataclass(frozen=True)
class ParsedClaim:
    """A claim with its typed expression trees. Its kind determines which fields are set."""

    claim: Claim
    where: Expr | None = None
    condition: Expr | None = None
    """For `always`, `impossible` and `measured`."""
    rows: tuple[TableRow, ...] = ()
    """For `table`."""
    output: Expr | None = None
    """The value to compare between two rows or models. A class is a `ClassValue` of its 0-based index."""
    input_name: str = ""
    """The input in which the two rows differ."""
    element_index: int | None = None
    """The element of a vector input in which they differ, or `None` for all elements."""

    @property
    def roots(self) -> list[Expr]:
        roots = (self.where, self.condition, self.output, *(row.condition for row in self.rows))
        return [root for root in roots if root is not None]

    @property
    def nodes(self) -> list[Expr]:
        return [node for root in self.roots for node in root.walk()]


class ClaimParser:
    """Parses one claim into `parsed`. Keys are parsed independently, so `issues` has the error of each."""

    def __init__(self, name: str, claim: Claim, scope: Scope, allows_vacuous: bool = False) -> None:
        self.path: KeyPath = ("claims", name)
        self.scope = replace(scope, within=claim.within)
        self.issues: list[ValidationIssue] = []
        self.parsed = ParsedClaim(claim)
        if claim.where is not None:
            with self._collect_error("where"):
                where_scope = replace(add_where_columns(self.scope, claim), exact_inputs=True)
                where = parse_condition(claim.where, where_scope)
                self.parsed = replace(self.parsed, where=where)
        body = getattr(claim, claim.kind)
        match claim:
            case TableClaim():
                rows = tuple(self._parse_row(index, row) for index, row in enumerate(body))
                self.parsed = replace(self.parsed, rows=rows)
            case Equivalent():
                with self._collect_error(claim.kind, "output"):
                    self.parsed = replace(self.parsed, output=self._parse_shared_output(body.output, claim))
                if claim.weights:
                    message = "an `equivalent` claim applies only to the model's actual weights"
                    self.issues.append(
                        ValidationIssue((*self.path, "weights"), message, "Remove `weights: any`.")
                    )
            case Robust() | Increasing() | Decreasing() | Ignores():
                with self._collect_error(claim.kind, "output"):
                    self.parsed = replace(self.parsed, output=self._parse_output(body.output, claim))
                if isinstance(claim, Robust):
                    self._validate_radii(claim.robust.radius)
                else:
                    with self._collect_error(claim.kind, "input"):
                        self._parse_changed_input(body.input, claim)
            case _:
                with self._collect_error(claim.kind):
                    body_scope = self.scope
                    if claim.kind == "measured":  # The groups are unknown until the claim is checked.
                        body_scope = build_measured_scope(self.scope, () if get_group_column(claim) else None)
                    self.parsed = replace(self.parsed, condition=parse_condition(body, body_scope))
        if not (allows_vacuous or self.issues):
            with self._collect_error(claim.kind):
                # The `where` of a `measured` claim only selects rows, and may read columns outside `scope`.
                parsed = replace(self.parsed, where=None) if claim.kind == "measured" else self.parsed
                validate_falsifiable(parsed, scope)

    @contextmanager
    def _collect_error(self, *keys: str | int) -> Iterator[None]:
        """Record an `ExpressionError` from the block as an issue at `keys`, relative to the claim."""
        try:
            yield
        except ExpressionError as error:
            self.issues.append(ValidationIssue((*self.path, *keys), error.message, error.hint))

    def _parse_output(self, text: str, claim: Claim) -> Expr:
        """Parse the value that `claim` compares between two rows.

        A class becomes its index, unless the claim needs an order. Then a binary's string classes are
        ordered by index, numeric classes by value, and a category's string classes are an error.
        """
        if isinstance(claim, Robust):
            if text not in self.scope.outputs:
                raise ExpressionError(f"no output is named {text!r}", suggest_name(text, self.scope.outputs))
            if not self.scope.outputs[text].has_classes and claim.within is None:
                raise ExpressionError(
                    f"{text} is continuous, so `robust` needs a tolerance", "Add `within: MAX_CHANGE`."
                )
        operand = parse_expression(text, self.scope)
        if isinstance(operand, Symbol) and operand.has_classes:
            needs_order = isinstance(claim, Increasing | Decreasing)
            if not needs_order or (operand.type == "binary" and operand.has_string_classes):
                indices = tuple(map(float, range(len(operand.classes or (0, 1)))))
                return tree.ClassValue(operand.name, indices, kind="integer", text=operand.name)
        return to_number(operand)

    def _parse_shared_output(self, text: str, claim: Claim) -> Expr:
        """Parse the value that `claim` compares between two models."""
        output = self._parse_output(text, claim)
        for node in output.walk():
            if isinstance(node, tree.Hidden | tree.Weight | tree.Metric):
                raise ExpressionError(
                    f"{quote_expression(node.text or text)} belongs to one of the two models",
                    "Use only inputs and outputs.",
                )
        return output

    def _validate_radii(self, radius: float | dict[str, float]) -> None:
        for name in radius if isinstance(radius, dict) else ():
            with self._collect_error("robust", "radius", name):
                if (symbol := self.scope.inputs.get(name)) is None:
                    raise ExpressionError(
                        f"no input is named {name!r}", suggest_name(name, self.scope.inputs)
                    )
                if symbol.has_classes or symbol.type == "text":
                    raise ExpressionError(
                        f"{name} is a {symbol.type} input, which has no distance for a radius to limit",
                        "Remove it from `radius`. An `ignores` claim covers a change of class or text.",
                    )

    def _parse_changed_input(self, text: str, claim: Claim) -> None:
        operand, element_index = split_index(parse_expression(text, self.scope))
        symbol = get_symbol(operand, self.scope)
        if symbol is None or symbol.name not in self.scope.inputs:
            raise ExpressionError(
                f"expected an input's name or an element of one, got {quote_expression(text)}",
                suggest_name("", self.scope.inputs),
            )
        if claim.kind != "ignores" and symbol.type == "text":
            raise ExpressionError(f"{symbol.name} is a text, which has no order", "Use a numeric input.")
        if claim.kind != "ignores" and symbol.type == "category" and not symbol.has_declared_classes:
            raise ExpressionError(
                f"{symbol.name} is a category, which has no order", "List its `classes` in increasing order."
            )
        self.parsed = replace(self.parsed, input_name=symbol.name, element_index=element_index)

    def _parse_row(self, row_index: int, row: dict[str, Any]) -> TableRow:
        inputs = self.scope.inputs
        expectations, previous_issue_count = [], len(self.issues)
        for key, value in row.items():
            with self._collect_error("table", row_index, key):
                if key not in inputs:
                    expectations.append(self._parse_expectation(key, value))
                elif value is not None:
                    _validate_input_value(inputs[key], value)
        if len(self.issues) == previous_issue_count:
            with self._collect_error("table", row_index):
                if missing_names := [name for name in inputs if name not in row]:
                    raise ExpressionError(
                        f"this row lacks {', '.join(missing_names)}", "Give every input a value, or null."
                    )
                if not expectations:
                    raise ExpressionError("this row has no expected output", "Add an output and its value.")
        return TableRow({name: row.get(name) for name in inputs}, build_boolean_op(tree.And, expectations))

    def _parse_expectation(self, key: str, value: Any) -> Expr:
        """Return the condition that the expression `key` equals `value`, in every element."""
        actual = parse_expression(key, self.scope)
        is_list = isinstance(value, list)
        items = value if is_list else [value]
        if not isinstance(value, str) and not (items and all(map(_is_finite_number, items))):
            raise ExpressionError(
                f"expected a class, a number or a list of numbers, got {value!r}", "Correct the value."
            )
        if (getattr(actual, "size", None) is not None) != is_list:
            shape = "a scalar" if is_list else "a list"
            raise ExpressionError(f"{quote_expression(key)} is {shape}, got {value!r}", f"Write {shape}.")
        expected: Operand = value if isinstance(value, str) else build_constant(items[0])
        if is_list:
            expected = tree.Vector(tuple(map(build_constant, items)), size=len(items), text=str(value))
        node = replace(build_comparison(self.scope, "==", actual, expected), text=f"{key} == {value!r}")
        return node if node.size is None else tree.Reduce("all", node, kind="boolean", text=node.text)


def _is_finite_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < MAX_LITERAL


def _validate_input_value(symbol: Symbol, value: Any) -> None:
    """Raise `ExpressionError` unless `value` has the type of the input `symbol`."""
    if symbol.has_classes and isinstance(value, str | int | float):
        get_class_index(symbol, value)
    elif symbol.type == "date":
        if not isinstance(value, str):
            raise ExpressionError(f"{symbol.name} is a date, got {value!r}", "Write it as in '2024-01-31'.")
        parse_timestamp(value)
    elif symbol.size is not None:
        is_vector = isinstance(value, list) and all(item is None or _is_finite_number(item) for item in value)
        if not is_vector or symbol.size not in (tree.UNKNOWN_SIZE, len(value)):
            raise ExpressionError(
                f"expected a list of {symbol.size or 'one or more'} numbers", "Write one for each element."
            )
    elif not (isinstance(value, str) if symbol.type == "text" else _is_finite_number(value)):
        raise ExpressionError(f"{symbol.name} is a {symbol.type}, got {value!r}", "Correct the value.")
