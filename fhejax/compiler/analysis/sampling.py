"""How large the values of a slots program get on the calibration samples.

Most passes only insert steps that change no value, such as rescales. So values are numbered by what computes them, and
within one compilation the samples run again only for a number that is new.
"""

import concurrent.futures
import contextlib
import contextvars
import os
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Literal

from fhejax._jax import JaxprEqn, Var
from fhejax._progress import track
from fhejax.compiler.analysis.simulate import Moment, calibration, run_clear
from fhejax.compiler.compilation import Compilation
from fhejax.compiler.ir import loops, slots
from fhejax.compiler.ir.dataflow import flow
from fhejax.compiler.ir.primitives import argument_p, material_p

_SAME_VALUE = (*slots.SAME_VALUE, slots.within_p)
_NEAR = 0.9  # of a value's peak over all samples
_SCHEDULING = ("level", "scale", "plan", "chained")
_BATCH, _SLOTS, _THREADS = 8, 1 << 19, 4  # a batch has at most so many samples, and slots in a value


class Extremes:
    """The least and the largest entries, `[groups, *shape]`, of the arrays that each group has been given."""

    def __init__(self, groups: int, shape: tuple[int, ...], dtype: Any = float) -> None:
        self.lows, self.highs = (np.full((groups, *shape), end, dtype) for end in (np.inf, -np.inf))

    def add(self, number: int, x: Any) -> None:
        """Widen a group by x. The numbers go round the groups."""
        for ends, pick in ((self.lows, np.minimum), (self.highs, np.maximum)):
            pick(own := ends[number % len(ends), ...], x, out=own)


class _Memory:
    def __init__(self) -> None:
        self.largest: dict[int, np.ndarray] = {}
        self._numbers: dict[Hashable, int] = {}
        self._held: dict[int, Any] = {}  # what is known by its id, which must not be reused

    def numbered(self, compilation: Compilation) -> dict[Var, int]:
        """Values of one number are equal on every sample."""
        samples = self._number(tuple(self._id(part) for pair in calibration(compilation) for part in pair))

        def transfer(eqn: JaxprEqn, read: list[int]) -> int | list[int]:
            pairs = zip(eqn.invars, read, strict=True)
            operands = tuple(self._literal(x.val) if isinstance(x, Literal) else n for x, n in pairs)
            if eqn.primitive in _SAME_VALUE:
                return operands[0]
            if eqn.primitive is material_p:
                return self._number(self._id(compilation.materials.get(eqn.params["name"])))
            ignored = _SCHEDULING if eqn.primitive in slots.DIALECT else ()
            params = frozenset(item for item in eqn.params.items() if item[0] not in ignored)
            layout = eqn.primitive is slots.input_p and compilation.inputs[eqn.params["index"]].layout
            name = samples, eqn.primitive, params, layout, operands
            return [self._number((name, i)) for i in range(len(eqn.outvars))]

        return flow(compilation.jaxpr.eqns, transfer, -1)

    def _number(self, name: Hashable) -> int:
        return self._numbers.setdefault(name, len(self._numbers))

    def _id(self, x: Any) -> int:
        self._held[id(x)] = x
        return id(x)

    def _literal(self, x: Any) -> int:
        array = np.asarray(x)
        return self._number((array.shape, array.dtype, array.tobytes()))


_memory: contextvars.ContextVar[_Memory | None] = contextvars.ContextVar("sampled", default=None)


@contextlib.contextmanager
def remembering() -> Iterator[None]:
    """Inside, passes share what the samples have shown."""
    token = _memory.set(_Memory())
    try:
        yield
    finally:
        _memory.reset(token)


def largest_sampled(compilation: Compilation, wanted: Collection[Var]) -> dict[Var, np.ndarray]:
    """On each sample, the largest absolute value of these results and clear operands of slots equations."""
    if not compilation.options.samples:
        return {}
    memory = _memory.get() or _Memory()
    numbers = memory.numbered(compilation)
    if missing := list({numbers[var]: var for var in wanted if numbers[var] not in memory.largest}.values()):
        work = _batches(compilation)
        with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, _THREADS)) as pool:
            # Only batches and stacks are large enough for NumPy to leave the interpreter free.
            is_large = len(work) < len(compilation.options.samples) or slots.has_stacks(
                compilation.jaxpr.eqns
            )
            mapping = pool.map if is_large else map
            runs = mapping(lambda job: _largest(compilation, missing, *job), work)
            found = np.concatenate(list(track(runs, "Calibrating", len(work))), axis=1)
        memory.largest.update(zip(map(numbers.__getitem__, missing), found, strict=True))
    return {var: memory.largest[numbers[var]] for var in wanted}


def covering(peaks: np.ndarray, count: int, least: float = 0.0) -> list[int]:
    """Samples on which each row of `peaks[values, samples]` comes near its largest.

    There are at most `count`, unless it takes more for every row to reach the share `least`.
    """
    peaks = np.array([x / x.max() for x in peaks if 0 < x.max() < np.inf], ndmin=2)
    chosen, reached = list[int](), np.zeros((len(peaks), 1))
    while peaks.size and reached.min() < (max(_NEAR, least) if len(chosen) < count else least):
        # Of the samples on which the least covered value is near its peak, the one that covers the others best.
        gains = np.maximum(peaks, reached).sum(axis=0) * (peaks[reached.argmin()] >= max(_NEAR, least))
        chosen.append(int(gains.argmax()))
        reached = np.maximum(reached, peaks[:, chosen[-1:]])
    return chosen


def _batches(compilation: Compilation) -> list[tuple[Sequence[np.ndarray], Moment | None]]:
    """The samples, stacked if slots equations do all that depends on them."""
    samples, eqns = compilation.options.samples, compilation.jaxpr.eqns
    if any(eqn.primitive in (argument_p, *loops.MARKERS) for eqn in eqns):
        return calibration(compilation)
    largest = max((eqn.outvars[0].aval.size for eqn in eqns if eqn.primitive in slots.DIALECT), default=1)
    size = min(_BATCH, max(_SLOTS // max(largest, 1), 1))
    parts = (samples[start : start + size] for start in range(0, len(samples), size))
    return [(list(map(np.stack, zip(*part, strict=True))), None) for part in parts]


def _largest(
    compilation: Compilation, wanted: Sequence[Var], sample: Sequence[np.ndarray], moment: Moment | None
) -> np.ndarray:
    """`[wanted, samples]`."""
    count = len(sample[0]) if np.ndim(sample[0]) > len(compilation.inputs[0].shape) else 1
    sizes = dict(zip(wanted, found := np.zeros((len(wanted), count)), strict=True))

    def observe(var: Var, value: np.ndarray) -> None:
        if var in sizes:
            rows = np.reshape(value, (count if np.ndim(value) > var.aval.ndim else 1, -1))
            rows = rows if rows.dtype.kind == "f" else np.abs(rows).astype(float)
            largest = np.fmax(np.fmax.reduce(rows, 1, initial=0), -np.fmin.reduce(rows, 1, initial=0))
            np.fmax(sizes[var], largest, out=sizes[var])

    def watch(eqn: JaxprEqn, value: np.ndarray) -> None:
        observe(eqn.outvars[0], value)

    def watch_operand(eqn: JaxprEqn, value: np.ndarray) -> None:
        observe(eqn.invars[1], value)

    run_clear(compilation, sample, watch, watch_operand, moment)
    return found
