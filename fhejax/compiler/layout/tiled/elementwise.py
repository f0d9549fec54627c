"""Sums, products and polynomials, entry by entry."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fhejax._jax import JaxprEqn
from fhejax.circuits import series
from fhejax.compiler.ir import hints, slots
from fhejax.compiler.layout.sparse.diagonals import is_integer
from fhejax.compiler.layout.tiled import clear
from fhejax.compiler.layout.tiled.candidates import distinct, widened
from fhejax.compiler.layout.tiled.prices import POINTWISE, Prices
from fhejax.compiler.layout.tiled.series import series_by_channel
from fhejax.compiler.layout.tiled.steps import SPARSE, Candidate, LayoutStep
from fhejax.compiler.layout.tiled.values import Emitter, Stack, Tiled
from fhejax.compiler.tiling import SPARE, Shape, Tiling, numpy_for


@dataclasses.dataclass(frozen=True)
class Elementwise(LayoutStep):
    """Its clear operands broadcast to `shape`. Each ciphertext takes `products` key switches and `levels`.

    If it is `sparse`, that rule does it, in the slots that the operands have.
    """

    shape: Shape
    products: int = 0
    levels: int = 0
    sparse: bool = False

    broadcasts = True

    def choices(self, prices: Prices, *tilings: Tiling) -> Iterator[Candidate]:
        shape = np.broadcast_shapes(self.shape, *(tiling.shape for tiling in tilings))
        for tiling in distinct(wide for own in tilings for wide in widened(own, shape, prices.room)):
            price = self.price(prices, tiling.count)
            yield Candidate(price, (tiling,) * len(tilings), tiling, SPARSE if self.sparse else None)

    def price(self, prices: Prices, count: int) -> float:
        """For a stack of so many."""
        return prices.each(count, POINTWISE) + count * self.products + prices.levels(count, self.levels)

    def emit(self, emitter: Emitter, choice: Candidate, eqn: JaxprEqn, *operands: Any) -> Tiled:
        if eqn.primitive.name == "chebyshev":
            table = hints.columns(emitter.rewriter.constant(operands[1]), eqn.outvars[0].aval.shape)
            if table.size > len(table):
                return series_by_channel(emitter, operands[0], table)
            return _series(emitter, operands[0], trimmed(table))
        rank = eqn.outvars[0].aval.ndim
        values = [x if isinstance(x, Tiled) else clear.read(emitter.rewriter, x, rank) for x in operands]
        return RULES[eqn.primitive.name](_Arithmetic(emitter), *values, **eqn.params)


@dataclasses.dataclass
class _Arithmetic:
    """On values of one tiling, and on clear arrays."""

    emitter: Emitter

    def add(self, x: Any, y: Any, **_: Any) -> Any:
        x, y = sorted((x, y), key=lambda z: not isinstance(z, Tiled))
        if not isinstance(x, Tiled):
            return clear.plus(x, y)
        return self.emitter.add(x, y) if isinstance(y, Tiled) else x.shifted(y)

    def negate(self, x: Any, **_: Any) -> Any:
        return x.scaled(np.full((1,) * len(x.tiling.shape), -1.0)) if isinstance(x, Tiled) else -x

    def subtract(self, x: Any, y: Any, **_: Any) -> Any:
        return self.add(x, self.negate(y))

    def multiply(self, x: Any, y: Any, **_: Any) -> Any:
        x, y = sorted((x, y), key=lambda z: not isinstance(z, Tiled))
        if not isinstance(y, Tiled):
            return x.scaled(y) if isinstance(x, Tiled) else clear.times(x, y)
        (a, first), (b, second) = factors(self.emitter, x, y)
        product = Stack(slots.bind(slots.multiply_p, a.x, b.x), a.clean or b.clean, max(a.depth, b.depth) + 1)
        return Tiled.of(x.tiling, product, clear.times(first, second))

    def divide(self, x: Tiled, y: Any) -> Tiled:
        with np.errstate(divide="ignore"):
            return x.scaled(1 / y)

    def power(self, x: Tiled, /, y: int = 2) -> Tiled:
        squares = [x]
        while y >> len(squares):
            squares.append(self.multiply(squares[-1], squares[-1]))
        return functools.reduce(self.multiply, (square for bit, square in enumerate(squares) if y >> bit & 1))

    def polynomial(self, x: Any, *terms: Any, **_: Any) -> Tiled:
        """By Estrin's scheme: each round halves the degree, for one level."""
        while len(terms) > 1:
            pairs, odd = zip(terms[::2], terms[1::2], strict=False), terms[len(terms) // 2 * 2 :]
            terms = (*(self.add(low, self.multiply(high, x)) for low, high in pairs), *odd)
            x = self.multiply(x, x) if len(terms) > 1 else x
        return terms[0]

    def select(self, which: Any, *cases: Any) -> Tiled:
        """By a clear index. A clear case may be infinite where it is not chosen."""
        parts = (
            case.scaled((which == i).astype(float))
            if isinstance(case, Tiled)
            else numpy_for(which, case).where(which == i, case, 0.0)
            for i, case in enumerate(cases)
        )
        return functools.reduce(self.add, parts)

    def within(self, x: Tiled, low: np.ndarray, high: np.ndarray, **params: Any) -> Tiled:
        if params["kind"] == hints.RESULT and SPARE in x.tiling.bits and x.is_simple and not x.known:
            x = _clearing(x)
        stack, masked = self.emitter.settle(x, clean=True), bool(np.any(low > 0) or np.any(high < 0))
        ends = [clear.in_slots(end, x.tiling, masked) for end in np.broadcast_arrays(low, high)]
        limits = self.emitter.rewriter.material("limits", np.stack(ends))
        # The zeros in the slots without an entry lie on a step's rise, which has multiplied their noise.
        clean = stack.clean and not (params["kind"] == hints.RESULT and params["steep"])
        return Tiled.of(
            x.tiling, Stack(slots.bind(slots.within_p, stack.x, limits, **params), clean, stack.depth)
        )


RULES: dict[str, Callable[..., Tiled]] = {
    "add": _Arithmetic.add,
    "add_any": _Arithmetic.add,
    "sub": _Arithmetic.subtract,
    "neg": _Arithmetic.negate,
    "mul": _Arithmetic.multiply,
    "div": _Arithmetic.divide,
    "square": _Arithmetic.power,
    "integer_pow": _Arithmetic.power,
    "polynomial": _Arithmetic.polynomial,
    "select_n": _Arithmetic.select,
    "within": _Arithmetic.within,
}


def factors(emitter: Emitter, x: Tiled, y: Tiled, numbers: bool = False) -> list[tuple[Stack, Any]]:
    """Each factor of a product as a stack, with a clear factor that waits if it would make the product deeper.

    With `numbers`, only one that is the same for all entries may wait.
    """

    def split(value: Tiled) -> tuple[Stack, Any]:
        stack, scale, *_ = value.terms[0]
        waits = (
            value.is_simple
            and value.offset is None
            and not (numbers and scale is not None and scale.size > 1)
        )
        return (stack, scale) if waits and stack is not None else (emitter.settle(value), None)

    parts = [split(x), split(y)]
    deepest = max(stack.depth for stack, _ in parts)
    return [
        (emitter.settle(value), None) if stack.depth < deepest else (stack, scale)
        for value, (stack, scale) in zip((x, y), parts, strict=True)
    ]


def _clearing(x: Tiled) -> Tiled:
    """A factor that takes a level anyway also clears the noise from the spare slots, which copying would add in."""
    stack, scale, *_ = x.terms[0]
    if stack is None or (number := clear.number(scale)) is None or is_integer(number):
        return x
    return Tiled.of(x.tiling, stack._replace(clean=False), scale, x.offset)


def trimmed(coefficients: Any) -> tuple[float, ...]:
    """One column of coefficients, without the zeros at its end."""
    return tuple(np.trim_zeros(coefficients.ravel(), "b").tolist())


def series_step(coefficients: np.ndarray, shape: Shape, deepest: float) -> Elementwise:
    """A series stays one equation if all entries share it, and if it fits between two bootstraps."""
    table = hints.columns(coefficients, shape)
    products, levels = round(2 * math.sqrt(len(table))), (len(table) - 1).bit_length()
    if table.size > len(table):
        return Elementwise(table.shape[1:], products, levels)
    degree = len(trimmed(table)) - 1
    whole = degree > 0 and degree.bit_length() < deepest
    return Elementwise((1,) * len(shape) if whole else shape, products, levels, not whole)


def _series(emitter: Emitter, t: Tiled, coefficients: tuple[float, ...]) -> Tiled:
    stack, primitive = emitter.settle(t, clean=True), slots.series_p
    x, params = stack.x, {"coefficients": coefficients}
    x, spare = (
        slots.bind(primitive, x, **params),
        series.evaluate(np.zeros((1,) * len(t.tiling.shape)), coefficients),
    )
    if spare and not t.tiling.is_full:  # what the series makes of the zeros where no entry lies
        junk = clear.in_slots(spare, t.tiling, True) - spare.item()
        x = slots.bind(slots.add_plain_p, x, emitter.rewriter.material("plain", junk))
    return Tiled.of(t.tiling, Stack(x, True, stack.depth + slots.levels_taken(primitive, params)))
