"""Projected Adam on the dual variables of a reduced network, in float32.

Any dual variables give a valid bound, so nothing here needs a rounding analysis: `compute_sound_bound` checks
the result. The gradient comes from running the relaxed network from the minimiser (Danskin's theorem).
"""

from typing import NamedTuple

import numpy as np

from nnspec.ir.arrays import Array
from nnspec.verification.bounds.adam import ADAM_EPSILON, RELU_ALPHA_RATE, SMOOTH_ALPHA_RATE, Adam
from nnspec.verification.bounds.boxes import IndexArray
from nnspec.verification.bounds.reduced.network import Objectives, ReducedNetwork, Subdomains
from nnspec.verification.bounds.relaxations import PiecewiseLinearRelaxation
from nnspec.verification.budget import CALL_COST, CostBudget

BETA_RATE, WEIGHT_RATE = 0.15, 0.6
"""Initial learning rates, relative to the magnitude of the neuron's coefficient, and to the weight at which a
constraint varies as much as the objective."""
LAYER_CALL_COST = CALL_COST // 10
"""The interpreter overhead of one step, for each layer."""


class AscentResult(NamedTuple):
    estimate: Array
    """The highest bound found for each subdomain, `[batch]`. It is not sound."""
    subdomains: Subdomains
    """With the dual variables of that bound."""
    coefficients: Array
    """On each neuron's value in the last backward pass, `[neurons, batch]`."""
    arguments: Array
    """A moving average of the relaxed network's arguments, which approaches the primal solution."""
    minimizer: Array
    """Of the last backward pass, `[free variables, batch]`."""

    def take(self, indices: IndexArray) -> AscentResult:
        arrays = (array.take(indices, axis=1) for array in self[2:])
        return AscentResult(self.estimate[indices], self.subdomains.take(indices), *arrays)


def maximize_bound(
    network: ReducedNetwork,
    subdomains: Subdomains,
    objectives: Objectives | None,
    step_count: int,
    budget: CostBudget,
    rate: float = 1.0,
) -> AscentResult:
    """Take `step_count` steps from the dual variables of `subdomains`, with learning rates times `rate`.

    Without `objectives`, the weights of the constraints keep a sum of 1, and a weight of 0 stays 0.
    """
    overhead = LAYER_CALL_COST * (2 + len(network.layers))
    budget.spent += (step_count + 1) * (overhead + subdomains.size * network.pass_cost)
    dual = _DualProblem(network, subdomains, objectives)
    estimate = dual.evaluate_bound()
    best = [variable.copy() for variable in dual.variables]
    optimizers = list(map(Adam, dual.variables, [rate * x for x in dual.get_learning_rates()], strict=True))
    arguments = np.zeros_like(dual.coefficients)
    for step in range(step_count):
        gradients, values = dual.compute_gradients()
        arguments += 2 / (step + 2) * (values - arguments)
        for optimizer, gradient in zip(optimizers, gradients, strict=True):
            optimizer.update_variable(gradient, step, step_count)
        dual.project_variables()
        bound = dual.evaluate_bound()
        is_better, estimate = bound > estimate, np.fmax(bound, estimate)
        for saved, variable, columns in zip(best, dual.variables, dual.columns, strict=True):
            np.copyto(saved, variable, where=is_better[columns])
    beta = np.zeros_like(best[0])
    beta[dual.splits] = best[1]
    subdomains = subdomains._replace(alpha=best[0], beta=beta, weights=best[2])
    return AscentResult(estimate, subdomains, dual.coefficients, arguments, dual.minimizer)


def compute_beta_scale(network: ReducedNetwork, coefficients: Array) -> Array:
    """Return the magnitude of each of `coefficients` `[neurons, batch]`, plus the mean in its layer."""
    magnitudes = abs(coefficients)
    for rows in network.slices:
        magnitudes[rows] += magnitudes[rows].mean(0)
    return magnitudes


def compute_beta_gradient(beta: Array, arguments: Array, lower: Array, upper: Array) -> Array:
    active_limit = np.where(beta > 0, upper, lower)
    return arguments - np.where(beta == 0, np.clip(arguments, lower, upper), active_limit)


class _DualProblem:
    """The bound as a function of `variables`, which are `alpha`, `beta` at `splits`, and the weights."""

    def __init__(
        self, network: ReducedNetwork, subdomains: Subdomains, objectives: Objectives | None
    ) -> None:
        self.network, self.weights = network, network.float32_weights
        self.objectives = objectives and Objectives(*(array.astype(np.float32) for array in objectives))
        self.lower, self.upper, self.alpha, beta, self.multipliers = (
            np.array(array, np.float32, order="C") for array in subdomains
        )
        self.base_slope, self.base_intercept = np.float32(network.slope), np.float32(network.intercept)
        self.is_initial = bool(np.isnan(self.alpha[:1]).any())
        self._prepare_relaxations()
        # Only a bound that a split has moved gets a multiplier.
        has_lower, has_upper = (
            np.broadcast_to(mask, beta.shape)
            for mask in (subdomains.lower > network.lower, subdomains.upper < network.upper)
        )
        self.splits = np.nonzero(has_lower | has_upper)
        self.beta, self.dense_beta = beta[self.splits], np.zeros_like(beta)
        self.beta_range = (
            np.where(has_lower[self.splits], -np.inf, 0),
            np.where(has_upper[self.splits], np.inf, 0),
        )
        self.limits = [np.broadcast_to(bound, beta.shape)[self.splits] for bound in (self.lower, self.upper)]
        self.variables = self.alpha, self.beta, self.multipliers
        self.columns = slice(None), self.splits[1], slice(None)
        self.coefficients, self.slope, self.intercept, self.sensitivity = np.empty(
            (4, *beta.shape), np.float32
        )
        self.has_weight = self.multipliers > 0
        self.tangent_points: dict[int, Array] = {}
        self.project_variables()

    def _prepare_relaxations(self) -> None:
        arrays = np.zeros((6, *self.lower.shape), np.float32)
        (
            self.min_alpha,
            self.max_alpha,
            self.alpha_rate,
            self.lower_slope,
            self.chord,
            self.chord_intercept,
        ) = arrays
        for layer, rows in zip(self.network.layers, self.network.slices, strict=True):
            relaxation, lower, upper = layer.relaxation, self.lower[rows], self.upper[rows]
            self.min_alpha[rows], self.max_alpha[rows] = relaxation.bound_derivative(lower, upper)
            if self.is_initial or isinstance(relaxation, PiecewiseLinearRelaxation):
                self.lower_slope[rows], self.chord[rows] = relaxation.get_initial_slopes(lower, upper)
            if isinstance(relaxation, PiecewiseLinearRelaxation):
                self.chord_intercept[rows] = (self.min_alpha[rows] - self.chord[rows]) * lower
                self.alpha_rate[rows] = RELU_ALPHA_RATE
                # Any of these slopes is valid below a stable ReLU too, so a child keeps its parent's line.
                self.min_alpha[rows], self.max_alpha[rows] = relaxation.op.negative_slope, 1
            else:
                self.alpha_rate[rows] = SMOOTH_ALPHA_RATE * (self.max_alpha[rows] - self.min_alpha[rows])
        if self.is_initial:
            self.alpha[:] = self.lower_slope

    def get_learning_rates(self) -> tuple[Array, Array, Array]:
        constraints, weight_scale = self.network.constraints, 0.5 / self.has_weight.sum(0)
        if self.objectives is not None:
            radii = self.objectives.magnitude - abs(self.objectives.constant)
            weight_scale = radii / (constraints.magnitude - abs(constraints.center) + ADAM_EPSILON)[:, None]
        beta_scale = compute_beta_scale(self.network, self.coefficients)[self.splits]
        return self.alpha_rate, BETA_RATE * beta_scale, WEIGHT_RATE * weight_scale

    def project_variables(self) -> None:
        np.maximum(self.alpha, self.min_alpha, out=self.alpha)
        np.minimum(self.alpha, self.max_alpha, out=self.alpha)
        np.clip(self.beta, *self.beta_range, out=self.beta)
        np.maximum(self.multipliers, 0, out=self.multipliers)
        if self.objectives is None:
            self.multipliers += ADAM_EPSILON
            self.multipliers *= self.has_weight
            self.multipliers /= self.multipliers.sum(0)

    def evaluate_bound(self) -> Array:
        self.dense_beta[self.splits] = self.beta
        minimum, self.minimizer = self.network.propagate_backward(
            self.weights, self.objectives, self.multipliers, self._relax_layer
        )
        self.is_initial = False
        limit_terms = np.maximum(self.beta * self.limits[0], self.beta * self.limits[1])
        offset = np.einsum("ij,ij->j", self.coefficients, self.intercept)
        return minimum + offset - np.bincount(self.splits[1], limit_terms, len(minimum))

    def compute_gradients(self) -> tuple[tuple[Array, Array, Array], Array]:
        """Return the gradient for each of `variables`, and the relaxed network's arguments."""
        values = self.network.propagate_forward(self.weights, self.minimizer, self.slope, self.intercept)
        arguments, constraints = np.split(values, [self.network.neuron_count])
        alpha_gradient = self.sensitivity * arguments
        for index, points in self.tangent_points.items():
            rows = self.network.slices[index]
            alpha_gradient[rows] -= self.sensitivity[rows] * points
        beta_gradient = compute_beta_gradient(self.beta, arguments[self.splits], *self.limits)
        if self.objectives is None:
            constraints = constraints - (self.multipliers * constraints).sum(0)
        return (alpha_gradient, beta_gradient, constraints), arguments

    def _relax_layer(self, index: int, coefficients: Array) -> Array:
        """Choose each neuron's line, and store it as a line in the neuron's residual."""
        relaxation, rows = self.network.layers[index].relaxation, self.network.slices[index]
        self.coefficients[rows], alpha = coefficients, self.alpha[rows]
        slope, intercept = self.slope[rows], self.intercept[rows]
        is_negative = (coefficients <= 0).astype(np.float32)  # Products with it are faster than `where`.
        if isinstance(relaxation, PiecewiseLinearRelaxation):
            np.add(alpha, is_negative * (self.chord[rows] - alpha), out=slope)
            np.multiply(is_negative, self.chord_intercept[rows], out=intercept)
            np.maximum(coefficients, 0, out=self.sensitivity[rows])
        else:
            if self.is_initial:
                alpha += is_negative * (self.chord[rows] - alpha)
            slope[:], self.sensitivity[rows] = alpha, coefficients
            intercept[:], self.tangent_points[index] = relaxation.compute_intercept(
                alpha, 1 - 2 * is_negative, self.lower[rows], self.upper[rows]
            )
        slope -= self.base_slope[rows]
        intercept -= self.base_intercept[rows]
        return coefficients * slope + self.dense_beta[rows]
