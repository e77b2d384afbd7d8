"""Activations that exporters write as several operators, or with a tensor for a slope."""

import numpy as np
import onnxruntime
import pytest

import nnspec
from tests.interop.helpers import write_graph

SOFTPLUS = "s = Softplus(h)\ng = Greater(h, limit)\nr = Where(g, h, s)"


def write_network(activation, directory):
    body = f"h = Gemm(x, A, a)\n{activation}\ny = Gemm(r, B, b)"
    return write_graph(directory / "net.onnx", body, limit=20.0, one=1.0, slope=[0.25])


@pytest.mark.parametrize("activation", [SOFTPLUS, "r = PRelu(h, slope)"])
def test_pytorch_softplus_and_prelu_match_onnxruntime(activation, tmp_path):
    path, rows = write_network(activation, tmp_path), np.random.default_rng(0).normal(0, 15, (30, 4))
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"x": np.float32(rows)})
    np.testing.assert_allclose(nnspec.import_onnx(path).predict(rows), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("activation", "message"),
    [
        (SOFTPLUS.replace("limit", "one"), "Greater is not supported"),
        (SOFTPLUS.replace("Softplus", "Tanh"), "Where is not supported"),
        ("n = Neg(h)\n" + SOFTPLUS.replace("g, h,", "g, n,"), "Where is not supported"),
        ("n = Neg(h)\n" + SOFTPLUS.replace("Greater(h", "Greater(n"), "Where is not supported"),
        ("g = Greater(h, limit)\nr = Cast<to=1>(g)", "Greater is not supported in this position"),
    ],
)
def test_near_miss_of_pattern_is_rejected(activation, message, tmp_path):
    with pytest.raises(nnspec.NnspecError, match=message):
        nnspec.import_onnx(write_network(activation, tmp_path))
