"""Precision, class order and determinism of imported networks."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import nnspec
from tests.interop.helpers import write_graph, write_property

DENSE = "h = Gemm(s, A, a)\nr = Relu(h)\ny = Gemm(r, B, b)"
MEANS = np.array([5_400_000.0, 0.5, -730_000.0, 2_020.0])
VECTOR_OUTPUT = {"y": {"type": "vector", "size": 3}}


def run_onnxruntime(path, rows, dtype=np.float32):
    return onnxruntime.InferenceSession(path).run(None, {"x": np.asarray(rows, dtype)})[0]


def import_and_reload(cli, path, suffix, *options):
    output = path.with_suffix(suffix)
    result = cli("import", path, "-o", output, *options)
    assert result.status == 0, result.err
    return nnspec.train(output) if suffix == ".yaml" else nnspec.load_model(output)


SCALED_GRAPHS = {
    "subtraction": f"s = Sub(x, means)\n{DENSE}",
    "standardization": f"d = Add(x, negated)\ns = Div(d, deviations)\n{DENSE}",
    "batch norm": f"s = BatchNormalization(x, ones, zeros, means, deviations)\n{DENSE}",
    "leaky": "s = Sub(x, means)\n" + DENSE.replace("Relu", "LeakyRelu<alpha=0.2>"),
    "SiLU": "s = Sub(x, means)\nh = Gemm(s, A, a)\ng = Sigmoid(h)\nr = Mul(h, g)\ny = Gemm(r, B, b)",
    "softmax": "s = Sub(x, means)\nh = Gemm(s, A, a)\ny = Softmax(h)",
    "after a permutation": (
        "q = Reshape(x, square)\nt = Transpose<perm=[0, 2, 1]>(q)\nf = Flatten(t)\n"
        f"s = Sub(f, permuted)\n{DENSE}"
    ),
    "after an activation": f"e = Mul(x, signs)\np = Relu(e)\ns = Sub(p, magnitudes)\n{DENSE}",
}


@pytest.mark.parametrize("suffix", [".safetensors", ".yaml"])
@pytest.mark.parametrize("name", SCALED_GRAPHS)
def test_large_means_lose_no_precision(name, suffix, tmp_path, cli):
    constants = {
        "means": MEANS,
        "negated": -MEANS,
        "permuted": MEANS[[0, 2, 1, 3]],
        "signs": np.sign(MEANS),
        "magnitudes": abs(MEANS),
        "deviations": [3.0, 0.7, 1.3, 5.0],
        "ones": np.ones(4),
        "zeros": np.zeros(4),
        "square": [-1, 2, 2],
    }
    path = write_graph(tmp_path / "net.onnx", SCALED_GRAPHS[name], **constants)
    rows = np.float32(MEANS + np.random.default_rng(0).uniform(-4, 4, (12, 4)))
    if name == "batch norm":  # onnxruntime folds this mean in float32 itself.
        exact = (rows - MEANS) / np.sqrt(np.float32(constants["deviations"]) + 1e-5)
        expected = run_onnxruntime(write_graph(tmp_path / "dense.onnx", f"s = Identity(x)\n{DENSE}"), exact)
    else:
        expected = run_onnxruntime(path, rows)
    actual = import_and_reload(cli, path, suffix).predict(rows).to_numpy()[:, -expected.shape[1] :]
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=2e-5)


def test_claims_on_input_with_large_mean_get_expected_verdicts(tmp_path, cli):
    constants = {"means": [0.0, 0, 5_400_000], "W": [[0.0], [1], [0.35]]}
    path = write_graph(
        tmp_path / "net.onnx", "s = Sub(x, means)\ny = MatMul(s, W)", "float[N, 3] x", **constants
    )
    (tmp_path / "spec.yaml").write_text(
        """
inputs:
  zone: {type: category, classes: [a, b]}
  northing: {type: number, range: [5399990, 5400010]}
outputs: {y: number}
claims:
  value: {table: [{zone: a, northing: 5400002, y: 0.7}], within: 0.00001}
  maximum: {always: y < 4.501, expect: proved}
  below the maximum: {always: y < 4.499, expect: refuted}
"""
    )
    import_and_reload(cli, path, ".safetensors", "--spec", tmp_path / "spec.yaml")
    result = cli("check", tmp_path / "net.safetensors")
    assert result.status == 0, result.out


def test_float64_inputs_keep_their_precision(tmp_path):
    text = """<ir_version: 9, opset_import: ["": 17]> net (double[N, 1] x) => (double[N, 1] y)
    <double[1] mean = {1700000001.25}, double[1, 1] W = {0.5}> {s = Sub(x, mean)\ny = MatMul(s, W)}"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "net.onnx")
    model = nnspec.import_onnx(tmp_path / "net.onnx")
    assert model.predict(np.array([[1_700_000_004.0]])).item() == 1.375
    with pytest.raises(nnspec.NnspecError, match="large means from float64 inputs"):
        nnspec.import_onnx(tmp_path / "net.onnx", written=True)


@pytest.mark.parametrize(
    ("shape", "axes"), [("3, 2, 4", (0, 3, 1, 2)), ("2, 4, 3", (0, 1, 2, 3))], ids=["NCHW", "NHWC"]
)
def test_image_is_passed_in_channel_layout_of_file(shape, axes, tmp_path):
    rng = np.random.default_rng(0)
    constants = {"W": rng.normal(size=(24, 3)), "mean": 128.0}
    body = "s = Sub(x, mean)\nf = Flatten(s)\ny = MatMul(f, W)"
    path = write_graph(tmp_path / "net.onnx", body, f"float[N, {shape}] x", **constants)
    model = nnspec.import_onnx(
        path, {"inputs": {"x": {"type": "image", "size": [2, 4]}}, "outputs": VECTOR_OUTPUT}
    )
    images = rng.integers(0, 256, (5, 2, 4, 3), np.uint8)
    np.testing.assert_allclose(
        model.predict(images), run_onnxruntime(path, images.transpose(axes)), atol=1e-3
    )


def test_image_beside_another_input_is_passed_channels_first(tmp_path):
    rng = np.random.default_rng(0)
    body = "f = Flatten(x)\nj = Concat<axis=1>(v, f)\ny = MatMul(j, W)"
    signature = "float[N, 2] v, float[N, 3, 2, 4] x"
    path = write_graph(tmp_path / "net.onnx", body, signature, W=rng.normal(size=(26, 3)))
    inputs = {"v": {"type": "category", "classes": ["a", "b"]}, "x": {"type": "image", "size": [2, 4]}}
    model = nnspec.import_onnx(path, {"inputs": inputs, "outputs": VECTOR_OUTPUT})
    images = rng.integers(0, 256, (2, 2, 4, 3), np.uint8)
    feed = {"v": np.eye(2, dtype=np.float32), "x": np.float32(images.transpose(0, 3, 1, 2))}
    (expected,) = onnxruntime.InferenceSession(path).run(None, feed)
    np.testing.assert_allclose(model.predict({"v": ["a", "b"], "x": images}), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("section", "kind", "labels", "classes"),
    [
        ("inputs", "category", ["grade 1", "grade 2", "grade 10"], ["grade 1", "grade 10", "grade 2"]),
        ("inputs", "category", [1, 2, 10], [1, 10, 2]),
        ("inputs", "binary", ["female", "male"], ["male", "female"]),
        ("outputs", "category", ["a", "b", "c"], ["c", "a", "b"]),
        ("outputs", "binary", ["benign", "malignant"], ["malignant", "benign"]),
        ("outputs", "binary", [1, 2], [2, 1]),
    ],
)
def test_class_order_must_be_declared(section, kind, labels, classes, tmp_path):
    """The network gives its largest output to the last input, or to the last class."""
    weights = np.arange(1.0, 4 if kind == "category" else 2)[None]
    weights = weights.T if section == "inputs" else weights
    path = write_graph(tmp_path / "net.onnx", "y = MatMul(x, W)", f"float[N, {len(weights)}] x", W=weights)
    name = "x" if section == "inputs" else "y"
    rows = [{"x": 1, "y": 1} | {name: label} for label in labels]
    spec = {"inputs": {"x": "number"}, "outputs": {"y": "number"}, "data": {"train": {"rows": rows}}}
    with pytest.raises(nnspec.NnspecError, match=f"{section}.{name}: an imported {kind} needs `classes`"):
        nnspec.import_onnx(path, spec | {section: {name: kind}})
    model = nnspec.import_onnx(path, spec | {section: {name: {"type": kind, "classes": classes}}})
    if section == "inputs":
        assert model.predict({"x": classes[-1]})["y"].item() == weights.max()
    else:
        assert model.predict({"x": 1})["y"].item() == classes[-1]


def test_numeric_binaries_need_no_classes(tmp_path):
    path = write_graph(tmp_path / "net.onnx", "y = MatMul(x, W)", "float[N, 1] x", W=[[1.0]])
    rows = [{"x": -2, "y": 0}, {"x": 5, "y": 1}]
    spec = {"inputs": {"x": "binary"}, "outputs": {"y": "binary"}, "data": {"train": {"rows": rows}}}
    assert nnspec.import_onnx(path, spec).predict(rows)["y"].to_list() == [0, 1]


def test_text_input_is_rejected(tmp_path):
    path = write_graph(tmp_path / "net.onnx", f"s = Identity(x)\n{DENSE}")
    with pytest.raises(nnspec.NnspecError, match="cannot read a text input"):
        nnspec.import_onnx(path, {"inputs": {"x": "text"}, "outputs": VECTOR_OUTPUT})


def create_branch(node):
    return f"() => (float[4] z) {{z = {node}}}"


NOISE_NODES = {
    "RandomNormal": "RandomNormal<shape=[4]>()",
    "RandomUniform": "RandomUniform<shape=[4], seed=1.0>()",
    "RandomNormalLike": "RandomNormalLike(half)",
    "RandomUniformLike": "RandomUniformLike(half)",
    "Bernoulli": "Bernoulli(half)",
    "Multinomial": "Multinomial<sample_size=4>(logits)",
    "Dropout": "Dropout(half, rate, true)",
}


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("operator", NOISE_NODES)
def test_random_operator_is_rejected(operator, is_nested, tmp_path, cli):
    """The noise is too small for a comparison with onnxruntime to notice."""
    node = NOISE_NODES[operator]
    if is_nested:
        node = (
            f"If<then_branch=t {create_branch(node)}, else_branch=e {create_branch('Identity(half)')}>(true)"
        )
    body = f"""half = Constant<value_floats=[0.5, 0.5, 0.5, 0.5]>()
        rate = Constant<value_float=0.5>()
        logits = Constant<value=float[1, 2] {{1, 1}}>()
        n = {node}
        f = Cast<to=1>(n)
        e = Mul(f, tiny)
        y = Add(x, e)"""
    path = write_graph(tmp_path / "net.onnx", body, tiny=1e-5, true=True)
    property_path = write_property(tmp_path / "p.vnnlib", 4, 4, "(>= Y_0 1.00009)", box=[(0, 1)] * 4)
    for result in cli("verify", path, property_path), cli("import", path, "-o", tmp_path / "net.safetensors"):
        assert (result.status, result.out) == (2, "")
        assert f"operator {operator} is not supported" in result.err
        assert "its output is random" in result.err


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        ("y = Dropout(x, rate, true)", 17),
        ("y = Dropout(x)", 6),
        ("y, u, v = BatchNormalization<training_mode=1>(x, m, m, m, ones)", 17),
        ("y, u, v, w, z = BatchNormalization(x, m, m, m, ones)", 9),
    ],
)
def test_training_mode_is_rejected(body, opset, tmp_path):
    path = write_graph(tmp_path / "net.onnx", body, opset=opset, rate=1e-6, true=True, ones=np.ones(4))
    with pytest.raises(nnspec.NnspecError, match="it is in training mode"):
        nnspec.import_onnx(path)


def test_dropout_in_inference_mode_is_the_identity(tmp_path):
    path = write_graph(tmp_path / "net.onnx", "y = Dropout(x, rate, false)", rate=0.5, false=False)
    assert nnspec.import_onnx(path).predict(np.array([[1.0, 2, 3, 4]])).row(0) == (1, 2, 3, 4)


@pytest.mark.parametrize(
    ("max_python", "expected"),
    [
        ((3, 13), "which has no build for Python 3.*\n.*Use Python 3.13"),
        ((4, 0), "from nnspec's 'onnx' extra"),
    ],
)
def test_import_and_verify_report_missing_onnxruntime(max_python, expected, tmp_path, cli, monkeypatch):
    path = write_graph(tmp_path / "net.onnx", f"s = Identity(x)\n{DENSE}")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setattr("nnspec.errors.ONNXRUNTIME_MAX_PYTHON", max_python)
    with pytest.raises(nnspec.NnspecError, match=f"this needs onnxruntime, {expected}") as raised:
        nnspec.import_onnx(path)
    for result in cli("import", path, "-o", tmp_path / "m.safetensors"), cli("verify", path, "p.vnnlib"):
        assert (result.status, result.err.strip()) == (2, str(raised.value))


def test_export_and_package_import_work_without_onnxruntime(tmp_path):
    script = """
import sys
sys.modules["onnxruntime"] = None
import nnspec
model = nnspec.train({"inputs": {"x": "number"}, "outputs": {"y": {"type": "number", "weights": [[2]]}}})
nnspec.export_onnx(model, sys.argv[1])
try:
    nnspec.import_onnx(sys.argv[1])
except nnspec.NnspecError as error:
    print(error)
"""
    path = tmp_path / "net.onnx"
    stdout = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    assert "this needs onnxruntime" in stdout
    assert run_onnxruntime(path, [3], np.float64).tolist() == [6]


def build_class_spec(*outputs):
    inputs = {"x": {"type": "vector", "size": 4}}
    return {"inputs": inputs, "outputs": {f"y{index}": output for index, output in enumerate(outputs)}}


@pytest.mark.parametrize(
    ("tail", "output_count"),
    [("y = Gather<axis=1>(p, index)", 1), ("y = Concat<axis=1>(p, q)", 6)],
)
def test_selected_sigmoid_is_not_applied_twice(tail, output_count, tmp_path):
    body = f"h = Gemm(x, A, a)\nz = Gemm(h, B, b)\np = Sigmoid(z)\nn = Neg(z)\nq = Sigmoid(n)\n{tail}"
    path = write_graph(tmp_path / "net.onnx", body, index=[2])
    rows = np.random.default_rng(0).normal(size=(5, 4))
    predictions = nnspec.import_onnx(path, build_class_spec(*["binary"] * output_count)).predict(rows)
    probabilities = predictions.select("^.*_probability$")
    np.testing.assert_allclose(probabilities, run_onnxruntime(path, rows), atol=1e-5)


@pytest.mark.parametrize(
    "tail",
    [
        "p = Softmax(z)\ny = Gather<axis=1>(p, index)",
        "p = Sigmoid(z)\ny = ReduceMean<axes=[1]>(p)",
        "p = HardSigmoid(z)\ny = Gather<axis=1>(p, index)",
    ],
)
def test_probability_without_a_logit_is_rejected_as_a_class(tail, tmp_path):
    path = write_graph(tmp_path / "net.onnx", f"z = Gemm(x, A, a)\n{tail}", index=[2])
    assert nnspec.import_onnx(path, build_class_spec("number"))
    with pytest.raises(nnspec.NnspecError, match="between 0 and 1"):
        nnspec.import_onnx(path, build_class_spec("binary"))


def test_exported_binary_is_imported_again(tmp_path):
    output = {"type": "binary", "classes": ["ham", "spam"]}
    model = nnspec.train(build_class_spec(output | {"weights": [1, -2, 3, -4]}))
    nnspec.export_onnx(model, path := tmp_path / "net.onnx")
    again, rows = nnspec.import_onnx(path, build_class_spec(output)), np.eye(4)
    assert again.predict(rows).equals(model.predict(rows))
    with pytest.raises(nnspec.NnspecError, match="orders these classes"):
        nnspec.import_onnx(path, build_class_spec(output | {"classes": ["spam", "ham"]}))


def test_exported_cutoff_must_be_declared(tmp_path):
    output = {"type": "binary", "classes": ["ham", "spam"]}
    model = nnspec.train(build_class_spec(output | {"weights": [1, -1, 3, -4], "cutoff": 0.2}))
    nnspec.export_onnx(model, path := tmp_path / "net.onnx")
    with pytest.raises(nnspec.NnspecError, match=r"cutoff\(s\) 0.2, "):
        nnspec.import_onnx(path, build_class_spec(output))
    again = nnspec.import_onnx(path, build_class_spec(output | {"cutoff": 0.2}))
    assert again.predict(np.eye(4)).equals(model.predict(np.eye(4)))


def test_threshold_on_a_probability_must_be_declared_unless_it_is_the_default(tmp_path):
    body = "z = MatMul(x, m)\ny = Sigmoid(z)\nf = Flatten(y)\nlabel = Greater(f, limit)"
    assert nnspec.import_onnx(write_graph(tmp_path / "net.onnx", body, limit=0.5), build_class_spec("binary"))
    with pytest.raises(nnspec.NnspecError, match=r"cutoff\(s\) 0.3, "):
        nnspec.import_onnx(write_graph(tmp_path / "net.onnx", body, limit=0.3), build_class_spec("binary"))
