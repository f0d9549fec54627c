"""Running a large batch a few items at a time, so that its working memory stays within that of its data."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fhejax.compiler.linking.link import Link
from fhejax.compiler.linking.memory import Scratch, size_of, working_bytes

_LEAST_BUDGET = 64 << 20  # to save less than this, chunks are not worth their time
_MOST_UNROLLED = 4  # chunks in one graph. More run as a loop, with a launch from the host for each


def chunk_size(link: Link, operands: Sequence[Any], mapped: Sequence[bool], scratch: Scratch) -> int:
    """The most items whose working memory is no more than the operands and results of the whole call."""
    batched = [x for x, m in zip(operands, mapped, strict=True) if m]
    items, results = batched[0].shape[0], size_of(atom.aval for atom in link.compilation.jaxpr.outvars)
    budget = max(size_of(operands) + items * results, _LEAST_BUDGET)
    working = working_bytes(link, scratch)
    if items * working <= budget:
        return items
    limit = max(budget // (working + size_of(batched) // items + results), 1)  # a chunk is copied in and out
    return next((size for size in range(limit, 3 * limit // 4, -1) if items % size == 0), limit)


def in_chunks(
    item: Callable[..., list[Any]], operands: Sequence[Any], mapped: Sequence[bool], limit: int
) -> list[Any]:
    """`item` over the leading axis of the mapped operands, at most `limit` items at a time."""
    batched = jax.vmap(item, [0 if m else None for m in mapped])
    size = operands[list(mapped).index(True)].shape[0]
    if size <= limit:
        return batched(*operands)
    turns = -(-size // limit)
    chunk = -(-size // turns)

    def part(start: Any) -> list[Any]:
        return batched(
            *(
                lax.dynamic_slice_in_dim(x, start, chunk) if m else x
                for x, m in zip(operands, mapped, strict=True)
            )
        )

    def turn(i: Any, results: list[Any]) -> list[Any]:
        start = jnp.minimum(i * chunk, size - chunk)  # the last one overlaps, and needs no padding
        return [
            lax.dynamic_update_slice_in_dim(all_, y, start, 0)
            for all_, y in zip(results, part(start), strict=True)
        ]

    empty = [lax.empty((size, *y.shape[1:]), y.dtype) for y in jax.eval_shape(part, 0)]
    return lax.fori_loop(0, turns, turn, empty, unroll=turns <= _MOST_UNROLLED and limit > 1)
