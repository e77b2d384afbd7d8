"""Text literals of missing values and of numbers, in either decimal convention."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

type NumberCandidates = dict[str, float]
"""The value of a numeric literal under each decimal mark (`.` or `,`) for which it is well formed."""

CATEGORICAL_NULL_VALUES = frozenset(
    {"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "(null)", "\\n", "?"}
)
"""Case-folded strings that are missing values in every column type except text."""
NUMERIC_NULL_VALUES = CATEGORICAL_NULL_VALUES.union(
    ("#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"),
    (".", "..", "-", "--", "---", "\u2013", "\u2014"),
    ("none", "nil", "missing", "n.a", "n/d"),
)
"""The missing values of number and date columns. The additional strings are valid class labels."""

CURRENCY = r"(?:[$€£¥₩₹₽원円元]|R\$|USD|EUR|GBP|CHF|JPY|KRW|kr\.?|zł|Kč)"
NUMBER = re.compile(
    rf"(?P<sign>[-+]?){CURRENCY}? ?(?P<inner>-?)(?P<digits>[0-9.,][0-9.,' ]*?)"
    rf"(?P<exponent>[eE][-+]?[0-9]+)?(?P<trailing>-?) ?(?:%|{CURRENCY})?"
)
DIGIT_PATTERNS = {
    ".": re.compile(r"([0-9]*|[1-9][0-9]{0,2}([,' ][0-9]{3})+|[1-9][0-9]?(,[0-9]{2})+,[0-9]{3})(\.[0-9]*)?"),
    ",": re.compile(r"([0-9]*|[1-9][0-9]{0,2}([.' ][0-9]{3})+)(,[0-9]*)?"),
}
"""Valid digit grouping, by decimal mark."""
MAX_NUMBER_LENGTH = 400
NO_SEPARATOR = "\x1f"
"""The sentinel separator of a single-column file."""
DECIMAL_COMMA_SEPARATORS = (";", "\t", "|")
"""The cell separators of locales whose decimal mark is a comma."""


def is_missing_value(cell: Any) -> bool:
    """Return whether `cell` is None, NaN, or pandas' NA or NaT."""
    if isinstance(cell, float):
        return math.isnan(cell)
    return cell is None or type(cell).__name__ in ("NAType", "NaTType")


def is_pillow_image(cell: Any) -> bool:
    """Test by duck typing, which avoids importing Pillow."""
    return hasattr(cell, "getbands")


def parse_number_candidates(text: str) -> NumberCandidates:
    """Parse `text` under both decimal marks: `1,234` has two candidates, `1.5` one, and a word none.

    Currency symbols and a percent sign are ignored. Parentheses are a minus sign, as in accounting.
    """
    text = unicodedata.normalize("NFKC", text).strip().replace("\u2212", "-").replace("\u2019", "'")
    is_parenthesized = text[:1] == "(" and text[-1:] == ")"
    literal = text[1:-1] if is_parenthesized else text.lstrip("'")
    match = len(text) < MAX_NUMBER_LENGTH and NUMBER.fullmatch(literal)
    if not match or not match["digits"].strip(".,' "):
        return {}
    signs = match["sign"].strip("+") + match["inner"] + match["trailing"] + "-" * is_parenthesized
    digits, exponent = match["digits"], match["exponent"] or ""
    # These currencies are written with a decimal point.
    requires_point = re.search(r"(?<!R)[$£¥₩₹원円元]", text) and DIGIT_PATTERNS["."].fullmatch(digits)
    return {
        mark: float(signs + re.sub(f"[^0-9{mark}]", "", digits).replace(",", ".") + exponent)
        for mark in ("." if requires_point else ".,")
        if len(signs) < 2 and DIGIT_PATTERNS[mark].fullmatch(digits)
    }


def infer_decimal_mark(all_candidates: Iterable[NumberCandidates]) -> str | None:
    """Return the mark that the unambiguous literals require, or None if there are none or they conflict."""
    required_marks = {mark for candidates in all_candidates if len(candidates) == 1 for mark in candidates}
    return required_marks.pop() if len(required_marks) == 1 else None


def find_explicit_decimal_marks(candidates_by_cell: Mapping[str, NumberCandidates]) -> set[str]:
    """Return the marks that some cell contains unambiguously as its decimal mark, such as `.` in `0.25`."""
    return {
        mark
        for cell, candidates in candidates_by_cell.items()
        for mark in candidates
        if len(candidates) == 1 and mark in cell
    }


def has_three_digit_integer(cells: Iterable[str]) -> bool:
    """Return whether a cell is an amount such as `987` or `987 EUR`."""
    return any(
        re.fullmatch(r"[^0-9.,]*[1-9][0-9]{2}[^0-9.,]*", cell) and parse_number_candidates(cell)
        for cell in cells
    )


def is_thousands_separator(column: Iterable[str], mark: str) -> bool:
    """Return whether `column` mixes values such as `1,234` (for `mark` `,`) with integers such as `987`."""
    cells = {cell.strip().lstrip("-") for cell in column}
    grouped_cells = [cell for cell in cells if re.fullmatch(f"[0-9]{{1,3}}[{mark}][0-9]{{3}}", cell)]
    return len(grouped_cells) >= 3 and has_three_digit_integer(cells)
