"""Interval arithmetic on arrays, and the range rules that several operations share."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from fhejax._jax import JaxprEqn
from fhejax.compiler.ir.concrete import compute, in_double
from fhejax.compiler.ir.op import op_of


class Ball(NamedTuple):
    """Each entry is within `radius` of `centre`: an interval if that is real, and a disc if it is complex."""

    centre: np.ndarray
    radius: np.ndarray

    @classmethod
    def point(cls, value: Any) -> "Ball":
        """A known array."""
        value = np.asarray(value)
        return cls(value, np.zeros(value.shape))

    @classmethod
    def between(cls, low: Any, high: Any) -> "Ball":
        """A real interval."""
        low, high = np.asarray(low, float) * 0.5, np.asarray(high, float) * 0.5
        return cls(low + high, high - low)

    @property
    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """The bounds of the real part."""
        return self.centre.real - self.radius, self.centre.real + self.radius

    @property
    def sizes(self) -> np.ndarray:
        """The largest absolute value of each entry."""
        return np.abs(self.centre) + self.radius

    @property
    def distinct(self) -> "Ball":
        """With size 1 along the axes that are only broadcast."""
        return Ball(
            *(x[tuple(slice(None if step else 1) for step in x.strides)] for x in map(np.asarray, self))
        )

    @property
    def least(self) -> np.ndarray:
        """The smallest absolute value of each entry."""
        return np.maximum(np.abs(self.centre) - self.radius, 0)

    @property
    def magnitude(self) -> float:
        """The largest absolute value of any entry."""
        largest = float(np.max(self.distinct.sizes, initial=0))
        return np.inf if np.isnan(largest) else largest

    @property
    def is_real(self) -> bool:
        """Whether it is an interval."""
        return self.centre.dtype.kind != "c"


Balls = list[Ball | None]


def through_clear(eqn: JaxprEqn, *balls: Ball | None) -> Balls:
    """The balls of a clear equation's results; None where nothing is known."""
    if all(var.aval.dtype == bool for var in eqn.outvars):
        return [Ball.between(np.zeros(var.aval.shape), np.ones(var.aval.shape)) for var in eqn.outvars]
    rule = op_of(eqn).range
    return rule(eqn, *balls) if rule else [None] * len(eqn.outvars)


def through_array(eqn: JaxprEqn, *balls: Ball | None) -> Balls:
    """As `through_clear`, with the arithmetic taken as exact, as that on encrypted values is."""
    rule = op_of(eqn).exact_range
    if rule and all(balls) and (ball := rule(eqn, *balls)):
        return [ball]
    return through_clear(in_double(eqn), *balls)


def as_computed(eqn: JaxprEqn, results: Balls) -> Balls:
    """The exact balls of a clear equation's results, with the rounding to any type narrower than float64."""

    def rounded(ball: Ball | None, dtype: Any) -> Ball | None:
        if ball is None or not jnp.issubdtype(dtype, jnp.inexact):
            return ball
        if eqn.primitive.name == "reduce_precision":
            ends = _hull(ball.ends, [on_floats(eqn, end) for end in ball.ends])
        elif jnp.finfo(dtype).bits > 32:
            return ball
        elif ball.is_real:
            ends = rounded_ends(*ball.ends, dtype)
        else:
            return Ball(ball.centre, ball.radius + float(jnp.finfo(dtype).eps) * ball.sizes)
        return Ball.between(*ends) if np.isfinite(ends).all() else None

    return [rounded(ball, var.aval.dtype) for ball, var in zip(results, eqn.outvars, strict=True)]


def rounded_ends(low: np.ndarray, high: np.ndarray, dtype: Any) -> tuple[np.ndarray, np.ndarray]:
    """Ends that hold these intervals both before and after rounding to `dtype`. They are infinite if that overflows."""
    with np.errstate(over="ignore"):
        return _hull((low, high), np.stack([low, high]).astype(dtype).real.astype(float))


def _hull(first: Any, second: Any) -> tuple[np.ndarray, np.ndarray]:
    return np.minimum(first[0], second[0]), np.maximum(first[1], second[1])


def bounding(rule: Callable[..., Ball | None], real: bool = False) -> Callable[..., Balls]:
    """A range rule, from one that gives one ball from known balls, which with `real` are intervals.

    An integer result is taken to be truncated, and is unknown if it may wrap round.
    """

    def bounded(eqn: JaxprEqn, *balls: Ball | None) -> Balls:
        aval = eqn.outvars[0].aval
        ball = rule(eqn, *balls) if all(x and (x.is_real or not real) for x in balls) else None
        if ball and aval.dtype.kind in "iu":
            limits, low, high = np.iinfo(aval.dtype), np.floor(ball.ends[0]), np.ceil(ball.ends[1])
            ball = Ball.between(low, high) if np.all((limits.min <= low) & (high <= limits.max)) else None
        return [ball and Ball(*(np.broadcast_to(part, aval.shape) for part in ball))]

    return bounded


def on_floats(eqn: JaxprEqn, *arrays: Any) -> Any:
    """The equation's result on these arrays, in double precision."""
    return compute(eqn, *(np.asarray(a, np.result_type(a, float)) for a in arrays))


@bounding
def summing(eqn: JaxprEqn, *balls: Ball) -> Ball:
    """For a linear map with no negative weight."""
    return Ball(on_floats(eqn, *(x.centre for x in balls)), on_floats(eqn, *(x.radius for x in balls)))


@bounding
def signed(eqn: JaxprEqn, x: Ball, *others: Ball) -> Ball:
    """For an elementwise linear map whose weights are of size 1 at most."""
    centre = on_floats(eqn, x.centre, *(y.centre for y in others))
    return Ball(centre, sum((y.radius for y in others), x.radius))


def between_ends(eqn: JaxprEqn, *balls: Ball) -> Ball | None:
    """From the result at the intervals' low ends to that at their high ends."""
    first, second = (on_floats(eqn, *(x.ends[side] for x in balls)) for side in (0, 1))
    finite = np.isfinite(first).all() and np.isfinite(second).all()
    return Ball.between(np.minimum(first, second), np.maximum(first, second)) if finite else None


monotone = bounding(
    between_ends, real=True
)  # for a function that rises in every operand, or falls in every one


def product(x: Ball, y: Ball) -> Ball:
    """x * y. A square, with `x is y`, is never negative."""
    if not (x.is_real and y.is_real):
        return bilinear(operator.mul, x, y)
    corners = [a * b for a in x.ends for b in y.ends]
    low, high = functools.reduce(np.minimum, corners), functools.reduce(np.maximum, corners)
    return Ball.between(x.least**2 if x is y else low, high)


def bilinear(function: Callable[..., Any], x: Ball, y: Ball) -> Ball:
    """function(x, y), for a sum of products of an entry of each."""
    sizes = np.asarray(np.abs(y.centre), float)
    if y.radius.any():
        radius = function(x.radius, sizes + y.radius) + function(np.abs(x.centre).astype(float), y.radius)
    else:
        radius = function(x.radius, sizes)
    return Ball(function(x.centre, y.centre), radius)


def anywhere(sources: list[Ball], shape: tuple[int, ...]) -> Ball:
    """The ball of an array whose every entry may come from any entry of `sources`."""
    if not all(ball.is_real for ball in sources):
        return Ball(np.zeros(shape, complex), np.full(shape, max(ball.magnitude for ball in sources)))
    low = min(np.min(ball.ends[0], initial=np.inf) for ball in sources)
    high = max(np.max(ball.ends[1], initial=-np.inf) for ball in sources)
    return Ball.between(np.full(shape, low), np.full(shape, high))
