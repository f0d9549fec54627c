"""Running slots equations in the clear with noise of the real size.

Gaussian noise that is alike in all slots adds up as squares. So a value that has one reader *owes* it, and it is drawn
once for a run of steps that change no slot, and only for the slots that a stencil reads.
"""

import collections
import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from fhejax._jax import JaxprEqn, Var
from fhejax.ckks.parameters import check_parameters
from fhejax.compiler.analysis.noise.drawing import Gaussians
from fhejax.compiler.analysis.noise.sources import Shape, Sources, Term, paired, pairs
from fhejax.compiler.compilation import Compilation
from fhejax.compiler.ir import loops, slots
from fhejax.compiler.ir.primitives import argument_p

_known: weakref.WeakKeyDictionary[Compilation, Sources] = weakref.WeakKeyDictionary()


class Noisy:
    """Gives the noisy value of each equation of a schedule. Arguments have the noise of a public-key encryption."""

    def __init__(self, schedule: Compilation, seed: Any) -> None:
        self._sources = _known.get(schedule) or Sources(schedule, check_parameters(schedule.params))
        if not any(eqn.primitive is argument_p for eqn in schedule.jaxpr.eqns):  # the weights never change
            _known[schedule] = self._sources
        self._gaussians, self._owed = Gaussians(self._sources, seed), dict[Var, float]()

    def __call__(self, eqn: JaxprEqn, operands: Sequence[Any], value: Any) -> np.ndarray:
        """From its operands or, for an argument or a loop's marker, from its `value`."""
        primitive, var, sources = eqn.primitive, eqn.outvars[0], self._sources
        if primitive in loops.MARKERS:
            return slots.tile(value, var.aval.shape[-1])[..., : var.aval.shape[-1]]
        count = len(slots.ciphertexts(primitive, operands))
        operands = [*sources.operands(eqn, operands[:count]), *operands[count:]]
        owed = math.hypot(self._owed.pop(eqn.invars[0], 0.0), sources.before(eqn)) if count else 0.0
        if _reads_entries(eqn):
            value, owed = self._transformed(eqn, owed, *operands), 0.0
        elif owed and not _passes_noise(eqn):
            operands[0], owed = self._gaussians.added(operands[0], [(owed, operands[0].shape)]), 0.0
        # A plan reaches its offsets modulo the value's period, and noise has a longer one.
        params = eqn.params | {"plan": None} if primitive is slots.linear_p else eqn.params
        value = primitive.impl(*operands, **params) if value is None else value
        if primitive is slots.output_p:
            return value
        seen: dict[Var, Any] = dict(zip([*eqn.invars, var], [*operands, value], strict=True))
        terms = [(owed, var.aval.shape), *sources.after(eqn)]
        terms += sources.rounding(eqn, seen.__getitem__, lambda x: _size(x, seen[x]), seen.get)
        if primitive is slots.series_p:
            terms.append((sources.series(eqn, operands[0])[1], sources.shape(var)))
        if primitive is slots.bootstrap_p:
            common, rest = sources.sine(eqn, value)
            value, terms = value - common, [*terms, (rest, var.aval.shape)]
        if primitive is slots.bootstrap_p and var.aval.dtype == np.float64 and not pairs(eqn):
            value = self._gaussians.added(value, terms)
            return value.real + value.imag * (not sources.params.schedule)
        value = paired(value, pairs(eqn))
        return self._owing(var, value, terms, self._gaussians.is_own(eqn, operands, value))

    def _transformed(self, eqn: JaxprEqn, size: float, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
        stencil = eqn.params["stencil"]
        entries = stencil.source.unpack(slots.as_stack(x, stencil.source.count, stencil.source.period))
        is_own = self._gaussians.is_own(eqn, [x], entries)
        entries = self._gaussians.added(entries, [(size, entries.shape)], is_own)
        return slots.as_value(stencil.of_entries(entries, weights))

    def _owing(self, var: Var, value: np.ndarray, terms: list[Term], is_own: bool) -> np.ndarray:
        """The value with these terms, but for what it can owe."""
        reader, even = self._sources.sole_readers.get(var), collections.defaultdict[Shape, float](float)
        others: list[Term] = []
        for term in terms:
            if np.ndim(term[0]) or term[2:]:
                others.append(term)
            else:
                even[term[1]] = math.hypot(even[term[1]], term[0])
        if reader and (_passes_noise(reader) or _reads_entries(reader)):
            self._owed[var] = even.pop(var.aval.shape)
        terms = [*((size, shape) for shape, size in even.items()), *others]
        result = self._gaussians.added(value, terms, is_own)
        self._gaussians.hand_over(var, is_own or result is not value)
        return result


def _passes_noise(eqn: JaxprEqn) -> bool:
    """Whether each slot of the result is a slot of the first operand, and no two are the same one."""
    if eqn.primitive is slots.take_p:
        return len(eqn.invars) == 1 and len(set(eqn.params["picks"])) == len(eqn.params["picks"])
    return eqn.primitive in (slots.relinearize_p, slots.rescale_p, slots.adjust_p)


def _reads_entries(eqn: JaxprEqn) -> bool:
    """Whether it is a stencil that reads each entry from a slot of its own."""
    return (
        eqn.primitive is slots.transform_p
        and eqn.invars[0].aval.shape[-1] >= eqn.params["stencil"].source.period
    )


def _size(var: Var, x: np.ndarray) -> float:
    """The largest absolute value. Of real slots the imaginary parts are noise, which need not be joined to them."""
    is_noisy = x.dtype == complex and var.aval.dtype == float
    return slots.largest(np.ascontiguousarray(x).view(float) if is_noisy else x)
