import functools

import jax
import numpy as np
import pytest
from numpy.polynomial import Chebyshev

import fhejax as fhe
from fhejax import ckks
from fhejax.circuits import polynomial
from tests.circuits.integers import in_integers
from tests.support import TINY, all_keys, client, uniform, worst

PARAMS = fhe.Parameters(slots=8, depth=7, insecure=True)
X = np.r_[-1, 1, 0, uniform(5)]


@functools.cache
def keys():
    return client(PARAMS, 0).evaluation_keys(relinearize=True)


def evaluated(coefficients, values=X, **options):
    with in_integers():
        y = polynomial(client(PARAMS, 0).encrypt_slots(values), coefficients, keys(), **options)
    with in_integers():  # every result is read at one level, which compiles one decryption
        return y, client(PARAMS, 0).decrypt(ckks.drop_to_level(y, 0))


def assert_near(got, coefficients):
    """Encrypting errs by 1.1e-11, root mean square, and even an exact evaluation multiplies that by the slope."""
    exact = Chebyshev(coefficients)
    np.testing.assert_array_less(np.abs(got - exact(X)), 5e-9 + 1e-10 * np.abs(exact.deriv()(X)))


@pytest.mark.parametrize("degree", [*range(10), 15, 16, 17, 31, 32, 63, 127])
def test_any_degree_at_the_least_depth(degree):
    coefficients = uniform(degree + 1) / (1 + np.arange(degree + 1))
    y, got = evaluated(coefficients)
    assert (y.level, y.components) == (PARAMS.depth - degree.bit_length(), 2)
    assert y.scale == PARAMS.scales[y.level]
    assert_near(got, coefficients)


@pytest.mark.parametrize(
    "coefficients",
    [
        [0, 0, 0, 0, 1],
        [0] * 15 + [1],
        [1, 0, 2, 0, 3, 0, 1],
        [0, 1, 0, 0],
        [0],
        [1j, 0.5, 2 - 1j, 1j],
        [3, *[0] * 7, 1],
    ],
)
def test_sparse_and_complex_coefficients(coefficients):
    y, got = evaluated(coefficients)
    assert y.level == PARAMS.depth - Chebyshev(coefficients).trim().degree().bit_length()
    assert_near(got, coefficients)


@pytest.mark.parametrize("interval, levels", [((0, 2), 4), ((-8, 4), 5)])
def test_an_interval_and_a_scale(interval, levels):
    fit, values = Chebyshev.interpolate(np.tanh, 15, interval), np.linspace(*interval, 8)
    y, got = evaluated(fit.coef, values, range=interval, scale=2.0**39)
    assert (y.level, y.scale) == (PARAMS.depth - levels, 2.0**39)
    assert worst(got, fit(values)) < 1e-8


def test_summed_products_share_a_relinearization():
    x = client(PARAMS, 0).encrypt_slots(X)
    program = fhe.jit(lambda x, keys: polynomial(x, uniform(32), keys)).compile(x)
    assert program.counts["relinearize"] == 10


@pytest.mark.slow
def test_the_same_bits_under_jit_and_vmap():
    x = client(TINY, 0).encrypt_slots(uniform(2, 64))
    cubic = functools.partial(polynomial, coefficients=[0.5, 1, -1, 0.25])
    y = jax.jit(jax.vmap(lambda x, keys: cubic(x, keys=keys), (0, None)))(x, all_keys(0))
    with in_integers():
        np.testing.assert_array_equal(y[1].data, cubic(x[1], keys=all_keys(0)).data)
    assert worst(client(TINY, 0).decrypt(y), Chebyshev([0.5, 1, -1, 0.25])(uniform(2, 64))) < 1e-8


@pytest.mark.parametrize(
    "coefficients, options, message",
    [
        ([], {}, "list of Chebyshev coefficients"),
        ([[1, 2]], {}, "list of Chebyshev coefficients"),
        ([1, np.nan], {}, "finite"),
        (np.ones(129), {}, "takes 8 levels.*7 left"),
        (np.ones(128), {"range": (0, 1)}, "takes 8 levels"),
        ([1, 1], {"range": (1, 1)}, "low below high"),
        ([1, 1], {"scale": -1}, "a scale is"),
    ],
)
def test_bad_arguments(coefficients, options, message):
    with pytest.raises(fhe.Error, match=message):
        evaluated(coefficients, **options)


def test_a_product_must_be_rescaled_first():
    x = client(PARAMS, 0).encrypt_slots(X)
    with pytest.raises(fhe.Error, match="Rescale a product first"):
        polynomial(x.replace(scale=x.scale**2), [0, 1], keys())
