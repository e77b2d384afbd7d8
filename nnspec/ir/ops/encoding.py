"""Operators from raw columns to features.

Each feature depends on one input column, which lets the verifier minimise over them exactly.
"""

from dataclasses import dataclass
from math import nan

import numpy as np

from nnspec.ir.arrays import Array, Params, expand_batch_dims, get_namespace, is_numpy
from nnspec.ir.graph import Op, TensorType


@dataclass(frozen=True)
class EncodingOp(Op):
    """Each output element is a function of one element of the only input."""

    def infer_type(self, params: Params, *inputs: TensorType) -> TensorType:
        return TensorType(self.gather_sources(params, np.empty(inputs[0].width)).shape[-1])

    def gather_sources(self, params: Params, x: Array) -> Array:
        """Return, for each output element, the element of `x` `[..., input_width]` that it depends on."""
        return x

    def get_slopes(self, params: Params) -> Array:
        """Return each output's non-zero derivative between present values. NaN means not monotone."""
        return nan


@dataclass(frozen=True)
class ColumnOp(EncodingOp):
    """An encoding whose output `i` reads the input element `columns[i]`."""

    columns: str

    def infer_type(self, params: Params, *inputs: TensorType) -> TensorType:
        return TensorType(len(params[self.columns]))

    def gather_sources(self, params: Params, x: Array) -> Array:
        columns = params[self.columns]
        return get_namespace(x, columns).take(x, columns, axis=-1, mode="clip")


@dataclass(frozen=True)
class Impute(EncodingOp):
    """Replaces each missing value, NaN, by its column's `fill`."""

    fill: str

    def apply(self, params: Params, *inputs: Array) -> Array:
        fill = params[self.fill]
        x, xp = inputs[0].astype(fill.dtype), get_namespace(*inputs, fill)
        return xp.where(xp.isnan(x), expand_batch_dims(fill, x), x)

    def get_slopes(self, params: Params) -> Array:
        return 1.0


@dataclass(frozen=True)
class Standardize(EncodingOp):
    """`(x - shift) * gain`. Subtracting first keeps the precision of a column that is far from zero."""

    shift: str
    gain: str

    def apply(self, params: Params, *inputs: Array) -> Array:
        shift, gain = (expand_batch_dims(params[name], inputs[0]) for name in (self.shift, self.gain))
        return (inputs[0] - shift) * gain

    def get_slopes(self, params: Params) -> Array:
        return params[self.gain]


@dataclass(frozen=True)
class PiecewiseLinear(ColumnOp):
    """Piecewise-linear encoding: `clip((x - starts) * slopes, 0, 1)` rises from 0 to 1 across one bin.

    It reads unscaled numbers, since only some compilers fuse a product and a difference.
    """

    starts: str
    slopes: str

    def apply(self, params: Params, *inputs: Array) -> Array:
        x = self.gather_sources(params, *inputs)
        starts, slopes = (expand_batch_dims(params[name], x) for name in (self.starts, self.slopes))
        return get_namespace(x, starts).clip((x - starts) * slopes, 0, 1)

    def get_slopes(self, params: Params) -> Array:
        return params[self.slopes]


@dataclass(frozen=True)
class Periodic(EncodingOp):
    """A continuous one-hot encoding of the phase of `column`, in `step_count` equal steps of `period`.

    Feature k is 1 from the start of step k, and gives way linearly to the next feature over the last
    `transition_fraction` of that step. The phase is `(x + shift) % period`, with `shift` `[1]` from one to
    two periods. `fmod` is exact, so every backend computes the same phase if `period` is exact in float32.
    """

    column: int
    period: float
    step_count: int
    transition_fraction: float
    shift: str

    @property
    def step_width(self) -> float:
        return self.period / self.step_count

    @property
    def slope(self) -> float:
        return 1 / (self.transition_fraction * self.step_width)

    @property
    def radius(self) -> float:
        """The distance from a feature's center at which it reaches 0."""
        return (1 + self.transition_fraction) * self.step_width / 2

    @property
    def centers(self) -> Array:
        """The phase `[step_count]` at which each feature is centered."""
        return (np.arange(self.step_count) + (1 - self.transition_fraction) / 2) * self.step_width

    def apply(self, params: Params, *inputs: Array) -> Array:
        waves = self.compute_triangle_waves(params, *inputs)
        return get_namespace(waves).clip(waves, 0, 1)

    def compute_triangle_waves(self, params: Params, numbers: Array) -> Array:
        """Return the features before they are clipped: triangle waves that rise and fall at `slope`."""
        x, shift = numbers[..., self.column : self.column + 1], params[self.shift]
        xp = get_namespace(x, shift)
        phase = xp.fmod(xp.fmod(x, self.period) + expand_batch_dims(shift, x), self.period)
        centers = expand_batch_dims(self.centers.astype(phase.dtype), phase)
        distance_to_antipode = abs(abs(phase - centers) - self.period / 2)
        return (distance_to_antipode - (self.period / 2 - self.radius)) * self.slope

    def gather_sources(self, params: Params, x: Array) -> Array:
        return x[..., [self.column] * self.step_count]

    def list_breakpoints(self, params: Params, lower: float, upper: float) -> Array:
        """Return the inputs at which a feature changes slope, in the steps that meet `[lower, upper]`."""
        shift = float(params[self.shift][0])
        steps = np.arange((lower + shift) // self.step_width, (upper + shift) // self.step_width + 1)
        return np.unique([steps, steps + (1 - self.transition_fraction)]) * self.step_width - shift

    def bound_error(self, input_error: Array, unit_roundoff: float) -> Array:
        """Bound a feature's error. Computing the phase adds under 8 roundings of a number of `period`."""
        return (input_error + 8 * unit_roundoff * self.period) * self.slope + 4 * unit_roundoff


@dataclass(frozen=True)
class MissingIndicator(ColumnOp):
    """1 where a column's value is missing, and otherwise 0."""

    def apply(self, params: Params, *inputs: Array) -> Array:
        x = self.gather_sources(params, *inputs)
        return get_namespace(x).isnan(x).astype(np.float32)

    def get_slopes(self, params: Params) -> Array:
        return 0.0


@dataclass(frozen=True)
class OneHot(ColumnOp):
    """1 where a column's code equals `codes`, or `priors` where it is at most `unknown_codes`."""

    codes: str
    unknown_codes: str
    priors: str

    def apply(self, params: Params, *inputs: Array) -> Array:
        x = self.gather_sources(params, *inputs)
        codes, unknown_codes, priors = (
            expand_batch_dims(params[name], x) for name in (self.codes, self.unknown_codes, self.priors)
        )
        return get_namespace(x, priors).where(x <= unknown_codes, priors, (x == codes).astype(priors.dtype))


@dataclass(frozen=True)
class Embedding(EncodingOp):
    """Rows of `table` `[entries, width]`: one for each token of a text, `[tokens, width]`."""

    table: str

    def infer_type(self, params: Params, *inputs: TensorType) -> TensorType:
        return TensorType(params[self.table].shape[1])

    def apply(self, params: Params, *inputs: Array) -> Array:
        table, indices = params[self.table], self.get_indices(*inputs)
        return get_namespace(table, indices).take(table, indices, axis=0, mode="clip")

    def get_indices(self, x: Array) -> Array:
        """Return the rows of `table` that the input `x` reads."""
        return x.ids

    def gather_sources(self, params: Params, x: Array) -> Array:
        return x[..., [0] * params[self.table].shape[1]]


@dataclass(frozen=True)
class CategoryEmbedding(Embedding):
    """The row `code - first_code` of `table`, for the code in `column`."""

    column: int
    first_code: int

    def get_indices(self, x: Array) -> Array:
        return x[..., self.column] - self.first_code

    def gather_sources(self, params: Params, x: Array) -> Array:
        return super().gather_sources(params, x[..., self.column :])


@dataclass(frozen=True)
class TextPooling(Op):
    """Reduces token vectors `[tokens, width]` to `[rows, slot_count * width]`. An empty text gives zeros.

    The second input is the batch's tokens. Their `slots` say where each vector goes (-1 for padding), and
    their `weights` scale the terms of a sum.
    """

    takes_maximum: bool
    slot_count: int

    def infer_type(self, params: Params, *inputs: TensorType) -> TensorType:
        return TensorType(inputs[0].width * self.slot_count)

    def apply(self, params: Params, *inputs: Array) -> Array:
        vectors, tokens = inputs
        row_count, xp = len(tokens.lengths), get_namespace(vectors, tokens.slots)
        reduce, identity = (xp.maximum, -np.inf) if self.takes_maximum else (xp.add, 0.0)
        terms = vectors if self.takes_maximum else vectors * tokens.weights[:, None]
        # Padding goes to the extra last slot, which is dropped.
        pooled = xp.full((row_count * self.slot_count + 1, vectors.shape[1]), identity, vectors.dtype)
        if is_numpy(xp):
            reduce.at(pooled, tokens.slots, terms)
        else:
            slots = pooled.at[tokens.slots]
            pooled = slots.max(terms) if self.takes_maximum else slots.add(terms)
        return xp.where(xp.isneginf(pooled), 0.0, pooled)[:-1].reshape(row_count, -1)
