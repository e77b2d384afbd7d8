"""The geometry of sliding windows. NumPy is imported on use, so that the spec's schema loads quickly."""

from itertools import product
from typing import NamedTuple

from nnspec.ir.arrays import Array, get_namespace

type Pair = tuple[int, int]


class ImageShape(NamedTuple):
    """How a flat value `[..., size]` is read as an image, with its channels last."""

    height: int
    width: int
    channels: int

    @property
    def size(self) -> int:
        return self.height * self.width * self.channels


class Window(NamedTuple):
    """A sliding window. Each field has one entry for the vertical axis and one for the horizontal axis."""

    size: Pair
    strides: Pair = (1, 1)
    padding: tuple[Pair, Pair] = ((0, 0), (0, 0))
    """`((top, bottom), (left, right))`."""
    dilation: Pair = (1, 1)

    def get_output_shape(self, shape: ImageShape) -> ImageShape:
        """Return the number of window positions along each axis, which is below 1 if none fits."""
        height, width = (
            (length + sum(padding) - (size - 1) * dilation - 1) // stride + 1
            for length, size, stride, padding, dilation in zip(shape[:2], *self, strict=True)
        )
        return ImageShape(height, width, shape.channels)

    def get_slices(self, shape: ImageShape) -> list[tuple[slice, slice]]:
        """Return, for each offset in the window in row-major order, what it reads of the padded image."""
        position_counts = self.get_output_shape(shape)[:2]
        rows, columns = (
            [
                slice(start, start + (count - 1) * stride + 1, stride)
                for start in range(0, size * dilation, dilation)
            ]
            for count, size, stride, dilation in zip(
                position_counts, self.size, self.strides, self.dilation, strict=True
            )
        )
        return list(product(rows, columns))

    def slice_images(self, images: Array, fill: float = 0) -> list[Array]:
        """Return what each offset in the window reads of `images` `[count, height, width, channels]`.

        Each result is `[count, output_height, output_width, channels]`, with `fill` in the padding.
        """
        slices = self.get_slices(ImageShape(*images.shape[1:]))
        if any(map(any, self.padding)):
            images = get_namespace(images).pad(images, ((0, 0), *self.padding, (0, 0)), constant_values=fill)
        return [images[:, rows, columns] for rows, columns in slices]

    def scatter_slices(self, slices: list[Array], shape: ImageShape) -> Array:
        """Apply the transpose of `slice_images` to NumPy arrays, and return images of `shape`."""
        (top, bottom), (left, right) = self.padding
        padded_shape = (
            len(slices[0]),
            top + shape.height + bottom,
            left + shape.width + right,
            shape.channels,
        )
        images = get_namespace(slices[0]).zeros(padded_shape, slices[0].dtype)
        for (rows, columns), values in zip(self.get_slices(shape), slices, strict=True):
            images[:, rows, columns] += values
        return images[:, top : top + shape.height, left : left + shape.width]

    def get_indices(self, shape: ImageShape) -> Array:
        """Return the flat indices `[output_size, window_size]` in each window of a channel. Padding is -1."""
        import numpy as np

        slices = self.slice_images(np.arange(shape.size, dtype=np.int32).reshape(1, *shape), fill=-1)
        return np.stack(slices, axis=-1).reshape(-1, len(slices))
