"""What the tests of fitted functions share."""

import jax
import numpy as np

import fhejax as fhe
from fhejax import compiler
from fhejax.compiler.analysis.bounds import bounds
from fhejax.compiler.analysis.simulate import run_clear
from tests.support import worst

LONG = fhe.Parameters(slots=64, scale_bits=40, depth=40, insecure=True)
SCHEDULE = compiler.default_pipeline().until("precision")


def compiled(function, *specs, calibrate=None, **options):
    specs = [fhe.Encrypted(spec[0], range=spec[1]) if isinstance(spec, tuple) else spec for spec in specs]
    return fhe.jit(function, params=LONG, pipeline=SCHEDULE, **options).compile(*specs, calibrate=calibrate)


def error_of(program, function, *values):
    """The error against the function in float64, which has to be within the estimate and the bounds."""
    with jax.enable_x64(True):
        wanted = np.asarray(jax.jit(function)(*values), float)
        found = bounds(program.compilation)

        def watch(eqn, value):
            assert np.abs(value).max() <= found.magnitude(eqn.outvars[0]) * (1 + 1e-6) + 1e-9

        run_clear(program.compilation, values, watch)
    error = worst(program.simulate(*values), wanted)
    assert error <= program.estimated_error + 2e-7 * np.abs(wanted).max()  # constants are traced in float32
    return error


def fits(program):
    (report,) = (report for report in program.reports if report.name == "approximate")
    return report.decisions[:-1]
