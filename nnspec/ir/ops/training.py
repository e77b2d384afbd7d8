"""Operators that act differently in training and in inference."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from nnspec.ir.arrays import Array, Params, expand_batch_dims, get_namespace
from nnspec.ir.graph import GraphBuilder, Op
from nnspec.ir.ops.linear import Rescale
from nnspec.ir.ops.spatial import Conv2d

BATCH_NORM_EPSILON = 1e-5


class TrainingContext(NamedTuple):
    """What an operator may use in one training step."""

    key: Array
    row_mask: Array | None = None
    """`[rows]`, false for padding. Without it, batch norm uses its running averages."""


@dataclass(frozen=True)
class TrainingOp(Op):
    """`apply` is its inference mode."""

    def apply_training(self, params: Params, context: TrainingContext, x: Array) -> tuple[Array, Params]:
        """Return the result, and the batch's statistics under the names of their running averages."""
        return self.apply(params, x), {}

    @abstractmethod
    def add_inference_node(self, builder: GraphBuilder, name: str, source: str) -> str:
        """Add its inference mode, in terms of other operators, and return the result's node."""


@dataclass(frozen=True)
class Dropout(TrainingOp):
    """Inverted dropout. Operators with different `stream` numbers draw independent masks."""

    rate: float
    stream: int

    def apply(self, params: Params, *inputs: Array) -> Array:
        return inputs[0]

    def apply_training(self, params: Params, context: TrainingContext, x: Array) -> tuple[Array, Params]:
        from jax import random

        keep_mask = random.bernoulli(random.fold_in(context.key, self.stream), 1 - self.rate, x.shape)
        return get_namespace(keep_mask).where(keep_mask, x / (1 - self.rate), 0.0), {}

    def add_inference_node(self, builder: GraphBuilder, name: str, source: str) -> str:
        return source


@dataclass(frozen=True)
class BatchNorm(TrainingOp):
    """`(x - mean) / sqrt(variance + epsilon) * scale + offset`, by unit or by channel.

    The input is read as `[pixels, channels]`, with one entry in each array for each channel.
    """

    scale: str
    offset: str
    mean: str
    variance: str

    def apply(self, params: Params, *inputs: Array) -> Array:
        pixels = inputs[0].reshape(-1, len(params[self.scale]))
        scale, offset = (expand_batch_dims(array, pixels) for array in self._compute_affine(params))
        return (pixels * scale + offset).reshape(inputs[0].shape)

    def apply_training(self, params: Params, context: TrainingContext, x: Array) -> tuple[Array, Params]:
        if context.row_mask is None:
            return self.apply(params, x), {}
        row_count = get_namespace(context.row_mask).maximum(context.row_mask.sum(), 1)
        row_weights = (context.row_mask / row_count)[:, None]
        pixels = x.reshape(len(x), -1, len(params[self.scale]))
        mean = (pixels.mean(axis=1) * row_weights).sum(axis=0)
        variance = (((pixels - mean[None, None]) ** 2).mean(axis=1) * row_weights).sum(axis=0)
        statistics = {self.mean: mean, self.variance: variance}
        return self.apply(params | statistics, x), statistics

    def add_inference_node(self, builder: GraphBuilder, name: str, source: str) -> str:
        """Fold into a convolution before it, and never into one after it, whose padding it would shift."""
        scale, offset = self._compute_affine(builder.params)
        _, op, inputs, (width, _) = builder.nodes[source]
        if isinstance(op, Conv2d):
            weights = builder.params[op.weights] * scale[None, None, None]
            bias = builder.params[op.bias] * scale + offset
            return builder.add_layer(name, partial(replace, op), *inputs, weights=weights, bias=bias)
        scale, offset = (get_namespace(array).tile(array, width // len(array)) for array in (scale, offset))
        return builder.add_layer(name, Rescale, source, scale=scale, offset=offset)

    def _compute_affine(self, params: Params) -> tuple[Array, Array]:
        scale = params[self.scale] * (params[self.variance] + BATCH_NORM_EPSILON) ** -0.5
        return scale, params[self.offset] - params[self.mean] * scale
