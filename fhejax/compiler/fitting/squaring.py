"""A softmax's exponentials with no maximum: exp(x / 2^k), and then k times normalised and squared.

The method is that of arXiv 2410.11184. Any factor on a row cancels in the end, so the normalisations can be rough, and
only the sums of the rows go through them. Samples have to show how far apart the rows' maxima lie.
"""

import dataclasses
import math
import operator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from fhejax.compiler.analysis.channels import caution
from fhejax.compiler.fitting import chains, methods
from fhejax.compiler.fitting.aims import RECIPROCAL, SMOOTH_SHARE
from fhejax.compiler.fitting.intervals import Interval, sampled
from fhejax.compiler.fitting.masks import Logits
from fhejax.compiler.fitting.rules import Rules
from fhejax.compiler.fitting.tracked import EXACT, FITTED, Envelope, Tracked, settled
from fhejax.compiler.fitting.views import Value
from fhejax.compiler.ir import hints

# How far apart the rows' maxima may lie in the first exponential. The lowest row has that much less precision, and
# each squaring doubles its error.
_APART = 4.0
# The relative error of a normalisation. A larger one ripples so steeply that noise grows from round to round.
_ROUGH = 2.0**-5
_TOTAL = 7 / 8  # of a normalised row: below 1, a bootstrap takes it from level 0 and adds half the noise
_ROOM = 1 + 2.0**-4  # round a sum's limits, for the noise
_FEWEST_ROWS = 32  # among the samples, for a range or a mean to rest on


class Squarings(NamedTuple):
    """No entry of x is above `top`, which broadcasts to it, and each row has an unmasked one within `width` of that."""

    x: Value
    top: np.ndarray
    width: float
    rounds: int


def plan(rules: Rules, logits: Logits, axes: tuple[int, ...], maxima: Envelope | None) -> Squarings | None:
    """None without enough samples, or where a tournament has fewer rounds than this has squarings."""
    x, shifted = rules.emit(logits.x), tuple(axis + 1 for axis in axes)
    if x.runs is None or not np.isfinite(x.runs).all():
        return None
    lows = highs = x.runs[FITTED].max(shifted, keepdims=True)
    if (rows := lows[0].size * (maxima.samples if maxima else len(lows))) < _FEWEST_ROWS:
        return None
    if maxima and (offset := _offset(rules, logits)) is not None:
        lows, highs = (
            np.concatenate([own, end - offset]) for own, end in zip((lows, highs), maxima, strict=False)
        )
    # One axis, such as that of the heads, may have a level for each of its entries.
    others = [tuple(k for k in range(lows.ndim) if k != axis or not k) for axis in range(lows.ndim)]
    middles = ((lows.min(rest, keepdims=True) + highs.max(rest, keepdims=True)) / 2 for rest in others)
    level = min((m for m in middles if m.size * _FEWEST_ROWS <= rows), key=lambda m: np.max(highs - m))
    options = []
    for value in filter(None, (logits.unlowered, logits.x)):
        low, high = np.min(lows - level), np.max(highs - level)
        if value is logits.unlowered:
            high = np.max(sampled(rules.emit(value)).highs - level)
        width = float(high - low) * rules.fitter.margin * caution(rows) + 2
        count = max(math.ceil(math.log2(width / _APART)), 0)
        options.append(Squarings(value, level[0] + (low + high + width) / 2, width, count))
    best = min(options, key=lambda option: option.rounds)
    return best if best.rounds <= (math.prod(x.shape[axis] for axis in axes) - 1).bit_length() else None


def _offset(rules: Rules, logits: Logits) -> np.ndarray | None:
    """What the mask took off each row, if that is the same on all samples."""
    offset = rules.emit(logits.offset or Value.lift(0.0))
    if offset.known is not None or offset.runs is None:
        return offset.known
    return offset.runs[EXACT, 0] if np.all(offset.runs == offset.runs[EXACT, 0]) else None


def squared(rules: Rules, logits: Logits, axes: tuple[int, ...], way: Squarings) -> tuple[Value, Value]:
    """weights * exp(x), times some factor for each row, and the total of each row."""
    call, aim, shrink = rules.call, rules.fitter.aim, 2.0**-way.rounds
    count = math.prod(logits.x.shape[axis] for axis in axes)
    least, most = math.exp(-way.width * shrink), float(count)
    shifted = rules.emit(call(lambda x: (x - way.top) * shrink, way.x))
    shifted = _anywhere(shifted, (logits.low - way.top.max()) * shrink, 0.0)
    with rules.fitter.aiming(absolute=least * min(4 * (aim.share or SMOOTH_SHARE) * shrink, 2.0**-7 / count)):
        values = Value.of(rules.emit(call(jnp.exp, Value.of(shifted))))
    if (weights := logits.weights) is not None:  # encrypted ones are 0 or 1
        for _ in range(0 if weights.is_encrypted else way.rounds):
            weights = call(jnp.sqrt, weights)
        values = call(operator.mul, values, weights)
    for turn in range(way.rounds):
        total = rules.emit(call(lambda v: v.sum(axes, keepdims=True), values))
        factor, error = _rough_reciprocal(rules, total, least / _ROOM, most * _ROOM, turn > 0)
        shares = rules.emit(call(operator.mul, values, factor))
        low, high = _TOTAL * (1 - error), _TOTAL * (1 + error)
        limits = 1 - _ROOM, high * _ROOM
        shares = shares.confined(*limits).replace(x=methods.within(shares.x, *limits, hints.RESULT))
        values, least, most = call(jnp.square, Value.of(shares)), low**2 / count, high**2
    total = rules.emit(call(lambda v: v.sum(axes), values))
    return values, Value.of(_anywhere(total, least / _ROOM, most * _ROOM))


def _anywhere(v: Tracked, low: float, high: float) -> Tracked:
    """v, to be fitted on all of these limits. Few samples would not show how much of them it takes."""
    lows, highs = (np.broadcast_to(end, (1, *v.shape)) for end in (low, high))
    return v.confined(low, high).replace(envelope=Envelope(lows, highs, v.runs.shape[1]))


def _rough_reciprocal(
    rules: Rules, total: Tracked, low: float, high: float, is_implied: bool
) -> tuple[Value, float]:
    """_TOTAL / total, and its relative error. It counts as exact, since no result depends on it.

    The squares of a normalised row keep to their limits whatever the row is, so a guard checks only the first total.
    """
    start = hints.IMPLIED if is_implied and rules.tracker.options.guard else hints.START
    method = methods.reciprocal(low, high, _ROUGH, start)
    error, span = float(method.error * low), Interval(np.array([[low, high]]), 0, "calibrated")
    limits = _TOTAL * (1 - error) / high, _TOTAL * (1 + error) / low

    def run(x: Any) -> Any:
        """The mark keeps the last factor with the few totals, or it would cost the many values a level."""
        return methods.within(_TOTAL * method.run(x), *limits, hints.RESULT)

    node = chains.combine((_TOTAL, RECIPROCAL))
    fitted = rules.fitter.emit(total, node, span, dataclasses.replace(method, run=run), limits, [])
    return Value.of(settled(fitted)), error
