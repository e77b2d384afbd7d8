"""Shrinks a counterexample to numbers with few digits, early classes and texts with few words."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from nnspec.claims.core.properties import Property
from nnspec.claims.core.space import Mask, Points, Space
from nnspec.claims.core.text_pool import TextPool
from nnspec.claims.falsification.index_shrinking import shrink_indices
from nnspec.claims.falsification.projection import project_onto_precondition

CANDIDATE_COUNT = 32
"""The number of values that shrinking tries in each dimension."""
MAX_GROUPS = 16
"""With more dimensions or words than this, adjacent ones are shrunk together."""
DECIMAL_EXPONENT_COUNT = 12
SIGNIFICANT_DIGITS = (1, 2, 4, 6)
LAST_INDEX = CANDIDATE_COUNT - 1

type Predicate = Callable[[Points], bool]


def shrink_counterexample(prop: Property, point: Points) -> Points:
    def is_counterexample(candidate: Points) -> bool:
        return prop.replay_point(candidate) is not None

    def reproject_point(candidate: Points, is_unrounded: Mask) -> Points:
        """Restore an equality in `where` that rounding broke, by moving the unrounded dimensions."""
        return project_onto_precondition(
            prop, candidate[None], np.random.default_rng(0), is_unrounded
        ).ravel()

    for name, pool in prop.domain.text_pools.items():
        for dimension in np.flatnonzero(prop.source_dimensions == prop.domain.input_slices[name].start):
            if prop.space.width[dimension] and not prop.fixed_mask[dimension]:
                point = _shrink_text(point, int(dimension), pool, is_counterexample)
    # A fixed dimension is marked as ordered so that it keeps its value, instead of taking the first class.
    space = replace(prop.space, is_ordered=prop.space.is_ordered | prop.fixed_mask)
    for _ in range(2):
        point = shrink_point(space, point, prop.get_shrink_target(point), is_counterexample, reproject_point)
    return point


def shrink_point(
    space: Space,
    point: Points,
    target: Points,
    predicate: Predicate,
    reproject_point: Callable[[Points, Mask], Points] = lambda candidate, _: candidate,
) -> Points:
    """Return a simpler version of `point` that still satisfies `predicate`, and ideally equals `target`."""
    candidates = _build_shrink_candidates(space, point, target)
    dimensions = np.flatnonzero(~np.isclose(candidates[0], point, rtol=0, atol=0, equal_nan=True))
    if not len(dimensions):
        return point

    def build_candidate(indices: np.typing.NDArray[np.intp]) -> Points:
        selected = np.zeros(len(point), int)
        selected[dimensions] = indices
        candidate = candidates[selected, np.arange(len(point))]
        return point if min(indices) == LAST_INDEX else reproject_point(candidate, selected == LAST_INDEX)

    return _shrink_groups(len(dimensions), build_candidate, predicate)


def _shrink_groups(count: int, build_candidate: Callable[..., Points], predicate: Predicate) -> Points:
    """Minimize the `count` indices that `build_candidate` takes, in at most `MAX_GROUPS` groups."""
    group_count = min(count, MAX_GROUPS)
    groups = np.arange(count) * group_count // count
    results: dict[bytes, bool] = {}

    def test_indices(indices: tuple[int, ...]) -> bool:
        """Many indices give the same candidate, which is tested once."""
        candidate = build_candidate(np.take(indices, groups))
        if (key := candidate.tobytes()) not in results:
            results[key] = predicate(candidate)
        return results[key]

    smallest = shrink_indices(group_count, CANDIDATE_COUNT, test_indices)
    return build_candidate(np.take(smallest, groups))


def _build_shrink_candidates(space: Space, point: Points, target: Points) -> Points:
    """Return `[CANDIDATE_COUNT, dimensions]`: values from `target` to `point`, with increasing precision."""
    exponent = np.log10(np.where(np.nan_to_num(point) == 0, 1, abs(point)))
    width_exponent = np.log10(np.where(np.isfinite(space.width), space.width, 0) + 1e-300)
    max_exponent = np.floor(np.fmax(exponent, width_exponent))
    numbers = [target, np.ones_like(point), -np.ones_like(point)]
    for offset in range(DECIMAL_EXPONENT_COUNT):
        lower, upper = (_round_decimal(point, max_exponent - offset, mode) for mode in (np.floor, np.ceil))
        is_lower_smaller = abs(lower) <= abs(upper)
        numbers += [np.where(is_lower_smaller, lower, upper), np.where(is_lower_smaller, upper, lower)]
    numbers += [
        _round_decimal(point, np.floor(exponent) + 1 - count, np.rint) for count in SIGNIFICANT_DIGITS
    ]
    classes = np.fmin(space.lower + np.arange(LAST_INDEX)[:, None] * space.step, point)
    candidates = np.vstack([np.where(space.is_ordered, numbers, classes) + 0.0, point])
    # `point` can lie outside the space: the first row of a `robust` claim comes from the data.
    is_allowed = (space.project_points(candidates) == candidates) | (candidates == point)
    for index in reversed(range(LAST_INDEX)):
        is_replaced = ~is_allowed[index]
        candidates[index, is_replaced] = candidates[index + 1, is_replaced]
    return candidates


def _round_decimal(values: Points, exponent: Points, mode: Callable[[Points], Points]) -> Points:
    """Round to multiples of `10 ** exponent`. `3 / 10` is exactly `0.3`, and `3 * 0.1` is not."""
    power = 10.0 ** np.minimum(abs(exponent), 300)
    with np.errstate(over="ignore"):
        return np.where(exponent < 0, mode(values * power) / power, mode(values / power) * power)


def _shrink_text(point: Points, dimension: int, pool: TextPool, predicate: Predicate) -> Points:
    """Remove words from the text at `dimension` of `point`, while `predicate` holds."""
    words = np.array(pool.texts[int(point[dimension])].split(" "), object)

    def build_candidate(indices: np.typing.NDArray[np.intp]) -> Points:
        text_index = pool.intern_text(" ".join(words[indices > 0]))
        return np.where(np.arange(len(point)) == dimension, text_index, point)

    shrunk = _shrink_groups(len(words), build_candidate, predicate)
    has_smaller_groups = len(words) > MAX_GROUPS and shrunk[dimension] != point[dimension]
    return _shrink_text(shrunk, dimension, pool, predicate) if has_smaller_groups else shrunk
