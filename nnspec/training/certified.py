"""Certified training for enforced `robust` claims, on the verifier's interval bounds (IBP).

A row's loss mixes the ordinary loss with the loss on the worst logits in its neighbourhood, while the radius
grows from 0. A Lagrange multiplier adds a penalty on unstable rows for as long as too few are proved.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnspec.compiler.features import NUMBERS, get_graph_inputs
from nnspec.compiler.heads import STATIC, Head
from nnspec.compiler.inference import InferenceModel
from nnspec.compiler.losses import compute_margins
from nnspec.compiler.lowering import LOGITS, PREDICTIONS
from nnspec.data.encoding import InputBatch
from nnspec.data.preprocessing_state import PreprocessingState
from nnspec.data.training_config import TrainingConfig
from nnspec.ir.ops.linear import Dense
from nnspec.spec.schema.claims import Robust
from nnspec.spec.schema.inputs import get_declared_range
from nnspec.spec.schema.spec import Spec
from nnspec.spec.schema.training import TrainingSpec
from nnspec.training.batches import Batch
from nnspec.verification.bounds.intervals import Interval, propagate_intervals

LEARNING_RATE = 0.03
FULL_RATE_BATCH_SIZE = 256
"""Smaller batches get a lower rate, since their noise switches units off for good."""
EPOCH_FACTOR = 2
CLEAN_LOSS_WEIGHT = 0.6
RADIUS_WARMUP_FRACTION = 0.3
"""The fraction of the steps over which the radius grows to its full size."""
SHARE_MARGIN = 0.2
"""Training aims to fail on this fraction fewer rows than `share` allows, since test rows do worse."""
CHANGE_MARGIN = 0.9
"""Training aims for this fraction of `within`."""
MIN_CHANGE = 1e-6
MULTIPLIER_START = 0.6
"""The fraction of the steps before the multipliers move. Until then, the learning rate limits the share."""
MULTIPLIER_RATE = 30.0
"""The multiplier's growth over a whole training in which no row is proved."""
MAX_MULTIPLIER = 4.0


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RobustObjective:
    """One enforced `robust` claim."""

    radii: Any
    lower: Any
    upper: Any
    """With `radii`, arrays `[numeric columns]` in the units of `InputBatch.numbers`."""
    max_change: Any
    """`[width]`: the change of a continuous output that training aims for, in standardized units."""
    target_share: Any
    output: str = field(metadata=STATIC)

    def propagate_boxes(
        self, inference: InferenceModel, batch: InputBatch, scale: Array
    ) -> dict[str, Interval]:
        """Bound each node over the boxes of `scale` times the radii around the rows of `batch`."""
        centers, radii = batch.numbers.astype(jnp.float32), scale * self.radii[None]
        boxes = {name: Interval(value, value) for name, value in get_graph_inputs(batch).items()}
        boxes[NUMBERS] = Interval(
            jnp.maximum(centers - radii, jnp.minimum(self.lower[None], centers)),
            jnp.minimum(centers + radii, jnp.maximum(self.upper[None], centers)),
        )
        return propagate_intervals(inference.graph, inference.params, boxes)


def get_certified_defaults(training: TrainingSpec, config: TrainingConfig) -> dict[str, Any]:
    """Return the fields of `config` that certified training changes. It keeps those that `training` sets."""
    # The validation loss is lowest before the radius has grown.
    defaults: dict[str, Any] = {"early_stopping": False, "patience": None, "input_decay": 0.0}
    if training.epochs is None:
        defaults["epochs"] = EPOCH_FACTOR * config.epochs
    if config.optimizer == "lbfgs":  # Its line search needs an objective that is the same in each step.
        defaults |= {"optimizer": "adamw", "schedule": "one_cycle"}
    if training.learning_rate is None and training.optimizer not in ("sgd", "momentum"):
        batch_size = FULL_RATE_BATCH_SIZE if config.batch_size == "all" else config.batch_size
        defaults["learning_rate"] = round(LEARNING_RATE * min(batch_size / FULL_RATE_BATCH_SIZE, 1) ** 0.5, 4)
    return defaults


def build_robust_objectives(spec: Spec, fitted: PreprocessingState) -> tuple[RobustObjective, ...]:
    """Return an objective for each enforced `robust` claim of `spec`."""
    claims = [claim for claim in spec.enforced_claims.values() if isinstance(claim, Robust)]
    return tuple(_build_objective(spec, fitted, claim) for claim in claims)


def _build_objective(spec: Spec, fitted: PreprocessingState, claim: Robust) -> RobustObjective:
    radii, lower, upper = np.zeros((3, len(fitted.float64_offset)))
    for name, stats in fitted.numeric_inputs.items():
        columns, declared_range = fitted.column_slices[name], get_declared_range(spec.inputs[name])
        lower[columns], upper[columns] = declared_range or (stats.lower or -np.inf, stats.upper or np.inf)
        radii[columns] = 0 if stats.classes else claim.robust.get_radius(name)
    output_scale = np.array(getattr(fitted.outputs[claim.robust.output], "scale", [1.0]))
    return RobustObjective(
        radii=np.float32(radii),
        lower=np.float32(lower - fitted.float64_offset),
        upper=np.float32(upper - fitted.float64_offset),
        max_change=np.float32(np.maximum(CHANGE_MARGIN * (claim.within or 0) / output_scale, MIN_CHANGE)),
        target_share=np.float32(claim.share + SHARE_MARGIN * (1 - claim.share)),
        output=claim.robust.output,
    )


class CertifiedTerms(NamedTuple):
    worst_logits: dict[str, Array]
    """Each output's logits `[rows, width]`, at their worst for a class output's target."""
    penalty: Array
    """Summed over the rows."""
    multiplier_steps: Array
    """`[claims]`: the dual ascent direction of each claim's Lagrange multiplier."""


def compute_certified_terms(
    objectives: Sequence[RobustObjective],
    multipliers: Array,
    inference: InferenceModel,
    batch: Batch,
    logits: Mapping[str, Array],
    progress: Array,
) -> CertifiedTerms:
    """Return the terms that certified training adds to one step.

    Args:
        objectives: The enforced claims.
        multipliers: Their Lagrange multipliers, `[claims]`.
        inference: The network, with the batch's statistics folded into each batch norm.
        batch: The rows.
        logits: Each output's logits `[rows, width]` at the rows themselves.
        progress: The completed fraction of training.
    """
    radius_scale = jnp.minimum(progress / RADIUS_WARMUP_FRACTION, 1.0)
    worst_logits, penalty, shortfalls = dict(logits), jnp.zeros((), jnp.float32), []
    for index, objective in enumerate(objectives):
        name, bounds = objective.output, objective.propagate_boxes(inference, batch.inputs, radius_scale)
        head = inference.heads[name]
        if head.has_classes:
            worst_logits[name] = _bound_class_logits(inference, head, bounds, batch.targets[name])
            predicted = head.predict_class(logits[name])
            unstable_logits = _bound_class_logits(inference, head, bounds, predicted)
            margins = compute_margins(head, unstable_logits - head.cutoff * head.is_scalar, predicted)
            row_penalties, is_proved = jax.nn.softplus(-margins), margins > 0
        else:
            lower, upper = (inference.split_outputs(bound)[name] for bound in bounds[PREDICTIONS])
            values = head.op.apply({}, logits[name])
            ratios = (jnp.maximum(upper - values, values - lower) / objective.max_change[None]).max(axis=-1)
            row_penalties, is_proved = jnp.log1p(jnp.square(ratios)), ratios <= 1
        penalty += multipliers[index] * jnp.sum(row_penalties, where=batch.row_mask)
        shortfalls.append(jnp.mean(objective.target_share - is_proved, where=batch.row_mask))
    return CertifiedTerms(worst_logits, penalty, jnp.stack(shortfalls) * (progress > MULTIPLIER_START))


def update_multipliers(multipliers: Array, steps: Array, total_steps: Array) -> Array:
    return jnp.clip(multipliers + MULTIPLIER_RATE / total_steps * steps, 0, MAX_MULTIPLIER)


def _bound_class_logits(
    inference: InferenceModel, head: Head, bounds: Mapping[str, Interval], classes: Array
) -> Array:
    """Return the logits `[rows, width]` with the lowest possible margins for `classes` `[rows]`."""
    lower, upper = (bound[:, head.start : head.stop] for bound in bounds[LOGITS])
    if head.is_scalar:
        return jnp.where(classes[:, None] > 0, lower, upper)
    is_target, node = jax.nn.one_hot(classes, lower.shape[1], dtype=jnp.float32), inference.graph[LOGITS]
    if not isinstance(node.op, Dense):
        return jnp.where(is_target > 0, lower, upper)
    # Bounding each difference of two logits directly is tighter than subtracting their bounds.
    weights, hidden = inference.params[node.op.weights][:, head.start : head.stop], bounds[node.inputs[0]]
    differences = jnp.abs(weights.T[None] - (is_target @ weights.T)[:, None])
    radii = (differences * (hidden.upper - hidden.lower)[:, None]).sum(axis=-1) / 2
    worst_logits: Array = (lower + upper) / 2 + radii
    return worst_logits
