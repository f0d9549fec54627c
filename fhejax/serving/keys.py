"""Clients' keys: all of them on the disk, and the most recently used on the device."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import pathlib
import threading
from collections.abc import Callable, Hashable, Iterator

from fhejax.ckks.keys import EvaluationKeys, SwitchingKey
from fhejax.ckks.needs import KeyName
from fhejax.errors import FormatError, MismatchError
from fhejax.serving.limits import Refusal
from fhejax.serving.models import Model
from fhejax.serving.storage import Storage

_READERS = 4  # threads that check and expand the keys of one set


class KeySet:
    """The keys that one client of one token has for a model. Programs with equal parameters share those they can."""

    def __init__(self, storage: Storage, model: Model, owner: str, key_id: str) -> None:
        self._storage, self._model, self.key_id = storage, model, key_id
        self.folder = storage.folder(owner, "keys", key_id, model.params_id)

    @property
    def identity(self) -> Hashable:
        """Equal for sets that give the same arrays."""
        return self.folder, self._model.needs.entries

    def missing(self) -> list[KeyName]:
        """The keys that have not arrived."""
        held = set(self._storage.names(self.folder))
        return [name for name in self._model.keys.levels if self._path(name).name not in held]

    def require(self) -> None:
        """Refuse a call that lacks a key."""
        if self.missing():
            raise _lacking()

    def put(self, name: KeyName, body: bytes) -> None:
        """Check a key, and store it. One that is here already stays, so no upload can spoil a client's keys."""
        self._model.keys.read(body, name, self.key_id)
        if name in self.missing():
            self._storage.write(self._path(name), [body])

    def load(self) -> EvaluationKeys:
        """The keys on the device. A damaged file is dropped, so that its client sends it again."""
        names = self._model.keys.levels
        with concurrent.futures.ThreadPoolExecutor(_READERS, "fhejax-keys") as readers:
            found = zip(names, readers.map(self._read, names), strict=True)
            entries = {name: key for name, key in found if key is not None}
        if len(entries) < len(names):
            raise _lacking()
        return EvaluationKeys(entries, self._model.needs.params, self.key_id)

    def _read(self, name: KeyName) -> SwitchingKey | None:
        try:
            return self._model.keys.read(self._path(name).read_bytes(), name, self.key_id)
        except (FileNotFoundError, FormatError, MismatchError):
            self._path(name).unlink(missing_ok=True)
            return None

    def _path(self, name: KeyName) -> pathlib.Path:
        return self.folder / f"{name[0]}_{name[1]}_level{self._model.keys.levels[name]}.fhe"


def _lacking() -> Refusal:
    return Refusal(409, "the server lacks some of this client's keys. Upload those that it lists as missing.")


@dataclasses.dataclass
class _Resident:
    size: int
    users: int = 0
    keys: EvaluationKeys | None = None
    loading: threading.Lock = dataclasses.field(default_factory=threading.Lock)


class KeyCache:
    """Sets of keys on the device. Those in use stay, and a set that would pass the budget waits for them."""

    def __init__(self, budget: int) -> None:
        self.budget, self.used = budget, 0
        self._sets = collections.OrderedDict[Hashable, _Resident]()
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def using(
        self, identity: Hashable, size: int, load: Callable[[], EvaluationKeys]
    ) -> Iterator[EvaluationKeys]:
        """The keys, which `load` brings if they are not here. Keep no reference to them after the block."""
        if not size:
            yield load()
            return
        with self._changed:
            self._changed.wait_for(lambda: identity in self._sets or self._make_room(size))
            if identity not in self._sets:
                self._sets[identity], self.used = _Resident(size), self.used + size
            self._sets.move_to_end(identity)
            (resident := self._sets[identity]).users += 1
        try:
            with resident.loading:
                resident.keys = load() if resident.keys is None else resident.keys
            yield resident.keys
        finally:
            with self._changed:
                resident.users -= 1
                if resident.keys is None:
                    self.drop(identity)
                self._changed.notify_all()

    def drop(self, identity: Hashable) -> None:
        """Free a set, unless it is in use."""
        with self._changed:
            if identity in self._sets and not self._sets[identity].users:
                resident = self._sets.pop(identity)
                resident.keys, self.used = None, self.used - resident.size

    def _make_room(self, size: int) -> bool:
        for identity in list(self._sets):
            if self.used + size > self.budget:
                self.drop(identity)
        return self.used + size <= self.budget
