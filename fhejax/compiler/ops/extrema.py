"""Reductions that are respelled with maxima, comparisons and products."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fhejax._jax import JaxprEqn
from fhejax.compiler.ir.op import Op, Text, register
from fhejax.compiler.ir.refusals import Refusal
from fhejax.compiler.layout.sparse import patterns
from fhejax.compiler.ops import ranges, spellings
from fhejax.compiler.ops.comparisons import on_booleans
from fhejax.compiler.ops.composites import Fits, Operand, Result
from fhejax.compiler.ops.sorted_positions import extreme_position
from fhejax.compiler.ops.sorted_values import extreme_value

_FEW, _MAX_PAIRS = 32, 1 << 18
_LARGE, _MANY = 4096, 256  # entries of an array, and rivals for one result


def _take(x: Any, indices: np.ndarray) -> Any:
    numbers = lax.GatherDimensionNumbers((), (0,), (0,))
    return lax.gather(x.ravel(), indices[..., None], numbers, (1,), mode="clip")


def _lined_up(x: Any, axes: Sequence[int]) -> Any:
    """x with these axes merged into a first one. The others stay apart, so that a layout can follow them."""
    rest = [axis for axis in range(x.ndim) if axis not in axes]
    count = math.prod(x.shape[axis] for axis in axes)
    return x.transpose(*axes, *rest).reshape(count, *(x.shape[axis] for axis in rest))


def _tournament(join: Callable[[Any, Any], Any], x: Any, repeats: bool = True) -> Any:
    """`join` along the first axis, by halves, down to one entry. If it `repeats`, an odd entry out plays twice."""
    while (count := len(x)) > 1:
        half = (count + repeats) // 2
        joined = join(x[:half], x[count - half :])
        x = joined if repeats or count % 2 == 0 else jnp.concatenate([joined, x[half : half + 1]])
    return x


def _windows(shape: tuple[int, ...], result: tuple[int, ...], params: Any) -> np.ndarray:
    """The entries of each window. Where it overlaps the padding, its last entry stands in for that."""
    ones = (1,) * len(shape)
    rows, columns = patterns.window_sum(
        shape, result, {"base_dilation": ones, "window_dilation": ones, **params}
    )
    counts = np.bincount(rows, minlength=math.prod(result))
    if not counts.all():
        raise Refusal("a window holds nothing but padding, so its result is infinite. Pad less")
    turns = np.minimum(np.arange(counts.max()), counts[:, None] - 1)
    return columns[np.lexsort((columns, rows))][(np.cumsum(counts) - counts)[:, None] + turns]


def contests(eqn: JaxprEqn) -> np.ndarray:
    """A row for each result with the entries that compete for it."""
    shape = eqn.invars[0].aval.shape
    if "window" in eqn.primitive.name:
        return _windows(shape, eqn.outvars[0].aval.shape, eqn.params)
    return patterns.grouped(shape, eqn.params["axes"])


def _tiles(eqn: JaxprEqn) -> bool:
    """Whether the windows lie side by side, with no padding and no holes."""
    p = eqn.params
    plain = all(d == 1 for d in (*p["base_dilation"], *p["window_dilation"])) and not np.any(p["padding"])
    return plain and tuple(p["window_dimensions"]) == tuple(p["window_strides"])


def _extremum(eqn: JaxprEqn, x: Any, *, groups: np.ndarray | None = None) -> Any:
    """`groups` takes the place of `contests(eqn)`."""
    shape, join = eqn.outvars[0].aval.shape, lax.max if eqn.primitive.name.endswith("max") else lax.min
    if groups is None and "axes" in eqn.params:
        rivals = _lined_up(x, eqn.params["axes"])
    elif groups is None and _tiles(eqn):
        sizes = list(zip(shape, eqn.params["window_dimensions"], strict=True))
        tiled = x[tuple(slice(count * size) for count, size in sizes)].reshape(sum(sizes, ()))
        rivals = _lined_up(tiled, range(1, tiled.ndim, 2))
    elif groups is None and x.size > _LARGE and set(eqn.params["base_dilation"]) == {1}:
        return functools.reduce(functools.partial(_along_axis, join, eqn), range(x.ndim), x)
    else:
        groups = contests(eqn) if groups is None else groups
        rivals = _take(x, groups.T.reshape(groups.shape[1], *shape))
    return _tournament(join, rivals).reshape(shape)


def _along_axis(join: Callable[[Any, Any], Any], eqn: JaxprEqn, x: Any, axis: int) -> Any:
    """One axis of overlapping windows, from slices, which layouts can follow. The nearest tap stands in for padding."""
    names = "window_dimensions", "window_strides", "window_dilation", "padding"
    taps, stride, dilation, (low, high) = (eqn.params[name][axis] for name in names)
    count, others = eqn.outvars[0].aval.shape[axis], tuple(k for k in range(x.ndim) if k != axis)
    read = np.arange(count) * stride + np.arange(taps)[:, None] * dilation - low
    inside = (read >= 0) & (read < x.shape[axis])
    nearest = np.clip(np.arange(taps)[:, None], inside.argmax(0), taps - 1 - inside[::-1].argmax(0))

    def tap(k: int) -> Any:
        first, last = np.flatnonzero(inside[k])[[0, -1]].tolist()
        part = lax.slice_in_dim(x, int(read[k, first]), int(read[k, last]) + 1, stride, axis)
        gaps = [(first, count - 1 - last, 0) if own == axis else (0, 0, 0) for own in range(x.ndim)]
        return lax.pad(part, 0.0, gaps) if np.any(gaps) else part

    if (taps, stride, low, high) == (1, 1, 0, 0):
        return x
    raw, rivals = {k: tap(k) for k in range(taps) if inside[k].any()}, []
    for k, own in raw.items():
        for other in sorted(set(nearest[k].tolist()) - {k}):
            own = own + raw[other] * np.expand_dims(nearest[k] == other, others).astype(float)
        rivals.append(own)
    while len(rivals) > 1:
        rivals = [*map(join, rivals[::2], rivals[1::2]), *rivals[len(rivals) // 2 * 2 :]]
    return rivals[0]


def _long_extremum(fits: Fits, eqn: JaxprEqn, x: Operand) -> list[Result] | None:
    """Maxima that are fitted one by one lose the bound on their noise over many rounds."""
    axes = eqn.params["axes"]
    if fits.is_inner or math.prod(x.low.shape[axis] for axis in axes) <= _MANY:
        return None
    lined = x._replace(**{name: _lined_up(getattr(x, name), axes) for name in ("x", "low", "high", "error")})
    result = extreme_value(fits, lined, eqn.primitive.name == "reduce_max")
    return None if result is None else [result]


def _extreme(primitive: str, text: Text, **fields: Any) -> Op:
    return Op(primitive, text, expansion=_extremum, contests=contests, **fields)


register(
    *(
        _extreme(
            f"reduce_{n}", spellings.reduction(f"reduce_{n}", n), range=ranges.monotone, method=_long_extremum
        )
        for n in ("max", "min")
    ),
    _extreme("reduce_window_max", spellings.window("max", -np.inf, lax.max)),
    _extreme("reduce_window_min", spellings.window("min", np.inf, lax.min)),
)


def _winners(x: Any, groups: np.ndarray) -> Any:
    """For each row of `groups`, 1 at its first largest entry and 0 at the others. All pairs are compared at once."""
    rows, count = groups.shape
    if count == 1:
        return jnp.ones(groups.shape)
    if rows * count * count > _MAX_PAIRS:
        raise Refusal(
            f"it compares every pair among {count} entries, {rows} times over, which is too many. "
            "Apply it after decrypting"
        )
    first, second = np.triu_indices(count, 1)
    beaten = (_take(x, groups[:, second]) > _take(x, groups[:, first])).astype(float)
    duels = np.zeros((count, count), np.int64)
    duels[first, second] = duels[second, first] = np.arange(len(first))
    others = ~np.eye(count, dtype=bool)
    later = np.tri(count, dtype=bool)[others].astype(float)  # whether the entry is the pair's second
    wins = _take(beaten, np.arange(rows)[:, None] * len(first) + duels[others]) * (2 * later - 1) + (
        1 - later
    )
    return _tournament(lax.mul, wins.reshape(rows * count, count - 1).T, False).reshape(rows, count)


def _position(eqn: JaxprEqn, x: Any) -> Any:
    groups = patterns.grouped(x.shape, eqn.params["axes"])
    winners = _winners(x if eqn.primitive.name == "argmax" else -x, groups)
    return (winners * np.arange(groups.shape[1], dtype=float)).sum(1).reshape(eqn.outvars[0].aval.shape)


def _long_position(fits: Fits, eqn: JaxprEqn, x: Operand) -> list[Result] | None:
    """Among a few entries, the product of each one's duels is precise enough, and takes fewer levels than a count."""
    count = x.low.shape[eqn.params["axes"][0]]
    if count == 1 or (count <= _FEW and x.low.size * count <= _MAX_PAIRS):
        return None
    return [extreme_position(fits, eqn, x)]


def _unpool(eqn: JaxprEqn, source: Any, x: Any) -> Any:
    """The gradient of max pooling."""
    groups = _windows(x.shape, source.shape, eqn.params)
    winners = _winners(x if eqn.params["select_prim"] is lax.ge_p else -x, groups)
    numbers = lax.ScatterDimensionNumbers((), (0,), (0,))
    shares = winners * source.reshape(-1, 1)
    return lax.scatter_add(jnp.zeros(x.size), groups[..., None], shares, numbers).reshape(x.shape)


def _leads(x: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """How far the first largest entry in each row of `groups` is ahead of each other one."""
    rivals = x.ravel()[groups]
    winners = np.take_along_axis(groups, rivals.argmax(1)[:, None], 1)
    return np.where(groups == winners, np.inf, x.ravel()[winners] - rivals)


def _position_jumps(eqn: JaxprEqn, x: np.ndarray) -> np.ndarray:
    leads = _leads(x if eqn.primitive.name == "argmax" else -x, patterns.grouped(x.shape, eqn.params["axes"]))
    return leads.T.reshape(-1, *eqn.outvars[0].aval.shape)


def _unpool_jumps(eqn: JaxprEqn, source: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The least lead over each entry, and whether it ties."""
    groups = _windows(x.shape, source.shape, eqn.params)
    leads = _leads(x if eqn.params["select_prim"] is lax.ge_p else -x, groups)
    least = np.full((2, x.size), np.inf)
    np.minimum.at(least[0], groups, leads)
    np.minimum.at(least[1], groups, np.where(leads > 0, leads, np.inf))
    return least.reshape(2, *x.shape)


def _all(eqn: JaxprEqn, x: Any) -> Any:
    return _tournament(lax.mul, _lined_up(x, eqn.params["axes"]), False).reshape(eqn.outvars[0].aval.shape)


def _position_text(name: str) -> Text:
    python, fields = f"lax.{name}({{0}}, *{{axes}}, {{dtype}})", {"dtype": "index_dtype"}
    return Text(name, python, lambda m, i: getattr(lax, name)(m, 0, np.int32), fields)


_UNPOOL = Text(
    "unpool",
    "lax.select_and_scatter_add_p.bind({all}, select_prim=getattr(lax, {keeps} + '_p'), window_dimensions={window}, "
    "window_strides={strides}, padding={padding})",
    lambda m, i: jax.grad(lambda m: lax.reduce_window(m, -np.inf, lax.max, (1, 2), (1, 1), "VALID").sum())(m),
    {"keeps": "select_prim", "window": "window_dimensions", "strides": "window_strides"},
)

register(
    *(
        Op(n, _position_text(n), expansion=_position, method=_long_position, jumps=_position_jumps)
        for n in ("argmax", "argmin")
    ),
    Op("select_and_scatter_add", _UNPOOL, expansion=_unpool, jumps=_unpool_jumps),
    Op("reduce_and", spellings.reduction("reduce_and", "all"), expansion=on_booleans(_all)),
    Op(
        "reduce_or",
        spellings.reduction("reduce_or", "any"),
        expansion=on_booleans(lambda eqn, x: 1 - _all(eqn, 1 - x)),
    ),
)
