"""Sharing `atol` among fits by their effects on the result."""

import re

import jax.numpy as jnp
import numpy as np
import pytest

import fhejax as fhe
from fhejax.compiler.fitting import effects
from tests.compiler.fitting import compiled, error_of, fits
from tests.support import uniform

pytestmark = pytest.mark.usefixtures("standard_promotion")
GAINS = 1, 1, 1, 1e-3, 1e-3, 1e-3


def branches(x):
    x = x / np.linspace(1, 1.1, 4)  # a quotient of floats is no step
    return sum(gain * (jnp.tanh(x @ uniform(4, 4, seed=k)) @ np.eye(4)[::-1]) for k, gain in enumerate(GAINS))


def test_a_fit_that_hardly_moves_the_result_is_coarser(monkeypatch):
    def degrees(program):
        return [int(re.search(r"degree (\d+)", line)[1]) for line in fits(program)]

    samples, spec = 2 * uniform(16, 4), fhe.Encrypted(4, range=(-2, 2))
    equal = compiled(branches, spec, calibrate=samples, atol=1e-4)
    monkeypatch.setattr(effects, "_SMALLEST", 0)
    shared = compiled(branches, spec, calibrate=samples, atol=1e-4)
    assert all(a < b for a, b in zip(degrees(shared)[3:], degrees(equal)[3:], strict=True))
    assert sum(degrees(shared)) < sum(degrees(equal))
    assert error_of(shared, branches, 2 * uniform(4, seed=1)) <= shared.estimated_error <= 1e-4
