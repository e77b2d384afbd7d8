"""Every method is sound on random DAGs with skip connections, fan-out and each operator.

The oracle evaluates the original graph, before the verifier converts it to normal form.
"""

from functools import partial

import numpy as np
import pytest

from nnspec.ir.graph import GraphBuilder, Input, TensorType
from nnspec.ir.ops import encoding
from nnspec.ir.ops.linear import Add, Concat, Dense, Rescale, Slice
from nnspec.ir.ops.nonlinear import ACTIVATIONS, Maximum, Minimum
from nnspec.verification import budget
from nnspec.verification.bounds.backward import INPUT
from nnspec.verification.bounds.boxes import Boxes, InputDomain
from nnspec.verification.bounds.folding import InputCoordinates, fold_encoder
from nnspec.verification.bounds.hyperplanes import LinearSpecification
from nnspec.verification.bounds.jacobian import bound_derivatives
from nnspec.verification.bounds.network import BoundedNetwork
from nnspec.verification.bounds.rounding import FLOAT32_UNIT_ROUNDOFF
from nnspec.verification.bounds.self_composition import build_product_network
from nnspec.verification.bounds.signs import find_output_signs
from nnspec.verification.branching.portfolio import PortfolioSolver
from nnspec.verification.branching.slope_optimization import SlopeOptimizer
from nnspec.verification.budget import CostBudget
from nnspec.verification.constraints.formulas import TRUE
from nnspec.verification.constraints.query import VerificationQuery
from tests.verification.helpers import (
    assert_bounds_enclose,
    bound_boxes,
    evaluate_points,
    find_minimum,
    make_query,
    prove_by_neuron_splitting,
    sample_boxes,
    sample_weights,
    set_constants,
)
from tests.verification.oracles import assert_encloses

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

WIDTH = 3
SEEDS = range(12)
OPERATORS = ["dense", "dense", "activation", "activation", "add", "concat", "rescale", "minimum", "maximum"]
CONTINUOUS_ACTIVATIONS = [name for name in ACTIVATIONS if name not in ("step", "sign")]


def add_random_nodes(builder, rng, source, activations):
    """Append all `OPERATORS` in random order. Each reads the latest node, and may read any earlier one."""
    names, width = [source], builder.nodes[source].type.width
    for index, operator in enumerate(rng.permutation(OPERATORS)):
        name, operands = f"{operator}{index}", (names[-1], names[rng.integers(len(names))])
        match operator:
            case "dense":
                weights, bias = (
                    sample_weights(rng, width**-0.5, (width, width)),
                    sample_weights(rng, 0.5, width),
                )
                builder.add_layer(name, Dense, names[-1], weights=weights, bias=bias)
            case "rescale":
                scale, offset = sample_weights(rng, 1, (2, width))
                builder.add_layer(name, Rescale, names[-1], scale=scale, offset=offset)
            case "activation":
                builder.add_node(name, ACTIVATIONS[rng.choice(activations)], names[-1])
            case "concat":
                start = int(rng.integers(1, width))
                builder.add_node(
                    name, Slice(start, start + width), builder.add_node(f"{name}.wide", Concat(), *operands)
                )
            case _:
                op = {"add": Add(), "minimum": Minimum(), "maximum": Maximum()}[operator]
                builder.add_node(name, op, *operands[:: rng.choice([-1, 1])])
        names.append(name)
    return names[-1]


def evaluate_graph(graph, params, inputs, dtype=np.float64):
    def cast_floats(arrays):
        return {name: x.astype(dtype) if x.dtype.kind == "f" else x for name, x in arrays.items()}

    outputs = graph.evaluate(cast_floats(params), cast_floats(inputs))[graph.output.name]
    assert outputs.dtype == dtype
    return outputs.astype(float)


def make_dag_query(seed, activations=tuple(ACTIVATIONS), row_count=3):
    """Return an oracle `evaluate(points, dtype)` of a random DAG, and the result of `make_query` on it."""
    rng, builder = np.random.default_rng(seed), GraphBuilder()
    output = add_random_nodes(builder, rng, builder.add_node(INPUT, Input(TensorType(WIDTH))), activations)
    graph, params = builder.build_graph(output)
    network = BoundedNetwork.from_graph(graph, params, FLOAT32_UNIT_ROUNDOFF)

    def evaluate_outputs(points, dtype=np.float64):
        return evaluate_graph(graph, params, {INPUT: points}, dtype)

    return evaluate_outputs, *make_query(rng, network, row_count)


def make_output_query(network, domain):
    """Return a query whose rows are the outputs, and then their negations."""
    identity = np.eye(network.graph.output.type.width)
    logits = np.vstack([identity, -identity])
    rows = LinearSpecification(logits, np.zeros((len(logits), len(domain.lower))), np.zeros(len(logits)))
    return VerificationQuery(network, domain, rows, TRUE)


def assert_outputs_enclosed(network, domain, boxes, expected, max_width):
    """Assert that both the interval bounds and CROWN's bounds on each box enclose `expected`."""
    bounds = bound_boxes(make_output_query(network, domain), boxes)
    lower, negated_upper = np.hsplit(bounds.lower, 2)
    assert_encloses((lower, -negated_upper), expected, max_width)
    assert_encloses(bounds.layers[-1][:2], expected, max_width)


def assert_derivatives_bounded(query, evaluate_outputs, points, boxes, dimension):
    objectives = query.specification.logits
    minima = bound_derivatives(query.network, dimension, bound_boxes(query, boxes), objectives)
    before, after = points.copy(), points.copy()
    before[:, dimension], after[:, dimension] = boxes.lower[:, dimension], boxes.upper[:, dimension]
    differences = (evaluate_outputs(after) - evaluate_outputs(before)) @ objectives.T
    gaps = differences - minima * boxes.widths[:, [dimension]]
    assert not (gaps < -1e-9).any()
    assert np.mean(gaps <= 0.01 * boxes.widths[:, [dimension]]) > 0.3, "the bounds are too loose"


@pytest.mark.parametrize("seed", SEEDS)
def test_crown_bounds_enclose_the_graph(seed):
    evaluate_outputs, query, points, boxes = make_dag_query(seed)
    np.testing.assert_allclose(
        query.network.evaluate_points(points)[-1], evaluate_outputs(points), atol=1e-12
    )
    bounds = bound_boxes(query, boxes)
    assert_bounds_enclose(query, points, bounds)
    inner = boxes._replace(lower=(boxes.lower + points) / 2)
    parent_bounds = [layer[:2] for layer in bounds.layers[:-1]]
    assert_bounds_enclose(query, points, bound_boxes(query, inner, parent_bounds, sparse=True))


def test_compiled_crown_bounds_enclose_the_graph(monkeypatch):
    _, query, points, boxes = make_dag_query(0, ["relu"])
    parent_bounds = [(layer.lower - 1, layer.upper + 1) for layer in bound_boxes(query, boxes).layers[:-1]]
    monkeypatch.setattr(budget, "COMPILE_THRESHOLD", 0)
    assert_bounds_enclose(query, points, bound_boxes(query, boxes, parent_bounds))


@pytest.mark.parametrize("seed", SEEDS)
def test_bounds_at_a_point_enclose_float32_evaluation(seed):
    evaluate_outputs, query, points, _ = make_dag_query(seed, ["relu", "leaky_relu"])
    points = np.float32(points).astype(float)
    expected = evaluate_outputs(points, np.float32)
    assert_outputs_enclosed(query.network, query.domain, Boxes(points, points), expected, 1e-4)


@pytest.mark.parametrize("seed", SEEDS)
def test_sign_analysis_allows_the_sign_of_each_output(seed):
    evaluate_outputs, query, points, boxes = make_dag_query(seed)
    may_be_positive, may_be_negative = find_output_signs(query.network, bound_boxes(query, boxes))
    outputs = evaluate_outputs(points)
    assert may_be_positive[outputs > 0].all()
    assert may_be_negative[outputs < 0].all()


@pytest.mark.parametrize("seed", SEEDS)
def test_slope_optimization_keeps_every_violation(seed):
    _, query, points, boxes = make_dag_query(seed, row_count=2)
    for index in np.argsort(boxes.widths.prod(1))[-8:]:
        box, point = boxes.take([index]), points[index]
        tight_query = set_constants(query, -evaluate_points(query, point[None]).lower[0])
        optimizer = SlopeOptimizer(tight_query, CostBudget(np.inf))
        clipped = optimizer.clip_boxes(query.violation, bound_boxes(tight_query, box))
        assert ((clipped.lower <= point) & (point <= clipped.upper)).all()


@pytest.mark.parametrize("seed", SEEDS)
def test_derivative_bounds_lie_below_finite_differences(seed):
    evaluate_outputs, query, points, boxes = make_dag_query(seed)
    assert_derivatives_bounded(query, evaluate_outputs, points, boxes, seed % WIDTH)


@pytest.mark.parametrize("seed", SEEDS)
def test_product_network_encloses_both_copies(seed):
    evaluate_outputs, query, _, _ = make_dag_query(seed, ["relu", "leaky_relu"])
    dimension_maps = [np.array([0, 1, 2]), np.array([0, 3, 2])]
    network = build_product_network([query.network] * len(dimension_maps), dimension_maps, WIDTH + 1)
    query, points, boxes = make_query(np.random.default_rng(seed), network)
    assert_bounds_enclose(query, points, bound_boxes(query, boxes))
    points = np.float32(points).astype(float)
    expected = np.hstack(
        [evaluate_outputs(points[:, dimensions], np.float32) for dimensions in dimension_maps]
    )
    assert_outputs_enclosed(network, query.domain, Boxes(points, points), expected, 1e-4)


@pytest.mark.parametrize("seed", SEEDS[:6])
def test_input_splitting_proves_only_a_positive_margin(seed):
    _, query, _, _ = make_dag_query(seed, CONTINUOUS_ACTIVATIONS, row_count=1)
    minimum = find_minimum(query, seed)
    for margin, limit in ((0.01, 5e9), (-1e-6, 5e8)):
        shifted = set_constants(query, margin - minimum)
        solver = PortfolioSolver(shifted, query.domain.root_box, lambda point: False, CostBudget(limit))
        assert (solver.solve_query() == "proved") == (margin > 0)


@pytest.mark.parametrize("seed", SEEDS[:6])
def test_neuron_splitting_proves_only_a_positive_margin(seed):
    _, query, _, _ = make_dag_query(seed, ["relu", "leaky_relu"], row_count=1)
    minimum = find_minimum(query, seed)
    for margin in (0.01, -1e-6):
        shifted = set_constants(query, margin - minimum)
        assert prove_by_neuron_splitting(shifted, query.domain.root_box, 8e9) == (margin > 0)


ENCODER_DOMAIN = InputDomain(
    missing_sentinel=np.array([1.0, -3, 0]),
    lower=np.array([1.0, -2, 0]),
    upper=np.array([3.0, 2, 2]),
    is_integer=np.array([False, False, True]),
)
"""A scaled number whose range excludes 0, a binned number that may be missing, and one of three classes."""


def decode_points(points):
    is_missing = (points < ENCODER_DOMAIN.lower) & ENCODER_DOMAIN.allows_missing
    return {"numbers": np.where(is_missing, np.nan, points)[:, :2], "codes": points[:, 2:].astype(np.intp)}


def make_folded_network(seed, has_branch=True):
    """Return an oracle and the folded network of an encoder, a random DAG, and a skip from the features."""
    rng, builder = np.random.default_rng(seed), GraphBuilder()
    add_layer, floats, integers = builder.add_layer, np.float32, np.int32
    numbers = builder.add_node("numbers", Input(TensorType(2)))
    codes = builder.add_node("codes", Input(TensorType(1, "code")))
    imputed = add_layer("imputed", encoding.Impute, numbers, fill=floats([1.7, 0.3]))
    bins = {"columns": integers([1, 1]), "starts": floats([-1, 0]), "slopes": floats([1, 2])}
    classes = {"codes": integers([0, 1, 2]), "unknown_codes": integers([-1] * 3), "priors": floats([0.3] * 3)}
    blocks = [
        add_layer("scaled", encoding.Standardize, imputed, shift=floats([1.7, 0.3]), gain=floats([1.3, 0.7])),
        add_layer("bins", encoding.PiecewiseLinear, imputed, **bins),
        add_layer("missing", encoding.MissingIndicator, numbers, columns=integers([1])),
        add_layer("one_hot", encoding.OneHot, codes, columns=integers([0] * 3), **classes),
    ]
    features = builder.add_node("features", Concat(), *blocks)
    branch = add_random_nodes(builder, rng, features, ["relu", "leaky_relu"])
    operands = (branch, features) if has_branch else (features,)
    graph, params = builder.build_graph(builder.add_node("skip", Add(), *operands))
    coordinates = InputCoordinates(ENCODER_DOMAIN, np.zeros(3), np.ones(3), np.zeros(3), decode_points)

    def evaluate_outputs(points, dtype=np.float64):
        return evaluate_graph(graph, params, decode_points(points), dtype)

    points = ENCODER_DOMAIN.project_points(
        rng.uniform(ENCODER_DOMAIN.missing_sentinel, ENCODER_DOMAIN.upper, (400, 3))
    )
    return evaluate_outputs, fold_encoder(graph, params, features, coordinates), points


@pytest.mark.parametrize("seed", SEEDS)
def test_folded_encoder_with_a_skip_connection_is_enclosed(seed):
    evaluate_outputs, network, points = make_folded_network(seed)
    boxes = sample_boxes(np.random.default_rng(seed), points, ENCODER_DOMAIN)
    assert_enclosed = partial(assert_outputs_enclosed, network, ENCODER_DOMAIN)
    for dtype in (np.float64, np.float32):
        assert_enclosed(Boxes(points, points), evaluate_outputs(points, dtype), 1e-3)
        assert_enclosed(boxes, evaluate_outputs(points, dtype), 1e3)


def test_rewriting_a_first_layer_keeps_weights_that_a_later_layer_shares():
    rng, builder = np.random.default_rng(0), GraphBuilder()
    numbers = builder.add_node("numbers", Input(TensorType(2)))
    shift, gain = np.float32([[0.5, -1], [2, 3]])
    scaled = builder.add_layer("scaled", encoding.Standardize, numbers, shift=shift, gain=gain)
    features = builder.add_node("features", Concat(), scaled)
    first = builder.add_layer(
        "first", Dense, features, weights=rng.normal(size=(2, 2)), bias=rng.normal(size=2)
    )
    hidden = builder.add_node("hidden", ACTIVATIONS["tanh"], first)
    graph, params = builder.build_graph(builder.add_node("tied", builder.nodes[first].op, hidden))
    domain, points = InputDomain.from_bounds(-np.ones(2), np.ones(2)), rng.uniform(-1, 1, (20, 2))
    coordinates = InputCoordinates(domain, np.zeros(2), np.ones(2), np.zeros(2), lambda x: {numbers: x})
    folded = fold_encoder(graph, params, features, coordinates)
    np.testing.assert_allclose(
        folded.evaluate_points(points)[-1], evaluate_graph(graph, params, {numbers: points})
    )

    builder = GraphBuilder(params)
    builder.copy_node(graph[first], builder.add_node(INPUT, Input(TensorType(2))))
    builder.copy_node(graph["tied"], builder.copy_node(graph[hidden], first))
    network = BoundedNetwork.from_graph(*builder.build_graph("tied"), FLOAT32_UNIT_ROUNDOFF)
    swapped = build_product_network([network], [np.array([1, 0])], 2)
    np.testing.assert_allclose(
        swapped.evaluate_points(points)[-1], network.evaluate_points(points[:, ::-1])[-1]
    )


def test_features_read_by_a_skip_connection_keep_their_rounding_error():
    evaluate_outputs, network, points = make_folded_network(0, has_branch=False)
    expected = evaluate_outputs(points, np.float32)
    assert_outputs_enclosed(network, ENCODER_DOMAIN, Boxes(points, points), expected, 1e-5)


@pytest.mark.parametrize("seed", SEEDS)
def test_derivative_bounds_of_a_folded_encoder_lie_below_finite_differences(seed):
    evaluate_outputs, network, points = make_folded_network(seed)
    boxes = sample_boxes(np.random.default_rng(seed), points, ENCODER_DOMAIN)
    query = make_output_query(network, ENCODER_DOMAIN)
    assert_derivatives_bounded(query, evaluate_outputs, points, boxes, seed % 2)
