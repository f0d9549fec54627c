"""Stating a program's memory, and running it under a budget."""

import functools
import gc
import re
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fhejax as fhe
from fhejax.compiler.linking import residency
from fhejax.compiler.linking.hosting import is_hosted
from tests.compiler.test_bootstraps import planned
from tests.support import TINY, UNIT, all_keys, client, uniform, worst

TOP = fhe.Encrypted(64, range=UNIT, params=TINY, level=TINY.depth)
SCALES = uniform(6, 64)


@fhe.jit
def mixer(x, w):
    """It reads six keys and then reads them again, with other weights."""
    for scale in SCALES:
        x = jnp.roll(x, 1 + int(scale.argmax()) % 63) + x
    return sum(jnp.roll(x * x, 1 + int(scale.argmax()) % 63) * (w * scale) for scale in SCALES) * 2.0**-10


@functools.cache
def compiled():
    return mixer.compile(TOP, fhe.Public(64, range=UNIT)).bind(w=uniform(64))


def bits(y):
    return np.asarray(jax.tree.leaves(y)[0])


@pytest.fixture
def copies(monkeypatch):
    """The bytes of materials on the device, after each transfer."""
    live, seen, move = [], [], residency.to_device

    def counted(x, device):
        copy = move(x, device)
        live.append(weakref.ref(copy))
        seen.append(sum(ref().nbytes for ref in live if ref() is not None))
        return copy

    monkeypatch.setattr(residency, "to_device", counted)
    return seen


@pytest.mark.parametrize("batch", [(), (3,)])
def test_a_call_lets_go_of_its_arguments_without_the_garbage_collector(batch):
    program = compiled().bind(all_keys(0))
    gc.disable()
    try:
        x = client(TINY, 0).encrypt(uniform(*batch, 64), TOP, batch_dims=len(batch))
        held = [weakref.ref(y.ciphertext.data) for y in (x, jax.block_until_ready(program(x)))]
        del x
        assert [ref() for ref in held] == [None, None]
    finally:
        gc.enable()


def test_the_statement_adds_up_the_arrays_of_a_call():
    program = compiled().bind(all_keys(0))
    x = client(TINY, 0).encrypt(uniform(3, 64), TOP, batch_dims=1)
    stated, (weights, keys, _) = program.memory(3), program.tree_flatten()[0]
    assert (stated.keys, stated.weights) == (
        sum(key.data.nbytes for key in keys.entries.values()),
        sum(w.nbytes for w in weights),
    )
    assert (stated.arguments, stated.results) == (x.nbytes, program(x).nbytes)
    assert compiled().memory().keys == pytest.approx(compiled().interface.keys.nbytes, rel=0.01)
    assert "KiB" in repr(stated)


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_the_same_bits_within_the_budget(share, copies):
    free, x = compiled().bind(all_keys(0)), client(TINY, 0).encrypt(uniform(2, 64), TOP, batch_dims=1)
    stated = free.memory(2)
    budget = stated.least + share * (stated.keys + stated.weights)
    program = free.with_budget(budget)
    assert all(is_hosted(key.data) for key in program.bindings["keys"].entries.values())
    y = program(x)
    assert np.array_equal(bits(y), bits(free(x))) and not is_hosted(jax.tree.leaves(y)[0])
    assert worst(client(TINY, 0).decrypt(y)[1], mixer.reference(uniform(2, 64)[1], uniform(64))) < 1e-4
    assert max(copies) + stated.arguments + stated.results + stated.working <= budget
    hosted = sum(map(is_hosted, jax.tree.leaves(program)))
    assert len(copies) == hosted if share == 1 else len(copies) >= hosted + (share == 0)


def test_a_budget_that_cannot_work_names_the_least():
    free, x = compiled().bind(all_keys(0)), client(TINY, 0).encrypt(uniform(64), TOP)
    with pytest.raises(fhe.Error, match="cannot work") as refusal:
        free.with_budget(free.memory().least - 1)
    least = int(re.search(r"least that can is (\d+) bytes", str(refusal.value))[1])
    program = free.with_budget(least)
    assert np.array_equal(bits(program(x)), bits(free(x)))
    with pytest.raises(fhe.Error, match="smaller batch"):
        program(client(TINY, 0).encrypt(uniform(5, 64), TOP, batch_dims=1))


def test_misuse():
    x, program = client(TINY, 0).encrypt(uniform(64), TOP), compiled().with_budget(2**30)
    with pytest.raises(fhe.Error, match=r"program.bind\(keys\)"):
        program(x, keys=all_keys(0))
    with pytest.raises(fhe.Error, match="Call it directly"):
        jax.jit(program.bind(all_keys(0)))(x)
    for budget in (0, "4 GiB", True, np.nan):
        with pytest.raises(fhe.Error, match="number of bytes"):
            program.with_budget(budget)
    with pytest.raises(fhe.Error, match="number of items"):
        program.memory(0)


@pytest.mark.slow
def test_composed_rotations_threads_and_files():
    owner = client(TINY, 0)
    free, x = compiled().bind(owner.evaluation_keys("any")), owner.encrypt(uniform(64), TOP)
    program, results = free.with_budget(free.memory().least), []
    threads = [threading.Thread(target=lambda: results.append(bits(program(x)))) for _ in range(2)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    results.append(bits(fhe.loads(fhe.dumps(program), allow_insecure=True)(x)))
    assert len(results) == 3 and all(np.array_equal(y, bits(free(x))) for y in results)


def test_what_a_loop_reads_is_nearer_than_what_follows_it():
    def function(x):
        y = jax.lax.fori_loop(0, 9, lambda _, y: (y * SCALES[1]) ** 2 * SCALES[2], x * SCALES[0])
        return y * SCALES[3]

    eqns = planned(function, fhe.Encrypted(64, range=UNIT)).jaxpr.eqns
    plain = [eqn.invars[1] for eqn in eqns if eqn.primitive.name == "slots_multiply_plain"]
    itinerary = residency.Itinerary(eqns, {var: [k] for k, var in enumerate(dict.fromkeys(plain))})
    end = len(itinerary.steps) - 2  # the block's last step
    assert itinerary.after(end) == 1
    assert sorted(range(4), key=lambda k: itinerary.distance(end, k)) == [2, 1, 3, 0]
