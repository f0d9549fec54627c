"""The inputs of the conformance suite: shapes, levels and primes that reach every branch and bound."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fhejax.ring import Basis, Gadget
from fhejax.ring.primes import prime_below

FILLS = ("random", "largest", "edges", "constant edges")

# Bits of Q, bits of P, and digits. "float" has the largest primes that FP64 kernels take, "integer" the
# largest of all, and the last four have sums long enough to be reduced on the way, at both sizes.
FAMILIES: dict[str, tuple[Sequence[int], Sequence[int], tuple[int, ...]]] = {
    "float": ((50, 30, 50, 40, 49), (50, 50), (2, 2, 1)),
    "integer": ((61, 30, 61, 51, 40), (61, 61), (2, 2, 1)),
    "mixed": ((50, 40, 25, 60, 55), (50, 45), (3, 2)),
    "wide float": ((50,) * 14, (50,) * 13, (13, 1)),
    "wide integer": ((61,) * 14, (61,) * 13, (13, 1)),
    "long float": ((50,) * 13, (50,), (1,) * 13),
    "long integer": ((61,) * 13, (61,), (1,) * 13),
}


@dataclasses.dataclass(frozen=True)
class Residues:
    """An operand `[*shape, limbs, width]`, which is 0 at the indices in `zeros`.

    Its edge values are multiplied by `scales`, one for each limb.
    """

    basis: Basis
    shape: tuple[int, ...] = ()
    width: int | None = None
    scales: tuple[int, ...] | None = None
    zeros: tuple[tuple[int, ...], ...] = ()

    def sample(self, fill: str, rng: np.random.Generator) -> np.ndarray:
        shape = (*self.shape, self.width or self.basis.n)
        limbs = []
        for q, scale in zip(self.basis.primes, self.scales or (1,) * len(self.basis), strict=True):
            edges = np.array([v * scale % q for v in (q // 2, q // 2 + 1, q - 1, 0, 1)], np.uint64)
            if fill == "random":
                limbs.append(rng.integers(0, q, shape, np.uint64))
            elif fill == "largest":
                limbs.append(np.full(shape, q - 1, np.uint64))
            elif fill == "edges":
                limbs.append(rng.choice(edges, shape))
            else:  # in NTT form, a polynomial whose constant term is on the edge between signs
                limbs.append(np.broadcast_to(rng.choice(edges[:2], (*self.shape, 1)), shape))
        residues = np.stack(limbs, axis=-2)
        for index in self.zeros:
            residues[index] = 0
        return residues


@dataclasses.dataclass(frozen=True)
class Case:
    """One call of the primitive named `operation`. An operand is `Residues` or a fixed array."""

    operation: str
    label: str
    operands: Sequence[Residues | np.ndarray]
    params: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.operation}: {self.label}"

    def sample(self, fill: str) -> list[np.ndarray]:
        rng = np.random.default_rng(FILLS.index(fill))
        return [x.sample(fill, rng) if isinstance(x, Residues) else x for x in self.operands]


@functools.cache
def family(name: str, n: int) -> Gadget:
    """The top level of one of FAMILIES. It is for tests, and secure at no ring size."""
    q_bits, p_bits, digits = FAMILIES[name]
    primes: list[int] = []
    for bits in (*q_bits, *p_bits):
        primes.append(prime_below(n, bits, primes))
    basis = Basis(n, tuple(primes))
    return Gadget(basis[: len(q_bits)], basis[len(q_bits) :], digits)


def _cofactors(*bases: Basis) -> tuple[int, ...]:
    """Scales that put the edges where conversion centres its values."""
    return tuple(basis.modulus // q for basis in bases for q in basis.primes)


def _elements(n: int, count: int) -> np.ndarray:
    return np.array([pow(5, 3 * i + 1, 2 * n) if i != 1 else 2 * n - 1 for i in range(count)], np.uint32)


def cases(name: str, n: int, limbs: int | None = None, batch: tuple[int, ...] = ()) -> Iterator[Case]:
    """Every operation that kernels serve, on the first `limbs` limbs of a family, with top-level keys."""
    return gadget_cases(name, family(name, n), limbs, batch)


def gadget_cases(
    name: str, top: Gadget, limbs: int | None = None, batch: tuple[int, ...] = ()
) -> Iterator[Case]:
    """`cases` for any primes, such as `params.gadget(params.depth)`. `name` only labels them."""
    n, gadget = top.q.n, top.first(limbs or len(top.q))
    q, qp, special = gadget.q, gadget.qp, len(gadget.p)
    where = f"{name}, n={n}, {len(q)} limbs, batch {batch}"
    by_digit = _cofactors(*(q[span] for span in gadget.spans))
    key = Residues(top.qp, (len(top.digits), 2))
    pair = Residues(q, (*batch, 2), scales=by_digit)
    drop = min(len(q) - 1, 1)

    def case(operation: str, *operands: Residues | np.ndarray, note: str = "", **params: Any) -> Case:
        return Case(operation, where + (note and f", {note}"), operands, params)

    yield case("ntt", Residues(qp, batch), basis=qp)
    if n > 4096:
        yield case("ntt", Residues(q, batch, n // 2), note="half", basis=q)
    yield case("inverse_ntt", Residues(qp, batch), basis=qp)
    for binary in ("ring_add", "ring_subtract", "ring_multiply"):
        yield case(binary, Residues(qp, batch), Residues(qp), basis=qp)
        yield case(binary, Residues(qp, batch), Residues(qp, (), 1), note="by a constant", basis=qp)
    yield case("ring_negate", Residues(qp, batch), basis=qp)
    for permutation in ("automorphism", "coefficient_automorphism"):
        yield case(permutation, Residues(qp, batch), _elements(n, 1).reshape(()), basis=qp)
    words = np.random.default_rng(0).integers(0, 2**32, (*batch, 11), np.uint32)
    counters = np.arange(n // 8, dtype=np.uint32) - np.uint32(n // 16)  # through the wrap to 0
    yield case("chacha20", words[..., :8], words[..., 8:11], counters)
    yield case("to_floats", Residues(q, batch), basis=q)
    yield case("convert_base", Residues(q, batch, scales=_cofactors(q)), source=q, target=gadget.p)
    yield case("mod_up", Residues(q, batch, scales=by_digit), gadget=gadget)
    raised = Residues(qp, batch, scales=(1,) * len(q) + _cofactors(gadget.p))
    yield case("mod_down", raised, basis=qp, drop=special)
    yield case("key_product", Residues(qp, (*batch, len(gadget.digits))), key, gadget=gadget)
    for layout, width, groups, components in (("contiguous", n, 1, 2), ("cyclic", 8, 9, 3)):
        terms, plain = Residues(q, (*batch, 13, components)), Residues(q, (groups, 13), width)
        yield case("sum_products", terms, plain, note=f"{layout} {width}", basis=q, layout=layout)
    triple = Residues(q, (*batch, 3), scales=by_digit)
    yield case("ckks_relinearize", triple, key, gadget=gadget, drop=min(len(q) - 1, 2))
    yield case("ckks_multiply_relinearize", pair, Residues(q, (2,)), key, gadget=gadget, drop=drop)
    yield case("ckks_rotate", pair, _elements(n, 1), key, gadget=gadget)
    own_level = Residues(qp, (len(gadget.digits), 2))
    yield case("ckks_rotate", pair, _elements(n, 2), key, own_level, note="hoisted", gadget=gadget)
    operands = pair, Residues(qp, (3, 3), 16), _elements(n, 4), key, own_level, own_level, key
    yield case(
        "ckks_linear_transform",
        *operands,
        gadget=gadget,
        baby_zero=True,
        giant_zero=True,
        absent=(),
        drop=drop,
    )
    yield case("sample_uniform", words[..., :8], words[..., 8], basis=qp)
    yield case("ckks_multiply", pair, Residues(q, (2,)), basis=q)
    yield case("ckks_add", pair, Residues(q, (3,)), basis=q, subtract=True)
    yield case("ckks_add_plain", pair, Residues(q, (), n // 4), basis=q, layout="contiguous", subtract=False)
    yield case("ckks_multiply_plain", triple, Residues(q, (), 2), basis=q, layout="contiguous")
    weights, higher = Residues(q, (2,), 1), Residues(top.q, (2,))
    yield case("ckks_weighted_sum", weights, pair, higher, basis=q)
    plain, stack = Residues(q, (2, 4, 4), n // 2), Residues(q, (8, 2))
    yield case("ckks_block_products", plain, Residues(q, (*batch, 8, 2)), stack, basis=q, parts=2)
    yield case("ckks_matmul", stack, Residues(q, (*batch, 12, 2)), basis=q, sizes=(2, 2, 3, 2))


def corner_cases(n: int) -> Iterator[Case]:
    """Operands that broadcast against each other, and transforms with no steps or very many."""
    gadget = family("float", n).first(2)
    q, qp = gadget.q, gadget.qp
    key, keys, pair = Residues(qp, (1, 2)), Residues(qp, (2, 1, 2)), Residues(q, (2,))
    params = {"gadget": gadget}
    yield Case("ntt", "compact", [Residues(q, (), 64)], {"basis": q})
    yield Case("inverse_ntt", "empty batch", [Residues(q, (0,))], {"basis": q})
    yield Case("key_product", "outer batch", [Residues(qp, (3, 1, 1)), keys], params)
    yield Case("ckks_relinearize", "batch of keys", [Residues(q, (3,)), keys], params | {"drop": 0})
    second = [pair, Residues(q, (2, 2)), key]
    yield Case("ckks_multiply_relinearize", "batch of second factors", second, params | {"drop": 0})
    yield Case("ckks_rotate", "batch of elements", [pair, _elements(n, 3)[:, None], key], params)
    yield Case("ckks_rotate", "no permutation", [pair, np.ones(2, np.uint32), key, keys], params)
    yield Case("ckks_rotate", "ten keys", [Residues(q, (12, 2)), _elements(n, 10), *[key] * 10], params)
    plain = [Residues(q, (2, 1)), Residues(q, (2, 3, 2), 1)]
    yield Case("sum_products", "batch of plaintexts", plain, {"basis": q, "layout": "contiguous"})
    for layout, width in (("cyclic", n // 2), ("cyclic", 4), ("contiguous", n // 2), ("contiguous", 1)):
        compact, form = [pair, Residues(q, (3,), width)], {"basis": q, "layout": layout}
        yield Case("ckks_add_plain", f"{layout} {width}", compact, form | {"subtract": True})
        yield Case("ckks_multiply_plain", f"{layout} {width}", compact, form)
    for giants, babies, giant_zero, baby_zero in ((1, 1, 1, 1), (1, 2, 1, 1), (2, 1, 0, 1), (1, 17, 0, 0)):
        count = giants + babies - giant_zero - baby_zero
        operands: list[Any] = [pair, Residues(qp, (giants, babies)), _elements(n, count), *[key] * count]
        flags: dict[str, Any] = {"baby_zero": bool(baby_zero), "giant_zero": bool(giant_zero)}
        flags |= {"absent": (), "drop": 0}
        yield Case("ckks_linear_transform", f"{giants} by {babies} steps", operands, params | flags)
    for giants, giant_zero, items in ((1, True, ()), (2, True, (2, 1)), (3, False, ())):
        count = 1 + giants - giant_zero
        operands = [
            Residues(q, (*items, 2)),
            Residues(qp, (3, giants, 2), 8),
            _elements(n, count),
            *[key] * count,
        ]
        flags = {"baby_zero": True, "giant_zero": giant_zero, "absent": (), "drop": 1}
        yield Case(
            "ckks_linear_transform", f"three matrices of {giants} by 2 steps", operands, params | flags
        )
    gaps = {(3, 4): ((0, 0), (0, 1), (2, 3)), (6, 7): ((5, 6),), (18, 2): ((1, 1), (16, 0), (17, 0))}
    for (giants, babies), absent in gaps.items():
        count = giants + babies - 2
        diagonals = Residues(qp, (giants, babies), 32, zeros=absent)
        operands = [Residues(q, (4, 2)), diagonals, _elements(n, count), *[key] * count]
        flags = {"baby_zero": True, "giant_zero": True, "absent": absent, "drop": 1}
        yield Case("ckks_linear_transform", f"{giants} by {babies} with gaps", operands, params | flags)
