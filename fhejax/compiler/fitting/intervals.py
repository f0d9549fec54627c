"""Choosing the interval of a fit: what the ranges prove, cut down to what the samples suggest."""

import dataclasses
import math
from typing import Any

import numpy as np

from fhejax.compiler.analysis import channels
from fhejax.compiler.analysis.channels import Ends, Measure, pooled
from fhejax.compiler.fitting.chains import STEPS, Chain
from fhejax.compiler.fitting.tracked import Envelope, Tracked

# Neighbouring intervals are joined until there are only so many to fit. Those near a pole are quick to fit and gain
# most from being apart; those that only differ in how far they lean to one side gain least.
_ROWS, _SINGULAR_ROWS, _SCALED_ROWS = 64, 256, 16
LARGE = 4096  # entries, from which a plaintext for each coefficient takes much memory
_ROOM = 2.0**-8
_BEND = 2.0**-4  # of a chain's rise, by which its middle may leave the chord where it counts as a line
_NOISE = 2.0**-16  # of the least width: about the noise of a value of size 1
_MOST_COLUMNS = 1 << 16  # entries with coefficients of their own, each of which is stored


@dataclasses.dataclass(frozen=True)
class Interval:
    """The distinct (low, high) `rows`, and each entry's row: an array that broadcasts, or 0 if there is only one.

    An entry's interval is its row times its `unit`, and its function is that on the row times its `gain`.
    Entries that are not `live` are left out of the fit.
    """

    rows: np.ndarray
    which: Any
    origin: str  # "tracked", "assumed" or "calibrated"
    unit: Any = 1.0
    gain: Any = 1.0
    live: Any = True

    @property
    def ends(self) -> tuple[Any, Any]:
        """Each entry's low and high end."""
        return self.rows[self.which, 0] * self.unit, self.rows[self.which, 1] * self.unit

    @property
    def hull(self) -> tuple[float, float]:
        """The interval that holds all entries'."""
        low, high = self.ends
        return float(np.min(low)), float(np.max(high))

    @property
    def is_bounded(self) -> bool:
        """Whether every entry has a range."""
        return bool(np.isfinite(self.rows).all())

    @property
    def is_shared(self) -> bool:
        """Whether all entries have one interval."""
        return not any(map(np.ptp, self.ends))

    def with_room(self, degree: int) -> "Interval":
        """A little wider at both ends, for the noise. A polynomial of low degree holds that far beyond them anyway."""
        room = max(_ROOM - (2 * max(degree, 1)) ** -2, 0) / 2
        return dataclasses.replace(self, rows=self.rows + np.ptp(self.rows, axis=1)[:, None] * [-room, room])

    def __str__(self) -> str:
        low, high = map(np.ravel, self.ends)
        at = np.argmin(high - low)
        own = f", by entry down to ({low[at]:.4g}, {high[at]:.4g})" * (not self.is_shared)
        return f"the {self.origin} range ({self.hull[0]:.4g}, {self.hull[1]:.4g}){own}"


def interval(v: Tracked, margin: float, singular: bool = False) -> Interval:
    """One interval for all of v. For a `singular` function, a margin never crosses zero."""
    (low, high), origin = _ends(v, margin, singular, by_channel=False)
    return _shared(low.min(), high.max(), origin)


def around_zero(v: Tracked, span: Interval, least: float) -> list[Interval]:
    """If v is no larger than its noise on any sample: intervals with room for that noise, from the widest.

    The first reaches `least` to each side, or that share of a tracked range below 1.
    """
    if span.origin != "calibrated":
        return []
    low, high = v.ends[0].min(), v.ends[1].max()
    reach = least * min(max(-low, high), 1)
    if np.abs(span.hull).max() >= _NOISE * reach:
        return []
    return [_shared(max(-x, low), min(x, high), span.origin) for x in reach / 8.0 ** np.arange(4)]


def by_channel(v: Tracked, margin: float) -> Interval:
    """Each entry's own range, cut to that of its channel's samples."""
    (low, high), origin = _ends(v, margin, False, by_channel=True)
    rows = np.column_stack([low.ravel(), high.ravel()])
    return Interval(rows, np.arange(len(rows)).reshape(v.shape), origin)


def by_entry(v: Tracked, node: Chain, margin: float, decided: np.ndarray, least: float) -> Interval | None:
    """Intervals on which node(v) is about as good in each entry as it would be alone. None if one serves all.

    The `decided` entries are left out. No interval is narrower than `least`, unless it must keep away from a pole.
    If that is infinite, only such intervals are apart.
    """
    (low, high), origin = _ends(v, margin, node.is_singular, by_channel=True)
    is_large = math.prod(v.shape) >= LARGE
    measures = _measures(node, is_large)
    if pooled(low, high, *measures)[0].size == 1:
        return None
    if decided.any() and v.runs is not None:  # their samples would widen the others' ranges
        others = np.where(
            decided, v.runs[..., ~decided][..., 0].reshape(*v.runs.shape[:2], *[1] * low.ndim), v.runs
        )
        (low, high), origin = _ends(v.replace(runs=others), margin, node.is_singular, by_channel=True)
    low, high = (np.where(decided, np.nan, end) for end in (low, high))
    low, high = _widened(low, high, least, node)
    power, live = node.homogeneity if least < math.inf else None, ~decided if decided.any() else True
    low, high = pooled(low, high, *measures, most=_MOST_COLUMNS if power is None else math.inf)
    if low.size == 1 or (least == math.inf and not node.is_singular):
        whole = _shared(np.nanmin(low), np.nanmax(high), origin)
        return None if live is True else dataclasses.replace(whole, live=live)
    narrowest = np.nanargmin(high - low)
    low, high = (np.where(np.isnan(end), end.flat[narrowest], end) for end in (low, high))
    if power is None:
        rows, which = _joined(low, high, _SINGULAR_ROWS if node.is_singular else _ROWS, node.is_singular)
        return Interval(rows, which, origin, live=live)
    unit = np.maximum(-low, high) + ((low == 0) & (high == 0))
    low, high = low / unit, high / unit
    if is_large and not (node.is_singular and low.min() < 0 < high.max()):
        low, high = low.min(keepdims=True), high.max(keepdims=True)  # one series is far cheaper than several
    rows, which = _joined(low, high, _SCALED_ROWS, node.is_singular)
    return Interval(rows, which, origin, unit, unit**power, live)


def _ends(v: Tracked, margin: float, singular: bool, by_channel: bool) -> tuple[Ends, str]:
    low, high = v.ends
    low = np.where((low < 0) & (-low < 1e-12 * high) & np.isfinite(high), 0.0, low)  # rounding
    origin = "tracked" if v.unmarked is None else "assumed"
    if v.runs is not None and np.isfinite(v.runs).all():
        least, most = _calibrated(v, margin, singular, by_channel)
        cut = np.clip(least, low, high), np.clip(most, low, high)
        if cut[0].min() > low.min() or cut[1].max() < high.max() or np.size(least) > 1:
            return cut, "calibrated"
    return (low, high), origin


def sampled(v: Tracked) -> Envelope:
    """That of all the samples, for a value that has some."""
    return v.envelope or Envelope(v.runs.min(0).astype(float), v.runs.max(0).astype(float), v.runs.shape[1])


def _calibrated(v: Tracked, margin: float, singular: bool, by_channel: bool) -> tuple[Any, Any]:
    """`margin` times as wide as what the samples span. Near a singularity at zero, it is a factor on each end."""
    lows, highs, count = sampled(v)
    if by_channel and singular and np.all((lows > 0).all(axis=0) | (negative := (highs < 0).all(axis=0))):
        sizes = np.abs([lows, highs])
        near, far = channels.sampled_ratios(sizes.min(axis=0), sizes.max(axis=0), margin)
        if near.size > 1:
            return np.where(negative, -far, near), np.where(negative, -near, far)
    least, most = float(min(lows.min(), v.runs.min())), float(max(highs.max(), v.runs.max()))
    size = max(abs(least), abs(most))
    more = (margin - 1) * ((most - least) / 2 if most - least > 1e-3 * size else size)
    if singular and (least > 0 or most < 0):
        return (least / margin, most * margin) if least > 0 else (least * margin, most / margin)
    whole = least - more, most + more
    return channels.sampled_ends(lows, highs, margin, whole, count) if by_channel else whole


def _shared(low: float, high: float, origin: str) -> Interval:
    return Interval(_opened(np.array([[low, high]])), 0, origin)


def _opened(rows: np.ndarray) -> np.ndarray:
    low, high = rows.T
    return np.column_stack([low, np.where(low < high, high, high + 2.0**-20 * (abs(high) + 1e-6))])


def _measures(node: Chain, is_large: bool) -> list[Measure]:
    """What makes a fit on an interval coarser or deeper.

    One counts by its root where more of it is bearable: the width of a smooth chain, which only scales its noise, and
    both measures of a large array whose entries would need coefficients of their own, each a plaintext.
    """
    smooth = all(step.op not in ("max", *STEPS) for step in node.steps) and not node.is_singular
    power = 0.5 if is_large and node.homogeneity is None else 1.0
    measures: list[Measure] = [lambda low, high: (high - low) ** (0.5 if smooth else power)]
    if node.homogeneity is None:
        measures.append(lambda low, high: _variation(node, low, high) ** power)
    return measures + [_condition] * node.is_singular


def _condition(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """From the ratio of an interval's ends. A fit gains a level from a ratio 4 times smaller, which this makes 8."""
    return np.where(low * high <= 0, np.inf, np.maximum(high / low, low / high) ** 1.5)


def _variation(node: Chain, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """About the width of the chain's values. Where it is flat, the argument's own is fine enough, up to 1."""
    values = node(np.linspace(low, high, 3))
    return np.fmax(np.fmax.reduce(values) - np.fmin.reduce(values), np.minimum(high - low, 1))


def _widened(low: np.ndarray, high: np.ndarray, least: float, node: Chain) -> Ends:
    """To a width of `least`, and by a share of that for the noise, within the hull and never across zero."""
    bottom, top = np.nanmin(low), np.nanmax(high)
    widths = np.full(low.shape, width := min(least, top - bottom))
    if node.is_singular:
        straight = _straight(node, np.where(low > 0, low, high), width)  # a wider interval may end at a pole
        widths = np.where(low * high > 0, straight * (straight > high - low), width)
    lack, room = np.maximum(widths - (high - low), 0), widths * _ROOM
    upwards = np.where(low >= 0, 1.0, np.where(high <= 0, 0.0, high / np.where(low < high, high - low, 1)))
    bottom, top = np.where(low >= 0, max(bottom, 0), bottom), np.where(high <= 0, min(top, 0), top)
    return np.maximum(low - lack * (1 - upwards) - room, bottom), np.minimum(
        high + lack * upwards + room, top
    )


def _straight(node: Chain, near: np.ndarray, most: float) -> np.ndarray:
    """How far out from each `near` end the chain is about a line, up to `most`: an epsilon moves a pole off zero."""
    found, first, going = np.zeros(near.shape), node(near), np.ones(near.shape, bool)
    for width in most * 8.0 ** np.arange(-7, 1):
        with np.errstate(invalid="ignore"):
            middle, last = (node(near + np.sign(near) * width * share) - first for share in (0.5, 1))
            going &= np.abs(middle - last / 2) <= _BEND * np.abs(last) + 2.0**-46 * np.abs(first)
        found[going] = width
    return found


def _joined(low: np.ndarray, high: np.ndarray, most: int, singular: bool) -> tuple[np.ndarray, Any]:
    """At most so many rows, each the hull of intervals of about one width and place, and each entry's row."""
    own, index = np.unique(np.column_stack([low.ravel(), high.ravel()]), axis=0, return_inverse=True)
    own, group, octaves = _opened(own), np.arange(len(own)), 0.125
    while group.max() >= most and octaves < 1024:
        with np.errstate(all="ignore"):
            size = np.ceil(np.log2(own[:, 1] - own[:, 0]) / octaves)
            place = np.floor(own.mean(axis=1) / (octaves * 2 ** (size * octaves)))
            nearest = np.floor(np.log2(np.abs(own).min(axis=1)) / octaves) if singular else 0 * size
        keys = np.column_stack([size, place, nearest, np.sign(own)])
        group, octaves = np.unique(keys, axis=0, return_inverse=True)[1].ravel(), 2 * octaves
    rows = np.array([(own[group == k, 0].min(), own[group == k, 1].max()) for k in range(group.max() + 1)])
    return rows, group[index.ravel()].reshape(low.shape) if len(rows) > 1 else 0
