"""The forward error bound, compared with float32 results and with exact arithmetic."""

from fractions import Fraction
from itertools import accumulate, pairwise, product

import jax
import numpy as np
import pytest

from nnspec.claims.core.evaluation import BatchEvaluator
from nnspec.claims.core.rounding import Approximation, bound_activation, find_changed_units, propagate_errors
from nnspec.compiler.features import FEATURES
from nnspec.compiler.inference import InferenceModel
from nnspec.compiler.lowering import LOGITS
from nnspec.ir.graph import GraphBuilder, Input, TensorType
from nnspec.ir.ops.encoding import EncodingOp, TextPooling
from nnspec.ir.ops.linear import Slice
from nnspec.ir.ops.nonlinear import ACTIVATIONS, Activation, Softmax, Step
from nnspec.ir.ops.sparse import SparseDense
from nnspec.ir.ops.training import TrainingOp
from nnspec.model import forward
from nnspec.model.forward import BLOCK_SIZES
from tests.claims.nets import build_single_property
from tests.ir.catalogue import CASES, PARAMS, ROW_COUNT

CONTINUOUS_ACTIVATIONS = [name for name, op in ACTIVATIONS.items() if not isinstance(op, Step)]
ELEMENTWISE_ACTIVATIONS = [name for name in CONTINUOUS_ACTIVATIONS if name not in ("linear", "softmax")]
LAYER_CASES = [
    name
    for name, case in CASES.items()
    if not isinstance(case.op, EncodingOp | TextPooling | TrainingOp | Activation | Softmax | SparseDense)
]


@pytest.mark.parametrize("kind", ["tolerance", "worst_case", "batch_size"])
@pytest.mark.parametrize("name", ELEMENTWISE_ACTIVATIONS)
def test_activation_bound_covers_float32_results(name, kind):
    magnitudes = np.concatenate([np.geomspace(1e-30, 1e30, 4001), np.linspace(0, 110, 20_001)])
    arguments = np.concatenate([magnitudes, -magnitudes]).astype(np.float32)[:, None]
    op = ACTIVATIONS[name]
    actual = np.asarray(jax.jit(op.apply)({}, arguments), float)
    with np.errstate(all="ignore"):
        value, error = bound_activation(op, Approximation(arguments.astype(float), 0.0 * actual), kind)
    assert arguments[~(abs(actual - value) <= error)].tolist() == []
    assert (error <= 1e-4 * (1 + abs(value))).all()


@pytest.mark.parametrize("activation", ELEMENTWISE_ACTIVATIONS)
def test_error_bound_covers_every_batch_size_and_backend(activation, monkeypatch):
    rng = np.random.default_rng(0)
    spec = {
        "inputs": {"x": {"type": "vector", "size": 20, "range": [-3, 3]}},
        "hidden": [
            {"activation": activation, "weights": rng.normal(0, 0.3, (9, 20)), "bias": rng.normal(size=9)}
        ],
        "outputs": {"y": {"type": "binary", "weights": rng.normal(0, 0.3, 9)}},
    }
    prop = build_single_property(spec, ignores={"output": "p(y)", "input": "x"})
    points = prop.domain.space.quantize_points(rng.uniform(-3, 3, (BLOCK_SIZES[-1], 20)))
    evaluator = BatchEvaluator(prop.model, prop.domain, points)
    expected, bound = evaluator.evaluate_node(prop.output), evaluator.bound_errors("batch_size")(prop.output)
    for max_numpy_cost, size in product((0, np.inf), BLOCK_SIZES):
        monkeypatch.setattr(forward, "MAX_NUMPY_COST", max_numpy_cost)
        padded = BatchEvaluator(prop.model, prop.domain, np.resize(points, (size, 20)))
        assert (abs(padded.evaluate_node(prop.output)[: len(points)] - expected) <= bound).all()
    assert 0 < bound.max() < 1e-4


def test_tolerance_covers_distance_from_exact_arithmetic():
    rng = np.random.default_rng(0)
    weights = np.round(rng.normal(size=6) * 10.0 ** rng.integers(-3, 4, 6), 5).tolist()
    inputs = {"x": {"type": "vector", "size": 6, "range": [-50, 50]}}
    spec = {"inputs": inputs, "outputs": {"y": {"type": "number", "weights": weights}}}
    prop = build_single_property(spec, ignores={"output": "y", "input": "x"})
    points = rng.uniform(-50, 50, (200, 6))
    evaluator = BatchEvaluator(prop.model, prop.domain, points)
    expected = [
        float(sum(Fraction(w) * Fraction(x) for w, x in zip(weights, row, strict=True))) for row in points
    ]
    errors = abs(evaluator.evaluate_node(prop.output)[:, 0] - expected)
    assert 0.05 < (errors / evaluator.bound_errors("tolerance")(prop.output)[:, 0]).max() <= 1


def build_case_graph(case):
    """Return the graph from `FEATURES` to `LOGITS` that applies the operator to slices of its input."""
    builder, widths = GraphBuilder(PARAMS), [operand.shape[1] for operand in case.inputs]
    builder.add_node(FEATURES, Input(TensorType(sum(widths))))
    edges = enumerate(pairwise(accumulate(widths, initial=0)))
    operands = [builder.add_node(f"x{index}", Slice(*edge), FEATURES) for index, edge in edges]
    return builder.build_graph(builder.add_node(LOGITS, case.op, *operands))


@pytest.mark.parametrize("kind", ["tolerance", "worst_case", "batch_size"])
@pytest.mark.parametrize("name", LAYER_CASES)
def test_operator_bound_covers_float32_results_of_perturbed_inputs(name, kind):
    (graph, params), rng = build_case_graph(CASES[name]), np.random.default_rng(0)
    x = np.hstack(CASES[name].inputs) * np.float32(10 ** rng.uniform(-3, 3, (ROW_COUNT, 1)))
    is_perturbed = np.arange(ROW_COUNT)[:, None] % 2
    perturbed = np.float32(x * (1 + is_perturbed * rng.uniform(-1e-6, 1e-6, x.shape)))
    features = Approximation(x.astype(float), abs(perturbed - x).astype(float))
    with np.errstate(all="ignore"):
        value, error = propagate_errors(graph, params, features, kind)[LOGITS]
    actual = graph.evaluate(params, {FEATURES: perturbed})[LOGITS]
    assert (abs(actual - value) <= error).all()
    assert (error.max(axis=1) <= 1e-4 * (1 + abs(value).max(axis=1))).all()


@pytest.mark.parametrize("name", LAYER_CASES)
def test_changed_units_are_those_that_differ_in_the_oracle(name):
    case, (graph, params) = CASES[name], build_case_graph(CASES[name])
    before = [operand.astype(float) for operand in case.inputs]
    after = [before[0] + np.eye(before[0].shape[1])[2], *before[1:]]
    features = (Approximation(np.hstack(operands), 0 * np.hstack(operands)) for operands in (before, after))
    with np.errstate(all="ignore"):
        layers = [propagate_errors(graph, params, x, "tolerance") for x in features]
    actual = find_changed_units(InferenceModel(graph, params, {}), *layers)[LOGITS]
    np.testing.assert_array_equal(actual, case.oracle(*before) != case.oracle(*after))
