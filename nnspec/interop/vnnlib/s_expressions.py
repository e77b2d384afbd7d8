"""Splits the text of a VNN-LIB file into nested lists of tokens."""

import re
from typing import NamedTuple

from nnspec.errors import Location, NnspecError

MAX_NESTING_DEPTH = 100
TOKEN = re.compile(r"[()]|[^\s()\[]+(?:\s*\[[^\[\]()]*\])?|\[")
"""A name and the indices or shape that follow it, as in `X[0, 1]` or `float32 [1, 5]`, are one token."""


class SExpression(NamedTuple):
    items: list[SExpression | str]
    line: int


def parse_s_expressions(text: str, file: str) -> list[SExpression]:
    """Return the top-level S-expressions of `text`. Errors are located in `file`."""
    stack = [SExpression([], 1)]
    for line, content in enumerate(text.splitlines(), 1):
        for token in TOKEN.findall(content.partition(";")[0]):
            if token == "(":
                if len(stack) > MAX_NESTING_DEPTH:
                    message = f"parentheses nest more than {MAX_NESTING_DEPTH} deep"
                    raise NnspecError(message, "", Location(file, line))
                stack.append(SExpression([], line))
                stack[-2].items.append(stack[-1])
            elif len(stack) == 1:
                message = f"the token {token[:40]!r} is outside all parentheses"
                raise NnspecError(message, "Check that this is a VNN-LIB file.", Location(file, line))
            elif token == ")":
                stack.pop()
            else:
                stack[-1].items.append(token)
    if len(stack) > 1:
        raise NnspecError("this parenthesis is never closed", "Add a `)`.", Location(file, stack[1].line))
    return [item for item in stack[0].items if isinstance(item, SExpression)]
