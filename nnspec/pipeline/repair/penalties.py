"""The penalties of claims: which cases each training step sees, and their bounds."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from nnspec.claims.core.evaluation import BatchEvaluator, JaxEvaluator
from nnspec.claims.core.margins import compute_margin
from nnspec.claims.core.properties import Property
from nnspec.claims.core.relational import RelationalProperty
from nnspec.compiler.architecture import Architecture
from nnspec.compiler.constraint_layers import use_training_clamps
from nnspec.compiler.features import FEATURES, get_graph_inputs
from nnspec.compiler.heads import STATIC
from nnspec.compiler.inference import InferenceModel
from nnspec.compiler.layers import get_activation_node
from nnspec.compiler.lowering import LOGITS
from nnspec.data.encoding import InputBatch
from nnspec.ir.arrays import Array, Params
from nnspec.ir.graph import Node
from nnspec.pipeline.repair.hinge import PenaltyStrength, compute_hinge_loss
from nnspec.spec.expressions import tree
from nnspec.verification.bounds.intervals import Interval, propagate_intervals

CASES_PER_STEP = 64
SPANNED_CASE_COUNT = 6
PGD_STEP_COUNT = 3
PGD_STEP_RANGE = (0.01, 1.0)
"""The first PGD step of a case is log-uniform in this range, as a fraction of each dimension's width."""
MIN_PAIR_DISTANCE = 1e-3
"""Below this fraction of the input's width, a difference quotient is mostly float32 noise."""

type NodeValues = dict[str, Array]
"""The values `[cases, width]` of the graph nodes that a claim reads, by name."""


class TracedEvaluator(JaxEvaluator):
    """Evaluates expressions under the weights that are being trained. `known` replaces some nodes' values."""

    has_fixed_inputs = True

    def __init__(
        self, prop: Property, points: Array, inference: InferenceModel, batch: InputBatch, known: NodeValues
    ) -> None:
        super().__init__(prop.model, prop.domain, points)
        self.layers = inference.graph.evaluate(inference.params, get_graph_inputs(batch) | known)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TablePenalty:
    """A hinge loss on every row of a `table` claim."""

    prop: Property = field(metadata=STATIC)
    conditions: tuple[tree.Expr, ...] = field(metadata=STATIC)
    """The distinct conditions of the rows."""
    condition_indices: Array
    points: Array
    batch: InputBatch
    strength: PenaltyStrength

    def compute_penalty(self, architecture: Architecture, params: Params, key: Array) -> Array:
        inference = _to_trainable_inference(architecture, params)

        nodes = _list_nodes(self.prop, inference)

        def compute_margins(values: Array) -> Array:
            evaluator = TracedEvaluator(
                self.prop, self.points, inference, self.batch, _split_nodes(nodes, values)
            )
            margins = jnp.hstack([compute_margin(evaluator, condition) for condition in self.conditions])
            return jnp.take_along_axis(margins, self.condition_indices[:, None], axis=1)[:, 0]

        values = _join_nodes(nodes, inference.evaluate_nodes(self.batch))
        return compute_hinge_loss(compute_margins, values, Interval(values, values), self.strength)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RegionPenalty:
    """A hinge loss on random cases of a claim's region, which PGD has moved towards a violation.

    A single row is penalized by the interval bounds on a box around it. A penalty on points alone removes the
    counterexamples, but leaves bounds that are far too loose for a proof.
    """

    prop: Property = field(metadata=STATIC)
    points: Array
    """The pool of cases `[cases, dimensions]`. All satisfy `where`."""
    strength: PenaltyStrength

    def compute_penalty(self, architecture: Architecture, params: Params, key: Array) -> Array:
        prop, inference = self.prop, _to_trainable_inference(architecture, params)
        sample_key, attack_key, box_key = jax.random.split(key, 3)
        starts = jax.random.choice(sample_key, self.points, (CASES_PER_STEP,))
        points = self._attack_points(jax.lax.stop_gradient(inference), starts, attack_key)
        evaluators = self._build_evaluators(inference, points)
        nodes = _list_nodes(prop, inference)
        values = jnp.hstack([_join_nodes(nodes, evaluator.layers) for evaluator in evaluators])

        def compute_margins(values: Array) -> Array:
            known = [_split_nodes(nodes, row) for row in jnp.hsplit(values, len(evaluators))]
            return prop.compute_margin(self._build_evaluators(inference, points, known))

        if not isinstance(prop, RelationalProperty):
            bounds = self._bound_nodes(inference, points, box_key)
            corners = zip(*(bounds[node.name] for node in nodes), strict=True)
            return compute_hinge_loss(
                compute_margins, values, Interval(*map(jnp.hstack, corners)), self.strength
            )
        distances = jnp.maximum(self._measure_pair_distances(points), MIN_PAIR_DISTANCE)
        lengths = distances[:, None] if self._is_quotient else 1.0
        return compute_hinge_loss(compute_margins, values, Interval(values, values), self.strength, lengths)

    @property
    def _is_quotient(self) -> bool:
        """Whether the margin is a difference quotient, whose minimum distance is then a minimum slope."""
        prop = self.prop
        return isinstance(prop, RelationalProperty) and bool(prop.direction) and prop.output.kind == "number"

    def _measure_pair_distances(self, points: Array) -> Array:
        """Return the L1 distance `[cases]` between a pair's rows, in units of each dimension's width."""
        before, after = self.prop.extract_rows(points)
        widths = self.prop.domain.space.width
        return jnp.nansum(abs(after - before) / np.where(widths > 0, widths, 1)[None], axis=1)

    def _encode_points(self, rows: Array) -> InputBatch:
        return InputBatch(*self.prop.domain.encode_arrays(rows, jnp), {})

    def _build_evaluators(
        self, inference: InferenceModel, points: Array, known: Sequence[NodeValues] = ({}, {})
    ) -> list[BatchEvaluator]:
        return [
            TracedEvaluator(self.prop, rows, inference, self._encode_points(rows), values)
            for rows, values in zip(self.prop.extract_rows(points), known, strict=False)
        ]

    def _move_points(self, points: Array, fractions: Array) -> Array:
        """Move each numeric dimension by `fractions` of its width, inside the region's bounding box."""
        space = self.prop.space
        moved = jnp.clip(points + fractions * space.step_scale[None], space.lower[None], space.upper[None])
        return jnp.where(space.is_movable[None], moved, points)

    def _attack_points(self, inference: InferenceModel, points: Array, key: Array) -> Array:
        """Run PGD. A step is kept only if it lowers the margin and gives a case that satisfies `where`."""
        prop = self.prop
        is_integer = prop.space.is_ordered & (prop.space.step > 0)
        log_steps = jax.random.uniform(key, (len(points), 1), jnp.float32, *np.log(PGD_STEP_RANGE))

        @partial(jax.grad, has_aux=True)
        def compute_gradients(points: Array) -> tuple[Array, tuple[Array, Array]]:
            evaluators = self._build_evaluators(inference, points)
            margins = prop.compute_margin(evaluators)
            return margins.sum(), (margins, self._is_valid(evaluators, points))

        def take_step(step: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            """Step 0 has no gradient yet, and only evaluates the starting points."""
            points, gradients, margins = state
            moves = -jnp.sign(jnp.nan_to_num(gradients)) * jnp.exp(log_steps) * 2.0 ** (1 - step)
            candidates = self._move_points(points, moves)
            candidates = jnp.where(is_integer[None], jnp.round(candidates), candidates)
            new_gradients, (new_margins, is_valid) = compute_gradients(candidates)
            is_better = (step == 0) | (is_valid & (new_margins < margins))
            return (
                jnp.where(is_better[:, None], candidates, points),
                jnp.where(is_better[:, None], new_gradients, gradients),
                jnp.where(is_better, new_margins, margins),
            )

        state = points, jnp.zeros_like(points), jnp.zeros(len(points), jnp.float32)
        return jax.lax.stop_gradient(jax.lax.fori_loop(0, PGD_STEP_COUNT + 1, take_step, state)[0])

    def _is_valid(self, evaluators: list[BatchEvaluator], points: Array) -> Array:
        prop = self.prop
        masks = [evaluator.is_true(prop.parsed_claim.where) for evaluator in evaluators]
        if isinstance(prop, RelationalProperty) and prop.direction:
            before, after = prop.extract_rows(points)
            masks += [
                ~(after < before).any(axis=1),
                self._measure_pair_distances(points) >= MIN_PAIR_DISTANCE,
            ]
        return jnp.stack(masks).all(axis=0)

    def _bound_nodes(self, inference: InferenceModel, points: Array, key: Array) -> dict[str, Interval]:
        """Return interval bounds on each node, over a box around each point.

        Besides a numeric range, a dimension of the box spans the classes and missing values of some other
        cases, each with a probability of twice its radius.
        """
        radii, graph, params = self.strength.radii[None], inference.graph, inference.params
        corners = [self._move_points(points, sign * radii) for sign in (-1, 1)]
        for shift, shift_key in enumerate(jax.random.split(key, SPANNED_CASE_COUNT), 1):
            others = jnp.roll(points, shift, axis=0)
            is_discrete = ~self.prop.space.is_ordered[None] | jnp.isnan(others)
            is_spanned = is_discrete & jax.random.bernoulli(shift_key, 2 * radii, points.shape)
            corners.append(jnp.where(is_spanned, others, points))
        inputs = get_graph_inputs(self._encode_points(jnp.concatenate(corners)))
        features = graph.evaluate(params, inputs)[FEATURES].reshape(len(corners), len(points), -1)
        boxes = {name: Interval(*jnp.split(value, len(corners))[:2]) for name, value in inputs.items()}
        boxes[FEATURES] = Interval(features.min(axis=0), features.max(axis=0))
        return propagate_intervals(graph, params, boxes)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PenaltySum:
    terms: tuple[TablePenalty | RegionPenalty, ...]

    def compute_penalty(self, architecture: Architecture, params: Params, key: Array) -> Array:
        keys = jax.random.split(key, len(self.terms))
        return sum(
            term.compute_penalty(architecture, params, term_key)
            for term, term_key in zip(self.terms, keys, strict=True)
        )


def _to_trainable_inference(architecture: Architecture, params: Params) -> InferenceModel:
    """Return the inference form, in which a penalty can still move an output that is clamped."""
    inference = architecture.to_inference(params)
    return replace(inference, graph=use_training_clamps(inference.graph))


def _list_nodes(prop: Property, inference: InferenceModel) -> list[Node]:
    """Return the node of the logits, and those of the hidden layers that the claim reads."""
    layers = sorted({node.layer for node in prop.parsed_claim.nodes if isinstance(node, tree.Hidden)})
    names = [LOGITS, *(get_activation_node(("hidden", layer)) for layer in layers)]
    return [inference.graph[name] for name in names]


def _join_nodes(nodes: list[Node], values: NodeValues) -> Array:
    return jnp.hstack([values[node.name] for node in nodes])


def _split_nodes(nodes: list[Node], values: Array) -> NodeValues:
    edges = np.cumsum([node.type.width for node in nodes])[:-1]
    return dict(zip((node.name for node in nodes), jnp.hsplit(values, edges), strict=True))
