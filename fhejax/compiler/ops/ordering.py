"""Sorting, and the largest entries: their values, and their positions.

Values have no gap: they are within the tolerance however close the entries lie. Positions have one, and are exact
outside it and at ties. Each method works along the last axis, on entries that are scaled to [0, 1].
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from fhejax._jax import JaxprEqn
from fhejax.compiler.ir.op import Op, Text, register
from fhejax.compiler.ir.refusals import Refusal
from fhejax.compiler.ops.composites import MOST_ENTRIES, Fits, Operand, Result, require_room
from fhejax.compiler.specs import ceil_power_of_two

_GAP = 2.0**-8  # of a row's range
_MOST_RIVALS, _BLOCK = 512, 256  # the largest of more entries than the first is found in blocks
_ONE_BOOTSTRAP, _FEWEST_COUNTED = 1 << 16, 16  # real entries; and those for which a count beats more rounds
_FEWEST_THRESHOLDS = 32
_FLAT = 2.0**-6  # of the width of a step: the error of a sum of steps, at which their slopes no longer count
_LONG = 2048  # entries: a longer row is cut in two, if that spares padding
_STAGE = 4096  # entries that counting has to save, since all pairs are exact for values that lie apart
_FAR = 32  # times the width of the entries that can win
_FEWER = "Ask for the values, or for only the first few positions, or apply it after decrypting"


class _Rows(NamedTuple):
    """`low + width * u`, with the axis to be ordered last. The width is negative where that turns the order round."""

    u: Any
    low: np.ndarray
    width: np.ndarray
    error: np.ndarray

    @classmethod
    def of(cls, x: Operand, axis: int, descending: bool) -> "_Rows":
        low, high, error = (np.moveaxis(part, axis, -1) for part in (x.low, x.high, x.error))
        low, high = low.min(-1, keepdims=True), high.max(-1, keepdims=True)
        if 2 * np.min(high - low) >= high.max() - low.min():  # one factor then serves all rows
            low, high = low.min(keepdims=True), high.max(keepdims=True)
        width = np.maximum(high - low, min(np.max(high - low), 2.0**-10) or 1.0)
        low, width = (low + width, -width) if descending else (low, width)
        return cls(
            (jnp.moveaxis(x.x, axis, -1) - low) * (1 / width), low, width, error.max(-1, keepdims=True)
        )

    def result(self, x: Operand, y: Any, own: Any) -> Result:
        """For entries of the rows."""
        ends = self.low, self.low + self.width
        return Result(y, np.minimum(*ends), np.maximum(*ends), own, self.error, x.is_whole)


def _differences(u: Any) -> Any:
    """Each entry less each other. Summing a diagonal turns a column into a row with far fewer keys than a transpose."""
    column = u[..., :, None]
    return column - (column * np.eye(u.shape[-1])).sum(-2)[..., None, :]


def _by_pairs(fits: Fits, u: Any, ranks: np.ndarray, blur: float, tolerance: float) -> Any:
    """The mean of the entries that could have each rank if all were moved by `blur`. The true one is among them."""
    n = u.shape[-1]
    above = fits.step(_differences(u) - blur / 2, 1 + blur / 2, blur / 4, 1 / (8 * n))
    counts = (
        n - above.sum(-2),
        above.sum(-1),
    )  # of the entries that may lie at or below each, and that surely lie below
    reached, passed = (
        fits.step(count[..., None, :] - (ranks[:, None] + 0.5), n, 0.25, tolerance / (8 * n))
        for count in counts
    )
    weights = fits.within(reached - passed, -tolerance / n, 1 + tolerance / n)
    total = (weights * (u[..., None, :] - 0.5)).sum(-1)
    return fits.mean(total, weights.sum(-1), 0.75, 1.25 * n, tolerance / 2) + 0.5


def _by_counting(
    fits: Fits, u: Any, ranks: np.ndarray, thresholds: np.ndarray, spacing: float, tolerance: float
) -> Any:
    """How many of the thresholds lie below the entry of each rank, from the count of the entries above each.

    That is only in doubt for a threshold within a quarter of their `spacing` of that entry. A second round on finer
    thresholds would fail: each copy of a doubtful result in the slots has noise of its own.
    """
    n, count = u.shape[-1], thresholds.shape[-1]
    each = (
        min(1 / 32, spacing / 4 if n <= _BLOCK else 1) / n
    )  # few are the winners of a tournament, with its noise
    steps = (
        fits.step(part[..., None, :] - thresholds[..., None], 1 + spacing, spacing / 4, each)
        for part in _in_powers_of_two(u)
    )
    # A product lets the layout gather the counts, from a stack into one ciphertext.
    above: Any = sum(step.sum(-1) @ np.eye(count) for step in steps)
    return fits.step(above[..., None, :] - (n - 0.5 - ranks[:, None]), n, 0.25, tolerance / count).sum(-1)


def _in_powers_of_two(u: Any) -> list[Any]:
    """One or two parts, padded with zeros. Each then fills its ciphertexts, wherever the rest of the program has u."""
    n = u.shape[-1]
    half = ceil_power_of_two(n) // 2
    parts = [u[..., :half], u[..., half:]] if n > _LONG and 2 * n <= 3 * half else [u]
    return [_padded(part, ceil_power_of_two(part.shape[-1]), 0.0) for part in parts]


def _rounded_up(count: int) -> int:
    unit = min(ceil_power_of_two(count), _FEWEST_THRESHOLDS)
    return -(-count // unit) * unit


def _on_grid(fits: Fits, x: Operand, rows: _Rows, ranks: np.ndarray, count: int) -> Any:
    """With a threshold midway between each two points of the grid, no count is in doubt."""
    step, spacing = x.step * np.sign(rows.width), x.step / np.abs(rows.width)
    first = x.offset + step * np.ceil((rows.low - x.offset) / step - 0.125)
    thresholds = (first - rows.low) / rows.width + (np.arange(count) + 0.5) * spacing
    least = float(spacing.min())
    passed = _by_counting(fits, rows.u, ranks, np.minimum(thresholds, 1 + least / 2), least, fits.share)
    return passed * step + first


class _Thresholds(NamedTuple):
    """How many a count needs for a `tolerance`. It `is_exact` if they are the points of the entries' grid."""

    tolerance: float
    number: int
    is_exact: bool

    @classmethod
    def of(cls, fits: Fits, x: Operand, rows: _Rows, room: int, weight: float = 1) -> "_Thresholds":
        """With no more points than `room`. The count takes one over `weight` of its usual part of `atol`."""
        widest = float(np.abs(rows.width).max())
        # Whole numbers are fine enough to be rounded.
        tolerance = fits.share * min(1.0, 256 / widest) if x.is_whole else fits.costly_share(weight * widest)
        count = _rounded_up(math.ceil(0.8 / tolerance))
        points = _rounded_up(math.floor(widest / x.step + 0.25)) if _are_apart(x, rows) else room + 1
        return cls(tolerance, points, True) if points <= min(count, room) else cls(tolerance, count, False)


def _are_apart(x: Operand, rows: _Rows) -> bool:
    """Whether entries that are not equal lie a step of their grid apart."""
    return bool(8 * rows.error.max() < x.step <= np.abs(rows.width).max())


def _counted(
    fits: Fits, x: Operand, rows: _Rows, ranks: np.ndarray, count: int, is_exact: bool
) -> tuple[Any, Any]:
    """The entries of these ranks, and their error."""
    if is_exact:
        fits.describe(f"counting against the {count} points of its grid")
        return _on_grid(fits, x, rows, ranks, count), fits.share * x.step
    fits.describe(f"counting against {count} thresholds")
    passed = _by_counting(fits, rows.u, ranks, (np.arange(count) + 0.5) / count, 1 / count, 2.0**-8)
    return passed * (rows.width / count) + rows.low, 0.8 / count * np.abs(rows.width)


def _values(fits: Fits, x: Operand, rows: _Rows, ranks: np.ndarray) -> Result:
    """The entries of these ranks, by whichever method takes fewer slots. There may be no room for the tolerance."""
    u, widths = rows.u, np.abs(rows.width)
    n, k, room, widest = u.shape[-1], len(ranks), MOST_ENTRIES // u.size, float(widths.max())
    tolerance, count, is_exact = _Thresholds.of(fits, x, rows, room)
    own: Any
    if n > room or (count <= room and count * (n + k) + _STAGE < n * (n + 2 * k)):
        if not is_exact:
            require_room(u.size * _FEWEST_THRESHOLDS, "sorting so many entries", "Apply it after decrypting")
            count = min(count, room - room % _FEWEST_THRESHOLDS)
        y, own = _counted(fits, x, rows, ranks, count, is_exact)
    else:
        fits.describe("all pairs at once")
        blur, own, spared = tolerance, tolerance, 4
        if _are_apart(x, rows) and x.step / widest >= tolerance:
            blur, own, spared = x.step / widest, fits.share / widest if x.is_whole else tolerance, 1
        y, own = _by_pairs(fits, u, ranks, blur, own / spared) * rows.width + rows.low, own * widths
    return rows.result(x, y, own)


def extreme_value(fits: Fits, x: Operand, is_max: bool) -> Result | None:
    """`max` or `min` along the first axis: a tournament, and a count in place of its last rounds if that has room.

    None if an entry has no finite range.
    """
    if not np.isfinite((x := _without_far_losers(x, 0, 1.0 if is_max else -1.0))[1:3]).all():
        return None
    rows = _Rows.of(x := fits.bounded(x), 0, is_max)
    u, widths = _padded(rows.u, ceil_power_of_two(rows.u.shape[-1]), 1.0), np.abs(rows.width)
    room = _ONE_BOOTSTRAP * u.shape[-1] // u.size
    _, count, is_exact = _Thresholds.of(fits, x, rows, room // _FEWEST_COUNTED, 2)
    left = min(room // ceil_power_of_two(count), u.shape[-1])
    left = 1 << left.bit_length() - 1 if left >= _FEWEST_COUNTED else 1
    rounds = (u.shape[-1] // left).bit_length() - 1
    each = x.step / widths.max() / (8 * max(rounds, 1)) if is_exact else fits.share / 2
    each = each / max(widths.max() * rounds, 1) if x.is_whole and not is_exact else each
    moved = rounds * each
    u = _knockout(fits, u, left, 0.5 + moved, lambda x, width: fits.size(x, 2.0, 2 * each * width))
    y, own = u * rows.width + rows.low, 0.0
    if left > 1:
        wider = _Rows(
            (u + moved) / (1 + 2 * moved),
            rows.low - moved * rows.width,
            rows.width * (1 + 2 * moved),
            rows.error,
        )
        y, own = _counted(
            fits, x, rows._replace(u=u) if is_exact else wider, np.zeros(1, int), count, is_exact
        )
    fits.describe(
        f"a tournament of {rounds} rounds" + f", and counting against {count} thresholds" * (left > 1)
    )
    result = rows.result(x, y, own + moved * widths * (not is_exact))
    low, high, error, inherited = (np.broadcast_to(part, y.shape)[..., 0] for part in result[1:5])
    return Result(y[..., 0], low, high, error, inherited, x.is_whole)


def _knockout(fits: Fits, u: Any, left: int, reach: float, size: Callable[[Any, float], Any]) -> Any:
    """The least of each class of entries modulo `left`. All of them stay within `reach` of 1/2.

    `size(x, width)` is |x| for a range of that width. Values fill (-1, 1), where a bootstrap is most precise, and are
    joined about their middle, so that a bound on the noise counts each side once.
    """
    v = (u - 0.5) * (1 / reach)
    while (half := v.shape[-1] // 2) >= left:
        first, second = v[..., :half], v[..., half:]
        v = fits.within((first + second - size(first - second, 1 / reach)) * 0.5, -1.0, 1.0)
    return v * reach + 0.5


def _gap(fits: Fits, x: Operand, rows: _Rows, watch: bool = True) -> float:
    widths = np.abs(rows.width)
    return fits.gap(x, float(widths.max()), _GAP, 2 * float(np.max(rows.error / widths)), watch)


def _ranks(fits: Fits, u: Any, gap: float, flat: bool = False) -> Any:
    """How many entries come before each, to 1/8. Of two equal ones the earlier comes first."""
    n = u.shape[-1]
    offsets = np.where(np.tri(n, k=-1, dtype=bool), gap / 2, -gap / 2)
    offsets = offsets * np.eye(n) if fits.watched else offsets
    return _beaten(fits, _differences(u) + offsets, gap, n, flat).sum(-1)


def _beaten(fits: Fits, differences: Any, gap: float, n: int, flat: bool) -> Any:
    """Steps whose sum over n rivals is within 1/8. If `flat`, they ripple too little to pass on noise."""
    tolerance = min(2.0**-14, 1 / (8 * n * (4 if fits.watched else 1)))  # a guard lets a few times this pass
    tolerance = min(tolerance, _FLAT * gap / n) if flat else tolerance
    return fits.step(differences, 1 + 3 * gap, gap / (5 if flat else 8), tolerance, fits.watched)


def _carried(fits: Fits, ranks: Any, wanted: np.ndarray, payload: Any, tolerance: float) -> Any:
    """The payload of the entries of these ranks: its sum up to each, less that up to the one before."""
    n, limits = ranks.shape[-1], np.union1d(wanted, wanted[wanted > 0] - 1)
    reached = fits.step((limits[:, None] + 0.5) - ranks[..., None, :], n, 0.25, tolerance / (2 * n))
    sums = (reached * payload[..., None, :]).sum(-1)
    if len(limits) == 1:
        return sums
    return sums @ (1.0 * (limits[:, None] == wanted) - (limits[:, None] == wanted - 1))


def _first_least(fits: Fits, u: Any, gap: float, tolerance: float) -> list[Any]:
    """The position of the first least entry, as one-hot digits: its block's, and then its place in that block."""
    if u.shape[-1] <= _MOST_RIVALS:
        return [fits.step(0.5 - _ranks(fits, u, gap, True), u.shape[-1], 0.25, tolerance)]
    blocks, least = _tournament(fits, u, gap, min(ceil_power_of_two(-(-u.shape[-1] // _BLOCK)), _BLOCK))
    digits = _first_least(fits, least, gap, tolerance)
    block = _confined(fits, (_one_hot(digits, least.shape[-1])[..., None] * blocks).sum(-2), gap)
    return [*digits, *_first_least(fits, block, gap, tolerance)]


def _tournament(fits: Fits, u: Any, gap: float, size: int) -> tuple[Any, Any]:
    """The row in blocks, and the least entry of each. A blend of two close entries is as good as either."""
    blocks = _padded(u, size, 1 + 2 * gap).reshape(*u.shape[:-1], -1, size)
    least = _knockout(
        fits,
        blocks,
        1,
        0.5 + 2.1 * gap,
        lambda x, width: fits.size_apart(x, 2.0, gap * width / 2, gap * width / 256),
    )
    return blocks, _confined(fits, least[..., 0], gap)


def _confined(fits: Fits, u: Any, gap: float) -> Any:
    """Entries, or the filling that lies beyond them all."""
    return fits.within(u, -gap / 16, 1 + 2.1 * gap)


def _padded(u: Any, multiple: int, filling: float) -> Any:
    return lax.pad(u, filling, [(0, 0, 0)] * (u.ndim - 1) + [(0, -u.shape[-1] % multiple, 0)])


def _one_hot(digits: Sequence[Any], n: int) -> Any:
    hot = digits[0]
    for digit in digits[1:]:
        hot = (hot[..., :, None] * digit[..., None, :]).reshape(*hot.shape[:-1], -1)
    return hot[..., :n]


def _number(digits: Sequence[Any]) -> Any:
    """Weights about the middle of each digit magnify its noise least."""
    sizes = [digit.shape[-1] for digit in digits]
    places = ((np.arange(n) - (n - 1) / 2) * math.prod(sizes[i + 1 :]) for i, n in enumerate(sizes))
    return sum(digit @ own for digit, own in zip(digits, places, strict=True)) + (math.prod(sizes) - 1) / 2


def _of_ranks(fits: Fits, ranks: Any, count: int, most: int, tolerance: float, axes: int = 1) -> Any:
    """For each of the first `count` ranks, 1 at the entry that has it. That makes an axis before the last `axes`."""
    limits = (np.arange(count) + 0.5).reshape(-1, *[1] * axes)
    reached = fits.step(limits - jnp.expand_dims(ranks, -1 - axes), most, 0.25, tolerance / 2)
    earlier = lax.pad(
        reached, 0.0, [(1, -1, 0) if k == ranks.ndim - axes else (0, 0, 0) for k in range(reached.ndim)]
    )
    return fits.within(reached - earlier, -tolerance, 1 + tolerance)


def _block_size(n: int, count: int) -> tuple[int, int]:
    """The fewest comparisons with which `_first_few` does, and the size for that."""
    sizes = (2**bits for bits in range(1, n.bit_length()) if count * 2**bits < n)
    return min((((-(-n // size)) ** 2 + (count * size) ** 2, size) for size in sizes), default=(n * n, 1))


def _best_blocks(fits: Fits, u: Any, count: int, gap: float, size: int) -> tuple[Any, Any, int]:
    """The entries of the `count` blocks with the least ones, each block's number in two digits, and their base.

    A block that holds none of the `count` least may be too close to another to be ranked. Its place then gets any
    weights of such blocks. They are damped to a sum of at most 1, and the filling makes up the rest, so it cannot win.
    """
    blocks, least = _tournament(fits, u, gap, size)
    many, most, filling = least.shape[-1], 2 * count, 1 + 2 * gap
    hot = _of_ranks(fits, _ranks(fits, least, gap, True), count, many, gap / (256 * many))
    base = math.isqrt(many) + 1
    labels = np.stack([np.full(many, base), *np.divmod(np.arange(many), base)], -1) / base
    columns = jnp.concatenate([filling - blocks, np.broadcast_to(labels, (*least.shape, 3))], -1)
    # A bootstrap's error in `hot` would add up over all blocks. So it is cleaned again for each column, where a
    # bootstrap costs too much to follow. The sums fill (0, 1), where one is most precise.
    middles = 0.5 + np.linspace(0, 2.0**-24, size + 3)  # equal ones would be merged
    hot = fits.step(hot[..., None] - middles, 0.52, 0.48, gap / (256 * many))
    picked = (hot * columns[..., None, :, :]).sum(-2) * (1 / (most * filling))
    rooms, weights, digits = jnp.split(
        fits.within(picked, -0.01, 1.0) * (most * filling), [size, size + 1], -1
    )
    kept = fits.step(1.25 - weights, most, 0.125, gap / (256 * most))
    rooms = fits.within(kept * rooms, -0.125, 1.375 * filling) * fits.within(
        kept * (2 - weights), -0.125, 2.125
    )
    return _confined(fits, filling - rooms, gap), fits.within(kept * digits * base, -0.5, 1.5 * base), base


def _first_few(fits: Fits, u: Any, count: int, gap: float, size: int) -> Any:
    """The positions of the `count` least entries of a long row, which lie in the `count` best blocks."""
    entries, digits, base = _best_blocks(fits, u, count, gap, size)
    places, rivals = np.array([base, 1.0]), count * size
    later = fits.step(_differences(digits @ places) - 0.5, 2 * (base + 1) ** 2, 0.25, 2.0**-16) * (
        1 - np.eye(count)
    )
    later = later[..., :, None, :, None] + np.eye(count)[:, None, :, None] * np.tri(size, k=-1)[:, None, :]
    differences = entries[..., :, :, None, None] - entries[..., None, None, :, :] + (later - 0.5) * gap
    ranks = _beaten(fits, differences, gap, rivals, True).sum((-2, -1))
    chosen = _of_ranks(fits, ranks, count, rivals, fits.share / (2 * rivals * max(size, base)), 2)
    # A further step cleans each digit, whose noise its place would multiply.
    own = (fits.within(chosen.sum(-1), -0.125, 1.125)[..., None] * digits[..., None, :, :]).sum(-2)
    tolerance = fits.share / (2 * size * (base + 1) ** 2)
    own = fits.step(
        fits.within(own, 0, base - 1)[..., None] + 0.5 - np.arange(1, base), base, 0.25, tolerance
    )
    return own.sum(-1) @ (size * places) + (chosen * np.arange(size)).sum((-2, -1))


def _positions(fits: Fits, x: Operand, rows: _Rows, ranks: np.ndarray) -> Result:
    u, count, n = rows.u, int(ranks.max()) + 1, rows.u.shape[-1]
    gap = _gap(fits, x, rows, watch=len(ranks) == n)  # a guard would trip on any two entries, read or not
    comparisons, size = _block_size(n, count)
    if n > _MOST_RIVALS and count == 1:
        require_room(u.size // n * _MOST_RIVALS**2 // 4, "ranking so many entries", _FEWER)
        fits.describe("a tournament in blocks, and all pairs of their winners")
        tolerance = min(fits.share / (n * _MOST_RIVALS), gap / (128 * n))
        return Result(
            _number(_first_least(fits, u, gap, tolerance))[..., None], 0, n - 1, fits.share, 0.0, True
        )
    # Only entries that are read are promised to lie apart, and the blocks need that of all before them.
    if (
        n > _MOST_RIVALS
        and len(ranks) == count
        and u.size * n > MOST_ENTRIES // 8
        and 2 * comparisons < n * n
    ):
        require_room(max(u.size // n * comparisons, u.size * count), "ranking so many entries", _FEWER)
        fits.describe(f"a tournament in blocks of {size}, and all pairs of the best {count} blocks")
        return Result(_first_few(fits, u, count, gap, size), 0, n - 1, fits.share, 0.0, True)
    require_room(u.size * n, "ranking so many entries", _FEWER)
    fits.describe("all pairs at once")
    if _BLOCK // 2 < n < _BLOCK and not fits.watched:  # a whole block is packed by axes, with far fewer keys
        u = _padded(u, _BLOCK, 1 + 2 * gap)
    positions = _carried(
        fits, _ranks(fits, u, gap), ranks, np.minimum(np.arange(u.shape[-1]), n - 1.0), fits.share / n
    )
    return Result(positions, 0, n - 1, fits.share, 0.0, True, confined=count == 1)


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
    rows, ranks, results = _Rows.of(key, axis, False), None, list[Result | None]()
    for i, payload in enumerate((key, *payloads)):
        if not len(wanted := _read_ranks(fits, i, axis)):
            results.append(None)
            continue
        if i == 0:
            result = _values(fits, key, rows, wanted)
        elif _is_iota(payload, axis):
            result = _positions(fits, key, rows, wanted)
        else:
            require_room(rows.u.size * n, "ranking so many entries", _FEWER)
            fits.describe("all pairs at once")
            ranks = _ranks(fits, rows.u, _gap(fits, key, rows)) if ranks is None else ranks
            result = _payload(fits, fits.bounded(payload), ranks, wanted, axis)
        results.append(_placed(fits, result, wanted, n, axis))
    return results


def _is_iota(x: Operand, axis: int) -> bool:
    return isinstance(x.x, np.ndarray) and bool(
        np.all(np.moveaxis(x.x, axis, -1) == np.arange(x.x.shape[axis]))
    )


def _payload(fits: Fits, x: Operand, ranks: Any, wanted: np.ndarray, axis: int) -> Result:
    tolerance = fits.share / (max(x.size, 1) if x.is_whole else 1)
    moved = x.x.transpose(*(a for a in range(x.x.ndim) if a != axis), axis)
    y = _carried(fits, ranks, wanted, moved, tolerance)
    return Result(y, x.low.min(), x.high.max(), tolerance * x.size, x.error.max(), x.is_whole, confined=False)


def _top(fits: Fits, eqn: JaxprEqn, x: Operand) -> list[Result | None]:
    axis, x = eqn.params["axis"], fits.bounded(x)
    rows, results = _Rows.of(x, axis, True), list[Result | None]()
    for i, method in enumerate((_values, _positions)):
        wanted = _read_ranks(fits, i, axis)
        results.append(
            _placed(fits, method(fits, x, rows, wanted), wanted, eqn.params["k"], axis)
            if len(wanted)
            else None
        )
    return results


def extreme_position(fits: Fits, eqn: JaxprEqn, x: Operand) -> Result:
    """`argmax` or `argmin`."""
    (axis,), is_max = eqn.params["axes"], eqn.primitive.name == "argmax"
    x = fits.bounded(_without_far_losers(x, axis, 1.0 if is_max else -1.0))
    result = _positions(fits, x, _Rows.of(x, axis, is_max), np.zeros(1, int))
    return result._replace(x=result.x[..., 0])


def _without_far_losers(x: Operand, axis: int, sign: float) -> Operand:
    """A nearer number stands for a mask's filling, which would widen the gap."""
    worst, best = np.sort([sign * x.low, sign * x.high], axis=0)
    lost = best < worst.max(axis, keepdims=True)
    with np.errstate(invalid="ignore"):
        floor = np.where(lost, np.inf, worst).min(axis, keepdims=True)
        width = best.max(axis, keepdims=True) - floor
        far, filling = best < floor - _FAR * width, sign * (floor - np.where(width > 0, width, 1.0) / 16)
    if not far.any():
        return x
    low, high = (np.where(far, filling, end) for end in (x.low, x.high))
    return x._replace(x=jnp.where(far, filling, x.x), low=low, high=high, error=np.where(far, 0.0, x.error))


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
