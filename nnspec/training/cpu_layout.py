"""The pixel-major layout `[pixels, count * channels]`, in which the CPU trains on images.

XLA's CPU backend does not vectorize loops that pad, concatenate or scatter. In this layout, padding, windows
and their gradients are all gathers of long contiguous rows. XLA cancels the transposes between two operators.
"""

from functools import partial, reduce
from math import gcd, prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from nnspec.ir.arrays import Array
from nnspec.ir.windows import ImageShape, Window

MAX_SUMMED_SLICES = 4
"""`sum_pixels` stores the sum of this many slices, if they divide the pixels evenly."""

type Indices = NDArray[np.int32]
"""Constant row indices. -1 is padding."""


def to_pixel_major(x: Array, channel_count: int) -> Array:
    """Convert flat images `[..., size]` to `[pixels, count * channels]`."""
    pixel_count = x.shape[-1] // channel_count
    return jnp.reshape(x, (-1, pixel_count, channel_count)).swapaxes(0, 1).reshape(pixel_count, -1)


def from_pixel_major(pixels: Array, batch: Array) -> Array:
    """Convert `[pixels, count * channels]` to flat images with the leading axes of `batch`."""
    batch_shape = batch.shape[:-1]
    return pixels.reshape(len(pixels), prod(batch_shape), -1).swapaxes(0, 1).reshape(*batch_shape, -1)


def tile_channels(values: Array, pixels: Array) -> Array:
    """Repeat `values` `[channels]` to the shape of `pixels`. The gradient is summed as by `sum_pixels`."""
    return _repeat_row(jnp.tile(values, pixels.shape[1] // len(values)), len(pixels))


def sum_pixels(pixels: Array) -> Array:
    """Return `pixels.sum(axis=0)`.

    XLA stores the whole operand of a reduction, but fuses the computation of `pixels` into a sum of slices.
    """
    return _sum_slices(pixels, len(pixels))


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _repeat_row(row: Array, row_count: int) -> Array:
    return jnp.broadcast_to(materialize(row), (row_count, len(row)))


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _sum_slices(rows: Array, row_count: int) -> Array:
    slices = jnp.split(rows, gcd(row_count, MAX_SUMMED_SLICES))
    return materialize(materialize(reduce(jnp.add, slices)).sum(axis=0))


# Each is the other's transpose.
_repeat_row.defvjp(lambda *args: (_repeat_row(*args), None), lambda count, _, x: (_sum_slices(x, count),))
_sum_slices.defvjp(lambda *args: (_sum_slices(*args), None), lambda count, _, x: (_repeat_row(x, count),))


def materialize(x: Array) -> Array:
    """Return `x`. XLA stores it and its gradient, instead of recomputing them in each consumer."""
    return lax.optimization_barrier(x)


def get_window_pixels(window: Window, shape: ImageShape) -> Indices:
    """Return the pixel that each offset in `window` reads at each position, `[offsets, positions]`."""
    indices: Indices = window.get_indices(shape._replace(channels=1))
    return indices.T


def take_rows(rows: Array, indices: Indices) -> Array:
    """Return `rows[..., indices, :]` for a vector of `indices`, with zeros for -1. Its gradient is slow."""
    taken = rows.at[..., np.maximum(indices, 0), :].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return taken if (indices >= 0).all() else taken * (indices >= 0).astype(rows.dtype)[:, None]


def gather_rows(rows: Array, indices: Indices) -> Array:
    """Return `rows[indices]`, with zeros where an index is -1. Its gradient is a sum of gathers."""
    return sum_rows(rows, indices.reshape(1, -1)).reshape(*indices.shape, -1)


def sum_rows(rows: Array, indices: Indices) -> Array:
    """Return `rows[indices].sum(axis=0)` for `indices` `[terms, results]`, where -1 adds nothing."""
    row_count = len(rows)

    @jax.custom_vjp
    def compute_sums(rows: Array) -> Array:
        return reduce(jnp.add, (take_rows(rows, term_indices) for term_indices in indices))

    compute_sums.defvjp(
        lambda rows: (compute_sums(rows), None),
        lambda _, cotangent: (sum_rows(cotangent, invert_indices(indices, row_count)),),
    )
    return compute_sums(rows)


def invert_indices(indices: Indices, row_count: int) -> Indices:
    """Return the columns of `indices` that hold each row's index, `[max_occurrences, row_count]`."""
    term_indices, columns = np.nonzero(indices >= 0)
    row_indices = indices[term_indices, columns]
    order = np.argsort(row_indices, kind="stable")
    row_indices, columns = row_indices[order], columns[order]
    occurrences = np.arange(len(row_indices)) - np.searchsorted(row_indices, row_indices)
    inverse = np.full((occurrences.max(initial=0) + 1, row_count), -1, np.int32)
    inverse[occurrences, row_indices] = columns
    return inverse
