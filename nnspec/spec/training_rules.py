"""Cross-field validation of a spec's training settings."""

from collections.abc import Iterator, Mapping

from nnspec.ir.windows import ImageShape
from nnspec.spec.schema.base import ValidationIssue
from nnspec.spec.schema.layers import THRESHOLD_ACTIVATIONS, DenseLayer, walk_layers
from nnspec.spec.schema.spec import Spec
from nnspec.spec.shapes import NetworkShapes, get_image_shapes

LBFGS_SETTINGS = {"learning_rate": None, "schedule": "constant", "batch_size": "all", "augmentation": None}
PERCEPTRON_SETTINGS = {"optimizer": "sgd", "loss": "perceptron", "weight_decay": 0, "early_stopping": False}


def validate_training(spec: Spec) -> Iterator[ValidationIssue]:
    """Yield an issue for each training setting that conflicts with the network or another setting."""
    training = spec.training
    if training.rule == "perceptron":
        yield from _validate_perceptron_rule(spec)
    elif spec.needs_training and (spec.data.train or "training" in spec.model_fields_set):
        yield from validate_differentiability(spec)
    for name, output in spec.outputs.items():
        if output.loss and output.loss not in output.losses:
            yield ValidationIssue(
                ("outputs", name, "loss"),
                f"{output.loss} is not compatible with this {output.type} output",
                f"Choose from: {', '.join(output.losses)}.",
            )
    compatible_losses = dict.fromkeys(loss for output in spec.outputs.values() for loss in output.losses)
    if training.loss and training.loss not in compatible_losses:
        yield ValidationIssue(
            ("training", "loss"),
            f"{training.loss} is not compatible with any output",
            f"Choose from: {', '.join(compatible_losses)}.",
        )
    if training.class_weight and all(output.type in ("number", "vector") for output in spec.outputs.values()):
        yield ValidationIssue(("training", "class_weight"), "no output has classes", "Remove it.")
    if training.augmentation and not get_image_shapes(spec):
        yield ValidationIssue(
            ("training", "augmentation"),
            "no input is an image",
            "Give a vector input a `shape: [height, width, channels]`, or remove this key.",
        )
    if training.optimizer == "lbfgs":
        yield from _validate_fixed_settings(
            spec, LBFGS_SETTINGS, "lbfgs, a full-batch method with a line search"
        )
        if any(layer.type == "dropout" for _, layer in walk_layers(spec.hidden)):
            yield ValidationIssue(
                ("training", "optimizer"), "the line search of lbfgs fails under dropout noise", "Use adamw."
            )


def _validate_fixed_settings(
    spec: Spec, settings: Mapping[str, object], method: str
) -> Iterator[ValidationIssue]:
    """Yield an issue for each training key that differs from `settings`, the values that `method` implies."""
    for key, fixed_value in settings.items():
        if (value := getattr(spec.training, key)) not in (None, fixed_value):
            yield ValidationIssue(
                ("training", key), f"{value} does not apply to {method}", "Remove this key."
            )


def validate_differentiability(spec: Spec) -> Iterator[ValidationIssue]:
    """Yield an issue for each `step` or `sign` activation between a trainable parameter and the loss."""
    has_trainable_hidden_layer = False
    outputs = {("outputs", name): output for name, output in spec.outputs.items()}
    for path, layer in [*walk_layers(spec.hidden), *outputs.items()]:
        is_trainable = not getattr(layer, "frozen", True)
        needs_gradient = has_trainable_hidden_layer or is_trainable
        has_trainable_hidden_layer |= path[0] == "hidden" and is_trainable
        activation = getattr(layer, "activation", None)
        # The perceptron loss reads an output's logits, so it bypasses that output's activation.
        is_bypassed = path[0] == "outputs" and "perceptron" in (
            spec.training.loss,
            getattr(layer, "loss", None),
        )
        if activation in THRESHOLD_ACTIVATIONS and needs_gradient and not is_bypassed:
            yield ValidationIssue(
                (*path, "activation"),
                f"gradient descent cannot train through {activation}: its gradient is 0 almost everywhere",
                "Use sigmoid or tanh, declare the weights, or for a single layer use `rule: perceptron`.",
            )


def validate_batch_norm(spec: Spec) -> Iterator[ValidationIssue]:
    """Yield an issue for each batch norm that would standardize a single value, which always gives 0."""
    if spec.training.batch_size != 1:
        return
    for path, (layer, shape, *_) in NetworkShapes(spec).layers.items():
        has_several_pixels = isinstance(shape, ImageShape) and shape.size > shape.channels
        if layer.type == "batch_norm" and not has_several_pixels:
            yield ValidationIssue(
                path,
                "with `training.batch_size: 1`, batch norm maps every row to the same values",
                "Use a larger batch, or `layer_norm`.",
            )


def _validate_perceptron_rule(spec: Spec) -> Iterator[ValidationIssue]:
    for index, layer in enumerate(spec.hidden):
        if not (isinstance(layer, DenseLayer) and layer.frozen):
            yield ValidationIssue(
                ("hidden", index),
                "the perceptron rule trains only the output layer",
                "Remove this layer, freeze it, or use `rule: gradient`.",
            )
    for name, output in spec.outputs.items():
        if "perceptron" not in output.losses:
            yield ValidationIssue(
                ("outputs", name),
                f"the perceptron rule learns classes, and this output is a {output.type}",
                "Make it binary, or use `rule: gradient`.",
            )
    yield from _validate_fixed_settings(spec, PERCEPTRON_SETTINGS, "the perceptron rule")
