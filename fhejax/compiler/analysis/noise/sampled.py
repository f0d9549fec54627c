"""The noise of a calibrated program: errors meet the values that the samples give."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fhejax._jax import JaxprEqn, Var
from fhejax.compiler.analysis.bounds import bounds
from fhejax.compiler.analysis.noise.sources import WEIGHTED, Sources, Term, plus
from fhejax.compiler.analysis.noise.walk import Brought, Walk
from fhejax.compiler.analysis.sampling import covering
from fhejax.compiler.analysis.simulate import Moment, calibration, run_clear
from fhejax.compiler.compilation import Compilation
from fhejax.compiler.ir import loops, slots
from fhejax.compiler.ir.concrete import compute
from fhejax.compiler.ir.primitives import argument_p

Sample = tuple[Sequence[np.ndarray], Moment | None]
_NONLINEAR = (*slots.OF_CIPHERTEXTS, slots.series_p, slots.bootstrap_p)


def telling(compilation: Compilation, count: int) -> list[Sample]:
    """At most so many samples: those on which values are largest, where errors grow most, and evenly spread ones."""
    samples = calibration(compilation)
    if len(samples) <= count:  # a copy would only take draws from the others
        return list(
            {(id(moment), *(x.tobytes() for x in xs)): (xs, moment) for xs, moment in samples}.values()
        )
    chosen = covering(np.array(list(bounds(compilation).peaks.values())), count)
    spread = np.linspace(0, len(samples) - 1, count - len(chosen)).astype(int).tolist()
    return [samples[i] for i in dict.fromkeys(chosen + spread)]


class SampledWalk(Walk):
    """A scene for each sample. Errors keep their signs, so they cancel and add up as they do under encryption."""

    def __init__(
        self,
        compilation: Compilation,
        sources: Sources,
        draws: int,
        brought: Sequence[Brought],
        samples: list[Sample],
    ) -> None:
        super().__init__(compilation, sources, draws, brought)
        self.scenes, self._seen = len(samples), dict[Var, Any]()
        factors = {var for eqn in sources.eqns if eqn.primitive in _NONLINEAR for var in eqn.invars}
        factors |= set(self.fits.starts.values())
        clear = {eqn.invars[1]: eqn for eqn in sources.eqns if eqn.primitive in WEIGHTED}
        varying = {var: eqn for var, eqn in clear.items() if self.known(var) is None}
        self.margin = compilation.options.margin if factors or varying else 1.0

        def record(var: Var) -> np.ndarray:
            factors.add(var)
            return np.zeros(var.aval.shape)

        for eqn in sources.eqns:  # to learn which values the rounding of weights is to meet
            sources.rounding(eqn, record, self.size, self.known)
        batched = not any(eqn.primitive in (argument_p, *loops.MARKERS) for eqn in compilation.jaxpr.eqns)

        def watch(eqn: JaxprEqn, value: np.ndarray) -> None:
            if eqn.outvars[0] in factors:
                self._seen.setdefault(eqn.outvars[0], []).append(value)

        def watch_operand(eqn: JaxprEqn, value: np.ndarray) -> None:
            if varying.get(eqn.invars[1]) is eqn:
                self._seen.setdefault(eqn.invars[1], []).append(value)

        if batched:
            samples = [([np.stack(x) for x in zip(*(values for values, _ in samples), strict=True)], None)]
        for sample, moment in samples if factors or varying else ():
            run_clear(compilation, sample, watch, watch_operand, moment)
        for var, seen in self._seen.items():
            self._seen[var] = np.expand_dims(seen[0] if batched else np.stack(seen), 1)

    def values(self, var: Var) -> np.ndarray:
        return self._seen[var] if var in self._seen else super().values(var)

    def reach(self, var: Var) -> tuple[np.ndarray, np.ndarray]:
        return self._seen[var][:, 0], self._seen[var][:, 0]

    def pattern(self, shape: tuple[int, ...]) -> np.ndarray:
        """Partly alike in all slots, for a later sum, and partly at random, for a later difference."""
        return self.gaussians.random.choice([-1.0, 2.0], (self.scenes, *shape))

    def step(self, eqn: JaxprEqn, operands: list[Any]) -> Any:
        error, var = super().step(eqn, operands), eqn.outvars[0]
        if self.fits.starts.get(var) is var:
            self.enter_fit(var, error)
        if var not in self.fits.results:
            return error
        error = self.noisy(error, self.overshoot(var))
        return error if (crossed := self.crossings(var)) is None else plus(error, crossed)

    def through(self, eqn: JaxprEqn, errors: list[np.ndarray]) -> np.ndarray:
        primitive = eqn.primitive
        if primitive in slots.OF_CIPHERTEXTS:
            x, y = map(self.values, eqn.invars)
            if primitive is slots.multiply_p and x is y:
                return compute(eqn, 2 * x, errors[0])
            if primitive is slots.matmul_p:
                return slots.sum_of_matmuls((x, errors[1]), (errors[0], y), sizes=eqn.params["sizes"])
            return plus(compute(eqn, x, errors[1]), compute(eqn, errors[0], y))
        if primitive is slots.series_p:
            slope, noise = self.sources.series(eqn, self.values(eqn.invars[0]))
            terms: list[Term] = [(noise, self.sources.shape(eqn.outvars[0]))]
            return self.noisy(np.multiply(*slots.aligned(errors[0], slope)), terms, True)
        if primitive not in WEIGHTED:
            return compute(eqn, *errors)
        var = eqn.invars[1]
        weights = self._seen[var] if var in self._seen else self.bounds.balls[var].centre
        if primitive is slots.linear_p:
            return slots.apply_diagonals(errors[0], weights, offsets=eqn.params["offsets"])
        if (
            primitive is slots.multiply_plain_p
            and var in self._seen
            and var.aval.ndim < eqn.invars[0].aval.ndim
        ):
            weights = weights[:, :, None]
        return compute(eqn, errors[0], weights)
