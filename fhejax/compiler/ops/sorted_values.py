"""The entries of given ranks. They have no gap: they are within the tolerance however close the entries lie."""

import math
from typing import Any, NamedTuple

import numpy as np

from fhejax.compiler.ops.composites import MOST_ENTRIES, Fits, Operand, Result, require_room
from fhejax.compiler.ops.rows import BLOCK, Rows, differences_of, knockout, padded, without_far_losers
from fhejax.compiler.specs import ceil_power_of_two

_ONE_BOOTSTRAP, _FEWEST_COUNTED = 1 << 16, 16  # real entries; and those for which a count beats more rounds
_FEWEST_THRESHOLDS = 32
_LONG = 2048  # entries: a longer row is cut in two, if that spares padding
_STAGE = 4096  # entries that counting has to save, since all pairs are exact for values that lie apart


def _by_pairs(fits: Fits, u: Any, ranks: np.ndarray, blur: float, tolerance: float) -> Any:
    """The mean of the entries that could have each rank if all were moved by `blur`. The true one is among them."""
    n = u.shape[-1]
    above = fits.step(differences_of(u) - blur / 2, 1 + blur / 2, blur / 4, 1 / (8 * n))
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
        min(1 / 32, spacing / 4 if n <= BLOCK else 1) / n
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
    return [padded(part, ceil_power_of_two(part.shape[-1]), 0.0) for part in parts]


def _rounded_up(count: int) -> int:
    unit = min(ceil_power_of_two(count), _FEWEST_THRESHOLDS)
    return -(-count // unit) * unit


def _on_grid(fits: Fits, x: Operand, rows: Rows, ranks: np.ndarray, count: int) -> Any:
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
    def of(cls, fits: Fits, x: Operand, rows: Rows, room: int, weight: float = 1) -> "_Thresholds":
        """With no more points than `room`. The count takes one over `weight` of its usual part of `atol`."""
        widest = float(np.abs(rows.width).max())
        # Whole numbers are fine enough to be rounded.
        tolerance = fits.share * min(1.0, 256 / widest) if x.is_whole else fits.costly_share(weight * widest)
        count = _rounded_up(math.ceil(0.8 / tolerance))
        points = _rounded_up(math.floor(widest / x.step + 0.25)) if _are_apart(x, rows) else room + 1
        return cls(tolerance, points, True) if points <= min(count, room) else cls(tolerance, count, False)


def _are_apart(x: Operand, rows: Rows) -> bool:
    """Whether entries that are not equal lie a step of their grid apart."""
    return bool(8 * rows.error.max() < x.step <= np.abs(rows.width).max())


def _counted(
    fits: Fits, x: Operand, rows: Rows, ranks: np.ndarray, count: int, is_exact: bool
) -> tuple[Any, Any]:
    """The entries of these ranks, and their error."""
    if is_exact:
        fits.describe(f"counting against the {count} points of its grid")
        return _on_grid(fits, x, rows, ranks, count), fits.share * x.step
    fits.describe(f"counting against {count} thresholds")
    passed = _by_counting(fits, rows.u, ranks, (np.arange(count) + 0.5) / count, 1 / count, 2.0**-8)
    return passed * (rows.width / count) + rows.low, 0.8 / count * np.abs(rows.width)


def values_of(fits: Fits, x: Operand, rows: Rows, ranks: np.ndarray) -> Result:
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
    if not np.isfinite((x := without_far_losers(x, 0, 1.0 if is_max else -1.0))[1:3]).all():
        return None
    rows = Rows.of(x := fits.bounded(x), 0, is_max)
    u, widths = padded(rows.u, ceil_power_of_two(rows.u.shape[-1]), 1.0), np.abs(rows.width)
    room = _ONE_BOOTSTRAP * u.shape[-1] // u.size
    _, count, is_exact = _Thresholds.of(fits, x, rows, room // _FEWEST_COUNTED, 2)
    left = min(room // ceil_power_of_two(count), u.shape[-1])
    left = 1 << left.bit_length() - 1 if left >= _FEWEST_COUNTED else 1
    rounds = (u.shape[-1] // left).bit_length() - 1
    each = x.step / widths.max() / (8 * max(rounds, 1)) if is_exact else fits.share / 2
    each = each / max(widths.max() * rounds, 1) if x.is_whole and not is_exact else each
    moved = rounds * each
    u = knockout(fits, u, left, 0.5 + moved, lambda x, width: fits.size(x, 2.0, 2 * each * width))
    y, own = u * rows.width + rows.low, 0.0
    if left > 1:
        wider = Rows(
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
