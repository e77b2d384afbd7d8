"""Cutting planes from the convex hull of each ReLU over the variables' box.

A chord bounds `relu(z)` knowing only the range of `z = center + variables @ weights`. But the minimiser of a
bound lies at or near a vertex of the box, where the convex hull of the ReLU is exact. For any `plane`,

    relu(z) <= variables @ plane + max(|plane|₁, center + |weights - plane|₁).

So each weight gets a slope of its own between 0 and 1, where a chord has one for the whole neuron. That
closes most of the gap of a convolutional network. The slopes cost as much to optimise as a hundred bounds,
so they are not part of the batched ascent. The weighted sum of all cuts becomes one more constraint.
"""

from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from nnspec.ir.arrays import Array
from nnspec.ir.ops.nonlinear import ACTIVATIONS
from nnspec.verification.bounds.adam import RELU_ALPHA_RATE, Adam, get_step_factor
from nnspec.verification.bounds.boxes import FloatArray
from nnspec.verification.bounds.hyperplanes import FLOAT64_TOLERANCE
from nnspec.verification.bounds.reduced.ascent import (
    BETA_RATE,
    AscentResult,
    compute_beta_gradient,
    compute_beta_scale,
)
from nnspec.verification.bounds.reduced.generators import pad_rows, to_sparse
from nnspec.verification.bounds.reduced.network import ReducedNetwork, Subdomains
from nnspec.verification.bounds.reduced.zonotope import Zonotope
from nnspec.verification.budget import CALL_COST, CostBudget

STEP_COUNT, SLOPE_RATE = 30, 0.3

TRIAL_STEP_COUNT, MIN_TRIAL_GAIN = 6, 0.1
"""The ascent is abandoned unless these steps raise the bound by this fraction of its distance from 0."""

FLOAT32_MARGIN = 1e-5
"""An estimate above this fraction of the constraint's magnitude is expected to pass the sound check."""

MAX_WEIGHT_COUNT = 16_000_000
"""Each weight takes about 50 bytes."""

WEIGHT_COST = 200
"""Of one step, for each nonzero weight."""


class Cut(NamedTuple):
    constraint: Zonotope
    """The weighted sum `[1]` of the network's constraints and of all cuts. It is at most 0 where they are."""
    subdomain: Subdomains
    """With the dual variables that give `constraint` about the lower bound `estimate`."""
    estimate: float

    def compute_sound_bound(self, network: ReducedNetwork) -> float:
        objectives = network.build_objectives(self.constraint, np.ones(1))
        return float(network.compute_sound_bound(self.subdomain, objectives)[0])


def supports_cuts(network: ReducedNetwork) -> bool:
    has_only_relus = all(layer.relaxation.op == ACTIVATIONS["relu"] for layer in network.layers)
    weight_count = sum(layer.argument.generators.size for layer in network.layers)
    return has_only_relus and 0 < weight_count <= MAX_WEIGHT_COUNT


def derive_cut(
    network: ReducedNetwork, result: AscentResult, budget: CostBudget
) -> Generator[None, None, Cut | None]:
    """Optimise the cuts for the single subdomain of `result` until its bound is positive, yielding at times.

    Returns:
        `None` if the first steps gain too little over the bound of `result`.
    """
    subdomain = result.subdomains
    weights = np.maximum(subdomain.weights[:, 0].astype(np.float64), 0)
    center, generators, error, magnitude = (array @ weights[:, None] for array in network.constraints)
    generators = pad_rows(generators, network.variable_count)[:, 0]
    beta_rates = BETA_RATE * compute_beta_scale(network, result.coefficients)
    layers = [_CutLayer(network, index, subdomain, beta_rates) for index in range(len(network.layers))]
    step_cost = sum(WEIGHT_COST * layer.matrix.nnz + CALL_COST / 2 for layer in layers)
    budget.spent += 4 * step_cost
    for step in range(STEP_COUNT + 1):
        budget.spent += step_cost
        coefficients = generators.astype(np.float32)
        estimate = center[0] + sum(layer.substitute_residuals(coefficients) for layer in reversed(layers))
        variables = network.inputs.find_minimizer(coefficients[:, None])[:, 0]
        estimate += coefficients @ variables
        if estimate > FLOAT32_MARGIN * magnitude[0] or step == STEP_COUNT:
            break
        if step == TRIAL_STEP_COUNT and not estimate > (1 - MIN_TRIAL_GAIN) * result.estimate[0]:
            return None
        for layer in layers:
            layer.update_slopes(variables, step)
        yield
    for layer in layers:
        constant, addend, addend_magnitude = layer.sum_cuts()
        generators[: len(addend)] += addend
        center, magnitude = center + constant, magnitude + addend_magnitude
    error = error + FLOAT64_TOLERANCE * (1 + (network.variable_count + len(weights)) / 64) * magnitude
    constraint = Zonotope(center, generators[:, None], error, abs(center) + abs(generators).sum())
    alpha, beta, _ = np.hstack([layer.parameters for layer in layers])[..., None]
    return Cut(
        constraint, subdomain._replace(alpha=alpha, beta=beta, weights=0 * subdomain.weights), estimate
    )


class _CutLayer:
    """One layer's relaxations, in float32. `mixture` is the weight of a cut beside the chord."""

    def __init__(self, network: ReducedNetwork, index: int, subdomain: Subdomains, beta_rates: Array) -> None:
        layer, rows = network.layers[index], network.slices[index]
        lower, upper, alpha, beta = (array[rows, 0] for array in subdomain[:4])
        self.layer, self.matrix = layer, to_sparse(layer.argument.generators.T).astype(np.float32)
        self.planes, self.counts = self.matrix.copy(), np.diff(self.matrix.indptr)
        self.transposed_matrix, self.transposed_planes = self.matrix.T, self.planes.T
        self.transposed_planes.data = self.planes.data
        self.magnitudes, self.signs = abs(self.matrix.data), np.sign(self.matrix.data)
        self.columns = self.matrix.indices.astype(np.intp)
        self.center, self.norms = np.float32(layer.argument.center), self._sum_rows(self.magnitudes)
        self.chord = np.float32(layer.relaxation.get_initial_slopes(lower, upper)[1])
        self.chord_intercept = np.float32(np.maximum(lower, 0) - self.chord * lower)
        self.lower, self.upper, ones = np.float32(lower), np.float32(upper), np.ones_like(alpha)
        self.alpha, self.beta, self.mixture = self.parameters = np.stack([alpha, beta, ones / 2])
        is_lower_split, is_upper_split = lower > network.lower[rows, 0], upper < network.upper[rows, 0]
        min_beta, max_beta = np.where(is_lower_split, -np.inf, 0), np.where(is_upper_split, np.inf, 0)
        self.ranges = np.stack([0 * ones, min_beta, 0 * ones]), np.stack([ones, max_beta, ones])
        rates = RELU_ALPHA_RATE * ones, beta_rates[rows, 0], RELU_ALPHA_RATE * ones
        self.optimizer = Adam(self.parameters, np.stack(rates))
        self.slopes = np.full_like(self.magnitudes, 0.5)
        """One for each nonzero weight."""
        self._project_slopes()

    def substitute_residuals(self, coefficients: Array) -> float:
        """Replace this layer's residuals in `coefficients` `[variables]` by lines. Return their offset."""
        layer = self.layer
        self.coefficients = coefficients[layer.variables] / np.float32(layer.scale)
        is_negative, coefficients[layer.variables] = self.coefficients < 0, 0
        self.cut_weight, chord_weight = is_negative * self.mixture, is_negative * (1 - self.mixture)
        self.slope = np.float32(np.where(is_negative, chord_weight * self.chord, self.alpha) - layer.slope)
        intercept = chord_weight * self.chord_intercept + self.cut_weight * self.cut_intercept
        self.intercept = np.float32(intercept - layer.intercept)
        earlier = coefficients[: self.matrix.shape[1]]
        on_arguments = self.coefficients * self.slope + self.beta
        earlier += self.transposed_matrix @ on_arguments
        earlier += self.transposed_planes @ (self.coefficients * self.cut_weight)
        limit_terms = np.maximum(self.beta * self.lower, self.beta * self.upper)
        return float(on_arguments @ self.center + self.coefficients @ self.intercept - limit_terms.sum())

    def update_slopes(self, variables: Array, step: int) -> None:
        """Write this layer's relaxed residuals to `variables`, and take a step along the gradient."""
        earlier = variables[: self.matrix.shape[1]]
        deviation, on_plane = self.matrix @ earlier, self.planes @ earlier
        argument = self.center + deviation
        residuals = self.slope * argument + self.cut_weight * on_plane + self.intercept
        variables[self.layer.variables] = residuals / self.layer.scale
        cut_excess = on_plane + self.cut_intercept - self.chord * argument - self.chord_intercept
        gradients = (
            np.maximum(self.coefficients, 0) * argument,
            compute_beta_gradient(self.beta, argument, self.lower, self.upper),
            np.minimum(self.coefficients, 0) * cut_excess,
        )
        self.optimizer.update_variable(np.stack(gradients), step, STEP_COUNT)
        np.clip(self.parameters, *self.ranges, out=self.parameters)
        # A slope falls where its term is high at the minimiser, which lowers the cut there.
        rate = SLOPE_RATE * get_step_factor(step, STEP_COUNT)
        self.slopes -= self.signs * (rate * earlier).take(self.columns)
        self.slopes += (rate * deviation / (self.norms + 1e-30)).repeat(self.counts)
        self._project_slopes()

    def sum_cuts(self) -> tuple[float, FloatArray, float]:
        """Return the constant, coefficients and magnitude of a weighted sum of valid cuts, in float64."""
        layer, argument = self.layer, self.layer.argument
        multipliers = np.maximum(np.float64(-self.coefficients * self.cut_weight), 0)
        matrix, planes = to_sparse(argument.generators.T), self.planes.astype(np.float64)
        intercept = np.maximum(
            abs(planes).sum(1), argument.center + argument.error + abs(matrix - planes).sum(1)
        )
        # A neuron's value is `slope * z + intercept + scale * variable`, by the definition of its residual.
        coefficients = np.zeros(layer.variables[-1] + 1)
        coefficients[: matrix.shape[1]] = (multipliers * layer.slope) @ matrix - multipliers @ planes
        coefficients[layer.variables] = multipliers * layer.scale
        constant = multipliers @ (layer.slope * argument.center + layer.intercept - intercept)
        magnitude = 3 * (argument.magnitude + argument.error) + abs(layer.intercept) + layer.scale + intercept
        return float(constant), coefficients, float(multipliers @ magnitude)

    def _project_slopes(self) -> None:
        """Clip the slopes to [0, 1], and move them until both terms of each cut's maximum are equal."""
        np.clip(self.slopes, 0, 1, out=self.slopes)
        target = np.clip((self.center + self.norms) / 2, 0, self.norms)
        total = self._sum_rows(self.slopes * self.magnitudes)
        # Each row moves towards all zeros or towards all ones.
        decrease = np.fmin(1, target / total)
        increase = np.fmin(1, np.where(total < target, (self.norms - target) / (self.norms - total), 1))
        self.slopes *= (decrease * increase).repeat(self.counts)
        self.slopes += (1 - increase).repeat(self.counts)
        np.multiply(self.slopes, self.matrix.data, out=self.planes.data)
        self.cut_intercept = np.maximum(target, self.center + self.norms - target)

    def _sum_rows(self, values: Array) -> Array:
        sums = np.zeros(len(self.counts), np.float32)
        sums[self.counts > 0] = np.add.reduceat(values, self.matrix.indptr[:-1][self.counts > 0])
        return sums
