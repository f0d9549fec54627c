"""The ckks dialect: whole operations on `uint64[*batch, components, limbs, N]`.

Each is defined by its lowering to ring primitives, and a back end may take it whole with a fused kernel that
gives the same bits. Parameters are bases only: scales and key identities never reach an executable.

A rotation key switches from s to sigma^-1(s), so the automorphism comes last and the raised digits, which
are far larger than the result, are never permuted.
"""

import functools
import itertools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from fhejax import ring
from fhejax.ckks.pointwise import add_to_first
from fhejax.ring import Basis, Gadget
from fhejax.ring.modular import dot_mod, mul_constant
from fhejax.ring.primitive import expect, expect_polynomial, operation, residues
from fhejax.ring.products import expect_key

Absent = tuple[tuple[int, int], ...]


def component(x: Array, index: int) -> Array:
    return x[..., index, :, :]


def _pick(x: Array, index: int, axis: int) -> Array:
    """One entry along `axis`. XLA cannot see which, so the steps of a loop share their compiled kernels."""
    hidden = lax.optimization_barrier(np.uint32(index))
    return lax.dynamic_index_in_dim(x, hidden, x.ndim + axis, keepdims=False)


def _switch(digits: Array, key: Array, gadget: Gadget) -> Array:
    return ring.mod_down(ring.key_product(digits, key, gadget=gadget), basis=gadget.qp, drop=len(gadget.p))


def permute(pair: Array, elements: Array, index: int, basis: Basis) -> Array:
    """Both components under the automorphism elements[index]."""
    element = _pick(elements, index, -1)
    return ring.automorphism(pair, element[..., None] if element.ndim else element, basis=basis)


def _multiply_rule(x: ShapedArray, y: ShapedArray, *, basis: Basis) -> ShapedArray:
    expect(x, (2, len(basis), basis.n))
    expect(y, x.shape)
    return residues(3, len(basis), basis.n)


@operation("ckks_multiply", (3, 3), _multiply_rule)
def multiply(x: Array, y: Array, *, basis: Basis) -> Array:
    """The three components of the product of two ciphertexts."""
    (x0, x1), (y0, y1) = ((component(ct, 0), component(ct, 1)) for ct in (x, y))
    middle = dot_mod([(x0, y1), (x1, y0)], basis.primes)
    return jnp.stack([ring.multiply(x0, y0, basis=basis), middle, ring.multiply(x1, y1, basis=basis)], -3)


def _rescale_rule(x: ShapedArray, *, basis: Basis, drop: int) -> ShapedArray:
    expect(x, (x.shape[0], len(basis), basis.n))
    return residues(x.shape[0], len(basis) - drop, basis.n)


@operation("ckks_rescale", (3,), _rescale_rule)
def rescale(x: Array, *, basis: Basis, drop: int) -> Array:
    """Every component divided by the last `drop` primes."""
    return ring.mod_down(x, basis=basis, drop=drop)


def _then_rescale(x: Array, basis: Basis, drop: int) -> Array:
    return rescale(x, basis=basis, drop=drop) if drop else x


def _relinearize_rule(x: ShapedArray, key: ShapedArray, *, gadget: Gadget, drop: int) -> ShapedArray:
    expect(x, (3, len(gadget.q), gadget.q.n))
    expect_key(key, gadget)
    return residues(2, len(gadget.q) - drop, gadget.q.n)


@operation("ckks_relinearize", (3, 4), _relinearize_rule)
def relinearize(x: Array, key: Array, *, gadget: Gadget, drop: int) -> Array:
    """Three components to two, then a rescale by `drop` limbs unless that is 0."""
    switched = _switch(ring.mod_up(component(x, 2), gadget=gadget), key, gadget)
    return _then_rescale(ring.add(x[..., :2, :, :], switched, basis=gadget.q), gadget.q, drop)


def _multiply_relinearize_rule(
    x: ShapedArray, y: ShapedArray, key: ShapedArray, *, gadget: Gadget, drop: int
) -> ShapedArray:
    return _relinearize_rule(_multiply_rule(x, y, basis=gadget.q), key, gadget=gadget, drop=drop)


@operation("ckks_multiply_relinearize", (3, 3, 4), _multiply_relinearize_rule)
def multiply_relinearize(x: Array, y: Array, key: Array, *, gadget: Gadget, drop: int) -> Array:
    """`multiply`, then `relinearize`."""
    return relinearize(multiply(x, y, basis=gadget.q), key, gadget=gadget, drop=drop)


def _rotate_rule(
    x: ShapedArray, elements: ShapedArray, *keys: ShapedArray, gadget: Gadget
) -> list[ShapedArray]:
    expect(x, (2, len(gadget.q), gadget.q.n))
    expect(elements, (len(keys),), np.uint32)
    for key in keys:
        expect_key(key, gadget)
    return [x] * len(keys)


@operation("ckks_rotate", (3, 1, 4), _rotate_rule, multiple_results=True)
def rotate(x: Array, elements: Array, *keys: Array, gadget: Gadget) -> list[Array]:
    """One key switch and automorphism of x for each key, sharing the raised digits.

    Conjugation is the element 2N - 1, and a switch between secrets is the element 1.
    """
    digits = ring.mod_up(component(x, 1), gadget=gadget)
    switched = (add_to_first(_switch(digits, key, gadget), component(x, 0), gadget.q) for key in keys)
    return list(jnp.broadcast_arrays(*(permute(y, elements, i, gadget.q) for i, y in enumerate(switched))))


def sum_present(terms: Array, diagonals: Array, absent: Absent, basis: Basis) -> Array:
    """`sum_products` without the absent entries. Neighbouring groups with equal gaps share one call."""
    giants, babies = diagonals.shape[-4:-2]
    gaps, parts = set(absent), []
    for present, run in itertools.groupby(
        range(giants), lambda g: [b for b in range(babies) if (g, b) not in gaps]
    ):
        groups = list(run)
        used, plain = terms, diagonals[..., groups[0] : groups[-1] + 1, :, :, :]
        if len(present) < babies:
            used, plain = used[..., np.array(present), :, :, :], plain[..., np.array(present), :, :]
        parts.append(ring.sum_products(used, plain, basis=basis, layout="contiguous"))
    return jnp.concatenate(parts, axis=-4)


def _linear_transform_rule(
    x: ShapedArray,
    diagonals: ShapedArray,
    elements: ShapedArray,
    *keys: ShapedArray,
    gadget: Gadget,
    baby_zero: bool,
    giant_zero: bool,
    absent: Absent,
    drop: int,
) -> ShapedArray:
    giants, babies = expect_polynomial(diagonals, gadget.qp).shape[:2]
    expect(elements, (babies - baby_zero + giants - giant_zero,), np.uint32)
    _rotate_rule(x, elements, *keys, gadget=gadget)
    return residues(2, len(gadget.q) - drop, gadget.q.n)


@operation("ckks_linear_transform", (3, 4, 1, 4), _linear_transform_rule)
def linear_transform(
    x: Array,
    diagonals: Array,
    elements: Array,
    *keys: Array,
    gadget: Gadget,
    baby_zero: bool,
    giant_zero: bool,
    absent: Absent,
    drop: int,
) -> Array:
    """The sum over g of giant_g(the sum over b of diagonals[g, b] * baby_b(x)), hoisted twice.

    `diagonals` is `[G, B, limbs + special, U]`, contiguous if U < N. `elements` and `keys` list the baby
    steps and then the giant steps; with `baby_zero` or `giant_zero` the first step is no rotation and has no
    entry. Sums stay modulo QP, so only each giant step's second component and the total are divided by P.
    A rescale by `drop` limbs follows unless that is 0. `absent` lists the (g, b) whose diagonal is stored as
    zeros, so an implementation may skip those products or not.
    """
    qp, special = gadget.qp, len(gadget.p)
    steps = iter(enumerate(keys))

    def rotated(first: Array, digits: Array) -> Array:
        i, key = next(steps)
        pair = add_to_first(ring.key_product(digits, key, gadget=gadget), first, qp)
        return permute(pair, elements, i, qp)

    raised = mul_constant(x, gadget.p.modulus, gadget.q.primes)
    raised = jnp.pad(raised, [(0, 0)] * (x.ndim - 2) + [(0, special), (0, 0)])
    digits = ring.mod_up(component(x, 1), gadget=gadget)
    babies = [raised] * baby_zero
    babies += [rotated(component(raised, 0), digits) for _ in range(baby_zero, diagonals.shape[-3])]
    groups = sum_present(jnp.stack(jnp.broadcast_arrays(*babies), axis=-4), diagonals, absent, qp)

    giants = [groups[..., 0, :, :, :]] * giant_zero
    if diagonals.shape[-4] > giant_zero:
        moving = groups[..., int(giant_zero) :, :, :, :]
        digits = ring.mod_up(ring.mod_down(component(moving, 1), basis=qp, drop=special), gadget=gadget)
        for g in range(moving.shape[-4]):
            giants.append(rotated(component(_pick(moving, g, -4), 0), _pick(digits, g, -4)))
    total = functools.reduce(functools.partial(ring.add, basis=qp), giants)
    return _then_rescale(ring.mod_down(total, basis=qp, drop=special), gadget.q, drop)
