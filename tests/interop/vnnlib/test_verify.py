"""`nnspec verify`."""

import csv
import gzip
import re
from itertools import product

import numpy as np
import onnx
import onnxruntime
import pytest

from nnspec.errors import NnspecError
from nnspec.interop.onnx.reader import read_onnx
from nnspec.interop.vnnlib.verify import verify_property
from nnspec.verification.bounds.backward import INPUT
from tests.interop.helpers import write_graph, write_property

SQUARE = [(-1, 1), (-1, 1)]


@pytest.fixture
def network(tmp_path):
    """`Y_0 = |X_0| + |X_1|` and `Y_1 = X_0 - X_1`."""
    weights = {"U": [[1.0, -1, 0, 0], [0, 0, 1, -1]], "V": [[1.0, 1], [1, -1], [1, -1], [1, 1]]}
    return write_graph(
        tmp_path / "net.onnx", "h = MatMul(x, U)\nr = Relu(h)\ny = MatMul(r, V)", "float[1, 2] x", **weights
    )


def parse_witness(out):
    return {name: float(value) for name, value in re.findall(r"\((\w+) (\S+?)\)", out)}


@pytest.mark.parametrize(
    ("assertions", "box", "result"),
    [
        (["(>= Y_0 2.001)"], SQUARE, "unsat"),
        (["(>= Y_0 1.999)"], SQUARE, "sat"),
        (["(<= Y_0 (- 0.001))"], SQUARE, "unsat"),
        (["(< Y_0 0)"], SQUARE, "unsat"),
        (["(not (>= Y_0 0))"], SQUARE, "unsat"),
        (["(not (and (<= Y_0 2.001) (not (< Y_1 -2.001))))"], SQUARE, "unsat"),
        (["(not (or (<= Y_0 1.9) (= X_0 X_1)))"], SQUARE, "sat"),
        (["(<= Y_0 1e-3)"], SQUARE, "sat"),
        (["(<= Y_0 0.5)", "(>= Y_1 0.51)"], SQUARE, "unsat"),
        (["(or (and (<= Y_0 0.5) (>= Y_1 0.51)) (and (<= Y_0 0.5) (<= Y_1 -0.49)))"], SQUARE, "sat"),
        (["(not (<= (- Y_1 (* 2 Y_0) 0.01) 0))"], SQUARE, "unsat"),
        (["(>= Y_0 1.2)", "(<= 0 (+ X_0 X_1) 1.1)", "(>= X_0 0)", "(>= X_1 0)"], SQUARE, "unsat"),
        (["(= X_0 0.3)", "(>= Y_0 1.29)"], SQUARE, "sat"),
        (["(>= X_0 2)"], SQUARE, "unsat"),
        (["(> X_0 0.1)"], [(0.1, 0.1), (0, 0)], "unsat"),
        (["(< X_0 0.10000000000000000001)"], [(0.1, 0.1), (0, 0)], "sat"),
        (["(>= Y_0 0)"], [("0.30000000000000001", 0.3), (0, 0)], "unsat"),
        (["(>= X_0 X_1)"], [("0.49999999999999999999",) * 2, (0.5, 0.5)], "unknown"),
        (["(> (+ X_0 X_1) 0.3)"], [(0.1, 0.1), (0.2, 0.2)], "unknown"),
        (["(and (> Y_0 Y_1) (< Y_0 Y_1))"], SQUARE, "unsat"),
        (["(or (> Y_0 1) (>= Y_1 3))", "(<= (* 2 Y_0) 2)"], SQUARE, "unsat"),
        (["(>= Y_0 Y_1)", "(<= Y_0 Y_1)", "(< X_0 5)"], SQUARE, "sat"),
        (["(<= -1 X_0 1)", "(<= (- X_0 0.5) X_1 (+ X_0 0.5))", "(>= Y_0 2.51)"], None, "unsat"),
        (["(<= -1 X_0 1)", "(<= (- X_0 0.5) X_1 (+ X_0 0.5))", "(>= Y_0 2.49)"], None, "sat"),
        (["(<= -1 X_1 1)", "(or (<= 2 X_0 3) (<= -3 X_0 -2))", "(<= Y_0 1.9)"], None, "unsat"),
        (
            ["(<= -1 X_1 1)", "(or (and (<= 2 X_0 3) (<= Y_1 0)) (and (<= -3 X_0 -2) (<= Y_1 -3.9)))"],
            None,
            "sat",
        ),
        (
            ["(<= -1 X_1 1)", "(or (and (<= 2 X_0 3) (<= Y_1 0)) (and (<= -3 X_0 -2) (>= Y_1 0)))"],
            None,
            "unsat",
        ),
    ],
)
def test_verify_returns_expected_result(assertions, box, result, network, tmp_path):
    property_path = write_property(tmp_path / "p.vnnlib", 2, 2, *assertions, box=box)
    assert verify_property(network, property_path, 60).result == result


@pytest.mark.parametrize("box_count", [1, 8])
def test_subnormal_coefficient_does_not_exclude_a_violation(box_count, network, tmp_path):
    """In float64, 7e-324 rounds down to 5e-324. `Y_0` reaches 200, so its product reaches 1.4e-321."""
    boxes = " ".join(f"(<= {index} X_0 100)" for index in range(box_count))
    assertions = f"(or {boxes})", "(= X_1 100)", "(>= (* 7e-324 Y_0) 1.3e-321)"
    property_path = write_property(tmp_path / "p.vnnlib", 2, 2, *assertions)
    assert verify_property(network, property_path, 2).result == "sat"


@pytest.mark.parametrize(("violating_index", "result"), [(None, "unsat"), (0, "sat"), (299, "sat")])
def test_each_of_many_boxes_has_its_own_threshold(violating_index, result, network, tmp_path):
    disjuncts = []
    for index, start in enumerate(np.linspace(-1, 1, 300)):
        maximum = max(abs(start), abs(start + 0.01)) + 0.25
        threshold = maximum + (-1e-4 if index == violating_index else 1e-4)
        disjuncts.append(f"(and (<= {start} X_0 {start + 0.01}) (>= Y_0 {threshold}))")
    assertions = "(<= 0 X_1 0.25)", f"(or {' '.join(disjuncts)})"
    assert (
        verify_property(network, write_property(tmp_path / "p.vnnlib", 2, 2, *assertions), 60).result
        == result
    )


@pytest.mark.parametrize(("threshold", "result"), [(1.1, "sat"), (3, "unknown")])
def test_network_without_bounds_is_only_sampled(threshold, result, network, tmp_path, monkeypatch):
    monkeypatch.setattr("nnspec.verification.bounds.network.MAX_NEURON_COUNT", 1)
    property_path = write_property(tmp_path / "p.vnnlib", 2, 2, f"(>= Y_0 {threshold})", box=SQUARE)
    verdict = verify_property(network, property_path, 60)
    assert (verdict.result, "neurons" in verdict.reason) == (result, result == "unknown")


def test_witness_is_inside_box_and_matches_onnxruntime(network, tmp_path, cli):
    property_path = write_property(tmp_path / "p.vnnlib", 2, 2, "(>= Y_1 0.79999)", box=[(0, 0.1), (-0.7, 0)])
    values = parse_witness(cli("verify", network, property_path).out)
    point = np.float32([[values["X_0"], values["X_1"]]])
    (outputs,) = onnxruntime.InferenceSession(network).run(None, {"x": point})
    assert (0 <= values["X_0"] <= 0.1, -0.7 <= values["X_1"] <= 0, values["Y_1"] >= 0.79999) == (True,) * 3
    assert outputs[0].tolist() == [values["Y_0"], values["Y_1"]]


@pytest.mark.parametrize(
    ("operator", "assertion", "result"),
    [
        ("Softmax", "(>= Y_0 0.89)", "unsat"),
        ("Softmax", "(>= Y_0 0.88)", "sat"),
        ("LogSoftmax", "(>= Y_1 Y_0)", "unsat"),
        ("LogSoftmax", "(>= Y_0 -0.13)", "sat"),
    ],
)
def test_constraints_apply_after_final_softmax(operator, assertion, result, tmp_path):
    network = write_graph(tmp_path / "net.onnx", f"y = {operator}(x)", "float[1, 2] x")
    property_path = write_property(tmp_path / "p.vnnlib", 2, 2, assertion, box=[(0.1, 1), (-1, 0)])
    assert verify_property(network, property_path, 20).result == result


@pytest.mark.parametrize(
    ("operator", "side", "assertion"),
    [("Softmax", (38, 60), "(< Y_0 1)"), ("LogSoftmax", (-745, 0), "(<= Y_0 -744.6)")],
)
def test_probability_that_float64_rounds_to_its_limit_is_not_excluded(operator, side, assertion, tmp_path):
    network = write_graph(tmp_path / "net.onnx", f"y = {operator}(x)", "float[1, 2] x")
    property_path = write_property(tmp_path / "p.vnnlib", 2, 2, assertion, box=[side, (0, 0)])
    assert verify_property(network, property_path, 0.3).result != "unsat"


@pytest.mark.parametrize(
    ("operator", "assertion", "is_satisfiable"),
    [
        ("Softmax", "(> Y_0 0.99999999999999999999)", True),
        ("Softmax", "(> (* 1.00000000000000000001 Y_0) 1)", True),
        ("Softmax", "(> (* 1e-400 Y_0) 0)", True),
        ("Softmax", "(< Y_1 1e-400)", True),
        ("Softmax", "(> Y_0 X_1)", True),
        ("LogSoftmax", "(> Y_0 -1e-400)", True),
        ("Softmax", "(> Y_0 1)", False),
        ("Softmax", "(< Y_1 0)", False),
    ],
)
def test_number_that_float64_rounds_to_the_limit_of_a_probability(
    operator, assertion, is_satisfiable, tmp_path
):
    network = write_graph(tmp_path / "net.onnx", f"y = {operator}(x)", "float[1, 2] x")
    box = [(0, 2000), ("0.99999999999999999999", 2)]
    property_path = write_property(tmp_path / "p.vnnlib", 2, 2, assertion, box=box)
    assert (verify_property(network, property_path, 0.5).result != "unsat") == is_satisfiable


BRANCHED_GRAPHS = {
    "skip connection": "t = Relu(h)\nr = Sub(h, t)\ny = Gemm(r, B, b)",
    "skip connection from the input": "t = Relu(h)\nu = MatMul(t, At)\ns = Add(x, u)\ny = Tanh(s)",
    "Concat": "t = Relu(h)\nu = MatMul(t, B)\ny = Concat<axis=-1>(u, x, pair)",
    "Concat on an inner axis": (
        "t = Relu(x)\nu = Reshape(t, cube)\nv = Reshape(x, cube)\nw = Concat<axis=2>(u, v)\ny = Flatten(w)"
    ),
    "Min": "t = Tanh(h)\nr = Min(h, t, c)\ny = Gemm(r, B, b)",
    "Max": "u = MatMul(h, At)\ny = Max(half, x, u)",
}


@pytest.mark.parametrize("name", BRANCHED_GRAPHS)
def test_branched_graph_is_verified_against_onnxruntime(name, tmp_path):
    """A threshold inside an output's sampled range is `sat`, and one well outside it is `unsat`."""
    body, constants = f"h = Gemm(x, A, a)\n{BRANCHED_GRAPHS[name]}", {"pair": [[1.0, 2]], "half": 0.5}
    path = write_graph(tmp_path / "net.onnx", body, "float[1, 4] x", cube=[1, 2, 2], **constants)
    network, session = read_onnx(path), onnxruntime.InferenceSession(path)
    points = np.float32(list(product(np.linspace(-1, 1, 5), repeat=4)))
    expected = np.vstack([session.run(None, {"x": point[None]})[0] for point in points])
    actual = network.graph.evaluate(network.params, {INPUT: np.float64(points)})[network.graph.output.name]
    np.testing.assert_allclose(actual, expected, atol=1e-5)

    index = expected.std(axis=0).argmax()
    lower, upper = expected[:, index].min(), expected[:, index].max()
    for fraction, result in (-0.01, "sat"), (0.2, "unsat"):
        margin = fraction * (upper - lower)
        for assertion in f"(>= Y_{index} {upper + margin})", f"(<= Y_{index} {lower - margin})":
            property_path = write_property(tmp_path / "p.vnnlib", 4, index + 1, assertion, box=SQUARE * 2)
            assert verify_property(path, property_path, 20).result == result, assertion


def test_tie_is_timeout_or_unknown(network, tmp_path):
    property_path = write_property(tmp_path / "p.vnnlib", 2, 2, "(> Y_1 Y_0)", box=SQUARE)
    assert verify_property(network, property_path, 0.2).result in ("timeout", "unknown")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(assert (<= X_0 1))", "X_0 is not bounded on both sides"),
        ("(assert (<= X_7 1))", "p.vnnlib:5: 'X_7' is neither a finite number nor declared"),
        ("(assert (<= (* X_0 X_1) 1))", "p.vnnlib:5: expected a linear term"),
        ("(assert (<= X_0 1)", "p.vnnlib:5: this parenthesis is never closed"),
        (
            "(declare-const X_2 Real)\n(assert (<= X_0 1))",
            "declares 3 input(s) and 2 output(s), but net.onnx has 2",
        ),
        ("; only a comment", "asserts nothing"),
        ("(" * 200, "nest more than"),
    ],
)
def test_invalid_property_is_rejected_with_location(text, message, network, tmp_path):
    property_path = write_property(tmp_path / "p.vnnlib", 2, 2)
    property_path.write_text(f"{property_path.read_text()}\n{text}")
    with pytest.raises(NnspecError, match=re.escape(message)):
        verify_property(network, property_path, 60)


def test_bound_beyond_float_range_is_rejected(network, tmp_path, cli):
    bounds = "(<= 0 (* 1e-299 X_0) 1e299)", "(<= 0 X_1 1)"
    property_path = write_property(tmp_path / "p.vnnlib", 2, 2, *bounds)
    result = cli("verify", network, property_path)
    assert (result.status, "cannot be verified" in result.err) == (2, True)


def test_missing_gpu_is_an_error(network, tmp_path, cli, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    (tmp_path / "empty.vnnlib").touch()
    result = cli("verify", network, tmp_path / "empty.vnnlib", "--device", "gpu")
    assert result.status == 2
    assert "JAX finds no GPU" in result.err


def test_instances_run_in_order_and_continue_after_error(network, tmp_path, cli):
    write_property(tmp_path / "no.vnnlib", 2, 2, "(>= Y_0 3)", box=SQUARE)
    content = write_property(tmp_path / "plain", 2, 2, "(>= Y_0 1)", box=SQUARE).read_bytes()
    (tmp_path / "yes.vnnlib.gz").write_bytes(gzip.compress(content))
    lines = [
        "onnx,vnnlib,timeout",
        "net.onnx, no.vnnlib ,9",
        "",
        "missing.onnx,no.vnnlib,9",
        "./net.onnx,yes.vnnlib",
    ]
    (tmp_path / "all.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    result = cli("verify", "--instances", tmp_path / "all.csv")
    assert [row[:3] for row in csv.reader(result.out.splitlines())] == [
        ["net.onnx", "no.vnnlib", "unsat"],
        ["missing.onnx", "no.vnnlib", "error"],
        ["./net.onnx", "yes.vnnlib", "sat"],
    ]
    assert (result.status, "missing.onnx: cannot be read" in result.err) == (2, True)


def test_acas_xu_sample_has_expected_results(shared_data):
    directory = shared_data / "acasxu"
    rows = list(csv.DictReader((directory / "expected.csv").read_text().splitlines()))
    for row in [*rows[53:180:14], rows[182], rows[183]]:
        result = verify_property(directory / row["onnx"], directory / row["vnnlib"], 300).result
        assert result == row["expected"], row


@pytest.mark.parametrize(
    ("body", "assertion"),
    [
        ("y = AveragePool<kernel_shape=[3]>(x)", "(<= Y_0 1)"),
        ("y = ReduceSum(x, last)", "(<= Y_0 3)"),
        ("n = Neg(x)\ny = LeakyRelu(n)", "(>= Y_0 -0.0099999999)"),
        ("y = HardSigmoid(x)", "(>= Y_0 0.900000001)"),
    ],
)
def test_implicit_constants_have_their_exact_values(body, assertion, tmp_path):
    """Each holds at a corner only if a mean divides exactly, and an attribute's default is a float32."""
    path = write_graph(tmp_path / "net.onnx", body, "float[1, 2, 3] x", last=[2])
    property_path = write_property(tmp_path / "p.vnnlib", 6, 1, assertion, box=[(1, 2)] * 6)
    assert verify_property(path, property_path, 1).result != "unsat"


@pytest.mark.parametrize(("threshold", "result"), [(4.9, "sat"), (5.1, "unsat")])
def test_property_may_cover_every_row_of_a_fixed_batch(threshold, result, tmp_path):
    path = write_graph(tmp_path / "net.onnx", "y = Relu(x)", "float[2, 2] x")
    box = [(-1, 1)] * 3 + [(0, 4)]
    property_path = write_property(tmp_path / "p.vnnlib", 4, 4, f"(>= (+ Y_0 Y_3) {threshold})", box=box)
    assert verify_property(path, property_path, 60).result == result


def test_network_that_is_too_large_is_sampled_briefly(network, tmp_path, monkeypatch):
    points = []
    monkeypatch.setattr("nnspec.verification.bounds.network.MAX_MAC_COUNT", 1)
    monkeypatch.setattr("nnspec.interop.vnnlib.verify.MAX_SAMPLING_SECONDS", 0)
    monkeypatch.setattr("nnspec.interop.vnnlib.verify.is_satisfied", lambda _, point: points.append(point))
    result = verify_property(network, write_property(tmp_path / "p.vnnlib", 2, 2, box=SQUARE), 60)
    assert (result.result, len(points)) == ("unknown", 1)
    assert "multiply-adds" in result.reason


@pytest.mark.parametrize(
    ("assertions", "message"),
    [
        (["(> X_0 0.5)", "(< X_0 0.50000000000000000001)"], "strictly between the bounds of X_0"),
        (["(>= X_1 -1e-400)", "(< X_1 0.5)"], "a bound of X_1 is below 1e-300 in magnitude"),
    ],
)
def test_bound_that_float64_cannot_represent_is_rejected(network, assertions, message, tmp_path):
    with pytest.raises(NnspecError, match=message):
        verify_property(network, write_property(tmp_path / "p.vnnlib", 2, 2, *assertions, box=SQUARE), 10)


def test_property_must_declare_every_output_beside_a_label(tmp_path):
    body = "y = Relu(x)\ni = ArgMax<axis=1>(y)\nlabel = Cast<to=1>(i)"
    model = onnx.load(path := write_graph(tmp_path / "net.onnx", body, "float[1, 3] x"))
    model.graph.output.insert(0, onnx.helper.make_tensor_value_info("label", onnx.TensorProto.FLOAT, None))
    onnx.save(model, path)
    about_label = write_property(tmp_path / "label.vnnlib", 3, 1, "(>= Y_0 1.5)", box=[(0, 1)] * 3)
    with pytest.raises(NnspecError, match="every output but its labels"):
        verify_property(path, about_label, 60)
