"""Calibrating on more samples than the compiler can hold or follow."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fhejax as fhe
from fhejax.compiler.fitting import envelopes
from fhejax.frontend import spool
from tests.compiler.fitting import compiled, error_of, fits
from tests.support import uniform

pytestmark = pytest.mark.usefixtures("standard_promotion")
W, V = uniform(8, 8), uniform(8, 8, seed=1)
SPEC = fhe.Encrypted((4, 8), range=(-100, 100))
SAMPLES = np.random.default_rng(0).normal(size=(60, 4, 8))


def block(x):
    y = jax.nn.gelu(x @ W) @ V
    return y * jax.lax.rsqrt((y * y).mean(-1, keepdims=True))


@pytest.fixture
def scarce(monkeypatch):
    monkeypatch.setattr(envelopes, "MOST_ENTRIES", 1)
    monkeypatch.setattr(spool, "IN_MEMORY", 1000)


def intervals(program):
    return [line.split(" range ")[1].split(":")[0] for line in fits(program)]


def test_every_sample_sets_the_intervals_and_few_are_kept(request):
    whole = compiled(block, SPEC, calibrate=SAMPLES)
    request.getfixturevalue("scarce")
    thinned = compiled(block, SPEC, calibrate=iter(SAMPLES))
    assert intervals(thinned) == intervals(whole)
    assert len(thinned.compilation.options.samples) < 12 and "on 60 samples" in str(thinned.reports)
    assert max(error_of(thinned, block, x) for x in SAMPLES[:20]) < 1e-3


def test_the_same_samples_give_the_same_file():
    """The noise is followed on a few of them, and their choice must not depend on where objects lie in memory."""
    assert len({fhe.dumps(compiled(block, SPEC, calibrate=SAMPLES)) for _ in range(8)}) == 1


@pytest.mark.parametrize(
    "function",
    [lambda x: (x @ W) ** 2 @ V, lambda x: jax.nn.softmax(2 * x), lambda x: jnp.maximum(x @ W, x)],
    ids=["no fit", "softmax", "maximum"],
)
def test_no_sample_is_refused(scarce, function):
    samples = SAMPLES * np.where(np.arange(60) == 41, 2, 1)[:, None, None]
    with jax.enable_x64(True):
        program = compiled(function, fhe.Encrypted((4, 8)), calibrate=(x for x in samples))
        assert np.abs(program.simulate(samples) - function(samples)).max() <= program.estimated_error


@pytest.mark.slow
def test_a_loop_reads_samples_from_their_file(scarce):
    def function(x):
        return jax.lax.fori_loop(0, 60, lambda _, y: jnp.tanh(0.2 * y @ W + x), x)

    params = fhe.Parameters(slots=32, depth=9, bootstrap=True, insecure=True)
    pipeline = fhe.compiler.default_pipeline().until("precision")
    program = fhe.jit(function, params=params, pipeline=pipeline).compile(SPEC, calibrate=SAMPLES[:6])
    assert np.abs(program.simulate(SAMPLES[5]) - function(SAMPLES[5])).max() < 1e-4
