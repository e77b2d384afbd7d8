"""ONNX nodes that read a string as the class, or the missing value, that `predict` reads it as."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import numpy_helper

from nnspec.data.core.classes import (
    BOOLEAN_VALUES,
    FRACTION_PATTERN,
    INTEGER_PATTERN,
    LONGEST_NUMERAL,
    MISSING,
    UNSEEN,
    build_normalized_lookup,
    compose_text,
    fold_text,
    is_case_sensitive,
    normalize_label,
)
from nnspec.data.readers.categorical import POSSIBLE_FRACTION, find_comma_classes
from nnspec.interop.onnx.builder import OnnxBuilder
from nnspec.interop.onnx.transducer import WHITESPACE, Transducer
from nnspec.spec.schema.base import Label


def add_exact_lookup(builder: OnnxBuilder, values: str, codes: Mapping[Any, int]) -> str:
    """Return the entry of `codes`, or `UNSEEN`, for each of `values`, which are strings or float64."""
    keys = list(codes)
    attributes: dict[str, Any] = {"values_int64s": list(codes.values()), "default_int64": UNSEEN}
    if isinstance(keys[0], str):
        attributes["keys_strings"] = keys
    else:
        attributes["keys_tensor"] = numpy_helper.from_array(np.array(keys))
    return builder("LabelEncoder", values, domain="ai.onnx.ml", **attributes)


def add_normalized_lookup(
    builder: OnnxBuilder, strings: str, classes: list[Label], null_words: list[str], null_values: list[Label]
) -> str:
    """Return the class index, `MISSING` or `UNSEEN` for each of `strings` `[rows]`.

    `null_words` match in any letter case and padding, and `null_values` after `normalize_label`.
    """
    # RE2 folds case only between single characters. `ß` is the one expansion that a null word contains.
    word_pattern = "|".join(map(re.escape, null_words)).replace("ss", "(?:ss|ß)")
    padding = f"[{WHITESPACE}]*"
    is_missing = builder("RegexFullMatch", strings, pattern=f"(?i){padding}(?:{word_pattern}){padding}")
    if null_values:
        is_missing = builder("Or", is_missing, _add_membership_test(builder, strings, null_values))
    get_index = build_normalized_lookup(classes)
    spellings = _generate_spellings([*classes, *map(str, BOOLEAN_VALUES)])
    indices = {text: index for text in spellings if (index := get_index(text)) != UNSEEN}
    codes = _add_folded_lookup(builder, strings, indices, is_case_sensitive(classes))
    return builder("Where", is_missing, np.int64(MISSING), codes)


def replace_decimal_commas(builder: OnnxBuilder, strings: str, classes: list[Label]) -> str:
    """Replace each possible decimal comma by a point, except in a string that matches one of `classes`."""
    is_fraction = builder("RegexFullMatch", strings, pattern=POSSIBLE_FRACTION.pattern)
    if comma_classes := find_comma_classes(classes):
        is_class = _add_membership_test(builder, strings, comma_classes)
        is_fraction = builder("And", is_fraction, builder("Not", is_class))
    head, tail = builder.split_once(strings, ",")
    joined = builder.concat_strings(head, np.array(".", object), tail)
    return builder("Where", is_fraction, joined, strings)


def _add_membership_test(builder: OnnxBuilder, strings: str, labels: list[Label]) -> str:
    """Return whether each of `strings` equals one of `labels` after `normalize_label`."""
    keys = set(map(normalize_label, labels))
    codes = {text: 0 for text in _generate_spellings(labels) if normalize_label(text) in keys}
    return builder("Equal", _add_folded_lookup(builder, strings, codes), np.int64(0))


def _generate_spellings(labels: Sequence[Label]) -> Iterator[str]:
    """Yield a superset of the spellings of `labels`, up to folding, whitespace and a fraction's digits."""
    for label in labels:
        key = normalize_label(label)
        if isinstance(key, str):
            stems = [key]
        else:
            stems = [np.format_float_positional(float(key), trim="0")]
            stems += [f"{sign}{abs(int(key))}" for sign in ("", "+", "-") if key % 1 == 0]
        yield str(label)
        yield from (stem + suffix for stem in stems for suffix in ("", "."))


def _add_folded_lookup(
    builder: OnnxBuilder, strings: str, codes: Mapping[str, int], case_sensitive: bool = False
) -> str:
    """Return the entry of `codes`, or `UNSEEN`, whose key each of `strings` equals, folded or as a number."""
    keys = ((normalize_label(text), code) for text, code in codes.items())
    number_codes = {} if case_sensitive else {key: code for key, code in keys if isinstance(key, float)}
    numerals = [f"{LONGEST_NUMERAL}.", "+0123456789"] if number_codes else []
    transducer = Transducer([*codes, *numerals], compose_text if case_sensitive else fold_text)
    projections = transducer.add_projections(builder, strings)
    joined = builder.concat_strings(*projections)
    joined_codes = {"".join(transducer.project(text)): code for text, code in codes.items()}
    result = add_exact_lookup(builder, joined, joined_codes)
    if not number_codes:
        return result
    # An integer can exceed the precision of float64, so only a numeral with a fraction is parsed.
    pattern = rf" {INTEGER_PATTERN}{FRACTION_PATTERN}\.?" * len(projections)
    is_numeral = builder("RegexFullMatch", joined, pattern=pattern)
    numbers = _parse_numerals(builder, builder("Where", is_numeral, projections[0], np.array("0", object)))
    return builder("Where", is_numeral, add_exact_lookup(builder, numbers, number_codes), result)


def _parse_numerals(builder: OnnxBuilder, numerals: str) -> str:
    """Convert `numerals` `[rows]`, each with an optional final period, to float64."""
    stems, _ = builder.split_once(builder.concat_strings(numerals, np.array(" ", object)), ". ")
    return builder.add_cast(stems, np.float64)
