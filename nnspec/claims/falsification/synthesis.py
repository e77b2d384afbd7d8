"""Searches for weights that satisfy a condition on given rows: by sampling, local search and Adam."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from nnspec.claims.core.evaluation import BatchEvaluator, Float64Evaluator, JaxEvaluator, PredictEvaluator
from nnspec.claims.core.properties import Property
from nnspec.claims.core.space import Points
from nnspec.claims.core.weights import WeightSpace, build_surrogate_model
from nnspec.claims.falsification import projection
from nnspec.claims.falsification.falsifier import MAX_BATCH_SIZE
from nnspec.claims.falsification.local_search import LocalOptimizer
from nnspec.ir.lazy_jax import jax, jnp

SAMPLING_BUDGET, LOCAL_SEARCH_BUDGET, TRAINING_BUDGET = 4e9, 3e10, 2e12
MAX_SAMPLES, MAX_STARTS = 2**16, 64
LOCAL_SEARCH_STEPS, TRAINING_STEPS = 30, 2000
INITIAL_TARGET_MARGIN = 1.0
LEARNING_RATE, FINAL_SHARPNESS = 0.1, 8
DIFFERENCE_STEP, MAX_JACOBIAN_WEIGHTS = 1e-4, 48
DAMPING_FACTORS = (1e-10, 1e-7, 1e-5, 1e-3, 1e-1)
NORM_ORDERS = (2, 16)
"""Newton steps minimize these norms of the residuals. `within` needs a high one, for a minimax fit."""

type ScoredCandidates = tuple[Points, Points]
"""Weights `[candidates, weights]` and their losses, which are negative where all examples are satisfied."""


@dataclass(frozen=True, eq=False)
class WeightSynthesizer:
    """Fits points of `weight_space` to `examples`, which are points `[examples, dimensions]` of the domain.

    The loss is the mean squared hinge of each example's margin below `target_margin`.
    """

    prop: Property
    weight_space: WeightSpace
    examples: Points
    rng: np.random.Generator

    @property
    def candidate_cost(self) -> int:
        return self.prop.case_cost * len(self.examples)

    @property
    def start_count(self) -> int:
        return int(
            np.clip(LOCAL_SEARCH_BUDGET / (32 * LOCAL_SEARCH_STEPS * self.candidate_cost), 8, MAX_STARTS)
        )

    @property
    def needs_training(self) -> bool:
        """Whether nonlinear hidden layers give the loss local minima that trap local search."""
        hidden = self.weight_space.model.spec.hidden
        is_nonlinear = any(layer.type == "dense" and layer.activation != "linear" for layer in hidden)
        return self.prop.is_traceable and is_nonlinear

    def satisfies_examples(self, weights: Points) -> bool:
        """Test through `predict` and in float64, since rounding noise alone could fit the examples."""
        model, prop = self.weight_space.build_model(weights), self.prop
        return all(
            prop.satisfies_postcondition([evaluator_type(model, prop.domain, self.examples)]).all()
            for evaluator_type in (PredictEvaluator, Float64Evaluator)
        )

    def sample_candidates(self) -> ScoredCandidates:
        """Return uniform weights at several scales, a quarter of them rounded to integers."""
        space = self.weight_space.space
        count = int(np.clip(SAMPLING_BUDGET / self.candidate_cost, self.start_count, MAX_SAMPLES))
        weights = self.rng.uniform(space.lower, space.upper, (count, len(space)))
        weights *= self.rng.choice([1, 0.3, 0.1, 0.03], (count, 1))
        is_integer = self.rng.random((count, 1)) < 0.25
        weights = np.where(is_integer, np.rint(weights), weights)
        batches = np.array_split(weights, min(count, math.ceil(count * len(self.examples) / MAX_BATCH_SIZE)))
        candidates, losses = zip(
            *(self._score_candidates(INITIAL_TARGET_MARGIN, x) for x in batches), strict=True
        )
        return np.concatenate(candidates), np.concatenate(losses)

    def iter_local_search(self, weights: Points, target_margin: float) -> Iterator[ScoredCandidates]:
        optimizer = LocalOptimizer(
            objective=lambda points, evaluator_type: self._compute_loss(
                target_margin, self._build_evaluators(points, evaluator_type)
            ),
            project_and_evaluate=partial(self._score_candidates, target_margin),
            step_scale=self.weight_space.space.width,
            evaluation_cost=self.candidate_cost,
            is_traceable=self.prop.is_traceable,
            rng=self.rng,
            propose_candidates=partial(self._propose_least_squares_steps, target_margin),
        )
        return optimizer.iter_steps(weights, LOCAL_SEARCH_STEPS)

    def train_candidates(self) -> ScoredCandidates:
        """Run Adam from standard initializations. Hidden thresholds become sigmoids of growing sharpness."""
        import optax

        weight_space, parameters = self.weight_space, self.weight_space.model.network.parameters
        count = int(np.clip(TRAINING_BUDGET / (TRAINING_STEPS * self.candidate_cost), 4, MAX_STARTS))
        limits = weight_space.broadcast_per_parameter(lambda name: parameters[name].uniform_limit or 1)
        initial_weights = limits * self.rng.uniform(-1, 1, (count, len(limits)))
        learning_rates = LEARNING_RATE * np.geomspace(0.1, 1, count, dtype=np.float32)[:, None]
        adam = optax.adam(optax.cosine_decay_schedule(1.0, TRAINING_STEPS), b2=0.99)
        model, layer_names = build_surrogate_model(weight_space.model)
        surrogate = replace(self, prop=replace(self.prop, model=model))
        is_sharpened = weight_space.broadcast_per_parameter(
            lambda name: name.rpartition(".")[0] in layer_names
        )

        def compute_loss(weights: Any, sharpness: Any) -> Any:
            weights = weights * jnp.where(is_sharpened[None], sharpness, 1)
            margins = surrogate.prop.compute_margin(surrogate._build_evaluators(weights, JaxEvaluator))
            return jax.nn.softplus(-margins).sum()

        def apply_step(state: Any, sharpness: Any) -> Any:
            weights, opt_state = state
            gradients = jnp.nan_to_num(jax.grad(compute_loss)(weights, sharpness))
            updates, opt_state = adam.update(gradients, opt_state)
            weights = jnp.clip(weights + learning_rates * updates, weight_space.lower, weight_space.upper)
            return (weights, opt_state), None

        @jax.jit
        def run_adam(weights: Any) -> Any:
            schedule = np.geomspace(1, FINAL_SHARPNESS, TRAINING_STEPS, dtype=np.float32)
            (weights, _), _ = jax.lax.scan(apply_step, (weights, adam.init(weights)), schedule)
            return weights

        return self._score_candidates(0, np.asarray(run_adam(initial_weights.astype(np.float32)), float))

    def _build_evaluators(
        self, weights: Any, evaluator_type: type[BatchEvaluator] = BatchEvaluator
    ) -> list[BatchEvaluator]:
        """Return evaluators with a case for each candidate and example, in candidate-major order."""
        xp = evaluator_type.xp
        # Transposing makes the points column-major, in which order NumPy evaluates them faster.
        columns = [xp.tile(self.examples.T, len(weights)), xp.repeat(weights.T, len(self.examples), axis=1)]
        evaluators = self.prop.build_evaluators(xp.concatenate(columns).T, evaluator_type)
        evaluators[0].has_fixed_inputs = True
        return evaluators

    def _compute_loss(self, target_margin: float, evaluators: list[BatchEvaluator]) -> Any:
        hinge = evaluators[0].xp.maximum(target_margin - self.prop.compute_margin(evaluators), 0)
        return (hinge**2).reshape(-1, len(self.examples)).mean(axis=1)

    def _score_candidates(self, target_margin: float, weights: Points) -> ScoredCandidates:
        weights = self.weight_space.space.quantize_points(weights)
        evaluators = self._build_evaluators(weights)
        is_solution = self.prop.satisfies_postcondition(evaluators).reshape(len(weights), -1).all(axis=1)
        with np.errstate(all="ignore"):
            losses = np.nan_to_num(self._compute_loss(target_margin, evaluators), nan=np.inf)
        return weights, np.where(is_solution, -1 / (1 + losses), losses)

    def _propose_least_squares_steps(self, target_margin: float, weights: Points) -> list[Points]:
        """Return Levenberg-Marquardt steps, which solve an equality to full precision in few iterations."""
        width, condition = self.weight_space.space.width, self.prop.parsed_claim.condition
        if len(width) > MAX_JACOBIAN_WEIGHTS or not width.all():
            return []
        values, is_equality, jacobian = projection.linearize_constraints(
            lambda probes: projection.evaluate_constraints(self._build_evaluators(probes), condition),
            weights,
            np.arange(len(width)),
            DIFFERENCE_STEP * width,
        )
        is_equality = np.tile(is_equality, len(self.examples))
        residuals = np.where(
            is_equality, -values, np.maximum(1.1 * target_margin + DIFFERENCE_STEP - values, 0)
        )
        jacobian *= (is_equality | (residuals > 0))[..., None]
        residuals *= jacobian.any(axis=2)
        steps = [
            projection.solve_damped_least_squares(jacobian, residuals, damping) for damping in DAMPING_FACTORS
        ]
        # Marquardt's scaling by column norms keeps a bias solvable beside the weight of a huge input.
        norms = np.linalg.norm(jacobian, axis=1) + 1e-300
        relative_residuals = abs(residuals) / (abs(residuals).max(axis=1, keepdims=True) + 1e-300)
        for order in NORM_ORDERS:
            row_weights = relative_residuals ** (order / 2 - 1)
            scaled_jacobian = row_weights[..., None] * jacobian / norms[:, None]
            step = projection.solve_damped_least_squares(scaled_jacobian, row_weights * residuals)
            steps.append(step / norms / (order - 1))
        return [weights + np.nan_to_num(step) for step in steps]
