"""Class labels: normalization, ordering and lookup."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from nnspec.data.core.table import CategoricalColumn
from nnspec.spec.schema.base import Label

MISSING = -1
UNSEEN = -2

BOOLEAN_VALUES: dict[Hashable, bool] = {
    **dict.fromkeys((1, "true", "t", "yes", "y", "on", "wahr", "vrai", "verdadero", "ja"), True),
    **dict.fromkeys((0, "false", "f", "no", "n", "off", "falsch", "faux", "falso", "nein"), False),
}
BOOLEAN_LITERALS: dict[Label, Label] = {"true": True, "false": False}
# A leading zero or an exponent indicates a code, such as 007 or 2E5, which stays a string.
INTEGER_PATTERN = r"[-+]?(0|[1-9][0-9]{0,30})"
FRACTION_PATTERN = r"\.[0-9]{1,60}"
NUMERAL = re.compile(f"{INTEGER_PATTERN}({FRACTION_PATTERN})?")
LONGEST_NUMERAL = f"-{'9' * 31}.{'9' * 60}"
# Matches `-`, `no x` and `not_x` as prefixes, and `-1` or `class=-1` as suffixes.
NEGATIVE_CLASS = re.compile(r"^(-$|(no|not|non)[\W_])|(^|[\s_=:])[-\u2212][0-9]+$", re.IGNORECASE)
# A quoted value from an ARFF file or Python's `repr`: `'-1'`, `b'yes'`.
QUOTED = re.compile(r"b?(['\"])(.*)\1")
# A column is case-sensitive if more single letters than this occur in both cases, such as `a` and `A`.
MAX_CASE_VARIANTS = 8


def infer_classes(column: CategoricalColumn) -> list[Label]:
    """Return the sorted classes of `column`, each in its most frequent spelling.

    Two classes are ordered as `[negative, positive]`.
    """
    counts = np.bincount(column.codes + 1, minlength=len(column.values) + 1)[1:]
    codes_by_frequency = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    labels = [column.values[code] for code in codes_by_frequency]
    if any(isinstance(label, str) for label in labels):
        # Among strings, a Boolean becomes a string too, so that it no longer equals 0 or 1.
        labels = [str(label) if isinstance(label, bool) else label for label in labels]
    normalize = _select_normalizer(labels)
    most_frequent = {normalize(label): label for label in reversed(labels)}
    labels = [label.strip() if isinstance(label, str) else label for label in most_frequent.values()]
    if normalize is _normalize_boolean:
        return sorted(_unify_types(labels, BOOLEAN_LITERALS), key=lambda label: bool(normalize(label)))
    classes = sorted(_unify_types(labels, {}), key=lambda label: get_natural_sort_key(_unquote_label(label)))
    if len(classes) == 2:
        classes.sort(key=lambda label: not _is_negative_class(_unquote_label(label)))
    return classes


def describe_case_variants(values: Iterable[object]) -> str:
    """Return a message about `values` that merge but may be meant to differ, like `AA` and `Aa`, or ""."""
    spellings = {value.strip() for value in values if isinstance(value, str)}
    counts = Counter(map(str.casefold, spellings))
    merged = [folded for folded, count in counts.items() if count > 1 and folded not in BOOLEAN_VALUES]
    if not merged or is_case_sensitive(spellings):
        return ""
    first = min(merged)
    variants = sorted(spelling for spelling in spellings if spelling.casefold() == first)
    return (
        f"the values {variants[:MAX_CASE_VARIANTS]} differ only in letter case, "
        "so they are one class unless each is declared in `classes`"
    )


def get_class_indices(column: CategoricalColumn, classes: list[Label]) -> NDArray[np.int32]:
    """Return each row's index in `classes`, or `MISSING`, or `UNSEEN`."""
    lookup = _intern_lookup(_ClassLookup(id(classes), classes))
    return np.array([*map(lookup.get_index, column.values), MISSING], np.int32)[column.codes]


def build_normalized_lookup(classes: list[Label]) -> Callable[[Label], int]:
    """Return a function from a label to the index of the first class that normalizes alike, or `UNSEEN`."""
    normalize = _select_normalizer(classes)
    indices = {normalize(label): index for index, label in reversed(list(enumerate(classes)))}
    return lambda label: indices.get(normalize(label), indices.get(normalize(str(label)), UNSEEN))


def get_natural_sort_key(label: Label) -> tuple[object, ...]:
    """Return a key that sorts numbers before strings, and `room 9` before `room 10`."""
    if not isinstance(label, str):
        return (0, label)
    segments = re.split(r"([0-9]{1,30})", label.casefold())
    return (1, [int(segment) if index % 2 else segment for index, segment in enumerate(segments)], label)


def normalize_label(label: Label) -> Label:
    """Fold case, collapse whitespace, drop a trailing period, and parse a numeral as a number."""
    if not isinstance(label, str):
        return label
    text = collapse_whitespace(fold_text(label))
    text = text.removesuffix(".") or text
    if NUMERAL.fullmatch(text):
        return float(text) if "." in text else int(text)
    return text


def fold_text(text: str) -> str:
    """Fold case and compatibility forms, each character independently, so that an export can do the same."""
    # Case is folded first, since that turns the combining mark U+0345 into a letter. U+037A decomposes to it.
    folded = text.replace("\u037a", " \u0345").casefold()
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", folded).casefold())


def compose_text(text: str) -> str:
    """Compose combining marks. Case-sensitive classes use this in place of `fold_text`."""
    return unicodedata.normalize("NFC", text)


def collapse_whitespace(text: str) -> str:
    """Join the words of `text` by single spaces. NUL, which pads fixed-width fields, counts as whitespace."""
    return " ".join(text.replace("\0", " ").split())


def is_case_sensitive(labels: Iterable[Label]) -> bool:
    """Return whether `labels` hold an alphabet in both cases."""
    letters = _get_single_characters(labels)
    return sum(letter.isupper() and letter.lower() in letters for letter in letters) > MAX_CASE_VARIANTS


def get_numeric_labels(labels: Iterable[Label]) -> list[Label]:
    """Return the labels that are numbers or numerals, as numbers."""
    return [label for label in map(normalize_label, labels) if not isinstance(label, str)]


def _get_single_characters(labels: Iterable[Label]) -> set[str]:
    return {label for label in labels if isinstance(label, str) and len(label) == 1}


def _unquote_label(label: Label) -> Label:
    match = QUOTED.fullmatch(label) if isinstance(label, str) else None
    return normalize_label(match[2]) if match else label


def _is_negative_class(label: Label) -> bool:
    return isinstance(label, str) and bool(NEGATIVE_CLASS.search(label))


def _normalize_boolean(label: Label) -> Hashable:
    return BOOLEAN_VALUES.get(normalized := normalize_label(label), normalized)


def _select_normalizer(labels: list[Label]) -> Callable[[Label], Hashable]:
    """Return the coarsest normalization under which the distinct classes of `labels` stay distinct."""
    if is_case_sensitive(labels):
        return lambda label: collapse_whitespace(compose_text(str(label)))
    initials = {letter.casefold() for letter in _get_single_characters(labels)}
    are_codes = initials & {"t", "f"} and initials & {"y", "n"}
    are_booleans = not are_codes and all(normalize_label(label) in BOOLEAN_VALUES for label in labels)
    has_both_values = are_booleans and len(set(map(_normalize_boolean, labels))) == 2
    return _normalize_boolean if has_both_values else normalize_label


def _unify_types(labels: list[Label], literals: Mapping[Label, Label]) -> list[Label]:
    """Parse numerals and `literals` if every label is one; otherwise convert all labels to strings."""
    parsed = [literals.get(label, label) for label in map(normalize_label, labels)]
    if any(isinstance(label, str) for label in parsed):
        return list(map(str, labels))
    return [int(label) if isinstance(label, float) and label.is_integer() else label for label in parsed]


@dataclass(frozen=True)
class _ClassLookup:
    """Maps labels to indices in `classes`. It hashes by the list's `id`, so a cache hit is O(1)."""

    classes_id: int
    classes: list[Label] = field(compare=False)

    def get_index(self, label: Label) -> int:
        index = self._exact_indices.get(label)
        return self._normalized_lookup(label) if index is None else index

    @cached_property
    def _exact_indices(self) -> dict[Label, int]:
        return {label: index for index, label in enumerate(self.classes)}

    @cached_property
    def _normalized_lookup(self) -> Callable[[Label], int]:
        return build_normalized_lookup(self.classes)


@lru_cache(maxsize=512)
def _intern_lookup(lookup: _ClassLookup) -> _ClassLookup:
    """Return the cached lookup that equals `lookup`, whose dictionaries may already be built."""
    return lookup
