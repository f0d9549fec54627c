"""Named generations of objects in a directory.

A writer holds the index's lock from before it makes its file until it commits the row that names the file. So a
row always has a whole file, and the only file that a dead writer can leave is the one with the next id.
"""

import builtins
import contextlib
import dataclasses
import datetime
import numbers
import os
import pathlib
import sqlite3
import time
from collections.abc import Iterator
from typing import Any

from fhejax._display import Displayed, Rows, show_bytes
from fhejax.ckks.inputs import is_whole
from fhejax.errors import Error, FormatError, InputError, MissingNameError, StaleError
from fhejax.runtime import disk, files
from fhejax.runtime.index import FILE, Index, transaction

_MAX_NAME = 1024


@dataclasses.dataclass(frozen=True)
class Reference:
    """One generation of a name, and what the index knows of it. It holds in every copy of its store."""

    name: str
    generation: int
    sha256: str
    kind: str = dataclasses.field(compare=False)
    nbytes: int = dataclasses.field(compare=False)
    secret: bool = dataclasses.field(compare=False)
    created: datetime.datetime = dataclasses.field(compare=False)
    path: pathlib.Path = dataclasses.field(compare=False)

    def __repr__(self) -> str:
        return (
            f"<{self.name!r}, generation {self.generation}: {self.kind}, {show_bytes(self.nbytes)}, "
            f"{self.created:%Y-%m-%d %H:%M:%S} UTC{', holds a SECRET KEY' * self.secret}>"
        )


class Store(Displayed):
    """A directory of named objects, in which each `put` adds a generation. It is made if it does not exist.

    Threads and processes may share it, and a crash or a full disk loses nothing that `put` has returned.
    `timeout` is how many seconds to wait for another writer.
    """

    def __init__(self, directory: str | os.PathLike[str], *, timeout: float = 600) -> None:
        if not disk.is_path(directory) or not os.fspath(directory):
            raise InputError(f"a Store takes the path of a directory, not {directory!r}.")
        if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real) or not timeout >= 0:
            raise InputError(f"timeout is a number of seconds, not {timeout!r}.")
        self._timeout: float = float(timeout)
        with disk.accessing(directory, "open"):
            self.directory: pathlib.Path = pathlib.Path(directory).resolve()
            self._contents: pathlib.Path = self.directory / "contents"
            self.directory.mkdir(parents=True, exist_ok=True)
        with transaction(self.directory, self._timeout, create=True) as index:
            blank = index.is_blank()
        if blank:
            self._initialize()

    def __repr__(self) -> str:
        return f"Store({str(self.directory)!r})"

    def _facts(self) -> Rows:
        newest = self.list()
        more = [f"and {len(newest) - 20} more"] * (len(newest) > 20)
        return {"directory": str(self.directory), "newest": [repr(r)[1:-1] for r in newest[:20]] + more}

    def __contains__(self, what: "str | Reference") -> bool:
        try:
            self.inspect(what)
        except (MissingNameError, StaleError):
            return False
        return True

    def put(
        self,
        name: "str | Reference",
        obj: Any,
        *,
        keep: int | None = None,
        allow_secret: bool = False,
        materials: files.Materials = "all",
    ) -> Reference:
        """Add whatever `fhe.save` takes as the name's newest generation, and keep only the newest `keep`.

        With a reference for the name, it raises `StaleError` unless that is still the newest generation, so that
        an update never hides another's.
        """
        label = _name_of(name)
        if keep is not None:
            _require_positive("keep", keep)
        pieces, secret = files.encode(obj, allow_secret, materials)
        facts = files.kind_of(obj), sum(map(len, pieces)), pieces[1].decode(), secret
        with self._writing() as index:
            if isinstance(name, Reference) and self._find(index, name) != (
                newest := self._find(index, label)
            ):
                raise StaleError(
                    f"generation {name.generation} of {label!r} is stale: generation {newest.generation} came after "
                    "it. Get that one and update it, or pass the name alone to add a generation regardless."
                )
            number, row = _last_generation(index, label) + 1, _next_id(index)
            index(
                "INSERT INTO generations VALUES (?, ?, ?, ?, ?, ?, ?, ?, 'kept')",
                *(row, label, number, *facts, time.time()),
            )
            added = self._find(index, label, number)
            if keep is not None:
                self._bury(index, self._history(index, label)[:-keep])
            with disk.accessing(added.path, "write"):
                self._contents.mkdir(exist_ok=True)
                disk.create(added.path, pieces, 0o600 if secret else 0o666)
                disk.sync_folder(self._contents)
        return added

    def get(
        self,
        what: "str | Reference",
        generation: int | None = None,
        *,
        expect: Any = None,
        max_bytes: int | None = None,
        allow_insecure: bool = False,
    ) -> Any:
        """The object of a reference, of a name's given generation, or of its newest. It is checked as by `fhe.load`."""
        while True:
            found = self.inspect(what, generation)
            limit = files.room_for(found.nbytes) if max_bytes is None else max_bytes
            try:
                with disk.reading(found.path) as (file, size):
                    return files.decode(
                        f"generation {found.generation} of {found.name!r}",
                        *(file, size, expect, limit, allow_insecure, found.sha256),
                    )
            except disk.MissingFileError:
                # If it was deleted a moment ago, the next turn says so, or finds a newer one.
                if found in self:
                    raise FormatError(
                        f"generation {found.generation} of {found.name!r} has lost its file, {str(found.path)!r}. "
                        "Restore that from a copy, or delete the generation."
                    ) from None

    def inspect(self, what: "str | Reference", generation: int | None = None) -> Reference:
        """The reference to what `get` would load. It reads the index alone."""
        with transaction(self.directory, self._timeout) as index:
            return self._find(index, what, generation)

    def list(self, prefix: str = "", *, history: bool = False) -> builtins.list[Reference]:
        """The newest generation of each name that starts with `prefix`, or with `history` every one, in order."""
        prefix = prefix if prefix == "" else _name_of(prefix)
        with transaction(self.directory, self._timeout) as index:
            found = self._select(index, "substr(name, 1, ?) = ?", len(prefix), prefix)
        return found if history else [*{each.name: each for each in found}.values()]

    def delete(self, what: "str | Reference", generation: int | None = None) -> None:
        """Delete one generation, or every generation of a name that comes alone. Their references go stale."""
        with self._writing() as index:
            found = self._find(index, what, generation)
            whole = isinstance(what, str) and generation is None
            self._bury(index, self._history(index, found.name) if whole else [found])

    def _initialize(self) -> None:
        with transaction(self.directory, self._timeout, write=True, create=True) as index:
            if not index.is_blank():  # another process came first
                return
            with disk.accessing(self._contents, "write"):
                self._contents.mkdir(exist_ok=True)
                taken = any(self._contents.iterdir())
                disk.sync_folder(self.directory)
            if taken:
                raise FormatError(
                    f"{str(self._contents)!r} holds files, and {FILE} lists nothing: a new store could overwrite "
                    "them. Restore the index from a copy, or choose another directory."
                )
            index.initialize()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[Index]:
        try:
            with transaction(self.directory, self._timeout, write=True) as index:
                self._sweep(index)
                yield index
        finally:
            # Under a new lock, since only the index knows whether a commit that failed took effect. A writer that
            # holds the lock by now has swept already.
            with contextlib.suppress(Error), transaction(self.directory, 0, write=True) as index:
                self._sweep(index)

    def _sweep(self, index: Index) -> None:
        """Remove the files of deleted generations, and that of a put that failed."""
        dead = [row["id"] for row in index("SELECT id FROM generations WHERE state = 'dead'")]
        for path in map(self._path, [*dead, _next_id(index)]):
            with disk.accessing(path, "remove"):
                path.unlink(missing_ok=True)
        if dead:
            index("UPDATE generations SET state = 'gone' WHERE state = 'dead'")

    def _bury(self, index: Index, doomed: builtins.list[Reference]) -> None:
        for each in doomed:
            index(
                "UPDATE generations SET state = 'dead' WHERE name = ? AND generation = ?",
                *(each.name, each.generation),
            )

    def _path(self, row: int) -> pathlib.Path:
        return self._contents / f"{row:d}.fhe"

    def _select(self, index: Index, condition: str, *values: object) -> builtins.list[Reference]:
        query = f"SELECT * FROM generations WHERE state = 'kept' AND {condition} ORDER BY name, generation"
        return [self._reference(row) for row in index(query, *values)]

    def _reference(self, row: sqlite3.Row) -> Reference:
        created = datetime.datetime.fromtimestamp(row["created"], datetime.UTC)
        facts = (row[column] for column in ("name", "generation", "sha256", "kind", "nbytes"))
        return Reference(*facts, secret=bool(row["secret"]), created=created, path=self._path(row["id"]))  # type: ignore[misc]

    def _history(self, index: Index, name: str) -> builtins.list[Reference]:
        return self._select(index, "name = ?", name)

    def _find(self, index: Index, what: "str | Reference", generation: int | None = None) -> Reference:
        name = _name_of(what)
        if isinstance(what, Reference):
            if generation is not None:
                raise InputError("a reference has its generation already. Leave that out, or pass the name.")
            generation = what.generation
        if generation is None:
            newest = "SELECT max(generation) FROM generations WHERE name = ? AND state = 'kept'"
            if (generation := index(newest, name)[0][0]) is None:
                raise MissingNameError(f"{self!r} holds nothing named {name!r}. See store.list().")
        _require_positive("generation", generation)
        last = _last_generation(index, name)
        if generation > last and not isinstance(what, Reference):
            raise MissingNameError(
                f"{self!r} has no generation {generation} of {name!r}. See store.list(history=True)."
            )
        found = self._select(index, "name = ? AND generation = ?", name, int(generation))
        if found and (isinstance(what, str) or what == found[0]):
            return found[0]
        cause = "belongs to another store" if found or generation > last else "has been deleted"
        raise StaleError(
            f"generation {generation} of {name!r} is stale in {self!r}: it {cause}. store.inspect(name) gives the "
            "newest."
        )


def _name_of(what: Any) -> str:
    name = what.name if isinstance(what, Reference) else what
    if not isinstance(name, str):
        raise InputError(f"expected a name or a reference, not {type(name).__name__}. The name comes first.")
    if not 0 < len(name) <= _MAX_NAME or not name.isprintable():
        raise InputError(f"a name has 1 to {_MAX_NAME} printable characters, and {name[:60]!r} does not.")
    return name


def _require_positive(option: str, value: Any) -> None:
    if not is_whole(value, 1):
        raise InputError(f"{option} is a whole number from 1 up, not {value!r}.")


def _last_generation(index: Index, name: str) -> int:
    return index("SELECT max(generation) FROM generations WHERE name = ?", name)[0][0] or 0


def _next_id(index: Index) -> int:
    return (index("SELECT max(id) FROM generations")[0][0] or 0) + 1
