"""Bounding the error of the finished schedule."""

import dataclasses
import math
import numbers

import numpy as np

from fhejax._jax import Var
from fhejax.compiler.analysis import flooding, noise
from fhejax.compiler.analysis.bounds import bounds, forget, largest_result
from fhejax.compiler.analysis.channels import scaling_of
from fhejax.compiler.carried import Errors, carriers, rounded, rounded_gain
from fhejax.compiler.compilation import Compilation
from fhejax.compiler.ir import loops, slots
from fhejax.compiler.ir.evaluate import variables
from fhejax.compiler.ir.source import warn
from fhejax.compiler.passes.levels import require_parameters
from fhejax.compiler.specs import Public, by_spec
from fhejax.errors import InputError, ParameterError


def add_error(compilation: Compilation, bound: float) -> Compilation:
    """The compilation, with the word of a pass that it has moved each result by at most `bound`.

    That is added to `estimated_error`, and the later passes make do with what it leaves of `atol`.
    """
    if isinstance(bound, bool) or not isinstance(bound, numbers.Real) or not 0 <= float(bound) < math.inf:
        raise InputError(f"the error that a pass adds is a finite number of 0 or more, not {bound!r}.")
    notes, options, bound = compilation.workspace, compilation.options, float(bound)
    if "error" in notes:
        raise InputError(
            '"precision" has bounded this program already. Put the pass that adds an error before it.'
        )
    if options.atol is not None:
        if bound >= (left := options.atol - (notes.get("fit_error") or 0.0)):
            raise ParameterError(
                f"a pass adds an error of {bound:.2g}, and only {left:.2g} is left of atol.\n"
                "  Raise atol=, or have the pass change less."
            )
        options = dataclasses.replace(options, atol=options.atol - bound)
    notes = notes | {"added_error": notes.get("added_error", 0.0) + bound}
    rest = f", which leaves atol={options.atol:.2g}" if options.atol else ""
    return compilation.replace(workspace=notes, options=options).noting(
        f"it adds an error of {bound:.2g}{rest}"
    )


def precision(compilation: Compilation) -> Compilation:
    """Note the bounds on the error in the workspace, and refuse a program that would miss `atol`."""
    params, atol = require_parameters(compilation, "precision"), compilation.options.atol
    flooding.require_floodable(compilation)
    floods = flooding.errors(compilation, params)
    results, brings = noise.by_entry(compilation, params), any(map(noise.has_errors, compilation.inputs))
    found, fits = bounds(compilation), compilation.workspace.get("fit_error", 0.0)
    largest = largest_result(compilation) or 0
    if not compilation.options.guard:  # whose checks ask for the bounds once more
        forget(compilation)
    clear = all(isinstance(spec, Public) for spec in compilation.outputs)
    error, total, errors = None, None, dict[Var, Errors]()
    if results is not None and fits is not None and (results.whole or clear):
        error, total, errors = _summed(compilation, results, floods)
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
    if atol is None and 2 * (flood := max(floods, default=0.0)) > (largest or 1):
        raise ParameterError(
            f"with {params.name}, the parties' flooding would add up to {flood:.2g} to results within {largest:.2g}.\n"
            "  Leave out params= to have them chosen, narrow the ranges, or use a larger scale."
        )
    if atol is None and error is not None and 2 * error > largest > 0:
        if 2 * fits <= error:
            scaling_of(compilation).doubt()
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
    if (
        atol is not None
        and brings
        and (total is None or total > atol + compilation.workspace.get("added_error", 0))
    ):
        warn(
            f"this program adds at most atol={atol:g}, but its arguments are earlier results, and with their errors "
            f"it may be off by {total or math.inf:.2g}.\n  Compile the earlier program with a smaller atol=."
        )
    calibrated = (
        tuple(found.calibrated.get(eqn.outvars[0], float("inf")) for eqn in eqns) if found.calibrated else ()
    )
    carried = tuple(tuple(x or [math.inf] * 3) for x in noise.of_results(compilation, errors))
    notes = {"error": total, "errors": carried, "calibrated": calibrated}
    result = compilation.replace(workspace=compilation.workspace | notes)
    if total is None:
        return result
    brought = f", and {error:.2g} for fresh arguments" if brings else ""
    return result.noting(f"the estimated error is {total:.2g}{brought}")


def _summed(
    compilation: Compilation, results: noise.Results, floods: list[float]
) -> tuple[float, float | None, dict[Var, Errors]]:
    """The error that `atol` limits; that with what the arguments bring and passes add; and each result's figures."""
    notes, outvars = compilation.workspace, compilation.jaxpr.outvars
    worst, added = notes.get("fit_error", 0.0), notes.get("added_error", 0.0)
    by_entry = notes.get("fit_errors") or [worst] * len(outvars)
    own, total, errors = worst * (not results.whole), added, {}
    count = len(carriers(compilation.signature.owners, compilation.inputs))
    grouped = by_spec(compilation.outputs, list(zip(outvars, by_entry, strict=True)))
    for (_, pairs), flood in zip(grouped, floods, strict=True):
        var, fits = pairs[0]
        if not variables([var]) or var not in results.whole:
            continue
        (rounding, parts), by_key = results.whole[var], results.by_key[var]
        brought = parts[count:]
        fits = flood + (worst if fits is None else fits)
        own = max(own, float(np.max(rounding + fits, initial=0)))
        total = max(total, float(np.max(rounding + fits + added + sum(brought), initial=0)))
        rest = fits + added + sum(brought[1:]) + (0 if results.by_key is results.whole else rounding)
        gains = tuple(map(rounded_gain, np.maximum(parts[:count], by_key.brought[:count])))
        errors[var] = Errors(
            rounded(by_key.noise + sum(by_key.brought[count : count + 1])), rounded(rest), gains
        )
    return own, None if total == math.inf > own else total, errors
