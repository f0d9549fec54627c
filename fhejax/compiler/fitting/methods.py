"""The ways to compute a function with sums and products. Each runs on a tracer, or on NumPy samples of it."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fhejax._jax import is_traced
from fhejax.circuits import series
from fhejax.compiler.analysis.channels import pooled
from fhejax.compiler.fitting.minimax import HEADROOM, relu_series, sign_stages
from fhejax.compiler.ir import hints

MIN_TOLERANCE = 2.0**-40  # relative
_LONG_DEGREES = 383, 511, 767, 1023, 1535, 2047  # of a relu's single series
_LENIENCE = 1.9  # below the factor by which the search for `atol` refines a share that was too coarse
_MOST_LIMITS = 1 << 15  # entries. A larger result has limits by channel, since each would be stored.


@dataclasses.dataclass(frozen=True)
class Method:
    """`run` is within `error` of its function. `text` describes it for the summary."""

    run: Callable[..., Any]
    error: Any
    text: str
    levels: int = 0  # of an iteration, or of a long series


def compact(array: np.ndarray) -> np.ndarray:
    """The smallest array of the same rank that broadcasts to this one."""
    for axis in range(array.ndim if array.size else 0):
        first = array.take([0], axis)
        array = first if np.all(array == first) else array
    return array


def within(x: Any, low: Any, high: Any, kind: str = hints.INNER, steep: float = 0.0) -> Any:
    """x, marked with its limits."""
    if not is_traced(x):
        return x
    if kind == hints.RESULT and x.size > _MOST_LIMITS:
        low, high = pooled(low, high, most=_MOST_LIMITS)
        low, high = (low.item(), high.item()) if low.size == 1 else (low, high)
    limits = (np.array(compact(np.asarray(end)), float) for end in (low, high))
    return hints.within_p.bind(x, *limits, kind=kind, steep=float(steep))


def _series(t: Any, coefficients: np.ndarray) -> Any:
    if is_traced(t):
        shared = coefficients.size == len(coefficients)
        return hints.chebyshev_p.bind(t, coefficients.reshape(-1, 1) if shared else coefficients)
    return series.evaluate(t, coefficients)


def polynomial(coefficients: np.ndarray, interval: Any, limits: Any, error: Any, steep: float) -> Method:
    """One Chebyshev series on the interval, whose values stay between `limits`."""
    low, high = limits
    middle, half = (interval[0] + interval[1]) / 2, (interval[1] - interval[0]) / 2

    def run(x: Any) -> Any:
        t = within((x - middle) * (1 / half), -1, 1, hints.START, steep)
        return within(_series(t, coefficients), low, high, hints.RESULT)

    degree = len(coefficients) - 1
    return Method(run, error, f"degree {degree} in {degree.bit_length()} levels")


def composed(t: Any, stages: Sequence[np.ndarray]) -> Any:
    """One series after another."""
    for stage in stages[:-1]:
        t = within(_series(t, stage), -1, 1)
    return _series(t, stages[-1])


def described(stages: Sequence[np.ndarray], more: int = 0) -> str:
    """For the summary, with so many `more` levels."""
    levels = sum((len(stage) - 1).bit_length() for stage in stages) + more
    return f"degrees {', '.join(str(len(stage) - 1) for stage in stages)} composed, in {levels} levels"


def long_relu(reach: Any, share: float, levels: int, wished: float) -> Method | None:
    """As `relu`, by one series of at most so many levels. It takes twice the products, and about four levels fewer.

    It is the shortest that keeps to the `wished` share, or else the longest, unless that is far from `share`.
    """
    fit = None
    for fit in (relu_series(degree) for degree in _LONG_DEGREES if degree.bit_length() <= levels):
        if fit.error <= wished:
            break
    if fit is None or fit.error > _LENIENCE * share:
        return None
    # A gain for each entry would take a plaintext for each coefficient. The next linear step takes it instead.
    inner, outer = (1.0, reach) if np.ndim(reach) else (reach, None)
    limits = -fit.error * inner, (1 + fit.error) * inner
    series = polynomial(fit.coefficients * inner, (-reach, reach), limits, fit.error * reach, 0.5)
    run = series.run if outer is None else lambda x: series.run(x) * outer
    return dataclasses.replace(series, run=run, levels=(len(fit.coefficients) - 1).bit_length())


def relu(reach: Any, share: float) -> Method:
    """x times a step, for |x| <= reach, to this share of each entry's reach."""
    radius = reach * HEADROOM
    wanted = max(share / HEADROOM, 2.0**-30)
    gap, points = min(16 * wanted, 0.5), np.geomspace(wanted / 4, 1, 1 << 15)
    while True:
        (*stages, last), plateau = sign_stages(gap, 1.9 * wanted)
        stages.append(np.concatenate([[0.5], last[1:] / 2]))
        error = max(1.02 * np.max(points * np.abs(composed(points, stages) - 1)), plateau / 2)
        if error <= wanted:
            break
        gap /= 1.5
    stages[-1] = stages[-1] * (1 if np.ndim(radius) else radius)

    def run(x: Any) -> Any:
        t = within(x * (1 / radius), -1, 1, hints.START, (1 + gap / 4) / 2)
        factor = t * radius if np.ndim(radius) else t  # it has levels to spare
        return within(factor * composed(t, stages), -error * radius, radius * (1 + error), hints.RESULT)

    return Method(run, error * radius, described(stages, 1))


def _goldschmidt(
    ratio: float, tolerance: float
) -> tuple[list[float], list[float], list[tuple[float, float]]]:
    """Before each round and after the last: the spread of u, its middle, and its limits."""
    spreads = [(1 - ratio) / (1 + ratio)]  # u lies within middle * (1 -+ spread)
    while len(spreads) < 3 or spreads[-1] > max(tolerance, MIN_TOLERANCE):
        spreads.append(spreads[-1] ** 2 / (2 - spreads[-1] ** 2))
    middles = [1.0]
    for spread in spreads[-2::-1]:
        middles.insert(0, math.sqrt(middles[0] / (1 - spread**2 / 2)))
    limits = [(m * (1 - s), m * (1 + s)) for m, s in zip(middles, spreads, strict=True)]
    return spreads, middles, limits


def mean(total: Any, weight: Any, near: float, far: float, tolerance: float) -> Any:
    """total / weight, for a weight between `near` and `far` and a quotient within [-1, 1].

    Both take each factor of Goldschmidt's iteration. Intervals would overstate the noise of total * (1 / weight).
    """
    _, middles, limits = _goldschmidt(near / far, tolerance)
    u, y = within(weight * (limits[0][1] / far), *limits[0], hints.START, 0.5), total * (limits[0][1] / far)
    for middle, before, after in zip(middles, limits, limits[1:], strict=False):
        factor = 2 * middle - u
        u, y = within(u * factor, *after), within(y, -before[1], before[1], hints.RESULT) * factor
    return y


def reciprocal(near: Any, far: Any, tolerance: float, start: str = hints.START) -> Method:
    """Goldschmidt's iteration, for x between `near` and `far` from zero, to a relative `tolerance`.

    Each round takes u in [a, b] to u (a + b - u), in one level. That matches the best polynomial of the same depth,
    with two products a level. The start is scaled so that the last u is about 1, and no round needs a factor.
    """
    spreads, middles, limits = _goldschmidt(float(np.min(near / far)), tolerance)
    scale = limits[0][1] / far

    def run(x: Any) -> Any:
        u = within(x * scale, *limits[0], start, 0.5)
        y = 2 * middles[0] - u
        factor = y
        for middle, (low, high) in zip(middles[1:-1], limits[1:-1], strict=True):
            y = within(y, low / limits[0][1], high / limits[0][0])
            u = within(u * factor, low, high)
            factor = 2 * middle - u
            y = y * factor
        return within(y, limits[-1][0] / limits[0][1], limits[-1][1] / limits[0][0], hints.RESULT) * scale

    rounds = len(spreads) - 1
    text = f"Goldschmidt's iteration, degree {2**rounds - 1} in {rounds} levels"
    return Method(run, spreads[-1] / np.abs(near), text, rounds)


def inverse_root(near: Any, far: Any, tolerance: float) -> Method:
    """Newton's iteration for x ** -0.5, with the best step for what is left of the interval, in two levels each."""
    lows = [float(np.min(near / far))]  # z = x * y ** 2 lies in [low, 1]
    rounds: list[tuple[float, float]] = []
    while len(rounds) < 2 or 1 - math.sqrt(lows[-1]) > max(tolerance, MIN_TOLERANCE):
        top = 1 + math.sqrt(lows[-1]) + lows[-1]
        rounds.append((top, 27 / (4 * top**3)))
        lows.append(min(rounds[-1][1] * (top - 1) ** 2, 1.0))

    def run(x: Any) -> Any:
        z, y, largest = within(x * (1 / far), lows[0], 1, hints.START, 0.4), None, 1.0
        for (top, gain), low in zip(rounds, lows[1:], strict=True):
            factor = top - z
            largest = min(largest * math.sqrt(gain) * top, lows[0] ** -0.5)
            scaled = factor * math.sqrt(gain)
            y = within(scaled if y is None else y * scaled, 0, largest)
            z = within((z * gain) * within(factor * factor, 0, top**2), low, 1)
        return within(y, math.sqrt(lows[-1]), lows[0] ** -0.5, hints.RESULT) * far**-0.5

    text = f"Newton's iteration, {len(rounds)} rounds of degree 3 in {2 * len(rounds)} levels"
    return Method(run, (1 - math.sqrt(lows[-1])) / np.sqrt(near), text, 2 * len(rounds))
