"""Text normalisation before YAML parsing, the YAML 1.2 core schema, and a fast path for number lists."""

import re
from typing import Any

from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.scanner import Scanner
from ruamel.yaml.tag import Tag
from ruamel.yaml.tokens import ScalarToken

NUMBER = r"-?(?:0|[1-9][0-9]{0,30})(?:\.[0-9]++)?(?:[eE][-+]?[0-9]{1,3})?"
LONG_NUMBER_LIST = re.compile(rf"\[[ \t\n]*+{NUMBER}(?:[ \t\n]*+,[ \t\n]*+{NUMBER}){{7,}}+[ \t\n]*+\]")
LIST_STYLE = "["
# The plain scalars that are not strings in the core schema of YAML 1.2. Each group is named after its tag.
CORE_SCALAR = re.compile(
    r"(?P<null>null|Null|NULL|~|)"
    r"|(?P<bool>true|True|TRUE|false|False|FALSE)"
    r"|(?P<int>[-+]?[0-9]+|0o[0-7]+|0x[0-9a-fA-F]+)"
    r"|(?P<float>[-+]?(?:\.[0-9]+|[0-9]+(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]+)?"
    r"|[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN))"
)

FENCE_OR_COMMENT_LINE = re.compile(r"^ *(```\w*|//.*)$", re.MULTILINE)
TAB_INDENT = re.compile(r"^\t+", re.MULTILINE)
CURLY_QUOTES = re.compile(
    r"(?<![^\s\[{(,:])(?:[\u201c\u201e]([^\u201c\u201d\u201e\\]*+)[\u201c\u201d]|\u2018([^\u2018\u2019\\]*+)\u2019)"
    r"(?= *+(?:[,\]}):#]|$|and\b|or\b))"
)


def normalize_source_text(text: str) -> str:
    """Normalise line endings, whitespace and quotes, and drop Markdown fences. Line numbers are kept."""
    text = re.sub(r"\r\n?", "\n", text).replace("\u00a0", " ").removeprefix("\ufeff")
    text = FENCE_OR_COMMENT_LINE.sub("", text)
    if not re.search(r"^ ", text, re.MULTILINE):
        text = TAB_INDENT.sub(lambda tabs: "  " * len(tabs[0]), text)
    return "\n".join(map(_normalize_line, text.split("\n")))


def _normalize_line(line: str) -> str:
    """Replace inner tabs and curly quotes, unless `line` has a straight quote and so may quote them."""
    if '"' in line or "'" in line:
        return line
    body = line.lstrip("\t")
    line = line[: len(line) - len(body)] + re.sub(r"(?<=\S)\t", " ", body)
    return CURLY_QUOTES.sub(lambda match: f'"{match[1] or match[2] or ""}"', line)


def count_values(text: str) -> int:
    """Estimate the number of values that the parser must scan individually, outside long number lists."""
    remainder = LONG_NUMBER_LIST.sub("", text)
    return remainder.count(",") + remainder.count("\n")


class CoreResolver(VersionedResolver):
    """Tags plain scalars by `CORE_SCALAR`. ruamel.yaml's default rules read `18_25` and `0b11` as numbers."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is not ScalarNode or not implicit[0]:
            return super().resolve(kind, value, implicit)
        match = CORE_SCALAR.fullmatch(value)
        return Tag(suffix=f"tag:yaml.org,2002:{match.lastgroup if match else 'str'}")


class ListScanner(Scanner):
    """Scans a long list of plain numbers as one scalar token of style `LIST_STYLE`, for `json.loads`."""

    def fetch_flow_sequence_start(self) -> None:
        reader = self.reader
        if not (match := LONG_NUMBER_LIST.match(reader.buffer, reader.pointer)):
            super().fetch_flow_sequence_start()
            return
        self.save_possible_simple_key()
        self.allow_simple_key = False
        start, text = reader.get_mark(), match[0]
        reader.pointer += len(text)
        reader.index += len(text)
        reader.line += text.count("\n")
        reader.column = len(text) - text.rfind("\n") - 1 + (0 if "\n" in text else reader.column)
        self.tokens.append(ScalarToken(text, False, start, reader.get_mark(), LIST_STYLE))
