"""A table's sample weights, exposures, times and groups, validated with errors that locate the row."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnspec.data.core.classes import MISSING, get_class_indices, infer_classes
from nnspec.data.core.table import CategoricalColumn, ColumnData, Table
from nnspec.errors import Location, NnspecError, suggest_name
from nnspec.spec.auxiliary_columns import AuxiliaryColumn, find_field, get_exposure_columns, get_weight_column
from nnspec.spec.schema.outputs import LOG_LINK_LOSSES
from nnspec.spec.schema.spec import Spec

SAMPLE_WEIGHT_KEY = "sample weight"
"""Of the weights among a batch's targets. Like the key of an exposure, it cannot be an output's name."""


def get_exposure_key(output_name: str) -> str:
    return f"exposure of {output_name}"


def get_sample_weights(spec: Spec, table: Table) -> NDArray[np.float64] | None:
    """Return the weights `[rows]`, or `None` if `spec` has none."""
    column = get_weight_column(spec)
    return column and _get_nonnegative_values(table, column)


def get_exposures(spec: Spec, table: Table) -> dict[str, NDArray[np.float64]]:
    """Return `[rows, 1]` by output. The rows that a claim generates have none, and so predict the rate."""
    return {
        name: _get_nonnegative_values(table, column)[:, None]
        for name, column in get_exposure_columns(spec).items()
        if column in table.auxiliary_data
    }


def get_column_data(spec: Spec, table: Table, column: AuxiliaryColumn) -> ColumnData:
    """Return an auxiliary column of `table`, or the scalar input or output that it names."""
    if column in table.auxiliary_data:
        return table.auxiliary_data[column]
    if (name := find_field(spec, column.name)) is None:
        hint = suggest_name(column.name, table.source_columns or [*spec.inputs, *spec.outputs])
        raise NnspecError(f"no column is named {column.name!r}", hint, Location(table.source))
    data = table.column_data[name]
    if not isinstance(data, CategoricalColumn) and data.shape[1] > 1:
        message = f"{name} is a vector, which can neither order nor group rows"
        raise NnspecError(message, "Name one of its columns.", Location(table.source))
    return data


def get_groups(spec: Spec, table: Table, column: AuxiliaryColumn) -> CategoricalColumn:
    """Return each row's group, among sorted labels that all occur. Spellings are merged as for a class."""
    data = get_column_data(spec, table, column)
    if isinstance(data, CategoricalColumn):
        labels = infer_classes(data)
        return CategoricalColumn(labels, get_class_indices(data, labels))
    values = data[:, 0].astype(float)
    numbers = np.unique(values[~np.isnan(values)])
    codes = np.where(np.isnan(values), MISSING, numbers.searchsorted(values)).astype(np.int32)
    return CategoricalColumn([int(value) if value % 1 == 0 else value for value in numbers.tolist()], codes)


def get_order_values(spec: Spec, table: Table, column: AuxiliaryColumn) -> NDArray[Any]:
    """Return each row's number or timestamp `[rows]`."""
    data = get_column_data(spec, table, column)
    if isinstance(data, CategoricalColumn):
        groups = get_groups(spec, table, column)
        if any(isinstance(label, str) for label in groups.values):
            message = f"order_by needs numbers or dates, and {column.name} has classes or texts"
            raise NnspecError(message, "Make it a date or a number input.", Location(table.source))
        data = np.array([*groups.values, np.nan])[groups.codes, None]
    hint = "Give every row a time, since `order_by` decides its split."
    _validate_rows(table, column.name, data, ~np.isnan(data), "a number or a date", hint)
    if _ends_with_year(data[:, 0]):
        message = f"{column.name} has numbers that may be dates with the year last, such as {data[0, 0]:.8g}"
        hint = "Write the dates as 2024-01-31, or read them as a date input with a `format`."
        raise NnspecError(message, hint, Location(table.source))
    return data[:, 0]


def _ends_with_year(values: NDArray[Any]) -> bool:
    """Return whether all `values` have the form `3.2021` or `31012021`, whose order is not that of time."""
    digits = np.round(values.astype(float) * (10_000 if values.max() < 13 else 1))
    prefixes, years = np.divmod(digits, 10_000)
    fields = np.divmod(prefixes, 100)
    is_day_and_month = (np.minimum(*fields) >= 1) & (np.minimum(*fields) <= 12) & (np.maximum(*fields) <= 31)
    is_month = (values < 13) & (prefixes >= 1)
    is_date = (is_month | is_day_and_month) & (years >= 1900) & (years < 2100)
    return bool(is_date.all() and np.ptp(prefixes) > 0)


def validate_log_link_targets(spec: Spec, table: Table) -> None:
    """Raise at the first target that is outside the support of its output's loss."""
    for name, output in spec.outputs.items():
        if output.loss in LOG_LINK_LOSSES:
            targets, is_gamma = table.get_numeric(name), output.loss == "gamma"
            expected = f"{'above 0' if is_gamma else '0 or more'} for the loss {output.loss}"
            hint = "Correct it, or list it under `missing`." + " `loss: tweedie` allows 0." * is_gamma
            _validate_rows(table, name, targets, targets > 0 if is_gamma else targets >= 0, expected, hint)


def _get_nonnegative_values(table: Table, column: AuxiliaryColumn) -> NDArray[np.float64]:
    values = np.asarray(table.auxiliary_data[column], float)
    hint = f"Give every row its {column.kind}."
    _validate_rows(table, f"the {column.kind} {column.name}", values, values >= 0, "0 or more", hint)
    return values[:, 0]


def _validate_rows(
    table: Table, subject: str, values: NDArray[Any], is_valid: NDArray[np.bool_], expected: str, hint: str
) -> None:
    """Raise at the first of `values` `[rows, width]` where `is_valid` is false."""
    if not is_valid.all():
        row, index = np.argwhere(~is_valid)[0].tolist()
        actual = "missing" if np.isnan(values[row, index]) else f"{values[row, index]:g}"
        raise NnspecError(f"{subject} is {actual}, expected {expected}", hint, table.get_location(row))
