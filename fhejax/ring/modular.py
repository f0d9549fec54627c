"""Modular arithmetic on uint64 arrays in plain XLA, with one prime of up to 61 bits a limb.

It uses integers only: XLA has no explicit fused multiply-add, so float64 products would not be exact.
"""

import functools
from collections.abc import Iterable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from fhejax._jax import can_multiply_high

_TERMS_A_SUM = 64  # 64 products of 61-bit numbers fit 128 bits


def column(values: Iterable[int]) -> np.ndarray:
    """uint64[limbs, 1], which broadcasts over coefficients."""
    return np.array(list(values), np.uint64)[:, None]


def mulhi(a: ArrayLike, b: ArrayLike) -> Array:
    """The high 64 bits of a * b."""
    a, b = jnp.broadcast_arrays(a, b)
    return lax.mulhi(a, b) if can_multiply_high() else mulhi_by_halves(a, b)


def mulhi_by_halves(a: Array, b: Array) -> Array:
    """`mulhi` from four products of 32-bit halves."""
    half, mask = np.uint64(32), np.uint64(2**32 - 1)
    a1, a0, b1, b0 = a >> half, a & mask, b >> half, b & mask
    middle = a1 * b0 + (a0 * b0 >> half)
    return a1 * b1 + (middle >> half) + ((a0 * b1 + (middle & mask)) >> half)


def reduce_once(x: Array, bound: ArrayLike) -> Array:
    """[0, 2 * bound) to [0, bound). The subtraction wraps to a huge number where it is not wanted."""
    return jnp.minimum(x, x - bound)


def mul_shoup_lazy(x: Array, w: ArrayLike, w_shoup: ArrayLike, q: ArrayLike) -> Array:
    """x * w mod q, in [0, 2q), for any 64-bit x. Needs w_shoup = floor(w * 2^64 / q)."""
    return x * w - mulhi(x, w_shoup) * q


def mul_constant(x: Array, factors: Sequence[int] | int, primes: Sequence[int]) -> Array:
    """x * factor mod q, in [0, q), for any 64-bit x and a Python integer factor, or one for each limb."""
    each = [factors] * len(primes) if isinstance(factors, int) else factors
    reduced = [w % q for w, q in zip(each, primes, strict=True)]
    shoup = column((w << 64) // q for w, q in zip(reduced, primes, strict=True))
    return reduce_once(mul_shoup_lazy(x, column(reduced), shoup, column(primes)), column(primes))


def add_mod(a: Array, b: ArrayLike, primes: Sequence[int]) -> Array:
    """a + b mod q, all in [0, q)."""
    return reduce_once(a + b, column(primes))


def sub_mod(a: ArrayLike, b: Array, primes: Sequence[int]) -> Array:
    """a - b mod q, all in [0, q)."""
    difference = jnp.subtract(a, b)
    return jnp.minimum(difference, difference + column(primes))


def mul_mod(a: Array, b: ArrayLike, primes: Sequence[int]) -> Array:
    """a * b mod q, all in [0, q), by Barrett's method.

    Cutting the product and the reciprocal costs under 1/2 each, so the quotient is at most 1 short.
    """
    shift = column(q.bit_length() - 2 for q in primes)
    reciprocal = column((1 << (q.bit_length() + 62)) // q for q in primes)
    low = a * b
    top = (mulhi(a, b) << (np.uint64(64) - shift)) | (low >> shift)
    return reduce_once(low - mulhi(top, reciprocal) * column(primes), column(primes))


def reduce_wide(high: Array, low: Array, primes: Sequence[int]) -> Array:
    """high * 2^64 + low mod q, in [0, q), for any 64-bit halves."""
    return add_mod(mul_constant(high, 1 << 64, primes), mul_constant(low, 1, primes), primes)


def dot_wide(pairs: Sequence[tuple[Array, ArrayLike]]) -> tuple[Array, Array]:
    """The high and low halves of the sum of a * b, which must be below 2^128."""
    (a, b), *rest = pairs
    high, low = mulhi(a, b), a * b
    for a, b in rest:
        product = a * b
        low = low + product
        high = high + mulhi(a, b) + (low < product).astype(np.uint64)
    return high, low


def dot_mod(pairs: Sequence[tuple[Array, ArrayLike]], primes: Sequence[int]) -> Array:
    """The sum of a * b mod q, in [0, q), for factors below 2^61. It sums in 128 bits and reduces once."""
    starts = range(0, len(pairs), _TERMS_A_SUM)
    chunks = (reduce_wide(*dot_wide(pairs[i : i + _TERMS_A_SUM]), primes) for i in starts)
    return functools.reduce(lambda x, y: add_mod(x, y, primes), chunks)
