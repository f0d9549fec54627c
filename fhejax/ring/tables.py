"""Twiddle factors, computed on the host with Python integers."""

import functools

import numpy as np

from fhejax.ring.primes import smallest_root


def twiddle_factors(n: int, q: int, inverse: bool, count: int, split: int) -> tuple[np.ndarray, np.ndarray]:
    """Python integers `high`, `low` with twiddle[i] = high[i // split] * low[i % split] mod q, i < count."""
    root = pow(smallest_root(n, q), -1 if inverse else 1, q)

    def powers(size: int, stride: int) -> np.ndarray:
        table = [1]
        while len(table) < size:
            step = pow(root, n // (2 * len(table) * stride), q)
            table += [w * step % q for w in table]
        return np.array(table, object)

    return powers(count // split, split), powers(split, 1)


@functools.lru_cache(maxsize=256)
def twiddles(n: int, q: int, inverse: bool = False) -> np.ndarray:
    """uint64[n]: psi^bitrev(i) for the smallest primitive 2n-th root psi, or the inverses of those."""
    table = twiddle_factors(n, q, inverse, n, n)[1].astype(np.uint64)
    table.flags.writeable = False
    return table
