"""A fine relu on a large array: one long series, where a small array takes composed ones."""

import functools
import re

import jax
import numpy as np
import pytest
from numpy.polynomial.chebyshev import chebval

import fhejax as fhe
from fhejax.ckks import schedules
from fhejax.compiler import search
from fhejax.compiler.fitting import fitter
from fhejax.compiler.fitting.minimax import relu_series
from fhejax.compiler.passes import bootstraps
from tests.compiler.fitting import SCHEDULE, compiled, error_of, fits
from tests.support import UNIT, run_encrypted, uniform, worst

pytestmark = pytest.mark.usefixtures("standard_promotion")
SIZE = 4096
# Every scale of argument, and ties.
POINTS = np.append(np.geomspace(1e-7, 1, SIZE - 2) * (-1) ** np.arange(SIZE - 2), [0, 1])


@pytest.mark.parametrize("degree", [383, 2047])
def test_its_errors_cancel_in_a_mean(degree):
    fit, t = relu_series(degree), np.linspace(-1.00002, 1.00002, 20001) ** 3
    errors = chebval(t, fit.coefficients) - np.maximum(t, 0)
    assert np.abs(errors).max() <= fit.error <= 0.2 / degree  # Bernstein's least is 0.14
    for spread in np.array([2, 8, 32]) / degree:
        density = np.exp(-np.abs(t) / spread) / (2 * spread)
        assert abs(np.trapezoid(errors * density, t)) < fit.error / 5


@pytest.mark.parametrize("reach", [3.0, np.repeat([[0.1], [30.0]], SIZE // 2, 1)], ids=["shared", "by entry"])
def test_a_large_relu(reach):
    x = (POINTS.reshape(-1, 2).T * reach).astype(np.float32)
    spec = fhe.Encrypted(x.shape, range=(-1.001 * reach, 1.001 * reach))
    program = fhe.jit(jax.nn.relu, atol=6e-4 * np.max(reach), pipeline=SCHEDULE).compile(spec)
    assert "composed" not in fits(program)[0] and program.compilation.params.scale_bits >= 40
    assert np.all(np.abs(program.simulate(x) - np.maximum(x, 0)) <= 3e-4 * reach)
    assert error_of(program, jax.nn.relu, x) > 0


@pytest.mark.parametrize(
    "params", [{"depth": 8, "bootstrap": "precise", "scale_bits": 49}, {"depth": 20, "scale_bits": 34}]
)
def test_a_short_or_coarse_chain_keeps_composed_series(params, monkeypatch):
    monkeypatch.setattr(fitter, "LARGE", 8)
    assert "composed" not in fits(compiled(jax.nn.relu, (8, UNIT), atol=1e-3))[0]
    chain = fhe.Parameters(slots=64, insecure=True, **params)
    function = fhe.jit(jax.nn.relu, atol=1e-3, params=chain, pipeline=SCHEDULE)
    assert "composed" in fits(function.compile(fhe.Encrypted(8, range=UNIT)))[0]


def test_a_set_with_few_levels_gets_fits_of_its_own(monkeypatch):
    def function(x):
        return functools.reduce(lambda y, _: 0.5 - jax.nn.relu(y[::-1]), range(4), x)

    monkeypatch.setattr(fitter, "LARGE", 8)
    monkeypatch.setattr(bootstraps, "FAST", schedules.PRECISE)
    monkeypatch.setattr(search, "is_large_and_deep", lambda *_: True)
    program = fhe.jit(function, atol=1.2e-3, pipeline=SCHEDULE).compile(fhe.Encrypted(8, range=UNIT))
    assert program.compilation.params.schedule == "precise" and "composed" in fits(program)[0]


def test_a_dead_channel_does_not_magnify_the_others_noise(monkeypatch):
    monkeypatch.setattr(fitter, "LARGE", 8)
    gains = np.array([[60.0], [50.0], [40.0], [1e-7]])

    def function(x):
        y = jax.nn.relu(x) * gains
        return jax.nn.relu(y - y[:, ::-1])

    model = fhe.jit(function, pipeline=SCHEDULE)
    program = model.compile(fhe.Encrypted((4, 8), range=(-9, 9)), calibrate=uniform(8, 4, 8))
    assert float(re.search(r"down to \(.*, (.*)\)", fits(program)[1])[1]) > 0.05


@pytest.mark.slow
def test_the_longest_under_encryption_and_guard():
    """Near zero, every power is at the end of its range, where it magnifies noise most."""
    params = fhe.Parameters(slots=SIZE, scale_bits=40, depth=13, insecure=True)
    function = fhe.jit(
        lambda x: jax.nn.relu(fhe.assume_range(x, -1, 1)), atol=2.2e-4, params=params, guard=True
    )
    program = function.compile(fhe.Encrypted(SIZE, range=(-2, 2)))
    assert "degree 2046" in fits(program)[0]
    assert worst(run_encrypted(program, POINTS), np.maximum(POINTS, 0)) <= program.estimated_error
    with pytest.raises(fhe.errors.RangeError, match="outside the interval of the fit"):
        run_encrypted(program, POINTS * 1.002)
