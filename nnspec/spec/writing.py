"""Writing a modified spec, preserving the comments and layout of its source file."""

import io
import json
import os
from copy import deepcopy
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from nnspec.files import get_relative_path, write_atomically
from nnspec.spec.reference_models import relocate_references
from nnspec.spec.schema.data import FileSource
from nnspec.spec.schema.spec import Spec


def write_spec(spec: Spec, path: str | os.PathLike[str]) -> None:
    """Write `spec` as JSON or YAML, by the suffix of `path`, with data paths relative to its directory."""
    target, document = Path(path), relocate_references(spec, deepcopy(spec.source.document), Path(path))
    for split, source in spec.data:
        if isinstance(source, FileSource) and source.is_relative:
            data_path = source.resolve_path(spec.source.base_directory)
            document["data"][split] = get_relative_path(data_path, target.parent)
    if target.suffix.lower() == ".json":
        text = json.dumps(document, indent=2, ensure_ascii=False) + "\n"
    else:
        text = dump_yaml(document, Path(spec.source.file))
    with write_atomically(target) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def dump_yaml(document: dict[str, Any], template_path: Path) -> str:
    """Return `document` as YAML, with the comments and styles of `template_path` if it is readable."""
    yaml, buffer = YAML(), io.StringIO()
    yaml.preserve_quotes, yaml.default_flow_style, yaml.width = True, None, 120
    yaml.indent(sequence=4, offset=2)
    try:
        template = yaml.load(template_path.read_bytes())
    except OSError, YAMLError:
        template = document
    if "name" not in template and document.get("name") == template_path.stem:
        del document["name"]
    yaml.dump(_update_template(template, document), buffer)
    return buffer.getvalue()


def _update_template(template: Any, value: Any) -> Any:
    """Return a value equal to `value` that reuses the unchanged round-trip nodes of `template`."""
    if template == value:
        return template
    if not (isinstance(template, dict) and isinstance(value, dict)):
        return value
    updated = template.copy()  # A YAML alias elsewhere may refer to the same mapping.
    for key in template.keys() - value.keys():
        del updated[key]
    for key, item in value.items():
        updated[key] = _update_template(template.get(key), item)
    return updated
