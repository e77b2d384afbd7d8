"""Converting a Python AST to a typed expression tree. Syntax that is not handled here is rejected."""

import ast
import math
import zlib
from dataclasses import replace
from itertools import pairwise

from nnspec.errors import suggest_name
from nnspec.spec.expressions import tree
from nnspec.spec.expressions.comparisons import (
    build_comparison,
    validate_boolean_op,
    validate_comparison_chain,
)
from nnspec.spec.expressions.functions import FUNCTIONS, build_apply, build_element
from nnspec.spec.expressions.scope import MEASURED_NAMES, METRICS, Scope, Symbol
from nnspec.spec.expressions.syntax import ExpressionError, ExpressionSource, quote_expression
from nnspec.spec.expressions.terms import (
    MAX_LITERAL,
    Operand,
    broadcast_sizes,
    build_boolean_op,
    build_constant,
    build_negation,
    get_class_index,
    get_literal,
    to_boolean,
    to_number,
)
from nnspec.spec.expressions.tree import Expr

MAX_NODES = 20_000
CONSTANTS = {"true": 1.0, "false": 0.0, "pi": math.pi}
DISCRETE_METRIC_KINDS: dict[str, tree.ValueKind] = {
    "converged": "boolean",
    "updates": "integer",
    "epochs": "integer",
    "parameters": "integer",
}
ARITHMETIC_OPERATORS = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "**",
}
COMPARISON_OPERATORS: dict[type, tree.Operator] = {
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
}
UNSUPPORTED_OPERATOR_HINTS: dict[type, str] = {
    ast.BitXor: "Write a power as a ** b, and exclusive or as (a != b).",
    ast.BitAnd: "Write `and`.",
    ast.BitOr: "Write `or`.",
    ast.Invert: "Write `not`.",
    ast.MatMult: "Write sum(a * b).",
    ast.Is: "Write `==`, or missing(x).",
    ast.IsNot: "Write `!=`, or not missing(x).",
}


def parse_expression(text: str, scope: Scope) -> Operand:
    """Parse and type-check `text`, or raise `ExpressionError`."""
    source = ExpressionSource(text)
    operand = _Parser(source, scope).parse_operand(source.tree)
    if scope.is_measured:
        for node in operand.walk() if isinstance(operand, Expr) else [operand]:
            if isinstance(node, Symbol | tree.FieldReference | tree.Hidden):
                name = "hidden" if isinstance(node, tree.Hidden) else node.name
                raise ExpressionError(
                    f"{name} has a value for each row, and `measured` applies to the result of training",
                    "Use `always`, or `where`.",
                )
    return operand


def parse_condition(text: str, scope: Scope) -> Expr:
    """Parse `text` as a scalar Boolean expression."""
    node = to_boolean(parse_expression(text, scope))
    if node.size is not None:
        raise ExpressionError(
            f"{quote_expression(node.text)} is a vector of Booleans, expected a single Boolean",
            "Wrap it in all(...) or any(...).",
        )
    return node


class _Parser:
    """A recursive conversion of one AST. `is_unit` marks an argument of `weight` or `bias`."""

    def __init__(self, source: ExpressionSource, scope: Scope) -> None:
        self.source, self.scope = source, scope

    def parse_operand(self, syntax: ast.expr, is_unit: bool = False) -> Operand:
        """Convert `syntax`, and attach its source text to the result."""
        operand = self._convert_syntax(syntax, is_unit)
        if not isinstance(operand, Expr):
            return operand
        if operand.node_count > MAX_NODES:
            raise ExpressionError(
                f"an expression may have {MAX_NODES:,} nodes, got {operand.node_count:,}",
                "Split it into several claims.",
            )
        return replace(operand, text=self.source.get_text(syntax))

    def _parse_number(self, syntax: ast.expr) -> Expr:
        return to_number(self.parse_operand(syntax))

    def _parse_boolean(self, syntax: ast.expr) -> Expr:
        return to_boolean(self.parse_operand(syntax))

    def _convert_syntax(self, syntax: ast.expr, is_unit: bool) -> Operand:
        match syntax:
            case ast.Constant(str(string)):
                return string
            case ast.Constant(int(value) | float(value)):
                if not abs(value) < MAX_LITERAL:
                    raise ExpressionError(
                        f"{self.source.quote_node(syntax)} is too large",
                        f"Write a number below {MAX_LITERAL}.",
                    )
                return build_constant(value)
            case ast.Name(name):
                return self._resolve_name(name, is_unit)
            case ast.UnaryOp(ast.Not(), operand):
                return build_negation(self._parse_boolean(operand))
            case ast.UnaryOp(ast.UAdd(), operand):
                return self._parse_number(operand)
            case ast.UnaryOp(ast.USub(), operand):
                node = self._parse_number(operand)
                # Subtracting from 0 avoids the constant -0.0.
                return (
                    build_constant(0 - node.value)
                    if isinstance(node, tree.Constant)
                    else build_apply("neg", node)
                )
            case ast.BinOp(left, op, right) if type(op) in ARITHMETIC_OPERATORS:
                return build_apply(ARITHMETIC_OPERATORS[type(op)], *map(self._parse_number, (left, right)))
            case ast.BoolOp(op, values):
                operands = [self._parse_boolean(value) for value in values]
                validate_boolean_op(self.source, syntax, operands)
                return build_boolean_op(tree.And if isinstance(op, ast.And) else tree.Or, operands)
            case ast.Compare():
                return self._parse_comparison_chain(syntax)
            case ast.IfExp(condition, if_true, if_false):
                nodes = (
                    self._parse_boolean(condition),
                    self._parse_number(if_true),
                    self._parse_number(if_false),
                )
                return tree.Apply("if", nodes, kind=tree.promote_kinds(nodes), size=broadcast_sizes(*nodes))
            case ast.List(items) | ast.Tuple(items) if items:
                return _build_vector([self._parse_number(item) for item in items])
            case ast.Subscript(ast.Name("hidden"), index) if "hidden" not in self.scope.symbols:
                return self._resolve_hidden_layer(self._parse_index(index))
            case ast.Subscript(value, index):
                return self._parse_subscript(self.parse_operand(value, is_unit), index, is_unit)
            case ast.Call(ast.Name(name), arguments, []):
                return self._parse_call(name, arguments)
        raise self._make_unsupported_error(syntax, getattr(syntax, "op", None))

    def _make_unsupported_error(self, syntax: ast.expr, operator: ast.AST | None) -> ExpressionError:
        default_hint = "Use arithmetic, comparisons, and, or, not, in, indexing and the built-in functions."
        return ExpressionError(
            f"{self.source.quote_node(syntax)} is not part of the claim language",
            UNSUPPORTED_OPERATOR_HINTS.get(type(operator), default_hint),
        )

    def _resolve_name(self, name: str, is_unit: bool) -> Operand:
        """Look up `name`. A field shadows a metric, except in `measured` outside `weight` and `bias`."""
        scope, symbol = self.scope, self.scope.symbols.get(name)
        if name in scope.metrics and (symbol is None or (scope.is_measured and not is_unit)):
            size = len(scope.groups) if scope.groups is not None and name in METRICS else None
            return tree.Metric(name, kind=DISCRETE_METRIC_KINDS.get(name, "number"), size=size)
        if symbol is not None:
            is_numeric = not (symbol.has_classes or symbol.type == "text")
            return tree.Value(name, kind=symbol.kind, size=symbol.size) if is_numeric else symbol
        if name in CONSTANTS:
            return build_constant(CONSTANTS[name])
        if name in MEASURED_NAMES:
            raise ExpressionError(f"{name} describes the result of training", "Use it in a `measured` claim.")
        if name == "hidden" or name in FUNCTIONS:
            usage = FUNCTIONS[name].usage if name in FUNCTIONS else "hidden[0][1]"
            raise ExpressionError(f"{name} needs an argument or an index", f"Write it as in {usage}.")
        if any(name in (field.classes or ()) for field in scope.symbols.values()):
            raise ExpressionError(f"unknown name {name!r}", f'Put a class in quotes: "{name}".')
        valid_names = scope.metrics if scope.is_measured else (*scope.symbols, *scope.metrics)
        raise ExpressionError(f"unknown name {name!r}", suggest_name(name, valid_names))

    def _resolve_hidden_layer(self, index: int) -> Expr:
        layers = self.scope.hidden
        layer = layers[index] if -len(layers) <= index < len(layers) else None
        if layer is None:
            raise ExpressionError(
                f"hidden[{index}] is not a dense layer of this network",
                suggest_name("", [dense.name for dense in layers if dense])
                or "This network has no hidden units.",
            )
        return tree.Hidden(index % len(layers), kind=layer.kind, size=layer.size)

    def _parse_call(self, name: str, arguments: list[ast.expr]) -> Expr:
        if (function := FUNCTIONS.get(name)) is None:
            raise ExpressionError(f"unknown function {name!r}", suggest_name(name, FUNCTIONS))
        if not function.min_arguments <= len(arguments) <= function.max_arguments:
            raise ExpressionError(
                f"{name}() cannot take {len(arguments)} argument(s)", f"Write it as in {function.usage}."
            )
        operands = [
            self.parse_operand(argument, is_unit=name in ("weight", "bias")) for argument in arguments
        ]
        return function.build(self.scope, *operands)

    def _parse_index(self, syntax: ast.expr) -> int:
        index = get_literal(self.parse_operand(syntax))
        if not isinstance(index, int):
            raise ExpressionError(
                f"{self.source.quote_node(syntax)} is not a valid index", "Write an integer, starting from 0."
            )
        return index

    def _parse_subscript(self, operand: Operand, syntax: ast.expr, is_unit: bool) -> Expr:
        """Index `operand` by `syntax`: a slice, an integer literal, a computed integer or a group's label."""
        if is_unit and isinstance(operand, Symbol) and operand.type == "category":
            units = tree.Value(operand.name, size=operand.unit_count, text=operand.name)
            return build_element(units, self._parse_index(syntax))
        vector = to_number(operand)
        if isinstance(vector, tree.Metric) and vector.size == tree.UNKNOWN_SIZE:
            # Until the groups are known, each subscript is a distinct placeholder, so that none cancel.
            checksum = zlib.crc32(self.source.get_text(syntax).encode())
            return tree.Element(vector, checksum, size=vector.size if isinstance(syntax, ast.Slice) else None)
        if isinstance(syntax, ast.Slice):
            return self._parse_slice(vector, syntax)
        index = self.parse_operand(syntax)
        if isinstance(vector, tree.Metric) and vector.size is not None:
            labels = self.scope.groups or ()
            if isinstance(index, str):
                groups = Symbol("`group_by`", "category", classes=labels)
                return build_element(vector, get_class_index(groups, index))
            if (label := get_literal(index)) in labels and (position := labels.index(label)) != label:
                raise ExpressionError(
                    f"{vector.name}[{label}] is ambiguous: the group {label} has the index {position}",
                    f"Write the group's label in quotes, as in {vector.name}['{label}'].",
                )
        if isinstance(index, str):
            raise ExpressionError(
                f"{index!r} is not a valid index", f"For a class's probability, write p(y, {index!r})."
            )
        if isinstance(index, tree.Constant):
            return build_element(vector, self._parse_index(syntax))
        index = to_number(index)
        if index.kind == "number" or index.size is not None:
            raise ExpressionError(
                f"{quote_expression(index.text)} is not a valid index", "Write one integer."
            )
        return tree.Apply("take", (vector, index), kind=build_element(vector, 0).kind)

    def _parse_slice(self, vector: Expr, syntax: ast.Slice) -> Expr:
        bounds = (syntax.lower, syntax.upper, syntax.step)
        start, stop, step = (None if bound is None else self._parse_index(bound) for bound in bounds)
        if not vector.size:
            return replace(build_element(vector, 0), size=tree.UNKNOWN_SIZE)
        if step == 0 or not (indices := range(vector.size)[start:stop:step]):
            raise ExpressionError(f"this slice of {quote_expression(vector.text)} is empty", "Widen it.")
        return _build_vector([build_element(vector, index) for index in indices])

    def _parse_comparison_chain(self, syntax: ast.Compare) -> Expr:
        """Return the conjunction of the comparisons of adjacent operands, as in `a < b <= c`."""
        comparisons = []
        for op, (left, right) in zip(syntax.ops, pairwise([syntax.left, *syntax.comparators]), strict=True):
            if isinstance(op, ast.In | ast.NotIn):
                membership = self._parse_membership(self.parse_operand(left), right)
                comparisons.append(membership if isinstance(op, ast.In) else build_negation(membership))
            elif operator := COMPARISON_OPERATORS.get(type(op)):
                node = build_comparison(
                    self.scope, operator, self.parse_operand(left), self.parse_operand(right)
                )
                text = f"{self.source.get_text(left)} {operator} {self.source.get_text(right)}"
                comparisons.append(replace(node, text=text))
            else:
                raise self._make_unsupported_error(syntax, op)
        validate_comparison_chain(self.source, syntax, comparisons, self.scope)
        return build_boolean_op(tree.And, comparisons)

    def _parse_membership(self, item: Operand, syntax: ast.expr) -> Expr:
        """Return `item in container`, where `syntax` is a list, a vector or a text input."""
        if isinstance(syntax, ast.List | ast.Tuple | ast.Set):
            members = map(self.parse_operand, syntax.elts)
            return build_boolean_op(
                tree.Or, [build_comparison(self.scope, "==", item, member) for member in members]
            )
        container = self.parse_operand(syntax)
        if isinstance(container, Symbol) and container.type == "text" and isinstance(item, str):
            return tree.TextMatch(container.name, item, is_substring=True, kind="boolean")
        if not isinstance(container, Expr) or container.size is None or to_number(item).size is not None:
            raise ExpressionError("`in` takes a scalar and a list, a vector or a text", "Write x in [1, 2].")
        return tree.Reduce("any", build_comparison(self.scope, "==", item, container), kind="boolean")


def _build_vector(items: list[Expr]) -> Expr:
    if nested := next((item for item in items if item.size is not None), None):
        raise ExpressionError(
            f"a list contains scalars, and {quote_expression(nested.text)} is a vector", "Index it."
        )
    return tree.Vector(tuple(items), kind=tree.promote_kinds(items), size=len(items))
