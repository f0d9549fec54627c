"""The "fast" and "precise" bootstraps, which make the slots a polynomial's coefficients before they raise the modulus.

That transform then runs on the fewest limbs. No transform follows the reduction, to add up its errors, so the reduction
needs 7 bits less at each level.
"""

import functools
import math
import types
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from fhejax import ckks, ring
from fhejax._jax import is_staging
from fhejax.circuits import factored_sine, splits
from fhejax.circuits.fourier import Factor
from fhejax.circuits.linear import apply_plan
from fhejax.circuits.stages import rescaled, shares, times_i
from fhejax.ckks import raising, variants
from fhejax.ckks.encoding import encode_later, encode_number
from fhejax.ckks.keys import KeySource
from fhejax.ckks.needs import (
    CONJUGATE,
    FROM_SPARSE,
    RELINEARIZE,
    TO_COEFFICIENTS,
    TO_SLOTS,
    TO_SPARSE,
    KeyName,
    rotation,
)
from fhejax.ckks.parameters import Parameters
from fhejax.ckks.schedules import SCHEDULES
from fhejax.ckks.values import Ciphertext, Encoded

# By how many bits the result of each of the first three matrices is larger than the reduction's input. The roundings
# after each one reach the result, and so do those of the rotations between its parts.
_MARGINS = 5, 3.5, 3


@functools.lru_cache(maxsize=64)
def key_levels(params: Parameters, period: int) -> Mapping[KeyName, int]:
    """The keys that a bootstrap of this period reads. Each one's level is the same for every period."""
    uses = _uses(params, params.slots)
    highest = dict(sorted(uses))
    return types.MappingProxyType({name: highest[name] for name, _ in sorted(_uses(params, period))})


def _uses(params: Parameters, period: int) -> list[tuple[KeyName, int]]:
    top, low = params.whole.depth, variants.low(params).depth
    uses = [(TO_SPARSE, 0), (CONJUGATE, top - 3), (RELINEARIZE, top - 4)]

    def add(kind: str, steps: Sequence[int], level: int) -> None:
        uses.extend(((kind, rotation(step, params)[1]), level) for step in steps)

    places = [(TO_SLOTS, top - 3), (TO_COEFFICIENTS, low), (TO_COEFFICIENTS, low - 1)]
    for group, (kind, level) in zip(splits.coefficient_groups(params.slots, period), places, strict=False):
        add(kind, group.plan(period).steps, level)
    kinds = FROM_SPARSE[0], "rotate", "rotate", TO_SLOTS
    for i, (outline, kind) in enumerate(zip(splits.outlines(params.slots, period), kinds, strict=True)):
        add(kind, outline.plan.steps, top - i)
        add("rotate", [outline.step] * (outline.parts > 1), top - i - 1)
    return uses


class _Keys(NamedTuple):
    """The keys of `params`, for ciphertexts in any of its variants. Rotations take the keys of this `kind`."""

    source: KeySource
    params: Parameters
    kind: str = "rotate"
    rotations: Sequence[int] = ()

    def fetch(self, operation: str, name: KeyName, x: Ciphertext) -> Array:
        name = (self.kind, name[1]) if name[0] == "rotate" else name
        level = key_levels(self.params, self.params.slots)[name]
        return self.source.fetch("bootstrap", name, x.replace(params=self.params, level=level))


def refresh(x: Ciphertext, source: KeySource, period: int, real: bool, factor: float) -> Ciphertext:
    """`factor` times x, at the top level. x is at level 0, at a scale that puts its bound at that level's own."""
    params, keys = x.params, _Keys(source, x.params)
    schedule, level = SCHEDULES[params.schedule or ""], params.whole.depth - 4
    # The scale of t that makes the same residues the result. The last sum doubles it.
    nominal = params.scales[-1] * 2**schedule.headroom_bits / 2
    scale = nominal * factor * params.scales[0] / x.scale
    usual, wanted = (factored_sine.input_scale(schedule, params.whole, level, s) for s in (nominal, scale))

    x = _to_coefficients(x.replace(scale=params.scales[0]), period, 2**schedule.headroom_bits, keys)
    x = _to_slots(raising.raise_under_sparse_secret(x, params, keys), period, usual, wanted, keys)
    # Before the rescale, which then removes the key switch's error.
    mirrored = ckks.conjugate(x, keys)
    parts = [ckks.add(x, mirrored)] + ([] if real else [times_i(ckks.subtract(mirrored, x))])
    x = parts[0] if real else ckks.stack(parts)  # as a batch, the two read each key once
    x = mirrored = factored_sine.reduce(ckks.rescale(x), schedule, scale, keys)
    if not real:
        first, second = (x.replace(data=data) for data in jnp.unstack(x.data))
        x, mirrored = ckks.add(first, imaginary := times_i(second)), ckks.subtract(first, imaginary)
    # Half of the reduction's error is imaginary, and one conjugation clears that of both parts.
    x = ckks.rescale(ckks.add(x, ckks.conjugate(mirrored, keys)))
    return x.replace(params=params, scale=params.scales[-1])


def _to_coefficients(x: Ciphertext, period: int, headroom: float, keys: _Keys) -> Ciphertext:
    """Modulo the first prime alone, with the slots of x times that prime / `headroom` as its coefficients."""
    params, low = x.params, variants.low(x.params)
    first, *others = factors = splits.to_coefficients(params.slots, period)
    scales = shares(params.divisor(0) / headroom / x.scale, factors)
    x = _apply(x.replace(params=variants.wide(params)), first, scales[0], keys._replace(kind=TO_SLOTS))
    x, keys = x.replace(params=low, level=low.depth), keys._replace(kind=TO_COEFFICIENTS)
    for i, (factor, share) in enumerate(zip(others, scales[1:], strict=True)):
        x = _apply(ckks.rescale(x) if i else x, factor, share, keys)
    return rescaled(x, 0)


def _to_slots(x: Ciphertext, period: int, usual: float, wanted: float, keys: _Keys) -> Ciphertext:
    """Half of (t + it') / RADIUS, for the two halves of the coefficients. A rescale then gives the scale `wanted`.

    Only the last matrix depends on that scale, and it is small. The others are encoded for the `usual` one.
    """
    whole, outlines = x.params, splits.outlines(x.params.slots, period)
    *matrices, (last,) = splits.to_slots(whole.slots, period)
    gain = 2 * whole.slots * factored_sine.RADIUS
    for i, (outline, parts, margin) in enumerate(zip(outlines, matrices, _MARGINS, strict=False)):
        target = usual / gain * math.sqrt(math.prod(later.radix for later in outlines[i + 1 :])) * 2**margin
        scale = target * whole.divisor(x.level) / x.scale
        step = _apply if i else _leave_sparse_secret
        if len(distinct := tuple(dict.fromkeys(parts))) == 1:
            done = {parts[0]: ckks.rescale(step(x, parts[0], scale, keys))}
        else:
            x = x.replace(data=x.data[..., None, :, :, :]) if x.batch_shape else x
            x = ckks.rescale(step(x, _together(distinct), scale, keys))
            done = {
                part: x.replace(data=y)
                for part, y in zip(distinct, jnp.unstack(x.data, axis=-4), strict=True)
            }
        x = done[parts[-1]]
        for part in reversed(parts[:-1]):
            for _ in range(outline.turns):
                x = ckks.rotate(x, outline.step, keys)
            x = ckks.add(done[part], x)
    pending = wanted * whole.divisor(x.level)
    x = _apply(
        x.replace(params=variants.wide(keys.params)),
        last,
        pending / gain / x.scale,
        keys._replace(kind=TO_SLOTS),
    )
    return x.replace(params=whole, scale=pending)


@functools.lru_cache(maxsize=32)
def _together(parts: tuple[Factor, ...]) -> Factor:
    """Matrices of one plan as a batch, which lets a GPU take their baby steps once."""
    table = np.max([part.table for part in parts], axis=0)
    return Factor(parts[0].plan, table, np.stack([part.values for part in parts]))


def _leave_sparse_secret(x: Ciphertext, factor: Factor, scale: float, keys: _Keys) -> Ciphertext:
    """`_apply`, where each baby step also switches to the main secret, with a key of a single digit.

    That is enough because a raised ciphertext's coefficients are below the first prime. The digit is exact modulo Q but
    not modulo P, so the diagonals are multiplied by P: that clears P's limb, and the division by P only undoes it.
    """
    return _apply(x, factor, scale, keys._replace(kind=FROM_SPARSE[0]), times_special=True)


def _apply(
    x: Ciphertext, factor: Factor, scale: float, keys: _Keys, times_special: bool = False
) -> Ciphertext:
    # A trace records the encoding, and so holds the numbers and not their far larger residues.
    encoded = (_encoded if is_staging() else _remembered)(factor, x.params, x.level, scale, times_special)
    return apply_plan(x, encoded, factor.plan, factor.table, keys)


def _encoded(factor: Factor, params: Parameters, level: int, scale: float, times_special: bool) -> Encoded:
    gadget = params.gadget(level)
    own = scale / gadget.p.modulus if times_special else scale
    if is_staging():
        encoded = encode_later(factor.values, params, level, own, "QP")
    else:
        encoded = ckks.encode_periodic(factor.values, params, level=level, scale=own, basis="QP")
    if not times_special:
        return encoded
    special = encode_number(gadget.p.modulus, 1, gadget.qp)
    return encoded.replace(data=ring.multiply(encoded.data, special, basis=gadget.qp), scale=scale)


_remembered = functools.lru_cache(maxsize=14)(_encoded)  # two periods' matrices, each under 1 GiB
