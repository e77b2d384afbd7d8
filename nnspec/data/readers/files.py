"""Dispatch of a path to a reader. A table's format and compression are detected from its content."""

import bz2
import gzip
import lzma
import re
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

from nnspec.data.core.writers import PARQUET_SUFFIXES
from nnspec.data.readers.batch import RawBatch, SourceMetadata
from nnspec.data.readers.column_names import ReadRequest
from nnspec.data.readers.delimited import BLOCK_SIZE, read_delimited_batches
from nnspec.data.readers.images import IMAGE_SUFFIXES, read_image_directory, read_image_file
from nnspec.data.readers.json_rows import LIST_START, OBJECT_START, read_json_batches, read_json_document
from nnspec.data.readers.streams import TextReader
from nnspec.errors import Location, NnspecError, suggest_name

ZIP_MAGIC = b"PK\x03\x04"
XLS_MAGIC = b"\xd0\xcf\x11\xe0"
DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
ARFF_START = re.compile(r"(?:\s++|%.*+)*+@relation\s", re.IGNORECASE)
# A label, then `index:value` pairs. A time of day, such as `12:30`, is not such a pair.
LIBSVM_START = re.compile(
    r"(?:\s++|#.*+|[-+0-9.]++\n)*+[-+0-9.,eE]++"
    r"(?!(?:[ \t]++[0-9]{1,2}:[0-5][0-9])++[ \t]*+$)"
    r"(?:[ \t]++(?:qid|[0-9]++):[-+0-9.eE]++)++[ \t]*+(?:#.*+)?$",
    re.MULTILINE,
)
UNSUPPORTED_FORMATS = (
    ("ARFF", ARFF_START, "scipy.io.arff.loadarff"),
    ("LIBSVM", LIBSVM_START, "sklearn.datasets.load_svmlight_file"),
)


def read_file_batches(path: Path, request: ReadRequest, batch_size: int | None) -> Iterator[RawBatch]:
    """Read a file, a directory, or standard input if `path` is `-`. `batch_size` applies to Parquet."""
    source = "standard input" if str(path) == "-" else str(path)
    metadata = SourceMetadata(
        source, path.parent, request.options.decimal, training_formats=request.column_formats
    )
    try:
        if path.suffix.lower() in IMAGE_SUFFIXES and path.is_file():
            yield read_image_file(path, request)
        elif not path.is_dir():
            with _open_seekable_path(path) as seekable_path:
                yield from _read_by_content(seekable_path, request, metadata, batch_size)
        elif any(file.suffix.lower() in PARQUET_SUFFIXES for file in path.rglob("*")):
            from nnspec.data.readers.parquet import read_parquet_batches

            yield from read_parquet_batches(path, request, metadata, batch_size)
        else:
            yield read_image_directory(path, request)
    except FileNotFoundError:
        hint = suggest_name(path.name, [file.name for file in path.parent.glob("*")])
        if not hint.startswith("Did"):
            hint = "A spec's paths are relative to its directory, or to --data-dir."
        raise NnspecError("no such file", hint, Location(source)) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        message = f"cannot be read: {getattr(error, 'strerror', None) or error}"
        raise NnspecError(
            message, "Check that the file is complete and readable.", Location(source)
        ) from None


@contextmanager
def _open_seekable_path(path: Path) -> Iterator[Path]:
    """Yield `path` or, for standard input or a pipe, a temporary copy: format detection reads twice."""
    if str(path) != "-" and path.is_file():
        yield path
    elif path.is_char_device():
        raise NnspecError("this is a device, not a table", "Give a file, or `-`.", Location(str(path)))
    else:
        with tempfile.TemporaryDirectory() as directory:
            copy_path = Path(directory, "table")
            pipe = nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb")
            with pipe as stream, copy_path.open("wb") as copy:
                shutil.copyfileobj(stream, copy)
            yield copy_path


def _read_by_content(
    path: Path, request: ReadRequest, metadata: SourceMetadata, batch_size: int | None
) -> Iterator[RawBatch]:
    with path.open("rb") as file:
        magic = file.read(8)
    # A text header may also start with `PAR1`, but continues with printable characters.
    if magic.startswith(b"PAR1") and not magic.decode("latin-1").replace("\t", " ").isprintable():
        from nnspec.data.readers.parquet import read_parquet_batches

        yield from read_parquet_batches(path, request, metadata, batch_size)
    elif magic.startswith(XLS_MAGIC) or (magic.startswith(ZIP_MAGIC) and _is_zipped_workbook(path)):
        from nnspec.data.readers.excel import read_workbook

        yield read_workbook(path, request, metadata, is_zipped=magic.startswith(ZIP_MAGIC))
    else:
        open_file = next(
            (function for prefix, function in DECOMPRESSORS.items() if magic.startswith(prefix)), open
        )
        is_zip = magic.startswith(ZIP_MAGIC)
        with _open_zip_member(path, metadata.source) if is_zip else open_file(path, "rb") as stream:
            yield from _read_text(
                TextReader(stream, metadata.source, request.options.encoding), request, metadata
            )


def _is_zipped_workbook(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return not {"[Content_Types].xml", "content.xml"}.isdisjoint(archive.namelist())


def _open_zip_member(path: Path, source: str) -> IO[bytes]:
    """Open the only file in the archive `path`."""
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
        if len(names) != 1:
            raise NnspecError(f"this archive holds {len(names)} files", "Unpack it first.", Location(source))
        try:
            return archive.open(names[0])
        except RuntimeError as error:  # The member is encrypted, or its compression method is unsupported.
            raise zipfile.BadZipFile(error) from None


def _read_text(reader: TextReader, request: ReadRequest, metadata: SourceMetadata) -> Iterable[RawBatch]:
    block = reader.read(BLOCK_SIZE)
    if LIST_START.match(block):  # A JSON list is often one line, and is exempt from `MAX_LINE_LENGTH`.
        return [read_json_document(reader, block, metadata)]
    block += reader.read_line()
    metadata.is_chunked = len(block) >= BLOCK_SIZE
    if OBJECT_START.match(block):
        return read_json_batches(reader, block, metadata)
    for format_name, pattern, loader in UNSUPPORTED_FORMATS:
        if pattern.match(block) and not request.options.separator:
            raise NnspecError(
                f"this file is in the {format_name} format, which is not supported",
                f"Load it with {loader}, and save it as CSV or Parquet.",
                Location(metadata.source),
            )
    return read_delimited_batches(reader, block, request, metadata)
