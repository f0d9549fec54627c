"""Linear maps between tiled arrays, described by axes: products with weights, convolutions, pooling and moves.

A stencil's weights stay the tensor that they are. Its rotations follow from the two tilings, and each diagonal from
index arithmetic, so nothing here lists multiply-adds.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fhejax.compiler.tiling import COPY, SPARE, Shape, Tiling, numpy_for

_LISTED = 64  # the slots of a longer axis are taken bit by bit, padding included


class Window(NamedTuple):
    """Along one axis of the operand, tap k of the result's entry i reads entry i * stride + k * dilation - low.

    i counts along the result's `axis`. With no such axis, -1, the taps are the whole of the operand's axis.
    """

    axis: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    low: int = 0


def is_identity(window: Window, size: int, result: Shape) -> bool:
    """Whether the operand's axis, of this size, simply is one of the result's."""
    return window.axis >= 0 and window == Window(window.axis) and result[window.axis] == size


def convolve(x: np.ndarray, weights: np.ndarray, windows: Sequence[Window], shape: Shape) -> np.ndarray:
    """The sum over all taps of `weights[*batch, *shape, *taps]` times the entry of `x[*batch, ...]` that they read.

    Any axis of the weights may have size 1. Along an axis that x lacks, the result then has size 1 too.
    """
    # Or NumPy would make a complex copy of the weights.
    if np.iscomplexobj(x) and np.isrealobj(weights) and weights.size > 1:
        batch = max(x.ndim - len(windows), weights.ndim - len(shape) - len(windows))
        x = x.reshape((1,) * (batch + len(windows) - x.ndim) + x.shape)
        parts = convolve(np.stack([x.real, x.imag]), weights, windows, shape)
        y = np.empty(parts.shape[1:], complex)
        y.real, y.imag = parts
        return y
    # Batch axes are negative, and taps follow the result's axes.
    labels = list(range(len(windows) - x.ndim, 0))
    for k, window in enumerate(windows):
        at = len(labels)
        if window.axis < 0 or is_identity(window, x.shape[at], shape):
            labels.append(len(shape) + k if window.axis < 0 else window.axis)
            continue
        entry, tap = np.ogrid[: shape[window.axis], : window.taps]
        read = entry * window.stride + tap * window.dilation - window.low
        inside = (read >= 0) & (read < x.shape[at])
        x = np.take(x, np.where(inside, read, 0), axis=at)
        x[(*[slice(None)] * at, ~inside)] = 0
        labels += [window.axis, len(shape) + k]
    own = list(range(len(shape) + len(windows) - weights.ndim, len(shape) + len(windows)))
    return _contract(x, labels, weights, own, range(min([0, *labels, *own]), len(shape)))


def _contract(x: np.ndarray, left: list[int], y: np.ndarray, right: list[int], kept: range) -> np.ndarray:
    """`einsum` as one batched matrix product. Axes of size 1 broadcast."""
    a, b = ({k: n for k, n in zip(own, z.shape, strict=True) if n != 1} for own, z in ((left, x), (right, y)))
    batch, summed = ([k for k in a if k in b and (k in kept) == keep] for keep in (True, False))
    rows, columns = ([k for k in own if k not in other and k in kept] for own, other in ((a, b), (b, a)))

    def matrices(z: np.ndarray, sizes: dict[int, int], *groups: list[int]) -> np.ndarray:
        order = [list(sizes).index(k) for group in groups for k in group]
        alone = tuple(range(len(order), len(sizes)))
        z = z.reshape(list(sizes.values())).transpose(
            order + [k for k in range(len(sizes)) if k not in order]
        )
        z = z.sum(alone, np.result_type(z, float)) if alone else z
        return z.reshape([math.prod(sizes[k] for k in group) for group in groups])

    x, y = matrices(x, a, batch, rows, summed), matrices(y, b, batch, summed, columns)
    made, sizes = batch + rows + columns, a | b
    product = (x @ y if summed else x * y).reshape([sizes[k] for k in made])
    return product.transpose(np.argsort(made)).reshape([sizes.get(k, 1) for k in kept])


@dataclasses.dataclass(frozen=True)
class Stencil:
    """`convolve` from the tiling `source` to `target`, with weights of the shape `weights`.

    The first two axes of both tilings have no slot bits, and count items that are mapped apart. Those along the first
    share their weights. A stencil reads no slot that holds no entry, and leaves zeros in all such.
    """

    source: Tiling
    target: Tiling
    windows: tuple[Window, ...]
    weights: Shape

    def __post_init__(self) -> None:
        object.__setattr__(self, "windows", tuple(Window(*window) for window in self.windows))

    @property
    def items(self) -> tuple[int, int]:
        """How many items share their weights, and how many sets of weights there are."""
        return self.source.shape[0], self.source.shape[1]

    @property
    def blocks(self) -> tuple[int, int]:
        """How many ciphertexts one item has, before and after."""
        return math.prod(self.source.extents[2:]), math.prod(self.target.extents[2:])

    @property
    def periods(self) -> tuple[int, int]:
        """The shorter and the longer of the two. Offsets count modulo the first, and the sums fill the second."""
        return min(self.source.period, self.target.period), max(self.source.period, self.target.period)

    @functools.cached_property
    def period(self) -> int:
        """That of every diagonal. Bits that only pass through, such as those of tokens above features, add nothing."""

        def passes(position: int) -> bool:
            (axis, bit), label = self.source.at(position), self.target.at(position)
            if axis < 0:
                return (axis, bit) == label == COPY
            window, size = self.windows[axis], self.source.shape[axis]
            whole = is_identity(window, size, self.target.shape) and not size & (size - 1)
            return whole and label == (window.axis, bit) and self.weights[window.axis] == 1

        positions = range(self.periods[1].bit_length() - 1)
        return max((2 << position for position in positions if not passes(position)), default=1)

    @functools.cached_property
    def offsets(self) -> tuple[int, ...]:
        """The rotations that bring an entry to one that reads it."""
        octets = np.frombuffer(self.offset_set.to_bytes(-(-self.periods[0] // 8), "little"), np.uint8)
        return tuple(np.flatnonzero(np.unpackbits(octets, bitorder="little")).tolist())

    @functools.cached_property
    def offset_set(self) -> int:
        """The offsets as the bits of an integer, which is quicker to count. It has at least one."""
        period, reached = self.periods[0], 1
        for steps in self._steps():
            shifted = functools.reduce(
                int.__or__, (reached << step for step in {k % period for k in steps}), 0
            )
            reached = (shifted | shifted >> period) & ((1 << period) - 1)
        return reached or 1

    def _steps(self) -> list[list[int]]:
        """Sets of steps. An offset is the sum of one from each. A source's copies are read where they lie."""
        source, target, moving = self.source, self.target, ~self.source.mask(COPY)

        def along(tiling: Tiling, axis: int, sign: int) -> list[list[int]]:
            size = tiling.shape[axis]
            if size <= _LISTED and size & (size - 1):
                return [(sign * (tiling.slot(axis, np.arange(size)) & moving)).tolist()]
            return [[0, sign * (1 << position & moving)] for position in tiling.held[axis].values()]

        sets = [[0, 1 << p & moving] for p, label in enumerate(target.bits) if label == COPY]
        for axis in set(range(len(target.shape))) - {window.axis for window in self.windows}:
            sets += along(target, axis, 1)
        for axis, window in enumerate(self.windows):
            if window.axis < 0:
                sets += along(source, axis, -1)
            elif is_identity(window, source.shape[axis], target.shape):
                bits = {*source.held[axis], *target.held[window.axis]}
                sets += [
                    [0, (target.slot(window.axis, 1 << bit) & moving) - source.slot(axis, 1 << bit)]
                    for bit in bits
                ]
            else:
                entry, tap = np.ogrid[: target.shape[window.axis], : window.taps]
                read = entry * window.stride + tap * window.dilation - window.low
                steps = (target.slot(window.axis, entry) & moving) - source.slot(axis, read)
                sets.append(np.unique(steps[(read >= 0) & (read < source.shape[axis])]).tolist())
        return sets

    def apply(self, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """In the clear, from `[*batch, count, period]` to the same. The weights may have batch axes too."""
        return self.of_entries(self.source.unpack(x), weights)

    def of_entries(self, entries: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The same from the unpacked operand."""
        y = convolve(entries, weights, self.windows, self.target.shape)
        batch = y.shape[: y.ndim - len(self.target.shape)]
        return self.target.pack(np.broadcast_to(y, batch + self.target.shape))

    def reads(self, giants: Any, babies: Any) -> tuple[Any, Any]:
        """For each slot of each diagonal, the flat index of its weight, and whether it has one.

        Both broadcast to `[weight sets, giants, outputs, babies, inputs, period]`. A diagonal multiplies the input
        rotated by its baby step, and the sum is then rotated by the giant step. The steps may be traced.
        """
        xp, source, target = numpy_for(giants, babies), self.source, self.target

        def along(axis: int, values: Any) -> Any:
            values = xp.arange(values, dtype=np.int32) if isinstance(values, int) else values
            return values.reshape([-1 if k == axis else 1 for k in range(6)])

        def indices(tiling: Tiling, block: Any, slot: Any) -> list[Any]:
            axes = range(2, len(tiling.shape))
            digits = (block // math.prod(tiling.extents[a + 1 :]) % tiling.extents[a] for a in axes)
            own = [tiling.index(a, digit, slot) for a, digit in zip(axes, digits, strict=True)]
            return [0, along(0, self.items[1]), *own]

        slot = along(5, self.period)
        landing, start = (slot + along(1, giants)) % target.period, (slot - along(3, babies)) % source.period
        before = indices(source, along(4, self.blocks[0]), start)
        after = indices(target, along(2, self.blocks[1]), landing)
        tests = [start & source.mask(SPARE) == 0, landing & target.mask(SPARE) == 0]
        tests += [(start ^ landing) & source.mask(COPY) == 0]
        tests += [i < size for i, size in zip(before + after, source.shape + target.shape, strict=True)]
        taps = []
        for i, window in zip(before, self.windows, strict=True):
            distance = i if window.axis < 0 else i + window.low - after[window.axis] * window.stride
            taps.append(distance // window.dilation)
            tests += [distance >= 0, taps[-1] < window.taps, distance % window.dilation == 0]
        present = functools.reduce(lambda a, b: a & b, sorted(tests, key=np.size))
        flat = 0
        for i, size in zip(after + taps, self.weights, strict=True):
            flat = flat * size + i if size > 1 else flat
        return xp.where(present, flat, 0), present
