"""Convolution and pooling. Values stay flat, and each operator reads its input as an image of its `shape`."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import reduce
from math import inf, prod
from typing import ClassVar

from nnspec.ir.arrays import Array, Params, get_namespace, is_numpy, multiply_matrix
from nnspec.ir.graph import Op, TensorType, validate_types
from nnspec.ir.ops.linear import LinearOp, Transform, keep_coefficients
from nnspec.ir.windows import ImageShape, Window

MAX_PATCH_ELEMENTS = 2**21
"""NumPy convolves the images in chunks whose patches hold about this many elements."""


@dataclass(frozen=True)
class SpatialOp(Op):
    """An operator that slides `window` over an image of `shape`."""

    shape: ImageShape
    window: Window

    def get_output_shape(self, params: Params) -> ImageShape:
        return self.window.get_output_shape(self.shape)

    def infer_type(self, params: Params, *inputs: TensorType) -> TensorType:
        validate_types(self, TensorType(self.shape.size), *inputs)
        if min(output_shape := self.get_output_shape(params)) < 1:
            raise TypeError(f"{self.window} does not fit in {self.shape}")
        return TensorType(output_shape.size)


@dataclass(frozen=True)
class LinearSpatialOp(SpatialOp, LinearOp):
    def apply_transpose(self, params: Params, cotangent: Array, *inputs: TensorType) -> tuple[Array, ...]:
        arrays = [params[name] for name in self.parameter_names]
        xp = get_namespace(cotangent, *arrays)
        cotangent = cotangent.astype(xp.result_type(cotangent, *arrays))
        if is_numpy(xp):
            images = self._transpose_images(params, cotangent.reshape(-1, *self.get_output_shape(params)))
            return (_flatten_images(images, cotangent),)
        import jax

        # Unlike `linear_transpose`, this accepts the custom gradients of training.
        primal = xp.zeros((*cotangent.shape[:-1], self.shape.size), cotangent.dtype)
        _, transpose = jax.vjp(lambda x: self.apply_linear(params, keep_coefficients, x), primal)
        return tuple(transpose(cotangent))

    @abstractmethod
    def _transpose_images(self, params: Params, images: Array) -> Array:
        """Map NumPy coefficients `[count, *output_shape]` to coefficients `[count, *shape]`."""


@dataclass(frozen=True)
class Conv2d(LinearSpatialOp):
    """Cross-correlation under zero padding.

    `weights` is `[*window.size, channels // groups, filters]` and `bias` is `[filters]`. Each of `groups`
    consecutive runs of filters reads its own run of channels.
    """

    weights: str
    bias: str
    groups: int = 1
    precision: ClassVar[str] = "highest"
    """Of its products under JAX. Only training lowers it."""

    def get_output_shape(self, params: Params) -> ImageShape:
        return self.window.get_output_shape(self.shape)._replace(channels=params[self.weights].shape[-1])

    def infer_type(self, params: Params, *inputs: TensorType) -> TensorType:
        *size, group_channels, filter_count = weights_shape = params[self.weights].shape
        matches_input = (
            tuple(size) == self.window.size and group_channels * self.groups == self.shape.channels
        )
        if not matches_input or filter_count % self.groups or params[self.bias].shape != (filter_count,):
            raise TypeError(f"{self} got weights of {weights_shape} and a bias of {params[self.bias].shape}")
        return super().infer_type(params, *inputs)

    def get_bias(self, params: Params) -> Array:
        height, width, _ = self.get_output_shape(params)
        return get_namespace(params[self.bias]).tile(params[self.bias], height * width)

    def apply(self, params: Params, *inputs: Array) -> Array:
        images = self._convolve(inputs[0].reshape(-1, *self.shape), params[self.weights])
        return _flatten_images(images + params[self.bias][None, None, None], inputs[0])

    def apply_linear(self, params: Params, transform: Transform, *inputs: Array) -> Array:
        images = self._convolve(inputs[0].reshape(-1, *self.shape), transform(params[self.weights]))
        return _flatten_images(images, inputs[0])

    def _convolve(self, images: Array, weights: Array) -> Array:
        xp = get_namespace(images, weights)
        if is_numpy(xp):
            return xp.concatenate(
                [self._multiply_patches(chunk, weights) for chunk in self._split_batch(images)]
            )
        from jax import lax

        dtype = xp.result_type(images, weights)
        images, weights = xp.asarray(images, dtype), xp.asarray(weights, dtype)
        if dtype == xp.float64:  # XLA has no fast convolution of this type on the CPU.
            return self._multiply_patches(images, weights)
        return lax.conv_general_dilated(
            images,
            weights,
            self.window.strides,
            self.window.padding,
            rhs_dilation=self.window.dilation,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=self.groups,
            precision=self.precision,
        )

    def _multiply_patches(self, images: Array, weights: Array) -> Array:
        """Convolve by one matrix product for each group (im2col)."""
        xp, results = get_namespace(images, weights), []
        groups = zip(xp.split(images, self.groups, -1), xp.split(weights, self.groups, -1), strict=True)
        for channels, filters in groups:
            patches = xp.concatenate(self.window.slice_images(channels), axis=-1)
            results.append(multiply_matrix(patches, filters.reshape(-1, filters.shape[-1])))
        return results[0] if self.groups == 1 else xp.concatenate(results, axis=-1)

    def _transpose_images(self, params: Params, images: Array) -> Array:
        xp = get_namespace(images)
        group_shape = self.shape._replace(channels=self.shape.channels // self.groups)

        def transpose_group(coefficients: Array, filters: Array) -> Array:
            patches = multiply_matrix(coefficients, filters.reshape(-1, filters.shape[-1]).T)
            return self.window.scatter_slices(xp.split(patches, prod(self.window.size), -1), group_shape)

        def transpose_chunk(chunk: Array) -> Array:
            groups = (xp.split(array, self.groups, -1) for array in (chunk, params[self.weights]))
            return xp.concatenate(list(map(transpose_group, *groups, strict=True)), axis=-1)

        return xp.concatenate(list(map(transpose_chunk, self._split_batch(images))))

    def _split_batch(self, images: Array) -> list[Array]:
        patch_size = self.window.get_output_shape(self.shape).size * prod(self.window.size)
        chunk_size = max(1, MAX_PATCH_ELEMENTS // patch_size)
        return [images[start : start + chunk_size] for start in range(0, len(images) or 1, chunk_size)]


@dataclass(frozen=True)
class AveragePool(LinearSpatialOp):
    """The mean of each window, channel by channel."""

    counts_padding: bool = False
    """Whether the divisor is the window's size. Otherwise it is the number of pixels in the window."""

    def apply_linear(self, params: Params, transform: Transform, *inputs: Array) -> Array:
        xp, images = get_namespace(*inputs), inputs[0].reshape(-1, *self.shape)
        if self.window == Window(self.shape[:2]):
            sums = images.sum(axis=(1, 2), keepdims=True)
        else:
            sums = reduce(xp.add, self.window.slice_images(images))
        coefficients = xp.asarray(self._get_reciprocal_counts(), sums.dtype)
        return _flatten_images(sums * transform(coefficients), inputs[0])

    def _transpose_images(self, params: Params, images: Array) -> Array:
        scaled = images * self._get_reciprocal_counts().astype(images.dtype)
        return self.window.scatter_slices([scaled] * prod(self.window.size), self.shape)

    def _get_reciprocal_counts(self) -> Array:
        """Return each window's float64 coefficient, `[1, output_height, output_width, 1]`."""
        import numpy as np

        slices = self.window.slice_images(np.ones((1, *self.shape[:2], 1)), fill=self.counts_padding)
        return 1 / reduce(np.add, slices)


@dataclass(frozen=True)
class MaxPool(SpatialOp):
    """The maximum of each window, channel by channel. Padding is never the maximum."""

    def apply(self, params: Params, *inputs: Array) -> Array:
        slices = self.window.slice_images(inputs[0].reshape(-1, *self.shape), fill=-inf)
        return _flatten_images(reduce(get_namespace(*inputs).maximum, slices), inputs[0])


def _flatten_images(images: Array, batch: Array) -> Array:
    """Reshape `images` `[count, height, width, channels]` to the leading axes of `batch` and one more."""
    return images.reshape(*batch.shape[:-1], prod(images.shape[1:]))
