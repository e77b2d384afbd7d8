"""Cheap bounds on a specification over many boxes, with no backward pass for any hidden neuron."""

import numpy as np

from nnspec.verification.bounds.backward import INPUT, propagate_backward
from nnspec.verification.bounds.boxes import Boxes, FloatArray
from nnspec.verification.bounds.crown import NodeBounds, bound_nodes_by_intervals, compute_crown_bounds
from nnspec.verification.bounds.hyperplanes import FLOAT64_TOLERANCE, BoxBounds, LinearSpecification
from nnspec.verification.bounds.intervals import compute_magnitude, minimize_rows
from nnspec.verification.bounds.network import BoundedNetwork, EncodedBoxes

MAX_BATCH_ELEMENTS, MAX_BATCH_SIZE = 200_000, 256
"""Of the largest array of one batch, chosen to fit the CPU cache."""


def get_screening_batch_size(
    network: BoundedNetwork, specification: LinearSpecification, substitutes_lines: bool
) -> int:
    row_count = max(len(specification.constant), 1) if substitutes_lines else 1
    max_width = max(node.type.width for node in network.graph.nodes)
    knot_elements = network.knots.size * max(node.type.width for node in network.first_layers.values())
    return int(
        np.clip(MAX_BATCH_ELEMENTS // max(row_count * max_width, knot_elements // 8), 1, MAX_BATCH_SIZE)
    )


def screen_boxes(
    network: BoundedNetwork, specification: LinearSpecification, boxes: Boxes, substitutes_lines: bool
) -> BoxBounds:
    """Bound each row of `specification` by a constant: by IBP or, with `substitutes_lines`, by CROWN-IBP."""
    bound_logits = _bound_by_lines if substitutes_lines else _bound_by_intervals
    lower, layers = bound_logits(network, specification.logits, network.encode_boxes(boxes))
    lower = lower + specification.constant - FLOAT64_TOLERANCE * abs(specification.constant)
    if specification.inputs.any():
        error = FLOAT64_TOLERANCE * compute_magnitude(*boxes) @ abs(specification.inputs).T
        lower = lower + minimize_rows(specification.inputs, *boxes) - error
    zeros = np.broadcast_to(0.0, (*lower.shape, boxes.lower.shape[1]))
    return BoxBounds(boxes, lower, zeros, zeros, layers)


def _bound_by_intervals(
    network: BoundedNetwork, objectives: FloatArray, boxes: EncodedBoxes
) -> tuple[FloatArray, list[NodeBounds]]:
    """Run IBP with `objectives` `[rows, logits]` folded into the last linear nodes (last-layer elision)."""
    graph, bounds = network.graph, bound_nodes_by_intervals(network, boxes)
    output = bounds[graph.output.name]
    lower = objectives @ network.parameters.constants[graph.output.name]
    lower = lower - output.rounding_error @ abs(objectives).T
    for name, coefficients in substitute_linear_nodes(network, graph.output.name, objectives).items():
        lower = lower + minimize_rows(coefficients, bounds[name].lower, bounds[name].upper)
        if name == INPUT:
            lower = lower + boxes.concretize_encoded_inputs(coefficients[None])[0]
    return lower, [*(bounds[node.inputs[0]] for node in network.activations), output]


def _bound_by_lines(
    network: BoundedNetwork, objectives: FloatArray, boxes: EncodedBoxes
) -> tuple[FloatArray, list[NodeBounds]]:
    unbounded = [(np.array(-np.inf), np.array(np.inf))] * len(network.activations)
    bound, layers = compute_crown_bounds(
        network.graph, network.parameters, (boxes, unbounded), (objectives, None)
    )
    return bound.offset + boxes.concretize_linear_inputs(bound.slopes), layers


def substitute_linear_nodes(network: BoundedNetwork, name: str, rows: FloatArray) -> dict[str, FloatArray]:
    """Map `rows` `[rows, width]` on the linear node `name` to rows on the input and activations it reads."""
    leaves = {INPUT, *(node.name for node in network.activations)}
    coefficients, _ = propagate_backward(
        network.graph, network.params, {name: rows}, lambda _, array: (array, 0), leaves
    )
    return coefficients
