"""The exception raised for invalid input, and terminal-safe formatting of its messages."""

import logging
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from importlib.util import find_spec

CONTROL_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160))}
BIDI_ESCAPES = {code: f"\\u{code:04x}" for code in (*range(0x202A, 0x202F), *range(0x2066, 0x206A))}
ESCAPES = CONTROL_ESCAPES | BIDI_ESCAPES
MAX_TEXT_LENGTH = 60
ONNXRUNTIME_MAX_PYTHON = (3, 14)
"""The latest Python that onnxruntime has a build for. It must match the marker of the `onnx` extra."""


def escape_controls(text: object) -> str:
    """Return `text` with control characters and bidirectional overrides escaped, as in `\\x1b`."""
    return str(text).translate(ESCAPES)


def escape_lines(text: str) -> str:
    """Apply `escape_controls` to each line of `text`, keeping the line feeds."""
    return "\n".join(map(escape_controls, text.split("\n")))


def truncate_text(text: str) -> str:
    return text if len(text) <= MAX_TEXT_LENGTH else f"{text[: MAX_TEXT_LENGTH - 3]}..."


def replace_unprintable(text: str) -> str:
    """Replace unprintable characters with spaces, so that `text` stays on one line and has no escape code."""
    return "".join(character if character.isprintable() else " " for character in text)


def _escape_log_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = escape_lines(record.getMessage()), ()
    return True


# The filter is attached to the logger, so that it also covers a host program's handlers.
logging.getLogger("nnspec").addFilter(_escape_log_record)


@dataclass(frozen=True)
class Location:
    """A position in a user's file. `line` and `column` are 1-based."""

    file: str
    line: int | None = None
    column: int | None = None

    def __str__(self) -> str:
        components = (self.file, self.line, self.column)
        return ":".join(escape_controls(component) for component in components if component is not None)


@dataclass(frozen=True)
class Problem:
    """One error: `message` names the rule and the invalid value, and `repair` is a hint for the fix."""

    message: str
    repair: str = ""
    location: Location | None = None

    def __str__(self) -> str:
        text = f"{self.location}: {self.message}" if self.location else self.message
        return escape_lines(f"{text}\n  {self.repair}" if self.repair else text)


class NnspecError(ValueError):
    """A spec, table, model file or argument is invalid. `problems` lists every error detected."""

    def __init__(self, message: str, repair: str = "", location: Location | None = None) -> None:
        super().__init__(message)
        self.problems: tuple[Problem, ...] = (Problem(message, repair, location),)

    @classmethod
    def from_problems(cls, problems: Iterable[Problem]) -> NnspecError:
        error = cls("")
        error.problems = tuple(problems)
        return error

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


def suggest_name(unknown_name: object, valid_names: Iterable[object]) -> str:
    """Return a hint with the closest of `valid_names` or, if none is close, the first 20 of them."""
    names = {str(name).casefold(): str(name) for name in valid_names}
    if matches := get_close_matches(str(unknown_name).casefold(), names, n=1):
        return f"Did you mean {names[matches[0]]!r}?"
    choices = list(map(escape_controls, names.values()))
    return f"Choose from: {', '.join(choices[:20])}{', ...' if len(choices) > 20 else ''}." if choices else ""


def require_extra(extra: str, *modules: str) -> None:
    """Raise with the install command of the optional dependency group `extra` if a module is missing."""
    missing_modules = [module for module in modules if find_spec(module) is None]
    if "onnxruntime" in missing_modules and sys.version_info[:2] > ONNXRUNTIME_MAX_PYTHON:
        current, supported = (
            "{}.{}".format(*version) for version in (sys.version_info, ONNXRUNTIME_MAX_PYTHON)
        )
        raise NnspecError(
            f"this needs onnxruntime, which has no build for Python {current}",
            f'Use Python {supported}, and in a checkout of nnspec, run: pip install ".[{extra}]"',
        )
    if missing_modules:
        raise NnspecError(
            f"this needs {' and '.join(missing_modules)}, from nnspec's {extra!r} extra",
            f'In a checkout of nnspec, run: pip install ".[{extra}]"',
        )
