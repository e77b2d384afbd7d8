"""Reading of JSON Lines, block by block, and of a JSON list of rows."""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from nnspec.data.readers.batch import RawBatch, SourceMetadata
from nnspec.data.readers.delimited import BLOCK_SIZE, MIN_POLARS_BLOCK_SIZE
from nnspec.data.readers.memory import convert_rows_to_batch
from nnspec.data.readers.row_parser import COMMENT_PREFIXES
from nnspec.data.readers.streams import TextReader
from nnspec.errors import Location, NnspecError

COMMENT = f"(?:{'|'.join(COMMENT_PREFIXES)}).*+"
COMMENT_LINE = re.compile(f"^{COMMENT}", re.MULTILINE)
PREAMBLE = rf"(?:\s++|{COMMENT})*+"
LIST_START = re.compile(PREAMBLE + r'\[\s*+\{\s*+"')
OBJECT_START = re.compile(PREAMBLE + r'\{\s*+"')
ONE_LINE_OBJECT = re.compile(PREAMBLE + r"\{.*\},?[ \t]*(\n|$)")
DECODER = json.JSONDecoder(strict=False)
MAX_DOCUMENT_LENGTH = 200_000_000


def read_json_batches(reader: TextReader, block: str, metadata: SourceMetadata) -> Iterator[RawBatch]:
    """Yield a batch for each block. `block` is the first, which has already been read from `reader`."""
    if not ONE_LINE_OBJECT.match(block):
        yield read_json_document(reader, block, metadata)
        return
    first_line = 1
    known_names: list[str] = []
    while block:
        batch = _parse_json_lines(block.removesuffix("\n"), metadata, known_names, first_line)
        yield batch
        first_line, known_names = first_line + block.count("\n"), batch.names
        block = reader.read_block(BLOCK_SIZE)


def _parse_json_lines(
    block: str, metadata: SourceMetadata, known_names: list[str], first_line: int
) -> RawBatch:
    if len(block) >= MIN_POLARS_BLOCK_SIZE:
        from nnspec.data.readers.polars_batch import read_regular_json_block

        if batch := read_regular_json_block(block, metadata, known_names, first_line):
            return batch
    source = metadata.source
    rows = {
        line: _validate_row(_decode_json(text.strip().removesuffix(","), source, line), source, line)
        for line, text in enumerate(COMMENT_LINE.sub("", block).split("\n"), first_line)
        if text.strip()
    }
    return convert_rows_to_batch(list(rows.values()), metadata, known_names, np.fromiter(rows, np.int64))


def read_json_document(reader: TextReader, block: str, metadata: SourceMetadata) -> RawBatch:
    """Parse `block` and the rest of `reader` as one value: a list of rows, or one multi-line row."""
    content = block + reader.read(MAX_DOCUMENT_LENGTH)
    if reader.read(1):
        message = f"a JSON list may hold {MAX_DOCUMENT_LENGTH:,} characters at most"
        raise NnspecError(message, "Write JSON Lines, with a row on each line.", Location(metadata.source))
    document = _decode_json(COMMENT_LINE.sub("", content), metadata.source, 1)
    rows = document if isinstance(document, list) else [document]
    return convert_rows_to_batch([_validate_row(row, metadata.source, None) for row in rows], metadata)


def _decode_json(content: str, source: str, first_line: int) -> Any:
    try:
        return DECODER.decode(content)
    except json.JSONDecodeError as error:
        reason, location = error.msg, Location(source, first_line + error.lineno - 1, error.colno)
    except ValueError, RecursionError:
        reason, location = "a value is too long or too deeply nested", Location(source, first_line)
    raise NnspecError(f"not valid JSON: {reason}", "Write each row as one object on its own line.", location)


def _validate_row(value: Any, source: str, line: int | None) -> dict[str, Any]:
    if not isinstance(value, dict):
        message = f"a row should be an object, got a {type(value).__name__}"
        raise NnspecError(message, 'Write each row as {"column": value, ...}.', Location(source, line))
    return value
