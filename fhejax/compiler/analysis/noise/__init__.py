"""Bounds on the noise in a slots program's results, which is the part of their error that depends on the secret key.

`worst` covers all of the declared ranges, and `sampled` inputs like the samples. Both find the root mean square of each
entry's noise from random draws, and a bound is TAIL times that.
"""

import concurrent.futures
import contextlib
import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fhejax._jax import JaxprEqn, Var
from fhejax.ckks.parameters import Parameters, check_parameters
from fhejax.compiler.analysis.noise.sampled import SampledWalk, telling
from fhejax.compiler.analysis.noise.sources import FLOAT, TAIL, Sources
from fhejax.compiler.analysis.noise.walk import Brought, Spread, Unbounded, Unit, Walk, brought_noise
from fhejax.compiler.analysis.noise.worst import WorstWalk
from fhejax.compiler.carried import carriers
from fhejax.compiler.compilation import Compilation
from fhejax.compiler.ir.evaluate import variables
from fhejax.compiler.ir.state import has_bootstraps
from fhejax.compiler.specs import Public, by_spec

_LARGE = 1 << 16
# By the slots of the largest value: how many draws travel, and with samples how many scenes and draws in each.
_EFFORT = ((1 << 8, 32, 32, 8), (1 << 12, 12, 16, 2), (_LARGE, 5, 4, 2), (math.inf, 3, 3, 1))
_HUGE = 1 << 20  # slots in a value from which the scenes take turns
_CORES = 4  # for each of those scenes that runs beside the others
_SEEN = 12  # the least draws, among the entries whose noise is near the largest, that show the worst

Read = Callable[[JaxprEqn, list[np.ndarray]], Spread]


class Result(NamedTuple):
    """Bounds on each entry of a result: on its noise, and on what each error that the arguments bring leaves in it."""

    noise: np.ndarray
    brought: np.ndarray


class Results(NamedTuple):
    """By `output` equation: all that the results are off by beside the fits' error, and all that depends on the key.

    The second leaves out the rounding of clear numbers, and takes in the fits' ripples. They are one object if
    neither matters.
    """

    whole: dict[Var, Result]
    by_key: dict[Var, Result]


def estimate(compilation: Compilation, params: Parameters) -> float | None:
    """A bound on what the program adds to the fits' error in any entry; None if a range is missing."""
    if (found := _results(_walks(compilation, Sources(compilation, params), ()), False)) is None:
        return None
    clear = all(isinstance(x, Public) for x in compilation.outputs)
    return max((float(x.noise.max(initial=0)) for x in found.whole.values()), default=0.0 if clear else None)


def by_entry(compilation: Compilation, params: Parameters) -> Results | None:
    """The bounds on each entry; None if a range is missing.

    The errors that are brought are 1 in every entry of each of the `carriers` in turn and then, if any argument is an
    earlier result, their noise and their fits' error.
    """
    sources, sampled = Sources(compilation, params), bool(compilation.options.samples)
    brought = [brought_noise, _brought_fit_error] * any(map(has_errors, compilation.inputs))
    is_large = sources.largest > _LARGE or has_bootstraps(compilation)
    # Following a further error would double the work of a large calibrated program.
    names = carriers(compilation.signature.owners, compilation.inputs)
    units: list[Brought] = [] if sampled and sources.largest > _LARGE else [Unit(name) for name in names]
    if (found := _results(_walks(compilation, sources, [*units, *brought]), True)) is None or not sampled:
        return found
    limits = None
    if not is_large:  # the margin need not reach beyond what the ranges allow
        draws = _EFFORT[sources.largest > _EFFORT[0][0]][1]
        limits = _results([lambda: WorstWalk(compilation, sources, draws, [*units, *brought])], True)
    entries = sum(getattr(spec, "size", 0) for spec in compilation.inputs)
    gain = math.sqrt(entries) * sources.sizes.scale / (TAIL * sources.sizes.fresh)
    gains = [] if units else [gain] * len(names)
    whole = _evened(found.whole, limits and limits.whole, gains)
    is_one = found.by_key is found.whole and (limits is None or limits.by_key is limits.whole)
    return Results(whole, whole if is_one else _evened(found.by_key, limits and limits.by_key, gains))


def _evened(
    sampled: dict[Var, Result], limits: dict[Var, Result] | None, gains: list[float]
) -> dict[Var, Result]:
    """An entry may be quiet on the samples by chance. So it gets the worst entry's bound, unless its ranges prove less.

    An argument's own noise is part of the result's, which times `gains` therefore bounds what an error of 1 can do.
    """
    evened = {}
    for var, (noise, brought) in sampled.items():
        brought = np.concatenate([np.multiply.outer(gains, noise), brought])
        axes = tuple(range(-noise.ndim, 0))
        worst = (np.broadcast_to(x.max(axes, keepdims=True, initial=0), x.shape) for x in (noise, brought))
        evened[var] = Result(*(map(np.minimum, worst, limits[var]) if limits else worst))
    return evened


def has_errors(spec: Any) -> bool:
    """Whether an argument is an earlier result."""
    return bool(getattr(spec, "noise", None) or getattr(spec, "fit_error", None))


def _brought_fit_error(spec: Any, _: str) -> np.ndarray:
    return np.asarray(spec.fit_error or 0.0) * (1 + 1j * spec.is_complex)


def worst_slots(
    compilation: Compilation, parties: int | None = None, params: Parameters | None = None
) -> tuple[float | None, ...]:
    """For each flat result, a bound on all that depends on the key in any slot, used or not; None if there is none.

    It holds over the declared ranges, whatever the samples were, and for a key that so many `parties` hold.
    """
    schedule = compilation.schedule or compilation
    if schedule.options.samples:
        schedule = schedule.replace(options=dataclasses.replace(schedule.options, samples=()))
    sources = Sources(schedule, params or check_parameters(schedule.params), parties)
    noisy = [brought_noise] * any(getattr(spec, "noise", None) for spec in schedule.inputs)
    walk, found = _walks(schedule, sources, noisy)[0](), {}
    walk.by_key = True

    def every_slot(eqn: JaxprEqn, blocks: list[np.ndarray]) -> Spread:
        return walk.spread(np.concatenate([x.reshape(*x.shape[:2], -1) for x in blocks], axis=2))

    with contextlib.suppress(Unbounded):
        found = _measured(walk, 0, every_slot)
    return tuple(x and float(np.max(x.noise + x.brought.sum(axis=0))) for x in of_results(schedule, found))


def of_results(compilation: Compilation, facts: dict[Var, Any]) -> list[Any]:
    """The fact of each flat result, or None."""
    firsts = (atoms[0] for _, atoms in by_spec(compilation.outputs, compilation.jaxpr.outvars))
    return [facts.get(atom) if variables([atom]) else None for atom in firsts]


def estimate_steps(compilation: Compilation, params: Parameters) -> dict[Var, float]:
    """The bound for the worst slot of each slots equation's value, as far as the ranges reach."""
    walk, found = _walks(compilation, Sources(compilation, params), (), apart=False)[0](), dict[Var, float]()
    step = walk.step

    def note(var: Var, spread: Spread) -> None:
        found[var] = TAIL * walk.margin * math.sqrt(spread.squares.max(initial=0))

    def noting(eqn: JaxprEqn, operands: list[Any]) -> Any:
        if (known := step(eqn, operands)) is not None:
            note(var := eqn.outvars[0], walk.spread(walk.errors_of(known, var)))
        return known

    walk.step = noting  # type: ignore[method-assign]
    with contextlib.suppress(Unbounded):
        walk.run(0, lambda eqn, blocks: note(eqn.outvars[0], walk.entries(eqn, blocks)))
    return found


def _walks(
    compilation: Compilation, sources: Sources, brought: Sequence[Brought], apart: bool = True
) -> list[Callable[[], Walk]]:
    """One walk or, if the values are so large that the scenes have to go `apart`, one for each."""
    _, alone, scenes, draws = next(row for row in _EFFORT if sources.largest <= row[0])
    if not (samples := telling(compilation, scenes)):
        return [lambda: WorstWalk(compilation, sources, alone, brought)]
    draws = max(draws, alone // len(samples))
    parts = [[x] for x in samples] if apart and sources.largest > _HUGE else [samples]
    return [lambda part=part: SampledWalk(compilation, sources, draws, brought, part) for part in parts]  # type: ignore[misc]


def _results(walks: list[Callable[[], Walk]], by_key: bool) -> Results | None:
    def measure(k: int) -> tuple[list[dict[Var, Result]], bool]:
        walk = walks[k]()
        both = [_measured(walk, k, walk.entries, len(walks))] * 2
        if by_key and walk.differs_by_key:
            walk.by_key = True
            both[1] = _measured(walk, k, walk.entries, len(walks))
        return [
            {var: Result(x.noise + 8 * FLOAT * walk.size(var), x.brought) for var, x in results.items()}
            for results in both
        ], walk.by_key

    # Each walk holds its sample's values, so a small machine takes one at a time.
    workers = min(len(walks), (os.cpu_count() or 1) // _CORES)
    try:
        with concurrent.futures.ThreadPoolExecutor(max(workers, 1)) as pool:
            measured = list((pool.map if workers > 1 else map)(measure, range(len(walks))))
    except Unbounded:
        return None
    found = Results({}, {})
    for both, _ in measured:
        for worst, results in zip(found, both, strict=True):
            for var, x in results.items():
                worst[var] = Result(*map(np.maximum, worst.get(var, x), x))
    return found if any(differ for _, differ in measured) else Results(found.whole, found.whole)


def _measured(walk: Walk, seed: int, read: Read, walks: int = 1) -> dict[Var, Result]:
    """Few draws may show too little. So the walk is repeated while the largest noise is that of a few entries.

    The scenes of so many `walks` count together, as they would in one.
    """
    sums: dict[Var, Spread] = {}

    def watch(eqn: JaxprEqn, blocks: list[np.ndarray]) -> None:
        new, var = read(eqn, blocks), eqn.outvars[0]
        old = sums.get(var, Spread(np.zeros(()), np.zeros(())))
        sums[var] = Spread(old.squares + new.squares, np.maximum(old.brought, new.brought))

    runs = 0
    while (
        not runs
        or runs * walks * walk.draws * min((_near_largest(x.squares) for x in sums.values()), default=_SEEN)
        < _SEEN
    ):
        walk.run(_SEEN * seed + runs, watch)
        runs += 1
    results = {}
    for var, (squares, brought) in sums.items():
        noise = TAIL * walk.margin * np.sqrt(squares.max(axis=0) / runs)
        # An entry's own draws may fall short by more than the largest of all do.
        noise = np.minimum(noise * (1 + 9 / (runs * walk.draws * min(walk.scenes, 3))), noise.max(initial=0))
        parts = noise, walk.margin * brought
        results[var] = Result(*(np.where(np.isnan(x), math.inf, x) for x in parts))
    return results


def _near_largest(squares: np.ndarray) -> int:
    """How many different ones are within a factor of 4 of the largest. Each scene has draws of its own."""
    if not 0 < (largest := squares.max(initial=0)) < math.inf:
        return _SEEN
    return len(np.unique((squares[squares >= largest / 4] / largest).astype(np.float32))) * len(squares)
