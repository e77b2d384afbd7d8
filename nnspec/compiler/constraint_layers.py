"""Constraint layers: a model's stored bounds as ordinary operators between its raw logits and `LOGITS`.

```text
features ┬ Dense ─ ReLU ─ Dense ┐
         └ Dense ───────────────┴ Add ─ limits ─┬───────────┬ ...
raw logits ─────────────────────────────────── Maximum ─ Minimum ─ ... ─ logits
```
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, groupby

import numpy as np

from nnspec.compiler.features import FEATURES
from nnspec.data.constraint_state import ConstraintState, LogitBound, StoredForm
from nnspec.ir.arrays import Array, Params
from nnspec.ir.graph import Graph, GraphBuilder, Op
from nnspec.ir.lazy_jax import jax, jnp
from nnspec.ir.ops.linear import Add, Concat, Dense, Rescale, Slice
from nnspec.ir.ops.nonlinear import ACTIVATIONS, Maximum, Minimum

PREFIX = "constraints."
"""Starts the name of each node of the constraint layers."""
CLAMP_PREFIX = f"{PREFIX}clamp."


class ConstraintLayerBuilder:
    """Appends the bounds of `state` to a graph that holds `FEATURES`."""

    def __init__(self, builder: GraphBuilder, state: ConstraintState) -> None:
        self._builder, self._state, self._node_indices = builder, state, count()
        self._columns: list[tuple[str, int]] = []
        """Each logit's node and index. A chain of slices of concatenations takes XLA exponential time."""

    def add_bounds(self, logits: str) -> str:
        """Clamp the node `logits` by each bound in turn, and return the result's node."""
        if rescaling := self._state.rescaling:
            gains, shifts = np.array([rescaling.gains, rescaling.offsets], np.float32)
            logits = self._builder.add_layer(f"{PREFIX}units", Rescale, logits, scale=gains, offset=shifts)
        stages = list(_group_bounds(self._state.bounds))
        limits = [limit for stage in stages for bound in stage for limit in bound.limits]
        offsets, start = self._add_dense(FEATURES, limits, "features", has_bias=True), 0
        if self._state.guards:
            guards = self._add_dense(FEATURES, self._state.guards, "features", has_bias=True)
            distances = self._add_node(ACTIVATIONS["relu"], guards)
            offsets = self._add_node(Add(), offsets, self._add_dense(distances, limits, "distances"))
        self._columns = [(logits, index) for index in range(self._builder.get_width(logits))]
        for stage in stages:
            stop = start + sum(len(bound.limits) for bound in stage)
            stage_limits = self._add_slice(offsets, start, stop)
            if any(limit.logits for limit in limits[start:stop]):
                terms = self._add_dense(self._gather_columns(), limits[start:stop], "logits")
                stage_limits = self._add_node(Add(), stage_limits, terms)
            self._add_clamp(stage, stage_limits)
            start = stop
        return self._gather_columns()

    def _gather_columns(self, start: int = 0, stop: int | None = None) -> str:
        """Return a node with the current logits `start:stop`."""
        segments = []
        for name, run in groupby(self._columns[start:stop], key=lambda column: column[0]):
            indices = [index for _, index in run]
            segments.append(self._add_slice(name, indices[0], indices[-1] + 1))
        return self._add_node(Concat(), *segments) if len(segments) > 1 else segments[0]

    def _add_clamp(self, stage: list[LogitBound], limits: str) -> None:
        is_lower, start, stop = stage[0].side == "lower", stage[0].column, stage[-1].column + 1
        while (width := self._builder.get_width(limits)) > len(stage):  # One bound has several limits.
            half = (width + 1) // 2
            halves = self._add_slice(limits, 0, half), self._add_slice(limits, width - half, width)
            limits = self._add_node(Minimum() if is_lower else Maximum(), *halves)
        name, values = f"{CLAMP_PREFIX}{next(self._node_indices)}", self._gather_columns(start, stop)
        # In this order, the verifier expands either operator to the logit plus a correction.
        operation = (Maximum(), limits, values) if is_lower else (Minimum(), values, limits)
        self._builder.add_node(name, *operation)
        self._columns[start:stop] = [(name, index) for index in range(stop - start)]

    def _add_dense(self, source: str, forms: list[StoredForm], field: str, has_bias: bool = False) -> str:
        """Add the terms of `forms` on the node `source`, whose coefficients are in their `field`."""
        weights = np.zeros((self._builder.get_width(source), len(forms)), np.float32)
        for unit, form in enumerate(forms):
            coefficients = getattr(form, field)
            weights[list(coefficients), unit] = list(coefficients.values())
        bias = np.array([form.constant * has_bias for form in forms], np.float32)
        name = f"{PREFIX}{next(self._node_indices)}"
        return self._builder.add_layer(name, Dense, source, weights=weights, bias=bias)

    def _add_slice(self, source: str, start: int, stop: int) -> str:
        is_complete = (start, stop) == (0, self._builder.get_width(source))
        return source if is_complete else self._add_node(Slice(start, stop), source)

    def _add_node(self, op: Op, *inputs: str) -> str:
        return self._builder.add_node(f"{PREFIX}{next(self._node_indices)}", op, *inputs)


def _group_bounds(bounds: list[LogitBound]) -> Iterator[list[LogitBound]]:
    """Yield the runs of bounds that one operator can apply: independent ones on adjacent logits."""
    stage: list[LogitBound] = []
    for bound in bounds:
        if stage and not (
            (bound.side, bound.column) == (stage[-1].side, stage[-1].column + 1)
            and len(bound.limits) == len(stage[-1].limits) == 1
            and not bound.limits[0].logits
        ):
            yield stage
            stage = []
        stage.append(bound)
    yield stage


def use_training_clamps(graph: Graph) -> Graph:
    """Return `graph` with clamps whose clamped logits still get the gradients towards their limits."""
    nodes = (
        node._replace(op=_TrainingClamp(1 if isinstance(node.op, Maximum) else -1))
        if node.name.startswith(CLAMP_PREFIX)
        else node
        for node in graph.nodes
    )
    return Graph(tuple(nodes))


@dataclass(frozen=True)
class _TrainingClamp(Op):
    sign: int
    """1 for `maximum(limits, logits)`, and -1 for `minimum(logits, limits)`."""

    def apply(self, params: Params, *inputs: Array) -> Array:
        clamp = jax.custom_vjp(_clamp_logits, nondiff_argnums=(0,))
        clamp.defvjp(_clamp_forward, _clamp_backward)
        logits, limits = reversed(inputs) if self.sign > 0 else inputs
        return clamp(self.sign, logits, limits)


def _clamp_logits(sign: int, logits: Array, limits: Array) -> Array:
    return jnp.maximum(logits, limits) if sign > 0 else jnp.minimum(logits, limits)


def _clamp_forward(sign: int, logits: Array, limits: Array) -> tuple[Array, Array]:
    return _clamp_logits(sign, logits, limits), sign * logits < sign * limits


def _clamp_backward(sign: int, is_clamped: Array, gradient: Array) -> tuple[Array, Array]:
    is_blocked = is_clamped & (sign * gradient > 0)
    return jnp.where(is_blocked, 0, gradient), jnp.where(is_clamped, gradient, 0)
