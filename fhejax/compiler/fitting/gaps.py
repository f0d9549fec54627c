"""Finding the comparison whose gap has spoiled a result.

A program whose steps have gaps keeps its exact form, from before the fits. A result that differs from that by more
than the bound is traced to an entry inside a gap, by changing the outcome of such entries in the exact program.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fhejax._jax import JaxprEqn, Var
from fhejax.compiler.analysis.simulate import has_clear_meaning
from fhejax.compiler.compilation import Compilation
from fhejax.compiler.fitting.correspondence import run_in_double
from fhejax.compiler.fitting.methods import compact
from fhejax.compiler.fitting.steps import Site
from fhejax.compiler.ir.concrete import compute, in_double, on_host, widened
from fhejax.compiler.ir.evaluate import as_list, read, variables
from fhejax.compiler.ir.op import op_of
from fhejax.compiler.ir.source import called_function, refused_at, warn, where
from fhejax.errors import RangeError

Position = tuple[str, int]

_MOST_SAMPLES = 64  # that calibration runs again, one by one
_SINGLES = 8  # entries that are tried alone, where all together cancel
_RELATIVE = 2.0**-22  # a difference that float32 alone can make
_CURE = (
    "Declare the argument with dtype=int or resolution=, which makes comparisons exact; or narrow the gap, with "
    "samples like this one in calibrate= or with fhe.approximate(f, gap=)"
)


class Gap(NamedTuple):
    """The equation at this `position` among those of its primitive promises nothing within `size` of a jump.

    `size` broadcasts to its result. `name` and `line` are kept because a file holds no tracebacks.
    """

    position: Position
    name: str
    line: str
    size: np.ndarray
    ties: bool  # whether it is right on the jump itself


class _Entry(NamedTuple):
    """One entry inside a gap, the `turn`-th time that its equation runs."""

    position: Position
    turn: int
    flat: int
    distance: float
    size: float


@dataclasses.dataclass(frozen=True, eq=False)
class Gaps:
    """The program before its fits, and its gaps."""

    exact: Compilation
    gaps: tuple[Gap, ...]

    @classmethod
    def of(cls, exact: Compilation, sites: Iterable[Site]) -> "Gaps | None":
        """From the steps that were fitted; None if all are exact."""
        jumping, found = _jumping(exact), dict[Position, Gap]()
        positions = {eqn.outvars[0]: i for i, eqn in jumping.items()}
        for site in sites:
            for var, is_own in site.serves.items():
                if site.gap is None or (i := positions.get(var)) is None:
                    continue
                by_entry, source = is_own and site.gap.size == var.aval.size, jumping[i].source_info
                size = compact(site.gap.reshape(var.aval.shape)) if by_entry else np.array(site.gap.max())
                name = "comparison" if is_own else f"`{called_function(source) or jumping[i].primitive.name}`"
                new = Gap(i, name, refused_at(source).partition(",")[0], size, site.ties)
                old = found.get(i, new)
                found[i] = new._replace(size=np.array(np.maximum(old.size, size)), ties=old.ties and new.ties)
        options = dataclasses.replace(exact.options, samples=())
        bare = exact.replace(workspace={}, reports=(), stages={}, options=options)
        return cls(bare, tuple(found.values())) if found and has_clear_meaning(exact) else None

    @property
    def is_consistent(self) -> bool:
        """Whether each gap fits an equation, as one from a file may not."""
        shapes = {i: eqn.outvars[0].aval.shape for i, eqn in _jumping(self.exact).items()}
        return all(
            gap.position in shapes
            and np.broadcast_shapes(gap.size.shape, shapes[gap.position]) == shapes[gap.position]
            for gap in self.gaps
        )

    def harm(
        self, arguments: Sequence[np.ndarray], results: Sequence[Any], bound: float | None
    ) -> str | None:
        """A sentence on the gap that has moved one of these results beyond the bound, if there is one."""
        entries: list[_Entry] = []
        wanted, got = self._run(arguments, found=entries), _flat(results)
        bound = 2.0**-8 * np.max(np.abs(wanted), initial=0) if bound is None else bound
        wrong = np.abs(got - wanted) > bound + _RELATIVE * np.abs(wanted)
        if entries and wrong.any():  # JAX itself takes two numbers for equal if they round to the same float
            wrong &= np.abs(got - self._run(arguments, rounded=True)) > bound + _RELATIVE * np.abs(wanted)
        if not entries or not wrong.any():
            return None

        def moves(flipped: Sequence[_Entry]) -> bool:
            return bool(np.any(self._run(arguments, flipped=flipped)[wrong] != wanted[wrong]))

        entries.sort(key=lambda entry: (entry.distance == 0, entry.distance / entry.size))
        if (entry := _culprit(entries, moves)) is None:
            return None
        gap, eqn = (
            next(g for g in self.gaps if g.position == entry.position),
            _jumping(self.exact)[entry.position],
        )
        index = tuple(map(int, np.unravel_index(entry.flat, eqn.outvars[0].aval.shape)))
        place = f" at entry {index[0] if len(index) == 1 else index}" * bool(index)
        return (
            f"the {gap.name} at {where(eqn.source_info, gap.line)} falls inside its gap{place}"
            f"{f' in turn {entry.turn} of its loop' * bool(entry.turn)}: it has to see a difference of "
            f"{entry.distance:.2g}, and promises nothing below {entry.size:.2g}. That moves a result by "
            f"{np.abs(got - wanted)[wrong].max():.2g}, beyond the bound of {bound:.2g}"
        )

    def _run(
        self,
        arguments: Sequence[np.ndarray],
        *,
        found: list[_Entry] | None = None,
        flipped: Sequence[_Entry] = (),
        rounded: bool = False,
    ) -> np.ndarray:
        """The exact results. The entries inside a gap are added to `found`, and those `flipped` come out otherwise."""
        jumping = _jumping(self.exact)
        gaps = {var: gap for gap in self.gaps for var in jumping[gap.position].outvars}
        operands: dict[Var, Any] = dict.fromkeys(
            var for gap in self.gaps for var in variables(jumping[gap.position].invars)
        )
        turns, changes = collections.Counter[Var](), collections.defaultdict(list)
        for entry in flipped:
            changes[entry.position, entry.turn].append(entry.flat)

        def outcome(gap: Gap, var: Var, value: Any) -> Any:
            eqn, turn = jumping[gap.position], turns[var]
            turns[var] += 1
            xs = [np.asarray(read(operands, atom), widened(atom.aval.dtype)) for atom in eqn.invars]
            if found is not None and var is eqn.outvars[0]:
                found.extend(_inside(gap, eqn, turn, xs))
            if rounded:
                xs = [
                    x.astype(atom.aval.dtype).astype(x.dtype) for x, atom in zip(xs, eqn.invars, strict=True)
                ]
                value = as_list(eqn, compute(in_double(eqn), *xs))[eqn.outvars.index(var)]
            if indices := changes.get((gap.position, turn)):
                value = np.array(value)
                old = value.flat[indices]
                value.flat[indices] = ~old if value.dtype == bool else np.where(old > 0, old - 1, old + 1)
            return value

        def watch(var: Var, value: Any) -> Any:
            value = outcome(gaps[var], var, value) if var in gaps else value
            if var in operands:
                operands[var] = value
            return value

        with np.errstate(all="ignore"), on_host():
            return _flat(run_in_double(self.exact.jaxpr, self.exact.materials, arguments, watch))


def _jumping(exact: Compilation) -> dict[Position, JaxprEqn]:
    counts: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
    jumping = (eqn for eqn in exact.jaxpr.eqns if op_of(eqn).jumps)
    return {(eqn.primitive.name, next(counts[eqn.primitive.name])): eqn for eqn in jumping}


def _flat(results: Sequence[Any]) -> np.ndarray:
    return np.concatenate([np.zeros(0), *(np.ravel(np.asarray(x)) for x in results)])


def _inside(gap: Gap, eqn: JaxprEqn, turn: int, operands: Sequence[np.ndarray]) -> Iterable[_Entry]:
    jumps, shape = op_of(eqn).jumps, eqn.outvars[0].aval.shape
    assert jumps is not None
    distances = np.abs(jumps(eqn, *(x.real.astype(float) for x in operands)))
    nearest = np.where((distances == 0) & gap.ties, np.inf, distances).min(axis=0, initial=np.inf)
    nearest, sizes = (np.broadcast_to(x, shape).ravel() for x in (nearest, gap.size))
    return (_Entry(gap.position, turn, int(i), nearest[i], sizes[i]) for i in np.flatnonzero(nearest < sizes))


def _culprit(entries: list[_Entry], moves: Callable[[Sequence[_Entry]], bool]) -> _Entry | None:
    """By bisection: one whose outcome `moves` a wrong result, alone or with others. Earlier ones come first."""
    if not moves(entries):
        return next((entry for entry in entries[:_SINGLES] if moves([entry])), None)
    low, high = 0, len(entries)  # the first `high` move it, and the first `low` do not
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if moves(entries[:middle]) else (middle, high)
    return entries[low]


def require_harmless(
    compilation: Compilation,
    arguments: Sequence[np.ndarray],
    results: Sequence[Any],
    item: tuple[int, ...] = (),
) -> None:
    """Refuse simulated results that a gap has moved beyond the program's bound. `item` is their place in a batch."""
    gaps = compilation.workspace.get("gaps")
    if gaps and (harm := gaps.harm(arguments, results, compilation.workspace.get("error"))):
        place = f"in item {item[0] if len(item) == 1 else item} of the batch, " if item else ""
        raise RangeError(f"{place}{harm}.\n  {_CURE}.")


def calibrated(compilation: Compilation, fit: Callable[[Compilation], Compilation]) -> Compilation:
    """`fit(compilation)`, with gaps as narrow as the samples need if the usual ones would spoil a sample's result."""
    result = fit(compilation)
    if _spoiled_sample(result):
        result = fit(compilation.replace(workspace=compilation.workspace | {"narrow_gaps": True}))
        if harm := _spoiled_sample(result):
            warn(
                f"no gap is narrow enough for the samples in calibrate=. {harm}.\n  A gap is at least 2^-20 of the "
                "largest difference, and wider after other fits, which a smaller atol= refines. Arguments with "
                "dtype=int or resolution= compare exactly."
            )
    for message in result.workspace.pop("step_warnings"):
        warn(message)
    return result


def _spoiled_sample(fitted: Compilation) -> str | None:
    unsure, gaps = fitted.workspace.pop("unsure_samples"), fitted.workspace.get("gaps")
    if gaps is None:
        return None
    for k in sorted(unsure)[:_MOST_SAMPLES]:
        sample = fitted.options.samples[k]
        with np.errstate(all="ignore"):
            results = run_in_double(fitted.jaxpr, fitted.materials, sample, lambda _, value: value)
        if harm := gaps.harm(sample, results, fitted.workspace["fit_error"]):
            return f"In sample {k}, {harm}"
    return None
