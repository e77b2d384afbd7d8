"""The exported graph reads a string as the same class that `predict` does."""

import random
import string
import sys
import unicodedata
from collections import defaultdict
from functools import cache

import numpy as np
import pytest

from nnspec.data.core.classes import MISSING, UNSEEN, fold_text, get_class_indices
from nnspec.data.readers.literals import NUMERIC_NULL_VALUES
from nnspec.interop.onnx.builder import OnnxBuilder
from nnspec.interop.onnx.exporter import convert_to_onnx
from nnspec.interop.onnx.input_encoding import _export_codes
from nnspec.interop.onnx.transducer import FOLDABLE_CODE_POINTS
from tests.interop.onnx.test_export import assert_matches_predict, build_random_model, run_exported

ALL_CHARACTERS = "".join(map(chr, range(sys.maxunicode + 1)))
SPACES = [*filter(str.isspace, ALL_CHARACTERS[:0x10000]), "\0"]
MARKS = "\u0301\u0302\u0308\u0323\u0328\u0345\u0651\u064e\u3099"
AFFIXES = [
    ".",
    "..",
    " .",
    ". ",
    ".0",
    "0",
    "0" * 40,
    "1",
    "+",
    "-",
    "_",
    "x",
    "\u200b",
    "\U0001f600",
    *MARKS,
]
OTHER_WORDS = ["Y", "n", "TRUE", "off", "1", "0", "-0.0", "1.0", "Ja", "mißing", *sorted(NUMERIC_NULL_VALUES)]


def build_model(kind, classes, missing=(), declared=None):
    rows = {"c": classes * 2, "y": np.arange(2.0 * len(classes))}
    inputs = {"c": {"type": kind, "missing": list(missing), "classes": declared}}
    return build_random_model({"inputs": inputs, "outputs": {"y": "number"}}, rows)


def get_classes(model):
    return model.fitted.inputs["c"].classes


def compute_exported_codes(model, strings):
    builder = OnnxBuilder()
    codes = _export_codes(builder, model, "c")
    builder.add_output("code", builder.gather_columns(codes, 0), np.int64)
    return run_exported(builder.build_model("codes", ""), {"c": strings})["code"].tolist()


def compute_predict_codes(model, strings):
    column = model.network.read_table({"c": strings}, outputs="none").get_categorical("c")
    return get_class_indices(column, get_classes(model)).tolist()


def assert_codes_match(model, strings):
    """Return the codes of `strings`, after comparing the export's with those of `predict`."""
    expected = compute_predict_codes(model, strings)
    actual = compute_exported_codes(model, strings)
    mismatches = [row for row in zip(strings, actual, expected, strict=True) if row[1] != row[2]]
    assert not mismatches
    return expected


@cache
def find_compatibility_forms():
    forms = defaultdict(list)
    for character in ALL_CHARACTERS[: FOLDABLE_CODE_POINTS.stop]:
        if (folded := unicodedata.normalize("NFKC", character).casefold()) != character:
            forms[folded].append(character)
    return forms


def mutate_text(text, rng):
    """Return `text` with one change, which may or may not preserve its class."""
    index, forms = rng.randint(0, len(text)), find_compatibility_forms()
    head, tail = text[:index], text[index:]
    lengths = [length for length in range(1, len(tail) + 1) if tail[:length].casefold() in forms]
    match rng.randrange(9):
        case 0 | 1 | 2 if lengths:
            length = rng.choice([lengths[0], lengths[-1]])
            return head + rng.choice(forms[tail[:length].casefold()]) + tail[length:]
        case 3:
            return head + rng.choice([str.upper, str.lower, str.title, str.casefold])(tail)
        case 4:
            return head + unicodedata.normalize(rng.choice(["NFC", "NFD", "NFKC", "NFKD"]), tail)
        case 5:
            first, inner, last = ("".join(rng.choices(SPACES, k=rng.randrange(3))) for _ in range(3))
            return first + text.replace(" ", inner) + last
        case 6:
            affix = rng.choice([*AFFIXES, rng.choice(SPACES)])
            return rng.choice([text + affix, affix + text, head + affix + tail])
        case 7:
            return head + rng.choice([tail[1:], tail[1:2] + tail[:1] + tail[2:]])
    return unicodedata.normalize("NFD", text)


def generate_variants(words, count, seed=0):
    rng, variants = random.Random(seed), []
    for text in rng.choices(words, k=count):
        for _ in range(rng.randint(1, 5)):
            variants.append(text := mutate_text(text, rng))
    return variants


CASES = [
    ("category", ["yes", "no"], []),
    ("binary", ["yes", "no"], []),
    ("binary", [">50K", "<=50K"], ["not known"]),
    ("category", ["New York", "McDonald\u00b4s", "U.S.", "a|b", "(x)", "c++", "\\d", "[a-z]*^", "_a_"], []),
    ("category", ["office", "5kg", "m2", "VIII", "wait...", "a .", ".", "STRASSE", "10 a.m."], ["ﬁnal"]),
    ("category", ["빨강", "빨가", "(주)한국", "ガイド", "株式会社", "\U00020122", "\ufdfa"], []),
    ("category", ["Việt", "Viêt", "ą́", "á̈", "ä́", "ΟΔΟΣ", "ΐ", "ᾴ", "\u037a", "İ", "\u0628\u0651\u064e"], []),
    ("category", ["0", "1", "-2", "2.5", "0.1", "10", "3+", "007", "2.5\u0301", "ệ"], [-99, "n. d."]),
    ("category", ["9007199254740992", "9007199254740993", "9" * 31, "9" * 32, "other"], [0.5]),
    ("category", [*string.ascii_letters, "é", "ệ", "²", "2", "2.0", "a b"], ["Unknown", 1]),
    ("category", [str(2**60), str(2**60 + 1), "7"], []),
    ("category", ["only"], []),
    ("category", ["None", "1", "2", "3+"], []),
    ("binary", ["None", "Some"], []),
]


@pytest.mark.parametrize(("kind", "classes", "missing"), CASES)
def test_generated_variants_match_predict(kind, classes, missing):
    model, words = build_model(kind, classes, missing), [*classes, *map(str, missing)]
    strings = generate_variants(words, 500) + generate_variants(OTHER_WORDS, 200) + OTHER_WORDS
    codes = assert_codes_match(model, strings)
    inexact_codes = {code for text, code in zip(strings, codes, strict=True) if text not in classes}
    assert inexact_codes >= {UNSEEN, MISSING}
    assert len(inexact_codes) - 2 > len(get_classes(model)) / 2


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("o\ufb03ce", "office"),
        ("5\u338f", "5kg"),
        ("\U0001d40e\U0001d41f\ufb01ce.", "office"),
        ("Vi\u00ea\u0323t", "Việt"),
        ("2.5000000000000000001", "2.5"),
        ("o\ufb00ce", None),
        ("of fice", None),
        ("office\u0301", None),
        ("Vi\u0323\u00eat", None),
        ("2.5\u0323", None),
        ("office." + "x" * 200, None),
    ],
)
def test_exported_class_of_a_variant(text, expected):
    model = build_model("category", ["office", "5kg", "Việt", "2.5"])
    expected_code = get_classes(model).index(expected) if expected else UNSEEN
    assert assert_codes_match(model, [text]) == [expected_code]


def test_declared_classes_that_normalize_alike_match_predict():
    classes = ["ab", "AB", "NA", "none"]
    model = build_model("category", classes, declared=classes)
    assert assert_codes_match(model, ["ab", "AB", "AB ", "na ", "NONE", "nil"]) == [0, 1, 0, 2, 3, MISSING]


def test_boolean_synonyms_map_to_one_class():
    model = build_model("category", ["yes", "yes", "Y", "no", "no", "FALSE"])
    assert assert_codes_match(model, ["yes", "Y", "no", "FALSE", "other"]) == [1, 1, 0, 0, UNSEEN]


def test_large_category_matches_predict():
    classes = [f"Small Town office {index}" for index in range(3000)]
    model, strings = build_model("category", classes), generate_variants(classes, 300)
    assert len(set(assert_codes_match(model, strings))) > 100
    assert_matches_predict(model, {"c": strings})


def test_class_name_beyond_the_read_length_is_exact_or_an_error():
    long_class = "x" * 251
    model = build_model("category", ["short", long_class], missing=["m" * 251])
    strings = [long_class, "SHORT", "Short", "x" * 250, "xs" * 500]
    assert assert_codes_match(model, strings) == [1, 0, 0, UNSEEN, UNSEEN]
    with pytest.raises(Exception, match="over 250 characters must be spelled as in the model"):
        compute_exported_codes(model, [long_class.upper()])


def test_decimal_commas_of_the_training_file_match_predict(tmp_path):
    cells = ["2,5", "1,0", "3+", "0,5 l", "12,5 €", "-9,9", "Smith, J"]
    path = tmp_path / "train.csv"
    path.write_text("c;y\n" + "".join(f"{cell};0,5\n" for cell in cells), encoding="utf-8")
    inputs = {"c": {"type": "category", "missing": [-9.9]}}
    model = build_random_model({"inputs": inputs, "outputs": {"y": "number"}}, path)
    training_column = model.network.read_table(path).get_categorical("c")
    training_codes = get_class_indices(training_column, get_classes(model)).tolist()
    assert assert_codes_match(model, cells) == training_codes
    assert sorted(training_codes) == [MISSING, *range(6)]
    assert_codes_match(model, generate_variants(cells, 300))
    assert compute_exported_codes(model, []) == []


def test_batch_without_rows_runs():
    exported = convert_to_onnx(build_model("category", ["yes", "no"], ["unknown"]))
    assert run_exported(exported, {"c": []})["y"].shape == (0,)


def test_unicode_database_meets_the_assumptions_of_the_transducer():
    higher_planes = ALL_CHARACTERS[FOLDABLE_CODE_POINTS.stop :]
    assert fold_text(higher_planes) == higher_planes
    assert not any(map(str.isspace, ALL_CHARACTERS[0x10000:]))
    for characters in find_compatibility_forms().values():
        for character in characters:
            folded = fold_text(character)
            assert fold_text(folded) == folded
            assert folded[-1].isspace() == character.isspace()
