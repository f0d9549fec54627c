"""Checking stored residues, and the halves of keys that a file leaves out."""

from typing import Any

import jax
import numpy as np

from fhejax._jax import eagerly, x64
from fhejax.ckks.encryption import masks
from fhejax.errors import InputError
from fhejax.ring import Basis


def require_reduced(name: str, data: np.ndarray, basis: Basis) -> None:
    """Refuse `data[..., limbs, width]` unless every residue is below its prime."""
    if np.any(np.max(data, axis=-1, initial=0) >= np.array(basis.primes, np.uint64)):
        raise InputError(
            f"this {name} has residues above their primes. Most likely its array was added or scaled directly, "
            "as jax.tree.map does. Compute with fhe.jit or the ckks functions instead."
        )


def require_all_reduced(x: Any) -> None:
    """`require_reduced` for every array of a ciphertext or plaintext."""
    require_reduced(type(x).__name__, x.data, x.limbs)
    if getattr(x, "fill", None) is not None:
        require_reduced(type(x).__name__, x.fill[..., None], x.limbs)


@x64
def uniform_half(seed: np.ndarray, digits: int, basis: Basis) -> np.ndarray:
    """`[*batch, digits, limbs, N]` from `seed[*batch, 8]`."""
    with eagerly(), jax.numpy_dtype_promotion("standard"):
        return np.asarray(masks(seed[..., None, :] if seed.ndim > 1 else seed, digits, basis))  # type: ignore[arg-type]
