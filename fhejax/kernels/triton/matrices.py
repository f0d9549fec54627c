"""Linear transforms by baby and giant steps, as sequences of launches."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from fhejax import ring
from fhejax.kernels.triton import product_steps, steps, tuning
from fhejax.kernels.triton.plans import Arithmetic
from fhejax.kernels.triton.product_steps import Switch
from fhejax.kernels.triton.switching import (
    arithmetic_for,
    digit_factors,
    divided,
    quotient_coefficients,
    raised_digits,
    rotation,
    scaled_component,
    switched,
)
from fhejax.ring import Gadget


def _inner_sums(
    arithmetic: Arithmetic, gadget: Gadget, x: Array, diagonals: Array, elements: Array, keys: Sequence[Array]
) -> Array:
    """For each giant step, the sum of its diagonals times the baby steps of P * x, modulo QP."""
    _, giants, count = diagonals.shape[:3]
    babies = [Switch(None, addends=2, factor=gadget.p.modulus)] * (count - len(keys))
    babies += [rotation(key, gadget, i) for i, key in enumerate(keys)]
    if keys:
        scaled = scaled_component(arithmetic, gadget, x, 1)
        if tuning.joins_baby_steps(len(keys), giants, len(gadget.digits)):
            digits = steps.finish_forward(arithmetic, *raised_digits(arithmetic, gadget, scaled, own=True))
            return product_steps.rotated_products(arithmetic, gadget, digits, x, diagonals, elements, keys)
        terms = switched(arithmetic, gadget, scaled, babies, x=x, elements=elements)
    else:
        terms = product_steps.key_products(arithmetic, gadget, x, babies, transform=False, x=x)
    return product_steps.plain_products(arithmetic, gadget.qp.primes, terms, diagonals, "contiguous")


def scratch(x: Any, diagonals: Any, *_: Any, gadget: Gadget, **params: Any) -> int:
    """About the most bytes that one item of a batch holds at a time: tens of times its own size."""
    (matrices, each, babies), digits = diagonals.shape[-5:-2], len(gadget.digits)
    giants = matrices * each
    stored = 0 if tuning.joins_baby_steps(babies - params["baby_zero"], giants, digits) else babies
    copies = 1 if tuning.joins_key_product(arithmetic_for(gadget.qp), 1 << 32) else 2
    moving = min(giants - matrices * params["giant_zero"], tuning.GIANTS_TOGETHER)
    polynomials = 2 * giants + max(
        2 * (stored + digits), (digits + max((copies - 1) * digits, 2)) * moving + 2
    )
    return polynomials * len(gadget.qp) * x.shape[-1] * 8


def linear_transforms(
    x: Array,
    diagonals: Array,
    elements: Array,
    *keys: Array,
    gadget: Gadget,
    baby_zero: bool,
    giant_zero: bool,
    absent: tuple[tuple[int, int], ...],
    drop: int,
) -> Array:
    """`[items, matrices, 2, limbs, N]`, for diagonals `[items, matrices, G, B]`."""
    del absent  # stored as zeros, and multiplied like the rest
    arithmetic, qp = arithmetic_for(gadget.qp), gadget.qp
    elements = elements[..., None]
    items, matrices, giants, babies = diagonals.shape[:4]
    moved, rows = babies - baby_zero, diagonals.reshape(items, -1, *diagonals.shape[3:])
    groups = _inner_sums(arithmetic, gadget, x, rows, elements, keys[:moved])
    if giants == giant_zero:
        return divided(arithmetic, groups, qp, len(gadget.p), drop)

    add = functools.partial(ring.add, basis=qp)
    moving = [(m, g) for g in range(giant_zero, giants) for m in range(matrices)]
    together = tuning.GIANTS_TOGETHER if groups.shape[0] > 1 else len(moving)
    totals = {m: groups[:, m * giants] for m in range(matrices * giant_zero)}
    for first in range(0, len(moving), together):
        if first:  # these wait for the last ones, and take over their memory
            totals, groups = lax.optimization_barrier((totals, groups))
        some = [(m * giants + g, moved + g - giant_zero) for m, g in moving[first : first + together]]
        # Dividing by P in coefficient form leaves the second components ready to be raised again.
        seconds = [(row, 1) for row, _ in some]
        _, scaled = quotient_coefficients(
            arithmetic, groups, seconds, gadget.q, gadget.p, digit_factors(gadget)
        )
        switches = [
            Switch(keys[k], digits=(i,), x=(row,), addends=1, element=k) for i, (row, k) in enumerate(some)
        ]
        rotated = switched(arithmetic, gadget, scaled, switches, x=groups, elements=elements)
        for i, (row, _) in enumerate(some):
            m = row // giants
            totals[m] = add(totals[m], rotated[:, i]) if m in totals else rotated[:, i]
    return divided(arithmetic, jnp.stack(jnp.broadcast_arrays(*totals.values()), 1), qp, len(gadget.p), drop)
