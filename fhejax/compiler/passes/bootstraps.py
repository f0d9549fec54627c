"""Placing bootstraps in a program that outruns its chain."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from fhejax._jax import JaxprEqn
from fhejax.circuits.bootstrapping import LEAST_BOUND
from fhejax.ckks.parameters import Parameters
from fhejax.ckks.presets import BOOTSTRAPPING, preset
from fhejax.ckks.schedules import FAST, PRECISE
from fhejax.compiler.analysis import costs
from fhejax.compiler.analysis.bounds import bounds, forget
from fhejax.compiler.analysis.crests import repriced
from fhejax.compiler.analysis.depth import DRIFT, Demands, depth_of, too_large
from fhejax.compiler.analysis.guard_checks import with_floors
from fhejax.compiler.analysis.placed_loops import with_loops
from fhejax.compiler.analysis.placement import NoPlacement, Vertex, needs
from fhejax.compiler.analysis.uneven import from_long_series, place_evened
from fhejax.compiler.compilation import Compilation
from fhejax.compiler.ir import loops, slots
from fhejax.compiler.ir.rewrite import Rewriter, rewrite
from fhejax.compiler.ir.source import where
from fhejax.compiler.ir.state import fixed_top, has_bootstraps
from fhejax.compiler.passes.cse import cse
from fhejax.compiler.specs import Encrypted
from fhejax.errors import DepthError, Error, InputError, ParameterError

T = TypeVar("T")

_HUGE = 2.0**40  # a bound beyond this is no use to a bootstrap
_PRICE_OF_A_BIT = 0.01  # a bootstrap's error grows with its bound, so the smaller of two values wins a tie


def candidate_sets(compilation: Compilation) -> list[Parameters]:
    """The sets to bootstrap in, in the order to try them. Only `atol` calls for more than the first.

    The last has more levels than the precise one, and on short periods less noise than the fast one.
    """
    if compilation.params is not None:
        return [compilation.params]
    return list(
        map(preset, [FAST.preset, PRECISE.preset, BOOTSTRAPPING][: 3 if compilation.options.atol else 1])
    )


def in_first_set(compilation: Compilation, run: Callable[[Parameters], T]) -> T:
    """`run` on the first candidate that reaches `atol`. If none does, the refusal is that of the most precise."""
    first, *others = candidate_sets(compilation)
    try:
        return run(first)
    except ParameterError as error:
        refusals = [error]
    for params in others:
        with contextlib.suppress(Error):
            try:
                return run(params)
            except ParameterError as error:
                refusals.append(error)
    raise refusals[:2][-1]


def bootstraps(compilation: Compilation) -> Compilation:
    """If the parameters can bootstrap and the program needs it, place bootstraps at the least estimated cost.

    Each result then drops to the lowest level that lasts until the next, where operations are cheaper.
    """
    params = compilation.params
    if params is None or not params.bootstraps or has_bootstraps(compilation) or _fits(compilation, params):
        return compilation
    compilation = cse(compilation).replace(reports=compilation.reports)  # or copies would each get one
    eqns = [eqn for eqn in compilation.jaxpr.eqns if eqn.primitive in slots.DIALECT]
    index = {eqn.outvars[0]: i for i, eqn in enumerate(eqns)}
    found = bounds(compilation)
    sizes, noisy = list(map(found.magnitude, index)), from_long_series(eqns)
    balls = [None if var in noisy else found.balls.get(var) for var in index]
    nodes: Sequence[Vertex] = [
        _node(compilation, params, eqn, index, size) for eqn, size in zip(eqns, sizes, strict=True)
    ]
    nodes = with_floors(with_loops(nodes, eqns), eqns, compilation)
    forget(compilation)
    try:
        placed, chosen, evened = place_evened(nodes, balls, params.depth)
    except NoPlacement as stuck:
        raise _refusal(params, eqns, sizes, stuck.index) from None
    if dearer := repriced(compilation, nodes, dict(zip(index, sizes, strict=True)), chosen - evened.keys()):
        with contextlib.suppress(NoPlacement):
            placed, chosen, evened = place_evened(dearer, balls, params.depth)
    nodes = placed
    # Hand-written code takes what levels it finds, so none are dropped before it.
    exports = any(eqn.primitive is slots.export_p for eqn in eqns)
    needed = [params.depth - node.after for node in nodes] if exports else needs(nodes, chosen)

    def rule(rewriter: Rewriter, eqn: JaxprEqn, *operands: Any) -> Any:
        if (i := index[eqn.outvars[0]]) not in chosen:
            return NotImplemented
        (factors, bound), x = evened.get(i, (None, _bound(sizes[i] or 0))), rewriter.keep(eqn, *operands)
        how = f"values up to {bound:g}" if factors is None else f"values each scaled to at most {bound:g}"
        rewriter.note(f"one for {how} at {where(eqn.source_info)}, to level {needed[i]}")
        if factors is not None:
            x = slots.bind(slots.multiply_plain_p, x, rewriter.material("plain", factors))
        x = slots.bind(slots.bootstrap_p, x, bound=bound)
        if down := params.depth - needed[i] - nodes[i].after:
            x = slots.bind(slots.adjust_p, x, down=down, pending=False)
        return (
            x
            if factors is None
            else slots.bind(slots.multiply_plain_p, x, rewriter.material("plain", 1 / factors))
        )

    inputs = list(compilation.inputs)
    for k, spec in enumerate(inputs):
        if isinstance(spec, Encrypted) and spec.level is None:
            blocks = (
                i for i, e in enumerate(eqns) if e.primitive is slots.input_p and e.params["index"] == k
            )
            level = max((nodes[i].level if i in chosen else needed[i] for i in blocks), default=0)  # type: ignore[type-var]
            inputs[k] = spec.replace(params=params, level=level if chosen else params.depth)
    return rewrite(compilation, dict.fromkeys(slots.DIALECT, rule)).replace(inputs=tuple(inputs))


def _fits(compilation: Compilation, params: Parameters) -> bool:
    top = fixed_top(compilation)
    available = (params.depth if top is None else top) - compilation.options.spare_levels
    return (
        not loops.has_loops(compilation.jaxpr.eqns)
        and depth_of(compilation) <= available
        and (demands := Demands(compilation)).depth <= available
        and not demands.overflow(params, available)
    )


def _bound(magnitude: float) -> float:
    return 2.0 ** math.ceil(math.log2(max(magnitude, LEAST_BOUND)) - 1e-6)


def _node(
    compilation: Compilation, params: Parameters, eqn: JaxprEqn, index: dict[Any, int], size: float | None
) -> Vertex:
    fitting = (k for k in range(params.depth + 1) if size is None or size <= params.capacity(k) / DRIFT)
    floor = max(next(fitting, params.depth + 1), size is None)
    is_result = eqn.primitive in (slots.output_p, slots.export_p)
    level = None
    if eqn.primitive in (slots.input_p, slots.import_p):
        level = (eqn.params.get("spec") or compilation.inputs[eqn.params["index"]]).level
        level, floor = params.depth if level is None else level, 0
    count = 1 if is_result else slots.stack_size(eqn.outvars[0].aval)
    bounded = size is not None and size <= _HUGE
    bits = math.log2(_bound(size or 0)) if bounded else math.inf
    return Vertex(
        tuple(index[var] for var in slots.ciphertexts(eqn.primitive, eqn.invars)),
        down=slots.levels_taken(eqn.primitive, eqn.params),
        level=level,
        floor=floor + compilation.options.spare_levels * (eqn.primitive is slots.output_p),
        entry=bounded and bits > 0,
        price=costs.refreshing(count, eqn.outvars[0].aval.dtype)
        * params.depth
        * (1 + _PRICE_OF_A_BIT * max(bits, 0)),
        work=costs.switches(eqn) + ((eqn.primitive in slots.OF_CIPHERTEXTS) + 0.1) * count,
        size=count,
        is_result=is_result,
    )


def _refusal(params: Parameters, eqns: list[JaxprEqn], sizes: list[float | None], stuck: int) -> Error:
    if None in sizes:
        return InputError(
            f"this program runs out of levels at {where(eqns[stuck].source_info)}, and a bootstrap needs a bound on "
            f"its values. The one at {where(eqns[sizes.index(None)].source_info)} has none.\n"
            "  Give each argument a range=, or pass samples as calibrate=."
        )
    size, eqn = next(
        ((s, e) for s, e in zip(sizes, eqns, strict=True) if (s or 0) > _HUGE), (None, eqns[stuck])
    )
    if size is not None:
        return too_large(size, "a bootstrap would leave it no precision", eqn, "Narrow the ranges.")
    return DepthError(
        f"no bootstraps get this program past {where(eqn.source_info)} in the {params.depth} levels of "
        f"{params.name}.\n  Encrypt at a higher level, ask for fewer spare_levels, or use deeper parameters."
    )
