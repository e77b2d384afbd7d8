"""VNN-LIB 2.0: declared networks, several of them in one property, and `--network`."""

import csv
import re

import onnx
import pytest

from nnspec.errors import NnspecError
from nnspec.interop.vnnlib.verify import verify_property
from tests.interop.helpers import write_graph

FIRST = "(declare-network f (declare-input A float32 [1, 2]) (declare-output P float32 [1, 1]))"
SECOND = "(declare-network g {} (declare-input B real [1,2]) (declare-output Q real [1,1]))"
BOX = ["(<= -1.0 A[0,0])", "(<= A[0, 0] 1.0)", "(<= -1.0 A[0,1])", "(<= A [0,1] 1.0)"]
EQUAL_INPUTS = ["(== A[0,0] B[0,0])", "(== B[0,1] A[0,1])"]


@pytest.fixture
def paths(tmp_path):
    """`f = relu(x0) + relu(x1)` and `g = relu(x0) + 1.5 * relu(x1)`."""
    body = "r = Relu(x)\ny = MatMul(r, V)"
    return {
        name: write_graph(tmp_path / f"{name}.onnx", body, "float[1, 2] x", V=[[1.0], [weight]])
        for name, weight in (("f", 1), ("g", 1.5))
    }


def write_query(directory, declarations, assertions):
    lines = ["(vnnlib-version <2.0>)", *declarations, *(f"(assert {formula})" for formula in assertions)]
    (directory / "q.vnnlib").write_text("\n".join(lines))
    return directory / "q.vnnlib"


@pytest.mark.parametrize(
    ("assertions", "result"),
    [
        ([*EQUAL_INPUTS, "(> Q[0,0] (+ P[0,0] 0.51))"], "unsat"),
        ([*EQUAL_INPUTS, "(> Q[0,0] (+ P[0,0] 0.49))"], "sat"),
        ([*EQUAL_INPUTS, "(< (* 2.0 Q[0,0] 0.5) (- P[0,0] 0.01))"], "unsat"),
        ([*EQUAL_INPUTS, "(!= P[0,0] Q[0,0])"], "sat"),
        ([*EQUAL_INPUTS, "(!= A[0,0] B[0,0])"], "unsat"),
        (["(== A[0,0] B[0,1])", "(== A[0,1] B[0,0])", "(< Q[0,0] (- P[0,0] 0.01))"], "unsat"),
        (["(== A[0,0] B[0,1])", "(== A[0,0] B[0,0])", "(> Q[0,0] 2.49)"], "sat"),
        (["(== A[0,0] B[0,1])", "(== A[0,0] B[0,0])", "(> Q[0,0] 2.51)"], "unsat"),
    ],
)
def test_two_networks_are_compared(assertions, result, paths, tmp_path):
    query = write_query(tmp_path, [FIRST, SECOND.format("(isomorphic-to f)")], BOX + assertions)
    assert verify_property(paths, query, 60).result == result


@pytest.mark.parametrize(
    ("comparison", "result"), [("(> Q[0,0] (+ P[0,0] 0.05))", "unsat"), ("(< Q[0,0] P[0,0])", "sat")]
)
def test_equal_network_needs_no_file(comparison, result, paths, tmp_path):
    """`f` does not decrease along its first input."""
    assertions = [*BOX, "(<= -1.0 B[0,0])", "(<= B[0,0] A[0,0])", EQUAL_INPUTS[1], comparison]
    query = write_query(tmp_path, [FIRST, SECOND.format("(equal-to f)")], assertions)
    assert verify_property(paths["f"], query, 60).result == result


def test_several_tensors_follow_the_order_of_the_file(tmp_path):
    path = write_graph(tmp_path / "n.onnx", "y = Sub(x, z)", "float[1, 2] x, float[1, 2] z")
    tensors = "(declare-input A real [1,2]) (declare-input B real [1,2]) (declare-output P real [1,2])"
    bounds = [*BOX, "(<= 0 B[0,0] 1)", "(<= 4 B[0,1] 5)"]
    for threshold, result in (-2.9, "unsat"), (-3.1, "sat"):
        query = write_query(
            tmp_path, [f"(declare-network f {tensors})"], [*bounds, f"(>= P[0,1] {threshold})"]
        )
        assert verify_property(path, query, 60).result == result


@pytest.mark.parametrize(("element_type", "result"), [("real", "unsat"), ("float32", "sat")])
def test_float32_declaration_allows_for_rounding(element_type, result, tmp_path):
    """In float32, `x + 1024` rounds up to `1024 + 2**-13` before `x` reaches `2**-13`."""
    path = write_graph(tmp_path / "n.onnx", "y = Add(x, offset)", "float[1, 1] x", offset=[1024.0])
    tensors = f"(declare-input A {element_type} [1,1]) (declare-output P {element_type} [1,1])"
    query = write_query(
        tmp_path, [f"(declare-network f {tensors})"], ["(<= 0.00007 A[0,0] 0.00008)", "(>= P[0,0] 1024.0001)"]
    )
    actual = verify_property(path, query, 2).result
    assert (actual == "unsat") == (result == "unsat")


def test_standard_form_prints_each_tensor(paths, tmp_path, cli):
    assertions = [*BOX, *EQUAL_INPUTS, "(>= Q[0,0] 2.5)"]
    query = write_query(tmp_path, [FIRST, SECOND.format("")], assertions)
    result = cli("verify", query, "--network", f"g={paths['g']}", "--network", f"f={paths['f']}")
    assert result.out.splitlines() == [
        *("sat", "A float32 [1,2]", "1.0", "1.0", "P float32 [1,1]", "2.0"),
        *("B real [1,2]", "1.0", "1.0", "Q real [1,1]", "2.5"),
    ]
    (tmp_path / "all.csv").write_text("\"[('f', 'f.onnx'), ('g', 'g.onnx')]\",q.vnnlib,60")
    assert next(csv.reader([cli("verify", "--instances", tmp_path / "all.csv").out]))[2] == "sat"
    assert cli("verify", query, "--network", "f=f.onnx", "--timeout", 0.001).out == "timed-out\n"


@pytest.mark.parametrize(
    ("declarations", "assertions", "message"),
    [
        (
            [FIRST],
            ["(<= A[0,2] 1.0)"],
            "q.vnnlib:3: A[0,2] is not an element of A, which has the shape [1, 2]",
        ),
        ([FIRST], ["(<= A[1] 1.0)"], "A[1] is not an element"),
        ([FIRST], BOX[:3], "A[0,1] is not bounded on both sides"),
        ([FIRST, FIRST], BOX, "the network 'f' is declared twice"),
        ([FIRST, SECOND.format("")], BOX, "expected files for the networks ['f', 'g'], got ['f']"),
        ([FIRST, SECOND.format("(equal-to h)")], BOX, "equal-to must name an earlier network"),
        ([FIRST, SECOND.format('(declare-hidden H real [1] "r")')], BOX, "declare-hidden is not supported"),
        ([FIRST.replace("[1, 2]", "[1, 3]")], BOX, "declares 3 input(s) and 1 output(s), but f.onnx has 2"),
        ([FIRST.replace("32", "64")], BOX, "A is declared float64 [1, 2], but f.onnx reads float32"),
        ([FIRST.replace("32", "16")], BOX, "the type of A must be one of"),
        ([FIRST, "(declare-const X_0 Real)"], BOX, "cannot be mixed"),
        (["(vnnlib-version <3.0>)"], BOX, "expected the version <2.0>"),
    ],
)
def test_invalid_query_is_rejected(declarations, assertions, message, paths, tmp_path):
    with pytest.raises(NnspecError, match=re.escape(message)):
        verify_property({"f": paths["f"]}, write_query(tmp_path, declarations, assertions), 60)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["q.vnnlib", "--network", "f.onnx"], "--network expects NAME=PATH"),
        (["q.vnnlib", "--network", "f=a.onnx", "--network", "f=b.onnx"], "gives 'f' twice"),
        (["q.vnnlib"], "expected NET.onnx and PROP.vnnlib"),
        (["f.onnx", "q.vnnlib", "--network", "f=f.onnx"], "expected NET.onnx and PROP.vnnlib"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message, cli):
    result = cli("verify", *arguments)
    assert (result.status, message in result.err) == (2, True)


@pytest.mark.parametrize(("network", "number"), [("2_1", 2), ("1_7", 3), ("3_3", 3)])
def test_acas_xu_properties_agree_with_version_1(network, number, shared_data):
    directory = shared_data / "acasxu"
    (row,) = (
        row
        for row in csv.DictReader((directory / "expected.csv").read_text().splitlines())
        if f"_{network}_" in row["onnx"] and f"prop_{number}." in row["vnnlib"]
    )
    query = shared_data / "vnncomp" / "vnnlib2" / f"prop_{number}.vnnlib"
    assert verify_property(directory / row["onnx"], query, 300).result == row["expected"]


@pytest.mark.parametrize(
    ("operator", "first_range", "assertion", "float32_result"),
    [
        ("Softmax", "0 A[0,0] 200", "(>= P[0,1] P[0,2])", "sat"),
        ("LogSoftmax", "0 A[0,0] 1e9", "(>= P[0,1] P[0,2])", "sat"),
        ("Softmax", "0 A[0,0] 20", "(>= P[0,0] 1)", "sat"),
        ("LogSoftmax", "0 A[0,0] 20", "(>= P[0,0] 0)", "sat"),
        ("Softmax", "0 A[0,0] 20", "(>= P[0,1] P[0,2])", "unsat"),
        ("LogSoftmax", "-1 A[0,0] 0.99", "(or (> P[0,0] P[0,2]) (>= P[0,1] P[0,2]))", "unsat"),
        ("Softmax", "0 A[0,0] 5", "(>= P[0,0] 0.98)", "unsat"),
    ],
)
def test_float32_softmax_can_saturate_and_tie(operator, first_range, assertion, float32_result, tmp_path):
    """The logits are `[A[0,0], 0, 1]`, and no assertion holds in real arithmetic."""
    path = write_graph(tmp_path / "n.onnx", f"y = {operator}(x)", "float[1, 3] x")
    assertions = [f"(<= {first_range})", "(== A[0,1] 0)", "(== A[0,2] 1)", assertion]
    for element_type, expected in ("real", "unsat"), ("float32", float32_result):
        tensors = f"(declare-input A {element_type} [1,3]) (declare-output P {element_type} [1,3])"
        query = write_query(tmp_path, [f"(declare-network f {tensors})"], assertions)
        assert verify_property(path, query, 60).result == expected


def test_transposed_output_declaration_is_rejected(tmp_path):
    path = write_graph(tmp_path / "n.onnx", "y = Relu(x)", "float[1, 2, 3] x")
    tensors = "(declare-input A real [1,2,3]) (declare-output P real [1,3,2])"
    query = write_query(tmp_path, [f"(declare-network f {tensors})"], ["(<= P[0,1,0] 0)"])
    with pytest.raises(NnspecError, match=re.escape("P is declared [1, 3, 2], but n.onnx writes [1, 2, 3]")):
        verify_property(path, query, 60)


@pytest.mark.parametrize(
    ("inputs", "outputs", "is_permuted"),
    [("xv", "yz", False), ("AB", "PQ", False), ("vx", "yz", True), ("xv", "zy", True)],
)
def test_declarations_must_not_permute_the_names_in_the_file(inputs, outputs, is_permuted, tmp_path):
    path = write_graph(tmp_path / "f.onnx", "y = Sub(x, v)\nz = Sub(v, x)", "float[1] x, float[1] v")
    model = onnx.load(path)
    model.graph.output.append(onnx.helper.make_tensor_value_info("z", onnx.TensorProto.FLOAT, None))
    onnx.save(model, path)
    tensors = [f"(declare-input {name} real [1])" for name in inputs]
    tensors += [f"(declare-output {name} real [1])" for name in outputs]
    assertions = [f"(<= 2 {inputs[0]}[0] 3)", f"(<= 0 {inputs[1]}[0] 1)", f"(< {outputs[0]}[0] 0)"]
    query = write_query(tmp_path, [f"(declare-network f {' '.join(tensors)})"], assertions)
    if is_permuted:
        with pytest.raises(NnspecError, match="in another order"):
            verify_property(path, query, 60)
    else:
        assert verify_property(path, query, 60).result == "unsat"
