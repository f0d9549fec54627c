"""Putting operands on a mesh. Keys and weights go there once, and leave when their arrays are dropped."""

import functools
import weakref
import zlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from fhejax.errors import MismatchError
from fhejax.runtime.sharding.ways import Deal

T = TypeVar("T")

_remembered: dict[Hashable, tuple[Any, list[weakref.ref[Any]]]] = {}


def _while_alive(arrays: Sequence[Any], what: Hashable, compute: Callable[[], T]) -> T:
    """`compute()`, kept for as long as all of the arrays live. NumPy's may change, so they keep nothing."""
    if not all(isinstance(x, jax.Array) for x in arrays):
        return compute()
    key = (what, *map(id, arrays))
    if (found := _remembered.get(key)) is None:
        forget = functools.partial(_remembered.pop, key)  # the dead reference arrives as the default
        found = _remembered[key] = compute(), [weakref.ref(x, forget) for x in arrays]
    return found[0]


def _is_global(x: Any) -> bool:
    return isinstance(x, jax.Array) and not x.is_fully_addressable


def place(x: Any, sharding: NamedSharding) -> jax.Array:
    """x with this sharding. If the mesh spans processes and x does not, each takes its part of its own copy."""
    if sharding.is_fully_addressable or _is_global(x):
        return jax.device_put(x, sharding)
    return jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__)


def held(arrays: Sequence[Any], deal: Deal | None, mesh: Mesh, axis: str | None) -> jax.Array:
    """A copy of one array on every device, or with `deal` their shares, stacked along the mesh's `axis`."""
    everywhere = NamedSharding(mesh, jax.P())
    if deal is None:
        (x,) = arrays
        if getattr(x, "sharding", None) == everywhere:  # remembering it would keep it alive
            return x
        return _while_alive(arrays, mesh, lambda: place(x, everywhere))

    def dealt() -> jax.Array:
        hosted = [np.asarray(place(x, everywhere) if _is_global(x) else x) for x in arrays]
        shape = (mesh.shape[axis], *jax.eval_shape(functools.partial(deal, 0), *hosted).shape)

        def share(index: Any) -> np.ndarray:
            return deal(index[0].start or 0, *hosted)[None]

        return jax.make_array_from_callback(shape, NamedSharding(mesh, jax.P(axis)), share)

    return _while_alive(arrays, (mesh, axis, deal), dealt)


def require_agreement(operands: Sequence[Any], lasting: Sequence[bool], mesh: Mesh) -> None:
    """Refuse operands that each process holds a copy of, unless the copies agree."""
    if not mesh.is_multi_process:
        return
    local = [(x, kept) for x, kept in zip(operands, lasting, strict=True) if not _is_global(x)]
    if not local:
        return
    sums = [
        _while_alive([x], "sum", functools.partial(_checksum, x)) if kept else _checksum(x)
        for x, kept in local
    ]
    own = np.array([zlib.crc32(np.array(sums, np.uint32).tobytes())], np.uint32)
    each = jax.make_array_from_callback(
        (mesh.size,), NamedSharding(mesh, jax.P(mesh.axis_names)), lambda _: own
    )
    if np.ptp(np.asarray(jax.device_put(each, NamedSharding(mesh, jax.P())))):
        raise MismatchError(
            "the processes passed different keys, weights or inputs to one sharded call.\n"
            "  Load them from the same files in every process. For a batch of which each process has its own items, "
            "use jax.make_array_from_process_local_data."
        )


def _checksum(x: Any) -> int:
    """Of residues it reads the start of each row: other keys, noise or weights change them all."""
    sample = x[..., :8] if x.dtype == np.uint64 and x.ndim > 1 else x
    return zlib.crc32(np.asarray(sample).tobytes())
