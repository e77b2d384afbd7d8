"""The graph that an ONNX file is read as."""

import numpy as np
import onnx
import pytest

import nnspec
from nnspec.interop.onnx.mapping import ONNX_ACTIVATIONS
from nnspec.interop.onnx.reader import read_onnx
from nnspec.ir.ops.nonlinear import ACTIVATIONS
from tests.interop.helpers import write_graph


def test_networks_of_one_architecture_have_equal_graphs(tmp_path):
    fused = "h = Gemm(x, A, a)\nr = Relu(h)\ny = Gemm(r, B, b)"
    unfused = "s = Sub(x, m)\nf = Flatten(s)\np = MatMul(f, A)\nh = Add(p, a)\nr = Relu(h)\ny = MatMul(r, B)"
    first = read_onnx(write_graph(tmp_path / "fused.onnx", fused))
    second = read_onnx(write_graph(tmp_path / "unfused.onnx", unfused, A=np.ones((4, 6))))
    assert first.graph == second.graph
    assert [type(node.op).__name__ for node in first.graph.nodes] == ["Input", "Dense", "LeakyRelu", "Dense"]


@pytest.mark.parametrize("name", [name for name in ONNX_ACTIVATIONS if name != "linear"])
def test_each_exported_activation_is_imported(name, tmp_path):
    path = write_graph(tmp_path / "net.onnx", f"y = {ONNX_ACTIVATIONS[name]}(x)", opset=20)
    assert read_onnx(path).graph.output.op == ACTIVATIONS[name]


def test_constant_exported_as_input_is_named_in_error(tmp_path):
    path = write_graph(tmp_path / "net.onnx", "y = Sub(x, mean)", "float[N, 4] x, float[4] mean")
    with pytest.raises(nnspec.NnspecError, match=r"got inputs \['x', 'mean'\]"):
        read_onnx(path)


def test_graph_that_disagrees_with_onnxruntime_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setitem(ACTIVATIONS, "relu", ACTIVATIONS["tanh"])
    with pytest.raises(nnspec.NnspecError, match="disagrees with onnxruntime"):
        read_onnx(write_graph(tmp_path / "net.onnx", "y = Relu(x)"))


def test_tensor_whose_data_does_not_match_its_shape_is_rejected(tmp_path):
    model = onnx.load(path := write_graph(tmp_path / "net.onnx", "y = MatMul(x, A)"))
    model.graph.initializer[0].dims[1] = 7
    onnx.save(model, path)
    with pytest.raises(nnspec.NnspecError, match="cannot be read as ONNX"):
        read_onnx(path)
