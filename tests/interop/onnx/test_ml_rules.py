"""Linear models and imputation, as skl2onnx and nnspec write them, against onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import pytest

import nnspec
from nnspec.interop.vnnlib.verify import verify_property
from tests.interop.helpers import write_property

CLASSIFIER = (
    'label, y = ai.onnx.ml.LinearClassifier<post_transform="{}", classlabels_{}, '
    "coefficients={}, intercepts={}>(x)"
)
THREE_CLASSES = "ints=[7, 3, 5]", [1.0, -2.0, 0.5, 0.5, -1.0, 3.0], [0.1, 0.7, -0.3]
TWO_CLASSES = 'strings=["yes", "no"]', [-1.0, 2.0, 1.0, -2.0], [-0.3, 0.3]
NORMALIZER = '\ny = ai.onnx.ml.Normalizer<norm="L1">(p)'
IMPUTER = "i = ai.onnx.ml.Imputer<imputed_value_floats=[4.0, -3.0], replaced_value_float={}>({})"
REGRESSOR = "y = ai.onnx.ml.LinearRegressor<coefficients=[2.0, 0.5], intercepts=[1.0]>(i)"
ROWS = np.float32(np.random.default_rng(0).normal(size=(20, 2)))
MISSING_ROWS = np.float32([[np.nan, 1], [2, np.nan], [np.nan, np.nan]])
SPEC = {
    "inputs": {"first": "number", "second": "number"},
    "outputs": {"y": "number"},
    "data": {"train": {"rows": [{"first": value, "second": 1 - value, "y": 0} for value in range(5)]}},
}


def write_model(directory, body):
    header = '<ir_version: 9, opset_import: ["": 17, "ai.onnx.ml": 1]>'
    model = onnx.parser.parse_model(f"{header} net (float[N, 2] x) => (float[N, M] y) {{{body}}}")
    if "label" in body:
        label_type = onnx.TensorProto.STRING if "strings" in body else onnx.TensorProto.INT64
        model.graph.output.insert(0, onnx.helper.make_tensor_value_info("label", label_type, None))
    onnx.save(model, directory / "net.onnx")
    return directory / "net.onnx"


def run_onnxruntime(path, rows):
    return onnxruntime.InferenceSession(path).run(None, {"x": rows})


@pytest.mark.parametrize(
    "body",
    [
        CLASSIFIER.format("LOGISTIC", *TWO_CLASSES),
        CLASSIFIER.format("SOFTMAX", *THREE_CLASSES).replace("y =", "p =") + NORMALIZER,
    ],
    ids=["logistic", "softmax"],
)
def test_classifier_keeps_its_labels_and_probabilities(body, tmp_path):
    path = write_model(tmp_path, body)
    labels, probabilities = run_onnxruntime(path, ROWS)
    actual = nnspec.import_onnx(path).predict(ROWS)
    assert actual["y"].to_list() == labels.tolist()
    np.testing.assert_allclose(actual[:, 1:], probabilities, atol=1e-6)
    corner_probability = run_onnxruntime(path, np.float32([[0, 1]]))[1][0, 0]
    for margin, expected in (0.001, "sat"), (-0.001, "unsat"):
        sign, limit = (
            (">=", corner_probability - margin) if "yes" in body else ("<=", corner_probability + margin)
        )
        assertion, class_count = f"({sign} Y_0 {limit})", probabilities.shape[1]
        property_path = write_property(tmp_path / "p.vnnlib", 2, class_count, assertion, box=[(0, 1)] * 2)
        assert verify_property(path, property_path, 60).result == expected


@pytest.mark.parametrize("violation", ["(> Y[1] 1.0)", "(< Y[0] 0.0)"])
def test_float32_sigmoid_may_exceed_one(violation, tmp_path):
    """onnxruntime's does at 17.482065, on processors with AVX2."""
    body = "c = Constant<value=float[2, 1] {1, 0}>()\nz = MatMul(x, c)\np = Sigmoid(z)\n"
    body += "one = Constant<value_float=1.0>()\nq = Sub(one, p)\ny = Concat<axis=1>(q, p)"
    (tmp_path / "p.vnnlib").write_text(
        f"""(declare-network f (declare-input X float32 [2]) (declare-output Y float32 [2]))
        (assert (== X[0] 17.482065)) (assert (== X[1] 0.0)) (assert {violation})"""
    )
    assert verify_property(write_model(tmp_path, body), tmp_path / "p.vnnlib", 1).result != "unsat"


@pytest.mark.parametrize("output_type", ["binary", "category"])
def test_classes_in_another_order_than_the_labels_are_rejected(output_type, tmp_path):
    path = write_model(tmp_path, CLASSIFIER.format("LOGISTIC", *TWO_CLASSES))
    spec = {"inputs": SPEC["inputs"], "outputs": {"y": {"type": output_type, "classes": ["yes", "no"]}}}
    actual = nnspec.import_onnx(path, spec).predict(ROWS)
    assert actual["y"].to_list() == run_onnxruntime(path, ROWS)[0].tolist()
    with pytest.raises(nnspec.NnspecError, match=r"orders these classes as \['yes', 'no'\]"):
        nnspec.import_onnx(path, spec, {"outputs.y.classes": ["no", "yes"]})


def test_classifier_without_probabilities_gives_its_scores(tmp_path):
    path = write_model(tmp_path, CLASSIFIER.format("NONE", *THREE_CLASSES))
    np.testing.assert_allclose(
        nnspec.import_onnx(path).predict(ROWS), run_onnxruntime(path, ROWS)[1], atol=1e-6
    )


@pytest.mark.parametrize(
    "imputation",
    [
        IMPUTER.format("nan", "x"),
        "s = ai.onnx.ml.Scaler<offset=[1.0, 5.0], scale=[0.5, -2.0]>(x)\n" + IMPUTER.format("nan", "s"),
        "n = IsNaN(x)\nc = Constant<value_float=9.0>()\ni = Where(n, c, x)",
    ],
    ids=["Imputer", "after Scaler", "Where"],
)
def test_missing_value_gets_the_constant_of_the_file(imputation, tmp_path):
    path = write_model(tmp_path, f"{imputation}\n{REGRESSOR}")
    nnspec.import_onnx(path, SPEC).save(tmp_path / "m.safetensors")
    columns = dict(zip(SPEC["inputs"], MISSING_ROWS.T, strict=True))
    actual = nnspec.load_model(tmp_path / "m.safetensors").predict(columns)
    np.testing.assert_allclose(actual, run_onnxruntime(path, MISSING_ROWS)[0], atol=1e-5)
    with pytest.raises(nnspec.NnspecError, match="x is missing"):
        nnspec.import_onnx(path).predict(MISSING_ROWS)
    with pytest.raises(nnspec.NnspecError, match="it replaces missing values"):
        nnspec.import_onnx(path, SPEC, written=True)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (CLASSIFIER.format("LOGISTIC", *THREE_CLASSES), "by LOGISTIC, are not a softmax"),
        ("p = Relu(x)" + NORMALIZER, "Normalizer is not supported"),
        (f"{IMPUTER.format(-999.0, 'x')}\n{REGRESSOR}", "it replaces -999.0"),
        (
            f"{IMPUTER.format('nan', 'x').replace('i =', 'f =')}\nn = IsNaN(x)\nc = Cast<to=1>(n)\n"
            f"i = Add(f, c)\n{REGRESSOR}",
            "its handling of NaN is not the replacement",
        ),
        (
            "a, b = Split<axis=1>(x)\nm = Constant<value_float=9.0>()\nn = IsNaN(a)\nf = Where(n, m, a)\n"
            f"t = Tanh(b)\nc = Concat<axis=1>(f, t)\n{IMPUTER.format('nan', 'c')}\n{REGRESSOR}",
            "its handling of NaN is not the replacement",
        ),
    ],
    ids=["one-vs-rest", "Normalizer", "marker", "missing indicator", "after an activation"],
)
def test_unsupported_model_is_rejected_with_the_cause(body, message, tmp_path):
    with pytest.raises(nnspec.NnspecError, match=message):
        nnspec.import_onnx(write_model(tmp_path, body), SPEC)
