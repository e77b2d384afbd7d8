"""Block-wise reading of delimited text. Polars parses large regular blocks, and `csv` all others."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress

from nnspec.data.readers.batch import RawBatch, SourceMetadata
from nnspec.data.readers.column_names import ReadRequest
from nnspec.data.readers.dialect import MAX_LINES_PER_ROW, Dialect, detect_dialect
from nnspec.data.readers.layout import TextRow
from nnspec.data.readers.row_parser import TOTAL_LABEL, RowParser
from nnspec.data.readers.streams import TextReader

BLOCK_SIZE = 1 << 22
MIN_POLARS_BLOCK_SIZE = 200_000
"""Python parses this many characters in the time that importing Polars takes."""
SEPARATOR_DECLARATION = re.compile(r'"?sep=(.)"?[ \t,;]*(?=\n)', re.IGNORECASE)


def read_delimited_batches(
    reader: TextReader, block: str, request: ReadRequest, metadata: SourceMetadata
) -> Iterator[RawBatch]:
    """Yield a batch for each block. `block` is the first, which has already been read from `reader`."""
    separator = request.options.separator
    if declaration := SEPARATOR_DECLARATION.match(block):
        separator, block = declaration[1], block[declaration.end() :]
    dialect, layout, head = detect_dialect(block, separator, request, metadata.source)
    parser = RowParser(layout, head, metadata, dialect.separator)
    *preamble, block = (block if block.endswith("\n") else f"{block}\n").split("\n", layout.start)
    first_line, is_last = len(preamble) + 1, False
    while not is_last:
        next_block = reader.read_block(BLOCK_SIZE)
        is_last = not next_block
        block = block.rstrip("\n") if is_last else block.removesuffix("\n")
        if len(block) >= MIN_POLARS_BLOCK_SIZE and not TOTAL_LABEL.match(block, block.rfind("\n") + 1):
            from nnspec.data.readers.polars_batch import read_regular_csv_block

            if batch := read_regular_csv_block(
                block, dialect.separator, dialect.quote, layout, metadata, first_line
            ):
                yield batch
                first_line, block = first_line + batch.row_count, next_block
                continue
        lines = block.split("\n")
        numbered_rows, index, block_end = [], 0, len(lines)
        # A quoted cell may continue in the next block.
        lines += next_block.split("\n", MAX_LINES_PER_ROW) if next_block else []
        while index < block_end:
            row, line_count = _parse_row(lines, index, dialect, parser)
            numbered_rows.append((first_line + index, row))
            index += line_count
        yield parser.build_batch(numbered_rows, is_last)
        first_line, block = first_line + index, "\n".join(lines[index:])


def _parse_row(lines: list[str], start: int, dialect: Dialect, parser: RowParser) -> tuple[TextRow, int]:
    """Return a row and its line count. Unbalanced quotes are literal if that gives the row a valid width."""
    with suppress(csv.Error):
        row, line_count = dialect.parse_row(lines, start)
        if parser.has_valid_width(row) or (line_count == 1 and dialect.separator != "\t"):
            return row, line_count
    row = dialect.split_line(lines[start])
    return (row, 1) if parser.has_valid_width(row) else dialect.parse_row(lines, start, strict=False)
