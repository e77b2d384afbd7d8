"""α-CROWN on a batch of boxes: tighter lower bounds by gradient ascent on the dual variables.

`alpha` is the slope of each neuron's relaxation. `constraint_weights` combine the constraints of a
conjunction into one objective, whose positive bound refutes the conjunction. Any values give a sound bound,
so the ascent needs no rounding analysis. Arrays `[boxes, neurons]` concatenate all activations' neurons.
"""

from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from nnspec.ir.arrays import Array, get_namespace, is_numpy
from nnspec.ir.graph import Graph, Node
from nnspec.ir.ops.nonlinear import Activation, SmoothActivation
from nnspec.verification.bounds.adam import (
    ADAM_BETA1,
    ADAM_BETA2,
    ADAM_EPSILON,
    RELU_ALPHA_RATE,
    SMOOTH_ALPHA_RATE,
)
from nnspec.verification.bounds.backward import INPUT, propagate_backward
from nnspec.verification.bounds.crown import NodeBounds, compute_sound_intercept
from nnspec.verification.bounds.hyperplanes import LinearSpecification
from nnspec.verification.bounds.network import BoundedParameters, EncodedBoxes
from nnspec.verification.bounds.relaxations import get_relaxation

STEP_COUNT, STEP_DECAY = 8, 0.85
WEIGHT_RATE = 0.5
"""The initial learning rate of the logarithms of `constraint_weights`."""


class DualVariables(NamedTuple):
    alpha: Array
    constraint_weights: Array
    """`[boxes, constraints]`. A weight of 0 stays 0."""


class OptimizedBound(NamedTuple):
    lower_bound: Array
    """On the weighted sum of the constraints, `[boxes]`."""
    slopes: Array
    """Of the linear bound along each input dimension, `[boxes, dimensions]`."""
    constraint_weights: Array


def optimize_bounds(
    graph: Graph,
    parameters: BoundedParameters,
    batch: tuple[EncodedBoxes, NodeBounds, Array],
    constraints: LinearSpecification,
) -> OptimizedBound:
    """Return the best bound for each box that `STEP_COUNT` steps of projected Adam find.

    Args:
        graph: A graph in normal form.
        parameters: Its arrays.
        batch: The boxes, the bounds on all neurons in them, and the initial weights of the constraints.
        constraints: Linear functions of the outputs and of `x - network.origin`, each at most 0 at a
            violation. The caller must subtract the outputs' rounding error.
    """
    boxes, neuron_bounds, weights = batch
    xp, dual = get_namespace(weights), _DualProblem(graph, parameters, boxes, neuron_bounds, constraints)
    derivatives = [
        get_relaxation(node.op).bound_derivative(*dual.bounds[node.name][:2]) for node in dual.activations
    ]
    min_alpha, max_alpha = (xp.concatenate(ends, axis=1) for ends in zip(*derivatives, strict=True))
    rates = [
        SMOOTH_ALPHA_RATE if isinstance(node.op, SmoothActivation) else RELU_ALPHA_RATE
        for node in dual.activations
    ]
    widths = [node.type.width for node in dual.activations]
    alpha_scale = np.repeat(rates, widths)[None] * (max_alpha - min_alpha)

    def run_step(step: Array, state: Any) -> Any:
        best, variables, mean, square = state
        result, gradient = dual.evaluate_bound(variables)
        best = _select_higher(best, result)
        # `adam.Adam` updates in place, which `fori_loop` cannot trace.
        mean = ADAM_BETA1 * mean + (1 - ADAM_BETA1) * gradient.alpha
        square = ADAM_BETA2 * square + (1 - ADAM_BETA2) * gradient.alpha**2
        step_size = STEP_DECAY**step * xp.sqrt(1 - ADAM_BETA2 ** (step + 1)) / (1 - ADAM_BETA1 ** (step + 1))
        update = step_size * mean / (xp.sqrt(square) + ADAM_EPSILON)
        variables = DualVariables(
            xp.clip(variables.alpha + alpha_scale * update, min_alpha, max_alpha),
            _update_weights(
                variables.constraint_weights, gradient.constraint_weights, WEIGHT_RATE * STEP_DECAY**step
            ),
        )
        return best, variables, mean, square

    alpha = xp.concatenate([lower_slope for lower_slope, _ in dual.initial_slopes.values()], axis=1)
    variables, moment = DualVariables(xp.clip(alpha, min_alpha, max_alpha), weights), xp.zeros(alpha.shape)
    trivial_bound = OptimizedBound(xp.full(len(weights), -np.inf), xp.zeros(boxes.lower.shape), weights)
    state: Any = trivial_bound, variables, moment, moment
    if is_numpy(xp):
        for step in range(STEP_COUNT):
            state = run_step(step, state)
    else:
        from jax.lax import fori_loop

        state = fori_loop(0, STEP_COUNT, run_step, state)
    return OptimizedBound(*state[0])


class _Line(NamedTuple):
    """The line that the backward pass chose for each neuron of one activation, `[boxes, width]`."""

    coefficients: Array
    uses_alpha: Array
    slope: Array
    intercept: Array
    tangent_point: Array


class _DualProblem:
    """The lower bound on some boxes, as a function of the dual variables. Dicts are by activation."""

    def __init__(
        self,
        graph: Graph,
        parameters: BoundedParameters,
        boxes: EncodedBoxes,
        neuron_bounds: NodeBounds,
        constraints: LinearSpecification,
    ) -> None:
        self.graph, self.parameters, self.boxes, self.constraints = graph, parameters, boxes, constraints
        self.xp, self.activations = get_namespace(neuron_bounds.lower), graph.find_nodes(Activation)
        edges = pairwise(accumulate((node.type.width for node in self.activations), initial=0))
        self.columns = {node.name: slice(*edge) for node, edge in zip(self.activations, edges, strict=True)}
        self.bounds = {
            name: NodeBounds(*(array[:, columns] for array in neuron_bounds))
            for name, columns in self.columns.items()
        }
        self.initial_slopes = {
            node.name: get_relaxation(node.op).get_initial_slopes(*self.bounds[node.name][:2])
            for node in self.activations
        }

    def evaluate_bound(self, variables: DualVariables) -> tuple[OptimizedBound, DualVariables]:
        """Return the bound and its gradient."""
        xp, constraints, constants = self.xp, self.constraints, self.parameters.constants
        lines: dict[str, _Line] = {}

        def relax_node(node: Node, coefficients: Array) -> tuple[Array, Array]:
            bounds, columns = self.bounds[node.name], self.columns[node.name]
            # Above a ReLU, no line is tighter than the chord.
            uses_alpha = (coefficients > 0) | isinstance(node.op, SmoothActivation)
            slope = xp.where(uses_alpha, variables.alpha[:, columns], self.initial_slopes[node.name][1])
            side = xp.where(coefficients > 0, 1.0, -1.0)
            intercept, tangent_point = compute_sound_intercept(
                self.parameters, get_relaxation(node.op), bounds, slope, side
            )
            lines[node.name] = _Line(coefficients, uses_alpha, slope, intercept, tangent_point)
            substituted, offset = coefficients * slope, (coefficients * intercept).sum(1)
            return substituted, offset + substituted @ constants[node.inputs[0]]

        weights, output = variables.constraint_weights, self.graph.output.name
        dimension_count = self.boxes.lower.shape[1]
        objectives = weights @ constraints.logits
        leaves, offset = propagate_backward(
            self.graph, self.parameters.params, {output: objectives}, relax_node
        )
        slopes = leaves[INPUT][:, :dimension_count] + weights @ constraints.inputs
        coefficients = xp.concatenate([slopes, leaves[INPUT][:, dimension_count:]], axis=1)
        minimizer = self.boxes.find_minimizer(coefficients)
        lower_bound = (
            weights @ constraints.constant
            + objectives @ constants[output]
            + offset
            + (coefficients * minimizer).sum(1)
        )
        return OptimizedBound(lower_bound, slopes, weights), self._compute_gradient(lines, minimizer)

    def _compute_gradient(self, lines: dict[str, _Line], minimizer: Array) -> DualVariables:
        """Return the gradient, by running the relaxed network from the minimiser (Danskin's theorem)."""
        xp, constraints, alpha_gradients = self.xp, self.constraints, []

        def evaluate_node(node: Node, *inputs: Array) -> Array:
            if node.name not in lines:
                return node.op.apply(self.parameters.params, *inputs)
            (argument,), line = inputs, lines[node.name]
            alpha_gradients.append(
                xp.where(line.uses_alpha, line.coefficients * (argument - line.tangent_point), 0)
            )
            return line.slope * argument + line.intercept

        outputs = self.graph.interpret(evaluate_node, {INPUT: minimizer})[self.graph.output.name]
        point = minimizer[:, : self.boxes.lower.shape[1]]
        values = outputs @ constraints.logits.T + point @ constraints.inputs.T + constraints.constant
        return DualVariables(xp.concatenate(alpha_gradients, axis=1), values)


def _update_weights(weights: Array, values: Array, rate: Array) -> Array:
    """Take an exponentiated-gradient step towards the constraints whose `values` exceed the weighted mean."""
    xp = get_namespace(weights)
    advantages = xp.where(weights > 0, values - (weights * values).sum(1, keepdims=True), 0)
    weights = weights * xp.exp(rate * advantages / (abs(advantages).max(1, keepdims=True) + ADAM_EPSILON))
    return weights / weights.sum(1, keepdims=True)


def _select_higher(best: OptimizedBound, result: OptimizedBound) -> OptimizedBound:
    """Return `result` for each box where its bound is higher, and `best` for the others."""
    xp, is_higher = get_namespace(result.lower_bound), result.lower_bound > best.lower_bound
    return OptimizedBound(
        xp.where(is_higher, result.lower_bound, best.lower_bound),
        xp.where(is_higher[:, None], result.slopes, best.slopes),
        xp.where(is_higher[:, None], result.constraint_weights, best.constraint_weights),
    )
