"""Encrypted arrays while their chains grow: a function is only fitted when something else needs its value."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util

from fhejax.compiler.fitting import chains, methods
from fhejax.compiler.fitting.chains import Chain, X
from fhejax.compiler.fitting.fitter import Fitter
from fhejax.compiler.fitting.tracked import Envelope, Tracked, constant
from fhejax.compiler.ir import hints
from fhejax.compiler.ir.evaluate import at
from fhejax.compiler.ops.ranges import Ball

_MAX_STEPS, _MAX_TERMS = 48, 4  # they bound the work for each equation, and so keep compile time linear
ONE = chains.constant(1)


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """The sum of factor * node(base) over `terms`, with the base reshaped to `shape`. A factor of None is 1.

    The factors let a gradient's chain go on through the cotangents that multiply it.
    """

    base: Tracked
    shape: tuple[int, ...]
    terms: dict[Tracked | None, Chain]
    source: Any = None  # the line of its last step that is no polynomial

    @property
    def node(self) -> Chain | None:
        """The chain, if the view is a function of the base alone."""
        return self.terms.get(None, chains.constant(0)) if self.terms.keys() <= {None} else None

    @property
    def can_grow(self) -> bool:
        """Whether it is still small."""
        return len(self.terms) <= _MAX_TERMS and all(len(n.steps) <= _MAX_STEPS for n in self.terms.values())

    def holding(self, terms: dict[Tracked | None, Chain], *others: "View") -> "View":
        """Other terms on the same base."""
        source = next((view.source for view in (self, *others) if view.source), None)
        return View(self.base, self.shape, {k: n for k, n in terms.items() if n.number != 0}, source)

    def plus(self, other: "View", sign: float) -> "View":
        """self + sign * other."""
        zero = chains.constant(0)
        terms = {
            k: chains.combine((1.0, self.terms.get(k, zero)), (sign, other.terms.get(k, zero)))
            for k in self.terms | other.terms
        }
        return self.holding(terms, other)

    def times(self, other: "View") -> "View | None":
        """The product, unless both have factors."""
        if other.node is None:
            return None if self.node is None else other.times(self)
        return self.holding(
            {k: chains.multiply((n, 1), (other.node, 1)) for k, n in self.terms.items()}, other
        )


@dataclasses.dataclass(eq=False)
class Value:
    """An array of the old program: emitted as `tracked`, or waiting as `view`, or both.

    `narrow(emitted, error of its own fit)` corrects a range that the view would overstate.
    """

    shape: tuple[int, ...]
    tracked: Tracked | None = None
    view: View | None = None
    narrow: Callable[[Tracked, Any], Tracked] | None = None
    envelope: Envelope | None = None  # for `tracked`, once it is emitted
    leeway: float | None = None  # likewise

    @classmethod
    def of(cls, tracked: Tracked) -> "Value":
        """An emitted array."""
        return cls(tracked.shape, tracked)

    @classmethod
    def lift(cls, x: Any) -> "Value":
        """x if it is a value already, and else the known array x."""
        return x if isinstance(x, cls) else cls.of(constant(x))

    @property
    def is_encrypted(self) -> bool:
        """Whether a secret reaches it."""
        return self.tracked is None or self.tracked.is_encrypted

    @property
    def known(self) -> np.ndarray | None:
        """Its value, if that is known now."""
        return None if self.tracked is None else self.tracked.known

    @property
    def is_waiting(self) -> bool:
        """Whether its view holds a step that is no polynomial."""
        return self.view is not None and self.view.source is not None

    @functools.cached_property
    def number(self) -> float | None:
        """Its one value, if it is known, real and the same in every entry."""
        known = self.known
        if known is None or not known.size or known.dtype.kind == "c":
            return None
        first = known.flat[0]
        return float(first) if np.all(known == first) or np.isnan(known.astype(float)).all() else None

    def note(self, envelope: Envelope | None = None, leeway: float | None = None) -> None:
        """Give the emitted array those that are not None, now or when it is emitted."""
        holder = self.tracked or self
        if envelope is not None:
            holder.envelope = envelope
        if leeway is not None:
            holder.leeway = leeway

    def views(self) -> list[View]:
        """As its chain, and as the start of a new one."""
        found = [self.view] if self.view is not None and self.view.can_grow else []
        own = self.tracked is not None and self.tracked.is_encrypted
        return found + ([View(self.tracked, self.shape, {None: X})] if self.tracked and own else [])


def shared(values: Sequence[Value], *, pure: bool = False) -> list[View] | None:
    """All of them as views on one base, if they are. If `pure`, each is a function of the base alone."""
    options = [[view for view in v.views() if not pure or view.node is not None] for v in values]
    for first in next((found for v, found in zip(values, options, strict=True) if v.is_encrypted), ()):
        views = [
            View(first.base, first.shape, {None: chains.constant(v.number)})
            if v.number is not None
            else next((view for view in found if view.base is first.base and view.shape == first.shape), None)
            for v, found in zip(values, options, strict=True)
        ]
        if all(views):
            return views  # type: ignore[return-value]
    return None


def beside(view: View, v: Value) -> View | None:
    """v on the view's base, if that base is a difference which v is part of. This joins the halves of logaddexp."""
    if view.base.between is None or v.tracked is None or view.shape != view.base.shape:
        return None
    a, b = view.base.between
    if v.tracked not in (a(), b):
        return None
    return View(view.base, view.shape, {b: ONE} if v.tracked is b else {b: ONE, None: X})


def emitted(fitter: Fitter, v: Value) -> Tracked:
    """The value in the new program, fitted now if it has not been yet."""
    if v.tracked is None:
        assert v.view is not None
        with at(v.view.source or source_info_util.current()):
            v.tracked = _emit(fitter, v, v.view)
        v.note(v.envelope, v.leeway)
    return v.tracked


def _emit(fitter: Fitter, v: Value, view: View) -> Tracked:
    call, parts, own = fitter.tracker.call, [], None
    for factor, node in view.terms.items():
        part = fitter.realise(view.base, node)
        own = part.own_error if factor is None else own
        if part.shape != view.shape:
            part = call(lambda x: x.reshape(view.shape), part)
        parts.append(part if factor is None else factor if node is ONE else call(operator.mul, factor, part))
    total = functools.reduce(functools.partial(call, operator.add), parts or [call(lambda: np.zeros(()))])
    if total.shape != v.shape:
        total = call(lambda x: jnp.broadcast_to(x, v.shape), total)
    return total if v.narrow is None else v.narrow(total, own)


def as_extremum(pick: Any, a: Tracked, b: Tracked, total: Tracked, own: Any) -> Tracked:
    """`total` with the range and the error of pick(a, b), which is np.maximum or np.minimum."""
    if own is None or not math.prod(total.shape):
        return total
    low, high = (np.broadcast_to(pick(*ends), total.shape) for ends in zip(a.ends, b.ends, strict=True))
    if a.error is not None and b.error is not None:
        total = total.replace(error=np.maximum(a.error, b.error) + own)
    if not np.isfinite([low, high]).all():
        return total
    marked = methods.within(total.x, low - own, high + own, hints.RESULT)
    return total.replace(x=marked, ball=Ball.between(low - own, high + own))
