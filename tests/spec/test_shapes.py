"""Shape inference of hidden layers, and its located errors."""

import re
from itertools import product

import pytest

from nnspec.errors import NnspecError
from nnspec.ir.windows import ImageShape
from nnspec.spec.loading import load_spec
from nnspec.spec.schema.spatial_layers import build_window
from nnspec.spec.shapes import get_projection_window
from tests.compiler.convolutional import build_spec

CONV = {"type": "conv2d", "filters": 4}
IMAGE = {"type": "image", "size": [512, 512]}
ERRORS = {
    "hidden[1]: this layer reads an image": build_spec([8, CONV]),
    "hidden[0]: this layer reads an image": build_spec(
        ["max_pool"], inputs={"x": {"type": "vector", "size": 9}}
    ),
    "hidden[2]: its window of 2x2 does not fit in its input of 1x1x2": build_spec(["max_pool"] * 3),
    "hidden[0].layers[0].groups: 4 must divide": build_spec(
        [{"type": "residual", "layers": [CONV | {"groups": 4}]}]
    ),
    "Did you mean 'filters'?": build_spec(
        [{"type": "residual", "layers": [{"type": "conv2d", "filter": 4}]}]
    ),
    "hidden[0]: its layers enlarge the image": build_spec(
        [{"type": "residual", "layers": [CONV | {"padding": 2}]}]
    ),
    "hidden[0].padding: a padding of 2": build_spec([{"type": "avg_pool", "padding": 2}]),
    "hidden[0].kernel_size: should be an integer": build_spec([CONV | {"kernel_size": [3, 0]}]),
    "inputs.x.shape: an image of [3, 3] has 9 elements": build_spec(
        [], inputs={"x": {"type": "vector", "size": 8, "shape": [3, 3]}}
    ),
    "inputs.b: images are stacked as channels": build_spec([CONV], inputs={"a": IMAGE, "b": "image"}),
    "hidden: the feature maps of a batch of 32 rows": build_spec(
        [CONV | {"filters": 200}, "global_avg_pool"], inputs={"a": IMAGE}
    ),
    "hidden[1].bias: a network with spatial": build_spec([CONV, {"units": 1, "bias": [1]}]),
    "hidden[1].activation: gradient descent cannot train through step": build_spec(
        [CONV, {"type": "activation", "activation": "step"}], training={}
    ),
    "training.augmentation: no input is an image": build_spec(
        [], inputs={"x": "number"}, training={"augmentation": {"shift": 1}}
    ),
}


@pytest.mark.parametrize("expected", ERRORS)
def test_error_names_the_layer_and_the_cause(expected):
    with pytest.raises(NnspecError, match=re.escape(expected)):
        load_spec(ERRORS[expected])


def test_same_padding_divides_each_side_by_the_stride():
    for side, size, stride, dilation in product(range(1, 9), range(1, 5), range(1, 4), (1, 2)):
        shape = ImageShape(side, side + 1, 1)
        actual = build_window(shape, size, stride, "same", dilation).get_output_shape(shape)
        assert actual[:2] == (len(range(0, side, stride)), len(range(0, side + 1, stride)))


def test_projection_reaches_every_smaller_shape():
    source = ImageShape(28, 9, 1)
    for height, width in product(range(1, 29), range(1, 10)):
        target = ImageShape(height, width, 1)
        assert get_projection_window(source, target).get_output_shape(source) == target
