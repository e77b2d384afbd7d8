"""Each import rule against onnxruntime, and the nodes that folding leaves."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import nnspec
from nnspec.interop.onnx.reader import read_onnx
from nnspec.verification.bounds.backward import INPUT
from tests.interop.helpers import write_graph

IMAGE, SEQUENCE, VECTOR = "float[N, 4, 7, 6] x", "float[N, 4, 9] x", "float[N, 4] x"
RNG = np.random.default_rng(1)
CONSTANTS = {
    "K": RNG.normal(size=(4, 4, 3, 2)),
    "grouped": RNG.normal(size=(4, 2, 3, 2)),
    "whole": RNG.normal(size=(3, 4, 7, 6)),
    "K1": RNG.normal(size=(4, 4, 3)),
    "square": RNG.normal(size=(4, 4)),
    "by_channel": RNG.normal(size=(4, 1, 1)),
    "by_pixel": RNG.normal(size=(7, 6)),
    "head": RNG.normal(size=(4 * 5 * 5, 3)),
    "variance": RNG.uniform(0.5, 2, 4),
    "pads": [0, 0, 1, 2, 0, 0, 0, 1],
    "scales": [1.0, 1, 2, 2],
    "picks": [3, 0, 0],
    "starts": [-1, 1],
    "ends": [-100, 4],
    "axes": [2, 1],
    "steps": [-2, 1],
    "last": [-1],
    "first": 0,
    "half": 0.5,
    "two": 2.0,
    "low": -0.3,
    "lowest": float(np.finfo(np.float32).min),
    "mask": [True, False, False, True],
}
BATCH_NORM = "BatchNormalization({}, m, variance, m, variance)"
SAME_CONV = 'Conv<auto_pad="SAME_UPPER">'
SAME_POOL = 'kernel_shape=[2, 2], auto_pad="SAME_UPPER"'
TORCH_LAYER_NORM = """u = ReduceMean<axes=[{0}]>(x)\nd = Sub(x, u)\nq = Pow(d, {1})
    v = ReduceMean<axes=[{2}]>(q)
    e = Add(v, half)\ns = Sqrt(e)\ny = Div(d, s)"""
KERAS_LAYER_NORM = """u = ReduceMean(x, last)\nw = Identity(u)\nd = Sub(x, w)\nq = Mul(d, d)
    v = ReduceMean(q, last)\ne = Add(v, half)\ns = Sqrt(e)\nr = Reciprocal(s)\ng = Mul(r, m)\nn = Neg(u)
    p = Mul(n, g)\no = Add(p, variance)\nt = Mul(x, g)\ny = Add(t, o)"""

CASES = {
    "Conv": (IMAGE, "y = Conv<strides=[2, 1], pads=[1, 0, 2, 1], dilations=[1, 2]>(x, K, m)"),
    "grouped Conv": (IMAGE, "y = Conv<group=2>(x, grouped)"),
    "SAME_UPPER": (IMAGE, 'y = Conv<auto_pad="SAME_UPPER", strides=[2, 3]>(x, K)'),
    "SAME_LOWER": (IMAGE, 'y = Conv<auto_pad="SAME_LOWER", strides=[3, 1]>(x, K)'),
    "Conv of the whole image": (IMAGE, "y = Conv(x, whole, b)"),
    "1-D Conv": (SEQUENCE, "y = Conv<strides=[2], pads=[2, 1], dilations=[2]>(x, K1, m)"),
    "ConvTranspose": (
        IMAGE,
        "y = ConvTranspose<strides=[2, 3], pads=[3, 0, 1, 1], dilations=[1, 2], output_padding=[1, 2]>"
        "(x, K, m)",
    ),
    "grouped ConvTranspose": (IMAGE, "y = ConvTranspose<group=2>(x, grouped)"),
    "1-D ConvTranspose": (SEQUENCE, "y = ConvTranspose<strides=[4], pads=[0, 1]>(x, K1, m)"),
    "mean before zero padding": (IMAGE, f"s = Sub(x, by_channel)\ny = {SAME_CONV}(s, K)"),
    "Pad before Conv": (IMAGE, "p = Pad(x, pads)\ny = Conv<pads=[1, 0, 0, 1]>(p, K)"),
    "mean after Pad": (IMAGE, "p = Pad(x, pads)\ns = Sub(p, half)\ny = Conv(s, K)"),
    "Pad after Conv": (IMAGE, "h = Conv(x, K, m)\np = Pad(h, pads)\ny = Add(p, half)"),
    "scale by pixel after Conv": (IMAGE, f"h = {SAME_CONV}(x, K, m)\ny = Mul(h, by_pixel)"),
    "Pad with a value": (IMAGE, "s = Mul(x, two)\ny = Pad(s, pads, half)"),
    "Pad before opset 11": (IMAGE, "y = Pad<pads=[0, 0, 1, 0, 0, 0, 0, 2], value=3.0>(x)", 10),
    "reflection": (IMAGE, 'y = Pad<mode="reflect">(x, pads)'),
    "MaxPool": (IMAGE, "y = MaxPool<kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 1, 1]>(x)"),
    "MaxPool with auto_pad": (IMAGE, f"y = MaxPool<{SAME_POOL}, strides=[2, 2]>(x)"),
    "negative scale before MaxPool": (IMAGE, "n = Neg(x)\ny = MaxPool<kernel_shape=[2, 2]>(n)"),
    "1-D MaxPool": (SEQUENCE, "y = MaxPool<kernel_shape=[2], strides=[2], dilations=[2], ceil_mode=1>(x)"),
    **{
        f"AveragePool {mode}": (
            IMAGE,
            f"y = AveragePool<kernel_shape=[3, 3], strides=[3, 2], pads=[0, 1, 1, 1], {mode}>(x)",
            19,
        )
        for mode in ("ceil_mode=0", "ceil_mode=1", "count_include_pad=1", "ceil_mode=1, count_include_pad=1")
    },
    "GlobalAveragePool": (IMAGE, "y = GlobalAveragePool(x)"),
    "GlobalMaxPool": (SEQUENCE, "y = GlobalMaxPool(x)"),
    "ReduceMean": (IMAGE, "y = ReduceMean<axes=[1, -1], keepdims=0>(x)"),
    "ReduceSum": (IMAGE, "y = ReduceSum(x, axes)"),
    "ReduceMin": (VECTOR, "y = ReduceMin(x, last)", 18),
    "squeeze and excitation": (IMAGE, "g = GlobalAveragePool(x)\ns = Sigmoid(g)\ny = Mul(s, x)"),
    "Sub of tensors": (IMAGE, f"h = {SAME_CONV}(x, K)\ny = Sub(x, h)"),
    "Concat of channels": (IMAGE, f"h = {SAME_CONV}(x, K)\nj = Concat<axis=1>(h, x, h)\ny = Tanh(j)"),
    "Slice": (IMAGE, "y = Slice(x, starts, ends, axes, steps)"),
    "Split": (VECTOR, "h = Gemm(x, A, a)\nu, v = Split<axis=1>(h)\ng = Sigmoid(v)\ny = Mul(u, g)"),
    "Gather": (VECTOR, "h = Gemm(x, A, a)\ny = Gather<axis=1>(h, picks)"),
    "Resize": (IMAGE, 'y = Resize(x, "", scales)'),
    "MatMul of tokens": (SEQUENCE, "t = Transpose<perm=[0, 2, 1]>(x)\ny = MatMul(t, A)"),
    "MatMul with weights first": (SEQUENCE, "y = MatMul(At, x)"),
    "LayerNormalization": (IMAGE, "y = LayerNormalization<axis=-2, epsilon=0.1>(x, by_pixel, by_pixel)"),
    "InstanceNormalization": (IMAGE, "y = InstanceNormalization<epsilon=0.1>(x, variance, m)"),
    "PyTorch's layer norm": (IMAGE, TORCH_LAYER_NORM.format(1, "two", 1)),
    "Keras's layer norm": (VECTOR, KERAS_LAYER_NORM, 18),
    "broadcast sum": (VECTOR, "s = ReduceSum(x, last)\nt = Relu(s)\ny = Add(x, t)"),
    "linear skip connection": (VECTOR, "h = Gemm(x, square, m)\ny = Add(h, x)"),
    "Clip": (VECTOR, "y = Clip(x, low, half)"),
    "Clip without a minimum": (VECTOR, 'u = Clip(x, "", half)\ny = Clip(u, lowest)'),
    "Clip before opset 11": (VECTOR, "y = Clip<min=0.0, max=0.5>(x)", 10),
    "Min and Max": (VECTOR, "t = Tanh(x)\nu = Max(m, t, low)\ny = Min(u, x)"),
    "Abs": (VECTOR, "h = Gemm(x, A, a)\ny = Abs(h)"),
    "PRelu": (IMAGE, "y = PRelu(x, by_channel)"),
    "HardSwish": (VECTOR, "h = Gemm(x, A, a)\ny = HardSwish(h)"),
    "Elu with a factor": (VECTOR, "y = Elu<alpha=0.5>(x)"),
    "Selu": (VECTOR, "h = Gemm(x, A, a)\ny = Selu(h)"),
    "Mish": (VECTOR, "y = Mish(x)", 18),
    "approximate Gelu": (VECTOR, 'y = Gelu<approximate="tanh">(x)', 20),
    "Pow": (VECTOR, "y = Pow(x, two)"),
    "hidden Softmax": (VECTOR, "s = Softmax(x)\ny = Gemm(s, A, a)"),
    "Where with a constant mask": (VECTOR, "t = Tanh(x)\ny = Where(mask, t, m)"),
    "threshold": (VECTOR, "l = Less(x, half)\ny = Where(l, low, m)"),
}


def write_case(directory, inputs, body, opset=17):
    return write_graph(directory / "net.onnx", body, inputs, opset, **CONSTANTS)


def list_operators(path):
    return [type(node.op).__name__ for node in read_onnx(path).graph.nodes[1:]]


@pytest.mark.parametrize("name", CASES)
def test_graph_and_model_match_onnxruntime(name, tmp_path):
    path = write_case(tmp_path, *CASES[name])
    network = read_onnx(path)
    rows = np.float32(np.random.default_rng(0).normal(0, 2, (5, *network.inputs[0].shape[1:])))
    expected = onnxruntime.InferenceSession(path).run(None, {"x": rows})[0].reshape(5, -1)
    rows = rows.reshape(5, -1)
    actual = network.graph.evaluate(network.params, {INPUT: np.float64(rows)})[network.graph.output.name]
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=3e-5)
    model = nnspec.import_onnx(path)
    values = model.inference.graph.evaluate(model.inference.params, {"numbers": rows, "codes": rows[:, :0]})
    np.testing.assert_allclose(values["predictions"], expected, rtol=1e-5, atol=3e-5)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            f"h = Conv(x, K, m)\nn = {BATCH_NORM.format('h')}\nr = Relu(n)\n"
            "f = Flatten(r)\ny = MatMul(f, head)",
            ["Gather", "Conv2d", "LeakyRelu", "Dense"],
        ),
        (
            "u = Conv(x, K)\nr = Relu(u)\nv = Conv(x, K, m)\ns = Add(r, v)\n"
            "f = Flatten(s)\ny = MatMul(f, head)",
            ["Gather", "Conv2d", "LeakyRelu", "Conv2d", "Add", "Dense"],
        ),
        ("p = Pad(x, pads)\nh = Conv(p, K)\ny = GlobalAveragePool(h)", ["Gather", "Conv2d", "AveragePool"]),
        ("y = Conv(x, whole, b)", ["Dense"]),
    ],
)
def test_layouts_padding_and_batch_norm_are_folded(body, expected, tmp_path):
    assert list_operators(write_case(tmp_path, IMAGE, body)) == expected


def test_channels_last_file_needs_no_gather(tmp_path):
    body = "t = Transpose<perm=[0, 3, 1, 2]>(x)\nh = Conv(t, K)\ny = Transpose<perm=[0, 2, 3, 1]>(h)"
    assert list_operators(write_case(tmp_path, "float[N, 7, 6, 4] x", body)) == ["Conv2d"]


def test_sparse_product_equals_dense_product(tmp_path, monkeypatch):
    weights = np.diag(np.arange(1.0, 101))[::-1]
    body = "h = MatMul(x, W)\ny = MatMul(h, W)"
    path = write_graph(tmp_path / "net.onnx", body, "float[N, 100] x", W=weights)
    monkeypatch.setattr("nnspec.interop.onnx.folding.MIN_SPARSE_PRODUCT_COST", 0)
    np.testing.assert_array_equal(read_onnx(path).params["node1.weights"], weights @ weights)


def test_inputs_are_concatenated(tmp_path):
    path = write_case(tmp_path, "float[N, 4] x, float[N, 6] z", "h = MatMul(x, A)\ny = Add(h, z)")
    assert read_onnx(path).input_size == 10


def test_scalar_output_and_float16_are_read(tmp_path):
    text = """<ir_version: 9, opset_import: ["": 17]> net (float16[1, 2] x) => (float16 y)
    <float16[2, 1] W = {15360, 16384}, int64[0] shape = {}> {h = MatMul(x, W)\ny = Reshape(h, shape)}"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "net.onnx")
    assert nnspec.import_onnx(tmp_path / "net.onnx").predict(np.array([[3.0, 4.0]])).item() == 11


@pytest.mark.parametrize(
    ("inputs", "body", "message"),
    [
        ("float[N, 4, 3000, 3000] x", "y = Conv(x, K)", "too large: a tensor has 36,000,000 elements"),
        (IMAGE, "y = Conv<pads=[5000, 5000, 5000, 5000]>(x, K)", "the network is too large"),
        (IMAGE, "y = Expand(x, huge)", "the network is too large"),
        ("float[N, 4, H, W] x", "y = Conv(x, K)", "has a dynamic axis other than the batch axis"),
        (IMAGE, 'y = Resize<mode="linear">(x, "", scales)', "only the mode `nearest`"),
        (IMAGE, f"y = MaxPool<{SAME_POOL}, dilations=[2, 1]>(x)", "it needs explicit `pads`"),
        (IMAGE, f"y = AveragePool<{SAME_POOL}, strides=[1, 6]>(x)", "it needs explicit `pads`"),
        (IMAGE, "y = Softmax(x)", "it normalizes only a part"),
        (IMAGE, TORCH_LAYER_NORM.format(1, "two", 2), "Sqrt is not supported"),
        (VECTOR, TORCH_LAYER_NORM.format(1, "half", 1), "Pow is not supported"),
        (VECTOR, KERAS_LAYER_NORM.replace("Neg", "Identity"), "Sqrt is not supported"),
        (VECTOR, "h = Cast<to=10>(x)\ny = Cast<to=1>(h)", "it converts to FLOAT16"),
        (VECTOR, "t = Transpose(x)\ny = MatMul(x, t)", "one of its two matrices must be a constant"),
        (VECTOR, "l = Less(x, half)\nw = CastLike(x, l)\ny = Cast<to=1>(w)", "it converts to BOOL"),
        (
            VECTOR,
            "l = Less(x, half)\nw = Where(l, first, last)\ny = Cast<to=1>(w)",
            "expected float branches",
        ),
        (VECTOR, "y = Div(x, x)", "Div is not supported"),
    ],
)
def test_unsupported_network_is_rejected_with_the_cause(inputs, body, message, tmp_path):
    opset = 18 if "last" in body else 17
    path = write_graph(tmp_path / "net.onnx", body, inputs, opset, **CONSTANTS, huge=[10**9, 4, 7, 6])
    with pytest.raises(nnspec.NnspecError, match=message):
        read_onnx(path)


def write_classifier(path, body, labels):
    """Write a scaler, then `body`, which computes `p` from `s`, and skl2onnx's two outputs."""
    write_graph(path, f"{body}\ni = ArgMax<axis=1>(p)", V=[[1.0], [-2], [0.5], [1]], one=1.0)
    model, domain = onnx.load(path), {"domain": "ai.onnx.ml"}
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    scaler = helper.make_node("Scaler", ["x"], ["s"], offset=[1e5, 0, 1, 2.0], scale=[0.5, 1, 2, 3], **domain)
    model.graph.node.insert(0, scaler)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(labels, object), "classes"))
    model.graph.node.append(helper.make_node("ArrayFeatureExtractor", ["classes", "i"], ["label"], **domain))
    model.graph.node.append(helper.make_node("ZipMap", ["p"], ["y"], classlabels_strings=labels, **domain))
    model.graph.output[0].ClearField("type")
    model.graph.output.insert(0, helper.make_tensor_value_info("label", onnx.TensorProto.STRING, None))
    onnx.save(model, path)
    return path


@pytest.mark.parametrize(
    ("body", "labels", "output"),
    [
        ("h = MatMul(s, A)\nz = MatMul(h, B)\np = Softmax(z)", ["b", "c", "a"], None),
        *(
            (
                "z = MatMul(s, V)\nq = Sigmoid(z)\nn = Sub(one, q)\np = Concat<axis=1>(n, q)",
                ["no", "yes"],
                output,
            )
            for output in (None, {"type": "binary", "classes": ["no", "yes"]})
        ),
    ],
)
def test_skl2onnx_classifier_keeps_its_labels(body, labels, output, tmp_path):
    path = write_classifier(tmp_path / "net.onnx", body, labels)
    rows = np.float32(np.random.default_rng(0).normal([1e5, 0, 1, 2], 1, (20, 4)))
    expected_labels, probabilities = onnxruntime.InferenceSession(path).run(None, {"x": rows})
    spec = output and {"inputs": {"x": {"type": "vector", "size": 4}}, "outputs": {"y": output}}
    actual = nnspec.import_onnx(path, spec).predict(rows)
    assert actual["y"].to_list() == expected_labels.ravel().tolist()
    np.testing.assert_allclose(actual[:, -1], [row[labels[-1]] for row in probabilities], atol=1e-5)
