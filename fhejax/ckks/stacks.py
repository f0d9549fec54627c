"""Products between whole stacks of ciphertexts, `uint64[count, components, limbs, N]`."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from fhejax import ring
from fhejax.errors import InputError
from fhejax.ring import Basis
from fhejax.ring.chunks import SCRATCH_BYTES, in_chunks
from fhejax.ring.primitive import expect, expect_polynomial, operation, residues

COPIED_BYTES = 6 << 30  # `block_products` copies its stacks and its results, and beyond this in chunks


def _split(x: Array, *sizes: int) -> Array:
    """The stack axis as several."""
    return x.reshape(*x.shape[:-4], *sizes, *x.shape[-3:])


def _block_products_rule(
    plain: ShapedArray, *stacks: ShapedArray, basis: Basis, parts: int
) -> list[ShapedArray]:
    sets, groups, terms = expect_polynomial(plain, basis).shape[:3]
    if not stacks or not plain.size or not parts or terms % len(stacks) or groups % parts:
        raise InputError("each stack needs as many terms as the others, and each part as many groups")
    (count, components), each = stacks[0].shape[:2], terms // len(stacks)
    for x in stacks:
        expect(x, (count // (sets * each) * sets * each, components, len(basis), basis.n))
    return [residues(count // each * groups // parts, components, len(basis), basis.n)] * parts


class Chunk(NamedTuple):
    """So many `rows` of `size` bytes each. A row is an item or, if there is only one, a set."""

    rows: int
    size: int
    is_whole: bool


def block_chunk(plain: Any, *stacks: Any) -> Chunk:
    """What `block_products` copies at a time, for operands of these shapes."""
    sets, groups, terms = plain.shape[-5:-2]
    items = stacks[0].shape[-4] * len(stacks) // (sets * terms)
    each = 8 * (terms + groups) * math.prod(stacks[0].shape[-3:])  # for one set of one item
    rows, size = (items, sets * each) if items > 1 else (items * sets, each)
    is_whole = rows * size <= COPIED_BYTES
    return Chunk(rows if is_whole else max(SCRATCH_BYTES // size, 1), size, is_whole)


@operation("ckks_block_products", (5, 4), _block_products_rule, multiple_results=True)
def block_products(plain: Array, *stacks: Array, basis: Basis, parts: int) -> list[Array]:
    """A matrix of plaintexts times each item of the stacks: the inner loops of a linear map between stacks.

    Each stack is `[items, sets, inputs]`, and `plain` is `[sets, parts * outputs, stacks * inputs, limbs, U]`,
    contiguous if U < N. Each of the parts is a stack `[items, sets, outputs]`.
    """
    sets, _, terms = plain.shape[-5:-2]
    pieces = [_split(x, -1, sets, terms // len(stacks)) for x in jnp.broadcast_arrays(*stacks)]

    def products(plain: Array, *pieces: Array) -> list[Array]:
        joined = jnp.concatenate(pieces, -4)
        sums = ring.sum_products(joined, plain[..., None, :, :, :, :, :], basis=basis, layout="contiguous")
        return jnp.split(sums, parts, -4)

    def of_sets(plain: Array, *pieces: Array) -> list[Array]:
        return [y[0] for y in products(plain, *(x[None] for x in pieces))]

    batch = jnp.broadcast_shapes(plain.shape[:-5], pieces[0].shape[:-6])
    rows, _, is_whole = block_chunk(plain, *stacks)
    if batch or is_whole:
        found = products(plain, *pieces)
    elif len(pieces[0]) > 1:
        found = in_chunks(products, [plain, *pieces], [False, *[True] * len(pieces)], rows)
    else:
        found = in_chunks(of_sets, [plain, *(x[0] for x in pieces)], [True] * (1 + len(pieces)), rows)
    return [part.reshape(*batch, -1, *part.shape[-3:]) for part in found]


def _matmul_rule(x: ShapedArray, y: ShapedArray, *, basis: Basis, sizes: tuple[int, ...]) -> ShapedArray:
    items, rows, columns, terms = sizes
    for operand, count in ((x, rows), (y, columns)):
        expect(operand, (max(items * count * terms, 1), 2, len(basis), basis.n))
    return residues(math.prod(sizes[:3]), 3, len(basis), basis.n)


@operation("ckks_matmul", (4, 4), _matmul_rule)
def matmul(x: Array, y: Array, *, basis: Basis, sizes: tuple[int, ...]) -> Array:
    """For stacks `[items, rows, terms]` and `[items, columns, terms]`, the sums of products over the terms.

    The result is `[items, rows, columns]`, with three components.
    """
    items, rows, columns, terms = sizes
    x, y = _split(x, items, rows, terms), _split(y, items, columns, terms)
    left = jnp.moveaxis(x, -4, -5).reshape(*x.shape[:-5], terms, 2 * rows, *x.shape[-2:])
    right = jnp.moveaxis(y, -3, -4).reshape(*y.shape[:-5], 2 * columns, terms, *y.shape[-2:])
    sums = ring.sum_products(left, right, basis=basis, layout="contiguous")
    sums = jnp.moveaxis(sums.reshape(*sums.shape[:-4], columns, 2, rows, 2, *sums.shape[-2:]), -4, -6)
    middle = ring.add(sums[..., 0, 1, :, :], sums[..., 1, 0, :, :], basis=basis)
    product = jnp.stack([sums[..., 0, 0, :, :], middle, sums[..., 1, 1, :, :]], -3)
    return product.reshape(*product.shape[:-6], -1, *product.shape[-3:])
