"""Small ONNX files and VNN-LIB properties, written as text."""

import numpy as np
import onnx
from onnx import numpy_helper

SHAPES = {"A": (4, 6), "At": (6, 4), "B": (6, 3), "Bt": (3, 6), "a": (6,), "b": (3,), "c": (6,), "m": (4,)}


def write_graph(path, body, inputs="float[N, 4] x", opset=17, **constants):
    """Write a model whose `body` computes `y` from `x`. The names in `SHAPES` are random weights."""
    rng = np.random.default_rng(0)
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": {opset}]> net ({inputs}) => (float[] y) {{{body}}}'
    )
    model.graph.output[0].type.tensor_type.ClearField("shape")
    arrays = {name: rng.normal(size=shape) for name, shape in SHAPES.items()} | constants
    operands = {name for node in model.graph.node for name in node.input}
    operands -= {name for node in model.graph.node for name in node.output}
    for name in operands & arrays.keys():
        array = np.asarray(arrays[name])
        model.graph.initializer.append(
            numpy_helper.from_array(np.float32(array) if array.dtype == float else array, name)
        )
    onnx.save(model, path)
    return path


def write_property(path, input_size, output_size, *assertions, box=None):
    lines = [
        f"(declare-const {kind}_{index} Real)"
        for kind, size in (("X", input_size), ("Y", output_size))
        for index in range(size)
    ]
    for index, (lower, upper) in enumerate(box or ()):
        lines += [f"(assert (>= X_{index} {lower}))", f"(assert (<= X_{index} {upper}))"]
    path.write_text("\n".join([*lines, *(f"(assert {assertion})" for assertion in assertions)]))
    return path
