"""Affine operators.

Intervals, CROWN, signs, derivatives and rounding errors all derive from `apply_linear` and
`apply_transpose`, so the verifier needs no rule for any one of them.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import ClassVar

from nnspec.ir.arrays import Array, Params, expand_batch_dims, get_namespace, is_numpy, multiply_matrix
from nnspec.ir.graph import Op, TensorType, validate_types

type Transform = Callable[[Array], Array]
"""An element-wise function of an operator's coefficients that maps 0 to 0, such as `abs`."""


def keep_coefficients(coefficients: Array) -> Array:
    return coefficients


class LinearOp(Op):
    """Each output is a bias plus a sum of products of one coefficient and one input element."""

    def apply(self, params: Params, *inputs: Array) -> Array:
        result, bias = self.apply_linear(params, keep_coefficients, *inputs), self.get_bias(params)
        return result if bias is None else result + expand_batch_dims(bias, result)

    def get_bias(self, params: Params) -> Array | None:
        """Return the constant term `[width]`, if there is one."""
        return None

    @abstractmethod
    def apply_linear(self, params: Params, transform: Transform, *inputs: Array) -> Array:
        """Apply the operator without its bias, with each coefficient `c` replaced by `transform(c)`."""

    def apply_signs(self, params: Params, *inputs: Array) -> Array:
        """Map masks `[2, ..., width]` of what may be positive and what may be negative, without the bias."""
        masks = [mask.astype("float32") for mask in inputs]
        same_sign = self.apply_linear(params, lambda c: (c > 0).astype("float32"), *masks)
        opposite_sign = self.apply_linear(params, lambda c: (c < 0).astype("float32"), *masks)
        return same_sign + opposite_sign[::-1] > 0

    @abstractmethod
    def apply_transpose(self, params: Params, cotangent: Array, *inputs: TensorType) -> tuple[Array, ...]:
        """Map coefficients `[..., width]` on the result to coefficients on each input."""

    def get_coefficients(self, params: Params, units: Array, *inputs: TensorType) -> tuple[Array, ...]:
        """Return the coefficients `[..., input_width]` of the result's elements at the indices `units`."""
        width = self.infer_type(params, *inputs).width
        indices = expand_batch_dims(get_namespace(units).arange(width), units[..., None])
        return self.apply_transpose(params, (units[..., None] == indices).astype(float), *inputs)


@dataclass(frozen=True)
class Dense(LinearOp):
    """`x @ weights + bias`, with weights `[inputs, units]` and bias `[units]`."""

    weights: str
    bias: str
    precision: ClassVar[str] = "highest"
    """Of its products under JAX. Only training lowers it."""

    def infer_type(self, params: Params, *inputs: TensorType) -> TensorType:
        input_size, unit_count = params[self.weights].shape
        validate_types(self, TensorType(input_size), *inputs)
        return TensorType(unit_count)

    def get_bias(self, params: Params) -> Array:
        return params[self.bias]

    def apply_linear(self, params: Params, transform: Transform, *inputs: Array) -> Array:
        return multiply_matrix(inputs[0], transform(params[self.weights]), self.precision)

    def apply_transpose(self, params: Params, cotangent: Array, *inputs: TensorType) -> tuple[Array, ...]:
        return (multiply_matrix(cotangent, params[self.weights].T),)

    def get_coefficients(self, params: Params, units: Array, *inputs: TensorType) -> tuple[Array, ...]:
        return (params[self.weights].T[units],)


@dataclass(frozen=True)
class Rescale(LinearOp):
    """`x * scale + offset`, element by element."""

    scale: str
    offset: str

    def get_bias(self, params: Params) -> Array:
        return params[self.offset]

    def apply_linear(self, params: Params, transform: Transform, *inputs: Array) -> Array:
        return inputs[0] * expand_batch_dims(transform(params[self.scale]), inputs[0])

    def apply_transpose(self, params: Params, cotangent: Array, *inputs: TensorType) -> tuple[Array, ...]:
        return (self.apply_linear(params, keep_coefficients, cotangent),)


class Add(LinearOp):
    """The element-wise sum of its inputs."""

    def apply_linear(self, params: Params, transform: Transform, *inputs: Array) -> Array:
        return _scale_by_one(sum(inputs[1:], inputs[0]), transform)

    def apply_transpose(self, params: Params, cotangent: Array, *inputs: TensorType) -> tuple[Array, ...]:
        return (cotangent,) * len(inputs)


class Concat(LinearOp):
    """Its inputs, joined along the last axis."""

    def infer_type(self, params: Params, *inputs: TensorType) -> TensorType:
        return TensorType(sum(Op.infer_type(self, params, operand).width for operand in inputs))

    def apply_linear(self, params: Params, transform: Transform, *inputs: Array) -> Array:
        return _scale_by_one(get_namespace(*inputs).concatenate(inputs, axis=-1), transform)

    def apply_transpose(self, params: Params, cotangent: Array, *inputs: TensorType) -> tuple[Array, ...]:
        edges = accumulate((input_type.width for input_type in inputs), initial=0)
        return tuple(cotangent[..., start:stop] for start, stop in pairwise(edges))


@dataclass(frozen=True)
class Slice(LinearOp):
    """The elements `start:stop` of the last axis."""

    start: int
    stop: int

    def infer_type(self, params: Params, *inputs: TensorType) -> TensorType:
        if not 0 <= self.start < self.stop <= super().infer_type(params, *inputs).width:
            raise TypeError(f"{self} lies outside an input of width {inputs[0].width}")
        return TensorType(self.stop - self.start)

    def apply_linear(self, params: Params, transform: Transform, *inputs: Array) -> Array:
        return _scale_by_one(inputs[0][..., self.start : self.stop], transform)

    def apply_transpose(self, params: Params, cotangent: Array, *inputs: TensorType) -> tuple[Array, ...]:
        padding = [(0, 0)] * (cotangent.ndim - 1) + [(self.start, inputs[0].width - self.stop)]
        return (get_namespace(cotangent).pad(cotangent, padding),)


@dataclass(frozen=True)
class Gather(LinearOp):
    """The elements at `indices` `[width]`, in any order and with repeats. An index of -1 gives 0."""

    indices: str

    def infer_type(self, params: Params, *inputs: TensorType) -> TensorType:
        super().infer_type(params, *inputs)
        return TensorType(len(params[self.indices]))

    def apply_linear(self, params: Params, transform: Transform, *inputs: Array) -> Array:
        xp = get_namespace(*inputs, params[self.indices])
        padded = xp.pad(inputs[0], [(0, 0)] * (inputs[0].ndim - 1) + [(0, 1)])  # Index -1 reads this zero.
        return _scale_by_one(padded[..., params[self.indices].astype("int32")], transform)

    def apply_transpose(self, params: Params, cotangent: Array, *inputs: TensorType) -> tuple[Array, ...]:
        indices = params[self.indices].astype("int32")
        xp = get_namespace(cotangent, indices)
        padded = xp.zeros((*cotangent.shape[:-1], inputs[0].width + 1), cotangent.dtype)
        if is_numpy(xp):
            xp.add.at(padded, (..., indices), cotangent)
        else:
            padded = padded.at[..., indices].add(cotangent)
        return (padded[..., :-1],)


def _scale_by_one(x: Array, transform: Transform) -> Array:
    """Multiply `x` by the transformed coefficient of an operator whose coefficients are all 1."""
    return x if transform is keep_coefficients else x * transform(get_namespace(x).ones((), x.dtype))
