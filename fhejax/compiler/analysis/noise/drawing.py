"""Drawing noise and adding it to slots. Moving their bytes takes most of the time, so that is done in place."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import scipy

from fhejax._jax import JaxprEqn, Var
from fhejax.compiler.analysis.noise.sources import Shape, Sources, Term
from fhejax.compiler.ir import slots

_NEGLIGIBLE = 2.0**-20  # of one over the scale, as at a scale that is squared
# So many numbers are a random stretch of one pool, since drawing would take most of the time.
_POOLED, _POOL = 1 << 12, 1 << 19


class Gaussians:
    """Complex noise for one run of a program. It hides nothing, so it needs no secure source.

    `owned` has the values that their one reader may change, since no other value shares their memory.
    """

    def __init__(self, sources: Sources, seed: Any) -> None:
        self.random, self.owned, self._sources = np.random.default_rng(seed), set[Var](), sources

    def added(
        self, x: np.ndarray, terms: Iterable[Term], is_own: bool = False, rows: Any = ...
    ) -> np.ndarray:
        """x with a draw of each term in these `rows`: a new one, or for a name always the same.

        If x `is_own`, it may change.
        """
        for factor, shape, *name in terms:
            if np.ndim(factor) or not factor < _NEGLIGIBLE / self._sources.sizes.scale:
                own = shape if rows is ... else (shape[0], 1, *shape[2:])
                x, is_own = _widened(x, (own, np.shape(factor) or (1,)), is_own), True
                random = np.random.default_rng([self._seed_of_names, *name]) if name else self.random
                _add(x[rows], factor, shape, random)
        return x

    def is_own(self, eqn: JaxprEqn, operands: Sequence[Any], result: np.ndarray) -> bool:
        """Whether an equation's result is new, or a view of operands that are `owned`."""
        others = (x for x, var in zip(operands, eqn.invars, strict=False) if var not in self.owned)
        return not any(np.may_share_memory(result, x) for x in others)

    def hand_over(self, var: Var, is_own: bool) -> None:
        """Note whether a value may be changed, if it has one reader."""
        (self.owned.add if is_own and var in self._sources.sole_readers else self.owned.discard)(var)

    @functools.cached_property
    def _seed_of_names(self) -> int:
        return int(self.random.integers(1 << 62))


def _add(total: np.ndarray, factor: Any, shape: Shape, random: np.random.Generator) -> None:
    if np.ndim(factor) or shape != total.shape or total.size < _POOLED or not total.flags.c_contiguous:
        noise = np.multiply(*slots.aligned(_unit(shape, random), np.atleast_1d(factor)))
        total += slots.aligned(total, noise)[1]
        return
    for part, stretch, turn in _stretches(total.reshape(-1), random):
        scipy.linalg.blas.zaxpy(stretch, part, a=factor * turn)


def _unit(shape: Shape, random: np.random.Generator) -> np.ndarray:
    """Noise whose root mean square is 1."""
    if (count := math.prod(shape)) < _POOLED:
        return random.standard_normal(2 * count).view(complex).reshape(shape) * math.sqrt(0.5)
    noise = np.empty(count, complex)
    for part, stretch, turn in _stretches(noise, random):
        np.multiply(stretch, turn, out=part)
    return noise.reshape(shape)


def _stretches(
    flat: np.ndarray, random: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray, complex]]:
    """Each part of an array with a stretch of the pool, and a phase to turn that by, or they would add up."""
    for at in range(0, len(flat), _POOL // 2):
        part, start = flat[at : at + _POOL // 2], random.integers(_POOL // 2)
        yield part, _pool()[start : start + len(part)], np.exp(2j * np.pi * random.random())


def _widened(x: np.ndarray, shapes: Sequence[Shape], is_own: bool) -> np.ndarray:
    """x as complex slots that hold arrays of these shapes too. That is a copy, unless x `is_own` and will do."""
    shapes = x.shape, *shapes
    whole = *np.broadcast_shapes(*(shape[:-1] for shape in shapes)), max(shape[-1] for shape in shapes)
    if is_own and x.shape == whole and x.dtype == complex and x.flags.c_contiguous and x.flags.writeable:
        return x
    return np.array(np.broadcast_to(slots.tile(x, whole[-1]), whole), complex, order="C")


@functools.cache
def _pool() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(2 * _POOL).view(complex) * math.sqrt(0.5)
