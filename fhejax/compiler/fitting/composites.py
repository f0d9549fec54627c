"""Running the `method` of a record, and tracking what it states of its results."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util

from fhejax._jax import JaxprEqn, Var
from fhejax.compiler.fitting import chains, grids, methods, steps
from fhejax.compiler.fitting.aims import cheap_degree
from fhejax.compiler.fitting.fitter import Fitter
from fhejax.compiler.fitting.intervals import by_channel
from fhejax.compiler.fitting.minimax import HEADROOM, fit_within, sign_stages, survey
from fhejax.compiler.fitting.refusals import DECLARE
from fhejax.compiler.fitting.tracked import EXACT, Tracked, capped, constant
from fhejax.compiler.ir import hints
from fhejax.compiler.ir.concrete import compute, in_double, widened
from fhejax.compiler.ir.evaluate import as_list
from fhejax.compiler.ir.op import data_operands, op_of
from fhejax.compiler.ir.source import called_function, refused_at
from fhejax.compiler.layout.sparse import patterns
from fhejax.compiler.ops import moves
from fhejax.compiler.ops.composites import Operand, Result
from fhejax.compiler.ops.ranges import Ball
from fhejax.compiler.raising.definitions import DefUse
from fhejax.errors import RangeError

_LAG = 256  # a costly method keeps a third of atol until the other fits are so many times finer
_SIZE = chains.apply("max", chains.X, chains.negate(chains.X))
_BLUR = 4  # a sign that rises from 0 to 1 along a concave curve leaves x sign(x) within a quarter of that width of |x|


def by_method(fitter: Fitter, eqn: JaxprEqn, operands: Sequence[Tracked]) -> list[Tracked] | None:
    """The equation's results, unless its method leaves this use to the other rules."""
    if not all(var.aval.size for var in eqn.outvars):
        return [constant(np.zeros(var.aval.shape)) for var in eqn.outvars]
    fitter.steps.has_composites = True
    method, fits = op_of(eqn).method, _Fits(fitter, eqn, operands)
    assert method is not None
    results = method(fits, eqn, *map(fits.operand, range(len(operands))))
    return None if results is None else fits.tracked(results)


class _Fits:
    """The `Fits` of one equation."""

    def __init__(self, fitter: Fitter, eqn: JaxprEqn, operands: Sequence[Tracked]) -> None:
        self.fitter, self.tracker, self.eqn, self.operands = fitter, fitter.tracker, eqn, operands
        self.share = fitter.steps.tolerance
        self._source = source_info_util.current()
        self._name = called_function(self._source) or eqn.primitive.name
        self._text, self._promise, self._is_blurred = "", "", False
        self.watched, self.is_inner = False, eqn is not fitter.steps.equation

    def operand(self, index: int) -> Operand:
        v = self.operands[index].wide()
        (low, high), error, is_calibrated = v.ends, self.tracker.error(v), False
        is_index = index not in data_operands(self.eqn)  # a category that no sample shows is no outlier
        if v.is_encrypted and v.runs is not None and not (is_index and np.isfinite(high - low).all()):
            span = by_channel(v, self.tracker.options.margin)
            (low, high), is_calibrated = (np.clip(x, low, high) for x in span.ends), span.origin != "tracked"
        step, offset = grids.shared(v, self.eqn.invars[index].aval.dtype)
        error = np.broadcast_to(np.inf if error is None else error, v.shape)
        x = v.x if v.known is None else v.known
        return Operand(x, low, high, error, v.is_encrypted, is_calibrated, step, offset, v.gap)

    def costly_share(self, width: float) -> float:
        atol = self.tracker.options.atol or 0.0
        return float(np.clip(atol / (3 * width), self.share, min(_LAG * self.share, 0.125)))

    def bounded(self, x: Operand) -> Operand:
        if not np.isfinite([x.low, x.high]).all():
            raise RangeError(
                f"the `{self._name}` at {refused_at(self._source)} needs the range of its argument, and none is known, "
                f"or it holds an infinity.\n  Give every argument a range=. {DECLARE}."
            )
        if not x.is_calibrated:
            return x
        return x._replace(x=self.within(x.x, x.low, x.high, checked=True), is_calibrated=False)

    def read(self, result: int) -> np.ndarray:
        var, outer = self.eqn.outvars[result], self.fitter.steps.equation
        if outer is None or var not in outer.outvars:
            return np.ones(var.aval.shape, bool)
        return _read_entries(DefUse(self.tracker.rewriter.compilation), var)

    def gap(self, x: Operand, unit: float, usual: float, moved: float, watch: bool = False) -> float:
        log, spacing = self.fitter.steps, x.step / unit
        if spacing >= steps.FINEST_GRID:
            self._promise, self._is_blurred = "; exact on its grid", 4 * moved > spacing
            return spacing
        gap = min(usual, (x.gap or np.inf) / unit)
        if log.narrow:
            shares = np.concatenate([np.ravel(distances) / unit for distances in self._distances()])
            least = shares[shares > max(steps.FINEST_GAP, 4 * moved)].min(initial=1.0)
            gap = min(gap, max(least / self.tracker.options.margin, 4 * moved))
        gap = max(gap, steps.FINEST_GAP)
        ties = bool(4 * moved <= gap)
        size = unit * (gap if ties else gap + moved)
        if 0 < spacing < steps.FINEST_GRID:
            log.warn_inexact(f"`{self._name}`", 1 / spacing, size)
        log.blurs |= not ties
        self.watched = watch and log.guarded
        log.record(f"`{self._name}`", np.array(size), ties := ties and not self.watched, self.watched)
        log.unsure.update(
            k for k, d in enumerate(self._distances()) if np.any((d < size) & ((d > 0) | (not ties)))
        )
        self._promise = f"; no promise for {'0 < ' * ties}|x| < {size:.2g}"
        return gap

    def step(self, x: Any, reach: float, width: float, tolerance: float, watched: bool = False) -> Any:
        return steps.step(reach, 0.0, width, (0.0, 1.0), tolerance, watched).run(x)

    def size(self, x: Any, reach: float, tolerance: float) -> Any:
        reach *= HEADROOM
        found = survey(_SIZE, -reach, reach)
        if (fit := fit_within(found, tolerance, cheap_degree(_SIZE, True))) is None:
            return self.size_apart(x, reach, _BLUR * tolerance, tolerance)
        limits = -fit.error, reach + fit.error
        return methods.polynomial(fit.coefficients, (-reach, reach), limits, fit.error, 0.5).run(x)

    def size_apart(self, x: Any, reach: float, width: float, tolerance: float) -> Any:
        """One fit with the product, or a bound on the noise would join the sign's steepest slope with the largest x."""
        radius = reach * HEADROOM
        (*stages, last), error = sign_stages(gap := width / radius, tolerance / radius)
        t = methods.within(x * (1 / radius), -1, 1, hints.START, (1 + gap / 2) / 2)
        y = t * methods.composed(t, [*stages, last * radius])
        return methods.within(y, 0, radius * (1 + error), hints.RESULT)

    def mean(self, total: Any, weight: Any, low: float, high: float, tolerance: float) -> Any:
        return methods.mean(total, weight, low, high, tolerance)

    def within(self, x: Any, low: Any, high: Any, checked: bool = False) -> Any:
        return methods.within(
            methods.within(x, low, high, hints.START) if checked else x, low, high, hints.RESULT
        )

    def samples(self, operand: int) -> tuple[np.ndarray, float] | None:
        runs = self.operands[operand].runs
        return None if runs is None else (runs[EXACT], self.tracker.options.margin)

    def describe(self, text: str) -> None:
        self._text = text

    @functools.cached_property
    def _exact_operands(self) -> list[list[np.ndarray]]:
        """On each sample, in the equation's own types but for the width of floats."""
        if any(v.runs is None and v.known is None for v in self.operands):
            return []
        is_typed = any(core.jaxprs_in_params(self.eqn.params))

        def typed(v: Tracked, dtype: Any, k: int) -> np.ndarray:
            x = v.known if v.runs is None else v.runs[EXACT, k]
            if jnp.issubdtype(dtype, jnp.floating):
                return np.asarray(x, dtype if is_typed else widened(dtype))
            return np.asarray(np.round(np.asarray(x, float)), dtype)

        pairs = list(zip(self.operands, self.eqn.invars, strict=True))
        count = len(self.tracker.options.samples)
        return [[typed(v, atom.aval.dtype, k) for v, atom in pairs] for k in range(count)]

    def _distances(self) -> list[np.ndarray]:
        """On each sample, the differences that decide the entries that are read."""
        jumps, read = op_of(self.eqn).jumps, self.read(-1)
        assert jumps is not None
        return [
            np.abs(jumps(self.eqn, *(x.astype(float) for x in xs)))[:, read] for xs in self._exact_operands
        ]

    def tracked(self, results: Sequence[Result | None]) -> list[Tracked]:
        """None stands for a result that is not read."""
        exact = [as_list(self.eqn, compute(in_double(self.eqn), *xs)) for xs in self._exact_operands]
        if self._text:
            own = max((np.max(result.own) for result in results if result), default=0)
            line = refused_at(self._source).partition(",")[0]
            self.fitter.notes[f"{self._name} at {line}: {self._text}, error {own:.2g}{self._promise}"] += 1
        return [
            self._result(result, np.array([values[i] for values in exact], float) if exact else None)
            if result
            else constant(np.zeros(var.aval.shape))
            for i, (result, var) in enumerate(zip(results, self.eqn.outvars, strict=True))
        ]

    def _result(self, result: Result, exact: np.ndarray | None) -> Tracked:
        shape = result.x.shape
        low, high = (np.broadcast_to(x, shape) for x in (result.low - result.own, result.high + result.own))
        ball, own = Ball.between(low, high), np.broadcast_to(result.own, shape)
        error = capped(None if self._is_blurred else own + result.inherited, ball)
        runs = None
        if exact is not None:
            signs = np.random.default_rng(0).choice([-1.0, 1.0], exact.shape)
            runs = np.stack([exact + error, exact, exact + signs * error])
        is_bounded = bool(np.isfinite(ball.magnitude))
        x = self.within(result.x, low, high) if result.confined and is_bounded else result.x
        grid = grids.WHOLE if result.is_whole else None
        return Tracked(x, ball if is_bounded else None, error, runs, None, True, own_error=own, grid=grid)


def _read_entries(program: DefUse, var: Var) -> np.ndarray:
    """All of them, unless only moves by known indices read it, as in `jnp.sort(x)[k]`."""
    shape = var.aval.shape
    read = np.full(shape, var in program.results)
    for eqn in (program.eqns[i] for i in program.users.get(var, ()) if var in program.needed):
        others = [program.constant(atom) for atom in eqn.invars[1:]]
        if not op_of(eqn).is_move or data_operands(eqn) != range(1) or any(x is None for x in others):
            return np.ones(shape, bool)
        landed = as_list(eqn, moves.moved(eqn, [patterns.numbered(shape).astype(float), *others], -1.0))
        for labels, result in zip(landed, eqn.outvars, strict=True):
            read.flat[labels[_read_entries(program, result) & (labels >= 0)].astype(int)] = True
    return read
