"""Random shifts and flips of the images in a training batch."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from nnspec.data.preprocessing_state import PreprocessingState
from nnspec.ir.windows import ImageShape
from nnspec.spec.schema.spec import Spec
from nnspec.spec.shapes import get_image_shapes


class ImageAugmentation(NamedTuple):
    """The augmentation of one input, which is an image of `shape` from the numeric column `start` on."""

    start: int
    shape: ImageShape
    max_shift: int
    flipped_axes: tuple[int, ...]
    """0 is the vertical axis, and 1 the horizontal one."""

    def apply(self, key: Array, numbers: Array) -> Array:
        """Transform each row of `numbers` `[rows, columns]` anew. A shift repeats the edge pixels."""
        row_count, columns = len(numbers), slice(self.start, self.start + self.shape.size)
        shift_key, flip_key = jax.random.split(key)
        shifts = jax.random.randint(shift_key, (2, row_count, 1), -self.max_shift, self.max_shift + 1)
        is_flipped = jax.random.bernoulli(flip_key, shape=(2, row_count, 1))
        indices = []
        for axis, size in enumerate(self.shape[:2]):
            shifted = jnp.clip(jnp.arange(size)[None] + shifts[axis], 0, size - 1)
            indices.append(
                jnp.where(is_flipped[axis], size - 1 - shifted, shifted)
                if axis in self.flipped_axes
                else shifted
            )
        images = numbers[:, columns].reshape(row_count, *self.shape)
        transformed = jax.vmap(lambda image, ys, xs: image[ys][:, xs])(images, *indices)
        return numbers.at[:, columns].set(transformed.reshape(row_count, -1))


def build_augmentations(spec: Spec, fitted: PreprocessingState) -> tuple[ImageAugmentation, ...]:
    """Return `training.augmentation` for each input that is an image."""
    if (augmentation := spec.training.augmentation) is None:
        return ()
    axes = {None: (), "vertical": (0,), "horizontal": (1,), "both": (0, 1)}[augmentation.flip]
    return tuple(
        ImageAugmentation(fitted.column_slices[name].start, shape, augmentation.shift, axes)
        for name, shape in get_image_shapes(spec).items()
    )


def augment_images(augmentations: tuple[ImageAugmentation, ...], key: Array, numbers: Array) -> Array:
    """Apply each input's augmentation. Images of one row move together, so that they stay aligned."""
    for augmentation in augmentations:
        numbers = augmentation.apply(key, numbers)
    return numbers
