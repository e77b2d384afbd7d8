"""Evaluating one output of a model along one or two numeric inputs, with the other inputs fixed.

A point is a row of raw input values in the layout of `Domain`; arrays of points are `[points, dimensions]`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from nnspec.claims.core.domain import Domain, Row
from nnspec.claims.core.evaluation import BatchEvaluator, OutputValues
from nnspec.claims.core.space import Mask, Points
from nnspec.data.core.classes import get_class_indices
from nnspec.data.core.table import CategoricalColumn, Table
from nnspec.data.preprocessing_state import CategoricalStats, get_binary_levels
from nnspec.model.model import Model
from nnspec.spec.claim_parser import ParsedClaim
from nnspec.spec.schema.base import Label
from nnspec.spec.schema.layers import THRESHOLD_ACTIVATIONS

MAX_PLOTTED_ROWS, MAX_EXAMPLES = 250, 8
MAX_RANKED_DIMENSIONS, RANKING_GRID_SIZE = 256, 8
DEFAULT_BOUND = 5.0
"""An input without a range is plotted from `-DEFAULT_BOUND` to `DEFAULT_BOUND`."""


@dataclass(frozen=True, eq=False)
class InputDimension:
    """One numeric dimension of a point, with its plotted range in raw units."""

    index: int
    input_name: str
    label: str
    lower: float
    upper: float
    classes: list[Label] | None = None
    """The two classes of a binary input, whose coordinates are `get_binary_levels(classes)`."""
    is_date: bool = False

    def expand_range(self, *values: Any, margin: float = 0.0) -> InputDimension:
        """Extend the range to include `values`, and then by the fraction `margin` on each side."""
        included = np.concatenate([[self.lower, self.upper], *map(np.ravel, values)])
        lower, upper = np.nanmin(included), np.nanmax(included)
        padding = margin * (upper - lower) if upper > lower else max(abs(lower) * 1e-3, 0.5)
        return self.with_range(lower - padding, upper + padding)

    def with_range(self, lower: float, upper: float) -> InputDimension:
        return replace(self, lower=lower, upper=upper)

    def make_grid(self, point_count: int) -> Points:
        return np.linspace(self.lower, self.upper, point_count)


class PredictionExample(NamedTuple):
    point: Points
    predicted_class: Label
    true_class: Label
    is_correct: bool


class ModelSweeper:
    """One output of a model, as a function of points.

    With `include_rows=False` it exposes no data rows, which suits weights that were not learned from them.
    """

    def __init__(self, model: Model, output_name: str, include_rows: bool = True) -> None:
        self.model, self.output_name = model, output_name
        self.domain = Domain.from_spec(model.spec, model.fitted)
        self.tables = model.splits.tables if include_rows and model.splits else {}
        variable_count = int(np.count_nonzero(self.domain.space.width)) + len(self.domain.text_pools)
        self.degrees_of_freedom = max(variable_count, 1)
        self.head = model.inference.heads[output_name]
        self.is_threshold_unit = self.head.is_scalar and self.head.activation in THRESHOLD_ACTIVATIONS

    @cached_property
    def classes(self) -> list[Label]:
        """The output's classes. A numeric output has none, unless it is a threshold unit."""
        if isinstance(stats := self.model.fitted.outputs[self.output_name], CategoricalStats):
            return stats.classes
        return [-1 if self.head.activation == "sign" else 0, 1] if self.is_threshold_unit else []

    @property
    def probability_label(self) -> str:
        """The output's probability in the claim language."""
        if self.head.is_scalar and self.classes != [0, 1]:
            return f"p({self.output_name}, {self.classes[1]})"
        return f"p({self.output_name})"

    @cached_property
    def dimensions(self) -> list[InputDimension]:
        """The numeric dimensions, in the order of the spec's inputs."""
        space, dimensions = self.domain.space, []
        lower, upper = np.nan_to_num([space.lower, space.upper], neginf=-DEFAULT_BOUND, posinf=DEFAULT_BOUND)
        for name, stats in self.model.fitted.numeric_inputs.items():
            is_date, columns = self.model.spec.inputs[name].type == "date", self.domain.input_slices[name]
            for index in range(columns.start, columns.stop):
                label = self.model.network.features[index].label
                dimensions.append(
                    InputDimension(index, name, label, lower[index], upper[index], stats.classes, is_date)
                )
        return dimensions

    @cached_property
    def reference_point(self) -> Points:
        """The mean of each number (or else its midpoint), the most frequent classes, and empty texts."""
        point, preprocessing = np.zeros(len(self.domain.space)), self.model.fitted
        for dimension in self.dimensions:
            means = preprocessing.numeric_inputs[dimension.input_name].mean
            element_index = dimension.index - self.domain.input_slices[dimension.input_name].start
            center = means[element_index] if means else (dimension.lower + dimension.upper) / 2
            levels = np.array(get_binary_levels(dimension.classes) if dimension.classes else [center])
            point[dimension.index] = levels[abs(levels - center).argmin()]
        for name, stats in preprocessing.categorical_inputs.items():
            point[self.domain.input_slices[name]] = np.argmax(stats.class_frequencies)
        return point

    def sample_rows(self, split: str) -> Table | None:
        """Return a seeded sample of at most `MAX_PLOTTED_ROWS` rows, or `None` if `split` is unavailable."""
        if (table := self.tables.get(split)) is None:
            return None
        return table[np.random.default_rng(0).permutation(len(table))[:MAX_PLOTTED_ROWS]]

    def encode_rows(self, rows: list[Row]) -> Points:
        return self.domain.to_points(self.domain.to_table(rows))

    def match_row(self, points: Points, row: Row) -> Mask:
        """Return which of `points` equal `row`. Missing values equal each other."""
        is_equal = np.isclose(points, self.encode_rows([row]), rtol=0, atol=0, equal_nan=True)
        return np.asarray(is_equal.all(axis=1))

    def get_targets(self, table: Table) -> Any:
        """Return the output's column of `table`: class indices `[rows]`, or numbers `[rows, width]`."""
        if isinstance(column := table.column_data[self.output_name], CategoricalColumn):
            return get_class_indices(column, self.classes)
        return (column[:, 0] > 0).astype(int) if self.classes else column

    def select_examples(self, table: Table) -> Iterator[PredictionExample]:
        """Yield up to `MAX_EXAMPLES` rows of `table`, misclassified ones first."""
        points, targets = self.domain.to_points(table), self.get_targets(table)
        predictions = self.compute_output(points).class_indices[:, 0]
        for row_index in np.argsort(targets == predictions, kind="stable")[:MAX_EXAMPLES]:
            target, prediction = targets[row_index], predictions[row_index]
            true_class = self.classes[target] if target >= 0 else "(unseen)"
            yield PredictionExample(
                points[row_index], self.classes[prediction], true_class, target == prediction
            )

    def create_evaluator(self, points: Points) -> BatchEvaluator:
        return BatchEvaluator(self.model, self.domain, points)

    def compute_output(self, points: Points) -> OutputValues:
        """Evaluate the output at `points`. The values of a threshold unit are its class indices."""
        output = self.create_evaluator(points).outputs[self.output_name]
        if not self.is_threshold_unit:
            return output
        class_indices = (output.logits >= 0).astype(int)
        return OutputValues(output.logits, class_indices, class_indices)

    def find_violations(self, evaluator: BatchEvaluator, claim: ParsedClaim) -> Mask:
        """Return which of the evaluator's points violate an `always` or a `table` claim."""
        is_violated = ~evaluator.is_true(claim.condition)
        for row in claim.rows:
            is_violated |= self.match_row(evaluator.points, row.inputs) & ~evaluator.is_true(row.condition)
        return np.asarray(is_violated & evaluator.is_true(claim.where))

    def rank_dimensions(self, base_point: Points) -> list[InputDimension]:
        """Sort the dimensions by the logits' range over a sweep through `base_point`, with binaries last."""
        variable = [dimension for dimension in self.dimensions if dimension.upper > dimension.lower]
        dimensions = (variable or self.dimensions)[:MAX_RANKED_DIMENSIONS]
        if len(dimensions) <= 2:
            return dimensions
        grids = [{dimension: dimension.make_grid(RANKING_GRID_SIZE)} for dimension in dimensions]
        points = np.concatenate([sweep_dimensions(base_point, grid) for grid in grids])
        logits = self.compute_output(points).logits.reshape(len(dimensions), RANKING_GRID_SIZE, -1)
        logit_ranges = np.nan_to_num(np.ptp(logits, axis=1).max(axis=1))
        is_binary = [dimension.classes is not None for dimension in dimensions]
        return [dimensions[index] for index in np.lexsort((-logit_ranges, is_binary))]


def sweep_dimensions(base_point: Points, grids: Mapping[InputDimension, Points]) -> Points:
    """Return copies of `base_point` in which each dimension takes its grid's values. Grids have one size."""
    points = np.tile(base_point, (next(iter(grids.values())).size, 1))
    for dimension, grid in grids.items():
        points[:, dimension.index] = grid.ravel()
    return points
