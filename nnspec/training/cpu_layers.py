"""The operators on images as the CPU trains them, in the pixel-major layout."""

from dataclasses import dataclass, replace
from functools import reduce
from math import inf

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnspec.ir.arrays import Array, Params
from nnspec.ir.graph import Graph, Op
from nnspec.ir.ops.linear import Add, Transform
from nnspec.ir.ops.nonlinear import Activation, LeakyRelu
from nnspec.ir.ops.spatial import AveragePool, Conv2d, MaxPool, SpatialOp
from nnspec.ir.ops.training import BatchNorm, TrainingContext, TrainingOp
from nnspec.ir.windows import ImageShape, Window
from nnspec.training.cpu_convolution import CpuConv2d
from nnspec.training.cpu_layout import (
    from_pixel_major,
    get_window_pixels,
    invert_indices,
    materialize,
    sum_pixels,
    sum_rows,
    take_rows,
    tile_channels,
    to_pixel_major,
)


@dataclass(frozen=True)
class CpuMaxPool(MaxPool):
    """`MaxPool`, whose gradient goes to the first of equal maxima."""

    def apply(self, params: Params, *inputs: Array) -> Array:
        pixels = to_pixel_major(inputs[0], self.shape.channels)
        return from_pixel_major(_compute_maxima(pixels, self.shape, self.window), inputs[0])


def _compute_maxima(pixels: Array, shape: ImageShape, window: Window) -> Array:
    """Map `[pixels, count * channels]` to each window's maximum, `[positions, count * channels]`."""
    indices = get_window_pixels(window, shape)
    offset_dtype = np.min_scalar_type(len(indices))

    def slice_offsets(pixels: Array) -> list[Array]:
        slices = window.slice_images(pixels.reshape(1, shape.height, shape.width, -1), fill=-inf)
        return [values.reshape(-1, pixels.shape[1]) for values in slices]

    @jax.custom_vjp
    def pool(pixels: Array) -> Array:
        return materialize(reduce(jnp.maximum, slice_offsets(pixels)))

    def pool_with_argmax(pixels: Array) -> tuple[Array, Array]:
        # Equality with the stored maxima could fail, if XLA recomputed `pixels` with other rounding.
        maxima, *others = slice_offsets(pixels)
        argmax = jnp.zeros_like(maxima, offset_dtype)
        for offset, values in enumerate(others, 1):
            argmax, maxima = jnp.where(values > maxima, offset, argmax), jnp.maximum(values, maxima)
        return materialize(maxima), materialize(argmax)

    def unpool(argmax: Array, cotangent: Array) -> tuple[Array]:
        cotangent, terms = materialize(cotangent), []
        for entries in invert_indices(indices.reshape(1, -1), shape.height * shape.width):
            # An entry of -1 has an offset of -1, which wraps to a value above every `argmax`.
            offsets, positions = np.divmod(entries, indices.shape[1])
            is_maximum = take_rows(argmax, positions) == offsets.astype(offset_dtype)[:, None]
            terms.append(jnp.where(is_maximum, take_rows(cotangent, positions), 0))
        return (reduce(jnp.add, terms),)

    pool.defvjp(pool_with_argmax, unpool)
    return pool(pixels)


@dataclass(frozen=True)
class CpuAveragePool(AveragePool):
    """`AveragePool` up to rounding."""

    def apply_linear(self, params: Params, transform: Transform, *inputs: Array) -> Array:
        pixels = to_pixel_major(inputs[0], self.shape.channels)
        if self.window == Window(self.shape[:2]):
            sums = pixels.sum(axis=0, keepdims=True)
        else:
            sums = materialize(sum_rows(pixels, get_window_pixels(self.window, self.shape)))
        coefficients = jnp.asarray(self._get_reciprocal_counts().reshape(-1, 1), sums.dtype)
        return from_pixel_major(sums * transform(coefficients), inputs[0])


@dataclass(frozen=True)
class CpuBatchNorm(BatchNorm):
    """`BatchNorm` up to rounding."""

    def apply_training(self, params: Params, context: TrainingContext, x: Array) -> tuple[Array, Params]:
        if context.row_mask is None:
            return super().apply_training(params, context, x)
        pixels = to_pixel_major(x, len(params[self.scale]))
        row_weights = context.row_mask.astype(pixels.dtype)[:, None]
        element_count = jnp.maximum(row_weights.sum(), 1) * len(pixels)

        def average_channels(values: Array) -> Array:
            return (sum_pixels(values).reshape(len(x), -1) * row_weights).sum(axis=0) / element_count

        # Moments about the running mean cancel little, and need one reduction across devices instead of two.
        center = lax.stop_gradient(params[self.mean])
        deviations = pixels - tile_channels(center, pixels)
        mean_deviation = average_channels(deviations)
        variance = jnp.maximum(average_channels(deviations**2) - mean_deviation**2, 0)
        mean = center + mean_deviation
        statistics = {self.mean: mean, self.variance: variance}
        scale, offset = (
            tile_channels(values, pixels) for values in self._compute_affine(params | statistics)
        )
        return from_pixel_major(pixels * scale + offset, x), statistics


@dataclass(frozen=True)
class _PixelMajorOp(Op):
    """A mixin for an element-wise operator on images, which would otherwise undo the layout."""

    channel_count: int

    def apply(self, params: Params, *inputs: Array) -> Array:
        operands = (to_pixel_major(x, self.channel_count) for x in inputs)
        return from_pixel_major(super().apply(params, *operands), inputs[0])  # type: ignore[safe-super]


@dataclass(frozen=True)
class CpuLeakyRelu(_PixelMajorOp, LeakyRelu):
    """`LeakyRelu` of an image."""


@dataclass(frozen=True)
class CpuAdd(_PixelMajorOp, Add):
    """`Add` of images."""


SPATIAL_REPLACEMENTS: dict[type, type] = {
    Conv2d: CpuConv2d,
    MaxPool: CpuMaxPool,
    AveragePool: CpuAveragePool,
}
ELEMENTWISE_REPLACEMENTS: dict[type, type] = {LeakyRelu: CpuLeakyRelu, Add: CpuAdd}


def use_cpu_layers(graph: Graph) -> Graph:
    """Return `graph` with the CPU's form of each operator on images."""
    channel_counts: dict[str, int] = {}
    nodes = []
    for node in graph.nodes:
        op = node.op
        if isinstance(op, SpatialOp):
            height, width, _ = op.window.get_output_shape(op.shape)
            channel_counts[node.name] = node.type.width // (height * width)
            op = SPATIAL_REPLACEMENTS[type(op)](**vars(op))
        elif isinstance(op, Activation | Add | TrainingOp) and node.inputs[0] in channel_counts:
            channel_counts[node.name] = channel_count = channel_counts[node.inputs[0]]
            if type(op) is BatchNorm:
                op = CpuBatchNorm(**vars(op))
            elif op_type := ELEMENTWISE_REPLACEMENTS.get(type(op)):
                op = op_type(**vars(op), channel_count=channel_count)
        nodes.append(node._replace(op=op))
    return replace(graph, nodes=tuple(nodes))
