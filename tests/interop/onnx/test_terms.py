"""The bounds on folded affine operators cover the rounding that onnxruntime applies to each of them."""

import numpy as np
import onnx
import onnxruntime
import pytest

from nnspec.interop.onnx.reader import read_onnx
from nnspec.interop.vnnlib.verify import verify_property
from nnspec.ir.ops.sparse import SparseDense
from nnspec.verification.bounds.boxes import Boxes, InputDomain
from nnspec.verification.bounds.hyperplanes import LinearSpecification
from nnspec.verification.bounds.reduced.reduction import Reduction
from nnspec.verification.bounds.rounding import FLOAT32_UNIT_ROUNDOFF
from nnspec.verification.bounds.screening import screen_boxes
from nnspec.verification.budget import CostBudget
from nnspec.verification.constraints.formulas import RowConstraint
from nnspec.verification.constraints.query import VerificationQuery
from nnspec.verification.sparse.relu_system import build_relu_system
from nnspec.verification.sparse.zonotopes import Zonotopes
from tests.interop.helpers import write_graph
from tests.interop.onnx.test_operators import KERAS_LAYER_NORM
from tests.verification.helpers import bound_boxes

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

WIDTH = 4
BLOCKS = {
    "offset": "a = Add(x, big)\ny = Sub(a, big)",
    "scaled offset": "a = Add(x, big)\nb = Div(a, factor)\ny = Sub(b, quotient)",
    "scale": "a = Mul(x, big)\nb = Add(a, x)\ny = Sub(b, a)",
    "batch norm": "a = Add(x, big)\ny = BatchNormalization(a, factor, small, big, factor)",
    "mean before Gemm": "a = Add(x, big)\ny = Gemm<alpha=0.7, beta=-0.7>(a, square, product)",
    "bias": "a = Gemm(x, square, big)\ny = Sub(a, big)",
    "product": "a = MatMul(x, spread)\ny = MatMul(a, stacked)",
    "repeated elements": "a = Concat<axis=1>(x, x)\ny = MatMul(a, opposed)",
    "sum of layers": "a = MatMul(x, large)\nb = MatMul(x, negated)\ny = Add(a, b)",
    "before Conv": (
        "a = Reshape(x, image)\nb = Add(a, peak)\nc = Sub(b, peak)\nd = Conv(c, K)\ny = Flatten(d)"
    ),
    "after Conv": "a = Reshape(x, image)\nb = Conv(a, K, peak)\nc = Sub(b, peak)\ny = Flatten(c)",
    "pooling": (
        "a = Reshape(x, image)\nb = Add(a, peak)\nc = AveragePool<kernel_shape=[1, 1]>(b)\n"
        "d = Sub(c, peak)\ny = Flatten(d)"
    ),
    "equal operands": (
        "a = Add(x, big)\nb = Sub(a, big)\nc = Sub(x, big)\nd = Add(c, big)\nr = Relu(x)\n"
        "e = Concat<axis=1>(b, d, r)\ny = MatMul(e, difference)"
    ),
    "Relu": "y = Relu(x)",
}
"""Functions of `x` with moderate values, whose operators have large terms that cancel."""


def create_constants(rng):
    big = np.float32(rng.choice([-1, 1], WIDTH) * 2 ** rng.uniform(6, 9, WIDTH))
    factor, square = np.float32(rng.uniform(0.7, 1.5, WIDTH)), np.float32(rng.normal(0, 0.5, (WIDTH, WIDTH)))
    large, identity = np.float32(rng.normal(0, 200, (WIDTH, WIDTH))), np.eye(WIDTH)
    return {
        "big": big,
        "peak": big[:1],
        "factor": factor,
        "quotient": big / factor,
        "small": rng.normal(size=WIDTH),
        "square": square,
        "product": big @ square,
        "large": large,
        "negated": square - large,
        "spread": np.hstack([large, square - large]),
        "opposed": np.vstack([large, square - large]),
        "stacked": np.vstack([identity, identity]),
        "difference": np.vstack([identity, -identity, 0 * identity]),
        "image": [1, 1, 2, 2],
        "K": rng.uniform(0.7, 1.5, (1, 1, 1, 1)),
    }


def write_blocks(path, names, rng):
    """Write the composition of the blocks `names`, each with constants of its own."""
    models = []
    for index, name in enumerate(names):
        write_graph(path, BLOCKS[name], f"float[1, {WIDTH}] x", **create_constants(rng))
        models.append(onnx.compose.add_prefix(onnx.load(path), f"block{index}/"))
    model, *others = models
    for other in others:
        link = onnx.helper.make_node("Identity", [model.graph.output[0].name], [other.graph.input[0].name])
        model.graph.node.extend([link, *other.graph.node])
        model.graph.initializer.extend(other.graph.initializer)
        model.graph.output[0].name = other.graph.output[0].name
    onnx.save(model, path)
    return path


def run_unfused(file, points):
    """Return onnxruntime's outputs with each operator run on its own."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file.model.SerializeToString(), options)
    name, shape, _ = file.inputs[0]
    return np.array([session.run(None, {name: np.float32(x).reshape(shape)})[0].ravel() for x in points])


def assert_bounds_enclose_onnxruntime(path, rng):
    """Check each method of bounding on boxes that are single points."""
    file = read_onnx(path)
    network, identity = file.build_bounded_network(FLOAT32_UNIT_ROUNDOFF), np.eye(file.output_size)
    points = np.float64(np.float32(rng.uniform(-1, 1, (6, file.input_size))))
    boxes, domain = Boxes(points, points), InputDomain.from_bounds(points.min(0), points.max(0))
    logits = np.vstack([identity, -identity])
    rows = LinearSpecification(logits, np.zeros((len(logits), file.input_size)), np.zeros(len(logits)))
    fused = np.array([file.run_onnxruntime(point) for point in points])
    values = np.minimum(fused @ logits.T, run_unfused(file, points) @ logits.T)

    bounds = {
        "CROWN": bound_boxes(VerificationQuery(network, domain, rows, RowConstraint(0)), boxes),
        "IBP": screen_boxes(network, rows, boxes, substitutes_lines=False),
        "CROWN-IBP": screen_boxes(network, rows, boxes, substitutes_lines=True),
        "sparse zonotopes": Zonotopes(build_relu_system(network, rows, domain.root_box), boxes).bound_rows(),
    }
    for method, bound in bounds.items():
        assert (bound.lower <= values).all(), method
    assert (bound_by_reduction(network, rows, boxes.take([0])) <= values[0]).all()
    return values - bounds["CROWN"].lower


def bound_by_reduction(network, rows, box):
    unbounded = {node.name: (-np.inf, np.inf) for node in network.activations}
    steps = Reduction(network, box, unbounded, CostBudget(np.inf)).propagate_zonotopes(rows, lambda *_: None)
    while True:
        try:
            next(steps)
        except StopIteration as stop:
            return stop.value.center - abs(stop.value.generators).sum(0) - stop.value.error


@pytest.mark.parametrize("name", BLOCKS)
def test_bounds_on_block_are_tight_and_enclose_onnxruntime(name, tmp_path):
    rng = np.random.default_rng(0)
    gaps = assert_bounds_enclose_onnxruntime(write_blocks(tmp_path / "net.onnx", [name], rng), rng)
    assert gaps.max() < 0.005


@pytest.mark.parametrize("seed", range(25))
def test_bounds_on_random_blocks_enclose_onnxruntime(seed, tmp_path):
    rng = np.random.default_rng(seed)
    path = write_blocks(tmp_path / "net.onnx", rng.choice(list(BLOCKS), 3), rng)
    assert_bounds_enclose_onnxruntime(path, rng)


def test_sparse_layer_keeps_its_cancelled_terms(tmp_path):
    identity = np.eye(150)
    constants = {"spread": np.hstack([300 * identity, -299 * identity]), "stacked": np.vstack([identity] * 2)}
    path = write_graph(tmp_path / "net.onnx", BLOCKS["product"], "float[1, 150] x", **constants)
    assert read_onnx(path).build_bounded_network(0).graph.find_nodes(SparseDense)
    assert_bounds_enclose_onnxruntime(path, np.random.default_rng(0))


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("float[1, 2048] x", "s = Slice(x, start, stop, axis)\nr = Relu(s)\ny = Gemm(x, W, r)"),
        (
            "float[1, 64, 3, 3] x",
            "h = Conv(x, K, offset)\ns = Relu(x)\nr = Relu(h)\n"
            "g = Conv<pads=[1, 1, 1, 1]>(s, L)\ny = Add(g, r)",
        ),
        (
            "float[1, 64, 3, 3] x",
            "h = Conv(x, half_kernel, half_offset)\nr = Relu(h)\nc = Concat<axis=1>(r, r)\ns = Relu(x)\n"
            "g = Conv<pads=[1, 1, 1, 1]>(s, L)\ny = Add(c, g)",
        ),
        ("float[1, 16] x", "r = Relu(x)\nm = Mul(r, tiny)\nt = Relu(m)\ny = Sum(big, t, m, t, m, t, m)"),
    ],
    ids=["Gemm", "Conv", "Conv in another layout", "Sum"],
)
def test_addend_may_round_with_every_term_of_a_sum(inputs, body, tmp_path):
    """onnxruntime adds small terms one by one to a large addend, and loses them."""
    rng = np.random.default_rng(0)
    constants = {"W": rng.normal(0, 1e-8, (2048, 16)), "start": [0], "stop": [16], "axis": [1]}
    constants |= {"K": np.zeros((64, 64, 1, 1)), "offset": np.ones(64), "L": np.full((64, 64, 3, 3), 1e-8)}
    constants |= {"half_kernel": constants["K"][:32], "half_offset": constants["offset"][:32]}
    path = write_graph(tmp_path / "net.onnx", body, inputs, big=1.0, tiny=5e-8, **constants)
    assert_bounds_enclose_onnxruntime(path, rng)


def verify_scalar_network(directory, body, box, violation, types=("float32", "float32"), **constants):
    """Return the result for a network with the input `X[0,0]` in `box`, and the output `Y[0,0]`."""
    inputs = "double[1, 1] x" if types[0] == "float64" else "float[1, 1] x"
    path = write_graph(directory / "net.onnx", body, inputs, **constants)
    (directory / "p.vnnlib").write_text(
        f"""(vnnlib-version <2.0>)
        (declare-network N (declare-input X {types[0]} [1, 1]) (declare-output Y {types[1]} [1, 1]))
        (assert (>= X[0,0] {box[0]})) (assert (<= X[0,0] {box[1]})) (assert {violation})"""
    )
    return verify_property(path, directory / "p.vnnlib", 20).result


@pytest.mark.parametrize(
    ("body", "box", "violation", "constants"),
    [
        ("a = Add(x, c)\ny = Sub(a, c)", (0.300001, 0.5), "(<= Y[0,0] 0.29999)", {"c": 256.0}),
        ("a = Add(x, c)\nb = Sub(a, c)\ny = Sub(b, x)", (0.3, 0.31), "(< Y[0,0] 0.0)", {"c": 256.0}),
        (
            "a = Mul(x, c)\nb = Div(a, c)\ny = Min(b, m)",
            (1, 1000),
            "(>= Y[0,0] 2000.0)",
            {"c": 1e36, "m": 5e3},
        ),
        (
            "a = Div(x, c)\nb = Div(a, c)\nd = Mul(b, c)\ny = Mul(d, c)",
            (1, 1),
            "(> Y[0,0] 1.0003)",
            {"c": 1e21},
        ),
        (
            "l = Less(x, c)\ns = Where(l, zero, one)\na = Div(s, d)\ny = Mul(a, d)",
            (0, 1),
            "(and (> Y[0,0] 0.5) (< Y[0,0] 1.0))",
            {"c": 0.5, "zero": 0.0, "one": 1.0, "d": 41.0},
        ),
        (
            "a = Add(x, c)\nb = Sub(a, c)\ng = Sigmoid(x)\ny = Mul(b, g)",
            (0.300001, 0.300002),
            "(<= Y[0,0] 0.17233)",
            {"c": 256.0},
        ),
        (
            "a = Mul(x, c)\nb = Div(a, c)\ng = Sigmoid(x)\ny = Mul(b, g)",
            (0.3, 0.3),
            "(<= Y[0,0] 0.17233)",
            {"c": 2.0**-135},
        ),
        ("p = Softmax(x)\na = Add(p, c)\ny = Sub(a, c)", (0, 1), "(< Y[0,0] 0.99999)", {"c": 255.00002}),
    ],
    ids=["offset", "sign", "overflow", "underflow", "integer", "SiLU", "SiLU with underflow", "Softmax"],
)
def test_violation_from_float32_rounding_is_found(body, box, violation, constants, tmp_path):
    assert verify_scalar_network(tmp_path, body, box, violation, **constants) == "sat"


@pytest.mark.parametrize("element_type", ["float32", "real"])
@pytest.mark.parametrize(
    ("body", "box", "violation", "constants"),
    [
        ("l = Less(x, v)\ny = Where(l, u, v)", (-1, 2), "(< Y[0,0] 0.0)", {"u": -1e-20, "v": 1.0}),
        (
            "k = Constant<value=double {0.50000001}>()\nc = CastLike(k, x)\ny = Sub(x, c)",
            (0.5, 0.5),
            "(>= Y[0,0] 0.0)",
            {},
        ),
        (
            "g = Greater(x, c)\ns = Softplus(x)\ny = Where(g, x, s)",
            (20.5, 20.5),
            "(<= Y[0,0] 20.5)",
            {"c": 20.0},
        ),
        (
            "a = Mul(x, k)\nb = Add(a, c)\nd = Div(b, c)\ny = Min(d, m)",
            (10**24, 10**25),
            "(>= Y[0,0] 2.0)",
            {"k": 1e8, "c": float(np.finfo(np.float32).max), "m": 5.0},
        ),
    ],
    ids=["Where", "CastLike", "thresholded Softplus", "overflowing offset"],
)
def test_value_that_onnxruntime_computes_is_found(body, box, violation, constants, element_type, tmp_path):
    assert verify_scalar_network(tmp_path, body, box, violation, [element_type] * 2, **constants) == "sat"


@pytest.mark.parametrize("operator", ["Sigmoid", "Softplus"])
def test_positive_value_that_underflows_is_not_excluded(operator, tmp_path):
    arguments = f"y = {operator}(x)", (-900, -900), "(> Y[0,0] 0.0)", ("real", "real")
    assert verify_scalar_network(tmp_path, *arguments) == "unknown"


def test_offset_of_expanded_layer_norm_rounds_twice(tmp_path):
    constants = {"last": [-1], "half": 0.5, "m": np.ones(16), "variance": np.full(16, 300.0)}
    file = read_onnx(write_graph(tmp_path / "net.onnx", KERAS_LAYER_NORM, "float[1, 16] x", 18, **constants))
    network, identity = file.build_bounded_network(FLOAT32_UNIT_ROUNDOFF), np.eye(16)
    points = np.float64(np.float32(np.random.default_rng(0).uniform(-1, 1, (50, 16))))
    rows = LinearSpecification(identity, 0 * identity, np.zeros(16))
    bounds = screen_boxes(network, rows, Boxes(points, points), substitutes_lines=False)
    assert (bounds.lower <= run_unfused(file, points)).all()


@pytest.mark.parametrize("length", [2, 3, 16])
def test_bounds_on_instance_norm_cover_a_mean_that_cancels(length, tmp_path):
    rng, body = np.random.default_rng(0), "y = InstanceNormalization(x, m, m)"
    file = read_onnx(write_graph(tmp_path / "net.onnx", body, f"float[1, 4, {length}] x"))
    points = np.float64(np.float32(rng.uniform(-1, 1, (300, 4 * length)) + rng.uniform(0, 300, (300, 1))))
    identity = np.vstack([np.eye(4 * length), -np.eye(4 * length)])
    rows = LinearSpecification(identity, 0 * identity, np.zeros(len(identity)))
    network = file.build_bounded_network(FLOAT32_UNIT_ROUNDOFF)
    bounds = screen_boxes(network, rows, Boxes(points, points), substitutes_lines=False)
    assert (bounds.lower <= run_unfused(file, points) @ identity.T).all()


@pytest.mark.parametrize(("element_type", "limit"), [("float32", 0.2999), ("real", 0.2999999)])
def test_margin_above_rounding_error_is_proved(element_type, limit, tmp_path):
    body, violation, types = "a = Add(x, c)\ny = Sub(a, c)", f"(<= Y[0,0] {limit})", [element_type] * 2
    assert verify_scalar_network(tmp_path, body, (0.3, 0.5), violation, types, c=256.0) == "unsat"


def test_sign_of_folded_layer_is_proved(tmp_path):
    body = "r = Relu(x)\na = MatMul(r, W)\nb = Add(a, zero)\ny = Div(b, c)"
    assert (
        verify_scalar_network(tmp_path, body, (-1, 1), "(< Y[0,0] 0.0)", W=[[0.3]], zero=0.0, c=7.0)
        == "unsat"
    )


@pytest.mark.parametrize("condition", ["IsInf(b)", "IsNaN(d)"])
def test_overflow_that_only_a_condition_reads_is_found(condition, tmp_path):
    body = f"a = Mul(x, c)\nb = Mul(a, c)\nd = Sub(b, b)\nt = {condition}\ny = Where(t, c, x)"
    assert verify_scalar_network(tmp_path, body, (1000, 2000), "(>= Y[0,0] 3000.0)", c=1e18) == "sat"


def test_cast_to_float32_rounds(tmp_path):
    arguments = "y = Cast<to=1>(x)", (0.1, 0.1), "(>= Y[0,0] 0.100000001)", ("float64", "float32")
    assert verify_scalar_network(tmp_path, *arguments) == "sat"


def test_float64_constant_of_a_float32_network_rounds_in_a_cast(tmp_path):
    body = "c = Constant<value=double {0.1}>()\nd = Cast<to=11>(x)\nm = Max(d, c)\ny = Cast<to=1>(m)"
    assert verify_scalar_network(tmp_path, body, (-1, 0), "(>= Y[0,0] 0.100000001)") == "sat"


@pytest.mark.parametrize(
    ("body", "constants"),
    [
        ("a = Sub(x, x)\nb = Add(a, c)\nd = Add(b, one)\ny = Sub(d, c)", {"c": 2.0**60, "one": 1.0}),
        ("a = MatMul(x, U)\ny = MatMul(a, V)", {"U": [[2.0**60, 1, -(2.0**60)]], "V": np.ones((3, 1))}),
    ],
    ids=["offsets", "weights"],
)
def test_term_that_float64_folding_loses_is_not_excluded(body, constants, tmp_path):
    """In real arithmetic the output is at least 1. In floating point it is 0, so there is no witness."""
    result = verify_scalar_network(tmp_path, body, (1, 1), "(>= Y[0,0] 0.5)", ("real", "real"), **constants)
    assert result == "unknown"
