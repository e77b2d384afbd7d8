"""Translation of a claim's expression tree into the verifier's expressions and constraints.

A constraint over-approximates: it may hold at more points than the tree does, and never at fewer.
"""

from functools import cache
from typing import Any

import numpy as np

from nnspec.claims.core.domain import Domain
from nnspec.claims.core.evaluation import BatchEvaluator
from nnspec.claims.proof.model_adapter import VerifierModel
from nnspec.claims.proof.outputs import ONE, ZERO, OutputTranslator
from nnspec.data.preprocessing_state import get_binary_levels
from nnspec.model.model import Model
from nnspec.spec.expressions import tree
from nnspec.verification.bounds.boxes import IndexArray
from nnspec.verification.constraints.builder import ConstraintBuilder
from nnspec.verification.constraints.expressions import InputVariable, LinearExpression
from nnspec.verification.constraints.formulas import (
    TRUE,
    Constraint,
    RangeConstraint,
    build_conjunction,
    build_disjunction,
)
from nnspec.verification.constraints.functions import apply_function, build_argmax, build_comparison
from nnspec.verification.errors import UnsupportedClaimError

MAX_DUPLICATED_NODES = 64
"""An equality of Booleans is expanded by cases, which doubles both sides, only below this many tree nodes."""


class ClaimTranslator:
    """Translates for one row. Results are lists, with one entry for a scalar or for each element of a vector.

    For the second row of a pair, `second_row_dimensions` maps each input dimension to the product network's.
    `outputs` replaces the model's own outputs by those of another model.
    """

    def __init__(
        self,
        model: Model,
        domain: Domain,
        verifier_model: VerifierModel,
        builder: ConstraintBuilder,
        second_row_dimensions: IndexArray | None = None,
        outputs: OutputTranslator | None = None,
    ) -> None:
        self.model, self.domain, self.verifier_model, self.builder = model, domain, verifier_model, builder
        self.outputs = outputs or OutputTranslator(model, builder, int(second_row_dimensions is not None))
        self._dimensions = (
            np.arange(len(verifier_model.base)) if second_row_dimensions is None else second_row_dimensions
        )
        self.translate_values = cache(self._translate_values)
        self._constrain = cache(self._constrain_elements)

    def constrain_true(self, node: tree.Expr | None) -> Constraint:
        return TRUE if node is None else self._constrain(node, True, False)[0]

    def constrain_not_true(self, node: tree.Expr) -> Constraint:
        """Return the constraint that `node` is false or NaN."""
        return self._constrain(node, False, True)[0]

    def _constrain_elements(self, node: tree.Expr, value: bool, or_nan: bool) -> list[Constraint]:
        """Return, for each element, the constraint that it evaluates to `value`, or with `or_nan` is NaN."""
        builder, outputs = self.builder, self.outputs
        match node:
            case tree.Not(operand):
                return self._constrain(operand, not value, or_nan)
            case tree.And(operands) | tree.Or(operands):
                combine = build_conjunction if isinstance(node, tree.And) == value else build_disjunction
                vectors = [self._constrain(operand, value, or_nan) for operand in operands]
                return list(map(combine, _zip_broadcast(vectors)))
            case tree.Reduce("all" | "any" as function, vector):
                combine = build_conjunction if (function == "all") == value else build_disjunction
                return [combine(self._constrain(vector, value, or_nan))]
            case tree.Vector(items):
                return [constraint for item in items for constraint in self._constrain(item, value, or_nan)]
            case tree.ClassEquals(name, index):
                constrain_class = (
                    outputs.constrain_prediction if name in outputs.heads else self._constrain_input_class
                )
                return [constrain_class(name, index, value)]
            case tree.ClassValue(name, (0, 1)) if name in outputs.heads:
                return [outputs.constrain_prediction(name, 1, value)]
            case tree.Missing(name):
                return list(
                    map(
                        builder.constrain_missing if value else builder.constrain_present,
                        self._get_dimensions(name),
                    )
                )
            case tree.Compare("==" | "!=" as operator, left, right) if _is_small_boolean_comparison(node):
                are_equal = (operator == "==") == value
                cases = (left, True), (right, are_equal), (left, False), (right, not are_equal)
                elements = _zip_broadcast([self._constrain(side, truth, or_nan) for side, truth in cases])
                return [
                    build_disjunction([build_conjunction(element[:2]), build_conjunction(element[2:])])
                    for element in elements
                ]
            case tree.Compare(operator, left, right, within):
                pairs = _zip_broadcast([self.translate_values(left), self.translate_values(right)])
                return [
                    build_comparison(builder, operator, first, second, value, or_nan, within)
                    for first, second in pairs
                ]
        return [
            build_comparison(builder, ">", element, ONE * 0.5, value, or_nan)
            for element in self.translate_values(node)
        ]

    def _translate_values(self, node: tree.Expr) -> list[LinearExpression]:
        builder, outputs, translate = self.builder, self.outputs, self.translate_values
        match node:
            case tree.Constant(value):
                return [LinearExpression.from_value(value)]
            case tree.Weight() | tree.Metric():  # These are the same at every point.
                point = self.verifier_model.decode_points(self.verifier_model.domain.upper[None])
                constants = BatchEvaluator(self.model, self.domain, point).evaluate_node(node)[0]
                return list(map(LinearExpression.from_value, constants.tolist()))
            case tree.Value(name) | tree.Probability(name) if name in outputs.heads:
                return outputs.translate_values(name)
            case tree.Value(name):
                return [
                    LinearExpression.from_value(InputVariable(index)) for index in self._get_dimensions(name)
                ]
            case tree.Logit(name):
                return outputs.translate_logits(name)
            case tree.Hidden(layer):
                return outputs.translate_hidden(layer)
            case tree.ClassValue(name, class_values) if name in outputs.heads:
                return [outputs.translate_class_value(name, class_values)]
            case tree.ClassValue(name, class_values):
                return [self._translate_input_class(name, class_values)]
            case tree.Vector(items):
                return [element for item in items for element in translate(item)]
            case tree.Element(vector, position):
                return [translate(vector)[position]]
            case tree.Apply("take", (vector, index)):
                return [self._select_element(translate(vector), translate(index)[0])]
            case tree.Apply("if", (condition, if_true, if_false)):
                vectors: list[list[Any]] = [
                    self._constrain(condition, truth, True) for truth in (True, False)
                ]
                vectors += map(translate, (if_true, if_false, condition))
                return [
                    builder.build_selection([(is_true, true_value), (is_false, false_value)], [dependency])
                    for is_true, is_false, true_value, false_value, dependency in _zip_broadcast(vectors)
                ]
            case tree.Apply(function, arguments):
                elements = _zip_broadcast(list(map(translate, arguments)))
                results = (apply_function(builder, function, *operands) for operands in elements)
                return list(map(outputs.simplify_softmax_sums, results))
            case tree.Reduce("sum", vector):
                return [outputs.simplify_softmax_sums(LinearExpression.from_sum(translate(vector)))]
            case tree.Reduce("min" | "max" as function, vector):
                return [apply_function(builder, function, *translate(vector))]
            case tree.Reduce("argmax", tree.Logit(name, size=size)) if (
                size and outputs.heads[name].has_classes
            ):
                return [outputs.translate_class_value(name, tuple(range(size)))]
            case tree.Reduce("argmax", vector):
                return [build_argmax(builder, translate(vector))]
            case (
                tree.Compare()
                | tree.Not()
                | tree.And()
                | tree.Or()
                | tree.Reduce()
                | tree.ClassEquals()
                | tree.Missing()
            ):
                dependencies = [element for child in node.children for element in translate(child)]
                cases = zip(
                    self._constrain(node, True, True), self._constrain(node, False, True), strict=True
                )
                return [
                    builder.build_selection([(is_true, ONE), (is_false, ZERO)], dependencies)
                    for is_true, is_false in cases
                ]
        raise UnsupportedClaimError(f"bounds cannot cover {node.text}")

    def _get_dimensions(self, name: str) -> list[int]:
        return [int(dimension) for dimension in self._dimensions[self.domain.input_slices[name]]]

    def _get_class_coordinate(self, name: str, class_index: int) -> int:
        """Return the class's index, except that a binary input's lower level is always at 0."""
        if name not in self.model.fitted.numeric_inputs:
            return class_index
        levels = get_binary_levels(self.domain.get_classes(name) or [])
        return sorted(levels).index(levels[class_index])

    def _constrain_input_class(self, name: str, class_index: int, value: bool) -> Constraint:
        """Return the constraint that `input_class == class_index` evaluates to `value`."""
        (dimension,), coordinate = self._get_dimensions(name), self._get_class_coordinate(name, class_index)
        if value:
            is_equal = RangeConstraint(dimension, coordinate, coordinate)
            return build_conjunction([self.builder.constrain_present(dimension), is_equal])
        below, above = np.nextafter(coordinate, [-np.inf, np.inf]).tolist()
        other_classes = RangeConstraint(dimension, upper=below), RangeConstraint(dimension, lower=above)
        return build_disjunction([self.builder.constrain_missing(dimension), *other_classes])

    def _translate_input_class(self, name: str, class_values: tuple[float, ...]) -> LinearExpression:
        """Return the entry of `class_values` for an input's class, or NaN if it is missing or unseen."""
        (dimension,) = self._get_dimensions(name)
        if name in self.model.fitted.numeric_inputs:
            at_zero, at_one = class_values if self._get_class_coordinate(name, 0) == 0 else class_values[::-1]
            coordinate = LinearExpression.from_value(InputVariable(dimension))
            return coordinate * at_one - coordinate * at_zero + at_zero
        is_unseen = RangeConstraint(dimension, lower=len(class_values))
        is_undefined = build_disjunction([self.builder.constrain_missing(dimension), is_unseen])
        values = map(LinearExpression.from_value, class_values)
        cases = [
            (self._constrain_input_class(name, index, True), value) for index, value in enumerate(values)
        ]
        return self.builder.build_selection([*cases, (is_undefined, None)])

    def _select_element(self, elements: list[LinearExpression], index: LinearExpression) -> LinearExpression:
        """Return `elements[index]`, or NaN if `index` is out of range."""

        def constrain_index(position: int, value: bool) -> Constraint:
            return build_comparison(self.builder, "==", index, ONE * position, value, or_nan=True)

        positions = range(-len(elements), len(elements))
        cases = [(constrain_index(position, True), elements[position]) for position in positions]
        is_out_of_range = build_conjunction(constrain_index(position, False) for position in positions)
        return self.builder.build_selection([*cases, (is_out_of_range, None)], [index])


def _is_small_boolean_comparison(node: tree.Compare) -> bool:
    are_booleans = node.left.kind == node.right.kind == "boolean"
    return are_booleans and node.within < 1 and node.node_count < MAX_DUPLICATED_NODES


def _zip_broadcast[Item](vectors: list[list[Item]]) -> list[tuple[Item, ...]]:
    """Zip `vectors`, repeating any of length 1 to the length of the others."""
    size = max(map(len, vectors))
    return list(zip(*(vector * size if len(vector) == 1 else vector for vector in vectors), strict=True))
