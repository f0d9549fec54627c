"""What the methods of ordering share. Each works along the last axis, on entries that are scaled to [0, 1]."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from fhejax.compiler.ops.composites import Fits, Operand, Result

BLOCK = 256  # entries
_FAR = 32  # times the width of the entries that can win


class Rows(NamedTuple):
    """`low + width * u`, with the axis to be ordered last. The width is negative where that turns the order round."""

    u: Any
    low: np.ndarray
    width: np.ndarray
    error: np.ndarray

    @classmethod
    def of(cls, x: Operand, axis: int, descending: bool) -> "Rows":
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


def differences_of(u: Any) -> Any:
    """Each entry less each other. Summing a diagonal turns a column into a row with far fewer keys than a transpose."""
    column = u[..., :, None]
    return column - (column * np.eye(u.shape[-1])).sum(-2)[..., None, :]


def padded(u: Any, multiple: int, filling: float) -> Any:
    """To a multiple of this length."""
    return lax.pad(u, filling, [(0, 0, 0)] * (u.ndim - 1) + [(0, -u.shape[-1] % multiple, 0)])


def knockout(fits: Fits, u: Any, left: int, reach: float, size: Callable[[Any, float], Any]) -> Any:
    """The least of each class of entries modulo `left`. All of them stay within `reach` of 1/2.

    `size(x, width)` is |x| for a range of that width. Values fill (-1, 1), where a bootstrap is most precise, and are
    joined about their middle, so that a bound on the noise counts each side once.
    """
    v = (u - 0.5) * (1 / reach)
    while (half := v.shape[-1] // 2) >= left:
        first, second = v[..., :half], v[..., half:]
        v = fits.within((first + second - size(first - second, 1 / reach)) * 0.5, -1.0, 1.0)
    return v * reach + 0.5


def without_far_losers(x: Operand, axis: int, sign: float) -> Operand:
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
