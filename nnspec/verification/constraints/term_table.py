"""The table of the distinct linear expressions in a query, and their affine forms.

A linear expression here is `c @ logits + a @ inputs + constant`. Each one that a constraint needs is
registered as a *row*, and one CROWN pass bounds all rows from below, giving a `BoxBounds`. The evaluators in
this module turn those bounds into the forms of affine arithmetic, `center + coefficients @ e ± error` with
`e` in [-1, 1], which are the operands of a claim's nonlinear operations.

CROWN's bounds are widened by rounding error, so they cannot prove `y >= 0` if the minimum of `y` is 0.
Two exact analyses of the graph can: integrality, which turns `y < 0` into `y + 1 <= 0`, and signs, which
prove `logit >= 0` if no term of the logit is negative.
"""

from functools import cached_property, partial

import numpy as np

from nnspec.ir.graph import Node
from nnspec.ir.ops.linear import LinearOp
from nnspec.verification.bounds.backward import INPUT
from nnspec.verification.bounds.boxes import BoolArray, FloatArray, InputDomain
from nnspec.verification.bounds.crown import SENSITIVITY_WEIGHT
from nnspec.verification.bounds.hyperplanes import (
    FLOAT64_TOLERANCE,
    ROW_UNDERFLOW_ERROR,
    BoxBounds,
    LinearSpecification,
)
from nnspec.verification.bounds.interval_arithmetic import propagate_nan, sum_intervals
from nnspec.verification.bounds.intervals import Interval, compute_hull, compute_magnitude
from nnspec.verification.bounds.jacobian import bound_derivatives
from nnspec.verification.bounds.network import BoundedNetwork
from nnspec.verification.bounds.signs import find_integer_outputs, find_output_signs
from nnspec.verification.constraints.affine_forms import AffineForm, make_interval_form, tighten_form
from nnspec.verification.constraints.expressions import (
    FormEvaluator,
    InputVariable,
    LinearExpression,
    LogitVariable,
    NonlinearAtom,
)


class LinearTermTable:
    """Assigns a row to each distinct expression. The expressions must have no nonlinear atom.

    Args:
        network: The network whose outputs are the logits.
        domain: The network's input domain.
        derivative_dimension: The dimension along which forms are differentiated, if any.
    """

    def __init__(
        self, network: BoundedNetwork, domain: InputDomain, derivative_dimension: int | None = None
    ) -> None:
        self.network, self.domain, self.derivative_dimension = network, domain, derivative_dimension
        self._rows: dict[object, tuple[int, LinearExpression]] = {}

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def specification(self) -> LinearSpecification:
        """The rows registered so far, lowered by their underflow error."""
        rows = self._to_specification([expression for _, expression in self._rows.values()])
        return rows._replace(constant=rows.constant - ROW_UNDERFLOW_ERROR)

    def register_row(self, expression: LinearExpression) -> int:
        """Return the index of the row of `expression`, adding one unless an equal expression has it."""
        key = frozenset(expression.coefficients.items()), expression.constant
        return self._rows.setdefault(key, (len(self), expression))[0]

    def is_integer(self, expression: LinearExpression) -> bool:
        """Return whether `expression` is an integer on the entire domain, in float32 as well."""
        numbers = (*expression.coefficients.values(), expression.constant)
        return all(number.denominator == 1 for number in numbers) and all(
            (self.domain.is_integer if isinstance(atom, InputVariable) else self._integer_logits)[atom.index]
            for atom in expression.coefficients
            if not isinstance(atom, NonlinearAtom)
        )

    def build_evaluator(self, expression: LinearExpression) -> FormEvaluator:
        """Return the evaluator of `expression`. Its form is NaN in a box where an input may be missing."""
        logit_weights, input_weights, constant = (array[0] for array in self._to_specification([expression]))
        if any(isinstance(atom, LogitVariable) for atom in expression.coefficients):
            rows = self.register_row(expression), self.register_row(-expression)
            compute_form = partial(self._compute_network_form, *rows, input_weights)
        else:
            compute_form = partial(self._compute_input_form, input_weights, constant)
        is_single_logit = np.count_nonzero(logit_weights) == 1 and not input_weights.any() and not constant
        logit_index, dimensions = int(abs(logit_weights).argmax()), expression.input_dimensions

        def evaluate_bounds(bounds: BoxBounds) -> AffineForm:
            form = compute_form(bounds)
            interval, scores = form.interval, form.branching_scores.copy()
            if is_single_logit:
                limits = self._bound_logit_by_sign(bounds, logit_index)
                lower, upper = compute_hull(*(limit * logit_weights[logit_index] for limit in limits))
                interval = Interval(np.maximum(interval.lower, lower), np.minimum(interval.upper, upper))
            may_be_missing = bounds.boxes.lower[:, dimensions] < self.domain.lower[dimensions]
            scores[:, dimensions] += may_be_missing
            interval = propagate_nan(interval, np.where(may_be_missing.any(1), np.nan, 0))
            return form._replace(interval=interval, branching_scores=scores)

        return evaluate_bounds

    def build_neuron_evaluator(self, activation: str, neuron_index: int) -> FormEvaluator:
        """Return the evaluator of the argument of one neuron of the node named `activation`."""
        node = self.network.graph[activation]
        return partial(self._compute_neuron_form, node, self.network.activations.index(node), neuron_index)

    @cached_property
    def _integer_logits(self) -> BoolArray:
        return find_integer_outputs(self.network, self.domain)

    def _to_specification(self, expressions: list[LinearExpression]) -> LinearSpecification:
        logits = np.zeros((len(expressions), self.network.graph.output.type.width))
        inputs = np.zeros((len(expressions), len(self.domain.lower)))
        for row, expression in enumerate(expressions):
            for atom, coefficient in expression.coefficients.items():
                assert not isinstance(atom, NonlinearAtom)
                (inputs if isinstance(atom, InputVariable) else logits)[row, atom.index] = coefficient
        constants = np.array([float(expression.constant) for expression in expressions])
        return LinearSpecification(logits, inputs, constants)

    def _compute_input_form(self, weights: FloatArray, constant: float, bounds: BoxBounds) -> AffineForm:
        """Return the form of `weights @ inputs + constant`, which is exact up to rounding."""
        boxes, constants = bounds.boxes, np.full(len(bounds.lower), constant)
        terms = [
            compute_hull(*(weights[dimension] * corner[:, dimension] for corner in boxes))
            for dimension in np.flatnonzero(weights)
        ]
        interval = sum_intervals([Interval(constants, constants), *terms])
        center, coefficients = constant + boxes.center @ weights, weights * boxes.widths / 2
        error = FLOAT64_TOLERANCE * len(terms) * (abs(constant) + compute_magnitude(*boxes) @ abs(weights))
        derivative = self._differentiate_inputs(weights, bounds)
        return tighten_form(AffineForm(interval, center, coefficients, error, derivative, abs(coefficients)))

    def _compute_network_form(
        self, row: int, negated_row: int, input_weights: FloatArray, bounds: BoxBounds
    ) -> AffineForm:
        """Return the form that lies midway between the hyperplanes below and above an expression.

        `row` gives the hyperplane below, and `negated_row`, the row of its negation, the one above.
        """
        interval = Interval(bounds.lower[:, row], -bounds.lower[:, negated_row])
        radii = bounds.boxes.widths / 2
        lower_slopes, upper_slopes = bounds.slopes[:, row] * radii, -bounds.slopes[:, negated_row] * radii
        lower_center = interval.lower + abs(lower_slopes).sum(1)
        upper_center = interval.upper - abs(upper_slopes).sum(1)
        center, coefficients = (lower_center + upper_center) / 2, (lower_slopes + upper_slopes) / 2
        error = (upper_center - lower_center + abs(upper_slopes - lower_slopes).sum(1)) / 2
        derivative = self._differentiate_inputs(input_weights, bounds)
        scores = bounds.branching_scores[:, row] + bounds.branching_scores[:, negated_row]
        if (dimension := self.derivative_dimension) is None:
            # Splitting narrows a value's range, `2 * abs(coefficients)`, but not its derivative's.
            scores = scores + SENSITIVITY_WEIGHT * 2 * abs(coefficients)
        else:
            if (key := (self, "derivatives")) not in bounds.cache:
                bounds.cache[key] = bound_derivatives(
                    self.network, dimension, bounds, self.specification.logits
                )
            minima = bounds.cache[key]
            derivative = sum_intervals([derivative, Interval(minima[:, row], -minima[:, negated_row])])
        return tighten_form(AffineForm(interval, center, coefficients, error, derivative, scores))

    def _compute_neuron_form(
        self, node: Node, layer_index: int, neuron: int, bounds: BoxBounds
    ) -> AffineForm:
        """Return an affine form if the neuron's argument is linear in the inputs, and else an interval."""
        network, source, widths = self.network, self.network.graph[node.inputs[0]], bounds.boxes.widths
        lower, upper, rounding_error = (array[:, neuron] for array in bounds.layers[layer_index])
        if source.name not in network.first_layers or len(network.encoded_dimensions):
            domain_widths = self.domain.upper - self.domain.missing_sentinel
            scores = widths / np.where(domain_widths > 0, domain_widths, 1)
            return make_interval_form(Interval(lower, upper), scores)
        assert isinstance(source.op, LinearOp)
        (weights,) = source.op.get_coefficients(network.params, np.array(neuron), network.graph[INPUT].type)
        bias = network.parameters.constants[source.name][neuron]
        center = (bounds.boxes.lower - network.origin + widths / 2) @ weights + bias
        coefficients, derivative = weights * widths / 2, self._differentiate_inputs(weights, bounds)
        return tighten_form(
            AffineForm(
                Interval(lower, upper), center, coefficients, rounding_error, derivative, abs(coefficients)
            )
        )

    def _differentiate_inputs(self, weights: FloatArray, bounds: BoxBounds) -> Interval:
        """Return the derivative `[boxes]` of `weights @ inputs`, or 0 without a `derivative_dimension`."""
        dimension = self.derivative_dimension
        derivative = np.full(len(bounds.lower), 0.0 if dimension is None else weights[dimension])
        return Interval(derivative, derivative)

    def _bound_logit_by_sign(self, bounds: BoxBounds, logit_index: int) -> Interval:
        """Return limits `[boxes]` that are 0 on a side that the logit cannot reach, and else infinite."""
        if (key := (self, "signs")) not in bounds.cache:
            bounds.cache[key] = find_output_signs(self.network, bounds)
        may_be_positive, may_be_negative = bounds.cache[key][..., logit_index]
        return Interval(np.where(may_be_negative, -np.inf, 0), np.where(may_be_positive, np.inf, 0))
