"""Functions of jax.numpy whose own spelling is of no use on encrypted values, and the spellings that are.

A call keeps its function's name through `vmap` and `grad`, and hides its static arguments. So a spelling is only taken
if it gives the call's own result on random numbers.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from fhejax._jax import JaxprEqn, eagerly
from fhejax.compiler.ir import hints, refusals
from fhejax.compiler.ir.concrete import compute, on_host
from fhejax.compiler.ir.rewrite import Rewriter
from fhejax.compiler.ir.source import called_function
from fhejax.compiler.ops.inverses import inverse_p
from fhejax.errors import UnsupportedError

Spelling = Callable[..., Any]
_COUNTS = {"floor_divide": 2, "remainder": 2, "searchsorted": 2, "solve": 2, "inv": 1}
_COMPARED = 64  # entries at least, since a few small whole numbers often agree by chance


def respelling(rewriter: Rewriter, eqn: JaxprEqn, operands: Sequence[Any]) -> Spelling | None:
    """What to trace in place of this call of a function of JAX's, if anything."""
    name, types = eqn.params.get("name"), [atom.aval for atom in eqn.invars]
    if eqn.primitive.name != "jit" or _COUNTS.get(str(name)) != len(types) or len(eqn.outvars) != 1:
        return None
    deciding = operands[:1] if name in ("solve", "inv") else operands
    if not any(map(rewriter.is_encrypted, deciding)) or any(x.dtype.kind == "c" or not x.size for x in types):
        return None
    if "histogram" in (called_function(eqn.source_info) or "") and rewriter.is_encrypted(operands[0]):
        why = "its outer edges would be entries, and so lie inside a gap. Give range=, or the edges"
        raise UnsupportedError(refusals.message("searchsorted", why, eqn.source_info))
    random, result = np.random.default_rng(0), eqn.outvars[0].aval
    trials = [_trial(str(name), types, random) for _ in range(-(-_COMPARED // max(result.size, 1)))]
    wanted = np.array([compute(eqn, *trial)[0] for trial in trials])
    for spelling in _spellings(str(name), rewriter.constant(operands[-1]), wanted.dtype):
        with contextlib.suppress(TypeError, ValueError), eagerly(), on_host():  # the shapes may not suit it
            got = np.array([spelling(*trial) for trial in trials])
            if got.shape == wanted.shape and np.allclose(got, wanted, rtol=1e-3, atol=1e-4):
                return spelling
    return None


def _trial(name: str, types: Sequence[Any], random: np.random.Generator) -> list[np.ndarray]:
    """Small whole numbers, with ties among them."""
    first, last = (random.integers(-9, 10, x.shape) for x in (types[0], types[-1]))
    if name == "searchsorted":
        first = np.sort(np.abs(first), axis=None).reshape(first.shape)
        last = random.choice(first.ravel(), last.shape)
    elif name in ("solve", "inv") and first.ndim > 1:
        first = first + 10 * max(first.shape) * np.eye(*first.shape[-2:])
    else:
        last = 2 * last + 1
    return [np.asarray(x).astype(aval.dtype) for x, aval in zip((first, last), types, strict=False)]


def _spellings(name: str, last: np.ndarray | None, dtype: Any) -> Iterator[Spelling]:
    """`last` is the last operand, if it is known."""

    def typed(function: Spelling) -> Spelling:
        return lambda *xs: function(*xs).astype(dtype)

    candidates: dict[str, list[Spelling]] = {
        "floor_divide": [_floor_divide],
        "remainder": [functools.partial(_remainder, last, dtype.kind in "iu")],
        "searchsorted": [functools.partial(_count_below, compare) for compare in (jnp.less, jnp.less_equal)],
        "inv": [lambda a: inverse_p.bind(a.astype(dtype))],
        "solve": [
            lambda a, b: inverse_p.bind(a.astype(dtype)) @ b.astype(dtype),
            lambda a, b: jnp.matvec(inverse_p.bind(a.astype(dtype)), b.astype(dtype)),
        ],
    }
    return map(typed, candidates[name])


def _floor_divide(x: Any, y: Any) -> Any:
    return jnp.floor(x.astype(float) / y.astype(float))


def _remainder(divisor: np.ndarray | None, is_whole: bool, x: Any, y: Any) -> Any:
    """With its range, if the divisor is known. Intervals would take x and its quotient for strangers."""
    rest = x.astype(float) - y.astype(float) * _floor_divide(x, y)
    if divisor is None:
        return rest
    last = divisor.astype(float) - np.sign(divisor) * is_whole
    slack = 0.4 if is_whole else np.abs(last) / 8
    limits = (
        np.broadcast_to(end, rest.shape if divisor.ndim else ())
        for end in (np.minimum(last, 0) - slack, np.maximum(last, 0) + slack)
    )
    return hints.within_p.bind(rest, *map(np.array, limits), kind=hints.ASSUMED, steep=0.0)


def _count_below(compare: Spelling, edges: Any, x: Any) -> Any:
    dtype = jnp.promote_types(edges.dtype, x.dtype)
    return compare(edges.astype(dtype).reshape((-1,) + (1,) * x.ndim), x.astype(dtype)[None]).sum(0)
