"""How large the values of a slots program get on the calibration samples.

Most passes only insert steps that change no value, such as rescales. So values are numbered by what computes them, and
within one compilation the samples run again only for a number that is new.
"""

import contextlib
import contextvars
from collections.abc import Collection, Hashable, Iterator
from typing import Any

import numpy as np
from jax.extend.core import Literal

from fhejax._jax import JaxprEqn, Var
from fhejax._progress import track
from fhejax.compiler.analysis.simulate import calibration, magnitude, run_clear
from fhejax.compiler.compilation import Compilation
from fhejax.compiler.ir import slots
from fhejax.compiler.ir.primitives import material_p

_SAME_VALUE = (slots.relinearize_p, slots.rescale_p, slots.adjust_p, slots.bootstrap_p, slots.within_p)
_SCHEDULING = ("level", "scale", "plan")
_SMALL = 64  # constants of up to so many entries are compared by content


class _Memory:
    def __init__(self) -> None:
        self.largest: dict[int, float] = {}
        self._numbers: dict[Hashable, int] = {}
        self._held: dict[int, Any] = {}  # what is known by its id, which must not be reused

    def numbered(self, compilation: Compilation) -> dict[Var, int]:
        """Values of one number are equal on every sample."""
        samples = self._number(tuple(self._id(part) for pair in calibration(compilation) for part in pair))
        numbers: dict[Var, int] = {}
        for eqn in compilation.jaxpr.eqns:
            operands = tuple(
                self._constant(x.val) if isinstance(x, Literal) else numbers[x] for x in eqn.invars
            )
            if eqn.primitive in _SAME_VALUE:
                numbers[eqn.outvars[0]] = operands[0]
            elif eqn.primitive is material_p:
                numbers[eqn.outvars[0]] = self._constant(compilation.materials.get(eqn.params["name"]))
            else:
                ignored = _SCHEDULING if eqn.primitive in slots.DIALECT else ()
                params = frozenset(item for item in eqn.params.items() if item[0] not in ignored)
                layout = eqn.primitive is slots.input_p and compilation.inputs[eqn.params["index"]].layout
                name = samples, eqn.primitive, params, layout, operands
                numbers.update((var, self._number((name, i))) for i, var in enumerate(eqn.outvars))
        return numbers

    def _number(self, name: Hashable) -> int:
        return self._numbers.setdefault(name, len(self._numbers))

    def _id(self, x: Any) -> int:
        self._held[id(x)] = x
        return id(x)

    def _constant(self, x: Any) -> int:
        if x is None or np.size(x) > _SMALL:
            return self._number(self._id(x))
        return self._number((np.shape(x), np.asarray(x).dtype, np.asarray(x).tobytes()))


_memory: contextvars.ContextVar[_Memory | None] = contextvars.ContextVar("sampled", default=None)


@contextlib.contextmanager
def remembering() -> Iterator[None]:
    """Inside, passes share what the samples have shown."""
    token = _memory.set(_Memory())
    try:
        yield
    finally:
        _memory.reset(token)


def largest_sampled(compilation: Compilation, wanted: Collection[Var]) -> dict[Var, float]:
    """The largest absolute value of these results and clear operands of slots equations. Empty without samples."""
    if not compilation.options.samples:
        return {}
    memory = _memory.get() or _Memory()
    numbers = memory.numbered(compilation)
    missing = {var: 0.0 for var in wanted if numbers[var] not in memory.largest}

    def observe(var: Var, value: np.ndarray) -> None:
        if var in missing:
            missing[var] = max(missing[var], magnitude(value))

    def watch(eqn: JaxprEqn, value: np.ndarray) -> None:
        observe(eqn.outvars[0], value)

    def watch_operand(eqn: JaxprEqn, value: np.ndarray) -> None:
        observe(eqn.invars[1], value)

    for sample, moment in track(calibration(compilation) if missing else (), "Calibrating"):
        run_clear(compilation, sample, watch, watch_operand, moment)
    memory.largest.update((numbers[var], size) for var, size in missing.items())
    return {var: memory.largest[numbers[var]] for var in wanted}
