"""Formats values, domains, weights and counterexamples as text."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from nnspec.claims.core.domain import Domain, Row, format_date, to_json_number
from nnspec.claims.core.evaluation import BatchEvaluator
from nnspec.claims.core.results import pluralize
from nnspec.compiler.raw_weights import compute_raw_layers
from nnspec.model.model import Model
from nnspec.spec.auxiliary_columns import get_exposure_columns
from nnspec.spec.claim_parser import ParsedClaim
from nnspec.spec.expressions import tree

MAX_LIST_ITEMS, MAX_WEIGHTS, MAX_COMPARISONS = 10, 30, 4
MAX_TEXT_LENGTH, MAX_INLINE_ROW_LENGTH = 200, 60
BOOLEAN_LABELS = {"0": "false", "1": "true"}


def format_value(value: Any, digits: int = 12) -> str:
    """Return a raw value in the syntax of a spec, with long lists and texts truncated."""
    if isinstance(value, np.ndarray):
        value = value.tolist() if value.size > 1 else value.item()
    if isinstance(value, list):
        items = [format_value(item, digits) for item in value[:MAX_LIST_ITEMS]]
        suffix = f", ... {len(value):,} in all" if len(value) > MAX_LIST_ITEMS else ""
        return f"[{', '.join(items)}{suffix}]"
    if isinstance(value, float):
        return f"{value + 0.0:.{digits}g}" if value % 1 or abs(value) >= 1e15 else str(int(value))
    if isinstance(value, str) and len(value) > MAX_TEXT_LENGTH:
        value = f"{value[:MAX_TEXT_LENGTH]}..."
    return "empty" if value is None else json.dumps(value, ensure_ascii=False)


def format_assignments(row: Row, digits: int = 12) -> str:
    return ", ".join(f"{name} = {format_value(value, digits)}" for name, value in row.items())


def format_distinct_values(first: Any, second: Any) -> tuple[str, str]:
    """Format two values with enough digits to distinguish them."""
    for digits in (6, 9, 17):
        texts = format_value(first, digits), format_value(second, digits)
        if texts[0] != texts[1] or np.array_equal(first, second):
            break
    return texts


def get_display_value(evaluator: BatchEvaluator, node: tree.Expr) -> Any:
    """Return the value of `node` in the first case, with a class as its label."""
    if isinstance(node, tree.ClassValue) or (isinstance(node, tree.ClassEquals) and node.text == node.name):
        return _get_class_label(evaluator, node.name)
    return evaluator.evaluate_node(node)[0]


def _get_class_label(evaluator: BatchEvaluator, name: str) -> Any:
    if name in evaluator.domain.input_slices:
        return evaluator.domain.to_rows(evaluator.points[:1])[0][name]
    index = evaluator.get_class_indices(name)[0, 0]
    return float("nan") if index < 0 else evaluator.model.fitted.get_classes(name)[index]


def format_row_evidence(evaluator: BatchEvaluator, condition: tree.Expr) -> list[str]:
    """Return lines with the first case's inputs, its predictions and the comparisons that fail in it."""
    outputs = {
        name: output.values[0] if output.class_indices is None else _get_class_label(evaluator, name)
        for name, output in evaluator.outputs.items()
    }
    comparisons = [node for node in condition.walk() if isinstance(node, tree.Compare)]
    compared_texts = {side.text for node in comparisons for side in node.children}
    for node in condition.walk():
        if isinstance(node, tree.Probability | tree.Logit) and node.text not in compared_texts:
            outputs[node.text] = evaluator.evaluate_node(node)[0]
    inputs = format_assignments(evaluator.domain.to_rows(evaluator.points[:1])[0])
    predictions = f"gives  {format_assignments(outputs, 6)}"
    lines = [inputs, predictions] if len(inputs) > MAX_INLINE_ROW_LENGTH else [f"{inputs}  {predictions}"]
    return lines + format_failed_comparisons(evaluator, condition)


def format_failed_comparisons(evaluator: BatchEvaluator, condition: tree.Expr) -> list[str]:
    return list(dict.fromkeys(_iter_failures(evaluator, condition)))[:MAX_COMPARISONS]


def _iter_failures(
    evaluator: BatchEvaluator, node: tree.Expr, expected: float = 1, parent_text: str = ""
) -> Iterator[str]:
    """Yield a line for each atomic condition that keeps `node` from being `expected` in the first case."""
    if (evaluator.evaluate_node(node)[0] == expected).all():
        return
    text = node.text or parent_text
    match node:
        case tree.Compare(operator, left, right):
            values = format_distinct_values(*(get_display_value(evaluator, side) for side in (left, right)))
            source = node.text or f"{left.text} {operator} {right.text}"
            yield f"{source}  reads  {values[0]} {operator} {values[1]}"
        case tree.ClassEquals(name, index) | tree.Not(tree.ClassEquals(name, index)):
            symbol = "==" if isinstance(node, tree.ClassEquals) else "!="
            suffix = (
                ""
                if text == name
                else f" {symbol} {format_value(evaluator.model.fitted.get_classes(name)[index])}"
            )
            yield f"{text}  reads  {format_value(_get_class_label(evaluator, name))}{suffix}"
        case tree.Not(operand):
            yield from _iter_failures(evaluator, operand, 1 - expected, text)
        case tree.And() | tree.Or() | tree.Reduce("all" | "any"):
            for child in node.children:
                yield from _iter_failures(evaluator, child, expected, text)
        case _:
            value = format_value(evaluator.evaluate_node(node)[0], 6)
            yield f"{text}  is  {BOOLEAN_LABELS.get(value, value)}"


def export_weights(model: Model, parsed: ParsedClaim) -> dict[str, dict[str, Any]]:
    """Return the weights of the hidden layers and of the outputs that the claim reads, in spec format."""

    def to_lists(array: Any) -> Any:
        # `str` gives the shortest decimal that rounds to the same float32.
        return list(map(to_lists, array)) if array.ndim else to_json_number(float(str(np.float32(array))))

    referenced = {getattr(node, "name", None) or getattr(node, "layer", None) for node in parsed.nodes}
    raw_layers = compute_raw_layers(model.network, model.inference)
    return {
        layer.name: {
            "weights": to_lists(layer.weights),
            "bias": spec.bias is not False and to_lists(layer.bias),
        }
        for layer, spec in zip(raw_layers, model.spec.dense_layers.values(), strict=True)
        if layer.name in referenced or layer.name not in model.spec.outputs
    }


def format_weights(weights: dict[str, dict[str, Any]]) -> list[str]:
    """Return a line for each layer in the result of `export_weights`."""

    def format_array(values: Any) -> str:
        count = np.size(values)
        return format_value(values) if count <= MAX_WEIGHTS else f"({count:,} numbers: see --json)"

    return [
        f"{name}: weights {format_array(layer['weights'])}, bias {format_array(layer['bias'])}"
        for name, layer in weights.items()
    ]


def format_domain(domain: Domain) -> str:
    """Return text such as `x1, x2 in {0, 1}; age from 17 to 90 or empty`."""
    names_by_values: dict[str, list[str]] = {}
    for name in domain.input_slices:
        names_by_values.setdefault(_format_input_values(domain, name), []).append(name)
    clauses = [f"{', '.join(names)} {values}" for values, names in names_by_values.items()]
    exposures = get_exposure_columns(domain.spec)
    return "; ".join(clauses + [f"{name} per unit of {column.name}" for name, column in exposures.items()])


def _format_input_values(domain: Domain, name: str) -> str:
    space, input_type = domain.space[domain.input_slices[name]], domain.spec.inputs[name].type
    if input_type == "text":
        return "any text"
    missing = " or empty" if space.allows_missing.any() else ""
    if classes := domain.get_classes(name):
        unseen = " or unseen" if input_type == "category" and space.upper[0] == len(classes) else ""
        labels = (
            f"{{{format_value(classes)[1:-1]}}}" if len(classes) <= 4 else f"its {len(classes):,} classes"
        )
        return f"in {labels}{unseen}{missing}"
    lower, upper = space.lower.min(), space.upper.max()
    if not np.isfinite([lower, upper]).all():
        return "any number"
    if input_type == "date":
        return f"from {format_date(lower)} to {format_date(upper)}{missing}"
    interval, integer = format_range(lower, upper), "whole " if space.step.any() else ""
    if input_type == "number":
        return f"{integer}{interval}{missing}"
    note = ", each within its training span" if np.ptp(space.lower) or np.ptp(space.upper) else ""
    return f"of {pluralize(len(space), f'{integer}number')} {interval}{note}{missing}"


def format_range(lower: float, upper: float) -> str:
    """Format an interval without brackets, which in a claim denote a list of two values."""
    return f"from {format_value(float(lower), 7)} to {format_value(float(upper), 7)}"


def format_where(parsed: ParsedClaim) -> str:
    """Return text such as `, where x > 0`, with a note for each `x in [a, b]` that it is not an interval."""
    if parsed.claim.where is None:
        return ""
    text = f", where {' '.join(parsed.claim.where.split())}"
    for conjunct in tree.get_conjuncts(parsed.where):
        is_membership = " in " in conjunct.text
        match conjunct:
            case tree.Or((tree.Compare("==", name, first), tree.Compare("==", _, last))) if is_membership:
                text += f", so {name.text} is only {first.text} or {last.text}"
    return text
