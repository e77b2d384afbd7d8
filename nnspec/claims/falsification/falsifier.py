"""Searches for a counterexample by enumeration, or by batched sampling and local search."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from nnspec.claims.core.properties import Property
from nnspec.claims.core.space import Points
from nnspec.claims.falsification.local_search import LocalOptimizer
from nnspec.claims.falsification.projection import project_onto_precondition
from nnspec.claims.falsification.sampling import Sampler
from nnspec.errors import NnspecError
from nnspec.spec.expressions.tree import Constant

# Budgets count multiply-adds instead of seconds, so that a verdict does not depend on the machine's speed.
SAMPLING_BUDGET, LOCAL_SEARCH_BUDGET, ENUMERATION_BUDGET = 1.2e10, 1e10, 1e11
BATCH_COST, MAX_BATCH_SIZE = 4e8, 2**15
MAX_GROUP_SIZE = 4
"""The number of uniform batches that may be evaluated at once."""
MIN_SAMPLES, MAX_SAMPLES = 2**6, 2**20
MAX_ONE_DIMENSIONAL_SAMPLES = 2**16
"""Each further dimension multiplies this limit by 4, up to `MAX_SAMPLES`."""
MAX_SAMPLE_REPLAYS, MAX_ENUMERATION_REPLAYS = 4, 256
"""The number of violations in one batch that are replayed through `predict`."""
MAX_STARTS, MAX_STEPS, BATCHES_PER_LOCAL_SEARCH = 64, 32, 32
MAX_PROJECTED_POINTS, MAX_INITIAL_POINTS = 512, 8192
HASHED_DIMENSION_COUNT = 2
"""This many continuous dimensions are enough to distinguish random points."""
MAX_EFFORT = 100


@dataclass(frozen=True)
class SearchConfig:
    seed: int = 0
    effort: float = 1.0
    """A multiplier of the search budgets."""

    def __post_init__(self) -> None:
        if not 0 <= self.seed < 2**32:
            raise NnspecError(f"seed must be an integer from 0 to {2**32 - 1}, got {self.seed}")
        if not 0 < self.effort <= MAX_EFFORT:
            raise NnspecError(f"effort must be above 0 and at most {MAX_EFFORT}, got {self.effort:g}")


class Falsifier:
    """The state of a search for a point that violates `prop`. Each phase stops at the first one.

    Attributes:
        counterexample: A point at which `predict` violates the property.
        has_near_violation: Whether rounding at another batch size could violate an enumerated case.
        tolerance: The largest tolerance of any case.
        initial_points: The cases of the first batches, which include the domain's corners.
    """

    def __init__(
        self, prop: Property, config: SearchConfig, load_data_points: Callable[[], Points] | None = None
    ) -> None:
        self.prop, self.config, self._load_data_points = prop, config, load_data_points
        self.rng = np.random.default_rng(config.seed)
        self.counterexample: Points | None = None
        self.has_near_violation, self.tolerance = False, 0.0
        self.initial_points = np.zeros((0, len(prop.space)))
        self.batch_size = int(np.clip(2 ** int(np.log2(1 + BATCH_COST / prop.case_cost)), 8, MAX_BATCH_SIZE))
        continuous = np.flatnonzero(np.isinf(prop.space.value_counts) & ~prop.constrained_mask)
        has_many = len(continuous) > HASHED_DIMENSION_COUNT
        self._hashed_dimensions = continuous[:HASHED_DIMENSION_COUNT] if has_many else slice(None)
        self._enumerated_count, self._hashes = 0, [np.zeros(0, np.uint64)]
        self._starts: list[tuple[Points, Points]] = []
        """Starting points for local search, with their margins, or NaN for those chosen at random."""

    @property
    def case_count(self) -> int:
        """The number of distinct points that satisfied `where`."""
        return self._enumerated_count + count_distinct_hashes(self._hashes)

    @cached_property
    def sampler(self) -> Sampler:
        prop, load = self.prop, self._load_data_points
        constants = [node.value for node in prop.parsed_claim.nodes if isinstance(node, Constant)]
        data_points = load() if load else np.zeros((0, len(prop.domain.space)))
        return Sampler(prop.space, self.rng, self.config.seed, constants, data_points)

    @cached_property
    def optimizer(self) -> LocalOptimizer:
        optimizer = build_optimizer(self.prop, self.rng)
        return replace(optimizer, propose_candidates=self._mutate_points, space=self.prop.space)

    def can_enumerate(self, budget_multiplier: float = 1) -> bool:
        budget = ENUMERATION_BUDGET * self.config.effort * budget_multiplier
        return self.prop.space.point_count * self.prop.case_cost <= budget

    def run_enumeration(self) -> None:
        space, count = self.prop.space, int(self.prop.space.point_count)
        for start in range(0, count, self.batch_size):
            points = space.enumerate_points(start, min(start + self.batch_size, count))
            self._enumerated_count += len(self._evaluate_batch(points, is_enumeration=True)[0])
            if self.counterexample is not None:
                return

    def run_initial_search(self) -> None:
        """Test corners, edge cases, data rows and one uniform batch, then run local search."""
        sampler, count = self.sampler, min(self.batch_size, 2048)
        self._check_samples(np.concatenate([sampler.sample_corners(count), sampler.sample_edge_cases(count)]))
        for sample in (sampler.sample_data, sampler.sample_uniform):
            if self.counterexample is None:
                self._check_samples(sample(min(self.batch_size, 8192)))
        self.run_local_search()

    def run_full_search(self, fraction: float = 1) -> None:
        """Spend `fraction` of the sampling budget, with local search at intervals."""
        dimension_count = min(int(np.count_nonzero(self.prop.space.width)), 4)
        max_count = min(MAX_SAMPLES, MAX_ONE_DIMENSIONAL_SAMPLES * 4 ** max(dimension_count - 1, 0))
        count = np.clip(SAMPLING_BUDGET / self.prop.case_cost, MIN_SAMPLES, max_count) * self.config.effort
        batch_count = int(np.ceil(fraction * count / self.batch_size))
        # Generated weights make batches small, and each evaluation has a fixed cost.
        group_size = min(MAX_GROUP_SIZE, MAX_BATCH_SIZE // self.batch_size) if self.prop.weight_space else 1
        for batch_number in range(1, 1 + batch_count):
            if self.counterexample is not None:
                return
            if (batch_number - 1) % group_size == 0:
                sample_count = min(group_size, batch_count + 1 - batch_number) * self.batch_size
                self._check_samples(self.sampler.sample_uniform(sample_count))
            if batch_number % 8 == 1:
                self._check_samples(self.sampler.sample_edge_cases(self.batch_size // 8))
            if batch_number % 2 == 0 and len(self.sampler.data_points):
                self._check_samples(self.sampler.sample_near_data(self.batch_size // 2))
            if batch_number % BATCHES_PER_LOCAL_SEARCH == 0 or batch_number == batch_count:
                self.run_local_search()

    def run_local_search(self) -> None:
        """Minimize the margin from the starting points that `check_points` collected."""
        if self.counterexample is not None or not self._starts:
            return
        starts, margins = map(np.concatenate, zip(*self._starts, strict=True))
        step_budget = LOCAL_SEARCH_BUDGET / self.optimizer.step_cost
        count = int(np.clip(step_budget / MAX_STEPS, 2, MAX_STARTS))
        random_indices = self.rng.permutation(np.flatnonzero(np.isnan(margins)))[: count // 2]
        starts = starts[np.resize(np.concatenate([random_indices, np.argsort(margins)]), count)]
        points, replay_threshold = starts, 0.0
        for points, margins in self.optimizer.iter_steps(starts, int(min(2 * step_budget, MAX_STEPS))):
            if margins.min() < replay_threshold:
                # If `predict` does not confirm this violation, the next replay needs one twice as large.
                replay_threshold = 2 * margins.min()
                self.check_points(points)
            if self.counterexample is not None:
                return
        self.check_points(points)
        self._starts.clear()

    def check_points(self, points: Points) -> None:
        """Test `points`, count them, and keep some as starting points for local search."""
        if self.counterexample is not None or not len(points):
            return
        points, margins = self._evaluate_batch(points, is_enumeration=False)
        self._hashes.append(hash_points(points[:, self._hashed_dimensions]))
        if count := min(MAX_STARTS // 2, len(points)):
            # Random starts are added because those with the smallest margins may share a local minimum.
            smallest = np.argpartition(margins, count - 1)[:count]
            random_indices = self.rng.integers(len(points), size=count // 4)
            self._starts.append((points[smallest], np.nan_to_num(margins[smallest])))
            self._starts.append((points[random_indices], np.full(len(random_indices), np.nan)))

    def confirm_counterexample(self, point: Points) -> bool:
        """Return whether `predict` violates the property at `point`, and keep the first such point."""
        is_confirmed = self.prop.replay_point(point) is not None
        if is_confirmed and self.counterexample is None:
            self.counterexample = point.copy()
        return is_confirmed

    def prepare_samples(self, points: Points) -> Points:
        """Return random `points` changed so that many satisfy `where`, even if its volume is zero."""
        prop, rng, mask = self.prop, self.rng, self.prop.constrained_mask
        points = prop.adapt_samples(points, rng)
        if not mask.any() or not len(points):
            return points
        is_feasible = prop.get_precondition_mask(points)
        if is_feasible.mean() >= 0.5:
            return points
        indices = rng.permutation(len(points))[: max(4, min(MAX_PROJECTED_POINTS, self.batch_size // 16))]
        projected = project_onto_precondition(prop, points[indices], rng)
        projected = projected[prop.get_precondition_mask(projected)]
        feasible = np.concatenate([projected, points[is_feasible][:MAX_PROJECTED_POINTS]])
        if not len(feasible):
            return points
        # If `where` is convex, points between two feasible points are feasible. Other dimensions are free.
        # These arrays are `[dimensions, points]`, since NumPy is slow along a short last axis.
        pairs = rng.integers(len(feasible), size=(2, len(points)))
        first, second = (feasible.T[mask].take(indices, axis=1) for indices in pairs)
        fractions = np.maximum(rng.uniform(-0.5, 1, len(points)), 0) * prop.space.is_movable[mask, None]
        differences = second - first
        differences[np.isnan(differences)] = 0
        interpolated = points.copy("F")
        interpolated.T[mask] = first + fractions * differences
        return np.where(is_feasible[:, None], points, prop.space.project_points(interpolated))

    def _check_samples(self, points: Points) -> None:
        self.check_points(self.prepare_samples(points))

    def _mutate_points(self, points: Points) -> list[Points]:
        """Resample one dimension of each point, which can reach another class or a missing value."""
        samples, dimensions = self.sampler.sample_uniform(len(points)), np.arange(points.shape[1])
        choices = self.rng.integers(len(dimensions), size=(2, len(points), 1))
        return list(np.where(choices == dimensions, samples, points))

    def _evaluate_batch(self, points: Points, is_enumeration: bool) -> tuple[Points, Points]:
        """Replay the worst violations, and return the points that satisfy `where`, with their margins."""
        prop, evaluators = self.prop, self.prop.build_evaluators(points)
        if is_enumeration and not (self.has_near_violation or prop.weight_space):
            self.has_near_violation = not prop.holds_at_all_batch_sizes(evaluators)
        if not (is_feasible := prop.satisfies_precondition(evaluators)).all():
            points = points[is_feasible]
            if not len(points):
                return points, np.zeros(0)
            evaluators = prop.build_evaluators(points)
        with np.errstate(all="ignore"):
            margins = np.zeros(len(points)) if is_enumeration else prop.compute_margin(evaluators)
        violations = np.flatnonzero(~prop.satisfies_postcondition(evaluators))
        replay_count = MAX_ENUMERATION_REPLAYS if is_enumeration else MAX_SAMPLE_REPLAYS
        for index in violations[np.argsort(margins[violations], kind="stable")[:replay_count]]:
            if self.confirm_counterexample(points[index]):
                break
        self.tolerance = max(self.tolerance, prop.measure_tolerance(evaluators))
        if len(self.initial_points) < MAX_INITIAL_POINTS:
            self.initial_points = np.concatenate([self.initial_points, points])
        return points, margins


def build_optimizer(prop: Property, rng: np.random.Generator) -> LocalOptimizer:
    """Return an optimizer that minimizes the margin of `prop` subject to its precondition."""

    def project_and_evaluate(points: Points) -> tuple[Points, Points]:
        points = project_onto_precondition(prop, prop.quantize_points(points), rng)
        evaluators = prop.build_evaluators(points)
        with np.errstate(all="ignore"):
            margins = np.nan_to_num(prop.compute_margin(evaluators), nan=np.inf)
        # A violation must have a negative objective, even where its margin is zero or NaN.
        negative_margins = np.minimum(margins, -np.finfo(float).tiny)
        margins = np.where(prop.satisfies_postcondition(evaluators), margins, negative_margins)
        return points, np.where(prop.satisfies_precondition(evaluators), margins, np.inf)

    return LocalOptimizer(
        prop.compute_objective, project_and_evaluate, prop.step_scale, prop.case_cost, prop.is_traceable, rng
    )


def count_distinct_hashes(batches: list[np.typing.NDArray[np.uint64]]) -> int:
    hashes = np.sort(np.concatenate(batches))  # `np.unique` is many times slower.
    return len(hashes) - int(np.count_nonzero(hashes[1:] == hashes[:-1]))


def hash_points(points: Points) -> np.typing.NDArray[np.uint64]:
    """Return a 64-bit hash of each point. A collision can only lower a count of distinct points."""
    bits = np.fmax(points + 0.0, -np.inf).view(np.uint64)  # Zero and NaN each have several bit patterns.
    bits ^= bits >> np.uint64(29)
    return np.asarray(np.einsum("pd,d->p", bits, _generate_odd_multipliers(points.shape[1])))


@cache
def _generate_odd_multipliers(count: int) -> np.typing.NDArray[np.uint64]:
    return np.random.default_rng(0).integers(2**63, size=count, dtype=np.uint64) * 2 + 1
