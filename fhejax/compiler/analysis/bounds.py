"""How large each value of a slots program can get: from declared ranges, and from samples."""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from fhejax._jax import Jaxpr, JaxprEqn, Var
from fhejax.compiler.analysis.channels import caution, scaling_of
from fhejax.compiler.analysis.clear_loops import through_scan
from fhejax.compiler.analysis.intervals import through_slots
from fhejax.compiler.analysis.sampling import largest_sampled
from fhejax.compiler.analysis.simulate import packed_input
from fhejax.compiler.compilation import Compilation
from fhejax.compiler.ir import hints, loops, slots
from fhejax.compiler.ir.dataflow import flow
from fhejax.compiler.ir.evaluate import evaluate
from fhejax.compiler.ir.primitives import argument_p, material_p
from fhejax.compiler.ops.ranges import Ball, as_computed, rounded_ends, through_clear
from fhejax.compiler.specs import Encrypted, Public
from fhejax.ring.primitive import Operation

# Slots are of one size if their sizes, in whole bits, are no further apart than this.
EVEN_BITS = 6
ZERO = 2.0**-45  # the share of the largest slot below which one counts as empty
_LARGE = 1 << 24  # slots, in all of a program's values


class Bounds:
    """`balls` has each slots equation's result and clear operand that can be bounded, by variable.

    `calibrated` has the limit, margin included, that the samples gave for each slots equation's result,
    and for each clear operand that the ranges cannot bound, such as the reciprocal of an argument.
    `interior` has the values inside fits, which the fit's interval bounds and samples never narrow. `peaks` has the
    largest absolute value of the others on each sample. If only the results' balls are to be read, say `for_results`.
    """

    def __init__(self, compilation: Compilation, for_results: bool = False) -> None:
        self.inputs, self.options = compilation.inputs, compilation.options
        self.balls: dict[Var, Ball] = {}
        self.calibrated: dict[Var, float] = {}
        self._materials = compilation.materials
        self._magnitudes: dict[int, float] = {}  # by the id of a ball, which several variables may share
        self.interior = interior(compilation.jaxpr)
        eqns = [eqn for eqn in compilation.jaxpr.eqns if eqn.primitive in slots.DIALECT]
        self._is_large = (
            bool(for_results or self.options.samples)
            and sum(eqn.outvars[0].aval.size for eqn in eqns) > _LARGE
        )
        outputs = (eqn for eqn in eqns if eqn.primitive is slots.output_p)
        self._results = {var for eqn in outputs for var in (*eqn.invars, *eqn.outvars)}
        self._shifted = _shifted_into_fits(compilation.jaxpr)
        wanted = [var for var in _calibratable(compilation.jaxpr) if var not in self.interior]
        self.peaks = largest_sampled(compilation, wanted)
        scaling, few = scaling_of(compilation), caution(len(self.options.samples) or 1)
        scaling.used |= bool(self.peaks) and few > 1
        margin = self.options.margin * (few if scaling.allowed else 1)
        self._sampled = {var: float(x.max()) * margin for var, x in self.peaks.items()}
        with np.errstate(all="ignore"):
            evaluate(compilation.jaxpr, self._visit)

    def magnitude(self, var: Var) -> float | None:
        """The largest absolute value in any slot, if it is bounded."""
        if (ball := self.balls.get(var)) is not None and id(ball) not in self._magnitudes:
            self._magnitudes[id(ball)] = ball.magnitude
        return ball and self._magnitudes[id(ball)]

    def _visit(self, eqn: JaxprEqn, *operands: Any) -> Any:
        balls = [Ball.point(x) if isinstance(x, np.ndarray) else x for x in operands]
        if eqn.primitive in slots.DIALECT:
            if eqn.primitive in slots.WITH_CLEAR_OPERAND:
                balls[1] = self._operand(eqn.invars[1], balls[1])
            ball = self._slots(eqn, balls)
            is_same = eqn.primitive in slots.SAME_VALUE and ball is not None
            ball = self._narrowed(eqn.outvars[0], ball, self.magnitude(eqn.invars[0]) if is_same else None)
            if ball is not None:
                self.balls[eqn.outvars[0]] = self._stored(eqn, operands, ball)
            return None if eqn.primitive is slots.export_p else ball
        results: list[Ball | None] = [None] * len(eqn.outvars)
        if isinstance(eqn.primitive, Operation) or not eqn.outvars or eqn.outvars[0].aval.dtype == np.uint64:
            pass
        elif eqn.primitive is material_p:
            array = self._materials.get(eqn.params["name"])
            results = [None if array is None else Ball.point(array)]
        elif eqn.primitive is argument_p:
            results = [declared(self.inputs[eqn.params["index"]])]
        elif eqn.primitive in loops.MARKERS:
            results = [carried(eqn) if eqn.primitive in (loops.turn_p, loops.carry_p) else balls[0]]
        else:
            through = through_scan if eqn.primitive.name == "scan" else through_clear
            results = as_computed(eqn, through(eqn, *balls))
        return results if eqn.primitive.multiple_results else results[0]

    def _stored(self, eqn: JaxprEqn, operands: Sequence[Any], ball: Ball) -> Ball:
        """Those of a large calibrated program would not fit in memory, so one that is even gives way to its hull."""
        var = eqn.outvars[0]
        if not self._is_large or var in self._results or not ball.is_real:
            return ball
        if eqn.primitive in slots.SAME_VALUE and ball is operands[0] and eqn.invars[0] not in self._results:
            return self.balls[eqn.invars[0]]
        sizes = ball.sizes
        largest = float(sizes.max())
        least = largest / 2 ** (EVEN_BITS - 1)  # rounding to whole bits may add one
        if not largest < math.inf or np.any((sizes < least) & (sizes > largest * ZERO)):
            return ball
        hull = Ball.between(*(pick(end) for pick, end in zip((np.min, np.max), ball.ends, strict=True)))
        self._magnitudes[id(stored := Ball(*(np.broadcast_to(x, var.aval.shape) for x in hull)))] = largest
        return stored

    def _operand(self, var: Var, ball: Ball | None) -> Ball | None:
        if ball is None and var in self._sampled:
            self.calibrated[var] = limit = self._sampled[var]
            ball = Ball(np.zeros(var.aval.shape, var.aval.dtype), np.full(var.aval.shape, limit))
        if ball is not None:
            self.balls[var] = ball
        return ball

    def _slots(self, eqn: JaxprEqn, operands: list[Any]) -> Ball | None:
        if eqn.primitive in (slots.input_p, slots.import_p):
            spec = eqn.params["spec"] if "spec" in eqn.params else self.inputs[eqn.params["index"]]
            if (ball := declared(spec)) is None:
                return None
            centre, radius = (packed_input(eqn, spec, part.reshape(-1)) for part in ball)
            if not spec.layout.clean:  # a result's range covers its junk
                radius = np.where(packed_input(eqn, spec, np.ones(spec.size)), radius, ball.magnitude)
            return Ball(centre, radius)
        if eqn.primitive is slots.carry_p:
            return carried(eqn)
        if eqn.primitive is slots.last_p:
            return operands[0]
        if eqn.primitive is slots.times_p and eqn.params["factor"] == 0:
            return Ball.point(np.zeros(eqn.outvars[0].aval.shape))
        if eqn.primitive is slots.within_p and operands[1] is not None:
            return _confined(operands[0], operands[1].centre, eqn.outvars[0].aval.shape[-1])
        if eqn.primitive is slots.unknown_p or any(ball is None for ball in operands):
            return None
        if eqn.primitive in (slots.output_p, slots.export_p):  # all slots, junk too
            return Ball(*(np.concatenate(parts, axis=None) for parts in zip(*operands, strict=True)))
        return through_slots(eqn, *operands)

    def _narrowed(self, var: Var, ball: Ball | None, magnitude: float | None) -> Ball | None:
        limit = None if var in self._shifted else self._sampled.get(var)
        if limit is None or (ball is not None and (magnitude := magnitude or ball.magnitude) <= limit):
            return ball
        self.calibrated[var] = limit
        if ball is None or not ball.is_real or magnitude == math.inf:
            shape = var.aval.shape if ball is None else ball.centre.shape
            return Ball(np.zeros(shape, var.aval.dtype), np.full(shape, limit))
        return Ball.between(*(np.clip(end, -limit, limit) for end in ball.ends))


def interior(jaxpr: Jaxpr) -> set[Var]:
    """The slots values from the start of each fit up to its result, which is left out."""

    def transfer(eqn: JaxprEqn, inside: list[bool]) -> bool:
        kind = eqn.params["kind"] if eqn.primitive is slots.within_p else None
        operands = slots.ciphertexts(eqn.primitive, inside)
        ends = kind == hints.RESULT or eqn.primitive in loops.MARKERS
        return kind in hints.STARTS or (not ends and bool(operands) and all(operands))

    found = flow((eqn for eqn in jaxpr.eqns if eqn.primitive in slots.DIALECT), transfer, False)
    return {var for var, inside in found.items() if inside}


def _calibratable(jaxpr: Jaxpr) -> list[Var]:
    """The results of slots equations, and those of their clear operands that are computed.

    They come in the program's order, which decides the samples that its noise is followed on.
    """
    eqns = [eqn for eqn in jaxpr.eqns if eqn.primitive in slots.DIALECT]
    operands = [eqn.invars[1] for eqn in eqns if eqn.primitive in slots.WITH_CLEAR_OPERAND]
    known = {eqn.outvars[0] for eqn in jaxpr.eqns if eqn.primitive is material_p}
    return [eqn.outvars[0] for eqn in eqns] + [var for var in dict.fromkeys(operands) if var not in known]


def _shifted_into_fits(jaxpr: Jaxpr) -> set[Var]:
    """Arguments of fits, just centred on their interval. That interval is their limit, whatever the samples reach."""
    sums = {eqn.outvars[0] for eqn in jaxpr.eqns if eqn.primitive is slots.add_plain_p}
    marks = (eqn for eqn in jaxpr.eqns if eqn.primitive is slots.within_p)
    return sums & {eqn.invars[0] for eqn in marks if eqn.params["kind"] in hints.STARTS}


def _confined(ball: Ball | None, limits: np.ndarray, period: int) -> Ball:
    low, high = slots.tile(limits, period)
    if ball is None or math.isinf(ball.magnitude):
        return Ball.between(low, high)
    return Ball.between(*(np.clip(slots.tile(end, period), low, high) for end in ball.ends))


def declared(spec: Any) -> Ball | None:
    """The ball of a spec's range."""
    if isinstance(spec, Public) and spec.range is None and spec.dtype == bool:
        return Ball.between(np.zeros(spec.shape), np.ones(spec.shape))
    if not isinstance(spec, Encrypted | Public) or spec.range is None:
        return None
    low, high = spec.bounds()
    if isinstance(spec, Public) and spec.dtype is not None and spec.dtype.kind not in "biu":
        ends = rounded_ends(low, high, spec.dtype)  # a clear argument is rounded once it has been checked
        low, high = np.where(np.isfinite(ends), ends, spec.bounds())
    ball = Ball.between(low, high)
    return Ball(ball.centre * (1 + 1j), ball.radius * math.sqrt(2)) if spec.is_complex else ball


def carried(eqn: JaxprEqn) -> Ball | None:
    """The ball of a loop's turn, or of a carry in every turn. In slots it holds the zeros of the spare ones too."""
    aval = eqn.outvars[0].aval
    if eqn.primitive is loops.turn_p:
        return Ball.between(0, eqn.params["count"] - 1)
    if eqn.params["range"] is None:
        return None
    low, high = eqn.params["range"]
    if aval.dtype.kind == "c":
        return Ball(np.zeros(aval.shape, complex), np.full(aval.shape, max(-low, high)))
    low, high = (min(low, 0), max(high, 0)) if eqn.primitive is slots.carry_p else (low, high)
    return Ball.between(np.full(aval.shape, low), np.full(aval.shape, high))


_known: weakref.WeakKeyDictionary[Any, Bounds] = weakref.WeakKeyDictionary()


def bounds(compilation: Compilation) -> Bounds:
    """The bounds of a slots program. Passes that leave the equations and ranges alone share one analysis."""
    found = _known.get(compilation.jaxpr)
    if found is None or not _still_holds(found, compilation):
        found = _known[compilation.jaxpr] = Bounds(compilation)
    return found


def largest_result(compilation: Compilation) -> float | None:
    """The largest absolute value of any result that is bounded and not zero."""
    results = (eqn.outvars[0] for eqn in compilation.jaxpr.eqns if eqn.primitive is slots.output_p)
    return max(filter(None, map(bounds(compilation).magnitude, results)), default=None)


def forget(compilation: Compilation) -> None:
    """Free the analysis of a program that a stage record will keep alive."""
    _known.pop(compilation.jaxpr, None)


def handed_on(before: Compilation, after: Compilation) -> Compilation:
    """`after`, which takes over the analysis. It must differ only in the levels, scales and plans of its equations."""
    if (found := _known.pop(before.jaxpr, None)) is not None:
        _known[after.jaxpr] = found
    return after


def _still_holds(found: Bounds, compilation: Compilation) -> bool:
    ranges = [
        [getattr(spec, "range", None) for spec in specs] for specs in (found.inputs, compilation.inputs)
    ]
    return (
        found.options is compilation.options
        and found._materials is compilation.materials
        and ranges[0] == ranges[1]
    )
