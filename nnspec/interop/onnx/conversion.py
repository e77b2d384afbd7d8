"""Builds the spec, the preprocessing and the parameters of a model from a network that was read."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from nnspec.compiler.network import Network
from nnspec.data.preprocessing import fit_preprocessing
from nnspec.data.preprocessing_state import PreprocessingState
from nnspec.data.splits import DataSources
from nnspec.errors import Location, NnspecError
from nnspec.interop.onnx.centering import (
    MAX_FOLDED_TERM,
    find_input_scaling,
    insert_centering,
    set_input_scaling,
)
from nnspec.interop.onnx.folding import Selection, convert_size_errors
from nnspec.interop.onnx.graph_layer import describe_graph_layer
from nnspec.interop.onnx.imputation import set_fill_values
from nnspec.interop.onnx.layers import (
    SpecLayer,
    extract_layers,
    get_activation_name,
    is_dense_chain,
    remove_identity_rescalings,
    round_to_float32,
    split_output_layer,
)
from nnspec.interop.onnx.probabilities import iter_label_cutoffs, may_be_probabilities, move_sigmoid_to_output
from nnspec.interop.onnx.reader import OnnxNetwork, validate_dynamic_batch
from nnspec.interop.onnx.signature import find_class_labels
from nnspec.interop.onnx.tracing import trace_onnx_model
from nnspec.ir.arrays import Params
from nnspec.ir.graph import Graph
from nnspec.model.model import Model
from nnspec.spec.loading import SpecLike, load_spec
from nnspec.spec.schema.spec import Spec
from nnspec.verification.bounds.backward import INPUT


def convert_to_model(
    network: OnnxNetwork,
    path: Path,
    spec: SpecLike | None,
    overrides: Mapping[str, Any] | None,
    data_dir: Path | None,
    written: bool,
) -> Model:
    """Return `network`, which was read from `path`, as a model. `import_onnx` describes the arguments."""
    location = Location(str(path))
    if network.final_operator == "LogSoftmax":
        logging.getLogger("nnspec").info("%s ends in LogSoftmax; the model returns probabilities", path)
    base_spec = load_spec(_build_default_spec(network, path) if spec is None else spec, overrides, data_dir)
    _validate_base_spec(base_spec)
    _validate_name_order(base_spec, network)
    _validate_cutoffs(base_spec, network)
    encoder = _build_encoder(network, base_spec, path)

    state, encoding = _fit_input_encoding(network, encoder, written, location)
    with convert_size_errors(location):
        validate_dynamic_batch(network, location)
        trace = trace_onnx_model(network.model, network.inputs, network.batch_size, location, encoding)
        graph, params = remove_identity_rescalings(*insert_centering(trace))
        if not network.final_operator:
            graph, params = _expose_logits(base_spec, graph, params)
        if is_dense_chain(graph):
            *layers, last = extract_layers(graph, params, ends_linear=bool(network.final_operator))
            hidden = [{"units": len(layer.bias), **_describe_units(layer, written)} for layer in layers]
            params = _name_arrays("hidden", dict(enumerate(layers)))
        elif written:
            message = (
                "it is not a chain of dense layers, and a spec can declare the weights of no other layer"
            )
            raise NnspecError(message, "Import it as a .safetensors model.", location)
        else:
            graph, last = split_output_layer(graph, params, ends_linear=bool(network.final_operator))
            graph_layer, params = describe_graph_layer(graph, params, "hidden.0")
            hidden = [graph_layer]
    outputs = _split_by_output(base_spec, last, network.final_operator)
    full_spec = load_spec(base_spec, {"hidden": hidden} | _describe_outputs(outputs, written))
    if written:
        return Model(full_spec, state, Network(full_spec, state).init_numpy_params(0))
    return Model(full_spec, state, params | _name_arrays("outputs", outputs))


def _expose_logits(spec: Spec, graph: Graph, params: Params) -> tuple[Graph, Params]:
    """Return `graph` with its sigmoid last, or reject a class output that gets probabilities as logits."""
    class_outputs = [name for name, output in spec.outputs.items() if output.type in ("binary", "category")]
    if class_outputs:
        graph, params = move_sigmoid_to_output(graph, params)
    if get_activation_name(graph.output.op) not in (None, "linear"):
        return graph, params
    edges = _get_output_edges(spec, graph.output.type.width)
    for name, (start, stop) in zip(spec.outputs, pairwise(edges), strict=True):
        if name in class_outputs and may_be_probabilities(graph, params, slice(start, stop)):
            message = "the file's values lie between 0 and 1, and are not those of a final sigmoid or softmax"
            hint = "Export the logits, or declare it as a number or a vector."
            raise spec.make_error(("outputs", name), message, hint)
    return graph, params


def _fit_input_encoding(
    network: OnnxNetwork, encoder: Network, written: bool, location: Location
) -> tuple[PreprocessingState, Selection]:
    """Return the model's preprocessing, and the file's inputs as a function of what its first layer reads.

    Preprocessing subtracts the inputs' large means. A spec cannot store that, so with `written` a layer does.
    A spec also declares weights in the order of its inputs, and a model stores them in that of its features.
    """
    if (
        written
        and network.dtype == np.float64
        and find_input_scaling(network.trace, MAX_FOLDED_TERM)[0].any()
    ):
        message = "it subtracts large means from float64 inputs, and a spec with declared weights is float32"
        raise NnspecError(message, "Import it as a .safetensors model.", location)
    features, input_order = np.empty(network.input_size, np.intp), _get_input_order(network, encoder)
    features[input_order] = np.arange(len(features)) if written else encoder.declared_order
    numeric_count = 0 if written else len(encoder.fitted.float64_offset)  # Numeric features come first.
    centers, scales = find_input_scaling(network.trace)
    centers[features >= numeric_count], scales[features >= numeric_count] = 0, 1
    by_feature = np.argsort(features)
    state = set_input_scaling(encoder.fitted, centers[by_feature], scales[by_feature])
    state = set_fill_values(state, network, features, written, location)
    return state, Selection.create_exact(INPUT, features, scales, centers)


def _name_arrays(section: str, layers: Mapping[Any, SpecLayer]) -> Params:
    return {
        f"{section}.{name}.{key}": array
        for name, layer in layers.items()
        for key, array in (("weights", layer.weights), ("bias", layer.bias))
    }


def _build_encoder(network: OnnxNetwork, spec: Spec, path: Path) -> Network:
    """Return the network of `spec` without hidden layers, for its preprocessing and its features."""
    last = SpecLayer(np.zeros((0, network.output_size)), np.zeros(network.output_size))
    outputs = _split_by_output(spec, last, network.final_operator)
    unscaled = load_spec(spec, _describe_outputs(outputs, with_weights=False))
    state = fit_preprocessing(unscaled, DataSources(unscaled).load_splits(unscaled.training.seed).train)
    _validate_binary_classes(unscaled, state)
    encoder = Network(unscaled, state)
    if (feature_count := len(encoder.features)) != network.input_size:
        message = f"these have {feature_count} feature(s), but {path.name} reads {network.input_size}"
        raise spec.make_error(
            ("inputs",), message, "List them in the network's order; a category is one-hot."
        )
    return encoder


def _build_default_spec(network: OnnxNetwork, path: Path) -> dict[str, Any]:
    size = network.output_size
    output: dict[str, Any] = {"type": "vector", "size": size} if size > 1 else {"type": "number"}
    if network.final_operator:
        labels = find_class_labels(network.model.graph)
        output = {
            "type": "category",
            "classes": labels if len(set(labels)) == len(labels) == size else list(range(size)),
        }
    return {
        "name": path.stem,
        "inputs": {"x": {"type": "vector", "size": network.input_size}},
        "outputs": {"y": output},
    }


def _validate_base_spec(spec: Spec) -> None:
    """Require the order of classes, which an ONNX file lacks, and reject the layers, which it supplies."""
    for section, fields in ("inputs", spec.inputs), ("outputs", spec.outputs):
        for name, field in fields.items():
            if field.type == "text":
                message = "an imported network cannot read a text input"
                raise spec.make_error((section, name), message, "Declare its features as a vector.")
            if field.type == "category" and field.classes is None:
                message = (
                    "an imported category needs `classes`, since the ONNX file does not store their order"
                )
                hint = "List them in the network's order: for scikit-learn, `categories_` or `classes_`."
                raise spec.make_error((section, name), message, hint)
    if spec.hidden or "training" in spec.model_fields_set:
        key = "hidden" if spec.hidden else "training"
        raise spec.make_error(
            (key,), "the ONNX file supplies the layers and their weights", f"Remove `{key}`."
        )


def _validate_name_order(spec: Spec, network: OnnxNetwork) -> None:
    """Reject inputs, outputs or classes that permute the file's, since they correspond by position."""
    graph = network.model.graph
    orders: dict[tuple[str, ...], tuple[Iterable[Any], Iterable[Any]]] = {
        ("inputs",): (spec.inputs, [input_.name for input_ in network.inputs]),
        ("outputs",): (spec.outputs, [output.name for output in graph.output]),
    }
    for name, output in spec.outputs.items():
        orders["outputs", name, "classes"] = getattr(output, "classes", None) or (), find_class_labels(graph)
    for key_path, pair in orders.items():
        declared, expected = (list(map(str, names)) for names in pair)
        if declared != expected and sorted(declared) == sorted(expected):
            message = f"the ONNX file orders these {key_path[-1]} as {expected}"
            raise spec.make_error(key_path, message, "List them in that order.")


def _validate_cutoffs(spec: Spec, network: OnnxNetwork) -> None:
    """Reject a binary output with the default `cutoff` if a label of the file has another."""
    cutoffs = [f"{cutoff:.6g}" for cutoff in iter_label_cutoffs(network.model.graph)]
    for name, output in spec.outputs.items():
        if output.type == "binary" and "cutoff" not in output.model_fields_set and set(cutoffs) - {"0.5"}:
            message = f"the file's labels have the cutoff(s) {', '.join(cutoffs)}, and the default is 0.5"
            raise spec.make_error(("outputs", name), message, "Declare its `cutoff`.")


def _validate_binary_classes(spec: Spec, state: PreprocessingState) -> None:
    """Without `classes`, an input must be numeric, and an output must be 0 and 1, or -1 and 1."""
    for name, field in (spec.inputs | spec.outputs).items():
        if field.type != "binary" or field.classes is not None:
            continue
        is_input = name in spec.inputs
        classes = (state.numeric_inputs[name] if is_input else state.outputs[name]).classes or []
        has_strings = any(isinstance(label, str) for label in classes)
        if has_strings or not (is_input or classes in ([0, 1], [-1, 1])):
            message = (
                f"an imported binary needs `classes`, since either of {classes} could be the positive one"
            )
            key_path = ("inputs" if is_input else "outputs", name)
            raise spec.make_error(key_path, message, "Write `classes: [negative, positive]`.")


def _get_input_order(network: OnnxNetwork, encoder: Network) -> Any:
    """Return the ONNX index of each declared feature. They differ in a channels-first image."""
    spec, indices = encoder.spec, np.arange(network.input_size)
    shapes = dict(zip(pairwise(network.input_edges), (x.shape for x in network.inputs), strict=True))
    widths = Counter(feature.input for feature in encoder.features)
    edges = pairwise(accumulate((widths[name] for name in spec.inputs), initial=0))
    for image, (start, stop) in zip(spec.inputs.values(), edges, strict=True):
        if image.type != "image" or not image.color or shapes.get((start, stop), ())[-3:] != (3, *image.size):
            continue
        if image.size == [3, 3]:
            message = "the channel axis of the file's input shape [3, 3, 3] is ambiguous"
            raise spec.make_error(("inputs",), message, "Declare a vector of size 27, in the file's order.")
        indices[start:stop] = np.arange(start, stop).reshape(3, -1).T.ravel()
    return indices


def _get_output_edges(spec: Spec, unit_count: int) -> list[int]:
    """Return the first unit of each output, and then their total. One without a width has `unit_count`."""
    return list(accumulate((output.width or unit_count for output in spec.outputs.values()), initial=0))


def _split_by_output(spec: Spec, last: SpecLayer, final_operator: str | None) -> dict[str, SpecLayer]:
    """Return the units of the `last` layer, and the activation, for each output."""
    if (
        final_operator
        and len(last.bias) == 2
        and [output.type for output in spec.outputs.values()] == ["binary"]
    ):
        last, final_operator = SpecLayer(np.diff(last.weights), np.diff(last.bias)), None
    edges = _get_output_edges(spec, len(last.bias))
    if edges[-1] != len(last.bias) or (final_operator and len(spec.outputs) > 1):
        suffix = f", under one {final_operator}" if final_operator else ""
        message = f"these have {edges[-1]} unit(s), but the network's last layer has {len(last.bias)}{suffix}"
        raise spec.make_error(
            ("outputs",), message, "List them in the network's order, each with its size or classes."
        )
    layers = {}
    for (name, output), (start, stop) in zip(spec.outputs.items(), pairwise(edges), strict=True):
        activation = "softmax" if final_operator else last.activation
        if output.type in ("binary", "category") and activation == "linear":
            activation = output.activation  # It predicts the same class as the logits.
        layers[name] = SpecLayer(last.weights[:, start:stop], last.bias[start:stop], activation)
    return layers


def _describe_outputs(outputs: Mapping[str, SpecLayer], with_weights: bool) -> dict[str, Any]:
    return {
        f"outputs.{name}.{key}": value
        for name, layer in outputs.items()
        for key, value in _describe_units(layer, with_weights).items()
    }


def _describe_units(layer: SpecLayer, with_weights: bool) -> dict[str, Any]:
    """Return the keys of `layer` in a spec. The bias is always declared, since that keeps inputs unscaled."""
    weights = {"weights": list(map(round_to_float32, layer.weights.T))} if with_weights else {}
    return {"activation": layer.activation, **weights, "bias": round_to_float32(layer.bias)}
