"""Tiny programs, and servers of them: in a process of their own, or in a thread, where a test can reach inside."""

import contextlib
import functools
import time
import types

import jax
import numpy as np
import pytest

import fhejax as fhe
from fhejax.bench.overhead import in_a_thread as listening
from tests.support import TINY, UNIT, uniform

httpx = pytest.importorskip("httpx")
pytest.importorskip("uvicorn")
pytest.importorskip("fastapi")
pytest.importorskip("prometheus_client")

W, COLUMNS = uniform(4, 4) / 2, ("age", "dose", "weight", "height")
VECTOR = fhe.Encrypted((4,), range=UNIT, labels=COLUMNS)
BYTES = {"Content-Type": "application/octet-stream"}

connect = functools.partial(fhe.connect, allow_insecure=True)


def square(x, weights=W):
    return (x @ weights) ** 2


def mixed(x, tree, gain):
    return {"sum": gain * x + tree["b"], "tree": jax.tree.map(lambda v: v * v, tree), "gain": 2 * gain}


def compiled(function, *specs, **options):
    with jax.numpy_dtype_promotion("standard"), jax.enable_x64(True):
        return fhe.jit(function, **{"params": TINY} | options).compile(*specs)


@functools.cache
def square_program(factor=1):
    return compiled(lambda x: square(x, factor * W), VECTOR.replace(params=TINY, level=3))


@functools.cache
def mixed_program():
    tree = fhe.Encrypted.tree({"a": np.zeros((2, 2)), "b": np.zeros(4)}, range=UNIT)
    return compiled(mixed, VECTOR, tree, fhe.Public((), range=(1, 2)))


def http(url, token=None):
    headers = BYTES | ({"Authorization": f"Bearer {token}"} if token else {})
    return httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=60, verify=False)


def call_path(remote, program="square"):
    return f"/v1/programs/{program}/clients/{remote.client.key_id}/calls?fingerprint={remote._published._fingerprint}"


def request_body(remote, *rows):
    spec = remote.interface.inputs[0]
    return fhe.dumps([[remote.client.encrypt(x, spec).ciphertext for x in rows]], compact=True)


def record(remote):
    """The list to which the connection's requests go from now on, as (method, last part of the path)."""
    sent = []
    hooks = remote._published.connection._http.event_hooks["request"]
    hooks.append(lambda request: sent.append((request.method, request.url.path.rpartition("/")[2])))
    return sent


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextlib.contextmanager
def in_thread(programs, directory, tokens=(), **limits):
    limits = fhe.serving.Limits(**limits)
    app = fhe.serving.create_app(programs, directory, tokens=tokens, limits=limits, allow_insecure=True)
    with listening(app) as url:
        service = app.state.service
        yield types.SimpleNamespace(
            url=url, app=app, service=service, metric=service.metrics.registry.get_sample_value
        )
