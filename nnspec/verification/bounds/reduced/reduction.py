"""The forward pass that reduces a network on one box, and tightens each layer's bounds on the way."""

from collections import Counter
from collections.abc import Callable, Generator

import numpy as np

from nnspec.ir.graph import Node
from nnspec.ir.ops.linear import LinearOp
from nnspec.verification.bounds.backward import INPUT
from nnspec.verification.bounds.boxes import Boxes, FloatArray, IndexArray
from nnspec.verification.bounds.crown import (
    NodeBounds,
    bound_activation,
    bound_linear_op,
    compute_sound_intercept,
    intersect_bounds,
)
from nnspec.verification.bounds.hyperplanes import FLOAT64_TOLERANCE, LinearSpecification
from nnspec.verification.bounds.intervals import Interval
from nnspec.verification.bounds.network import ELEMENT_COST, BoundedNetwork
from nnspec.verification.bounds.reduced.generators import (
    MAX_ELEMENTS,
    append_variables,
    pad_rows,
    scale_columns,
    to_dense,
    to_sparse,
    transform_generators,
)
from nnspec.verification.bounds.reduced.network import ReducedLayer, ReducedNetwork
from nnspec.verification.bounds.reduced.tightening import Effort, tighten_bounds
from nnspec.verification.bounds.reduced.zonotope import InputVariables, Zonotope
from nnspec.verification.bounds.relaxations import PiecewiseLinearRelaxation, get_relaxation
from nnspec.verification.bounds.rounding import compute_verifier_error, sum_term_magnitudes
from nnspec.verification.budget import CALL_COST, CostBudget

MAX_NEURON_COUNT, MAX_RESIDUAL_COUNT = 4096, 8192
"""Beyond the first count, the smaller residuals become free variables, and beyond the second, errors."""

NARROW_WIDTH, NARROW_ERROR_RATIO, WIDE_ERROR_RATIO = 1024, 1e-5, 1e-2
"""A rounding error grows with depth like an interval. So it gets a variable once it exceeds this fraction of
its layer's mean range, which is larger where the layer is wide and variables are costly."""


type EffortSelector = Callable[[str, float], Effort | None]
"""From an activation's name and the cost of one pass for each of its unstable neurons. With `None`, the
zonotopes alone bound them."""


class Reduction:
    """One forward pass over the single `box`.

    Attributes:
        bounds: Bounds `[width]` on each activation's argument, by the activation's name. The pass
            tightens them. It covers only the points of the box at which they hold.
    """

    def __init__(
        self, network: BoundedNetwork, box: Boxes, bounds: dict[str, Interval], budget: CostBudget
    ) -> None:
        self.network, self.bounds, self.budget = network, dict(bounds), budget
        self._inputs = InputVariables.from_box(network.encode_boxes(box))
        self._variable_count = self._input_count = self._inputs.features.generators.shape[0]
        self._max_neuron_count = min(
            MAX_NEURON_COUNT, MAX_ELEMENTS // (self._input_count + MAX_RESIDUAL_COUNT)
        )
        self._layers: list[ReducedLayer] = []
        self._tolerance = compute_verifier_error(network.graph)

    def propagate_zonotopes(
        self, rows: LinearSpecification, select_effort: EffortSelector
    ) -> Generator[None, None, Zonotope]:
        """Return the values of `rows`, and yield after each node.

        Args:
            rows: Functions of the graph's output and of the input dimensions.
            select_effort: Says how hard to tighten each layer's unstable neurons.
        """
        graph, features = self.network.graph, self._inputs.features
        zonotopes, bounds = {INPUT: features}, {INPUT: self._inputs.bounds}
        reader_counts = Counter(name for node in graph.nodes for name in node.inputs)
        for node in graph.nodes[1:]:
            operands = [zonotopes[name] for name in node.inputs]
            operand_bounds = [bounds[name] for name in node.inputs]
            self.budget.spent += CALL_COST / 2
            if isinstance(node.op, LinearOp):
                bounds[node.name] = bound_linear_op(node, self.network.parameters, *operand_bounds)
                zonotopes[node.name] = self._transform_linear(
                    node, operands, bounds[node.name].rounding_error
                )
            else:
                argument, limits = yield from self._bound_argument(
                    node, operands[0], operand_bounds[0], select_effort
                )
                bounds[node.name] = bound_activation(self.network.parameters, get_relaxation(node.op), limits)
                zonotopes[node.name] = self._relax_activation(node, argument, limits)
            reader_counts.subtract(node.inputs)
            zonotopes = {name: x for name, x in zonotopes.items() if reader_counts[name] or name == node.name}
            yield
        return self._build_constraints(zonotopes[graph.output.name], rows)

    def _build_constraints(self, output: Zonotope, rows: LinearSpecification) -> Zonotope:
        origin = self.network.origin
        inputs = self._inputs.features.take(np.arange(len(origin)))
        center = rows.logits @ output.center + rows.inputs @ (inputs.center + origin) + rows.constant
        generators = pad_rows(to_dense(output.generators @ rows.logits.T), self._variable_count)
        generators[: self._input_count] += inputs.generators @ rows.inputs.T
        magnitude = abs(rows.logits) @ output.magnitude + abs(rows.inputs) @ (inputs.magnitude + abs(origin))
        magnitude += abs(rows.constant)
        error = abs(rows.logits) @ output.error + abs(rows.inputs) @ inputs.error
        constraints = Zonotope(
            center, generators, error + (self._tolerance + FLOAT64_TOLERANCE) * magnitude, magnitude
        )
        return constraints._replace(magnitude=self._inputs.bound_zonotope(constraints)[1])

    def build_network(self, constraints: Zonotope) -> ReducedNetwork:
        """Return the network of the layers that the pass has reached."""
        layers = list(self._layers)
        network = ReducedNetwork(
            self.network.parameters, self._inputs, self._variable_count, layers, constraints
        )
        self.budget.spent += 8 * ELEMENT_COST * network.neuron_count * self._variable_count
        return network

    def _transform_linear(self, node: Node, operands: list[Zonotope], rounding_error: FloatArray) -> Zonotope:
        op, params = node.op, self.network.params
        assert isinstance(op, LinearOp)
        centers, matrices, errors, magnitudes = zip(*operands, strict=True)
        if (generators := transform_generators(self.network, node, list(matrices), self.budget)) is None:
            # The variables' terms do not fit in memory, so they join the error.
            generators = to_sparse((0, node.type.width))
            errors = tuple(operand.error + abs(operand.generators).sum(0) for operand in operands)
        magnitude = sum_term_magnitudes(op, params, *magnitudes)
        error = op.apply_linear(params, abs, *errors) + rounding_error
        error += self._tolerance * (magnitude + error)
        return Zonotope(op.apply(params, *centers), generators, error, magnitude)

    def _bound_argument(
        self, node: Node, argument: Zonotope, interval: NodeBounds, select_effort: EffortSelector
    ) -> Generator[None, None, tuple[Zonotope, NodeBounds]]:
        bounds, magnitude = self._inputs.bound_zonotope(argument)
        argument = argument._replace(magnitude=magnitude)
        bounds = intersect_bounds(intersect_bounds(bounds, *interval[:2]), *self.bounds[node.name])
        self.bounds[node.name] = limits = Interval(bounds.lower, bounds.upper)
        unstable = np.flatnonzero(get_relaxation(node.op).is_unstable(*limits))
        if not self._layers or not 0 < len(unstable) <= self._max_neuron_count:
            return argument, bounds
        network = self.build_network(argument.take(unstable[:0]))
        if effort := select_effort(node.name, len(unstable) * network.pass_cost):
            limits.lower[unstable], limits.upper[unstable] = yield from tighten_bounds(
                network,
                network.build_root(np.zeros((0, 1))),
                argument.take(unstable),
                Interval(limits.lower[unstable], limits.upper[unstable]),
                get_relaxation(node.op),
                effort,
                self.budget,
            )
        return argument, bounds

    def _relax_activation(self, node: Node, argument: Zonotope, bounds: NodeBounds) -> Zonotope:
        """Enclose each neuron between two parallel lines, whose distance is the range of its residual."""
        relaxation, (lower, upper, _) = get_relaxation(node.op), bounds
        lower_slope, slope = relaxation.get_initial_slopes(lower, upper)
        if not isinstance(relaxation, PiecewiseLinearRelaxation):
            slope = (lower_slope + slope) / 2
        below, above = (
            compute_sound_intercept(self.network.parameters, relaxation, bounds, slope, side)[0]
            for side in (1, -1)
        )
        intercept = (below + above) / 2
        magnitude = abs(slope) * argument.magnitude + abs(intercept)
        radius = (above - below) / 2 * (1 + FLOAT64_TOLERANCE)
        neurons, others = self._select_residuals(node, radius, bounds)
        if len(neurons):
            layer = ReducedLayer(
                name=node.name,
                relaxation=relaxation,
                indices=neurons,
                argument=argument.take(neurons),
                lower=lower[neurons],
                upper=upper[neurons],
                slope=slope[neurons],
                intercept=intercept[neurons],
                variables=self._variable_count + np.arange(len(neurons)),
                scale=radius[neurons],
            )
            self._layers.append(layer)
        generators = scale_columns(argument.generators, slope)
        self.budget.spent += 4 * ELEMENT_COST * generators.size
        if len(indices := np.concatenate([neurons, others])):
            generators = append_variables(generators, self._variable_count, radius[indices], indices)
            self._variable_count += len(indices)
        error, magnitude = FLOAT64_TOLERANCE * magnitude, magnitude + radius
        radius[indices] = 0
        return Zonotope(slope * argument.center + intercept, generators, error + radius, magnitude)

    def _select_residuals(
        self, node: Node, radius: FloatArray, bounds: NodeBounds
    ) -> tuple[IndexArray, IndexArray]:
        """Return the neurons that join the reduced network, and the others whose residuals get a variable."""
        order, width = np.argsort(-radius, kind="stable"), node.type.width
        ratio = NARROW_ERROR_RATIO if width <= NARROW_WIDTH else WIDE_ERROR_RATIO
        is_unstable = get_relaxation(node.op).is_unstable(bounds.lower, bounds.upper) & (radius > 0)
        is_significant = is_unstable | (radius > ratio * np.mean(bounds.upper - bounds.lower))
        # Each layer may take twice its share of what is left.
        fraction = 2 / (1 + len(self.network.activations) - self.network.activations.index(node))
        neuron_count = int(
            fraction * (self._max_neuron_count - sum(len(layer.indices) for layer in self._layers))
        )
        residual_count = int(fraction * (MAX_RESIDUAL_COUNT + self._input_count - self._variable_count))
        selected = order[is_significant[order]][:residual_count]
        neurons = np.sort(selected[is_unstable[selected]][:neuron_count])
        return neurons, np.setdiff1d(selected, neurons)
