"""Running slots equations in the clear with noise of the real size."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fhejax._jax import JaxprEqn, Var
from fhejax.ckks.parameters import check_parameters
from fhejax.compiler.analysis.noise.sources import Gaussians, Sources, Term, paired, pairs, plus
from fhejax.compiler.compilation import Compilation
from fhejax.compiler.ir import loops, slots


class Noisy:
    """Gives the noisy value of each equation of a schedule. Arguments have the noise of a public-key encryption."""

    def __init__(self, schedule: Compilation, seed: Any) -> None:
        self._sources, self._gaussians = Sources(schedule, check_parameters(schedule.params)), Gaussians(seed)

    def __call__(self, eqn: JaxprEqn, operands: Sequence[Any], value: Any) -> np.ndarray:
        """From its operands or, for an argument or a loop's marker, from its `value`."""
        primitive, var, sources = eqn.primitive, eqn.outvars[0], self._sources
        if primitive in loops.MARKERS:
            return slots.tile(value, var.aval.shape[-1])[..., : var.aval.shape[-1]]
        count = len(slots.ciphertexts(primitive, operands))
        operands = [*sources.operands(eqn, operands[:count]), *operands[count:]]
        if size := sources.before(eqn):
            operands[0] = self._with(operands[0], [(size, operands[0].shape)])
        value = primitive.impl(*operands, **eqn.params) if value is None else value
        if primitive is slots.output_p:
            return value
        seen: dict[Var, Any] = dict(zip([*eqn.invars, var], [*operands, value], strict=True))
        terms = sources.after(eqn) + sources.rounding(
            eqn, seen.__getitem__, lambda x: np.abs(seen[x]).max(), seen.get
        )
        if primitive is slots.series_p:
            terms.append((sources.series(eqn, operands[0])[1], sources.shape(var)))
        if primitive is slots.bootstrap_p:
            common, rest = sources.sine(eqn, value)
            value, terms = value - common, [*terms, (rest, var.aval.shape)]
        if primitive is slots.bootstrap_p and var.aval.dtype == np.float64 and not pairs(eqn):
            value = self._with(value, terms)
            return value.real + value.imag * (not sources.params.schedule)
        return self._with(paired(value, pairs(eqn)), terms)

    def _with(self, value: np.ndarray, terms: list[Term]) -> np.ndarray:
        for factor, shape, *name in terms:
            value = plus(
                value, np.multiply(*slots.aligned(self._gaussians(shape, *name), np.atleast_1d(factor)))
            )
        return value
