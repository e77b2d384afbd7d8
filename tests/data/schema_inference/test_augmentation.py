"""The layers and the augmentation that `init` writes for images."""

import numpy as np
import pytest
from PIL import Image

import nnspec
from nnspec.data.schema_inference.inferred_spec import infer_spec
from nnspec.spec.shapes import NetworkShapes


def generate_table(bright_regions, side=16, class_size=30):
    """Return noisy images, each with its class's region brightened."""
    rng, images = np.random.default_rng(0), []
    for region in bright_regions * class_size:
        pixels = rng.integers(0, 150, (side, side), np.uint8)
        pixels[region] += 100
        images.append(Image.fromarray(pixels))
    return {"photo": images, "kind": ["first", "second"] * class_size}


TOP_AND_BOTTOM, LEFT_AND_RIGHT = [np.s_[:4], np.s_[-4:]], [np.s_[:, :4], np.s_[:, -4:]]


@pytest.mark.parametrize(
    ("regions", "class_size", "expected"),
    [
        (TOP_AND_BOTTOM, 30, {"shift": 2, "flip": "horizontal"}),
        (LEFT_AND_RIGHT, 30, {"shift": 2}),
        (TOP_AND_BOTTOM, 5, {"shift": 2}),
    ],
)
def test_flip_is_written_only_if_it_evidently_keeps_each_class(regions, class_size, expected):
    document = infer_spec(generate_table(regions, class_size=class_size), "kind")
    assert document["training"] == {"augmentation": expected}


@pytest.mark.parametrize(("side", "expected"), [(8, (4, 4)), (16, (4, 4)), (28, (3, 3)), (100, (4, 4))])
def test_layers_reduce_any_image_to_a_few_pixels(side, expected):
    spec = nnspec.load_spec(infer_spec(generate_table(TOP_AND_BOTTOM, side, 3), "kind"))
    *_, global_pool = NetworkShapes(spec).layers.values()
    assert global_pool.input[:2] == expected


def test_tiny_images_get_dense_layers_and_a_number_gets_no_augmentation():
    tiny = infer_spec(generate_table(TOP_AND_BOTTOM, side=6), "kind")
    assert (tiny["hidden"][1:], "training" in tiny) == ([256, 128], False)
    regression = infer_spec(generate_table(TOP_AND_BOTTOM) | {"kind": np.linspace(0, 1, 60)}, "kind")
    assert (regression["hidden"][0]["type"], "training" in regression) == ("conv2d", False)
