"""Levels that a program leaves unused: for results that have no range, and for retrained weights.

A value wraps around the modulus, and decryption sees only what is left. It can tell an overflow only if the values
that it accepts are a tiny share of all. A scalar has one coefficient, so that share is its whole chance to pass.
"""

import math

from fhejax.ckks.chain import BASE_MARGIN
from fhejax.ckks.parameters import Parameters
from fhejax.compiler.analysis.depth import Demands
from fhejax.compiler.compilation import Compilation
from fhejax.compiler.ir import hints, slots

_VALUE_BITS, _GAP_BITS = 48, 32  # ample room: for the values, and for a gap above them
_GROWTH = 2.5  # of a logistic regression's scores, under a tenth of the regularisation


def ample_levels(scale_bits: int) -> int:
    """How many levels such a result should have left."""
    return math.ceil((_VALUE_BITS + _GAP_BITS - BASE_MARGIN) / scale_bits)


def checked_limit(params: Parameters, level: int) -> float | None:
    """The largest result at this level that leaves a full gap above it. None if the level has no room for one."""
    bits = math.log2(params.basis(level).modulus) - math.log2(params.scales[level]) - _GAP_BITS
    return min(2.0 ** min(bits, 1000), params.capacity(level)) if round(bits) >= _VALUE_BITS else None


def retraining_levels(compilation: Compilation, demands: Demands, params: Parameters) -> int:
    """The further levels that the program would take if its weights grew a few times.

    A fit's degree follows the width of its interval, so each level doubles that width.
    """
    traced = compilation.stages.get("inline")
    if traced is None or not any(x.size > 1 and x.dtype.kind in "fV" for x in traced.materials.values()):
        return 0
    if any(
        eqn.primitive is slots.within_p and eqn.params["kind"] in hints.STARTS
        for eqn in compilation.jaxpr.eqns
    ):
        return 2
    top = demands.lowest_top(params) or demands.depth
    grown = (_GROWTH * size > params.capacity(top - down) for down, (size, _) in demands.largest.items())
    return int(demands.bounded and any(grown))
