"""Layouts described by axes: each bit of an index goes to a bit of the slot's number, or to the stack of ciphertexts.

So 768 features can be 3 ciphertexts of 256, a transpose only relabels, and a rotation's steps follow from a formula.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from fhejax._jax import is_traced

Shape = tuple[int, ...]
Bit = tuple[int, int]  # an axis, and a bit of the index along it

COPY: Bit = (-1, 0)  # the slots where this bit is set repeat those where it is not
SPARE: Bit = (-2, 0)  # the slots where this bit is set hold no entry


def width(size: int) -> int:
    """How many bits an index below `size` has."""
    return max(size - 1, 0).bit_length()


def numpy_for(*arrays: Any) -> Any:
    """`jax.numpy` if any of these is traced, and else `numpy`."""
    return jnp if is_traced(arrays) else np


def move_bits(x: Any, moves: Iterable[tuple[int, int]]) -> Any:
    """The integers whose bit `to` is bit `source` of x, for each (source, to), and whose other bits are 0."""
    return sum(((x >> source & 1) << to for source, to in moves), x * 0)


@dataclasses.dataclass(frozen=True)
class Tiling:
    """`bits[p]` is what bit p of a slot's number stands for. Longer rings repeat these 2^len(bits) slots.

    The other bits of each index make up its *digit*, and the digits of all axes number the ciphertexts in row-major
    order. An axis is padded until its slot bits divide it. Slots of padding and SPARE slots hold no entry.
    """

    shape: Shape
    bits: tuple[Bit, ...]

    @classmethod
    def of(cls, shape: Sequence[int], bits: Iterable[Bit]) -> "Tiling":
        """The tiling in its one spelling: a bit that no index has is SPARE, and the last is no COPY."""
        kept = [SPARE if axis >= 0 and bit >= width(shape[axis]) else (axis, bit) for axis, bit in bits]
        while kept[-1:] == [COPY]:
            kept.pop()
        return cls(tuple(shape), tuple(kept))

    @classmethod
    def row_major(cls, shape: Shape, period: int) -> "Tiling | None":
        """Row-major order in ciphertexts of this period. It is a tiling if only the first axis has an odd size."""
        inner = [size for size in shape if size > 1][1:]
        if not all(shape) or any(size & (size - 1) for size in inner):
            return None
        bits = [(axis, bit) for axis in reversed(range(len(shape))) for bit in range(width(shape[axis]))]
        return cls.of(shape, (bits + [SPARE] * width(period))[: width(period)])

    @property
    def period(self) -> int:
        """After how many slots a ciphertext repeats."""
        return 1 << len(self.bits)

    @functools.cached_property
    def held(self) -> tuple[dict[int, int], ...]:
        """For each axis, the position of each of its bits that lies in the slots."""
        axes = range(len(self.shape))
        return tuple({bit: p for p, (own, bit) in enumerate(self.bits) if own == axis} for axis in axes)

    @functools.cached_property
    def padded(self) -> Shape:
        """The shape with its padding."""
        steps = (1 << self.reach(axis) for axis in range(len(self.shape)))
        return tuple(-(-size // step) * step for size, step in zip(self.shape, steps, strict=True))

    @functools.cached_property
    def extents(self) -> Shape:
        """How many values each axis's digit takes."""
        return tuple(size >> len(held) for size, held in zip(self.padded, self.held, strict=True))

    @functools.cached_property
    def count(self) -> int:
        """How many ciphertexts the array takes."""
        return math.prod(self.extents)

    @property
    def is_full(self) -> bool:
        """Whether every slot holds an entry."""
        return self.padded == self.shape and SPARE not in self.bits

    def reach(self, axis: int) -> int:
        """One more than the axis's highest bit that lies in the slots."""
        return max(self.held[axis], default=-1) + 1

    def at(self, position: int) -> Bit:
        """What a bit of the slot's number stands for, also beyond the period."""
        return self.bits[position] if position < len(self.bits) else COPY

    def mask(self, label: Bit) -> int:
        """The bits of a slot's number that are COPY, or SPARE."""
        return sum(1 << p for p, own in enumerate(self.bits) if own == label)

    def slot(self, axis: int, index: Any) -> Any:
        """What an index along one axis adds to the slot's number."""
        return move_bits(index, self.held[axis].items())

    def digit(self, axis: int, index: Any) -> Any:
        """The digit of an index along one axis."""
        stacked = self._stacked(axis)
        return move_bits(index, ((bit, k) for k, bit in enumerate(stacked))) | (
            index >> self.reach(axis) << len(stacked)
        )

    def index(self, axis: int, digit: Any, slot: Any = 0) -> Any:
        """The index along one axis that a digit and a slot stand for."""
        stacked = self._stacked(axis)
        own = move_bits(digit, enumerate(stacked)) | (digit >> len(stacked) << self.reach(axis))
        return own | move_bits(slot, ((p, bit) for bit, p in self.held[axis].items()))

    def positions(self) -> np.ndarray:
        """For each entry in row-major order, the first slot that holds it, counted across the ciphertexts."""
        total, stride = np.zeros((), np.int64), self.count * self.period
        for axis, size in enumerate(self.shape):
            index, stride = np.arange(size), stride // self.extents[axis]
            total = np.add.outer(total, self.digit(axis, index) * stride + self.slot(axis, index))
        return total.ravel()

    def pack(self, x: Any) -> Any:
        """`[*batch, *shape]` as `[*batch, count, period]`, with zeros where no entry lies. x may be traced."""
        xp, batch = numpy_for(x), x.shape[: x.ndim - len(self.shape)]
        if self.padded != self.shape:
            gaps = [(0, a - b) for a, b in zip(self.padded, self.shape, strict=True)]
            x = xp.pad(x, [(0, 0)] * len(batch) + gaps)
        sizes, order = self._factors
        x = x.reshape(math.prod(batch), *sizes).transpose(0, *(k + 1 for k in order))
        position = 0
        for label, run in itertools.groupby(self.bits):
            count = 1 << len(list(run))
            if label in (COPY, SPARE):
                x = x.reshape(-1, 1, 1 << position)
                x = xp.repeat(x, count, 1) if label == COPY else xp.pad(x, [(0, 0), (0, count - 1), (0, 0)])
            position += width(count)
        return x.reshape(*batch, self.count, self.period)

    def unpack(self, x: np.ndarray) -> np.ndarray:
        """`[*batch, count, period]` as `[*batch, *shape]`."""
        batch, (sizes, order) = x.shape[:-2], self._factors
        first = tuple(0 if label in (COPY, SPARE) else slice(None) for label in reversed(self.bits))
        x = x.reshape(-1, *(2,) * len(self.bits))[(slice(None), *first)]
        x = x.reshape(math.prod(batch), *(sizes[k] for k in order)).transpose(0, *(np.argsort(order) + 1))
        inside: Any = (..., *map(slice, self.shape))
        return x.reshape((*batch, *self.padded))[inside]

    def __repr__(self) -> str:
        """The slot's bits from the lowest, with neighbours that belong together joined."""
        runs = []
        shifted = ((axis, bit - p if axis >= 0 else 0) for p, (axis, bit) in enumerate(self.bits))
        start = 0
        for (axis, shift), run in itertools.groupby(shifted):
            end = start + len(list(run))
            unused = f"{end - start} {'copy' if axis == COPY[0] else 'spare'}"
            runs.append(f"bits {start + shift}-{end - 1 + shift} of axis {axis}" if axis >= 0 else unused)
            start = end
        return f"Tiling({self.shape}: {', '.join(runs) or 'no bits'})"

    def _stacked(self, axis: int) -> list[int]:
        return [bit for bit in range(self.reach(axis)) if bit not in self.held[axis]]

    @functools.cached_property
    def _factors(self) -> tuple[list[int], list[int]]:
        """The padded array as axes of one bit each, below a first for the rest; and their order in ciphertexts."""
        labels = [(a, bit) for a in range(len(self.shape)) for bit in range(self.reach(a), -1, -1)]
        sizes = [self.padded[a] >> bit if bit == self.reach(a) else 2 for a, bit in labels]
        stacked = [k for k, label in enumerate(labels) if label not in self.bits]
        return sizes, stacked + [labels.index(label) for label in reversed(self.bits) if label[0] >= 0]
