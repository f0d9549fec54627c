"""Products of stacks with matrices of plaintexts, whole and in chunks, against Python integers."""

import jax
import numpy as np
import pytest

from fhejax.ckks import stacks
from fhejax.compiler.linking.memory import working
from tests.support import TINY

BASIS = TINY.gadget(1).q
PRIMES = np.array(BASIS.primes, np.uint64)[:, None]


@pytest.mark.parametrize("items, sets", [(1, 1), (1, 7), (5, 2)])
@pytest.mark.parametrize("scratch", [1, 100_000])
def test_chunks_give_the_same_sums(monkeypatch, items, sets, scratch):
    monkeypatch.setattr(stacks, "COPIED_BYTES", 0)
    monkeypatch.setattr(stacks, "SCRATCH_BYTES", scratch)
    random = np.random.default_rng(scratch)
    plain = random.integers(0, PRIMES, (sets, 4, 4, len(BASIS), BASIS.n), np.uint64)
    given = random.integers(0, PRIMES, (2, items, sets, 2, 2, len(BASIS), BASIS.n), np.uint64)
    terms = np.concatenate(given, 2).astype(object)[:, :, None]
    sums = (terms * plain.astype(object)[:, :, :, None]).sum(3) % PRIMES.astype(object)

    with jax.enable_x64(True):
        flat = given.reshape(2, -1, *given.shape[-3:])
        got = jax.jit(lambda *x: stacks.block_products.reference(*x, basis=BASIS, parts=2))(plain, *flat)
    for part, wanted in zip(got, np.split(sums, 2, 2), strict=True):
        assert np.array_equal(part, wanted.reshape(part.shape).astype(np.uint64))


@pytest.mark.parametrize("items, sets, share", [(1, 7, 7), (2, 7, 2), (5, 1, 5)])
def test_the_memory_estimate_counts_one_chunk(monkeypatch, items, sets, share):
    shapes = (sets, 4, 2, len(BASIS), BASIS.n), (items * sets * 2, 2, len(BASIS), BASIS.n)
    with jax.enable_x64(True):
        plain, stack = (np.zeros(shape, np.uint64) for shape in shapes)
        jaxpr = jax.make_jaxpr(lambda *x: stacks.block_products(*x, basis=BASIS, parts=1))(plain, stack).jaxpr
    copied = 3 * stack.nbytes  # the stack, and a result of twice its size
    assert working(jaxpr.eqns, jaxpr.outvars, lambda eqn: None).size == copied
    monkeypatch.setattr(stacks, "COPIED_BYTES", 0)
    monkeypatch.setattr(stacks, "SCRATCH_BYTES", 1)
    assert working(jaxpr.eqns, jaxpr.outvars, lambda eqn: None).size == copied // share
