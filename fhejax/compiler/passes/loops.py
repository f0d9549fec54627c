"""Running each repeated block in the clear, to learn what one visit of its equations cannot tell."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from fhejax._jax import JaxprEqn
from fhejax.compiler.analysis import loop_sensitivity
from fhejax.compiler.analysis.simulate import Moment, require_clear_meaning
from fhejax.compiler.analysis.trial_inputs import Trial, spread, steepest
from fhejax.compiler.compilation import Compilation
from fhejax.compiler.ir.concrete import on_host
from fhejax.compiler.ir.evaluate import run
from fhejax.compiler.ir.loops import Loop, State, every, has_loops, last_p, nest
from fhejax.compiler.ir.op import is_no_polynomial
from fhejax.compiler.ir.primitives import argument_p, material_p
from fhejax.compiler.ir.rewrite import Rewriter, rewrite
from fhejax.errors import UnsupportedError

_SPREAD = 16  # moments that are spread evenly over the turns
_CAUGHT = 16  # moments that one run records
_TRIALS = 5, 64  # the least and the most points on which errors are followed
_WORK, _CALL = 1 << 21, 1 << 15  # in entries computed: what those may take, and the least that one run costs


def loops(compilation: Compilation) -> Compilation:
    """Find how each loop magnifies errors, and replace the samples by moments: a sample at one turn of each loop.

    The moments include those at which each of a block's arrays is lowest and highest over all samples and turns. Later
    passes calibrate on them, and so never run the loop.
    """
    if not has_loops(compilation.jaxpr.eqns) or "moments" in compilation.workspace:
        return compilation
    require_clear_meaning(compilation)
    clear, samples = _ClearRun(compilation), compilation.options.samples
    names = {eqn.primitive.name for eqn in compilation.jaxpr.eqns}  # a `while` cannot be run backwards
    fits = any(map(_may_be_fitted, compilation.jaxpr.eqns)) and "while" not in names
    try:
        (gains, fit_gains), chosen = clear.gains(clear.trials(), fits), clear.telling(samples)
    except NotImplementedError as error:
        raise UnsupportedError(f"their errors cannot be followed: {error}") from error
    moments = clear.moments(samples, chosen)
    options = dataclasses.replace(compilation.options, samples=tuple(samples[i] for i, _ in chosen))

    def rule(rewriter: Rewriter, eqn: JaxprEqn, *operands: Any) -> Any:
        found = gains.get((eqn.params["loop"], eqn.params["place"]))
        if found:
            rewriter.note(
                f"loop {eqn.params['loop']} magnifies a block's errors up to {max(found):.3g} times"
            )
        return rewriter.keep(eqn, *operands, gains=found)

    workspace = compilation.workspace | {
        "moments": moments,
        "moment_samples": [i for i, _ in chosen],
        "fit_gains": fit_gains,
    }
    return rewrite(compilation.replace(options=options, workspace=workspace), {last_p: rule})


def _may_be_fitted(eqn: JaxprEqn) -> bool:
    return is_no_polynomial(eqn) or eqn.primitive.name == "fitted"


def _work(part: Any) -> int:
    """How many entries an equation or a loop computes."""
    return (
        part.count * sum(map(_work, part.block))
        if isinstance(part, Loop)
        else loop_sensitivity.size(part.outvars)
    )


class _ClearRun:
    """The program under `jax.jit`, so that a turn takes microseconds."""

    def __init__(self, compilation: Compilation) -> None:
        self.compilation, self.eqns = compilation, nest(compilation.jaxpr.eqns)
        self.loops = {x.number: x for x in every(self.eqns)}
        self.materials = {name: np.asarray(x) for name, x in compilation.materials.items()}
        self.still = {n: {p: np.zeros(3) for p in loop.nexts} for n, loop in self.loops.items()}
        self.start = dict.fromkeys(self.loops, 0)
        self._finished, self._observed, self._pulled = (
            jax.jit(functools.partial(self._run, functools.partial(loop_sensitivity.visit, measure)))
            for measure in (loop_sensitivity.finish, loop_sensitivity.observe, loop_sensitivity.pull_back)
        )

    def __call__(self, sample: Sequence[np.ndarray], wanted: Sequence[dict[int, int]], nudges: Any) -> Any:
        padded = [*wanted, *[self.start] * (_CAUGHT - len(wanted))]
        turns = {n: np.array([at[n] for at in padded], np.int32) for n in self.loops}
        with on_host():
            return jax.tree.map(np.asarray, self._observed(self.materials, sample, turns, nudges))

    def trials(self) -> Sequence[Trial]:
        """The inputs on which to follow errors. A small loop has few entries in each, and time for more."""
        outermost = [x for x in self.eqns if isinstance(x, Loop)]
        run, places = sum(map(_work, outermost)), sum(len(loop.nexts) for loop in self.loops.values())
        count = int(np.clip(_WORK // (max(run, _CALL) * places), *_TRIALS))
        if samples := self.compilation.options.samples:
            return [Trial(sample) for sample in samples[:: -(-len(samples) // count)]]
        points = spread(self.compilation.inputs, count)
        outcomes = (functools.partial(self._lasts, loop.number) for loop in outermost)
        return points + [x for outcome in outcomes for x in steepest(points, outcome)]

    def _lasts(self, number: int, values: Sequence[np.ndarray]) -> np.ndarray:
        with on_host():
            lasts = self._finished(self.materials, values)[number]["lasts"]
        return np.concatenate([np.asarray(x, complex).ravel() for x in lasts.values()])

    def gains(self, trials: Sequence[Trial], fits: bool) -> list[dict[Any, tuple[float, ...]]]:
        """For each last value, its slopes in an error that every turn adds to each carry: for noise, and for fits.

        Noise is tried alike and at random. A fit's error follows the data, so it may have the worst signs throughout.
        """
        noisy = {n: np.zeros((len(loop.nexts),) * 2) for n, loop in self.loops.items()}
        worst = dict(noisy)
        for trial in trials:
            entries = {}
            for number in self.loops:
                slopes, entries[number] = self._slopes(trial, number)
                noisy[number] = np.maximum(noisy[number], slopes)
            with on_host():
                pulled = self._pulled(self.materials, trial.values, entries) if fits else {}
            worst |= {n: np.fmax(worst[n], np.asarray(found["gains"])) for n, found in pulled.items()}
        return [
            {
                (n, place): tuple(row.tolist())
                for n, loop in (self.loops.items() if trials else ())
                for place, row in zip(
                    sorted(loop.nexts), np.fmin(np.maximum(noisy[n], x[n]), 1e300), strict=True
                )
            }
            for x in (noisy, worst)
        ]

    def _slopes(self, trial: Trial, number: int) -> tuple[np.ndarray, State]:
        """`[last, carry]` for one loop, and the entry of each last value that moves most."""
        places, patterns = (
            sorted(self.loops[number].nexts),
            np.array([(1, 0, 0), (1, 1, 0), (1, 1, 1)], float),
        )
        runs = [
            self(trial.values, (), self.still | {number: self.still[number] | {place: pattern}})[number]
            for place, pattern in itertools.product(places, patterns)
        ]
        # Beside a jump a long loop settles again, so only the turns before that show what an error can do.
        name = "steepest" if trial.jumps else "slopes"
        slopes = np.array([[found[name][place] for found in runs] for place in places], float)
        entries = {
            place: runs[row.argmax()]["entries"][place] for place, row in zip(places, slopes, strict=True)
        }
        return slopes.reshape(len(places), len(places), -1).max(axis=2), entries

    def telling(self, samples: Sequence[Sequence[np.ndarray]]) -> list[tuple[int, dict[int, int]]]:
        """The (sample, turn of each loop) to calibrate on."""
        if not samples:
            return []
        shares = np.linspace(0, 1, max(len(samples), _SPREAD))
        chosen = [
            (i % len(samples), {n: round(share * (loop.count - 1)) for n, loop in self.loops.items()})
            for i, share in enumerate(shares)
        ]
        runs = [self(sample, (), self.still) for sample in samples]
        for number in self.loops:
            peaks = np.array([found[number]["peaks"] for found in runs])
            for k, i in enumerate(peaks.argmax(axis=0).tolist()):
                chosen.append((i, self.start | {n: int(at[k]) for n, at in runs[i][number]["turns"].items()}))
        return list({(i, *turns.values()): (i, turns) for i, turns in chosen}.values())

    def moments(
        self, samples: Sequence[Any], chosen: Sequence[tuple[int, dict[int, int]]]
    ) -> tuple[Moment, ...]:
        """The markers' values at each (sample, turns), from few runs of each sample."""
        moments = {}
        for i, sample in enumerate(samples):
            own = [k for k, (j, _) in enumerate(chosen) if j == i]
            for batch in (own[start : start + _CAUGHT] for start in range(0, len(own), _CAUGHT)):
                found = self(sample, [chosen[k][1] for k in batch], self.still)
                carries, lasts, ends = (
                    {(n, place[0]): x for n in found for place, x in found[n].get(name, {}).items()}
                    for name in ("carries", "lasts", "ends")
                )
                for row, k in enumerate(batch):
                    before, after = (
                        {name: np.array(x[row]) for name, x in rows.items()} for rows in (carries, ends)
                    )
                    moments[k] = Moment(chosen[k][1], before, lasts | after)
        return tuple(moments[k] for k in range(len(chosen)))

    def _run(self, measure: Callable[..., Any], materials: Any, sample: Any, *given: Any) -> dict[int, Any]:
        """What `measure` finds in each loop."""
        found: dict[int, dict[str, Any]] = {}

        def visit(eqn: Any, *operands: Any) -> Any:
            if eqn.primitive is argument_p:
                return sample[eqn.params["index"]].astype(eqn.params["dtype"])
            if eqn.primitive is material_p:
                return materials[eqn.params["name"]]
            return measure(found, given, eqn, *operands)

        run(self.eqns, visit, {}, ())
        return found
