"""The two public functions, which import the libraries of the `serve` extra only when they are called."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from fhejax._extras import needing
from fhejax.errors import InputError
from fhejax.frontend.client import Client
from fhejax.serving.limits import Limits
from fhejax.serving.remote import Remote

Path = str | os.PathLike[str]


def connect(
    url: str,
    program: str | None = None,
    *,
    token: str | None = None,
    secret: Path | Client | None = None,
    ca_file: Path | None = None,
    timeout: float = 600,
    patience: float = 60,
    max_key_bytes: int = 16 << 30,
    max_bytes: int = 1 << 30,
    allow_insecure: bool = False,
) -> Remote:
    """A program of `fhejax serve`, to call on clear values. Its keys are made and uploaded now, unless they are there.

    `program` is needed if the server has several. `secret` is a file that keeps the secret key, and is made if it is
    missing, or a `Client`. Without it the secret lasts as long as the result. `ca_file` holds the certificates to
    trust. `timeout` is the seconds to wait for an answer, and `patience` those to go on retrying a server that is busy
    or down. An interface is refused if its keys pass `max_key_bytes`, or one item or result passes `max_bytes`.
    """
    with needing("serve"):
        from fhejax.serving.connection import Connection

    connection = Connection(url, token, ca_file, timeout, patience, max_bytes)
    try:
        return Remote(connection, program, secret, max_key_bytes, allow_insecure)
    except BaseException:
        connection.close()
        raise


def create_app(
    programs: Any,
    directory: Path,
    *,
    tokens: str | Iterable[str] = (),
    files: Path | Iterable[Path] | Mapping[str, Path] = (),
    limits: Limits | None = None,
    allow_insecure: bool = False,
) -> Any:
    """The ASGI application of `fhejax serve`, once its programs are compiled and warm.

    `programs` is a program or the path of a saved one, a list of paths, or a dict of either by name. `files` are
    public. `directory` holds all of the state, so replicas that share it are interchangeable. With no `tokens`, only
    clients on the loopback are served.
    """
    with needing("serve"):
        from fhejax.serving.admission import Admission
        from fhejax.serving.app import build_app
        from fhejax.serving.catalog import Catalog
        from fhejax.serving.service import Service

    if not isinstance(limits := Limits() if limits is None else limits, Limits):
        raise InputError(f"limits= takes fhe.serving.Limits(...), not {type(limits).__name__}.")
    if not isinstance(directory, str | os.PathLike):
        raise InputError(f"the key directory is a path, not {type(directory).__name__}.")
    admission = Admission(tokens, limits)
    catalog = Catalog(programs, files, limits.batch, allow_insecure is True)
    return build_app(Service(catalog, directory, limits), admission)
