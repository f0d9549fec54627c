"""Flooding a result that others will see."""

import dataclasses
import math
import numbers
import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy

from fhejax.errors import InputError, RangeError

_TAIL = 5  # deviations that the noise hardly ever passes


@dataclasses.dataclass(frozen=True)
class Release:
    """How to hide a decryption's error, which depends on the secret key, under fresh Gaussian noise.

    `error_bound` bounds that error in every entry: use `program.estimated_error`. `bits` is the statistical
    security, over `queries` releases under one key.
    """

    error_bound: float
    _: dataclasses.KW_ONLY
    bits: int = 30
    queries: int = 1

    def __post_init__(self) -> None:
        bound = self.error_bound
        if isinstance(bound, bool) or not isinstance(bound, numbers.Real) or not 0 < bound < math.inf:
            raise InputError(
                f"error_bound is a positive number, not {self.error_bound!r}. Use program.estimated_error, which "
                "needs a range on every argument."
            )
        object.__setattr__(self, "error_bound", float(bound))
        if not 1e-100 <= self.error_bound <= 1e100:
            raise InputError(f"error_bound lies between 1e-100 and 1e100, not at {bound!r}.")
        for name, most in (("bits", 256), ("queries", 2**64)):
            if not isinstance(value := getattr(self, name), numbers.Integral) or not 1 <= int(value) <= most:
                raise InputError(f"{name} is a whole number from 1 to {most}, not {value!r}.")
            object.__setattr__(self, name, int(value))  # a NumPy integer would wrap, and shrink the noise

    def deviation(self, count: int) -> float:
        """The noise's standard deviation when `count` real numbers are released at a time."""
        return math.sqrt(24 * self.queries * count) * 2 ** (self.bits / 2) * self.error_bound

    def flood(self, arrays: Sequence[np.ndarray], ranges: Sequence[Any]) -> list[np.ndarray]:
        """The arrays with noise added, or an error if it would leave nothing of one of them."""
        deviation = self.deviation(max(sum(x.size * (1 + np.iscomplexobj(x)) for x in arrays), 1))
        flooded = [
            _noisy(x.real, deviation) + 1j * _noisy(x.imag, deviation)
            if np.iscomplexobj(x)
            else _noisy(x, deviation)
            for x in arrays
        ]
        for array, bounds in zip(flooded, ranges, strict=True):
            # With no public range, go by the flooded values: the raw ones must not decide anything.
            size = max(np.max(np.abs(end), initial=0) for end in bounds or [array])
            if array.size and _TAIL * deviation >= size:
                raise RangeError(
                    f"releasing this result at {self.bits} bits takes noise of deviation {deviation:.2g}, and its "
                    "values are no larger, so no precision would remain.\n  Compile with a smaller atol=, release "
                    "fewer numbers, or lower bits= or queries=."
                )
        return flooded


def _noisy(x: np.ndarray, deviation: float) -> np.ndarray:
    """x plus noise from the operating system, on a grid so coarse that float64's low bits carry nothing."""
    words = np.frombuffer(secrets.token_bytes(8 * x.size), np.uint64).reshape(x.shape)
    tail = ((words >> np.uint64(1)).astype(np.float64) + 0.5) * 2.0**-64
    noise = deviation * scipy.special.ndtri(tail) * np.where(words & np.uint64(1), 1, -1)
    grid = 2.0 ** math.floor(math.log2(deviation) - 2)
    return np.asarray(np.round((x + noise) / grid) * grid + 0.0)
