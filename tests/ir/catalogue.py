"""Every operator, with example operands and an oracle in plain NumPy that shares no code with the product."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from nnspec.ir.graph import Op
from nnspec.ir.ops import encoding, ensemble, linear, nonlinear, sparse, spatial, training
from nnspec.ir.windows import ImageShape, Window

ROW_COUNT, WIDTH = 64, 4

ACTIVATION_ORACLES = {
    "linear": lambda x: x,
    "step": lambda x: np.where(x >= 0, 1.0, 0.0),
    "sign": lambda x: np.where(x >= 0, 1.0, -1.0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "relu": lambda x: np.where(x > 0, x, 0),
    "leaky_relu": lambda x: np.where(x > 0, x, x / 100),
    "elu": lambda x: np.where(x > 0, x, np.exp(x) - 1),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "softplus": lambda x: np.log(1 + np.exp(x)),
    "exp": np.exp,
    "softmax": lambda x: np.exp(x) / np.exp(x).sum(axis=-1, keepdims=True),
}


class Tokens(NamedTuple):
    ids: np.ndarray
    slots: np.ndarray
    weights: np.ndarray
    lengths: np.ndarray


class Case(NamedTuple):
    op: Op
    inputs: tuple
    oracle: Callable
    """From the inputs, in float64, to the expected result."""


rng = np.random.default_rng(0)
x, y, z = np.float32(rng.normal(0, 2, (3, ROW_COUNT, WIDTH)))
x[0], y[0] = 0, 0
x_with_missing = np.where(rng.random(x.shape) < 0.3, np.float32("nan"), x)
codes = rng.integers(-2, 3, (ROW_COUNT, 2), dtype=np.int32)
# Three rows, of which the second is empty, and then one token of padding.
tokens = Tokens(
    np.int32([4, 1, 1, 0]), np.int32([0, 0, 2, -1]), np.float32([0.5, 2, 1, 0]), np.int32([2, 0, 1])
)

SHAPE = ImageShape(5, 4, 2)
images = np.float32(np.random.default_rng(1).normal(0, 2, (ROW_COUNT, SHAPE.size)))
WINDOWS = {
    "tiled": Window((2, 2), (2, 2)),
    "same": Window((3, 3), padding=((1, 1), (1, 1))),
    "strided": Window((3, 2), (2, 3), ((0, 2), (1, 0))),
    "dilated": Window((2, 2), (1, 2), ((1, 0), (0, 1)), (3, 2)),
    "global": Window((5, 4)),
}

PARAMS = {
    "phase_shift": np.float32([2.25]),
    "weights": np.float32(rng.normal(size=(WIDTH, 3))),
    "bias": np.float32([0.5, -1, 0]),
    "scale": np.float32([2, -0.3, 0, 1.7]),
    "offset": np.float32([0.1, 0, -4, 1]),
    "mean": np.float32([1, -2, 0, 0.5]),
    "variance": np.float32([0.5, 2, 1e-3, 1]),
    "table": np.float32(rng.normal(size=(5, 3))),
    "columns": np.int32([1, 1, 0]),
    "starts": np.float32([-1, 1, 0]),
    "slopes": np.float32([0.5, 2, 1]),
    "codes": np.int32([0, 2, -1]),
    "unknown_codes": np.int32([-1, -1, -2]),
    "priors": np.float32([0.25, 0.5, 0.1]),
    "sparse_rows": np.int32([3, 0, 2]),
    "indices": np.int32([2, -1, 0, 2, 3]),
    **{f"{name}_filters": np.float32(rng.normal(0, 0.4, (*w.size, 2, 3))) for name, w in WINDOWS.items()},
    "grouped_filters": np.float32(rng.normal(size=(3, 2, 1, 4))),
    "member_weights": np.float32([[[1, -2], [0.5, 3]], [[-1, 0], [4, 2]]]),
}
arrays = SimpleNamespace(**PARAMS)


def encode_phase(x):
    phase, knots = x[:, 1] + arrays.phase_shift[0], np.array([-0.125, 0, 0.375, 0.5])
    return np.column_stack([np.interp(phase - k / 2, knots, [0, 1, 1, 0], period=1.5) for k in range(3)])


def encode_bins(x):
    edges = [(1, -1, 1), (1, 1, 1.5), (0, 0, 1)]
    return np.column_stack([np.interp(x[:, column], [start, stop], [0, 1]) for column, start, stop in edges])


def encode_one_hot(codes):
    return np.array(
        [
            [
                0.25 if second < 0 else second == 0,
                0.5 if second < 0 else second == 2,
                0.1 if first == -2 else first == -1,
            ]
            for first, second in codes
        ]
    )


def slide_window(window, reduce_pixels):
    """Return an oracle that calls `reduce_pixels({(row, column) in the window: [rows, channels]})`."""

    def list_positions(axis):
        before, after = window.padding[axis]
        offsets = np.arange(window.size[axis]) * window.dilation[axis]
        starts = range(-before, SHAPE[axis] + after - offsets[-1], window.strides[axis])
        return [{k: i for k, i in enumerate(start + offsets) if 0 <= i < SHAPE[axis]} for start in starts]

    def apply_oracle(x):
        x = x.reshape(-1, *SHAPE)
        windows = [
            {(row, column): x[:, i, j] for row, i in rows.items() for column, j in columns.items()}
            for rows in list_positions(0)
            for columns in list_positions(1)
        ]
        return np.hstack([reduce_pixels(pixels) for pixels in windows])

    return apply_oracle


def build_spatial_cases(name, window):
    def convolve(pixels):
        return sum(pixel @ PARAMS[f"{name}_filters"][key] for key, pixel in pixels.items()) + arrays.bias

    operators = {
        "conv2d": (spatial.Conv2d(SHAPE, window, f"{name}_filters", "bias"), convolve),
        "max_pool": (spatial.MaxPool(SHAPE, window), lambda pixels: np.max([*pixels.values()], axis=0)),
        "avg_pool": (spatial.AveragePool(SHAPE, window), lambda pixels: np.mean([*pixels.values()], axis=0)),
    }
    return {
        f"{kind}_{name}": Case(op, (images,), slide_window(window, reduce_pixels))
        for kind, (op, reduce_pixels) in operators.items()
        if (kind, name) not in {("conv2d", "tiled"), ("max_pool", "same"), ("avg_pool", "same")}
    }


def convolve_groups(pixels):
    products = (pixel[:, [0, 0, 1, 1]] * arrays.grouped_filters[key] for key, pixel in pixels.items())
    return sum(products) + arrays.offset


def normalize_runs(x):
    runs = np.split(x, x.shape[1] // WIDTH, axis=1)
    scores = [(run.T - run.mean(axis=1)) / np.sqrt(run.var(axis=1) + 1e-3) for run in runs]
    return np.hstack([score.T * arrays.scale + arrays.offset for score in scores])


CASES = {
    **{
        name: Case(op, (x,), ACTIVATION_ORACLES[name])
        for name, op in nonlinear.OUTPUT_ACTIVATIONS.items()
        if name in ACTIVATION_ORACLES
    },
    "minimum": Case(nonlinear.Minimum(), (x, y), lambda x, y: np.where(x < y, x, y)),
    "maximum": Case(nonlinear.Maximum(), (x, y), lambda x, y: np.where(x > y, x, y)),
    "multiply": Case(nonlinear.Multiply(), (x, y), lambda x, y: x * y),
    "layer_norm": Case(nonlinear.LayerNorm("scale", "offset", 1e-3), (x,), normalize_runs),
    "layer_norm_runs": Case(nonlinear.LayerNorm("scale", "offset", 1e-3), (images[:, :8],), normalize_runs),
    **{key: case for item in WINDOWS.items() for key, case in build_spatial_cases(*item).items()},
    "conv2d_grouped": Case(
        spatial.Conv2d(SHAPE, WINDOWS["strided"], "grouped_filters", "offset", groups=2),
        (images,),
        slide_window(WINDOWS["strided"], convolve_groups),
    ),
    "avg_pool_counting_padding": Case(
        spatial.AveragePool(SHAPE, WINDOWS["same"], counts_padding=True),
        (images,),
        slide_window(WINDOWS["same"], lambda pixels: sum(pixels.values()) / 9),
    ),
    "gather": Case(linear.Gather("indices"), (x,), lambda x: x[:, [2, 0, 0, 2, 3]] * [1, 0, 1, 1, 1]),
    "dense": Case(
        linear.Dense("weights", "bias"),
        (x,),
        lambda x: np.einsum("ri,iu->ru", x, arrays.weights) + arrays.bias,
    ),
    "sparse_dense": Case(
        sparse.SparseDense(WIDTH, "sparse_rows", "columns", "slopes", "bias"),
        (x,),
        lambda x: x @ np.array([[0, 2, 0], [0, 0, 0], [1, 0, 0], [0, 0.5, 0]]) + arrays.bias,
    ),
    "rescale": Case(linear.Rescale("scale", "offset"), (x,), lambda x: x * arrays.scale + arrays.offset),
    "add": Case(linear.Add(), (x, y, z), lambda x, y, z: x + y + z),
    "concat": Case(linear.Concat(), (x, y[:, :1], z), lambda *operands: np.hstack(operands)),
    "slice": Case(linear.Slice(1, 3), (x,), lambda x: x[:, [1, 2]]),
    "impute": Case(encoding.Impute("mean"), (x_with_missing,), lambda x: np.where(x == x, x, arrays.mean)),
    "standardize": Case(
        encoding.Standardize("mean", "scale"), (x,), lambda x: (x - arrays.mean) * arrays.scale
    ),
    "piecewise_linear": Case(encoding.PiecewiseLinear("columns", "starts", "slopes"), (x,), encode_bins),
    "periodic": Case(encoding.Periodic(1, 1.5, 3, 0.25, "phase_shift"), (x,), encode_phase),
    "missing_indicator": Case(
        encoding.MissingIndicator("columns"), (x_with_missing,), lambda x: 1.0 * (x != x)[:, [1, 1, 0]]
    ),
    "one_hot": Case(encoding.OneHot("columns", "codes", "unknown_codes", "priors"), (codes,), encode_one_hot),
    "category_embedding": Case(
        encoding.CategoryEmbedding("table", 1, -2), (codes,), lambda codes: arrays.table[codes[:, 1] + 2]
    ),
    "token_embedding": Case(encoding.Embedding("table"), (tokens,), lambda _: arrays.table[[4, 1, 1, 0]]),
    "sum_pooling": Case(
        encoding.TextPooling(False, 1),
        (x[1:5], tokens),
        lambda v, _: np.array([v[0] / 2 + 2 * v[1], 0 * v[0], v[2]]),
    ),
    "max_pooling": Case(
        encoding.TextPooling(True, 1), (x[1:5], tokens), lambda v, _: np.array([v[:2].max(0), 0 * v[0], v[2]])
    ),
    "grouped_dense": Case(
        ensemble.GroupedDense("member_weights", "offset"),
        (x,),
        lambda x: (
            np.hstack([x[:, :2] @ arrays.member_weights[0], x[:, 2:] @ arrays.member_weights[1]])
            + arrays.offset
        ),
    ),
    "averaged_dense": Case(
        ensemble.AveragedDense(2, "weights", "bias"),
        (x,),
        lambda x: (x[:, :2] @ arrays.weights[:2] + x[:, 2:] @ arrays.weights[2:]) / 2 + arrays.bias,
    ),
    "dropout": Case(training.Dropout(0.5, 0), (x,), lambda x: x),
    "batch_norm": Case(
        training.BatchNorm("scale", "offset", "mean", "variance"),
        (x,),
        lambda x: (x - arrays.mean) / np.sqrt(arrays.variance + 1e-5) * arrays.scale + arrays.offset,
    ),
}
