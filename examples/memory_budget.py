"""A network whose keys and weights are four times its memory budget.

On a GPU it prints the stated and the measured peak, and the slowdown. `--small` suits a CPU.
"""

import dataclasses
import functools
import operator
import statistics
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import fhejax as fhe

SMALL = "--small" in sys.argv
WIDTH, LAYERS, TAPS = (2048, 2, 2) if SMALL else (32768, 16, 16)
weights = np.random.default_rng(0).uniform(-1, 1, (LAYERS, TAPS, WIDTH)) / TAPS
device = jax.devices()[0]


@fhe.jit
def network(x):
    """Each layer mixes an entry with others, at a distance of its own."""
    for layer, taps in enumerate(weights):
        x = fhe.assume_range(
            sum(w * jnp.roll(x, (2 * layer + 1) * k) for k, w in enumerate(taps)) + 0.5, -4, 4
        )
    return x


def in_use(name="bytes_in_use"):
    return (device.memory_stats() or {}).get(name, 0)


def measured(program, x):
    """The result, and the median time of a call."""
    times = []
    for _ in range(6):
        start = time.perf_counter()
        y = jax.block_until_ready(program(x))
        times.append(time.perf_counter() - start)
    return y, statistics.median(times[1:])


program = network.compile(fhe.Encrypted(WIDTH, range=(-1, 1)))
needs, io = program.memory(), program.interface
budget = max((needs.keys + needs.weights) // 4, needs.least)
print(needs, f"\nthe budget is {budget / 2**20:.0f} MiB")

client, clear = fhe.Client(io.params), np.linspace(-1, 1, WIDTH)
x = client.encrypt(clear, io.inputs[0])
with jax.enable_x64(True):  # each key leaves the device as soon as it is made, as if it came from a client
    singles = (
        client.evaluation_keys(dataclasses.replace(io.keys, entries=(one,))) for one in io.keys.entries
    )
    keys = functools.reduce(operator.or_, (jax.device_put(key, jax.devices("cpu")[0]) for key in singles))
others = in_use() - x.nbytes

limited, limited_time = measured(program.with_budget(budget).bind(keys), x)
limited_peak = in_use("peak_bytes_in_use") - others
with jax.enable_x64(True):
    keys = jax.device_put(keys, device)
free, free_time = measured(program.bind(keys), x)
free_peak = in_use("peak_bytes_in_use") - others

assert np.array_equal(*(np.asarray(jax.tree.leaves(y)[0]) for y in (limited, free)))
error = np.abs(client.decrypt(limited) - network.reference(clear)).max()
assert error < 1e-4
print(f"the worst error is {error:.1e}")
print(
    f"the same bits, in {limited_time * 1e3:.0f} ms against {free_time * 1e3:.0f}: {limited_time / free_time:.1f} times"
)
if device.memory_stats():
    print(f"peaks: {limited_peak / 2**20:.0f} MiB under the budget, {free_peak / 2**20:.0f} MiB without")
