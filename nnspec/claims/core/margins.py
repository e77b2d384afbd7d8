"""A condition's margin: a real number that is positive where it is true (quantitative semantics).

A margin is the objective of local search. It never decides a verdict.
"""

import math
from functools import reduce
from typing import Any

import numpy as np

from nnspec.claims.core.evaluation import BatchEvaluator
from nnspec.spec.expressions import tree
from nnspec.spec.expressions.terms import build_constant

DISCRETE_MARGIN = 1e6
"""The margin of a condition that no small step can change."""
MAX_CLASS_COMBINATIONS = 16
MIN_PROBABILITY = 2.0**-25
MIN_LOG_MASS = -80.0
"""A smaller term changes no sum of exponentials, and `exp` is slow where it underflows."""


def compute_margin(evaluator: BatchEvaluator, node: tree.Expr) -> Any:
    """Return the margin `[cases, size]` of the Boolean expression `node`."""
    xp, outputs = evaluator.xp, evaluator.model.spec.outputs
    match node:
        case _ if evaluator.has_fixed_inputs and not evaluator.domain.reads_network(node):
            pass
        case tree.Not(operand):
            return -compute_margin(evaluator, operand)
        case tree.And(operands) | tree.Or(operands):
            combine = xp.fmin if isinstance(node, tree.And) else xp.fmax
            return reduce(combine, [compute_margin(evaluator, operand) for operand in operands])
        case tree.Reduce("all" | "min", vector):
            return compute_margin(evaluator, vector).min(axis=1, keepdims=True)
        case tree.Reduce("any" | "max", vector):
            return compute_margin(evaluator, vector).max(axis=1, keepdims=True)
        case tree.Vector(items):
            return xp.concatenate([compute_margin(evaluator, item) for item in items], axis=1)
        case tree.Element(vector, index):
            return compute_margin(evaluator, vector)[:, index : index + 1]
        case tree.ClassEquals(name, index) if name in outputs:
            return compute_class_margins(evaluator, name)[:, index : index + 1]
        case tree.Value(name) if name in outputs:  # An output with the `step` activation.
            return evaluator.outputs[name].logits
        case tree.Compare():
            return _compute_comparison_margin(evaluator, node)
    return _compute_discrete_margin(evaluator, node)


def compute_class_margins(evaluator: BatchEvaluator, name: str) -> Any:
    """Return each class's logit minus the largest other logit, `[cases, classes]`."""
    xp, head, logits = evaluator.xp, evaluator.model.inference.heads[name], evaluator.outputs[name].logits
    if logits.shape[1] == 1:
        return xp.stack([head.cutoff - logits[:, 0], logits[:, 0] - head.cutoff]).T
    is_largest = xp.arange(logits.shape[1])[None] == logits.argmax(axis=1)[:, None]
    second_largest = xp.where(is_largest, -xp.inf, logits).max(axis=1, keepdims=True)
    return logits - xp.where(is_largest, second_largest, logits.max(axis=1, keepdims=True))


def _compute_comparison_margin(evaluator: BatchEvaluator, node: tree.Compare) -> Any:
    xp, is_equality = evaluator.xp, node.operator in ("==", "!=")
    sign = -1 if node.operator in ("!=", "<", "<=") else 1
    if is_equality and node.left.kind == node.right.kind == "boolean":
        left, right = compute_margin(evaluator, node.left), compute_margin(evaluator, node.right)
        return sign * xp.maximum(xp.minimum(left, right), -xp.maximum(left, right))
    if (margin := _split_on_predicted_class(evaluator, node)) is not None:
        return margin
    left, right = evaluator.evaluate_node(node.left), evaluator.evaluate_node(node.right)
    if is_equality:
        is_integer = "number" not in (node.left.kind, node.right.kind)
        tolerance = 0.5 if is_integer else evaluator.expression_evaluator.get_tolerance(node)
        return sign * (tolerance - abs(left - right))
    # The gradient of a probability vanishes far from its threshold, and that of its log-odds does not.
    left_odds = _compute_log_odds(evaluator, node.left)
    right_odds = None if left_odds is None else _compute_log_odds(evaluator, node.right)
    return sign * (left - right if right_odds is None else left_odds - right_odds)


def _split_on_predicted_class(evaluator: BatchEvaluator, node: tree.Compare) -> Any:
    """Return the margin of `node` as a disjunction over the classes of a discrete output that it reads.

    The result is `None` if it reads no such output, or if there are too many combinations of classes.
    """
    names = dict.fromkeys(_get_discrete_output(evaluator, child) for child in node.walk())
    class_margins = {name: compute_class_margins(evaluator, name) for name in names if name}
    class_counts = [margins.shape[1] for margins in class_margins.values()]
    if not class_counts or math.prod(class_counts) > MAX_CLASS_COMBINATIONS:
        return None
    name, disjuncts = next(iter(class_margins)), []
    for index in range(class_counts[0]):
        residual = _substitute_class(evaluator, node, name, index)
        has_gradient = len(class_counts) > 1 or any(child.kind == "number" for child in residual.walk())
        margin = (compute_margin if has_gradient else _compute_discrete_margin)(evaluator, residual)
        disjuncts.append(evaluator.xp.minimum(class_margins[name][:, index : index + 1], margin))
    return reduce(evaluator.xp.maximum, disjuncts)


def _get_discrete_output(evaluator: BatchEvaluator, node: tree.Expr) -> str | None:
    """Return the output's name if `node` is a predicted class, or the value of one `step` or `sign` unit."""
    if not isinstance(node, tree.FieldReference) or node.name not in evaluator.model.spec.outputs:
        return None
    is_threshold = isinstance(node, tree.Value) and node.kind != "number" and node.size is None
    return node.name if is_threshold or isinstance(node, tree.ClassEquals | tree.ClassValue) else None


def _substitute_class(evaluator: BatchEvaluator, node: tree.Expr, name: str, index: int) -> tree.Expr:
    """Return `node` with the discrete output `name` replaced by its class `index`."""
    if _get_discrete_output(evaluator, node) != name:
        return node.map_children(lambda child: _substitute_class(evaluator, child, name, index))
    if isinstance(node, tree.ClassEquals):
        return build_constant(node.index == index)
    if isinstance(node, tree.ClassValue):
        return build_constant(node.class_values[index])
    return build_constant(index if node.kind == "boolean" else 2 * index - 1)


def _compute_discrete_margin(evaluator: BatchEvaluator, node: tree.Expr) -> Any:
    return evaluator.xp.where(evaluator.evaluate_node(node) == 1, DISCRETE_MARGIN, -DISCRETE_MARGIN)


def _compute_log_odds(evaluator: BatchEvaluator, node: tree.Expr) -> Any:
    """Return the log-odds `[cases, size]` of `node`, or `None` if it is not a probability."""
    xp = evaluator.xp
    match node:
        case tree.Constant(value) if 0 <= value <= 1:
            probability = min(max(value, MIN_PROBABILITY), 1 - MIN_PROBABILITY)
            return xp.full((len(evaluator.points), 1), math.log(probability / (1 - probability)))
        case tree.Apply("-", (tree.Constant(1), operand)):
            log_odds = _compute_log_odds(evaluator, operand)
            return None if log_odds is None else -log_odds
        case tree.Element(vector, index):
            log_odds = _compute_log_odds(evaluator, vector)
            return None if log_odds is None else log_odds[:, index : index + 1]
        case tree.Probability(name):
            activation = evaluator.model.inference.heads[name].activation
            logits = evaluator.outputs[name].logits
            if activation != "softmax":
                return logits if activation == "sigmoid" else None
            shifted = logits - logits.max(axis=1, keepdims=True)
            masses = xp.exp(xp.maximum(shifted, MIN_LOG_MASS))
            other_mass = masses.sum(axis=1, keepdims=True) - masses
            return shifted - xp.log(xp.maximum(other_mass, np.float32(MIN_PROBABILITY)))
    return None
