"""Extend an inferred spec so that it reads the test table. Test rows add null values, but set no type."""

from pathlib import Path

from nnspec.data.core.classes import UNSEEN, get_class_indices
from nnspec.data.core.table import Table
from nnspec.data.encoding import validate_class_indices
from nnspec.data.readers.column_names import ColumnResolver, ReadRequest
from nnspec.data.readers.sources import read_raw_batches
from nnspec.data.readers.tables import convert_to_tables
from nnspec.data.schema_inference.fields import (
    InferredField,
    get_non_numeric_values,
    infer_number_field,
    is_numeric_column,
)
from nnspec.data.schema_inference.inferred_spec import InferredSpec
from nnspec.data.schema_inference.profiling import profile_columns
from nnspec.spec.loading import load_spec
from nnspec.spec.schema.read_options import ReadOptions


def reconcile_test_table(inferred_spec: InferredSpec, path: Path, options: ReadOptions) -> None:
    """List the table's invalid numbers under `missing`, and raise any error that training would raise."""
    options = options.model_copy(update={"names": options.names or inferred_spec.column_names})
    _add_null_values(inferred_spec, path, options)
    spec = load_spec(inferred_spec.to_document()).model_copy(update={"data": options})
    request = ReadRequest(options, spec, column_formats=inferred_spec.column_formats)
    ((name, output),) = inferred_spec.outputs.items()
    for batch in read_raw_batches(path, request):
        for table in convert_to_tables(batch, spec, request):
            _reconcile_classes(name, output, table)


def _add_null_values(inferred_spec: InferredSpec, path: Path, options: ReadOptions) -> None:
    fields = inferred_spec.get_fields_by_column()
    number_fields = {name: inferred for name, inferred in fields.items() if inferred.type == "number"}
    if not number_fields:
        return
    request = ReadRequest(options, extra_columns=list(fields), column_formats=inferred_spec.column_formats)
    columns, _ = profile_columns(read_raw_batches(path, request), options.missing)
    resolver = ColumnResolver(list(columns), str(path))
    for name, inferred in number_fields.items():
        column = columns[resolver.get_column(name)]
        new_values = set(get_non_numeric_values(column)) - set(inferred.document.get("missing", ()))
        if new_values and is_numeric_column(column):
            inferred.add_missing_values(sorted(map(str, new_values)))
            inferred.add_warning(f"in {path.name}, {infer_number_field(column).warning}")


def _reconcile_classes(name: str, output: InferredField, table: Table) -> None:
    """Remove a category's `classes` if `table` has a new one, so that it counts as a misclassification."""
    if not (classes := output.document.get("classes")):
        return
    indices = get_class_indices(table.get_categorical(name), classes)
    if output.type == "binary":
        validate_class_indices(table, name, indices, classes)
    elif UNSEEN in indices:
        del output.document["classes"]
        location = table.get_location(int((indices == UNSEEN).argmax()))
        output.add_warning(f"has a class at {location} that no training row has")
