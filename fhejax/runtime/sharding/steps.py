"""A long program on a mesh, one operation at a time: its few kinds of step compile far sooner than the whole."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from fhejax._jax import partitioned


def in_rounds(
    item: Callable[..., list[Any]],
    operands: Sequence[Any],
    mapped: Sequence[bool],
    groups: int,
    sharding: NamedSharding,
) -> list[Any]:
    """`item` over a batch that lies in `groups` equal parts. In each round, every part gives its next item."""
    with partitioned(True):
        if not any(mapped):
            return item(*operands)
        together = jax.vmap(item, [0 if m else None for m in mapped])
        rounds = len(operands[list(mapped).index(True)]) // groups
        results = [
            together(*(_nth(x, i, groups) if m else x for x, m in zip(operands, mapped, strict=True)))
            for i in range(rounds)
        ]
    return [jax.device_put(_joined(parts), sharding) for parts in zip(*results, strict=True)]


@jax.jit(static_argnums=2)
def _nth(x: Any, index: int, groups: int) -> Any:
    return jax.lax.dynamic_index_in_dim(x.reshape(groups, -1, *x.shape[1:]), index, 1, keepdims=False)


@jax.jit
def _joined(parts: Sequence[Any]) -> Any:
    return jnp.stack(parts, axis=1).reshape(-1, *parts[0].shape[1:])
