"""Replacing every function that is no polynomial by a fit."""

import contextlib
import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from fhejax._jax import JaxprEqn, Var
from fhejax.compiler.analysis.simulate import has_clear_meaning
from fhejax.compiler.compilation import Compilation, Report
from fhejax.compiler.fitting.aims import COARSEST, KINK_SHARE
from fhejax.compiler.fitting.assumptions import require_checked
from fhejax.compiler.fitting.carries import UNBOUNDED, Carries, Name, Span
from fhejax.compiler.fitting.correspondence import Correspondence
from fhejax.compiler.fitting.effects import leeways
from fhejax.compiler.fitting.envelopes import Envelopes, thinned
from fhejax.compiler.fitting.fitter import Fitter
from fhejax.compiler.fitting.gaps import Gaps, calibrated
from fhejax.compiler.fitting.methods import compact
from fhejax.compiler.fitting.named import NamedMethods
from fhejax.compiler.fitting.refusals import OutOfReach, TooCoarse
from fhejax.compiler.fitting.rules import Rules
from fhejax.compiler.fitting.sites import find_sites
from fhejax.compiler.fitting.tracked import Tracked, constant
from fhejax.compiler.fitting.tracking import RangeTracker
from fhejax.compiler.fitting.views import Value
from fhejax.compiler.ir import refusals
from fhejax.compiler.ir.concrete import on_host
from fhejax.compiler.ir.evaluate import at, read, variables
from fhejax.compiler.ir.loops import has_loops, instability
from fhejax.compiler.ir.op import is_no_polynomial, op_of
from fhejax.compiler.ir.rewrite import Rewriter, retrace
from fhejax.compiler.ir.roles import on_encrypted_arrays
from fhejax.compiler.passes.fold import fold
from fhejax.compiler.passes.inline import has_rule, tidy
from fhejax.compiler.raising.definitions import DefUse
from fhejax.compiler.raising.operations import Raised, raise_operations
from fhejax.errors import Error, InputError, ParameterError, RangeError, UnsupportedError

_FIRST, _FINEST = 2.0**-12, 2.0**-42  # shares of each function's range
_TRIES = 7
_REFINEMENTS = 3, 6, 10, 14  # in bits
_WIDENINGS = 8


class _Task(NamedTuple):
    compilation: Compilation
    raised: Raised
    envelopes: Envelopes
    leeways: Mapping[Var, float]


def approximate(compilation: Compilation) -> Compilation:
    """Fit each chain of elementwise operations on its range, and note their joint error as "fit_error".

    That is the worst entry's. "fit_errors" has an array for each result, which broadcasts to it.
    With `atol`, the fits get up to half of it, and are made as coarse as that allows: with samples, each by its effect.
    """
    program = DefUse(compilation)
    encrypted = {var: eqn for eqn in on_encrypted_arrays(compilation) for var in eqn.outvars}
    if "fit_error" in compilation.workspace:
        return compilation
    if not any(
        _needs_fit(eqn, encrypted, program) for var, eqn in encrypted.items() if var in program.needed
    ):
        return thinned(compilation, Raised(program, {}), encrypted)[0]
    try:
        with on_host():
            raised = raise_operations(program, encrypted)
            compilation, envelopes = thinned(compilation, raised, encrypted)
            task = _Task(compilation, raised, envelopes, _leeways(compilation, raised, encrypted))
            return calibrated(compilation, lambda given: _fitted(task._replace(compilation=given)))
    except (InputError, RangeError, UnsupportedError):
        # What has no rule has no range either, so later steps fail on its results. It is the cause to report.
        for eqn in (eqn for var, eqn in encrypted.items() if var in program.needed and not has_rule(eqn)):
            text = refusals.message(eqn.primitive.name, refusals.reason(eqn), eqn.source_info)
            raise UnsupportedError(text) from None
        raise


def _needs_fit(eqn: JaxprEqn, encrypted: dict[Var, JaxprEqn], program: DefUse) -> bool:
    name = eqn.primitive.name
    if name == "div" and eqn.outvars[0].aval.dtype.kind in "iu":
        return True
    if name == "pow" and (exponent := program.constant(eqn.invars[1])) is not None:
        return np.isrealobj(exponent) and bool(np.any((exponent < 0) | (exponent % 1 != 0)))
    if name == "convert_element_type":
        return eqn.params["new_dtype"].kind in "biu" and eqn.params["new_dtype"] != np.uint64
    return is_no_polynomial(eqn, encrypted) or name in ("within", "fitted", "loop_last")


def _leeways(compilation: Compilation, raised: Raised, encrypted: Collection[Var]) -> Mapping[Var, float]:
    """None where slopes would mislead: a step has none, and a loop's block is run for only one turn."""
    eqns = compilation.jaxpr.eqns
    has_steps = any(_is_step(eqn) and eqn.outvars[0] in encrypted for eqn in eqns)
    if compilation.options.atol is None or has_steps or has_loops(eqns) or not has_clear_meaning(compilation):
        return {}
    return leeways(compilation, find_sites(raised, encrypted).results)


def _is_step(eqn: JaxprEqn) -> bool:
    """A quotient or a conversion only jumps if its result is whole."""
    op = op_of(eqn)
    return bool(op.jumps) and not (op.packing and jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.inexact))


def _fitted(task: _Task) -> Compilation:
    """A softmax that is written without a shift gets one only if it cannot do without, since that takes levels."""

    def fitted(raised: Raised) -> Compilation:
        atol, own = task.compilation.options.atol, task._replace(raised=raised)
        return _by_default(own) if atol is None else _coarsest(own, atol)

    raised = task.raised
    if not all(op.has_shift for op in raised.softmaxes):
        with contextlib.suppress(RangeError, ParameterError):
            return fitted(raised.without(op for op in raised.softmaxes if not op.has_shift))
    return fitted(raised)


def _by_default(task: _Task) -> Compilation:
    """Kinks are refined only where their errors would spoil a later fit, as in log(clip(p, 1e-4, 1))."""
    try:
        return _settled(task, None).result()
    except TooCoarse:
        for bits in _REFINEMENTS:
            with contextlib.suppress(RangeError):
                return _settled(task, None, KINK_SHARE / 2**bits).result()
        raise


def _coarsest(task: _Task, atol: float) -> Compilation:
    """Search for the share. The error is about proportional to it, but moves in steps, as the degrees do.

    No error shows that a step's gap has widened, so fits that widen one are never coarser than a kink's default.
    """
    good, bad, share = 0.0, math.inf, _FIRST  # what is known to be fine enough, and too coarse
    best, least, unreachable, coarsest = None, math.inf, 0.0, COARSEST
    failure: RangeError | None = None
    for _ in range(_TRIES):
        try:
            run = _settled(task, share)
        except OutOfReach as error:
            failure, unreachable, guess = error, share, share * 16
        except TooCoarse as error:
            failure, bad, guess = failure or error, share, share / 16
        else:
            if run.error is None:
                raise InputError(
                    "atol= needs a bound on every value that a fit's error passes through.\n"
                    "  Give each argument a range=, or pass samples as calibrate=."
                )
            least, guess = min(least, run.error), share * 0.4 * atol / max(run.error, 1e-300)
            coarsest = KINK_SHARE if run.rules.fitter.steps.blurs else coarsest
            if run.error <= atol / 2 and share <= coarsest:
                best, good = run, share
                if run.error > atol / 8 or not run.error:
                    break
            else:
                bad, guess = share, min(guess, share / 2)
        low = max(good, unreachable)
        guess = min(max(guess, share / 2**12, _FINEST), coarsest)
        guess = guess if low < guess < bad else math.sqrt(max(low, _FINEST) * min(bad, coarsest))
        if guess == share or min(bad, coarsest) <= 1.5 * low:
            break
        share = guess
    if best is not None:
        return best.result()
    if failure is not None and math.isinf(least):
        raise failure
    raise ParameterError(
        f"atol={atol:g} is out of reach: the fits alone leave an error of {least:.2g}, and may take half of atol.\n"
        f"{instability(task.compilation.jaxpr.eqns)}"
        f"  Ask for atol={2.2 * least:.2g}, raise any degree= that you have set, narrow the ranges, or pass samples as "
        "calibrate=."
    )


def _settled(task: _Task, share: float | None, kink_share: float = KINK_SHARE) -> "_Run":
    """A run in which every carry keeps to its range. One that does not is widened, and in the end given up."""
    guesses: dict[Name, Span] = {}
    compilation, shares = task.compilation, (share, kink_share)
    complaint = None
    for attempt in (
        itertools.count() if has_loops(compilation.jaxpr.eqns) and not compilation.options.samples else ()
    ):
        try:
            carries = _Run(task, shares, guesses, search=True).carries
        except Error:
            if complaint is None:
                raise
            raise RangeError(complaint) from None
        guesses, unsettled = carries.widened(2.0**attempt - 1 + 2.0**-6 if attempt < _WIDENINGS else math.inf)
        if not unsettled:
            break
        complaint = carries.complaint(unsettled[0])
    if UNBOUNDED in guesses.values() and complaint:
        compilation = compilation.replace(workspace=compilation.workspace | {"unsettled": complaint})
    return _Run(task._replace(compilation=compilation), shares, guesses)


class _Run:
    """The program with its fits made to one share of their ranges, and the error that they leave in its results."""

    def __init__(
        self,
        task: _Task,
        shares: tuple[float | None, float],
        guesses: Mapping[Name, Span],
        search: bool = False,
    ) -> None:
        compilation, raised, self.envelopes, self.leeways = task
        self.compilation, self.raised, self.rewriter = compilation, raised, Rewriter(compilation)
        self.rules = Rules(Fitter(RangeTracker(self.rewriter), *shares))
        self.errors: list[np.ndarray | None] = []
        self._values: dict[Var, Any] = {}
        self.carries = Carries(self.rules, guesses, self._value, search)
        self.named = NamedMethods(
            self.rules, raised.operations, self._value, self.envelopes.maxima, self.leeways
        )
        self.correspondence = Correspondence(compilation, raised.softmaxes)
        self.jaxpr = self.correspondence.detach(
            retrace(self.rewriter, self._program), self.rewriter.materials
        )

    @property
    def error(self) -> float | None:
        """That of the worst entry of any result."""
        worst = [None if error is None else float(error.max(initial=0)) for error in self.errors]
        return None if None in worst else max(filter(None, worst), default=0.0)

    def result(self) -> Compilation:
        """The compilation after the pass."""
        notes, steps = self.rules.fitter.notes, self.rules.fitter.steps
        lines = [text if count == 1 else f"{text} ({count} times)" for text, count in notes.items()]
        if notes and self.error is not None:
            lines.append(f"together they move a result by at most about {self.error:.2g}")
        changed = self.compilation.replace(
            jaxpr=self.jaxpr,
            materials=self.rewriter.materials,
            workspace=self.compilation.workspace
            | {
                "fit_error": self.error,
                "fit_errors": tuple(self.errors),
                "correspondence": self.correspondence,
                "series_levels": self.rules.fitter.longest,
                "fit_curves": self.rules.fitter.curves,
                "gaps": Gaps.of(self.compilation, steps.sites),
                "unsure_samples": steps.unsure,
                "step_warnings": steps.warnings,
            },
            reports=(
                *self.compilation.reports,
                Report("", notes.total(), notes.total(), decisions=tuple(lines)),
            ),
        )
        require_checked(changed)
        if steps.has_composites:
            return tidy(fold(tidy(changed))).replace(reports=changed.reports)
        return tidy(changed)

    def _value(self, atom: Any) -> Value:
        if isinstance(value := read(self._values, atom), Error):
            raise value
        return Value.lift(value)

    def _program(self) -> list[Any]:
        jaxpr = self.compilation.jaxpr
        for eqn, spent in zip(jaxpr.eqns, self.raised.last_uses, strict=True):
            with at(eqn.source_info):
                self._values.update(zip(eqn.outvars, self._deferring(eqn), strict=True))
            for var in eqn.outvars:
                if isinstance(value := self._values[var], Value):
                    value.note(self.envelopes.values.get(var), self.leeways.get(var))
            self._forget(spent)
        results = [self._result(self.rules.emit(self._value(x)), x.aval.dtype) for x in jaxpr.outvars]
        self._forget(list(self._values))
        return results + self.correspondence.results()

    def _forget(self, spent: Iterable[Var]) -> None:
        """Each holds three copies of every sample."""
        for var in spent:
            if not isinstance(value := self._values.pop(var), Error):
                self.correspondence.note(var, value)

    def _deferring(self, eqn: JaxprEqn) -> Sequence[Value | Error]:
        """A selection that is refused, as one of -inf is, does no harm if only a softmax reads it, as its mask."""
        held = (self._values[var] for var in variables(eqn.invars))
        if len(eqn.outvars) == 1 and (refusal := next((x for x in held if isinstance(x, Error)), None)):
            return [self.named.ahead(eqn) or refusal]
        try:
            return self._visit(eqn, list(map(self._value, eqn.invars)))
        except UnsupportedError as error:
            if eqn.primitive.name != "select_n" or not self.raised.softmaxes:
                raise
            return [error]

    def _visit(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        unused = not eqn.effects and self.raised.program.needed.isdisjoint(eqn.outvars)
        if unused and any(v.is_encrypted for v in operands):
            return [Value.of(constant(np.zeros(var.aval.shape, var.aval.dtype))) for var in eqn.outvars]
        self.rules.fitter.steps.equation = eqn
        result = self.carries.apply(eqn, operands) or self.named.apply(eqn, operands)
        return [result] if result else self.rules.apply(eqn, *operands)

    def _result(self, v: Tracked, dtype: Any) -> Any:
        error = self.rules.tracker.error(v, promised=True) if v.is_encrypted else 0.0
        bounded = error is not None and np.isfinite(error).all()
        self.errors.append(np.array(compact(np.asarray(error, float))) if bounded else None)
        return self.rewriter.operand(
            (v.cast(dtype) if jnp.issubdtype(dtype, jnp.inexact) and v.is_encrypted else v).x
        )
