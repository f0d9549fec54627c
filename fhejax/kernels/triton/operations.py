"""The ring and ckks primitives as sequences of launches, on arrays with one batch axis."""

import dataclasses
from typing import Any

from jax import Array

from fhejax.kernels.triton import product_steps, steps, tuning
from fhejax.kernels.triton.product_steps import Switch
from fhejax.kernels.triton.steps import Sum
from fhejax.kernels.triton.switching import (
    arithmetic_for,
    cofactors,
    digit_factors,
    divided,
    hoisted_and_divided,
    inverse_cofactors,
    limbs_of,
    raised_digits,
    remainders,
    rotation,
    scaled_component,
    switched,
    switched_and_divided,
)
from fhejax.ring import Basis, Gadget


def ntt(x: Array, *, basis: Basis) -> Array:
    arithmetic = dataclasses.replace(arithmetic_for(basis), n=x.shape[-1], stride=basis.n // x.shape[-1])
    limbs = limbs_of((), basis)
    return steps.finish_forward(arithmetic, steps.start_forward(arithmetic, x, limbs), limbs)


def inverse_ntt(x: Array, *, basis: Basis) -> Any:
    if x.shape[-1] != basis.n:
        return NotImplemented
    return steps.inverse(arithmetic_for(basis), x, limbs_of((), basis), centred=False)


def convert_base(x: Array, *, source: Basis, target: Basis) -> Array:
    arithmetic = arithmetic_for(source, target)
    scalings = [
        Sum(j, q, [factor], j, 1) for j, q, factor in limbs_of((), source, 0, inverse_cofactors(source))
    ]
    scaled = steps.combine(arithmetic, x, scalings, residues=True, centred=True)
    sums = [Sum(j, q, cofactors(source), (0,), len(source)) for j, q, _ in limbs_of((), target)]
    return steps.combine(arithmetic, scaled, sums, centred=False)


def mod_up(x: Array, *, gadget: Gadget) -> Array:
    arithmetic = arithmetic_for(gadget.qp)
    scaled = steps.inverse(arithmetic, x, limbs_of((), gadget.q, 0, digit_factors(gadget)), centred=True)
    return steps.finish_forward(arithmetic, *raised_digits(arithmetic, gadget, scaled, own=True))[:, 0]


def mod_down(x: Array, *, basis: Basis, drop: int) -> Array:
    return divided(arithmetic_for(basis), x, basis, drop)


def key_product(digits: Array, key: Array, *, gadget: Gadget) -> Array:
    return product_steps.key_products(
        arithmetic_for(gadget.qp), gadget, digits, [Switch(key)], transform=False
    )[:, 0]


def sum_products(terms: Array, plain: Array, *, basis: Basis, layout: str) -> Array:
    return product_steps.plain_products(arithmetic_for(basis), basis.primes, terms, plain, layout)


def _relinearize(x: Array, times: Array | None, key: Array, gadget: Gadget, drop: int) -> Array:
    arithmetic = arithmetic_for(gadget.qp)
    scaled = scaled_component(arithmetic, gadget, x, 2 if times is None else 1, times)
    switch = Switch(key, digits=(0,), addends=2, factor=gadget.p.modulus, own=True)
    if tuning.joins_division(arithmetic, scaled.shape[0] * len(gadget.qp)):
        return switched_and_divided(arithmetic, gadget, scaled, switch, drop, x=x, times=times)
    raised = switched(arithmetic, gadget, scaled, [switch], x=x, times=times)
    return divided(arithmetic, raised[:, 0], gadget.qp, len(gadget.p), drop)


def relinearize(x: Array, key: Array, *, gadget: Gadget, drop: int) -> Array:
    return _relinearize(x, None, key, gadget, drop)


def multiply_relinearize(x: Array, y: Array, key: Array, *, gadget: Gadget, drop: int) -> Array:
    return _relinearize(x, y, key, gadget, drop)


def switch_scratch(*_: Any, gadget: Gadget, drop: int = 0) -> int:
    """The most bytes that one item of a large batch holds at a time: digits and remainders."""
    if tuning.joins_division(arithmetic_for(gadget.qp), 1 << 32):
        return ((len(gadget.digits) + 1) * (len(gadget.q) - drop) + len(gadget.q)) * gadget.q.n * 8
    return (len(gadget.digits) + max(len(gadget.digits), 2)) * len(gadget.qp) * gadget.q.n * 8


def rotation_scratch(x: Any, elements: Any, *keys: Any, gadget: Gadget) -> int:
    """As `switch_scratch`. Hoisted rotations hold the remainders of several keys, and their products unless joined."""
    if len(keys) <= 1:
        return switch_scratch(gadget=gadget)
    joined = tuning.joins_division(arithmetic_for(gadget.qp), 1 << 32)
    each = 3 * min(len(keys), tuning.KEY_TARGETS) if joined else 4 * len(keys)
    return (2 * len(gadget.digits) + each) * len(gadget.qp) * gadget.q.n * 8


def rotate(x: Array, elements: Array, *keys: Array, gadget: Gadget) -> list[Array]:
    if not keys:
        return []
    arithmetic = arithmetic_for(gadget.qp)
    scaled = scaled_component(arithmetic, gadget, x, 1)
    if tuning.joins_division(arithmetic, scaled.shape[0] * len(keys) * len(gadget.qp)):
        switches = [rotation(key, gadget, i) for i, key in enumerate(keys)]
        operands = {"x": x, "elements": elements[..., None]}
        if len(keys) == 1:
            return [switched_and_divided(arithmetic, gadget, scaled, switches[0], 0, **operands)]
        return hoisted_and_divided(arithmetic, gadget, scaled, switches, **operands)
    raised = switched(arithmetic, gadget, scaled, [rotation(key, gadget) for key in keys], x=x)
    half, divisors = remainders(arithmetic, raised, gadget.qp, len(gadget.p), 0)
    return [
        steps.finish_division(arithmetic, half, raised, (i,), divisors, elements[..., None], i)
        for i in range(len(keys))
    ]
