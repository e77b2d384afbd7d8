"""The built-in functions of the claim language. Each type-checks its operands and returns a tree."""

import math
from collections.abc import Callable
from functools import partial, reduce
from itertools import batched
from typing import NamedTuple

from nnspec.spec.expressions import tree
from nnspec.spec.expressions.scope import Scope, Symbol
from nnspec.spec.expressions.syntax import ExpressionError, quote_expression
from nnspec.spec.expressions.terms import (
    Operand,
    broadcast_sizes,
    build_constant,
    get_class_index,
    get_literal,
    get_symbol,
    split_index,
    to_boolean,
    to_number,
)
from nnspec.spec.expressions.tree import Expr

INTEGER_PRESERVING_FUNCTIONS = ("+", "-", "*", "//", "%", "neg", "abs", "min", "max")


def build_apply(function: str, *arguments: Expr) -> Expr:
    """Return the element-wise application of `function`, with its kind and broadcast size."""
    is_integer = function in INTEGER_PRESERVING_FUNCTIONS and tree.promote_kinds(arguments) != "number"
    kind: tree.ValueKind = "integer" if is_integer else "number"
    return tree.Apply(function, arguments, kind=kind, size=broadcast_sizes(*arguments))


def build_element(vector: Expr, index: int) -> Expr:
    """Return `vector[index]`. A negative `index` counts from the end."""
    if vector.size is None:
        raise ExpressionError(
            f"{quote_expression(vector.text)} is a scalar, and has no elements", "Remove the index."
        )
    if vector.size and not -vector.size <= index < vector.size:
        raise ExpressionError(
            f"index {index} is out of range for {quote_expression(vector.text)}, of size {vector.size}",
            f"Use an index from 0 to {vector.size - 1}.",
        )
    return tree.Element(vector, index % (vector.size or 1), kind=vector.kind, text=f"{vector.text}[{index}]")


def _build_elementwise(function: str, _: Scope, operand: Operand) -> Expr:
    return build_apply(function, to_number(operand))


def _build_reduction(function: str, _: Scope, *operands: Operand) -> Expr:
    """Reduce the elements of one vector or, for `min` and `max`, several operands element-wise."""
    if len(operands) > 1:
        # Pairwise reduction keeps the depth of the tree logarithmic in the number of operands.
        nodes = [to_number(operand) for operand in operands]
        while len(nodes) > 1:
            nodes = [reduce(partial(build_apply, function), pair) for pair in batched(nodes, 2, strict=False)]
        return nodes[0]
    vector = to_boolean(operands[0]) if function in ("all", "any") else to_number(operands[0])
    if vector.size is None:
        raise ExpressionError(
            f"{function}() takes a vector, and {quote_expression(vector.text)} is a scalar",
            f"Write a list, as in {function}([a, b]).",
        )
    is_integer = function == "argmax" or (function == "sum" and vector.kind == "boolean")
    return tree.Reduce(function, vector, kind="integer" if is_integer else vector.kind)


def _build_round(_: Scope, operand: Operand, digits: Operand | None = None) -> Expr:
    digit_count = 0 if digits is None else get_literal(digits)
    if not isinstance(digit_count, int) or abs(digit_count) > 15:
        raise ExpressionError(
            "round() takes an integer literal from -15 to 15 as digits", "Write round(x, 2)."
        )
    value = to_number(operand)
    kind: tree.ValueKind = "number" if digit_count > 0 else "integer"
    return tree.Apply("round", (value, build_constant(digit_count)), kind=kind, size=value.size)


def _resolve_field(scope: Scope, operand: Operand, function: str, is_output: bool) -> Symbol:
    """Return the output, or the input, that `operand` names as an argument of `function`."""
    symbol, valid_names = get_symbol(operand, scope), scope.outputs if is_output else scope.inputs
    if symbol is None or symbol.name not in valid_names:
        raise ExpressionError(
            f"{function}() takes the name of an {'output' if is_output else 'input'}, without quotes",
            f"Choose from: {', '.join(list(valid_names)[:20])}.",
        )
    return symbol


def _build_missing(scope: Scope, operand: Operand) -> Expr:
    if isinstance(operand, tree.Element):
        return build_element(_build_missing(scope, operand.vector), operand.index)
    symbol = _resolve_field(scope, operand, "missing", is_output=False)
    return tree.Missing(symbol.name, kind="boolean", size=symbol.size)


def _select_class(scores: Expr, symbol: Symbol, class_operand: Operand) -> Expr:
    """Return one class's probability or logit. A binary output's `scores` are its positive class's."""
    label = get_literal(class_operand)
    if label is None or not symbol.has_classes:
        raise ExpressionError(
            f"the second argument must be a class of {symbol.name}", "Put strings in quotes."
        )
    index = get_class_index(symbol, label)
    if symbol.type == "category":
        return build_element(scores, index)
    if index == 1:
        return scores
    is_probability = isinstance(scores, tree.Probability)
    return build_apply("-", build_constant(1), scores) if is_probability else build_apply("neg", scores)


def _build_probability(scope: Scope, output: Operand, class_operand: Operand | None = None) -> Expr:
    symbol = _resolve_field(scope, output, "p", is_output=True)
    name, classes = symbol.name, symbol.classes
    if not symbol.has_classes:
        raise ExpressionError(f"{name} is a {symbol.type}, and has no probability", f"Write {name} alone.")
    probabilities = tree.Probability(name, size=symbol.unit_count, text=f"p({name})")
    if class_operand is not None:
        return _select_class(probabilities, symbol, class_operand)
    if symbol.type == "binary" and classes and not symbol.has_declared_classes and set(classes) != {0, 1}:
        raise ExpressionError(
            f"p({name}) does not say which of the classes {list(classes)} is meant",
            f"Write p({name}, {classes[1]!r}), or give {name} `classes: [negative, positive]`.",
        )
    return probabilities


def _build_logit(scope: Scope, output: Operand, class_operand: Operand | None = None) -> Expr:
    symbol = _resolve_field(scope, output, "logit", is_output=True)
    logits = tree.Logit(symbol.name, size=symbol.unit_count, text=f"logit({symbol.name})")
    return logits if class_operand is None else _select_class(logits, symbol, class_operand)


def _build_weight(scope: Scope, target: Operand, source: Operand | None = None) -> Expr:
    """Return the weights from `source` to `target` or, without `source`, the bias of `target`."""
    layer, unit_index = _resolve_unit(scope, target)
    hidden_layers = list(filter(None, scope.hidden))
    if not (layer.is_output or layer in hidden_layers):
        raise ExpressionError(f"{layer.name} is an input, and has no parameters", "Name the output first.")
    if source is None:
        return tree.Weight(
            layer.name, unit_index, None, 0, size=layer.unit_count if unit_index is None else None
        )
    source_layer, source_index = _resolve_unit(scope, source)
    earlier_layers = hidden_layers if layer.is_output else hidden_layers[: hidden_layers.index(layer)]
    is_connected = source_layer == earlier_layers[-1] if earlier_layers else source_layer.name in scope.inputs
    if not is_connected:
        raise ExpressionError(
            f"no weight connects {source_layer.name} to {layer.name}",
            f"Name {earlier_layers[-1].name} or one of its units." if earlier_layers else "Name an input.",
        )
    _validate_intermediate_layers(scope, source_layer, layer)
    if unit_index is None and source_index is None:
        raise ExpressionError(f"{layer.name} and {source_layer.name} are both vectors", "Index one of them.")
    source_size = source_layer.unit_count if source_index is None else None
    size = layer.unit_count if unit_index is None else source_size
    return tree.Weight(layer.name, unit_index, source_layer.name, source_index, size=size)


def _validate_intermediate_layers(scope: Scope, source: Symbol, target: Symbol) -> None:
    """Raise if a layer between `source` and `target` mixes their units, or hides an input's raw units."""
    is_input = source.name in scope.inputs
    start = 0 if is_input else scope.hidden.index(source) + 1
    stop = len(scope.hidden) if target.is_output else scope.hidden.index(target)
    allowed_types = ("dropout", "batch_norm") + (() if is_input else ("activation", "layer_norm"))
    for index in range(start, stop):
        if scope.hidden_types[index] not in allowed_types:
            raise ExpressionError(
                f"no weight connects {source.name} to {target.name}: "
                f"hidden[{index}] ({scope.hidden_types[index]}) lies between them",
                "Make the claim about an output instead.",
            )


def _resolve_unit(scope: Scope, operand: Operand) -> tuple[Symbol, int | None]:
    """Return the layer or input that `operand` names, and its unit index: `None` for all of a vector."""
    vector, index = split_index(operand)
    symbol = get_symbol(vector, scope)
    if symbol is None or symbol.type == "text":
        raise ExpressionError(
            "a weight or a bias belongs to an output or a hidden unit, and reads an input or a hidden unit",
            "Write weight(y, x), weight(y, hidden[0][1]) or bias(y).",
        )
    return symbol, 0 if symbol.unit_count is None else index


class BuiltinFunction(NamedTuple):
    """`build(scope, *operands)` returns the call's tree. `usage` is an example for error hints."""

    build: Callable[..., Expr]
    usage: str
    min_arguments: int = 1
    max_arguments: float = 1


FUNCTIONS = {
    **{
        name: BuiltinFunction(partial(_build_elementwise, name), f"{name}(x)")
        for name in ("abs", "exp", "log", "sqrt", "sin", "cos")
    },
    **{
        name: BuiltinFunction(partial(_build_reduction, name), f"{name}([a, b])")
        for name in ("sum", "all", "any", "argmax")
    },
    "min": BuiltinFunction(partial(_build_reduction, "min"), "min(a, b)", max_arguments=math.inf),
    "max": BuiltinFunction(partial(_build_reduction, "max"), "max(a, b)", max_arguments=math.inf),
    "round": BuiltinFunction(_build_round, "round(x, 2)", max_arguments=2),
    "missing": BuiltinFunction(_build_missing, "missing(x)"),
    "p": BuiltinFunction(_build_probability, "p(y, 'a')", max_arguments=2),
    "logit": BuiltinFunction(_build_logit, "logit(y)", max_arguments=2),
    "weight": BuiltinFunction(_build_weight, "weight(y, x)", min_arguments=2, max_arguments=2),
    "bias": BuiltinFunction(_build_weight, "bias(y)"),
}
