"""Exports a model as one ONNX graph, from raw columns to the columns of `predict`."""

import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx

from nnspec.compiler.heads import Head
from nnspec.compiler.layers import get_activation_node
from nnspec.compiler.lowering import LOGITS
from nnspec.data.core.table import CategoricalColumn, Table
from nnspec.errors import Location, NnspecError
from nnspec.files import write_atomically
from nnspec.interop.onnx.builder import OnnxBuilder
from nnspec.interop.onnx.input_encoding import export_inputs
from nnspec.interop.onnx.mapping import export_op
from nnspec.interop.onnx.metadata import build_metadata
from nnspec.model.model import Model
from nnspec.model.provenance import get_nnspec_version
from nnspec.spec.auxiliary_columns import find_field, get_exposure_columns
from nnspec.spec.schema.spec import Spec


def export_onnx(model: Model, path: str | os.PathLike[str], *, check: bool = True) -> onnx.ModelProto:
    """Write `model`, including its preprocessing, to `path`, and return the ONNX model.

    Its metadata states the model's hash, nnspec's version and each claim's verdict. Without `check`, the
    claims are not evaluated, and are stated as `unchecked`.
    """
    exported = convert_to_onnx(model)
    exported.producer_version = get_nnspec_version()
    onnx.helper.set_model_props(exported, build_metadata(model, check))
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(exported.SerializeToString())
    return exported


def convert_to_onnx(model: Model) -> onnx.ModelProto:
    """Return an ONNX model whose inputs are the table's columns, and whose outputs are those of `predict`."""
    _validate_exportable(model)
    builder, graph, params = OnnxBuilder(), model.inference.graph, model.inference.params
    tensors = graph.interpret(
        lambda node, *inputs: export_op(builder, node.op, params, *inputs), export_inputs(builder, model)
    )
    exposures = get_exposure_columns(model.spec)
    columns = iter(_predict_empty_table(model).items())
    for output, head in model.inference.heads.items():
        values = tensors[get_activation_node(("outputs", output))]
        if head.has_classes:
            _add_class_output(builder, head, tensors[f"{LOGITS}.{output}"], *next(columns))
        else:
            values = builder(
                "Add", builder("Mul", builder.add_cast(values, np.float64), head.scale), head.center
            )
        if exposure := exposures.get(output):
            values = builder("Mul", values, _export_exposure(builder, model.spec, exposure.name))
        for index in range(head.stop - head.start):
            name, column = next(columns)
            builder.add_output(
                name, builder.add_cast(builder.gather_columns(values, index), column.dtype), column.dtype
            )
    name_counts = Counter(tensor.name for tensor in (*builder.graph.input, *builder.graph.output))
    for name in model.spec.inputs:
        if name_counts[column_name := model.spec.get_column_name(name)] > 1:
            message = (
                f"ONNX needs distinct names, and {column_name!r} also names another input or a prediction"
            )
            raise model.spec.make_error(("inputs", name), message, "Rename the column or the output.")
    return builder.build_model(model.spec.name or "spec", model.spec.description)


def format_signature(exported: onnx.ModelProto) -> Iterator[str]:
    """Yield a line for each input and output, with its type and shape."""
    for role, tensors in ("input", exported.graph.input), ("output", exported.graph.output):
        for tensor in tensors:
            tensor_type = tensor.type.tensor_type
            shape = ", ".join(axis.dim_param or str(axis.dim_value) for axis in tensor_type.shape.dim)
            element_type = onnx.TensorProto.DataType.Name(tensor_type.elem_type).lower()
            yield f"{role:6} {tensor.name!r}: {element_type} [{shape}]"


def _export_exposure(builder: OnnxBuilder, spec: Spec, name: str) -> str:
    """Return the exposures `[rows, 1]`. An input or another output may have declared their column."""
    if field_name := find_field(spec, name):
        name = spec.get_column_name(field_name)
    if all(tensor.name != name for tensor in builder.graph.input):
        builder.add_input(name, np.float64)
    is_nonnegative = builder("GreaterOrEqual", name, np.float64(0))
    is_invalid = builder("Or", builder("Not", is_nonnegative), builder("IsInf", name))
    message = f"the exposure {name} must be a finite number of 0 or more"
    return builder.expand_to_column(builder.add_assertion(name, is_invalid, message))


def _add_class_output(
    builder: OnnxBuilder, head: Head, logits: str, name: str, column: CategoricalColumn
) -> None:
    """Add the output `name`: the class, among the values of `column`, that `head` predicts from `logits`."""
    if head.is_scalar:
        index = builder.add_cast(
            builder("GreaterOrEqual", builder.gather_columns(logits, 0), head.cutoff), np.int64
        )
    else:
        index = builder("ArgMax", logits, axis=1, keepdims=0)
    classes = np.array(column.values)
    if classes.dtype.kind not in "bif" or classes.tolist() != column.values:  # Integers may exceed int64.
        classes = np.array(list(map(str, column.values)), object)
    builder.add_output(name, builder("Gather", classes, index), classes.dtype)


def _predict_empty_table(model: Model) -> dict[str, Any]:
    """Return the columns of `predict` for zero rows, which gives their names, order and types."""
    numeric = model.fitted.numeric_inputs
    columns: dict[str, Any] = dict.fromkeys(model.fitted.inputs, CategoricalColumn([], np.zeros(0, np.int32)))
    columns |= {name: np.zeros((0, stats.width)) for name, stats in numeric.items() if not stats.classes}
    (predictions,) = model.predict_tables([Table(columns)])
    return predictions


def _validate_exportable(model: Model) -> None:
    for name in model.fitted.vocabularies:
        message = "a text input cannot be exported, because ONNX cannot tokenize text as nnspec does"
        raise model.spec.make_error(("inputs", name), message, "Serve this model with `nnspec predict`.")
    if sum(array.nbytes for array in model.params.values()) > onnx.checker.MAXIMUM_PROTOBUF:
        message = f"{model.network.parameter_count:,} parameters exceed the 2 GB limit of an ONNX file"
        raise NnspecError(message, "Make the network smaller.", Location(model.spec.source.file))
