"""Computing one equation now, on NumPy arrays."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fhejax._jax import JaxprEqn, eagerly, is_random_key, x64
from fhejax.compiler.ir import slots
from fhejax.compiler.ir.evaluate import rebind


def _broadcast(x: np.ndarray, *, shape: tuple[int, ...], broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _slice(x: np.ndarray, *, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _reshape(x: np.ndarray, *, new_sizes: Any, dimensions: Any, **_: Any) -> np.ndarray:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _sparse_map(x: Any, rows: Any, columns: Any, weights: Any, *, shape: tuple[int, ...]) -> np.ndarray:
    result = np.zeros(shape, np.result_type(x, weights))
    np.add.at(result.reshape(-1), rows, weights * x.ravel()[columns])
    return result


# XLA would compile each of these once for every shape, at some 20 ms a time.
_NUMPY: dict[str, Callable[..., Any]] = {
    "add": lambda x, y, **_: x + y,
    "sub": lambda x, y, **_: x - y,
    "neg": lambda x, **_: -x,
    "lt": lambda x, y: x < y,
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "reshape": _reshape,
    "rev": lambda x, *, dimensions: np.flip(x, dimensions),
    "roll": lambda x, *, shifts: np.roll(x, shifts, tuple(range(x.ndim))),
    "slice": _slice,
    "sparse_map": _sparse_map,
    "squeeze": lambda x, *, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, *, permutation: x.transpose(permutation),
}


def on_host() -> contextlib.AbstractContextManager[Any]:
    """Compute on the CPU, if JAX has one. A GPU compiles each small step more slowly, and rounds float32 products."""
    try:
        return jax.default_device(jax.local_devices(backend="cpu")[0])
    except RuntimeError:
        return contextlib.nullcontext()


@x64
def compute(eqn: JaxprEqn, *operands: Any) -> Any:
    """The equation's result, or the list of its results."""
    if eqn.primitive in slots.DIALECT:
        return eqn.primitive.impl(*operands, **eqn.params)
    if (function := _NUMPY.get(eqn.primitive.name)) and not any(map(is_random_key, operands)):
        with np.errstate(all="ignore"):
            return np.asarray(function(*map(np.asarray, operands), **eqn.params))
    with eagerly(), on_host():
        result = rebind(eqn, *operands)
    return jax.tree.map(lambda x: np.asarray(x) if isinstance(x.dtype, np.dtype) else x, result)


def widened(dtype: Any) -> Any:
    """float64 or complex128, for an inexact type."""
    return np.dtype(complex if dtype.kind == "c" else float) if jnp.issubdtype(dtype, jnp.inexact) else dtype


def in_double(eqn: JaxprEqn) -> JaxprEqn:
    """The equation with the types that it names widened."""
    changes = {
        key: widened(eqn.params[key])
        for key in ("new_dtype", "preferred_element_type")
        if eqn.params.get(key)
    }
    return eqn.replace(params={**eqn.params, **changes})
