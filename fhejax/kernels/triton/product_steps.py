"""The launches that multiply by keys and plaintexts. Arrays and rows are as in `steps`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from fhejax.kernels.launcher import launch, launch_many
from fhejax.kernels.triton import tuning
from fhejax.kernels.triton.plans import JOB_WORDS, NO_ELEMENTS, NOWHERE, Arithmetic, Index, place, result_type
from fhejax.ring import Gadget


class Switch(NamedTuple):
    """One key product, `sigma(factor * addends + digits . key)`; with no key, just the first term.

    `digits` and `x` are index prefixes. The addends are the first `addends` components of x, on as many
    limbs as x has. With `own`, the digits lack their own limbs, which are in the next component of x.
    """

    key: Array | None
    digits: Index = ()
    x: Index = ()
    addends: int = 0
    factor: int = 1
    own: bool = False
    element: int | None = None


class Division(NamedTuple):
    """Finishes a key product as (product - remainder) / divisor.

    `half` is `[items, switches, 2, limbs, N]`: the remainders times -1 / radix, after one forward pass.
    """

    half: Array
    divisor: int


def _owners(gadget: Gadget) -> list[int]:
    """The digit that each limb of QP belongs to. For P's limbs it is one past the last."""
    return [d for d, size in enumerate((*gadget.digits, len(gadget.p))) for _ in range(size)]


def _key_place(key: Array, gadget: Gadget, limb: int) -> int:
    """A key may be from a higher level, and P's limbs are its last."""
    return place(key, 0, 0, limb if limb < len(gadget.q) else limb - len(gadget.qp) + key.shape[-2])


def _slots(keys: Sequence[Array], filler: Array) -> list[Array]:
    return [*keys, *[filler] * (tuning.KEY_SLOTS - len(keys))]


def key_products(
    arithmetic: Arithmetic, gadget: Gadget, digits: Array, switches: Sequence[Switch], **options: Any
) -> Array:
    """`[items, len(switches), 2, len(limbs), N]`, with the options of `_key_products`."""
    if sum(s.key is not None for s in switches) <= tuning.KEY_SLOTS:
        return _key_products(arithmetic, gadget, digits, switches, **options)[0]
    halves = switches[: len(switches) // 2], switches[len(switches) // 2 :]
    parts = [key_products(arithmetic, gadget, digits, half, **options) for half in halves]
    items = max(part.shape[0] for part in parts)
    return jnp.concatenate([jnp.broadcast_to(p, (items, *p.shape[1:])) for p in parts], axis=1)


def divided_key_products(
    arithmetic: Arithmetic,
    gadget: Gadget,
    digits: Array,
    switches: Sequence[Switch],
    division: Division,
    **options: Any,
) -> list[Array]:
    """For each of at most KEY_TARGETS switches, its quotient `[items, 2, len(limbs), N]`."""
    found = _key_products(arithmetic, gadget, digits, switches, transform=True, division=division, **options)
    return [y[:, 0] for y in found]


def _key_products(
    arithmetic: Arithmetic,
    gadget: Gadget,
    digits: Array,
    switches: Sequence[Switch],
    *,
    transform: bool,
    ready: bool = False,
    x: Array | None = None,
    times: Array | None = None,
    elements: Array | np.ndarray = NO_ELEMENTS,
    limbs: range | None = None,
    division: Division | None = None,
) -> Sequence[Array]:
    """One array, or with a `division` one for each switch.

    `limbs` is by default all of QP. The digits have all, or just these.
    With `times`, the product of x and that stands for x. With `transform`, the digits have had one pass only,
    unless they are `ready`.
    """
    x = digits if x is None else x
    y = x if times is None else times
    limbs = range(len(gadget.qp)) if limbs is None else limbs
    keys = [s.key for s in switches if s.key is not None]
    remainders, divisor = division or (digits, 1)
    outputs = len(switches) if division else 1
    rows = len(switches) // outputs, 2, len(limbs)
    result = result_type(rows, arithmetic.n, digits, x, y, elements, *keys)
    owners, skipped = _owners(gadget), limbs.start if digits.shape[-2] == len(limbs) else 0
    gained = arithmetic.radix if times is None else 1  # addends join sums that are still to be settled
    jobs = []
    for row, j in enumerate(limbs):  # limb by limb, so that the switches share the digits through the cache
        q, slot = gadget.qp.primes[j], 0
        last_factor = arithmetic.constant(arithmetic.radix * pow(divisor, -1, q), q)
        for i, s in enumerate(switches):
            count = key_limbs = key_at = digits_at = x_at = y_at = 0
            if s.key is not None:
                count, key_limbs = len(gadget.digits), s.key.shape[-2]
                key_at, digits_at = _key_place(s.key, gadget, j), place(digits, *s.digits, 0, j - skipped)
            addends = s.addends if j < x.shape[-2] else 0
            if addends:
                x_at, y_at = place(x, *s.x, 0, j), place(y, *s.x, 0, j)
            remainders_at = place(remainders, i, 0, row) if division else 0
            element_at = NOWHERE if s.element is None else place(elements, s.element)
            target_at = place(result, i // outputs, 0, row)
            places = [key_at, digits_at, remainders_at, x_at, y_at, element_at, target_at]
            factors = [arithmetic.constant(s.factor * pow(gained, -1, q), q), last_factor]
            terms = [slot, count, owners[j] if s.own else count, addends, division is not None]
            sizes = [digits.shape[-2], key_limbs, x.shape[-2], len(limbs)]
            jobs.append((q, [*places, *factors, *terms, *sizes, ready, (-1 - i) % outputs]))
            slot += s.key is not None
    kernel, tiles, together = tuning.key_kernel(arithmetic, transform, times is not None, result.shape[0])
    operands = [arithmetic.plan(jobs), arithmetic.tables, digits, remainders, x, y, elements]
    operands += _slots(keys, digits)[: tuning.KEY_SLOTS + 1 - outputs]
    return launch_many(kernel, (result.shape[0] // together, tiles, len(jobs)), operands, (result,) * outputs)


def plain_products(
    arithmetic: Arithmetic, primes: Sequence[int], terms: Array, plain: Array, layout: str
) -> Array:
    """`[items, G, C, L, N]`: the sums over T of `terms[items, T, C, L, N] * plain[items, G, T, L, U]`."""
    (_, count, components, limbs, n), groups, width = terms.shape, plain.shape[1], plain.shape[-1]
    result = result_type((groups, components, limbs), n, terms, plain)
    kernel, tiles, together = tuning.plain_kernel(arithmetic, groups)
    shift = (n // width).bit_length() - 1 if layout == "contiguous" else 0
    jobs = []
    for j, q in enumerate(primes):
        for c in range(0, components, 2):
            for g in (*range(0, groups - together, together), groups - together):  # the last may overlap
                places = [place(terms, 0, c, j), place(plain, g, 0, j), place(result, g, c, j)]
                sizes = [count, shift, width]
                rows = [limbs, components * limbs, count * limbs, limbs * (c + 1 < components)]
                jobs.append((q, places + sizes + rows))
    return launch(kernel, (result.shape[0], tiles, len(jobs)), [arithmetic.plan(jobs), terms, plain], result)


def rotated_products(
    arithmetic: Arithmetic,
    gadget: Gadget,
    digits: Array,
    x: Array,
    diagonals: Array,
    elements: Array,
    keys: Sequence[Array],
) -> Array:
    """`[items, G, 2, limbs + special, N]`: the sums over B of `diagonals[items, G, B]` times P * baby_b(x).

    `digits` are those of x's second component; if there is one key too few for the
    diagonals, the first baby step is no rotation. G and the keys must fit one launch.
    """
    (_, groups, babies, limbs, width), n = diagonals.shape, arithmetic.n
    result = result_type((groups, 2, limbs), n, digits, x, diagonals, elements, *keys)
    jobs, steps = [], list[int]()
    for j, q in enumerate(gadget.qp.primes):
        in_q = j < len(gadget.q)
        x_at = place(x, 0, j) if in_q else 0
        places = [place(digits, 0, 0, j), x_at, place(diagonals, 0, 0, j), place(elements, 0)]
        factor = arithmetic.constant(gadget.p.modulus * pow(arithmetic.radix, -1, q), q)
        loops = [limbs * JOB_WORDS + len(steps), len(keys), babies - len(keys), groups]
        sizes = [in_q, limbs, len(gadget.q), (n // width).bit_length() - 1, width]
        jobs.append((q, [*places, place(result, 0, 0, j), factor, *loops, *sizes]))
        steps += [word for key in keys for word in (_key_place(key, gadget, j), key.shape[-2])]
    kernel, tiles, _ = tuning.rotated_kernel(arithmetic, groups, len(gadget.digits))
    operands = [arithmetic.plan(jobs, steps), digits, x, diagonals, elements, *_slots(keys, digits)]
    return launch(kernel, (result.shape[0], tiles, limbs), operands, result)
