"""Entries far beyond all others, as a mask of -1e9 makes them. One fit for all would not see the others."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from fhejax.compiler.approximation.chains import RELU, STEPS, Node, X
from fhejax.compiler.approximation.tracking import EXACT, Tracked, Tracker

_FAR = 32  # times the largest other entry


def fitted_apart(
    tracker: Tracker, base: Tracked, node: Node, fit: Callable[[Tracked, Node], Tracked]
) -> Tracked | None:
    """node(base) with the far entries left out of the fit, if their ranges alone decide their results."""
    low, high = base.ends
    by_sign = node is RELU or (node.op in STEPS and node.parts == (X,))
    decided = (low == high) | (by_sign & ((low > 0) | (high < 0)))
    if not decided.any() or decided.all() or base.degree is not None or base.unmarked is not None:
        return None
    sizes = base.sizes
    far = decided & (sizes > _FAR * sizes[~decided].max())
    known, passed = np.where(far, node(low), 0.0), far & (low > 0) & (node is RELU)
    if not far.any() or not np.isfinite(known).all():
        return None
    usual = (low + high) / 2 if base.runs is None else base.runs[EXACT, 0]
    part = fit(tracker.call(lambda x: jnp.where(far, usual[~decided][0], x), base), node)
    result = tracker.call(lambda x, y: jnp.where(passed, x, jnp.where(far, known, y)), base, part)
    return result.replace(own_error=None if part.own_error is None else np.where(far, 0.0, part.own_error))


def without_infinities(tracker: Tracker, x: Tracked, axes: tuple[int, ...], sign: float) -> Tracked:
    """x with a far number for each entry that is known to be -sign * inf, as `max(x, where=)` spells a mask.

    It has the same maximum (or minimum, for a negative sign) over `axes`, at the same place.
    """
    if x.ball is None:
        return x
    lost = np.broadcast_to(x.ball.centre == -sign * np.inf, x.shape) & np.isfinite(x.ball.radius)
    if not lost.any() or lost.all(axes).any():
        return x
    filling = -sign * _FAR**2 * (1 + np.where(lost, 0, x.ball.sizes).max())
    return tracker.call(lambda x: jnp.where(lost, filling, x), x) if np.isfinite(filling) else x
