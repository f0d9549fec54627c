"""An array of the fitted program, with its range, the error that fits have left in it, and its values on samples."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from fhejax.compiler.ops.ranges import Ball

FITTED, EXACT, PERTURBED = range(3)


class Envelope(NamedTuple):
    """An array's least and largest values, `[groups, *shape]`, in a few groups of so many `samples` in all."""

    lows: np.ndarray
    highs: np.ndarray
    samples: int

    def through(self, function: Callable[[np.ndarray], np.ndarray]) -> "Envelope | None":
        """About that of an elementwise function of the array, from a few points between the ends."""
        with np.errstate(all="ignore"):
            values = function(np.linspace(self.lows, self.highs, 5, dtype=float))
        return (
            Envelope(values.min(axis=0), values.max(axis=0), self.samples)
            if np.isfinite(values).all()
            else None
        )


class Unmasked(NamedTuple):
    """The range of an array while no entry is masked. Unless it `is_sure`, the mask may be an ordinary term."""

    ball: Ball
    is_sure: bool


@dataclasses.dataclass(eq=False)
class Tracked:
    """An array `x` of the new program. `ball` holds both it and the exact value, which is within `error` of it.

    `runs[way, sample]` is its value on each sample: as FITTED, as EXACT, and PERTURBED by every fit's whole error
    with random signs. Each field is None where nothing is known.
    """

    x: Any
    ball: Ball | None
    error: Any = 0.0
    runs: Any = None
    known: np.ndarray | None = None
    is_encrypted: bool = False
    unmarked: Any = None  # for an assumed range: x before the mark, which a fit checks by itself
    degree: int | None = None  # what `fhe.approximate` has asked for the functions of x
    own_error: Any = None  # of the fit that gave x
    between: tuple[Any, "Tracked"] | None = None  # what x is the difference of; the first as a weak reference
    gap: float | None = None  # the least difference that steps have to see, in x and what is made from it
    unmasked: Unmasked | None = None  # if a mask at run time makes x far wider than its data
    grid: Any = None  # the `grids.Grid` on which the exact value lies
    envelope: Envelope | None = None  # of more samples than those of `runs`
    leeway: float = 1.0  # the factor on the error that `atol` allows the functions of x

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of x."""
        return self.x.shape

    @property
    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and the highest value of each entry; infinite where they are unknown."""
        if self.ball is None or not np.isfinite(self.ball.magnitude):
            return np.full(self.shape, -np.inf), np.full(self.shape, np.inf)
        low, high = (np.broadcast_to(end, self.shape) for end in self.ball.ends)
        return low, high

    @property
    def sizes(self) -> np.ndarray:
        """The largest absolute value of each entry: on the samples if there are any, and else at worst."""
        if self.runs is None:
            return np.abs(self.ends).max(axis=0)
        return np.max([np.abs(way).max(axis=0) for way in distinct(self.runs)], axis=0)

    def replace(self, **changes: Any) -> "Tracked":
        """A copy with these fields changed."""
        return dataclasses.replace(self, **changes)

    def cast(self, dtype: Any) -> "Tracked":
        """The same numbers in another type."""
        if self.x.dtype == dtype:
            return self
        if self.known is not None:
            return constant(self.known.astype(dtype))
        return self.replace(x=lax.convert_element_type(self.x, dtype), unmarked=None)

    def wide(self) -> "Tracked":
        """In float64 or complex128."""
        return self.cast(np.dtype(complex if self.x.dtype.kind == "c" else float))

    def confined(self, low: Any, high: Any) -> "Tracked":
        """With its ball cut to these limits."""
        return self.replace(ball=Ball.between(*(np.clip(end, low, high) for end in self.ends)))


def constant(value: Any) -> Tracked:
    """A known array."""
    value = np.asarray(value)
    return Tracked(value, Ball.point(value), known=value)


def settled(v: Tracked) -> Tracked:
    """v taken as exact, where no result depends on its value."""
    return v.replace(
        error=0.0, runs=None if v.runs is None else np.broadcast_to(v.runs[FITTED], v.runs.shape)
    )


def distinct(runs: np.ndarray) -> np.ndarray:
    """The runs in only one way, if all three are that one by broadcasting, as they are before any fit."""
    return runs[:1] if runs.strides[0] == 0 else runs


def capped(error: Any, ball: Ball | None) -> Any:
    """No error exceeds the width of a ball that holds both values."""
    if ball is None or not np.isfinite(ball.magnitude):
        return error
    with np.errstate(over="ignore"):  # a mask may fill with the largest float
        return 2 * ball.radius if error is None else np.fmin(error, 2 * ball.radius)
