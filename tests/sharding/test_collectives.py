"""Sums, gathers and broadcasts of encrypted values under `jax.shard_map`."""

import jax
import numpy as np
import pytest

import fhejax as fhe
from fhejax import ckks, compiler
from fhejax.ckks import collectives
from fhejax.ring import Basis
from tests.sharding.helpers import OWNER, encrypted, mesh, same_bits
from tests.support import TINY, UNIT, uniform, worst


def on_each(function, x, jit=jax.jit):
    """`function` on one item a device. JAX checks that its results are the same on all."""
    devices = mesh(i=4)
    mapped = jax.shard_map(
        lambda part: function(jax.tree.map(lambda data: data[0], part)), mesh=devices, out_specs=jax.P()
    )
    return jit(mapped)(jax.device_put(x, jax.NamedSharding(devices, jax.P("i"))))


def all_three(x):
    return fhe.psum(x, "i"), fhe.all_gather(x, "i", size=4), fhe.pbroadcast(x, "i", 2)


def expected(x):
    return ckks.add(ckks.add(x[0], x[1]), ckks.add(x[2], x[3])), x, x[2]


@pytest.mark.parametrize("jit", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_ciphertexts(jit):
    x = encrypted(4)
    assert same_bits(on_each(all_three, x, jit), expected(x))


def test_batches_of_arrays_in_a_pytree():
    clear = uniform(4, 2, 70)  # two ciphertexts an array
    x = OWNER().encrypt(clear, range=UNIT, batch_dims=2)
    results = on_each(lambda x: all_three({"x": x}), x)
    assert [y["x"].range for y in results] == [(-4, 4), UNIT, UNIT]
    assert worst(OWNER().decrypt(results), ({"x": clear.sum(0)}, {"x": clear}, {"x": clear[2]})) < 1e-6


def test_a_sum_that_passes_64_bits():
    # No real prime needs halves on four devices, so an axis of vmap stands in for 64.
    q = 2**61 - 2**21 + 1
    x = np.random.default_rng(0).integers(q - 2**40, q, (64, 2, 1, 4), np.uint64)
    with jax.enable_x64(True), pytest.MonkeyPatch.context() as patch:
        patch.setattr(collectives, "axis_size", lambda _: 64)
        total = jax.vmap(
            lambda x: collectives.psum.reference(x, basis=Basis(4, (q,)), over="i"), axis_name="i"
        )
        assert np.asarray(jax.jit(total)(x))[0].tolist() == (x.astype(object).sum(0) % q).tolist()


def test_passes_text_and_files_keep_them():
    x = encrypted(4)
    program = fhe.jit(all_three).compile(x[0])
    for stage in (*program.stages.values(), compiler.ToRing()(program.compilation)):
        text = compiler.to_text(stage)
        assert [text.count(f"ckks.{name}(") for name in ("psum", "all_gather", "pbroadcast")] == [1, 1, 1]
    parsed = fhe.jit(compiler.from_text(compiler.to_text(program), program.compilation.materials))
    scope = {}
    exec(compiler.to_python(program), scope)
    for function in (parsed, fhe.loads(fhe.dumps(program), allow_insecure=True), scope["run"]):
        assert same_bits(on_each(function, x), expected(x))


def test_between_array_operations_in_one_program():
    @fhe.jit(params=TINY)
    def total(x):
        return fhe.from_slots(fhe.psum(fhe.to_slots(x - 1), "i"), like=x) + 4

    clear = uniform(4, 64)
    y = on_each(total, OWNER().encrypt(clear, range=UNIT, batch_dims=1))
    assert worst(OWNER().decrypt(y), clear.sum(0)) < 1e-6


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x: fhe.psum(x, "j"), r"axes here are \['i'\]"),
        (lambda x: fhe.psum(x, ("i",)), "one mesh axis"),
        (lambda x: fhe.psum(x.data, "i"), "jax.lax.psum"),
        (lambda x: fhe.pbroadcast(x, "i", 4), "no source 4"),
        (lambda x: fhe.pbroadcast(x, "i", -1), "0 or more"),
        (lambda x: fhe.all_gather(x, "i", size=2), "compiled for 2 devices"),
    ],
)
def test_misuse(function, message):
    with pytest.raises(fhe.Error, match=message):
        on_each(function, encrypted(4))


def test_outside_a_shard_map_they_are_refused():
    x = encrypted()
    for function in (all_three, fhe.jit(all_three)):
        with pytest.raises(fhe.Error, match=r"inside a jax\.shard_map"):
            function(x)
        with pytest.raises(fhe.Error, match=r"inside a jax\.shard_map"), fhe.sharded(mesh(i=4), batch="i"):
            function(encrypted(4))


def test_a_sum_that_its_level_cannot_hold_is_refused():
    edge = TINY.capacity(0) / 2
    x = OWNER().encrypt(
        uniform(4, 8), fhe.Encrypted((8,), range=(-edge, edge), params=TINY, level=0), batch_dims=1
    )
    with pytest.raises(fhe.Error, match="spare_levels"):
        on_each(lambda x: fhe.psum(x, "i"), x)


def test_a_sum_widens_the_range_of_each_entry():
    clear, edges = uniform(4, 8), np.arange(1.0, 9)
    x = OWNER().encrypt(clear, range=(-edges, edges), batch_dims=1)
    total = on_each(lambda x: fhe.psum(x, "i"), x)
    assert total.range == (tuple(-4 * edges), tuple(4 * edges))
    assert worst(OWNER().decrypt(total), clear.sum(0)) < 1e-6
