"""A constant that the file computes is bounded with its rounding error, or leaves the network unbounded."""

from decimal import Decimal

import numpy as np
import onnx
import pytest

import nnspec
from nnspec.interop.onnx.reader import read_onnx
from nnspec.interop.vnnlib.verify import verify_property
from nnspec.ir.ops.nonlinear import LayerNorm
from nnspec.verification.bounds.boxes import Boxes
from nnspec.verification.bounds.hyperplanes import LinearSpecification
from nnspec.verification.bounds.rounding import FLOAT32_UNIT_ROUNDOFF
from nnspec.verification.bounds.screening import screen_boxes
from tests.interop.helpers import write_graph, write_property
from tests.interop.onnx.test_terms import assert_bounds_enclose_onnxruntime

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

NUMBERS = {"two": 2.0, "three": 3.0, "tenth": 0.1, "tiny": 2.0**-30, "half": 0.5}
TENTH = Decimal(float(np.float32(0.1)))
REAL_VALUES = {
    "k = Sqrt(two)": Decimal(2).sqrt(),
    "k = Pow(two, half)": Decimal(2).sqrt(),
    "k = Div(two, three)": Decimal(2) / 3,
    "k = Reciprocal(three)": Decimal(1) / 3,
    "k = Add(two, tiny)": 2 + Decimal(2) ** -30,
    "k = Sub(three, tenth)": 3 - TENTH,
    "k = Mul(three, tenth)": 3 * TENTH,
    "k = Sum(two, tenth, three)": 5 + TENTH,
    "k = MatMul(three, tenth)": 3 * TENTH,
    "k = Exp(two)": Decimal(2).exp(),
    "k = Sigmoid(two)": 1 / (1 + Decimal(-2).exp()),
    "k = Softplus(two)": (1 + Decimal(2).exp()).ln(),
    "k = Tanh(half)": 1 - 2 / (1 + Decimal(1).exp()),
    "p = Concat<axis=1>(two, three)\nk = ReduceL2(p)": Decimal(13).sqrt(),
    "p = Concat<axis=1>(two, three, two)\nk = ReduceMean(p)": Decimal(7) / 3,
    "p = Sqrt(two)\nq = Squeeze(half)\nk = Clip(p, q)": Decimal(2).sqrt(),
    "p = Div(two, two)\nq = Mul(tenth, p)\nr = Greater(q, two)\ns = Sqrt(two)\nk = Where(r, q, s)": (
        Decimal(2).sqrt()
    ),
    "p = Sqrt(two)\nq = Neg(p)\nr = Transpose(q)\nk = Abs(r)": Decimal(2).sqrt(),
}


def verify_scalar_network(directory, body, assertion, box):
    constants = {name: [[value]] for name, value in NUMBERS.items()}
    network = write_graph(directory / "net.onnx", body, "float[1, 1] x", **constants)
    return verify_property(network, write_property(directory / "p.vnnlib", 1, 1, assertion, box=[box]), 20)


@pytest.mark.parametrize(("body", "real_value"), REAL_VALUES.items())
def test_verdict_is_about_the_real_value_of_a_constant(body, real_value, tmp_path):
    """The point is nearer to the real value than its float32 neighbours are."""
    body = f"{body}\ny = Sub(x, k)"
    for side, holds, fails in (1, "(>= Y_0 0)", "(<= Y_0 0)"), (-1, "(<= Y_0 0)", "(>= Y_0 0)"):
        point = f"{real_value + side * Decimal('5e-10'):.15f}"
        assert verify_scalar_network(tmp_path, body, fails, (point, point)).result == "unsat"
        assert verify_scalar_network(tmp_path, body, holds, (point, point)).result != "unsat"


CANCELLING = "p = Add(small, large)\nq = Sub(p, large)\n"
"""Computes `q`, which equals `small` in real arithmetic, and differs from it by up to 2**-16 in float32."""
IMAGE = "i = Reshape(x, image)\n"
CONSUMERS = {
    "Add": "y = Add(x, q)",
    "Sum": "y = Sum(q, x, q)",
    "Mul": "y = Mul(q, x)",
    "Div": "y = Div(x, q)",
    "Max": "y = Max(x, q)",
    "PRelu": "y = PRelu(x, q)",
    "Concat": "r = Reshape(q, row)\ny = Concat<axis=1>(x, r)",
    "MatMul": "r = Reshape(q, column)\ny = MatMul(x, r)",
    "MatMul of tokens": f"{IMAGE}r = Reshape(q, square)\nt = MatMul(i, r)\ny = Flatten(t)",
    "Gemm bias": "y = Gemm(x, weights, q)",
    "Conv": f"{IMAGE}r = Reshape(q, filters)\nt = Conv(i, r)\ny = Flatten(t)",
    "pooled mask": (
        "r = Reshape(q, image)\ns = AveragePool<kernel_shape=[2, 2], pads=[0, 0, 1, 1]>(r)\n"
        "t = Flatten(s)\ny = Div(x, t)"
    ),
    "power": "r = Pow(q, exponent)\ny = Mul(x, r)",
    "exponential": "r = Exp(q)\ny = Mul(x, r)",
    "batch norm": "r = Sqrt(q)\ns = Reciprocal(r)\nt = Mul(s, small)\nu = Mul(x, t)\ny = Sub(u, t)",
}


@pytest.mark.parametrize("name", CONSUMERS)
def test_float32_bounds_enclose_onnxruntime(name, tmp_path):
    rng = np.random.default_rng(0)
    shapes = {
        "image": [1, 1, 2, 2],
        "row": [1, 4],
        "column": [4, 1],
        "square": [2, 2],
        "filters": [4, 1, 1, 1],
    }
    arrays = {"small": rng.uniform(0.5, 1, 4), "large": rng.uniform(256, 500, 4), "weights": np.eye(4) / 3}
    body = CANCELLING + CONSUMERS[name]
    path = write_graph(tmp_path / "net.onnx", body, "float[1, 4] x", exponent=-2.5, **shapes, **arrays)
    assert assert_bounds_enclose_onnxruntime(path, rng).max() < 0.05


@pytest.mark.parametrize("body", ["y = Gemm(x, W, c)", f"{IMAGE}K = Reshape(W, filters)\ny = Conv(i, K)"])
def test_weights_that_cancel_keep_tight_bounds(body, tmp_path):
    """The first weights are 0 and 2**-30 in real arithmetic, and both 0 in float32."""
    rng = np.random.default_rng(0)
    small, large = np.float32(rng.uniform(0.5, 1, (2, 4, 4)))
    small[0, :2] = 0, 2.0**-30
    body = f"p = Add(small, large)\nW = Sub(p, large)\nc = ReduceMean<axes=[0]>(W)\n{body}"
    arrays = {"small": small, "large": 16 * large, "image": [1, 2, 1, 2], "filters": [8, 2, 1, 1]}
    path = write_graph(tmp_path / "net.onnx", body, "float[1, 4] x", **arrays)
    assert assert_bounds_enclose_onnxruntime(path, rng).max() < 1e-3


UNITS = "a = Add(s, big)\nb = Sub(a, big)\nq = Div(b, s)\nc = Sub(s, big)\nd = Add(c, big)\nr = Div(d, s)\n"
"""`q` and `r` are 1 in real arithmetic. In float32 they have equal error bounds, but different errors."""


def test_silu_of_two_multiples_has_both_their_errors(tmp_path):
    """At its minimum, SiLU is insensitive to an error that both multiples share."""
    body = UNITS + "u = Mul(x, q)\nv = Mul(x, r)\ng = Sigmoid(v)\ny = Mul(u, g)"
    file = read_onnx(write_graph(tmp_path / "net.onnx", body, "float[1, 1] x", s=1.0002, big=4095.5))
    point, rows = np.array([[-1.2783203125]]), LinearSpecification(np.eye(1), np.zeros((1, 1)), np.zeros(1))
    network = file.build_bounded_network(FLOAT32_UNIT_ROUNDOFF)
    for sign in 1, -1:
        bounds = screen_boxes(network, rows._replace(logits=sign * rows.logits), Boxes(point, point), False)
        assert bounds.lower <= sign * file.run_onnxruntime(point)


def test_softplus_whose_linear_branch_has_another_error_is_rejected(tmp_path):
    body = UNITS + "u = Mul(x, q)\ng = Greater(x, limit)\np = Softplus(x)\ny = Where(g, u, p)"
    with pytest.raises(nnspec.NnspecError, match="Where is not supported"):
        read_onnx(write_graph(tmp_path / "net.onnx", body, s=1.0002, big=4095.5, limit=20.0))


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("k = Sin(two)\ny = Add(x, k)", "the result of Sin"),
        ("p = Mul(three, tenth)\nk = Floor(p)\ny = Add(x, k)", "the result of Floor"),
        ("p = Cast<to=10>(two)\nq = Sqrt(p)\nk = Cast<to=1>(q)\ny = Add(x, k)", "the result of Cast"),
        ("p = Sqrt(two)\nk = Sub(p, p)\ny = Add(x, k)", "an operand of Add"),
        ("k = Sqrt(two)\np = Less(x, k)\ny = Where(p, two, three)", "an operand of Less"),
    ],
)
def test_constant_with_unknown_error_is_sampled_and_never_unsat(body, reason, tmp_path):
    result = verify_scalar_network(tmp_path, body, "(>= Y_0 100)", (0, 1))
    assert result.result == "unknown"
    assert reason in result.reason
    assert verify_scalar_network(tmp_path, body, "(<= Y_0 100)", (0, 1)).result == "sat"
    (expected,) = read_onnx(tmp_path / "net.onnx").run_onnxruntime(np.array([0.5]))
    (actual,) = nnspec.import_onnx(tmp_path / "net.onnx").predict({"x": [0.5]})["y"]
    assert actual == pytest.approx(expected, rel=2**-11)  # onnxruntime skips the rounding to float16.


def test_shape_arithmetic_in_floats_is_exact(tmp_path):
    body = (
        "s = Shape(x)\nf = Cast<to=1>(s)\np = Mul(f, three)\nq = Div(p, two)\nr = Floor(q)\n"
        "t = Cast<to=7>(r)\ny = Reshape(x, t)"
    )
    path = write_graph(tmp_path / "net.onnx", body, "float[1, 1] x", two=[2.0], three=[3.0])
    assert read_onnx(path).trace.unbounded_constants == []


def test_expanded_layer_norm_keeps_a_float64_epsilon(tmp_path):
    text = """<ir_version: 9, opset_import: ["": 17]> net (double[1, 4] x) => (double[1, 4] y)
    <double epsilon = {0.1}> {
        mean = ReduceMean<axes=[1]>(x)
        centered = Sub(x, mean)
        squares = Mul(centered, centered)
        variance = ReduceMean<axes=[1]>(squares)
        shifted = Add(variance, epsilon)
        deviation = Sqrt(shifted)
        y = Div(centered, deviation)
    }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "net.onnx")
    (node,) = read_onnx(tmp_path / "net.onnx").graph.find_nodes(LayerNorm)
    assert node.op.epsilon == 0.1
