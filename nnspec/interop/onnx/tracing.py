"""Runs an ONNX model symbolically on one row, which builds its graph."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

from nnspec.errors import Location, NnspecError
from nnspec.interop.onnx.affine_tensor import AffineTensor, concatenate_tensors
from nnspec.interop.onnx.batch import Batch, BatchAxis
from nnspec.interop.onnx.constants import RoundedConstant, round_constant
from nnspec.interop.onnx.folding import (
    MAX_BATCH_TENSOR_SIZE,
    ImportBuilder,
    Selection,
    UnsupportedNodeError,
    validate_size,
)
from nnspec.interop.onnx.import_rules import ImportContext, import_node
from nnspec.interop.onnx.nodes import describe_node, find_required_nodes
from nnspec.interop.onnx.normalization import fuse_normalizations
from nnspec.interop.onnx.patterns import Placeholder, split_final_operator
from nnspec.interop.onnx.signature import OnnxInput
from nnspec.interop.onnx.terms import Terms
from nnspec.ir.arrays import Params
from nnspec.ir.graph import Graph, Input, TensorType
from nnspec.ir.ops.linear import Rescale
from nnspec.verification.bounds.backward import INPUT
from nnspec.verification.bounds.boxes import FloatArray

EXPORT_HINT = "Export the network again."
OPERATOR_HINT = "docs/export.md lists the operators that can be imported."


class OnnxTrace(NamedTuple):
    graph: Graph
    """From the flattened inputs, which are named `INPUT`, to the argument of `final_operator`."""
    params: Params
    input_means: dict[str, FloatArray]
    """By `Dense` node, the means `[inputs]` whose subtraction was folded into its bias."""
    terms: dict[str, Terms]
    """By node, those of the operators that were folded into it."""
    fill_values: dict[int, float]
    """By the index of an input element, the constant with which the file replaces NaN."""
    final_operator: str | None
    """`Softmax` or `LogSoftmax`, if the model ends in one."""
    output_shapes: list[tuple[int, ...]]
    """Of one row of each of the model's outputs."""
    output_batch_axes: list[BatchAxis | None]
    """`None` for a constant without rows, and with a batch of one row."""
    unbounded_constants: list[str]
    """Descriptions of the computed constants whose rounding error has no bound."""


def trace_onnx_model(
    model: onnx.ModelProto,
    inputs: Sequence[OnnxInput],
    batch_size: int,
    location: Location,
    encoding: Selection | None = None,
) -> OnnxTrace:
    """Return the graph of `model`.

    Args:
        model: Its outputs are flattened and concatenated.
        inputs: They are flattened and concatenated too.
        batch_size: The number of rows along the first axis of each input. With 1, a row is the whole input.
        location: The file, for errors.
        encoding: The concatenated inputs as a function of `INPUT`. By default they equal it.

    Raises:
        RowInteractionError: One row's outputs may depend on its index, or on the other rows.
    """
    shapes = [(1, *shape[1:]) if batch_size > 1 else shape for _, shape, _ in inputs]
    *starts, input_size = accumulate(map(prod, shapes), initial=0)
    validate_size(input_size)
    validate_size(batch_size * input_size, MAX_BATCH_TENSOR_SIZE, "its batch has")
    validate_size(batch_size, subject="its batch axis has")
    builder = ImportBuilder()
    builder.add_node(INPUT, Input(TensorType(input_size)))
    row = (
        AffineTensor(builder, encoding) if encoding else AffineTensor.from_node(builder, INPUT, (input_size,))
    )
    values = {
        name: row.gather_elements(start + np.arange(prod(shape)).reshape(shape))
        for (name, _, _), start, shape in zip(inputs, starts, shapes, strict=True)
    }
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    nan_masks = {node.output[0]: node.input[0] for node in model.graph.node if node.op_type == "IsNaN"}
    dtypes = {input_.dtype for input_ in inputs}
    context = ImportContext(opsets, Batch.from_inputs(inputs, batch_size), dtypes, nan_masks, [])
    outputs = _run_nodes(model.graph, values, context, location)
    if not any(isinstance(output, AffineTensor) for output in outputs):
        raise NnspecError("its output does not depend on its input", OPERATOR_HINT, location)
    if any(isinstance(output, RoundedConstant) for output in outputs):
        context.unbounded_constants.append("an output")
    names = [info.name for info in model.graph.output]
    outputs = list(map(context.batch.select_output_row, names, map(round_constant, outputs), strict=True))
    output, final_operator = split_final_operator(concatenate_tensors([x.reshape(-1) for x in outputs], 0))
    if (name := output.materialize_node()) == INPUT:
        name = builder.add_op(Rescale, INPUT, scale=np.ones(input_size), offset=np.zeros(input_size))
    trace = OnnxTrace(
        *builder.build_numbered_graph(name),
        builder.fill_values,
        final_operator,
        [x.shape for x in outputs],
        list(map(context.batch.axes.get, names)),
        context.unbounded_constants,
    )
    for node in trace.graph.nodes:
        if isinstance(node.op, Placeholder):
            message = f"the operator {node.op.operator} is not supported in this position"
            raise NnspecError(message, OPERATOR_HINT, location)
    if not all(np.isfinite(array).all() for array in trace.params.values()):
        raise NnspecError("some of its weights are not finite", "Train the network again.", location)
    return trace


def _run_nodes(
    graph: onnx.GraphProto, inputs: dict[str, AffineTensor], context: ImportContext, location: Location
) -> list[Any]:
    """Return the outputs of `graph`. Other values are released after their last use."""
    output_names = [info.name for info in graph.output]
    try:
        nodes = find_required_nodes(fuse_normalizations(graph), output_names)
        values: dict[str, Any] = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    except (ValueError, LookupError, TypeError) as error:
        raise NnspecError(f"cannot be read as ONNX: {error}", EXPORT_HINT, location) from error
    values |= inputs
    last_uses = {name: index for index, node in enumerate(nodes) for name in node.input}
    for index, node in enumerate(nodes):
        try:
            operands: list[Any] = [values[name] if name else None for name in node.input]
            if any(isinstance(x, AffineTensor) for x in operands):
                context.dtypes.update(x.dtype for x in operands if getattr(x, "dtype", object) == np.float64)
            operands = context.batch.select_row_operands(node, operands, context.opset)
            results = import_node(node, operands, context)
        except (UnsupportedNodeError, ValueError, LookupError, TypeError, ZeroDivisionError) as error:
            message = f"{describe_node(node)} is not supported: {error}"
            raise NnspecError(message, OPERATOR_HINT, location) from error
        row_size = max((x.size for x in results if isinstance(x, AffineTensor)), default=0)
        validate_size(context.batch.size * row_size, MAX_BATCH_TENSOR_SIZE, "a tensor of its batch has")
        values |= zip(node.output, results, strict=False)
        for name in set(node.input).difference(output_names):
            if last_uses[name] == index:
                values.pop(name, None)
    if missing_names := [name for name in output_names if name not in values]:
        raise NnspecError(f"the output {missing_names[0]!r} cannot be computed", OPERATOR_HINT, location)
    return [values[name] for name in output_names]
