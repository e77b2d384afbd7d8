"""Group numeric columns into vector inputs."""

import re
from fnmatch import fnmatchcase

from nnspec.data.defaults import MAX_TABULAR_COLUMNS
from nnspec.data.schema_inference.cross_column import add_sentinels
from nnspec.data.schema_inference.fields import (
    CONSTANT_REASON,
    InferredField,
    get_non_numeric_values,
    is_numeric_column,
)
from nnspec.data.schema_inference.profiling import ColumnProfile
from nnspec.spec.name_matching import expand_name_ranges

MIN_VECTOR_SIZE = 10


def group_vector_columns(
    fields: dict[str, InferredField],
    columns: dict[str, ColumnProfile],
    all_names: list[str],
    sentinels: dict[str, int],
) -> dict[str, InferredField]:
    """Return `fields` with each group of columns replaced by one vector, keyed by the group's first column.

    A group is a family of numbered columns, or all other plain numbers if there are very many.
    """
    candidates = [
        name for name, field in fields.items() if field.document or field.comment == CONSTANT_REASON
    ]
    groups = _group_numbered_columns([columns[name] for name in candidates])
    grouped_names = {name for names in groups.values() for name in names}
    ungrouped_numbers = [
        name for name in fields if fields[name].document == {"type": "number"} and name not in grouped_names
    ]
    if len(ungrouped_numbers) > MAX_TABULAR_COLUMNS:
        groups["numbers"] = ungrouped_numbers
    absorbed_names = {name for names in groups.values() for name in names[1:]}
    vectors = {
        names[0]: _build_vector(pattern, names, all_names, sentinels) for pattern, names in groups.items()
    }
    return {name: field for name, field in (fields | vectors).items() if name not in absorbed_names}


def format_column_range(names: list[str]) -> str | None:
    """Return a range such as `x1..x9` that expands to exactly `names`, or `None`."""
    name_range = f"{names[0]}..{names[-1]}"
    return name_range if expand_name_ranges([name_range]) == names else None


def _group_numbered_columns(columns: list[ColumnProfile]) -> dict[str, list[str]]:
    """Group the numeric columns whose names differ only in digits, keyed by a glob such as `pixel*`."""
    groups: dict[str, list[str]] = {}
    for column in columns:
        if (
            re.search("[0-9]", column.name)
            and is_numeric_column(column)
            and not get_non_numeric_values(column)
        ):
            groups.setdefault(re.sub("[0-9]+", "*", column.name), []).append(column.name)
    return {pattern: names for pattern, names in groups.items() if len(names) >= MIN_VECTOR_SIZE}


def _build_vector(
    pattern: str, names: list[str], all_names: list[str], sentinels: dict[str, int]
) -> InferredField:
    # The glob is used only if it matches no other column, since that could be the target.
    matches = [name for name in all_names if fnmatchcase(name.casefold(), pattern.casefold())]
    selector = pattern if matches == names and pattern != "*" else format_column_range(names) or names
    stem = re.sub(r"[\W_]*\*[\W_]*", "", pattern) or "x"
    inferred = InferredField({"type": "vector", "columns": selector, "size": len(names)}, stem=stem)
    if vector_sentinels := sorted({sentinels[name] for name in names if name in sentinels}):
        add_sentinels(inferred, vector_sentinels)
    return inferred
