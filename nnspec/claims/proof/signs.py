"""Proof of a relational claim by sign analysis, for any domain and any size of network.

The signs of the difference between two rows, `[2, size]` for "may increase" and "may decrease", are
propagated from the changed input through the graph, and then through the claim's output expression.
"""

import numpy as np

from nnspec.claims.core.relational import DIRECTIONS
from nnspec.compiler.features import CODES, FEATURES, NUMBERS, get_tokens_node
from nnspec.compiler.heads import Head
from nnspec.compiler.layers import get_activation_node
from nnspec.compiler.lowering import LOGITS
from nnspec.ir.graph import Input
from nnspec.ir.ops.linear import Dense
from nnspec.model.model import Model
from nnspec.spec.claim_parser import ParsedClaim
from nnspec.spec.expressions import tree
from nnspec.verification.bounds.boxes import BoolArray
from nnspec.verification.bounds.signs import propagate_differences, scale_signs


def prove_by_sign_analysis(model: Model, parsed_claim: ParsedClaim, changed: list[int]) -> bool:
    """Return whether the weights' signs imply the claim. Two rows differ in the `changed` dimensions."""
    assert parsed_claim.output is not None
    graph, params = model.inference.graph, model.inference.params
    if not all(np.isfinite(array).all() for array in params.values()):
        return False
    direction, number_count = DIRECTIONS.get(parsed_claim.claim.kind, 0), len(model.fitted.float64_offset)
    is_changed = np.isin(np.arange(number_count + len(model.fitted.categorical_inputs)), changed)
    tokens_node = get_tokens_node(parsed_claim.input_name)
    inputs = {node.name: np.full((2, 1), node.name == tokens_node) for node in graph.find_nodes(Input)}
    # A changed class or text has both signs, and so does a number that `ignores` changes.
    inputs[NUMBERS] = np.array([[True], [not direction]]) & is_changed[:number_count]
    inputs[CODES] = np.tile(is_changed[number_count:], (2, 1))
    if direction and parsed_claim.input_name in model.fitted.categorical_inputs:
        inputs |= _find_class_step_signs(model, parsed_claim.input_name)
    signs = _find_signs(parsed_claim.output, model, propagate_differences(graph, params, inputs))
    if signs is None:
        return False
    may_increase, may_decrease = signs.any(axis=1)
    return not (may_increase and direction <= 0) and not (may_decrease and direction >= 0)


def _find_class_step_signs(model: Model, name: str) -> dict[str, BoolArray]:
    """Return the signs of each first dense layer's change, as a one-hot category moves to a later class."""
    rows = [
        row
        for row, feature in enumerate(model.network.features)
        if feature.input == name and feature.kind == "class" and feature.element >= 0
    ]
    signs = {}
    for node in model.inference.graph.nodes:
        if rows and isinstance(node.op, Dense) and node.inputs == (FEATURES,):
            weights = model.inference.params[node.op.weights][rows]
            signs[node.name] = np.stack([weights[1:] > weights[:-1], weights[1:] < weights[:-1]]).any(axis=1)
    return signs


def _find_signs(node: tree.Expr, model: Model, node_signs: dict[str, BoolArray]) -> BoolArray | None:
    """Return the signs of an expression's difference, or `None` if sign analysis does not support it."""
    if isinstance(node, tree.FieldReference):
        head = model.inference.heads.get(node.name)
        return None if head is None else _find_output_signs(node, head, node_signs)
    results = (_find_signs(child, model, node_signs) for child in node.children)
    operands = [signs for signs in results if signs is not None]
    match node:
        case _ if len(operands) < len(node.children):
            return None
        case tree.Constant(value) if np.isfinite(value):
            return np.zeros((2, 1), bool)
        case tree.Element(_, index):
            return operands[0][:, [index]]
        case tree.Apply("neg"):
            return operands[0][::-1]
        case tree.Apply("+" | "min" | "max"):
            return operands[0] | operands[1]
        case tree.Apply("-"):
            return operands[0] | operands[1][::-1]
        case tree.Apply("*" | "/", (_, tree.Constant(factor))) if factor:
            return scale_signs(operands[0], factor)
        case tree.Apply("*", (tree.Constant(factor), _)) if factor:
            return scale_signs(operands[1], factor)
        case tree.Reduce("sum" | "min" | "max"):
            return np.asarray(operands[0].any(1, keepdims=True))
    return None


def _find_output_signs(node: tree.FieldReference, head: Head, node_signs: dict[str, BoolArray]) -> BoolArray:
    logits = node_signs[LOGITS][:, head.start : head.stop]
    match node:
        case tree.Logit():
            return logits
        case tree.Value() | tree.Probability():
            return scale_signs(node_signs[get_activation_node(("outputs", node.name))], head.scale)
        case tree.ClassValue(_, (negative_value, positive_value)) if head.is_scalar:
            return scale_signs(logits, positive_value - negative_value)
        case tree.ClassEquals(_, class_index) if head.is_scalar:
            return scale_signs(logits, class_index - 0.5)
    return np.full((2, 1), logits.any())
