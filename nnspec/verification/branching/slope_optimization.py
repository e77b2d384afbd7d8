"""α-CROWN for each box that plain CROWN leaves open."""

from itertools import accumulate, pairwise

import numpy as np

from nnspec.ir.ops.nonlinear import SmoothActivation
from nnspec.verification.bounds.alpha_crown import STEP_COUNT, optimize_bounds
from nnspec.verification.bounds.backward import INPUT
from nnspec.verification.bounds.boxes import Boxes, FloatArray, IndexArray
from nnspec.verification.bounds.crown import NodeBounds
from nnspec.verification.bounds.hyperplanes import (
    FLOAT64_TOLERANCE,
    BoxBounds,
    LinearSpecification,
    LowerBoundHyperplane,
)
from nnspec.verification.bounds.intervals import compute_magnitude
from nnspec.verification.bounds.network import ELEMENT_COST, BoundedNetwork
from nnspec.verification.budget import CALL_COST, BatchKernel, CostBudget
from nnspec.verification.constraints.formulas import (
    Constraint,
    compute_box_hull,
    get_disjuncts,
    get_required_rows,
)
from nnspec.verification.constraints.query import VerificationQuery

MAX_BATCH_NEURONS = 20_000

MIN_INITIAL_WEIGHT = 0.02
"""Of each row of a clause. The update is multiplicative, so a weight of 0 could never grow."""


class SlopeOptimizer:
    def __init__(self, query: VerificationQuery, budget: CostBudget) -> None:
        self.query, self.budget = query, budget
        self._kernel = _build_kernel(query.network, _center_specification(query))

    def clip_boxes(self, violation: Constraint, bounds: BoxBounds) -> Boxes:
        """Clip the boxes with each clause of `violation`, and again with an optimised hyperplane for it."""
        clauses = get_disjuncts(violation)
        clause_boxes = [clause.clip_boxes(bounds, bounds.boxes) for clause in clauses]
        open_indices, weights = [], []
        for rows, boxes in zip(map(get_required_rows, clauses), clause_boxes, strict=True):
            indices = np.flatnonzero(boxes.is_nonempty & bool(rows))
            open_indices.append(indices)
            weights.append(np.zeros((len(indices), len(self.query.specification.constant))))
            if len(indices):
                weights[-1][:, rows] = bounds.optimize_weights(rows, boxes)[indices] + MIN_INITIAL_WEIGHT
        if sum(map(len, open_indices)):
            # The open boxes of all clauses form one batch.
            batch = Boxes.concatenate(list(map(Boxes.take, clause_boxes, open_indices, strict=True)))
            hyperplanes = self._optimize_hyperplanes(
                bounds, np.hstack(open_indices), batch, np.vstack(weights)
            )
            batch = hyperplanes.clip_domain(batch)
            edges = pairwise(accumulate(map(len, open_indices), initial=0))
            for boxes, indices, (start, stop) in zip(clause_boxes, open_indices, edges, strict=True):
                boxes.lower[indices], boxes.upper[indices] = batch.take(slice(start, stop))
        return compute_box_hull(clause_boxes, bounds.boxes)

    def _optimize_hyperplanes(
        self, bounds: BoxBounds, parents: IndexArray, boxes: Boxes, weights: FloatArray
    ) -> LowerBoundHyperplane:
        """Return a hyperplane below a weighted mean of the rows, for each of `boxes`.

        Args:
            bounds: CROWN's bounds.
            parents: For each of `boxes`, the index of the box in `bounds` that contains it.
            boxes: The boxes to bound.
            weights: The initial weights of the rows, `[boxes, rows]`.
        """
        weights = weights / weights.sum(1, keepdims=True)
        neurons, batch_size, results = _concatenate_layers(bounds.layers[:-1]), self._kernel.batch_size, []
        for start in range(0, len(parents), batch_size):
            batch_slice = slice(start, start + batch_size)
            neuron_bounds = NodeBounds(*(array[parents[batch_slice]] for array in neurons))
            batch = (
                self.query.network.encode_boxes(boxes.take(batch_slice)),
                neuron_bounds,
                weights[batch_slice],
            )
            results.append(self._kernel(batch, len(neuron_bounds.lower), self.budget))
        minimum, slopes, weights = map(np.concatenate, zip(*results, strict=True))
        error = (weights * _compute_rounding_errors(self.query, bounds)[parents]).sum(1)
        return LowerBoundHyperplane(boxes, minimum - error, slopes)


def _build_kernel(network: BoundedNetwork, rows: LinearSpecification) -> BatchKernel:
    graph, activations = network.graph, network.activations
    element_count = graph[INPUT].type.width + sum(
        node.type.width * (40 if isinstance(node.op, SmoothActivation) else 6) for node in activations
    )
    step_cost = sum(network.mac_counts.values()) + ELEMENT_COST * element_count
    batch_size = int(np.clip(MAX_BATCH_NEURONS // network.neuron_count, 8, 256))
    call_cost = CALL_COST * (1 + len(activations))
    return BatchKernel(
        optimize_bounds, graph, network.parameters, rows, batch_size, STEP_COUNT * step_cost, call_cost
    )


def _concatenate_layers(layers: list[NodeBounds]) -> NodeBounds:
    return NodeBounds(*map(np.hstack, zip(*layers, strict=True)))


def _center_specification(query: VerificationQuery) -> LinearSpecification:
    """Return the query's rows as functions of the inputs minus the network's origin."""
    rows = query.specification
    return rows._replace(constant=rows.constant + rows.inputs @ query.network.origin)


def _compute_rounding_errors(query: VerificationQuery, bounds: BoxBounds) -> FloatArray:
    """Return the error `[boxes, rows]` that `optimize_bounds` omits: of the logits, and of summing rows."""
    rows, logits = query.specification, bounds.layers[-1]
    logit_magnitude = compute_magnitude(logits.lower, logits.upper)
    input_magnitude = compute_magnitude(*bounds.boxes) + abs(query.network.origin)
    magnitude = (
        logit_magnitude @ abs(rows.logits).T + input_magnitude @ abs(rows.inputs).T + abs(rows.constant)
    )
    summation_error = FLOAT64_TOLERANCE * sum(rows.inputs.shape) * magnitude
    return np.asarray(logits.rounding_error @ abs(rows.logits).T + summation_error)
