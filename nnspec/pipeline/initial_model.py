"""Fitting a spec to the model that it fine-tunes."""

from collections.abc import Iterator, Sequence
from typing import Any

from nnspec.compiler.network import Network
from nnspec.errors import suggest_name
from nnspec.model.model import Model
from nnspec.spec.loading import load_spec
from nnspec.spec.schema.base import KeyPath, ValidationIssue
from nnspec.spec.schema.layers import LayerSpec, ResidualLayer
from nnspec.spec.schema.spec import Spec
from nnspec.spec.shapes import get_image_shapes

IMAGE_KEYS = ("size", "shape", "color")
ENCODING_KEYS = (*IMAGE_KEYS, "bins", "pool", "length", "embedding", "word_ngrams", "char_ngrams")
"""The keys of an input or an output that the model's preprocessing has fixed."""
LAYER_TRAINING_KEYS = ("weights", "bias", "threshold", "frozen", "initializer", "rate", "units")
"""The keys of a layer that may differ from the model's. `units` is compared through the weights' shapes."""


def adapt_spec(spec: Spec, model: Model) -> Spec:
    """Return `spec` with its omitted layer and image keys taken from `model`. Raises if the two conflict."""
    spec.raise_issues(_compare_fields(spec, model))
    spec = load_spec(spec, dict(_list_inherited_keys(spec, model)))
    if not spec.needs_training:
        message = "the spec declares every weight, so it cannot start from another model's"
        raise spec.make_error(("outputs",), message, "Remove `weights`, or train without an initial model.")
    spec.raise_issues(_compare_layers(spec, model.spec))
    spec.raise_issues(_compare_shapes(spec, model))
    return spec


def _list_inherited_keys(spec: Spec, model: Model) -> Iterator[tuple[str, Any]]:
    """Yield overrides. An inherited seed keeps the model's training rows out of the held-out splits."""
    if "hidden" not in spec.model_fields_set and model.spec.hidden:
        yield "hidden", model.spec.source.document["hidden"]
    for name in get_image_shapes(model.spec):
        image = model.spec.inputs[name]
        for key in IMAGE_KEYS:
            if key in image.model_fields_set - spec.inputs[name].model_fields_set:
                yield f"inputs.{name}.{key}", getattr(image, key)
    for name, output in spec.outputs.items():
        original = model.spec.outputs[name]
        if "activation" in original.model_fields_set - output.model_fields_set:
            yield f"outputs.{name}.activation", original.activation
        bias = original.declared_bias or original.bias
        if bias is not True and output.model_fields_set.isdisjoint(("bias", "threshold")):
            yield f"outputs.{name}.bias", bias
    if model.record and model.record.config.seed and "seed" not in spec.training.model_fields_set:
        yield "training.seed", model.record.config.seed


def _compare_fields(spec: Spec, model: Model) -> Iterator[ValidationIssue]:
    for section in ("inputs", "outputs"):
        fields, originals = getattr(spec, section), getattr(model.spec, section)
        if missing_names := [name for name in originals if name not in fields]:
            message = f"the initial model also has {', '.join(missing_names)}"
            hint = f"List the model's {section}. To name those of an ONNX file, import it with `--spec`."
            yield ValidationIssue((section,), message, hint)
        for name, field in fields.items():
            if name not in originals:
                message = f"the initial model has no {section[:-1]} of this name"
                yield ValidationIssue((section, name), message, suggest_name(name, originals))
                continue
            stats = getattr(model.fitted, section)[name]
            expected = {key: getattr(originals[name], key, None) for key in ("type", *ENCODING_KEYS)}
            expected["classes"] = getattr(stats, "classes", None)
            if field.type == "vector":
                expected["size"] = getattr(stats, "width", None)
            for key in ("type",) if field.type != expected["type"] else expected:
                if key in field.model_fields_set and getattr(field, key) != expected[key]:
                    yield _build_mismatch((section, name, key), getattr(field, key), expected[key])


def _compare_layers(spec: Spec, original: Spec) -> Iterator[ValidationIssue]:
    yield from _compare_sequences(("hidden",), spec.hidden, original.hidden)
    for name, output in spec.outputs.items():
        if output.activation != (activation := original.outputs[name].activation):
            yield _build_mismatch(("outputs", name, "activation"), output.activation, activation)


def _compare_sequences(
    path: KeyPath, layers: Sequence[LayerSpec], originals: Sequence[LayerSpec]
) -> Iterator[ValidationIssue]:
    if len(layers) != len(originals):
        message = f"there are {len(layers)} layer(s), and the initial model has {len(originals)}"
        yield ValidationIssue(path, message, "Omit `hidden` to use the model's layers.")
        return
    for index, (layer, expected) in enumerate(zip(layers, originals, strict=True)):
        if isinstance(layer, ResidualLayer) and isinstance(expected, ResidualLayer):
            yield from _compare_sequences((*path, index, "layers"), layer.layers, expected.layers)
        for key in ("type",) if layer.type != expected.type else type(layer).model_fields:
            if key not in (*LAYER_TRAINING_KEYS, "layers") and getattr(layer, key) != getattr(expected, key):
                yield _build_mismatch((*path, index, key), getattr(layer, key), getattr(expected, key))


def _compare_shapes(spec: Spec, model: Model) -> Iterator[ValidationIssue]:
    """Yield the first layer whose array differs. Constraint layers are built anew, and are not compared."""
    parameters = Network(spec, model.fitted.model_copy(update={"constraints": None})).parameters
    shapes = {name: parameter.initial_value.shape for name, parameter in parameters.items()}
    for name in dict.fromkeys([*shapes, *model.params]):
        section, layer, *_ = name.split(".")
        actual, expected = shapes.get(name), model.params[name].shape if name in model.params else None
        if section in ("hidden", "outputs") and actual != expected:
            message = f"{name} has the shape {actual}, and in the initial model {expected}"
            path = (section, int(layer) if section == "hidden" else layer)
            yield ValidationIssue(path, message, "Use the model's sizes, or omit `hidden`.")
            return


def _build_mismatch(path: tuple[str | int, ...], actual: object, expected: object) -> ValidationIssue:
    stated = "does not set it" if expected is None else f"has {expected}"
    hint = "Fine-tuning keeps the model's preprocessing and layers: use its value, or omit the key."
    return ValidationIssue(path, f"this is {actual}, and the initial model {stated}", hint)
