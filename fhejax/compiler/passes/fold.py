"""Constant folding."""

from typing import Any

import jax

from fhejax._jax import JaxprEqn, is_random_key
from fhejax.compiler.compilation import Compilation
from fhejax.compiler.ir.concrete import compute
from fhejax.compiler.ir.primitives import PRIMITIVES, roll_p, sparse_map_p
from fhejax.compiler.ir.rewrite import Rewriter, rewrite
from fhejax.ring.primitive import Operation


def fold(compilation: Compilation) -> Compilation:
    """Compute every clear equation whose operands are known, and store its result as a material."""
    return rewrite(compilation, {}, default=fold_equation)


def fold_equation(rewriter: Rewriter, eqn: JaxprEqn, *operands: Any) -> Any:
    """The equation's value, or NotImplemented. Work on residues is left to linking, which does it once."""
    ours = eqn.primitive.name in PRIMITIVES and eqn.primitive not in (roll_p, sparse_map_p)
    if ours or isinstance(eqn.primitive, Operation) or eqn.effects:
        return NotImplemented
    known = [rewriter.known_value(x) for x in operands]
    if any(x is None for x in known):
        return NotImplemented
    try:
        result = compute(eqn, *known)
    except NotImplementedError:  # a primitive that cannot be evaluated
        return NotImplemented
    return jax.tree.map(lambda x: rewriter.key_value(x) if is_random_key(x) else x, result)
