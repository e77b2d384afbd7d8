"""Whether a batch is read by rows or as one input."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest

import nnspec
from nnspec.interop.onnx.reader import read_onnx
from nnspec.verification.bounds.backward import INPUT
from tests.interop.helpers import write_graph, write_property

CONSTANTS = {
    "first": [0],
    "second": [1],
    "last": [-1],
    "before_first": [-100],
    "one": 1.0,
    "six": 6.0,
    "ones": np.ones((3, 4)),
    "by_row": [[0.0], [0], [1e-6]],
    "square": np.eye(3)[::-1],
    "pairs": [-1, 2],
    "rows": [3, -1],
    "columns": [4, 3],
    "copies": [3, 1, 1],
    "pads": [1, 0, 0, 0],
    "W": np.arange(4.0).reshape(2, 2),
}
NARROW_PEAK = "t = Sub(s, six)\nu = Abs(t)\nv = Sub(one, u)\nr = Relu(v)\ny = Add(x, r)"
"""It adds nothing to `x` unless `s` lies between 5 and 7."""

INTERACTIONS = {
    "sum": f"s = ReduceSum(x, first)\n{NARROW_PEAK}",
    "sum of all axes": f"s = ReduceSum(x)\n{NARROW_PEAK}",
    "minimum": f"s = ReduceMin<axes=[-2]>(x)\n{NARROW_PEAK}",
    "first row": f"s = Gather(x, first)\n{NARROW_PEAK}",
    "reversed rows": f"s = Slice(x, last, before_first, first, last)\n{NARROW_PEAK}",
    "product on the left": f"s = MatMul(square, x)\n{NARROW_PEAK}",
    "Gemm": f"s = Gemm(square, x)\n{NARROW_PEAK}",
    "transposed Gemm": "y = Gemm<transA=1>(x, square)",
    "constant that differs by row": "y = Add(x, by_row)",
    "computed constant that differs by row": "c = Sqrt(by_row)\ny = Add(x, c)",
    "outer sum": "s = ReduceSum(x, last)\nt = Transpose(s)\ny = Add(s, t)",
    "layer norm": "t = Transpose(x)\ny = LayerNormalization(t, b)",
    "softmax": "f = Flatten<axis=0>(x)\ny = Softmax(f)",
    "reshape across rows": "r = Reshape(x, columns)\ny = MatMul(r, square)",
    "Concat": "y = Concat<axis=0>(x, ones)",
    "reshape across a Concat": "c = Concat<axis=0>(x, x)\ny = Reshape(c, rows)",
    "Pad": "y = Pad(x, pads)",
    "pooling": "u = Unsqueeze(x, first)\nt = Transpose<perm=[0, 2, 1]>(u)\ny = GlobalMaxPool(t)",
}
ROW_FUNCTIONS = {
    "Gemm": "y = Gemm(x, A, a)",
    "transposed Gemm": "t = Transpose(x)\ny = Gemm<transA=1>(t, A, a)",
    "Gemm with weights first": "t = Gemm<transB=1>(At, x)\ny = Transpose(t)",
    "product with a vector": "t = Transpose(x)\np = MatMul(m, t)\nq = MatMul(x, m)\ny = Mul(p, q)",
    "constant that is equal in each row": "c = Concat<axis=1>(x, ones)\ny = Relu(c)",
    "computed constant that is equal in each row": "c = Sqrt(ones)\ny = Add(x, c)",
    "branches that share a layer": (
        "n = Neg(x)\nc = Concat<axis=0>(x, n)\nh = Gemm(c, A, a)\np, q = Split<axis=0>(h)\ny = Max(p, q)"
    ),
    "merged batch axis": "r = Reshape(x, pairs)\np = MatMul(r, W)\ny = Reshape(p, rows)",
    "batch axis inside a merged axis": (
        "t = Transpose(x)\nf = Reshape(t, last)\nr = Relu(f)\nc = Reshape(r, columns)\ny = Transpose(c)"
    ),
    "new axis with the length of the batch": (
        "u = Unsqueeze(x, first)\ne = Expand(u, copies)\ny = ReduceSum<keepdims=0>(e, first)"
    ),
    "Expand to a computed shape": "d = Shape(x)\nu = ReduceMax<axes=[1]>(x)\ny = Expand(u, d)",
    "Resize to a computed shape": "d = Shape(x)\nu = ReduceMax<axes=[1]>(x)\ny = Resize(u, , , d)",
    "number of rows": "d = Shape(x)\nn = Gather(d, first)\nc = Cast<to=1>(n)\ny = Mul(x, c)",
    "omitted names": 'd, "" = Dropout(x)\nt = Transpose(d)\nc = Clip(t, "", one)\ny = Transpose(c)',
}


def write_case(directory, body, inputs="float[3, 4] x", **constants):
    return write_graph(directory / "net.onnx", body, inputs, **CONSTANTS | constants)


def evaluate_graph(network, rows):
    inputs = {INPUT: np.float64(rows).reshape(network.batch_size, -1)}
    return network.graph.evaluate(network.params, inputs)[network.graph.output.name]


@pytest.mark.parametrize("name", INTERACTIONS)
def test_fixed_batch_whose_rows_interact_is_read_whole(name, tmp_path):
    network = read_onnx(write_case(tmp_path, INTERACTIONS[name]))
    assert (network.batch_size, network.input_size) == (1, 12)


@pytest.mark.parametrize("name", ROW_FUNCTIONS)
def test_fixed_batch_of_independent_rows_is_read_by_rows(name, tmp_path):
    network = read_onnx(path := write_case(tmp_path, ROW_FUNCTIONS[name]))
    rows = np.float32(np.random.default_rng(0).normal(size=(3, 4)))
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"x": rows})
    np.testing.assert_allclose(evaluate_graph(network, rows), expected.reshape(3, -1), rtol=1e-5, atol=1e-5)


def test_property_of_one_row_is_rejected_if_rows_interact(tmp_path, cli):
    path = write_case(tmp_path, INTERACTIONS["sum"], "float[3, 1] x")
    one_row = write_property(tmp_path / "row.vnnlib", 1, 1, "(>= Y_0 2.5)", box=[(1.9, 2.1)])
    assert "declares 1 input(s) and 1 output(s), but net.onnx has 3 and 3" in cli("verify", path, one_row).err
    all_rows = write_property(tmp_path / "batch.vnnlib", 3, 3, "(>= Y_0 2.5)", box=[(1.9, 2.1)] * 3)
    assert cli("verify", path, all_rows).out.startswith("sat")


def test_error_in_a_whole_batch_names_the_interaction(tmp_path):
    body = "s = ReduceSum(x, first)\nd = Sub(x, s)\ny = MaxPool<kernel_shape=[2]>(d)"
    with pytest.raises(
        nnspec.NnspecError, match="3 rows were read as one input, since the operator ReduceSum"
    ):
        read_onnx(write_case(tmp_path, body, "float[3, 1, 4] x"))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (INTERACTIONS["sum"], "the operator ReduceSum acts across the rows of a batch"),
        (INTERACTIONS["reversed rows"], "the operator Slice acts across the rows of a batch"),
        (ROW_FUNCTIONS["number of rows"], "its output depends on the number of rows"),
    ],
)
def test_dynamic_batch_that_changes_a_row_is_not_imported(body, message, tmp_path):
    with pytest.raises(nnspec.NnspecError, match=message):
        nnspec.import_onnx(write_case(tmp_path, body, "float[N, 4] x"))
    one_row = nnspec.import_onnx(write_case(tmp_path, body, "float[1, 4] x"))
    assert one_row.predict(np.ones((2, 4))).shape == (2, 4)


def test_dynamic_batch_that_runs_only_one_row_is_imported(tmp_path):
    path = write_case(tmp_path, "f = Flatten<axis=0>(x)\ny = MatMul(f, A)", "float[N, 4] x")
    assert nnspec.import_onnx(path).predict(np.ones((2, 4))).shape == (2, 6)


def write_constant_output(directory, batch_size, constant, rank=2):
    """Write a model whose outputs are `constant`, broadcast to `rank` axes of `x`, and then `Relu(x)`."""
    body = f"d = Shape<end={rank}>(x)\nz = Expand(constant, d)\ny = Relu(x)"
    model = onnx.load(path := write_case(directory, body, f"float[{batch_size}, 1] x", constant=constant))
    model.graph.output.insert(0, onnx.helper.make_tensor_value_info("z", onnx.TensorProto.FLOAT, None))
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("batch_size", [3, "N"])
def test_constant_output_is_read_by_rows(batch_size, tmp_path, cli):
    path = write_constant_output(tmp_path, batch_size, 0.5)
    assert nnspec.import_onnx(path).predict(np.full((1, 1), 2.0)).row(0) == (0.5, 2)
    second_output = write_property(tmp_path / "row.vnnlib", 1, 2, "(>= Y_1 1)", box=[(0, 2)])
    assert cli("verify", path, second_output).out.startswith("sat")


def test_constant_output_that_differs_by_row_is_read_whole(tmp_path):
    network = read_onnx(write_constant_output(tmp_path, 3, CONSTANTS["by_row"]))
    assert (network.batch_size, network.output_size) == (1, 6)


def test_property_must_declare_all_of_a_constant_output_without_rows(tmp_path, cli):
    path = write_constant_output(tmp_path, 3, 0.5, rank=1)
    second_output = write_property(tmp_path / "row.vnnlib", 1, 2, "(>= Y_1 1)", box=[(0, 2)])
    assert "2 output(s), but net.onnx has 1 and 4" in cli("verify", path, second_output).err


def test_large_fixed_batch_is_rejected(tmp_path):
    with pytest.raises(nnspec.NnspecError, match="its batch has 4,000,000,000 elements"):
        read_onnx(write_case(tmp_path, "y = Relu(x)", "float[1000000000, 4] x"))


def draw_operator(rng, x, name):
    """Return an operator on `x` `[2, 2, 2, 2]`, with the same shape, and its constant."""
    axis = rng.integers(-4, 4)
    random_shape = rng.integers(1, 3, rng.integers(5))
    choices = [
        (f"Transpose<perm={rng.permutation(4).tolist()}>({x})", 0),
        (f"Gather<axis={axis}>({x}, {name})", rng.integers(0, 2, 2)),
        (f"Add({x}, {name})", rng.normal(size=random_shape)),
        (f"Mul({x}, {name})", np.full(random_shape, 2.0)),
        (f"MatMul({x}, {name})", rng.normal(size=(2, 2))),
        (f"MatMul({name}, {x})", rng.normal(size=(2, 2))),
        (f"Add({x}, x)", 0),
    ]
    if (index := rng.integers(len(choices) + 2)) < len(choices):
        return "{} = " + choices[index][0], choices[index][1]
    reduction = f"{name}r = ReduceSum<keepdims={index - len(choices)}>({x}, {name})"
    return f"{reduction}\n{{}} = Sub({x}, {name}r)", [axis]


def test_random_graph_is_read_by_rows_only_if_they_are_independent(tmp_path):
    batch_sizes = Counter()
    for seed in range(150):
        rng, names = np.random.default_rng(seed), ["x", "h1", "h2", "y"]
        operators = [draw_operator(rng, x, f"c{index}") for index, x in enumerate(names[:-1])]
        body = "\n".join(text.format(y) for (text, _), y in zip(operators, names[1:], strict=True))
        constants = {f"c{index}": constant for index, (_, constant) in enumerate(operators)}
        network = read_onnx(path := write_case(tmp_path, body, "float[2, 2, 2, 2] x", **constants))
        rows = np.float32(rng.normal(size=(2, 2, 2, 2)))
        (expected,) = onnxruntime.InferenceSession(path).run(None, {"x": rows})
        if batch_axis := network.trace.output_batch_axes[0]:
            expected = np.moveaxis(expected, batch_axis.axis, 0)
        np.testing.assert_allclose(evaluate_graph(network, rows).ravel(), expected.ravel(), atol=1e-4)
        batch_sizes[network.batch_size] += 1
    assert min(batch_sizes[1], batch_sizes[2]) > 30
