"""Bootstraps of values whose slots differ much in size.

A bootstrap errs in every slot by a share of the largest. So such a value is scaled to one size before it, and back
after it. That takes a level on each side, which placement weighs against bootstrapping where the value is even: just
past the linear step that would otherwise have taken the factors into its weights.
"""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fhejax._jax import JaxprEqn, Var
from fhejax.circuits.bootstrapping import LEAST_BOUND
from fhejax.compiler.analysis.bounds import EVEN_BITS, ZERO
from fhejax.compiler.analysis.channels import pooled
from fhejax.compiler.analysis.placement import NoPlacement, Vertex, place
from fhejax.compiler.ir import slots
from fhejax.compiler.ops.ranges import Ball

# The smallest slot has about 19 bits. A loss above EVEN_BITS is mended if that takes no further bootstrap. These are
# the loss that is mended at any price, and the most that the factors' own precision lets them mend.
_RUINOUS, _MOST = 12, 28
_LONG = 256  # coefficients


class Evened(NamedTuple):
    """A value times these powers of two is at most `bound` in every slot."""

    factors: np.ndarray
    bound: float


def place_evened(
    nodes: Sequence[Vertex], balls: Sequence[Ball | None], top: int
) -> tuple[Sequence[Vertex], set[int], dict[int, Evened]]:
    """As `place`, with the graph that it was done on, and the factors of the chosen nodes that are uneven."""
    chosen = place(nodes, top)
    worst = max((np.ptp(_extent(balls[i])) for i in chosen), default=0)
    if worst > EVEN_BITS:
        extents = {key: _extent(ball) for key, ball in {id(ball): ball for ball in balls}.items()}
        scaled = [
            dataclasses.replace(node, entry=1 + (_bound(extent) > 1), after=1)
            if np.ptp(extent := extents[id(ball)]) > EVEN_BITS
            else node
            for node, ball in zip(nodes, balls, strict=True)
        ]
        with contextlib.suppress(NoPlacement):
            other = place(scaled, top)
            if worst > _RUINOUS or sum(nodes[i].size for i in other) <= sum(nodes[i].size for i in chosen):
                return scaled, other, {i: _evened(balls[i]) for i in other if scaled[i].after}
    return nodes, chosen, {}


def from_long_series(eqns: Sequence[JaxprEqn]) -> set[Var]:
    """Values that are not worth evening, since a series has left as much noise in every slot as a bootstrap would.

    Scaling a small slot up would only magnify that noise, which then spills into the other ciphertext of a pair.
    """
    found = set[Var]()
    for eqn in eqns:
        is_long = eqn.primitive is slots.series_p and len(eqn.params["coefficients"]) > _LONG
        if is_long or (eqn.primitive in (slots.within_p, slots.add_plain_p) and eqn.invars[0] in found):
            found.add(eqn.outvars[0])
    return found


def _sizes(ball: Ball) -> np.ndarray:
    """Of each slot, up to the least that is worth scaling; NaN in those that hold zero."""
    sizes = ball.sizes
    least = max(LEAST_BOUND, sizes.max() / 2**_MOST)
    return np.where(sizes > ZERO * sizes.max(), np.maximum(sizes, least), np.nan)


def _bits(sizes: Any) -> Any:
    return np.ceil(np.log2(sizes) - 1e-6)


def _extent(ball: Ball | None) -> tuple[float, float]:
    """The bits of the smallest slot and of the largest."""
    if ball is None or not 0 < ball.magnitude < math.inf:
        return 0, 0
    sizes = _sizes(ball.distinct)
    return _bits(np.nanmin(sizes)), _bits(np.nanmax(sizes))


def _bound(extent: tuple[float, float]) -> float:
    """Midway, so that the factors on neither side are too small to encode well."""
    return 2.0 ** float(sum(extent) // 2)


def _evened(ball: Any) -> Evened:
    """Each bit of a slot's number is an axis to pool along, so the factors repeat as the channels do."""
    bits, bound = _bits(_sizes(ball)), _bound(_extent(ball))
    *stack, period = bits.shape
    sizes = 2.0 ** bits.reshape(*stack, *[2] * (period.bit_length() - 1))
    shared = pooled(0 * sizes, sizes)[1]
    factors = np.broadcast_to(bound / np.where(np.isnan(shared), np.nanmax(sizes), shared), sizes.shape)
    return Evened(slots.shortest(factors.reshape(bits.shape)), bound)
