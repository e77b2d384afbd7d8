"""Draws points of a space: uniformly, at corners, at edge cases, and at or near the rows of the data."""

import numpy as np

from nnspec.claims.core.space import Points, Space

MISSING_PROBABILITY = 0.1
MAX_CONSTANTS = 32
EDGE_VALUES_PER_FAMILY = 24
FLOAT32_MAX = np.finfo(np.float32).max


class Sampler:
    """`constants` are the claim's literals. `data_points` fill the leading dimensions of a point."""

    def __init__(
        self, space: Space, rng: np.random.Generator, seed: int, constants: list[float], data_points: Points
    ) -> None:
        self.space, self.rng, self.data_points = space, rng, data_points
        self.constants = np.array(list(dict.fromkeys([0.0, 1.0, -1.0, *constants]))[:MAX_CONSTANTS])
        rounded = self.constants.clip(-FLOAT32_MAX, FLOAT32_MAX).astype(np.float32)
        neighbors = [np.nextafter(rounded, limit) for limit in (-FLOAT32_MAX, FLOAT32_MAX)]
        self.edge_values = np.concatenate([*neighbors, _generate_edge_values(seed)])

    def sample_uniform(self, count: int) -> Points:
        space, is_discrete = self.space, self.space.step > 0
        # Column-major order: NumPy is several times faster along the long axis of an array.
        points = self.rng.random((len(space), count), np.float32).astype(float).T
        points *= np.where(is_discrete, space.value_counts, space.width)
        points[:, is_discrete] = np.floor(points[:, is_discrete]) * space.step[is_discrete]
        points += space.lower
        for dimension in np.flatnonzero(space.allows_missing):
            probability = MISSING_PROBABILITY if space.value_counts[dimension] else 1
            points[self.rng.random(count) < probability, dimension] = np.nan
        return points

    def sample_corners(self, count: int) -> Points:
        """Return all corners of the box if there are at most `count`, and otherwise `count` random ones."""
        space, dimensions = self.space, np.flatnonzero(self.space.width > 0)
        if len(dimensions) < count.bit_length():
            is_upper = np.zeros((2 ** len(dimensions), len(space)), bool)
            is_upper[:, dimensions] = (np.arange(len(is_upper))[:, None] >> np.arange(len(dimensions))) & 1
        else:
            is_upper = self.rng.random((count, len(space))) < np.linspace(0, 1, count)[:, None]
        return space.project_points(np.where(is_upper, space.upper, space.lower))

    def sample_edge_cases(self, count: int) -> Points:
        """Return points with bounds, `constants` or `edge_values` in some or all of their dimensions."""
        space, rng, shape = self.space, self.rng, (count, len(self.space))
        points, edge_values = self.sample_uniform(count), rng.choice(self.edge_values, shape)
        bounds = np.where(edge_values < 0, space.upper, space.lower)
        choices = [
            space.quantize_points(edge_values),
            space.quantize_points(bounds + edge_values * np.minimum(space.width, 1)),
            space.quantize_points(points * 10 ** rng.uniform(-6, 0, (count, 1))),
            space.project_points(rng.choice(self.constants, shape)),
            space.project_points(bounds),
        ]
        replacements = np.choose(rng.integers(len(choices), size=shape), choices)
        is_replaced = rng.random(shape) < rng.uniform(0, 1.5, (count, 1))
        return np.where(is_replaced & space.is_ordered & ~np.isnan(points), replacements, points)

    def sample_data(self, count: int) -> Points:
        """Return up to `count` of `data_points`, projected onto the space."""
        space, indices = self.space, self.rng.permutation(len(self.data_points))[:count]
        points = self.sample_uniform(len(indices))
        points[:, : self.data_points.shape[1]] = self.data_points[indices]
        return np.where(np.isnan(points) & ~space.allows_missing, space.lower, space.project_points(points))

    def sample_near_data(self, count: int) -> Points:
        """Return `data_points` with Gaussian noise of log-uniform scale, and a few dimensions resampled."""
        space, rng = self.space, self.rng
        points = np.resize(self.sample_data(count), (count, len(space)))
        noise_scale = space.step_scale * 10 ** rng.uniform(-3, -0.5, (count, 1))
        points += noise_scale * rng.standard_normal(points.shape, np.float32)
        is_resampled = rng.random(points.shape, np.float32) < 0.5 / len(space)
        return space.quantize_points(np.where(is_resampled, self.sample_uniform(count), points))


def _generate_edge_values(seed: int) -> Points:
    """Return small integers, powers of ten, multiples of powers of two, and magnitudes of all scales to 1."""
    rng, count = np.random.default_rng(seed), EDGE_VALUES_PER_FAMILY
    signs = rng.choice([-1, 1], (2, count))
    return np.concatenate(
        [
            rng.integers(-16, 16, count),
            signs[0] * 10.0 ** rng.integers(-7, 9, count),
            rng.integers(-8, 8, count) * 2.0 ** rng.integers(-24, 8, count),
            signs[1] * (2 ** -(100 * rng.random(count) ** 3)).astype(np.float32),
        ]
    )
