"""A verification query, with its two primitive operations: bounding boxes and evaluating points."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nnspec.ir.arrays import get_namespace
from nnspec.ir.ops.nonlinear import SmoothActivation
from nnspec.verification.bounds.backward import INPUT
from nnspec.verification.bounds.boxes import BoolArray, Boxes, FloatArray, InputDomain
from nnspec.verification.bounds.crown import (
    SENSITIVITY_WEIGHT,
    LinearBound,
    NodeBounds,
    ParentBounds,
    compute_crown_bounds,
)
from nnspec.verification.bounds.hyperplanes import FLOAT64_TOLERANCE, BoxBounds, LinearSpecification
from nnspec.verification.bounds.intervals import compute_magnitude
from nnspec.verification.bounds.network import ELEMENT_COST, BoundedNetwork, EncodedBoxes
from nnspec.verification.budget import CALL_COST, BatchKernel, CostBudget
from nnspec.verification.constraints.formulas import Constraint, Disjunction, count_comparisons, to_dnf

MAX_BATCH_ELEMENTS = 200_000
"""The number of coefficients in one batch of a backward pass, chosen to fit the CPU cache."""

MAX_BATCH_SIZE = 512

OVERHEAD_BOXES = 400
"""The overhead of a NumPy call, as an equivalent number of boxes."""

SPARSITY_RATIO = 6
"""The sparse kernel runs a backward pass for at most one in this many neurons of a layer."""

OBJECTIVE_PADDING = 4
"""The row count is padded to a multiple of this, so that few shapes are compiled."""

type CounterexampleValidator = Callable[[FloatArray], bool]
"""Whether the original model violates the claim at a point `[dimensions]`. Only this refutes a claim."""


@dataclass(frozen=True)
class VerificationQuery:
    """Asks whether `violation`, a formula over the rows of `specification`, holds anywhere in `domain`."""

    network: BoundedNetwork
    domain: InputDomain
    specification: LinearSpecification
    violation: Constraint
    constraint_cost: int = 0
    """The cost of the affine forms and derivatives of one box."""

    @property
    def box_cost(self) -> int:
        return self.kernels[False].item_cost + self.constraint_cost

    def get_batch_size(self, sparse: bool = False) -> int:
        return self.kernels[sparse].batch_size

    def is_sparse(self, parent_bounds: ParentBounds) -> BoolArray:
        """Return whether each box has so few unstable neurons that the sparse kernel tightens them all."""
        network, mask = self.network, np.ones(len(parent_bounds[0][0]), bool)
        layers = zip(network.activations, network.relaxations, parent_bounds, strict=True)
        for node, relaxation, bounds in layers:
            if node.inputs[0] not in network.first_layers:
                mask &= relaxation.is_unstable(*bounds).sum(1) <= _count_slots(node.type.width, sparse=True)
        return mask

    def bound_boxes(
        self,
        boxes: Boxes,
        budget: CostBudget,
        parent_bounds: ParentBounds | None = None,
        sparse: bool = False,
    ) -> BoxBounds:
        """Bound each row by CROWN, over at most `get_batch_size(sparse)` boxes."""
        # Without parent bounds NumPy is faster: it skips every neuron that intervals show to be stable.
        may_compile = bool(parent_bounds) and not self.network.is_large
        batch = self.build_batch(boxes, parent_bounds)
        results = self.kernels[sparse](batch, len(boxes.lower), budget, may_compile)
        return self.build_box_bounds(boxes, *results)

    def build_batch(
        self, boxes: Boxes, parent_bounds: ParentBounds | None = None
    ) -> tuple[EncodedBoxes, ParentBounds]:
        """Return the argument of a kernel."""
        xp, network = get_namespace(boxes.lower), self.network
        infinities = (xp.full((len(boxes.lower), node.type.width), np.inf) for node in network.activations)
        return network.encode_boxes(boxes), parent_bounds or [(-upper, upper) for upper in infinities]

    def build_box_bounds(self, boxes: Boxes, bound: LinearBound, layers: list[NodeBounds]) -> BoxBounds:
        """Add each row's terms in the inputs to a kernel's results, which bound its terms in the logits."""
        xp, network, rows = get_namespace(boxes.lower), self.network, self.specification
        offset, network_slopes, scores = (array[:, : len(rows.constant)] for array in bound)
        slopes = network_slopes + rows.inputs
        corners = xp.where(slopes > 0, boxes.lower[:, None], boxes.upper[:, None])
        terms = network_slopes * (corners - network.origin) + rows.inputs * corners
        error = FLOAT64_TOLERANCE * (compute_magnitude(*boxes) @ abs(rows.inputs).T + abs(rows.constant))
        scores = scores + SENSITIVITY_WEIGHT * abs(rows.inputs) * boxes.widths[:, None]
        return BoxBounds(boxes, offset + rows.constant + terms.sum(-1) - error, slopes, scores, layers)

    def evaluate_points(self, points: FloatArray, budget: CostBudget) -> BoxBounds:
        """Evaluate each row and layer at `points` `[points, dimensions]`, as bounds of zero width."""
        rows, forward_cost = self.specification, 4 * len(points) * self.network.forward_cost
        budget.spent += CALL_COST / 4 + forward_cost + self.estimate_check_cost(self.violation, len(points))
        layers = self.network.evaluate_points(points)
        values = layers[-1] @ rows.logits.T + points @ rows.inputs.T + rows.constant
        zeros = np.broadcast_to(0.0, (*values.shape, points.shape[1]))
        layer_bounds = [NodeBounds(layer, layer, 0 * layer) for layer in layers]
        return BoxBounds(Boxes(points, points), values, zeros, zeros, layer_bounds)

    def find_feasible_clauses(self, bounds: BoxBounds, budget: CostBudget) -> list[Constraint]:
        """Return the clauses of the violation's DNF that `bounds` do not exclude."""
        budget.spent += self.estimate_check_cost(Disjunction(self._clauses), len(bounds.lower))
        return [
            clause for clause in self._clauses if clause.clip_boxes(bounds, bounds.boxes).is_nonempty.any()
        ]

    def estimate_check_cost(self, constraint: Constraint, box_count: int) -> float:
        """Return the cost of evaluating `constraint` on the bounds of `box_count` boxes."""
        comparison_cost = ELEMENT_COST * count_comparisons(constraint) * (30 + len(self.domain.lower))
        return (box_count + OVERHEAD_BOXES) * (self.constraint_cost + comparison_cost)

    @cached_property
    def _clauses(self) -> tuple[Constraint, ...]:
        return tuple(to_dnf(self.violation))

    @cached_property
    def kernels(self) -> tuple[BatchKernel, BatchKernel]:
        """The dense and the sparse kernel."""
        return self._build_kernel(sparse=False), self._build_kernel(sparse=True)

    def _build_kernel(self, sparse: bool) -> BatchKernel:
        """Return a CROWN kernel. It runs two backward passes for each neuron slot, and one for each row."""
        network, graph, row_count = self.network, self.network.graph, len(self.specification.logits)
        padding = -row_count % OBJECTIVE_PADDING if row_count else OBJECTIVE_PADDING
        objectives = np.pad(self.specification.logits, ((0, padding), (0, 0)))
        cost = 4 * ELEMENT_COST * sum(network.mac_counts[name] for name in network.first_layers)
        # A backward pass from a linear node starts at its operands, so `pass_cost` omits the latest node.
        pass_cost, node_cost = 4 * ELEMENT_COST * graph[INPUT].type.width, 0
        slots, objective_counts = [], [len(objectives)]
        for node in graph.nodes[1:]:
            if node.name in network.mac_counts:
                element_count = node.type.width + sum(width for width, _ in graph.get_input_types(node))
                pass_cost += node_cost
                node_cost = network.mac_counts[node.name] + ELEMENT_COST * element_count
                continue
            slot_count = 0 if network.is_large else _count_slots(node.type.width, sparse)
            is_exact = node.inputs[0] in network.first_layers
            slots.append(np.arange(slot_count))
            objective_counts.append(slot_count if is_exact else 2 * slot_count)
            cost += 0 if is_exact else 2 * slot_count * pass_cost
            cost += ELEMENT_COST * node.type.width * (400 if isinstance(node.op, SmoothActivation) else 10)
        cost += 2 * len(objectives) * (pass_cost + node_cost)
        box_elements = max(objective_counts) * max(node.type.width for node in graph.nodes[:-1])
        batch_size = int(np.clip(MAX_BATCH_ELEMENTS // box_elements, 1, MAX_BATCH_SIZE))
        shared = objectives, None if network.is_large else slots
        return BatchKernel(compute_crown_bounds, graph, network.parameters, shared, batch_size, cost)


def _count_slots(width: int, sparse: bool) -> int:
    """Return how many neurons of a layer of `width` can get their own backward pass."""
    return min(width, max(4, width // SPARSITY_RATIO)) if sparse else width
