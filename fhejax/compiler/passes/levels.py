"""Assigning levels."""

from fhejax._jax import JaxprEqn
from fhejax.ckks.chain import ONE_PRIME_BITS
from fhejax.ckks.parameters import Parameters
from fhejax.ckks.presets import SHAPES
from fhejax.ckks.values import same_scale
from fhejax.compiler.analysis.bounds import handed_on
from fhejax.compiler.analysis.depth import Demands, too_large
from fhejax.compiler.analysis.room import ample_levels
from fhejax.compiler.compilation import Compilation
from fhejax.compiler.ir import slots
from fhejax.compiler.ir.edit import edit, with_params
from fhejax.compiler.ir.source import where
from fhejax.compiler.ir.state import fixed_top, has_bootstraps, states
from fhejax.compiler.specs import Encrypted, by_spec
from fhejax.errors import DepthError, InputError, ParameterError


class LevelTooHigh(DepthError):
    """`fhe.to_slots` promised levels that its operands do not have. `fhe.jit` then traces again, with `levels`."""

    def __init__(self, found: list[tuple[JaxprEqn, int]]) -> None:
        eqn, level = found[0]
        super().__init__(
            f"fhe.to_slots at {where(eqn.source_info)} asks for level {eqn.params['wanted']}, and its operand is "
            f"at level {level}. Ask for that level, or leave level= out."
        )
        self.levels = {eqn.params["site"]: level for eqn, level in found}


def levels(compilation: Compilation) -> Compilation:
    """Start from the inputs' level if they have one, and else from the lowest at which everything fits."""
    params = require_parameters(compilation, "levels")
    known = states(compilation)
    demands = Demands(compilation)
    top = _top(compilation, params, demands)
    for level in range(top - demands.depth + 1, top + 1):
        if not same_scale(params.scales[level] ** 2 / params.divisor(level), params.scales[level - 1]):
            raise ParameterError(
                f"level {level} of this chain divides by {params.divisor(level).bit_length()} bits, and the scale "
                f"is 2^{params.scale_bits}. The compiler needs levels of the scale's size: use "
                "fhe.Parameters(slots=, scale_bits=, depth=), or drive this chain with the ckks functions."
            )

    exports = (eqn for eqn in compilation.jaxpr.eqns if eqn.primitive is slots.export_p)
    reached = ((eqn, top + known[eqn.outvars[0]].level) for eqn in exports)
    if short := [(eqn, level) for eqn, level in reached if level < eqn.params["wanted"]]:
        raise LevelTooHigh(short)

    def rule(eqn: JaxprEqn) -> list[JaxprEqn]:
        return [with_params(eqn, level=top + known[eqn.outvars[0]].level)]

    inputs = tuple(
        spec.replace(params=params, level=top if spec.level is None else spec.level)
        if isinstance(spec, Encrypted)
        else spec
        for spec in compilation.inputs
    )
    outputs = tuple(
        spec.replace(params=params, level=top + known[atoms[0]].level)
        if isinstance(spec, Encrypted) and atoms[0] in known
        else spec
        for spec, atoms in by_spec(compilation.outputs, compilation.jaxpr.outvars)
    )
    result = handed_on(compilation, edit(compilation, slots.DIALECT, rule))
    result = result.replace(inputs=inputs, outputs=outputs)
    return result.noting(f"from level {top} down to level {top - demands.depth}") if known else result


def require_parameters(compilation: Compilation, name: str) -> Parameters:
    """The parameters, for a pass that cannot work without them."""
    if compilation.params is None:
        raise InputError(f'the pass "{name}" needs parameters. Run "parameters" before it, or pass params=.')
    return compilation.params


def _top(compilation: Compilation, params: Parameters, demands: Demands) -> int:
    fixed, spare = fixed_top(compilation), compilation.options.spare_levels
    spare *= not has_bootstraps(compilation)  # their placement has left the results that many
    available = params.depth if fixed is None else fixed
    if demands.depth + spare > available:
        raise _too_deep(params, demands, available, spare)
    if overflow := demands.overflow(params, available - spare):
        magnitude, capacity, eqn = overflow
        cure = "Use parameters or inputs with one more level, leave out params=, or narrow the ranges."
        raise too_large(magnitude, f"its level of {params.name} holds up to {capacity:.3g}", eqn, cure)
    if fixed is not None:
        return fixed
    lowest = max(
        demands.lowest_top(params) or 0,
        demands.depth + ample_levels(params.scale_bits) * (not demands.bounded),
    )
    return min(lowest + spare + compilation.workspace.get("room", 0), available)


def _too_deep(params: Parameters, demands: Demands, available: int, spare: int) -> DepthError:
    needed = demands.depth + spare
    holder = f"{params.name} has" if available == params.depth else f"its inputs, in {params.name}, have"
    lines = [
        f"this program needs {needed} levels{f' ({spare} of them spare)' * bool(spare)}, and {holder} {available}."
    ]
    if (eqn := demands.first.get(available + 1)) is not None:
        lines.append(f"It runs out at {where(eqn.source_info)}.")
    fitting = (
        name
        for name, (ring, bits, depth) in SHAPES.items()
        if ring >= params.slots
        and bits >= (params.scale_bits if params.scale_bits > ONE_PRIME_BITS else 40)
        and depth >= needed
    )
    if needed <= params.depth:
        lines.append("Encrypt at a higher level, or compile the program before this one with spare_levels=.")
    else:
        other = next(fitting, None)
        lines.append(f"Leave out params= to have them chosen{f', or use {other}' if other else ''}.")
    return DepthError("\n  ".join(lines))
