"""Convolutions for training on the CPU, as matrix products.

XLA's own convolution is 20 to 50 times slower inside a loop, and these are not. Winograd's method is no plain
sum of products, so prediction and proofs never use them. Each method returns the pixel-major layout,
`[positions, count * filters]`.
"""

from dataclasses import dataclass
from functools import reduce

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from nnspec.ir.arrays import Array, Params
from nnspec.ir.ops.linear import Transform
from nnspec.ir.ops.spatial import Conv2d
from nnspec.ir.windows import ImageShape, Window
from nnspec.training.cpu_layout import (
    from_pixel_major,
    gather_rows,
    get_window_pixels,
    materialize,
    tile_channels,
    to_pixel_major,
)
from nnspec.training.cpu_winograd import convolve_winograd, suits_winograd

MAX_PLANAR_CHANNELS = 4
"""Copying pixels with as few channels as these is slower than copying rows of one channel."""


@dataclass(frozen=True)
class CpuConv2d(Conv2d):
    """`Conv2d` up to rounding, by the fastest method for its shape."""

    def apply(self, params: Params, *inputs: Array) -> Array:
        pixels = self._convolve_pixels(inputs[0], params[self.weights])
        return from_pixel_major(pixels + tile_channels(params[self.bias], pixels), inputs[0])

    def apply_linear(self, params: Params, transform: Transform, *inputs: Array) -> Array:
        return from_pixel_major(self._convolve_pixels(inputs[0], transform(params[self.weights])), inputs[0])

    def _convolve_pixels(self, x: Array, weights: Array) -> Array:
        """Convolve flat images `x`, and return the result in the pixel-major layout."""
        convolve, mesh = self._convolve_shard, jax.typeof(x).sharding.mesh
        images = jnp.reshape(x, (-1, self.shape.size))
        # XLA cannot shard an axis that merges tiles and images, so each device convolves its own images.
        if mesh.size > 1 and len(images) % mesh.size == 0:
            in_specs, out_specs = (P(mesh.axis_names), P()), P(None, mesh.axis_names)
            convolve = jax.shard_map(
                convolve, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
            )
        return convolve(images, weights)

    def _convolve_shard(self, images: Array, weights: Array) -> Array:
        shape, window = self.shape, self.window
        if self.groups == 1 and shape.channels <= MAX_PLANAR_CHANNELS:
            return _convolve_planes(materialize(images), weights, shape, window)
        if self.groups == shape.channels:
            convolve = _convolve_depthwise
        elif self.groups == 1 and suits_winograd(weights, shape, window):
            convolve = convolve_winograd
        else:
            convolve = _convolve_patches
        return convolve(materialize(to_pixel_major(images, shape.channels)), weights, shape, window)


def _convolve_patches(pixels: Array, weights: Array, shape: ImageShape, window: Window) -> Array:
    """Convolve by im2col, with any strides, dilation and groups."""
    group_count, indices = shape.channels // weights.shape[2], get_window_pixels(window, shape).T
    patches = gather_rows(pixels, indices).reshape(*indices.shape, -1, shape.channels).swapaxes(1, 2)
    results = []
    for channels, filters in zip(*(jnp.split(x, group_count, -1) for x in (patches, weights)), strict=True):
        matrix = filters.reshape(-1, filters.shape[-1])
        results.append(channels.reshape(-1, len(matrix)) @ matrix)
    return materialize(jnp.concatenate(results, axis=-1).reshape(len(indices), -1))


def _convolve_depthwise(pixels: Array, weights: Array, shape: ImageShape, window: Window) -> Array:
    """Convolve with one group for each channel, as a weighted sum of shifted images."""
    filter_count = weights.shape[-1]
    pixels = jnp.repeat(pixels, filter_count // shape.channels, axis=-1)
    shifted = [gather_rows(pixels, indices) for indices in get_window_pixels(window, shape)]
    offsets = zip(shifted, weights.reshape(-1, filter_count), strict=True)
    terms = (values * tile_channels(filters, values) for values, filters in offsets)
    return materialize(reduce(jnp.add, terms))


def _convolve_planes(images: Array, weights: Array, shape: ImageShape, window: Window) -> Array:
    """Convolve `images` `[count, size]` by im2col, with `count` as the last axis.

    Each output row is a matrix product of its own, so that threads can share the weights' gradient.
    """
    height, width, _ = window.get_output_shape(shape)
    matrix = weights.reshape(-1, weights.shape[-1])
    # `ravel` forces the copy. XLA would keep a matrix in column-major order.
    elements = materialize(images.T.ravel()).reshape(shape.size, -1)
    indices = window.get_indices(shape).reshape(height, width, shape.channels, -1).transpose(0, 3, 2, 1)
    patches = gather_rows(elements, indices).reshape(height, len(matrix), -1)
    matrices = materialize(jnp.broadcast_to(matrix, (height, *matrix.shape)))
    outputs = jnp.einsum("hkp,hkf->hpf", patches, matrices)
    return materialize(outputs.reshape(height * width, -1))
