"""`nnspec import`, against onnxruntime."""

import numpy as np
import onnxruntime
import pytest

import nnspec
from nnspec.interop.onnx.importer import import_onnx
from tests.interop.helpers import write_graph

TORCH = "h = Gemm<transB=1>(x, At, a)\n{}\ny = Gemm<transB=1>(r, Bt, b)"
RELU = TORCH.format("r = Relu(h)")

GRAPHS = {
    "PyTorch": (RELU, {}),
    "a fixed batch": (
        "f = Reshape(x, s)\n" + RELU.replace("(x,", "(f,"),
        {"inputs": "float[8, 2, 2] x", "s": [8, 4]},
    ),
    "view(size(0), -1)": (
        "d = Shape(x)\nn = Gather(d, first)\ns = Concat<axis=0>(n, rest)\nf = Reshape(x, s)\n"
        + RELU.replace("(x,", "(f,"),
        {"inputs": "float[N, 1, 2, 2] x", "first": [0], "rest": [-1]},
    ),
    "Keras": (
        "p = MatMul(x, A)\nh = Add(p, a)\nr = Tanh(h)\nq = MatMul(r, B)\nz = Add(b, q)\ny = Softmax(z)",
        {},
    ),
    "VNN-COMP": (
        "e = Sub(x, m)\nd = Div(e, two)\nf = Flatten(d)\n"
        "p = MatMul(f, A)\nr = Relu(p)\nq = MatMul(r, B)\ny = Relu(q)",
        {"inputs": "float[1, 1, 1, 4] x", "opset": 8, "two": 2.0},
    ),
    "a column": ("h = MatMul(At, x)\nr = Sigmoid(h)\ny = MatMul(Bt, r)", {"inputs": "float[4, 1] x"}),
    "channels last": (
        "t = Transpose<perm=[0, 2, 1]>(x)\nf = Flatten(t)\ny = Gemm<alpha=2.0, beta=0.5>(f, A, a)",
        {"inputs": "float[N, 2, 2] x"},
    ),
    "batch norm and dropout": (
        TORCH.format("n = BatchNormalization(h, c, a, c, v)\ne = Elu(n)\nr = Dropout(e)"),
        {"v": np.arange(1.0, 7)},
    ),
    "leaky": (TORCH.format("r = LeakyRelu(h)"), {}),
    "custom leaky slopes": (
        "h = Gemm(x, A, a)\nr = LeakyRelu<alpha=0.2>(h)\nz = Gemm(r, B, b)\ny = LeakyRelu<alpha=0.3>(z)",
        {},
    ),
    "leaky slopes of 0 and 1": (TORCH.format("t = LeakyRelu<alpha=0.0>(h)\nr = LeakyRelu<alpha=1.0>(t)"), {}),
    "explicit default attributes": (TORCH.format("r = Elu<alpha=1.0>(h)"), {}),
    "Swish": (TORCH.format("r = Swish<alpha=1.0>(h)"), {"opset": 24}),
    "softplus": (TORCH.format("r = Softplus(h)"), {}),
    "SiLU": (TORCH.format("g = Sigmoid(h)\nr = Mul(h, g)"), {}),
    "GELU": (TORCH.format("r = Gelu(h)"), {"opset": 20}),
    "GELU in PyTorch": (
        TORCH.format("d = Div(h, root)\ne = Erf(d)\ng = Add(e, one)\nt = Mul(h, g)\nr = Mul(t, half)"),
        {"root": 2**0.5, "one": 1.0, "half": 0.5},
    ),
    "GELU in Keras": (
        TORCH.format(
            "n = Neg(h)\nd = Mul(n, root)\ne = Erf(d)\ng = Sub(one, e)\nt = Mul(half, h)\nr = Mul(t, g)"
        ),
        {"root": 2**-0.5, "one": 1.0, "half": 0.5},
    ),
}


def run_onnxruntime(path, rows):
    session = onnxruntime.InferenceSession(path)
    shape = [size if isinstance(size, int) else 1 for size in session.get_inputs()[0].shape]
    outputs = np.array(
        [session.run(None, {"x": np.resize(row, shape)})[0].ravel() for row in np.float32(rows)]
    )
    return outputs[:, : outputs.shape[1] * 4 // np.prod(shape)]


@pytest.mark.parametrize("name", GRAPHS)
def test_imported_model_matches_onnxruntime(name, tmp_path):
    body, options = GRAPHS[name]
    path, rows = (
        write_graph(tmp_path / "net.onnx", body, **options),
        np.random.default_rng(0).normal(size=(9, 4)),
    )
    expected = run_onnxruntime(path, rows)
    actual = import_onnx(path).predict(rows).to_numpy()[:, -expected.shape[1] :]
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (TORCH.format("r = Softsign(h)"), "operator Softsign is not supported"),
        (
            TORCH.format("r = Swish<alpha=0.5>(h)"),
            "Swish is not supported: no activation matches its attributes",
        ),
        ('y = ConvTranspose<auto_pad="SAME_UPPER">(x, A)', "it needs explicit `pads`"),
        ("y = Conv(x, A)", "operator Conv is not supported"),
        ("y = MatMul(x, B)", "multiplies shapes [1, 4] and [6, 3]"),
    ],
)
def test_unsupported_operator_is_rejected_by_name(body, message, tmp_path, cli):
    result = cli("import", write_graph(tmp_path / "net.onnx", body), "-o", tmp_path / "net.safetensors")
    assert (result.status, message in result.err) == (2, True), result.err
    assert not (tmp_path / "net.safetensors").exists()


@pytest.mark.parametrize("content", [b"", b"inputs: {x: number}", None])
def test_non_onnx_file_is_rejected(content, tmp_path, cli):
    if content is not None:
        (tmp_path / "net.onnx").write_bytes(content)
    result = cli("import", tmp_path / "net.onnx", "-o", tmp_path / "net.safetensors")
    assert (result.status, "net.onnx: cannot be read" in result.err) == (2, True), result.err


BASE_SPEC = """
inputs:
  colour: {type: category, classes: [red, blue]}  # one-hot
  age: {type: number, range: [0, 1]}
  member: binary
outputs:
  risk: number
  costs: {type: vector, size: 2}
data: {test: {rows: [{colour: red, age: 0.5, member: 1, risk: 0, costs: [0, 0]}]}}
claims:
  bounded: {always: abs(risk) < 100, expect: proved}
  robust: {robust: {output: risk, radius: 0.001}, within: 0.1, expect: proved}
  not constant: {ignores: {output: risk, input: age}, expect: refuted}
"""


@pytest.mark.parametrize("output", ["net.safetensors", "net.yaml"])
def test_base_spec_supplies_names_and_claims(output, tmp_path, cli):
    path, base_spec = write_graph(tmp_path / "net.onnx", RELU), tmp_path / "base.yaml"
    base_spec.write_text(BASE_SPEC)
    assert cli("import", path, "--spec", base_spec, "-o", tmp_path / output).status == 0
    assert cli("check", tmp_path / output).status == 0
    model = (nnspec.train if output.endswith("yaml") else nnspec.load_model)(tmp_path / output)
    actual = model.predict({"colour": "blue", "age": 0.25, "member": 1}).to_numpy()
    np.testing.assert_allclose(actual, run_onnxruntime(path, [[0, 1, 0.25, 1]]), rtol=1e-5)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[red, blue]", "[red, blue, green]", "these have 5 feature(s), but net.onnx reads 4"),
        (
            "risk: number",
            "risk: number\n  more: number",
            "these have 4 unit(s), but the network's last layer has 3",
        ),
        ("outputs:", "hidden: [8]\noutputs:", "Remove `hidden`"),
    ],
)
@pytest.mark.parametrize("output", ["net.safetensors", "net.yaml"])
def test_mismatched_base_spec_is_rejected_with_location(old, new, message, output, tmp_path, cli):
    (tmp_path / "base.yaml").write_text(BASE_SPEC.replace(old, new).replace("risk: 0,", "risk: 0, more: 0,"))
    result = cli(
        "import",
        write_graph(tmp_path / "net.onnx", RELU),
        "--spec",
        tmp_path / "base.yaml",
        "-o",
        tmp_path / output,
    )
    assert (result.status, message in result.err, "base.yaml:" in result.err) == (2, True, True), result.err


def test_inputs_in_another_order_than_the_files_are_rejected(tmp_path):
    path = write_graph(tmp_path / "net.onnx", "y = Sub(income, debt)", "float[N, 1] income, float[N, 1] debt")
    spec = {"inputs": {"income": "number", "debt": "number"}, "outputs": {"y": "number"}}
    assert nnspec.import_onnx(path, spec).predict({"debt": [1], "income": [3]})["y"][0] == 2
    with pytest.raises(nnspec.NnspecError, match=r"orders these inputs as \['income', 'debt'\]"):
        nnspec.import_onnx(path, spec | {"inputs": {"debt": "number", "income": "number"}})
