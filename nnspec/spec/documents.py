"""Parsing YAML 1.2 or JSON text into Python values, with the source position of every key."""

import json
from contextlib import suppress
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from nnspec.errors import Location, NnspecError, Problem
from nnspec.files import get_declared_encoding
from nnspec.spec.scanning import LIST_STYLE, CoreResolver, ListScanner, count_values, normalize_source_text
from nnspec.spec.schema.base import KeyPath

MAX_BYTES = 4_000_000
MAX_VALUES = 200_000
MAX_DEPTH = 32
MAX_ALIASED_VALUES = 100_000
TYPED_TAGS = {f"tag:yaml.org,2002:{kind}" for kind in ("null", "bool", "int", "float")}
STRING_TAGS = {f"tag:yaml.org,2002:{kind}" for kind in ("str", "timestamp")}


class YamlDocument:
    """A parsed file: its `value`, the `(line, column)` of each key path, and its non-fatal `problems`."""

    def __init__(self, content: bytes | str, file: str) -> None:
        self.file = file
        self.positions: dict[KeyPath, tuple[int, int]] = {}
        self.problems: list[Problem] = []
        self._visited_ids: set[int] = set()
        self._aliased_count = 0
        self._yaml = YAML(typ="safe", pure=True)
        self._yaml.max_depth = MAX_DEPTH
        self._yaml.Scanner = ListScanner
        self._yaml.Resolver = CoreResolver
        root = self._compose_tree(self._decode_content(content))
        self.value = None if root is None else self._construct_value(root, (), root)

    def _decode_content(self, content: bytes | str) -> str:
        """Return `content` as normalised text, after checking the size limits."""
        size_hint = "Keep rows in a table and weights in a model file."
        if len(content) > MAX_BYTES:
            raise NnspecError(f"a spec may have {MAX_BYTES:,} bytes at most", size_hint, Location(self.file))
        if isinstance(content, bytes):
            try:
                content = content.decode(get_declared_encoding(content) or "utf-8")
            except UnicodeDecodeError as error:
                raise NnspecError(
                    f"this file is not {error.encoding} text",
                    "Check the path, and save the spec as UTF-8.",
                    Location(self.file, error.object.count(b"\n", 0, error.start) + 1),
                ) from None
        if count_values(content) > MAX_VALUES:
            raise NnspecError(
                f"a spec may have {MAX_VALUES:,} lines and commas at most, outside lists of numbers",
                size_hint,
                Location(self.file),
            )
        return normalize_source_text(content)

    def _compose_tree(self, text: str) -> Any:
        """Return the root of the YAML node graph, or `None` for an empty document."""
        try:
            return self._yaml.compose(text)
        except MaxDepthExceededError as error:
            raise self._make_depth_error(error.problem_mark) from None
        except MarkedYAMLError as error:
            reason = ", ".join(filter(None, (error.context, error.problem)))
            hint = (
                "Use spaces, not tabs."
                if "'\\t'" in reason
                else "Check brackets and indentation, and quote strings that contain `: `, `#` or `[`."
            )
            raise NnspecError(
                f"not valid YAML or JSON: {reason}", hint, self._get_location(error.problem_mark)
            ) from None
        # ruamel.yaml raises the last three for invalid escapes and directives.
        except (YAMLError, AssertionError, ValueError, OverflowError) as error:
            raise NnspecError(
                f"not readable as text: {str(error).splitlines()[0]}",
                "Save it as plain text in UTF-8.",
                Location(self.file),
            ) from None

    def _construct_value(self, node: Node, path: KeyPath, key_node: Node) -> Any:
        """Convert `node` to a Python value, and record the position of `key_node` for `path`."""
        self.positions[path] = (key_node.start_mark.line + 1, key_node.start_mark.column + 1)
        is_number_list = getattr(node, "style", None) == LIST_STYLE
        if id(node) in self._visited_ids:
            self._aliased_count += node.value.count(",") if is_number_list else 1
        self._visited_ids.add(id(node))
        if len(path) > MAX_DEPTH:
            raise self._make_depth_error(node.start_mark)
        if self._aliased_count > MAX_ALIASED_VALUES:
            raise NnspecError(
                f"aliases may repeat {MAX_ALIASED_VALUES:,} values at most",
                "Use fewer aliases.",
                self._get_location(node.start_mark),
            )
        if is_number_list:
            return json.loads(node.value)
        if isinstance(node, SequenceNode):
            return [
                self._construct_value(item, (*path, index), item) for index, item in enumerate(node.value)
            ]
        return (
            self._construct_mapping(node, path)
            if isinstance(node, MappingNode)
            else self._construct_scalar(node)
        )

    def _construct_mapping(self, node: MappingNode, path: KeyPath) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key_node, value_node in node.value:
            location = self._get_location(key_node.start_mark)
            if not isinstance(key_node.value, str):
                raise NnspecError("a key must be a string, got a list or a mapping", "Quote it.", location)
            key = _join_surrogate_pairs(key_node.value)
            if key in values:
                message = (
                    f"duplicate key {key!r}, on lines {self.positions[*path, key][0]} and {location.line}"
                )
                self.problems.append(Problem(message, "Remove or rename one.", location))
            else:
                values[key] = self._construct_value(value_node, (*path, key), key_node)
        merged_values = values.pop("<<") if isinstance(values.get("<<"), dict) else {}
        return {**merged_values, **values}

    def _construct_scalar(self, node: Node) -> Any:
        with suppress(ValueError, KeyError, IndexError):
            if node.tag in TYPED_TAGS:
                value = self._yaml.constructor.construct_object(node)
                # In JSON Schema, 8.0 and 1e3 are integers.
                is_integer = isinstance(value, float) and value.is_integer() and abs(value) < 1e15
                return int(value) if is_integer else value
            if node.tag in STRING_TAGS:
                return _join_surrogate_pairs(node.value)
        raise NnspecError(
            f"cannot read {node.value[:40]!r} as {node.tag}",
            "Write a plain number or a quoted string.",
            self._get_location(node.start_mark),
        )

    def _make_depth_error(self, mark: Any) -> NnspecError:
        return NnspecError(
            f"values may nest {MAX_DEPTH} deep at most",
            "Look for an unbalanced bracket or a recursive alias.",
            self._get_location(mark),
        )

    def _get_location(self, mark: Any) -> Location:
        return Location(self.file, mark.line + 1, mark.column + 1)


def _join_surrogate_pairs(text: str) -> str:
    """Combine the surrogate pairs in which JSON escapes characters above U+FFFF. YAML does not."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
