"""A model's outputs and hidden units as expressions and constraints, with their float32 rounding errors."""

from functools import cache, partial

import numpy as np

from nnspec.claims.core.rounding import LIBRARY_ERROR
from nnspec.claims.proof.model_adapter import is_cast_to_float32
from nnspec.compiler.layers import get_activation_node
from nnspec.ir.graph import Op
from nnspec.ir.ops.nonlinear import ACTIVATIONS, EXP, LeakyRelu, SmoothActivation, Step
from nnspec.model.model import Model
from nnspec.verification.bounds.interval_arithmetic import bound_softmax, make_activation_rule
from nnspec.verification.bounds.relaxations import get_relaxation
from nnspec.verification.bounds.rounding import FLOAT32_UNIT_ROUNDOFF, SMALLEST_NORMAL, UNDERFLOW_ERROR
from nnspec.verification.bounds.self_composition import get_copy_name
from nnspec.verification.constraints.builder import ConstraintBuilder
from nnspec.verification.constraints.expressions import LinearExpression, LogitVariable, NonlinearAtom
from nnspec.verification.constraints.formulas import (
    FALSE,
    TRUE,
    Constraint,
    OutcomeConstraint,
    build_conjunction,
    build_disjunction,
)

ZERO, ONE = LinearExpression.from_value(0), LinearExpression.from_value(1)


def build_logit_variables(start: int, count: int) -> list[LinearExpression]:
    return [LinearExpression.from_value(LogitVariable(index)) for index in range(start, start + count)]


class OutputTranslator:
    """Translates the outputs of the network, or of its copy `copy_index` in a product network.

    `logits` has the expressions of all of the model's logits, if they are not those of such a copy.
    """

    def __init__(
        self,
        model: Model,
        builder: ConstraintBuilder,
        copy_index: int = 0,
        logits: list[LinearExpression] | None = None,
    ) -> None:
        self.model, self.builder, self.copy_index = model, builder, copy_index
        self.heads, width = model.inference.heads, model.inference.graph.output.type.width
        self.logits = logits or build_logit_variables(copy_index * width, width)
        self.class_orders: dict[str, list[int]] = {}
        """A permutation of a category's classes, so that its logits pair with those of another model."""
        self.translate_values = cache(self._translate_values)
        self._softmax_sums: list[LinearExpression] = []

    def translate_logits(self, name: str) -> list[LinearExpression]:
        return self.logits[self.heads[name].start : self.heads[name].stop]

    def translate_hidden(self, layer_index: int) -> list[LinearExpression]:
        node = self.model.inference.graph[get_activation_node(("hidden", layer_index))]
        name, builder = get_copy_name(node.name, self.copy_index), self.builder
        evaluators = (builder.table.build_neuron_evaluator(name, neuron) for neuron in range(node.type.width))
        return [self._apply_activation(builder.register_atom(evaluator), node.op) for evaluator in evaluators]

    def constrain_prediction(self, name: str, class_index: int, value: bool) -> Constraint:
        """Return the constraint that `predicted_class == class_index` evaluates to `value`."""
        indices = range(max(2, len(self.translate_logits(name))))
        return self._constrain_classes(name, [index for index in indices if (index == class_index) == value])

    def translate_class_value(self, name: str, class_values: tuple[float, ...]) -> LinearExpression:
        """Return the entry of `class_values` for the predicted class."""
        if self.heads[name].is_scalar:
            is_positive = self._apply_activation(self._translate_margin(name), ACTIVATIONS["step"])
            expression = is_positive * class_values[1] - is_positive * class_values[0] + class_values[0]
        else:
            values = map(LinearExpression.from_value, class_values)
            cases = [(self._constrain_classes(name, [index]), value) for index, value in enumerate(values)]
            expression = self.builder.build_selection(cases)
        return self.builder.mark_discrete(expression, partial(self._constrain_classes, name), class_values)

    def simplify_softmax_sums(self, expression: LinearExpression) -> LinearExpression:
        """Replace a sum of all of a softmax's probabilities by 1, with the error of its sum and divisions."""
        for total in self._softmax_sums:
            coefficients = {expression.coefficients.get(atom, 0) for atom in total.coefficients}
            if len(coefficients) == 1 and (coefficient := coefficients.pop()):
                error = (len(total.coefficients) + 4) * FLOAT32_UNIT_ROUNDOFF
                expression = (
                    expression + (self.builder.add_rounding_error(ONE, error, 0) - total) * coefficient
                )
        return expression

    def _translate_margin(self, name: str) -> LinearExpression:
        """Return a scalar head's logit minus its cutoff, which is at least 0 for the positive class."""
        return self.translate_logits(name)[0] - float(self.heads[name].cutoff)

    def _constrain_classes(self, name: str, class_indices: list[int]) -> Constraint:
        """Return the constraint that one of `class_indices` is predicted. Tied logits count for both."""
        decision, logits = (name, self.copy_index), self.translate_logits(name)
        if self.heads[name].is_scalar:
            return self._constrain_step(decision, self._translate_margin(name), class_indices)
        others = [logit for index, logit in enumerate(logits) if index not in class_indices]
        has_maximum = build_disjunction(
            build_conjunction(self.builder.constrain_nonpositive(other - logits[index]) for other in others)
            for index in class_indices
        )
        return build_conjunction([OutcomeConstraint(decision, frozenset(class_indices)), has_maximum])

    def _constrain_step(
        self, decision: object, argument: LinearExpression, outcomes: list[int]
    ) -> Constraint:
        """Return the constraint that `int(argument >= 0)` is among `outcomes`."""
        if len(outcomes) != 1:
            return TRUE if outcomes else FALSE
        is_negative = outcomes == [0]
        sign = self.builder.constrain_nonpositive(
            argument if is_negative else -argument, is_strict=is_negative
        )
        return build_conjunction([OutcomeConstraint(decision, frozenset(outcomes)), sign])

    def _translate_values(self, name: str) -> list[LinearExpression]:
        """Return an output's probabilities, or its numbers in raw units."""
        head, logits = self.heads[name], self.translate_logits(name)
        if head.activation == "softmax":
            ordered = [logits[index] for index in self.class_orders.get(name, range(len(logits)))]
            values = [self._translate_probability(ordered, logit) for logit in logits]
            self._softmax_sums.append(LinearExpression.from_sum(values))
        else:
            values = [self._apply_activation(logit, head.op) for logit in logits]
        if head.has_classes:
            return values
        values = [
            value * scale + center
            for value, scale, center in zip(values, head.scale, head.center, strict=True)
        ]
        # The error of a linear output's cast is already in its logits.
        if is_cast_to_float32(self.model.fitted.outputs[name]) and head.activation != "linear":
            return [self.builder.add_rounding_error(value, FLOAT32_UNIT_ROUNDOFF, 0) for value in values]
        return values

    def _apply_activation(self, argument: LinearExpression, op: Op) -> LinearExpression:
        builder, rule = self.builder, make_activation_rule(get_relaxation(op))
        if op == ACTIVATIONS["linear"]:
            return argument
        if op == ACTIVATIONS["relu"]:
            return builder.build_maximum([argument, ZERO])
        if isinstance(op, LeakyRelu):
            return builder.add_rounding_error(
                builder.apply_rule(rule, argument), 2 * FLOAT32_UNIT_ROUNDOFF, 0
            )
        if isinstance(op, Step):
            constrain_outcomes = partial(self._constrain_step, argument, argument)
            return builder.mark_discrete(
                builder.apply_rule(rule, argument), constrain_outcomes, (op.negative_value, 1)
            )
        assert isinstance(op, SmoothActivation)
        # An error in `exp` is a small shift of its argument, so a sigmoid keeps its precision in both tails.
        value = builder.apply_rule(rule, builder.add_rounding_error(argument, LIBRARY_ERROR, LIBRARY_ERROR))
        if op == EXP:  # It never underflows, so its error is relative.
            return builder.add_rounding_error(value, LIBRARY_ERROR, 0, (0, np.inf))
        infimum = float(op.compute_value(np.array(-1e3))) if op.is_monotone else -np.inf
        limits = infimum, 1.0 if op.is_bounded else np.inf
        if op == ACTIVATIONS["sigmoid"]:
            value = builder.add_rounding_error(value, 3 * FLOAT32_UNIT_ROUNDOFF, SMALLEST_NORMAL, limits)
            return self._mark_probability(value, (-argument,))
        return builder.add_rounding_error(value, LIBRARY_ERROR, 8 * LIBRARY_ERROR, limits)

    def _translate_probability(
        self, logits: list[LinearExpression], logit: LinearExpression
    ) -> LinearExpression:
        """Return the softmax probability of `logit`, which is one of `logits`."""
        builder, error = self.builder, 2 * LIBRARY_ERROR
        if not (differences := tuple(other - logit for other in logits if other is not logit)):
            return ONE
        arguments = (builder.add_rounding_error(difference, error, error) for difference in differences)
        exact = builder.apply_rule(bound_softmax, *arguments)
        relative = (len(logits) + 4) * FLOAT32_UNIT_ROUNDOFF + error
        return self._mark_probability(
            builder.add_rounding_error(exact, relative, UNDERFLOW_ERROR, (0, 1)), differences
        )

    def _mark_probability(
        self, value: LinearExpression, differences: tuple[LinearExpression, ...]
    ) -> LinearExpression:
        atom = NonlinearAtom(self.builder.to_atom(value), logit_differences=differences)
        return LinearExpression.from_value(atom)
