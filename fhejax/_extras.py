"""Importing the libraries that an extra installs, at their first use."""

import contextlib
from collections.abc import Iterator

from fhejax.errors import UnsupportedError


class MissingExtraError(UnsupportedError, ImportError):
    """A library of an extra is not installed, or is too old."""


@contextlib.contextmanager
def needing(extra: str) -> Iterator[None]:
    """Around imports. One of another library that fails names the extra to install."""
    try:
        yield
    except ImportError as error:
        if (library := (error.name or "fhejax").partition(".")[0]) == "fhejax":
            raise
        raise MissingExtraError(
            f'this needs {library} ({error}).\n  In a clone of fhejax, run: pip install ".[{extra}]"'
        ) from error
