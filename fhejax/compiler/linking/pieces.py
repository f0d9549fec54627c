"""Running a program one operation at a time. A piece depends on shapes alone, so programs share it."""

import concurrent.futures
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import jax

from fhejax._jax import JaxprEqn, eagerly, on_one_device, x64
from fhejax._progress import track
from fhejax.compiler.ir.evaluate import rebind
from fhejax.compiler.linking.cache import compile_cached
from fhejax.ring import registry
from fhejax.ring.primitive import Operation

T = TypeVar("T")


class Once(Generic[T]):
    """A cache in which threads that miss one key at the same time compute it once."""

    def __init__(self) -> None:
        self._values: dict[Hashable, T] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        """The value for `key`."""
        if key not in self._values:
            with self._locks.setdefault(key, threading.Lock()):
                if key not in self._values:
                    self._values[key] = compute()
        return self._values[key]


_pieces: Once[jax.stages.Compiled] = Once()


@x64
def compile_for(function: Callable[..., Any], operands: Sequence[Any], device: Any) -> jax.stages.Compiled:
    """`function` compiled for operands of these types, on one device."""
    sharding = on_one_device(device)
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in operands]
    with eagerly(), jax.disable_jit(False), jax.default_device(device):
        return compile_cached(jax.jit(function).lower(*types), device)


def _name(eqn: JaxprEqn, operands: Sequence[Any], backend: str | None, device: Any) -> Hashable:
    params = tuple(sorted({**eqn.params, "backend": backend}.items()))
    return eqn.primitive, params, tuple([(x.shape, x.dtype) for x in operands]), device, registry.generation()


def _piece(eqn: JaxprEqn, operands: Sequence[Any], backend: str | None, device: Any) -> jax.stages.Compiled:
    def build() -> jax.stages.Compiled:
        def run(*values: Any) -> Any:
            return eqn.primitive.bind(*values, **{**eqn.params, "backend": backend})

        run.__name__ = eqn.primitive.name
        return compile_for(run, operands, device)

    return _pieces.get(_name(eqn, operands, backend, device), build)


def step(eqn: JaxprEqn, *operands: Any, backend: str | None, device: Any) -> Any:
    """One equation's result, computed now."""
    if isinstance(eqn.primitive, Operation):
        return _piece(eqn, operands, backend, device)(*operands)
    return rebind(eqn, *operands)


def compile_ahead(work: Iterable[tuple[JaxprEqn, Sequence[Any], str | None]], device: Any) -> None:
    """Compile the pieces for these (equation, operand types, back end) on every core."""
    jobs = {_name(*job, device): job for job in work if isinstance(job[0].primitive, Operation)}
    ordered = sorted(jobs.values(), key=lambda job: -len(job[1]))  # those with many keys take longest
    with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        for _ in track(
            pool.map(lambda job: _piece(job[0], job[1], job[2], device), ordered), "Compiling", len(ordered)
        ):
            pass
