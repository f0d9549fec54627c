"""The noise over all of the declared ranges.

Errors travel through the program of absolute values: each weight counts as positive, each difference as a sum, and each
factor as large as its range allows. No input can make a source count for more, and nothing can cancel. Independent
sources still add up as squares, since their draws do.

Where paths part and meet again within a few slots, as in b + relu(a - b), their slopes are first added with their
signs, as intervals. Otherwise a tree of maxima would seem to double its errors at each level.
"""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fhejax._jax import JaxprEqn, Var
from fhejax.compiler.analysis.noise.fits import derivatives
from fhejax.compiler.analysis.noise.series import profile
from fhejax.compiler.analysis.noise.sources import SLOTWISE, WEIGHTED, Sources, paired, pairs, plus
from fhejax.compiler.analysis.noise.walk import Brought, Unbounded, Walk
from fhejax.compiler.compilation import Compilation
from fhejax.compiler.ir import slots
from fhejax.compiler.ir.concrete import compute
from fhejax.compiler.ops.ranges import Ball

_PATHS = 4  # the most whose signs are kept at a time
_ONE = Ball.point([1.0])


class _Path(NamedTuple):
    errors: np.ndarray  # of a value that several equations read
    slope: Ball


@dataclasses.dataclass
class _Error:
    """The sum of `rest` and of the paths, each of which is from some value and rotated by some step."""

    rest: np.ndarray | None
    paths: dict[tuple[Var, int], _Path] = dataclasses.field(default_factory=dict)

    def total(self) -> np.ndarray:
        """With the slopes at their largest."""
        parts = [] if self.rest is None else [self.rest]
        for (_, step), (errors, slope) in self.paths.items():
            parts.append(_scaled(np.roll(errors, step, -1) if step else errors, slope))
        return functools.reduce(plus, parts)

    def times(self, factor: Ball | float) -> "_Error":
        """The error of a product with that number, or with anything in that ball."""
        if not isinstance(factor, Ball):
            return self if factor == 1 else self.times(Ball.point([factor]))
        paths = {key: _Path(x, _product(slope, factor)) for key, (x, slope) in self.paths.items()}
        return _Error(None if self.rest is None else _scaled(self.rest, factor), paths)

    def rotated(self, step: int) -> "_Error":
        """The error of a rotation."""
        paths = {
            (var, before + step): _Path(x, Ball(*(np.roll(part, step, -1) for part in slope)))
            for (var, before), (x, slope) in self.paths.items()
        }
        return _Error(None if self.rest is None else np.roll(self.rest, step, -1), paths)

    def __add__(self, other: "_Error") -> "_Error":
        paths = self.paths | other.paths
        for key in self.paths.keys() & other.paths.keys():
            paths[key] = _Path(paths[key].errors, Ball(*map(plus, self.paths[key].slope, paths[key].slope)))
        rests = [x for x in (self.rest, other.rest) if x is not None]
        both = _Error(functools.reduce(plus, rests) if rests else None, paths)
        return both if len(paths) <= _PATHS else _Error(both.total())


class _Inside(NamedTuple):
    """Of a value inside a fit: the error of the fit's start, and its own if something outside the fit reads it."""

    start: _Error
    own: _Error | None


class WorstWalk(Walk):
    """One scene, which stands for every input in the ranges."""

    is_worst = True

    def __init__(
        self, compilation: Compilation, sources: Sources, draws: int, brought: Sequence[Brought]
    ) -> None:
        super().__init__(compilation, sources, draws, brought)
        self._readers = collections.Counter(
            var
            for eqn in sources.eqns
            if not self._is_inner(eqn)
            for var in set(slots.ciphertexts(eqn.primitive, eqn.invars))
        )

    @property
    def differs_by_key(self) -> bool:
        return super().differs_by_key or self.fits.ripple

    def reach(self, var: Var) -> tuple[np.ndarray, np.ndarray]:
        return self.bounds.balls[var].ends

    def pattern(self, shape: tuple[int, ...]) -> float:
        return 1.0

    def unrelated(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (1,) * len(shape)

    def step(self, eqn: JaxprEqn, operands: list[Any]) -> Any:
        var = eqn.outvars[0]
        if self._is_inner(eqn):
            error = operands[0].start
        else:
            errors: list[Any] = [x.own if isinstance(x, _Inside) else x for x in operands]
            if (error := self._by_paths(eqn, errors)) is not None:
                error = self._with(error, self.added(eqn), var)
            elif (
                total := super().step(eqn, [self._total(*x) for x in zip(errors, eqn.invars, strict=False)])
            ) is None:
                return None
            else:
                error = _Error(total)
        if var not in self.fits.starts:
            return self._shared(error, var)
        if self.fits.starts[var] is var:
            self.enter_fit(var, self._total(error, var))
        return _Inside(error, self._shared(self._fitted(error, var), var) if self._readers[var] else None)

    def errors_of(self, known: Any, var: Var) -> np.ndarray:
        return self._total(
            known.own or self._fitted(known.start, var) if isinstance(known, _Inside) else known, var
        )

    def through(self, eqn: JaxprEqn, errors: list[np.ndarray]) -> np.ndarray:
        primitive = eqn.primitive
        if primitive is slots.matmul_p:
            x, y = map(self.values, eqn.invars)
            return slots.sum_of_matmuls((x, errors[1]), (errors[0], y), sizes=eqn.params["sizes"])
        if primitive is slots.linear_p:
            return slots.apply_diagonals(errors[0], self._weights(eqn), offsets=eqn.params["offsets"])
        if primitive in WEIGHTED:
            return compute(eqn, errors[0], self._weights(eqn))
        return errors[0] if primitive is slots.conjugate_p else compute(eqn, *errors)

    def _is_inner(self, eqn: JaxprEqn) -> bool:
        return self.fits.starts.get(eqn.outvars[0], eqn.outvars[0]) is not eqn.outvars[0]

    def _ball(self, var: Var) -> Ball:
        if var not in self.bounds.balls:
            raise Unbounded
        return self.bounds.balls[var]

    def _weights(self, eqn: JaxprEqn) -> np.ndarray:
        centre, radius = self._ball(eqn.invars[1])
        return np.abs(centre) + radius if radius.any() else np.abs(centre)

    def _by_paths(self, eqn: JaxprEqn, errors: list[_Error]) -> _Error | None:
        """None for an equation that reads many slots."""
        primitive, params = eqn.primitive, eqn.params
        if primitive is slots.series_p:
            slopes = profile(params["coefficients"])[0]
            noise = self.sources.series(eqn, np.cos(np.linspace(0, np.pi, len(slopes))))[1].max()
            error, var = errors[0].times(Ball.between([slopes.min()], [slopes.max()])), eqn.outvars[0]
            return self._with(error, [(noise, self.sources.shape(var))], var)
        if primitive is slots.multiply_p and eqn.invars[0] is eqn.invars[1]:
            return errors[0].times(Ball(*(2 * part for part in self._ball(eqn.invars[0]))))
        if primitive in SLOTWISE and not pairs(eqn):
            return functools.reduce(_Error.__add__, map(_Error.times, errors, derivatives(eqn, self._ball)))
        if primitive is slots.rotate_p:
            return errors[0].rotated(params["step"])
        if not errors or not errors[0].paths:
            return None
        if primitive is slots.fold_p and params["width"] == 2 * params["period"]:
            return errors[0] + errors[0].rotated(params["period"])
        if primitive is slots.linear_p and len(params["offsets"]) <= _PATHS:
            x, diagonals = eqn.invars
            error = self._with(errors[0], [(self.sources.before(eqn), self.sources.shape(x))], x)
            parts = zip(params["offsets"], *self._ball(diagonals), strict=True)
            return functools.reduce(
                _Error.__add__, (error.rotated(k).times(Ball(*ball)) for k, *ball in parts)
            )
        return None

    def _fitted(self, start: _Error, var: Var) -> _Error:
        slope, trend, noise, rounding, run, _ = self.fits.at(var)
        if not self.by_key:
            slope, noise = slope if trend is None else trend, np.hypot(noise, rounding)
        error = _Error(paired(self._total(start, self.fits.starts[var]), run)) if run else start
        error = self._with(error.times(slope), [(noise, self.sources.shape(var)), *self.overshoot(var)], var)
        return error if (crossed := self.crossings(var)) is None else error + _Error(crossed)

    def _with(self, error: _Error, terms: list[Any], var: Var) -> _Error:
        if not terms:
            return error
        rest = self.nothing((1,) * var.aval.ndim) if error.rest is None else error.rest
        noisy = self.noisy(rest, terms)
        return error if noisy is rest else _Error(noisy, error.paths)

    def _total(self, error: _Error, var: Var) -> np.ndarray:
        shape = self.sources.shape(var)
        total = slots.tile(error.total()[..., : shape[-1]], var.aval.shape[-1])
        return np.broadcast_to(total, (*total.shape[:2], *shape[:-1], total.shape[-1]))

    def _shared(self, error: _Error, var: Var) -> _Error:
        return (
            _Error(None, {(var, 0): _Path(self._total(error, var), _ONE)})
            if self._readers[var] > 1
            else error
        )


def _scaled(errors: np.ndarray, factor: Ball) -> np.ndarray:
    sizes = factor.sizes
    return errors if sizes.size == 1 and sizes.item() == 1 else np.multiply(*slots.aligned(errors, sizes))


def _product(x: Ball, y: Ball) -> Ball:
    if x is _ONE:
        return y
    a, r, b, s = slots.aligned(*x, *y)
    return Ball(a * b, np.abs(a) * s + r * (np.abs(b) + s))
