"""Differential bounds, as in ReluDiff, between two networks that have the same layers and similar weights.

CROWN relaxes the two networks independently, so its bound on their difference stays wide even if they are
equal. Here the difference itself is propagated. For matching neurons with the arguments `z` and `z + δ`, the
activations differ by `δ` times a slope within the derivative's range (the mean value theorem). The bound
therefore vanishes with the difference of the weights, up to rounding.
"""

from typing import NamedTuple

import numpy as np

from nnspec.ir.ops.nonlinear import Step
from nnspec.verification.bounds.backward import INPUT
from nnspec.verification.bounds.boxes import FloatArray
from nnspec.verification.bounds.crown import NodeBounds, bound_activation
from nnspec.verification.bounds.hyperplanes import BoxBounds
from nnspec.verification.bounds.intervals import Interval, compute_magnitude
from nnspec.verification.bounds.network import ELEMENT_COST, BoundedNetwork
from nnspec.verification.bounds.relaxations import PowerActivation
from nnspec.verification.bounds.screening import substitute_linear_nodes

MAX_COEFFICIENT_COUNT = 20_000_000
MAX_RELATIVE_CHANGE = 0.5
"""If the weights differ by more than this fraction of their norm, the bound is no better than CROWN's."""

FLOAT64_SLACK = 2.0**-28
"""A relative allowance for this module's own sums, of fewer than `MAX_COEFFICIENT_COUNT` terms each."""

INPUT_INDEX = -1


class _LayerPair(NamedTuple):
    """Two matching affine maps. Dicts are by source: the index of an activation, or `INPUT_INDEX`."""

    weights: dict[int, FloatArray]
    """The second network's, `[width, source_width]`."""
    weight_changes: dict[int, FloatArray]
    """The second network's minus the first's."""
    bias_change: FloatArray


class _Ball(NamedTuple):
    """The interval `center ± radius`, `[boxes, width]`."""

    center: FloatArray
    radius: FloatArray


class DifferenceBound:
    """Bounds `second(x) - objectives @ first(x)`, for two networks with one input encoding.

    Args:
        first: A network for which `have_matching_layers(first, second)` is true.
        second: The other network.
        objectives: `[second's outputs, first's outputs]`.
    """

    def __init__(self, first: BoundedNetwork, second: BoundedNetwork, objectives: FloatArray) -> None:
        self.first, self.second, self.objectives = first, second, objectives
        self.layers = [
            self._pair_layers(first_node.inputs[0], second_node.inputs[0], np.eye(first_node.type.width))
            for first_node, second_node in zip(first.activations, second.activations, strict=True)
        ]
        self.layers.append(self._pair_layers(first.graph.output.name, second.graph.output.name, objectives))

    @property
    def is_useful(self) -> bool:
        """Whether the weights before each activation are similar."""
        change, norm = (
            sum(abs(matrix).sum() for layer in self.layers[:-1] for matrix in getattr(layer, field).values())
            for field in ("weight_changes", "weights")
        )
        return bool(change < MAX_RELATIVE_CHANGE * norm)

    @property
    def box_cost(self) -> int:
        coefficient_count = sum(matrix.size for layer in self.layers for matrix in layer.weights.values())
        return (4 + len(self.objectives)) * coefficient_count + 60 * ELEMENT_COST * self.first.neuron_count

    def bound_difference(self, bounds: BoxBounds) -> Interval:
        """Return `[boxes, second's outputs]`, from `bounds` on the product of `first` and `second`."""
        count = len(self.first.activations)
        values: dict[int, _Ball] = {}  # The first network's activations.
        differences: dict[int, _Ball] = {}
        slopes, remainders, perturbations = [], [], []
        for index, layer in enumerate(self.layers[:-1]):
            arguments = bounds.layers[index], bounds.layers[count + index]
            error = arguments[0].rounding_error + arguments[1].rounding_error
            perturbations.append(self._bound_perturbation(layer, bounds, values, error))
            center, radius = _add_products(perturbations[-1], layer.weights, differences)
            slope, remainder = self._linearize_activation(index, arguments, abs(center) + radius)
            differences[index] = _Ball(slope * center, abs(slope) * radius + remainder)
            lower, upper, _ = bound_activation(
                self.first.parameters, self.first.relaxations[index], arguments[0]
            )
            values[index] = _Ball((lower + upper) / 2, (upper - lower) / 2)
            slopes.append(slope)
            remainders.append(remainder)
        first_error, second_error = np.hsplit(bounds.layers[-1].rounding_error, [self.objectives.shape[1]])
        error = first_error @ abs(self.objectives).T + second_error
        perturbation = self._bound_perturbation(self.layers[-1], bounds, values, error)
        center, forward_radius = _add_products(perturbation, self.layers[-1].weights, differences)
        # A backward pass gives the same center with a smaller radius, since coefficients can cancel.
        radius, pending = perturbation.radius, dict(self.layers[-1].weights)
        for index in reversed(range(count)):
            if (coefficients := pending.pop(index, None)) is None:
                continue
            radius = radius + np.matvec(abs(coefficients), remainders[index])
            coefficients = coefficients * slopes[index][:, None]
            radius = radius + np.matvec(abs(coefficients), perturbations[index].radius)
            for source, weights in self.layers[index].weights.items():
                if source != INPUT_INDEX:
                    pending[source] = pending.get(source, 0) + coefficients @ weights
        # The forward radius also bounds the magnitudes that cancelled.
        radius = radius + FLOAT64_SLACK * (abs(center) + forward_radius)
        return Interval(center - radius, center + radius)

    def _pair_layers(self, first_name: str, second_name: str, rows: FloatArray) -> _LayerPair:
        """Pair `rows` on the node `first_name` with the elements of the node `second_name`."""
        before = _get_affine_map(self.first, first_name, rows)
        after = _get_affine_map(self.second, second_name, np.eye(len(rows)))
        changes = {
            source: np.subtract(after.get(source, 0), before.get(source, 0)) for source in before | after
        }
        first_bias = rows @ self.first.parameters.constants[first_name]
        return _LayerPair(after, changes, self.second.parameters.constants[second_name] - first_bias)

    def _bound_perturbation(
        self, layer: _LayerPair, bounds: BoxBounds, values: dict[int, _Ball], error: FloatArray
    ) -> _Ball:
        """Bound the difference that a layer adds by its own weights, and by the rounding `error` of both."""
        result = _add_products(_Ball(layer.bias_change + 0 * error, error), layer.weight_changes, values)
        if (changes := layer.weight_changes.get(INPUT_INDEX)) is None:
            return result
        boxes = self.first.encode_boxes(bounds.boxes)
        minimum, ranges = boxes.concretize_encoded_inputs(changes[None])
        encoded_radius, linear_changes = ranges.sum(-1) / 2, changes[:, : boxes.lower.shape[1]]
        inputs = _Ball((boxes.lower + boxes.upper) / 2, (boxes.upper - boxes.lower) / 2)
        result = _Ball(result.center + minimum + encoded_radius, result.radius + encoded_radius)
        return _add_products(result, {INPUT_INDEX: linear_changes}, {INPUT_INDEX: inputs})

    def _linearize_activation(
        self, index: int, arguments: tuple[NodeBounds, NodeBounds], max_difference: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return `slope` and `remainder`: the activations differ by `slope * δ ± remainder`."""
        relaxation, (first, second) = self.first.relaxations[index], arguments
        lower, upper = np.minimum(first.lower, second.lower), np.maximum(first.upper, second.upper)
        min_slope, max_slope = relaxation.bound_derivative(lower, upper)
        unit_roundoff = self.first.unit_roundoff + self.second.unit_roundoff
        error = relaxation.bound_error(compute_magnitude(lower, upper)) * unit_roundoff
        slope_radius = abs(max_slope - min_slope) / 2 + FLOAT64_SLACK
        return (min_slope + max_slope) / 2, slope_radius * max_difference + error


def have_matching_layers(first: BoundedNetwork, second: BoundedNetwork) -> bool:
    """Return whether both have the same continuous activations, and are small enough for dense matrices."""
    signatures = [[(node.op, node.type) for node in network.activations] for network in (first, second)]
    if signatures[0] != signatures[1] or any(
        isinstance(op, Step | PowerActivation) for op, _ in signatures[0]
    ):
        return False
    max_width = max(node.type.width for network in (first, second) for node in network.graph.nodes)
    return first.neuron_count * max_width <= MAX_COEFFICIENT_COUNT


def _get_affine_map(network: BoundedNetwork, name: str, rows: FloatArray) -> dict[int, FloatArray]:
    indices = {node.name: index for index, node in enumerate(network.activations)} | {INPUT: INPUT_INDEX}
    return {
        indices[source]: matrix for source, matrix in substitute_linear_nodes(network, name, rows).items()
    }


def _add_products(total: _Ball, matrices: dict[int, FloatArray], operands: dict[int, _Ball]) -> _Ball:
    """Return `total` plus the product of each of `operands` with its matrix, if it has one."""
    center, radius = total
    for source in sorted(matrices.keys() & operands.keys()):
        matrix, operand = matrices[source].T, operands[source]
        center = center + operand.center @ matrix
        radius = radius + (operand.radius + FLOAT64_SLACK * abs(operand.center)) @ abs(matrix)
    return _Ball(center, radius)
