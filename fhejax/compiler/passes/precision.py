"""Estimating the error of the finished schedule."""

from fhejax.compiler.analysis import noise
from fhejax.compiler.analysis.bounds import bounds, forget
from fhejax.compiler.compilation import Compilation
from fhejax.compiler.ir import loops, slots
from fhejax.compiler.ir.source import warn
from fhejax.compiler.passes.levels import require_parameters
from fhejax.errors import InputError, ParameterError


def precision(compilation: Compilation) -> Compilation:
    """Note the estimated error in the workspace, and refuse a program that would miss `atol`."""
    params, atol = require_parameters(compilation, "precision"), compilation.options.atol
    error, found = noise.estimate(compilation, params), bounds(compilation)
    forget(compilation)
    fits = compilation.workspace.get("fit_error", 0.0)
    error = None if error is None or fits is None else error + fits
    if atol is not None and error is None:
        raise InputError(
            "atol= needs a bound on every value, and covers no hand-written ckks code.\n"
            "  Give each argument a range=, or pass samples as calibrate=."
        )
    unstable = loops.instability(compilation.jaxpr.eqns)
    if atol is not None and error is not None and error > atol:
        raise ParameterError(
            f"atol={atol:g} is out of reach with {params.name}: the estimated error is {error:.2g}.\n"
            f"{unstable}  Leave out params= to have them chosen, narrow the ranges, or pass samples as calibrate=."
        )
    eqns = [eqn for eqn in compilation.jaxpr.eqns if eqn.primitive in slots.DIALECT]
    largest = max(
        (found.magnitude(e.outvars[0]) or 0 for e in eqns if e.primitive is slots.output_p), default=0
    )
    if atol is None and error is not None and 2 * error > largest > 0:
        cure = (
            "Take fewer turns, or keep the ranges or the calibrate= samples to where it is stable."
            if unstable
            else "Most of it is from the fits, so set atol=, narrow the ranges, or pass samples as calibrate=."
            if 2 * fits > error
            else "Scale the values so that they stay near 1, or use a larger scale."
        )
        warn(
            f"the estimated error, {error:.2g}, exceeds half of the largest possible result, {largest:.2g}.\n"
            f"{unstable}  {cure}"
        )
    calibrated = (
        tuple(found.calibrated.get(eqn.outvars[0], float("inf")) for eqn in eqns) if found.calibrated else ()
    )
    result = compilation.replace(workspace=compilation.workspace | {"error": error, "calibrated": calibrated})
    return result if error is None else result.noting(f"the estimated error is {error:.2g}")
