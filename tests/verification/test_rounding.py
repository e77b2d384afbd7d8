"""Bounds on layers cover float32 evaluation, and the verifier's own float64 arithmetic.

Each case isolates one source of error. Its other operations are exact, such as a lone weight of 1, so that no
other allowance can stand in for the one under test.
"""

from decimal import Decimal, localcontext
from fractions import Fraction
from itertools import pairwise

import numpy as np
import pytest

from nnspec.ir.graph import GraphBuilder, Input, TensorType
from nnspec.ir.ops.linear import Add, Rescale, Slice
from nnspec.ir.ops.nonlinear import ACTIVATIONS
from nnspec.verification.bounds import crown
from nnspec.verification.bounds.backward import INPUT
from nnspec.verification.bounds.boxes import Boxes, InputDomain
from nnspec.verification.bounds.hyperplanes import BoxBounds, LinearSpecification
from nnspec.verification.bounds.jacobian import bound_derivatives
from nnspec.verification.bounds.network import BoundedNetwork
from nnspec.verification.bounds.relaxations import get_relaxation
from nnspec.verification.branching.slope_optimization import SlopeOptimizer
from nnspec.verification.budget import CostBudget
from nnspec.verification.constraints.formulas import RowConstraint, build_conjunction
from nnspec.verification.constraints.query import VerificationQuery
from tests.verification.helpers import bound_boxes, build_chain, prove_by_neuron_splitting
from tests.verification.oracles import (
    FLOAT32_ROUNDOFF,
    FLOAT64_ROUNDOFF,
    assert_encloses,
    round_down,
    run_exact,
    run_float32,
    to_fractions,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
for_all_methods = pytest.mark.parametrize("method", ["crown", "optimized_slopes", "neuron_splitting"])


def build_neuron(weights=(1.0,), bias=0.0, activation="linear"):
    return np.float32(weights)[:, None], np.float32([bias]), activation


def sample_float32(lower, upper, shape=(500, 1)):
    return np.float32(np.random.default_rng(0).uniform(lower, upper, shape)).astype(float)


def build_query(network, output_weights, input_weights=0.0, constant=0.0):
    shape = len(output_weights), len(network.origin)
    rows = LinearSpecification(
        np.array(output_weights, float),
        np.full(shape, input_weights, float),
        np.full(shape[0], constant, float),
    )
    domain = InputDomain.from_bounds(np.full(shape[1], -np.inf), np.full(shape[1], np.inf))
    return VerificationQuery(network, domain, rows, RowConstraint(0))


def assert_network_enclosed(network, points, expected, max_width):
    """`expected` has each activation's argument and then the outputs, which CROWN must enclose as well."""
    identity = np.eye(network.graph.output.type.width)
    bounds = bound_boxes(build_query(network, np.vstack([identity, -identity])), Boxes(points, points))
    for layer, values in zip(bounds.layers, expected, strict=True):
        assert_encloses(layer[:2], values, max_width)
    lower, negated_upper = np.hsplit(bounds.lower, 2)
    assert_encloses((lower, -negated_upper), expected[-1], max_width)


def assert_layers_enclosed(layers, points, unit_roundoff, expected, max_width):
    assert_network_enclosed(build_chain(layers, unit_roundoff), points, expected, max_width)


def proves_positive(method, layers, point, unit_roundoff, output_weights, input_weights=0.0, constant=0.0):
    """Return whether `method` proves `output_weights @ outputs + input_weights @ point + constant > 0`."""
    query = build_query(build_chain(layers, unit_roundoff), [output_weights], input_weights, constant)
    box = Boxes(point[None], point[None])
    if method == "neuron_splitting":
        return prove_by_neuron_splitting(query, box, 3e9)
    if method == "optimized_slopes":
        optimizer = SlopeOptimizer(query, CostBudget(np.inf))
        return not optimizer.clip_boxes(query.violation, bound_boxes(query, box)).is_nonempty[0]
    return not query.violation.clip_boxes(bound_boxes(query, box), box).is_nonempty[0]


def bound_derivative(layers, point, output_weights):
    """Return a lower bound on the derivative of `output_weights @ outputs` by the first input, at `point`."""
    query = build_query(build_chain(layers, 0.0), [output_weights])
    bounds = bound_boxes(query, Boxes(point[None], point[None]))
    return bound_derivatives(query.network, 0, bounds, query.specification.logits)[0, 0]


def bound_activation(activation, points):
    """Return bounds on the exact value of an activation at exact `points`."""
    parameters, relaxation = (
        build_chain([build_neuron()], 0.0).parameters,
        get_relaxation(ACTIVATIONS[activation]),
    )
    return crown.bound_activation(parameters, relaxation, crown.NodeBounds(points, points))[:2]


def clip_interval(minima, slopes, outer, inner):
    """Return `(lower, upper)`: the subset of the interval `inner` on which no line is positive.

    Line `i` has `slopes[i]`, and its minimum over the interval `outer` is `minima[i]`.
    """
    outer, inner = (Boxes(*np.reshape(interval, (2, 1, 1)).astype(float)) for interval in (outer, inner))
    slopes = np.reshape(slopes, (1, -1, 1)).astype(float)
    bounds = BoxBounds(outer, np.array([minima], float), slopes, 0 * slopes, [])
    clipped = build_conjunction(map(RowConstraint, range(len(minima)))).clip_boxes(bounds, inner)
    return clipped.lower.item(), clipped.upper.item()


FLOAT32_CASES = {
    "product": [build_neuron([1.01])],
    "bias": [build_neuron(bias=0.3)],
    "product_before_relu": [build_neuron([1.01], activation="relu"), build_neuron()],
    "product_in_unstable_neuron": [build_neuron(), build_neuron([1.01], activation="tanh"), build_neuron()],
}


@pytest.mark.parametrize("case", FLOAT32_CASES)
def test_float32_operations_are_enclosed(case):
    layers, points = FLOAT32_CASES[case], sample_float32(0.5, 2)
    assert_layers_enclosed(layers, points, FLOAT32_ROUNDOFF, run_float32(layers, points), 1e-5)


def test_float32_sum_dominated_by_its_bias_is_enclosed():
    layers, points = [build_neuron(bias=1000.0)], sample_float32(0.5, 2)
    assert_layers_enclosed(layers, points, FLOAT32_ROUNDOFF, run_float32(layers, points), 1e-3)


@pytest.mark.parametrize("first_op", ["add", "rescale"])
def test_rounding_error_is_forwarded_between_linear_nodes(first_op):
    """Only the first node rounds. A slice and a multiplication by -1024, both exact, follow it."""
    builder, points, scale = GraphBuilder(), sample_float32(0.5, 2, (500, 2)), np.float32([1.01, 1.01])
    builder.add_node(INPUT, Input(TensorType(2)))
    if first_op == "add":
        operands = [builder.add_node(f"input{index}", Slice(index, index + 1), INPUT) for index in range(2)]
        source, values = builder.add_node("sum", Add(), *operands), np.float32(points).sum(1, keepdims=True)
    else:
        source = builder.add_layer("product", Rescale, INPUT, scale=scale.astype(float), offset=np.zeros(2))
        values = np.float32(points[:, :1]) * scale[0]
    source = builder.add_node("slice", Slice(0, 1), source)
    output = builder.add_layer("output", Rescale, source, scale=np.array([-1024.0]), offset=np.zeros(1))
    network = BoundedNetwork.from_graph(*builder.build_graph(output), FLOAT32_ROUNDOFF)
    assert_network_enclosed(network, points, [-1024 * values.astype(float)], 1e-3)


@pytest.mark.parametrize("term_count", [2, 3, 100])
def test_float32_sum_that_loses_every_small_term_is_enclosed(term_count):
    layers = [build_neuron(np.ones(term_count))]
    points = np.array([[1.0] + [FLOAT32_ROUNDOFF] * (term_count - 1)])
    expected = run_float32(layers, points)
    assert expected[0].item() == 1
    assert_layers_enclosed(layers, points, FLOAT32_ROUNDOFF, expected, 3 * term_count * FLOAT32_ROUNDOFF)


@pytest.mark.parametrize(("x", "weight"), [(1e-39, 1e29), (1e29, 1e-39), (1e-20, 1e-20)])
def test_subnormal_input_weight_or_product_may_be_flushed_to_zero(x, weight):
    layers, points = [build_neuron([weight])], np.array([[x]])
    assert_layers_enclosed(layers, points, FLOAT32_ROUNDOFF, [np.zeros((1, 1))], 1)


def test_relative_errors_compound():
    """In the standard model of rounding, each of 31 additions may scale the first term by 1 + roundoff."""
    roundoff, points = 2.0**-8, np.eye(32)[:1]
    expected = [np.array([[(1 + Fraction(roundoff)) ** 31]])]
    assert_layers_enclosed([build_neuron(np.ones(32))], points, roundoff, expected, 1)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_float32_activations_are_enclosed(activation):
    layers = [build_neuron(activation=activation), build_neuron()]
    points = sample_float32(-20, 20, (4000, 1))
    assert_layers_enclosed(layers, points, FLOAT32_ROUNDOFF, run_float32(layers, points), 1e-4)


@pytest.mark.parametrize("sizes", [(1, 1), (5, 3), (4, 6, 2), (3, 5, 5, 5, 2)])
def test_exact_outputs_are_enclosed(sizes):
    rng = np.random.default_rng(0)
    layers = [(rng.normal(size=shape), rng.normal(size=shape[1]), "relu") for shape in pairwise(sizes)]
    layers[-1] = (*layers[-1][:2], "linear")
    points = rng.normal(size=(40, sizes[0]))
    assert_layers_enclosed(layers, points, 0.0, run_exact(layers, points), 1e-9)


def test_long_float64_sum_is_enclosed():
    """A dot product has up to 64 accumulators. Each starts at 1 here, and loses every next_matrix term."""
    points = np.full((2, 2**14), FLOAT64_ROUNDOFF)
    points[:, :64] = 1
    layers = [build_neuron(np.ones(points.shape[1]))]
    assert_layers_enclosed(layers, points, 0.0, run_exact(layers, points), 1e-8)


@pytest.mark.parametrize(
    ("activation", "function"),
    [
        ("sigmoid", lambda z: 1 / (1 + (-z).exp())),
        ("tanh", lambda z: 1 - 2 / (1 + (2 * z).exp())),
        ("softplus", lambda z: (1 + z.exp()).ln()),
        ("silu", lambda z: z / (1 + (-z).exp())),
        ("elu", lambda z: z if z > 0 else z.exp() - 1),
    ],
)
def test_exact_activations_are_enclosed(activation, function):
    points = np.linspace(-40, 40, 101)
    with localcontext(prec=60):
        expected = np.array([Fraction(function(Decimal(point))) for point in points])
    assert_encloses(bound_activation(activation, points), expected, 1e-12)


@for_all_methods
def test_no_method_excludes_a_float32_output(method):
    layers = [build_neuron(activation="relu"), build_neuron([1.01])]
    points = sample_float32(0.5, 2, (4, 1))
    for point, output in zip(points, run_float32(layers, points)[-1][:, 0], strict=True):
        for sign in (1, -1):
            query = method, layers, point, FLOAT32_ROUNDOFF, [sign]
            assert not proves_positive(*query, constant=-sign * output)
            assert proves_positive(*query, constant=-sign * output + 1e-6)


@for_all_methods
def test_no_method_excludes_an_exact_linear_function_of_the_inputs(method):
    rng = np.random.default_rng(0)
    layers = [build_neuron(np.zeros(8), activation="relu"), build_neuron()]
    for point, weights in rng.normal(size=(20, 2, 8)):
        constant = round_down(-(to_fractions(point) @ to_fractions(weights)))
        query = method, layers, point, 0.0, [0.0], weights
        assert not proves_positive(*query, constant)
        assert proves_positive(*query, constant + 1e-10)


@for_all_methods
@pytest.mark.parametrize("depth", [0, 1])
def test_no_method_decides_a_step_whose_sign_float32_flips(method, depth):
    """The exact sum is 0.5. Float32 loses the 1 and gives -0.5, so the step does not fire."""
    identity = np.eye(3), np.zeros(3), "relu"
    layers = [*[identity] * depth, build_neuron([1, 1, -1], -0.5, "step"), build_neuron()]
    point = np.array([2.0**24, 1, 2.0**24])
    assert run_float32(layers, point[None])[-1].item() == 0
    assert not proves_positive(method, layers, point, FLOAT32_ROUNDOFF, [1], constant=-0.01)
    assert proves_positive(method, layers, point, 0.0, [1], constant=-0.01)


@pytest.mark.parametrize(
    ("outer", "inner", "distance"),
    [((0, 1), (0, 1), 0.5), ((1000, 1001), (1000, 1001), 1e-6), ((-1000, 1), (0, 1), 1000.000001)],
    ids=["division", "distant_interval", "cancellation"],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_domain_clipping_keeps_the_exact_root(outer, inner, distance, sign):
    """The line's root is about `distance` from the start of `outer`. A `sign` of -1 mirrors the case."""
    for slope in np.random.default_rng(0).uniform(0.1, 3, 30):
        minimum = -slope * distance * (1 + 1e-12 * slope)
        root = outer[0] - Fraction(minimum) / Fraction(slope)
        intervals = (sorted(sign * end for end in interval) for interval in (outer, inner))
        lower, upper = clip_interval([minimum], [sign * slope], *intervals)
        assert root <= (upper if sign > 0 else -lower) <= root + 1e-9


def test_combining_constraints_keeps_their_only_common_point():
    for left_slope, right_slope, root in np.random.default_rng(0).integers(1, 100, (100, 3)).tolist():
        minima = [-left_slope * root, -right_slope * (100 - root)]
        lower, upper = clip_interval(minima, [left_slope, -right_slope], (0, 100), (0, 100))
        assert root - 1e-9 <= lower <= root <= upper <= root + 1e-9


@pytest.mark.parametrize("depth", range(4))
@pytest.mark.parametrize("cancelling_layer", [None, 0, -1])
@pytest.mark.parametrize("output_count", [1, 3])
def test_exact_derivatives_are_bounded(depth, cancelling_layer, output_count):
    """Every ReLU is active. In `cancelling_layer` the terms of the derivative sum to about 0."""
    rng = np.random.default_rng(0)
    for _ in range(20):
        matrices = [rng.normal(size=(3 if index else 1, 3)) for index in range(depth + 1)]
        output_weights = rng.normal(size=3) * (np.arange(3) >= 3 - output_count)
        if cancelling_layer is not None:
            matrix, gradient = matrices[cancelling_layer], output_weights
            for next_matrix in reversed(matrices[cancelling_layer:][1:]):
                gradient = next_matrix @ gradient
            matrix[:, -1] = -(matrix[:, :-1] @ gradient[:-1]) / gradient[-1]
        biases = [np.full(3, 1e6**index) for index in range(1, depth + 2)]
        layers = list(zip(matrices, biases, ["relu"] * depth + ["linear"], strict=True))
        start, end = run_exact(layers, [[0], [1]])[-1] @ to_fractions(output_weights)
        assert end - start - 1e-6 <= bound_derivative(layers, np.zeros(1), output_weights) <= end - start
