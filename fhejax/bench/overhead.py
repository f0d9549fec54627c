"""Timing a saved program over HTTP against its bare call.

This process is the server, and also makes the bare calls, with the server's own weights and keys. So those are encoded,
made and held on the device once. The client has a process of its own, and takes only the device memory that it uses.
"""

import concurrent.futures
import contextlib
import multiprocessing
import os
import pathlib
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from fhejax.bench import saved, serving
from fhejax.errors import RangeError
from fhejax.frontend.client import Client
from fhejax.runtime import dumps, save
from fhejax.serving import command
from fhejax.serving.entry import connect, create_app
from fhejax.serving.limits import Limits

_CPU = "process_cpu_seconds_total"
_ROUND_TRIP = "round trip, without encrypting and decrypting"
_CALLS, _SECONDS = (3, 100), 5  # unless told: as many calls as take so long, within these counts
_BRIEF = 1.0  # seconds


def compare(
    path: pathlib.Path, directory: pathlib.Path, repeats: int | None, inputs: pathlib.Path | None = None
) -> Iterator[tuple[str, float]]:
    """Figures as they are found: times in seconds, most of them medians, and sizes in bytes."""
    with contextlib.ExitStack() as stack:
        apart = stack.enter_context(
            concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _share_device)
        )
        apart.submit(int)  # so that it starts meanwhile
        started, program = time.perf_counter(), serving.load_program(path)
        io = program.interface
        if inputs or saved.beside(path).exists() or program.compilation.workspace.get("calibrated"):
            clear = jax.tree.map(np.asarray, saved.arguments(path, program, inputs))
        else:
            clear = serving.sample(io, np.random.default_rng(0))
        app = create_app(program, directory, limits=Limits(rate=1e6), allow_insecure=True)
        url = stack.enter_context(in_a_thread(app))
        yield "loading and warming up", time.perf_counter() - started

        client, secret = Client(io.params), directory / "secret.fhe"
        save(client, secret, allow_secret=True)
        called = apart.submit(_over_http, url, secret, clear, repeats)
        figures, answer = called.result()
        yield from figures.items()

        arguments, results = jax.block_until_ready(list(map(client.encrypt, clear, io.inputs))), [None]
        with app.state.service.resident("program", "local", client.key_id) as keys:

            def call() -> None:
                results[0] = jax.block_until_ready(program(*arguments, keys=keys))

            times, cpu = _timed(call, repeats)
    yield "bare call", (bare := statistics.median(times))
    yield "CPU time of a bare call", cpu
    yield "added by HTTP and the server", figures[_ROUND_TRIP] - bare
    yield "end to end over the bare call", figures["end to end"] / bare
    # From the end, since a state comes first and stays on the server.
    pairs = zip(*(reversed(jax.tree.leaves(x)) for x in (answer, client.decrypt(results[0]))), strict=False)
    yield (
        "largest difference of their results",
        max((np.max(np.abs(a - b)) for a, b in pairs), default=np.nan),
    )


def line(name: str, value: float) -> str:
    """A figure of `compare`, to print."""
    if name.endswith("bytes"):
        return f"{name:48}{value:12,d}"
    return f"{name:48}" + (
        f"{value:12.3g}" if " over " in name or "difference" in name else f"{1e3 * value:12,.2f} ms"
    )


@contextlib.contextmanager
def in_a_thread(app: Any) -> Iterator[str]:
    """The address at which the server of `fhejax serve` runs this application."""
    with command.bound_socket("127.0.0.1", 0) as listener:
        server = command.listening(app, listener, Limits.queue)
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def _share_device() -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def _over_http(
    url: str, secret: pathlib.Path, clear: Sequence[Any], repeats: int | None
) -> tuple[dict[str, float], Any]:
    """The client's figures, and its first result."""
    started = time.perf_counter()
    with connect(url, secret=secret, allow_insecure=True, max_key_bytes=1 << 40) as remote:
        connecting, published = time.perf_counter() - started, remote._published
        state, send = published.terms.state, published.call
        function = remote if state is None else remote.session(clear[state])
        clear = [x for position, x in enumerate(clear) if position != state]
        trips: list[float] = []
        last: dict[str, Any] = {}

        def timed_send(client: Client, entries: list[Any], session: Any) -> Any:
            sent = time.perf_counter()
            last.update(entries=entries, session=session, answer=send(client, entries, session))
            trips.append(time.perf_counter() - sent)
            return last["answer"]

        def call() -> None:
            with contextlib.suppress(RangeError):  # the bare call's result raises it, after all the times
                last.setdefault("result", function(*clear))

        published.call = timed_send  # type: ignore[method-assign]
        (first,), _ = _timed(call, 1)
        before = serving.metrics(url)[_CPU]
        times, _ = _timed(call, repeats)
        del trips[0]
        if max(times) < _BRIEF:  # again, one after another as bare calls are, so that caches are as warm
            before, trips[:] = serving.metrics(url)[_CPU], []
            _timed(lambda: timed_send(remote.client, last["entries"], last["session"]), repeats)
        cpu = (serving.metrics(url)[_CPU] - before) / len(trips)
    return {
        "connecting, with the keys' upload": connecting,
        "first call, which loads the keys": first,
        "request bytes": len(dumps(last["entries"], compact=True)),
        "answer bytes": len(last["answer"].body),
        "end to end": statistics.median(times),
        _ROUND_TRIP: statistics.median(trips),
        "CPU time of the server": cpu,
    }, last.get("result")


def _timed(call: Callable[[], Any], repeats: int | None) -> tuple[list[float], float]:
    """Each call's time on the clock, and their mean on the processor."""
    least, most = (repeats, repeats) if repeats else _CALLS
    times: list[float] = []
    cpu = time.process_time()
    while len(times) < least or (len(times) < most and sum(times) < _SECONDS):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return times, (time.process_time() - cpu) / len(times)
