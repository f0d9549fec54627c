"""Keeping bootstraps off values in which a few slots tower over the others, as in a language model's residual stream.

A bootstrap errs in every slot by a share of its bound. Ranges do not show such slots, since samples give a value only
one limit. A bootstrap just past the normalisation that follows is often no dearer, and a hundred times as precise.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from fhejax._jax import JaxprEqn, Var
from fhejax.compiler.analysis.placement import Vertex
from fhejax.compiler.analysis.simulate import has_clear_meaning, run_clear
from fhejax.compiler.compilation import Compilation
from fhejax.compiler.ir import loops

_SUSPECT = 2.0**8  # a smaller bound is not worth a run of the program
# Of a value's limit over its usual slot: what is mended, and what doubles the price. A bootstrap keeps about 2^20.
_HARMFUL, _DOUBLING = 2.0**11, 2.0**10
_MOST = 4  # times the price, that is added
_STRIDE = 7  # between the slots that are looked at; odd, so that it meets every channel


def repriced(
    compilation: Compilation,
    nodes: Sequence[Vertex],
    limits: Mapping[Var, float | None],
    chosen: Collection[int],
) -> list[Vertex] | None:
    """The nodes, each dearer by the variance of its noise in a usual slot. None if the `chosen` ones do no harm.

    `limits` has each node's value, in their order. A loop is left alone, since no one turn is usual.
    """
    sizes = [limit or 0.0 for limit in limits.values()]
    can_run = compilation.options.samples and has_clear_meaning(compilation)
    if not can_run or loops.has_loops(compilation.jaxpr.eqns) or all(sizes[i] < _SUSPECT for i in chosen):
        return None
    usual = _usual_sizes(compilation)
    crests = [size / usual.get(var, math.inf) for var, size in zip(limits, sizes, strict=True)]
    if all(crests[i] < _HARMFUL for i in chosen):
        return None
    return [
        dataclasses.replace(node, price=node.price * (1 + min(crest / _DOUBLING, _MOST**0.5) ** 2))
        for node, crest in zip(nodes, crests, strict=True)
    ]


def _usual_sizes(compilation: Compilation) -> dict[Var, float]:
    """On one sample, the mean size of each value's slots, without the empty ones."""
    found = {}

    def watch(eqn: JaxprEqn, value: np.ndarray) -> None:
        sizes = np.abs(np.ravel(value)[:: _STRIDE if np.size(value) > _STRIDE**3 else 1])
        if (used := sizes[sizes > 1e-9 * sizes.max(initial=0)]).size:
            found[eqn.outvars[0]] = float(used.mean())

    run_clear(compilation, compilation.options.samples[0], watch)
    return found
