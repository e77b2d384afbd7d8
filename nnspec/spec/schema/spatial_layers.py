"""The hidden layers that slide a window over an image."""

from abc import abstractmethod
from typing import Annotated, Literal

from pydantic import Field

from nnspec.ir.windows import ImageShape, Pair, Window
from nnspec.spec.schema.base import SpecModel, merge_union_errors

MAX_EXTENT = 4096
Length = Annotated[int, Field(ge=1, le=MAX_EXTENT)]
Extent = Annotated[
    Length | Annotated[list[Length], Field(min_length=2, max_length=2)],
    merge_union_errors(f"an integer from 1 to {MAX_EXTENT}, or two as [height, width]"),
]
Padding = Annotated[
    Literal["same", "valid"] | Annotated[int, Field(ge=0, le=MAX_EXTENT)],
    merge_union_errors("`same`, `valid` or a number of pixels"),
]


class SpatialLayer(SpecModel):
    @abstractmethod
    def get_window(self, shape: ImageShape) -> Window:
        """Return the window that this layer slides over an image of `shape`."""


class PoolLayer(SpatialLayer):
    size: Extent = 2
    """The window's side, or `[height, width]`."""
    stride: Extent | None = None
    """The distance between windows. By default, `size`."""
    padding: Padding = "valid"
    """As for `conv2d`. The padding takes no part in the maximum or the mean."""

    def get_window(self, shape: ImageShape) -> Window:
        return build_window(shape, self.size, self.stride or self.size, self.padding)


class MaxPoolLayer(PoolLayer):
    """The maximum of each window of an image, channel by channel."""

    type: Literal["max_pool"]


class AveragePoolLayer(PoolLayer):
    """The mean of each window of an image, channel by channel."""

    type: Literal["avg_pool"]


class GlobalAveragePoolLayer(SpatialLayer):
    """The mean of each channel of an image."""

    type: Literal["global_avg_pool"]

    def get_window(self, shape: ImageShape) -> Window:
        return Window(shape[:2])


def build_window(
    shape: ImageShape, size: Extent, stride: Extent, padding: Padding, dilation: Extent = 1
) -> Window:
    """Return a layer's window. `same` padding puts its odd pixel at the bottom and on the right."""

    def get_padding(length: int, size: int, stride: int, dilation: int) -> Pair:
        if padding != "same":
            return (0, 0) if padding == "valid" else (padding, padding)
        last_start = (length - 1) // stride * stride
        total = max(last_start + (size - 1) * dilation + 1 - length, 0)
        return total // 2, total - total // 2

    sizes, strides, dilations = map(_to_pair, (size, stride, dilation))
    vertical, horizontal = map(get_padding, shape[:2], sizes, strides, dilations, strict=True)
    return Window(sizes, strides, (vertical, horizontal), dilations)


def _to_pair(extent: Extent) -> Pair:
    return (extent, extent) if isinstance(extent, int) else (extent[0], extent[1])
