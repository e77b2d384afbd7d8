"""The `graph` layer, in which `nnspec import` stores a network that is not a chain of dense layers.

A node holds its geometry and its constants. Learned arrays are among the model's parameters. Model files
store these keys and `op` names, so they must not change.
"""

from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from nnspec.ir.windows import ImageShape, Window
from nnspec.spec.schema.activations import ActivationName
from nnspec.spec.schema.base import Count, SpecModel, make_tagged_union, make_validation_error

MAX_GRAPH_SIZE = 2**26
"""The limit on the elements of all nodes together, for one row."""
FLOAT32_MAX = 3.4028235e38

Index = Annotated[int, Field(ge=0)]
CountPair = Annotated[list[Count], Field(min_length=2, max_length=2)]
Constants = Annotated[list[Annotated[float, Field(ge=-FLOAT32_MAX, le=FLOAT32_MAX)]], Field(min_length=1)]


class GraphNode(SpecModel):
    inputs: Annotated[list[Index], Field(min_length=1)]
    """What it reads: 0 for the layer's input, and from 1 on, the earlier nodes."""

    if TYPE_CHECKING:  # Each subclass declares the field, with its own choices.
        op: str

    input_count: ClassVar[int | None] = 1

    def infer_width(self, *widths: int) -> int:
        """Return the width of the result, or raise `ValueError`."""
        return widths[0]

    def get_parameter_shapes(self, input_width: int) -> dict[str, tuple[int, ...]]:
        return {}


class DenseNode(GraphNode):
    """A fully connected layer without an activation."""

    op: Literal["dense"]
    units: Count
    """The number of units."""

    def infer_width(self, *widths: int) -> int:
        return self.units

    def get_parameter_shapes(self, input_width: int) -> dict[str, tuple[int, ...]]:
        return {"weights": (input_width, self.units), "bias": (self.units,)}


class ActivationNode(GraphNode):
    """An activation, or a softmax."""

    op: Literal["activation", "softmax"]
    activation: ActivationName = "linear"
    """As for a dense layer."""
    negative_slope: Annotated[float, Field(ge=0, le=1)] | None = None
    """The slope of a leaky ReLU, which replaces `activation`."""


class BinaryNode(GraphNode):
    """An element-wise function of two values."""

    op: Literal["add", "multiply", "minimum", "maximum"]

    input_count: ClassVar[int | None] = 2

    def infer_width(self, *widths: int) -> int:
        if widths[0] != widths[1]:
            raise ValueError(f"its inputs differ in width: {list(widths)}")
        return widths[0]


class ConcatNode(GraphNode):
    """Its inputs, one after another."""

    op: Literal["concat"]

    input_count: ClassVar[int | None] = None

    def infer_width(self, *widths: int) -> int:
        return sum(widths)


class GatherNode(GraphNode):
    """A selection of elements."""

    op: Literal["gather"]
    indices: Annotated[list[Annotated[int, Field(ge=-1)]], Field(min_length=1)]
    """The index of each element of the result. -1 gives 0."""

    def infer_width(self, *widths: int) -> int:
        if max(self.indices) >= widths[0]:
            raise ValueError(f"the index {max(self.indices)} is outside an input of width {widths[0]}")
        return len(self.indices)


class RescaleNode(GraphNode):
    """`x * scale + offset`, with constants that training does not change."""

    op: Literal["rescale"]
    scale: Constants
    """The factors, repeated to the width of the input."""
    offset: Constants
    """The addends, repeated likewise."""

    def infer_width(self, *widths: int) -> int:
        if widths[0] % len(self.scale) or widths[0] % len(self.offset):
            raise ValueError(f"the lengths of `scale` and `offset` must divide the width {widths[0]}")
        return widths[0]


class LayerNormNode(GraphNode):
    """Layer normalization, with a learned scale and offset."""

    op: Literal["layer_norm"]
    size: Count
    """The number of consecutive elements that are normalized together."""
    epsilon: Annotated[float, Field(gt=0)]
    """The term that is added to the variance."""

    def infer_width(self, *widths: int) -> int:
        if widths[0] % self.size:
            raise ValueError(f"`size` must divide the width {widths[0]}, got {self.size}")
        return widths[0]

    def get_parameter_shapes(self, input_width: int) -> dict[str, tuple[int, ...]]:
        return {"scale": (self.size,), "offset": (self.size,)}


class WindowNode(GraphNode):
    shape: Annotated[list[Count], Field(min_length=3, max_length=3)]
    """The input's `[height, width, channels]`."""
    size: CountPair
    """The window's `[height, width]`."""
    strides: CountPair
    """The vertical and the horizontal distance between windows."""
    padding: Annotated[list[Index], Field(min_length=4, max_length=4)]
    """`[top, bottom, left, right]`."""
    dilation: CountPair
    """The vertical and the horizontal distance between the pixels of a window."""

    @property
    def geometry(self) -> tuple[ImageShape, Window]:
        size, strides, dilation = ((pair[0], pair[1]) for pair in (self.size, self.strides, self.dilation))
        top, bottom, left, right = self.padding
        return ImageShape(*self.shape), Window(size, strides, ((top, bottom), (left, right)), dilation)

    def infer_width(self, *widths: int) -> int:
        shape, window = self.geometry
        if shape.size != widths[0]:
            raise ValueError(f"the shape {self.shape} does not match an input of width {widths[0]}")
        padded_size = prod(
            length + sum(sides) for length, sides in zip(shape[:2], window.padding, strict=True)
        )
        if min(output := window.get_output_shape(shape)) < 1 or padded_size * shape.channels > MAX_GRAPH_SIZE:
            raise ValueError(f"the window {self.size} with padding {self.padding} does not fit {self.shape}")
        return output.size


class PoolNode(WindowNode):
    """The maximum or the mean of each window."""

    op: Literal["max_pool", "avg_pool"]
    counts_padding: bool = False
    """Whether a mean divides by the size of the window, including any padding in it."""

    def infer_width(self, *widths: int) -> int:
        width, (shape, window) = super().infer_width(*widths), self.geometry
        position_counts = window.get_output_shape(shape)[:2]
        for length, count, size, stride, (before, _), step in zip(
            shape[:2], position_counts, *window, strict=True
        ):
            for start in range(-before, count * stride - before, stride):
                first_pixel = start if start >= 0 else start % step
                if first_pixel >= min(length, start + size * step):
                    raise ValueError(f"the padding {self.padding} leaves some windows without a pixel")
        return width


class Conv2dNode(WindowNode):
    """A convolution without an activation."""

    op: Literal["conv2d"]
    filters: Count
    """The number of filters."""
    groups: Count = 1
    """As for a `conv2d` layer."""

    def infer_width(self, *widths: int) -> int:
        if self.shape[2] % self.groups or self.filters % self.groups:
            raise ValueError(f"`groups` must divide the channels and the filters, got {self.groups}")
        return super().infer_width(*widths) // self.shape[2] * self.filters

    def get_parameter_shapes(self, input_width: int) -> dict[str, tuple[int, ...]]:
        return {"weights": (*self.size, self.shape[2] // self.groups, self.filters), "bias": (self.filters,)}


NODE_TYPES: dict[str, type[GraphNode]] = {
    "dense": DenseNode,
    "conv2d": Conv2dNode,
    "concat": ConcatNode,
    "gather": GatherNode,
    "rescale": RescaleNode,
    "layer_norm": LayerNormNode,
    **dict.fromkeys(("activation", "softmax"), ActivationNode),
    **dict.fromkeys(("max_pool", "avg_pool"), PoolNode),
    **dict.fromkeys(("add", "multiply", "minimum", "maximum"), BinaryNode),
}

if TYPE_CHECKING:
    NodeSpec = GraphNode
else:
    NodeSpec = make_tagged_union(NODE_TYPES, lambda node: node.get("op"), "needs a known `op`")


class GraphLayer(SpecModel):
    """A directed acyclic graph of operators, as `nnspec import` writes it. Its last node is its result."""

    type: Literal["graph"]
    input_width: Count
    """The number of values that it reads."""
    nodes: Annotated[list[NodeSpec], Field(min_length=1)]
    """The operators, each after those that it reads."""
    frozen: bool = False
    """Whether training leaves this layer's parameters at their initial values."""

    @model_validator(mode="after")
    def _validate_nodes(self) -> Self:
        if (size := sum(self.widths)) > MAX_GRAPH_SIZE:
            message = f"the nodes have {size:,} elements, and the limit is {MAX_GRAPH_SIZE:,}"
            raise make_validation_error(message, key="nodes")
        if unused := set(range(len(self.nodes))).difference(*(node.inputs for node in self.nodes)):
            raise make_validation_error(f"no node reads the value {min(unused)}", key="nodes")
        return self

    @cached_property
    def widths(self) -> list[int]:
        """The width of the layer's input, then that of each node."""
        widths = [self.input_width]
        for number, node in enumerate(self.nodes, 1):
            try:
                if max(node.inputs) >= number or node.input_count not in (None, len(node.inputs)):
                    raise ValueError(
                        f"expected {node.input_count or 'any'} earlier node(s), got {node.inputs}"
                    )
                widths.append(node.infer_width(*(widths[index] for index in node.inputs)))
            except ValueError as error:
                raise make_validation_error(f"node {number} is invalid: {error}", key="nodes") from None
        return widths

    @property
    def parameter_count(self) -> int:
        shapes = (node.get_parameter_shapes(self.widths[node.inputs[0]]) for node in self.nodes)
        return sum(prod(shape) for by_key in shapes for shape in by_key.values())
