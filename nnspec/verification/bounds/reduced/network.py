"""A network on one box, with only its unstable neurons, and the sound α,β-CROWN bound on it.

Each neuron's argument is an affine function of the *free* variables, which range over a fixed set, and of the
earlier neurons' residuals. A backward pass is therefore one matrix product for each layer, whatever the
original operators were. The last axis of every array is the batch, so that a layer's rows are contiguous.
"""

from collections.abc import Callable
from functools import cached_property
from itertools import accumulate, pairwise, starmap
from typing import NamedTuple

import numpy as np

from nnspec.ir.arrays import Array
from nnspec.verification.bounds.boxes import FloatArray, IndexArray
from nnspec.verification.bounds.crown import NodeBounds, compute_sound_intercept
from nnspec.verification.bounds.network import ELEMENT_COST, BoundedParameters
from nnspec.verification.bounds.reduced.generators import Matrix, pad_rows, stack_rows, to_dense, to_sparse
from nnspec.verification.bounds.reduced.zonotope import InputVariables, Zonotope
from nnspec.verification.bounds.relaxations import ActivationRelaxation, PiecewiseLinearRelaxation
from nnspec.verification.bounds.rounding import (
    compute_sum_error,
)

MAX_SPARSE_DENSITY = 1 / 16
"""Above this fraction of nonzero weights, a dense product is faster."""

SMOOTH_NEURON_COST, RELU_NEURON_COST = 8000, 250
"""Of the element-wise work on one neuron in one pass."""

BATCH_ELEMENTS, BATCH_SIZE_RANGE = 100_000, (64, 512)
"""The number of neurons in one batch, chosen to fit the CPU cache."""


class ReducedLayer(NamedTuple):
    """The unstable neurons of one activation. A neuron's residual is `value - slope * z - intercept`.

    Here `z` is the affine function of `argument`, without its error. Arrays have the shape `[neurons]`.
    """

    name: str
    relaxation: ActivationRelaxation
    indices: IndexArray
    """The neurons' indices in the activation."""
    argument: Zonotope
    lower: FloatArray
    upper: FloatArray
    slope: FloatArray
    intercept: FloatArray
    variables: IndexArray
    scale: FloatArray
    """A residual is `scale` times the value of its variable, whose index is in `variables`."""


class Subdomains(NamedTuple):
    """Parts of the box, each defined by bounds on the neurons' arguments, and their dual variables."""

    lower: FloatArray
    upper: FloatArray
    """`[neurons, batch]`, or `[neurons, 1]` if the batch shares them."""
    alpha: Array
    """The slope of each neuron's relaxation, `[neurons, batch]`."""
    beta: Array
    """The Lagrange multiplier of its upper bound if positive, and of its lower bound if negative."""
    weights: Array
    """The Lagrange multipliers `[constraints, batch]`, which are not negative."""

    @classmethod
    def concatenate(cls, groups: list[Subdomains]) -> Subdomains:
        return cls(*map(np.hstack, zip(*groups, strict=True)))

    @property
    def size(self) -> int:
        return int(self.weights.shape[1])

    def take(self, indices: IndexArray) -> Subdomains:
        return Subdomains(*(array.take(indices, axis=1, mode="clip") for array in self))


class Objectives(NamedTuple):
    """Affine functions to minimise, one for each item of a batch."""

    free: Array
    residuals: Array
    constant: Array
    magnitude: Array


class Weights(NamedTuple):
    """The affine functions of the neurons' arguments and then of the constraints, one in each row."""

    free: list[tuple[slice, Matrix]]
    """Blocks of rows, `[rows, free variables]`."""
    residuals: Array
    """`[rows, neurons]`, strictly lower triangular by layer."""
    constant: Array

    def cast_to_float32(self) -> Weights:
        free = [(rows, block.astype(np.float32)) for rows, block in self.free]
        return Weights(free, self.residuals.astype(np.float32), self.constant.astype(np.float32))


type LayerRule = Callable[[int, Array], Array]
"""From a layer's index and the coefficients on its residuals, to the coefficients on its arguments."""


class ReducedNetwork:
    """The neurons of `layers`, and `constraints`, each of which is at most 0 at every point of interest."""

    def __init__(
        self,
        parameters: BoundedParameters,
        inputs: InputVariables,
        variable_count: int,
        layers: list[ReducedLayer],
        constraints: Zonotope,
    ) -> None:
        self.parameters, self.inputs, self.layers, self.constraints = parameters, inputs, layers, constraints
        edges = list(accumulate((len(layer.indices) for layer in layers), initial=0))
        self.slices, self.neuron_count = list(starmap(slice, pairwise(edges))), edges[-1]
        self.lower, self.upper, self.slope, self.intercept, self._scale = (
            np.concatenate([[], *(getattr(layer, name) for layer in layers)])[:, None]
            for name in ("lower", "upper", "slope", "intercept", "scale")
        )
        self.batch_size = int(np.clip(BATCH_ELEMENTS // (self.neuron_count + 1), *BATCH_SIZE_RANGE))
        self.variable_count = variable_count
        self._residual_variables = np.concatenate([np.arange(0), *(layer.variables for layer in layers)])
        self._free_variables = np.delete(np.arange(variable_count), self._residual_variables)
        self._rows = [*(layer.argument for layer in layers), constraints]

    @cached_property
    def weights(self) -> Weights:
        free, residuals = zip(*(self._split_generators(rows) for rows in self._rows), strict=True)
        # The first layers of a convolutional network are sparse.
        is_sparse = [
            not isinstance(x, np.ndarray) and x.nnz < MAX_SPARSE_DENSITY * np.prod(x.shape) for x in free
        ]
        sparse_count, blocks, start = [*is_sparse[:-1], False].index(False), [], 0
        for group, convert in ((free[:sparse_count], to_sparse), (free[sparse_count:], to_dense)):
            if group:
                block = stack_rows([convert(matrix.T) for matrix in group])
                blocks.append((slice(start, start := start + block.shape[0]), block))
        constant = np.concatenate([rows.center for rows in self._rows])[:, None]
        return Weights(blocks, np.vstack([matrix.T for matrix in residuals]), constant)

    @cached_property
    def float32_weights(self) -> Weights:
        return self.weights.cast_to_float32()

    @cached_property
    def pass_cost(self) -> float:
        """The cost, for one item, of a backward and a forward pass in float32, or of a sound bound."""
        cost = self.neuron_count**2 / 2 + ELEMENT_COST * len(self._free_variables)
        for _, block in self.weights.free:
            cost += block.size if isinstance(block, np.ndarray) else block.nnz / MAX_SPARSE_DENSITY
        for layer in self.layers:
            is_relu = isinstance(layer.relaxation, PiecewiseLinearRelaxation)
            cost += len(layer.indices) * (RELU_NEURON_COST if is_relu else SMOOTH_NEURON_COST)
        return float(cost)

    def build_objectives(self, values: Zonotope, signs: FloatArray) -> Objectives:
        """Return an objective that is at most each element of `values` times its entry of `signs`."""
        free, residuals = self._split_generators(values)
        constant = signs * values.center - values.error
        return Objectives(
            to_dense(free) * signs, residuals * signs, constant, values.magnitude + values.error
        )

    def build_root(self, weights: FloatArray) -> Subdomains:
        """Return an unsplit subdomain for each column of `weights`. Slopes of NaN mean CROWN's choice."""
        zeros = np.zeros((self.neuron_count, weights.shape[1]), np.float32)
        return Subdomains(self.lower, self.upper, zeros + np.nan, zeros, weights)

    def add_constraint(self, constraint: Zonotope) -> ReducedNetwork:
        """Return a network with one more constraint, and the same bounds."""
        generators = pad_rows(self.constraints.generators, self.variable_count)
        pairs = zip(self.constraints._replace(generators=generators), constraint, strict=True)
        constraints = Zonotope(*(np.concatenate(pair, axis=-1) for pair in pairs))
        network = ReducedNetwork(self.parameters, self.inputs, self.variable_count, self.layers, constraints)
        network.lower, network.upper = self.lower, self.upper
        return network

    def adopt_bounds(self, root: Subdomains) -> None:
        """Make the bounds of the single subdomain `root` the ones that need no multiplier.

        The relaxation of an unstable neuron already implies its bounds, so a multiplier would only slow the
        ascent. A neuron that has become stable keeps one, as if it had been split.
        """
        for layer, rows in zip(self.layers, self.slices, strict=True):
            is_unstable = layer.relaxation.is_unstable(root.lower[rows], root.upper[rows])
            np.copyto(self.lower[rows], root.lower[rows], where=is_unstable)
            np.copyto(self.upper[rows], root.upper[rows], where=is_unstable)

    def propagate_backward(
        self, weights: Weights, objectives: Objectives | None, multipliers: Array, relax_layer: LayerRule
    ) -> tuple[Array, Array]:
        """Minimise `objectives` plus the constraints times `multipliers`, with each residual made linear.

        Returns:
            The minimum `[batch]` without the intercepts that `relax_layer` chose, and the minimiser
            `[free variables, batch]`.
        """
        coefficients = np.empty((len(weights.constant), multipliers.shape[1]), weights.constant.dtype)
        coefficients[self.neuron_count :] = multipliers
        for index, rows in reversed(list(enumerate(self.slices))):
            on_residuals = weights.residuals[rows.stop :, rows].T @ coefficients[rows.stop :]
            if objectives is not None:
                on_residuals += objectives.residuals[rows]
            coefficients[rows] = relax_layer(index, on_residuals)
        on_free, *others = (block.T @ coefficients[rows] for rows, block in weights.free)
        minimum = weights.constant[:, 0] @ coefficients
        if objectives is not None:
            others, minimum = [*others, objectives.free], minimum + objectives.constant
        for addend in others:
            on_free += addend
        minimizer = self.inputs.find_minimizer(on_free)
        return minimum + np.einsum("ij,ij->j", on_free, minimizer), minimizer

    def propagate_forward(self, weights: Weights, variables: Array, slope: Array, intercept: Array) -> Array:
        """Return each row's value `[rows, batch]`, if each residual is `slope * argument + intercept`."""
        values = np.vstack([block @ variables for _, block in weights.free])
        values += weights.constant
        residuals = np.empty_like(values[: self.neuron_count])
        for rows in self.slices:
            values[rows] += weights.residuals[rows, : rows.start] @ residuals[: rows.start]
            residuals[rows] = slope[rows] * values[rows] + intercept[rows]
        values[self.neuron_count :] += weights.residuals[self.neuron_count :] @ residuals
        return values

    def compute_sound_bound(self, subdomains: Subdomains, objectives: Objectives | None = None) -> FloatArray:
        """Bound `objectives` from below where the constraints hold, in float64 and allowing for rounding.

        Any dual variables give a valid bound `[batch]`. Without `objectives`, a positive one shows that the
        constraints hold nowhere in the subdomain.
        """
        multipliers = np.maximum(subdomains.weights.astype(np.float64), 0)
        offset = -self.constraints.error @ multipliers
        magnitude = (self.constraints.magnitude + self.constraints.error) @ multipliers

        def relax_layer(index: int, coefficients: FloatArray) -> FloatArray:
            nonlocal offset, magnitude
            layer, rows = self.layers[index], self.slices[index]
            lower, upper, alpha, beta = (array[rows].astype(np.float64) for array in subdomains[:4])
            error, is_positive = layer.argument.error[:, None], coefficients > 0
            slope = alpha
            if isinstance(layer.relaxation, PiecewiseLinearRelaxation):  # No upper line beats the chord.
                slope = np.where(is_positive, alpha, layer.relaxation.get_initial_slopes(lower, upper)[1])
            bounds, side = NodeBounds(lower, upper, error), 2.0 * is_positive - 1
            intercept, _ = compute_sound_intercept(self.parameters, layer.relaxation, bounds, slope, side)
            # A multiplier adds `beta * (argument - limit)`, which is never positive inside the subdomain.
            upper_terms, lower_terms = beta * (upper + error), beta * (lower - error)
            limit_terms = np.maximum(upper_terms, lower_terms)
            offset = offset + (coefficients * (intercept - self.intercept[rows]) - limit_terms).sum(0)
            factors = abs(coefficients) * (abs(slope) + abs(self.slope[rows])) + abs(beta)
            intercept_terms = abs(coefficients) * (abs(intercept) + abs(self.intercept[rows]))
            magnitude = magnitude + 2 * (layer.argument.magnitude + error[:, 0]) @ factors
            magnitude = magnitude + (intercept_terms + abs(limit_terms)).sum(0)
            return np.asarray(coefficients * (slope - self.slope[rows]) + beta)

        minimum, _ = self.propagate_backward(self.weights, objectives, multipliers, relax_layer)
        sum_error = compute_sum_error(4 * (self.variable_count + len(multipliers)))
        magnitude = magnitude + (0 if objectives is None else objectives.magnitude)
        return np.asarray(minimum + offset - sum_error * magnitude)

    def _split_generators(self, values: Zonotope) -> tuple[Matrix, FloatArray]:
        """Return the coefficients of `values` on the free variables and on the residuals."""
        generators = pad_rows(values.generators, self.variable_count)
        return generators[self._free_variables], to_dense(generators[self._residual_variables]) / self._scale
