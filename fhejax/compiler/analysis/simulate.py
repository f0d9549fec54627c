"""Running a program in the clear."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fhejax._jax import JaxprEqn, Var
from fhejax.compiler.compilation import Compilation
from fhejax.compiler.ir import hints, loops, slots
from fhejax.compiler.ir.concrete import compute
from fhejax.compiler.ir.evaluate import read, run
from fhejax.compiler.ir.primitives import PRIMITIVES, argument_p, material_p
from fhejax.compiler.ir.source import where
from fhejax.compiler.specs import Encrypted, Layout, Public, show_interval
from fhejax.errors import RangeError, UnsupportedError
from fhejax.ring.primitive import Operation

Watch = Callable[[JaxprEqn, Any], None]


class Moment(NamedTuple):
    """A sample at one turn of each loop. The arrays are by loop and place."""

    turns: dict[int, int]
    carries: dict[tuple[int, int], np.ndarray]
    lasts: dict[tuple[int, int], np.ndarray]

    def value(self, eqn: JaxprEqn, operands: Sequence[Any]) -> Any:
        """That of a marker."""
        if eqn.primitive is loops.turn_p:
            return np.int32(self.turns[eqn.params["loop"]])
        if eqn.primitive in loops.NEXTS:
            return operands[0]
        place, block = eqn.params["place"]
        array = (self.carries if eqn.primitive in loops.CARRIES else self.lasts)[eqn.params["loop"], place]
        if eqn.primitive not in slots.DIALECT:
            return array
        if tiling := eqn.params.get("tiling"):
            stack = tiling.pack(np.asarray(array, float))
            return stack if eqn.outvars[0].aval.ndim > 1 else stack[block]
        return Layout(eqn.params["period"]).pack(array.ravel())[block].astype(eqn.params["dtype"])


def packed_input(eqn: JaxprEqn, spec: Any, flat: np.ndarray) -> np.ndarray:
    """What an `input` or `import` equation reads of the array `[*batch, size]`. It packs no more than that."""
    layout, block = spec.layout, eqn.params["block"]
    if eqn.params.get("tiling"):
        return slots.as_value(layout.pack(flat))
    if layout.tiling:
        return layout.pack(flat)[..., block, :]
    return layout.pack(flat[..., block * layout.period :][..., : layout.period])[..., 0, :]


def calibration(compilation: Compilation) -> list[tuple[Sequence[np.ndarray], Moment | None]]:
    """Each sample, with its moment if the program has loops."""
    samples = compilation.options.samples
    return list(zip(samples, compilation.workspace.get("moments") or [None] * len(samples), strict=False))


def has_clear_meaning(compilation: Compilation) -> bool:
    """Whether the program can run without ciphertexts: it has no hand-written or unknown operations."""
    arrays = all(isinstance(spec, Encrypted | Public) for spec in compilation.inputs)
    return arrays and all(map(is_clear, compilation.jaxpr.eqns))


def is_clear(eqn: JaxprEqn) -> bool:
    """Whether the equation has a value without ciphertexts."""
    if eqn.primitive.name in PRIMITIVES:
        crossing = eqn.primitive.name in ("key", "opaque", "to_ciphertext", "from_ciphertext")
        crossing |= eqn.primitive is argument_p and eqn.params["dtype"] == np.uint64
        return not crossing and eqn.primitive not in (slots.import_p, slots.export_p, slots.unknown_p)
    return not isinstance(eqn.primitive, Operation)


def require_clear_meaning(compilation: Compilation) -> None:
    """Refuse a program that has none."""
    if not has_clear_meaning(compilation):
        raise UnsupportedError(
            "this program cannot be simulated: it works on residues or holds an unknown operation, which have no "
            "meaning in the clear. Run it encrypted, on a small ring with insecure=True."
        )


def run_clear(
    compilation: Compilation,
    arguments: Sequence[np.ndarray],
    watch: Watch | None = None,
    watch_operand: Watch | None = None,
    moment: Moment | None = None,
    noisy: Callable[..., Any] | None = None,
) -> list[Any]:
    """The flat results of a program in the array or slots dialect. At a `moment`, each block runs only that turn.

    `watch` sees each slots equation's value, and `watch_operand` its clear operand. A slots program whose
    arguments are all encrypted may take them with one batch axis. `noisy` computes slots equations with noise.
    """
    require_clear_meaning(compilation)

    def visit(eqn: JaxprEqn, *operands: Any) -> Any:
        if eqn.primitive is material_p:
            if eqn.params["name"] not in compilation.materials:
                raise UnsupportedError(f"the material {eqn.params['name']!r} is not bound. Supply it first.")
            return np.asarray(compilation.materials[eqn.params["name"]])
        if eqn.primitive is argument_p:
            return np.asarray(arguments[eqn.params["index"]]).astype(eqn.params["dtype"])
        if eqn.primitive is slots.input_p:
            spec, array = compilation.inputs[eqn.params["index"]], np.asarray(arguments[eqn.params["index"]])
            flat = array.reshape(*array.shape[: array.ndim - len(spec.shape)], spec.size)
            result: Any = packed_input(eqn, spec, flat).astype(eqn.params["dtype"])
        elif eqn.primitive in loops.MARKERS:
            result = operands[0] if moment is None else moment.value(eqn, operands)
            result = compute(eqn, result) if eqn.primitive in slots.DIALECT and not noisy else result
        elif eqn.primitive in slots.DIALECT:
            result = None if noisy else eqn.primitive.impl(*operands, **eqn.params)
        else:
            result = compute(eqn, *operands)
        if noisy and eqn.primitive in slots.DIALECT:
            return noisy(eqn, operands, result)
        if watch is not None and eqn.primitive in slots.DIALECT:
            watch(eqn, result)
        if watch_operand is not None and eqn.primitive in slots.WITH_CLEAR_OPERAND:
            watch_operand(eqn, operands[1])
        return result

    values: dict[Var, Any] = {}
    (loops.run_repeating if moment is None else run)(
        compilation.jaxpr.eqns, visit, values, compilation.jaxpr.outvars
    )
    return [read(values, atom) for atom in compilation.jaxpr.outvars]


def simulate(compilation: Compilation, arguments: Sequence[np.ndarray]) -> list[Any]:
    """The flat results of the program's schedule. A value beyond its calibrated range or its level is an error."""
    schedule = compilation.schedule or compilation
    steps = [eqn.outvars[0] for eqn in schedule.jaxpr.eqns if eqn.primitive in slots.DIALECT]
    calibrated = dict(zip(steps, schedule.workspace.get("calibrated", ()), strict=False))
    capacities = functools.cache(schedule.params.capacity) if schedule.params else None

    sizes: dict[Var, float] = {}

    def watch(eqn: JaxprEqn, value: np.ndarray) -> None:
        is_known = eqn.primitive in slots.SAME_ENTRIES and eqn.invars[0] in sizes
        largest = sizes[eqn.outvars[0]] = sizes[eqn.invars[0]] if is_known else slots.largest(value)
        limit = calibrated.get(eqn.outvars[0], np.inf)
        if not math.isfinite(largest):
            raise RangeError(
                f"a value at {where(eqn.source_info)} is not finite, and only finite numbers can be encoded.\n"
                "  Look for a division by zero or a NaN among the clear values. Mask it before it meets an encrypted "
                "one: x * jnp.where(w > 0, jnp.sqrt(w), 0)."
            )
        if largest > limit:
            place = "in an argument" if eqn.primitive is slots.input_p else f"at {where(eqn.source_info)}"
            raise RangeError(
                f"a value of {largest:.3g} {place} is outside its calibrated range, which "
                f"ends at {limit:.3g}.\n  Calibrate on samples like this one, or raise margin=."
            )
        if eqn.primitive is slots.bootstrap_p and largest > eqn.params["bound"] * 1.001:
            raise RangeError(
                f"a value of {largest:.3g} at {where(eqn.source_info)} is beyond the bound of its bootstrap, "
                f"{eqn.params['bound']:g}.\n  Calibrate on samples like this one, or raise margin=."
            )
        level, scale = eqn.params["level"], eqn.params["scale"]
        if capacities and scale and largest > (capacity := capacities(level, scale)):
            raise RangeError(
                f"a value of {largest:.3g} at {where(eqn.source_info)} would overflow: level {level} holds up "
                f"to {capacity:.3g}.\n  Declare the inputs' range=, so that the compiler leaves room."
            )

    held: list[np.ndarray] = []

    def watch_value(eqn: JaxprEqn, value: np.ndarray) -> None:
        if eqn.primitive is slots.within_p:
            held.append(value)
        else:
            watch(eqn, value)

    def watch_limits(eqn: JaxprEqn, limits: np.ndarray) -> None:
        if eqn.primitive is slots.within_p:
            _require_within(eqn, held[-1].real, limits)
            watch(eqn, held.pop())

    return run_clear(schedule, arguments, watch_value, watch_limits)


def _require_within(eqn: JaxprEqn, value: np.ndarray, limits: np.ndarray) -> None:
    if np.all(
        np.less_equal(*slots.aligned(limits[0], value)) & np.less_equal(*slots.aligned(value, limits[1]))
    ):
        return
    arrays = np.broadcast_arrays(value, *slots.tile(limits, value.shape[-1]))
    (value, low, high), kind = map(np.ravel, arrays), eqn.params["kind"]
    size = np.maximum(np.abs(low), np.abs(high))
    # An input may pass its range by a float32 rounding, and a polynomial of high degree magnifies that.
    strict = kind in (*hints.STARTS, hints.ASSUMED)
    slack = np.minimum(2.0**-20 * size, 2.0**-12 * (high - low)) if strict else 2.0**-3 * size
    slack = slack + 1e-10 * size.max()
    excess = np.maximum(low - value, value - high) - slack
    if excess[at := int(excess.argmax())] <= 0:
        return
    line = where(eqn.source_info)
    if kind == hints.ASSUMED:
        raise RangeError(
            f"a value of {value[at]:.12g} at {line} is outside its assumed range, "
            f"{show_interval(low[at], high[at], 4)}.\n"
            "  Widen the range that fhe.assume_range or fhe.approximate states."
        )
    side = "below" if value[at] < low[at] else "above"
    share = (excess[at] + slack[at]) / (high[at] - low[at] or 1)
    raise RangeError(
        f"a value at {line} is {side} the interval of its fit, by {100 * share:.2g}% of the width. Out there a "
        "polynomial explodes, which spoils every slot.\n"
        "  summary() lists the intervals. Widen the assumed range, calibrate on samples like this one, or raise "
        "margin=."
    )
