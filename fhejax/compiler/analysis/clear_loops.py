"""Intervals through a clear `scan` that stays in the program, turn by turn."""

import hashlib
import weakref
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from fhejax._jax import JaxprEqn, is_random_key, open_jaxpr, scan_counts
from fhejax.compiler.ir import hints
from fhejax.compiler.ir.evaluate import CALLS, callee, evaluate
from fhejax.compiler.ops.ranges import Ball, Balls, as_computed, through_array

# By a scan's body, which every pass hands on as it is.
_found: weakref.WeakKeyDictionary[Any, dict[Any, Balls]] = weakref.WeakKeyDictionary()


def through_scan(eqn: JaxprEqn, *operands: Ball | None) -> Balls:
    """The balls of its results; None where nothing is known.

    One ball stands for one value, whose product with itself is a square. So what is remembered depends on which
    operands are the same ball, and each call gets balls of its own.
    """
    ids = list(map(id, operands))
    name = (
        *(eqn.params["length"], eqn.params["reverse"], scan_counts(eqn)),
        *zip(map(ids.index, ids), map(_digest, operands), strict=True),
    )
    known = _found.setdefault(eqn.params["jaxpr"], {})
    if name not in known:
        known[name] = _turns(eqn, operands)
    return [ball and Ball(*ball) for ball in known[name]]


def _digest(ball: Ball | None) -> tuple[tuple[int, ...], bytes] | None:
    if ball is None:
        return None
    parts = np.asarray(np.broadcast_arrays(*ball), complex)
    return parts.shape, hashlib.sha256(parts.tobytes()).digest()


def _turns(eqn: JaxprEqn, operands: Sequence[Ball | None]) -> Balls:
    (fixed, carried), length = scan_counts(eqn), eqn.params["length"]
    operands = [_spread(x, var.aval.shape) for x, var in zip(operands, eqn.invars, strict=True)]
    state, rows = operands[fixed : fixed + carried], {}
    for i in range(length)[:: -1 if eqn.params["reverse"] else 1]:
        items = [x and Ball(x.centre[i], x.radius[i]) for x in operands[fixed + carried :]]
        results = _through(eqn.params["jaxpr"], *operands[:fixed], *state, *items)
        state, rows[i] = list(map(_rounded, results, eqn.outvars[:carried])), results[carried:]
    columns = ([rows[i][k] for i in range(length)] for k in range(len(eqn.outvars) - carried))
    return [*state, *(Ball(*map(np.stack, zip(*x, strict=True))) if x and all(x) else None for x in columns)]


def _spread(ball: Ball | None, shape: tuple[int, ...]) -> Ball | None:
    if ball is None or ball.centre.shape == ball.radius.shape == shape:
        return ball
    return Ball(*(np.broadcast_to(part, shape) for part in ball))


def _rounded(ball: Ball | None, var: Any) -> Ball | None:
    """Intervals are in double precision, and the roundings of a float32 carry add up over the turns."""
    if ball is None or not np.isfinite(ball.magnitude):
        return None
    if not jnp.issubdtype(var.aval.dtype, jnp.inexact):
        return ball
    return Ball(ball.centre, ball.radius + float(jnp.finfo(var.aval.dtype).eps) * ball.sizes)


def _through(closed: Any, *operands: Ball | None) -> Balls:
    jaxpr, constants = open_jaxpr(closed)
    given = [None if is_random_key(x) else np.asarray(x) for x in constants]
    results = evaluate(jaxpr, _step, [*given, *operands])
    return [_spread(_ball(x), var.aval.shape) for x, var in zip(results, jaxpr.outvars, strict=True)]


def _ball(x: Any) -> Ball | None:
    return Ball.point(x) if isinstance(x, np.ndarray) else x


def _step(eqn: JaxprEqn, *operands: Any) -> Any:
    name, balls = eqn.primitive.name, list(map(_ball, operands))
    if eqn.primitive in (hints.within_p, hints.fitted_p):
        return balls[0]
    if name in CALLS:
        return _through(callee(eqn), *balls)
    if name == "scan":
        return _turns(eqn, balls)
    if name == "cond":
        cases = zip(*(_through(branch, *balls[1:]) for branch in eqn.params["branches"]), strict=True)
        return list(map(_either, cases))
    results: Balls = through_array(eqn, *balls) if balls and eqn.outvars else [None] * len(eqn.outvars)
    results = as_computed(eqn, results)
    return results if eqn.primitive.multiple_results else results[0]


def _either(cases: Sequence[Any]) -> Ball | None:
    if not all(ball and ball.is_real for ball in cases):
        return None
    lows, highs = zip(*(ball.ends for ball in cases), strict=True)
    return Ball.between(np.min(lows, 0), np.max(highs, 0))
