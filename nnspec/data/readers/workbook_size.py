"""Validation of a workbook's size before it is loaded.

calamine, the parser behind fastexcel, allocates a dense array for each worksheet, and aborts the process
if that does not fit in memory.
"""

import re
import struct
import zipfile
from collections.abc import Iterator
from pathlib import Path

from nnspec.errors import Location, NnspecError

MAX_BYTES = 1_000_000_000
MAX_CELLS = 20_000_000
CHUNK_BYTES = 1 << 22
# The address of a cell that has a value. A self-closing cell element has only a style.
XLSX_CELL = re.compile(rb"""r=["']([A-Za-z]{1,7})([0-9]{1,10})["'][^<>]*+(?<!/)>""")
ODS_TAG = re.compile(rb"<table:(table|table-row|table-cell|covered-table-cell)(?=[\s/>])([^<>]*)")
ODS_REPEAT_COUNT = re.compile(rb"""-repeated=["']([0-9]{1,18})""")
# The 14-byte BIFF record 0x200: a worksheet's first and end row, first and end column, and two zero bytes.
XLS_DIMENSIONS = re.compile(rb"\x00\x02\x0e\x00(.{12})\x00\x00", re.DOTALL)
XLS_MAX_ROWS, XLS_MAX_COLUMNS = 65_536, 256
EXTENT_HINT = "Delete the cells that are far outside the table, or save the sheet as CSV."


def validate_xls_size(path: Path, source: str) -> None:
    """Limit the sum of the worksheets' declared sizes, since calamine loads all of an `.xls` at once."""
    _validate_byte_count(path.stat().st_size, source)
    extents = (struct.unpack("<4xI2xH", record) for record in XLS_DIMENSIONS.findall(path.read_bytes()))
    cell_count = sum(
        row_count * column_count
        for row_count, column_count in extents
        if row_count <= XLS_MAX_ROWS and column_count <= XLS_MAX_COLUMNS
    )
    if cell_count > MAX_CELLS:
        message = f"the sheets of an .xls may span {MAX_CELLS:,} cells in all, got {cell_count:,}"
        raise NnspecError(message, EXTENT_HINT, Location(source))


def validate_zipped_size(path: Path, source: str) -> None:
    """Limit the uncompressed size of an xlsx or ods file, and the extent of each of its worksheets."""
    with zipfile.ZipFile(path) as archive:
        _validate_byte_count(sum(member.file_size for member in archive.infolist()), source)
        if "xl/workbook.bin" in archive.namelist():
            raise NnspecError("a binary workbook is not read", "Save it as .xlsx or CSV.", Location(source))
        for name in (name for name in archive.namelist() if name.lower().endswith(".xml")):
            iter_extents = _iter_ods_extents if name == "content.xml" else _iter_xlsx_extents
            for row_count, column_count in iter_extents(_iter_xml_chunks(archive, name)):
                if row_count * column_count > MAX_CELLS:
                    raise NnspecError(
                        f"a sheet may span {MAX_CELLS:,} cells at most, "
                        f"and one reaches row {row_count:,} and column {column_count:,}",
                        EXTENT_HINT,
                        Location(source),
                    )


def _validate_byte_count(byte_count: int, source: str) -> None:
    if byte_count > MAX_BYTES:
        message = f"a workbook may unpack to {MAX_BYTES:,} bytes at most, got {byte_count:,}"
        raise NnspecError(message, "Save the sheet as CSV.", Location(source))


def _iter_xml_chunks(archive: zipfile.ZipFile, name: str) -> Iterator[bytes]:
    """Yield the member `name` in chunks that end on a tag boundary."""
    with archive.open(name) as member:
        remainder = b""
        while chunk := member.read(CHUNK_BYTES):
            complete_tags, bracket, remainder = (remainder[-CHUNK_BYTES:] + chunk).rpartition(b">")
            yield complete_tags + bracket


def _iter_xlsx_extents(chunks: Iterator[bytes]) -> Iterator[tuple[int, int]]:
    """Yield the running maximum row number and column number of the cells that have a value."""
    max_row = max_column = 0
    for addresses in filter(None, map(XLSX_CELL.findall, chunks)):
        column_letters, row_numbers = map(set, zip(*addresses, strict=True))
        max_row = max(max_row, *map(int, row_numbers))
        max_column = max(max_column, *map(_parse_column_letters, column_letters))
        yield max_row, max_column


def _parse_column_letters(letters: bytes) -> int:
    """Return the column number: 1 for `A`, and 27 for `AA`."""
    return sum((letter - ord("@")) * 26**power for power, letter in enumerate(letters.upper()[::-1]))


def _iter_ods_extents(chunks: Iterator[bytes]) -> Iterator[tuple[int, int]]:
    """Yield the running extent of the cells that have a value. ods has repeat counts, not addresses."""
    row = column = max_column = 0
    for tag, attributes in (match for chunk in chunks for match in ODS_TAG.findall(chunk)):
        repeat_count = int(match[1]) if (match := ODS_REPEAT_COUNT.search(attributes)) else 1
        if tag == b"table":
            row = max_column = 0
        elif tag == b"table-row":
            row, column = row + repeat_count, 0
        else:
            column += repeat_count
            if b"value" in attributes:
                max_column = max(max_column, column)
                yield row, max_column
