"""Fitting a guard's checks into the levels that a finished schedule leaves, and adding them up in few ciphertexts.

A probe is at most `quiet` while its value keeps to its range, and at least `loud` once that does harm. Probes share a
sum for as long as one loud probe outweighs all the quiet ones, whatever their signs.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fhejax._jax import JaxprEqn, Var
from fhejax.circuits.bootstrapping import bootstrap_error
from fhejax.ckks.parameters import Parameters
from fhejax.compiler.analysis.bounds import forget
from fhejax.compiler.analysis.guard_checks import Check, Shape, find_checks, origins, room, turns
from fhejax.compiler.compilation import Compilation, GuardSpec
from fhejax.compiler.ir import slots
from fhejax.compiler.ir.source import where
from fhejax.compiler.ir.state import has_bootstraps, states

_SLACK = 1 / 8  # how far a limit lies from the quiet sum towards the loud one
_APART = 2.2  # a loud term's least size, in quiet sums: one that it cancels, one to pass, and some to spare
_PLATEAU = (
    16  # the noise that a step's last series or an iteration's last round adds, in that of other values
)
_FEW = 3  # so many checks need not share a sum: sharpening them would be much of a short program's work
_NAMED = 3  # places, in a guard's message


@dataclasses.dataclass(frozen=True, eq=False)
class Probe:
    """A check on `var`, a copy of its value: times `factor` if it has one, doubled, and then at `level`."""

    check: Check
    var: Var
    factor: Any
    doublings: int
    level: int
    turns: int
    quiet: float
    loud: float

    @property
    def is_scaled(self) -> bool:
        """Whether it was brought to [-1, 1], and not left at its own size."""
        return self.factor is not None or self.check.is_unit

    @property
    def own_levels(self) -> int:
        """Those that it takes beyond the program's own work."""
        check = self.check
        return check.products + (self.factor is not None and check.scaling) + self.doublings - check.shared

    def of(self, x: np.ndarray) -> np.ndarray:
        """Its value in the clear."""
        shape, centre, factor = (
            self.check.shape,
            np.atleast_1d(self.check.centre),
            np.atleast_1d(1 if self.factor is None else self.factor),
        )
        x = x * x - x if shape is Shape.BITS else x
        x = np.multiply(*slots.aligned(np.subtract(*slots.aligned(x, centre)), factor))
        for _ in range(self.doublings):
            x = x * x if shape is Shape.DISC else 2 * x * x - 1
        return x


@dataclasses.dataclass
class Total:
    """One ciphertext of the guard. Each term is a probe, with its place in the probe's stack."""

    terms: list[tuple[Probe, int]] = dataclasses.field(default_factory=list)
    level: int = 1
    quiet: float = 0.0
    loud: float = math.inf  # the least that a loud term adds, with its own quiet share

    def takes(self, probe: Probe, params: Parameters) -> bool:
        """Whether it stays sure with one more term."""
        quiet = self.quiet + probe.quiet * probe.turns
        fits = quiet <= room(params, min(self.level, probe.level))
        return fits and min(self.loud, probe.loud + probe.quiet) >= _APART * quiet

    def add(self, probe: Probe, index: int) -> None:
        """Take a term."""
        self.terms.append((probe, index))
        self.level, self.quiet = min(self.level, probe.level), self.quiet + probe.quiet * probe.turns
        self.loud = min(self.loud, probe.loud + probe.quiet)

    @property
    def limit(self) -> float:
        """What no slot passes unless a check has failed."""
        return self.quiet + min(_SLACK * max(self.loud - 2 * self.quiet, 0), self.quiet)

    @property
    def is_blunt(self) -> bool:
        """Whether a loop has so many turns, for the levels at hand, that harm may pass unseen."""
        return self.loud < 2 * self.quiet and any(probe.check.firm for probe, _ in self.terms)

    def spec(self) -> GuardSpec:
        """What a client learns of it. It names lines, and does not quote them."""
        places = list(dict.fromkeys(_place(probe.check) for probe, _ in self.terms))
        others = [f"one of {len(places) - _NAMED} others"] * (len(places) > _NAMED)
        return GuardSpec(self.level, float(self.limit), ", or ".join(places[:_NAMED] + others))


def _place(check: Check) -> str:
    line = where(check.eqn.source_info, "").partition(", in `")[0]
    return f"{check.about} at {line}" if line else check.about


def plan(schedule: Compilation) -> list[Total]:
    """For a program whose levels are assigned."""
    checks, totals = find_checks(schedule), list[Total]()
    forget(schedule)
    if not checks:
        return []
    planner = _Planner(schedule, checks)
    for probe in map(planner.probe, checks):
        for index in range(slots.stack_size(probe.var.aval)):
            if (
                total := next((total for total in totals if total.takes(probe, planner.params)), None)
            ) is None:
                totals.append(total := Total(level=probe.level))
            total.add(probe, index)
    return totals


class _Planner:
    def __init__(self, schedule: Compilation, checks: Sequence[Check]) -> None:
        assert schedule.params is not None
        self.params: Parameters = schedule.params
        self.turns, known = turns(schedule), states(schedule)
        count = sum(self.turns[check.var] * slots.stack_size(check.var.aval) for check in checks)
        self.count = count if count > _FEW or has_bootstraps(schedule) else 1  # that are to share a sum
        eqns: list[JaxprEqn] = [eqn for eqn in schedule.jaxpr.eqns if eqn.primitive in slots.DIALECT]
        self.levels = {e.outvars[0]: e.params["level"] - known[e.outvars[0]].pending for e in eqns}
        self.roots, self.highest = origins(eqns), dict[Var, Var]()
        for var in sorted(self.levels, key=lambda x: (-self.levels[x], known[x].pending)):
            self.highest.setdefault(self.roots[var], var)
        # Thirty times a rescale's deviation, and four times a bootstrap's. A limit's slack takes the rarer errors.
        self.rounding = 8 * self.params.n / min(self.params.scales)
        self.relative = 4 * bootstrap_error(self.params) if has_bootstraps(schedule) else 0.0

    def probe(self, check: Check) -> Probe:
        """With the fewest doublings that let all checks share one sum, or else with those that there are levels for."""
        var = check.var if check.shared else self.highest[self.roots[check.var]]
        level, times = self.levels[var] - check.products, self.turns[check.var]
        radius, quiet = self._with_noise(check)
        harm = max(check.harm, 1.5 * quiet)

        def doubled(count: int) -> Probe:
            factor = 1 / radius if check.scaling else max(math.floor(1 / radius), 1)
            reach = 1.0 if check.scaling else factor * radius  # below 1, a whole factor blunts it a little
            angles = [_shifted(check, angle, reach) for angle in (quiet, harm)]
            sizes = [check.size(angle, count) for angle in angles]
            return self._ended(check, var, factor, count, level - check.scaling - count, *sizes)

        best = None
        if np.ndim(radius) == 0 and not check.shared:  # as it is, against a limit of its own
            sizes = [radius * check.size(angle, 0) for angle in (quiet, harm)]
            best = self._ended(check, var, None, 0, level, *sizes)
        for count in range(check.shared, level - check.scaling + 1):
            sums = best is not None and (self.count == 1 or best.is_scaled)
            if best is not None and sums and best.loud >= (_APART * self.count - 1) * best.quiet:
                break
            probe = doubled(count)
            fits = probe.quiet * times <= room(self.params, probe.level)
            if best is None or (fits and (times > 1 or probe.loud >= (2 * _APART - 1) * probe.quiet)):
                best = probe
        assert best is not None
        return best

    def _ended(
        self, check: Check, var: Var, factor: Any, count: int, level: int, quiet: float, loud: float
    ) -> Probe:
        """One that does no work of its own only drops levels, so its scale is read as that of another."""
        probe = Probe(check, var, factor, count, min(level, 1), self.turns[check.var], quiet, loud)
        if probe.own_levels:
            return probe
        fitting = (k for k in range(probe.level, level) if 4 * quiet * probe.turns <= self.params.capacity(k))
        drift = self.params.scales[level] / self.params.scales[end := next(fitting, level)]
        return dataclasses.replace(probe, level=end, quiet=quiet * drift, loud=loud * drift)

    def _with_noise(self, check: Check) -> tuple[Any, float]:
        """The radius, and the angle that noise may give a value within it."""
        noise = self.rounding + self.relative * max(
            np.max(np.abs(check.centre) + check.radius), check.products
        )
        if check.is_unit:
            return 1.0, math.sqrt(2 * noise) * check.degree
        radius = check.radius + noise * (_PLATEAU if check.products or check.pole else 1)
        angle = math.sqrt(2 * self.rounding)
        if check.pole:  # noise moves the argument towards the pole, at which the residual is 0
            at_pole = math.acosh(max(np.max(check.centre) / np.min(radius), 1))
            angle += at_pole * math.sqrt(min(noise / check.pole, 1 / 8))
        return radius, angle


def _shifted(check: Check, angle: float, reach: float) -> float:
    """The angle of a value once it is `reach` times as large."""
    size = max(check.size(angle, 0) * reach, 1)
    return angle if reach == 1 else math.log(size) if check.shape is Shape.DISC else math.acosh(size)
