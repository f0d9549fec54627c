"""Where the entries of given ranks lie. Positions have a gap, and are exact outside it and at ties."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from fhejax._jax import JaxprEqn
from fhejax.compiler.ops.composites import MOST_ENTRIES, Fits, Operand, Result, require_room
from fhejax.compiler.ops.rows import BLOCK, Rows, differences_of, knockout, padded, without_far_losers
from fhejax.compiler.specs import ceil_power_of_two

_GAP = 2.0**-8  # of a row's range
_MOST_RIVALS = 512  # the largest of more entries is found in blocks
_FLAT = 2.0**-6  # of the width of a step: the error of a sum of steps, at which their slopes no longer count
FEWER = "Ask for the values, or for only the first few positions, or apply it after decrypting"


def gap_of(fits: Fits, x: Operand, rows: Rows, watch: bool = True) -> float:
    """As a share of a row's range."""
    widths = np.abs(rows.width)
    return fits.gap(x, float(widths.max()), _GAP, 2 * float(np.max(rows.error / widths)), watch)


def ranks_of(fits: Fits, u: Any, gap: float, flat: bool = False) -> Any:
    """How many entries come before each, to 1/8. Of two equal ones the earlier comes first."""
    n = u.shape[-1]
    offsets = np.where(np.tri(n, k=-1, dtype=bool), gap / 2, -gap / 2)
    offsets = offsets * np.eye(n) if fits.watched else offsets
    return _beaten(fits, differences_of(u) + offsets, gap, n, flat).sum(-1)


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
        return [fits.step(0.5 - ranks_of(fits, u, gap, True), u.shape[-1], 0.25, tolerance)]
    blocks, least = _tournament(fits, u, gap, min(ceil_power_of_two(-(-u.shape[-1] // BLOCK)), BLOCK))
    digits = _first_least(fits, least, gap, tolerance)
    block = _confined(fits, (_one_hot(digits, least.shape[-1])[..., None] * blocks).sum(-2), gap)
    return [*digits, *_first_least(fits, block, gap, tolerance)]


def _tournament(fits: Fits, u: Any, gap: float, size: int) -> tuple[Any, Any]:
    """The row in blocks, and the least entry of each. A blend of two close entries is as good as either."""
    blocks = padded(u, size, 1 + 2 * gap).reshape(*u.shape[:-1], -1, size)
    least = knockout(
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
    hot = _of_ranks(fits, ranks_of(fits, least, gap, True), count, many, gap / (256 * many))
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
    later = fits.step(differences_of(digits @ places) - 0.5, 2 * (base + 1) ** 2, 0.25, 2.0**-16) * (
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


def positions_of(fits: Fits, x: Operand, rows: Rows, ranks: np.ndarray) -> Result:
    """Where the entries of these ranks lie."""
    u, count, n = rows.u, int(ranks.max()) + 1, rows.u.shape[-1]
    gap = gap_of(fits, x, rows, watch=len(ranks) == n)  # a guard would trip on any two entries, read or not
    comparisons, size = _block_size(n, count)
    if n > _MOST_RIVALS and count == 1:
        require_room(u.size // n * _MOST_RIVALS**2 // 4, "ranking so many entries", FEWER)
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
        require_room(max(u.size // n * comparisons, u.size * count), "ranking so many entries", FEWER)
        fits.describe(f"a tournament in blocks of {size}, and all pairs of the best {count} blocks")
        return Result(_first_few(fits, u, count, gap, size), 0, n - 1, fits.share, 0.0, True)
    require_room(u.size * n, "ranking so many entries", FEWER)
    fits.describe("all pairs at once")
    if BLOCK // 2 < n < BLOCK and not fits.watched:  # a whole block is packed by axes, with far fewer keys
        u = padded(u, BLOCK, 1 + 2 * gap)
    positions = _carried(
        fits, ranks_of(fits, u, gap), ranks, np.minimum(np.arange(u.shape[-1]), n - 1.0), fits.share / n
    )
    return Result(positions, 0, n - 1, fits.share, 0.0, True, confined=count == 1)


def payload_of(fits: Fits, x: Operand, ranks: Any, wanted: np.ndarray, axis: int) -> Result:
    """The entries of x that lie where the keys have the `wanted` ranks."""
    tolerance = fits.share / (max(x.size, 1) if x.is_whole else 1)
    moved = x.x.transpose(*(a for a in range(x.x.ndim) if a != axis), axis)
    y = _carried(fits, ranks, wanted, moved, tolerance)
    return Result(y, x.low.min(), x.high.max(), tolerance * x.size, x.error.max(), x.is_whole, confined=False)


def extreme_position(fits: Fits, eqn: JaxprEqn, x: Operand) -> Result:
    """`argmax` or `argmin`."""
    (axis,), is_max = eqn.params["axes"], eqn.primitive.name == "argmax"
    x = fits.bounded(without_far_losers(x, axis, 1.0 if is_max else -1.0))
    result = positions_of(fits, x, Rows.of(x, axis, is_max), np.zeros(1, int))
    return result._replace(x=result.x[..., 0])
