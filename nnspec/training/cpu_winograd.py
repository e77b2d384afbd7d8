"""Convolution by Winograd's minimal filtering, with a quarter of the products or fewer.

Each output tile is `A (G w G' * B d B') A'` for the input tile `d`, where the element-wise product, summed
over channels, is one matrix product for each element of a tile. Along one axis of an image, padding, tiling
and the transform are together one banded matrix, so each transform is two passes over its operand.
"""

from functools import reduce
from math import ceil

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import polynomial
from numpy.typing import NDArray

from nnspec.ir.arrays import Array
from nnspec.ir.windows import ImageShape, Window
from nnspec.training.cpu_layout import materialize, take_rows

MIN_CHANNELS = 16
"""With fewer channels or filters, the transforms cost more than the products that they save."""
TILE_SIDE = 4
INTERPOLATION_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)
"""With infinity, the points that keep the transforms well conditioned (Lavin and Gray, 2016)."""
WINDOW_SIZES = ((3, 3), (4, 4), (5, 5))

type Matrix = NDArray[np.float32]


def suits_winograd(weights: Array, shape: ImageShape, window: Window) -> bool:
    """Return whether `convolve_winograd` applies to an ungrouped convolution, and is faster than im2col."""
    return (
        window.size in WINDOW_SIZES
        and window.strides == window.dilation == (1, 1)
        and min(window.get_output_shape(shape)[:2]) >= TILE_SIDE
        and min(weights.shape[2:]) >= MIN_CHANNELS
    )


def convolve_winograd(pixels: Array, weights: Array, shape: ImageShape, window: Window) -> Array:
    """Map `pixels` `[pixels, count * channels]` to `[positions, count * filters]`."""
    height, width, channel_count = shape
    output_height, output_width, _ = window.get_output_shape(shape)
    (top, _), (left, _) = window.padding
    input_matrix, filter_matrix, output_matrix = _build_transforms(window.size[0])
    row_count, column_count = ceil(output_height / TILE_SIDE), ceil(output_width / TILE_SIDE)
    side = len(input_matrix)

    tiles = _transform_to_tiles(
        _build_band(input_matrix, row_count, height, top),
        _build_band(input_matrix, column_count, width, left),
        pixels,
    )
    filters = _transform_to_tiles(filter_matrix[None], filter_matrix[None], jnp.asarray(weights))
    products = tiles.reshape(side * side, -1, channel_count) @ filters.reshape(side * side, channel_count, -1)
    return _transform_from_tiles(
        _build_band(output_matrix, row_count, output_height),
        _build_band(output_matrix, column_count, output_width),
        products,
    )


def _transform_to_tiles(vertical: Matrix, horizontal: Matrix, pixels: Array) -> Array:
    """Map `pixels` to `[side * side * tiles, -1]`, by a band `[tile_count, side, length]` for each axis."""
    (row_count, side, height), (column_count, _, width) = vertical.shape, horizontal.shape
    rows = _multiply_sparse(vertical.reshape(-1, height), pixels.reshape(1, height, -1))
    rows = _store_rows(rows.reshape(row_count * side, width, -1))
    tiles = _multiply_sparse(horizontal.reshape(-1, width), rows)
    return _store_rows(tiles.reshape(row_count, side, column_count, side, -1).transpose(1, 3, 0, 2, 4))


def _transform_from_tiles(vertical: Matrix, horizontal: Matrix, tiles: Array) -> Array:
    """Apply the transpose of `_transform_to_tiles`, and return `[pixels, -1]`."""
    (row_count, side, height), (column_count, _, width) = vertical.shape, horizontal.shape
    tiles = _store_rows(tiles.reshape(side, side, row_count, column_count, -1))
    tiles = tiles.transpose(2, 0, 3, 1, 4).reshape(row_count * side, column_count * side, -1)
    rows = _store_rows(_multiply_sparse(horizontal.reshape(-1, width).T, tiles))
    pixels = _multiply_sparse(vertical.reshape(-1, height).T, rows.reshape(1, row_count * side, -1))
    return materialize(pixels.reshape(height * width, -1))


def _store_rows(x: Array) -> Array:
    """Materialize `x` as a matrix with its last axis. In other shapes, XLA's loops are up to 3x slower."""
    return materialize(x.reshape(-1, x.shape[-1])).reshape(x.shape)


def _multiply_sparse(matrix: Matrix, x: Array) -> Array:
    """Return `matrix @ x` for `x` `[count, columns, -1]`, as a weighted sum of gathers (ELLPACK format)."""
    term_count = np.count_nonzero(matrix, axis=1).max(initial=1)
    columns = np.argsort(matrix == 0, axis=1, stable=True)[:, :term_count].astype(np.int32)
    coefficients = np.take_along_axis(matrix, columns, axis=1)
    # A row with fewer nonzeros than `term_count` rereads its first column, which is already in the cache.
    columns = np.where(coefficients == 0, columns[:, :1], columns)

    @jax.custom_vjp
    def compute_product(x: Array) -> Array:
        terms = zip(columns.T, coefficients.T, strict=True)
        return reduce(jnp.add, (take_rows(x, indices) * factors[None, :, None] for indices, factors in terms))

    compute_product.defvjp(
        lambda x: (compute_product(x), None), lambda _, cotangent: (_multiply_sparse(matrix.T, cotangent),)
    )
    return compute_product(x)


def _build_band(matrix: Matrix, tile_count: int, length: int, padding: int = 0) -> Matrix:
    """Return `[tile_count, side, length]`, which applies `matrix` `[side, span]` to each tile of an axis.

    The first tile starts `padding` elements before the axis, and elements outside the axis are zero.
    """
    positions = np.arange(tile_count)[:, None] * TILE_SIDE + np.arange(matrix.shape[1]) - padding
    band: Matrix = matrix @ (positions[:, :, None] == np.arange(length))
    return band


def _build_transforms(kernel_side: int) -> tuple[Matrix, ...]:
    """Return `B`, `G` and `A'`, by Toom-Cook interpolation. Each has one row for each element of a tile."""
    side = TILE_SIDE + kernel_side - 1
    points = np.array(INTERPOLATION_POINTS[: side - 1], float)

    def evaluate_powers(count: int) -> NDArray[np.float64]:
        """Return each point's powers `[side, count]`. At infinity, a polynomial is its last coefficient."""
        return np.vstack([polynomial.polyvander(points, count - 1), np.eye(count)[-1]])

    interpolation = np.linalg.inv(evaluate_powers(side)).round(12)  # Rounding restores the exact zeros.
    matrices = interpolation.T, evaluate_powers(kernel_side), evaluate_powers(TILE_SIDE)
    return tuple(matrix.astype(np.float32) for matrix in matrices)
