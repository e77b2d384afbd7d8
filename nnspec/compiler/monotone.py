"""Networks that are monotone in some inputs, or that ignore them, by construction.

Every feature and unit has a polarity for each constrained input: it increases with that input, decreases
with it, is independent of it, or is free. A weight takes a sign that preserves its unit's polarities, and is
0 if neither does. An increasing ReLU is convex, and a decreasing one with a negative weight is concave, so
the network can fit any monotone shape.

Polarities are Boolean arrays `[2, inputs, width]`: whether each element may increase, and may decrease.
"""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from nnspec.compiler.features import CENTERING, FEATURES
from nnspec.compiler.heads import Head
from nnspec.compiler.layers import get_layer_node
from nnspec.compiler.lowering import SpecLowering
from nnspec.data.constraint_state import LogitDirection
from nnspec.ir.arrays import Array
from nnspec.ir.graph import Node
from nnspec.ir.lazy_jax import jnp
from nnspec.ir.ops.ensemble import AveragedDense, GroupedDense
from nnspec.ir.ops.linear import Dense, LinearOp
from nnspec.ir.ops.nonlinear import Activation
from nnspec.ir.ops.training import BatchNorm, Dropout
from nnspec.spec.schema.spec import Spec
from nnspec.verification.errors import UnsupportedClaimError

SIGNS = {"increasing": 1, "decreasing": -1}
ANY_SIGN = 2


class WeightSigns(NamedTuple):
    """The constraint on one parameter."""

    signs: Array
    """1, -1, 0 or `ANY_SIGN` for each weight."""
    ordered_rows: tuple[Array, ...] = ()
    """The rows of each ordered category. After the first, a row's signs apply to its step from the last."""


type Polarities = dict[str, WeightSigns]


class _Change(NamedTuple):
    """An increase of an input or of one element of it or, with `is_ignored`, any change."""

    input: str
    element: int | None
    is_ignored: bool


def list_declared_directions(spec: Spec, heads: Mapping[str, Head]) -> list[LogitDirection]:
    """Return the directions that the inputs' `monotone` keys declare."""
    return [
        LogitDirection(column=column, input=name, sign=SIGNS[direction])
        for name, directions in spec.monotone.items()
        for output, direction in directions.items()
        for column in range(heads[output].start, heads[output].stop)
    ]


def build_polarities(lowering: SpecLowering, directions: list[LogitDirection]) -> Polarities:
    """Return constraints that give the raw logits `directions`, or raise `UnsupportedClaimError`."""
    return _PolarityAssigner(lowering, directions).assign_signs() if directions else {}


def apply_polarities(weights: Array, constraint: WeightSigns) -> Array:
    """Give `weights` the signs of `constraint`. This is idempotent, up to rounding in ordered rows."""
    weights = jnp.asarray(weights)
    for rows in constraint.ordered_rows:
        weights = weights.at[rows[1:]].set(jnp.diff(weights[rows], axis=0))
    weights = jnp.where(constraint.signs == ANY_SIGN, weights, jnp.abs(weights) * constraint.signs)
    for rows in constraint.ordered_rows:  # Unlike a parallel prefix sum, a sequential one stays monotone.
        weights = weights.at[rows].set(jnp.stack(list(accumulate(weights[rows]))))
    return weights


class _PolarityAssigner:
    """Propagates polarities from the features, and chooses those of each dense layer's units."""

    def __init__(self, lowering: SpecLowering, directions: list[LogitDirection]) -> None:
        self._lowering, self._constraints = lowering, dict[str, WeightSigns]()
        self._graph = lowering.graph.extract_subgraph(lowering.raw_logits)
        keys = [_Change(direction.input, direction.element, not direction.sign) for direction in directions]
        self._changes = list(dict.fromkeys(keys))
        self._is_monotone = np.array([not change.is_ignored for change in self._changes])
        self._required = np.ones((2, len(self._changes), self._graph.output.type.width), bool)
        for key, direction in zip(keys, directions, strict=True):
            is_allowed = [direction.sign > 0, direction.sign < 0]
            self._required[:, self._changes.index(key), direction.column] &= is_allowed
        self._unit_types = np.stack(list(self._list_unit_types(directions)), axis=-1)
        self._ordered_rows: dict[int, Array] = {}
        """By index of a change."""

    def assign_signs(self) -> Polarities:
        features = np.zeros((2, len(self._changes), len(self._lowering.features)), bool)
        for index, change in enumerate(self._changes):
            rows = self._find_features(change)
            if not change.is_ignored and self._lowering.features[rows[0]].kind == "class":
                self._ordered_rows[index], rows = rows, rows[1:]
            features[: 1 + change.is_ignored, index, rows] = True
            features[1, index, rows] |= [self._lowering.features[row].kind == "cycle" for row in rows]
        polarities = self._graph.interpret(self._propagate_polarities, {FEATURES: features})
        if (polarities[self._graph.output.name] & ~self._required).any():
            raise UnsupportedClaimError("an output is not a learned dense layer")
        return self._constraints

    def _list_unit_types(self, directions: list[LogitDirection]) -> Iterator[Array]:
        """Yield the polarities `[2, inputs]` through which each hidden layer's units cycle."""
        columns = [direction.column for direction in directions]
        if not self._is_monotone.all():  # An output that may read an ignored input needs units that do.
            columns += range(self._required.shape[-1])
        seen = set()
        for pattern in self._required[..., columns].transpose(2, 0, 1):
            independent = np.tile(pattern.all(axis=0), (2, 1))
            for unit_type in (pattern, pattern[::-1], independent):
                if unit_type.tobytes() not in seen:
                    seen.add(unit_type.tobytes())
                    yield unit_type

    def _find_features(self, change: _Change) -> Array:
        features = self._lowering.features
        kinds = ("value", "bin", "cycle", "class") + (("missing", "embedding") if change.is_ignored else ())
        rows = [
            row
            for row, feature in enumerate(features)
            if feature.input == change.input
            and feature.kind in kinds
            and (change.element in (None, feature.element))
            and (change.is_ignored or feature.element >= 0)
        ]
        if not rows:
            raise UnsupportedClaimError(f"{change.input} has an embedding, which has no order")
        return np.array(rows, np.int32)

    def _propagate_polarities(self, node: Node, *inputs: Array) -> Array:
        if not any(operand.any() for operand in inputs):
            return np.zeros((2, len(self._changes), node.type.width), bool)
        op, parameters = node.op, self._lowering.parameters
        is_active = np.any([operand.any(axis=(0, 2)) for operand in inputs], axis=0)
        is_monotone = (is_active & self._is_monotone).any()
        ordered_rows = tuple(rows for rows in self._ordered_rows.values() if self._reads_one_hot(node))
        if isinstance(op, Dense | GroupedDense | AveragedDense) and self._can_constrain(op.weights):
            units = self._choose_units(node) & is_active[:, None]
            self._constrain_weights(op.weights, inputs[0], units, ordered_rows)
            return units
        if isinstance(op, Dropout) or node.name == CENTERING:
            return inputs[0]
        if not ordered_rows:
            if isinstance(op, Activation) and (op.is_monotone or not is_monotone):
                return inputs[0]
            if isinstance(op, BatchNorm) and self._can_constrain(op.scale):
                if is_monotone:
                    self._constraints[op.scale] = WeightSigns(
                        np.ones_like(parameters[op.scale].initial_value)
                    )
                return inputs[0]
            if isinstance(op, LinearOp) and parameters.keys().isdisjoint(op.parameter_names):
                return op.apply_signs(self._lowering.constants, *inputs)
        raise UnsupportedClaimError(f"no weight signs carry a direction through {node.name}")

    def _can_constrain(self, name: str) -> bool:
        """Return whether the array `name` may take signs. `monotone` has no fallback for a frozen one."""
        parameter = self._lowering.parameters.get(name)
        return parameter is not None and (parameter.is_learned or bool(self._lowering.spec.monotone))

    def _reads_one_hot(self, node: Node) -> bool:
        """Return whether an input of `node` is the features, at most centred or under dropout."""
        sources = (self._graph[name] for name in node.inputs)
        return any(
            source.name in (FEATURES, CENTERING)
            or (isinstance(source.op, Dropout) and self._reads_one_hot(source))
            for source in sources
        )

    def _choose_units(self, node: Node) -> Array:
        for name, head in self._lowering.heads.items():
            if node.name == get_layer_node(("outputs", name)):
                return self._required[..., head.start : head.stop]
        return self._unit_types[..., np.arange(node.type.width) % self._unit_types.shape[-1]]

    def _constrain_weights(
        self, name: str, sources: Array, units: Array, ordered_rows: tuple[Array, ...]
    ) -> None:
        def is_allowed(polarities: Array) -> Array:
            return np.tensordot(np.float32(polarities), np.float32(~units), ((0, 1), (0, 1))) == 0

        may_be_positive, may_be_negative = is_allowed(sources), is_allowed(sources[::-1])
        signs = np.where(may_be_positive & may_be_negative, ANY_SIGN, 1 * may_be_positive - may_be_negative)
        if len(shape := self._lowering.parameters[name].initial_value.shape) == 3:
            # An ensemble stores only the diagonal blocks.
            signs = np.einsum("mimu->miu", signs.reshape(shape[0], shape[1], shape[0], shape[2]))
        if (signs != ANY_SIGN).any():
            self._constraints[name] = WeightSigns(signs.astype(np.float32), ordered_rows)
