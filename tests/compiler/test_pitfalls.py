"""Inputs on which other libraries gave wrong numbers, with the right ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fhejax as fhe
from tests.support import TINY, UNIT, levels_used, run_encrypted, simulated, uniform, worst

S = TINY.slots
E = fhe.Encrypted
A, W = uniform(5), uniform(5, 3)
SPARSE = np.eye(8, k=2) * 0.5

# (function, specs, values, the right result, the tolerance under encryption)
ROWS = {
    "product": (lambda x, y: x * y, [E((), range=(0, 10))] * 2, [7.0, 8.0], 56.0, 1e-6),
    "large factors": (
        lambda x: x * 4000 * 4000,
        [E(64, range=(0, 63))],
        [np.arange(64)],
        1.6e7 * np.arange(64),
        0.05,
    ),
    "clear plus encrypted": (lambda a: (a + A) @ W, [E(5, range=UNIT)], [A[::-1]], (A[::-1] + A) @ W, 1e-7),
    "short roll": (lambda x: jnp.roll(x, 1), [E(3, range=(0, 3))], [[1, 2, 3]], np.array([3, 1, 2]), 1e-7),
    **{
        f"roll by {k}": (
            lambda x, k=k: jnp.roll(x, k),
            [E(8, range=(0, 7))],
            [np.arange(8)],
            np.roll(np.arange(8), k),
            1e-7,
        )
        for k in (-3, 0, 8, 63)
    },
    "variance": (
        lambda x: jnp.mean((x - jnp.mean(x)) ** 2),
        [E(5, range=(1, 5))],
        [[1, 2, 3, 4, 5]],
        2.0,
        1e-6,
    ),
    "rolled square": (lambda x: jnp.roll(x * x, -1), [E(5, range=UNIT)], [A], np.roll(A * A, -1), 1e-7),
    "mixed levels": (lambda x, y: x**3 + y, [E((), range=(0, 2)), E((), range=(0, 12))], [2, 12], 20.0, 1e-7),
    "difference": (lambda x: x - x, [E(5, range=UNIT)], [A], 0 * A, 0),
    "zeros": (lambda x: x * np.zeros(5), [E(5, range=UNIT)], [A], 0 * A, 0),
    "small factor": (lambda x: x * 0.0046, [E(5, range=UNIT)], [A], 0.0046 * A, 1e-8),
    "mostly zeros": (lambda x: SPARSE @ x, [E(8, range=UNIT)], [uniform(8)], SPARSE @ uniform(8), 1e-8),
    "pooling": (
        lambda x: lax.reduce_window(x, 0.0, lax.add, (2, 2), (2, 2), "VALID") / 4,
        [E((4, 4), range=(0, 15))],
        [np.arange(16).reshape(4, 4)],
        np.array([[2.5, 4.5], [10.5, 12.5]]),
        1e-7,
    ),
}


@pytest.mark.parametrize("name", ROWS)
def test_in_the_clear_and_encrypted(name):
    function, specs, values, right, tolerance = ROWS[name]
    program = fhe.jit(function, params=TINY).compile(*(spec.replace(params=TINY, level=3) for spec in specs))
    assert worst(program.simulate(*values), right) <= 2e-7 * np.max(np.abs(right))  # the weights are float32
    assert worst(run_encrypted(program, *values), right) <= tolerance + 2e-7 * np.max(np.abs(right))


def test_sums_and_constants_get_headroom():
    spec = E(2048, range=(0, 1))
    program = simulated(lambda g, h: jnp.sum(g * h / 4) + 2048 * np.log(2), spec, spec, params=None)
    output = program.interface.outputs
    assert output.range == (0, 2048) and output.params.capacity(output.level) > 2048


@pytest.mark.parametrize("columns", [1024 - 783, 1024, 1025])
def test_a_matrix_does_not_wrap_round_the_slots(columns):
    weights = uniform(784, columns)
    params = fhe.Parameters(slots=1024, depth=2, insecure=True)
    simulated(lambda x: x @ weights, 784, reference=lambda x: x @ weights, params=params)


@pytest.mark.parametrize("length", [S - 1, S, S + 1, 51200])
def test_lengths_around_the_slot_count(length, capfd):
    weights = uniform(length, 2)

    def function(x, y):
        return x + y, x.sum(), jnp.roll(x, 5), x[3:-1:2], x @ weights

    simulated(function, length, length, params=None if length > 1000 else TINY)
    assert capfd.readouterr() == ("", "")


def test_an_array_of_several_ciphertexts_encrypted():
    x, weights = uniform(S + 1), uniform(S + 1)
    program = fhe.jit(lambda x: (jnp.roll(x, 1), x * weights)).compile(E(S + 1, range=UNIT, params=TINY))
    assert worst(run_encrypted(program, x), (np.roll(x, 1), x * weights)) < 2e-7


def test_an_encrypted_matrix_times_a_clear_vector():
    vector = uniform(784)
    simulated(lambda a: a @ vector, (192, 784), params=None)


def test_a_sum_of_ciphertexts_needs_nothing():
    program = fhe.jit(lambda xs: jnp.stack(xs).sum(0)).compile([E(100, range=UNIT)] * 8)
    io = program.interface
    assert (io.params.n, io.params.depth, io.params.security, io.keys.entries) == (4096, 0, 128, ())
    assert levels_used(program) == 0 and not any(program.counts.values())


def test_a_short_chain_names_the_depth_and_the_line():
    def model(h):
        h = h * h
        h = h * h + 1
        return h * h

    with pytest.raises(
        fhe.Error, match=r"needs 3 levels, and slots4096_scale40_depth2 has 2.\n.*`return h \* h`"
    ):
        fhe.jit(model, params=fhe.preset("slots4096_scale40_depth2")).compile(E(4, range=UNIT))


def test_one_roll_takes_one_key_of_known_size():
    params = fhe.Parameters(slots=16384, depth=14)
    needs = fhe.jit(lambda x: jnp.roll(x, 1)).compile(E(64, params=params, level=14)).interface.keys
    gadget = params.gadget(14)
    assert (needs.rotations, needs.relinearize) == ((1,), False)
    assert needs.nbytes == len(gadget.digits) * 2 * len(gadget.qp) * params.n * 8


@pytest.mark.parametrize(
    "backend, params",
    [
        ("xla", TINY),
        pytest.param("pallas", TINY, marks=pytest.mark.slow),
        pytest.param("triton", fhe.preset("slots32768_scale49_depth27"), marks=pytest.mark.gpu),
    ],
)
def test_every_level_of_the_chain(backend, params):
    def function(x):
        return [x := 0.9 * jnp.roll(x, 1) for _ in range(params.depth)]

    x, pipeline = uniform(8), fhe.compiler.default_pipeline().replace("pack", fhe.compiler.Pack(merge=False))
    with jax.enable_x64(True):
        program = fhe.jit(function, params=params, pipeline=pipeline, backend=backend).compile(
            fhe.Encrypted(8, range=(-1, 1))
        )
    assert [spec.level for spec in program.interface.outputs] == list(reversed(range(params.depth)))
    assert (
        worst(run_encrypted(program, x), [0.9**k * np.roll(x, k) for k in range(1, params.depth + 1)]) < 1e-7
    )
