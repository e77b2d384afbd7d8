"""Activations, softmax, layer normalization, and element-wise functions of two inputs.

An activation is one row of `ACTIVATIONS`. The spec's schema, training and the verifier's relaxations all
derive from that row.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from math import pi, sqrt

from nnspec.ir.arrays import (
    Array,
    Params,
    compute_erfc,
    compute_sigmoid,
    expand_batch_dims,
    get_namespace,
    is_numpy,
    prepare_row_reduction,
)
from nnspec.ir.graph import Op, TensorType

LEAKY_RELU_SLOPE = 0.01
EXP_LIMIT = 30.0
"""The `exp` activation clips its argument to this magnitude, so that it is positive and finite in float32."""


class Activation(Op):
    """An element-wise function."""

    @property
    def is_monotone(self) -> bool:
        """Whether it never decreases."""
        return True

    @abstractmethod
    def compute_value(self, x: Array) -> Array: ...

    @abstractmethod
    def compute_derivative(self, x: Array) -> Array: ...

    def apply(self, params: Params, *inputs: Array) -> Array:
        return self.compute_value(inputs[0])


@dataclass(frozen=True)
class LeakyRelu(Activation):
    """`x` above zero and `negative_slope * x` below it. A slope of 0 is ReLU, and 1 is the identity."""

    negative_slope: float

    @property
    def is_monotone(self) -> bool:
        return self.negative_slope >= 0

    def compute_value(self, x: Array) -> Array:
        xp = get_namespace(x)
        # `maximum` is faster in NumPy, but has half a gradient at 0. ReLU's is 0 there, a leaky one's 1.
        if self.negative_slope == 0:
            return xp.maximum(x, 0) if is_numpy(xp) else xp.where(x <= 0, 0, x)
        return x if self.negative_slope == 1 else xp.where(x >= 0, x, self.negative_slope * x)

    def compute_derivative(self, x: Array) -> Array:
        return self.negative_slope + (1 - self.negative_slope) * (x > 0).astype(x.dtype)


@dataclass(frozen=True)
class Step(Activation):
    """1 from zero upwards, and `negative_value` below zero."""

    negative_value: float

    def compute_value(self, x: Array) -> Array:
        xp = get_namespace(x)
        step = xp.minimum(xp.sign(x) + 1, 1)  # NumPy's `heaviside` takes four times as long.
        return self.negative_value + (1 - self.negative_value) * step

    def compute_derivative(self, x: Array) -> Array:
        return 0 * x


@dataclass(frozen=True)
class SmoothActivation(Activation):
    """A differentiable function that alternates between convex and concave at `inflection_points`."""

    function: Callable[[Array], Array] = field(repr=False)
    derivative: Callable[[Array], Array] = field(repr=False)
    inflection_points: tuple[float, ...] = ()
    starts_convex: bool = True
    is_bounded: bool = False
    """Whether its magnitude is at most 1."""
    minimizer: float | None = None
    """The argument of its minimum, if it decreases before it increases."""

    @property
    def is_monotone(self) -> bool:
        return self.minimizer is None

    def compute_value(self, x: Array) -> Array:
        return self.function(x)

    def compute_derivative(self, x: Array) -> Array:
        return self.derivative(x)


class Softmax(Op):
    """Over the last axis."""

    def apply(self, params: Params, *inputs: Array) -> Array:
        logits = prepare_row_reduction(inputs[0])
        exponentials = get_namespace(logits).exp(logits - logits.max(axis=-1, keepdims=True))
        return exponentials / exponentials.sum(axis=-1, keepdims=True)


class Minimum(Op):
    """The element-wise minimum of two inputs."""

    def apply(self, params: Params, *inputs: Array) -> Array:
        return get_namespace(*inputs).minimum(*inputs)


class Maximum(Op):
    """The element-wise maximum of two inputs."""

    def apply(self, params: Params, *inputs: Array) -> Array:
        return get_namespace(*inputs).maximum(*inputs)


class Multiply(Op):
    """The element-wise product of two inputs."""

    def apply(self, params: Params, *inputs: Array) -> Array:
        return inputs[0] * inputs[1]


@dataclass(frozen=True)
class LayerNorm(Op):
    """`(x - mean) / sqrt(variance + epsilon) * scale + offset` in each run of `len(scale)` elements.

    A run is the whole input after a dense layer, and one pixel's channels in an image.
    """

    scale: str
    offset: str
    epsilon: float = 1e-5

    def infer_type(self, params: Params, *inputs: TensorType) -> TensorType:
        if inputs[0].width % (run_length := len(params[self.scale])):
            raise TypeError(f"{self} expects a multiple of {run_length} elements, got {inputs[0].width}")
        return super().infer_type(params, *inputs)

    def apply(self, params: Params, *inputs: Array) -> Array:
        runs = inputs[0].reshape(-1, len(params[self.scale]))
        centered = runs - runs.mean(axis=-1, keepdims=True)
        variance = (centered * centered).mean(axis=-1, keepdims=True)
        normalized = centered / get_namespace(variance).sqrt(variance + self.epsilon)
        scale, offset = (expand_batch_dims(params[name], runs) for name in (self.scale, self.offset))
        return (normalized * scale + offset).reshape(inputs[0].shape)


def _compute_elu(x: Array) -> Array:
    xp = get_namespace(x)
    return xp.where(x > 0, x, xp.expm1(xp.where(x > 0, 0, x)))


def _compute_clipped_exp(x: Array) -> Array:
    xp = get_namespace(x)
    return xp.exp(xp.clip(x, -EXP_LIMIT, EXP_LIMIT))


def _compute_normal_cdf(x: Array) -> Array:
    return compute_erfc(-x * sqrt(0.5)) / 2


ACTIVATIONS: dict[str, Activation] = {
    "linear": LeakyRelu(1.0),
    "step": Step(0.0),
    "sign": Step(-1.0),
    "sigmoid": SmoothActivation(
        compute_sigmoid,
        lambda x: compute_sigmoid(x) * compute_sigmoid(-x),
        inflection_points=(0.0,),
        is_bounded=True,
    ),
    "tanh": SmoothActivation(
        lambda x: get_namespace(x).tanh(x),
        lambda x: 1 - get_namespace(x).tanh(x) ** 2,
        inflection_points=(0.0,),
        is_bounded=True,
    ),
    "relu": LeakyRelu(0.0),
    "leaky_relu": LeakyRelu(LEAKY_RELU_SLOPE),
    "elu": SmoothActivation(_compute_elu, lambda x: get_namespace(x).exp(get_namespace(x).minimum(x, 0))),
    "gelu": SmoothActivation(
        lambda x: x * _compute_normal_cdf(x),
        lambda x: _compute_normal_cdf(x) + x * get_namespace(x).exp(-x * x / 2) / sqrt(2 * pi),
        inflection_points=(-sqrt(2), sqrt(2)),
        starts_convex=False,
        minimizer=-0.7517915246935645,
    ),
    "silu": SmoothActivation(
        lambda x: x * compute_sigmoid(x),
        lambda x: compute_sigmoid(x) * (1 + x * compute_sigmoid(-x)),
        inflection_points=(-2.3993572805154675, 2.3993572805154675),
        starts_convex=False,
        minimizer=-1.2784645427610738,
    ),
    "softplus": SmoothActivation(lambda x: get_namespace(x).logaddexp(x, 0), compute_sigmoid),
}

EXP = SmoothActivation(
    _compute_clipped_exp,
    lambda x: _compute_clipped_exp(x) * (abs(x) <= EXP_LIMIT),
    inflection_points=(EXP_LIMIT,),
)
"""The inverse of a log link. It is for outputs only: a hidden unit's error bound assumes a bounded slope."""

OUTPUT_ACTIVATIONS: dict[str, Op] = {**ACTIVATIONS, "exp": EXP, "softmax": Softmax()}
