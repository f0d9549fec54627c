"""The collectives of the ckks dialect, over one axis of the enclosing `jax.shard_map`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from fhejax._jax import manual_axes
from fhejax.errors import InputError
from fhejax.ring import Basis
from fhejax.ring.modular import add_mod, mul_constant
from fhejax.ring.primitive import Operation, ShapeRule, expect, residues

# Set while `fhe.sharded` traces its own shard_map, whose axes are not the user's to sum over.
on_borrowed_axes: Any = jax.make_user_context(False)


class Collective(Operation):
    """An operation whose result is the same on every device along the mesh axis `over`."""

    def bind(self, *operands: Any, **params: Any) -> Any:
        if on_borrowed_axes.value:
            raise InputError(
                f"this program holds a collective over {params['over']!r}, so it runs inside a jax.shard_map with "
                "that axis. Call it there, and not on a whole sharded batch or directly under fhe.sharded."
            )
        return super().bind(*operands, **params)

    def varying(self, operands: frozenset[str], **params: Any) -> frozenset[str]:
        return operands - {params["over"]}


def _collective(name: str, rule: ShapeRule) -> Callable[[Callable[..., Any]], Collective]:
    return functools.partial(Collective, name, (3,), rule)


def axis_size(over: str) -> int:
    """How many devices lie along the axis."""
    sizes = manual_axes()
    if over not in sizes:
        raise InputError(
            f"a collective over {over!r} runs inside a jax.shard_map with that mesh axis, and the axes here are "
            f"{list(sizes)}. Call it, or the program that holds it, there."
        )
    return sizes[over]


def _same(x: ShapedArray, *, basis: Basis, **_: Any) -> ShapedArray:
    expect(x, (x.shape[0], len(basis), basis.n))
    return x


@_collective("ckks_psum", _same)
def psum(x: Array, *, basis: Basis, over: str) -> Array:
    """The sum of every device's x. Sums that could pass 64 bits travel as two halves."""
    primes = basis.primes
    if axis_size(over) * max(primes) <= 1 << 64:
        return mul_constant(lax.psum(x, over), 1, primes)
    high, low = lax.psum((x >> np.uint64(32), x & np.uint64(2**32 - 1)), over)
    return add_mod(mul_constant(high, 1 << 32, primes), mul_constant(low, 1, primes), primes)


def _gather_rule(x: ShapedArray, *, basis: Basis, over: str, count: int) -> ShapedArray:
    return residues(count, *_same(x, basis=basis).shape)


@_collective("ckks_all_gather", _gather_rule)
def all_gather(x: Array, *, basis: Basis, over: str, count: int) -> Array:
    """Every device's x, as `[count, components, limbs, N]`."""
    if axis_size(over) != count:
        raise InputError(
            f"this all_gather was compiled for {count} devices, and the axis {over!r} has {axis_size(over)}. "
            "Compile it again with that size."
        )
    return lax.all_gather(x, over, axis=x.ndim - 3)


@_collective("ckks_pbroadcast", _same)
def pbroadcast(x: Array, *, basis: Basis, over: str, index: int) -> Array:
    """The x of the device at `index`. It is a sum with zeros, since `lax.pbroadcast` runs on GPUs only."""
    if index >= axis_size(over):
        raise InputError(f"the axis {over!r} has {axis_size(over)} devices, so there is no source {index}.")
    return lax.psum(jnp.where(lax.axis_index(over) == index, x, np.uint64(0)), over)
