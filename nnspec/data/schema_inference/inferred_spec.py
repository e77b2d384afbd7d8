"""Infer the inputs, hidden layers and output of a spec from a table."""

import keyword
import unicodedata
from dataclasses import dataclass, field
from typing import Any

from nnspec.data import defaults
from nnspec.data.readers.batch import SourceMetadata
from nnspec.data.readers.column_names import (
    DUPLICATE_NAME,
    ColumnResolver,
    ReadRequest,
    get_default_name,
)
from nnspec.data.readers.sources import read_raw_batches
from nnspec.data.schema_inference.augmentation import infer_augmentation
from nnspec.data.schema_inference.cross_column import (
    apply_missing_sentinel,
    find_missing_sentinels,
    is_target_leak,
)
from nnspec.data.schema_inference.fields import EMPTY_REASON, InferredField, count_classes
from nnspec.data.schema_inference.inputs import infer_input_field
from nnspec.data.schema_inference.leakage import Leak, find_leaks
from nnspec.data.schema_inference.output import infer_output_field
from nnspec.data.schema_inference.profiling import ColumnProfile, profile_columns
from nnspec.data.schema_inference.time_order import find_time_column
from nnspec.data.schema_inference.vectors import group_vector_columns
from nnspec.data.streaming import MAX_IN_MEMORY_CELLS
from nnspec.errors import Location, NnspecError
from nnspec.spec.name_matching import normalize_name
from nnspec.spec.schema.read_options import ReadOptions


@dataclass
class InferredSpec:
    row_count: int
    inputs: dict[str, InferredField] = field(default_factory=dict)
    outputs: dict[str, InferredField] = field(default_factory=dict)
    excluded_columns: dict[str, str] = field(default_factory=dict)
    """The reason for each exclusion, by column name."""
    column_names: list[str] | None = None
    """The column names, if the table has no header."""
    labeled_row_count: int = 0
    """The number of rows whose target is not missing. Training drops the others."""
    majority_fraction: float = 0.0
    """The fraction of the rows in the output's most frequent class."""
    column_formats: dict[str, str] = field(default_factory=dict)
    augmentation: dict[str, Any] | None = None
    leaks: list[Leak] = field(default_factory=list)
    time_input: str | None = None
    """The input by which the rows are ordered in time."""

    def to_document(self) -> dict[str, Any]:
        inputs = {name: inferred.document for name, inferred in self.inputs.items()}
        outputs = {name: inferred.document for name, inferred in self.outputs.items()}
        hidden = defaults.get_default_hidden_layers(inputs, self.row_count)
        settings = defaults.get_default_training(inputs)
        settings |= {"augmentation": self.augmentation} if self.augmentation else {}
        training = {"training": settings} if settings else {}
        return {"inputs": inputs, "hidden": hidden, "outputs": outputs} | training

    def get_fields_by_column(self) -> dict[str, InferredField]:
        fields = self.inputs | self.outputs
        return {inferred.document.get("column", name): inferred for name, inferred in fields.items()}

    def assign_field_name(self, column: str, inferred: InferredField) -> str:
        """Return an unused identifier. If it differs from `column`, add a `column` key to `inferred`."""
        name = _to_identifier(inferred.stem or column)
        while keyword.iskeyword(name) or name in self.inputs or name in self.outputs:
            name += "_"
        if inferred.type != "vector" and name != column:
            inferred.document = {"type": inferred.type, "column": column} | inferred.document
        if inferred.type == "vector" and not inferred.stem and normalize_name(name) != normalize_name(column):
            message = f"a list column is matched by its input's name, and {column!r} is not a valid name"
            raise NnspecError(message, f"Rename the column, for example to {name}.")
        return name


def _to_identifier(column: str) -> str:
    name = unicodedata.normalize("NFKC", column)
    if not name.isidentifier():
        cleaned = "".join(character if f"x{character}".isidentifier() else " " for character in name.lower())
        name = "_".join(cleaned.split())
    return name if name.isidentifier() else f"x{name}"


def infer_spec(
    data: Any, target: str | int, type: str | None = None, *, keep_all: bool = False
) -> dict[str, Any]:
    """Return the `inputs`, `hidden` and `outputs` for a table: a path, frame, dict of columns or array.

    `target` names the column to predict, and `type` may declare it a number, a binary or a category.
    Identifiers, constant columns and copies of the target are excluded, unless `keep_all` is set.
    For images with classes, `training` holds an augmentation.
    """
    return build_inferred_spec(data, str(target), type, ReadOptions(), keep_all).to_document()


def build_inferred_spec(
    data: Any, target: str, target_type: str | None, options: ReadOptions, keep_all: bool = False
) -> InferredSpec:
    request = ReadRequest(options, extra_columns=[] if target in ("first", "last") else [target])
    columns, row_count = profile_columns(read_raw_batches(data, request), options.missing)
    metadata, names = next(iter(columns.values())).first_batch.metadata, list(columns)
    sentinels = {} if keep_all else find_missing_sentinels(columns)
    target_column = columns.pop(_resolve_target(target, metadata, names))
    output = apply_missing_sentinel(infer_output_field(target_column, target_type), target_column, sentinels)
    result = InferredSpec(row_count, column_names=None if metadata.has_header else names)
    result.outputs[result.assign_field_name(target_column.name, output)] = output
    result.labeled_row_count = target_column.numeric_count if output.type == "number" else row_count
    if output.type in ("binary", "category"):
        counts = count_classes(target_column).values()
        result.labeled_row_count = sum(counts)
        result.majority_fraction = max(counts) / sum(counts)
    duplicate_names = _find_duplicate_names(names)

    def infer_input(column: ColumnProfile, can_exclude: bool) -> InferredField:
        if column.name in duplicate_names:
            return InferredField(comment="two columns have this name; rename one")
        if can_exclude and is_target_leak(column, target_column, output.type):
            return InferredField(comment="a copy of the target, which would leak it")
        return apply_missing_sentinel(infer_input_field(column, can_exclude), column, sentinels)

    # If the exclusions leave no input, infer again without them.
    for can_exclude in (False,) if keep_all else (True, False):
        ungrouped_fields = {name: infer_input(column, can_exclude) for name, column in columns.items()}
        fields = group_vector_columns(ungrouped_fields, columns, names, sentinels)
        if any(inferred.document for inferred in fields.values()):
            break
    if output.type != "vector":
        result.leaks = find_leaks(ungrouped_fields, columns, target_column, output.type == "number")
    # A split by time needs all rows in memory.
    may_be_streamed = row_count * len(names) > MAX_IN_MEMORY_CELLS
    time_column = None if may_be_streamed else find_time_column(fields, columns)
    for name, inferred in fields.items():
        if inferred.document:
            input_name = result.assign_field_name(name, inferred)
            result.inputs[input_name] = inferred
            if name == time_column:
                result.time_input = input_name
        elif not (inferred.comment == EMPTY_REASON and name == get_default_name(names.index(name))):
            result.excluded_columns[name] = inferred.comment
    result.column_formats = metadata.column_formats
    if not result.inputs:
        reasons = [f"; {name} is {reason}" for name, reason in result.excluded_columns.items()]
        message = f"no column besides the target can be an input{''.join(reasons[:5])}"
        raise NnspecError(message, "Check the separator and the header.", Location(metadata.source))
    options = options.model_copy(update={"names": options.names or result.column_names})
    result.augmentation = infer_augmentation(result.to_document(), data, options)
    return result


def _resolve_target(target: str, metadata: SourceMetadata, names: list[str]) -> str:
    """Return the name of the column that `target` selects: a name, `first`, `last` or a 1-based index."""
    resolver = ColumnResolver(names, metadata.source)
    names_by_position = {str(position): name for position, name in enumerate(names, 1)}
    names_by_position |= {"first": names[0], "last": names[-1]}
    if name := resolver.find_column(target) or names_by_position.get(target):
        return name
    if not metadata.has_header and names[0] == get_default_name(0):
        message = f"this table has no header, so no column is named {target!r}"
        hint = "Give --target first, last or a column's number from 1, or name them all: --names a,b,c"
        raise NnspecError(message, hint, Location(metadata.source))
    return resolver.get_column(target)


def _find_duplicate_names(names: list[str]) -> set[str]:
    """Return the names, such as `age` and `age #3`, that were identical in the header."""
    matches = filter(None, map(DUPLICATE_NAME.fullmatch, names))
    return {name for match in matches if match[1] in names for name in (match[0], match[1])}
