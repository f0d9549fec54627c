"""The client, before a server that misbehaves and a result that does not decrypt."""

import dataclasses
import socket
import sys

import jax.numpy as jnp
import numpy as np
import pytest

import fhejax as fhe
from fhejax.errors import FormatError, InputError, RangeError, ServerError
from tests.serving.servers import (
    VECTOR,
    compiled,
    connect,
    in_thread,
    listening,
    record,
    square,
    square_program,
)
from tests.support import TINY, uniform, worst

X = uniform(4)


@pytest.fixture(scope="module")
def relay(tmp_path_factory):
    """A sound server, whose answers to the paths that end as in `relay.forged` are replaced, first to last."""

    async def app(scope, receive, send):
        forged = server.forged.get(scope["path"].rpartition("/")[2])
        if not forged:
            await server.app(scope, receive, send)
            return
        status, body = forged.pop(0)
        headers = [(b"fhejax-fingerprint", b"0"), (b"fhejax-items", b"8")]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    with in_thread(square_program(), tmp_path_factory.mktemp("keys")) as server, listening(app) as server.url:
        server.forged = {}
        yield server


def test_insecure_parameters_are_refused_before_a_key_is_made(relay, tmp_path):
    with pytest.raises(FormatError, match=r"interface from .* refused: .*insecure"):
        fhe.connect(relay.url, secret=tmp_path / "secret")
    assert list(tmp_path.iterdir()) == []


def test_absurd_sizes_are_refused(relay):
    io, huge = square_program().interface, fhe.Encrypted((1 << 30,), params=TINY, level=3)
    for forged in (dataclasses.replace(io, inputs=(huge,)), dataclasses.replace(io, outputs=huge)):
        relay.forged["interface"] = [(200, fhe.dumps(forged))]
        with pytest.raises(InputError, match=r"GiB, and max_bytes="):
            connect(relay.url)
    with pytest.raises(InputError, match="max_key_bytes=1000"):
        connect(relay.url, max_key_bytes=1000)
    with connect(relay.url, max_bytes=100_000) as remote, pytest.raises(ServerError, match="max_bytes="):
        relay.forged["calls"] = [(200, bytes(2 << 20))]
        remote(X)


@pytest.mark.parametrize(
    ("path", "answer", "message"),
    [
        ("catalog", (200, b"<html>"), "does not answer as"),
        ("catalog", (200, b'{"programs": [1], "files": []}'), "does not answer as"),
        ("catalog", (302, b""), "302"),
        ("interface", (200, b"<html>"), "no fhejax file"),
        ("keys", (200, b"[]"), "does not answer as"),
        ("calls", (200, fhe.dumps([[X]])), "does not fit"),
        ("calls", (200, fhe.dumps([])), "does not fit"),
        ("calls", (400, b'{"detail": "\\u001b[2Jno"}'), r"400: \?\[2Jno"),
    ],
)
def test_a_foreign_answer_gets_a_message(relay, path, answer, message):
    relay.forged[path] = [answer]
    with pytest.raises(fhe.Error, match=message), connect(relay.url) as remote:
        remote(X)


def test_only_failures_that_may_pass_are_retried(relay):
    with connect(relay.url) as remote:
        sent, relay.forged["calls"] = record(remote), [(502, b""), (503, b""), (429, b"")]
        assert worst(remote(X), square(X)) < 1e-7 and len(sent) == 4
        relay.forged["calls"] = [(500, b"")]
        with pytest.raises(ServerError, match="500"):
            remote(X)
        assert len(sent) == 5
        relay.forged["calls"] = [(409, b"")] * 4
        with pytest.raises(ServerError, match="409"):
            remote(X)


def test_an_address_where_nothing_listens_is_named():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(ServerError, match=r"cannot reach http://127.0.0.1"):
            connect(f"http://127.0.0.1:{reserved.getsockname()[1]}", patience=0)


@pytest.mark.parametrize(
    "url", ["localhost:8000", "ftp://127.0.0.1", "http://a:b@127.0.0.1", "http://", 8000]
)
def test_a_malformed_address_is_refused(url):
    with pytest.raises(InputError, match="address is like"):
        connect(url)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "httpx", None)
    monkeypatch.delitem(sys.modules, "fhejax.serving.connection", raising=False)
    with pytest.raises(fhe.Error, match=r'pip install "\.\[serve\]"'):
        connect("http://127.0.0.1")


def test_a_tripped_guard_raises_at_the_client_and_the_server_sees_no_difference(tmp_path):
    def narrow(x):
        return fhe.approximate(jnp.tanh, range=(-0.5, 0.5), degree=7)(x)

    deep = fhe.Parameters(slots=64, scale_bits=40, depth=12, insecure=True)
    rows = uniform(20, 4) / 4
    outside = np.where(np.arange(20)[:, None] == 2, 0.9, rows)
    program = compiled(narrow, VECTOR, params=deep, guard=True)
    with in_thread(program, tmp_path) as server, connect(server.url) as remote:
        sent = record(remote)
        assert worst(remote(rows), np.tanh(rows)) < 1e-4
        quiet = list(sent)
        for options in ({}, {"release": fhe.Release(1e-9)}):
            sent.clear()
            with pytest.raises(RangeError, match=r"item 2 of the batch: this result cannot be trusted"):
                remote(outside, **options)
            assert sent == quiet == [("POST", "calls")] * 3
