"""Checks that Triton works on this device, and registers its implementations."""

import functools
import math
import os
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from jax import Array, lax

from fhejax._jax import eagerly, x64
from fhejax.errors import InputError, UnsupportedError
from fhejax.kernels import launcher
from fhejax.kernels.triton import client_operations, matrices, operations, tuning
from fhejax.ring import Basis, registry
from fhejax.ring.chunks import SCRATCH_BYTES, in_chunks
from fhejax.ring.modular import dot_mod

LAUNCHERS = {"ptx": launcher.through_ptx, "jax-triton": launcher.through_jax_triton}
ARITHMETICS = ("float", "integer")
MAX_ITEMS = launcher.GRID_LIMITS[2]
_SPREAD_BYTES = 128 << 20


def _with_batch_axes(
    operation: Callable[..., Any], *ranks: int, scratch: Callable[..., int] | None = None
) -> Callable[..., Any]:
    """Adapt a function of arrays `[items or 1, *core]` to any batch axes that broadcast.

    `scratch` takes the same arguments, and gives the bytes of working memory for one item.
    """

    def batch_of(operands: Sequence[Any]) -> tuple[list[int], tuple[int, ...]]:
        splits = [x.ndim - ranks[min(i, len(ranks) - 1)] for i, x in enumerate(operands)]
        return splits, np.broadcast_shapes(
            *(x.shape[:split] for x, split in zip(operands, splits, strict=True))
        )

    @functools.wraps(operation)
    def implementation(*operands: Array, **params: Any) -> Any:
        n = operands[0].shape[-1]
        if n not in tuning.RING_DEGREES:
            return NotImplemented
        splits, batch = batch_of(operands)
        if math.prod(batch) == 0 or any(x.size == 0 and x.dtype == np.uint64 for x in operands):
            return NotImplemented
        flat = [_flatten(x, split, batch) for x, split in zip(operands, splits, strict=True)]
        limit = MAX_ITEMS if scratch is None else _chunk(flat, scratch(*flat, **params))
        result = in_chunks(
            functools.partial(operation, **params), flat, [len(x) > 1 for x in flat], limit, True
        )
        if result is NotImplemented:
            return result
        return jax.tree.map(lambda y: y.reshape(*batch, *y.shape[1:]), result)

    def whole_scratch(*types: Any, **params: Any) -> int | None:
        if scratch is None or types[0].shape[-1] not in tuning.RING_DEGREES:
            return None
        item, items = scratch(*types, **params), math.prod(batch_of(types)[1])
        return min(items, _chunk(types, item)) * item

    implementation.scratch = whole_scratch  # type: ignore[attr-defined]
    return implementation


def _chunk(operands: Sequence[Any], item: int) -> int:
    """How many items to take at a time. Each chunk reads the keys again, so larger keys earn larger chunks."""
    sizes = sum(
        x.size * x.dtype.itemsize for x in (operands[0], *operands)
    )  # the first again, for the result
    return min(MAX_ITEMS, max(1, max(SCRATCH_BYTES, sizes) // item))


def _flatten(x: Array, split: int, batch: tuple[int, ...]) -> Array:
    core = x.shape[split:]
    if math.prod(x.shape[:split]) == 1:
        return x.reshape(1, *core)
    return jnp.broadcast_to(x, batch + core).reshape(math.prod(batch), *core)


_wide_ntt = _with_batch_axes(operations.ntt, 2)


def _ntt(x: Array, *, basis: Basis) -> Any:
    """Rows too short for the kernels are spread out to their least width, unless that takes much memory.

    The reference would compile a kernel of its own for each stage and each shape of encoded weights.
    """
    spread = tuning.RING_DEGREES[0] // x.shape[-1]
    if spread <= 1 or basis.n not in tuning.RING_DEGREES or not 0 < 8 * x.size * spread <= _SPREAD_BYTES:
        return _wide_ntt(x, basis=basis)
    wide = lax.pad(x, np.uint64(0), [(0, 0, 0)] * (x.ndim - 1) + [(0, spread - 1, spread - 1)])
    return lax.slice_in_dim(_wide_ntt(wide, basis=basis), 0, None, spread, axis=-1)


def _weighted_sum(weights: Array, *terms: Array, basis: Basis) -> Array:
    """Pointwise, so that XLA joins it to its neighbours. `sum_products` would need a copy of the terms."""
    pairs = [(x[..., : len(basis), :], weights[..., t : t + 1, :, :]) for t, x in enumerate(terms)]
    return dot_mod(pairs, basis.primes)


_matrices = _with_batch_axes(matrices.linear_transforms, 3, 5, 1, 4, scratch=matrices.scratch)


def _with_matrix_axis(operands: Sequence[Any]) -> tuple[list[Any], bool]:
    """The operands' types for `_matrices`, and whether the last batch axis has become that of the matrices.

    It does if only the diagonals vary along it. Those matrices then share their baby steps, and all their sums
    are in memory at once. So a long axis stays a batch, which can be taken in chunks.
    """
    shapes, ranks = [x.shape for x in operands], (3, 4, 1, *[4] * (len(operands) - 3))
    along = [shape[-rank - 1 : -rank] for shape, rank in zip(shapes, ranks, strict=True)]
    few = bool(along[1]) and along[1][0] <= tuning.MATRICES_TOGETHER
    shared = few and all(size in ((), (1,)) for size in (along[0], *along[2:]))
    diagonals = shapes[1] if shared else (*shapes[1][:-4], 1, *shapes[1][-4:])
    if shared:
        shapes = [(*shape[: -rank - 1], *shape[-rank:]) for shape, rank in zip(shapes, ranks, strict=True)]
    shapes[1] = diagonals
    return [jax.ShapeDtypeStruct(shape, x.dtype) for shape, x in zip(shapes, operands, strict=True)], shared


def _linear_transform(*operands: Array, **params: Any) -> Any:
    types, shared = _with_matrix_axis(operands)
    y = _matrices(*(x.reshape(t.shape) for x, t in zip(operands, types, strict=True)), **params)
    return y if shared or y is NotImplemented else y.squeeze(-4)


_linear_transform.scratch = lambda *types, **params: _matrices.scratch(  # type: ignore[attr-defined]
    *_with_matrix_axis(types)[0], **params
)

IMPLEMENTATIONS: dict[str, Callable[..., Any]] = {
    "chacha20": client_operations.chacha20,
    "to_floats": client_operations.to_floats,
    "ntt": _ntt,
    "inverse_ntt": _with_batch_axes(operations.inverse_ntt, 2),
    "convert_base": _with_batch_axes(operations.convert_base, 2),
    "mod_up": _with_batch_axes(operations.mod_up, 2),
    "mod_down": _with_batch_axes(operations.mod_down, 2),
    "key_product": _with_batch_axes(operations.key_product, 3, 4),
    "sum_products": _with_batch_axes(operations.sum_products, 4),
    "ckks_weighted_sum": _weighted_sum,
    "ckks_relinearize": _with_batch_axes(operations.relinearize, 3, 4, scratch=operations.switch_scratch),
    "ckks_multiply_relinearize": _with_batch_axes(
        operations.multiply_relinearize, 3, 3, 4, scratch=operations.switch_scratch
    ),
    "ckks_rotate": _with_batch_axes(operations.rotate, 3, 1, 4, scratch=operations.rotation_scratch),
    "ckks_linear_transform": _linear_transform,
}


@triton.jit
def _subtract_twice(a: tl.tensor, b: tl.tensor, c: tl.tensor, target: tl.tensor) -> None:
    index = tl.program_id(1) * 32 + tl.arange(0, 32)
    tl.store(target + index, tl.load(a + index) - tl.load(b + index) - tl.load(c + index))


@x64
def _check(target: launcher.Target) -> None:
    """Compile and run a trivial kernel, with one array passed twice as the real kernels need."""
    kernel, x = launcher.Kernel(_subtract_twice, 32, ()), np.arange(64, dtype=np.uint64) << np.uint64(40)
    result = jax.ShapeDtypeStruct(x.shape, x.dtype)
    run = jax.jit(lambda a, b: target.launcher(kernel, (1, 2, 1), [a, b, b], (result,), target.capability)[0])
    with eagerly(), jax.disable_jit(False), jax.transfer_guard("allow"):
        if not np.array_equal(run(*jax.device_put((5 * x, 2 * x), jax.local_devices(backend="cuda")[0])), x):
            raise UnsupportedError("a test kernel gave a wrong result")


def _setting(variable: str, choices: Collection[str]) -> str | None:
    if (value := os.environ.get(variable)) and value not in choices:
        raise InputError(
            f"{variable} is {value!r}. Set it to {' or '.join(map(repr, choices))}, or unset it."
        )
    return value


def find_target() -> launcher.Target:
    """The first launcher that works on this machine's GPU, and the arithmetic that suits the card.

    FHEJAX_LAUNCHER and FHEJAX_ARITHMETIC name ones to insist on.
    """
    wanted, arithmetic = _setting("FHEJAX_LAUNCHER", LAUNCHERS), _setting("FHEJAX_ARITHMETIC", ARITHMETICS)
    device = jax.local_devices(backend="cuda")[0]
    major, minor = device.compute_capability.split(".")
    capability = 10 * int(major) + int(minor)
    fast_float = (
        arithmetic == "float" if arithmetic else tuning.has_fast_float(capability, device.device_kind)
    )
    failures = []
    for name in [wanted] if wanted else LAUNCHERS:
        target = launcher.Target(capability, LAUNCHERS[name], fast_float)
        try:
            _check(target)
        except Exception as error:
            failures.append(f"the {name} launcher failed with {type(error).__name__}: {error}")
        else:
            return target
    raise UnsupportedError("; ".join(failures))


def describe() -> str:
    """The arithmetic and the launcher that `load` chose."""
    target = launcher.current_target()
    name = next(name for name, function in LAUNCHERS.items() if function is target.launcher)
    arithmetic = (
        "float arithmetic (integer for primes above 2^50)" if target.fast_float else "integer arithmetic"
    )
    return f"{arithmetic}, through the {name} launcher"


def settings() -> str:
    """All that the kernels' code depends on, beside fhejax's source and the device."""
    target = launcher.current_target()
    versions = [getattr(sys.modules.get(name), "__version__", None) for name in ("triton", "jax_triton")]
    used = versions[: 1 + (target.launcher is launcher.through_jax_triton)]
    variables = sorted(x for x in os.environ.items() if x[0].startswith("TRITON_") and "CACHE" not in x[0])
    return repr((target.capability, target.launcher.__name__, target.fast_float, used, variables))


def load() -> None:
    """Raises if no kernel can run here, and then registers nothing.

    It runs once in a process, so no cache in memory sees two targets. Those on disk key on `settings`.
    """
    launcher.set_target(find_target())
    for name, implementation in IMPLEMENTATIONS.items():
        registry.register(name, "triton", implementation, built_in=True)
