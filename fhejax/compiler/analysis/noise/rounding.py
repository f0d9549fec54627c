"""Where the errors of encoding clear numbers add up.

Equal plaintexts are rounded alike. So in a sum their errors add up as they are, and not as squares.
"""

import collections
import math
import zlib
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from fhejax._jax import JaxprEqn, Var
from fhejax.compiler.compilation import Compilation
from fhejax.compiler.ir import slots
from fhejax.compiler.ir.primitives import material_p
from fhejax.compiler.ir.stencils import Stencil

_SUMMING = {*slots.ADDITIVE, slots.rotate_p, slots.fold_p, slots.take_p, slots.rescale_p, slots.relinearize_p}


class Factor(NamedTuple):
    """Equal ones have one `name`, and meet so many `slots` in all. A `number` is real, and in every slot."""

    name: int
    number: float | None
    period: int
    slots: int


class Plaintexts:
    """Which of a program's are equal, by the results of the equations that use them.

    `factors` has those that multiply slot by slot. For each clear operand of a sum of products, `repeats` tells how
    many terms have it in the sum which that joins.
    """

    def __init__(self, compilation: Compilation, eqns: Sequence[JaxprEqn]) -> None:
        materials = (e for e in compilation.jaxpr.eqns if e.primitive is material_p)
        self._arrays = {e.outvars[0]: compilation.materials.get(e.params["name"]) for e in materials}
        self.factors, self.repeats = self._factors(eqns), self._repeats(eqns)

    def _content(self, var: Var) -> Hashable:
        array = self._arrays.get(var)
        return var if array is None else zlib.crc32(np.ascontiguousarray(array).data)

    def _number(self, var: Var) -> float | None:
        if (array := self._arrays.get(var)) is None or np.iscomplexobj(array):
            return None
        first = float(np.ravel(array)[0])
        return first if math.isfinite(first) and np.all(array == first) else None

    def _factors(self, eqns: Sequence[JaxprEqn]) -> dict[Var, Factor]:
        found, met = {}, collections.Counter[Hashable]()
        for eqn in (eqn for eqn in eqns if eqn.primitive in (slots.adjust_p, slots.multiply_plain_p)):
            number = 1.0 if eqn.primitive is slots.adjust_p else self._number(eqn.invars[1])
            content, period = (
                (self._content(eqn.invars[1]), eqn.invars[1].aval.shape[-1]) if number is None else (None, 1)
            )
            key = *map(eqn.params.get, ("level", "down", "pending")), number, content, period
            found[eqn.outvars[0]] = key, number, period
            met[key] += eqn.outvars[0].aval.size
        names = {key: k for k, key in enumerate(met)}
        return {
            var: Factor(names[key], number, period, met[key]) for var, (key, number, period) in found.items()
        }

    def _repeats(self, eqns: Sequence[JaxprEqn]) -> dict[Var, list[int]]:
        sums: dict[Var, Var] = {}

        def operands(eqn: JaxprEqn) -> list[Hashable]:
            if eqn.primitive is slots.weighted_sum_p:
                return [abs(weight) for weight in eqn.params["weights"]]
            return (
                [self._content(eqn.invars[1])] if eqn.primitive in (slots.linear_p, slots.transform_p) else []
            )

        for eqn in reversed(eqns):
            end = sums.setdefault(eqn.outvars[0], eqn.outvars[0])
            if eqn.primitive in _SUMMING:
                sums.update(dict.fromkeys(slots.ciphertexts(eqn.primitive, eqn.invars), end))
        keys = {
            eqn.outvars[0]: [(sums[eqn.outvars[0]], eqn.params.get("level"), x) for x in operands(eqn)]
            for eqn in eqns
        }
        counts = collections.Counter(key for own in keys.values() for key in own)
        return {var: [counts[key] for key in own] for var, own in keys.items() if own}


def equal_diagonals(offsets: Sequence[int], diagonals: np.ndarray | None) -> list[list[int]]:
    """The offsets of each set of several equal diagonals. Those that are not known may all be equal."""
    labels = np.ones(len(offsets)) if diagonals is None else _fingerprints(diagonals, 0)
    sets = collections.defaultdict(list)
    for label, offset in zip(labels.tolist(), offsets, strict=True):
        sets[label].append(offset)
    return [own for label, own in sets.items() if label and len(own) > 1]


def equal_taps(stencil: Stencil, weights: np.ndarray | None) -> int:
    """The most diagonals of a stencil that may be equal, because their taps have the same weights."""

    def along(axis: int, taps: int) -> int:
        if weights is None or weights.shape[axis] == 1:
            return taps
        labels = _fingerprints(weights, axis)
        return int(np.unique(labels[labels != 0], return_counts=True)[1].max(initial=1))

    windows = zip(stencil.windows, stencil.source.shape, strict=True)
    taps = [size if window.axis < 0 else window.taps for window, size in windows]
    return math.prod(along(k - len(taps), count) for k, count in enumerate(taps) if count > 1)


def _fingerprints(x: np.ndarray, axis: int) -> np.ndarray:
    """A number for each slice, which is the same for equal ones and 0 for one of zeros."""
    rows = np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1)
    return np.abs(np.einsum("ij,j->i", rows, np.random.default_rng(0).uniform(1, 2, rows.shape[1])))
