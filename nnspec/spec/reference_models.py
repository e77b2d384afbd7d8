"""The model files that `equivalent` claims name: their paths and their digests."""

import hashlib
from pathlib import Path
from typing import Any

from nnspec.files import get_relative_path
from nnspec.spec.schema.claims import Equivalent, Reference
from nnspec.spec.schema.data import FileSource
from nnspec.spec.schema.spec import Spec


def get_reference_path(spec: Spec, reference: Reference) -> Path:
    """Return the path of `reference.model`, which is relative to the file of `spec` and never to its data."""
    return FileSource(path=reference.model).resolve_path(Path(spec.source.file).resolve().parent)


def list_reference_paths(spec: Spec) -> list[Path]:
    return [get_reference_path(spec, reference) for reference in _get_references(spec).values()]


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def relocate_references(spec: Spec, document: dict[str, Any], target: Path) -> dict[str, Any]:
    """Return `document`, which is a form of `spec`, with model paths that are valid in the file `target`."""
    for name, reference in _get_references(spec).items():
        if FileSource(path=reference.model).is_relative:
            path = get_relative_path(get_reference_path(spec, reference), target.resolve().parent)
            document = _set_reference_key(document, name, "model", path)
    return document


def pin_references(spec: Spec, document: dict[str, Any], target: Path) -> dict[str, Any]:
    """As `relocate_references`, and add the `sha256` of each model file that exists and has none."""
    document = relocate_references(spec, document, target)
    for name, reference in _get_references(spec).items():
        if reference.sha256 is None and (path := get_reference_path(spec, reference)).is_file():
            document = _set_reference_key(document, name, "sha256", compute_file_digest(path))
    return document


def _get_references(spec: Spec) -> dict[str, Reference]:
    return {name: claim.equivalent for name, claim in spec.claims.items() if isinstance(claim, Equivalent)}


def _set_reference_key(document: dict[str, Any], claim_name: str, key: str, value: str) -> dict[str, Any]:
    """Return an updated copy, since a YAML alias elsewhere may refer to the same mapping."""
    claim = document["claims"][claim_name]
    claim = claim | {"equivalent": claim["equivalent"] | {key: value}}
    return document | {"claims": document["claims"] | {claim_name: claim}}
