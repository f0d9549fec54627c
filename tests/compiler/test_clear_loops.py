"""The range of a clear scan that stays whole holds what the scan computes, so a fit that follows it is right."""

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
