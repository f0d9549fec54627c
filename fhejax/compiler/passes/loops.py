"""Running each repeated block in the clear, to learn what one visit of its equations cannot tell."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fhejax._jax import JaxprEqn, Var
from fhejax.compiler.analysis.simulate import Moment, require_clear_meaning
from fhejax.compiler.compilation import Compilation
from fhejax.compiler.ir.concrete import on_host
from fhejax.compiler.ir.evaluate import rebind, run
from fhejax.compiler.ir.loops import MARKERS, Loop, State, has_loops, last_p, nest
from fhejax.compiler.ir.primitives import argument_p, material_p
from fhejax.compiler.ir.rewrite import Rewriter, rewrite

_SPREAD = 16  # moments that are spread evenly over the turns
_SCENES = 4  # samples on which errors are followed


def loops(compilation: Compilation) -> Compilation:
    """Find how each loop magnifies errors, and replace the samples by moments: a sample at one turn of each loop.

    The moments include those at which each of a block's arrays is lowest and highest over all samples and turns. Later
    passes calibrate on them, and so never run the loop.
    """
    if not has_loops(compilation.jaxpr.eqns) or "moments" in compilation.workspace:
        return compilation
    require_clear_meaning(compilation)
    clear, samples = _ClearRun(compilation), compilation.options.samples
    gains = clear.gains(samples[:: -(-len(samples) // _SCENES)] if samples else _scenes(compilation))
    chosen = clear.telling(samples)
    moments = tuple(clear.moment(samples[i], turns) for i, turns in chosen)
    options = dataclasses.replace(compilation.options, samples=tuple(samples[i] for i, _ in chosen))

    def rule(rewriter: Rewriter, eqn: JaxprEqn, *operands: Any) -> Any:
        found = gains.get((eqn.params["loop"], eqn.params["place"]))
        if found:
            rewriter.note(
                f"loop {eqn.params['loop']} magnifies a block's errors up to {max(found):.3g} times"
            )
        return rewriter.keep(eqn, *operands, gains=found)

    workspace = compilation.workspace | {"moments": moments}
    return rewrite(compilation.replace(options=options, workspace=workspace), {last_p: rule})


def _scenes(compilation: Compilation) -> list[tuple[np.ndarray, ...]]:
    """In place of samples: the ends of the ranges, their middle, and random points."""
    if any(spec.range is None for spec in compilation.inputs):
        return []
    random = np.random.default_rng(0)

    def point(spec: Any, share: float | None) -> np.ndarray:
        low, high = spec.bounds()
        return low + (high - low) * (random.uniform(size=spec.shape) if share is None else share)

    return [tuple(point(spec, share) for spec in compilation.inputs) for share in (0, 0.5, 1, None, None)]


class _ClearRun:
    """The program under `jax.jit`, so that a turn takes microseconds."""

    def __init__(self, compilation: Compilation) -> None:
        self.compilation, self.eqns = compilation, nest(compilation.jaxpr.eqns)
        self.loops = {x.lasts[0].params["loop"]: x for x in self.eqns if isinstance(x, Loop)}
        self.materials = {name: np.asarray(x) for name, x in compilation.materials.items()}
        self.still = {n: {p: np.zeros(3) for p in loop.nexts} for n, loop in self.loops.items()}
        self.start = dict.fromkeys(self.loops, 0)
        self._jitted = jax.jit(self._run)

    def __call__(self, sample: Sequence[np.ndarray], turns: dict[int, int], nudges: Any) -> Any:
        with on_host():
            return jax.tree.map(np.asarray, self._jitted(self.materials, sample, turns, nudges))

    def gains(self, scenes: Sequence[Sequence[np.ndarray]]) -> dict[Any, tuple[float, ...]]:
        """For each last value, its slope in an error that every turn adds to one carry: alike, or at random."""
        gains: dict[Any, Any] = {}
        for number, loop in self.loops.items():
            slopes = np.zeros((len(loop.nexts),) * 2)
            patterns = (1, 0, 0), (1, 1, 0), (1, 1, 1)
            for (k, place), scene, pattern in itertools.product(enumerate(loop.nexts), scenes, patterns):
                nudges = self.still | {number: self.still[number] | {place: np.array(pattern, float)}}
                found = self(scene, self.start, nudges)[number]["slopes"]
                slopes[:, k] = np.maximum(slopes[:, k], [found[p] for p in loop.nexts])
            for place, row in zip(loop.nexts, np.nan_to_num(slopes, nan=1e300, posinf=1e300), strict=True):
                by_place = dict(zip(loop.nexts, row.tolist(), strict=True))
                gains[number, place] = tuple(x for _, x in sorted(by_place.items())) if scenes else None
        return gains

    def telling(self, samples: Sequence[Sequence[np.ndarray]]) -> list[tuple[int, dict[int, int]]]:
        """The (sample, turn of each loop) to calibrate on."""
        if not samples:
            return []
        shares = np.linspace(0, 1, max(len(samples), _SPREAD))
        chosen = [
            (i % len(samples), {n: round(share * (loop.count - 1)) for n, loop in self.loops.items()})
            for i, share in enumerate(shares)
        ]
        runs = [self(sample, self.start, self.still) for sample in samples]
        for number in self.loops:
            peaks, turns = (np.array([found[number][name] for found in runs]) for name in ("peaks", "turns"))
            best = enumerate(peaks.argmax(axis=0).tolist())
            chosen += [(i, self.start | {number: int(turns[i, k])}) for k, i in best]
        return list({(i, *turns.values()): (i, turns) for i, turns in chosen}.values())

    def moment(self, sample: Sequence[np.ndarray], turns: dict[int, int]) -> Moment:
        """The markers' values."""
        found = self(sample, turns, self.still)
        carries, lasts = (
            {(n, place[0]): x for n in found for place, x in found[n][name].items()}
            for name in ("carries", "lasts")
        )
        return Moment(turns, carries, lasts)

    def _run(self, materials: Any, sample: Any, turns: Any, nudges: Any) -> dict[int, dict[str, Any]]:
        found: dict[int, dict[str, Any]] = {}

        def visit(eqn: Any, *operands: Any) -> Any:
            if isinstance(eqn, Loop):
                number = eqn.lasts[0].params["loop"]
                found[number] = _observe(eqn, operands, turns[number], nudges[number])
                return [found[number]["lasts"][last.params["place"]] for last in eqn.lasts]
            if eqn.primitive is argument_p:
                return sample[eqn.params["index"]].astype(eqn.params["dtype"])
            return materials[eqn.params["name"]] if eqn.primitive is material_p else _step(eqn, *operands)

        values: dict[Var, Any] = {}
        run(self.eqns, visit, values, ())
        return found


def _step(eqn: JaxprEqn, *operands: Any) -> Any:
    return operands[0] if eqn.primitive in MARKERS else rebind(eqn, *operands)


def _observe(loop: Loop, operands: Sequence[Any], wanted: Any, nudges: State) -> dict[str, Any]:
    """The carries at the turn `wanted` and after the last; their slopes in the nudges; each array's extremes."""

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
            angles = jnp.arange(1.0, x.size + 1) ** 2 * (by_entry + by_turn * (index + 1.0) ** 2)
            return (size * jnp.sign(jnp.cos(angles))).reshape(x.shape).astype(x.dtype)

        return {place: x + signs(x, *nudges[place]) for place, x in slopes.items()}

    def turn(index: Any, seen: dict[str, Any]) -> dict[str, Any]:
        state = seen["lasts"]
        after, slopes, peaks = jax.jvp(
            functools.partial(block, index), (state,), (seen["slopes"],), has_aux=True
        )
        return {
            "lasts": after,
            "slopes": nudged(index, slopes),
            "carries": jax.tree.map(functools.partial(jnp.where, index == wanted), state, seen["carries"]),
            "peaks": jnp.maximum(peaks, seen["peaks"]),
            "turns": jnp.where(peaks > seen["peaks"], index, seen["turns"]),
        }

    state = loop.typed(loop.start(operands))
    count = jax.eval_shape(block, np.int32(0), state)[1].size
    seen = {
        "lasts": state,
        "slopes": nudged(-1, jax.tree.map(jnp.zeros_like, state)),
        "carries": state,
        "peaks": jnp.full(count, -np.inf),
        "turns": jnp.zeros(count, np.int32),
    }
    seen = lax.fori_loop(np.int32(0), np.int32(loop.count), turn, seen)
    return seen | {"slopes": {place: jnp.abs(x).max() for place, x in seen["slopes"].items()}}
