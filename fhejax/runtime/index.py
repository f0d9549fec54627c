"""A store's SQLite index: its schema, its version, and the lock that writers take in turn."""

import contextlib
import pathlib
import sqlite3
import time
from collections.abc import Iterator

from fhejax.errors import FormatError
from fhejax.runtime.disk import AccessError

FILE = "index.sqlite"
VERSION = 1

_APPLICATION = int.from_bytes(b"fhej")
_TURN = 0.1  # seconds to wait inside SQLite, which Ctrl-C cannot interrupt
_SCHEMA = (
    # An id names a file, and is never used twice. A deleted row stays, so that no number is used twice either.
    """CREATE TABLE generations (
        id INTEGER PRIMARY KEY,
        name TEXT NOT NULL,
        generation INTEGER NOT NULL,
        kind TEXT NOT NULL,
        nbytes INTEGER NOT NULL,
        sha256 TEXT NOT NULL,
        secret INTEGER NOT NULL,
        created REAL NOT NULL,
        state TEXT NOT NULL CHECK (state IN ('kept', 'dead', 'gone')),
        UNIQUE (name, generation)
    )""",
    "CREATE INDEX dead ON generations (state) WHERE state = 'dead'",  # deleted, and the file may be left
    f"PRAGMA application_id = {_APPLICATION}",
    f"PRAGMA user_version = {VERSION}",
)


class Index:
    """One transaction's connection. None outlives its call, so a store may cross threads, forks and pickles."""

    def __init__(self, connection: sqlite3.Connection, timeout: float) -> None:
        self._connection, self._timeout = connection, timeout

    def __call__(self, statement: str, *values: object) -> list[sqlite3.Row]:
        """The statement's rows, once other processes let it run."""
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                return self._connection.execute(statement, values).fetchall()
            except sqlite3.OperationalError as error:
                if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() >= deadline:
                    raise

    def is_blank(self) -> bool:
        """Whether it has no schema yet."""
        return not self("SELECT 1 FROM sqlite_master LIMIT 1")

    def initialize(self) -> None:
        """Give a blank index its schema."""
        for statement in _SCHEMA:
            self(statement)


@contextlib.contextmanager
def transaction(
    directory: pathlib.Path, timeout: float, *, write: bool = False, create: bool = False
) -> Iterator[Index]:
    """All of the block's changes or none. With `write`, no other writer runs until it ends, and readers do."""
    path = directory / FILE
    try:
        uri = f"{path.as_uri()}?mode={'rwc' if create else 'rw'}"
        connection = sqlite3.connect(uri, timeout=min(_TURN, timeout), isolation_level=None, uri=True)
        with contextlib.closing(connection):  # which rolls back what was not committed
            connection.row_factory = sqlite3.Row
            index = Index(connection, timeout)
            if write:
                # A journal that keeps its blocks leaves room to delete on a full disk. WAL would need shared
                # memory, and leave a store unreadable where it is not writable.
                index("PRAGMA journal_mode = PERSIST")
                index("PRAGMA synchronous = FULL")
            index("BEGIN IMMEDIATE" if write else "BEGIN")
            if not (create and index.is_blank()):
                _check_version(index, path)
            yield index
            index("COMMIT")
    except sqlite3.Error as error:
        raise _explain(error, path, timeout) from None


def _check_version(index: Index, path: pathlib.Path) -> None:
    if index("PRAGMA application_id")[0][0] != _APPLICATION:
        raise FormatError(f"{str(path)!r} is not the index of a fhejax store. Choose another directory.")
    if (version := index("PRAGMA user_version")[0][0]) != VERSION:
        raise FormatError(
            f"{str(path)!r} has format version {version}, and this fhejax reads version {VERSION}. Upgrade fhejax."
        )


def _code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _explain(error: sqlite3.Error, path: pathlib.Path, timeout: float) -> FormatError:
    room = "Make room on its disk, and try again"
    access = "Check that it exists, and the permissions of its directory"
    cure = {
        sqlite3.SQLITE_BUSY: f"Another process has held it for {timeout:g} s. Try again, or raise timeout=",
        sqlite3.SQLITE_FULL: room,
        sqlite3.SQLITE_IOERR: room,
        sqlite3.SQLITE_CANTOPEN: access,
        sqlite3.SQLITE_PERM: access,
        sqlite3.SQLITE_READONLY: access,
    }.get(_code(error))
    if cure is not None:
        return AccessError(f"cannot use {str(path)!r}: {error}. {cure}.")
    return FormatError(
        f"{str(path)!r} is damaged: {error}. Restore it from a copy. fhe.load still opens each file in contents/."
    )
