"""A client's HTTP: requests that are all safe to repeat, and answers of bounded size."""

import contextlib
import functools
import json
import numbers
import os
import random
import ssl
import time
import urllib.parse
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import httpx

from fhejax.errors import InputError, ServerError
from fhejax.runtime import disk
from fhejax.serving import protocol
from fhejax.serving.admission import checked_token, is_loopback

_PASSING = {408, 429, 502, 503, 504, 507}  # statuses that a later try may not get
_FIRST_CONTACT = 2.0  # seconds to retry an address that has never answered: most likely it is wrong
_MOST_TEXT = 1 << 20


class Answer(NamedTuple):
    """A response that has been read."""

    status: int
    headers: Mapping[str, str]
    body: bytes

    def field(self, name: str) -> Any:
        """An entry of a JSON object, or None if the body is no such thing."""
        with contextlib.suppress(ValueError, AttributeError, RecursionError):
            return json.loads(self.body).get(name)
        return None

    @property
    def reason(self) -> str:
        """The server's message, fit to print."""
        detail = self.field("detail")
        text = detail if isinstance(detail, str) else httpx.codes.get_reason_phrase(self.status)
        return "".join(c if c.isprintable() or c == "\n" else "?" for c in text[:1000])


class Connection:
    """One server's address and token. Threads may share it."""

    def __init__(
        self, url: str, token: str | None, ca_file: Any, timeout: float, patience: float, max_bytes: int
    ) -> None:
        for name, value in (("timeout", timeout), ("patience", patience), ("max_bytes", max_bytes)):
            if not isinstance(value, numbers.Real) or not value >= 0:
                raise InputError(f"{name} is a number of 0 or more, not {value!r}.")
        address = _address(url)
        headers = {"Accept-Encoding": "identity", "Content-Type": protocol.MEDIA_TYPE}
        if token is not None:
            headers["Authorization"] = f"Bearer {checked_token(token)}"
        local = is_loopback(address.host)
        if address.scheme == "http" and not local:
            warnings.warn(
                f"{address.host} is reached without TLS, so others can read the token and the clear arguments, and "
                "forge results. Use https://.",
                stacklevel=3,
            )
        self.url, self.max_bytes, self._patience, self._answered = str(address), max_bytes, patience, False
        self._http = httpx.Client(
            headers=headers,
            verify=_trust(address, ca_file),
            timeout=httpx.Timeout(min(timeout, 1e9), connect=min(timeout, 10)),
            trust_env=not local,  # a proxy cannot reach this machine's loopback
        )

    def close(self) -> None:
        """Close its sockets."""
        self._http.close()

    def request(
        self,
        method: str,
        path: Sequence[Any],
        body: bytes | None = None,
        query: Mapping[str, str] | None = None,
        *,
        expected: Collection[int] = (),
        patient: bool = True,
    ) -> Answer:
        """The answer, if it is a success or its status is `expected`. A failure that may pass is retried."""
        if self._http.is_closed:
            raise InputError("this connection is closed. Call fhe.connect again.")
        target = _target(self.url, tuple(path), tuple((query or {}).items()))
        failing_since, pause = None, 0.05
        while True:
            try:
                answer = self._once(method, target, body)
            except httpx.ReadTimeout:  # the server may still be at work on it
                raise ServerError(f"{self.url} did not answer in time. Raise timeout=.") from None
            except httpx.TransportError as error:
                failure = (
                    f"cannot reach {self.url}: {error or type(error).__name__}. Check that it is running."
                )
            else:
                if 200 <= answer.status < 300 or answer.status in expected:
                    return answer
                failure = f"{self.url} answered {answer.status}: {answer.reason}"
                if answer.status not in _PASSING:
                    raise ServerError(failure)
            failing_since = failing_since or time.monotonic()
            patience = self._patience if self._answered else min(self._patience, _FIRST_CONTACT)
            if not patient or time.monotonic() + pause > failing_since + patience:
                raise ServerError(failure)
            time.sleep(pause * random.SystemRandom().uniform(0.5, 1))
            pause = min(2 * pause, 2)

    def _once(self, method: str, target: httpx.URL, body: bytes | None) -> Answer:
        # As an iterator that is used up, since a response and its request are freed only by the cycle collector.
        content, headers = (None, {}) if body is None else (_pieces(body), {"Content-Length": str(len(body))})
        with self._http.stream(method, target, content=content, headers=headers) as response:
            self._answered, chunks = True, []
            left = limit = self.max_bytes + _MOST_TEXT if response.is_success else _MOST_TEXT
            for chunk in response.iter_raw():
                chunks.append(chunk)
                if (left := left - len(chunk)) < 0:
                    raise ServerError(
                        f"{self.url} sends an answer of more than {limit} bytes. Raise max_bytes= if you trust it."
                    )
            return Answer(response.status_code, response.headers, b"".join(chunks))


@functools.lru_cache(maxsize=64)
def _target(url: str, path: tuple[Any, ...], query: tuple[tuple[str, str], ...]) -> httpx.URL:
    """Kept, since httpx takes most of a millisecond to parse it."""
    parts = (urllib.parse.quote(str(part), safe="") for part in path)
    return httpx.URL("/".join([url.partition("#")[0].rstrip("/"), "v1", *parts]), params=query)


def _pieces(body: bytes) -> Any:
    return (body[start : start + (1 << 20)] for start in range(0, len(body), 1 << 20))


def _address(url: Any) -> httpx.URL:
    with contextlib.suppress(httpx.InvalidURL, AttributeError):
        address = httpx.URL(url.strip())
        if address.scheme in ("http", "https") and address.host and not (address.userinfo or address.query):
            return address
    raise InputError(
        "a server's address is like https://example.org:8000, with no query. A token goes in token=."
    )


def _trust(address: httpx.URL, ca_file: Any) -> ssl.SSLContext | bool:
    if ca_file is not None:
        if address.scheme != "https":
            raise InputError("ca_file= is for TLS, and this address has none. Begin it with https://.")
        with disk.accessing(ca_file, "read"):
            return ssl.create_default_context(cafile=os.path.expanduser(ca_file))
    # Plain HTTP needs no certificates, which are slow to load. An empty context trusts nobody.
    return address.scheme == "https" or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
