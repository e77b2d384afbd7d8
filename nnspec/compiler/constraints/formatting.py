"""Text about a model's constraints, and about claims that contradict each other."""

from collections.abc import Iterator
from datetime import UTC, datetime

from nnspec.compiler.constraints.variables import list_states
from nnspec.data.preprocessing_state import PreprocessingState
from nnspec.errors import NnspecError
from nnspec.spec.schema.spec import Spec
from nnspec.verification.arithmetic.formulas import Point

RELATIONS = {1: "increases with", -1: "decreases with", 0: "ignores"}


def format_constraints(spec: Spec, fitted: PreprocessingState) -> list[str]:
    """Return the lines that describe the constraint layers and the sign constraints, if there are any."""
    if (state := fitted.constraints) is None:
        return []
    labels = list(_list_logit_labels(spec, fitted))
    lines = ["Enforced by construction: " + "; ".join(state.claims)]
    for column in sorted({bound.column for bound in state.bounds}):
        bounds = [bound for bound in state.bounds if bound.column == column]
        lower_count = sum(bound.side == "lower" for bound in bounds)
        guarded_count = sum(bool(bound.limits[0].distances) for bound in bounds)
        counts = f"{lower_count} lower and {len(bounds) - lower_count} upper bound(s)"
        lines.append(f"  {labels[column]} is clamped by {counts}, {guarded_count} of them conditional")
    for direction in state.directions:
        element = "" if direction.element is None else f"[{direction.element}]"
        relation = f"{RELATIONS[direction.sign]} {direction.input}{element}"
        lines.append(f"  {labels[direction.column]} {relation}, by constraints on the weights")
    return lines


def make_contradiction_error(
    spec: Spec, fitted: PreprocessingState, claims: set[str], point: Point, is_tie: bool
) -> NnspecError:
    """Return the error for `claims` that conflict at `point`. The name "" stands for `monotone` keys."""
    names = [name for name in spec.claims if name in claims]
    subjects = [*map(repr, names), *(["the `monotone` key"] if "" in claims else [])]
    values = ", ".join(_format_inputs(spec, fitted, point))
    location = f"at {values}" if values else "at every input"
    if is_tie:
        message = f"{' and '.join(subjects)} leave no room for float32 rounding {location}"
        hint = "Widen one of the bounds slightly, give an equality a `within`, or narrow a `where`."
    else:
        message = f"no output satisfies {' and '.join(subjects)} {location}"
        hint = (
            "Change a bound or a `where`. A strict `where` includes its boundary, "
            "unless the input has `integer: true`."
        )
    return spec.make_error(("claims", names[-1]), f"enforced claims contradict each other: {message}", hint)


def _list_logit_labels(spec: Spec, fitted: PreprocessingState) -> Iterator[str]:
    for name, output in spec.outputs.items():
        stats = fitted.outputs[name]
        if output.type in ("number", "binary"):
            yield name
        else:
            labels = range(stats.width) if stats.kind == "numbers" else stats.classes
            yield from (f"{name}[{label}]" for label in labels)


def _format_inputs(spec: Spec, fitted: PreprocessingState, point: Point) -> Iterator[str]:
    for variable, value in point.items():
        kind, name, position = variable
        if kind == "state" and variable == max(list_states(fitted, name), key=lambda state: point[state]):
            labels = [*map(repr, fitted.get_classes(name)), "(missing)", "(unseen)"]
            yield f"{name} = {labels[position]}"
        elif kind != "state":
            stats, input_spec = fitted.numeric_inputs[name], spec.inputs[name]
            label = name if input_spec.type in ("number", "date") else f"{name}[{position}]"
            number = round(value * stats.scale[position] + stats.center[position], 12) + 0.0
            if point.get(variable._replace(kind="missing"), 0) > 0.5:
                yield from [f"{label} = (missing)"] if kind == "missing" else []
            elif kind == "number" and input_spec.type == "date":
                yield f"{label} = {datetime.fromtimestamp(round(number), UTC):%Y-%m-%dT%H:%M:%S}"
            elif kind == "number":
                yield f"{label} = {round(number) if getattr(input_spec, 'integer', False) else number:.10g}"
