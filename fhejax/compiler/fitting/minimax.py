"""Finding polynomials: for a chain on an interval, and for the stages of a sign function."""

import dataclasses
import functools
import itertools
import math

import numpy as np
import scipy
from numpy.polynomial.chebyshev import chebder, chebpts1, chebroots, chebval, chebvander

from fhejax.compiler.fitting.chains import STEPS, Chain

MAX_DEGREE = 1023
_GRID = chebpts1(8192)
_BETWEEN = 1.02  # an error of degree 1024 can be so much larger between two points of the grid
_MAX_REMEZ = 255
HEADROOM = 1 + 2.0**-10  # between two stages of a sign, for the noise
# A stage dips, far from zero, as low as it is at the start of its interval. From a smaller start the dips would be
# lost in rounding and noise, and the stage would be hardly any steeper.
_LEAST_START = 2.0**-13
# A long series holds this far, since it would explode between the end of its interval and where a guard can tell.
_BEYOND = 1 + 2.0**-14
_FINE, _BLUR = (
    1 << 15,
    0.3,
)  # steps in the angle for a long series; the width of its weight's peak, times its degree


@dataclasses.dataclass(frozen=True, eq=False)
class Survey:
    """A chain's `values` at the sorted `points` of [-1, 1], which stands for its interval.

    The points include every zero of every step, so a spike, a kink or a pole cannot hide between them.
    """

    points: np.ndarray
    values: np.ndarray
    series: np.ndarray
    is_kinked: bool

    @property
    def is_finite(self) -> bool:
        """Whether it has a value everywhere."""
        return bool(np.isfinite(self.values).all())

    @functools.cached_property
    def steepest(self) -> tuple[float, float]:
        """The largest slope on [-1, 1], and how far along it is, from 0 to 1."""
        slopes = np.abs(np.diff(self.values)) / np.maximum(np.diff(self.points), 1e-9)
        return float(slopes.max()), float(self.points[slopes.argmax()] + 1) / 2

    @functools.cached_property
    def tails(self) -> np.ndarray:
        """By degree: about the error of truncating the series."""
        return np.cumsum(np.abs(self.series[:0:-1]))[::-1] * _BETWEEN

    def least_degree(self, tolerance: float) -> int:
        """From which a fit may be within `tolerance`. The best is only a few times better than the truncated series."""
        return int(np.count_nonzero(self.tails > 4 * tolerance))

    def change(self, step: float) -> float:
        """The most that a monotone chain changes over `step`. At a root that is far less than its slope suggests."""
        rises = np.diff(self.values)
        if rises.min() < 0 < rises.max():
            return math.inf
        shifted = (np.interp(self.points + way, self.points, self.values) for way in (-step, step))
        return _BETWEEN * max(float(np.abs(values - self.values).max()) for values in shifted)


@dataclasses.dataclass(frozen=True, eq=False)
class Fit:
    """Chebyshev coefficients on [-1, 1], and their largest error."""

    coefficients: np.ndarray
    error: float


@functools.lru_cache(maxsize=128)
def survey(node: Chain, low: float, high: float, floor: float = -math.inf) -> Survey:
    """The chain on [low, high]. Below `floor` it keeps the value that it has there."""
    middle, half = low / 2 + high / 2, high / 2 - low / 2
    grid = np.concatenate([[low], middle + half * _GRID, [high]])
    steps = node.values(np.maximum(grid, floor))
    zeros, is_kinked = _zeros(node, grid, steps)
    x = np.concatenate([grid, zeros, zeros[1:] / 2 + zeros[:-1] / 2])
    values, order = node(np.maximum(x, floor)), np.argsort(x, kind="stable")
    with np.errstate(all="ignore"):
        series = scipy.fft.dct(steps[node][-2:0:-1]) / len(_GRID)
    series[0] /= 2
    return Survey(np.clip((x[order] - middle) / half, -1, 1), values[order], series, is_kinked or floor > low)


def _switches(steps: dict[Chain, np.ndarray]) -> np.ndarray:
    """A row for each step: what changes sign where it has a zero or, for a maximum, a kink."""
    with np.errstate(all="ignore"):
        return np.array([steps[s.parts[0]] - steps[s.parts[1]] if s.op == "max" else steps[s] for s in steps])


def _zeros(node: Chain, grid: np.ndarray, steps: dict[Chain, np.ndarray]) -> tuple[np.ndarray, bool]:
    """The points on both sides of each change of sign, and whether the chain has a kink, a jump or a root of 0."""
    signs = np.sign(_switches(steps))
    rows, columns = np.nonzero((signs[:, 1:] != signs[:, :-1]) & ~np.isnan(signs[:, 1:] * signs[:, :-1]))
    left, right = grid[columns], grid[columns + 1]
    for _ in range(64 if len(rows) else 0):
        middle = left / 2 + right / 2
        same = np.sign(_switches(node.values(middle))[rows, np.arange(len(rows))]) == signs[rows, columns]
        left, right = np.where(same, middle, left), np.where(same, right, middle)
    kinked = any(node.steps[row].op in ("max", *STEPS) for row in rows)
    for step in node.steps:
        exponents = step.param if step.op == "product" else [1 / 3] * (step.op == "cbrt")
        for part, exponent in zip(step.parts, exponents, strict=False):
            sizes = np.abs(steps[part])
            kinked |= bool(exponent > 0 and exponent % 1 and sizes.min() < 1e-4 * sizes.max())
    return np.unique([*left, *right, *[0.0] * bool(grid[0] < 0 < grid[-1])]), kinked


@functools.lru_cache(maxsize=256)
def fit_within(found: Survey, tolerance: float, limit: int) -> Fit | None:
    """A polynomial within `tolerance` that takes the fewest levels, if one has a degree up to `limit`."""
    least, degree = found.least_degree(tolerance), int(np.count_nonzero(found.tails > tolerance))
    for lower in (2**bits - 1 for bits in range(1, 9)):
        if least <= lower < degree and lower <= limit and (fit := fit_at(found, lower)).error <= tolerance:
            return fit
    for candidate in (degree, 2 ** degree.bit_length() - 1):
        if candidate <= limit and (fit := _measured(found, found.series[: candidate + 1])).error <= tolerance:
            return fit
    return None


@functools.lru_cache(maxsize=256)
def fit_at(found: Survey, degree: int) -> Fit:
    """About the best polynomial of this degree."""
    start = found.series[: degree + 1]
    if degree > _MAX_REMEZ:
        return _measured(found, start)
    return _measured(found, _remez(chebvander(found.points, degree), found.values, start))


def _measured(found: Survey, coefficients: np.ndarray) -> Fit:
    """Without the terms that an even or odd function lacks, and that only rounding has put in."""
    size = np.abs(coefficients).max()
    kept = np.where(np.abs(coefficients) > 1e-15 * size, coefficients, 0.0)
    for parity in (0, 1):
        if np.abs(found.series[2 - parity :: 2]).max() <= 1e-14 * size:
            kept[2 - parity :: 2] = 0
    kept = kept[: np.flatnonzero(kept).max(initial=0) + 1]
    return Fit(kept, _BETWEEN * float(np.abs(chebval(found.points, kept) - found.values).max()))


def _remez(basis: np.ndarray, values: np.ndarray, start: np.ndarray) -> np.ndarray:
    """The exchange algorithm, from a least-squares fit. It returns the best that it has met."""
    best, least, current, count = start, math.inf, start, len(start) + 1
    for _ in range(30):
        errors = basis @ current - values
        if (worst := np.abs(errors).max()) < least:
            best, least = current, worst
        cuts = [0, *np.flatnonzero(np.diff(errors > 0)) + 1, len(errors)]
        if not count < len(cuts) <= 4 * count + 64:  # what is left is rounding
            break
        peaks = [a + int(np.abs(errors[a:b]).argmax()) for a, b in itertools.pairwise(cuts)]
        while len(peaks) > count:  # drop the smallest, and keep the signs alternating
            sizes = np.abs(errors[peaks])
            at = int(sizes.argmin())
            if len(peaks) == count + 1 or at in (0, len(peaks) - 1):
                del peaks[0 if sizes[0] < sizes[-1] else -1]
            else:
                first = at - 1 if sizes[at - 1] < sizes[at + 1] else at
                del peaks[first : first + 2]
        if np.abs(errors[peaks]).min() > (1 - 1e-6) * worst:
            break
        try:
            system = np.column_stack([basis[peaks], (-1.0) ** np.arange(count)])
            current = np.linalg.solve(system, values[peaks])[:-1]
        except np.linalg.LinAlgError:
            break
    return best


@functools.cache
def relu_series(degree: int) -> Fit:
    """A relu on [-1, 1], by least squares with the weight 1 / |t|. It has no odd term but the first.

    An argument may spread over any share of its interval, and that weight counts all such scales alike. So errors
    cancel in a sum, where those of a truncated series add up near the kink. The largest is not far above the least
    possible, and unlike that one's they fade away from the kink.
    """
    sizes = np.abs(np.cos(np.linspace(0, np.pi, _FINE + 1)))
    weights, even = 1 / (sizes + _BLUR / degree), np.arange(0, degree + 1, 2)
    moments, wanted = (scipy.fft.dct(x, 1) for x in (weights, weights * sizes / 2))
    gram = (moments[even[:, None] + even] + moments[np.abs(even[:, None] - even)]) / 2
    series = np.zeros(even[-1] + 1)
    series[even] = scipy.linalg.solve(gram, wanted[even], assume_a="pos")
    error = np.abs(np.fft.rfft(series, 2 * _FINE).real - sizes / 2).max()
    values = _BEYOND * chebval(chebpts1(len(series)) / _BEYOND, series)
    series[even] = scipy.fft.dct(values)[even] / len(series)
    series[:2] = series[0] / 2, 0.5
    return Fit(series, _BETWEEN * float(error))


@functools.lru_cache(maxsize=64)
def sign_stages(gap: float, tolerance: float) -> tuple[tuple[np.ndarray, ...], float]:
    """Odd polynomials whose composition is the sign for gap <= |t| <= 1, and its error, at most `tolerance`.

    Each is the best of its degree on what the one before leaves, and all but the last map [-1, 1] into itself.
    """
    stages: list[np.ndarray] = []
    while True:
        start = max(gap, _LEAST_START)
        points = np.sqrt(start**2 + (1 - start**2) * (1 - np.cos(np.linspace(0, np.pi, 8192))) / 2)
        for degree in (3, 7, 15):
            basis, ones = chebvander(points, degree)[:, 1::2], np.ones(len(points))
            coefficients = np.zeros(degree + 1)
            coefficients[1::2] = _remez(basis, ones, np.linalg.lstsq(basis, ones)[0])
            turns = np.clip(chebroots(chebder(coefficients)).real, gap, 1)
            values = chebval([gap, *turns, 1], coefficients)
            if (error := _BETWEEN * np.abs(values - 1).max()) <= tolerance:
                return (*stages, coefficients), float(error)
            if degree == 7 and error < 1e-2:  # degree 15 would be ill-conditioned on so short an interval
                break
        stages.append(coefficients / (values.max() * HEADROOM))
        gap = values.min() / (values.max() * HEADROOM)
