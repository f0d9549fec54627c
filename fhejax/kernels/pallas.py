"""The NTT and its inverse in Pallas, written to be read and copied: the "pallas" back end.

A launch runs up to four stages. It views a limb as `[groups, 16, rest]`, so the 16 entries that those stages
mix are the middle axis, and every butterfly is arithmetic between two `[groups, rest]` blocks. Residues stay
in [0, q) throughout. The kernel is interpreted anywhere but on CUDA, and there too if JAX cannot compile it.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from fhejax._jax import pallas_gpu_options
from fhejax.ring import Basis, registry
from fhejax.ring.modular import mulhi_by_halves  # Pallas has no rule for `lax.mulhi`
from fhejax.ring.tables import twiddles

STAGES = 4
THREADS = 128
GPU_OPTIONS = pallas_gpu_options(num_warps=THREADS // 32)


def _subtract(a: Array, b: Array, q: Array) -> Array:
    """a - b mod q, for a difference in [-q, q)."""
    return jnp.where(a < b, a + q - b, a - b)


def _multiply(x: Array, w: Array, q: Array, q_inverse: Array) -> Array:
    """x * w / 2^64 mod q, by Montgomery's method. Tables hold their entries times 2^64."""
    return _subtract(mulhi_by_halves(x, w), mulhi_by_halves(x * w * q_inverse, q), q)


def _kernel(x_ref: Any, constants_ref: Any, *refs: Any, inverse: bool, scale: bool) -> None:
    *twiddle_refs, y_ref = refs  # a [groups, 2^stage] block of twiddles for each stage
    q, q_inverse, n_inverse = (constants_ref[i] for i in range(3))
    xs = [x_ref[:, j, :] for j in range(x_ref.shape[1])]
    for stage in range(len(twiddle_refs))[:: -1 if inverse else 1]:
        half = len(xs) >> (stage + 1)
        for group in range(1 << stage):
            w = twiddle_refs[stage][:, group][:, None]
            for j in range(2 * half * group, 2 * half * group + half):
                u, v = xs[j], xs[j + half]
                if inverse:
                    xs[j], xs[j + half] = (
                        _subtract(u, q - v, q),
                        _multiply(_subtract(u, v, q), w, q, q_inverse),
                    )
                else:
                    t = _multiply(v, w, q, q_inverse)
                    xs[j], xs[j + half] = _subtract(u, q - t, q), _subtract(u, t, q)
    for j, x in enumerate(xs):
        y_ref[:, j, :] = _multiply(x, n_inverse, q, q_inverse) if scale else x


@functools.lru_cache(maxsize=256)
def _table(n: int, q: int, inverse: bool) -> np.ndarray:
    return ((twiddles(n, q, inverse).astype(object) << 64) % q).astype(np.uint64)


def _launch(x: Array, *, basis: Basis, first: int, inverse: bool, interpret: bool) -> Array:
    """The stages from `first` on, of `x[rows, U]`. Row r belongs to limb r % limbs."""
    (rows, width), limbs = x.shape, len(basis)
    stages, groups = min(STAGES, width.bit_length() - 1 - first), 1 << first
    rest = width // groups >> stages
    threads = width if interpret else THREADS  # the interpreter is quickest with one block a row
    columns = min(rest, threads)
    lines = min(groups, threads // columns)

    table = np.stack([_table(basis.n, q, inverse)[:width] for q in basis.primes])
    ws = [table[:, groups << s : 2 * groups << s].reshape(limbs, groups, 1 << s) for s in range(stages)]
    constants = [[q, pow(q, -1, 2**64), (pow(width, -1, q) << 64) % q, 0] for q in basis.primes]
    data = pl.BlockSpec((None, lines, 1 << stages, columns), lambda r, g, c: (r, g, 0, c))
    view = x.reshape(rows, groups, 1 << stages, rest)
    return pl.pallas_call(
        functools.partial(_kernel, inverse=inverse, scale=inverse and first == 0),
        out_shape=jax.ShapeDtypeStruct(view.shape, view.dtype),
        grid=(rows, groups // lines, rest // columns),
        in_specs=[
            data,
            pl.BlockSpec((None, 4), lambda r, g, c: (r % limbs, 0)),
            *(pl.BlockSpec((None, lines, 1 << s), lambda r, g, c: (r % limbs, g, 0)) for s in range(stages)),
        ],
        out_specs=data,
        interpret=interpret,
        compiler_params=GPU_OPTIONS,
    )(view, np.array(constants, np.uint64), *ws).reshape(rows, width)


def _transform(x: Array, *, basis: Basis, inverse: bool) -> Any:
    if x.size == 0:
        return NotImplemented
    rows = x.reshape(-1, x.shape[-1])
    for first in range(0, x.shape[-1].bit_length() - 1, STAGES)[:: -1 if inverse else 1]:
        run = functools.partial(_launch, basis=basis, first=first, inverse=inverse)
        on_cuda = functools.partial(run, interpret=GPU_OPTIONS is None)
        rows = lax.platform_dependent(rows, cuda=on_cuda, default=functools.partial(run, interpret=True))
    return rows.reshape(x.shape)


def load() -> None:
    registry.register("ntt", "pallas", functools.partial(_transform, inverse=False))
    registry.register("inverse_ntt", "pallas", functools.partial(_transform, inverse=True))
