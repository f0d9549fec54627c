"""What `guard=True` checks in a slots program, and how finely.

A value that is scaled to [-1, 1] stays there under t -> 2 t^2 - 1. Outside, it is cosh(a) for some *angle* a, and each
such step doubles that angle. A fit's error grows in the same way, so angles measure both the harm and its detection.
"""

import dataclasses
import enum
import math
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fhejax._jax import JaxprEqn, Var
from fhejax.ckks.parameters import Parameters
from fhejax.compiler.analysis.bounds import bounds
from fhejax.compiler.analysis.placement import Vertex
from fhejax.compiler.compilation import Compilation
from fhejax.compiler.ir import hints, loops, slots
from fhejax.compiler.ir.primitives import material_p
from fhejax.errors import InputError

_HARM = math.acosh(5)  # the angle, times the degree, at which a fit errs five times as much as inside
# The shares of a radius by which values must be seen to leave it.
_SIGN, _LINE, _ASSUMED, _ROOT = 2.0**-10, 2.0**-12, 2.0**-6, 2.0**-4
# The multiples of a bound at which errors are about five times their estimate. A bootstrap's goes by its schedule.
_BOOTSTRAP, _FACTOR = {None: 1.7, "fast": 1.3, "precise": 1.1}, 8.0


class Shape(enum.Enum):
    """The set in which a value must lie."""

    INTERVAL = enum.auto()
    DISC = enum.auto()  # it may be complex, so its steps are plain squares
    BITS = enum.auto()  # near 0 and 1


@dataclasses.dataclass(frozen=True, eq=False)
class Check:
    """Each slot of `var` lies within `radius` of `centre`, or of 0 or 1. From the angle `harm` on, it
    must be seen not to.

    `eqn` is where it comes from. If that is a series, it does the first `shared` doublings anyway. If the value is the
    T_`degree` of a fit's argument, that argument's noise is magnified. An iteration's residual has the least argument
    as `pole`. A check that is not `firm` gets no levels of its own in a loop, since others see the harm that follows.
    """

    var: Var
    eqn: JaxprEqn
    about: str
    harm: float
    centre: Any = 0.0
    radius: Any = 1.0
    shape: Shape = Shape.INTERVAL
    shared: int = 0
    degree: int = 1
    pole: float | None = None
    firm: bool = True

    @property
    def is_unit(self) -> bool:
        """Whether it needs no scaling."""
        return np.ndim(self.radius) == 0 and self.radius == 1

    @property
    def products(self) -> int:
        """The levels of x * (x - 1), which vanishes at bits."""
        return int(self.shape is Shape.BITS)

    @property
    def scaling(self) -> int:
        """The levels that bring it to [-1, 1]. A coarse check of a small radius makes do with a whole factor."""
        return int(
            np.ndim(self.radius) > 0 or not (self.is_unit or (self.radius <= 1 / 8 and self.harm > 0.5))
        )

    def size(self, angle: float, doublings: int) -> float:
        """What so many doublings make of a value at this angle."""
        angle = min(angle * 2**doublings, 64)
        return math.exp(angle) if self.shape is Shape.DISC else math.cosh(angle)


class _Mark(NamedTuple):
    eqn: JaxprEqn
    degree: int
    low: np.ndarray
    high: np.ndarray


@dataclasses.dataclass
class _Fit:
    """What follows one START mark. It is `composed` if a polynomial is applied to another's result."""

    start: _Mark
    inner: list[_Mark] = dataclasses.field(default_factory=list)
    series: list[JaxprEqn] = dataclasses.field(default_factory=list)
    degree: int = 1
    composed: bool = False


def find_checks(compilation: Compilation) -> list[Check]:
    """In the program's order. There are none without `guard=True`."""
    if not compilation.options.guard:
        return []
    eqns = [eqn for eqn in compilation.jaxpr.eqns if eqn.primitive in slots.DIALECT]
    marks, roots = _marks(compilation), origins(eqns)
    fits, inside = _fits(eqns, marks)
    found = [check for fit in fits if fit.start.eqn.params["kind"] == hints.START for check in _of_fit(fit)]
    for mark in marks.values():
        if mark.eqn.params["kind"] == hints.ASSUMED:
            found.append(_between(mark, "outside the assumed range", _angle(_ASSUMED), firm=False))
        if mark.eqn.params["kind"] == hints.DECIDED:
            error, about = float(-mark.low.min()), "inside the gap of the comparison"
            found.append(
                Check(
                    mark.eqn.outvars[0], mark.eqn, about, _HARM, radius=error * (1 + error), shape=Shape.BITS
                )
            )
    covered = {roots[var] for var in (*inside, *marks)}
    checked = {var for var, root in roots.items() if root in covered}
    for check in (*_of_bootstraps(compilation, eqns), *_of_factors(compilation, eqns, checked, marks)):
        if roots[check.var] not in covered:
            covered.add(roots[check.var])
            found.append(check)
    order = {eqn.outvars[0]: i for i, eqn in enumerate(eqns)}
    return sorted(found, key=lambda check: order[check.eqn.outvars[0]])


def origins(eqns: list[JaxprEqn]) -> dict[Var, Var]:
    """For each value, the first one that equals it."""
    roots: dict[Var, Var] = {}
    for eqn in eqns:
        same = eqn.primitive in (*slots.SAME_VALUE, slots.within_p)
        roots[eqn.outvars[0]] = roots[eqn.invars[0]] if same else eqn.outvars[0]
    return roots


def turns(compilation: Compilation) -> dict[Var, int]:
    """How many times each value is computed."""
    eqns = compilation.jaxpr.eqns
    return {var: n for eqn, n in zip(eqns, loops.repetitions(eqns), strict=True) for var in eqn.outvars}


def room(params: Parameters | None, level: int) -> float:
    """The most that a quiet sum may reach. Equal slots wrap round to one number, which should seldom be as small."""
    return min(params.capacity(level) / 8, 2.0**20) if params else 32.0


def reserved(compilation: Compilation) -> list[tuple[Check, int]]:
    """The checks that need levels below their value, and how many. The others make do with what they find.

    A comparison takes a product, and the turns of a loop have to share one sum.
    """
    checks = find_checks(compilation)
    times, found = turns(compilation) if checks else {}, []
    for check in checks:
        count, doublings = times[check.var], 0
        if check.products:
            count *= slots.stack_size(check.var.aval)
        while check.firm and check.size(check.harm, doublings) < (2 * count - 1) * check.size(
            check.harm / 4, doublings
        ):
            doublings += 1
        scales = check.scaling and (doublings or np.ndim(check.radius))
        if levels := check.products + bool(scales) + doublings:
            found.append((check, levels + (2 * times[check.var] > room(compilation.params, 0))))
    return found


def with_floors(nodes: Sequence[Vertex], eqns: Sequence[JaxprEqn], compilation: Compilation) -> list[Vertex]:
    """The graph that bootstraps are placed on, with the levels that are `reserved`, as far as the chain has them."""
    assert compilation.params is not None
    most = compilation.params.depth - 1
    floors = {check.var: min(levels, most) for check, levels in reserved(compilation)}
    return [
        dataclasses.replace(node, floor=max(node.floor, floors[var]))
        if (var := eqn.outvars[0]) in floors
        else node
        for node, eqn in zip(nodes, eqns, strict=True)
    ]


def _angle(excess: float) -> float:
    return math.acosh(1 + excess)


def _marks(compilation: Compilation) -> dict[Var, _Mark]:
    names = {e.outvars[0]: e.params["name"] for e in compilation.jaxpr.eqns if e.primitive is material_p}
    found = {}
    for eqn in (eqn for eqn in compilation.jaxpr.eqns if eqn.primitive is slots.within_p):
        if (limits := compilation.materials.get(names.get(eqn.invars[1], ""))) is None:
            raise InputError("guard=True needs the limits of every range, as materials. Supply them first.")
        found[eqn.outvars[0]] = _Mark(eqn, 1, *np.asarray(limits).real)
    return found


def _fits(eqns: list[JaxprEqn], marks: dict[Var, _Mark]) -> tuple[list[_Fit], set[Var]]:
    """The fits, and the values inside them. Each of those is a polynomial in the argument, whose degree is followed."""
    fits: dict[Var, _Fit] = {}
    inside: dict[Var, tuple[frozenset[Var], int]] = {}
    for eqn in eqns:
        var, operands = eqn.outvars[0], slots.ciphertexts(eqn.primitive, eqn.invars)
        kind = eqn.params["kind"] if var in marks else None
        if kind in hints.STARTS:
            fits[var], inside[var] = _Fit(marks[var]), (frozenset([var]), 1)
            continue
        ends = kind not in (None, hints.INNER) or eqn.primitive in (slots.output_p, *loops.MARKERS)
        if ends or not operands or any(x not in inside for x in operands):
            continue
        starts, degrees = (
            frozenset().union(*(inside[x][0] for x in operands)),
            [inside[x][1] for x in operands],
        )
        degree, composed = max(degrees), False
        if eqn.primitive is slots.series_p:
            degree, composed = degree * (len(eqn.params["coefficients"]) - 1), degree > 1
        elif eqn.primitive in slots.OF_CIPHERTEXTS:  # one series squares T_1, T_2, T_4 and so on alone
            degree, composed = sum(degrees), operands[0] is operands[1] and degree.bit_count() > 1
        inside[var] = starts, degree
        for fit in map(fits.__getitem__, starts):
            fit.degree, fit.composed = max(fit.degree, degree), fit.composed or composed
            fit.series += [eqn] * (eqn.primitive is slots.series_p)
            fit.inner += [marks[var]._replace(degree=degree)] if kind else []
    return list(fits.values()), set(inside)


def _of_fit(fit: _Fit) -> list[Check]:
    start, about = fit.start, "outside the interval of the fit"
    if residuals := [mark for mark in fit.inner if _ratio(mark) > 0 and _ratio(start) > 0]:
        return _of_iteration(fit, max(map(_ratio, residuals)), residuals)
    if fit.composed:  # a sign goes wrong right at the end of its interval, which has room to spare for that
        return [dataclasses.replace(_between(start, about, _angle(_SIGN)), radius=1 / (1 + _SIGN))]
    harm = _HARM / (fit.degree + 2) if fit.degree > 1 else _angle(_LINE)
    if fit.series:
        longest = {eqn.invars[0]: eqn for eqn in sorted(fit.series, key=_giant)}
        return [Check(var, eqn, about, harm, shared=_giant(eqn)) for var, eqn in longest.items()]
    powers = [
        m for m in fit.inner if m.degree.bit_count() == 1 and (m.low == -1).all() and (m.high == 1).all()
    ]
    giant = max((mark.degree for mark in powers), default=0)
    giants = [
        Check(m.eqn.outvars[0], m.eqn, about, harm * giant, degree=giant) for m in powers if m.degree == giant
    ]
    return giants or [_between(start, about, harm)]


def _giant(series: JaxprEqn) -> int:
    return (len(series.params["coefficients"]) - 1).bit_length() - 1


def _ratio(mark: _Mark) -> float:
    """Of the low end to the high one, in the slots that hold entries. 0 unless both are positive."""
    used = mark.high > 0
    return max(float(np.min(mark.low[used] / mark.high[used])), 0.0) if used.any() else 0.0


def _of_iteration(fit: _Fit, nearest: float, residuals: list[_Mark]) -> list[Check]:
    """The last residual tells whether it converged. Newton's may also reach the negative root, from far too high."""
    about, pole = "outside the interval of the iteration", _ratio(fit.start)
    found = [_between(mark, about, _HARM / 2, pole=pole) for mark in residuals if _ratio(mark) == nearest]
    if fit.composed:
        found.append(_between(fit.start, about, _angle(min(math.sqrt(pole), _ROOT))))
    return found


def _between(mark: _Mark, about: str, harm: float, **more: Any) -> Check:
    """A slot with no width holds no entry, and so zero."""
    centre, radius = (mark.low + mark.high) / 2, (mark.high - mark.low) / 2
    widest = float(radius.max())
    radius = np.where(radius > 0, radius, widest)
    uniform = radius.min() >= widest * (1 - 1e-12)
    centre = float(centre.flat[0]) if np.ptp(centre) == 0 else centre
    return Check(mark.eqn.outvars[0], mark.eqn, about, harm, centre, widest if uniform else radius, **more)


def _of_bootstraps(compilation: Compilation, eqns: list[JaxprEqn]) -> Iterator[Check]:
    """What a bootstrap gives is checked, since that has levels. It is large if the operand was."""
    for eqn in (eqn for eqn in eqns if eqn.primitive is slots.bootstrap_p):
        assert compilation.params is not None
        harm, about = math.log(_BOOTSTRAP[compilation.params.schedule]), "outside the bound of the bootstrap"
        yield Check(eqn.outvars[0], eqn, about, harm, radius=eqn.params["bound"], shape=Shape.DISC)


def _of_factors(
    compilation: Compilation, eqns: list[JaxprEqn], checked: Container[Var], marks: dict[Var, _Mark]
) -> Iterator[Check]:
    """A product's noise grows with its factors, so they are checked where only the samples bound them."""
    factors = [(eqn, var) for eqn in eqns if eqn.primitive in slots.OF_CIPHERTEXTS for var in eqn.invars]
    if not compilation.options.samples or all(var in checked for _, var in factors):
        return
    found, guessed = bounds(compilation), set[Var]()
    for eqn in eqns:
        var = eqn.outvars[0]
        if var not in checked and (var in found.calibrated or not guessed.isdisjoint(eqn.invars)):
            guessed.add(var)
    implied = _implied_sizes(eqns, marks)
    for eqn, var in factors:
        limit = found.magnitude(var) or math.inf
        if var in guessed and _FACTOR * limit < implied.get(var, math.inf):
            about = "outside the calibrated range of a factor"
            yield Check(var, eqn, about, math.log(_FACTOR), radius=limit, shape=Shape.DISC, firm=False)


def _implied_sizes(eqns: list[JaxprEqn], marks: dict[Var, _Mark]) -> dict[Var, float]:
    """The most that the results of fits and their products can be, while those fits keep to their intervals."""
    sizes: dict[Var, float] = {}
    for eqn in eqns:
        var, operands = eqn.outvars[0], slots.ciphertexts(eqn.primitive, eqn.invars)
        if var in marks and eqn.params["kind"] == hints.RESULT:
            sizes[var] = float(np.maximum(-marks[var].low, marks[var].high).max())
        elif eqn.primitive in (slots.multiply_p, *slots.SAME_VALUE) and all(x in sizes for x in operands):
            sizes[var] = math.prod(sizes[x] for x in operands)
    return sizes
