"""Sign and integrality analysis. Unlike bounds, both survive rounding without an allowance.

Signs are Boolean arrays `[2, ..., width]`: whether each element may be positive, and whether it may be
negative. Applied to the difference between two rows, they show monotonicity on any domain.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np

from nnspec.ir.arrays import Array, Params
from nnspec.ir.graph import Graph, Node
from nnspec.ir.ops.encoding import EncodingOp
from nnspec.ir.ops.linear import LinearOp
from nnspec.ir.ops.nonlinear import ACTIVATIONS, Activation, Maximum, Minimum, Softmax, Step
from nnspec.verification.bounds.backward import INPUT
from nnspec.verification.bounds.boxes import BoolArray, InputDomain
from nnspec.verification.bounds.hyperplanes import BoxBounds
from nnspec.verification.bounds.network import BoundedNetwork
from nnspec.verification.bounds.rounding import sum_coefficients


def scale_signs(signs: BoolArray, factor: Array) -> BoolArray:
    """Return the signs of a product with `factor`. A factor of NaN has either sign."""
    return np.asarray(signs & ~np.less_equal(factor, 0) | signs[::-1] & ~np.greater_equal(factor, 0))


def propagate_differences(
    graph: Graph, params: Params, inputs: Mapping[str, BoolArray]
) -> dict[str, BoolArray]:
    """Return the signs `[2, width]` of each node's change between two rows.

    `inputs` has the signs of each graph input's change. A number that may change in only one direction is
    present in both rows. The parameters must be finite.
    """
    return graph.interpret(partial(_propagate_difference, params), inputs)


def _propagate_difference(params: Params, node: Node, *inputs: BoolArray) -> BoolArray:
    op, signs = node.op, inputs[0]
    match op:
        case LinearOp():
            return np.asarray(op.apply_signs(params, *inputs))
        case EncodingOp():
            signs = op.gather_sources(params, signs)
            return np.asarray(scale_signs(signs, op.get_slopes(params)) | signs.all(axis=0))
        case Activation():
            return signs if op.is_monotone else signs | signs[::-1]
        case Minimum() | Maximum():
            return signs | inputs[1]
        case Softmax():
            other_signs = signs.sum(axis=1, keepdims=True) - signs > 0
            return np.asarray(signs | other_signs[::-1])
    return np.full((2, node.type.width), any(operand.any() for operand in inputs))


def find_integer_outputs(network: BoundedNetwork, domain: InputDomain) -> BoolArray:
    """Return which outputs `[outputs]` are integers on all of `domain`. A rounded integer is an integer."""
    graph, params, errors = network.graph, network.params, network.parameters.errors
    is_integer = np.zeros(graph[INPUT].type.width, bool)
    is_folded = any(np.any(error.folded_magnitude) for error in errors.values())
    is_integer[: len(network.origin)] = domain.is_integer & (network.origin == 0) & (not is_folded)

    def find_integers(node: Node, *inputs: BoolArray) -> BoolArray:
        if not isinstance(node.op, LinearOp):
            preserves_integers = node.op in (ACTIVATIONS["linear"], ACTIVATIONS["relu"])
            return (inputs[0] & preserves_integers) | isinstance(node.op, Step)
        fractional_inputs = node.op.apply_linear(params, lambda c: 1.0 * (c != 0), *(1.0 - x for x in inputs))
        fractional_weights = sum_coefficients(graph, params, node, lambda c: c % 1 != 0)
        bias, error = node.op.get_bias(params), errors[node.name]
        has_integer_offset = (bias is None or bias % 1 == 0) & (error.absolute == 0)
        has_integer_terms = (fractional_inputs + fractional_weights == 0) & has_integer_offset
        return np.asarray(has_integer_terms & error.preserves_integers)

    return graph.interpret(find_integers, {INPUT: is_integer})[graph.output.name]


def find_output_signs(network: BoundedNetwork, bounds: BoxBounds) -> BoolArray:
    """Return whether each output may be positive, and whether it may be negative: `[2, boxes, outputs]`.

    A rounded sum of terms of one sign has that sign. The signs of activations come from `bounds`.
    """
    knot_features = np.ones((len(bounds.lower), network.knots.size))
    lower, upper = (corner - network.origin for corner in bounds.boxes)
    intervals = {INPUT: (np.hstack([lower, 0 * knot_features]), np.hstack([upper, knot_features]))}
    for node, relaxation, argument in zip(
        network.activations, network.relaxations, bounds.layers, strict=False
    ):
        # An activation's sign depends only on its argument's sign. At the argument itself it may underflow.
        intervals[node.name] = relaxation.bound_value(np.sign(argument.lower), np.sign(argument.upper))

    def find_signs(node: Node, *inputs: BoolArray) -> BoolArray:
        assert isinstance(node.op, LinearOp)
        error, bias = network.parameters.errors[node.name], node.op.get_bias(network.params)
        has_external_error = error.absolute + error.folded_magnitude + error.folded_gain != 0
        signs = node.op.apply_signs(network.params, *inputs) | has_external_error
        return np.asarray(signs if bias is None else signs | np.stack([bias > 0, bias < 0])[:, None])

    known_signs = {name: ~np.stack([upper <= 0, lower >= 0]) for name, (lower, upper) in intervals.items()}
    return network.graph.interpret(find_signs, known_signs)[network.graph.output.name]
