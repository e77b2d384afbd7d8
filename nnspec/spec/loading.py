"""Loading a file or a dict as a validated spec, and reporting all of its errors together."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from nnspec.errors import Location, NnspecError, Problem
from nnspec.spec.claim_rules import validate_claims
from nnspec.spec.column_rules import validate_names, validate_row_factors
from nnspec.spec.ensemble_rules import validate_ensemble
from nnspec.spec.monotone_rules import validate_monotonicity
from nnspec.spec.pydantic_errors import convert_errors
from nnspec.spec.schema.base import KeyPath, ValidationIssue
from nnspec.spec.schema.spec import Spec, SpecSource
from nnspec.spec.shape_rules import validate_shapes
from nnspec.spec.training_rules import validate_training

SpecLike = Spec | Mapping[str, Any] | str | os.PathLike[str]
SPEC_SUFFIXES = (".yaml", ".yml", ".json")
SAFETENSORS_SIGNATURE = rb'.{4}\x00{4}\{"'
"""The header's length as a little-endian 64-bit integer, followed by the start of its JSON."""
NON_SPEC_FORMATS = {
    ".onnx": ("an ONNX network", "Convert it with `nnspec import`."),
    **dict.fromkeys(
        (".csv", ".tsv", ".parquet", ".pq", ".jsonl", ".xlsx", ".xls", ".ods"),
        ("a table", "Check the order of the arguments, or write a spec for it with `nnspec init`."),
    ),
}
"""A description and a hint for each file suffix that is commonly passed instead of a spec."""

RULES: dict[Callable[[Spec], Iterable[ValidationIssue]], set[str]] = {
    validate_names: set(),
    validate_row_factors: set(),
    validate_shapes: {"inputs", "hidden", "outputs"},
    validate_training: {"hidden", "outputs"},
    validate_ensemble: {"hidden", "outputs", "training", "claims"},
    validate_monotonicity: {"hidden", "outputs"},
    validate_claims: {"inputs", "outputs"},
}
"""Each cross-field rule, with the sections in which a structural error would cause spurious issues."""
STRUCTURAL_KEYS = {"type", "size", "columns", "classes", "units", "weights"}
LAYER_SECTIONS = ("inputs", "hidden", "outputs")


def load_spec(
    source: SpecLike,
    overrides: Mapping[str, Any] | None = None,
    data_dir: str | os.PathLike[str] | None = None,
) -> Spec:
    """Read and validate a YAML or JSON file, or a dict.

    Args:
        source: A path, a dict or a loaded spec.
        overrides: Values by dotted key, such as `training.epochs`.
        data_dir: The directory against which data paths are resolved. By default, the spec's directory.
    """
    problems: list[Problem] = []
    if isinstance(source, Spec):
        if not overrides and data_dir is None:
            return source
        spec_source = source.source
    elif isinstance(source, Mapping):
        spec_source = SpecSource(_to_json_value(source))
    else:
        spec_source, problems = _read_source(Path(source))
    for key, value in (overrides or {}).items():
        spec_source = _apply_override(spec_source, key, _to_json_value(value))
    base_directory = spec_source.base_directory if data_dir is None else Path(data_dir)
    return validate_source(replace(spec_source, base_directory=base_directory), problems)


def load_claims_file(path: Path) -> Any | None:
    """Return the unvalidated `claims` of a file that has no `inputs` or `outputs`, or else `None`.

    Each `equivalent` claim's model path becomes absolute, since it is relative to this file.
    """
    source, problems = _read_source(path)
    if source.document.keys() - {"$schema", "name", "description"} != {"claims"}:
        return None
    if problems:
        raise NnspecError.from_problems(problems)
    claims = source.document["claims"]
    for claim in claims.values() if isinstance(claims, dict) else ():
        match claim:
            case {"equivalent": {"model": str(model_path)} as equivalent}:
                equivalent["model"] = str((path.parent / model_path).resolve())
    return claims


def validate_source(source: SpecSource, parse_problems: Iterable[Problem] = ()) -> Spec:
    """Return the spec of `source`, or raise every error in it, sorted by line.

    After a schema error, the cross-field `RULES` still run on the document without its invalid keys.
    """
    issues: list[ValidationIssue] = []
    try:
        spec: Spec | None = Spec.model_validate(source.document)
    except ValidationError as error:
        issues = list(convert_errors(error))
        spec = _validate_without_keys(source.document, [issue.path for issue in issues])
    invalid_sections = {
        path[0] for path, _, _ in issues if len(path) in (1, 2) or STRUCTURAL_KEYS & set(path[2:])
    }
    for rule, required_sections in RULES.items():
        if spec is not None and not required_sections & invalid_sections:
            issues += rule(spec)
    problems = [*parse_problems, *map(source.locate_issue, issues)]
    if spec is None or problems:
        raise NnspecError.from_problems(
            sorted(problems, key=lambda problem: (problem.location and problem.location.line) or 0)
        )
    spec._source = source
    return spec


def _validate_without_keys(document: dict[str, Any], paths: list[KeyPath]) -> Spec | None:
    """Return the spec of `document` without the keys at `paths`, or `None` if that is invalid too."""
    document = deepcopy(document)
    for path in paths:
        if path[:1] == ("hidden",) and (len(path) == 2 or STRUCTURAL_KEYS & set(path)):
            document["hidden"][path[1]] = 1  # A placeholder layer keeps the indices of the later layers.
        elif path:
            *parent_keys, last_key = path[: 3 if path[0] in LAYER_SECTIONS else 2]
            container: Any = document
            for key in parent_keys:
                container = (
                    container.get(key) if isinstance(container, dict) else container and container[key]
                )
            if isinstance(container, dict):
                container.pop(last_key, None)
    try:
        return Spec.model_validate(document)
    except ValidationError:
        return None


def _read_source(path: Path) -> tuple[SpecSource, list[Problem]]:
    """Parse the file at `path`. Return its source and its non-fatal problems, such as duplicate keys."""
    from nnspec.spec.documents import MAX_BYTES, YamlDocument  # A saved model needs no YAML parser.

    location = Location(str(path))
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise NnspecError(f"cannot be read: {error.strerror}", "Check the path.", location) from None
    if re.match(SAFETENSORS_SIGNATURE, content, re.DOTALL):
        raise NnspecError(
            "this is a saved model or a checkpoint, not a YAML or JSON spec",
            "Pass the spec that it was trained from.",
            location,
        )
    try:
        document = YamlDocument(content, str(path))
        if not isinstance(document.value, dict):
            raise NnspecError(
                "a spec is a mapping with `inputs` and `outputs`", "Add them.", Location(str(path), 1, 1)
            )
    except NnspecError:
        if path.suffix.lower() not in NON_SPEC_FORMATS:
            raise
        description, hint = NON_SPEC_FORMATS[path.suffix.lower()]
        raise NnspecError(f"this is {description}, not a YAML or JSON spec", hint, location) from None
    source = SpecSource({"name": path.stem} | document.value, str(path), path.parent, document.positions)
    return source, document.problems


def _to_json_value(value: Any) -> Any:
    """Convert the tuples, arrays and paths in `value` to lists and strings."""
    try:
        return to_jsonable_python(value, fallback=lambda array: array.tolist())
    except (AttributeError, ValueError) as error:
        raise NnspecError(f"a spec contains only numbers, strings, lists and mappings: {error}") from None


def _apply_override(source: SpecSource, dotted_key: str, value: Any) -> SpecSource:
    """Return `source` with `value` at `dotted_key`, expanding a shorthand layer, input or output above it."""
    document = deepcopy(source.document)
    container: Any = document
    names = dotted_key.split(".")
    for depth, name in enumerate(names, 1):
        key: str | int = name
        if isinstance(container, list) and name.isdecimal() and int(name) < len(container):
            key = int(name)
        elif isinstance(container, dict):
            container.setdefault(name, {})
        else:
            raise NnspecError(f"cannot set {dotted_key}: {'.'.join(names[: depth - 1])} has no key {name!r}")
        if depth == len(names):
            container[key] = value
        elif depth == 2 and names[0] in LAYER_SECTIONS and isinstance(container[key], str | int):
            container[key] = {"type" if isinstance(container[key], str) else "units": container[key]}
        container = container[key]
    return replace(source, document=document)
