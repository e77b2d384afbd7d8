from datetime import UTC, date, datetime

import numpy as np
import pytest

from nnspec.data.core.classes import MISSING, UNSEEN, get_class_indices, infer_classes
from nnspec.data.core.table import CategoricalColumn
from nnspec.errors import NnspecError


def make_column(*values):
    return CategoricalColumn(list(values), np.arange(len(values), dtype=np.int32))


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (["yes", "no", " YES"], ["no", "yes"]),
        (["TRUE", "false", "True"], [False, True]),
        (["Y", "no", "1"], ["no", "Y"]),
        (["10", "9", 9.0, "2.5"], [2.5, 9, 10]),
        (["007", "7", "2E5"], ["2E5", "007", "7"]),
        (["room 10", "Room 9", "room  9"], ["Room 9", "room 10"]),
        (["fraud", "not fraud"], ["not fraud", "fraud"]),
        ([">50K", "<=50K", ">50K."], ["<=50K", ">50K"]),
        (["+", "-"], ["-", "+"]),
        (["t", "n", "f"], ["f", "n", "t"]),
        (list("abcdefghijABCDEFGHIJ"), list("AaBbCcDdEeFfGgHhIiJj")),
    ],
)
def test_infer_classes_merges_converts_and_sorts_make_column(cells, classes):
    actual = infer_classes(make_column(*cells))
    assert [(label, type(label)) for label in actual] == [(label, type(label)) for label in classes]
    assert get_class_indices(make_column(*cells), actual).min() >= 0


def test_infer_classes_ignores_unreferenced_values():
    assert infer_classes(make_column("a", "b", "c")[1:]) == ["b", "c"]


def test_class_lookup_prefers_exact_match():
    cells = CategoricalColumn(["a", "A", " B", "z"], np.array([0, 1, 2, 3, -1], np.int32))
    assert get_class_indices(cells, ["A", "a", "b"]).tolist() == [1, 0, 2, UNSEEN, MISSING]
    assert get_class_indices(make_column("Yes", False, "0", 1.0, 2), [0, 1]).tolist() == [1, 0, 0, 1, UNSEEN]


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        (" 1e3 ", 1000),
        ("+.5", 0.5),
        ("1 234,5", 1234.5),
        ("1'234.5", 1234.5),
        ("1,23,456", 123456),
        ("12,5 €", 12.5),
        ("\u22123", -3),
        ("3-", -3),
        ("45%", 0.45),
        ("1,1 %", 0.011),
        ("$1,234", 1234),
        ("\uff11\uff12", 12),
        ("TRUE", 1),
        (2**60, 2.0**60),
        *(
            (cell, None)
            for cell in (None, float("nan"), "", " NA", "n/a", "?", ".", "..", "N.A.", "-", "None", "#DIV/0!")
        ),
    ],
)
def test_number_literal_is_parsed(read, cell, value):
    assert read({"x": cell}, x="number") == {"x": [value]}


@pytest.mark.parametrize(
    "cell", ["12 kg", "1,2,3", "1.2.3", "--1", "0x10", "1e999", float("inf"), 10**400, [1, 2], {}]
)
def test_invalid_number_raises(read, cell):
    with pytest.raises(NnspecError, match="data:2:1: x should be a number"):
        read([{"x": 1}, {"x": cell}], x="number")


def test_missing_values_are_declared_per_input_or_globally(read):
    actual = read(
        "a,b,c\n-1.0,-1,-1\nlost,2,LOST\n",
        {"missing": "lost"},
        a={"type": "number", "missing": -1},
        b="number",
        c="category",
    )
    assert actual == {"a": [None, None], "b": [-1, 2], "c": ["-1", None]}


def test_null_strings_depend_on_column_type_and_declared_classes(read):
    rows = {"a": ["None", "NA", "high"], "b": ["NA", "EU", "null"], "c": ["NA", "null", " "]}
    actual = read(rows, a="category", b={"type": "category", "classes": ["NA", "EU"]}, c="text")
    assert actual == {"a": ["None", None, "high"], "b": ["NA", "EU", None], "c": ["NA", "null", None]}


MIDNIGHT = datetime(2024, 3, 25, tzinfo=UTC).timestamp()
DATE_LITERALS = [
    "2024-03-25",
    "2024/3/25",
    "25/03/2024",
    "3/25/24",
    "25.03.2024",
    "25-Mar-24",
    "March 25th, 2024",
    "Mon, 25 Mar 2024",
    "2024년 3월 25일",
    "20240325",
    "45376",
    "1711324800",
    "1711324800000",
    date(2024, 3, 25),
    np.datetime64("2024-03-25"),
    MIDNIGHT,
]
DATETIME_LITERALS = [
    "2024-03-25T13:30:00Z",
    "2024-03-25 15:30+02:00",
    "3/25/2024 1:30 PM",
    "25/03/2024 08:00:00 -0530",
    "2024. 3. 25. 오후 1:30",
]


@pytest.mark.parametrize(
    ("cell", "seconds"),
    [
        *((cell, MIDNIGHT) for cell in DATE_LITERALS),
        *((cell, MIDNIGHT + 48_600) for cell in DATETIME_LITERALS),
        ("13:30", 48_600),
    ],
)
def test_date_literal_is_parsed(read, cell, seconds):
    assert read([{"day": cell}, {"day": "NA"}], day="date") == {"day": [seconds, None]}


def test_ambiguous_day_order_is_resolved_by_other_row_or_format(read):
    with pytest.raises(NnspecError, match=r"data:1:1: .* whether the day or the month comes first"):
        read({"day": "01/03/2024"}, day="date")
    march_first = MIDNIGHT - 24 * 86_400
    assert read({"day": ["01/03/2024", "25/03/2024"]}, day="date")["day"][0] == march_first
    assert read({"day": ["03/01/2024", "2024-03-25"]}, day={"type": "date", "format": "%m/%d/%Y"})["day"] == [
        march_first,
        MIDNIGHT,
    ]


@pytest.mark.parametrize("date_format", ["%Y-%m-%d", "%d %b %Y"])
def test_unrelated_format_does_not_resolve_day_order(read, date_format):
    date_input = {"type": "date", "format": date_format}
    with pytest.raises(NnspecError, match="whether the day or the month comes first"):
        read({"day": "01/03/2024"}, day=date_input)
    assert read({"day": "25/03/2024"}, day=date_input) == {"day": [MIDNIGHT]}


@pytest.mark.parametrize("cell", ["soon", "2024-02-30", "03/25/2024", "25/03/2024 99:00"])
def test_invalid_date_raises(read, cell):
    with pytest.raises(NnspecError, match="data:2:1: day should be a date"):
        read({"day": ["25/03/2024", cell]}, day="date")


@pytest.mark.parametrize(("cell", "value"), [("5,760원", 5760), ("EUR 12,50", 12.5), ("R$ 1.234,5", 1234.5)])
def test_currency_codes_are_ignored(read, cell, value):
    assert read({"x": [cell]}, x="number") == {"x": [value]}


@pytest.mark.parametrize(
    "cell",
    ["1er juillet 2024", "1 juil. 2024", "1. Juli 2024", "1 de julio de 2024", "2024/07/01 1:00:00 AM GMT+1"],
)
def test_localized_dates_are_parsed(read, cell):
    assert read({"x": [cell]}, x="date") == {"x": [datetime(2024, 7, 1, tzinfo=UTC).timestamp()]}


def test_leading_two_digit_year_is_not_parsed_as_day(read):
    days = ["24.03.15", "24.03.16 12:00"]
    with pytest.raises(NnspecError, match="the day or the year comes first"):
        read({"x": days}, x="date")
    start = datetime(2024, 3, 15, tzinfo=UTC).timestamp()
    assert read({"x": days}, x={"type": "date", "format": "%y.%m.%d"}) == {"x": [start, start + 36 * 3600]}
    assert read({"x": ["15.03.24", "16.03.24"]}, x="date")["x"][0] == start
