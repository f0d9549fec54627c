"""Each primitive as one call into the library, which reads its operands where they lie and broadcasts them itself."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray

from fhejax.ring import Basis, Gadget, registry
from fhejax.ring.primitive import OPERATIONS


@dataclasses.dataclass(frozen=True)
class Caller:
    """XLA's name for a library's handler, and the path that it is to take."""

    target: str
    path: str


class Request(NamedTuple):
    """A function of `src/call.h`, its primes, and the lists of numbers that its comment names."""

    function: str
    bases: Sequence[Basis] = ()
    lists: Sequence[Iterable[int] | int] = ()


def _switch(function: str, gadget: Gadget, *lists: Iterable[int] | int) -> Request:
    return Request(function, [gadget.qp], [gadget.digits, *lists])


def _linear_transform(
    x: Array,
    diagonals: Array,
    *_: Array,
    gadget: Gadget,
    baby_zero: bool,
    giant_zero: bool,
    absent: Sequence[tuple[int, int]],
    drop: int,
) -> Request:
    gaps = [g * diagonals.shape[-3] + b for g, b in absent]
    return _switch("linear_transform", gadget, drop, (baby_zero, giant_zero), gaps)


def _ring_add(x: Array, y: Array, *, basis: Basis, subtract: bool) -> Request:
    if x.shape[-1] == y.shape[-1]:
        return Request("add", [basis], [(1, 1), subtract])
    return Request("add_plain", [basis], [1, False, subtract])


def _with_plaintext(
    function: str, x: Array, *_: Array, basis: Basis, layout: str, subtract: bool = False
) -> Request | None:
    if layout not in ("contiguous", "cyclic"):
        return None
    return Request(function, [basis], [x.shape[-3], layout == "cyclic", subtract])


# By primitive: from its operands and parameters to a request, or to None for a case that is left to XLA.
REQUESTS: dict[str, Callable[..., Request | None]] = {
    "ntt": lambda x, basis: Request("ntt", [basis]),
    "inverse_ntt": lambda x, basis: Request("inverse_ntt", [basis]),
    "ring_add": functools.partial(_ring_add, subtract=False),
    "ring_subtract": functools.partial(_ring_add, subtract=True),
    "ring_negate": lambda x, basis: Request("add", [basis], [(0, 1), True]),
    "ring_multiply": lambda x, y, basis: Request("multiply_plain", [basis], [1, False]),
    "automorphism": lambda x, element, basis: Request("automorphism", [basis]),
    "chacha20": lambda *_: Request("chacha20"),
    "sample_uniform": lambda *_, basis: Request("sample_uniform", [basis]),
    "convert_base": lambda x, source, target: Request("convert_base", [source, target]),
    "mod_up": lambda x, gadget: _switch("mod_up", gadget),
    "mod_down": lambda x, basis, drop: Request("mod_down", [basis], [drop]),
    "key_product": lambda *_, gadget: _switch("key_product", gadget),
    "sum_products": lambda *_, basis, layout: Request("sum_products", [basis], [layout == "cyclic"]),
    "ckks_add": lambda x, y, basis, subtract: Request("add", [basis], [(x.shape[-3], y.shape[-3]), subtract]),
    "ckks_add_plain": functools.partial(_with_plaintext, "add_plain"),
    "ckks_multiply_plain": functools.partial(_with_plaintext, "multiply_plain"),
    "ckks_multiply": lambda x, y, basis: Request("matmul", [basis], [(1, 1, 1, 1)]),
    "ckks_matmul": lambda x, y, basis, sizes: Request("matmul", [basis], [sizes]),
    "ckks_weighted_sum": lambda *_, basis: Request("weighted_sum", [basis]),
    "ckks_block_products": lambda *_, basis, parts: Request("block_products", [basis]),
    "ckks_relinearize": lambda *_, gadget, drop: _switch("relinearize", gadget, drop),
    "ckks_multiply_relinearize": lambda *_, gadget, drop: _switch("multiply_relinearize", gadget, drop),
    "ckks_rotate": lambda *_, gadget: _switch("rotate", gadget),
    "ckks_linear_transform": _linear_transform,
}

# Their references are a ring primitive or two, for which a back end that was selected may have its own kernel.
_THIN = {
    "sample_uniform",
    "ckks_add",
    "ckks_add_plain",
    "ckks_multiply_plain",
    "ckks_multiply",
    "ckks_matmul",
    "ckks_weighted_sum",
    "ckks_block_products",
}


def _spelled(numbers: Iterable[int] | int) -> str:
    return " ".join(str(int(x)) for x in (numbers if isinstance(numbers, Iterable) else [numbers]))


def prepare(path: str, name: str, operands: Sequence[Any], params: dict[str, Any]) -> tuple[Any, str] | None:
    """The types of a primitive's results, and the text that `src/handler.cc` reads. None leaves it to XLA."""
    operation = OPERATIONS[name]
    splits = list(zip(operands, operation.batch_ranks(operands), strict=True))
    batch = np.broadcast_shapes(*(x.shape[:split] for x, split in splits))
    cores = operation.rule(*(ShapedArray(x.shape[split:], x.dtype) for x, split in splits), **params)
    results = jax.tree.map(lambda core: jax.ShapeDtypeStruct(batch + core.shape, core.dtype), cores)
    sizes = [math.prod(y.shape) for y in jax.tree.leaves(results)]
    if not sizes or 0 in sizes or (request := REQUESTS[name](*operands, **params)) is None:
        return None
    ranks = [x.ndim - split for x, split in splits]
    n = request.bases[0].n if request.bases else 0  # that of the operands, whatever a conversion's target has
    primes = [q for basis in request.bases for q in basis.primes]
    fields = [request.function, path, *map(_spelled, (batch, ranks, n, primes, *request.lists))]
    return results, "".join(f"{field};" for field in fields)


def _call(backend: str, caller: Caller, name: str, *operands: Array, **params: Any) -> Any:
    if name in _THIN and registry.selected_backend() not in (None, backend):
        return NotImplemented
    if (prepared := prepare(caller.path, name, operands, params)) is None:
        if name not in _THIN:
            return NotImplemented
        with registry.backend(
            registry.REFERENCE
        ):  # XLA fuses a plaintext's expansion only into its own loops
            return OPERATIONS[name].reference(*operands, **params)
    results, request = prepared
    return jax.ffi.ffi_call(caller.target, results)(*operands, request=request)


def _switch_scratch(name: str, x: Any, *others: Any, gadget: Gadget, **_: Any) -> int:
    """About one item's bytes: its digits, two pairs, and a transform's groups. Only small items run side by side."""
    groups = others[0].shape[-4] if name == "ckks_linear_transform" else 0
    return 8 * (len(gadget.digits) + 4 + 2 * groups) * len(gadget.qp) * gadget.q.n


def implementations(backend: str, caller: Caller) -> dict[str, registry.Implementation]:
    """Those of the back end named `backend`, by primitive."""
    found: dict[str, Any] = {name: functools.partial(_call, backend, caller, name) for name in REQUESTS}
    for name in ("ckks_relinearize", "ckks_multiply_relinearize", "ckks_rotate", "ckks_linear_transform"):
        found[name].scratch = functools.partial(_switch_scratch, name)
    return found
