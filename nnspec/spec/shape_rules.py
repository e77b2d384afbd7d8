"""Cross-field validation of the shapes of a spec's layers and parameters, and of its size."""

from collections.abc import Iterator, Mapping

from nnspec.ir.windows import ImageShape
from nnspec.spec.schema.base import KeyPath, ValidationIssue
from nnspec.spec.schema.layers import DenseBase, DenseLayer, has_spatial_layers, walk_layers
from nnspec.spec.schema.spec import Spec
from nnspec.spec.shapes import NetworkShapes, ShapeError

MAX_PARAMETERS = 200_000_000
MAX_BATCH_ACTIVATIONS = 1_000_000_000
"""The limit on the elements of all feature maps in one training step, whose gradient keeps them in memory."""
MIN_DEFAULT_BATCH_SIZE = 32


def validate_shapes(
    spec: Spec, feature_count: int | None = None, output_widths: Mapping[str, int] | None = None
) -> Iterator[ValidationIssue]:
    """Yield issues with the shapes of layers and of explicit parameters, and with the network's size.

    `feature_count` and `output_widths` supply the widths that depend on the data, once it is known.
    """
    try:
        shapes = NetworkShapes(spec, feature_count)
    except ShapeError as error:
        yield error.issue
        return
    for path, (layer, input_shape, *_) in shapes.layers.items():
        if isinstance(layer, DenseLayer):
            yield from _validate_layer_shape(path, layer, shapes.flatten_shape(input_shape), layer.width)
    yield from _validate_explicit_parameters(spec)
    yield from _validate_feature_maps(spec, shapes)
    fan_in = shapes.output_fan_in
    parameter_count = sum(layer_shape.parameter_count for layer_shape in shapes.layers.values())
    for name, output in spec.outputs.items():
        width = output_widths[name] if output_widths else output.width
        yield from _validate_layer_shape(("outputs", name), output, fan_in, width)
        parameter_count += ((fan_in or 1) + 1) * (width or 1)
        if output.type == "vector" and output.activation == "softmax" and width == 1:
            yield ValidationIssue(
                ("outputs", name), "a softmax over one unit is always 1", "Use a binary output."
            )
    if parameter_count > MAX_PARAMETERS:
        yield ValidationIssue(
            ("hidden",),
            f"the network has {parameter_count:,} parameters, and the limit is {MAX_PARAMETERS:,}",
            "Use fewer units or inputs.",
        )


def _validate_explicit_parameters(spec: Spec) -> Iterator[ValidationIssue]:
    """Explicit parameters are in raw units, and spatial and residual layers read standardized features."""
    hidden = dict(walk_layers(spec.hidden))
    is_scaled = has_spatial_layers(spec.hidden) or any(layer.type == "residual" for layer in spec.hidden)
    is_imported = any(layer.type == "graph" for layer in spec.hidden)
    for path, layer in (hidden | spec.dense_layers).items():
        if not isinstance(layer, DenseBase):
            continue
        # An imported network declares its outputs' bias, which keeps its inputs in raw units.
        if (layer.weights and is_imported) or (is_scaled and (layer.weights or layer.declared_bias)):
            yield ValidationIssue(
                (*path, "weights" if layer.weights else "bias"),
                "a network with spatial, residual or graph layers cannot have explicit parameters",
                "Remove this key, or bring in a trained network with `nnspec import`.",
            )


def _validate_feature_maps(spec: Spec, shapes: NetworkShapes) -> Iterator[ValidationIssue]:
    images = (layer.output for layer in shapes.layers.values() if isinstance(layer.output, ImageShape))
    row_size, batch_size = sum(image.size for image in images), spec.training.batch_size
    row_count = batch_size if isinstance(batch_size, int) else MIN_DEFAULT_BATCH_SIZE
    if row_size * row_count > MAX_BATCH_ACTIVATIONS:
        yield ValidationIssue(
            ("hidden",),
            f"the feature maps of a batch of {row_count:,} rows have {row_size * row_count:,} elements, "
            f"and the limit is {MAX_BATCH_ACTIVATIONS:,}",
            "Use smaller images, fewer filters, earlier pooling or a smaller `training.batch_size`.",
        )


def _validate_layer_shape(
    path: KeyPath, layer: DenseBase, fan_in: int | None, unit_count: int | None
) -> Iterator[ValidationIssue]:
    """Check `layer` against the weight shape `[unit_count, fan_in]`. A dimension of `None` is unknown."""
    if unit_count and layer.units not in (None, unit_count):
        yield ValidationIssue(
            (*path, "units"),
            f"this output's type requires {unit_count}, got {layer.units}",
            "Remove `units`.",
        )
    if layer.weights and unit_count and len(layer.weights) != unit_count:
        yield ValidationIssue(
            (*path, "weights"),
            f"expected {unit_count} row(s), one for each unit, got {len(layer.weights)}",
            f"Write {unit_count} row(s) of {fan_in or 'one weight for each input'}.",
        )
    for index, row in enumerate(layer.weights or ()):
        if fan_in and len(row) != fan_in:
            yield ValidationIssue(
                (*path, "weights", index),
                f"expected {fan_in} weight(s), one for each input of the layer, got {len(row)}: {row[:8]}",
                "A row contains one unit's weights, without its bias.",
            )
            break
    if (bias := layer.declared_bias) is not None and unit_count and len(bias) != unit_count:
        yield ValidationIssue(
            (*path, "bias" if layer.threshold is None else "threshold"),
            f"expected {unit_count} number(s), got {len(bias)}",
            "Write one for each unit.",
        )
