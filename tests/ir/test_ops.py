"""Each operator against its oracle, onnxruntime and sampled bounds."""

import inspect
import pkgutil
from itertools import accumulate, pairwise

import jax
import numpy as np
import onnx
import onnxruntime
import pytest

from nnspec.interop.onnx.builder import OnnxBuilder
from nnspec.interop.onnx.mapping import export_op
from nnspec.ir import ops
from nnspec.ir.graph import GraphBuilder, Input, Op, TensorType
from nnspec.ir.ops.encoding import ColumnOp, EncodingOp
from nnspec.ir.ops.linear import LinearOp, Slice, keep_coefficients
from nnspec.ir.ops.nonlinear import ACTIVATIONS, OUTPUT_ACTIVATIONS, Softmax, Step
from nnspec.ir.ops.sparse import SparseDense
from nnspec.ir.passes import convert_to_inference
from nnspec.verification.bounds.backward import INPUT
from nnspec.verification.bounds.boxes import Boxes
from nnspec.verification.bounds.crown import compute_crown_bounds
from nnspec.verification.bounds.intervals import Interval, propagate_intervals
from nnspec.verification.bounds.network import BoundedNetwork
from nnspec.verification.bounds.signs import propagate_differences
from tests.ir.catalogue import CASES, PARAMS, Tokens

FLOAT64_PARAMS = {
    name: array.astype(float) if array.dtype.kind == "f" else array for name, array in PARAMS.items()
}
SAMPLE_COUNT = 20


def parametrize_cases(predicate=lambda case: True):
    selected = {name: case for name, case in CASES.items() if predicate(case)}
    return pytest.mark.parametrize("case", selected.values(), ids=selected)


def is_float(operand):
    return isinstance(operand, np.ndarray) and operand.dtype.kind == "f"


def reads_text(case):
    return any(isinstance(operand, Tokens) for operand in case.inputs)


def get_type(operand):
    if isinstance(operand, Tokens):
        return TensorType(1, "tokens")
    return TensorType(operand.shape[1], "float" if is_float(operand) else "code")


def to_float64(operands):
    return [operand.astype(float) if is_float(operand) else operand for operand in operands]


def build_inference_graph(case):
    builder = GraphBuilder(PARAMS)
    names = [
        builder.add_node(f"x{index}", Input(get_type(operand))) for index, operand in enumerate(case.inputs)
    ]
    return *convert_to_inference(*builder.build_graph(builder.add_node("result", case.op, *names))), names


def sample_boxes(case, rng, max_radius=3):
    """Return a box of random width around each row, and points in those boxes. Only floats move."""
    boxes = [
        Interval(*(operand + side * rng.random(operand.shape) ** 3 * max_radius for side in (-1, 1)))
        if is_float(operand)
        else Interval(operand, operand)
        for operand in case.inputs
    ]

    def sample_operand(box):
        if not is_float(box.lower):
            return box.lower
        return box.lower + np.clip(rng.uniform(-0.3, 1.3, box.lower.shape), 0, 1) * (box.upper - box.lower)

    return boxes, [list(map(sample_operand, boxes)) for _ in range(SAMPLE_COUNT)]


def test_every_operator_and_activation_has_a_case():
    modules = [
        pkgutil.resolve_name(module.name) for module in pkgutil.iter_modules(ops.__path__, "nnspec.ir.ops.")
    ]
    classes = {value for module in modules for value in vars(module).values() if inspect.isclass(value)}
    concrete = {cls for cls in classes if issubclass(cls, Op) and not inspect.isabstract(cls)}
    assert concrete == {type(case.op) for case in CASES.values()}
    assert OUTPUT_ACTIVATIONS.keys() <= CASES.keys()


@parametrize_cases()
def test_numpy_and_jax_match_the_oracle(case):
    expected = case.oracle(*to_float64(case.inputs))
    with jax.numpy_rank_promotion("raise"):
        results = case.op.apply(PARAMS, *case.inputs), jax.jit(case.op.apply)(PARAMS, *case.inputs)
    assert isinstance(results[0], np.ndarray)
    for actual in results:
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=2e-6)
        assert actual.dtype == np.float32
    assert case.op.infer_type(PARAMS, *map(get_type, case.inputs)) == TensorType(expected.shape[1])


@parametrize_cases(lambda case: not reads_text(case) and not isinstance(case.op, SparseDense))
def test_onnxruntime_matches_the_oracle(case):
    """Only the verifier builds a `SparseDense`, so none is exported."""
    graph, params, names = build_inference_graph(case)
    feed = {
        name: operand if is_float(operand) else np.int64(operand)
        for name, operand in zip(names, case.inputs, strict=True)
    }
    builder = OnnxBuilder()
    inputs = {
        name: builder.add_input(name, operand.dtype, operand.shape[1]) for name, operand in feed.items()
    }
    tensors = graph.interpret(lambda node, *operands: export_op(builder, node.op, params, *operands), inputs)
    builder.add_output("y", tensors[graph.output.name], np.float32)
    model = builder.build_model("case", "")
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None))
    (actual,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    np.testing.assert_allclose(actual, case.oracle(*to_float64(case.inputs)), rtol=1e-5, atol=2e-6)


@parametrize_cases()
def test_intervals_enclose_samples_and_are_exact_at_a_point(case):
    graph, params, names = build_inference_graph(case)
    boxes, samples = sample_boxes(case, np.random.default_rng(1))
    lower, upper = propagate_intervals(graph, params, dict(zip(names, boxes, strict=True)))[graph.output.name]
    values = np.array([case.oracle(*operands) for operands in samples])
    tolerance = 1e-6 * (1 + abs(values))
    assert ((lower - tolerance <= values) & (values <= upper + tolerance)).all()
    points = {name: Interval(operand, operand) for name, operand in zip(names, samples[0], strict=True)}
    for bound in propagate_intervals(graph, params, points)[graph.output.name]:
        np.testing.assert_allclose(bound, values[0], rtol=1e-5, atol=2e-6)


@parametrize_cases(lambda case: case.inputs[0] is CASES["dense"].inputs[0] and not isinstance(case.op, Step))
def test_interval_gradients_match_finite_differences(case):
    graph, params, names = build_inference_graph(case)

    def measure_width(radius, operands):
        boxes = {name: Interval(x - radius, x + radius) for name, x in zip(names, operands, strict=True)}
        lower, upper = propagate_intervals(graph, params, boxes)[graph.output.name]
        return (upper - lower).sum()

    step, operands = 1e-6, to_float64(case.inputs)
    expected = (measure_width(0.3 + step, operands) - measure_width(0.3 - step, operands)) / (2 * step)
    assert expected > 0
    assert jax.jit(jax.grad(measure_width))(0.3, case.inputs) == pytest.approx(expected, rel=1e-3)


@parametrize_cases(lambda case: not reads_text(case) and not isinstance(case.op, EncodingOp | Softmax))
def test_crown_bounds_enclose_samples(case):
    """The verifier folds encodings and bounds softmax as an expression, which have tests of their own."""
    builder, widths = GraphBuilder(FLOAT64_PARAMS), [operand.shape[1] for operand in case.inputs]
    builder.add_node(INPUT, Input(TensorType(sum(widths))))
    edges = enumerate(pairwise(accumulate(widths, initial=0)))
    operands = [builder.add_node(f"x{index}", Slice(*edge), INPUT) for index, edge in edges]
    graph, params = convert_to_inference(*builder.build_graph(builder.add_node("result", case.op, *operands)))
    network, rng = BoundedNetwork.from_graph(graph, params, 0.0), np.random.default_rng(2)
    # An operator that expands into several relaxations is tight only on smaller boxes.
    boxes, samples = sample_boxes(case, rng, 3 if len(network.activations) < 2 else 0.3)
    encoded = network.encode_boxes(Boxes(*map(np.hstack, zip(*boxes, strict=True))))
    objectives = rng.normal(size=(5, graph.output.type.width))
    parents = [(-np.inf, np.inf)] * len(network.activations)
    slots = [np.arange(node.type.width) for node in network.activations]
    bound, _ = compute_crown_bounds(
        network.graph, network.parameters, (encoded, parents), (objectives, slots)
    )
    gaps = np.array(
        [
            case.oracle(*operands) @ objectives.T
            - bound.offset
            - np.matvec(bound.slopes, np.hstack(operands))
            for operands in samples
        ]
    )
    assert gaps.min() > -1e-5
    assert np.median(gaps.min(axis=0)) < 0.5


@parametrize_cases(lambda case: not reads_text(case))
def test_sign_analysis_covers_every_change(case):
    graph, params, names = build_inference_graph(case)
    before, rng = to_float64(case.inputs), np.random.default_rng(3)
    for column in range(before[0].shape[1]):
        is_changed, is_ordered = np.arange(before[0].shape[1]) == column, is_float(before[0])
        changed = before[0] + rng.random(before[0].shape) if is_ordered else rng.permutation(before[0])
        difference = case.oracle(np.where(is_changed, changed, before[0]), *before[1:]) - case.oracle(*before)
        signs = {
            name: np.zeros((2, operand.shape[1]), bool) for name, operand in zip(names, before, strict=True)
        }
        signs[names[0]] = np.stack([is_changed, is_changed & (not is_ordered)])
        actual = propagate_differences(graph, params, signs)[graph.output.name]
        expected = np.stack([(difference > 1e-9).any(axis=0), (difference < -1e-9).any(axis=0)])
        assert (actual >= expected).all()
        assert not isinstance(case.op, LinearOp | ColumnOp) or not is_ordered or (actual == expected).all()


@parametrize_cases(lambda case: isinstance(case.op, LinearOp))
def test_transposes_and_coefficients_match_the_jacobian(case):
    types = list(map(get_type, case.inputs))
    result, pull_back = jax.vjp(
        lambda *operands: case.op.apply_linear(PARAMS, keep_coefficients, *operands), *case.inputs
    )
    units = np.arange(len(result)) % result.shape[1]
    cotangent = np.eye(result.shape[1], dtype=np.float32)[units]
    for actual in (
        case.op.apply_transpose(PARAMS, cotangent, *types),
        case.op.get_coefficients(PARAMS, units, *types),
    ):
        np.testing.assert_allclose(np.hstack(actual), np.hstack(pull_back(cotangent)), rtol=1e-6)


@pytest.mark.parametrize("op", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_an_activations_derivative_matches_autodiff(op):
    points = np.linspace(-30, 30, 600, dtype=np.float32)
    expected = jax.jit(jax.vmap(jax.grad(op.compute_value)))(points)
    np.testing.assert_allclose(op.compute_derivative(points.astype(float)), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["step", "sign"])
def test_thresholds_fire_at_exactly_zero(name):
    assert jax.jit(ACTIVATIONS[name].compute_value)(np.float32([0.0, -0.0])).tolist() == [1, 1]
