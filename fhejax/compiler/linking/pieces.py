"""Compiling each operation on its own, as a piece. A piece depends on shapes alone, so programs share it."""

import collections
import concurrent.futures
import functools
import itertools
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

from fhejax._jax import JaxprEqn, Var, eagerly, on_one_device, x64
from fhejax._progress import track
from fhejax.caching.disk import compile_cached
from fhejax.compiler.ir import loops
from fhejax.compiler.ir.evaluate import rebind
from fhejax.compiler.ir.primitives import SOURCES, arrange_p
from fhejax.compiler.linking.exchanges import Exchange
from fhejax.compiler.linking.groups import Group
from fhejax.compiler.linking.memory import stack_chunk
from fhejax.compiler.linking.routes import composed, is_routed
from fhejax.compiler.linking.structure import is_built_in, structure
from fhejax.ring import modular, registry
from fhejax.ring.chunks import in_chunks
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
def compile_for(
    function: Callable[..., Any], operands: Sequence[Any], device: Any, computes: str | None = None
) -> jax.stages.Compiled:
    """`function` compiled for operands of these types, on one device. `computes` is its `structure`, if it has one."""
    sharding = on_one_device(device)
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in operands]
    identity = computes and repr((computes, [(x.shape, x.dtype) for x in types]))
    with eagerly(), jax.disable_jit(False), jax.default_device(device):
        return compile_cached(lambda: jax.jit(function).lower(*types), device, identity)


def bind(eqn: Any, *values: Any, backend: str | None) -> Any:
    """The equation on these values, with this back end if it is an operation."""
    if isinstance(eqn, Group | Exchange):
        return eqn(*values)
    if is_routed(values):
        with registry.backend(backend):
            return composed(eqn, *values)
    if isinstance(eqn.primitive, Operation):
        return rebind(eqn, *values, backend=backend)
    if eqn.primitive.name == "mulhi" and values[0].dtype == np.uint64:  # from the pass "to_ring"
        return modular.mulhi(*values)
    return rebind(eqn, *values)


def is_piece(eqn: Any) -> bool:
    """Whether it is compiled here. JAX dispatches the rest itself: calls, effects, random keys, users' primitives."""
    if isinstance(eqn, Group) or isinstance(eqn.primitive, Operation):
        return True
    if eqn.primitive in (*SOURCES, *loops.MARKERS) or eqn.effects or not is_built_in(eqn.primitive):
        return False
    dtypes = [getattr(atom.aval, "dtype", None) for atom in (*eqn.invars, *eqn.outvars)]
    plain = all(isinstance(dtype, np.dtype) and dtype.kind in "biufc" for dtype in dtypes)
    return plain and not any(jaxprs_in_params(eqn.params))


Job = tuple[Any, Sequence[Any], str | None]  # an equation or a group, its operands' types, and its back end


def name_of(eqn: Any, backend: str | None) -> Hashable:
    """Equal for equations that compute the same on operands of the same types."""
    params = tuple(sorted({**eqn.params, "backend": backend}.items()))
    what = eqn.structure() if isinstance(eqn, Group | Exchange) else (eqn.primitive, params)
    return what, registry.generation()


def name_on(job: Job, device: Any) -> Hashable:
    """Equal for jobs that are one piece."""
    eqn, operands, backend = job
    return name_of(eqn, backend), tuple([(x.shape, x.dtype) for x in operands]), device


def function_of(eqn: Any, backend: str | None, platform: str) -> Callable[..., Any]:
    """The equation as a function to compile. A key switch on a large stack takes it in chunks."""
    chosen = {"backend": backend}

    def run(*values: Any) -> Any:
        with registry.backend(None):
            whole = functools.partial(bind, eqn, backend=backend)
            if "gadget" not in eqn.params or is_routed(values):
                return whole(*values)
            if eqn.primitive.scratch(platform, values, **eqn.params | chosen):
                return whole(*values)
            ranks = eqn.primitive.batch_ranks(values)  # of a key switch that does not bound its own scratch
            mapped = [rank == max(ranks) > 0 and len(x) > 1 for x, rank in zip(values, ranks, strict=True)]
            return in_chunks(whole, values, mapped, stack_chunk(eqn))

    run.__name__ = eqn.primitive.name
    return run


def _compile(job: Job, device: Any) -> jax.stages.Compiled:
    eqn, operands, backend = job
    platform = registry.platform_name(device.platform)
    run = function_of(eqn, backend, platform)
    if isinstance(eqn, Group):
        members, inputs = eqn.eqns, eqn.invars
    else:  # each operand, even a literal, is an argument of its own
        inputs = [Var(atom.aval) for atom in eqn.invars]
        members = (eqn.replace(invars=inputs, params=eqn.params | {"backend": backend}),)
    computes = structure(members, inputs, eqn.outvars, lambda e: e.params["backend"], platform, run.__name__)
    return compile_for(run, operands, device, computes)


def _piece(job: Job, device: Any) -> jax.stages.Compiled:
    return _pieces.get(name_on(job, device), functools.partial(_compile, job, device))


def step(eqn: JaxprEqn, *operands: Any, backend: str | None, device: Any) -> Any:
    """One equation's result, computed now."""
    if is_routed(operands):
        return bind(eqn, *operands, backend=backend)
    if is_piece(eqn) and not (eqn.primitive is arrange_p and isinstance(operands[0], np.ndarray)):
        return _piece((eqn, operands, backend), device)(*operands)
    return rebind(eqn, *operands)


def compile_ahead(work: Iterable[Job], device: Any) -> dict[int, jax.stages.Compiled]:
    """Compile the pieces among these on every core. It gives each one's executable, by its id."""
    jobs = [job for job in work if is_piece(job[0])]
    names = [name_on(job, device) for job in jobs]
    distinct = dict(zip(names, jobs, strict=True))
    ordered = sorted(distinct, key=lambda name: -len(distinct[name][1]))  # those with many keys take longest
    compiled, workers = {}, min(os.cpu_count() or 1, 16)
    with concurrent.futures.ThreadPoolExecutor(workers) as pool:
        futures = (pool.submit(_piece, distinct[name], device) for name in ordered)
        queued = collections.deque(
            itertools.islice(futures, 4 * workers)
        )  # an exit waits for all that are queued
        for name in track(ordered, "Compiling"):
            compiled[name] = queued.popleft().result()
            queued.extend(itertools.islice(futures, 1))
    return {id(job[0]): compiled[name] for job, name in zip(jobs, names, strict=True)}
