"""Each training method of convolution, against the operator that predicts."""

import jax
import numpy as np
import pytest

from nnspec.ir.ops.spatial import Conv2d
from nnspec.ir.windows import ImageShape, Window
from nnspec.training.cpu_convolution import CpuConv2d

IRREGULAR_WINDOW = Window((3, 2), (2, 1), ((0, 2), (1, 0)), (1, 2))
# The window, the input channels, the filters and the groups.
CASES = {
    "planes": (IRREGULAR_WINDOW, 3, 5, 1),
    "patches": (IRREGULAR_WINDOW, 6, 5, 1),
    "grouped": (IRREGULAR_WINDOW, 6, 9, 3),
    "depthwise": (IRREGULAR_WINDOW, 3, 6, 3),
    "winograd_3": (Window((3, 3), padding=((1, 1), (0, 3))), 16, 17, 1),
    "winograd_4": (Window((4, 4), padding=((1, 2), (1, 2))), 17, 16, 1),
    "planes_skipping_pixels": (Window((1, 1), (3, 2)), 2, 5, 1),
    "winograd_whole_tiles": (Window((3, 3), padding=((0, 0), (1, 0))), 16, 16, 1),
    "winograd_tile_of_padding": (Window((3, 3), padding=((6, 0), (0, 7))), 16, 16, 1),
    "winograd_5": (Window((5, 5)), 16, 16, 1),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_match_without_an_xla_convolution(name):
    (window, channels, filters, groups), rng = CASES[name], np.random.default_rng(0)
    op = Conv2d(ImageShape(10, 9, channels), window, "weights", "bias", groups)
    shapes = {"weights": (*window.size, channels // groups, filters), "bias": (filters,)}
    params = {key: np.float32(rng.normal(size=shape)) for key, shape in shapes.items()}
    x = np.float32(rng.normal(size=(3, op.shape.size)))
    cotangent = np.float32(rng.normal(size=(3, op.get_output_shape(params).size)))

    fast_op = CpuConv2d(**vars(op))

    def compute_gradients(params, x):
        result, pull_back = jax.vjp(fast_op.apply, params, x)
        return result, *pull_back(cotangent), *fast_op.apply_transpose(params, cotangent)

    lowered = jax.jit(compute_gradients).lower(params, x)
    assert "stablehlo.convolution" not in lowered.as_text()
    result, gradients, input_gradient, transposed = lowered.compile()(params, x)
    np.testing.assert_allclose(result, op.apply(params, x), atol=5e-3)
    for actual in (input_gradient, transposed):
        np.testing.assert_allclose(actual, *op.apply_transpose(params, cotangent), atol=5e-3)
    # The operator is linear in its parameters, so its derivative along `params` is its own value.
    derivative = sum(np.vdot(gradients[key], array) for key, array in params.items())
    assert derivative == pytest.approx(np.vdot(cotangent, op.apply(params, x)), rel=1e-3)
