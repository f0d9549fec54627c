"""Turning a chain into sums and products: one polynomial where that is cheap, and else piece by piece."""

import collections
import contextlib
import dataclasses
import functools
import math
import operator
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax.extend import source_info_util

from fhejax.ckks.parameters import Parameters
from fhejax.ckks.schedules import FAST
from fhejax.compiler.analysis.channels import caution, scaling_of
from fhejax.compiler.fitting import chains, methods, tables, visibility
from fhejax.compiler.fitting.aims import COARSEST, INVERSE_ROOT, RECIPROCAL, Aim, cheap_degree
from fhejax.compiler.fitting.chains import RELU, STEPS, Chain, X
from fhejax.compiler.fitting.curves import Curve
from fhejax.compiler.fitting.intervals import (
    LARGE,
    Interval,
    around_zero,
    by_channel,
    by_entry,
    interval,
    sampled,
)
from fhejax.compiler.fitting.kinks import as_maxima
from fhejax.compiler.fitting.minimax import MAX_DEGREE, Survey, fit_at, survey
from fhejax.compiler.fitting.outliers import decided, with_decided
from fhejax.compiler.fitting.refusals import (
    DECLARE,
    REFILL,
    OutOfReach,
    TooCoarse,
    loss_hint,
    name_of,
    refusal,
)
from fhejax.compiler.fitting.steps import Steps
from fhejax.compiler.fitting.tracked import EXACT, FITTED, PERTURBED, Tracked, capped, constant, distinct
from fhejax.compiler.fitting.tracking import RangeTracker
from fhejax.compiler.ir import hints
from fhejax.compiler.ir.source import where
from fhejax.compiler.ops.ranges import Ball
from fhejax.errors import RangeError

# Of the widest interval, on a large sampled array after a fit. A bootstrap errs in every entry by a share of that.
_FAINTEST = 2.0**-10
_CROWDED = 4  # times finer, for a relu whose arguments all lie at its kink
_SQUARE_NOISE = 18  # in bits over the scale's last one, in the worst slot of the largest ring
_NARROWEST = 2.0**30  # over the scale: the width below which scaling an entry up would show its noise


def series_levels(params: Parameters | None) -> int:
    """The most levels for a long series, which a bootstrap cannot split. A linear step takes one on each side of it.

    Its powers also multiply the noise of its first square by the square of its degree.
    """
    depth, bits = (params.depth, params.scale_bits) if params else (FAST.depth, FAST.scale_bits)
    return min(depth - 2, (bits - _SQUARE_NOISE) // 2)


class Fitter:
    """Makes the fits of one run of the pass, as fine as its `aim` asks."""

    def __init__(self, tracker: RangeTracker, share: float | None, kink_share: float) -> None:
        self.tracker, self.aim = tracker, Aim(share, kink_share)
        self.margin, self._share = tracker.options.margin, share
        compilation = tracker.rewriter.compilation
        scale = min(compilation.params.scales) if compilation.params else 2.0**40
        self.scaling = scaling_of(compilation)
        self._least_width = _NARROWEST / scale
        self._faintest = _FAINTEST * (compilation.params is None or compilation.params.bootstraps)
        self._levels = series_levels(compilation.params)
        self.longest = 0  # the most levels that a long series has taken
        self.steps = Steps(tracker, share or kink_share, self.emit)
        self.notes: collections.Counter[str] = collections.Counter()
        self.curves: dict[str, Curve] = {}
        self._done: weakref.WeakKeyDictionary[Tracked, dict[Chain, Tracked]] = weakref.WeakKeyDictionary()
        self._random = np.random.default_rng(0)

    @contextlib.contextmanager
    def aiming(self, **changes: Any) -> Iterator[None]:
        """Inside, these fields of the aim are changed."""
        outer, self.aim = self.aim, dataclasses.replace(self.aim, **changes)
        try:
            yield
        finally:
            self.aim = outer

    def allowing(self, leeway: float) -> contextlib.AbstractContextManager[None]:
        """Inside, fits may err so many times as much as the run's share. With 1, the aim stays as it is."""
        if leeway == 1 or self._share is None:
            return contextlib.nullcontext()
        return self.aiming(share=min(self._share * leeway, COARSEST))

    def realise(self, base: Tracked, node: Chain) -> Tracked:
        """node(base), emitted."""
        if node is X:
            return base
        if node.number is not None:
            return constant(np.full(base.shape, node.number))
        if base.known is not None or not math.prod(base.shape):
            return constant(node(np.zeros(base.shape) if base.known is None else base.known.astype(float)))
        done, base.envelope = self._done.setdefault(base, {}), base.envelope or self.tracker.by_sample(base)
        if node not in done:
            with self.steps.realising(base, node), self.allowing(base.leeway):
                whole = None if node.is_polynomial else self._fitted(base, node)
                done[node] = whole or self._without_gaps(base, node) or self._in_pieces(base, node)
        return done[node]

    def _fitted(self, base: Tracked, node: Chain) -> Tracked | None:
        return self._mirrored(base, node) or self._whole(base, node)

    def _mirrored(self, base: Tracked, node: Chain) -> Tracked | None:
        """From an earlier fit, where this is a constant plus or minus that one, as 1 - p is."""
        for other, done in list(self._done[base].items())[-8:]:
            for sign in (1.0, -1.0):
                if (rest := chains.combine((1.0, node), (-sign, other)).number) is not None:
                    mirror = self.tracker.call(functools.partial(_affine, sign, rest), done)
                    return mirror.replace(own_error=done.own_error)
        return None

    def _whole(self, base: Tracked, node: Chain) -> Tracked | None:
        """By one method. None if the chain has to be taken apart; an error if it cannot be."""
        span, is_last = interval(base, self.margin, node.is_singular), _is_single_step(node)
        if not span.is_bounded:
            if base.ball is not None and not np.isfinite(base.ball.centre).all():
                raise refusal(node, "meets an infinity or a NaN, such as a mask of -inf", REFILL)
            raise refusal(
                node,
                "needs the range of its argument, and none is known",
                "Give every argument a range=. " + DECLARE,
            )
        if base.degree is None and node.op in STEPS and is_last:
            return self.steps.fit(base, node, by_channel(base, self.margin))
        if base.degree is None and any(step.op == "zero" for step in node.steps):
            return None  # no polynomial sees a single point
        floor, known = self._floor(base, node, span), decided(base, node)
        if known.all() and _is_mixed(base):
            return with_decided(self.tracker, base, node, None)
        least = self._least_width if self.scaling.allowed and not self.aim.absolute else math.inf
        if base.runs is not None and math.prod(base.shape) >= LARGE and len(distinct(base.runs)) > 1:
            least = max(least, self._faintest * float(np.ptp(span.hull)))
        for wide in around_zero(base, span, self._least_width):
            if self.aim.costs_no_more(node, wide, span, any_error=True):
                return self._on(base, node, wide, floor)
        if known.all() or (parts := by_entry(base, node, self.margin, known, least)) is None:
            return self._on(base, node, self._roomiest(base, node, span), floor)
        self.scaling.used = True
        try:
            return self._on(base, node, parts, floor)
        except RangeError:  # such as for a pole between two intervals that were joined
            with contextlib.suppress(RangeError):
                return self._on(base, node, span, floor)
            raise

    def _roomiest(self, base: Tracked, node: Chain, span: Interval) -> Interval:
        """With few samples, a wider interval for a root or a quotient, where its levels have the room.

        Their arguments, such as variances, spread by factors. Only a wider far end magnifies the noise.
        """
        (low, high), more = span.hull, caution(1 if base.runs is None else sampled(base).samples)
        calibrated = span.origin == "calibrated" and self.scaling.allowed and base.degree is None
        for near, far in (
            ((2, 1), (1, 1), (0.5, 0.5)) if calibrated and node.is_singular and low * high > 0 else ()
        ):
            sides = (near, far) if low > 0 else (far, near)
            ends = [interval(base, self.margin * more**k, True).hull[i] for i, k in enumerate(sides)]
            if self.aim.costs_no_more(node, wide := Interval(np.array([ends]), 0, span.origin), span):
                return wide
        return span

    def _on(self, base: Tracked, node: Chain, span: Interval, floor: float) -> Tracked | None:
        """As `_whole`, on these intervals."""
        is_last, surveys = _is_single_step(node), [survey(node, *row, floor) for row in span.rows.tolist()]
        if any(not found.is_finite or (is_last and _holds_pole(node, found)) for found in surveys):
            if is_last or base.degree is not None:
                cause = f"has a pole or no value somewhere in {span}"
                kind = TooCoarse if self._is_pushed(base, node, span) else RangeError
                raise refusal(node, cause, DECLARE + loss_hint(node), kind)
            return None

        def emitted(method: methods.Method) -> Tracked:
            result = self.emit(
                base, node, span, method, tables.limits(surveys, span, method.error), surveys, floor
            )
            return result if span.live is True else with_decided(self.tracker, base, node, result)

        if base.degree is not None:
            return emitted(
                tables.series(span, surveys, [fit_at(s, base.degree) for s in surveys], base.shape)
            )
        kinked, jumps = (
            any(found.is_kinked for found in surveys),
            any(step.op in STEPS for step in node.steps),
        )
        if kinked and (self.aim.share is None or jumps):
            visibility.check(base, node, span, self.steps.warnings)
        if kinked and not (node.is_singular or jumps) and base.runs is None and np.any(base.error):
            # Noise gathers along a chain of fits, and a kink's polynomial explodes just beyond its ends.
            span = span.with_room(self.aim.least_degree(node, surveys, span.is_shared))
            surveys = [survey(node, *row, floor) for row in span.rows.tolist()]
        error = self.tracker.error(base) if floor == 0 else None
        if fits := self.aim.fits(node, span, floor, error, cheap_degree(node, kinked)):
            return emitted(tables.series(span, surveys, fits, base.shape))
        if not is_last:
            return None
        if method := self._long_relu(base, node, span) or self.aim.iteration(node, span):
            return emitted(method)
        if result := self._power(base, node, span):
            return result
        if fits := self.aim.fits(node, span, floor, error, MAX_DEGREE):
            return emitted(tables.series(span, surveys, fits, base.shape))
        cause = f"needs a degree above {MAX_DEGREE} on {span}, or has a pole there"
        cure = f"{DECLARE}. Or allow a larger error, with atol= or fhe.approximate(f, degree=)"
        raise refusal(node, cause, cure, OutOfReach)

    def _long_relu(self, base: Tracked, node: Chain, span: Interval) -> methods.Method | None:
        """For a large array. It is finer where many arguments crowd at the kink, as in a pool: those errors add up."""
        if node is not RELU or math.prod(base.shape) < LARGE:
            return None
        reach, share = self.aim.relu_target(span)
        crowd = 0.0 if base.runs is None else np.mean(np.abs(base.runs[EXACT]) < 2 * share * reach)
        if method := methods.long_relu(reach, share, self._levels, share / (1 + _CROWDED * crowd)):
            self.longest = max(self.longest, method.levels)
        return method

    def _is_pushed(self, base: Tracked, node: Chain, span: Interval) -> bool:
        """Whether it may be only the errors of earlier fits that stretch the interval to a pole."""
        (low, high), error = span.hull, self.tracker.error(base)
        slack = 0.0 if error is None else min(2 * float(np.max(error)), (high - low) / 4)
        return slack > 0 and survey(node, low + slack, high - slack).is_finite

    def _floor(self, base: Tracked, node: Chain, span: Interval) -> float:
        """0 for a root of a value that only the errors of earlier fits, or a margin, take below zero."""
        (low, high), error = span.hull, self.tracker.error(base)
        slight = error is not None and -low <= min(2 * np.max(error), high / 64)
        sampled = span.origin == "calibrated" and base.runs[EXACT].min() >= 0
        if low < 0 and node.is_singular and (slight or sampled) and not survey(node, low, high).is_finite:
            return 0.0
        return -math.inf

    def _power(self, base: Tracked, node: Chain, span: Interval) -> Tracked | None:
        """A whole or half power, from the reciprocal or the inverse root."""
        exponent = node.param[0] if node.op == "product" else math.nan
        if exponent % 0.5 or node in (RECIPROCAL, INVERSE_ROOT) or np.any(np.multiply(*span.ends) <= 0):
            return None
        part = self.realise(base, INVERSE_ROOT if exponent % 1 else RECIPROCAL)
        if exponent > 0:
            return self.tracker.call(lambda x, y: x ** int(exponent + 0.5) * y, base, part)
        return self.tracker.call(lambda y: y ** int(-exponent * (2 if exponent % 1 else 1)), part)

    def emit(
        self,
        base: Tracked,
        node: Chain,
        span: Interval,
        method: methods.Method,
        limits: Any,
        surveys: list[Survey],
        floor: float = -math.inf,
        promise: str = "",
    ) -> Tracked:
        """node(base) by this method, whose values lie between `limits`."""
        curve = Curve(node, method.run, span.ends)
        method = method if span.live is True else tables.on_live(method, span)
        ball = Ball.between(*(np.broadcast_to(end * span.live, base.shape) for end in limits))
        own = np.broadcast_to(method.error, base.shape)
        error = capped(
            None if base.error is None else tables.inherited(surveys, span, base.error) + own, ball
        )
        runs = None
        if base.runs is not None:
            given, signs = np.asarray(base.runs, float), self._random.choice([-1.0, 1.0], base.runs.shape[1:])
            perturbed = given[EXACT] if promise else np.clip(given[PERTURBED], *span.ends)
            with np.errstate(all="ignore"):
                exact, perturbed = (
                    np.where(span.live, node(np.maximum(x, floor)), 0.0) for x in (given[EXACT], perturbed)
                )
                runs = np.stack([method.run(given[FITTED]), exact, perturbed + signs * own])
        if method.text:
            line = where(source_info_util.current()).partition(",")[0]
            note = f"{name_of(node)} at {line}, on {span}: {method.text}, error {own.max():.2g}{promise}"
            self.notes[note] += 1
            self.curves.setdefault(note, curve)
        x = method.run(base.wide().x if base.unmarked is None else base.unmarked)
        return Tracked(x, ball, error, runs, None, True, own_error=own, gap=None if promise else base.gap)

    def _without_gaps(self, base: Tracked, node: Chain) -> Tracked | None:
        if all(step.op != "select" for step in node.steps):
            return None
        low, high = interval(base, self.margin).hull
        other = as_maxima(node, (low + high + (high - low) * survey(node, low, high).points) / 2)
        return None if other is node else self.realise(base, other)

    def _in_pieces(self, base: Tracked, node: Chain) -> Tracked:
        """The chain's last step, on its parts."""
        call, part = self.tracker.call, functools.partial(self.realise, base)
        if node.op == "sum":
            weights, offset = node.param
            total = call(lambda *xs: sum(map(operator.mul, xs, weights), offset), *map(part, node.parts))
            owns = [self._own_error(base, x) for x in node.parts]
            known = not node.is_polynomial and all(own is not None for own in owns)
            return total.replace(own_error=sum(map(operator.mul, owns, np.abs(weights)))) if known else total
        if node.op == "select":
            which, *cases = map(part, node.parts)
            result = call(lambda which, a, b: a + which * (b - a), which, *cases)
            return result.replace(unmasked=visibility.of_choice(cases, result.shape) or result.unmasked)
        if node.op == "max":
            return self._maximum(base, node)
        if node.op != "product":
            return self._composed(base, node.parts[0], chains.apply(node.op, X, param=node.param))
        if len(node.parts) > 1:
            factors = (part(chains.multiply(pair)) for pair in zip(node.parts, node.param, strict=True))
            return call(lambda *xs: functools.reduce(operator.mul, xs), *factors)
        if (power := chains.multiply((X, node.param[0]))).is_polynomial:
            return call(lambda x: x ** int(node.param[0]), part(node.parts[0]))
        return self._composed(base, node.parts[0], power)

    def _composed(self, base: Tracked, inner: Chain, outer: Chain) -> Tracked:
        """Its own error is that of both fits, which is only known apart from the base's if that has none."""
        result = self.realise(self._argument(base, inner), outer)
        if inner.is_polynomial:
            return result
        return result.replace(own_error=None if base.error is None or np.any(base.error) else result.error)

    def _argument(self, base: Tracked, node: Chain) -> Tracked:
        """node(base), which is to be fitted in its turn."""
        result = self.realise(base, node)
        result.envelope = result.envelope or (base.envelope and base.envelope.through(node))
        return result

    def _own_error(self, base: Tracked, node: Chain) -> Any:
        return 0.0 if node.is_polynomial else self.realise(base, node).own_error

    def _maximum(self, base: Tracked, node: Chain) -> Tracked:
        """b + relu(a - b), with the range of the chain. That of the sum would put abs(x) below zero."""
        second, difference = node.parts[1], chains.subtract(*node.parts)
        argument, whole = self._argument(base, difference), interval(base, self.margin)
        # A relu that is hardly reached would aim at a share of next to nothing.
        by_error = argument.own_error is not None and np.all(argument.ends[1] <= 2 * argument.own_error)
        found = survey(node, *whole.hull) if whole.is_bounded and (self.aim.share or by_error) else None
        with self.aiming(least_scale=float(np.ptp(found.values)) if found and found.is_finite else 0.0):
            excess = self.realise(argument, RELU)
        total = self.tracker.call(operator.add, self.realise(base, second), excess)
        owns = [excess.own_error, self._own_error(base, second), self._own_error(base, difference)]
        span = float(base.ends[0].min()), float(base.ends[1].max())
        has_gap = any(step.op in STEPS for step in node.steps)  # in which no bound holds
        if has_gap or any(own is None for own in owns):
            return total
        total = total.replace(own_error=(own := sum(owns)))
        if not np.isfinite(span).all() or not (found := survey(node, *span)).is_finite:
            return total
        total = total.confined(found.values.min() - own, found.values.max() + own)
        return total.replace(x=methods.within(total.x, *total.ends, hints.RESULT))


def _affine(slope: Any, offset: Any, x: Any) -> Any:
    return x * slope + offset


def _is_mixed(base: Tracked) -> bool:
    """Whether entries differ in sign or are single numbers. Otherwise a relu is one straight line."""
    low, high = base.ends
    return not (np.all(low >= 0) or np.all(high <= 0)) or bool(np.all(low == high))


def _is_single_step(node: Chain) -> bool:
    return node is RELU or (node.parts == (X,) and node.op != "sum")


def _holds_pole(node: Chain, found: Survey) -> bool:
    """For tan, whose poles no float hits."""
    return node.op == "tan" and bool(np.any(np.diff(found.values) < -1))
