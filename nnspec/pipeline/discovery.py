"""Finds the spec and model files in a directory."""

import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from nnspec.data.core.classes import get_natural_sort_key
from nnspec.data.readers.images import IMAGE_SUFFIXES
from nnspec.errors import NnspecError
from nnspec.model.serialization import MODEL_SUFFIX
from nnspec.spec.loading import SPEC_SUFFIXES

log = logging.getLogger("nnspec")

CHECKABLE_SUFFIXES = (MODEL_SUFFIX, *SPEC_SUFFIXES)
SPEC_KEYS = ("inputs", "outputs", "claims")
SPEC_KEY_PATTERN = re.compile(f"(?m)^({'|'.join(SPEC_KEYS)}):".encode())


def find_checkable_files(path: Path, includes_invalid: bool = False) -> list[Path]:
    """Return `path` if it is not a directory, and otherwise its specs and models at any depth, sorted.

    Symbolic links are followed, and each skipped entry is logged. A dangling link or a subdirectory that
    cannot be listed is returned, so that the caller reports its error. With `includes_invalid`, so is every
    YAML or JSON file.
    """
    if not path.is_dir():
        return [path]
    files = [file for file in _walk_directory(path, set(), includes_invalid) if file != path]
    return sorted(files, key=lambda file: get_natural_sort_key(str(file)))


def _walk_directory(directory: Path, visited: set[Path], includes_invalid: bool) -> Iterator[Path]:
    if (resolved := directory.resolve()) in visited:
        log.warning("%s is skipped: it is %s, which is checked under another name", directory, resolved)
        return
    visited.add(resolved)
    try:
        entries = sorted(directory.iterdir(), key=lambda entry: (entry.is_symlink(), entry.name))
    except OSError:
        yield directory
        return
    hidden_names, other_names, image_count = [], [], 0
    for entry in entries:
        suffix = entry.suffix.lower()
        if entry.name.startswith("."):
            hidden_names.append(entry.name)
        elif entry.is_dir():
            yield from _walk_directory(entry, visited, includes_invalid)
        elif suffix in ("", *CHECKABLE_SUFFIXES) and not entry.exists():
            yield entry
        elif suffix in CHECKABLE_SUFFIXES and entry.is_file():
            if suffix == MODEL_SUFFIX or includes_invalid or _may_be_spec(entry):
                yield entry
            else:
                log.warning("%s is skipped: it has no inputs, outputs or claims", entry)
        elif suffix in IMAGE_SUFFIXES:
            image_count += 1
        else:
            other_names.append(entry.name)
    if image_count:
        other_names.append(f"{image_count:,} image(s)")
    if hidden_names:
        log.warning("%s: skipped as hidden: %s", directory, ", ".join(hidden_names))
    if other_names:
        log.warning("%s: skipped as neither spec nor model: %s", directory, ", ".join(other_names))


def _may_be_spec(path: Path) -> bool:
    """Return false only for a file that parses as something else, so that a malformed spec is reported."""
    try:
        content = path.read_bytes()
        if path.suffix.lower() == ".json":  # The output of `check --json` also has `claims`, as a list.
            value = json.loads(content)
            return isinstance(value, dict) and any(isinstance(value.get(key), dict) for key in SPEC_KEYS)
        if SPEC_KEY_PATTERN.search(content):  # This avoids parsing a spec twice.
            return True
        from nnspec.spec.documents import YamlDocument

        value = YamlDocument(content, str(path)).value
        return not isinstance(value, dict | list) or any(key in value for key in SPEC_KEYS)
    except OSError, ValueError, RecursionError, NnspecError:
        return True
