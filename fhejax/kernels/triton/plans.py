"""The host's side of a launch: constants in the kernels' arithmetic, twiddle tables and plans."""

import dataclasses
import functools
import math
import struct
from collections.abc import Iterable, Sequence
from typing import Protocol

import jax
import numpy as np

from fhejax.ring import Basis
from fhejax.ring.tables import twiddle_factors

FLOAT_LIMIT = 2**50
HEADER_WORDS = 5  # the modulus, then the offset of its twiddles
JOB_WORDS = 26
NOWHERE = 2**64 - 1  # the place of an absent Galois element
NO_ELEMENTS = np.ones((1, 1, 1), np.uint32)

Index = tuple[int, ...]


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


def result_type(rows: Sequence[int], n: int, *operands: Shaped) -> jax.ShapeDtypeStruct:
    """`uint64[items, *rows, n]`, with as many items as the largest operand."""
    return jax.ShapeDtypeStruct((max(x.shape[0] for x in operands), *rows, n), np.uint64)


def place(x: Shaped, *index: int) -> int:
    """Row `index` of each item of `x[items, *rows, width]`. A single item serves the whole batch."""
    rows = x.shape[1:-1]
    first = 0
    for i, size in zip(index, rows, strict=True):
        if not 0 <= i < size:
            raise IndexError(f"there is no row {index} in {x.shape}")
        first = first * size + i
    return first | (math.prod(rows) if x.shape[0] > 1 else 0) << 32


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """The ring and the number format of one operation. Values cross limbs, so the limbs share a format."""

    n: int
    family: tuple[int, ...]
    floating: bool
    stride: int = 1  # the rows are polynomials in X^stride, of a ring so many times as large

    @classmethod
    def of(cls, *bases: Basis, fast_float: bool) -> "Arithmetic":
        """FP64 if the device is good at it and it covers every prime of `bases`."""
        family = tuple(dict.fromkeys(q for basis in bases for q in basis.family + basis.primes))
        return cls(bases[0].n, family, fast_float and all(max(b.primes) < FLOAT_LIMIT for b in bases))

    @property
    def radix(self) -> int:
        """What the kernels' `product` divides by."""
        return 1 if self.floating else 2**64

    def constant(self, value: int, q: int) -> int:
        """The word by which `product` multiplies by `value` modulo q."""
        centred = (value * self.radix + q // 2) % q - q // 2
        return _float_bits(centred) if self.floating else centred % 2**64

    def modulus(self, q: int) -> list[int]:
        """The four words that `load_modulus` reads."""
        if self.floating:
            return [_float_bits(q), _float_bits(1 / q), 0, 0]
        bits = q.bit_length()  # `reduce` shifts x to 63 bits and multiplies its top half by this reciprocal
        estimator = (61 - bits) << 32 | (1 << (27 + bits)) // q
        return [q, pow(q, -1, 2**64), estimator, self.constant(2**64, q)]

    @property
    def tables(self) -> np.ndarray:
        """The twiddles of the whole family, so that every level shares one constant."""
        return _tables(self)

    def plan(self, jobs: Iterable[tuple[int, Sequence[int]]], tail: Sequence[int] = ()) -> np.ndarray:
        """A row for each job (its prime and its fields), and then the words of `tail`."""
        headers = _headers(self)
        words: list[int] = []
        for q, fields in jobs:
            words += [*headers[q], *fields] + [0] * (JOB_WORDS - HEADER_WORDS - len(fields))
        return np.array([*words, *tail], np.uint64)


def _float_bits(value: float) -> int:
    return struct.unpack("<Q", struct.pack("<d", value))[0]


@functools.lru_cache(maxsize=32)
def _headers(arithmetic: Arithmetic) -> dict[int, list[int]]:
    size = arithmetic.n // 16 + arithmetic.n // 256
    return {q: [*arithmetic.modulus(q), row * size] for row, q in enumerate(arithmetic.family)}


@functools.lru_cache(maxsize=32)
def _tables(arithmetic: Arithmetic) -> np.ndarray:
    """For each prime, w[i] for i < N / 16 and then w[N / 2 + 128 * row] for each row: 34 KiB at N = 2^16."""
    n = arithmetic.n
    tables = np.zeros((len(arithmetic.family), n // 16 + n // 256), np.uint64)
    for table, q in zip(tables, arithmetic.family, strict=True):
        if arithmetic.floating and q >= FLOAT_LIMIT:
            continue
        high, low = twiddle_factors(n * arithmetic.stride, q, False, n, 128)
        first = (high[: n // 2048, None] * low).reshape(-1)
        centred = (np.concatenate([first, high[n // 256 :]]) * arithmetic.radix + q // 2) % q - q // 2
        table[:] = centred.astype(np.float64 if arithmetic.floating else np.int64).view(np.uint64)
    tables.flags.writeable = False
    return tables
