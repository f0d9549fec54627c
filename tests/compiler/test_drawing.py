"""Noise is added in place and as late as it can be. Neither changes its size, or any other value."""

import os

import numpy as np
import pytest

import fhejax as fhe
from fhejax.compiler.analysis import noise
from fhejax.compiler.analysis.noise import noisy
from fhejax.compiler.analysis.noise.sources import Sources
from fhejax.compiler.ir import slots
from tests.support import DEEP, TINY, UNIT, by_axes, uniform

pytestmark = pytest.mark.any_jax


def test_noise_is_as_large_as_if_each_step_drew_its_own(monkeypatch):
    weights, x = uniform(64, 64) / 8, uniform(256, 64)
    params = fhe.Parameters(slots=4096, scale_bits=40, depth=4, insecure=True)

    def run():
        with by_axes():
            function = fhe.jit(lambda x: ((y := x @ weights) * y) @ weights + y, params=params)
            program = function.compile(fhe.Encrypted(x.shape, range=(-1, 1)), calibrate=[x])
        errors = program.simulate(x, noise=np.random.default_rng(0)) - ((y := x @ weights) * y) @ weights - y
        return program.estimated_error, np.sqrt(np.mean(errors**2))

    bound, seen = run()
    monkeypatch.setattr(Sources, "sole_readers", {})
    monkeypatch.setattr(noisy, "_reads_entries", lambda _: False)
    plain_bound, plain = run()
    assert bound == pytest.approx(plain_bound, rel=1e-9) and seen == pytest.approx(plain, rel=0.03)


def test_sums_of_products_of_long_ciphertexts():
    x, y = uniform(3, 2, 2, 3, 4096) * (1 + 2j), uniform(2, 4, 3, 64)
    got = slots.matmul_p.impl(
        x.reshape(3, 12, -1), y.reshape(24, -1), sizes=(2, 2, 4, 3), level=None, scale=None
    )
    wanted = np.einsum("bnikp,njkp->bnijp", x, np.tile(y, 64))
    assert np.abs(got - wanted.reshape(got.shape)).max() < 1e-14


def test_samples_that_are_followed_side_by_side_give_the_same_bound(monkeypatch):
    monkeypatch.setattr(noise, "_HUGE", 0)
    found = []
    for cores in (2, 16):
        monkeypatch.setattr(os, "cpu_count", lambda cores=cores: cores)
        program = fhe.jit(lambda x: x * x[::-1], params=TINY).compile(
            fhe.Encrypted(8), calibrate=uniform(3, 8)
        )
        found.append(program.estimated_error)
    assert found[0] == found[1] > 0


def test_noise_passes_a_plan_that_wraps_round_a_shorter_period_than_its_own():
    band = sum(np.roll(np.eye(32), 3 * k, 0) for k in range(-4, 4)) * uniform(32, 32)
    weights, x = uniform(2, 32), uniform(32)
    program = fhe.jit(lambda x: weights * (band @ x) ** 2, params=DEEP).compile(fhe.Encrypted(32, range=UNIT))
    eqns = program.compilation.schedule.jaxpr.eqns
    assert any(eqn.primitive is slots.linear_p and min(eqn.params["plan"].giants) < 0 for eqn in eqns)
    noisy = program.simulate(x, noise=np.random.default_rng(0))
    assert 0 < np.abs(noisy - program.simulate(x)).max() < program.estimated_error
