"""Interval arithmetic on arrays, for the equations of the slots and the array dialects."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from fhejax._jax import JaxprEqn, eagerly, is_random_key
from fhejax.compiler.ir import slots
from fhejax.compiler.ir.concrete import compute, in_double, widened
from fhejax.compiler.ir.evaluate import as_list
from fhejax.compiler.ir.moves import IDENTITIES, MOVES, SCATTER_SUMS, fill_value, fills, moved, scatter_sum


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
        low, high = np.asarray(low, float), np.asarray(high, float)
        return cls(low / 2 + high / 2, high / 2 - low / 2)

    @property
    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """The bounds of the real part."""
        return self.centre.real - self.radius, self.centre.real + self.radius

    @property
    def sizes(self) -> np.ndarray:
        """The largest absolute value of each entry."""
        return np.abs(self.centre) + self.radius

    @property
    def magnitude(self) -> float:
        """The largest absolute value of any entry."""
        largest = float(np.max(self.sizes, initial=0))
        return np.inf if np.isnan(largest) else largest

    @property
    def is_real(self) -> bool:
        """Whether it is an interval."""
        return self.centre.dtype.kind != "c"


def product(x: Ball, y: Ball) -> Ball:
    """x * y. A square, with `x is y`, is never negative."""
    if not (x.is_real and y.is_real):
        return _bilinear(operator.mul, x, y)
    corners = [a * b for a in x.ends for b in y.ends]
    low, high = functools.reduce(np.minimum, corners), functools.reduce(np.maximum, corners)
    return Ball.between(np.maximum(np.abs(x.centre) - x.radius, 0) ** 2 if x is y else low, high)


def _bilinear(function: Callable[..., Any], x: Ball, y: Ball) -> Ball:
    sizes = np.asarray(np.abs(y.centre), float)
    if y.radius.any():
        radius = function(x.radius, sizes + y.radius) + function(np.abs(x.centre).astype(float), y.radius)
    else:
        radius = function(x.radius, sizes)
    return Ball(function(x.centre, y.centre), radius)


def through_slots(eqn: JaxprEqn, *operands: Ball) -> Ball:
    """The ball of a slots equation's result."""
    primitive, x = eqn.primitive, operands[0]
    if primitive is slots.linear_p:
        return _bilinear(functools.partial(slots.apply_diagonals, offsets=eqn.params["offsets"]), *operands)
    if primitive in (slots.multiply_p, slots.multiply_plain_p):
        period, y = eqn.outvars[0].aval.size, operands[1]
        if y.centre.size == 1 and not y.radius.any():
            return Ball(x.centre * y.centre, x.radius * np.abs(y.centre))
        a, b = (Ball(*(slots.tile(part, period) for part in ball)) for ball in operands)
        return product(a, a if x is operands[1] else b)
    centre = compute(eqn, *(ball.centre for ball in operands))
    if primitive is slots.weighted_sum_p:
        sizes = {**eqn.params, "weights": tuple(map(abs, eqn.params["weights"]))}
        return Ball(centre, primitive.impl(*(ball.radius for ball in operands), **sizes))
    if primitive is slots.subtract_p:
        return Ball(centre, np.add(*slots.aligned(x.radius, operands[1].radius)))
    return Ball(centre, np.abs(compute(eqn, *(ball.radius for ball in operands))))


_MONOTONE = (
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt", "cbrt", "logistic"),
    *("erf", "erfc", "erf_inv", "asin", "acos", "atan", "sinh", "tanh", "asinh", "acosh", "atanh"),
)
_BITS = ("shift_right_logical", "or", "bitcast_convert_type")
_INCREASING = ("max", "min", "clamp", "floor", "ceil", "round", "sign", "reduce_max", "reduce_min")
_SUMS = ("add", "add_any", "reduce_sum", "cumsum", "reduce_window_sum", "copy", "stop_gradient")


def through_clear(eqn: JaxprEqn, *operands: Ball | None) -> list[Ball | None]:
    """The balls of a clear equation's results; None where nothing is known."""
    name, aval = eqn.primitive.name, eqn.outvars[0].aval
    known = [ball for ball in operands if ball is not None]
    if name == "random_bits":
        return [Ball.between(np.zeros(aval.shape), np.iinfo(aval.dtype).max)]
    if any(is_random_key(var.aval) for var in (*eqn.invars, *eqn.outvars)):
        return [None] * len(eqn.outvars)
    if aval.dtype == bool or name in ("sin", "cos"):
        real = aval.dtype.kind != "c"
        return [
            Ball.between(np.full(aval.shape, 0 if aval.dtype == bool else -1), np.ones(aval.shape))
            if real
            else None
        ]
    if name == "clamp" and (operands[1] is None or np.isinf(operands[1].magnitude)):
        low, _, high = operands
        return [_anywhere([low, high], aval.shape) if low and high else None]
    if len(known) < len(operands) or not known:
        return [None] * len(eqn.outvars)
    if name in MOVES:
        return _move(eqn, known)
    if name in _BITS:
        return [_bits(eqn, *known)]
    result = _integers(eqn, *known) if aval.dtype.kind in "iu" else _arithmetic(eqn, *known)
    return [result and Ball(*(np.broadcast_to(part, aval.shape) for part in result))] * len(eqn.outvars)


def through_array(eqn: JaxprEqn, *balls: Any) -> list[Ball | None]:
    """As `through_clear`, in double precision, and for every operation that packing takes."""
    name, x = eqn.primitive.name, balls[0]
    if any(ball is None for ball in balls):
        return through_clear(eqn, *balls)
    if name in IDENTITIES and name not in _SUMS:
        return [x]
    if name == "integer_pow" and x.is_real and (y := eqn.params["y"]) >= 0:
        low, high = x.ends if y % 2 else (np.maximum(np.abs(x.centre) - x.radius, 0), x.sizes)
        return [Ball.between(low**y, high**y)]
    if name in ("reduce_prod", "cumprod") and x.is_real:
        high = compute(eqn, x.sizes.astype(float))
        low = compute(eqn, x.ends[0].astype(float)) if np.all(x.ends[0] >= 0) else -high
        return [Ball.between(low, high)]
    if name == "complex":
        return [Ball(x.centre + 1j * balls[1].centre, np.hypot(x.radius, balls[1].radius))]
    if name == "fft":
        return [_fourier(eqn, x)]
    if name in SCATTER_SUMS and not balls[1].radius.any():
        return [_scattered(eqn, *balls)]
    return through_clear(in_double(eqn), *balls)


def _fourier(eqn: JaxprEqn, x: Ball) -> Ball:
    axes = tuple(range(-len(eqn.params["fft_lengths"]), 0))
    centre = compute(eqn, x.centre.astype(widened(eqn.invars[0].aval.dtype)))
    inverse = eqn.params["fft_type"] in (lax.FftType.IFFT, lax.FftType.IRFFT)
    radius = x.radius.max(axes, keepdims=True) if inverse else x.radius.sum(axes, keepdims=True)
    return Ball(centre, np.broadcast_to(radius, eqn.outvars[0].aval.shape))


def _scattered(eqn: JaxprEqn, x: Ball, places: Ball, updates: Ball) -> Ball:
    indices = places.centre.astype(eqn.invars[1].aval.dtype)
    sign = -1.0 if eqn.primitive.name == "scatter-sub" else 1.0
    wide = np.result_type(float, x.centre, updates.centre)
    with eagerly():
        centre = scatter_sum(eqn, x.centre.astype(wide), indices, updates.centre.astype(wide))
        radius = scatter_sum(eqn, x.radius, indices, sign * updates.radius)
    return Ball(np.asarray(centre), np.asarray(radius))


def _integers(eqn: JaxprEqn, *balls: Ball) -> Ball | None:
    """As `_arithmetic`, for a result that is truncated, and that wraps round if it does not fit."""
    limits = np.iinfo(eqn.outvars[0].aval.dtype)
    if (result := _arithmetic(eqn, *balls)) is None:
        return None
    low, high = np.floor(result.ends[0]), np.ceil(result.ends[1])
    return Ball.between(low, high) if np.all((limits.min <= low) & (high <= limits.max)) else None


def _bits(eqn: JaxprEqn, x: Ball, *others: Ball) -> Ball | None:
    """The steps by which jax.random turns unsigned bits into a float between 1 and 2."""
    words, aval = eqn.invars[0].aval, eqn.outvars[0].aval
    if words.dtype.kind != "u" or words.shape != aval.shape or any(y.radius.any() for y in others):
        return None
    low, high = x.ends
    if eqn.primitive.name == "shift_right_logical":
        low, high = (np.floor(end / 2.0 ** others[0].centre) for end in (low, high))
    elif eqn.primitive.name == "or":
        low, high = np.maximum(low, others[0].centre), high + others[0].centre
    elif aval.dtype.kind == "f" and np.all(high < np.array(np.inf, aval.dtype).view(words.dtype)):
        low, high = (np.asarray(end).astype(words.dtype).view(aval.dtype) for end in (low, high))
    else:
        return None
    return Ball.between(np.broadcast_to(low, aval.shape), np.broadcast_to(high, aval.shape))


def _arithmetic(eqn: JaxprEqn, x: Ball, *others: Ball) -> Ball | None:
    name, balls = eqn.primitive.name, (x, *others)

    def apply(*arrays: Any) -> Any:
        return compute(eqn, *(np.asarray(a, np.result_type(a, float)) for a in arrays))

    if name == "convert_element_type":
        to_complex = eqn.params["new_dtype"].kind == "c"
        return Ball(x.centre.astype(complex) if to_complex else x.centre.real.astype(float), x.radius)
    if name in _SUMS:
        return Ball(apply(*(b.centre for b in balls)), apply(*(b.radius for b in balls)))
    if name in ("sub", "neg", "conj", "real", "imag"):
        return Ball(apply(*(b.centre for b in balls)), sum((b.radius for b in others), x.radius))
    if name in ("mul", "square") or (name == "integer_pow" and eqn.params["y"] > 0):
        return functools.reduce(product, balls if others else [x] * eqn.params.get("y", 2))
    if name == "sparse_map":
        rows, columns, weights = (ball.centre for ball in others)
        return Ball(
            compute(eqn, x.centre, rows, columns, weights),
            compute(eqn, x.radius, rows, columns, abs(weights)),
        )
    if not all(ball.is_real for ball in balls):
        return None
    if name in ("dot_general", "conv_general_dilated"):
        wide = eqn.replace(params={**eqn.params, "preferred_element_type": None})
        return _bilinear(lambda a, b: compute(wide, a.astype(float), b.astype(float)), *balls)
    if name == "div" and np.all(np.abs(others[0].centre) > others[0].radius):
        low, high = others[0].ends
        return product(x, Ball.between(1 / high, 1 / low))
    if name == "rem" and np.all(np.abs(others[0].centre) > others[0].radius):
        limit = others[0].sizes
        return Ball.between(np.clip(x.ends[0], -limit, 0), np.clip(x.ends[1], 0, limit))
    # Monotone in each operand. Zero may be a base if the exponent is positive.
    if name == "pow" and np.all((x.ends[0] > 0) | ((x.ends[0] == 0) & (others[0].ends[0] > 0))):
        corners = np.broadcast_arrays(*(base**power for base in x.ends for power in others[0].ends))
        return Ball.between(np.min(corners, 0), np.max(corners, 0)) if np.isfinite(corners).all() else None
    if name in ("abs", "cosh"):  # even, and rising from zero
        ends = apply(np.maximum(np.abs(x.centre) - x.radius, 0)), apply(x.sizes)
        return Ball.between(*ends)
    apart = name == "integer_pow" and np.all(np.abs(x.centre) > x.radius)  # from the pole
    if name in _MONOTONE + _INCREASING or apart or (name == "tan" and x.magnitude < np.pi / 2):
        first, second = (apply(*(ball.ends[side] for ball in balls)) for side in (0, 1))
        finite = np.isfinite(first).all() and np.isfinite(second).all()
        return Ball.between(np.minimum(first, second), np.maximum(first, second)) if finite else None
    return None


def _move(eqn: JaxprEqn, operands: list[Ball]) -> list[Ball | None]:
    data, fill = range(len(operands))[MOVES[eqn.primitive.name]], fill_value(eqn)
    # An integer's default filling is its extreme value. A float's is NaN, which no plaintext lets through.
    extreme = fills(eqn) and np.isnan(fill) and eqn.outvars[0].aval.dtype.kind in "iu"
    if extreme or eqn.params.get("update_jaxpr") is not None:
        return [None]
    if any(ball.radius.any() for i, ball in enumerate(operands) if i not in data):
        sources = [operands[i] for i in data] + [Ball.point(fill)] * bool(fills(eqn) and not np.isnan(fill))
        return [_anywhere(sources, var.aval.shape) for var in eqn.outvars]
    wide = np.result_type(float, *(operands[i].centre for i in data))

    def part(which: int, dtype: Any, fill: Any) -> list[Any]:
        pairs = enumerate(zip(operands, eqn.invars, strict=True))
        arrays = [
            b[which].astype(dtype) if i in data else b.centre.astype(v.aval.dtype) for i, (b, v) in pairs
        ]
        return as_list(eqn, moved(eqn, arrays, fill))

    return [Ball(c, np.abs(r)) for c, r in zip(part(0, wide, fill), part(1, float, 0.0), strict=True)]


def _anywhere(sources: list[Ball], shape: tuple[int, ...]) -> Ball:
    """The ball of an array whose every entry may come from any entry of `sources`."""
    if not all(ball.is_real for ball in sources):
        return Ball(np.zeros(shape, complex), np.full(shape, max(ball.magnitude for ball in sources)))
    low = min(np.min(ball.ends[0], initial=np.inf) for ball in sources)
    high = max(np.max(ball.ends[1], initial=-np.inf) for ball in sources)
    return Ball.between(np.full(shape, low), np.full(shape, high))
