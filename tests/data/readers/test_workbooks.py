import zipfile
from datetime import UTC, datetime

import pytest
import xlsxwriter
import xlwt

from nnspec.data.readers import workbook_size
from nnspec.errors import NnspecError

TIMESTAMP = datetime(2024, 3, 25, 12)
SECONDS = TIMESTAMP.replace(tzinfo=UTC).timestamp()
ROWS = [["size", "kind"], [1.234, "007"], [2, "é"]]
CELLS = {"size": [1.234, 2], "kind": ["007", "é"]}
EMPTY_CELLS = '<table:table-cell table:number-columns-repeated="16382"/>'
EMPTY_ROWS = f'<table:table-row table:number-rows-repeated="1048000">{EMPTY_CELLS}</table:table-row>'


def write_xlsx(path, outlier_address=None, value=None, rows=ROWS):
    with xlsxwriter.Workbook(path) as workbook:
        worksheet = workbook.add_worksheet()
        for index, row in enumerate(rows):
            worksheet.write_row(index, 0, row)
        if outlier_address:
            worksheet.write(outlier_address, value, workbook.add_format({"bold": True}))
    return path


def write_xls(path, large_sheet_count=0):
    workbook = xlwt.Workbook()
    worksheet = workbook.add_sheet("Rows")
    for index, row in enumerate(ROWS):
        for column, cell in enumerate(row):
            worksheet.write(index, column, cell)
    for index in range(large_sheet_count):
        workbook.add_sheet(f"Large {index}").write(65_535, 255, 1)
    workbook.save(path)
    return path


def format_ods_row(cells):
    return f"<table:table-row>{cells}</table:table-row>"


def format_ods_cell(value):
    value_type = '"string"' if isinstance(value, str) else f'"float" office:value="{value}"'
    return f"<table:table-cell office:value-type={value_type}><text:p>{value}</text:p></table:table-cell>"


def write_ods(path, last_row=""):
    """Write `ROWS`, padded with repeated empty cells and rows as LibreOffice does."""
    rows = (
        "".join(format_ods_row("".join(map(format_ods_cell, row)) + EMPTY_CELLS) for row in ROWS)
        + EMPTY_ROWS
        + last_row
    )
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="Rows">{rows}</table:table>')
    return path


def test_xlsx_with_cover_sheet_title_and_text_numbers_is_read(read, tmp_path):
    path = tmp_path / "book.xlsx"
    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd"}) as workbook:
        workbook.add_worksheet("About").write_row(0, 0, ["Made", "today"])
        worksheet = workbook.add_worksheet("Rows")
        rows = [
            ["Sales"],
            [],
            ["size", "kind", "time", "amount"],
            [1.234, "007", TIMESTAMP, "1,5"],
            [3e-12, 7, None, "2.000"],
        ]
        for index, row in enumerate(rows):
            worksheet.write_row(index + 1, 0, row)
    actual = read(path, size="number", kind="category", time="date", amount="number")
    assert actual == {
        "size": [1.234, 3e-12],
        "kind": ["007", "7"],
        "time": [SECONDS, None],
        "amount": [1.5, 2000],
    }
    with pytest.raises(NnspecError, match=r"book\.xlsx:5:3: time should be a number"):
        read(path, time="number")


def test_ods_is_read(read, tmp_path):
    assert read(write_ods(tmp_path / "book.ods"), size="number", kind="category") == CELLS


def test_xls_is_read(read, tmp_path):
    assert read(write_xls(tmp_path / "book.xls"), size="number", kind="category") == CELLS


def test_xls_cell_limit_applies_to_sum_of_sheets(read, tmp_path):
    with pytest.raises(NnspecError, match="20,000,000 cells in all, got 33,554,438"):
        read(write_xls(tmp_path / "book.xls", large_sheet_count=2), size="number")


@pytest.mark.parametrize(("text_cell", "value"), [("2,5", 2.5), ("ask", None)])
def test_numeric_cell_is_exact_and_unaffected_by_decimal_comma(read, tmp_path, text_cell, value):
    rows = [["x", "y", "z"], [1.234, "1,5", 1.0000000001], [text_cell, "2.000", 2]]
    actual = read(
        write_xlsx(tmp_path / "book.xlsx", rows=rows), {"missing": "ask"}, x="number", y="number", z="number"
    )
    assert actual == {"x": [1.234, value], "y": [1.5, 2000], "z": [1.0000000001, 2]}


@pytest.mark.parametrize(("outlier_address", "value"), [("XFD1048576", None), ("F1", "note")])
def test_style_or_note_outside_table_is_ignored(read, tmp_path, caplog, outlier_address, value):
    assert (
        read(write_xlsx(tmp_path / "book.xlsx", outlier_address, value), size="number", kind="category")
        == CELLS
    )
    assert not [record for record in caplog.records if record.name == "nnspec"]


@pytest.mark.parametrize("chunk_bytes", [200, 1 << 20])
def test_oversized_sheet_extent_raises_before_loading(read, tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(workbook_size, "CHUNK_BYTES", chunk_bytes)
    with pytest.raises(NnspecError, match="row 1,048,576 and column 16,384"):
        read(write_xlsx(tmp_path / "book.xlsx", "XFD1048576", 1), size="number")
    with pytest.raises(NnspecError, match="row 1,048,004 and column 16,383"):
        read(
            write_ods(tmp_path / "book.ods", format_ods_row(EMPTY_CELLS + format_ods_cell(1))), size="number"
        )


@pytest.mark.parametrize(("write", "max_bytes"), [(write_xlsx, 10_000), (write_xls, 1000)])
def test_workbook_over_byte_limit_raises(read, tmp_path, monkeypatch, write, max_bytes):
    monkeypatch.setattr(workbook_size, "MAX_BYTES", max_bytes)
    with pytest.raises(NnspecError, match=f"may unpack to {max_bytes:,} bytes"):
        read(write(tmp_path / "book"), size="number")
