"""Parsing an expression's text into a Python AST, with limits on its length and depth."""

import ast
import re
import threading
import warnings

from nnspec.errors import truncate_text

MAX_CHARACTERS = 20_000
MAX_DEPTH = 100

SYNTAX_HINTS = {
    r"&&": "Write `and`.",
    r"\|\|": "Write `or`.",
    r"=>|->|\bimplies\b": "Write `a implies b` as `not a or b`, or move `a` to `where`. At least is `>=`.",
    r"=<|≤|≥|≠|<>": "Comparisons are written <=, >= and !=.",
    r"[=!]=\s*not\b": "Put parentheses around the `not`, as in y == (not x).",
    r"(?<![=!<>])=(?!=)": "Write `==` to compare.",
    r"!(?!=)": "Write `not`.",
    r"(?i)\bxor\b": "Write exclusive or as (a != b).",
    r"\b(AND|OR|NOT)\b": "Write `and`, `or` and `not` in lower case.",
    r"[\u2018\u2019\u201c\u201d]": "Use straight quotes.",
    r"\d\s*%\s*($|and|or|\))": "Write a percentage as a fraction, such as 0.95.",
    r"\b\d+[^\W\de]": "Write a product with `*`, as in 2 * x.",
}
"""A hint for each regular expression that matches the syntax of another language or notation."""
_WARNING_FILTER_LOCK = threading.Lock()  # Warning filters are global to the process.


class ExpressionError(Exception):
    """An invalid expression. The caller that knows its key path converts it to a located error."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message, self.hint = message, hint


class ExpressionSource:
    """An expression's AST, with access to the source text of each node."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_CHARACTERS:
            raise ExpressionError(
                f"an expression may have {MAX_CHARACTERS:,} characters, got {len(text):,}",
                "Split it into several claims.",
            )
        text = re.sub(r"[\r\n\f\xa0]", " ", text).strip()
        self.tree = _parse_ast(text)
        self._bytes = text.encode()  # AST column offsets count UTF-8 bytes.

    def get_text(self, node: ast.expr) -> str:
        return self._bytes[node.col_offset : node.end_col_offset].decode()

    def quote_node(self, node: ast.expr) -> str:
        return quote_expression(self.get_text(node))

    def is_parenthesized(self, node: ast.expr) -> bool:
        prefix, suffix = self._bytes[: node.col_offset], self._bytes[node.end_col_offset :]
        return prefix.rstrip().endswith(b"(") and suffix.lstrip().startswith(b")")


def quote_expression(text: str) -> str:
    return f"`{truncate_text(text)}`"


def _parse_ast(text: str) -> ast.expr:
    depth_error = ExpressionError(
        f"an expression may be nested {MAX_DEPTH} deep", "Write a long sum as sum([a, b, c])."
    )
    try:
        with _WARNING_FILTER_LOCK, warnings.catch_warnings(action="ignore"):
            root = ast.parse(text, mode="eval").body
    except RecursionError, MemoryError:
        raise depth_error from None
    except (SyntaxError, ValueError) as error:
        hints = (hint for pattern, hint in SYNTAX_HINTS.items() if re.search(pattern, text))
        reason = error.msg if isinstance(error, SyntaxError) else "it contains an invalid character"
        raise ExpressionError(
            f"cannot parse {quote_expression(text)}: {reason}",
            next(hints, "Write it as in Python: y <= 2 * x + 1."),
        ) from None
    frontier: list[ast.AST] = [root]
    for _ in range(MAX_DEPTH + 1):
        frontier = [child for node in frontier for child in ast.iter_child_nodes(node)]
    if frontier:
        raise depth_error
    return root
