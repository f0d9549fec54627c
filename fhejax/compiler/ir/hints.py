"""The array primitives that fits are made of, and those by which users steer them."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, batching, mlir

from fhejax.circuits import series
from fhejax.compiler.ir.primitives import define

# Why a value is within its limits. The user has ASSUMED it; or it is the START of a fit, whose interval they are;
# or that interval implies it, for an INNER value of the fit and for its RESULT.
ASSUMED, START, INNER, RESULT = "assumed", "start", "inner", "result"
DECIDED = (
    "decided"  # for a guard: a step's result, which is near 0 or 1 unless its argument is inside the gap
)
IMPLIED = "implied"  # for a guard: the start of a fit whose interval holds whenever those before it do
STARTS = START, IMPLIED
SLACK = 2.0**-8  # the share of its width by which the errors of earlier fits may widen an assumed range


def _identity(name: str, batch: Callable[..., Any]) -> Any:
    """A primitive that gives its first operand, also under jit, grad and vmap."""
    primitive = define(name, lambda x, *_, **__: x, lambda x, *_, **__: x)
    mlir.register_lowering(primitive, lambda _, x, *limits, **params: [x])
    ad.primitive_jvps[primitive] = lambda xs, tangents, **params: (primitive.bind(*xs, **params), tangents[0])
    batching.primitive_batchers[primitive] = batch
    return primitive


def _batch_within(operands: Any, axes: Any, **params: Any) -> tuple[Any, int]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    x, *limits = (
        (jnp.broadcast_to(x, (size, *x.shape)) if i == 0 else x) if axis is None else jnp.moveaxis(x, axis, 0)
        for i, (x, axis) in enumerate(zip(operands, axes, strict=True))
    )
    return within_p.bind(x, *limits, **params), 0


# within[kind, steep](x, low, high): x, which lies between limits that broadcast to its shape. At the start of a fit,
# `steep` tells where the fit magnifies errors most, from 0 at `low` to 1 at `high`. A step's result repeats it.
within_p = _identity("within", _batch_within)
# fitted[degree, gap, end](x): x, which is the argument of `fhe.approximate`'s function or, at the `end`, its result.
fitted_p: Any = _identity("fitted", lambda xs, axes, **params: (fitted_p.bind(*xs, **params), axes[0]))


def columns(coefficients: Any, shape: tuple[int, ...]) -> np.ndarray:
    """A series' coefficients as `[degree + 1, *axes]`, where those axes broadcast to its argument's shape."""
    table = np.asarray(coefficients)
    if table.ndim == len(shape) + 1:
        return table
    return table.reshape(len(table), *(shape if table.shape[1] > 1 else (1,) * len(shape)))


def _chebyshev(t: Any, coefficients: Any) -> np.ndarray:
    return np.asarray(series.evaluate(t, columns(coefficients, np.shape(t))))


# chebyshev(t, coefficients): a Chebyshev series, for t in [-1, 1]. The coefficients are [degree + 1, 1 or t.size], or
# have axes that broadcast to t's after their first.
chebyshev_p = define("chebyshev", lambda t, _: t, _chebyshev)
