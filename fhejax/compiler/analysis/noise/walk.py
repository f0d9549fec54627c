"""Sending errors through a slots program, to first order.

Adding up variances would miss that errors are correlated: a value and its copies carry the same one. So several draws
of each source's noise travel through the program. A subclass says which values they meet in products.
"""

import abc
import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fhejax._jax import JaxprEqn, Var
from fhejax.compiler.analysis.bounds import bounds
from fhejax.compiler.analysis.noise.drawing import Gaussians
from fhejax.compiler.analysis.noise.fits import Fits
from fhejax.compiler.analysis.noise.sources import CERTAIN, TAIL, Sources, Term, paired, pairs
from fhejax.compiler.analysis.simulate import packed_input
from fhejax.compiler.compilation import Compilation
from fhejax.compiler.ir import loops, slots
from fhejax.compiler.ir.concrete import compute
from fhejax.compiler.ir.evaluate import evaluate

# Beside the draws travel errors that the arguments bring along. Each gives them for a flat argument's spec and name.
Brought = Callable[[Any, str], np.ndarray]
_NOTABLE = 16  # times the noise of a rescale or a bootstrap
_LINEAR = 1 / 8  # of a step's clearance: the slope beside its rise covers noise up to that


def brought_noise(spec: Any, _: str) -> np.ndarray:
    """The noise of an argument that is an earlier result, in the real and the imaginary part."""
    return np.asarray(getattr(spec, "noise", None) or 0.0) * (1 + 1j)


@dataclasses.dataclass(frozen=True)
class Unit:
    """An error of 1 in every entry of one argument. What it becomes is a gain, which errors of any size keep to."""

    name: str

    def __call__(self, spec: Any, name: str) -> np.ndarray:
        return np.array((1 + 1j) * (name == self.name))


class Unbounded(Exception):
    """Some value has no range, or comes from hand-written code."""


class Spread(NamedTuple):
    """The mean square of the noise, `[scenes, ...]`, and the size of each brought error, `[brought, ...]`."""

    squares: np.ndarray
    brought: np.ndarray


class Walk(abc.ABC):
    """Errors are `[scenes, draws + brought, *shape]`. A scene is one choice of the values that they meet."""

    scenes = 1
    is_worst = False  # whether `values` are only the largest that slots can have
    by_key = (
        False  # whether to follow all that depends on the key and nothing else, and not the error as a whole
    )
    margin = 1.0  # how far values may pass those of the scenes

    def __init__(
        self, compilation: Compilation, sources: Sources, draws: int, brought: Sequence[Brought]
    ) -> None:
        self.compilation, self.sources, self.draws, self.brought = compilation, sources, draws, brought
        self.bounds, self._owners = bounds(compilation), compilation.signature.owners
        self._rounded = self._refreshed = 0.0  # the most that a rounding has added, and a bootstrap
        self.fits = Fits(sources, self.bounds)
        self._beyond: dict[Var, np.ndarray] = {}  # how far noise may take a fit's start out of its interval
        self._shifts: dict[Var, np.ndarray] = {}  # its worst noise, and the worst of each brought error

    def run(self, seed: int, watch: Callable[[JaxprEqn, list[np.ndarray]], None]) -> None:
        """`watch` sees the errors of each result's ciphertexts."""
        self.gaussians, self._watch = Gaussians(self.sources, seed), watch
        self._entering: dict[
            tuple[int, int], np.ndarray
        ] = {}  # the worst that reaches each carry in one turn
        with np.errstate(all="ignore"):
            try:
                evaluate(self.compilation.jaxpr, self.visit)
            finally:
                del self._watch  # which may hold this walk

    def visit(self, eqn: JaxprEqn, *operands: Any) -> Any:
        """What is known of the error of an equation's result."""
        if eqn.primitive not in slots.DIALECT:
            return [None] * len(eqn.outvars) if eqn.primitive.multiple_results else None
        by_hand = eqn.primitive in (slots.import_p, slots.export_p, slots.unknown_p)
        if by_hand or eqn.outvars[0] not in self.bounds.balls:
            raise Unbounded
        return self.step(eqn, slots.ciphertexts(eqn.primitive, operands))

    def step(self, eqn: JaxprEqn, operands: list[Any]) -> Any:
        """The errors of a slots equation's result."""
        errors, var = self.sources.operands(eqn, operands), eqn.outvars[0]
        if eqn.primitive is slots.output_p:
            return self._watch(eqn, errors)
        if eqn.primitive in loops.MARKERS:
            return self._marker(eqn, errors[0])
        if eqn.primitive is slots.input_p:
            return self.noisy(self._argument(eqn), self.added(eqn))
        if size := self.sources.before(eqn):
            shape = (
                self.sources.shape(eqn.invars[0]) if eqn.primitive is slots.linear_p else errors[0].shape[2:]
            )
            errors[0] = self.noisy(errors[0], [(size, shape)], eqn.invars[0] in self.gaussians.owned)
        if eqn.primitive in (slots.add_plain_p, slots.within_p):
            error = slots.tile(errors[0], var.aval.shape[-1])
        else:
            error = paired(self.through(eqn, errors), pairs(eqn))
        is_own = not self.is_worst and self.gaussians.is_own(eqn, errors, error)  # that walk keeps its paths
        self.gaussians.hand_over(var, is_own)
        return self.noisy(error, self.added(eqn), is_own)

    @property
    def differs_by_key(self) -> bool:
        """After a run: whether one `by_key` would find much less or more."""
        return self._rounded > _NOTABLE * max(
            self._refreshed, self.sources.sizes.rescale / self.sources.sizes.scale
        )

    def errors_of(self, known: Any, var: Var) -> np.ndarray:
        """The errors for what `step` gave."""
        return known

    @abc.abstractmethod
    def through(self, eqn: JaxprEqn, errors: list[np.ndarray]) -> np.ndarray:
        """What the errors of the operands become."""

    @abc.abstractmethod
    def pattern(self, shape: tuple[int, ...]) -> Any:
        """The signs that an error is taken to have, if only its size is known."""

    @abc.abstractmethod
    def reach(self, var: Var) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and the highest value of each slot. They broadcast to `[scenes, *shape]`."""

    def enter_fit(self, start: Var, errors: np.ndarray) -> None:
        """Note how far these errors can take a fit's argument past the ends of its interval, in widths.

        Each scene's values meet only its own errors, since a small value does not have the noise of a large one.
        """
        squares, brought = self.spread(errors, real=True)
        noise = TAIL * np.sqrt(squares)
        self._shifts[start] = np.array([x.max() for x in (noise, *brought)])
        noise = noise + sum(x for x, kind in zip(brought, self.brought, strict=True) if kind is brought_noise)
        noise, least, most, low, high = slots.aligned(noise, *self.reach(start), *self.fits.interval(start))
        beyond = np.stack(
            np.broadcast_arrays(low - np.maximum(least, low) + noise, np.minimum(most, high) + noise - high)
        ).max(axis=1)
        self._beyond[start] = np.where(low < high, np.maximum(beyond, 0) / (high - low), 0)

    def overshoot(self, var: Var) -> list[Term]:
        """What that adds to the fit's result. Out there a polynomial explodes, which no slope shows."""
        if var not in self.fits.results or not (beyond := self._beyond[self.fits.starts[var]]).any():
            return []
        worst = beyond.reshape(2, -1).max(axis=1)
        ends = zip(beyond, worst, self.fits.beyond(var, *worst), strict=True)
        parts = [np.multiply(*slots.aligned(x / most, size)) for x, most, size in ends if most and size.any()]
        return [(np.nan_to_num(x, posinf=math.inf) / TAIL, self.sources.shape(var)) for x in parts]

    def crossings(self, var: Var) -> np.ndarray | None:
        """The errors of a step whose argument they can carry across its threshold; None if they cannot."""
        if var not in self.fits.results or (rise := self.fits.rise(var)) is None:
            return None
        noise, *brought = self._shifts[self.fits.starts[var]] / rise.clearance
        noise = math.hypot(self.margin * noise, TAIL * rise.jitter / rise.clearance)
        shares = [
            size / 2 if isinstance(kind, Unit) else np.fmin(max(noise + size - 1, 0), 1) * (size > 0)
            for size, kind in zip(brought, self.brought, strict=True)
        ]
        if noise <= _LINEAR and not any(shares):
            return None
        error, shape = self.nothing(var.aval.shape), var.aval.shape
        for k, share in enumerate(shares):
            error[:, self.draws + k] = share * slots.tile(rise.height, shape[-1]) * self.pattern(shape)
        if noise <= _LINEAR:
            return error
        own = self.fits.beside_rise(var, noise) * CERTAIN
        return self.noisy(error, [(own, self.unrelated(self.sources.shape(var)))])

    def values(self, var: Var) -> np.ndarray:
        """What noise meets in each slot. It broadcasts to the errors."""
        return self.bounds.balls[var].sizes

    def size(self, var: Var) -> float:
        """The largest absolute value in any slot."""
        if (magnitude := self.bounds.magnitude(var)) is None:
            raise Unbounded
        return magnitude

    def known(self, var: Var) -> np.ndarray | None:
        """The value of a clear operand, unless it depends on an argument or a turn."""
        ball = self.bounds.balls.get(var)
        return None if ball is None or ball.radius.any() else ball.centre

    def added(self, eqn: JaxprEqn) -> list[Term]:
        """The noise that an equation adds."""
        var = eqn.outvars[0]
        terms = [] if self.by_key else self.sources.rounding(eqn, self.values, self.size, self.known)
        if eqn.primitive is slots.bootstrap_p and not self.by_key:
            self._refreshed = max(self._refreshed, self.sources.after(eqn)[0][0])
            common, rest = self.sources.sine(eqn, self.values(eqn.invars[0]), self.is_worst)
            terms += [(common * CERTAIN, (1,) * var.aval.ndim), (rest, var.aval.shape)]
        elif terms:
            self._rounded = max(self._rounded, np.abs(terms[0][0]).max())
        return self.sources.after(eqn) + terms

    def noisy(self, error: np.ndarray, terms: Iterable[Term], is_own: bool = False) -> np.ndarray:
        """`error` with a new draw of each term. If it `is_own`, it may change."""
        draws: Any = ((factor, (self.scenes, self.draws, *shape), *name) for factor, shape, *name in terms)
        return self.gaussians.added(error, draws, is_own, np.s_[:, : self.draws])

    def spread(self, errors: np.ndarray, real: bool = False) -> Spread:
        """Of these errors. If `real`, only the real part of those that were brought counts."""
        noise, brought = errors[:, : self.draws], errors[:, self.draws :]
        squares = np.mean(np.square(noise.real) + np.square(noise.imag), axis=1)
        return Spread(squares, np.abs(brought.real if real else brought).max(axis=0))

    def entries(self, eqn: JaxprEqn, blocks: list[np.ndarray]) -> Spread:
        """The spread of each entry of a result."""
        whole = eqn.replace(params={**eqn.params, "dtype": np.dtype(complex)})
        return self.spread(compute(whole, *blocks), np.dtype(eqn.params["dtype"]).kind != "c")

    def nothing(self, shape: tuple[int, ...]) -> np.ndarray:
        """Errors of zero."""
        return np.zeros((self.scenes, self.draws + len(self.brought), *shape), complex)

    def _argument(self, eqn: JaxprEqn) -> np.ndarray:
        """The slots that hold no entry have errors too."""
        spec, shape = self.compilation.inputs[eqn.params["index"]], eqn.outvars[0].aval.shape
        error = self.nothing(shape)
        for k, brought in enumerate(self.brought):
            if np.ndim(sizes := brought(spec, self._owners[eqn.params["index"]])):
                entries = packed_input(eqn, spec, np.broadcast_to(sizes, spec.shape).ravel())
                sizes = np.where(
                    packed_input(eqn, spec, np.ones(spec.size)), entries, sizes.flat[np.abs(sizes).argmax()]
                )
            error[:, self.draws + k] = sizes * self.pattern(shape)
        return error

    def _marker(self, eqn: JaxprEqn, error: np.ndarray) -> np.ndarray:
        """A block starts with no error. The loop's gains then sum up those of all its turns."""
        shape, loop = eqn.outvars[0].aval.shape, eqn.params["loop"]
        if eqn.primitive is slots.last_p:
            if (gains := eqn.params["gains"]) is None:
                raise Unbounded
            noise, *brought = np.dot(gains, [self._entering[loop, k] for k in range(len(gains))])
            error = self.nothing(shape)
            for k, size in enumerate(brought):
                error[:, self.draws + k] = size * self.pattern(shape)
            return self.noisy(error, [(noise, self.unrelated(shape))])
        spread, name = self.spread(error), (loop, eqn.params["place"][0])
        sizes = np.array([np.sqrt(spread.squares.max()), *(x.max() for x in spread.brought)])
        self._entering[name] = np.maximum(
            self._entering.get(name, 0), np.where(np.isnan(sizes), math.inf, sizes)
        )
        return (
            slots.tile(error, shape[-1])[..., : shape[-1]]
            if eqn.primitive is slots.next_p
            else self.nothing(shape)
        )

    def unrelated(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape in which to draw noise whose correlations are not known."""
        return shape
