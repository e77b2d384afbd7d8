"""The input domain of a claim as a `Space`, with conversions between its points, rows and tables."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any

import numpy as np

from nnspec.claims.core.space import Mask, Points, Space
from nnspec.claims.core.text_pool import TextPool
from nnspec.data.core.classes import MISSING, UNSEEN, get_class_indices, get_numeric_labels
from nnspec.data.core.table import CategoricalColumn, ColumnData, Table
from nnspec.data.encoding import EncodedTable, encode_binary
from nnspec.data.preprocessing_state import NumericStats, PreprocessingState, get_binary_levels
from nnspec.spec.expressions import tree
from nnspec.spec.expressions.scope import Scope, build_scope
from nnspec.spec.expressions.terms import parse_timestamp, reads_network, split_index
from nnspec.spec.schema.base import Label
from nnspec.spec.schema.claims import Neighbourhood
from nnspec.spec.schema.inputs import get_declared_range
from nnspec.spec.schema.spec import Spec

UNSEEN_LABEL = "(unseen)"
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

type Row = dict[str, Any]
"""Raw values by input: numbers, classes, texts, ISO dates, lists for vectors, and `None` where missing."""


@dataclass(frozen=True, eq=False)
class Domain:
    """The dimensions are the numeric columns in raw units, then the categories, then the texts.

    A binary input holds one of its `get_binary_levels`. A category holds a class index, or the class count
    for an unseen class. A text holds its index in its pool. A number with no range and no training rows is
    unbounded.
    """

    spec: Spec
    preprocessing: PreprocessingState
    space: Space
    text_pools: Mapping[str, TextPool] = field(default_factory=dict)
    extra_classes: Mapping[str, list[Label]] = field(default_factory=dict)
    """Labels for a category's values after the unseen class. The model has not seen these either."""

    @classmethod
    def from_spec(
        cls, spec: Spec, preprocessing: PreprocessingState, text_pools: Mapping[str, TextPool] | None = None
    ) -> Domain:
        text_pools = text_pools or {
            name: TextPool(vocabulary) for name, vocabulary in preprocessing.vocabularies.items()
        }
        has_unseen = spec.needs_training and preprocessing.row_count > 0
        spaces = [_build_numeric_space(spec, *item) for item in preprocessing.numeric_inputs.items()]
        for stats in preprocessing.categorical_inputs.values():
            upper = len(stats.classes) - 1 + has_unseen
            spaces.append(Space.from_bounds(1, 0, upper, 1, 0, stats.has_missing, is_ordered=False))
        for pool in text_pools.values():
            spaces.append(Space.from_bounds(1, 0, len(pool.texts) - 1, 1, is_ordered=False))
        return cls(spec, preprocessing, Space.concatenate(*spaces), text_pools)

    @cached_property
    def input_slices(self) -> dict[str, slice]:
        """The dimensions of each input, in the spec's order of inputs."""
        state = self.preprocessing
        non_numeric = enumerate((*state.categorical_inputs, *state.vocabularies), len(state.float64_offset))
        slices = state.column_slices | {name: slice(index, index + 1) for index, name in non_numeric}
        return {name: slices[name] for name in self.spec.inputs}

    @cached_property
    def scope(self) -> Scope:
        return build_scope(self.spec)

    def reads_network(self, node: tree.Expr) -> bool:
        return reads_network(node, self.scope)

    def get_input_slice(self, node: tree.Expr) -> slice | None:
        """Return the dimensions of `node` if it is an input or one element of an input."""
        reference, index = split_index(node)
        if not isinstance(reference, tree.FieldReference) or reference.name not in self.input_slices:
            return None
        columns = self.input_slices[reference.name]
        return columns if index is None else slice(columns.start + index, columns.start + index + 1)

    def get_dependency_mask(self, *nodes: tree.Expr) -> Mask:
        """Return the dimensions that `nodes` depend on. An output or a hidden unit depends on all."""
        mask = np.zeros(len(self.space), bool)
        for node in nodes:
            if (columns := self.get_input_slice(node)) is not None:
                mask[columns] = True
            elif isinstance(node, tree.FieldReference | tree.Hidden):
                mask[:] = True
            else:
                mask |= self.get_dependency_mask(*node.children)
        return mask

    def validate_bounds(self) -> None:
        for name, columns in self.input_slices.items():
            if not np.isfinite(np.stack([self.space.lower, self.space.upper])[:, columns]).all():
                message = f"a claim needs bounds on input {name}, which has no `range` and no training rows"
                raise self.spec.make_error(("inputs", name), message, "Add `range: [lower, upper]`.")

    def get_radii(self, neighborhood: Neighbourhood) -> Points:
        """Return the radius `[dimensions]` of each dimension, which is 0 for a class or a text."""
        radii = np.zeros(len(self.space))
        for name, columns in self.input_slices.items():
            radii[columns] = neighborhood.get_radius(name)
        return np.where(self.space.is_ordered, radii, 0)

    def get_classes(self, name: str) -> list[Label] | None:
        return getattr(self.preprocessing.inputs[name], "classes", None)

    def get_class_indices(self, name: str, points: Any, xp: Any = np) -> Any:
        """Return the class `[cases, 1]` of a binary or categorical input: an index, `MISSING` or `UNSEEN`."""
        values, classes = points[:, self.input_slices[name]], self.get_classes(name) or []
        if name in self.preprocessing.numeric_inputs:
            first, second = get_binary_levels(classes)
            indices = abs(values - second) < abs(values - first)
        else:
            indices = xp.where(values < len(classes), values, UNSEEN)
        return xp.where(xp.isnan(values), MISSING, indices).astype(np.int32)

    def is_representable(self, points: Points, mask: Mask | None = None) -> Mask:
        """Return false for each point that `predict` would misread: a number equals a `missing` marker.

        With a `mask` of dimensions, only the inputs that it selects are tested.
        """
        is_representable = np.ones(len(points), bool)
        for name, markers in self._null_values.items():
            columns = self.input_slices[name]
            if markers and name not in self.text_pools and (mask is None or mask[columns].any()):
                is_representable &= ~np.isin(points[:, columns], markers).any(axis=1)
        return is_representable

    def encode_arrays(self, points: Any, xp: Any = np) -> tuple[Any, Any]:
        """Return `InputBatch.numbers` and `InputBatch.codes` for `points`."""
        offset = self.preprocessing.float64_offset
        numbers = points[:, : len(offset)] - offset[None] if offset.any() else points[:, : len(offset)]
        codes = [self.get_class_indices(name, points, xp) for name in self.preprocessing.categorical_inputs]
        no_codes = xp.zeros((len(points), 0), np.int32)
        return xp.asarray(numbers, np.float32), xp.concatenate([no_codes, *codes], axis=1)

    def encode_points(self, points: Points) -> EncodedTable:
        numbers, codes = self.encode_arrays(points)
        texts = {
            name: pool.encode_indices(points[:, self.input_slices[name].start].astype(np.intp))
            for name, pool in self.text_pools.items()
        }
        return EncodedTable(np.ascontiguousarray(numbers), codes, texts)

    def to_rows(self, points: Points) -> list[Row]:
        columns = {name: self._decode_column(name, points) for name in self.input_slices}
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]

    def to_table(self, rows: list[Row]) -> Table:
        """Return the table that `predict` gets by reading `rows`."""
        data: dict[str, ColumnData] = {}
        for name, columns in self.input_slices.items():
            values = [_replace_null_values(row[name], self._null_values[name]) for row in rows]
            if name in self.text_pools or self.get_classes(name):
                labels = list(dict.fromkeys(value for value in values if value not in (None, "")))
                codes = {label: code for code, label in enumerate(labels)}
                data[name] = CategoricalColumn(labels, np.array([codes.get(v, -1) for v in values], np.int32))
            else:
                width = columns.stop - columns.start
                numbers = [parse_timestamp(value) if isinstance(value, str) else value for value in values]
                data[name] = np.array([np.broadcast_to(np.array(number, float), width) for number in numbers])
        return Table(data, "the claim's rows")

    def to_points(self, table: Table) -> Points:
        points = np.empty((len(table), len(self.space)))
        for name, columns in self.input_slices.items():
            if name in self.text_pools:
                column = table.get_categorical(name)
                texts = ["" if code < 0 else str(column.values[code]) for code in column.codes]
                points[:, columns.start] = list(map(self.text_pools[name].intern_text, texts))
            elif (classes := self.get_classes(name)) is None:
                points[:, columns] = table.get_numeric(name)
            else:
                indices = get_class_indices(table.get_categorical(name), classes)
                if name in self.preprocessing.numeric_inputs:
                    points[:, columns] = encode_binary(indices, classes)
                else:
                    is_special = [indices == MISSING, indices == UNSEEN]
                    points[:, columns.start] = np.select(is_special, [np.nan, len(classes)], indices)
        return points

    @cached_property
    def _null_values(self) -> dict[str, list[Label]]:
        """For each input, the texts or numbers that `predict` reads as a missing value."""
        markers: dict[str, list[Label]] = {name: [] for name in self.input_slices}
        for name, input_spec in self.spec.inputs.items():
            if input_spec.type == "text":
                markers[name] = list(map(str, self.spec.get_null_values(name)))
            elif input_spec.type in ("number", "vector"):
                markers[name] = get_numeric_labels(self.spec.get_null_values(name))
        return markers

    def _decode_column(self, name: str, points: Points) -> list[Any]:
        values, input_type = points[:, self.input_slices[name]], self.spec.inputs[name].type
        if name in self.text_pools:
            return [self.text_pools[name].texts[int(index)] for index in values[:, 0]]
        if extra_classes := self.extra_classes.get(name):
            all_classes = [*(self.get_classes(name) or []), UNSEEN_LABEL, *extra_classes]
            return [None if math.isnan(value) else all_classes[int(value)] for value in values[:, 0]]
        if classes := self.get_classes(name):
            labels: list[Label | None] = [*classes, UNSEEN_LABEL, None]  # `UNSEEN` is -2 and `MISSING` is -1.
            return [labels[index] for index in self.get_class_indices(name, points)[:, 0]]
        if input_type in ("vector", "image"):
            return [list(map(to_json_number, vector)) for vector in values.tolist()]
        return list(map(format_date if input_type == "date" else to_json_number, values[:, 0].tolist()))


def to_json_number(value: float) -> int | float | None:
    if math.isnan(value):
        return None
    return int(value) if value % 1 == 0 and abs(value) < 1e15 else value


def format_date(timestamp: float) -> str | None:
    if math.isnan(timestamp):
        return None
    return (EPOCH + timedelta(seconds=timestamp)).replace(tzinfo=None).isoformat().removesuffix("T00:00:00")


def _replace_null_values(value: Any, markers: list[Label]) -> Any:
    if markers and isinstance(value, list):
        return [_replace_null_values(element, markers) for element in value]
    return None if value in markers else value


def _build_numeric_space(spec: Spec, name: str, stats: NumericStats) -> Space:
    input_spec, allows_missing = spec.inputs[name], np.isin(np.arange(stats.width), stats.missing_columns)
    if stats.classes:
        first, last = sorted(get_binary_levels(stats.classes))
        return Space.from_bounds(
            1, first, last, last - first, stats.float64_offset, allows_missing, is_ordered=False
        )
    bounds = get_declared_range(input_spec) or (stats.lower or -np.inf, stats.upper or np.inf)
    lower, upper = np.asarray(bounds[0]), np.asarray(bounds[1])
    is_integer = getattr(input_spec, "integer", True)  # Pixels and timestamps have no such key.
    if is_integer:
        lower, upper = np.ceil(lower), np.floor(upper)
    return Space.from_bounds(stats.width, lower, upper, is_integer, stats.float64_offset, allows_missing)
