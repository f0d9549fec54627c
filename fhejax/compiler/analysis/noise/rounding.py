"""Where the errors of encoding clear numbers add up.

Equal plaintexts are rounded alike. So in a sum their errors add up as they are, and not as squares.
"""

import collections
import math
import zlib
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fhejax._jax import JaxprEqn, Var
from fhejax.compiler.compilation import Compilation
from fhejax.compiler.ir import slots
from fhejax.compiler.ir.primitives import material_p
from fhejax.compiler.ir.stencils import Stencil

_PRODUCTS = (slots.adjust_p, slots.multiply_plain_p, slots.linear_p, slots.transform_p)


class Plaintext(NamedTuple):
    """Equal ones have one `name`, and each of their slots has so many `uses`. A `number` is real, and in every slot."""

    name: int
    number: float | None
    uses: float


def plaintexts(compilation: Compilation, eqns: Sequence[JaxprEqn]) -> dict[Var, Plaintext]:
    """The clear operand of each product, by its result."""
    materials = (e for e in compilation.jaxpr.eqns if e.primitive is material_p)
    arrays = {e.outvars[0]: compilation.materials.get(e.params["name"]) for e in materials}
    found, uses = {}, collections.defaultdict[Hashable, float](float)
    for eqn in (eqn for eqn in eqns if eqn.primitive in _PRODUCTS):
        result, clear = eqn.outvars[0], eqn.invars[-1]
        number, content, size = 1.0 if eqn.primitive is slots.adjust_p else None, None, 1
        if eqn.primitive is slots.multiply_plain_p:
            number = _number(arrays.get(clear))
        if number is None:
            array, stencil = arrays.get(clear), eqn.params.get("stencil")
            content = clear if array is None else zlib.crc32(np.ascontiguousarray(array).data)
            size = math.prod(distinct_slots(stencil)) if stencil else clear.aval.shape[-1]
        key = *map(eqn.params.get, ("level", "down", "pending", "stencil")), number, content, size
        found[result] = key, number
        uses[key] += result.aval.size / size
    names = {key: k for k, key in enumerate(uses)}
    return {var: Plaintext(names[key], number, uses[key]) for var, (key, number) in found.items()}


def distinct_slots(stencil: Stencil) -> tuple[int, int]:
    """After how many ciphertexts of its result the same plaintexts come again, and after how many slots."""
    return stencil.items[1] * stencil.blocks[1], min(stencil.period, stencil.target.period)


def _number(array: Any) -> float | None:
    if array is None or np.iscomplexobj(array):
        return None
    first = float(np.ravel(array)[0])
    return first if math.isfinite(first) and np.all(array == first) else None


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
