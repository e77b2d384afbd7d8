import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nnspec.data.readers import delimited, files, streams
from nnspec.errors import NnspecError

pytestmark = pytest.mark.usefixtures("csv_backend")

CLEAN = "city,price,rooms\nZürich,1250.5,3\nOslo,980,\nSão Paulo,-7.25,12\n"
INPUTS = {"city": "category", "price": "number", "rooms": "number"}
EXPECTED = {"city": ["Zürich", "Oslo", "São Paulo"], "price": [1250.5, 980, -7.25], "rooms": [3, None, 12]}
HEADER, BODY = CLEAN.split("\n", 1)


def compress_zip(content, has_password=False):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr(zipfile.ZipInfo("table.csv"), content)
        file.getinfo("table.csv").flag_bits |= has_password
    return archive.getvalue()


FILE_VARIANTS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "thousands points": "city;price;rooms\nZürich;1.250,5;3\nOslo;980;\nSão Paulo;-7,25;12\n",
    "thousands commas": CLEAN.replace("1250.5", '"1,250.50"'),
    "currency": CLEAN.replace("1250.5", "$1250.5").replace("-7.25", "($7.25)"),
    "aligned": 'city         price rooms\nZürich      1250.5     3\nOslo 980 NA\n"São Paulo" -7.25 12\n',
    "R": '"city" "price" "rooms"\n"1" "Zürich" 1250.5 3\n"2" "Oslo" 980 NA\n"3" "São Paulo" -7.25 12\n',
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-32": CLEAN.encode("utf-32"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "bzip2": bz2.compress(CLEAN.encode()),
    "fast bzip2": bz2.compress(CLEAN.encode(), 1),
    "xz": lzma.compress(CLEAN.encode()),
    "zip": compress_zip(CLEAN),
    "no final newline": CLEAN.rstrip(),
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "titles": f"Price, by city,\nMade:,today\n\n{CLEAN}",
    "comments": f"# made today\n{CLEAN}# the end\n",
    "empty rows": f"\n{HEADER}\n\n{BODY},,\n \n\n",
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "separator after each row": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "inexact header": f" City ,PRICE (EUR),Rooms\n{BODY}",
    "types": f"{HEADER}\nString,Float,Int\n{BODY}",
    "units": f"{HEADER}\n,EUR,count\n{BODY}",
    "concatenated files": CLEAN.replace("Oslo", f"{HEADER}\nOslo"),
    "totals": f"{CLEAN}Total,2223.25,15\n",
    "all quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "json lines": '{"city": "Zürich", "price": 1250.5, "rooms": 3}\n\n{"price": "980", "city": "Oslo"}\n'
    '{"city": "São Paulo", "price": -7.25, "rooms": 12}\n',
    "json list": '[{"city": "Zürich", "price": 1250.5, "rooms": 3},\n{"price": 980, "city": "Oslo"},\n'
    '{"city": "São Paulo", "price": -7.25, "rooms": 12}]',
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_every_file_variant_equals_clean_file(read, variant):
    assert read(FILE_VARIANTS[variant], **INPUTS) == EXPECTED


INVALID_FILES = [
    ("a,b\n1,2\n3\n5,6\n", ":3:2: this row has 1 cell(s)"),
    ('a,b,c\n1,2,3\n4,"5,6"\n', ":3:3: this row has 2 cell(s)"),
    ("a,b\n1,2\n3,4,5\n5,6\n", ":3:3: this row has 3 cell(s)"),
    ("a,b\n1,2\n\n3,oops\n", ":4:2: b should be a number, got 'oops'"),
    ('a,b,c\n1,2,"x\ny"\n3,inf,z\n', ":4:2: b should be a number, got 'inf'"),
    ("a,b\n1,1_000\n2,3\n", ":2:2: b should be a number"),
    ('a,b\n1,"1,234"\n2,987\n', ":2:2: b is '1,234', which may be 1234 or 1.234"),
    ("a,bb\n1,2\n", "no column is named 'b'\n  Did you mean 'bb'?"),
    ("a,b,b\n1,2,3\n", "columns 2 and 3 could each be 'b'"),
    ('{"a": 1, "b": 2}\n{"a": 1, "b": }\n', ":2:15: not valid JSON"),
    ("\n\n", "this file is empty"),
    (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "cannot be read"),
    (compress_zip(CLEAN, has_password=True), "password required"),
    (b"PAR1\x15\x04 truncated", "cannot be read as Parquet"),
    (bytes(range(256)), "is not utf-8 text"),
]


@pytest.mark.parametrize(("content", "message"), INVALID_FILES, ids=[message for _, message in INVALID_FILES])
def test_invalid_file_raises_with_location(read, content, message):
    with pytest.raises(NnspecError) as error:
        read(content, a="number", b="number")
    assert message in str(error.value)


@pytest.mark.parametrize(("mark", "value"), [(".", 1234), (",", 1.234)])
def test_decimal_option_resolves_ambiguous_number(read, mark, value):
    assert read("a;b\n1;1,234\n", {"decimal": mark}, b="number") == {"b": [value]}


@pytest.mark.parametrize("mark", ".,")
def test_three_digit_integers_imply_thousands_separator(read, mark):
    content = "a;b\n1;1_234\n1;987\n1;22_000\n1;5_100\n".replace("_", mark)
    assert read(content, b="number") == {"b": [1234, 987, 22000, 5100]}


def test_decimal_mark_is_inferred_from_other_column(read):
    assert read("a;b\n0,5;12.000\n1;7\n", b="number") == {"b": [12000, 7]}


@pytest.mark.parametrize(
    ("encoding", "word"), [("cp949", "남"), ("cp932", "東京"), ("cp1252", "naïve"), ("utf-16-le", "plain")]
)
@pytest.mark.parametrize("ascii_row_count", [0, 5000])
def test_non_utf8_file_requires_encoding(read, encoding, word, ascii_row_count):
    content = ("a,b\n" + "x,1\n" * ascii_row_count + f"{word},1\n").encode(encoding)
    with pytest.raises(NnspecError, match=r"--set data\.encoding="):
        read(content, a="text")
    assert read(content, {"encoding": encoding}, a="text")["a"][-1] == word


def test_byte_order_mark_overrides_encoding_option(read):
    assert read("a,b\ncafé,1\n".encode("utf-8-sig"), {"encoding": "cp1252"}, a="text") == {"a": ["café"]}


@pytest.mark.parametrize(
    ("content", "format_name"),
    [
        ("% Weather\n\n@RELATION w\n@attribute a numeric\n@data\n1\n", "ARFF"),
        ("+1 3:0.14 4:0.11\n-1 2:0.94\n", "LIBSVM"),
        ("# ranks\n0\n2 qid:1 1:1 20:1e-3 # first\n", "LIBSVM"),
    ],
)
def test_unsupported_format_error_names_format(read, content, format_name):
    with pytest.raises(NnspecError, match=f"in the {format_name} format"):
        read(content, a="number")


def test_times_of_day_are_not_libsvm_pairs(read):
    assert read("1 12:30\n2 0:01\n", {"names": ["a", "b"]}, b="date") == {"b": [45_000, 60]}


def test_tsv_cell_may_contain_quoted_newline(read):
    actual = read('x\tnote\ty\n1\t"first\nsecond"\t0\n2\tlate\t1\n', note="text", y="number")
    assert actual == {"note": ["first\nsecond", "late"], "y": [0, 1]}


@pytest.mark.parametrize(("header", "names"), [("", ["a", "b", "c", "name"]), ("a b c\tname\n", None)])
def test_spaces_and_tabs_separate_cells_in_one_row(read, header, names):
    content = header + '18.0   8   1\t"ford\ttorino"\n15.5  4   3\t"vw  bus"\n9.5  6   2\t"fiat"\n'
    actual = read(content, {"names": names}, b="number", c="number", name="text")
    assert actual == {"b": [8, 4, 6], "c": [1, 3, 2], "name": ["ford\ttorino", "vw  bus", "fiat"]}


def test_tsv_keeps_space_separated_vector_in_one_cell(read):
    vector = {"type": "vector", "size": 2}
    assert read("a\t1 2\nb\t3 4\n", {"names": ["k", "v"]}, v=vector) == {"v": [[1, 2], [3, 4]]}
    assert read("k\tv\na\t1 2\nb\t3 4\n", v=vector) == {"v": [[1, 2], [3, 4]]}


def test_line_length_limit_exempts_json_list(read, monkeypatch):
    monkeypatch.setattr(streams, "MAX_LINE_LENGTH", 50)
    monkeypatch.setattr(files, "BLOCK_SIZE", 20)
    assert read(json.dumps([{"a": 1}] * 30), a="number") == {"a": [1] * 30}
    with pytest.raises(NnspecError, match="a line may hold 50 characters"):
        read("a,b\n1," + "x" * 100, a="number")


def test_unbalanced_quotes_do_not_merge_rows(read):
    texts = ['"Hi there', 'she said"', '"So" it goes', '5" disk']
    content = "".join(f"ham\t{text}\n" for text in texts)
    assert read(content, {"names": ["label", "text"]}, text="text") == {"text": texts}


def test_single_column_keeps_commas_and_missing_values(read):
    assert read("a\nwell, well\n\nfine\n\n", a="text") == {"a": ["well, well", None, "fine"]}


@pytest.mark.parametrize("content", ["0,1,2\n", "1,2\n", "b,a\n2,1\n"])
def test_names_option_allows_optional_target_and_header(read, content):
    actual = read(content, {"names": ["target", "a", "b"]}, a="number", b="number")
    assert (actual["a"], actual["b"]) == ([1], [2])


def test_first_row_with_missing_values_or_newlines_is_read(read):
    names = {"names": ["a", "b", "c"]}
    assert read("1,,\n2,3,4\n5,6,7\n", names, a="number") == {"a": [1, 2, 5]}
    assert read('1,"x\ny",2\n3,z,4\n', names, a="number") == {"a": [1, 3]}
    assert read('a,"b\n(cm)"\n1,2\n', b="number") == {"b": [2]}


def test_header_only_file_has_no_rows(read):
    assert read("a,b\n", a="number", b="category") == {"a": [], "b": []}


FAST_SETTINGS = settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
TEXTS = st.text('ab ,;"\né', max_size=8).map(lambda text: f"x{text}x")


@FAST_SETTINGS
@given(
    st.lists(st.tuples(TEXTS, st.floats(allow_nan=False, allow_infinity=False)), min_size=1, max_size=12),
    st.sampled_from(",;|"),
    st.integers(150, 250),
)
def test_csv_round_trips_for_any_block_size(read, monkeypatch, rows, separator, block_size):
    monkeypatch.setattr(delimited, "BLOCK_SIZE", block_size)
    monkeypatch.setattr(files, "BLOCK_SIZE", block_size)
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("note", "size"), *rows])
    actual = read(text.getvalue().encode("utf-8-sig"), note="text", size="number")
    assert list(zip(actual["note"], actual["size"], strict=True)) == rows


@FAST_SETTINGS
@given(st.text('ab1 ,;\t"\n\r.#{}:-', max_size=40), st.sampled_from(["", "a,b\n", '{"a": ']))
def test_arbitrary_text_is_read_or_raises_with_location(read, text, prefix):
    try:
        actual = read(prefix + text, a="number", b="category")
    except NnspecError as error:
        assert error.problems[0].location  # noqa: PT017
    else:
        assert len(actual["a"]) == len(actual["b"])


def test_survey_metadata_rows_are_skipped(read):
    content = "Q1,Q2,Q3\nYour age?,Your pay?,Smoker?\n{id:1},{id:2},{id:3}\n30,900,No\n40,800,Yes\n"
    assert read(content, Q1="number", Q3="category") == {"Q1": [30, 40], "Q3": ["No", "Yes"]}


def test_late_decimal_comma_never_gives_mixed_marks_in_column(read, monkeypatch):
    content = "x;k\n" + "1.234;a\n" * 200 + "2.345;a\n3.456,5;a\n"
    assert read(content, x="number")["x"][-3:] == [1234, 2345, 3456.5]
    monkeypatch.setattr(files, "BLOCK_SIZE", 100)
    with pytest.raises(NnspecError, match=r"data\.decimal"):
        read(content, x="number")
    assert read(content, {"decimal": "comma"}, x="number")["x"][::100] == [1234, 1234, 2345]


def test_first_row_of_missing_values_is_not_metadata(read):
    content = "who,x,z\nann,ask,later\nbo,1,2\n"
    assert read(content, {"missing": ["ask", "later"]}, x="number") == {"x": [None, 1]}
    assert read("who,x,z\nann,TRUE,FALSE\nbo,1,0\n", x="number") == {"x": [1, 1]}
    with pytest.raises(NnspecError, match="x should be a number"):
        read(content.replace("later", "ask"), x="number")


@pytest.mark.parametrize("notes", ["\nSource: the census\nNotes\n", ",,\nSource: the census,,\n,,\n"])
def test_footnotes_are_skipped(read, notes):
    assert read(f"who,x,z\nann,1,2\nbo,,\n{notes}", x="number") == {"x": [1, None]}


def test_unlabelled_texts_are_not_footnotes(read):
    assert read("t,k\nso good,1\n\nso bad,\n", t="text") == {"t": ["so good", "so bad"]}


def test_headerless_row_without_target_may_end_with_missing_value(read):
    assert read("5,\n", {"names": ["a", "b", "target"]}, a="number", b="number") == {"a": [5], "b": [None]}
