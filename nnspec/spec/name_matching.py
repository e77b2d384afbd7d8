"""How a name in a spec matches the columns of a table."""

import re
import unicodedata
from collections.abc import Iterable

NAME_RANGE = re.compile(r"(.*?)([0-9]{1,6})\.\.\1([0-9]{1,6})")
UNIT_SUFFIX = re.compile(r"\s*[(\[][^()\[\]]*[)\]]\s*$")


def normalize_name(name: str) -> str:
    """Case-fold `name`, and remove whitespace, `_`, `.` and `-`."""
    return re.sub(r"[\s_.\-\ufeff]+", "", unicodedata.normalize("NFKC", name).casefold())


def expand_name_ranges(names: Iterable[str]) -> list[str]:
    """Replace each range such as `x1..x3` by `x1`, `x2` and `x3`."""
    expanded: list[str] = []
    for name in names:
        if (match := NAME_RANGE.fullmatch(name)) and len(expanded) < 1_000_000:
            stem, first, last = match.groups()
            expanded += [f"{stem}{number:0{len(first)}}" for number in range(int(first), int(last) + 1)]
        else:
            expanded.append(name)
    return expanded


def may_match_same_column(first: str, second: str) -> bool:
    """Return whether two names are equal once normalized, or once one of them has lost its unit."""
    pairs = (first, second), (UNIT_SUFFIX.sub("", first), second), (first, UNIT_SUFFIX.sub("", second))
    return any(normalize_name(left) == normalize_name(right) for left, right in pairs)
