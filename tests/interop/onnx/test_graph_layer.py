"""An imported network that is not a chain of dense layers is an ordinary model."""

import json

import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import save_file

import nnspec
from nnspec.model.serialization import read_arrays
from tests.compiler.convolutional import ALL_LAYERS, SHAPE, SIZE, build_model, generate_rows
from tests.interop.helpers import write_graph

RESIDUAL = """s = Sub(x, half)\nh = Conv<pads=[1, 1, 1, 1]>(s, K, b)\nr = Clip(h, zero, two)\nt = Add(r, x)
    p = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(t)\nf = Flatten(p)\ny = MatMul(f, V)"""
SPEC = {"inputs": {"x": {"type": "vector", "size": 24, "range": [0, 1]}}, "outputs": {"y": "number"}}
ROWS = np.random.default_rng(0).random((64, 24), np.float32)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("residual") / "net.onnx"
    arrays = {"K": rng.normal(0, 0.5, (3, 3, 3, 3)), "V": rng.normal(size=(6, 1))}
    return write_graph(path, RESIDUAL, "float[N, 3, 2, 4] x", **arrays, half=0.5, zero=0.0, two=2.0)


def run_onnxruntime(path, rows):
    return onnxruntime.InferenceSession(path).run(None, {"x": np.float32(rows).reshape(-1, 3, 2, 4)})[0]


def test_model_is_saved_shown_exported_and_imported_again(path, tmp_path, cli):
    saved, exported, expected = tmp_path / "m.safetensors", tmp_path / "m.onnx", run_onnxruntime(path, ROWS)
    assert cli("import", path, "-o", saved).status == 0
    np.testing.assert_allclose(nnspec.load_model(saved).predict(ROWS), expected, atol=1e-5)
    shown = cli("show", saved)
    assert (shown.status, "91 parameters" in shown.out) == (0, True), shown.out
    assert cli("export", saved, "-o", exported).status == 0
    again = nnspec.import_onnx(exported)
    assert again.spec.hidden == nnspec.load_model(saved).spec.hidden
    np.testing.assert_allclose(again.predict(ROWS), expected, atol=1e-5)


def test_image_input_is_read_with_its_channels_last(path):
    model = nnspec.import_onnx(path, SPEC | {"inputs": {"x": {"type": "image", "size": [2, 4]}}})
    assert "gather" not in [node.op for node in model.spec.hidden[0].nodes]
    images = np.random.default_rng(0).integers(0, 256, (5, 2, 4, 3), np.uint8)
    np.testing.assert_allclose(
        model.predict(images), run_onnxruntime(path, images.transpose(0, 3, 1, 2)), atol=1e-3
    )


def test_claims_are_proved_and_refuted(path):
    largest = float(run_onnxruntime(path, ROWS).max())
    claims = {"true": {"always": "abs(y) < 100"}, "false": {"always": f"y < {largest - 0.01}"}}
    results = nnspec.check(nnspec.import_onnx(path, SPEC | {"claims": claims}))
    assert [result.verdict for result in results] == ["proved", "refuted"]


def test_operator_without_a_relaxation_gives_tested(tmp_path):
    path = write_graph(
        tmp_path / "net.onnx", "s = Softmax(x)\nt = Tanh(s)\ny = MatMul(t, V)", V=np.ones((4, 1))
    )
    spec = SPEC | {"inputs": {"x": {"type": "vector", "size": 4, "range": [0, 1]}}}
    (result,) = nnspec.check(nnspec.import_onnx(path, spec | {"claims": {"bounded": {"always": "y < 1.01"}}}))
    assert result.verdict == "tested"
    assert "softmax" in str(result).lower()


def test_fine_tuning_changes_only_the_learned_arrays(path):
    model, targets = nnspec.import_onnx(path, SPEC), run_onnxruntime(path, ROWS)[:, 0] + ROWS[:, 0]
    training = {"epochs": 40, "optimizer": "adam", "learning_rate": 0.02}
    tuned = nnspec.train(SPEC | {"training": training}, {"x": ROWS, "y": targets}, init=model)
    before, after = (np.mean((x.predict(ROWS)["y"].to_numpy() - targets) ** 2) for x in (model, tuned))
    assert after < before / 2
    assert tuned.spec.hidden == model.spec.hidden
    assert all((tuned.params[name] != array).any() for name, array in model.params.items())


def test_yaml_output_is_rejected(path, tmp_path, cli):
    result = cli("import", path, "-o", tmp_path / "m.yaml")
    assert (result.status, "Import it as a .safetensors model" in result.err) == (2, True)


@pytest.mark.parametrize(
    ("op", "edit", "message"),
    [
        ("gather", {"indices": [24] * 24}, "the index 24 is outside"),
        ("add", {"inputs": [1, 99]}, "earlier node"),
        ("add", {"inputs": [1]}, "expected 2 earlier node"),
        ("add", {"op": "eval"}, "needs a known `op`"),
        ("conv2d", {"shape": [2, 4, 4]}, "does not match an input of width 24"),
        ("conv2d", {"groups": 3}, "has shape [3, 3, 3, 3], expected [3, 3, 1, 3]"),
        ("conv2d", {"padding": [10**9, 0, 0, 0]}, "does not fit"),
        ("max_pool", {"padding": [2, 0, 0, 0]}, "leaves some windows without a pixel"),
        ("rescale", {"scale": [1.0] * 5}, "must divide the width 24"),
    ],
)
def test_edited_model_file_exits_2(op, edit, message, path, tmp_path, cli):
    nnspec.import_onnx(path).save(saved := tmp_path / "m.safetensors")
    arrays, header = read_arrays(saved, "model")
    next(node for node in header["spec"]["hidden"][0]["nodes"] if node["op"] == op).update(edit)
    save_file(arrays, saved, {"nnspec": json.dumps(header)})
    result = cli("show", saved)
    assert (result.status, message in result.err) == (2, True), result.err


@pytest.mark.parametrize(
    "body",
    [
        "s = Sub(x, means)\nr = Abs(s)\ny = MatMul(r, A)",
        "s = Sub(x, means)\nh = MatMul(s, A)\nr = Tanh(h)\nk = MatMul(s, A)\ny = Mul(r, k)",
        "p = Abs(x)\ns = Sub(p, means)\ny = MatMul(s, A)",
        "s = Add(x, means)\nr = Abs(s)\nt = Tanh(x)\nu = Concat<axis=1>(t, r)\ny = Mul(u, small)",
    ],
)
def test_large_means_lose_no_precision(body, tmp_path):
    means = np.array([5.4e6, 7.3e5, 2020, 0.5])
    path = write_graph(tmp_path / "net.onnx", body, means=means, small=[1.0] * 4 + [1e-7] * 4)
    rows = np.float32(np.random.default_rng(0).normal(size=(8, 4)) + means * ("Sub" in body))
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"x": rows})
    np.testing.assert_allclose(nnspec.import_onnx(path).predict(rows), expected, atol=2e-5)


def test_convolutional_model_is_exported_and_imported_again(tmp_path):
    inputs = {"pixels": {"type": "vector", "shape": list(SHAPE)}, "age": "number"}
    model, rows = build_model(ALL_LAYERS, inputs=inputs), generate_rows(6, seed=1)
    nnspec.export_onnx(model, tmp_path / "m.onnx")
    columns, expected = {name: rows[name] for name in inputs}, model.predict(rows)["y"]
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    np.testing.assert_allclose(session.run(None, columns)[0], expected, rtol=1e-5, atol=1e-4)
    assert session.run(None, {name: column[:0] for name, column in columns.items()})[0].shape == (0,)
    spec = {"inputs": inputs | {"pixels": {"type": "vector", "size": SIZE}}, "outputs": {"y": "number"}}
    again = nnspec.import_onnx(tmp_path / "m.onnx", spec)
    np.testing.assert_allclose(again.predict(columns)["y"], expected, rtol=1e-5, atol=1e-4)


def test_enforced_constraint_is_proved_exported_and_imported_again(path, tmp_path):
    targets = run_onnxruntime(path, ROWS)[:, 0]
    limit = round(float(np.median(targets)), 2)
    claims = {"capped": {"always": f"y <= {limit}", "where": "x[0] >= 0.5", "enforce": True}}
    spec = SPEC | {"claims": claims, "training": {"epochs": 2}}
    model = nnspec.train(spec, {"x": ROWS, "y": targets}, init=nnspec.import_onnx(path, SPEC))
    assert model.fitted.constraints
    assert [result.verdict for result in nnspec.check(model)] == ["proved"]
    nnspec.export_onnx(model, exported := tmp_path / "m.onnx")
    expected = model.predict(ROWS)["y"]
    (actual,) = onnxruntime.InferenceSession(exported).run(None, {"x": np.float64(ROWS)})
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    np.testing.assert_allclose(nnspec.import_onnx(exported, SPEC).predict(ROWS)["y"], expected, atol=1e-5)
