"""The `hidden` section, and the keys that dense layers have in common with outputs."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from nnspec.ir.ops.nonlinear import ACTIVATIONS, Step
from nnspec.ir.windows import ImageShape, Window
from nnspec.spec.schema.activations import ActivationName
from nnspec.spec.schema.base import (
    Count,
    KeyPath,
    Numbers,
    SpecModel,
    make_tagged_union,
    make_validation_error,
    merge_union_errors,
)
from nnspec.spec.schema.graph_layer import GraphLayer
from nnspec.spec.schema.spatial_layers import (
    AveragePoolLayer,
    Extent,
    GlobalAveragePoolLayer,
    MaxPoolLayer,
    Padding,
    SpatialLayer,
    build_window,
)

Initializer = Literal["glorot", "he", "lecun", "zeros"]
THRESHOLD_ACTIVATIONS = tuple(name for name, op in ACTIVATIONS.items() if isinstance(op, Step))


def _to_matrix(value: Any) -> Any:
    is_single_row = isinstance(value, list) and value and not isinstance(value[0], list)
    return [value] if is_single_row else value


Matrix = Annotated[
    list[Annotated[list[float], Field(min_length=1)]],
    Field(min_length=1),
    BeforeValidator(_to_matrix, json_schema_input_type=list[list[float]] | list[float]),
]


class DenseBase(SpecModel):
    units: Count | None = None
    """The number of units. Explicit weights, or an output's type, already determine it."""
    weights: Matrix | None = None
    """Explicit weights: one row for each unit, in the inputs' declared order and raw units."""
    bias: Annotated[bool | Numbers, merge_union_errors("a list with a number for each unit, or false")] = True
    """One number for each unit, or `false` for no bias. With explicit weights the default is 0."""
    threshold: Numbers | None = None
    """With explicit weights, the negative of `bias`."""
    frozen: bool = False
    """Whether training leaves this layer's parameters at their initial values."""
    initializer: Initializer | None = None
    """The initialisation scheme, if the weights are not explicit."""

    @model_validator(mode="after")
    def _validate_threshold(self) -> Self:
        if self.threshold is not None and "bias" in self.model_fields_set:
            raise make_validation_error(
                "`threshold` is the negative of `bias`, and both are set", "Remove one of them.", "threshold"
            )
        if self.threshold is not None and self.weights is None:
            raise make_validation_error(
                "`threshold` needs explicit weights", "Add `weights`, or remove `threshold`.", "threshold"
            )
        return self

    @property
    def declared_bias(self) -> list[float] | None:
        if self.threshold is not None:
            return [-value for value in self.threshold]
        return self.bias if isinstance(self.bias, list) else None


class DenseLayer(DenseBase):
    """A fully connected layer. A bare integer is shorthand for that many ReLU units."""

    type: Literal["dense"] = "dense"
    activation: ActivationName = "relu"
    """`step` gives 0 or 1, and `sign` gives -1 or +1. Both give 1 at exactly 0."""

    @model_validator(mode="after")
    def _validate_width(self) -> Self:
        if self.units is None and self.weights is None:
            raise make_validation_error(
                "a dense layer needs `units` or `weights`", "Add `units: 16`, for example."
            )
        return self

    @property
    def width(self) -> int:
        return self.units or len(self.weights or ())


class DropoutLayer(SpecModel):
    """Zeroes a random fraction of its inputs in training, and is the identity in prediction."""

    type: Literal["dropout"]
    rate: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """The fraction that is zeroed."""


class BatchNormLayer(SpecModel):
    """Standardises each unit or channel: by batch statistics in training, and later by running averages."""

    type: Literal["batch_norm"]


class LayerNormLayer(SpecModel):
    """Standardises the units of each row, or the channels of each pixel, with a learned scale and offset."""

    type: Literal["layer_norm"]


class ActivationLayer(SpecModel):
    """An activation on its own, such as after batch norm."""

    type: Literal["activation"]
    activation: ActivationName = "relu"
    """As for a dense layer."""


class Conv2dLayer(SpatialLayer):
    """A convolution of an image, which gives one channel for each filter."""

    type: Literal["conv2d"]
    filters: Count
    """The number of filters."""
    kernel_size: Extent = 3
    """The side of a filter, or `[height, width]`."""
    stride: Extent = 1
    """The distance between positions of a filter."""
    padding: Padding = "same"
    """The zeros around the image: `same` for a result of size / stride, `valid` for none, or their number."""
    dilation: Extent = 1
    """The distance between the pixels that a filter reads."""
    groups: Count = 1
    """The number of groups into which channels and filters are split. A filter reads only its own group."""
    activation: ActivationName = "relu"
    """As for a dense layer."""
    bias: bool = True
    """Whether each filter has a bias. One before batch norm has no effect."""
    frozen: bool = False
    """Whether training leaves this layer's parameters at their initial values."""
    initializer: Initializer | None = None
    """The initialisation scheme."""

    def get_window(self, shape: ImageShape) -> Window:
        return build_window(shape, self.kernel_size, self.stride, self.padding, self.dilation)


class ResidualLayer(SpecModel):
    """Adds its input to the result of its `layers`, through a learned projection if the shapes differ."""

    type: Literal["residual"]
    layers: Annotated[list[LayerSpec], Field(min_length=1)]
    """The layers of the branch, in order."""
    activation: ActivationName = "linear"
    """The activation after the sum."""


LAYER_TYPES: dict[str, type[SpecModel]] = {
    "dense": DenseLayer,
    "dropout": DropoutLayer,
    "batch_norm": BatchNormLayer,
    "layer_norm": LayerNormLayer,
    "activation": ActivationLayer,
    "conv2d": Conv2dLayer,
    "max_pool": MaxPoolLayer,
    "avg_pool": AveragePoolLayer,
    "global_avg_pool": GlobalAveragePoolLayer,
    "residual": ResidualLayer,
    "graph": GraphLayer,
}


def walk_layers(
    layers: Sequence[LayerSpec], path: KeyPath = ("hidden",)
) -> Iterator[tuple[KeyPath, LayerSpec]]:
    """Yield each layer with its key path. A residual block follows its own layers, as its sum does."""
    for index, layer in enumerate(layers):
        if isinstance(layer, ResidualLayer):
            yield from walk_layers(layer.layers, (*path, index, "layers"))
        yield (*path, index), layer


def has_spatial_layers(layers: Sequence[LayerSpec]) -> bool:
    return any(isinstance(layer, SpatialLayer) for _, layer in walk_layers(layers))


def starts_with_dense(layers: Sequence[LayerSpec]) -> bool:
    """Return whether the first dense layer or the outputs read the features, at most rescaled."""
    others = (layer for layer in layers if not isinstance(layer, DropoutLayer | BatchNormLayer))
    return isinstance(next(others, None), DenseLayer | None)


def _expand_shorthand(value: Any) -> Any:
    if isinstance(value, str):
        return {"type": value}
    return {"units": value} if isinstance(value, int | float) else value


if TYPE_CHECKING:
    LayerSpec = (
        DenseLayer
        | DropoutLayer
        | BatchNormLayer
        | LayerNormLayer
        | ActivationLayer
        | Conv2dLayer
        | MaxPoolLayer
        | AveragePoolLayer
        | GlobalAveragePoolLayer
        | ResidualLayer
        | GraphLayer
    )
else:
    _LayerUnion = make_tagged_union(
        LAYER_TYPES, lambda layer: layer.get("type", "dense"), "needs a known type, or a number of units"
    )
    _BareType = Literal[
        *(name for name in LAYER_TYPES if name not in ("dense", "conv2d", "residual", "graph"))
    ]
    LayerSpec = Annotated[
        _LayerUnion,
        BeforeValidator(_expand_shorthand, json_schema_input_type=_LayerUnion | Count | _BareType),
    ]
    ResidualLayer.model_rebuild()  # Resolves `layers`, through which a misspelt key's hint is found.
