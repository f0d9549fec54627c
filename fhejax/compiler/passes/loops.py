"""Running each repeated block in the clear, to learn what one visit of its equations cannot tell."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fhejax._jax import JaxprEqn, Var
from fhejax.compiler.analysis.scenes import Scene, spread, steepest
from fhejax.compiler.analysis.simulate import Moment, require_clear_meaning
from fhejax.compiler.approximation.rules import APPROXIMATED
from fhejax.compiler.compilation import Compilation
from fhejax.compiler.ir.concrete import on_host
from fhejax.compiler.ir.evaluate import rebind, run
from fhejax.compiler.ir.loops import MARKERS, Loop, State, has_loops, last_p, nest
from fhejax.compiler.ir.primitives import argument_p, material_p
from fhejax.compiler.ir.rewrite import Rewriter, rewrite
from fhejax.errors import UnsupportedError

_SPREAD = 16  # moments that are spread evenly over the turns
_CAUGHT = 16  # moments that one run records
_SCENES = 5, 64  # the least and the most points on which errors are followed
_WORK, _CALL = 1 << 21, 1 << 15  # in entries computed: what those may take, and the least that one run costs
_MOST_KEPT = 1 << 24  # entries of the carries over all turns, to run a loop backwards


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
        (gains, fit_gains), chosen = clear.gains(clear.scenes(), fits), clear.telling(samples)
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

    workspace = compilation.workspace | {"moments": moments, "fit_gains": fit_gains}
    return rewrite(compilation.replace(options=options, workspace=workspace), {last_p: rule})


def _may_be_fitted(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in (*APPROXIMATED, "fitted", "div", "pow") or eqn.params.get("y", 0) < 0


class _ClearRun:
    """The program under `jax.jit`, so that a turn takes microseconds."""

    def __init__(self, compilation: Compilation) -> None:
        self.compilation, self.eqns = compilation, nest(compilation.jaxpr.eqns)
        self.loops = {x.number: x for x in self.eqns if isinstance(x, Loop)}
        self.materials = {name: np.asarray(x) for name, x in compilation.materials.items()}
        self.still = {n: {p: np.zeros(3) for p in loop.nexts} for n, loop in self.loops.items()}
        self.start = dict.fromkeys(self.loops, 0)
        self._finished, self._observed, self._pulled = (
            jax.jit(functools.partial(self._run, study)) for study in (_finish, _observe, _pull_back)
        )

    def __call__(self, sample: Sequence[np.ndarray], wanted: Sequence[dict[int, int]], nudges: Any) -> Any:
        padded = [*wanted, *[self.start] * (_CAUGHT - len(wanted))]
        turns = {n: np.array([at[n] for at in padded], np.int32) for n in self.loops}
        with on_host():
            return jax.tree.map(np.asarray, self._observed(self.materials, sample, turns, nudges))

    def scenes(self) -> Sequence[Scene]:
        """The inputs on which to follow errors. A small loop has few entries in each, and time for more."""
        every = self.loops.values()
        run = sum(loop.count * _size(var for eqn in loop.block for var in eqn.outvars) for loop in every)
        count = int(np.clip(_WORK // (max(run, _CALL) * sum(len(loop.nexts) for loop in every)), *_SCENES))
        if samples := self.compilation.options.samples:
            return [Scene(sample) for sample in samples[:: -(-len(samples) // count)]]
        points = spread(self.compilation.inputs, count)
        return points + [x for n in self.loops for x in steepest(points, functools.partial(self._lasts, n))]

    def _lasts(self, number: int, values: Sequence[np.ndarray]) -> np.ndarray:
        with on_host():
            lasts = self._finished(self.materials, values)[number]["lasts"]
        return np.concatenate([np.asarray(x, complex).ravel() for x in lasts.values()])

    def gains(self, scenes: Sequence[Scene], fits: bool) -> list[dict[Any, tuple[float, ...]]]:
        """For each last value, its slopes in an error that every turn adds to each carry: for noise, and for fits.

        Noise is tried alike and at random. A fit's error follows the data, so it may have the worst signs throughout.
        """
        noisy = {n: np.zeros((len(loop.nexts),) * 2) for n, loop in self.loops.items()}
        worst = dict(noisy)
        for scene in scenes:
            entries = {}
            for number in self.loops:
                slopes, entries[number] = self._slopes(scene, number)
                noisy[number] = np.maximum(noisy[number], slopes)
            with on_host():
                pulled = self._pulled(self.materials, scene.values, entries) if fits else {}
            worst |= {n: np.fmax(worst[n], np.asarray(found["gains"])) for n, found in pulled.items()}
        return [
            {
                (n, place): tuple(row.tolist())
                for n, loop in (self.loops.items() if scenes else ())
                for place, row in zip(
                    sorted(loop.nexts), np.fmin(np.maximum(noisy[n], x[n]), 1e300), strict=True
                )
            }
            for x in (noisy, worst)
        ]

    def _slopes(self, scene: Scene, number: int) -> tuple[np.ndarray, State]:
        """`[last, carry]` for one loop, and the entry of each last value that moves most."""
        places, patterns = (
            sorted(self.loops[number].nexts),
            np.array([(1, 0, 0), (1, 1, 0), (1, 1, 1)], float),
        )
        runs = [
            self(scene.values, (), self.still | {number: self.still[number] | {place: pattern}})[number]
            for place, pattern in itertools.product(places, patterns)
        ]
        # Beside a jump a long loop settles again, so only the turns before that show what an error can do.
        name = "steepest" if scene.jumps else "slopes"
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
            peaks, turns = (np.array([found[number][name] for found in runs]) for name in ("peaks", "turns"))
            best = enumerate(peaks.argmax(axis=0).tolist())
            chosen += [(i, self.start | {number: int(turns[i, k])}) for k, i in best]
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
                carries, lasts = (
                    {(n, place[0]): x for n in found for place, x in found[n][name].items()}
                    for name in ("carries", "lasts")
                )
                for row, k in enumerate(batch):
                    moments[k] = Moment(
                        chosen[k][1], {name: np.array(x[row]) for name, x in carries.items()}, lasts
                    )
        return tuple(moments[k] for k in range(len(chosen)))

    def _run(self, study: Callable[..., Any], materials: Any, sample: Any, *given: Any) -> dict[int, Any]:
        """What `study` finds in each loop, from that loop's part of everything `given`."""
        found: dict[int, dict[str, Any]] = {}

        def visit(eqn: Any, *operands: Any) -> Any:
            if isinstance(eqn, Loop):
                found[eqn.number] = study(eqn, operands, *(x[eqn.number] for x in given))
                return [found[eqn.number]["lasts"][last.params["place"]] for last in eqn.lasts]
            if eqn.primitive is argument_p:
                return sample[eqn.params["index"]].astype(eqn.params["dtype"])
            return materials[eqn.params["name"]] if eqn.primitive is material_p else _step(eqn, *operands)

        values: dict[Var, Any] = {}
        run(self.eqns, visit, values, ())
        return found


def _step(eqn: JaxprEqn, *operands: Any) -> Any:
    return operands[0] if eqn.primitive in MARKERS else rebind(eqn, *operands)


def _finish(loop: Loop, operands: Sequence[Any]) -> dict[str, Any]:
    turn = functools.partial(loop.turn, _step, operands)
    return {"lasts": loop.repeat(turn, loop.typed(loop.start(operands)))}


def _observe(loop: Loop, operands: Sequence[Any], wanted: Any, nudges: State) -> dict[str, Any]:
    """The carries at the turns `wanted` and after the last; their slopes in the nudges; each array's extremes.

    "steepest" bounds each carry's slope over all turns.
    """

    def block(index: Any, state: State) -> tuple[State, Any]:
        peaks = []

        def visit(eqn: JaxprEqn, *values: Any) -> Any:
            result = _step(eqn, *values)
            for x in jax.tree.leaves(result):
                if jnp.issubdtype(x.dtype, jnp.inexact) and x.size:
                    x = jnp.abs(x) if jnp.iscomplexobj(x) else jnp.asarray(x)
                    peaks.extend([x.max(), -x.min()])
            return result

        return loop.turn(visit, operands, index, state), jnp.array(peaks, float)

    def nudged(index: Any, slopes: State) -> State:
        def signs(x: Any, size: Any, by_entry: Any, by_turn: Any) -> Any:
            entry, turn = jnp.arange(1, x.size + 1, dtype=np.uint32), jnp.asarray(index + 2).astype(np.uint32)
            mixed = entry * by_entry.astype(np.uint32) + turn * np.uint32(0x85EBCA6B) * by_turn.astype(
                np.uint32
            )
            for _ in range(2):
                mixed = (mixed ^ (mixed >> 15)) * np.uint32(0x9E3779B1)
            return jnp.where(mixed >> 31, -size, size).reshape(x.shape).astype(x.dtype)

        return {place: x + signs(x, *nudges[place]) for place, x in slopes.items()}

    def row(index: Any) -> Any:  # the first that wants this turn, or else a spare one
        return jnp.argmax(jnp.append(wanted == index, True))

    def turn(index: Any, seen: dict[str, Any]) -> dict[str, Any]:
        state = seen["lasts"]
        after, slopes, peaks = jax.jvp(
            functools.partial(block, index), (state,), (seen["slopes"],), has_aux=True
        )
        return {
            "lasts": after,
            "slopes": nudged(index, slopes),
            "steepest": {p: jnp.fmax(seen["steepest"][p], jnp.abs(x).max() + 1) for p, x in slopes.items()},
            "carries": {p: seen["carries"][p].at[row(index)].set(x) for p, x in state.items()},
            "peaks": jnp.maximum(peaks, seen["peaks"]),
            "turns": jnp.where(peaks > seen["peaks"], index, seen["turns"]),
        }

    state = loop.typed(loop.start(operands))
    count = jax.eval_shape(block, np.int32(0), state)[1].size
    seen = {
        "lasts": state,
        "steepest": {p: jnp.zeros((), jnp.abs(x).dtype) for p, x in state.items()},
        "slopes": nudged(-1, jax.tree.map(jnp.zeros_like, state)),
        "carries": {p: jnp.zeros((len(wanted) + 1, *x.shape), x.dtype) for p, x in state.items()},
        "peaks": jnp.full(count, -np.inf),
        "turns": jnp.zeros(count, np.int32),
    }
    seen = loop.repeat(turn, seen)
    seen["carries"] = {place: x[jax.vmap(row)(wanted)] for place, x in seen["carries"].items()}
    slopes = {place: jnp.abs(x) for place, x in seen["slopes"].items()}
    return seen | {"slopes": jax.tree.map(jnp.max, slopes), "entries": jax.tree.map(jnp.argmax, slopes)}


def _pull_back(loop: Loop, operands: Sequence[Any], entries: State) -> dict[str, Any]:
    """The last values, and `gains[j, k]`: how far errors of 1 in the k-th carry can move that entry of the j-th.

    The errors take the worst sign in each entry and turn, so this is the sum of the absolute derivatives.
    """
    places, turns = sorted(loop.nexts), jnp.arange(loop.count, dtype=np.int32)
    block = functools.partial(loop.turn, _step, operands)
    lasts, states = lax.scan(lambda x, i: (block(i, x), x), loop.typed(loop.start(operands)), turns)

    def sizes(weights: State) -> Any:
        return jnp.array([jnp.abs(weights[place]).sum() for place in places], float)

    def back(later: tuple[State, Any], turn: tuple[Any, State]) -> Any:
        (weights,) = jax.vjp(functools.partial(block, turn[0]), turn[1])[1](later[0])
        return (weights, later[1] + sizes(weights)), None

    def row(j: Any) -> Any:
        weights = {
            p: ((jnp.arange(x.size) == entries[p]) & (j == places.index(p))).reshape(x.shape).astype(x.dtype)
            for p, x in lasts.items()
        }
        return lax.scan(back, (weights, sizes(weights)), (turns, states), reverse=True)[0][1]

    gains = (
        jax.vmap(row)(np.arange(len(places))) if _size(loop.nexts.values()) * loop.count <= _MOST_KEPT else 0
    )
    return {"lasts": lasts, "gains": gains}


def _size(values: Iterable[Var]) -> int:
    return sum(var.aval.size for var in values)
