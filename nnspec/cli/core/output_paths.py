"""Checks, made before any work starts, that an output path has a valid suffix and overwrites no input."""

import re
from collections.abc import Sequence
from pathlib import Path

from nnspec.errors import Location, NnspecError
from nnspec.files import validate_output_path

SIGNATURE_BYTES = 1024


def validate_suffix(output: Path, suffixes: Sequence[str]) -> None:
    if output.suffix.lower() not in suffixes:
        message = f"--output has the unsupported suffix {output.suffix!r}"
        raise NnspecError(message, f"End its name in {' or '.join(suffixes)}.", Location(str(output)))


def validate_suffix_not_in(output: Path, suffixes: Sequence[str], message: str) -> None:
    if output.suffix.lower() in suffixes:
        raise NnspecError(message, f"Use a suffix other than {output.suffix}.", Location(str(output)))


def validate_file_signature(output: Path, signature: bytes, message: str) -> None:
    """Raise if `output` is a non-empty file whose first bytes do not match the pattern `signature`."""
    if output.is_file():
        with output.open("rb") as file:
            header = file.read(SIGNATURE_BYTES)
        if header and not re.match(signature, header, re.DOTALL):
            raise NnspecError(message, "Name another file, or delete this one first.", Location(str(output)))


def validate_not_data_source(output: Path, sources: Sequence[Path]) -> None:
    """Raise if `output` is one of `sources`, which may include `-` and directories of Parquet files."""
    from nnspec.data.core.writers import PARQUET_SUFFIXES

    message = "--output must not overwrite the model or its data"
    paths = [source for source in sources if str(source) != "-" or output.is_file()]
    paths = [Path("/dev/stdin") if str(path) == "-" else path for path in paths]
    validate_output_path(output, paths, message)
    is_inside_source = any(output.resolve().is_relative_to(path.resolve()) for path in paths)
    if is_inside_source and output.suffix.lower() in PARQUET_SUFFIXES:
        raise NnspecError(message, "Name a file outside the data directory.", Location(str(output)))
