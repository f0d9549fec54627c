"""How much device memory a call takes, from types alone."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from fhejax._display import show_bytes
from fhejax._jax import JaxprEqn, Var
from fhejax.ckks import stacks
from fhejax.ckks.encoding import encode_p
from fhejax.compiler.ir import loops
from fhejax.compiler.ir.evaluate import variables
from fhejax.compiler.ir.keys import key_name
from fhejax.compiler.ir.primitives import argument_p, key_p
from fhejax.ring.chunks import SCRATCH_BYTES

ENCODING_COPIES = 2  # of its result, which an encoding holds beside it
_LEAST_CHUNK = 64 << 20  # bytes. To save less than this, chunks of a program's batch are not worth their time

# The bytes that an operation's implementation holds, for its whole stack, if it tells.
Scratch = Callable[[JaxprEqn], int | None]


@dataclasses.dataclass(frozen=True)
class Memory:
    """The bytes of device memory that one call takes. `least` is the smallest budget that it can run under."""

    keys: int
    weights: int
    arguments: int
    results: int
    working: int
    least: int

    @property
    def total(self) -> int:
        """With no budget."""
        return self.keys + self.weights + self.arguments + self.results + self.working

    def __repr__(self) -> str:
        parts = {"total": self.total, **vars(self)}
        return f"Memory({', '.join(f'{name}={show_bytes(size)}' for name, size in parts.items())})"


class Share(NamedTuple):
    """Some bytes, and the source of the equations that take the most of them."""

    size: int
    source_info: Any = None


def size_of(arrays: Iterable[Any]) -> int:
    """The bytes of these arrays, or of arrays of these types. The token of an effect has none."""
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays if hasattr(x, "dtype"))


def shares(eqns: Sequence[JaxprEqn], frontier: Iterable[Var], results: Sequence[Any]) -> dict[str, Share]:
    """What one item takes, on any machine: no back end is asked for its scratch."""
    readers = {var: eqn for eqn in reversed(eqns) for var in variables(eqn.invars)}
    sources = sorted(
        (e for e in eqns if e.primitive in (key_p, argument_p)), key=lambda e: e.outvars[0].aval.size
    )
    keys = {key_name(eqn): eqn.outvars[0] for eqn in sources if eqn.primitive is key_p}
    leaves = {
        (e.params["index"], e.params["leaf"]): e.outvars[0] for e in sources if e.primitive is argument_p
    }

    def share(values: Iterable[Var]) -> Share:
        sizes, lines = collections.Counter[Any](), {}
        for var in values:
            source = readers[var].source_info if var in readers else None
            lines[line := getattr(source, "traceback", None)] = source
            sizes[line] += size_of([var.aval])
        return Share(sizes.total(), lines[max(sizes, key=sizes.__getitem__)] if sizes else None)

    return {
        "keys": share(keys.values()),
        "weights": share(frontier),
        "arguments and results": share([*leaves.values(), *variables(results)]),
        "working memory": working(eqns, results, lambda eqn: None),
    }


def working(eqns: Sequence[JaxprEqn], results: Sequence[Any], scratch: Scratch) -> Share:
    """The most that one item's intermediate values and scratch take at a time."""
    return _peak(loops.nest(eqns), set(variables(results)), scratch)


def _peak(eqns: Sequence[Any], uncounted: set[Var], scratch: Scratch) -> Share:
    last_read = {var: i for i, eqn in enumerate(eqns) for var in variables(eqn.invars)}
    live: dict[Var, int] = {}
    held, peak = 0, Share(0)
    for i, eqn in enumerate(eqns):
        if eqn.primitive in (argument_p, key_p):
            continue
        made = {var: size_of([var.aval]) for var in eqn.outvars if var not in uncounted}
        live |= made
        held += sum(made.values())
        if isinstance(eqn, loops.Loop):
            own = _peak(eqn.block, set(), scratch)
        else:
            own = Share(scratch(eqn) or _reference_scratch(eqn), eqn.source_info)
        if held + own.size > peak.size:
            peak = Share(held + own.size, own.source_info)
        held -= sum(live.pop(var, 0) for var in (*variables(eqn.invars), *made) if last_read.get(var, i) == i)
    return peak


def _reference_scratch(eqn: JaxprEqn) -> int:
    if eqn.primitive is stacks.block_products:
        chunk = stacks.block_chunk(*(x.aval for x in eqn.invars))
        return chunk.rows * chunk.size
    if "gadget" not in eqn.params:
        return size_of(var.aval for var in eqn.outvars) * (
            ENCODING_COPIES if eqn.primitive is encode_p else 1
        )
    return min(_stack(eqn)[0], stack_chunk(eqn)) * _row_scratch(eqn)


def _stack(eqn: JaxprEqn) -> tuple[int, ...]:
    return eqn.outvars[0].aval.shape[:-3] or (1,)


def _row_scratch(eqn: JaxprEqn) -> int:
    """Of a key switch in plain XLA, for one entry along the leading axis of its stack."""
    gadget = eqn.params["gadget"]
    polynomials = len(gadget.digits) + 4 * len(eqn.outvars)
    if eqn.primitive.name == "ckks_linear_transform":
        giants, babies = eqn.invars[1].aval.shape[-4:-2]
        polynomials += 2 * babies + giants * (len(gadget.digits) + 3)
    return 8 * math.prod(_stack(eqn)[1:]) * polynomials * len(gadget.qp) * gadget.q.n


def stack_chunk(eqn: JaxprEqn) -> int:
    """How many entries along the leading axis of its stack a key switch in plain XLA takes at a time."""
    return max(SCRATCH_BYTES // max(_row_scratch(eqn), 1), 1)


def batch_chunk(operands: Sequence[Any], mapped: Sequence[bool], results: int, working: int) -> int:
    """The most items whose working memory is no more than the operands and results of the whole call.

    `results` and `working` are the bytes of one item.
    """
    batched = [x for x, m in zip(operands, mapped, strict=True) if m]
    items = batched[0].shape[0]
    budget = max(size_of(operands) + items * results, _LEAST_CHUNK)
    if items * working <= budget:
        return items
    limit = max(budget // (working + size_of(batched) // items + results), 1)  # a chunk is copied in and out
    return next((size for size in range(limit, 3 * limit // 4, -1) if items % size == 0), limit)
