"""The parts of a key switch, as sequences of launches.

A key switch is eight to eleven launches at any level. Raising takes two inverse passes, the conversion joined to the
first forward pass, and the second joined to the key product. Dividing takes the same four, and ends in the
subtraction and the automorphism. `tuning` says which launches join for the work at hand.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fhejax.kernels.launcher import current_target
from fhejax.kernels.triton import steps, tuning
from fhejax.kernels.triton.plans import Arithmetic, Index
from fhejax.kernels.triton.product_steps import Division, Switch, divided_key_products, key_products
from fhejax.kernels.triton.steps import Limb, Sum
from fhejax.ring import Basis, Gadget


def arithmetic_for(*bases: Basis) -> Arithmetic:
    return Arithmetic.of(*bases, fast_float=current_target().fast_float)


def limbs_of(prefix: Index, basis: Basis, first: int = 0, factors: Sequence[int] | None = None) -> list[Limb]:
    pairs = zip(basis.primes, factors or [1] * len(basis), strict=True)
    return [Limb((*prefix, first + j), q, factor) for j, (q, factor) in enumerate(pairs)]


def cofactors(basis: Basis) -> list[int]:
    return [basis.modulus // q for q in basis.primes]


def inverse_cofactors(*bases: Basis) -> list[int]:
    """What each limb is multiplied by before a conversion from its basis."""
    return [pow(basis.modulus // q, -1, q) for basis in bases for q in basis.primes]


def digit_factors(gadget: Gadget) -> list[int]:
    return inverse_cofactors(*(gadget.q[span] for span in gadget.spans))


def raised_digits(
    arithmetic: Arithmetic, gadget: Gadget, scaled: Array, *, own: bool, limbs: range | None = None
) -> tuple[Array, list[Limb]]:
    """Polynomials' digits after one forward pass, `[items, polynomials, digits, limbs, N]`, and their limbs.

    `scaled` holds one polynomial after another, centred, times `digit_factors`. `own=False` leaves out
    each limb's own digit, and the later ones move up. `limbs` is by default all of QP.
    """
    count, limbs = scaled.shape[1] // len(gadget.q), limbs or range(len(gadget.qp))
    groups = []
    for i in range(count):
        for d, span in enumerate(gadget.spans):
            weights, source = cofactors(gadget.q[span]), (i * len(gadget.q) + span.start,)
            targets = [
                ((i, d - (not own and j < span.start), row), gadget.qp.primes[j])
                for row, j in enumerate(limbs)
                if own or not span.start <= j < span.stop
            ]
            groups.append([Sum(index, q, weights, source, len(weights)) for index, q in targets])
    rows = (count, 1 + max(s.row[1] for group in groups for s in group), len(limbs))
    half = steps.start_conversion(arithmetic, scaled, scaled, [*filter(None, groups)], rows)
    return half, [Limb(s.row, s.q) for group in groups for s in group]


def switched(
    arithmetic: Arithmetic,
    gadget: Gadget,
    scaled: Array,
    switches: Sequence[Switch],
    **operands: Any,
) -> Array:
    """Raise `scaled` and take its key products. Digits that serve several keys are transformed only once."""
    keyed = [s for s in switches if s.key is not None]
    digits, limbs = raised_digits(arithmetic, gadget, scaled, own=not keyed[0].own)
    work = scaled.shape[0] * len(keyed) * len(gadget.qp)
    joined = len(keyed) == digits.shape[1] and tuning.joins_key_product(arithmetic, work)
    if not joined:
        digits = steps.finish_forward(arithmetic, digits, limbs)
    return key_products(arithmetic, gadget, digits, switches, transform=joined, **operands)


def scaled_component(
    arithmetic: Arithmetic, gadget: Gadget, x: Array, component: int, times: Array | None = None
) -> Array:
    limbs = limbs_of((component,), gadget.q, 0, digit_factors(gadget))
    return steps.inverse(arithmetic, x, limbs, centred=True, times=times)


def quotient_coefficients(
    arithmetic: Arithmetic,
    x: Array,
    prefixes: Sequence[Index],
    wanted: Basis,
    divisor: Basis,
    factors: list[int],
) -> tuple[Array, Array]:
    """The coefficients of x / divisor on the limbs before the divisor's, times `factors` and centred.

    x ends with the limbs of `wanted` and then those of `divisor`. Returns, for one prefix after another, the
    coefficients of both (the divisor's ready for conversion), and the quotient's.
    """
    both = wanted + divisor
    scales = [1] * len(wanted) + inverse_cofactors(divisor)
    limbs = [limb for p in prefixes for limb in limbs_of(p, both, x.shape[-2] - len(both), scales)]
    coefficients = steps.inverse(arithmetic, x, limbs, centred=True)
    sums = []
    for j, (q, factor) in enumerate(zip(wanted.primes, factors, strict=True)):
        scale = factor * pow(divisor.modulus, -1, q)
        weights = [-cofactor * scale % q for cofactor in cofactors(divisor)] + [scale]
        for i in range(len(prefixes)):
            source, extra = (i * len(both) + len(wanted),), (i * len(both) + j,)
            sums.append(Sum((i * len(wanted) + j,), q, weights, source, len(divisor), extra))
    return coefficients, steps.combine(arithmetic, coefficients, sorted(sums), centred=True)


def remainders(
    arithmetic: Arithmetic, x: Array, basis: Basis, drop: int, rescale: int, over: int = 1
) -> tuple[Array, dict[int, int]]:
    """What to take from x before dividing by its last `drop` primes and then by `rescale` more.

    The two divisions round one after the other, as two calls of `mod_down` do, but share one transform: the
    limbs of the second divisor are finished in coefficient form. Only the divisors' limbs, the last of x, are
    read. Returns the remainders divided by `over`, after one forward pass, and each kept prime's divisor.
    """
    prefixes = list(np.ndindex(x.shape[1:-2]))
    first, kept = basis[-drop:], basis[: -drop - rescale]
    weights = cofactors(first)
    if rescale:
        second = basis[len(kept) : -drop]
        factors = inverse_cofactors(second)
        source, extra = quotient_coefficients(arithmetic, x, prefixes, second, first, factors)
        weights += [first.modulus * cofactor for cofactor in cofactors(second)]
    else:
        factors = inverse_cofactors(first)
        limbs = [limb for p in prefixes for limb in limbs_of(p, first, x.shape[-2] - drop, factors)]
        source = extra = steps.inverse(arithmetic, x, limbs, centred=True)
    groups = [
        [
            Sum(
                (*p, j),
                q,
                [weight * pow(over, -1, q) for weight in weights],
                (i * (drop + rescale) + rescale,),
                drop,
                (i * rescale,) if rescale else None,
            )
            for j, q in enumerate(kept.primes)
        ]
        for i, p in enumerate(prefixes)
    ]
    half = steps.start_conversion(arithmetic, source, extra, groups, (*x.shape[1:-2], len(kept)))
    return half, dict.fromkeys(kept.primes, basis.modulus // kept.modulus)


def divided(arithmetic: Arithmetic, x: Array, basis: Basis, drop: int, rescale: int = 0) -> Array:
    half, divisors = remainders(arithmetic, x, basis, drop, rescale)
    return steps.finish_division(arithmetic, half, x, (), divisors)


def switched_and_divided(
    arithmetic: Arithmetic, gadget: Gadget, scaled: Array, switch: Switch, rescale: int, **operands: Any
) -> Array:
    """A whole key switch whose kept limbs are never stored modulo QP.

    The key product runs twice: on the divisors' limbs, which give the remainders, and then on the others.
    A batch raises its digits in those two parts as well, and so never holds both.
    """
    kept, divisors = range(len(gadget.q) - rescale), range(len(gadget.q) - rescale, len(gadget.qp))
    apart = scaled.shape[0] > 1 and len(gadget.digits) > 1
    digits, _ = raised_digits(arithmetic, gadget, scaled, own=False, limbs=divisors if apart else None)
    unmoved = [switch._replace(element=None)]
    last = key_products(arithmetic, gadget, digits, unmoved, transform=True, limbs=divisors, **operands)
    half, _ = remainders(arithmetic, last, gadget.qp, len(gadget.p), rescale, -arithmetic.radix)
    if apart:
        scaled, half = lax.optimization_barrier((scaled, half))
        digits, _ = raised_digits(arithmetic, gadget, scaled, own=False, limbs=kept)
    division = Division(half, gadget.qp[len(kept) :].modulus)
    return divided_key_products(arithmetic, gadget, digits, [switch], division, limbs=kept, **operands)[0]


def hoisted_and_divided(
    arithmetic: Arithmetic, gadget: Gadget, scaled: Array, switches: Sequence[Switch], **operands: Any
) -> list[Array]:
    """`switched_and_divided` for several keys, which read digits that are transformed once."""
    digits = steps.finish_forward(arithmetic, *raised_digits(arithmetic, gadget, scaled, own=False))
    kept, special, results = range(len(gadget.q)), range(len(gadget.q), len(gadget.qp)), list[Array]()
    for first in range(0, len(switches), tuning.KEY_TARGETS):
        if results:  # these wait for the last ones, and take over their memory
            results, digits = lax.optimization_barrier((results, digits))
        some = switches[first : first + tuning.KEY_TARGETS]
        unmoved = [s._replace(element=None) for s in some]
        last = key_products(arithmetic, gadget, digits, unmoved, transform=False, limbs=special, **operands)
        half, _ = remainders(arithmetic, last, gadget.qp, len(gadget.p), 0, -arithmetic.radix)
        division = Division(half, gadget.p.modulus)
        results += divided_key_products(
            arithmetic, gadget, digits, some, division, ready=True, limbs=kept, **operands
        )
    return list(jnp.broadcast_arrays(*results))


def rotation(key: Array, gadget: Gadget, element: int | None = None) -> Switch:
    return Switch(key, digits=(0,), addends=1, factor=gadget.p.modulus, own=True, element=element)
