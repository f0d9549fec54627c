"""`fhejax serve`: its options, its socket, and uvicorn."""

import logging
import os
import pathlib
import socket
import ssl
from typing import Annotated, Any

import typer

from fhejax._extras import needing
from fhejax.errors import InputError
from fhejax.runtime import disk
from fhejax.serving.admission import checked_token, is_loopback
from fhejax.serving.entry import create_app
from fhejax.serving.limits import Limits

_CONNECTIONS = 1024

_log = logging.getLogger("fhejax.serving")


def _limit(text: str, metavar: str) -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="Limits")


def serve(
    programs: Annotated[
        list[pathlib.Path], typer.Argument(help="Saved programs. Each is named after its file.")
    ],
    host: Annotated[str, typer.Option(help="Any but the loopback needs a token.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    keys: Annotated[
        pathlib.Path, typer.Option(help="The directory for clients' keys and states.")
    ] = pathlib.Path("fhejax-keys"),
    file: Annotated[
        list[pathlib.Path] | None, typer.Option(help="A public file. Repeat it for more.")
    ] = None,
    tokens: Annotated[
        pathlib.Path | None, typer.Option(help="A file with a token on each line, beside $FHEJAX_TOKEN.")
    ] = None,
    tls_cert: Annotated[pathlib.Path | None, typer.Option(help="The certificate chain, in PEM.")] = None,
    tls_key: Annotated[pathlib.Path | None, typer.Option(help="Its private key, if that is apart.")] = None,
    allow_insecure: Annotated[
        bool, typer.Option("--allow-insecure", help="Serve parameters that protect nothing, in tests.")
    ] = False,
    key_memory: Annotated[
        str | None,
        _limit("Device memory for keys. By default 4GiB, or one client's if they are larger.", "SIZE"),
    ] = None,
    disk: Annotated[
        str, _limit("Disk for each token's keys and states.", "SIZE")
    ] = f"{Limits.disk >> 30}GiB",
    key_expiry: Annotated[float, _limit("How long unused keys stay.", "SECONDS")] = Limits.key_expiry,
    key_idle: Annotated[
        float, _limit("When unused keys may give way to their token's new ones.", "SECONDS")
    ] = Limits.key_idle,
    state_expiry: Annotated[
        float, _limit("How long an unused state stays.", "SECONDS")
    ] = Limits.state_expiry,
    batch: Annotated[int, _limit("Items in a request, and in a batch.", "COUNT")] = Limits.batch,
    queue: Annotated[int, _limit("Uploads and calls in progress.", "COUNT")] = Limits.queue,
    buffer: Annotated[str, _limit("Their bodies together.", "SIZE")] = f"{Limits.buffer >> 30}GiB",
    rate: Annotated[float, _limit("Requests a second for each token.", "COUNT")] = Limits.rate,
    body_timeout: Annotated[
        float, _limit("Time for a body to arrive, plus a second for each 64 KiB.", "SECONDS")
    ] = Limits.body_timeout,
) -> None:
    """Serve programs over HTTP, for fhe.connect. A program's file is loaded again when it changes."""
    with needing("serve"):
        import uvicorn  # noqa: F401 (now, and not after the warm-up)

    known = read_tokens(tokens)
    if not known and not is_loopback(host):
        raise InputError(
            f"other machines can reach {host!r}, so a token is needed. Set FHEJAX_TOKEN or pass --tokens, or leave "
            "--host out."
        )
    _check_tls(tls_cert, tls_key)
    limits = Limits(
        key_memory=None if key_memory is None else _size("--key-memory", key_memory),
        disk=_size("--disk", disk),
        key_expiry=key_expiry,
        key_idle=key_idle,
        state_expiry=state_expiry,
        batch=batch,
        queue=queue,
        buffer=_size("--buffer", buffer),
        rate=rate,
        body_timeout=body_timeout,
    )
    _log_to_stderr()
    if not tls_cert and not is_loopback(host):
        _log.warning("Without --tls-cert, or a proxy that has TLS, others can read tokens and forge results.")
    with bound_socket(host, port) as listener:  # first, so that a port in use does not cost a warm-up
        _log.info("Loading and warming up.")
        app = create_app(
            programs, keys, tokens=known, files=file or (), limits=limits, allow_insecure=allow_insecure
        )
        server = listening(app, listener, queue, ssl_certfile=tls_cert, ssl_keyfile=tls_key)
        name = f"[{host}]" if ":" in host else host
        print(f"Ready at http{'s' * bool(tls_cert)}://{name}:{listener.getsockname()[1]}", flush=True)
        server.run([listener])


def listening(app: Any, listener: socket.socket, queue: int, **tls: Any) -> Any:
    """Uvicorn's server for an application. The socket takes connections from now on, and `run([listener])` answers."""
    with needing("serve"):
        import uvicorn

    config = uvicorn.Config(
        app,
        access_log=False,  # addresses hold clients' identities
        log_level="warning",
        limit_concurrency=max(_CONNECTIONS, 2 * queue),
        timeout_keep_alive=75,
        ws="none",
        **tls,
    )
    listener.listen(config.backlog)
    return uvicorn.Server(config)


def read_tokens(path: pathlib.Path | None) -> list[str]:
    """Those of the environment and of the file, where empty lines and lines that begin with # are skipped."""
    listed = []
    if path is not None:
        with disk.accessing(path, "read"):
            lines = map(str.strip, path.read_text("utf-8-sig").splitlines())
        if not (listed := [line for line in lines if line and line[0] != "#"]):
            raise InputError(f"{str(path)!r} holds no token. Put one on each line.")
    given = [os.environ["FHEJAX_TOKEN"]] if "FHEJAX_TOKEN" in os.environ else []
    return list(map(checked_token, listed + given))


def _log_to_stderr() -> None:
    _log.addHandler(handler := logging.StreamHandler())
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    _log.setLevel(logging.INFO)


def _size(option: str, text: str) -> int:
    import pydantic

    try:
        return int(pydantic.TypeAdapter(pydantic.ByteSize).validate_python(text))
    except pydantic.ValidationError:
        raise InputError(f"{option} is a size, such as 500MB or 16GiB, not {text!r}.") from None


def _check_tls(certificate: pathlib.Path | None, key: pathlib.Path | None) -> None:
    if key and not certificate:
        raise InputError("--tls-key needs its certificate. Pass --tls-cert too.")
    try:
        if certificate:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise InputError(
            f"cannot use --tls-cert and --tls-key: {error.strerror}. Pass a certificate and its open key, in PEM."
        ) from None


def bound_socket(host: str, port: int) -> socket.socket:
    """A socket that has its address, and refuses connections until it listens."""
    # Naming the protocol makes asyncio set TCP_NODELAY, without which each answer waits 40 ms.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise InputError(
            f"cannot listen on {host}, port {port}: {error.strerror}. Pass another --host or --port."
        ) from None
    return listener
