"""Noticing a step or a kink that cannot see the entries that a mask keeps.

A mask that is only known at run time gives every entry the range of its filling. So the range that an array has while
no entry is masked is followed too. A step is blind if all of that lies at its jump, and is no wider than it resolves.
"""

import math
from collections.abc import Sequence

import numpy as np

from fhejax._jax import JaxprEqn
from fhejax.compiler.fitting import grids
from fhejax.compiler.fitting.aims import GAP_SHARE
from fhejax.compiler.fitting.chains import STEPS, Chain, X
from fhejax.compiler.fitting.intervals import Interval
from fhejax.compiler.fitting.minimax import survey
from fhejax.compiler.fitting.refusals import REFILL, refusal
from fhejax.compiler.fitting.tracked import EXACT, Tracked, Unmasked
from fhejax.compiler.ir.op import data_operands, op_of
from fhejax.compiler.ops.ranges import Ball, anywhere, through_array

_SUMS, _UPDATES = ("add", "add_any", "sub"), ("scatter-add", "scatter-sub")


def through(eqn: JaxprEqn, operands: Sequence[Tracked], results: Sequence[Tracked]) -> list[Unmasked | None]:
    """For each of the equation's results; None where the masks hide nothing."""
    name, data = eqn.primitive.name, data_operands(eqn)
    steered = any(v.known is None for i, v in enumerate(operands) if i not in data)
    if len(data) > 1 and steered and (op_of(eqn).is_move or name in _UPDATES):
        return [of_choice([operands[i] for i in data], v.shape) for v in results]
    given = [v.unmasked for v in operands]
    if name in _SUMS and all(v.known is None for v in operands):
        a, b = map(_kept, operands)
        given = [
            given[0] or _as_mask(operands[0], a, b if operands[1].is_encrypted else None),
            given[1] or _as_mask(operands[1], b, a if operands[0].is_encrypted else None),
        ]
    if not any(given) or name == "scan":
        return [None] * len(results)
    balls = [x.ball if x else _seen(v) for x, v in zip(given, operands, strict=True)]
    is_sure = any(x.is_sure for x in given if x)
    return [
        Unmasked(ball, is_sure) if ball and (whole := _seen(v)) and _is_lost(ball, whole).any() else None
        for ball, v in zip(through_array(eqn, *balls), results, strict=True)
    ]


def of_choice(cases: Sequence[Tracked], shape: tuple[int, ...]) -> Unmasked | None:
    """For an array whose entries are picked from these at run time. The clear ones are fillings."""
    secrets = [v for v in cases if v.is_encrypted]
    certainties = [v.unmasked.is_sure for v in secrets if v.unmasked] + [True] * (len(secrets) < len(cases))
    if not secrets or not certainties:
        return None
    kept, whole = _hull(list(map(_kept, secrets)), shape), _hull(list(map(_seen, cases)), shape)
    return Unmasked(kept, any(certainties)) if kept and whole and _is_lost(kept, whole).any() else None


def check(base: Tracked, node: Chain, span: Interval, warnings: dict[str, None]) -> None:
    """Refuse a blind step or kink. If the mask may be an ordinary term, add to the `warnings`."""
    if base.unmasked is None or base.gap:
        return
    kept, whole = base.unmasked.ball, Ball.between(*(np.clip(end, *base.ends) for end in span.ends))
    if not (lost := _is_lost(kept, whole)).any():
        return
    *ends, gaps = (np.broadcast_to(x, lost.shape)[lost] for x in (*kept.ends, _gaps(whole)))
    near, far = float(np.min(ends[0] - gaps)), float(np.max(ends[1] + gaps))
    is_step = node.op in STEPS and node.parts == (X,)  # a survey would miss the single point of an equality
    if not (near <= 0 <= far if is_step else survey(node, near, far).is_kinked):
        return
    cause = f"would span {span}, and so not see encrypted values that are at most {np.abs(ends).max():.2g}"
    if base.unmasked.is_sure:
        raise refusal(node, cause, f"{REFILL}. Or use fhe.approximate with gap= or degree=")
    warnings[str(refusal(node, cause, f"A term that is added to them may be a mask. {REFILL}"))] = None


def _gaps(whole: Ball) -> np.ndarray:
    return 2 * GAP_SHARE * whole.radius


def _is_lost(kept: Ball, whole: Ball) -> np.ndarray:
    """For each entry, whether a gap at the middle of its kept range would cover half of it."""
    return (kept.radius > 0) & (kept.radius / 2 < _gaps(whole))


def _seen(v: Tracked) -> Ball | None:
    """Its range if that is a finite interval, cut to the least and the largest entry of any sample."""
    if v.runs is None or not v.runs.size or v.runs.dtype.kind == "c":
        return v.ball if v.ball and v.ball.is_real and np.isfinite(v.ball.magnitude) else None
    limits = float(v.runs[EXACT].min()), float(v.runs[EXACT].max())
    return Ball.between(*(np.clip(end, *limits) for end in v.ends)) if np.isfinite(limits).all() else None


def _kept(v: Tracked) -> Ball | None:
    """The range of a secret while nothing is masked, or of a clear value."""
    return v.unmasked.ball if v.unmasked else _seen(v)


def _hull(given: Sequence[Ball | None], shape: tuple[int, ...]) -> Ball | None:
    """Entry by entry if all have this shape."""
    balls = [ball for ball in given if ball]
    if len(balls) < len(given) or not math.prod(shape):
        return None
    if any(ball.centre.shape != shape for ball in balls):
        return anywhere(balls, shape)
    lows, highs = zip(*(ball.ends for ball in balls), strict=True)
    return Ball.between(np.min(lows, axis=0), np.max(highs, axis=0))


def _as_mask(term: Tracked, whole: Ball | None, other: Ball | None) -> Unmasked | None:
    """A term of a sum where it keeps the other, which is at its end nearest to zero. None if it is no mask.

    One that takes only two values is a mask. So may be a comparison's result, or an exact term of one sign.
    """
    if whole is None or other is None or not _is_lost(other, whole).any():
        return None
    (low, high), is_exact = whole.ends, term.error is not None and not np.any(term.error)
    if term.runs is None:
        is_switch = bool(np.all((high - low < 2 * grids.grid_of(term).step) | (low == high)))
    else:
        is_switch = len(np.unique(term.runs[EXACT])) == 2 < term.runs[EXACT].size
    if not (is_switch or (is_exact and (low.min() >= 0 or high.max() <= 0))):
        return None
    return Unmasked(Ball.point(np.where(np.abs(low) < np.abs(high), low, high)), is_switch and is_exact)
