"""Shape inference for a spec's hidden layers. Validation, lowering and reports all read its result."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from nnspec.ir.windows import ImageShape, Pair, Window
from nnspec.spec.schema import layers
from nnspec.spec.schema.base import KeyPath, ValidationIssue
from nnspec.spec.schema.graph_layer import GraphLayer
from nnspec.spec.schema.inputs import ImageInput, VectorInput
from nnspec.spec.schema.spatial_layers import PoolLayer, SpatialLayer
from nnspec.spec.schema.spec import Spec

type Shape = ImageShape | int | None
"""An image, the width of a flat value, or `None` for a width that depends on the data."""


class ShapeError(Exception):
    """A layer cannot read the result of the one before it."""

    def __init__(self, path: KeyPath, message: str, hint: str) -> None:
        super().__init__(message)
        self.issue = ValidationIssue(path, message, hint)


class LayerShape(NamedTuple):
    layer: layers.LayerSpec
    input: Shape
    output: Shape
    parameter_count: int = 0
    """Of a dense layer, a convolution, or a residual block's projection."""


def get_image_shapes(spec: Spec) -> dict[str, ImageShape]:
    """Return the shape of each image input, and of each vector input that declares one."""
    return {
        name: input_.image_shape
        for name, input_ in spec.inputs.items()
        if isinstance(input_, ImageInput | VectorInput) and input_.image_shape
    }


def format_shape(shape: Shape | Pair) -> str:
    return "x".join(map(str, shape)) if isinstance(shape, tuple) else str(shape)


def get_projection_window(source: ImageShape, target: ImageShape) -> Window:
    """Return the unpadded window that maps an image of `source` to the height and width of `target`.

    It is one pixel wide along an axis where a stride alone gives the length.
    """

    def fit_axis(length: int, target_length: int) -> tuple[int, int]:
        stride = -(-length // target_length)
        if -(-length // stride) == target_length:
            return 1, stride
        stride = length // target_length
        return length - (target_length - 1) * stride, stride

    sizes, strides = zip(*map(fit_axis, source[:2], target[:2], strict=True), strict=True)
    return Window(sizes, strides)


class NetworkShapes:
    """The shapes of a spec's hidden layers. The constructor raises `ShapeError`.

    In a network with spatial layers, the first layer reads the images, stacked as channels, and the other
    features join where the image is flattened. In any other network, it reads all features.

    Attributes:
        input: What the first layer reads.
        layers: By key path, with a residual block before its own layers.
        output_fan_in: The width that the outputs read.
    """

    def __init__(self, spec: Spec, feature_count: int | None = None) -> None:
        widths = [input_.width for input_ in spec.inputs.values()]
        feature_count = feature_count or (None if None in widths else sum(filter(None, widths)))
        image = _stack_images(spec)
        self._joined_width = None if feature_count is None else feature_count - (image.size if image else 0)
        self.input: Shape = image or feature_count
        self.layers: dict[KeyPath, LayerShape] = {}
        self.output_fan_in = self.flatten_shape(self._infer_layers(("hidden",), spec.hidden, self.input))

    def flatten_shape(self, shape: Shape) -> int | None:
        """Return the width that a dense layer reads from a value of `shape`."""
        if not isinstance(shape, ImageShape):
            return shape
        return None if self._joined_width is None else shape.size + self._joined_width

    def _infer_layers(self, path: KeyPath, sequence: Sequence[layers.LayerSpec], shape: Shape) -> Shape:
        for index, layer in enumerate(sequence):
            layer_path = (*path, index)
            self.layers[layer_path] = LayerShape(layer, shape, shape)  # Precedes any nested layers.
            self.layers[layer_path] = LayerShape(layer, shape, *self._infer_layer(layer_path, layer, shape))
            shape = self.layers[layer_path].output
        return shape

    def _infer_layer(self, path: KeyPath, layer: layers.LayerSpec, shape: Shape) -> tuple[Shape, int]:
        """Return the layer's output shape and its parameter count."""
        match layer:
            case layers.DenseLayer():
                return layer.width, self._count_dense_parameters(shape, layer.width)
            case layers.ResidualLayer():
                output = self._infer_layers((*path, "layers"), layer.layers, shape)
                return output, self._count_projection_parameters(path, shape, output)
            case GraphLayer():
                if shape not in (None, layer.input_width):
                    message = f"this is {layer.input_width}, and the layer's input is {format_shape(shape)}"
                    raise ShapeError((*path, "input_width"), message, "Use the inputs of the imported model.")
                return layer.widths[-1], layer.parameter_count
            case SpatialLayer():
                return _infer_spatial_layer(path, layer, shape)
        return shape, 0

    def _count_dense_parameters(self, shape: Shape, unit_count: int) -> int:
        min_fan_in = shape.size if isinstance(shape, ImageShape) else 1
        return ((self.flatten_shape(shape) or min_fan_in) + 1) * unit_count

    def _count_projection_parameters(self, path: KeyPath, source: Shape, target: Shape) -> int:
        if source == target or target is None:
            return 0
        if isinstance(target, int):
            return self._count_dense_parameters(source, target)
        assert isinstance(source, ImageShape)
        if target.height > source.height or target.width > source.width:
            message = f"its layers enlarge the image from {format_shape(source)} to {format_shape(target)}"
            raise ShapeError(path, message, "Use `padding: same` in them.")
        return prod(get_projection_window(source, target).size) * source.channels * target.channels


def _stack_images(spec: Spec) -> ImageShape | None:
    """Return the shape of the images stacked as channels, or `None` if no layer is spatial."""
    if not layers.has_spatial_layers(spec.hidden) or not (shapes := get_image_shapes(spec)):
        return None
    (first_name, first), *others = shapes.items()
    for name, shape in others:
        if shape[:2] != first[:2]:
            raise ShapeError(
                ("inputs", name),
                f"images are stacked as channels, but this one is {format_shape(shape)} "
                f"and {first_name} is {format_shape(first)}",
                "Give them the same height and width.",
            )
    return first._replace(channels=sum(shape.channels for shape in shapes.values()))


def _infer_spatial_layer(path: KeyPath, layer: SpatialLayer, shape: Shape) -> tuple[ImageShape, int]:
    if not isinstance(shape, ImageShape):
        raise ShapeError(
            path,
            "this layer reads an image, and its input is flat",
            "It needs an image input, or a vector with `shape: [height, width, channels]`, "
            "and no dense layer before it.",
        )
    window = layer.get_window(shape)
    if min(output := window.get_output_shape(shape)) < 1:
        raise ShapeError(
            path,
            f"its window of {format_shape(window.size)} does not fit in its input of {format_shape(shape)}",
            "Use `padding: same`, a smaller window, or fewer strides and pooling layers before it.",
        )
    if isinstance(layer, PoolLayer) and isinstance(layer.padding, int) and layer.padding >= min(window.size):
        message = f"a padding of {layer.padding} leaves some windows without a pixel"
        raise ShapeError((*path, "padding"), message, f"Use at most {min(window.size) - 1}.")
    if not isinstance(layer, layers.Conv2dLayer):
        return output, 0
    if shape.channels % layer.groups or layer.filters % layer.groups:
        raise ShapeError(
            (*path, "groups"),
            f"{layer.groups} must divide the {shape.channels} input channel(s) and {layer.filters} filter(s)",
            "Use a common divisor, or remove `groups`.",
        )
    fan_in = prod(window.size) * shape.channels // layer.groups
    return output._replace(channels=layer.filters), (fan_in + layer.bias) * layer.filters
