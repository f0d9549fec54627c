"""A served program as its client sees it: the interface, which is checked, the keys' upload, and single requests."""

import concurrent.futures
import contextlib
import numbers
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fhejax._display import show_bytes
from fhejax._progress import track
from fhejax.ckks.needs import KeyName, KeyNeeds
from fhejax.errors import FormatError, InputError, ServerError, StaleError
from fhejax.frontend.client import Client
from fhejax.frontend.interface import Interface
from fhejax.runtime import dumps, loads
from fhejax.runtime.container import MAX_HEADER_BYTES
from fhejax.serving import protocol
from fhejax.serving.protocol import Terms, size_of

if TYPE_CHECKING:
    from fhejax.serving.connection import Answer, Connection

_UPLOADS = 3  # for one request, before giving up on a server that keeps losing keys
_MOST_ITEMS, _MOST_KEYS = 1024, 4096


class Published:
    """One program of a server. Nothing here decrypts, so nothing that it sends depends on a result."""

    connection: "Connection"
    name: str
    files: Any
    terms: Terms
    items: int
    _fingerprint: str
    _max_key_bytes: int
    _allow_insecure: bool
    _uploading: threading.Lock

    def __init__(
        self, connection: "Connection", name: str | None, max_key_bytes: int, allow_insecure: bool
    ) -> None:
        if not isinstance(max_key_bytes, numbers.Real) or not max_key_bytes >= 0:
            raise InputError(f"max_key_bytes is a number of bytes, not {max_key_bytes!r}.")
        self.connection, self._max_key_bytes, self._allow_insecure = connection, max_key_bytes, allow_insecure
        catalog = connection.request("GET", ["catalog"])
        programs, self.files = self._names(catalog, "programs"), self._names(catalog, "files")
        if name not in programs and (name is not None or len(programs) != 1):
            raise InputError(
                f"{connection.url} serves {list(programs[:20])}. Name one: fhe.connect(url, name)."
            )
        self.name = name or programs[0]
        self.terms, self._fingerprint, self.items = self._fetch()
        self._uploading = threading.Lock()

    def upload(self, client: Client) -> None:
        """Send the missing keys one at a time, so that a broken upload resumes. The next is made meanwhile."""
        with self._uploading:
            missing = self.connection.request("GET", [*self._path(client), "keys"]).field("missing")
            if not isinstance(missing, list):
                raise self._foreign()
            wanted = [entry for entry in self.terms.interface.keys.entries if list(entry[0]) in missing]
            sender = concurrent.futures.ThreadPoolExecutor(1, "fhejax-upload")
            try:
                sent: concurrent.futures.Future[Any] = sender.submit(int)
                for name, level in track(wanted, "Uploading keys"):
                    body, path = _key_file(client, name, level), [*self._path(client), "keys", *name]
                    sent.result()
                    sent = sender.submit(self.connection.request, "PUT", path, body)
                sent.result()
            finally:
                sender.shutdown(wait=False)  # an interrupt need not wait for a server that is down

    def delete_keys(self, client: Client) -> None:
        """Have the server forget them. If it cannot be reached, they expire there."""
        with contextlib.suppress(ServerError):
            self.connection.request("DELETE", [*self._path(client), "keys"], patient=False)

    def call(self, client: Client, entries: list[Any], session: Mapping[str, str]) -> "Answer":
        """Send a request until it is answered, and the keys again if the server has dropped them."""
        body, query = dumps(entries, compact=True), {"fingerprint": self._fingerprint, **session}
        for uploads in range(_UPLOADS + 1):
            expected = (409, 410) if uploads < _UPLOADS else (410,)
            answer = self.connection.request(
                "POST", [*self._path(client), "calls"], body, query, expected=expected
            )
            if answer.status != 409:
                break
            terms, fingerprint, _ = self._fetch()  # a server that has started again may need other keys
            if fingerprint == self._fingerprint and terms.fingerprint == self.terms.fingerprint:
                self.terms = terms
                self.upload(client)
        if answer.status == 410:
            raise StaleError(answer.reason)
        return answer

    def _path(self, client: Client) -> list[str]:
        return ["programs", self.name, "clients", client.key_id]

    def _fetch(self) -> tuple[Terms, str, int]:
        answer = self.connection.request("GET", ["programs", self.name, "interface"])
        try:
            io = loads(
                answer.body, expect=Interface, max_bytes=MAX_HEADER_BYTES, allow_insecure=self._allow_insecure
            )
        except FormatError as error:
            reason = str(error).partition(": ")[2]
            raise FormatError(f"the interface from {self.connection.url} is refused: {reason}") from None
        try:
            state = answer.headers.get(protocol.STATE_ARGUMENT)
            terms = Terms(io, None if state is None else int(state))
            fingerprint, items = answer.headers[protocol.FINGERPRINT], int(answer.headers[protocol.ITEMS])
        except (KeyError, ValueError):
            raise self._foreign() from None
        item = max(sum(map(size_of, specs)) for specs in (terms.inputs, terms.returned[0]))
        for what, size, option, limit in (
            ("keys", io.keys.nbytes, "max_key_bytes", self._max_key_bytes),
            ("an item or a result", item, "max_bytes", self.connection.max_bytes),
        ):
            if size > limit:
                raise InputError(
                    f"the interface from {self.connection.url} asks for {what} of {show_bytes(size)}, and "
                    f"{option}={limit}. Raise that if you trust it."
                )
        if len(io.keys.entries) > _MOST_KEYS:
            raise InputError(
                f"the interface from {self.connection.url} asks for more than {_MOST_KEYS} keys."
            )
        return terms, fingerprint, max(int(min(items, _MOST_ITEMS, self.connection.max_bytes / item)), 1)

    def _names(self, catalog: "Answer", field: str) -> tuple[str, ...]:
        names = catalog.field(field)
        if not isinstance(names, list) or not all(isinstance(x, str) and x.isprintable() for x in names):
            raise self._foreign()
        return tuple(names)

    def _foreign(self) -> ServerError:
        return ServerError(
            f"{self.connection.url} does not answer as `fhejax serve` does. Check the address."
        )


def _key_file(client: Client, name: KeyName, level: int) -> bytes:
    needs = KeyNeeds(client.params, ((name, level),))
    return dumps(client.evaluation_keys(needs).entries[name], compact=True)
