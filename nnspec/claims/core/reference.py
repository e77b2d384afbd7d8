"""The saved model of an `equivalent` claim, as a function of the points of the checked model's domain.

Inputs and outputs correspond by name, and classes by label.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from nnspec.claims.core.domain import UNSEEN_LABEL, Domain, Row
from nnspec.claims.core.formatting import format_value
from nnspec.claims.core.missing_markers import is_missing_label, validate_markers
from nnspec.claims.core.space import Points, Space
from nnspec.data.core.classes import get_class_indices
from nnspec.data.core.table import CategoricalColumn
from nnspec.model.model import Model
from nnspec.spec.expressions import tree
from nnspec.spec.expressions.functions import build_apply
from nnspec.spec.expressions.syntax import ExpressionError
from nnspec.spec.expressions.terms import build_constant
from nnspec.verification.bounds.boxes import IndexArray

FIELD_HINT = "Compare models whose inputs and outputs have the same names and types."


@dataclass(frozen=True, eq=False)
class ReferenceModel:
    """`model`, and the map to its own points from those of `source`, the checked model's domain."""

    model: Model
    source: Domain

    @cached_property
    def domain(self) -> Domain:
        return Domain.from_spec(self.model.spec, self.model.fitted)

    @cached_property
    def source_dimensions(self) -> IndexArray:
        """The dimension of `source` that each dimension of `domain` reads."""
        dimensions, indices = np.empty(len(self.domain.space), np.intp), np.arange(len(self.source.space))
        for name, columns in self.domain.input_slices.items():
            dimensions[columns] = indices[self.source.input_slices[name]]
        return dimensions

    @cached_property
    def space(self) -> Space:
        """A subspace of `domain` that contains the image of `source` under `map_points`."""
        space = self.source.space[self.source_dimensions]
        space.origin[:] = self.domain.space.origin
        for name, table in self._class_tables.items():
            dimension, values = self.domain.input_slices[name].start, table[~np.isnan(table)]
            space.lower[dimension], space.upper[dimension] = values.min(), values.max()
            space.step[dimension] = self.domain.space.step[dimension]
            space.allows_missing[dimension] |= np.isnan(table[:-1]).any()
        return space

    def read_rows(self, rows: list[Row]) -> Points:
        """Return the points of `domain` that the model's `predict` reads from raw `rows`."""
        spec, names = self.model.spec, list(filter(self.domain.get_classes, self.domain.input_slices))
        rows = [
            row | {name: None for name in names if is_missing_label(spec, name, row[name])} for row in rows
        ]
        return self.domain.to_points(self.domain.to_table(rows))

    def map_points(self, points: Any, xp: Any = np) -> Any:
        """Return `read_rows` of the rows of `points` of `source`, in NumPy or, without texts, in JAX."""
        mapped = points[:, self.source_dimensions]
        columns = {}
        for name, table in self._class_tables.items():
            if name in self.source.preprocessing.numeric_inputs:
                indices = self.source.get_class_indices(name, points, xp)[:, 0]
            else:
                values = xp.minimum(points[:, self.source.input_slices[name].start], len(table) - 2)
                indices = xp.nan_to_num(values, nan=-1).astype(np.int32)
            columns[self.domain.input_slices[name].start] = xp.asarray(table)[indices]
        for name, pool in self.domain.text_pools.items():
            dimension, texts = self.domain.input_slices[name].start, self.source.text_pools[name].texts
            columns[dimension] = np.array([pool.intern_text(texts[int(i)]) for i in mapped[:, dimension]])
        for dimension, column in columns.items():
            if xp is np:
                mapped[:, dimension] = column
            else:
                mapped = mapped.at[:, dimension].set(column)
        return mapped

    def validate_domain(self) -> None:
        """Raise `ExpressionError` unless the model predicts, as the same numbers, every row of `source`."""
        for name, columns in self.domain.input_slices.items():
            space = self.source.space[self.source.input_slices[name]]
            has_gap = space.allows_missing.any()
            if name in self._class_tables:
                points = np.zeros((int(space.value_counts[0]), len(self.source.space)))
                points[:, self.source_dimensions[columns]] = space.enumerate_points(0, len(points))
                values = self.map_points(points)[:, columns]
                has_gap |= not (values <= self.domain.space.upper[columns]).all()
            if has_gap and not self.model.fitted.row_count:
                raise ExpressionError(
                    f"the other model has no training rows, so it rejects a missing or unseen {name}",
                    "Exclude those values with `where`.",
                )
            if name not in self.domain.text_pools:
                validate_markers(
                    self.source.spec, self.model.spec, name, space, self.domain.get_classes(name)
                )

    @cached_property
    def _class_tables(self) -> dict[str, Points]:
        """For each input with classes, the model's coordinate of each class of `source`, and then NaN."""
        tables = {}
        for name, columns in self.domain.input_slices.items():
            if labels := self.source.get_classes(name):
                if name in self.source.preprocessing.categorical_inputs:
                    labels = [*labels, UNSEEN_LABEL, *self.source.extra_classes.get(name, [])]
                rows = [dict.fromkeys(self.domain.input_slices) | {name: label} for label in [*labels, None]]
                tables[name] = self.read_rows(rows)[:, columns.start]
        return tables


def add_reference_classes(domain: Domain, model: Model, other: Model) -> Domain:
    """Return `domain` with a value for each unseen class that `other` knows or declares as missing."""
    space, extra_classes = domain.space[:], {}
    for name, stats in other.fitted.categorical_inputs.items():
        dimension = domain.input_slices[name].start
        if space.upper[dimension] == len(model.fitted.get_classes(name)):
            known_indices = set(match_classes(model, other, name).tolist())
            labels = [label for i, label in enumerate(stats.classes) if i not in known_indices]
            labels += [x for x in other.spec.get_null_values(name) if x not in model.fitted.get_classes(name)]
            extra_classes[name] = [x for x in labels if not is_missing_label(model.spec, name, x)]
            space.upper[dimension] += len(extra_classes[name])
    return replace(domain, space=space, extra_classes=extra_classes)


def validate_fields(model: Model, other: Model, expression: tree.Expr) -> None:
    """Raise `ExpressionError` unless both models have the inputs of `other` and fields of `expression`."""
    names = [node.name for node in expression.walk() if isinstance(node, tree.FieldReference)]
    for name in dict.fromkeys([*other.spec.inputs, *names]):
        ours, theirs = _describe_field(model, name), _describe_field(other, name)
        if ours != theirs:
            raise ExpressionError(f"{name} is {ours} here, and {theirs} in the other model", FIELD_HINT)
        _validate_columns(model, other, name)
        if getattr(model.spec.inputs.get(name), "type", None) == "binary":
            _get_class_permutation(model, other, name)


def translate_expression(
    node: tree.Expr, model: Model, other: Model, outputs_only: bool = False
) -> tree.Expr:
    """Return the expression that means for `other` what `node` means for `model`, in its own class order."""
    if isinstance(node, tree.ClassValue) and node.name in model.spec.outputs:
        absent_value = max(node.class_values) + 1  # For a class that `model` lacks, and so never predicts.
        indices = match_classes(other, model, node.name)
        return replace(
            node, class_values=tuple(absent_value if i < 0 else node.class_values[i] for i in indices)
        )
    return _translate_node(node, model, other, outputs_only)


def _translate_node(node: tree.Expr, model: Model, other: Model, outputs_only: bool) -> tree.Expr:
    if not isinstance(node, tree.FieldReference):
        return node.map_children(lambda child: _translate_node(child, model, other, outputs_only))
    is_skipped = isinstance(node, tree.Missing) or (outputs_only and node.name in model.spec.inputs)
    if is_skipped or not model.fitted.get_classes(node.name):
        return node
    indices = _get_class_permutation(model, other, node.name)
    if indices == sorted(indices):
        return node
    match node:
        case tree.ClassEquals(_, index):
            return replace(node, index=indices[index])
        case tree.ClassValue(_, values):
            return replace(node, class_values=tuple(values[index] for index in np.argsort(indices)))
        case tree.Probability(size=None):
            return build_apply("-", build_constant(1), node)
        case tree.Logit(size=None):
            return build_apply("neg", node)
    return tree.Vector(tuple(tree.Element(node, index) for index in indices), size=node.size, text=node.text)


def match_classes(model: Model, other: Model, name: str) -> IndexArray:
    """Return the index in `other` of each class of the field `name` of `model`, or a negative number."""
    labels = model.fitted.get_classes(name)
    column = CategoricalColumn(labels, np.arange(len(labels), dtype=np.int32))
    return get_class_indices(column, other.fitted.get_classes(name)).astype(np.intp)


def _get_class_permutation(model: Model, other: Model, name: str) -> list[int]:
    indices: list[int] = match_classes(model, other, name).tolist()
    if sorted(indices) != list(range(len(other.fitted.get_classes(name)))):
        ours, theirs = (format_value(owner.fitted.get_classes(name)) for owner in (model, other))
        raise ExpressionError(
            f"{name} has the classes {ours} here, and {theirs} in the other model", FIELD_HINT
        )
    return indices


def _validate_columns(model: Model, other: Model, name: str) -> None:
    """Raise `ExpressionError` if the models read a column differently. A column may be renamed."""
    own_columns, other_columns = _list_columns(model, name), _list_columns(other, name)
    if own_columns == other_columns or len(own_columns) != len(other_columns):  # One has a column of lists.
        return
    own_used, other_used = (
        {column for key in (name, *owner.spec.inputs) for column in _list_columns(owner, key)}
        for owner in (model, other)
    )
    for ours, theirs in zip(own_columns, other_columns, strict=True):
        if ours != theirs and (ours in other_used or theirs in own_used):
            raise ExpressionError(
                f"for {name}, the other model reads the column {theirs!r} in place of {ours!r}",
                "Give each column the same field and position in both models.",
            )


def _list_columns(model: Model, name: str) -> list[str]:
    """Return the table columns of the field `name`. Without training rows, only the spec has a vector's."""
    field = model.spec.inputs.get(name) or model.spec.outputs[name]
    columns = model.fitted.vector_columns.get(name) or getattr(field, "columns", None)
    return columns if isinstance(columns, list) else [model.spec.get_column_name(name)]


def _describe_field(model: Model, name: str) -> str:
    """Return what two fields must share to be compared, such as `a vector input of 3 numbers`."""
    is_input = name in model.spec.inputs
    if (field := model.spec.inputs.get(name) or model.spec.outputs.get(name)) is None:
        return "absent"
    description = f"a {field.type} {'input' if is_input else 'output'}"
    if field.type == "image":
        return f"an image input of shape {list(field.image_shape)}"
    if field.type == "vector":
        stats = model.fitted.inputs[name] if is_input else model.fitted.outputs[name]
        description += f" of {getattr(stats, 'width', 0):,} numbers"
    if exposure := getattr(field, "exposure", None):
        description += f" with the exposure {exposure}"
    return description
