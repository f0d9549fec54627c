"""Sharding by limbs: the operations in which values cross limbs. The bits are those of the references.

Only a base conversion needs other devices' limbs. Its sources are gathered in coefficient form, and each device
converts them to its own primes. So a key switch moves one polynomial to raise it, and the special limbs of two
to divide by P. Keys and plaintexts never move.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from fhejax import ring
from fhejax.ckks import primitives
from fhejax.ckks.pointwise import add_to_first
from fhejax.ckks.primitives import Absent, component, permute, sum_present
from fhejax.ring import Basis, Gadget
from fhejax.ring.modular import mul_constant, sub_mod
from fhejax.runtime.sharding.rows import Rows, Split, fit

Products = Callable[[int, Basis], Callable[..., Any]]


class Limbs(Rows):
    """Every operation of the ring and ckks dialects that a program spends its time in."""

    def convert_base(self, x: Any, *, source: Basis, target: Basis) -> Split:
        x = self.whole(x)
        return self.each(target, lambda _, own: ring.convert_base(x, source=source, target=own))

    def mod_up(self, x: Any, *, gadget: Gadget) -> Split:
        coefficients = self._coefficients(self.local(x, self.owners(gadget.q)), gadget.q)
        return self.each(gadget.qp, lambda _, own: _digits(coefficients, gadget, own))

    def key_product(self, digits: Any, key: Any, *, gadget: Gadget) -> Split:
        digits, product = self.local(digits, self.owners(gadget.qp)), self._products([key], gadget)
        return self.each(gadget.qp, lambda d, own: product(d, own)(fit(digits, len(own)), 0))

    def mod_down(self, x: Any, *, basis: Basis, drop: int) -> Any:
        if not drop:
            return x
        kept, dropped, rows = basis[:-drop], basis[-drop:], self.local(x, self.owners(basis))

        def last(position: int, own: Basis) -> Any:
            first = self.owners(kept).count(position)
            return ring.inverse_ntt(rows[..., first : first + len(own), :], basis=own)

        def divided(_: int, own: Basis) -> Any:
            remainder = ring.ntt(ring.convert_base(coefficients, source=dropped, target=own), basis=own)
            exact = sub_mod(fit(rows, len(own)), remainder, own.primes)
            return mul_constant(exact, [pow(dropped.modulus, -1, q) for q in own.primes], own.primes)

        coefficients = self.whole(self.each(dropped, last))
        return self.each(kept, divided)

    ckks_rescale = mod_down

    def ckks_relinearize(self, x: Any, key: Any, *, gadget: Gadget, drop: int) -> Split:
        rows, product = self.local(x, self.owners(gadget.q)), self._products([key], gadget)
        coefficients = self._coefficients(component(rows, 2), gadget.q)

        def switched(position: int, own: Basis) -> Any:
            pair = product(position, own)(_digits(coefficients, gadget, own), 0)
            return ring.add(pair, _times_p(rows[..., :2, :, :], gadget, own), basis=own)

        return self._divide(self.each(gadget.qp, switched), gadget, drop)

    def ckks_multiply_relinearize(self, x: Any, y: Any, key: Any, *, gadget: Gadget, drop: int) -> Split:
        owners = self.owners(gadget.q)
        factors = (Split(self.local(z, owners), owners) for z in (x, y))
        product = self.limbwise(primitives.multiply, *factors, basis=gadget.q)
        return self.ckks_relinearize(product, key, gadget=gadget, drop=drop)

    def ckks_rotate(self, x: Any, elements: Any, *keys: Any, gadget: Gadget) -> list[Split]:
        if not keys:
            return []
        rotations = self._rotations(x, self.whole(elements), keys, gadget, with_x=False)
        divided = self._divide(self.each(gadget.qp, rotations), gadget, 0)
        return [Split(rows, divided.owners) for rows in jnp.unstack(divided.local, axis=-4)]

    def ckks_linear_transform(
        self,
        x: Any,
        diagonals: Any,
        elements: Any,
        *keys: Any,
        gadget: Gadget,
        baby_zero: bool,
        giant_zero: bool,
        absent: Absent,
        drop: int,
    ) -> Split:
        owners, elements = self.owners(gadget.qp), self.whole(elements)
        diagonals = self.local(diagonals, owners)
        moved = diagonals.shape[-3] - baby_zero
        babies = self._rotations(x, elements, keys[:moved], gadget, with_x=baby_zero)
        groups = self.each(
            gadget.qp, lambda d, own: sum_present(babies(d, own), fit(diagonals, len(own)), absent, own)
        ).local
        if len(keys) == moved:
            return self._divide(Split(groups[..., 0, :, :, :], owners), gadget, drop)

        seconds = self._divide(Split(groups[..., int(giant_zero) :, 1, :, :], owners), gadget, 0)
        coefficients = self._coefficients(seconds.local, gadget.q)
        product = self._products(keys[moved:], gadget)

        def total(position: int, own: Basis) -> Any:
            sums, digits = jnp.unstack(fit(groups, len(own)), axis=-4), _digits(coefficients, gadget, own)
            terms = list(sums[:giant_zero])
            for i, group in enumerate(sums[giant_zero:]):
                pair = add_to_first(
                    product(position, own)(digits[..., i, :, :, :], i), component(group, 0), own
                )
                terms.append(permute(pair, elements, moved + i, own))
            return functools.reduce(functools.partial(ring.add, basis=own), terms)

        return self._divide(self.each(gadget.qp, total), gadget, drop)

    def _coefficients(self, rows: Any, basis: Basis) -> Any:
        """The whole polynomial in coefficient form, from this device's rows."""
        return self.whole(self.limbwise(ring.inverse_ntt, Split(rows, self.owners(basis)), basis=basis))

    def _divide(self, x: Split, gadget: Gadget, drop: int) -> Split:
        """x / P, and then a rescale by `drop` limbs."""
        return self.mod_down(self.mod_down(x, basis=gadget.qp, drop=len(gadget.p)), basis=gadget.q, drop=drop)

    def _products(self, keys: Sequence[Any], gadget: Gadget) -> Products:
        """For a device and its primes, the function of (digits, i) that gives their product with keys[i]."""
        special, limbs = self.owners(gadget.p), len(gadget.q)

        def owners_of(key: Any) -> tuple[int, ...]:  # it may reach a higher level, and is dealt once for all
            higher = range(limbs, key.shape[-2] - len(special))
            return (*self.owners(gadget.q), *(row % self.devices for row in higher), *special)

        shares = [self.local(key, owners_of(key)) for key in keys]

        def product(position: int, own: Basis, digits: Any, i: int) -> Any:
            limb = np.flatnonzero(np.array(owners_of(keys[i])) == position)
            rows = np.flatnonzero((limb < limbs) | (limb >= keys[i].shape[-2] - len(special)))
            key = shares[i][..., : len(gadget.digits), :, :, :]
            key = fit(key, len(own)) if rows[-1] < len(own) else key[..., rows, :]
            # A gadget has no more digits than limbs, so `key_product` cannot take a few of its limbs.
            sums = ring.sum_products(key, digits[..., None, :, :, :], basis=own, layout="contiguous")
            return sums[..., 0, :, :, :]

        return lambda position, own: functools.partial(product, position, own)

    def _rotations(
        self, x: Any, elements: Any, keys: Sequence[Any], gadget: Gadget, *, with_x: bool
    ) -> Callable[[int, Basis], Any]:
        """For a device and its primes of QP: P times each rotation of x, stacked, after P * x if `with_x`."""
        rows, product = self.local(x, self.owners(gadget.q)), self._products(keys, gadget)
        coefficients = self._coefficients(component(rows, 1), gadget.q) if keys else None

        def rotations(position: int, own: Basis) -> Any:
            raised = _times_p(rows, gadget, own)
            results, digits = [raised] * with_x, _digits(coefficients, gadget, own) if keys else None
            for i in range(len(keys)):
                pair = add_to_first(product(position, own)(digits, i), component(raised, 0), own)
                results.append(permute(pair, elements, i, own))
            return jnp.stack(jnp.broadcast_arrays(*results), axis=-4)

        return rotations


def _digits(coefficients: Any, gadget: Gadget, own: Basis) -> Any:
    """`ring.mod_up` on the primes `own` alone."""
    parts = [ring.convert_base(coefficients[..., s, :], source=gadget.q[s], target=own) for s in gadget.spans]
    return ring.ntt(jnp.stack(parts, axis=-3), basis=own)


def _times_p(rows: Any, gadget: Gadget, own: Basis) -> Any:
    """P * x on a device's primes of QP, from its rows modulo Q. The factor turns all later rows into zeros."""
    return mul_constant(fit(rows, len(own)), gadget.p.modulus, own.primes)
