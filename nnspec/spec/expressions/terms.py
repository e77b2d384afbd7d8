"""The parser's operands, their conversion to numbers and Booleans, and constructors of simple nodes."""

from nnspec.errors import suggest_name
from nnspec.spec.expressions import tree
from nnspec.spec.expressions.scope import Scope, Symbol
from nnspec.spec.expressions.syntax import ExpressionError, quote_expression
from nnspec.spec.expressions.tree import UNKNOWN_SIZE, Expr
from nnspec.spec.schema.base import Label, parse_iso_timestamp

MAX_LITERAL = 1e308
"""The magnitude of a numeric literal is below this, so that it is a finite float."""

Operand = Expr | Symbol | str
"""A typed expression; a class or text field, whose meaning depends on its use; or a string literal."""


def build_constant(value: float, text: str = "") -> tree.Constant:
    kind = tree.select_kind(is_boolean=value in (0, 1), is_integer=value % 1 == 0)
    return tree.Constant(float(value), kind=kind, text=text or f"{value:.10g}")


def to_number(operand: Operand) -> Expr:
    """Convert `operand` to a numeric expression. A field with numeric classes gives its class's value."""
    if isinstance(operand, Expr):
        return operand
    if isinstance(operand, str):
        raise ExpressionError(f"{operand!r} is a string, expected a number", "Remove the quotes.")
    name, classes = operand.name, operand.classes or (0, 1)
    if operand.type == "text":
        raise ExpressionError(f"{name} is text, not a number", f'Test it as in "word" in {name}.')
    if _has_boolean_classes(operand) and operand.is_output:
        return to_boolean(operand)
    if operand.has_string_classes:
        alternative = f", or use p({name}, {classes[-1]!r})" if operand.is_output else ""
        raise ExpressionError(
            f"{name} is a class, not a number", f"Compare it, as in {name} == {classes[-1]!r}{alternative}."
        )
    values = tuple(map(float, classes))
    kind = tree.select_kind(
        is_boolean=_has_boolean_classes(operand), is_integer=all(map(float.is_integer, values))
    )
    return tree.ClassValue(name, values, kind=kind, text=name)


def to_boolean(operand: Operand) -> Expr:
    """Convert `operand` to a Boolean expression. Only values that are always 0 or 1 convert."""
    if isinstance(operand, str):
        raise ExpressionError(
            f"{operand!r} is a string, expected a Boolean", "To test membership, write x in ['a', 'b']."
        )
    if isinstance(operand, Expr):
        if operand.kind == "boolean":
            return operand
        raise ExpressionError(
            f"{quote_expression(operand.text)} is a number, and only 0/1 values count as true or false",
            f"Compare it, as in {quote_expression(operand.text + ' > 0')}.",
        )
    if not _has_boolean_classes(operand):
        example_label = operand.classes[-1] if operand.classes else "word"
        raise ExpressionError(
            f"{operand.name} is not 0 or 1, and only 0/1 values count as true or false",
            f"Compare it, as in {operand.name} == {example_label!r}.",
        )
    if not operand.is_output:
        return to_number(operand)
    return tree.ClassEquals(operand.name, get_class_index(operand, 1), kind="boolean", text=operand.name)


def _has_boolean_classes(symbol: Symbol) -> bool:
    return symbol.type == "binary" if symbol.classes is None else set(symbol.classes) == {0, 1}


def get_class_index(symbol: Symbol, label: Label) -> int:
    if symbol.classes is None:
        return 0  # A placeholder, until the data has determined the classes.
    for index, candidate in enumerate(symbol.classes):
        if candidate == label or str(candidate) == str(label):
            return index
    raise ExpressionError(f"{symbol.name} has no class {label!r}", suggest_name(label, symbol.classes))


def get_literal(operand: Operand) -> Label | None:
    """Return the value of a string or numeric literal, as an `int` if it is integral, or else `None`."""
    if isinstance(operand, tree.Constant):
        return int(operand.value) if operand.value % 1 == 0 else operand.value
    return operand if isinstance(operand, str) else None


def broadcast_sizes(*nodes: Expr) -> int | None:
    """Return the size of an element-wise operation on `nodes`. Scalars broadcast, and vectors must match."""
    nodes_by_size = {node.size: node for node in nodes if node.size}
    if len(nodes_by_size) > 1:
        sizes = " and ".join(
            f"{quote_expression(node.text)} has {size}" for size, node in nodes_by_size.items()
        )
        raise ExpressionError(f"vectors must have the same size, but {sizes}", "Index them.")
    return next(
        iter(nodes_by_size), UNKNOWN_SIZE if any(node.size == UNKNOWN_SIZE for node in nodes) else None
    )


def build_negation(node: Expr) -> Expr:
    return tree.Not(node, kind="boolean", size=node.size)


def build_boolean_op(node_type: type[tree.And] | type[tree.Or], operands: list[Expr]) -> Expr:
    """Return the conjunction or disjunction of `operands`, or its identity element if there are none."""
    if len(operands) > 1:
        return node_type(tuple(operands), kind="boolean", size=broadcast_sizes(*operands))
    return operands[0] if operands else build_constant(node_type is tree.And)


def get_symbol(operand: Operand, scope: Scope) -> Symbol | None:
    """Return the input, output or hidden layer that `operand` names without an index, or else `None`."""
    if isinstance(operand, tree.Hidden):
        return scope.hidden[operand.layer]
    if isinstance(operand, tree.Value):
        return scope.symbols[operand.name]
    return operand if isinstance(operand, Symbol) else None


def split_index(operand: Operand) -> tuple[Operand, int | None]:
    """Split `x[2]` into `(x, 2)`. Any other operand has the index `None`."""
    return (operand.vector, operand.index) if isinstance(operand, tree.Element) else (operand, None)


def reads_network(root: Expr, scope: Scope) -> bool:
    """Return whether `root` reads an output, a hidden layer or a parameter."""
    return any(
        isinstance(node, tree.Hidden | tree.Weight)
        or (isinstance(node, tree.FieldReference) and scope.symbols[node.name].is_output)
        for node in root.walk()
    )


def parse_timestamp(text: str) -> float:
    """As `parse_iso_timestamp`, but it raises `ExpressionError`."""
    try:
        return parse_iso_timestamp(text)
    except ValueError:
        raise ExpressionError(f"{text!r} is not a date", "Write it as in '2024-01-31'.") from None
