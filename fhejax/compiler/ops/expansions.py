"""Library functions, respelled with the operations that suit encrypted operands."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from fhejax._jax import JaxprEqn
from fhejax.compiler.ir.evaluate import rebind


def polyval(coefficients: Any, x: Any) -> Any:
    """`jnp.polyval` by Estrin's scheme: each round halves the degree, for one level."""
    dtype = np.result_type(coefficients.dtype, x.dtype)
    terms, x = list(coefficients.astype(dtype))[::-1], x.astype(dtype)
    while len(terms) > 1:
        pairs = zip(terms[::2], terms[1::2], strict=False)
        terms, x = [*(low + high * x for low, high in pairs), *terms[len(terms) // 2 * 2 :]], x * x
    return terms[0]


def ordered_broadcast(x: Any, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> Any:
    """`lax.broadcast_in_dim` may also transpose. Every pass takes a broadcast to keep the order of its axes."""
    x = lax.transpose(x, np.argsort(broadcast_dimensions).tolist())
    return lax.broadcast_in_dim(x, shape, sorted(broadcast_dimensions))


def in_result_type(eqn: JaxprEqn, /, *operands: Any, **_: Any) -> Any:
    """The equation with the casts of its operands spelled out."""
    return rebind(eqn, *(x.astype(eqn.outvars[0].aval.dtype) for x in operands))


def triangular_solve(a: Any, b: Any, **options: Any) -> Any:
    """`lax.linalg.triangular_solve` as a product with the inverse, which is linear in b."""
    identity = jnp.broadcast_to(jnp.eye(a.shape[-1], dtype=a.dtype), a.shape)
    inverse = lax.linalg.triangular_solve(a, identity, **options)
    return inverse @ b if options["left_side"] else b @ inverse
