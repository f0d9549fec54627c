"""A server in a process of its own, and many clients to load it."""

import concurrent.futures
import contextlib
import os
import pathlib
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import jax
import numpy as np

from fhejax._display import show_bytes
from fhejax.compiler.specs import Encrypted, Public
from fhejax.errors import Error
from fhejax.frontend.interface import Interface
from fhejax.frontend.jit import jit
from fhejax.frontend.program import Program
from fhejax.runtime import load
from fhejax.runtime.files import room_for
from fhejax.serving.entry import connect
from fhejax.serving.items import as_given
from fhejax.serving.protocol import Terms


class ServerProcess:
    """`fhejax serve` with these arguments, on a free port of the loopback. It is ready once it is made."""

    def __init__(self, *arguments: Any, port: int = 0, token: str | None = None, **options: Any) -> None:
        environment = {name: value for name, value in os.environ.items() if name != "FHEJAX_TOKEN"}
        environment |= {} if token is None else {"FHEJAX_TOKEN": token}
        command = [sys.executable, "-m", "fhejax", "serve", "--port", str(port), *map(str, arguments)]
        self.process = subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, text=True, **options
        )
        assert self.process.stdout is not None
        with self.process.stdout as output:
            self.url = output.readline().removeprefix("Ready at").strip()
        if not self.url:
            raise Error(f"the server ended with status {self.process.wait()}, before it was ready.")
        self.port, self._token = int(self.url.rpartition(":")[2]), token

    def metrics(self) -> dict[str, float]:
        """Its figures by name, each summed over its labels."""
        return metrics(self.url, self._token)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.process.terminate()
        self.process.wait()


def metrics(url: str, token: str | None = None) -> dict[str, float]:
    """A server's figures by name, each summed over its labels."""
    import httpx
    from prometheus_client.parser import text_string_to_metric_families

    headers = {"Authorization": f"Bearer {token}"} if token else {}
    text = httpx.get(f"{url}/metrics", headers=headers, trust_env=False, timeout=60).text
    figures: dict[str, float] = {}
    for x in (x for family in text_string_to_metric_families(text) for x in family.samples):
        figures[x.name] = figures.get(x.name, 0) + x.value
    return figures


def logistic_score() -> Program:
    """The small request: a linear score of 30 features."""
    weights = np.random.default_rng(0).uniform(-1, 1, 30)
    return jit(lambda x: weights @ x + 0.5).compile(Encrypted((30,), range=(-3, 3)))


def crowd_report(path: pathlib.Path, directory: pathlib.Path) -> Iterator[str]:
    """The lines of `crowd`, for 50 clients and room for 5. Errors are against `simulate`."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the clients share the server's GPU
    program = load_program(path)
    room = max(5 * program.interface.keys.nbytes, 1)
    with ServerProcess(path, "--keys", directory, "--allow-insecure", "--key-memory", room) as server:
        for found in crowd(server, program.simulate, 50, 2000):
            yield (
                f"{found['requests']:5d} requests: worst error {found['error']:.1e}, "
                f"{found['fhejax_key_loads_total']:.0f} loads of keys, "
                f"{show_bytes(int(found['fhejax_key_memory_bytes']))} of keys on the device, "
                f"{found['process_resident_memory_bytes'] / 2**20:.0f} MiB resident"
            )


def crowd(
    server: ServerProcess, reference: Callable[..., Any], clients: int, requests: int, threads: int = 8
) -> Iterator[dict[str, float]]:
    """Clients call in random order. After each quarter: the server's metrics, and the worst error so far."""
    with contextlib.ExitStack() as stack:
        remotes = [stack.enter_context(connect(server.url, allow_insecure=True)) for _ in range(clients)]
        pool, worst = stack.enter_context(concurrent.futures.ThreadPoolExecutor(threads)), 0.0

        def error(number: int) -> float:
            remote = remotes[(random := np.random.default_rng(number)).integers(clients)]
            clear = sample(remote.interface, random)
            gaps = jax.tree.map(lambda a, b: np.max(np.abs(a - b)), remote(*clear), reference(*clear))
            return float(np.max(jax.tree.leaves(gaps)))

        for numbers in np.array_split(np.arange(requests), 4):
            worst = np.max([worst, *pool.map(error, numbers)])
            yield server.metrics() | {"requests": numbers[-1] + 1, "error": worst}


def load_program(path: pathlib.Path) -> Program:
    """One of any size, and with any parameters."""
    room = room_for(path.stat().st_size)
    return load(path, expect=Program, max_bytes=room, allow_insecure=True)


def sample(interface: Interface, random: np.random.Generator) -> Sequence[Any]:
    """Arguments within their ranges."""

    def value(spec: Any) -> Any:
        low, high = spec.bounds() if spec.range else (-1, 1)
        drawn = random.uniform(low, high, spec.shape)
        if np.dtype(spec.dtype).kind in "biu" or np.all(getattr(spec, "resolution", None) == 1):
            drawn = np.clip(np.round(drawn), np.ceil(low), np.floor(high))
        return (
            np.asarray(drawn, spec.dtype) if isinstance(spec, Public) else as_given(np.asarray(drawn), spec)
        )

    terms = Terms(interface, None)
    return terms.arguments(list(map(value, terms.inputs)))
