"""Forward error analysis: a running bound on the float32 rounding error of a network, for each row.

Values are computed in float64. Every float32 run, in any order of summation, lies within `error` of them.
Arrays are `[rows, units]`. A layer's weights have a leading axis of rows if each row has its own weights.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Literal, NamedTuple

import numpy as np

from nnspec.compiler.features import FEATURES, get_graph_inputs
from nnspec.compiler.inference import InferenceModel
from nnspec.compiler.lowering import LOGITS
from nnspec.data.encoding import InputBatch
from nnspec.ir.arrays import Array, Params, get_namespace, prepare_row_reduction
from nnspec.ir.graph import Graph, Input, Node, Op
from nnspec.ir.ops import encoding
from nnspec.ir.ops.linear import Concat, Gather, LinearOp, Slice, Transform
from nnspec.ir.ops.nonlinear import (
    ACTIVATIONS,
    Activation,
    LayerNorm,
    LeakyRelu,
    Maximum,
    Minimum,
    Multiply,
    Softmax,
    Step,
)
from nnspec.ir.ops.spatial import MaxPool
from nnspec.verification.bounds.boxes import BoolArray, FloatArray
from nnspec.verification.bounds.relaxations import LIBRARY_ULPS, get_relaxation
from nnspec.verification.bounds.rounding import FLOAT32_UNIT_ROUNDOFF as UNIT_ROUNDOFF
from nnspec.verification.bounds.rounding import SMALLEST_NORMAL, UNDERFLOW_ERROR, compute_gamma

type ErrorKind = Literal["tolerance", "worst_case", "batch_size"]
"""What an error bound covers.

- `tolerance`: the distance from real arithmetic on the declared inputs and weights. A threshold that
  rounding could flip adds nothing, because a full step is not a rounding error.
- `worst_case`: the same, but also for a row whose arithmetic is exact.
- `batch_size`: only the difference between two runs on the same row, including flipped thresholds.
"""

LIBRARY_ERROR = LIBRARY_ULPS * UNIT_ROUNDOFF
MAX_EXACT_BIT_COUNT = 12
"""A weight with at most this many significant bits is assumed to be stored exactly as declared."""
_EXACT_NEAR_ZERO = [ACTIVATIONS[name] for name in ("tanh", "elu", "gelu")]
"""The smooth activations whose error is relative to their argument."""


class Approximation(NamedTuple):
    value: FloatArray
    error: FloatArray


def compute_features(model: InferenceModel, batch: InputBatch) -> tuple[Array, Array]:
    """Return the first layer's float32 inputs, and the error of pooling each text's embeddings."""
    encoder = model.graph.extract_subgraph(FEATURES)
    values, errors = encoder.evaluate(model.params, get_graph_inputs(batch)), []
    xp = get_namespace(values[FEATURES])
    for node in map(encoder.__getitem__, encoder.output.inputs):
        errors.append(xp.zeros_like(values[node.name]))
        if isinstance(node.op, encoding.TextPooling):
            vectors, tokens = (values[name] for name in node.inputs)
            errors[-1] = 2 * UNIT_ROUNDOFF * tokens.lengths[:, None] * node.op.apply({}, abs(vectors), tokens)
    return values[FEATURES], xp.concatenate(errors, axis=-1)


def bound_encoder_error(model: InferenceModel, numbers: FloatArray, kind: ErrorKind) -> FloatArray:
    """Return the error `[rows, features]` of casting `numbers` to float32 and encoding them.

    `numbers` holds the numeric columns in raw units, minus their float64 offsets.
    """
    params = model.params

    def bound_node(node: Node, *inputs: Approximation) -> Approximation:
        match node.op:
            case encoding.Impute(fill) if kind != "batch_size":
                value = np.where(np.isnan(numbers), params[fill], numbers)
                cast_error = UNIT_ROUNDOFF * value if kind == "worst_case" else value - np.float32(value)
                return Approximation(value, abs(cast_error))
            case encoding.Standardize(shift, gain) if kind != "batch_size":
                value = node.op.apply(params, inputs[0].value)
                is_scaled = (params[shift] != 0) | (params[gain] != 1)
                error = (inputs[0].error + UNIT_ROUNDOFF * abs(params[shift])) * abs(params[gain])
                return Approximation(value, error + 3 * UNIT_ROUNDOFF * abs(value) * is_scaled)
            case encoding.PiecewiseLinear(_, starts, slopes) if kind != "batch_size":
                value, error = (node.op.gather_sources(params, array) for array in inputs[0])
                error = (error + UNIT_ROUNDOFF * abs(params[starts])) * params[slopes] + 3 * UNIT_ROUNDOFF
                position = (value - params[starts]) * params[slopes]
                return Approximation(position, np.minimum(error, 1) * (abs(position - 0.5) <= 0.5 + error))
            case encoding.Periodic() if kind != "batch_size":
                position = node.op.compute_triangle_waves(params, inputs[0].value)
                error = node.op.bound_error(node.op.gather_sources(params, inputs[0].error), UNIT_ROUNDOFF)
                return Approximation(position, np.minimum(error, 1) * (abs(position - 0.5) <= 0.5 + error))
            case Concat():
                return _apply_exact_op(node.op, params, inputs)
        return Approximation(*np.zeros((2, len(numbers), node.type.width)))

    return model.graph.extract_subgraph(FEATURES).interpret(bound_node, {})[FEATURES].error


@lru_cache
def extract_layers(graph: Graph) -> Graph:
    """Return the subgraph from `FEATURES` to `LOGITS`."""
    features = Node(FEATURES, Input(graph[FEATURES].type), (), graph[FEATURES].type)
    nodes = tuple(features if node.name == FEATURES else node for node in graph.nodes)
    return Graph(nodes).extract_subgraph(LOGITS)


def propagate_errors(
    graph: Graph, params: Params, features: Approximation, kind: ErrorKind
) -> dict[str, Approximation]:
    """Return the value and the error of each node from `FEATURES` to `LOGITS`."""
    layers = extract_layers(graph)
    params = {
        name: np.asarray(params[name], float) for node in layers.nodes for name in node.op.parameter_names
    }

    def bound_node(node: Node, *inputs: Approximation) -> Approximation:
        match node.op:
            case Concat() | Slice() | Gather():
                return _apply_exact_op(node.op, params, inputs)
            case LinearOp():
                return _bound_linear_op(node.op, params, inputs, kind)
            case Minimum() | Maximum() | MaxPool():
                return _bound_selection(node.op, inputs)
            case Multiply():
                return _bound_product(*inputs)
            case LayerNorm():
                return _bound_layer_norm(node.op, params, inputs[0])
        return bound_activation(node.op, inputs[0], kind)

    return layers.interpret(bound_node, {FEATURES: features})


def bound_activation(op: Op, pre_activation: Approximation, kind: ErrorKind) -> Approximation:
    """Return the value of `op`, with the error that it inherits plus the error of computing it."""
    if op == ACTIVATIONS["linear"]:
        return pre_activation
    if isinstance(op, Softmax):
        return _bound_softmax(pre_activation)
    assert isinstance(op, Activation)
    argument, error = pre_activation
    value, is_sigmoid = op.compute_value(argument), op == ACTIVATIONS["sigmoid"]
    if isinstance(op, Step):
        error, local_error = error * (kind == "batch_size"), 0 * value
    elif isinstance(op, LeakyRelu):
        local_error = 2 * UNIT_ROUNDOFF * np.maximum(-value, 0)
        if kind == "worst_case":
            return Approximation(value, error + local_error)
    else:
        # The error of `exp` is modelled as a perturbed argument, so a tiny value keeps a tiny error.
        error = error + LIBRARY_ERROR * (abs(argument) + (op not in _EXACT_NEAR_ZERO))
        if is_sigmoid and kind == "batch_size":
            lower, upper = (_compute_float32_sigmoid(argument + sign * error) for sign in (-1, 1))
            lower = np.where(lower < SMALLEST_NORMAL, 0, lower)  # XLA flushes subnormals, and NumPy does not.
            return Approximation((lower + upper) / 2, (upper - lower) / 2)
        local_error = LIBRARY_ERROR * abs(value) + SMALLEST_NORMAL * (1 + abs(argument))
        if kind == "worst_case" and not is_sigmoid:
            local_error += 4 * LIBRARY_ERROR
    lower, upper = get_relaxation(op).bound_value(argument - error, argument + error)
    return Approximation(value, np.maximum(upper - value, value - lower) + local_error)


def find_changed_units(
    model: InferenceModel, before: dict[str, Approximation], after: dict[str, Approximation]
) -> dict[str, BoolArray]:
    """Return, for each node from `FEATURES` to `LOGITS`, the units that differ in real arithmetic.

    `before` and `after` are the results of `propagate_errors` for two batches. Their difference is
    propagated directly, because a large bias would absorb it even in float64.
    """

    def propagate_difference(node: Node, *inputs: Approximation) -> Approximation:
        op = node.op
        if isinstance(op, LinearOp):
            term_count = sum(operand.value.shape[-1] for operand in inputs)
            errors = (error + (term_count + 2) * 2.0**-52 * abs(difference) for difference, error in inputs)
            difference = op.apply_linear(model.params, np.float64, *(operand.value for operand in inputs))
            return Approximation(difference, op.apply_linear(model.params, abs, *errors))
        if not isinstance(op, Activation):
            return _propagate_nonlinear_difference(node, model.params, inputs, before, after)
        difference, error = inputs[0]
        first, second = before[node.inputs[0]].value, after[node.inputs[0]].value
        is_changed, change = ~(abs(difference) <= error), op.compute_value(second) - op.compute_value(first)
        if isinstance(op, Step):
            difference, error = change, 0 * error
        elif op == ACTIVATIONS["relu"]:
            difference = np.where((first > 0) & (second > 0), difference, change) * is_changed
        elif op != ACTIVATIONS["linear"]:
            # A saturated unit changes by less than float64 resolves, so its change is linearized.
            difference = np.where(change == 0, op.compute_derivative(first) * difference, change) * is_changed
        return Approximation(difference, error * (difference != 0))

    difference = after[FEATURES].value - before[FEATURES].value
    inputs = {FEATURES: Approximation(difference, 0 * difference)}
    differences = extract_layers(model.graph).interpret(propagate_difference, inputs)
    return {name: ~(abs(value) <= error) for name, (value, error) in differences.items()}


def _propagate_nonlinear_difference(
    node: Node,
    params: Params,
    inputs: tuple[Approximation, ...],
    before: dict[str, Approximation],
    after: dict[str, Approximation],
) -> Approximation:
    """Return the difference of a node that is neither linear nor an activation, from those of its inputs."""
    op, change = node.op, after[node.name].value - before[node.name].value
    first, second = ([values[name].value for name in node.inputs] for values in (before, after))
    differences, errors = zip(*inputs, strict=True)
    if isinstance(op, Multiply):
        terms = first[0] * differences[1], second[1] * differences[0]
        inherited_error = abs(first[0]) * errors[1] + abs(second[1]) * errors[0]
        return Approximation(
            terms[0] + terms[1], inherited_error + 2.0**-51 * (abs(terms[0]) + abs(terms[1]))
        )
    if isinstance(op, LayerNorm):
        is_changed = ~(abs(differences[0]) <= errors[0]).reshape(-1, len(params[op.scale]))
        is_changed = (is_changed.any(axis=1, keepdims=True) & (params[op.scale] != 0)).reshape(change.shape)
        return Approximation(np.where(change == 0, differences[0], change) * is_changed, 0 * change)

    def stack_candidates(operands: Sequence[FloatArray], fill: float = 0) -> FloatArray:
        """Return `[rows, units, candidates]`: the elements from which each unit selects one."""
        if not isinstance(op, MaxPool):
            return np.stack(operands, axis=-1)
        indices = op.window.get_indices(op.shape)
        return np.where(indices < 0, fill, operands[0][:, indices])

    select = np.argmin if isinstance(op, Minimum) else np.argmax
    index, second_index = (select(stack_candidates(x, -np.inf), axis=-1) for x in (first, second))
    difference, error = (
        np.take_along_axis(stack_candidates(x), index[..., None], -1)[..., 0] for x in (differences, errors)
    )
    is_same = index == second_index
    return Approximation(np.where(is_same, difference, change), np.where(is_same, error, 0))


def _apply_exact_op(op: Op, params: Params, inputs: tuple[Approximation, ...]) -> Approximation:
    """Apply an operator that only moves data to both the values and the errors."""
    return Approximation(*(op.apply(params, *arrays) for arrays in zip(*inputs, strict=True)))


def _bound_selection(op: Op, inputs: tuple[Approximation, ...]) -> Approximation:
    """Bound a minimum or a maximum at its operands' ends, so that one it never selects adds no error."""
    lower, value, upper = (
        op.apply({}, *(x.value + sign * x.error if sign else x.value for x in inputs)) for sign in (-1, 0, 1)
    )
    return Approximation(value, np.maximum(upper - value, value - lower))


def _bound_product(left: Approximation, right: Approximation) -> Approximation:
    input_error = abs(left.value) * right.error + (abs(right.value) + right.error) * left.error
    magnitude = abs(left.value * right.value) + input_error
    local_error = UNIT_ROUNDOFF * magnitude + SMALLEST_NORMAL * (magnitude != 0)
    return Approximation(left.value * right.value, input_error + local_error)


def _bound_layer_norm(op: LayerNorm, params: Params, argument: Approximation) -> Approximation:
    """Bound the centered values, then their norm by the triangle inequality, then their quotient."""
    scale, offset = params[op.scale], params[op.offset]
    x, error = (array.reshape(-1, len(scale)) for array in argument)
    gamma = compute_gamma((len(scale) + 4) * UNIT_ROUNDOFF)
    average = partial(np.mean, axis=-1, keepdims=True)
    centered = x - average(x)
    error = error + average(error) + gamma * average(abs(x) + error)
    error = error + UNIT_ROUNDOFF * (abs(centered) + error) + UNDERFLOW_ERROR
    std, std_error = np.sqrt(average(centered**2) + op.epsilon), np.sqrt(average(error**2))
    std_error = std_error + gamma * (std + std_error)
    min_std = np.maximum(std - std_error, np.sqrt(op.epsilon) * (1 - gamma))
    magnitude = abs(centered) / std
    error = (error + magnitude * std_error) / min_std
    local_error = (LIBRARY_ERROR + 3 * UNIT_ROUNDOFF) * ((magnitude + error) * abs(scale) + abs(offset))
    total_error = (error * abs(scale) + local_error).reshape(argument.value.shape)
    return Approximation(op.apply(params, argument.value), total_error)


def _bound_linear_op(
    op: LinearOp, params: Params, inputs: tuple[Approximation, ...], kind: ErrorKind
) -> Approximation:
    """Bound a sum of n terms by Higham's γ_n times the sum of their magnitudes, or by 0 if it is exact."""
    values, errors = zip(*inputs, strict=True)
    magnitudes, bias = [abs(value) + error for value, error in inputs], op.get_bias(params)
    bias = np.zeros(1) if bias is None else bias

    def sum_coefficients(transform: Transform) -> FloatArray:
        return np.asarray(op.apply_linear(params, transform, *(np.ones((1, x.shape[-1])) for x in values)))

    value, input_error = op.apply(params, *values), op.apply_linear(params, abs, *errors)
    product_magnitude = op.apply_linear(params, abs, *magnitudes)
    total_magnitude = product_magnitude + abs(bias)
    if kind == "worst_case":
        gamma = compute_gamma((sum_coefficients(_is_nonzero) + (bias != 0) + 1) * UNIT_ROUNDOFF)
        underflow_scale = 1 + sum_coefficients(abs) + np.hstack(magnitudes).sum(-1, keepdims=True)
        local_error = gamma * total_magnitude + UNDERFLOW_ERROR * underflow_scale
        return Approximation(value, input_error + local_error)
    product_count = op.apply_linear(params, _is_nonzero, *map(_is_nonzero, magnitudes))
    gamma = compute_gamma((product_count + (bias != 0)) * UNIT_ROUNDOFF)
    error = input_error + gamma * total_magnitude + SMALLEST_NORMAL * product_count
    # Multiples of one power of two add exactly in any order, while their total fits in the significand.
    input_bit = _find_lowest_bits(prepare_row_reduction(np.hstack(values))).min(-1, keepdims=True)
    product_bit = input_bit / sum_coefficients(lambda c: 1 / _find_lowest_bits(c))  # A lower bound.
    has_exact_products = (product_magnitude * UNIT_ROUNDOFF <= product_bit) & (product_bit >= SMALLEST_NORMAL)
    has_exact_sum = total_magnitude * UNIT_ROUNDOFF <= np.minimum(product_bit, _find_lowest_bits(bias))
    is_exact = ((has_exact_products & has_exact_sum) | (product_count == 0)) & (input_error == 0)
    if kind == "batch_size":
        # A single rounding gives the same result in any order, with or without fused multiply-add.
        rounds_once = (product_count == 1) & (has_exact_products | (bias == 0)) & (input_error == 0)
        value = np.where(rounds_once, value.astype(np.float32), value)
        # XLA flushes subnormal operands and results to 0, and NumPy does not.
        flush_error = op.apply_linear(params, _select_subnormal, *magnitudes) + _select_subnormal(bias)
        flush_error = flush_error + op.apply_linear(params, abs, *map(_select_subnormal, values))
        flush_error = flush_error + _select_subnormal(value)
        return Approximation(value, np.where(is_exact | rounds_once, 0, error) + flush_error)
    inexact_magnitude = op.apply_linear(params, _select_inexact, *magnitudes) + _select_inexact(bias)
    return Approximation(value, np.where(is_exact, 0, error) + UNIT_ROUNDOFF * inexact_magnitude)


def _bound_softmax(logits: Approximation) -> Approximation:
    """Bound each probability by moving its logit to one end of its interval, and the rest to the other."""
    shifted = logits.value - logits.value.max(-1, keepdims=True)
    error = np.minimum(logits.error + LIBRARY_ERROR * (1 + abs(shifted)), 300)
    exp_value, exp_lower, exp_upper = np.exp(shifted), np.exp(shifted - error), np.exp(shifted + error)
    value = exp_value / exp_value.sum(-1, keepdims=True)
    lower = exp_lower / (exp_lower + (exp_upper.sum(-1, keepdims=True) - exp_upper))
    upper = exp_upper / (exp_upper + (exp_lower.sum(-1, keepdims=True) - exp_lower))
    local_error = ((shifted.shape[-1] + 4) * UNIT_ROUNDOFF + 2 * LIBRARY_ERROR) * upper + SMALLEST_NORMAL
    return Approximation(value, np.maximum(upper - value, value - lower) + local_error)


def _compute_float32_sigmoid(argument: FloatArray) -> FloatArray:
    """Return `1 / (1 + exp(-argument))` in float32, with a correctly rounded `exp`."""
    return (1 / (1 + np.exp(-argument).astype(np.float32))).astype(float)


def _is_nonzero(values: Array) -> Array:
    return 1.0 * (values != 0)


def _select_subnormal(values: Array) -> Array:
    """Return the magnitude of each value that is subnormal in float32, and 0 for the others."""
    magnitudes = abs(values)
    return np.where(magnitudes < SMALLEST_NORMAL, magnitudes, 0)


def _find_lowest_bits(values: FloatArray) -> FloatArray:
    """Return the largest power of two that divides each value, which is infinite for zero."""
    magnitudes = np.abs(np.atleast_1d(values), dtype=np.float64)
    bits = magnitudes.view(np.int64)
    # Clearing the lowest set bit subtracts its value, unless the significand has only its implicit bit.
    cleared = bits - 1
    cleared &= bits
    cleared *= bits << 12 != 0
    lowest_bits = magnitudes - cleared.view(np.float64)
    lowest_bits[bits == 0] = np.inf
    return lowest_bits


def _select_inexact(weights: FloatArray) -> FloatArray:
    """Return the magnitude of each weight that may have been rounded to float32, and 0 for the others."""
    magnitudes = np.abs(weights, dtype=np.float64)
    is_small_integer = (np.rint(magnitudes) == magnitudes) & (magnitudes < 1 / UNIT_ROUNDOFF)
    # The shift removes the sign, the exponent and the leading bits, of which the first is implicit.
    has_few_bits = magnitudes.view(np.int64) << (12 + MAX_EXACT_BIT_COUNT - 1) == 0
    return magnitudes * ~(is_small_integer | has_few_bits)
