"""Remove from a spec's document the inline data that must not be stored in a model file or a report."""

from copy import deepcopy
from typing import Any

from nnspec.data.readers.column_names import ColumnResolver, ReadRequest
from nnspec.errors import NnspecError
from nnspec.spec.schema.data import InlineSource
from nnspec.spec.schema.spec import Spec


def remove_unused_columns(spec: Spec) -> dict[str, Any]:
    """Return a copy of the spec's document whose inline rows have only input and output columns."""
    document = dict(spec.source.document)
    if "data" in document:
        document["data"] = deepcopy(document["data"])
    for split, source in spec.data:
        if not isinstance(source, InlineSource):
            continue
        names = list(dict.fromkeys(name for row in source.rows for name in row))
        resolver, request = ColumnResolver(names, spec.source.file), ReadRequest(spec.data, spec, "optional")
        try:
            used_names = {names[index] for index in resolver.get_used_indices(request)}
        except NnspecError:  # These rows lack an input, so the spec cannot read them at all.
            del document["data"][split]
        else:
            document["data"][split]["rows"] = [
                {name: value for name, value in row.items() if name in used_names} for row in source.rows
            ]
    return document


def redact_inline_rows(spec: Spec) -> dict[str, Any]:
    """Remove the unused columns and, if the spec has a text input, all inline rows."""
    document = remove_unused_columns(spec)
    for split, source in spec.data:
        if spec.has_text and isinstance(source, InlineSource):
            document["data"].pop(split, None)
    return document
