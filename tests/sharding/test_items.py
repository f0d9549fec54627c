"""Sharding one item's work, by terms and by limbs."""

import gc

import jax
import numpy as np
import pytest

import fhejax as fhe
from fhejax import circuits, ckks
from fhejax.bench.traffic import traffic
from fhejax.ckks.weighted import weighted_sum
from tests.sharding.helpers import KEYS, OWNER, WEIGHTS, argument, encrypted, mesh, same_bits
from tests.support import TINY, UNIT, uniform, worst


def bytes_on(device):
    gc.collect()
    shards = (shard for x in jax.live_arrays() for shard in x.addressable_shards if shard.device == device)
    return sum({shard.data.unsafe_buffer_pointer(): shard.data.nbytes for shard in shards}.values())


def transformed(diagonals, *batch):
    return sum(diagonal * np.roll(uniform(*batch, 64), k, axis=-1) for k, diagonal in diagonals.items())


def test_each_device_takes_some_giant_steps_and_their_keys():
    diagonals = {k: uniform(64, seed=k) for k in (0, 1, 2, 5, 6, 7, 8, 9, 11, 12)}  # six steps, with gaps
    x, keys = ckks.drop_to_level(encrypted(), 1), OWNER().evaluation_keys(rotations=[1, *range(2, 14, 2)])
    before = bytes_on(last := jax.devices("cpu")[3])
    with fhe.sharded(mesh(terms=4)):
        y = circuits.linear_transform(x, diagonals, keys, baby_steps=2)
    assert worst(OWNER().decrypt(y), transformed(diagonals)) < 1e-6
    assert bytes_on(last) - before - y.nbytes < 3 / 7 * keys.nbytes  # one baby step, and two giant ones


def test_limbs_that_do_not_divide_and_a_device_with_none():
    x = ckks.multiply(ckks.drop_to_level(encrypted(), 2), 0.5)
    assert len(x.limbs) == 3
    with fhe.sharded(mesh(limbs=4)):
        y = ckks.rescale(x)
    assert worst(OWNER().decrypt(y), uniform(64) / 2) < 1e-6 and same_bits(y, ckks.rescale(x))


def test_limbs_stay_split_through_pointwise_operations():
    plain = ckks.encode(uniform(64, seed=1), TINY)

    @fhe.jit
    def pointwise(x):
        y = ckks.add(x, plain)  # a weight lies in parts, so this is split
        low = ckks.negate(ckks.drop_to_level(y, 2))
        return weighted_sum([x, y, low], [0.5, 0.25, 0.125], x.scale**2)

    x = encrypted()
    with fhe.sharded(mesh(limbs=3)):
        y = pointwise(x)
    assert worst(OWNER().decrypt(y), 0.625 * uniform(64) + 0.125 * uniform(64, seed=1)) < 1e-6
    assert same_bits(y, pointwise(x))


def test_calls_on_cpu_devices_do_not_queue():
    """A long queue takes the threads that a collective needs, and XLA then aborts."""
    x = encrypted(64)
    with fhe.sharded(mesh(limbs=4)):
        assert all(ckks.to_coefficients(x).data.is_ready() for _ in range(20))


def test_traffic_is_counted_from_the_collectives():
    x = encrypted()
    with fhe.sharded(mesh(limbs=2)):
        assert traffic(ckks.add, 2, x, x) == (0, 0)
        assert traffic(ckks.to_coefficients, 2, x) == (1, x.nbytes // 2)


@pytest.mark.slow
def test_rotations_by_limbs_with_keys_of_a_higher_level():
    x, keys = ckks.drop_to_level(encrypted(), 1), OWNER().evaluation_keys(rotations=[1, 5])
    before = bytes_on(second := jax.devices("cpu")[1])
    with fhe.sharded(mesh(limbs=4)):
        y = ckks.rotate_many(x, [1, 5], keys)
    assert same_bits(y, ckks.rotate_many(x, [1, 5], keys))
    assert 0 < bytes_on(second) - before - 2 * x.nbytes < keys.nbytes / 2


@pytest.mark.slow
def test_a_program_on_an_uneven_batch_and_two_axes():
    program = fhe.jit(lambda x: x * x + WEIGHTS[0], params=TINY).compile(fhe.Encrypted((16,), range=UNIT))
    clear, x = argument(program, 3)
    with fhe.sharded(mesh(batch=2, limbs=2)):
        y = program(x, keys=KEYS())
    assert worst(OWNER().decrypt(y), clear**2 + WEIGHTS[0]) < 1e-6
    assert same_bits(y, program(x, keys=KEYS()))
