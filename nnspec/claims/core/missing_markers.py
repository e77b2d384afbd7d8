"""The values that only one of the two models of an `equivalent` claim reads as missing.

A point holds a missing value as NaN, so it cannot be missing for one model and a number for the other.
"""

from nnspec.claims.core.domain import format_date
from nnspec.claims.core.formatting import format_value
from nnspec.claims.core.space import Space
from nnspec.data.core.classes import get_numeric_labels, normalize_label
from nnspec.data.readers.dates import parse_date_markers
from nnspec.data.readers.literals import CATEGORICAL_NULL_VALUES, NUMERIC_NULL_VALUES
from nnspec.spec.expressions.syntax import ExpressionError
from nnspec.spec.schema.base import Label
from nnspec.spec.schema.spec import Spec


def is_missing_label(spec: Spec, name: str, label: Label | None) -> bool:
    """Return whether `predict` reads `label` as a missing value of the binary or category input `name`."""
    normalized = "" if label is None else normalize_label(label)
    if normalized in map(normalize_label, spec.get_null_values(name)):
        return True
    if classes := getattr(spec.inputs[name], "classes", None):
        return normalized in NUMERIC_NULL_VALUES and normalized not in map(normalize_label, classes)
    return normalized in CATEGORICAL_NULL_VALUES


def validate_markers(
    spec: Spec, other: Spec, name: str, space: Space, other_classes: list[Label] | None
) -> None:
    """Raise `ExpressionError` if only one model reads a value of the input `name` in `space` as missing.

    Args:
        spec: Of the checked model. Each of its markers is a value of `space` if that allows a missing one.
        other: Of the saved model.
        name: An input of both.
        space: The dimensions of `name` in the claim's domain.
        other_classes: The classes of `name` in the saved model, or `None` if it is numeric.
    """
    allows_missing = space.allows_missing.any()
    if other_classes:
        for label in [*spec.get_null_values(name), *other_classes] if allows_missing else []:
            if is_missing_label(spec, name, label) and not is_missing_label(other, name, label):
                raise _make_error("this", name, format_value(label))
        return
    ours, theirs = _get_numeric_markers(spec, name), _get_numeric_markers(other, name)
    for marker in sorted(ours.keys() ^ theirs.keys()):
        is_in_range = ((space.lower <= marker) & (marker <= space.upper)).any()
        if is_in_range or (marker in ours and allows_missing):
            raise _make_error("this" if marker in ours else "the other", name, (ours | theirs)[marker])


def _get_numeric_markers(spec: Spec, name: str) -> dict[float, str]:
    """Return the text of each number, or of each date in Unix seconds, that marks `name` as missing."""
    null_values, input_spec = spec.get_null_values(name), spec.inputs[name]
    timestamps = parse_date_markers(null_values, input_spec.format, None) if input_spec.type == "date" else []
    numbers = {float(label): format_value(label) for label in get_numeric_labels(null_values)}
    return numbers | {timestamp: str(format_date(timestamp)) for timestamp in timestamps}


def _make_error(owner: str, name: str, marker: str) -> ExpressionError:
    return ExpressionError(
        f"only {owner} model reads {name} = {marker} as a missing value",
        "Give both the same `missing`, or exclude it with `where`, by a range or by `not missing(...)`.",
    )
