"""Chebyshev series apart from ciphertexts: their values in the clear, and the order of their products."""

import abc
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.polynomial.chebyshev import chebval

_CACHED = 1 << 12  # so many values, and their baby steps, stay in the processor's cache throughout a series
_LONG, _MANY = 12, 1 << 10  # coefficients and values from which baby steps pay in the clear


def evaluate(t: Any, coefficients: Any) -> np.ndarray:
    """The sum of coefficients[k] * T_k(t). Further axes of the coefficients broadcast against t."""
    t, series = np.asarray(t), np.asarray(coefficients)
    if series.size > len(series) or series.ndim > t.ndim + 1 or t.size < _MANY:
        return chebval(t, series, tensor=False)
    series, values = series.ravel(), t.ravel().astype(np.result_type(t, float), copy=False)
    step, terms = (_by_baby_steps, _table(series)) if len(series) >= _LONG else (chebval, series)
    parts = np.array_split(values, max(t.size // _CACHED, 1))
    return np.concatenate([step(part, terms) for part in parts]).reshape(t.shape)


def _table(series: np.ndarray) -> np.ndarray:
    """The same series as the sum of table[j, i] * T_(j * width) * T_i."""
    width = round(len(series) ** 0.5)
    table = np.pad(series.astype(np.result_type(series, float)), (0, -len(series) % width)).reshape(-1, width)
    for j in range(len(table) - 1, 0, -1):
        table[j - 1, 1:] -= table[j, :0:-1]
        table[j, 1:] *= 2
    return table


def _by_baby_steps(t: np.ndarray, table: np.ndarray) -> np.ndarray:
    powers, twice = np.empty((table.shape[1] + 1, len(t)), t.dtype), 2 * t
    powers[0], powers[1] = 1, t
    for k in range(2, len(powers)):
        np.multiply(twice, powers[k - 1], out=powers[k])
        powers[k] -= powers[k - 2]
    # Real coefficients act on the real and the imaginary parts alike.
    sums = (table @ powers[:-1].view(float)).view(t.dtype) if np.isrealobj(table) else table @ powers[:-1]
    twice = 2 * powers[-1]
    for j in range(len(sums) - 1, 1, -1):  # Clenshaw's recurrence, in place
        sums[j - 2] -= sums[j]
        sums[j - 1] += np.multiply(twice, sums[j], out=sums[j])
    return sums[0] + powers[-1] * sums[1]


def limit(coefficients: np.ndarray) -> np.ndarray:
    """A bound on each column's real series over [-1, 1]. On 4n Chebyshev points it reaches cos(pi / 8) of that."""
    values = np.fft.rfft(np.asarray(coefficients, float), 16 * len(coefficients), axis=0)[1::2].real
    return np.abs(values).max(axis=0) / np.cos(np.pi / 8)


def trimmed(series: np.ndarray) -> np.ndarray:
    """Without the highest terms that are zero, but with its constant."""
    return series[: 1 + np.flatnonzero(series.reshape(len(series), -1).any(axis=1)).max(initial=0)]


class Recursion(abc.ABC):
    """Baby steps and giant steps, in ceil(log2(degree + 1)) levels. A subclass does the arithmetic.

    The first axis of a series counts its terms. `levels` is how many a sum may take, its last product included, and
    `target` is whatever else a subclass asks of that sum.
    """

    def __init__(self, t: Any, babies: int) -> None:
        self._powers, self._babies = {1: t}, babies

    def power(self, k: int) -> Any:
        """T_k, in ceil(log2 k) levels."""
        if k not in self._powers:
            high = 1 << (k - 1).bit_length() - 1
            self._powers[k] = self.next_power(high, k - high)
        return self._powers[k]

    def sum(self, series: np.ndarray, levels: int, target: Any = None) -> Any:
        """The value of the series."""
        series = trimmed(series)
        degree = len(series) - 1
        # The highest terms have no level to spare for their coefficients, so they split below the baby steps too.
        if degree < self._babies and max(degree - 1, 0).bit_length() < levels:
            used = [k for k in range(1, degree + 1) if series[k].any()] or [1]
            total, rest = (
                self.weighted(used, series[used] if degree else 0 * series, levels, target),
                series[:1],
            )
        else:  # T_(g + k) = 2 * T_g * T_k - T_(g - k)
            giant = 1 << degree.bit_length() - 1
            higher, rest = series[giant + 1 :], series[:giant].copy()
            rest[giant - len(higher) :] -= higher[::-1]
            if degree == giant:
                total = self.scaled(giant, series[giant], levels, target)
            else:
                quotient = np.concatenate([series[giant : giant + 1], 2 * higher])
                total = self.product(functools.partial(self.sum, quotient, levels - 1), giant, levels, target)
        if rest[1:].any():
            total = self.add(total, self.sum(rest, levels, target))
        elif rest[0].any():
            total = self.shifted(total, rest[0])
        return self.marked(total, series)

    @abc.abstractmethod
    def next_power(self, high: int, low: int) -> Any:
        """T_(high + low) = 2 * T_high * T_low - T_(high - low)."""

    @abc.abstractmethod
    def scaled(self, k: int, weight: Any, levels: int, target: Any) -> Any:
        """weight * T_k."""

    @abc.abstractmethod
    def product(self, quotient: Callable[[Any], Any], k: int, levels: int, target: Any) -> Any:
        """T_k times the value that `quotient` gives for a target of its own."""

    @abc.abstractmethod
    def add(self, x: Any, y: Any) -> Any:
        """The sum of two values."""

    @abc.abstractmethod
    def shifted(self, x: Any, y: Any) -> Any:
        """The sum of a value and a clear constant y."""

    def weighted(self, used: list[int], weights: np.ndarray, levels: int, target: Any) -> Any:
        """The sum of weights[i] * T_used[i]."""
        terms = (self.scaled(k, weight, levels, target) for k, weight in zip(used, weights, strict=True))
        return functools.reduce(self.add, terms)

    def marked(self, x: Any, series: np.ndarray) -> Any:
        """x, which is the value of this series."""
        return x
