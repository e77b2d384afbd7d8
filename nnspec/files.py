"""Atomic writes, which a crash or a full disk cannot corrupt, path checks and byte-order marks."""

import codecs
import glob
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nnspec.errors import Location, NnspecError

# UTF-32 comes first, since its little-endian mark starts with that of UTF-16.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def get_declared_encoding(content: bytes) -> str | None:
    """Return the encoding that the byte-order mark of `content` declares, or `None` if it has no mark."""
    return next((name for mark, name in BYTE_ORDER_MARKS.items() if content.startswith(mark)), None)


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path that replaces `path`, keeping its permissions, if the block does not raise."""
    target = Path(path)
    is_stream = target.is_char_device() or target.is_fifo()
    try:
        if is_stream:  # /dev/null and pipes are written directly, never replaced.
            yield target
            return
        target = target.resolve()
        temporary_path = target.with_name(f".{target.stem}.{os.getpid()}.partial{target.suffix}")
        target.parent.mkdir(parents=True, exist_ok=True)
        previous_stat = target.stat() if target.exists() else None
        try:
            temporary_path.unlink(missing_ok=True)
            # The target may be private, so its new content is private until the permissions are copied.
            temporary_path.touch(0o600 if previous_stat else 0o666, exist_ok=False)
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            if previous_stat:
                _copy_permissions(previous_stat, temporary_path)
            temporary_path.replace(target)
        finally:
            temporary_path.unlink(missing_ok=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise NnspecError(
            f"cannot be written: {error.strerror or error}",
            "" if is_stream else "Any earlier file of that name is unchanged.",
            Location(str(path)),
        ) from error


def _copy_permissions(source_stat: os.stat_result, path: Path) -> None:
    """Apply the mode, group and owner in `source_stat` to `path`, as far as this process is permitted."""
    mode, current_stat = stat.S_IMODE(source_stat.st_mode), path.stat()
    if current_stat.st_gid != source_stat.st_gid:
        try:
            os.chown(path, -1, source_stat.st_gid)
        except OSError:  # A different group must not inherit the group permissions.
            mode &= ~stat.S_IRWXG
    with suppress(OSError):  # Some file systems have no modes, and only root can change the owner.
        path.chmod(mode)
        if current_stat.st_uid != source_stat.st_uid:
            os.chown(path, source_stat.st_uid, -1)


def validate_output_path(output: Path, sources: Iterable[Path], message: str) -> None:
    """Raise `message` if `output` is one of `sources`, including through a symbolic or hard link."""
    for source in sources:
        is_same_file = output.is_file() and source.is_file() and output.samefile(source)
        if is_same_file or output.resolve() == source.resolve():
            raise NnspecError(message, "Choose a different output path.", Location(str(output)))


def get_relative_path(path: Path, start: Path) -> str:
    """Return `path` in POSIX form, relative to the directory `start`, or absolute on another drive."""
    path, start = path.resolve(), start.resolve()
    return (path.relative_to(start, walk_up=True) if path.drive == start.drive else path).as_posix()


def remove_file(path: Path) -> None:
    """Remove `path`, and any temporary files that a killed `write_atomically` left beside it."""
    pattern = f".{glob.escape(path.stem)}.*.partial{glob.escape(path.suffix)}"
    for file in (*path.parent.glob(pattern), path):
        file.unlink(missing_ok=True)
