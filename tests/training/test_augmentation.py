from itertools import product

import jax
import numpy as np
import pytest

import nnspec
from nnspec.ir.windows import ImageShape
from nnspec.training.augmentation import ImageAugmentation
from tests.compiler.convolutional import SMALL_LAYERS, build_spec, generate_rows


@pytest.mark.parametrize(("max_shift", "flipped_axes"), [(0, ()), (1, ()), (0, (1,)), (1, (0, 1))])
def test_rows_take_every_allowed_transformation_and_no_other(max_shift, flipped_axes):
    image = np.arange(40.0).reshape(4, 5, 2)
    numbers = jax.numpy.tile(np.r_[-1, image.ravel(), -2], (600, 1))
    augmentation = ImageAugmentation(1, ImageShape(4, 5, 2), max_shift, flipped_axes)
    rows = np.asarray(augmentation.apply(jax.random.key(0), numbers))
    padded, offsets = np.pad(image, [(max_shift,) * 2] * 2 + [(0, 0)], "edge"), range(2 * max_shift + 1)
    expected = {
        (-1, *np.flip(padded[top : top + 4, left : left + 5], axes).ravel(), -2)
        for top, left, axes in product(offsets, offsets, [(), (0,), (1,), (0, 1)])
        if set(axes) <= set(flipped_axes)
    }
    assert set(map(tuple, rows)) == expected


def test_convolutional_network_learns_and_augmentation_changes_its_weights():
    rows, models = generate_rows(300), []
    for augmentation in (None, {"shift": 1, "flip": "horizontal"}):
        training = {"epochs": 30, "augmentation": augmentation}
        models.append(nnspec.train(build_spec(SMALL_LAYERS, training=training), rows))
        assert models[-1].evaluate(generate_rows(100, seed=1)).outputs["y"].metrics["rmse"] < 30
    assert not np.allclose(*(model.params["hidden.0.weights"] for model in models))


@pytest.mark.parametrize("has_bias", [True, False])
def test_augmented_pixels_of_a_dense_network_are_scaled_by_channel(has_bias):
    rows = generate_rows(40)
    rows["pixels"][:, 0] /= 1000
    spec = build_spec([{"units": 4, "bias": has_bias}], training={"augmentation": {"shift": 1}})
    stats = nnspec.compile(spec, rows).fitted.inputs["pixels"]
    assert not np.ptp(np.reshape([stats.center, stats.scale], (2, -1, 2)), axis=1).any()
    assert any(stats.center) == has_bias
