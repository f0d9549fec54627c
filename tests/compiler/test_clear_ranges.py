"""The range of a clear value holds what its steps compute, so a fit that follows it is right."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fhejax as fhe
from tests.support import DEEP, UNIT

TURNS = 300


def repeated(step):
    """Every call has the same body, since JAX traces a function once."""

    def turn(carry, _):
        return step(carry), None

    return lambda first: lax.scan(turn, first, length=TURNS)[0]


def check_fit_of(clear, arguments, wanted):
    function = fhe.jit(lambda x, *rest: jnp.exp(x + 4 * clear(*rest)), params=DEEP)
    program = function.compile(
        fhe.Encrypted(2, range=(0, 0.1)), *[fhe.Public(2, range=UNIT)] * len(arguments)
    )
    assert any(eqn.primitive.name == "scan" for eqn in program.compilation.schedule.jaxpr.eqns)
    x = np.array([0, 0.1])
    got = program.simulate(x, *(np.full(2, value) for value in arguments))
    assert np.allclose(got, np.exp(x + 4 * wanted), rtol=1e-3, atol=1e-4)


def test_two_results_with_one_range_are_two_values():
    decay = repeated(lambda c: 0.999 * c)
    check_fit_of(lambda a, b: decay(a) * decay(b), (1.0, -1.0), -(0.999 ** (2 * TURNS)))


def test_a_scan_of_one_value_twice_says_nothing_of_two_values():
    loop = repeated(lambda c: (c[0], c[1], c[2] + c[0] * c[1] / TURNS))

    def product(a, b):
        return loop((a, b, jnp.zeros(2)))[2]

    check_fit_of(lambda a, b: product(a, a) / 4 + product(a, b), (1.0, -1.0), 1 / 4 - 1)


# Each would take 1 down, were it exact. In its own types it rounds back up.
ROUNDED_AWAY = {
    "a narrower type": lambda c: (c.astype(jnp.bfloat16) - jnp.bfloat16(1e-3)).astype(c.dtype),
    "reduce_precision": lambda c: lax.reduce_precision(0.999 * c, 8, 7),
    "a large term": lambda c: jnp.abs(0.999 * c + 1e5) - 1e5,
}


@pytest.mark.parametrize("name", ROUNDED_AWAY)
def test_the_range_holds_the_rounding_of_each_step(name):
    loop = repeated(ROUNDED_AWAY[name])
    check_fit_of(loop, (1.0,), np.asarray(loop(jnp.ones(2)), float))


ROUNDED_UP = {
    "bfloat16": lambda a: a.astype(jnp.bfloat16).astype(a.dtype),
    "reduce_precision": lambda a: lax.reduce_precision(a, 8, 7),
    "a large term in float32": lambda a: jnp.maximum(a + 1e5, 0) - 1e5,
}


@pytest.mark.parametrize("name", ROUNDED_UP)
def test_a_clear_value_that_is_rounded_past_its_range_stays_in_a_fit(name):
    function = fhe.jit(lambda x, a: jnp.tanh(x + ROUNDED_UP[name](a)), params=DEEP)
    program = function.compile(fhe.Encrypted(2, range=(-0.1, 0.1)), fhe.Public(2, range=(-1.09, 1.09)))
    x, a = np.array([-0.1, 0.1]), np.array([-1.09, 1.09])
    assert np.allclose(program.simulate(x, a), np.tanh(x + np.sign(a) * 140 / 128), rtol=0, atol=1e-4)


def test_a_results_range_holds_the_rounding_of_a_clear_factor():
    function = fhe.jit(lambda x, a: x * ROUNDED_UP["bfloat16"](a), params=DEEP)
    program = function.compile(fhe.Encrypted(2, range=(0, 0.917)), fhe.Public(2, range=(0, 1.09)))
    assert np.all(program.compilation.outputs[0].bounds()[1] >= 0.917 * 140 / 128)  # just past 1
