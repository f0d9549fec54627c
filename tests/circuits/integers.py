"""The ckks operations in Python integers, so that a circuit on a tiny ring runs with nothing to compile.

XLA takes most of a minute over a bootstrap's levels. The slow tests check that it gives these bits.
"""

import contextlib
import functools
from unittest import mock

import numpy as np

from fhejax._jax import is_staging, is_traced
from fhejax.ring.primitive import Operation
from tests.ring import exact


@functools.cache
def _matrices(n, q):
    psi = exact.root(n, q)
    exponents = np.outer([2 * exact.reverse(i, n) + 1 for i in range(n)], np.arange(n))
    powers = np.array([pow(psi, e, q) for e in range(2 * n)], object)
    return powers[exponents.T % (2 * n)], powers[-exponents % (2 * n)] * pow(n, -1, q) % q


def _transform(x, basis, inverse):
    rows = [x[..., i, :] @ _matrices(basis.n, q)[inverse] % q for i, q in enumerate(basis.primes)]
    return np.stack(rows, -2)


ntt, inverse_ntt = (functools.partial(_transform, inverse=inverse) for inverse in (False, True))


def convert_base(x, source, target):
    return exact.convert(np.moveaxis(x, -2, 0), source)[..., None, :] % exact.moduli(target)


def ckks_rescale(x, basis, drop):
    if not drop:
        return x % exact.moduli(basis)
    kept, dropped = basis[:-drop], basis[-drop:]
    remainder = ntt(convert_base(inverse_ntt(x[..., -drop:, :], dropped), dropped, kept), kept)
    inverses = np.array([[pow(dropped.modulus, -1, q)] for q in kept.primes], object)
    return (x[..., :-drop, :] - remainder) * inverses % exact.moduli(kept)


def _digits(x, gadget):
    x = inverse_ntt(x, gadget.q)
    return [ntt(convert_base(x[span], gadget.q[span], gadget.qp), gadget.qp) for span in gadget.spans]


def _product(digits, key, gadget):
    rows = np.r_[: len(gadget.q), -len(gadget.p) : 0]
    return sum(digit * part[:, rows] for digit, part in zip(digits, key, strict=False))


def _raised(x, gadget):
    return np.concatenate([x * gadget.p.modulus, np.zeros((len(x), len(gadget.p), gadget.q.n), object)], 1)


def _lowered(x, gadget):
    return ckks_rescale(x, gadget.qp, len(gadget.p))


def _rotated(first, digits, element, key, gadget):
    n, pair = gadget.q.n, _product(digits, key, gadget)
    pair[0] += first
    return pair[
        ..., [exact.reverse((2 * exact.reverse(i, n) + 1) * element % (2 * n) // 2, n) for i in range(n)]
    ]


def ckks_relinearize(x, key, gadget, drop):
    total = _raised(x[:2], gadget) + _product(_digits(x[2], gadget), key, gadget)
    return ckks_rescale(_lowered(total, gadget), gadget.q, drop)


def ckks_rotate(x, elements, *keys, gadget):
    first, digits = _raised(x, gadget)[0], _digits(x[1], gadget)
    return [
        _lowered(_rotated(first, digits, *step, gadget), gadget) for step in zip(elements, keys, strict=True)
    ]


def ckks_linear_transform(x, diagonals, elements, *keys, gadget, baby_zero, giant_zero, absent, drop):
    steps, raised, digits = zip(elements, keys, strict=True), _raised(x, gadget), _digits(x[1], gadget)
    babies = [raised] * baby_zero
    babies += [
        _rotated(raised[0], digits, *next(steps), gadget) for _ in range(baby_zero, diagonals.shape[1])
    ]
    sums = [sum(map(np.multiply, babies, _dense(row, gadget.q))) for row in diagonals]
    total = sum(sums[:giant_zero])
    for first, second in sums[giant_zero:]:
        total = total + _rotated(first, _digits(_lowered(second, gadget), gadget), *next(steps), gadget)
    return ckks_rescale(_lowered(total, gadget), gadget.q, drop)


def _dense(plain, basis):
    return np.repeat(plain, basis.n // plain.shape[-1], -1)


def ckks_add(x, y, basis, subtract):
    total = np.zeros((max(len(x), len(y)), *x.shape[1:]), object)
    total[: len(x)] += x
    total[: len(y)] += -y if subtract else y
    return total % exact.moduli(basis)


def ckks_add_plain(x, plain, basis, layout, subtract):
    return ckks_add(x, _dense(plain, basis)[None], basis, subtract)


def ckks_multiply_plain(x, plain, basis, layout=None):
    return x * _dense(plain, basis) % exact.moduli(basis)


def ring_multiply(x, y, basis):
    return x * y % exact.moduli(basis)


def ckks_multiply(x, y, basis):
    return np.stack([x[0] * y[0], x[0] * y[1] + x[1] * y[0], x[1] * y[1]]) % exact.moduli(basis)


def ckks_drop(x, limbs):
    return x[:, :limbs]


def ckks_encode(period, bounds, basis, domain, generator):
    width = 2 * period.shape[-1]
    exponents = np.outer([pow(generator, j, 2 * width) for j in range(width // 2)], np.arange(width))
    scaled = (period @ np.exp(-1j * np.pi * (exponents % (2 * width)) / width)).real * 2 / width * bounds[0]
    spread = np.zeros((*period.shape[:-1], 1, basis.n), object)
    spread[..., 0, :: basis.n // width] = np.frompyfunc(round, 1, 1)(scaled)
    return ntt(spread % exact.moduli(basis), basis)[..., :: basis.n // width]


def _itemwise(function, ranks, arrays, params):
    if not (most := max(ranks)):
        return function(*arrays, **params)
    size = max(len(x) for x, rank in zip(arrays, ranks, strict=True) if rank == most)
    items = (
        [x[i % len(x)] if rank == most else x for x, rank in zip(arrays, ranks, strict=True)]
        for i in range(size)
    )
    return np.stack(
        [_itemwise(function, [min(rank, most - 1) for rank in ranks], xs, params) for xs in items]
    )


@contextlib.contextmanager
def in_integers(leaving=()):
    """Eager operations on ciphertexts in NTT form run here, except those named in `leaving`."""
    compiled = Operation.__call__

    def call(operation, *operands, **params):
        function = globals().get(operation.name)
        if function is None or operation.name in leaving or is_traced(operands) or is_staging():
            return compiled(operation, *operands, **params)
        arrays = [x.astype(object) if x.dtype.kind == "u" else x for x in map(np.asarray, operands)]
        result = _itemwise(function, operation.batch_ranks(arrays), arrays, params)
        return list(map(exact.device, result)) if operation.multiple_results else exact.device(result)

    with mock.patch.object(Operation, "__call__", call):
        yield
