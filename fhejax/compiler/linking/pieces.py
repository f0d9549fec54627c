"""Compiling each operation on its own, as a piece. A piece depends on shapes alone, so programs share it."""

import concurrent.futures
import functools
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import jax

from fhejax._jax import JaxprEqn, eagerly, on_one_device, x64
from fhejax._progress import track
from fhejax.compiler.ir.evaluate import rebind
from fhejax.compiler.linking.cache import compile_cached
from fhejax.compiler.linking.groups import Group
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


Job = tuple[Any, Sequence[Any], str | None]  # an equation or a group, its operands' types, and its back end


def _name(job: Job, device: Any) -> Hashable:
    eqn, operands, backend = job
    params = tuple(sorted({**eqn.params, "backend": backend}.items()))
    what = eqn.structure() if isinstance(eqn, Group) else (eqn.primitive, params)
    return what, tuple([(x.shape, x.dtype) for x in operands]), device, registry.generation()


def _piece(job: Job, device: Any) -> jax.stages.Compiled:
    eqn, operands, backend = job

    def run(*values: Any) -> Any:
        if not isinstance(eqn, Group):
            return eqn.primitive.bind(*values, **{**eqn.params, "backend": backend})
        with registry.backend(None):
            return eqn(*values)

    run.__name__ = eqn.primitive.name
    return _pieces.get(_name(job, device), functools.partial(compile_for, run, operands, device))


def step(eqn: JaxprEqn, *operands: Any, backend: str | None, device: Any) -> Any:
    """One equation's result, computed now."""
    if isinstance(eqn.primitive, Operation):
        return _piece((eqn, operands, backend), device)(*operands)
    return rebind(eqn, *operands)


def compile_ahead(work: Iterable[Job], device: Any) -> dict[int, jax.stages.Compiled]:
    """Compile the operations and groups among these on every core. It gives each one's piece, by its id."""
    jobs = [job for job in work if isinstance(job[0], Group) or isinstance(job[0].primitive, Operation)]
    names = [_name(job, device) for job in jobs]
    distinct = dict(zip(names, jobs, strict=True))
    ordered = sorted(distinct, key=lambda name: -len(distinct[name][1]))  # those with many keys take longest
    compiled = {}
    with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        results = pool.map(lambda name: _piece(distinct[name], device), ordered)
        for name in track(ordered, "Compiling"):
            compiled[name] = next(results)
    return {id(job[0]): compiled[name] for job, name in zip(jobs, names, strict=True)}
