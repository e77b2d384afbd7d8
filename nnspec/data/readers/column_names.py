"""Resolution of a spec's inputs and outputs to the column names of a table."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Literal

from nnspec.data.core.classes import get_natural_sort_key
from nnspec.errors import Location, NnspecError, Problem, suggest_name
from nnspec.spec.auxiliary_columns import (
    AuxiliaryColumn,
    find_field,
    get_exposure_columns,
    get_weight_column,
    list_selection_columns,
)
from nnspec.spec.name_matching import NAME_RANGE, UNIT_SUFFIX, expand_name_ranges, normalize_name
from nnspec.spec.schema.base import Label
from nnspec.spec.schema.columns import MultiColumnField
from nnspec.spec.schema.inputs import InputSpec
from nnspec.spec.schema.outputs import OutputSpec
from nnspec.spec.schema.read_options import ReadOptions
from nnspec.spec.schema.spec import Spec

OutputMode = Literal["required", "optional", "none"]

DUPLICATE_NAME = re.compile(r"(.*) #[0-9]+", re.DOTALL)


def get_default_name(index: int) -> str:
    return f"column{index + 1}"


def deduplicate_names(header: Iterable[object]) -> list[str]:
    """Return unique names: in the third column, a blank becomes `column3` and a second `age` `age #3`."""
    names: dict[str, None] = {}
    for index, cell in enumerate(header):
        name = ("" if cell is None else str(cell).strip()) or get_default_name(index)
        while name in names:
            name = f"{name} #{index + 1}"
        names[name] = None
    return list(names)


@dataclass(frozen=True)
class ReadRequest:
    """The columns and options of a read. During schema inference `spec` is None."""

    options: ReadOptions
    spec: Spec | None = None
    outputs: OutputMode = "required"
    vector_columns: Mapping[str, list[str]] = field(default_factory=dict)
    """The columns that each vector was read from in training."""
    extra_columns: Sequence[str] = ()
    """Columns to read in addition to those of `spec`."""
    column_formats: Mapping[str, str] | None = None
    """The number and date formats of the training data. None while the training data is read."""
    training_classes: Mapping[str, Sequence[Label]] = field(default_factory=dict)
    """The classes of each input and output in the training data, if they are known."""

    @property
    def field_specs(self) -> dict[str, InputSpec | OutputSpec]:
        return {**self.spec.inputs, **self.spec.outputs} if self.spec else {}

    @cached_property
    def auxiliary_columns(self) -> dict[AuxiliaryColumn, bool]:
        """Whether each auxiliary column is required. Prediction needs only exposures."""
        if self.spec is None:
            return {}
        columns = dict.fromkeys(get_exposure_columns(self.spec).values(), True)
        if self.outputs == "none":
            return columns
        if weight_column := get_weight_column(self.spec):
            columns[weight_column] = self.outputs == "required"
        return columns | dict.fromkeys(list_selection_columns(self.spec), False)

    @cached_property
    def input_patterns(self) -> list[str]:
        return self.get_name_patterns(self.spec.inputs) if self.spec else list(self.extra_columns)

    @cached_property
    def name_patterns(self) -> list[str]:
        """The column names and glob patterns that identify a header row."""
        return self.input_patterns + (self.get_name_patterns(self.spec.outputs) if self.spec else [])

    @cached_property
    def null_values(self) -> set[str]:
        """The case-folded `missing` values of all columns."""
        field_values = [value for field_spec in self.field_specs.values() for value in field_spec.missing]
        return {str(value).casefold() for value in self.options.missing + field_values}

    def get_name_patterns(self, field_specs: Mapping[str, InputSpec | OutputSpec]) -> list[str]:
        patterns = []
        for name, field_spec in field_specs.items():
            if isinstance(field_spec, MultiColumnField):
                patterns += self.get_known_columns(name, field_spec) or [
                    str(field_spec.columns or f"{name}*")
                ]
            else:
                patterns.append(field_spec.column or name)
        return patterns

    def get_known_columns(self, name: str, vector: MultiColumnField) -> list[str]:
        """Return a vector's columns if training, a list or a name range determines them, and else `[]`."""
        if training_columns := self.vector_columns.get(name):
            return training_columns
        if isinstance(vector.columns, str):
            return expand_name_ranges([vector.columns]) if NAME_RANGE.fullmatch(vector.columns) else []
        return vector.columns or []


class ColumnResolver:
    """Looks up a table's columns: by exact name, then by normalised name, then without a unit suffix."""

    def __init__(self, names: list[str], source: str) -> None:
        self.names, self.source = names, source
        self._name_set = set(names)

    def find_column(self, name: str) -> str | None:
        """Return the column that matches `name`, or None. Raise if several match."""
        if name in self._name_set and name not in self._duplicated_names:
            return name
        key = normalize_name(name)
        matches = self._by_normalized_name.get(key) or self._by_name_without_unit.get(key) or []
        if len(matches) > 1:
            positions = " and ".join(str(self.names.index(match) + 1) for match in matches[:5])
            message = f"columns {positions} could each be {name!r}"
            raise NnspecError(message, "Rename or remove all but one.", Location(self.source))
        return matches[0] if matches else None

    def get_column(self, name: str) -> str:
        if (column := self.find_column(name)) is None:
            raise NnspecError(
                f"no column is named {name!r}", suggest_name(name, self.names), Location(self.source)
            )
        return column

    def get_used_indices(self, request: ReadRequest) -> list[int]:
        """Return the indices of the columns that `request` reads."""
        if request.spec is None:
            return list(range(len(self.names)))
        used_names = set(map(self.get_column, request.extra_columns))
        for columns in self.resolve_fields(request.spec, request).values():
            used_names.update([columns] if isinstance(columns, str) else columns)
        used_names.update(self.resolve_auxiliary_columns(request.spec, request).values())
        return [index for index, name in enumerate(self.names) if name in used_names]

    def resolve_auxiliary_columns(self, spec: Spec, request: ReadRequest) -> dict[AuxiliaryColumn, str]:
        """Map each auxiliary column to its name in the table. An absent one is omitted, unless required."""
        columns = {}
        for column, is_required in request.auxiliary_columns.items():
            field_name = find_field(spec, column.name)
            name = field_name and self.find_column(spec.get_column_name(field_name))
            if name := name or self.find_column(column.name):
                columns[column] = name
            elif is_required:
                message = f"no column is named {column.name!r}, which holds each row's {column.kind}"
                hint = f"{suggest_name(column.name, self.names)} Add it, with 1 for a unit {column.kind}."
                raise NnspecError(message, hint.strip(), Location(self.source))
        return columns

    def resolve_fields(self, spec: Spec, request: ReadRequest) -> dict[str, str | list[str]]:
        """Map each input and output to its column, or to a list for a vector with a column per element."""
        field_specs = {**spec.inputs, **({} if request.outputs == "none" else spec.outputs)}
        columns: dict[str, str | list[str]] = {}
        problems: list[Problem] = []
        for name, field_spec in field_specs.items():
            try:
                if isinstance(field_spec, MultiColumnField):
                    columns[name] = self._resolve_vector(name, field_spec, request)
                elif (column := field_spec.column) is None:
                    columns[name] = self.get_column(name)
                else:
                    columns[name] = (
                        self.find_column(column) or self.find_column(name) or self.get_column(column)
                    )
            except NnspecError as error:
                if name in spec.inputs or request.outputs == "required":
                    problems += error.problems
        if problems:
            raise NnspecError.from_problems(problems[:10])
        return columns

    def _resolve_vector(self, name: str, vector: MultiColumnField, request: ReadRequest) -> str | list[str]:
        known_columns = request.get_known_columns(name, vector)
        has_element_columns = (
            known_columns and known_columns != [name] and self.find_column(known_columns[-1])
        )
        if (
            name in self._name_set
            and not has_element_columns
            and self._match_pattern(name, vector) in ([], [name])
        ):
            return name
        if known_columns:
            return [self.get_column(column) for column in known_columns]
        other_fields = {key: other for key, other in request.field_specs.items() if key != name}
        reserved_names = set(map(normalize_name, request.get_name_patterns(other_fields)))
        if request.spec is not None:
            factors = (get_weight_column(request.spec), *get_exposure_columns(request.spec).values())
            reserved_names.update(normalize_name(column.name) for column in factors if column)
        columns = [
            column
            for column in self._match_pattern(name, vector)
            if normalize_name(column) not in reserved_names
        ]
        if not columns and (list_column := self.find_column(name)):
            return list_column
        if not columns or vector.size not in (None, len(columns)):
            pattern = vector.columns or f"{name}0, {name}1, ..."
            raise NnspecError(
                f"{name} needs {vector.size or 'some'} column(s) named {pattern}, "
                f"and there are {len(columns)}",
                suggest_name(pattern, self.names),
                Location(self.source),
            )
        # Columns that differ only in their digits are sorted by number. Others keep the table's order.
        is_numbered = len({re.sub("[0-9]+", "0", normalize_name(column)) for column in columns}) == 1
        return (
            sorted(columns, key=lambda column: get_natural_sort_key(column)[:2]) if is_numbered else columns
        )

    def _match_pattern(self, name: str, vector: MultiColumnField) -> list[str]:
        """Return the columns that match the glob `vector.columns` or, without one, `name` plus a number."""
        if isinstance(glob := vector.columns, str):
            return [column for column in self.names if fnmatchcase(column.casefold(), glob.casefold())]
        pattern = rf"{re.escape(normalize_name(name))}\d+"
        return [column for column in self.names if re.fullmatch(pattern, normalize_name(column))]

    @cached_property
    def _duplicated_names(self) -> set[str]:
        return {match[1] for name in self.names if " #" in name and (match := DUPLICATE_NAME.fullmatch(name))}

    @cached_property
    def _by_normalized_name(self) -> dict[str, list[str]]:
        return self._group_names(
            DUPLICATE_NAME.sub(r"\1", name) if " #" in name else name for name in self.names
        )

    @cached_property
    def _by_name_without_unit(self) -> dict[str, list[str]]:
        return self._group_names(UNIT_SUFFIX.sub("", name) for name in self.names)

    def _group_names(self, keys: Iterable[str]) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for name, key in zip(self.names, keys, strict=True):
            groups.setdefault(normalize_name(key), []).append(name)
        return groups
