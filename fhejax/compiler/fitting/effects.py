"""Sharing out the fits' error by how far each one moves the results, which one backward pass on a sample shows."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fhejax._jax import Var
from fhejax.compiler.compilation import Compilation
from fhejax.compiler.fitting.aims import POLE_RANGE
from fhejax.compiler.fitting.correspondence import watching
from fhejax.compiler.ir.evaluate import evaluate, rebind

_FEWEST, _SMALLEST = 6, 1 << 14  # fits, and their entries in all, that repay the pass
_SAMPLES = 2
_LEEWAY = 2.0**-3, 2.0**6


def leeways(compilation: Compilation, starts: Mapping[Var, Var]) -> dict[Var, float]:
    """By the argument of each fit, the factor on its error at which all fits move the results alike.

    `starts` has the result of each fit, with its argument. The factors only steer the search, which measures the error.
    """
    samples = compilation.options.samples[:_SAMPLES]
    squares = dict.fromkeys(starts.values(), 0.0)
    if len(squares) < _FEWEST or sum(var.aval.size for var in starts) < _SMALLEST or not samples:
        return {}
    with contextlib.suppress(NotImplementedError):  # a primitive with no derivative
        for sample in samples:
            for var, effect in _effects(compilation, list(starts), sample).items():
                squares[starts[var]] += effect**2
        if 0 < (typical := np.mean([*squares.values()])) < np.inf:
            return {var: float(np.clip(np.sqrt(typical / x), *_LEEWAY)) for var, x in squares.items() if x}
    return {}


def _effects(compilation: Compilation, results: list[Var], sample: Sequence[np.ndarray]) -> dict[Var, float]:
    """The root sum of squares of what the program's results change by, if each entry errs by its fit's range."""

    def disturbed(errors: list[Any]) -> Any:
        added = dict(zip(results, errors, strict=True))

        def watch(var: Var, y: Any) -> Any:
            if var not in added:
                return y
            sizes = jnp.abs(y)
            near_pole = POLE_RANGE * sizes.min() if y.min() > 0 else np.inf
            return y + added[var] * jax.lax.stop_gradient(jnp.minimum(sizes.max(), near_pole))

        visit = watching(compilation.materials, sample, rebind, watch)
        random = np.random.default_rng(0)
        outputs = (y for y in evaluate(compilation.jaxpr, visit) if jnp.issubdtype(y.dtype, jnp.floating))
        return sum((jnp.sum(y * random.choice([-1, 1], y.shape).astype(y.dtype)) for y in outputs), 0.0)

    with jax.numpy_dtype_promotion("standard"):
        slopes = jax.grad(disturbed)([np.zeros(var.aval.shape, var.aval.dtype) for var in results])
    return {var: float(np.linalg.norm(np.asarray(x, float))) for var, x in zip(results, slopes, strict=True)}
