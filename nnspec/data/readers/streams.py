"""Decoding of a byte stream to blocks of text."""

import io
from collections.abc import Callable
from typing import IO

from nnspec.errors import Location, NnspecError
from nnspec.files import get_declared_encoding

MAX_LINE_LENGTH = 16_000_000


class TextReader:
    """Reads with universal newlines. The encoding is the byte-order mark's, else `encoding`, else UTF-8."""

    def __init__(self, stream: IO[bytes], source: str, encoding: str | None) -> None:
        prefix = stream.read(4)
        stream.seek(0)
        encoding = get_declared_encoding(prefix) or encoding
        self.source, self._text = source, io.TextIOWrapper(stream, encoding or "utf-8")
        if encoding is None and b"\0" in prefix:  # ASCII text in UTF-16 is also valid UTF-8.
            raise self._make_encoding_error()

    def read(self, size: int) -> str:
        return self._decode_text(self._text.read, size)

    def read_line(self) -> str:
        # Twice the limit, because removing byte-order marks shortens the line.
        line = self._decode_text(self._text.readline, 2 * MAX_LINE_LENGTH)
        if len(line) > MAX_LINE_LENGTH:
            message = f"a line may hold {MAX_LINE_LENGTH:,} characters at most"
            raise NnspecError(message, "Check that this file is a table.", Location(self.source))
        return line

    def read_block(self, size: int) -> str:
        """Read `size` characters and the rest of their last line. Return `""` only at the end of the file."""
        return self.read(size) + self.read_line()

    def _decode_text(self, read: Callable[[int], str], size: int) -> str:
        try:
            # Concatenated files have byte-order marks in the middle, and DOS files end with Ctrl-Z.
            return read(size).replace("\ufeff", "").removesuffix("\x1a")
        except UnicodeError:
            raise self._make_encoding_error() from None

    def _make_encoding_error(self) -> NnspecError:
        return NnspecError(
            f"this file is not {self._text.encoding} text",
            "Save it as UTF-8, or set `data.encoding` to its encoding, such as cp1252 or cp949: in the spec, "
            "with `--set data.encoding=NAME` on this command, or with `overrides` in Python. It applies to "
            "the training file too; if that has another encoding, train first and use the saved model.",
            Location(self.source),
        )
