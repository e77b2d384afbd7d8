"""Reads files that may be gzipped. VNN-COMP compresses its files, and lists them without the `.gz` suffix."""

import gzip
import zlib
from pathlib import Path

from nnspec.errors import Location, NnspecError


def read_bytes(path: Path) -> bytes:
    """Return the decompressed content of `path` or, if it does not exist, of `path.gz`."""
    stored = path if path.suffix == ".gz" or path.exists() else path.with_name(f"{path.name}.gz")
    try:
        return gzip.decompress(stored.read_bytes()) if stored.suffix == ".gz" else stored.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise NnspecError(f"cannot be read: {reason}", "Check the path.", Location(str(path))) from error


def read_text(path: Path) -> str:
    return read_bytes(path).decode("utf-8-sig", "replace")
