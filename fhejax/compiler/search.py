"""Running the first passes in several ways while the parameters are open, and going on with the cheapest."""

import contextlib
import dataclasses
import functools
import itertools
import math
from typing import Any

from fhejax.ckks.parameters import Parameters
from fhejax.compiler import blocks
from fhejax.compiler.analysis import flooding, noise
from fhejax.compiler.analysis.channels import Scaling, Swamped
from fhejax.compiler.analysis.costs import cost
from fhejax.compiler.analysis.depth import depth_of, fitted_depth
from fhejax.compiler.analysis.footprint import Footprints, require_arrays_fit
from fhejax.compiler.analysis.sampling import remembering
from fhejax.compiler.checks import on_encrypted_arrays
from fhejax.compiler.compilation import Compilation, Report
from fhejax.compiler.fitting.fitter import series_levels
from fhejax.compiler.ir import loops, slots
from fhejax.compiler.ir.state import has_bootstraps
from fhejax.compiler.passes.bootstraps import candidate_sets, in_first_set
from fhejax.compiler.passes.pack import has_sparse_alternative, is_large_and_deep
from fhejax.compiler.passes.parameters import tolerance
from fhejax.compiler.passes.recurrence import check_state, enter_state, leave_state
from fhejax.compiler.passes.rolling import scans
from fhejax.compiler.pipeline import Pipeline
from fhejax.errors import DepthError, Error, ParameterError, RangeError, UnsupportedError

_SHALLOW = 20  # no chain this short is worth the gigabytes of a bootstrap's keys
_DEEPEST = 36  # levels of 2^40 in the bootstrap's ring; a loop that needs more is not unrolled
_HOPELESS = 117  # levels: the largest secure modulus, 3523 bits, holds no more at the least scale
_FOR_BLOCKS = {"inline", "loops", "approximate", "pack", "bootstraps"}


@remembering()
def run_cheapest(pipeline: Pipeline, compilation: Compilation) -> Compilation:
    """`pipeline.run`, with a block repeated for each loop that outruns the chain, and in the cheapest way found.

    What runs out of levels gets another try with one scale for each array, and with the sparse rules, which merge more
    linear steps than stacks do.
    """
    if compilation.options.state is not None:
        if "pack" in pipeline.names:
            check_state(compilation)
        for name, step in (("pack", enter_state), ("levels", leave_state)):
            pipeline = pipeline.after(name, step) if name in pipeline.names else pipeline

    def attempt(scaling: Scaling, **changes: Any) -> Compilation:
        options = dataclasses.replace(compilation.options, **changes) if changes else compilation.options
        workspace = compilation.workspace | {"scaling": scaling}
        return _cheapest(pipeline, compilation.replace(options=options, workspace=workspace))

    flooding.require_floodable(compilation)
    try:
        try:
            return attempt(by_entry := Scaling(on_trial=True))
        except Swamped:
            with contextlib.suppress(Error):
                return attempt(Scaling(allowed=False))
            return attempt(by_entry := Scaling())
    except (DepthError, RangeError, ParameterError) as error:
        layouts = [compilation.options.layouts]
        layouts += ["sparse"] * (layouts != ["sparse"] and has_sparse_alternative(compilation))
        for allowed, layout in list(itertools.product([True, False][: 1 + by_entry.used], layouts))[1:]:
            with contextlib.suppress(Error):
                return attempt(Scaling(allowed), layouts=layout)
        if compilation.options.parties and isinstance(error, DepthError):
            raise DepthError(
                f"{error}\n  Several parties cannot bootstrap. {flooding.REFRESH_INSTEAD}"
            ) from None
        raise error from None


def _cheapest(pipeline: Pipeline, compilation: Compilation) -> Compilation:
    require_arrays_fit(compilation, on_encrypted_arrays(compilation))
    params = candidate_sets(compilation)[0]
    able = params.bootstraps and params.depth > loops.LEVEL and set(pipeline.names) >= _FOR_BLOCKS
    ways = (
        blocks.candidates(compilation)
        if able and (compilation.params or _may_choose_bootstraps(compilation))
        else []
    )
    result, refusals = None, []
    for single in ways:
        try:
            result = in_first_set(compilation, functools.partial(_with_blocks, pipeline, compilation, single))
            break
        except Error as error:
            hopeless = single is ways[-1] and any(map(blocks.is_long, scans(compilation.jaxpr)))
            if hopeless and not isinstance(error, UnsupportedError):
                raise
            refusals.append(str(error).splitlines()[0])
    which, result = ("short loops", result) if result else ("loops", _unrolled(pipeline, compilation))
    if not refusals:
        return result
    return _noted(result, "inline", f"{which} are unrolled, since as repeated blocks {refusals[0]}")


def _may_choose_bootstraps(compilation: Compilation) -> bool:
    return compilation.options.security == 128 and compilation.options.parties is None


def _with_blocks(
    pipeline: Pipeline, compilation: Compilation, single: dict[int, int], params: Parameters
) -> Compilation | None:
    """None if these loops fit the chain. Packing a block of one turn shows that, whatever the loop's length."""
    given = compilation.params

    def packed(turns: dict[int, int]) -> Compilation:
        start = compilation.replace(params=params, workspace=compilation.workspace | {"blocks": turns})
        return pipeline.until("pack").run(start)

    probe = packed(single)
    if not (chosen := blocks.outrunning(compilation, probe, params.depth if given else _DEEPEST)):
        return None
    alike = chosen == dict.fromkeys((loop.site for loop in probe.workspace["rolled"]), 1)
    kept = probe if alike else packed(chosen)
    if complaint := kept.workspace.get("unsettled"):
        raise RangeError(complaint)
    result = pipeline.since("pack").run(kept)
    reason = f"chose {params.name} and bootstraps: a loop outruns the chain"
    return result if given else _noted(result, "parameters", reason)


def _noted(compilation: Compilation, name: str, decision: str) -> Compilation:
    """With one more decision in the report of the pass `name`."""
    reports = (
        dataclasses.replace(report, decisions=(*report.decisions, decision))
        if report.name == name
        else report
        for report in compilation.reports
    )
    return compilation.replace(reports=tuple(reports))


def _unrolled(pipeline: Pipeline, compilation: Compilation) -> Compilation:
    """Trying also a smaller ring with large arrays cut up, and a short chain with bootstraps."""
    if compilation.params is not None or "parameters" not in pipeline.names:
        return pipeline.run(compilation)
    traced, front = compilation, pipeline.until("parameters")
    can_bootstrap = "bootstraps" in front.names and _may_choose_bootstraps(compilation)
    if "pack" in front.names[1:]:  # the passes before it do not depend on the parameters
        last = front.names[front.names.index("pack") - 1]
        compilation, front = front.until(last).run(compilation), front.since(last)
    rest = pipeline.since("parameters")

    def in_set(params: Parameters, reason: str) -> Compilation:
        """A series that is too long for this set is fitted again."""
        if compilation.workspace.get("series_levels", 0) > series_levels(params):
            return _with_bootstraps(pipeline.until("parameters"), traced, params, reason)
        return _with_bootstraps(front, compilation, params, reason)

    def bootstrapped(reason: str) -> Compilation:
        return in_first_set(compilation, lambda params: rest.run(in_set(params, reason)))

    if not can_bootstrap:
        return rest.run(_on_one_chain(front, compilation))
    if "pack" in front.names and is_large_and_deep(compilation, _DEEPEST):
        try:
            return bootstrapped("a chain this deep would take far larger keys")
        except Error:  # a long chain may still be the more precise, if there is one
            if fitted_depth(compilation) > _HOPELESS:
                raise
    best = None
    try:
        with contextlib.suppress(DepthError):
            best = _on_one_chain(front, compilation) if fitted_depth(compilation) <= _HOPELESS else None
    except ParameterError:
        with contextlib.suppress(Error):
            if compilation.options.atol and has_bootstraps(
                short := bootstrapped("no one chain reaches atol")
            ):
                return short
        raise
    if best is None:
        return bootstrapped("no secure chain is deep enough")
    fits = best.workspace.get("fits_budget", True)
    if not has_bootstraps(best) and ((depth := depth_of(best)) > _SHALLOW or not fits):
        reason = f"it costs less than {depth} levels" if fits else f"{depth} levels pass the budget"
        with contextlib.suppress(Error):
            for params in candidate_sets(compilation):
                short = in_set(params, reason)
                precise = (noise.estimate(short, params) or math.inf) <= 0.7 * tolerance(short)
                if _beats_chain(short, best, precise):
                    return rest.run(short)
                if precise:  # the next would only cost more
                    break
    return rest.run(best)


def _beats_chain(short: Compilation, long: Compilation, precise: bool) -> bool:
    """Whether the program with bootstraps is cheaper and precise enough, or alone fits the budget and meets `atol`."""
    params = short.params
    assert params is not None
    footprint = Footprints(short).on(params, params.depth)
    fits = footprint.fits(short.options.memory_budget)
    if fits != long.workspace.get("fits_budget", True):
        return fits and (precise or not short.options.atol)
    return precise and footprint.price(cost(short, params, params.depth)) < long.workspace.get("cost", 0)


def _on_one_chain(front: Pipeline, compilation: Compilation) -> Compilation:
    best = front.run(compilation)
    least = best.workspace.get("least_slots")
    if least is not None and least < best.workspace["period"] and not slots.has_stacks(best.jaxpr.eqns):
        options = dataclasses.replace(compilation.options, block_slots=least)
        with contextlib.suppress(DepthError, ParameterError, RangeError):  # cutting up can take more levels
            other = front.run(compilation.replace(options=options))
            best = min(best, other, key=lambda c: (not c.workspace["fits_budget"], c.workspace["cost"]))
    return best


def _with_bootstraps(
    front: Pipeline, compilation: Compilation, params: Parameters, reason: str
) -> Compilation:
    result = front.run(compilation.replace(params=params))
    chosen = Report("parameters", decisions=(f"chose {params.name} and bootstraps: {reason}",))
    return result.replace(reports=(*result.reports[:-1], chosen))
