"""A server's work, apart from HTTP. Its methods block, and any thread may call them."""

import functools
import hashlib
import logging
import os
import threading
import time
from contextlib import AbstractContextManager

import numpy as np

from fhejax._display import show_bytes
from fhejax.ckks.keys import EvaluationKeys
from fhejax.ckks.needs import KeyName
from fhejax.errors import InputError, MismatchError
from fhejax.frontend.arguments import difference, mismatch
from fhejax.frontend.arrays import EncryptedValue
from fhejax.runtime import dumps
from fhejax.runtime.compact import trimmed
from fhejax.serving.batching import Batcher
from fhejax.serving.catalog import Catalog
from fhejax.serving.keys import KeyCache, KeySet
from fhejax.serving.limits import Limits
from fhejax.serving.metrics import Metrics
from fhejax.serving.models import Item, Model
from fhejax.serving.states import States
from fhejax.serving.storage import Storage

_KEY_MEMORY = 4 << 30
_WATCH, _SWEEP = 0.5, 60.0  # seconds between looks at the programs' files, and at the key directory

_log = logging.getLogger("fhejax.serving")


class Service:
    """It is warm once it is made."""

    def __init__(self, catalog: Catalog, directory: str | os.PathLike[str], limits: Limits) -> None:
        largest = max(model.needs.nbytes for model in catalog.models.values())
        memory = limits.key_memory or max(_KEY_MEMORY, largest)
        for option, room, size in (("key-memory", memory, largest), ("disk", limits.disk, largest // 2)):
            if size > room:
                raise InputError(
                    f"one client's keys take up to {show_bytes(size)} of the limit --{option}, which is "
                    f"{show_bytes(room)}. Raise it."
                )
        self.catalog, self.limits, self.metrics = catalog, limits, Metrics()
        self.storage, self._resident = Storage(directory, limits), KeyCache(memory)
        self._batcher = Batcher(limits.batch, self.metrics.batches.observe)
        self._checking = threading.Semaphore(2)  # a key is expanded to be checked, outside the budget
        self.metrics.key_memory.set_function(lambda: self._resident.used)
        self.metrics.disk.set_function(lambda: self.storage.used)
        for model in catalog.models.values():
            model.warm()
        self._stopping = threading.Event()
        self._tender = threading.Thread(target=self._tend, name="fhejax-tend", daemon=True)
        self._tender.start()

    def stop(self) -> None:
        """End the watch on files."""
        self._stopping.set()
        self._tender.join()

    def put_key(self, keys: KeySet, name: KeyName, body: bytes) -> None:
        """Check a key, and store it."""
        with self._checking:
            keys.put(name, body)

    def delete_keys(self, keys: KeySet) -> None:
        """Forget a client's keys, for every program with these parameters."""
        self.storage.remove(keys.folder)
        self._resident.drop(keys.identity)

    def call(
        self, model: Model, keys: KeySet, body: bytes, states: States | None, handle: str | None
    ) -> tuple[bytes, str | None]:
        """The answer's body and, in a session, the handle of the next state. That is on the disk by then."""
        items, kept = model.calls.read(body, keys.key_id, handle is not None), len(model.terms.kept)
        keys.require()
        if states is not None and handle is not None:
            _continue(model, items[0], states.load(handle))
        clear = hashlib.sha256(
            b"".join(x.tobytes() for x in items[0] if isinstance(x, np.ndarray | np.generic))
        )
        using = functools.partial(self._using, model, keys)
        # A batch has one spec, and so one bound on the error that its states bring.
        errors = kept and dumps([items[0][i].spec for i in model.terms.kept])
        results = self._batcher.run(model, (keys.folder, clear.digest(), errors), items, using)
        answer = [
            [trimmed(y, model.headroom) if isinstance(y, EncryptedValue) else y for y in item[kept:]]
            for item in results
        ]
        # This call's guards go with its answer, and the client remembers one that trips. So a state does not grow.
        state = [y.replace(guards=()) for y in results[0][:kept]]
        return dumps(answer, compact=True), states.save(state, handle) if states else None

    def resident(self, program: str, owner: str, key_id: str) -> AbstractContextManager[EvaluationKeys]:
        """A client's keys on the device, for a block that calls the program itself."""
        model = self.catalog.model(program)
        return self._using(model, KeySet(self.storage, model, owner, key_id))

    def _using(self, model: Model, keys: KeySet) -> AbstractContextManager[EvaluationKeys]:
        def load() -> EvaluationKeys:
            self.metrics.key_loads.inc()
            return keys.load()

        return self._resident.using(keys.identity, model.needs.nbytes, load)

    def _tend(self) -> None:
        swept = time.monotonic()
        while not self._stopping.wait(_WATCH):
            try:
                for taken in self.catalog.reload():
                    self.metrics.reloads.labels("served" if taken else "refused").inc()
                if time.monotonic() - swept > _SWEEP:
                    swept = time.monotonic()
                    self.storage.sweep()
            except Exception:
                _log.exception("Looking after the programs' files and the key directory failed.")


def _continue(model: Model, item: Item, state: list[EncryptedValue]) -> None:
    """Put a stored state among an item's arguments. Another program may have left it."""
    terms = model.terms
    if len(state) != len(terms.kept):
        raise MismatchError("this session's state has other arrays than this program's. Start a new session.")
    for i, value in zip(terms.kept, state, strict=True):
        if what := difference(terms.inputs[i], value.spec, surplus=False):
            raise mismatch(terms.owners[i], terms.inputs[i], value.spec, what)
        item[i] = value
