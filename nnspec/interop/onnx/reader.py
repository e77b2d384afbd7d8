"""Reads an ONNX file into the graph IR, and checks the result against onnxruntime."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import helper

from nnspec.errors import Location, NnspecError
from nnspec.interop.onnx.batch import RowInteractionError
from nnspec.interop.onnx.compression import read_bytes
from nnspec.interop.onnx.determinism import find_random_operators
from nnspec.interop.onnx.folding import convert_size_errors, validate_size
from nnspec.interop.onnx.nonlinear_rules import SOFTPLUS_THRESHOLD_ROUNDOFF
from nnspec.interop.onnx.runtime import create_session
from nnspec.interop.onnx.signature import OnnxInput, find_numeric_outputs, has_dynamic_batch, read_inputs
from nnspec.interop.onnx.terms import build_folded_error_models
from nnspec.interop.onnx.tracing import EXPORT_HINT, OPERATOR_HINT, OnnxTrace, trace_onnx_model
from nnspec.ir.arrays import Params
from nnspec.ir.graph import Graph
from nnspec.ir.ops.sparse import sparsify_dense_layer
from nnspec.ir.passes import rewrite_graph
from nnspec.verification.bounds.backward import INPUT
from nnspec.verification.bounds.boxes import FloatArray
from nnspec.verification.bounds.network import BoundedNetwork
from nnspec.verification.errors import UnsupportedClaimError

MAX_WEIGHTS = 10**8
"""Reading takes about 22 bytes for each weight."""


@dataclass(frozen=True)
class OnnxNetwork:
    """An ONNX model, and the float64 graph that it was read as."""

    model: onnx.ModelProto
    """Without its label outputs."""
    inputs: list[OnnxInput]
    batch_size: int
    """The fixed number of rows that the model takes. The graph computes one."""
    trace: OnnxTrace
    has_label_outputs: bool
    """Whether the file has outputs that `model` lacks."""

    @property
    def graph(self) -> Graph:
        return self.trace.graph

    @property
    def params(self) -> Params:
        return self.trace.params

    @property
    def final_operator(self) -> str | None:
        return self.trace.final_operator

    @property
    def input_size(self) -> int:
        return self.graph[INPUT].type.width

    @property
    def output_size(self) -> int:
        return self.graph.output.type.width

    @property
    def input_edges(self) -> list[int]:
        """The index in a row at which each input starts, and then `input_size`."""
        return list(accumulate((prod(input_.shape) // self.batch_size for input_ in self.inputs), initial=0))

    @property
    def dtype(self) -> Any:
        """The least precise type among the inputs."""
        return min((input_.dtype for input_ in self.inputs), key=lambda dtype: dtype.itemsize)

    def run_onnxruntime(self, point: FloatArray) -> FloatArray:
        """Return the model's output `[output_size]` at `point` `[input_size]`, which fills a fixed batch."""
        rows = np.resize(point, (self.batch_size, self.input_size))
        blocks = zip(self.inputs, np.split(rows, self.input_edges[1:-1], axis=1), strict=True)
        feed = {name: block.astype(dtype).reshape(shape) for (name, shape, dtype), block in blocks}
        outputs = self.session.run(None, feed)
        pairs = zip(outputs, self.trace.output_batch_axes, strict=True)
        first_rows = [axis.split_rows(y, self.batch_size)[:, 0] if axis else y for y, axis in pairs]
        return np.concatenate(first_rows, axis=None, dtype=float)

    def build_bounded_network(self, unit_roundoff: float) -> BoundedNetwork:
        """Return the graph for the verifier, allowing `unit_roundoff` to each operation of the file."""
        if constants := self.trace.unbounded_constants:
            raise UnsupportedClaimError(
                f"{constants[0]} is a computed constant with an unknown rounding error"
            )
        if any(node.op_type == "Greater" for node in self.model.graph.node):
            unit_roundoff = max(unit_roundoff, SOFTPLUS_THRESHOLD_ROUNDOFF)
        graph, params = rewrite_graph(self.graph, self.params, sparsify_dense_layer)
        network = BoundedNetwork.from_graph(graph, params, unit_roundoff)
        folded_errors = build_folded_error_models(graph, params, self.trace.terms, unit_roundoff)
        return replace(network, errors=network.errors | folded_errors)

    @cached_property
    def session(self) -> Any:
        return create_session(self.model)


def read_onnx(path: Path, input_size: int | None = None) -> OnnxNetwork:
    """Read one row of the model or, if all rows of its fixed batch have `input_size` elements, all rows."""
    location = Location(str(path))
    with convert_size_errors(location):
        model = _load_model(path, location)
        inputs = read_inputs(model.graph, location)
        _resolve_cast_types(model)
        output_count = len(model.graph.output)
        _remove_label_outputs(model.graph, location)
        has_label_outputs = len(model.graph.output) < output_count
        # A fixed first axis is a batch axis, unless the model mixes its rows, as `weights @ x` does.
        shape = inputs[0].shape
        reads_all_rows = input_size == sum(prod(input_.shape) for input_ in inputs)
        batch_size = shape[0] if len(shape) > 1 and not reads_all_rows else 1
        try:
            return _read_network(model, inputs, batch_size, has_label_outputs, location)
        except RowInteractionError as error:
            cause = f"Its {batch_size} rows were read as one input, since {error}."
        try:
            return _read_network(model, inputs, 1, has_label_outputs, location)
        except NnspecError as error:
            raise NnspecError(error.problems[0].message, cause, location) from error


def validate_dynamic_batch(network: OnnxNetwork, location: Location) -> None:
    """Reject a model with a dynamic batch that computes another function for a row when it has two rows."""
    if not has_dynamic_batch(network.model.graph, network.inputs):
        return
    inputs = [input_._replace(shape=(2, *input_.shape[1:])) for input_ in network.inputs]
    try:
        network.session.run(None, {name: np.ones(shape, dtype) for name, shape, dtype in inputs})
    except Exception:  # It takes only one row. onnxruntime's errors have no narrower base class.
        return
    hint = "To import the function of one row, export with a batch size of 1."
    try:
        trace = trace_onnx_model(network.model, inputs, 2, location)
    except RowInteractionError as error:
        raise NnspecError(str(error), hint, location) from error
    is_equal = (np.array_equal(array, network.params[name]) for name, array in trace.params.items())
    if trace.graph != network.graph or not all(is_equal):
        raise NnspecError("its output depends on the number of rows in a batch", hint, location)


def _read_network(
    model: onnx.ModelProto,
    inputs: list[OnnxInput],
    batch_size: int,
    has_label_outputs: bool,
    location: Location,
) -> OnnxNetwork:
    trace = trace_onnx_model(model, inputs, batch_size, location)
    network = OnnxNetwork(model, inputs, batch_size, trace, has_label_outputs)
    _validate_against_onnxruntime(network, location)
    return network


def _load_model(path: Path, location: Location) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(read_bytes(path))
        validate_size(
            sum(prod(tensor.dims) for tensor in model.graph.initializer), MAX_WEIGHTS, "its weights have"
        )
        onnx.load_external_data_for_model(model, str(path.parent))
    except (DecodeError, OSError, onnx.checker.ValidationError) as error:
        raise NnspecError(f"cannot be read as ONNX: {error}", EXPORT_HINT, location) from error
    if not model.graph.node:
        raise NnspecError("cannot be read as ONNX: it contains no graph", EXPORT_HINT, location)
    if operators := find_random_operators(model):
        message = f"the operator {operators[0]} is not supported: its output is random"
        raise NnspecError(message, "Export the network in inference mode, without sampling.", location)
    return model


def _resolve_cast_types(model: onnx.ModelProto) -> None:
    """Replace each `CastLike` by a `Cast`, since symbolic tensors have no type."""
    if not (casts := [node for node in model.graph.node if node.op_type == "CastLike"]):
        return
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    for info in (*graph.input, *graph.value_info, *graph.output):
        types[info.name] = info.type.tensor_type.elem_type
    for node in casts:
        if node.input[1:] and (element_type := types.get(node.input[1])):
            node.op_type = "Cast"
            node.attribute.append(helper.make_attribute("to", element_type))
            del node.input[1:]


def _remove_label_outputs(graph: onnx.GraphProto, location: Location) -> None:
    if not (names := find_numeric_outputs(graph)):
        message = f"expected a float output, got outputs {[info.name for info in graph.output]}"
        raise NnspecError(message, "Export the logits or the probabilities.", location)
    graph.ClearField("output")
    graph.output.extend(map(helper.make_empty_tensor_value_info, names))


def _validate_against_onnxruntime(network: OnnxNetwork, location: Location) -> None:
    """Compare the graph with the model at a few points, since a misread graph invalidates every proof."""
    points = np.random.default_rng(0).uniform(-1, 1, (3, network.input_size)).astype(network.dtype)
    try:
        outputs = list(map(network.run_onnxruntime, points))
    except Exception as error:  # onnxruntime's errors have no narrower base class.
        raise NnspecError(f"onnxruntime cannot run it: {error}", EXPORT_HINT, location) from error
    actual = network.graph.evaluate(network.params, {INPUT: np.float64(points)})[network.graph.output.name]
    tolerance = (2e-2 if network.dtype == np.float16 else 1e-3) * (1 + abs(actual).max())
    if network.final_operator:
        log_probabilities = actual - np.logaddexp.reduce(actual, axis=1, keepdims=True)
        actual = np.exp(log_probabilities) if network.final_operator == "Softmax" else log_probabilities
    if actual.shape != np.shape(outputs) or not np.allclose(actual, outputs, atol=tolerance):
        raise NnspecError("the graph that was read disagrees with onnxruntime", OPERATOR_HINT, location)
