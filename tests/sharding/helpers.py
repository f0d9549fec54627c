"""What the tests on four virtual devices share."""

import functools

import jax
import numpy as np

import fhejax as fhe
from tests.support import TINY, UNIT, all_keys, client, uniform

OWNER, WEIGHTS = functools.partial(client, TINY, 0), uniform(16, 16) / 4
KEYS = functools.partial(all_keys, 0)


def mesh(**sizes):
    """Of CPU devices, with explicit axes as JAX makes them by default."""
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), devices=jax.devices("cpu"))


def same_bits(got, wanted):
    assert jax.tree.structure(got) == jax.tree.structure(wanted)
    return all(map(np.array_equal, jax.tree.leaves(got), jax.tree.leaves(wanted)))


def items_on_devices(value):
    (data,) = jax.tree.leaves(value)
    return [len(shard.data) for shard in data.addressable_shards]


def encrypted(*batch):
    return fhe.to_slots(OWNER().encrypt(uniform(*batch, TINY.slots), batch_dims=len(batch)))


@functools.cache
def affine():
    """A program with no key switch, which compiles quickly."""
    return fhe.jit(lambda x: 3 * x + WEIGHTS[0], params=TINY).compile(fhe.Encrypted((16,), range=UNIT))


def argument(program, *batch):
    clear = uniform(*batch, 16)
    return clear, OWNER().encrypt(clear, program.interface.inputs[0], batch_dims=len(batch))
