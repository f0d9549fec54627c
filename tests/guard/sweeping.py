"""Sweeping a guarded program's input from just inside its ranges to far outside, encrypted or in the clear."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

import fhejax as fhe
from fhejax._jax import x64
from fhejax.compiler.analysis import costs
from fhejax.compiler.analysis.guard_plan import plan
from fhejax.compiler.analysis.simulate import run_clear
from fhejax.compiler.ir import hints, slots
from fhejax.compiler.ir.state import fixed_top, states
from fhejax.errors import RangeError
from fhejax.frontend.guards import of_result
from tests.support import client, worst


class Encrypting:
    """Encrypted runs of a guarded `program` of one array."""

    program: fhe.Program

    @functools.cached_property
    def owner(self):
        return client(self.program.interface.params, 0)

    @functools.cached_property
    def server(self):
        return self.program.bind(self.owner.evaluation_keys(self.program.interface.keys))

    def encrypt(self, x):
        return self.owner.encrypt(x, self.program.interface.inputs[0])

    def encrypted(self, x):
        """What decrypting gives without the guard, and whether it raises with it."""
        y = self.server(self.encrypt(x))
        try:
            result = self.owner.decrypt(y.replace(guards=()))
        except RangeError:
            result = np.full(y.shape, np.inf)
        try:
            self.owner.decrypt(y)
        except RangeError as error:
            return result, "cannot be trusted" in str(error)
        return result, False


@dataclasses.dataclass
class Case(Encrypting):
    """A function of one array. Each path gives an input for every s in [0, 1], from an ordinary one to a wild one."""

    function: Callable
    spec: fhe.Encrypted
    samples: list | None
    paths: list[Callable]
    options: dict = dataclasses.field(default_factory=dict)
    assumed: tuple = (-np.inf, np.inf)  # of the input

    def compile(self, guard=True):
        with jax.enable_x64(True):
            return fhe.jit(self.function, guard=guard, **self.options).compile(
                self.spec, calibrate=self.samples
            )

    @functools.cached_property
    def program(self):
        return self.compile()

    @functools.cached_property
    def totals(self):
        return plan(self.program.compilation.schedule)

    @functools.cached_property
    def reference(self):
        return x64(jax.jit(self.function))

    def is_harmful(self, x, result):
        return is_harmful(self.program, result, self.reference(x))

    @x64
    def is_inside(self, x):
        """As `simulate` has it, but without its allowance at the ends of a fit's interval."""
        held, margins = collections.deque(maxlen=1), []

        def watch_limits(eqn, limits):
            if eqn.primitive is slots.within_p and eqn.params["kind"] == hints.START:
                value, low, high = slots.aligned(held[-1].real, *limits)
                margins.append(np.minimum(value - low, high - value).min())

        try:
            self.program.simulate(x)
        except RangeError:
            return False
        run_clear(self.program.compilation.schedule, [x], lambda _, value: held.append(value), watch_limits)
        return min(margins, default=0) >= 0 and self.assumed[0] <= x.min() and x.max() <= self.assumed[1]

    @x64
    def guard_values(self, x):
        """The result in the clear, whatever it comes to, and the slots of each ciphertext of the guard."""
        sums, terms = (
            [np.zeros(1)] * len(self.totals),
            collections.defaultdict(lambda: collections.defaultdict(list)),
        )
        for k, total in enumerate(self.totals):
            for probe, index in total.terms:
                terms[probe.var][probe].append((k, index))

        def watch(eqn, value):
            for probe, places in terms.get(eqn.outvars[0], {}).items():
                stack = np.atleast_2d(probe.of(value))
                for k, index in places:
                    sums[k] = np.add(*slots.aligned(sums[k], stack[index]))

        with np.errstate(all="ignore"):
            (result,) = run_clear(self.program.compilation.schedule, [x], watch)
        return result, sums

    def in_the_clear(self, x):
        """The result, and whether the guard's values pass their limits."""
        (result, sums), compilation = self.guard_values(x), self.program.compilation
        limits = [
            spec.limit for spec in (*compilation.guards, *of_result(compilation, compilation.outputs[0]))
        ]
        pairs = zip([*sums, result], limits, strict=False)
        return result, not all(np.abs(values).max() <= limit for values, limit in pairs)


def last_true(test, steps):
    """By bisection, the ends of the short stretch of [0, 1] in which `test` turns false."""
    low, high = 0.0, 1.0
    assert test(low) and not test(high), "a path leads from an ordinary input to a wild one"
    for _ in range(steps):
        low, high = ((low + high) / 2, high) if test((low + high) / 2) else (low, (low + high) / 2)
    return low, high


def is_harmful(program, result, wanted):
    """Whether the result is off by more than ten times the bound."""
    return not np.abs(result - np.asarray(wanted)).max() <= 10 * program.estimated_error


class Trial(NamedTuple):
    x: np.ndarray
    is_inside: bool
    wanted: np.ndarray


def trials(case, points=8, steps=24):
    """They crowd at two places on each path: where a range ends, and where harm begins."""
    shares = np.geomspace(1e-6, 1, points)
    for path in case.paths:
        inside, outside = last_true(lambda s, path=path: case.is_inside(path(s)), steps)
        _, harm = last_true(
            lambda s, path=path: not case.is_harmful(path(s), case.guard_values(path(s))[0]), steps
        )
        for x in filter(case.is_inside, map(path, inside * (1 - shares))):
            yield Trial(x, True, case.reference(x))
        far = np.linspace(harm, 1, points + 2)[1:-1]
        for x in map(path, [*(harm + (1 - harm) * shares), *np.linspace(outside, harm, points // 2), *far]):
            yield Trial(x, False, case.reference(x))


def tally(program, run, trials):
    """Counts of runs, and the worst error of those inside."""
    found = dict.fromkeys(["inside", "false alarms", "worst error", "outside", "harmful", "raised"], 0)
    for x, is_inside, wanted in trials:
        result, raised = run(x)
        if is_inside:
            found["inside"] += 1
            found["false alarms"] += raised
            found["worst error"] = max(found["worst error"], float(worst(result, wanted)))
        else:
            harmful = is_harmful(program, result, wanted)
            found["outside"] += 1
            found["harmful"] += harmful
            found["raised"] += harmful and raised
    return found


def sweep(case, run, points=8, steps=24):
    return tally(case.program, run, trials(case, points, steps))


def estimated_cost(program):
    """The compiler's estimate of a call's work, with the guard's own products and rescales priced as it prices any."""
    schedule, params = program.compilation.schedule, program.interface.params
    top, known, guard = fixed_top(schedule), states(schedule), 0.0
    levels = {eqn.outvars[0]: eqn.params.get("level") for eqn in schedule.jaxpr.eqns}

    def product(level):
        gadget = params.gadget(level)
        return 1.4 * (len(gadget.digits) + 2) * len(gadget.qp) + 3.5 * len(gadget.q)

    for probe in {probe for total in plan(schedule) for probe, _ in total.terms}:
        products = probe.check.products + probe.doublings - probe.check.shared
        work = 2.6 * len(params.basis(probe.level + probe.own_levels))  # scaling or lowering it, and the sum
        work += sum(map(product, range(probe.level + 1, probe.level + 1 + products)))
        work = work if probe.own_levels else 0.3 * len(params.basis(probe.level))
        if known[probe.var].components == 3:  # the program itself relinearizes only a later sum
            work += product(levels[probe.var])
        guard += work * probe.turns * slots.stack_size(probe.var.aval)
    return costs.cost(schedule, params, top) + guard * params.n * math.log2(params.n)
