"""The records of `sort` and `top_k`, which compute only the ranks that the program reads."""

import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from fhejax._jax import JaxprEqn
from fhejax.compiler.ir.op import Op, Text, register
from fhejax.compiler.ir.refusals import Refusal
from fhejax.compiler.ops.composites import Fits, Operand, Result, require_room
from fhejax.compiler.ops.rows import Rows
from fhejax.compiler.ops.sorted_positions import FEWER, gap_of, payload_of, positions_of, ranks_of
from fhejax.compiler.ops.sorted_values import values_of


def _read_ranks(fits: Fits, result: int, axis: int) -> np.ndarray:
    read = np.moveaxis(fits.read(result), axis, -1)
    return np.flatnonzero(read.reshape(-1, read.shape[-1]).any(0))


def _placed(fits: Fits, result: Result, ranks: np.ndarray, size: int, axis: int) -> Result:
    """With `size` entries along the axis again. Those that nothing reads repeat another."""
    x = result.x
    if len(ranks) < size:
        if result.confined:  # a mark on the whole would make the compiler lay it out
            x = fits.within(x, result.low - result.own, result.high + result.own)
            result = result._replace(confined=False)
        x = x[..., np.minimum(np.searchsorted(ranks, np.arange(size)), len(ranks) - 1)]
    low, high, own, inherited = (
        np.moveaxis(np.broadcast_to(part, x.shape), -1, axis) for part in result[1:5]
    )
    return Result(jnp.moveaxis(x, -1, axis), low, high, own, inherited, *result[5:])


def _sort(fits: Fits, eqn: JaxprEqn, key: Operand, *payloads: Operand) -> list[Result | None]:
    axis, n = eqn.params["dimension"], key.low.shape[eqn.params["dimension"]]
    if eqn.params["num_keys"] > 1 or not key.is_encrypted:
        raise Refusal(
            "it takes one key, which is encrypted. Join several into one number, or index by a clear argsort"
        )
    key = fits.bounded(key)
    rows, ranks, results = Rows.of(key, axis, False), None, list[Result | None]()
    for i, payload in enumerate((key, *payloads)):
        if not len(wanted := _read_ranks(fits, i, axis)):
            results.append(None)
            continue
        if i == 0:
            result = values_of(fits, key, rows, wanted)
        elif _is_iota(payload, axis):
            result = positions_of(fits, key, rows, wanted)
        else:
            require_room(rows.u.size * n, "ranking so many entries", FEWER)
            fits.describe("all pairs at once")
            ranks = ranks_of(fits, rows.u, gap_of(fits, key, rows)) if ranks is None else ranks
            result = payload_of(fits, fits.bounded(payload), ranks, wanted, axis)
        results.append(_placed(fits, result, wanted, n, axis))
    return results


def _is_iota(x: Operand, axis: int) -> bool:
    return isinstance(x.x, np.ndarray) and bool(
        np.all(np.moveaxis(x.x, axis, -1) == np.arange(x.x.shape[axis]))
    )


def _top(fits: Fits, eqn: JaxprEqn, x: Operand) -> list[Result | None]:
    axis, x = eqn.params["axis"], fits.bounded(x)
    rows, results = Rows.of(x, axis, True), list[Result | None]()
    for i, method in enumerate((values_of, positions_of)):
        wanted = _read_ranks(fits, i, axis)
        results.append(
            _placed(fits, method(fits, x, rows, wanted), wanted, eqn.params["k"], axis)
            if len(wanted)
            else None
        )
    return results


def _neighbours(ordered: np.ndarray, axis: int) -> np.ndarray:
    """The distances from each entry to the nearest others that are equal, lower and higher."""
    rows = np.moveaxis(ordered, axis, -1)
    found = np.full((3, *rows.shape), np.inf)
    for index in itertools.product(*map(range, rows.shape[:-1])):
        values, which, counts = np.unique(rows[index], return_inverse=True, return_counts=True)
        spaces = np.diff(values, prepend=-np.inf, append=np.inf)
        np.moveaxis(found, 0, -2)[index] = (
            np.where(counts[which] > 1, 0.0, np.inf),
            spaces[which],
            spaces[which + 1],
        )
    return np.moveaxis(found, -1, axis + 1)


def _sort_jumps(eqn: JaxprEqn, key: np.ndarray, *_: Any) -> np.ndarray:
    return _neighbours(np.sort(key, eqn.params["dimension"]), eqn.params["dimension"])


def _top_jumps(eqn: JaxprEqn, x: np.ndarray) -> np.ndarray:
    axis = eqn.params["axis"]
    return _neighbours(np.sort(-x, axis), axis).take(np.arange(eqn.params["k"]), axis + 1)


register(
    Op(
        "sort",
        Text(
            "sort",
            "lax.sort([{all}], {axis}, {stable}, {sort_keys})",
            lambda m, i: lax.sort(m),
            {"axis": "dimension", "stable": "is_stable", "sort_keys": "num_keys"},
        ),
        method=_sort,
        jumps=_sort_jumps,
    ),
    Op(
        "top_k",
        Text("top", "lax.top_k({0}, {count}, axis={axis})", lambda m, i: lax.top_k(m, 1), {"count": "k"}),
        method=_top,
        jumps=_top_jumps,
    ),
)
