"""Opening what the user names, and writing it all or not at all."""

import contextlib
import errno
import io
import os
import secrets
import stat
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

from fhejax.errors import FormatError, InputError

Place = str | os.PathLike[str] | BinaryIO


class AccessError(FormatError, OSError):
    """The operating system refused to read or write a file."""


class MissingFileError(AccessError, FileNotFoundError):
    """A file, or the folder for it, does not exist."""


def is_path(place: Any) -> bool:
    """Whether `place` names a file, as against being an open one."""
    return isinstance(place, str | os.PathLike)


@contextlib.contextmanager
def accessing(place: Any, verb: str) -> Iterator[None]:
    """Turns the operating system's refusals to read or write `place` into our errors."""
    if not is_path(place) and (isinstance(place, io.TextIOBase) or not hasattr(place, verb)):
        call = (
            "fhe.save(obj, path), or fhe.dumps(obj)"
            if verb == "write"
            else "fhe.load(path), or fhe.loads(data)"
        )
        raise InputError(
            f"expected a path or a file that is open in binary mode, not {type(place).__name__}. Call {call} "
            "for bytes."
        )
    try:
        yield
    except (EOFError, zlib.error, zipfile.BadZipFile) as error:
        raise FormatError(f"cannot {verb} this file object: {error}. Its archive is damaged.") from None
    except (OSError, ValueError) as error:  # a closed file, or a path with a null in it
        kind = MissingFileError if isinstance(error, FileNotFoundError) else AccessError
        name = repr(os.fspath(place)) if is_path(place) else "this file object"
        reason = getattr(error, "strerror", None) or error
        full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cure = "Make room, and try again" if full else "Check the path, its permissions and its mode"
        raise kind(f"cannot {verb} {name}: {reason}. {cure}.") from None


@contextlib.contextmanager
def reading(place: Any) -> Iterator[tuple[BinaryIO, int | None]]:
    """The open file, and its size if it must hold exactly one object."""
    with accessing(place, "read"):
        if not is_path(place):
            yield place, None
            return
        with open(place, "rb") as file:
            status = os.fstat(file.fileno())
            yield file, status.st_size if stat.S_ISREG(status.st_mode) else None


def write(place: Any, pieces: Sequence[Any], private: bool) -> None:
    """A path gets a complete file or stays as it was. With `private`, only its owner may read it."""
    with accessing(place, "write"):
        if not is_path(place):
            if private:
                _restrict(place)
            _write_all(place, pieces)
        elif not os.path.basename(place) or (os.path.exists(place) and not os.path.isfile(place)):
            # A pipe or a device must not be replaced, and "folder/" must not become a file.
            with open(place, "wb") as file:
                _write_all(file, pieces)
        else:
            _replace(os.path.realpath(place), pieces, private)


def create(path: str | os.PathLike[str], pieces: Sequence[Any], mode: int) -> None:
    """Write a new file through to the disk. It never follows a link, and a failure leaves a part behind."""
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        _write_all(file, pieces)
        file.flush()
        os.fsync(file.fileno())


def sync_folder(path: str | os.PathLike[str]) -> None:
    """Make a folder's new names outlast a power cut, where the system has a way."""
    if hasattr(os, "O_DIRECTORY"):
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _restrict(file: Any) -> None:
    try:
        descriptor = file.fileno()
    except (AttributeError, io.UnsupportedOperation):  # it is in memory
        return
    if stat.S_ISREG(os.fstat(descriptor).st_mode) and hasattr(os, "fchmod"):
        os.fchmod(descriptor, 0o600)


def _write_all(file: Any, pieces: Sequence[Any]) -> None:
    for whole in pieces:
        piece = memoryview(whole)
        while len(piece):
            written = file.write(piece)  # an unbuffered file may take only a part
            if written is None and isinstance(file, io.RawIOBase):
                raise BlockingIOError("it does not block, and is full")
            piece = piece[len(piece) if written is None else written :]


def _replace(path: str, pieces: Sequence[Any], private: bool) -> None:
    kept = stat.S_IMODE(os.stat(path).st_mode) if os.path.exists(path) else None
    mode = 0o600 if private else kept
    temporary = os.path.join(os.path.dirname(path), f".fhejax-{secrets.token_hex(8)}.tmp")
    try:
        create(temporary, pieces, mode or 0o666)
        if mode is not None:
            os.chmod(temporary, mode)
        os.replace(temporary, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary)
