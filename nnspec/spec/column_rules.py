"""Cross-field validation of the columns that a spec reads."""

from collections.abc import Iterator

from nnspec.spec.auxiliary_columns import find_field, get_exposure_columns
from nnspec.spec.schema.base import KeyPath, ValidationIssue
from nnspec.spec.schema.data import GeneratedSource
from nnspec.spec.schema.spec import Spec


def validate_names(spec: Spec) -> Iterator[ValidationIssue]:
    """Yield an issue for each output that has the name or the column of an input."""
    input_columns = set(map(spec.get_column_name, spec.inputs))
    for name in spec.outputs:
        if name in spec.inputs:
            yield ValidationIssue(
                ("outputs", name), f"an input is also named {name!r}", "Rename one of them."
            )
        elif (column := spec.get_column_name(name)) in input_columns:
            yield ValidationIssue(
                ("outputs", name), f"an input reads the target column {column!r}", "Remove that input."
            )


def validate_row_factors(spec: Spec) -> Iterator[ValidationIssue]:
    """Yield an issue for each weight or exposure that the rows cannot supply, or that reveals a target."""
    paths: list[KeyPath] = [("data", "sample_weight")] if spec.data.sample_weight else []
    for name, column in get_exposure_columns(spec).items():
        paths.append(("outputs", name, "exposure"))
        if find_field(spec, column.name) in spec.outputs:
            message = f"{column.name} is the target of an output, so it is unknown at prediction"
            yield ValidationIssue(paths[-1], message, "Name a column such as a duration or a population.")
    if any(isinstance(source, GeneratedSource) for _, source in spec.data):
        yield from (
            ValidationIssue(path, "generated rows have no such column", "Remove it.") for path in paths
        )
